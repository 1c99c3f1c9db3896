"""`TorchArray` gives NumPy's results, and computes them without a host copy of a large array."""

import ml_dtypes
import numpy as np
import pytest
import torch

from graphlab.comparison import layouts, metrics
from graphlab.comparison.output_error import OutputError
from graphlab.comparison.perturbation import RoundingPerturbation
from graphlab.formats.torch.device_array import TorchArray, to_tensor
from graphlab.model.arrays import to_host

SHAPE = (3, 40, 50)
DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16, np.float64]


def create_arrays(dtype):
    """An actual and an expected array that differ slightly, and share a NaN and an infinity."""
    rng = np.random.default_rng(0)
    expected = rng.standard_normal(SHAPE)
    expected[0, 0, :3] = np.nan, -np.inf, -10_000
    actual = expected.copy()
    actual[1:] *= 1 + rng.standard_normal(SHAPE[1:]) / 50
    return actual.astype(dtype), expected.astype(dtype)


def to_device_array(array, device):
    return TorchArray(to_tensor(array, device))


@pytest.mark.parametrize("dtype", DTYPES)
def test_errors_equal_those_on_the_host(dtype, device, host_copies):
    actual, expected = create_arrays(dtype)
    host_error = OutputError(actual, expected)
    device_error = OutputError(to_device_array(actual, device), expected)
    assert device_error.errors.worst_index == host_error.errors.worst_index
    np.testing.assert_allclose(device_error.errors[:5], host_error.errors[:5], rtol=1e-9)
    assert device_error.max_slice_rel_l2 == pytest.approx(host_error.max_slice_rel_l2, 1e-4)
    expected_ratio = host_error.compute_tolerance_ratio()
    assert device_error.compute_tolerance_ratio() == pytest.approx(expected_ratio, 1e-4)
    assert not host_copies


def test_large_integers_and_a_nan_on_one_side_differ(device, host_copies):
    integers = np.full(SHAPE, 2**60)
    assert metrics.measure_errors(to_device_array(integers + 1, device), integers).max_abs == 1
    actual, expected = create_arrays(np.float32)
    actual[2, 3, 4] = np.nan
    errors = metrics.measure_errors(to_device_array(actual, device), expected)
    assert (errors.rel_l2, errors.worst_index) == (np.inf, (2, 3, 4))
    assert not host_copies


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", [0, 1])
def test_perturbation_equals_that_on_the_host(dtype, seed, device, host_copies):
    array, _ = create_arrays(dtype)
    actual = RoundingPerturbation(2**-20, seed).perturb_array(to_device_array(array, device))
    assert not host_copies
    expected = RoundingPerturbation(2**-20, seed).perturb_array(array)
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(to_host(actual).astype(float), expected.astype(float))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: layouts.sample_elements(x.transpose((2, 0, 1))),
        lambda x: x.T.flat[::97],
        lambda x: x.astype(np.int32) / 3,
        lambda x: x.astype(np.float16) * np.float32(3),
        lambda x: 1 - x,
        lambda x: np.where(x > 0, 0, x),
        lambda x: np.median(x),
        lambda x: np.sort(x, axis=None),
        lambda x: np.resize(x, (7, 1000)),
        lambda x: (x > 0).mean((0, 2)),
        lambda x: np.nan_to_num(x / 0, posinf=0),
        lambda x: x.argmax(-1),
        lambda x: x[x > 0],
    ],
)
def test_function_runs_on_the_device(function, device, host_copies):
    array = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    with np.errstate(divide="ignore"):
        actual = function(to_device_array(array, device))
        assert not host_copies
        np.testing.assert_allclose(to_host(actual), function(array), rtol=1e-6, strict=True)


def test_other_functions_run_on_a_host_copy(device):
    array = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    device_array = to_device_array(array, device)
    np.testing.assert_array_equal(np.stack([device_array, array]), np.stack([array, array]))
    np.testing.assert_array_equal(device_array[::-1], array[::-1])
    assert device_array.std() == array.std()
    assert device_array.max(initial=9) == 9
    with pytest.raises(ValueError, match="cannot reshape"):
        device_array.reshape(7, -1)


def test_augmented_assignment_leaves_the_tensor_unchanged(device):
    tensor = torch.zeros(SHAPE, device=device)
    array = TorchArray(tensor)
    array += 1
    assert array.min() == 1
    assert not tensor.any()
