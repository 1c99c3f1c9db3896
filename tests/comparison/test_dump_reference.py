"""Dumped tensors as the reference of `gl.diff`."""

import re

import numpy as np
import onnx
import pytest

import graphlab as gl
from graphlab.comparison.reference import is_dump
from tests.comparison.faulty_models import CNN, CONV_NAME, IMAGE, inject_fault, list_faulty_ops
from tests.support.builders import expect_graphlab_error

ARRAY_CONVERTERS = {
    "channels last": lambda array: np.moveaxis(array[0], 0, -1),
    "float16": lambda array: array.astype(np.float16).astype(np.float32),
}


def dump_layer_outputs(convert_array=np.asarray):
    stepper = gl.step(CNN, IMAGE).finish()
    names = [name for name in stepper.model.values if re.search("Relu|Conv|Add|Gemm|scores", name)]
    return {f"layer{index}": convert_array(stepper[name]) for index, name in enumerate(names)}


@pytest.mark.parametrize("dump_type", ["directory", "npz", "channels last", "float16"])
def test_dumps_localize_a_fault(dump_type, tmp_path):
    arrays = dump_layer_outputs(ARRAY_CONVERTERS.get(dump_type, np.asarray))
    np.savez(tmp_path / "dump.npz", **arrays)
    if dump_type == "npz":
        dump_path = tmp_path / "dump.npz"
    else:
        dump_path = tmp_path
        for name, array in arrays.items():
            np.save(tmp_path / name, array)

    gl.diff(CNN, dump_path, IMAGE).assert_ok()
    faulty_model = inject_fault(transform_weight=lambda weight: 1.1 * weight)
    assert list_faulty_ops(gl.diff(faulty_model, dump_path, IMAGE)) == [[CONV_NAME]]
    with expect_graphlab_error("Pass the inputs"):
        gl.diff(CNN, dump_path)


def test_dumps_without_the_output_are_not_ok():
    first_arrays = dict(list(dump_layer_outputs().items())[:4])
    diff = gl.diff(CNN, first_arrays, IMAGE)
    assert (diff.ok, diff.faults, diff.uncompared) == (False, [], ["scores"])


def test_model_directory_with_nested_arrays_is_not_a_dump(tmp_path):
    (tmp_path / "test_data").mkdir()
    np.save(tmp_path / "test_data" / "input.npy", IMAGE)
    assert is_dump(tmp_path)
    onnx.save(CNN, tmp_path / "model.onnx")
    assert not is_dump(tmp_path)
