"""Each rule matches, declines its near misses, and preserves the outputs at several sizes."""

import ast
import re

import numpy as np
import onnx
import pytest

import graphlab as gl
from tests.support.builders import (
    SHARED_DIRECTORY,
    make_random_array,
    needs_shared,
    parse_model,
    rewrite_and_verify,
    run_onnxruntime,
)

WEIGHTS = {
    "g": make_random_array(2, seed=1),
    "be": make_random_array(2, seed=2),
    "m": make_random_array(2, seed=3),
    "v": np.float32([0.5, 2]),
    "w": make_random_array(2, 2, 3, 3),
    "grouped": make_random_array(2, 1, 3, 3),
    "b": make_random_array(2, seed=4),
    "yes": np.array(True),
    "channel": make_random_array(2, 1, 1),
    "row": make_random_array(4),
    "gamma": make_random_array(4, seed=5),
    "square": make_random_array(2, 2, seed=6),
    "w_again": make_random_array(2, 2, 3, 3),
    "ones5": np.ones((3, 1, 1, 1, 1), np.float32),
    "zeros4": np.zeros(4, np.float32),
}


LITERAL = re.compile(r"#(\[.*?\]|[-\d.e]+)")


def build_model(text, opset=18):
    """A model of the ops in `text`, with the input x of shape [n, 2, h, 4] and the output y.

    In `text`, #1.5 is a float constant, #2 an integer and #[0, 1] a list. Functions follow "||".
    """
    weights = {name: array for name, array in WEIGHTS.items() if re.search(rf"\b{name}\b", text)}

    def store_literal(match):
        name = f"k{len(weights)}"
        dtype = np.float32 if "." in match[1] else np.int64
        weights[name] = dtype(ast.literal_eval(match[1]))
        return name

    body, _, functions = LITERAL.sub(store_literal, text).partition("||")
    proto = parse_model(f"(float[n, 2, h, 4] x) => (y) {{ {body} }} {functions}", opset, **weights)
    y = run_onnxruntime(proto, FEEDS[0])["y"]
    element_type = onnx.helper.np_dtype_to_tensor_dtype(y.dtype)
    value_info = onnx.helper.make_tensor_value_info("y", element_type, [None] * y.ndim)
    proto.graph.output[0].CopyFrom(value_info)
    return proto


FEEDS = [
    {"x": 3 * make_random_array(1, 2, 4, 4)},
    {"x": 3 * make_random_array(3, 2, 3, 4, seed=1)},
    {"x": np.zeros((2, 2, 6, 4), "f")},
]
CONV = "c = Conv<pads = [1, 1, 1, 1]>(x, w, b)"
NORM = "BatchNormalization<epsilon = 0.1>(c, g, be, m, v)"
POOLED = "p = GlobalAveragePool(x)  f = Flatten(p)"
BATCH = "s = Shape(x)  n = Gather(s, #[0])"
IF = """y = If({}) <then_branch = t () => (p) {{ p = Identity(i) }},
    else_branch = e () => (q) {{ q = Abs(x) }}>"""
SWISH = "a = Add(x, #3.0)  c = Clip(a, #0.0, #6.0)  p = Mul(x, c)"
ERF = "d = Div(x, #1.4142135)  e = Erf(d)  a = Add(e, #1.0)"
SQUARED_DEVIATION = "u = ReduceMean(x, #[-1])  d = Sub(x, u)  p = Pow(d, #2.0)"
STANDARD_DEVIATION = "e = Add(s, #1.0e-5)  r = Sqrt(e)"
TWICE = '|| <domain: "local", opset_import: ["": 18]> Twice <k: float = 0.5> (a) => (z) {'
TWICE += "l = LeakyRelu<alpha: float = @k>(a)  z = Add(l, l) }"

OPSET_18_CASES = [
    # redundant ops
    ("a = Exp(x)  dead = Neg(a)  y = Relu(x)", "Relu"),
    ("a = Relu(x)  d = Dropout(a)  y = Identity(d)", "Relu"),
    ("y = Dropout<seed = 1>(x, #0.5, yes)", "Dropout"),
    ("y = Identity(x)", "Identity"),
    (
        "t = Transpose<perm = [0, 2, 3, 1]>(x)  e = Elu(t)  y = Transpose<perm = [0, 3, 1, 2]>(e)",
        "Elu",
    ),
    ("t = Transpose<perm = [0, 2, 3, 1]>(x)  y = Elu(t)", "Transpose Elu"),
    ("k = CastLike(#2, x)  y = Mul(x, k)", "Mul"),
    ("s = SplitToSequence<axis = 1, keepdims = 0>(x)  y = SequenceAt(s, #1)", "Gather"),
    ("s = SplitToSequence<axis = 3>(x, #3)  y = SequenceAt(s, #-1)", "Split"),
    ("s = SplitToSequence<axis = 2>(x, #2)  y = SequenceAt(s, #1)", "SplitToSequence SequenceAt"),
    ("a = Abs(x)  s = SequenceConstruct(x, a)  y = SequenceAt(s, #1)", "Abs"),
    ("a = Mul(x, #2.0)  c = Mul(#2.0, x)  y = Sub(a, c)", "Mul Sub"),
    ("a = Sub(x, #2.0)  c = Sub(#2.0, x)  y = Mul(a, c)", "Sub Sub Mul"),
    ("a = Elu<alpha = 1.0>(x)  c = Elu<alpha = 2.0>(x)  y = Add(a, c)", "Elu Elu Add"),
    ("a = Conv(x, w)  c = Conv(x, w_again)  y = Mul(a, c)", "Conv Mul"),
    ("a = Add(x, zeros4)  c = Mul(#1.0, a)  y = Relu(c)", "Relu"),
    ("a = Sub(#0.0, x)  c = Pow(#1.0, a)  y = Div(#1.0, c)", "Sub Pow Div"),
    ("a = Abs(x)  c = Add(a, #1.0e-30)  y = Div(x, c)", "Abs Add Div"),
    ("y = Mul(x, ones5)", "Mul"),
    ("a = Relu(x)  c = Abs(x)  y = Where(yes, a, c)", "Relu"),
    (
        "c = Cast<to = 1>(x)  k = Concat<axis = 1>(c)  "
        "p = Pad(k, #[0, 0, 0, 0, 0, 0, 0, 0])  y = Relu(p)",
        "Relu",
    ),
    ("s = Slice(x, #[0], #[2], #[1])  y = Relu(s)", "Relu"),
    ("s = Slice(x, #[0], #[4], #[2])  y = Relu(s)", "Slice Relu"),
    ("s = Shape(x)  e = Expand(x, s)  y = Relu(e)", "Relu"),
    # folding
    ("k = Constant<value_float = 4.0>()  r = Sqrt(k)  y = Mul(x, r)", "Mul"),
    ("r = RandomUniformLike<seed = 1.0>(row)  y = Mul(x, r)", "RandomUniformLike Mul"),
    (
        "z = ConstantOfShape(#[9000])  t = ReduceSum(z)  y = Add(x, t)",
        "ConstantOfShape ReduceSum Add",
    ),
    ("s = Shape(x)  c = Gather(s, #1)  f = Cast<to = 1>(c)  y = Mul(x, f)", "Mul"),
    ("t = Slice(x, #[0], #[4], #[2])  s = Shape(t)  y = Gather(s, #2)", "Slice Shape Gather"),
    (f"{BATCH}  t = Concat<axis = 0>(n, #[-1])  y = Reshape(x, t)", "Reshape"),
    (f"{BATCH}  t = Concat<axis = 0>(#[-1], n)  y = Reshape(x, t)", "Shape Gather Concat Reshape"),
    ("r = Relu(x)  a = Shape(x)  c = Shape(r)  y = Add(a, c)", "Shape Add"),
    # chains
    ("a = Reshape(x, #[-1, 8])  y = Reshape(a, #[4, -1])", "Reshape"),
    ("a = Reshape(x, #[-1, 4])  y = Reshape(a, #[0, 2, 2])", "Reshape"),
    ("a = Unsqueeze(x, #[1])  s = Squeeze(a, #[-4])  y = Relu(s)", "Relu"),
    ("a = Unsqueeze(x, #[1])  y = Unsqueeze(a, #[0, -1])", "Unsqueeze"),
    ("p = GlobalMaxPool(x)  a = Squeeze(p, #[2])  y = Squeeze(a, #[2])", "GlobalMaxPool Squeeze"),
    (
        "a = Transpose<perm = [0, 2, 3, 1]>(x)  t = Transpose<perm = [0, 3, 1, 2]>(a)  y = Relu(t)",
        "Relu",
    ),
    ("a = Transpose<perm = [0, 2, 3, 1]>(x)  y = Transpose(a)", "Transpose"),
    ("a = Slice(x, #[1], #[4], #[2])  y = Slice(a, #[1, 0], #[9, -1], #[-2, 3])", "Slice"),
    ("a = Slice(x, #[1], #[-1], #[2])  y = Slice(a, #[0], #[1], #[2])", "Slice Slice"),
    ("a = Cast<to = 11>(x)  c = Cast<to = 1>(a)  y = Relu(c)", "Relu"),
    ("a = Cast<to = 10>(x)  y = Cast<to = 1>(a)", "Cast Cast"),
    ("a = Concat<axis = 1>(x, x)  r = Relu(x)  y = Concat<axis = 1>(r, a)", "Relu Concat"),
    # linear layers
    (f"{CONV}  y = {NORM}", "Conv"),
    (f"{CONV}  n = {NORM}  y = Add(n, c)", "Conv BatchNormalization Add"),
    (
        f"{CONV}  y, p, q = BatchNormalization<training_mode = 1>(c, g, be, m, v)",
        "Conv BatchNormalization",
    ),
    (f"c = ConvTranspose(x, w)  y = {NORM}", "ConvTranspose"),
    (f"c = ConvTranspose<group = 2>(x, grouped, b)  y = {NORM}", "ConvTranspose"),
    (
        f"{POOLED}  c = Gemm<alpha = 2.0, beta = 3.0>(f, square, b)  y = {NORM}",
        "GlobalAveragePool Flatten Gemm",
    ),
    (f"{CONV}  a = Sub(c, channel)  p = Mul(channel, a)  y = Div(p, #3.0)", "Conv"),
    (f"{CONV}  y = Add(c, row)", "Conv Add"),
    (f"{CONV}  y = Sub(channel, c)", "Conv Sub"),
    ("c = Conv(x, w)  y = Add(c, b)", "Conv Add"),
    ("h = Div(x, #3.0)  y = Conv<pads = [1, 1, 1, 1]>(h, w, b)", "Conv"),
    ("p = Pad(x, #[0, 0, 1, 2, 0, 0, 0, 1])  y = Conv<pads = [0, 1, 1, 0]>(p, w)", "Conv"),
    ("p = Pad(x, #[1, 2], , #[-1])  y = Conv(p, w)", "Conv"),
    ('p = Pad<mode = "edge">(x, #[0, 0, 1, 1, 0, 0, 1, 1])  y = Conv(p, w)', "Pad Conv"),
    ('p = Pad(x, #[0, 0, 1, 1, 0, 0, 1, 1])  y = Conv<auto_pad = "SAME_UPPER">(p, w)', "Pad Conv"),
    ("p = Pad(x, #[0, 0, 1, 1, 0, 0, 1, 1])  y = ConvTranspose(p, w)", "Pad ConvTranspose"),
    (f"{POOLED}  c = MatMul(f, square)  y = Add(b, c)", "GlobalAveragePool Flatten Gemm"),
    (
        f"{POOLED}  c = MatMul(f, square)  y = Add(c, channel)",
        "GlobalAveragePool Flatten MatMul Add",
    ),
    (f"{POOLED}  t = Transpose(f)  y = Gemm(t, f)", "GlobalAveragePool Flatten Gemm"),
    # formulas
    (f"{SWISH}  y = Div(p, #6.0)", "HardSwish"),
    (f"{SWISH}  y = Div(p, #6.01)", "Add Clip Mul Div"),
    ("s = HardSigmoid<alpha = 0.16666667>(x)  y = Mul(s, x)", "HardSwish"),
    ("s = HardSigmoid(x)  y = Mul(s, x)", "HardSigmoid Mul"),
    (f"{ERF}  p = Mul(x, a)  y = Mul(p, #0.5)", "Div Erf Add Mul Mul"),
    (
        f"{SQUARED_DEVIATION}  s = ReduceMean(p, #[3])  {STANDARD_DEVIATION}  "
        "n = Div(d, r)  k = Mul(n, gamma)  y = Add(k, row)",
        "LayerNormalization",
    ),
    (
        f"{SQUARED_DEVIATION}  s = ReduceMean(p, #[2, 3])  {STANDARD_DEVIATION}  y = Div(d, r)",
        "ReduceMean Sub Pow ReduceMean Add Sqrt Div",
    ),
    # bodies
    (f"a = Neg(x)  i = Identity(a)  {IF.format('yes')}", "Neg"),
    (f"i = Neg(x)  s = Size(x)  big = Greater(s, #40)  {IF.format('big')}", "Neg Size Greater If"),
    (f"a = local.Twice(x)  y = local.Twice<k = 0.1>(a) {TWICE}", "LeakyRelu Add LeakyRelu Add"),
]
CUBIC = """c = Pow(x, #3.0)  k = Mul(c, #0.044715)  s = Add(x, k)
    u = Mul(s, #0.7978846)  t = Tanh(u)  a = Add(t, #1.0)"""
MEAN_SQUARE = "p = Mul(x, x)  s = ReduceMean(p, #[-1])"
OTHER_OPSET_CASES = [
    (11, f"{SWISH}  y = Div(p, #6.0)", "HardSigmoid Mul"),
    (9, "p = Pad<pads = [0, 0, 1, 1, 0, 0, 1, 1]>(x)  y = Conv(p, w)", "Conv"),
    (9, "p = Pad<pads = [0, 0, 1, 1, 0, 0, 1, 1], value = 1.0>(x)  y = Conv(p, w)", "Pad Conv"),
    (
        9,
        "a = Slice<starts = [1], ends = [2], axes = [1]>(x)  "
        "y = Slice<starts = [0], ends = [1]>(a)",
        "Slice",
    ),
    (11, "a = Unsqueeze<axes = [0]>(x)  y = Unsqueeze<axes = [2]>(a)", "Unsqueeze"),
    (20, f"{ERF}  p = Mul(x, a)  y = Mul(p, #0.5)", "Gelu"),
    (20, f"{ERF}  half = Div(x, #2.0)  y = Mul(a, half)", "Gelu"),
    (20, f"{ERF}  r = Relu(x)  p = Mul(r, a)  y = Mul(p, #0.5)", "Div Erf Add Relu Mul Mul"),
    (20, f"{CUBIC}  half = Mul(x, #0.5)  y = Mul(half, a)", "Gelu"),
    (
        23,
        f"{MEAN_SQUARE}  {STANDARD_DEVIATION}  i = Reciprocal(r)  n = Mul(x, i)  y = Mul(gamma, n)",
        "RMSNormalization",
    ),
]
ALL_CASES = [(18, *case) for case in OPSET_18_CASES] + OTHER_OPSET_CASES


@pytest.mark.parametrize(("opset", "text", "expected_ops"), ALL_CASES)
def test_rule_matches_or_declines(opset, text, expected_ops, tmp_path):
    assert rewrite_and_verify(build_model(text, opset), FEEDS, tmp_path) == expected_ops.split()


def test_every_simplify_pass_has_a_test_case():
    untested_names = {graph_pass.name for graph_pass in gl.passes.PASSES["simplify"]}
    for opset, text, _ in ALL_CASES:
        history = gl.rewrite(build_model(text, opset), verify=False)
        untested_names -= {step.rule for step in history.steps}
    assert untested_names == set()


def test_every_pass_has_an_explanation_and_source():
    for group in gl.passes.PASSES.values():
        for graph_pass in group:
            assert graph_pass.explanation
            assert "def " in graph_pass.source


@needs_shared
def test_shared_regression_models_keep_their_outputs(tmp_path):
    paths = sorted((SHARED_DIRECTORY / "data/rewrite-traps").glob("*.onnx"))
    assert paths
    for path in paths:
        rewrite_and_verify(onnx.load(path), dict(np.load(path.with_suffix(".npz"))), tmp_path)


def test_declared_intermediate_shapes_are_ignored(tmp_path):
    proto = build_model("r = Relu(x)  s = Shape(r)  y = Gather(s, #0)")
    proto.graph.value_info.append(
        onnx.helper.make_tensor_value_info("r", onnx.TensorProto.FLOAT, [1, 2, 4, 4])
    )
    assert gl.run(gl.rewrite(proto, inputs=FEEDS[0]).model, FEEDS[1])["y"] == 3


def test_dimensions_of_equal_name_are_not_assumed_equal(tmp_path):
    proto = parse_model("(float[n] a, float[n] b) => (int64[1] y) { s = Add(a, b)  y = Shape(s) }")
    feeds = {"a": make_random_array(1), "b": make_random_array(5)}
    assert rewrite_and_verify(proto, feeds, tmp_path) == ["Add", "Shape"]


def test_float16_weights_are_not_folded_out_of_their_range():
    for scale in (1e4, 1e-7):
        weights = {"w": np.full((1, 1, 1), 30, np.float16), "s": np.float16(scale)}
        proto = parse_model(
            "(float16[1, 1, 2] x) => (float16[1, 1, 2] y) { c = Conv(x, w)  y = Mul(c, s) }",
            **weights,
        )
        assert len(gl.rewrite(proto, verify=False).model.graph) == 2


LOOP = """y, rows = Loop(#3, yes, x) <
    body = iteration (int64 i, bool go, float[n, 2, h, 4] a) => (more, next, seen) {{
    more = {}  f = Cast<to = 1>(i)  next = Add(a, f)  seen = Relu(a) }}>"""


def test_loop_is_unrolled_only_with_a_fixed_trip_count(tmp_path):
    proto = build_model(
        LOOP.format("Identity(go)").replace("y, rows", "last, rows") + " y = Add(rows, last)"
    )
    op_types = rewrite_and_verify(proto, FEEDS, tmp_path, ["unroll_loop", "simplify"])
    assert "Loop" not in op_types
    assert op_types.count("Add") == 3
    body = LOOP.format("Less(peak, #9.0)").replace(
        "more =", "peak = ReduceMax<keepdims = 0>(a)  more ="
    )
    history = gl.rewrite(build_model(body), "unroll_loop")
    assert history.why_not("unroll_loop", "y_op").startswith("it may stop early")
