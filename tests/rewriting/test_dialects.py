"""Rules and edits on formats other than ONNX: a toy dialect, ncnn and C."""

import numpy as np
import onnx_ir as ir
import pytest

import graphlab as gl
from graphlab import passes
from graphlab.model import Format, Model
from graphlab.model.graph import create_weight
from graphlab.model.runtime import OpRuntime
from graphlab.rewriting.context import REWRITE_CONTEXTS, Context
from tests.support.builders import expect_graphlab_error, make_random_array, parse_model

X = np.float32([-1, 2])
WEIGHT = np.float32([10, 20])


class ToyRuntime(OpRuntime):
    name = "toy"

    def create_kernel(self, node):
        factor = node.attributes.get_float("factor", 1.0)
        kernels = {
            "Scale": lambda x: [x * np.float32(factor)],
            "Shift": lambda x, offset: [x + offset],
            "Copy": lambda x: [x],
        }
        return kernels[node.op_type]


class ToyFormat(Format):
    key = "toy"
    name = "Toy"
    suffix = ".toy"

    def get_runtimes(self):
        return [ToyRuntime]


class ToyContext(Context):
    identity_op_type = "Copy"


def create_toy_value(name):
    return ir.Value(name=name, type=ir.TensorType(ir.DataType.FLOAT), shape=ir.Shape([2]))


def create_toy_node(name, op_type, inputs, **attributes):
    attributes = ir.convenience.convert_attributes(attributes)
    outputs = [create_toy_value(f"{name}_output")]
    return ir.Node("toy", op_type, inputs, attributes, outputs=outputs, name=name)


@pytest.fixture
def toy_model():
    """y = 3 * (2 * x) + weight"""
    x = create_toy_value("x")
    weight = create_weight("weight", WEIGHT)
    double = create_toy_node("double", "Scale", [x], factor=2.0)
    triple = create_toy_node("triple", "Scale", double.outputs, factor=3.0)
    shift = create_toy_node("shift", "Shift", [*triple.outputs, weight])
    graph = ir.Graph([x], shift.outputs, nodes=[double, triple, shift], initializers=[weight])
    return Model(ir.Model(graph, ir_version=10), ToyFormat(), "toy")


def run_model(model, inputs):
    return list(gl.run(model, inputs).values())


@gl.rule("toy.Scale", format="toy")
def merge_scales(node, context):
    first = context.producer(node.inputs[0], "toy.Scale")
    gl.require(context.shape(first.inputs[0]) == (2,), "its shape is unexpected")
    gl.require(context.dtype(first.inputs[0]) == np.float32, "its type is unexpected")
    factor = first.attributes.get_float("factor") * node.attributes.get_float("factor")
    return context.op("Scale", first.inputs[0], factor=factor)


def test_user_rule_rewrites_a_toy_dialect(toy_model):
    history = gl.rewrite(toy_model, merge_scales)
    assert history.verified
    assert [(node.domain, node.op_type) for node in history.model.graph] == [
        ("toy", "Scale"),
        ("toy", "Shift"),
    ]
    assert history.model.types[history.model.get_value("triple_output")] == ("float32", (2,))
    assert "does not come from toy.Scale" in history.undo().why_not(merge_scales, "double")


def test_wrong_rule_on_a_toy_dialect_fails_verification(toy_model):
    remove_scale = gl.rule("toy.Scale", format="Toy")(lambda node, context: node.inputs[0])
    with expect_graphlab_error("step 0 .* changes the result"):
        gl.rewrite(toy_model, remove_scale)


@pytest.mark.parametrize(
    ("edit", "expected_outputs"),
    [
        (passes.set_attribute("double", "factor", 5), [15 * X + WEIGHT]),
        (passes.set_attribute("double", "factor", None), [3 * X + WEIGHT]),
        (passes.bypass("triple"), [2 * X + WEIGHT]),
        (passes.bypass("shift"), [6 * X]),
        (passes.replace_weight("weight", [1, 1]), [6 * X + 1]),
        (passes.add_output("double"), [6 * X + WEIGHT, 2 * X]),
    ],
)
def test_edit_changes_a_toy_dialect(toy_model, edit, expected_outputs):
    edited_model = gl.rewrite(toy_model, edit).model
    np.testing.assert_array_equal(run_model(edited_model, X), expected_outputs)
    np.testing.assert_array_equal(run_model(toy_model, X), [6 * X + WEIGHT])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (passes.set_attribute("double", "factors", 5), "Did you mean 'factor'"),
        (passes.set_attribute("double", "factor", "five"), "factor takes float"),
        (passes.bypass("shift", input=1), "'weight' is a weight"),
        (passes.add_output("weight"), "'weight' is a weight"),
        ("simplify", "Rules work on ONNX, and toy is not"),
        ([passes.bypass("triple"), "strip_quantization"], "Rules work on ONNX"),
        (gl.rule("toy.Scale")(lambda node, context: None), "Rules work on ONNX"),
    ],
)
def test_invalid_edit_of_a_toy_dialect_is_refused(toy_model, edit, message):
    with expect_graphlab_error(message):
        gl.rewrite(toy_model, edit, verify=False)


def test_registered_context_supplies_the_identity_op(toy_model, monkeypatch):
    bypass_all = [passes.bypass(name) for name in ("double", "triple", "shift")]
    with expect_graphlab_error("Toy has no identity op"):
        gl.rewrite(toy_model, bypass_all)
    monkeypatch.setitem(REWRITE_CONTEXTS._installed_references, "toy", f"{__name__}:ToyContext")
    edited_model = gl.rewrite(toy_model, bypass_all).model
    assert [node.op_type for node in edited_model.graph] == ["Copy"]
    np.testing.assert_array_equal(run_model(edited_model, X), [X])


IMAGE = make_random_array(1, 2, 6, 6)
KERNEL = make_random_array(3, 2, 3, 3, seed=1)


def build_network(ops="c = Conv(x, w)  t = Tanh(c)  y = Relu(t)", kernel=KERNEL):
    return parse_model(f"(float[1, 2, 6, 6] x) => (y) {{ {ops} }}", w=kernel)


@pytest.fixture
def ncnn_model(tmp_path):
    gl.convert(build_network(), "ncnn", verify=False).model.save(tmp_path / "original.param")
    return gl.load(tmp_path / "original.param")


@gl.rule("ncnn.ReLU", format="ncnn")
def replace_relu_by_clip(node, context):
    return context.op("Clip", node.inputs[0], min=0.0, max=1e9)


@pytest.mark.parametrize(
    ("edit", "expected_network"),
    [
        (replace_relu_by_clip, build_network()),
        (
            passes.set_attribute("c_op", "pad_left", 1),
            build_network("c = Conv<pads = [0, 1, 0, 0]>(x, w)  t = Tanh(c)  y = Relu(t)"),
        ),
        (
            passes.set_attribute("y_op", "slope", 2),
            build_network("c = Conv(x, w)  t = Tanh(c)  y = LeakyRelu<alpha = 2.0>(t)"),
        ),
        (passes.bypass("t_op"), build_network("c = Conv(x, w)  y = Relu(c)")),
        (
            [passes.bypass(name) for name in ("c_op", "t_op", "y_op")],
            build_network("y = Identity(x)"),
        ),
        (passes.replace_weight("c_op.weight", -KERNEL), build_network(kernel=-KERNEL)),
    ],
    ids=["rule", "int", "float", "bypass", "bypass all", "weight"],
)
def test_edited_ncnn_model_runs_and_saves(ncnn_model, edit, expected_network, tmp_path):
    edited_model = gl.rewrite(ncnn_model, edit, inputs=IMAGE[0]).model
    edited_model.save(tmp_path / "edited.param")
    (expected,) = run_model(expected_network, IMAGE)
    for model in (edited_model, gl.load(tmp_path / "edited.param")):
        (actual,) = run_model(model, IMAGE[0])
        np.testing.assert_allclose(actual, expected[0], atol=1e-5)
    assert edited_model.outputs["y"].shape == expected[0].shape


def test_added_ncnn_output_is_saved(ncnn_model, tmp_path):
    history = gl.rewrite(ncnn_model, passes.add_output("c_op"), inputs=IMAGE[0])
    assert history.save(tmp_path / "edited.param").verified
    outputs = gl.run(tmp_path / "edited.param", IMAGE[0])
    np.testing.assert_allclose(np.tanh(outputs["c"]).clip(0), outputs["y"], atol=1e-5)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (passes.set_attribute("c_op", "strides", 2), "Did you mean 'stride_"),
        (passes.set_attribute("c_op", "stride_w", 1.5), "stride_w takes int"),
        (passes.set_attribute("c_op", "kernel_w", 1), "would need weights of shapes"),
        (passes.set_attribute("c_op", "num_output", 0), "parameters would be invalid"),
        (passes.set_attribute("c_op", "bias_term", 1), "would need weights of shapes"),
        ("fold_batch_norm", "Rules work on ONNX"),
    ],
)
def test_invalid_ncnn_edit_is_refused(ncnn_model, edit, message):
    with expect_graphlab_error(message):
        gl.rewrite(ncnn_model, edit, verify=False)


def test_edit_of_c_cannot_change_a_size():
    history = gl.convert(build_network(), "c", verify=False)
    with expect_graphlab_error("only the value of a float attribute"):
        history.apply(passes.set_attribute("c_op", "stride", [2, 2]))
    with expect_graphlab_error("differ in shape"):
        history.apply(passes.bypass("c_op"))
    (actual,) = run_model(history.apply(passes.bypass("t_op")).model, IMAGE)
    (expected,) = run_model(build_network("c = Conv(x, w)  y = Relu(c)"), IMAGE)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
