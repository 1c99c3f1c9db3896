"""Passes that ONNX Runtime and ONNX's version converter run."""

import numpy as np
import onnx
import pytest

import graphlab as gl
from graphlab import passes
from tests.support.builders import (
    assert_outputs_close,
    expect_graphlab_error,
    make_random_array,
    parse_model,
    run_onnxruntime,
)


def test_each_onnxruntime_level_has_its_own_steps():
    history = gl.rewrite(gl.samples.cnn(), passes.onnxruntime("extended"))
    assert history.verified
    step_index = [step.rule for step in history.steps].index("onnxruntime_extended")
    assert history.steps[step_index].removed == ["/stem/Conv", "/stem/Relu"]
    _, model_after = history.around(step_index)
    assert "FusedConv" in {node.op_type for node in model_after.graph}
    assert {step.rule for step in history.undo().steps} == {"onnxruntime_basic"}


def test_opset_upgrade_preserves_the_outputs(tmp_path):
    text = """(float[1, 2, 3, 3] x) => (float[1, 2, 6, 6] y) {
        r = Resize<mode = "linear">(x, s)  c = Conv(r, w)  y = Softmax(c) }"""
    proto = parse_model(text, 10, s=np.float32([1, 1, 2, 2]), w=make_random_array(2, 2, 1, 1))
    path = tmp_path / "upgraded.onnx"
    gl.rewrite(proto, passes.set_opset(21), verify=False).model.save(path)
    onnx.checker.check_model(path, full_check=True)
    assert onnx.load(path).opset_import[0].version == 21
    feeds = {"x": make_random_array(1, 2, 3, 3)}
    assert_outputs_close(run_onnxruntime(path, feeds), run_onnxruntime(proto, feeds))


def test_opset_downgrade_refuses_a_newer_op():
    proto = parse_model("(float[2] x) => (float[2] y) { y = Gelu(x) }", 20)
    with expect_graphlab_error("cannot go from opset 20 to 13"):
        gl.rewrite(proto, passes.set_opset(13))


@pytest.mark.parametrize(
    ("dtype", "min_version"), [("float", 4), ("float8e4m3fn", 9), ("uint4", 10), ("float8e8m0", 12)]
)
def test_ir_version_must_support_each_element_type(dtype, min_version):
    proto = parse_model(f"({dtype}[2] x) => ({dtype}[2] y) {{ y = Identity(x) }}", 24)
    history = gl.rewrite(proto, passes.set_ir_version(min_version), verify=False)
    assert history.model.ir.ir_version == min_version
    with expect_graphlab_error(f"needs IR version {min_version}"):
        gl.rewrite(proto, passes.set_ir_version(min_version - 1), verify=False)
