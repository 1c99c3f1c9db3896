"""Edits by hand on ONNX. The saved file must declare the types that it computes."""

import numpy as np
import onnx
import pytest

import graphlab as gl
from graphlab import passes
from tests.support.builders import (
    assert_outputs_close,
    create_session,
    expect_graphlab_error,
    make_random_array,
    parse_model,
    run_onnxruntime,
)

X = make_random_array(2, 3)
BRANCH = """If(yes) <then_branch = t () => ({0}[N, 3] p) {{ p = Abs({1}) }},
                     else_branch = e () => ({0}[N, 3] q) {{ q = Neg({1}) }}>"""

# The model's outputs and ops, the edit, and the ops that the edit should leave.
CASES = {
    "last op": (
        "(int64[N, 1] y) { p = Softmax(x)  y = ArgMax<axis = 1>(p) }",
        passes.bypass("y_op"),
        "y = Softmax(x)",
    ),
    "map": (
        """(seq(map(int64, float)) y) {
            p = Relu(x)  y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1, 2]>(p) }""",
        passes.bypass("y_op"),
        "y = Relu(x)",
    ),
    "sequence": (
        "(seq(float) y) { p = Relu(x)  y = SplitToSequence(p) }",
        passes.bypass("y_op"),
        "y = Relu(x)",
    ),
    "only op": (
        "(int32[N, 3] y) { y = Cast<to = 6>(x) }",
        passes.bypass("y_op"),
        "y = Identity(x)",
    ),
    "inner op": (
        "(double[N, 3] y) { c = Cast<to = 11>(x)  n = Neg(c)  y = Abs(n) }",
        passes.bypass("c_op"),
        "y = Abs(x)",
    ),
    "after a custom op": (
        "(int32[N, 3] y) <float[N, 3] g> { g = com.microsoft.Gelu(x)  y = Cast<to = 6>(g) }",
        passes.bypass("y_op"),
        "y = com.microsoft.Gelu(x)",
    ),
    "after an undeclared custom op": (
        "(int32[N, 3] y) { g = com.microsoft.Gelu(x)  y = Cast<to = 6>(g) }",
        passes.bypass("y_op"),
        "y = com.microsoft.Gelu(x)",
    ),
    "before a custom op": (
        "(float16[N, 3] y) { c = Cast<to = 10>(x)  y = com.microsoft.Gelu(c) }",
        passes.bypass("c_op"),
        "y = com.microsoft.Gelu(x)",
    ),
    "before a body": (
        f"(double[N, 3] y) {{ c = Cast<to = 11>(x)  y = {BRANCH.format('double', 'c')} }}",
        passes.bypass("c_op"),
        "y = Abs(x)",
    ),
    "two ops": (
        """(float[N, 3] y) {
            q = QuantizeLinear(x, step)  d = DequantizeLinear(q, step)  y = Relu(d) }""",
        [passes.bypass("q_op"), passes.bypass("d_op")],
        "y = Relu(x)",
    ),
    "dynamic size": (
        "(float[1, 3] y) { y = ReduceSum(x, axes) }",
        passes.bypass("y_op"),
        "y = Identity(x)",
    ),
    "attribute": (
        "(int32[N, 3] y) { c = Cast<to = 6>(x)  y = Neg(c) }",
        passes.set_attribute("c_op", "to", 11),
        "c = Cast<to = 11>(x)  y = Neg(c)",
    ),
    "weight that holds axes": (
        "(float[1, 3] y) { s = ReduceSum(x, axes)  y = Neg(s) }",
        passes.replace_weight("axes", [1]),
        "s = ReduceSum(x, one)  y = Neg(s)",
    ),
}
WEIGHTS = {"yes": np.True_, "step": np.float32(0.1), "axes": np.int64([0]), "one": np.int64([1])}


def save_and_check(model, directory):
    model.save(directory / "saved.onnx")
    proto = onnx.load(directory / "saved.onnx")
    onnx.checker.check_model(proto, full_check=True)
    return proto


@pytest.mark.parametrize("name", CASES)
def test_edit_updates_the_declared_types(name, tmp_path):
    text, edit, expected_ops = CASES[name]
    proto = onnx.shape_inference.infer_shapes(parse_model(f"(float[N, 3] x) => {text}", **WEIGHTS))
    gl.rewrite(proto, edit, inputs=X).model.save(tmp_path / "m.onnx")
    expected = run_onnxruntime(
        parse_model(f"(float[N, 3] x) => (y) {{ {expected_ops} }}", **WEIGHTS), {"x": X}
    )
    assert_outputs_close(run_onnxruntime(tmp_path / "m.onnx", {"x": X}), expected)
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    declared_shape = create_session(tmp_path / "m.onnx").get_outputs()[0].shape
    for declared_size, size in zip(declared_shape, expected["y"].shape, strict=True):
        assert declared_size == size or not isinstance(declared_size, int)


def test_required_attribute_cannot_be_removed():
    proto = parse_model("(float[2] x) => (int32[2] y) { y = Cast<to = 6>(x) }")
    with expect_graphlab_error("Cast requires attribute 'to'"):
        gl.rewrite(proto, passes.set_attribute("y_op", "to", None), verify=False)


def test_set_attribute_corrects_a_fault(cnn):
    edit = passes.set_attribute("/block.1/second/BatchNormalization", "epsilon", 1e-5)
    assert gl.diff(gl.rewrite(gl.samples.cnn(True), edit).model, cnn).ok


def test_replace_weight_leaves_the_original_unchanged(cnn):
    edited_model = gl.rewrite(cnn, passes.replace_weight("head.weight", np.zeros((24, 10)))).model
    np.testing.assert_allclose(gl.run(edited_model)["scores"], 0.1, rtol=1e-6)
    assert gl.run(cnn)["scores"].std() > 1e-3


def test_added_output_is_saved(cnn, tmp_path):
    history = gl.rewrite(cnn, passes.add_output("/head/Gemm"), inputs=gl.samples.image())
    assert history.verified
    proto = save_and_check(history.model, tmp_path)
    assert run_onnxruntime(proto, {"image": make_random_array(2, 3, 64, 64)})


def test_added_output_equals_the_output_of_a_bypass(cnn):
    logits = gl.run(gl.rewrite(cnn, passes.bypass("/head/Softmax")).model)["scores"]
    outputs = gl.run(gl.rewrite(cnn, passes.add_output("/head/Gemm")).model)
    np.testing.assert_array_equal(outputs["/head/Gemm_output"], logits)


def test_replaced_weight_is_compared_by_its_new_data():
    text = """(float[2] x) => (float[2] y) {
        a = Mul(x, p)  r = Relu(x)  b = Mul(r, q)  s = Add(a, b)  y = Identity(s) }"""
    proto = parse_model(text, p=np.float32(2), q=np.float32(2))
    history = gl.rewrite(proto, ["merge_twins", "remove_identity"], verify=False)
    history.apply([passes.replace_weight("q", 5), passes.bypass("r_op"), "merge_twins"])
    assert gl.run(history.model, np.float32([1, 1]))["y"].tolist() == [7, 7]


def test_edit_leaves_no_stale_shapes(tmp_path):
    text = "(float[1, 1, 4, 4] x) => (float[1, 1, 4, 4] y) { c = Conv(x, w)  y = Relu(c) }"
    proto = onnx.shape_inference.infer_shapes(parse_model(text, w=make_random_array(1, 1, 1, 1)))
    edited_model = gl.rewrite(proto, passes.set_attribute("c_op", "strides", (2, 2))).model
    (output,) = save_and_check(edited_model, tmp_path).graph.output
    assert [dim.dim_value for dim in output.type.tensor_type.shape.dim] == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (passes.set_attribute("/stem/Conv", "stride", [1, 1]), "Did you mean 'strides'"),
        (passes.set_attribute("/stem/Conv", "strides", "one"), "strides takes ints"),
        (
            passes.set_attribute("/stem/Conv", "group", 2),
            r"step 0 \(set_attribute on '/stem/Conv'\) breaks the model",
        ),
        (passes.replace_weight("head.weight", np.zeros((10, 24))), r"is float32\[24, 10\]"),
        (passes.replace_weight("image", 0), "not a weight"),
        (passes.bypass("/stem/Relu", input=1), "it has no input 1"),
        (passes.bypass("/stem/Rel"), "Did you mean '/stem/Relu'"),
        (passes.add_output("nothing"), "has no tensor"),
        (len, "is not a pass"),
    ],
)
def test_invalid_edit_is_explained(cnn, edit, message):
    with expect_graphlab_error(message):
        gl.rewrite(cnn, edit)
