"""Running aten ops: pure kernels, devices and precision."""

import pytest
import torch

import graphlab as gl
from graphlab.formats.torch.aliasing import copy_mutated_storages
from tests.support.builders import expect_graphlab_error
from tests.support.torch_helpers import MATRIX, assert_trees_close
from tests.support.torch_models import InPlace


def test_in_place_ops_do_not_mutate_earlier_tensors():
    stepper = gl.step(InPlace(), MATRIX).finish()
    assert_trees_close(stepper["mul"], MATRIX * 2)
    assert_trees_close(stepper["x"], MATRIX)
    assert_trees_close(stepper["calls"], torch.zeros(4))


def test_views_of_a_mutated_tensor_move_to_one_copy_of_its_storage():
    base = torch.zeros(2, 2)
    unrelated = torch.zeros(2)
    arguments = [base, base[1], base, unrelated, 3]
    base_copy, row_copy, repeated_copy, *others = copy_mutated_storages(arguments, [0])
    base_copy.add_(1)
    assert row_copy.tolist() == [1, 1]
    assert repeated_copy is base_copy
    assert others[0] is unrelated
    assert others[1] == 3
    assert not base.any()


def test_training_mode_changes_neither_the_statistics_nor_the_generator_state():
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Dropout())
    generator_state = torch.get_rng_state()
    model = gl.load(module, MATRIX)
    assert_trees_close(gl.run(model), gl.run(model))
    assert module.training
    assert not module[0].running_mean.any()
    assert torch.equal(generator_state, torch.get_rng_state())
    assert not gl.step(model).finish()["0.running_mean"].any()


@pytest.fixture(scope="module")
def linear_model():
    return gl.load(torch.nn.Linear(4, 2), MATRIX)


@pytest.mark.parametrize("device", ["cuda:99", "nonsense", "meta"])
def test_an_unavailable_device_is_rejected(device, linear_model):
    with expect_graphlab_error("not available"):
        linear_model.on("torch", device=device)


def test_the_process_wide_precision_is_ignored_and_restored(linear_model):
    matmul_settings = torch.backends.mkldnn.matmul
    matmul_settings.fp32_precision = "bf16"
    try:
        actual = gl.run(linear_model.on("torch", device="cpu"))
        assert_trees_close(actual, gl.run(gl.convert(linear_model, "onnx").model))
        assert matmul_settings.fp32_precision == "bf16"
    finally:
        matmul_settings.fp32_precision = "none"


def test_the_profile_counts_the_flops_of_a_linear_layer(linear_model):
    assert gl.profile(linear_model).table.loc["linear", "flops"] == 2 * 3 * 4 * 2
