"""A runtime that computes in a narrow type is lossy, and its faults are still found."""

import numpy as np
import onnx
import pytest
from faulty_runtime import Bug, FaultyRuntime

from tests.comparison.black_box.support import (
    FUSED_OPS,
    build_network,
    diff_bugs,
    diff_runtime,
    list_ops,
    mark_extended,
)
from tests.support.builders import make_random_array, parse_model, run_onnxruntime


@pytest.mark.parametrize("precision", ["bfloat16", *mark_extended("float16")])
@pytest.mark.parametrize("is_declared", [False, True])
def test_a_narrow_type_is_a_loss(precision, is_declared):
    options = {"precision": precision} if is_declared else {}
    diff, call_count = diff_bugs(precision=precision, options=options)
    assert (diff.status, diff.ok, diff.faults) == ("lossy", True, [])
    assert (f"computes in {precision}" in repr(diff)) != is_declared
    assert "The layers that lose most" in repr(diff)
    assert call_count == len(diff.test_cases) + 1


def test_rounded_weights_are_a_loss():
    def run_model(path, inputs):
        proto = onnx.load(path)
        for tensor in proto.graph.initializer:
            array = onnx.numpy_helper.to_array(tensor).astype(np.float16).astype(np.float32)
            tensor.raw_data = array.tobytes()
        return run_onnxruntime(proto, inputs)

    diff, _ = diff_runtime(run_model, vary_inputs=False)
    assert diff.status == "lossy"


@pytest.mark.parametrize("options", [{}, *mark_extended({"precision": "float16"})])
@pytest.mark.parametrize("ops", [["active2_op"], FUSED_OPS])
def test_a_fault_is_found_in_a_narrow_type(ops, options):
    diff, _ = diff_bugs(Bug("scale", ops), precision="float16", options=options)
    assert (diff.status, list_ops(diff)) == ("mismatch", [ops])


def test_one_wrong_element_is_found_in_a_narrow_type():
    def run_model(path, inputs):
        outputs = FaultyRuntime(precision="bfloat16")(path, inputs)
        outputs["y"][0, 0] += 0.5
        return outputs

    proto = parse_model("(float[256, 256] x) => (y) { y = Sin(x) }")
    diff, _ = diff_runtime(run_model, proto, make_random_array(256, 256))
    assert (diff.status, list_ops(diff)) == ("mismatch", [["y_op"]])


def test_sums_in_float16_are_a_loss():
    weight = make_random_array(1024, 32, seed=1)

    def run_model(path, inputs):
        terms = (inputs["x"][:, :, None] * weight).astype(np.float16)
        return {"y": np.cumsum(terms, axis=1)[:, -1].astype(np.float32)}

    proto = parse_model("(float[4, 1024] x) => (y) { y = MatMul(x, w) }", w=weight)
    diff, _ = diff_runtime(run_model, proto, make_random_array(4, 1024), vary_inputs=False)
    assert diff.status == "lossy"
    assert diff.output_error > 3e-3


def test_a_fault_of_the_size_of_a_narrow_types_error_is_no_loss():
    diff, _ = diff_bugs(Bug("scale", ["MatMul"], factor=1.0003))
    assert (diff.status, len(diff.faults)) == ("mismatch", 6)


@pytest.mark.extended
def test_a_declared_float32_is_not_replaced():
    options = {"precision": "float32"}
    diff, _ = diff_bugs(precision="float16", proto=build_network(1), options=options)
    assert diff.status == "mismatch"
    assert {fault.kind for fault in diff.faults} == {"precision"}


def test_an_overflow_of_float16_is_a_fault():
    text = "(float[4, 16] x) => (y) { a = Sin(x)  b = Mul(a, gain)  c = Div(b, gain)  y = Cos(c) }"
    proto = parse_model(text, gain=np.float32(1e5))
    diff, _ = diff_bugs(precision="float16", proto=proto, inputs=make_random_array(4, 16))
    assert list_ops(diff) == [["b_op"]]
    assert "overflows float16" in diff.faults[0].cause
