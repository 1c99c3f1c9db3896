"""Loops unroll whenever their length is constant, and passes reach into subgraphs and functions."""

import numpy as np
import onnx
import pytest

import graphlab as gl
from graphlab.formats.onnx.shape_inference.sound import ShapeAnalysis
from tests.support.builders import make_random_array, parse_model
from tests.support.graph_builder import (
    GraphBuilder,
    assert_same_outputs,
    count_ops,
    parametrize_seeds,
    save_rewritten_model,
)

SEQUENCE_OPS = ("SequenceInsert", "SequenceErase", "SequenceAt", "ConcatFromSequence")


def add_derived_count(builder, rng, count):
    """Add ops that compute `count` from constants, or from the shape [4, 3] of the input 'x'."""
    choice = rng.integers(4)
    if choice == 0:
        return builder.add_weight(np.int64(count))
    if choice == 1:
        length = builder.add_op("Gather", builder.add_op("Shape", "x"), np.int64(0))
        return builder.add_op("Add", length, np.int64(count - 4))
    if choice == 2:
        root = builder.add_op("Sqrt", np.float32(count**2 + 0.5))
        return builder.add_op("Cast", root, to=onnx.TensorProto.INT64)
    rows = builder.add_op("SplitToSequence", "x", axis=1)
    return builder.add_op("Sub", builder.add_op("SequenceLength", rows), np.int64(3 - count))


@parametrize_seeds(12, 120)
def test_a_loop_of_constant_length_unrolls(seed, tmp_path):
    rng = np.random.default_rng(seed)
    builder = GraphBuilder(int(rng.choice([11, 13, 18])))
    builder.add_input(np.float32, [4, 3], "x")
    limit = add_derived_count(builder, rng, int(rng.integers(1, 6)))
    stop_kind = rng.choice(["trip count", "counter", "index", "shape"])

    body = GraphBuilder(parent=builder)
    index = body.add_input(np.int64, [])
    condition = body.add_input(bool, [])
    counter = body.add_op("Add", body.add_input(np.int64, []), np.int64(rng.integers(1, 3)))
    state = body.add_op("Tanh", body.add_op("Add", body.add_input(np.float32, [4, 3]), "x"))
    rows = body.add_op("Concat", body.add_input(np.float32, [None, 3]), state, axis=0)
    if stop_kind == "trip count":
        condition = body.add_op("Identity", condition)
    elif stop_kind == "shape":
        condition = body.add_op("Less", body.add_op("Size", rows), np.int64(40))
    else:
        condition = body.add_op("Less", counter if stop_kind == "counter" else index, limit)
    scanned = body.add_op("Mul", state, body.add_op("Cast", index, to=onnx.TensorProto.FLOAT))
    graph = body.build_graph([condition, counter, state, rows, scanned])

    trip_count = limit if stop_kind == "trip count" else rng.choice(["", "maximum"])
    if trip_count == "maximum":
        trip_count = builder.add_weight(np.int64(2**63 - 1))
    inputs = [str(trip_count), np.True_, np.int64(0), "x", "x"]
    proto = builder.build_model(*builder.add_op("Loop", *inputs, body=graph, output_count=4))
    rewritten = save_rewritten_model(proto, "unroll_loop", tmp_path)
    assert count_ops(rewritten.graph, "Loop") == 0
    assert_same_outputs(rewritten, proto, {"x": make_random_array(4, 3, seed=seed)})


@parametrize_seeds(5, 40)
def test_a_scan_of_static_length_unrolls(seed, tmp_path):
    rng = np.random.default_rng(seed)
    builder = GraphBuilder()
    builder.add_input(np.float32, [3, 3], "x")
    body = GraphBuilder(parent=builder)
    state, first, second = (body.add_input(np.float32, [3]) for _ in range(3))
    state = body.add_op("Tanh", body.add_op("Add", body.add_op("Mul", state, first), second))
    outputs = builder.add_op(
        "Scan",
        np.ones(3, np.float32),
        "x",
        "x",
        output_count=2,
        body=body.build_graph([state, body.add_op("Neg", state)]),
        num_scan_inputs=2,
        scan_input_axes=rng.integers(-2, 2, 2).tolist(),
        scan_input_directions=rng.integers(2, size=2).tolist(),
        scan_output_axes=rng.integers(-2, 2, 1).tolist(),
        scan_output_directions=rng.integers(2, size=1).tolist(),
    )
    proto = builder.build_model(*outputs)
    rewritten = save_rewritten_model(proto, "unroll_loop", tmp_path)
    assert count_ops(rewritten.graph, "Scan") == 0
    assert_same_outputs(rewritten, proto, {"x": make_random_array(3, 3, seed=seed)})


@parametrize_seeds(6, 60)
def test_a_sequence_of_known_elements_is_removed(seed, tmp_path):
    rng = np.random.default_rng(seed)
    builder = GraphBuilder(int(rng.choice([11, 18])))
    x = builder.add_input(np.float32, [3, 2], "x")
    sequence = builder.add_op("SplitToSequence", x)
    length = 3
    for _ in range(4):
        index = np.int64(rng.integers(-length, length))
        position = [index] if rng.integers(2) else []
        if length > 1 and rng.integers(3) == 0:
            sequence = builder.add_op("SequenceErase", sequence, *position)
            length -= 1
        else:
            item = builder.add_op("Tanh", builder.add_op("SequenceAt", sequence, index))
            sequence = builder.add_op("SequenceInsert", sequence, item, *position)
            length += 1
    attributes = {"axis": int(rng.integers(-2, 2)), "new_axis": int(rng.integers(2))}
    proto = builder.build_model(builder.add_op("ConcatFromSequence", sequence, **attributes))
    rewritten = save_rewritten_model(proto, "simplify", tmp_path)
    assert count_ops(rewritten.graph, *SEQUENCE_OPS) == 0
    assert_same_outputs(rewritten, proto, {"x": make_random_array(3, 2, seed=seed)})


def parse_loop(body, signature="(float[2, 4] x, int64 count)", **weights):
    text = f"""{signature} => (float[?, ?] y) {{ y = Loop(count, yes, x) <body =
        b (int64 i, bool go, a) => (more, next) {{ more = Identity(go)  {body} }}> }}"""
    return parse_model(text, yes=np.True_, **weights)


def test_a_loop_that_never_runs_is_its_inputs(tmp_path):
    proto = parse_loop("next = Neg(a)", "(float[2, 4] x)", count=np.int64(0))
    rewritten = save_rewritten_model(proto, "unroll_loop", tmp_path)
    assert count_ops(rewritten.graph, "Loop") == 0
    assert_same_outputs(rewritten, proto, {"x": make_random_array(2, 4)})


def test_a_trip_count_that_is_an_input_is_named():
    history = gl.rewrite(parse_loop("next = Neg(a)"), "unroll_loop", verify=False)
    assert "'count'" in history.why_not("unroll_loop", "y_op")


@pytest.mark.parametrize(
    ("body", "expected_dims"),
    [
        ("next = Neg(a)", [2, 4]),
        ("next = Concat<axis = 0>(a, x)", [None, 4]),
        ("next = Transpose(a)", [None, None]),
    ],
)
def test_only_the_dimensions_that_each_iteration_preserves_are_proven(body, expected_dims):
    model = gl.load(parse_loop(body))
    body_input = model.nodes["y_op"].attributes["body"].value.inputs[2]
    for value in (body_input, model.values["y"]):
        shape = ShapeAnalysis(model)[value].shape
        assert [dim if isinstance(dim, int) else None for dim in shape] == expected_dims


LAYER_FUNCTION = """(float[2, 4] x) => (float[2, 4] y) { y = local.Layer(x, w) }
    <domain: "local", opset_import: ["": 18]>
    Layer (a, b) => (z) { p = MatMul(a, b)  z = Neg(p) }"""


def count_float16_weights(proto):
    return sum(item.data_type == onnx.TensorProto.FLOAT16 for item in proto.graph.initializer)


def test_float16_reaches_a_loop_body_and_a_function(tmp_path):
    weight = make_random_array(4, 4) / 2
    feeds = {"x": make_random_array(2, 4)}
    for proto, extra_feeds in (
        (parse_loop("p = MatMul(a, w)  next = Tanh(p)", w=weight), {"count": np.array(2)}),
        (parse_model(LAYER_FUNCTION, w=weight), {}),
    ):
        rewritten = save_rewritten_model(proto, "float16", tmp_path)
        assert count_float16_weights(rewritten) == 1
        assert_same_outputs(rewritten, proto, feeds | extra_feeds, tolerance=0.01)


def test_float16_keeps_the_ops_of_a_named_call(tmp_path):
    proto = parse_model(LAYER_FUNCTION, w=make_random_array(4, 4))
    rewritten = save_rewritten_model(proto, gl.passes.float16(keep=["y_op"]), tmp_path)
    assert count_float16_weights(rewritten) == 0


def test_a_rule_reports_the_functions_that_it_skipped():
    proto = parse_model(LAYER_FUNCTION, w=make_random_array(4, 4))
    remove_negation = gl.rule("Neg")(lambda node, context: node.inputs[0])
    assert "Skipped the ops inside function 'Layer'" in repr(gl.rewrite(proto, remove_negation))
    assert gl.rewrite(proto, "fold_batch_norm").skipped == []
    assert gl.rewrite(proto, "simplify", verify=False).skipped == []


def test_equal_weights_of_two_branches_are_stored_once(tmp_path):
    text = """(float[2] x, bool flag) => (float[2] y) { y = If(flag) <
        then_branch = t () => (p) <float[2] a = {3, 4}> { p = Add(x, a) },
        else_branch = e () => (q) <float[2] b = {3, 4}> { q = Mul(x, b) }> }"""
    proto = parse_model(text)
    rewritten = save_rewritten_model(proto, "merge_weights", tmp_path)
    assert len(rewritten.graph.initializer) == 1
    for flag in (True, False):
        assert_same_outputs(rewritten, proto, {"x": make_random_array(2), "flag": np.array(flag)})
