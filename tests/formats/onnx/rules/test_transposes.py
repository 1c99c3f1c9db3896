"""Transposes cancel across layout-agnostic ops, and never become more."""

import numpy as np
import pytest

import graphlab as gl
from tests.support.builders import make_random_array, parse_model
from tests.support.graph_builder import (
    GraphBuilder,
    assert_same_outputs,
    count_ops,
    parametrize_seeds,
    save_rewritten_model,
)

TO_NCHW = "Transpose<perm = [0, 3, 1, 2]>"
TO_NHWC = "Transpose<perm = [0, 2, 3, 1]>"
WEIGHTS = {
    "row": make_random_array(3),
    "plane": make_random_array(4, 5, 3),
    "pads": np.int64([0, 1, 2, 0, 0, 3, 1, 0]),
    "scales": np.float32([1, 2, 3, 1]),
    "starts": np.int64([1]),
    "ends": np.int64([3]),
    "last": np.int64([-1]),
    "spatial": np.int64([1, 2]),
    "repeats": np.int64([1, 2, 1, 3]),
    "gate_shape": np.int64([-1, 1, 1, 3]),
    "step": np.float32(0.05),
}


@pytest.mark.parametrize(
    "text",
    [
        "e = Elu(t)",
        "s = Sigmoid(t)  e = Mul(t, s)",
        "e = PRelu(t, row)",
        "e = Sub(plane, t)",
        "c = Greater(t, row)  e = Where(c, t, plane)",
        "a = Abs(t)  e = Concat<axis = -1>(t, a)",
        "a, b = Split<axis = 1, num_outputs = 2>(t)  e = Max(a, b)",
        "e = Softmax(t)",
        'e = Pad<mode = "edge">(t, pads)',
        'e = Resize<mode = "linear">(t, , scales)',
        "e = Slice(t, starts, ends, last)",
        "e = Tile(t, repeats)",
        "m = ReduceMax(t, last)  e = Sub(t, m)",
        "m = ReduceMean<keepdims = 0>(t, spatial)  g = Reshape(m, gate_shape)  e = Mul(t, g)",
        "q = QuantizeLinear(t, step)  e = DequantizeLinear(q, step)",
    ],
)
def test_opposite_transposes_cancel(text, tmp_path):
    body = f"t = {TO_NHWC}(x)  {text}  y = {TO_NCHW}(e)"
    proto = parse_model(f"(float[n, 3, 4, 5] x) => (float[?, ?, ?, ?] y) {{ {body} }}", **WEIGHTS)
    rewritten = save_rewritten_model(proto, "simplify", tmp_path)
    assert count_ops(rewritten.graph, "Transpose") == 0
    assert_same_outputs(rewritten, proto, {"x": make_random_array(2, 3, 4, 5)})


def test_transposes_cancel_inside_a_loop_body(tmp_path):
    text = f"""(float[1, 3, 4, 5] x, int64 count) => (float[1, 3, 4, 5] y) {{
        y = Loop(count, , x) <body = b (int64 i, bool go, a) => (more, next) {{
            more = Identity(go)  t = {TO_NHWC}(a)  e = Add(t, row)  next = {TO_NCHW}(e) }}> }}"""
    proto = parse_model(text, row=WEIGHTS["row"])
    rewritten = save_rewritten_model(proto, "simplify", tmp_path)
    assert count_ops(rewritten.graph, "Transpose") == 0
    assert_same_outputs(
        rewritten, proto, {"x": make_random_array(1, 3, 4, 5), "count": np.array(3)}
    )


def test_a_channels_last_layer_norm_keeps_its_axis(tmp_path):
    text = f"""(float[1, 3, 4, 5] x) => (float[1, 3, 4, 5] y) {{ t = {TO_NHWC}(x)
        m = ReduceMean(t, last)  d = Sub(t, m)  p = Mul(d, d)  v = ReduceMean(p, last)
        a = Add(v, step)  r = Sqrt(a)  n = Div(d, r)  e = Mul(n, row)  y = {TO_NCHW}(e) }}"""
    rewritten = save_rewritten_model(parse_model(text, **WEIGHTS), "simplify", tmp_path)
    assert count_ops(rewritten.graph, "LayerNormalization") == 1


def add_random_op(builder, rng, values, rank, permutation):
    """Add an op whose output has `rank` axes of size 3, like each of `values`."""
    x, other = (str(name) for name in rng.choice(values[-4:], 2))
    axis = int(rng.integers(-rank, rank))
    choice = rng.integers(11)
    if choice < 3:
        permutations = [permutation, np.argsort(permutation), rng.permutation(rank)]
        return builder.add_op("Transpose", x, perm=permutations[choice].tolist())
    if choice == 3:
        return builder.add_op(str(rng.choice(["Tanh", "Elu", "Neg"])), x)
    if choice == 4:
        return builder.add_op(str(rng.choice(["Add", "Sub", "Max"])), x, other)
    if choice == 5:
        shape = rng.choice([1, 3], rng.integers(rank + 1))
        return builder.add_op("Sub", rng.standard_normal(shape).astype(np.float32), x)
    if choice == 6:
        keepdims = int(rng.integers(2))
        reduced = builder.add_op("ReduceSum", x, np.int64([axis]), keepdims=keepdims)
        return builder.add_op("Add", other, reduced)
    if choice == 7:
        joined = builder.add_op("Concat", x, other, axis=axis)
        return builder.add_op("Slice", joined, np.int64([2]), np.int64([5]), np.int64([axis]))
    if choice == 8:
        shifts = rng.integers(-1, 2, rank)
        return builder.add_op("Pad", x, np.concatenate([shifts, -shifts]))
    if choice == 9:
        return builder.add_op("Softmax", x, axis=axis)
    return builder.add_op("MatMul", x, rng.standard_normal((3, 3), np.float32))


@parametrize_seeds(20, 400)
def test_random_graphs_keep_their_outputs_and_gain_no_transpose(seed, tmp_path):
    rng = np.random.default_rng(seed)
    rank = int(rng.integers(2, 6))
    permutation = rng.permutation(rank)
    builder = GraphBuilder(int(rng.choice([13, 18])))
    values = [builder.add_input(np.float32, [3] * rank, "x")]
    for _ in range(rng.integers(4, 20)):
        values.append(add_random_op(builder, rng, values, rank, permutation))
    proto = builder.build_model(*dict.fromkeys([values[-1], str(rng.choice(values[1:]))]))
    rewritten = save_rewritten_model(proto, "simplify", tmp_path)
    assert count_ops(rewritten.graph, "Transpose") <= count_ops(proto.graph, "Transpose")
    assert_same_outputs(rewritten, proto, {"x": make_random_array(*[3] * rank, seed=seed)}, 1e-4)


def test_a_transpose_between_two_ops_of_a_region_is_counted_once():
    text = """(float[3, 3, 3] x) => (float[3, 3, 3] y) { t = Transpose<perm = [2, 1, 0]>(x)
        e = Elu(t)  a = Add(x, e)  y = Transpose<perm = [1, 2, 0]>(a) }"""
    history = gl.rewrite(parse_model(text), verify=False)
    assert sum(step.rule == "sink_transpose" for step in history.steps) <= 2
