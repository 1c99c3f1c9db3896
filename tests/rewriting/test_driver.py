"""The rewrite driver, with built-in rules and a user's own."""

import onnx
import pytest
import synthetic

import graphlab as gl
from graphlab import passes
from tests.support.builders import expect_graphlab_error, make_random_array, parse_model


@gl.rule("Div")
def multiply_by_inverse(node, context):
    """x / c = x * (1 / c)"""
    x, c = node.inputs
    gl.require(context.dtype(x).kind == "f", "integers would round")
    return context.op("Mul", x, 1 / context.array(c))


def test_targeted_rule_sees_the_ops_before_its_target():
    proto = parse_model("(float[2] x) => (float[2] y) { a = Exp(x)  b = Exp(x)  y = Add(a, b) }")
    history = gl.rewrite(proto, [])
    assert history.matches("merge_twins") == ["b_op"]
    assert "no earlier op" in history.why_not("merge_twins", "a_op")
    assert history.apply("merge_twins", at="b_op").steps[0].tensors == {"b": "a"}


def test_user_rule_behaves_like_a_built_in_rule(cnn):
    assert "is not a constant" in gl.rewrite(cnn, []).why_not(multiply_by_inverse, "/normalise/Div")
    history = gl.rewrite(cnn, ["fold_constants", multiply_by_inverse])
    assert history.verified
    assert history.steps[-1].source_pass.explanation == "x / c = x * (1 / c)"
    assert history.model.ops.loc["/normalise/Mul", "scope"] == "normalise"


def test_onnx_rule_receives_the_public_context_class(cnn):
    context_classes = set()

    @gl.rule("Relu")
    def record_context(node, context):
        context_classes.add(type(context))

    gl.rewrite(cnn, record_context)
    assert context_classes == {passes.Context}


@pytest.mark.parametrize(
    "selected_passes",
    ["simplify", ["simplify", "float16"], ["simplify", passes.set_opset(21)], "onnxruntime"],
    ids=["simplify", "float16", "set_opset", "onnxruntime"],
)
def test_new_ops_keep_the_scope_and_the_source_line(selected_passes):
    text = "(float[1, 2] x) => (float[1, 2] y) { p = MatMul(x, w)  y = Add(p, b) }"
    proto = parse_model(text, w=make_random_array(2, 2), b=make_random_array(2))
    stack_trace = 'File "net.py", line 7, in forward\n    return self.head(x)'
    metadata = {
        "pkg.torch.onnx.name_scopes": "['', 'head', 'linear']",
        "pkg.torch.onnx.stack_trace": stack_trace,
    }
    for node in proto.graph.node:
        onnx.helper.set_metadata_props(node, metadata)
    model = gl.rewrite(proto, selected_passes).model
    assert "Gemm" in {node.op_type for node in model.graph}
    for node in model.graph:
        assert model.format.get_scope(node) == "head"
        assert model.format.get_source_line(node) == "net.py:7: return self.head(x)"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda node, context: context.like(node), "never finishes"),
        (lambda node, context: context.op("Abs", node.outputs[0]), "needs the op itself"),
        (lambda node, context: node.inputs[3], "failed on op '/stem/Relu' .* IndexError"),
        (lambda node, context: "x", "must return"),
    ],
)
def test_faulty_rule_is_reported(cnn, function, message):
    with expect_graphlab_error(message):
        gl.rewrite(cnn, gl.rule("Relu")(function))


def test_deep_graph_needs_no_recursion():
    history = gl.rewrite(synthetic.build_redundant_chain(1000), verify=False)
    assert len(history.model.graph) == 2000
