"""Integers, indices and recurrent layers in C, against ONNX Runtime."""

import itertools
import subprocess

import numpy as np
import onnx
import pytest
import zoo

import graphlab as gl
from tests.support.builders import (
    assert_outputs_close,
    download_or_skip,
    expect_graphlab_error,
    make_random_array,
    parse_model,
    run_onnxruntime,
)

INTEGER_STATEMENTS = {
    "embedded": ("float[2, 5, 6]", "Gather(table, ids)"),
    "columns": ("float[2, 2, 5]", "Gather<axis = 1>(x, small)"),
    "elements": ("float[2, 5]", "GatherElements<axis = 1>(x, small)"),
    "cropped": ("float[2, 5]", "GatherElements(table, ids)"),
    "coordinates": ("int64[2]", "GatherND(ids, pairs)"),
    "batched": ("int64[2]", "GatherND<batch_dims = 1>(ids, column)"),
    "scattered": ("float[2, 5]", "ScatterND(x, pairs, maxima)"),
    "assigned": ("float[2, 5]", "ScatterElements<axis = 1>(x, pairs, head)"),
    "quotient": ("int64[2, 5]", "Div(ids, minus_three)"),
    "remainder": ("int64[2, 5]", "Mod(ids, minus_three)"),
    "truncated": ("int32[2, 5]", "Cast<to = 6>(scaled)"),
    "positions": ("int64[2, 5]", "CumSum<exclusive = 1, reverse = 1>(ids, one)"),
    "total": ("int64[1, 1]", "ReduceSum(ids)"),
    "last_best": ("int64[2]", "ArgMax<axis = 1, keepdims = 0, select_last_index = 1>(small)"),
    "worst": ("int64[1, 5]", "ArgMin(x)"),
    "exclusive": ("bool[2, 5]", "Xor(mask, is_less)"),
    "negated": ("bool[2, 5]", "Not(mask)"),
    "selected": ("float[2, 5]", "Where(mask, x, logarithm)"),
    "is_nan": ("bool[2, 5]", "IsNaN(logarithm)"),
    "is_nonzero": ("bool[2, 5]", "Cast<to = 9>(small)"),
    "triangle": ("int64[2, 5]", "Trilu<upper = 0>(ids, one)"),
    "best": ("int64[2, 2]", "Identity(best_indices)"),
    "least": ("int64[2, 2]", "Identity(least_values)"),
    "transposed": ("int64[5, 2]", "Transpose(ids)"),
}


def make_integer_feeds(seed):
    rng = np.random.default_rng(seed)
    return {
        "ids": rng.integers(-9, 9, (2, 5)),
        "mask": rng.random((2, 5)) < 0.5,
        "x": make_random_array(2, 5, seed=seed),
    }


@pytest.fixture(scope="module")
def integer_models():
    outputs = ", ".join(f"{type_} {name}" for name, (type_, _) in INTEGER_STATEMENTS.items())
    body = "\n".join(f"{name} = {call}" for name, (_, call) in INTEGER_STATEMENTS.items())
    proto = parse_model(
        f"""(int64[2, 5] ids, bool[2, 5] mask, float[2, 5] x) => ({outputs}) {{
            small = Mod(ids, three)  scaled = Mul(x, ten)  logarithm = Log(x)
            is_less = Less(ids, small)  maxima = ReduceMax<keepdims = 0>(x, axes)
            head = Gather<axis = 1>(x, first_two)
            best_values, best_indices = TopK(small, two)
            least_values, least_indices = TopK<largest = 0>(ids, two)
            {body} }}""",
        table=make_random_array(9, 6),
        pairs=[[0, -1], [1, 2]],
        column=[[3], [-2]],
        first_two=[0, 1],
        axes=[1],
        two=[2],
        one=1,
        three=3,
        minus_three=-3,
        ten=np.float32(10),
    )
    history = gl.convert(proto, "c", inputs=make_integer_feeds(0))
    assert history.verified
    return proto, history.model


def test_integer_ops_match_onnxruntime(integer_models):
    proto, model = integer_models
    for seed in range(1, 6):
        feeds = make_integer_feeds(seed)
        assert_outputs_close(gl.run(model, feeds), run_onnxruntime(proto, feeds), tolerance=1e-6)


@pytest.mark.parametrize(
    ("bad_id", "message"),
    [(9, "index.*out of range"), (-10, "index.*out of range"), (2**24, "16,777,215")],
)
def test_an_invalid_integer_is_an_error(integer_models, bad_id, message):
    feeds = make_integer_feeds(0)
    feeds["ids"][1, 3] = bad_id
    with expect_graphlab_error(message):
        gl.run(integer_models[1], feeds)


def test_an_inexact_product_is_an_error_and_a_large_constant_is_rejected():
    text = "(int64[2] x) => (int64[2] y) { y = Mul(x, k) }"
    model = gl.convert(parse_model(text, k=4097), "c", verify=False).model
    assert gl.run(model, np.array([-4095, 1]))["y"].tolist() == [-4095 * 4097, 4097]
    with expect_graphlab_error("16,777,215"):
        gl.run(model, np.array([4097, 1]))
    with expect_graphlab_error("integers must be below"):
        gl.convert(parse_model(text, k=2**24 + 1), "c")


BOUNDS_PROGRAM = """#include "net.h"
int main(void) {
    int64_t ids[] = {2, -3, 3, INT64_MIN, INT64_MAX};
    int expected[] = {0, 0, 1, 2, 2};
    float y[NET_OUT0_SIZE];
    for (int i = 4; i >= 0; i--) if (net_run(ids + i, y) != expected[i]) return 1 + i;
    return y[1] != 5;
}"""


def test_the_saved_lookup_returns_a_status_and_stays_in_bounds(tmp_path):
    table = np.arange(6, dtype=np.float32).reshape(3, 2)
    proto = parse_model("(int64[1] ids) => (float[1, 2] y) { y = Gather(table, ids) }", table=table)
    gl.convert(proto, "c", verify=False).model.save(tmp_path / "net.c")
    assert "int net_run(const int64_t *in0, float *out0);" in (tmp_path / "net.h").read_text()
    (tmp_path / "main.c").write_text(BOUNDS_PROGRAM)
    flags = "-Wall -Wextra -Werror -fsanitize=address,undefined -fno-sanitize-recover=all"
    subprocess.run(f"cc {flags} net.c main.c -o main -lm".split(), cwd=tmp_path, check=True)
    subprocess.run(tmp_path / "main", check=True)


def build_recurrent_model(op_type, direction, hidden_size, options, has_optional_inputs):
    direction_count = 2 if direction == "bidirectional" else 1
    row_count = hidden_size * {"LSTM": 4, "GRU": 3, "RNN": 1}[op_type]
    weights = {
        "w": make_random_array(direction_count, row_count, 5, seed=1),
        "r": make_random_array(direction_count, row_count, hidden_size, seed=2) / hidden_size,
    }
    state = f"float[{direction_count}, 3, {hidden_size}]"
    inputs = "float[4, 3, 5] x"
    arguments = "x, w, r"
    feeds = {"x": make_random_array(4, 3, 5)}
    if has_optional_inputs:
        weights["b"] = make_random_array(direction_count, 2 * row_count, seed=3)
        inputs += f", int32[3] lengths, {state} h0"
        arguments += ", b, lengths, h0"
        feeds["lengths"] = np.array([4, 0, 2], np.int32)
        feeds["h0"] = make_random_array(direction_count, 3, hidden_size, seed=4)
        if op_type == "LSTM":
            weights["c0"] = make_random_array(direction_count, 3, hidden_size, seed=5)
            weights["p"] = make_random_array(direction_count, 3 * hidden_size, seed=6)
            arguments += ", c0, p"
    states = ["h", "c"] if op_type == "LSTM" else ["h"]
    outputs = ", ".join(f"{state} {name}" for name in states)
    attributes = f'hidden_size = {hidden_size}, direction = "{direction}"{options}'
    text = f"""({inputs}) => (float[4, {direction_count}, 3, {hidden_size}] y, {outputs}) {{
        y, {", ".join(states)} = {op_type}<{attributes}>({arguments}) }}"""
    return parse_model(text, **weights), feeds


def test_recurrent_layers_match_onnxruntime():
    cells = [
        ("LSTM", ""),
        ("LSTM", ", clip = 0.7, input_forget = 1"),
        ("GRU", ""),
        ("GRU", ", linear_before_reset = 1, clip = 0.9"),
        ("RNN", ""),
        ("RNN", ', activations = ["Relu", "Relu"]'),
    ]
    forms = [("forward", 3, False), ("bidirectional", 70, True), ("reverse", 16, True)]
    merged = None
    feeds = {}
    for index, (cell, form) in enumerate(itertools.product(cells, forms)):
        op_type, options = cell
        direction, hidden_size, has_optional_inputs = form
        if direction != "bidirectional":
            options = options.replace('"Relu", ', "")
        proto, case = build_recurrent_model(
            op_type, direction, hidden_size, options, has_optional_inputs
        )
        proto = onnx.compose.add_prefix(proto, f"{index}_")
        feeds |= {f"{index}_{name}": array for name, array in case.items()}
        if merged is None:
            merged = proto
        else:
            merged.graph.MergeFrom(proto.graph)
    model = gl.convert(merged, "c", verify=False).model
    assert_outputs_close(gl.run(model, feeds), run_onnxruntime(merged, feeds))
    feeds["1_lengths"] = np.array([4, 5, 2], np.int32)
    with expect_graphlab_error("sequence length is out of range"):
        gl.run(model, feeds)


def test_a_batch_first_lstm_matches_the_reference_implementation():
    """ONNX Runtime has no kernel for this layout."""
    from onnx.reference import ReferenceEvaluator

    proto = parse_model(
        """(float[3, 4, 5] x) => (float[3, 4, 1, 2] y, float[3, 1, 2] h) {
            y, h = LSTM<hidden_size = 2, layout = 1>(x, w, r) }""",
        w=make_random_array(1, 8, 5),
        r=make_random_array(1, 8, 2, seed=1),
    )
    feeds = {"x": make_random_array(3, 4, 5, seed=2)}
    expected = dict(zip("yh", ReferenceEvaluator(proto).run(None, feeds), strict=True))
    assert_outputs_close(gl.run(gl.convert(proto, "c", verify=False).model, feeds), expected)


@pytest.mark.extended
def test_minilm_converts_and_matches_on_padded_text():
    path = download_or_skip(zoo.MODELS["minilm"])
    example = {name: ids[:, :16] for name, ids in zoo.generate_feeds("minilm").items()}
    history = gl.convert(path, "c", inputs=example)
    assert history.verified
    feeds = example | {
        "input_ids": example["input_ids"][:, ::-1].copy(),
        "attention_mask": (np.arange(16) < 9).astype(np.int64)[None],
    }
    assert_outputs_close(gl.run(history.model, feeds), run_onnxruntime(onnx.load(path), feeds))
