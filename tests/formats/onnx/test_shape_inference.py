"""The two modes of ONNX shape inference, and where they must differ."""

import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper

import graphlab as gl
from graphlab.formats.onnx.shape_inference.sound import ShapeAnalysis
from graphlab.formats.onnx.shape_inference.value_info import broadcast_shapes
from tests.support.builders import make_random_array, parse_model

CONSTANTS = {
    "zero": np.int64([0]),
    "one": np.int64([1]),
    "three": np.int64([3]),
    "minus_one": np.int64([-1]),
    "int64_max": np.int64([2**63 - 1]),
    "start": np.int64(0),
    "step": np.int64(1),
    "pads": np.int64([0, 0, 1, 0, 0, 2]),
    "w": make_random_array(2, 4, 3),
}


def load_ops(ops, inputs=None):
    """A model whose `ops` compute y from x, of shape [n, 4, m]."""
    return gl.load(parse_model(f"(float[n, 4, m] x) => (y) {{ {ops} }}", **CONSTANTS), inputs)


def infer_sound_shape(model):
    """The proven shape of y, in terms of n and m. Any other symbol is '?'."""
    analysis = ShapeAnalysis(model)
    names = dict(zip(analysis[model.get_value("x")].shape, ["n", 4, "m"], strict=True))
    shape = analysis[model.get_value("y")].shape
    if shape is None:
        return None
    return tuple(dim if isinstance(dim, int) else names.get(dim, "?") for dim in shape)


@pytest.mark.parametrize(
    ("ops", "expected_shape"),
    [
        ("s = Shape(x)  y = Reshape(x, s)", ("n", 4, "m")),
        ("s = Concat<axis = 0>(zero, minus_one)  y = Reshape(x, s)", ("n", "?")),
        (
            "t = Shape<start = 1>(x)  s = Concat<axis = 0>(minus_one, t)  y = Reshape(x, s)",
            ("n", 4, "m"),
        ),
        ("s = Shape(x)  y = Expand(one, s)", ("n", 4, "m")),
        ("s = Shape(x)  t = Slice(s, one, three)  y = ConstantOfShape(t)", (4, "m")),
        ("s = Shape(x)  k = Gather(s, start)  y = Range(start, k, step)", ("n",)),
        ("y = GreaterOrEqual(x, x)", ("n", 4, "m")),
        ('s = Shape(x)  y = Resize(x, "", "", s)', ("n", 4, "m")),
        ("y = Slice(x, zero, three, zero)", ("?", 4, "m")),
        ("y = Slice(x, three, int64_max, one, minus_one)", ("?", "?", "?")),
        ("y = Pad(x, pads)", ("n", 4, "?")),
        ("y = Conv<pads = [1, 1]>(x, w)", ("n", 2, "m")),
        ("y = Conv<pads = [1, 0]>(x, w)", ("n", 2, "?")),
        ("y = Conv<pads = [1, 1], strides = [2]>(x, w)", ("n", 2, "?")),
        ("y = MaxPool<kernel_shape = [2], ceil_mode = 1>(x)", ("n", 4, "?")),
    ],
)
def test_sound_rule_gives_proven_dims(ops, expected_shape):
    assert infer_sound_shape(load_ops(ops)) == expected_shape


@pytest.mark.parametrize(
    ("ops", "expected_shape"),
    [
        ("y = Slice(x, zero, three, one)", ("n", 3, "m")),
        ("y = Pad(x, pads)", ("n", 4, "m + 3")),
        ("y = Conv<pads = [1, 1], strides = [2]>(x, w)", ("n", 2, "(m + 1)//2")),
        ("p, y = MaxPool<kernel_shape = [2]>(x)", ("n", 4, "m - 1")),
    ],
)
def test_best_effort_rule_gives_expressions(ops, expected_shape):
    assert load_ops(ops).outputs["y"].shape == expected_shape


def test_only_best_effort_mode_uses_example_inputs():
    model = load_ops("y = Relu(x)", make_random_array(2, 4, 5))
    assert model.outputs["y"].shape == (2, 4, 5)
    assert infer_sound_shape(model) == ("n", 4, "m")


def test_only_best_effort_mode_uses_declared_shape_of_custom_op():
    model = gl.load(parse_model("(float[n, 4, m] x) => (float[7] y) { y = acme.Mystery(x) }"))
    assert model.outputs["y"].shape == (7,)
    assert infer_sound_shape(model) is None


def test_sound_mode_does_not_import_best_effort_library():
    code = (
        "import sys, graphlab.formats.onnx.shape_inference.sound\n"
        "assert 'onnx_shape_inference' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_broadcast_of_different_symbols_is_unknown():
    assert broadcast_shapes(["a", "a", 1, "a"], ["a", "b", "b", 3]) == ["a", None, "b", 3]


@pytest.mark.parametrize("unnamed_dim", [-1, "?", None])
def test_unnamed_dims_are_dynamic_and_independent(unnamed_dim):
    proto = parse_model("(float[1, 1] x) => (y) { y = Concat<axis = 1>(x, x) }")
    input_info = helper.make_tensor_value_info("x", TensorProto.FLOAT, [unnamed_dim, unnamed_dim])
    proto.graph.input[0].CopyFrom(input_info)
    assert gl.load(proto).outputs["y"].shape == ("x_0", "2*x_1")
    assert gl.load(proto, make_random_array(3, 5)).outputs["y"].shape == (3, 10)


def test_nested_strides_simplify_to_one_division():
    text = """(float[1, 1, h, 8] x) => (y) {
        a = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)
        y = MaxPool<kernel_shape = [2, 2], strides = [2, 2], auto_pad = "SAME_UPPER">(a) }"""
    assert gl.load(parse_model(text)).outputs["y"].shape == (1, 1, "(h + 3)//4", 2)


def test_data_dependent_shape_becomes_static_with_inputs():
    proto = parse_model("(float[n] x) => (y) { y = NonZero(x) }")
    assert gl.load(proto).outputs["y"].shape == (1, "?")
    assert gl.load(proto, np.array([1, 0, 2], np.float32)).outputs["y"].shape == (1, 2)


def test_stale_declared_shape_is_ignored():
    proto = parse_model("(float[n, 4] x) => (y) <float[1, 4] a> { a = Relu(x)  y = Neg(a) }")
    assert gl.load(proto).tensors.loc["a", "shape"] == ("n", 4)
