"""The names of groups and dimensions, and the tensors in the view of a graph."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import graphlab as gl
from graphlab.ui.dim_names import DimNames
from graphlab.ui.graph_view import ItemType
from graphlab.ui.graph_view_builder import ModelView, build_graph_views
from graphlab.ui.tensor_panel import summarize_tensor
from graphlab.ui.workspace import Workspace
from tests.support.builders import parse_model

WIDTH = 4


class NetworkBuilder:
    """Builds a network whose ops have no scopes, so that groups come from its structure alone."""

    def __init__(self):
        self.nodes = []
        self.weights = []

    def add_op(self, op_type, *inputs, **attributes):
        names = [self.add_weight(x) if not isinstance(x, str) else x for x in inputs]
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [name], f"n{name}", **attributes))
        return name

    def add_weight(self, data):
        name = f"w{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.float32(data), name))
        return name

    def add_conv(self, x):
        return self.add_op("Conv", x, np.ones((WIDTH, WIDTH, 1, 1)))

    def add_conv_norm(self, x):
        return self.add_op("BatchNormalization", self.add_conv(x), *[np.ones(WIDTH)] * 4)

    def add_hard_swish(self, x):
        gate = self.add_op("Clip", self.add_op("Add", x, 3), 0, 6)
        return self.add_op("Div", self.add_op("Mul", x, gate), 6)

    def add_squeeze_excite(self, x):
        hidden = self.add_op("Relu", self.add_conv(self.add_op("GlobalAveragePool", x)))
        return self.add_op("Mul", x, self.add_op("HardSigmoid", self.add_conv(hidden)))

    def add_linear(self, x):
        return self.add_op("Add", self.add_op("MatMul", x, np.ones((WIDTH, WIDTH))), np.ones(WIDTH))

    def add_attention(self, x):
        query, key, value = (self.add_linear(x) for _ in range(3))
        scores = self.add_op("MatMul", query, self.add_op("Transpose", key, perm=[0, 1, 3, 2]))
        weights = self.add_op("Softmax", self.add_op("Add", scores, "mask"))
        return self.add_linear(self.add_op("MatMul", weights, value))

    def add_feed_forward(self, x):
        return self.add_linear(self.add_op("Relu", self.add_linear(x)))

    def build_model(self, output):
        shape = [1, WIDTH, WIDTH, WIDTH]
        x, mask, y = (
            helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
            for name in ("x", "mask", output)
        )
        is_masked = any("mask" in node.input for node in self.nodes)
        graph = helper.make_graph(self.nodes, "net", [x, mask] if is_masked else [x], [y])
        graph.initializer.extend(self.weights)
        opsets = [helper.make_opsetid("", 17)]
        return gl.load(helper.make_model(graph, opset_imports=opsets, ir_version=9))


def list_group_labels(model):
    view, *_ = build_graph_views(model)
    group_types = (ItemType.GROUP, ItemType.REPEAT_GROUP)
    return [view.label[item] for item in range(view.root) if view.item_type[item] in group_types]


def build_mobile_network():
    builder = NetworkBuilder()
    stem = builder.add_hard_swish(builder.add_conv_norm("x"))
    body = builder.add_squeeze_excite(builder.add_op("Relu", builder.add_conv_norm(stem)))
    return builder.build_model(builder.add_op("Add", stem, builder.add_conv_norm(body)))


def test_the_blocks_of_a_mobile_network_are_named():
    assert sorted(list_group_labels(build_mobile_network())) == [
        "Conv + BatchNorm",
        "Conv + BatchNorm + HardSwish",
        "Conv + BatchNorm + ReLU",
        "residual block",
        "squeeze-excite",
    ]


def test_blocks_have_the_same_names_in_another_dialect():
    blocks = NetworkBuilder()
    x = "x"
    for _ in range(2):
        x = blocks.add_op("Add", x, blocks.add_squeeze_excite(blocks.add_conv(blocks.add_conv(x))))
    converted_model = gl.convert(blocks.build_model(x), "ncnn", verify=False).model
    assert list_group_labels(converted_model).count("residual block") == 2
    assert list_group_labels(converted_model).count("squeeze-excite") == 2


def test_a_transformer_is_named_and_its_mask_is_no_shortcut():
    builder = NetworkBuilder()
    x = "x"
    for _ in range(3):
        x = builder.add_op("Add", x, builder.add_attention(x))
        x = builder.add_op("Add", x, builder.add_feed_forward(x))
    labels = list_group_labels(builder.build_model(x))
    assert labels.count("attention") == labels.count("residual feed-forward") == 3
    assert "transformer layer ×3" in labels
    assert "residual block" not in labels


def test_a_gate_from_another_tensor_is_no_silu():
    builder = NetworkBuilder()
    x = "x"
    for _ in range(4):
        x = builder.add_op("Mul", builder.add_conv(x), builder.add_op("Sigmoid", x))
        x = builder.add_op("Neg", x)
    assert not any("SiLU" in label for label in list_group_labels(builder.build_model(x)))


@pytest.mark.parametrize(
    ("dim", "expected_label", "expected_definition"),
    [
        ("2*batch_size", "2*batch", None),
        ("(sequence_length + 3)//4", "sequence/4", "(sequence + 3)//4"),
        ("Min(512, sequence_length)", "sequence₁", "Min(512, sequence)"),
        ("batch_size*sequence_length", "d₁", "batch*sequence"),
    ],
)
def test_a_long_dimension_has_a_short_name_and_a_definition(
    dim, expected_label, expected_definition
):
    text = "(float[batch_size, sequence_length] x) => (y) { y = Neg(x) }"
    dim_names = DimNames(gl.load(parse_model(text)).graph.inputs)
    assert dim_names.format_dim(dim) == expected_label
    assert dim_names.find_definitions([expected_label]).get(expected_label) == expected_definition


def test_different_dimensions_never_share_a_name():
    dim_names = DimNames(gl.load(parse_model("(float[h] x) => (y) { y = Neg(x) }")).graph.inputs)
    assert dim_names.format_dim("(h + 1)//2") != dim_names.format_dim("(h - 1)//2")


def test_the_view_lists_every_tensor_and_weight_with_its_own_shape():
    text = "(float[2, 10] x) => (y, b) { a, b = Split<axis = 1>(x, sizes)  y = Mul(a, scale) }"
    model = gl.load(parse_model(text, sizes=[3, 7], scale=np.ones(3, np.float32)))
    (view,) = build_graph_views(model)
    shapes = dict(zip(view.tensor_name, view.tensor_shape, strict=True))
    assert shapes == {"a": "2×3", "b": "2×7", "y": "2×3", "x": "2×10", "sizes": "2", "scale": "3"}
    assert view.tensor_name[-view.weight_count :] == ["sizes", "scale"]
    assert view.tensor_item[-view.weight_count :] == [0, 1]


def test_the_structure_of_a_view_needs_no_shape_inference():
    model = gl.load(gl.samples.cnn())
    model_view = ModelView(model)
    assert "types" not in vars(model)
    parents = list(model_view.views[0].parent)
    model_view.infer_labels()
    assert model_view.views == build_graph_views(model)
    assert model_view.views[0].parent == parents


def test_a_step_measures_the_dynamic_shapes_so_far_and_names_its_result():
    text = "(float[n] x) => (y) { a = Neg(x)  y = Concat<axis = 0>(a, a) }"
    workspace = Workspace(parse_model(text))
    analysis = workspace.analysis
    assert analysis.format_measured_shapes() == {}
    workspace.stepper.step()
    tensor_names = analysis.graph_views[0].tensor_name
    size = str(workspace.inputs["x"].size)
    shapes = {
        tensor_names[index]: text for index, text in analysis.format_measured_shapes().items()
    }
    assert shapes == {"x": size, "a": size}
    assert summarize_tensor(analysis, None, {}, as_integers=False).result["name"] == "a"


def test_the_error_overlay_marks_a_fault_in_a_subgraph_and_the_op_that_holds_it():
    text = """(float[3] x) => (float[3] y) {{ flag = Constant<value = bool {{1}}>()
        y = If(flag) <then_branch = a () => (float[3] p) {{ p = {}(x) }},
                      else_branch = b () => (float[3] q) {{ q = Abs(x) }}> }}"""
    model, reference = (parse_model(text.format(op_type)) for op_type in ("Neg", "Exp"))
    analysis = Workspace(model, reference=reference).analysis
    overlay = analysis.get_overlay("error")
    (faulty_op_name,) = overlay.nested_faults
    assert analysis.model.nodes[faulty_op_name].op_type == "Neg"
    assert overlay.faults == [1]
    assert overlay.values[1] >= overlay.nested_values[faulty_op_name] > 0.1
