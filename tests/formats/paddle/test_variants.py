"""Seeded variants of each op, against Paddle's executor on the saved program."""

import contextlib
import random

import numpy as np
import pytest

import graphlab as gl
from graphlab.errors import WorkerCrashError
from graphlab.formats.paddle import builtin_ops, registry  # noqa: F401
from graphlab.model.graph import walk_nodes
from tests.formats.paddle.test_ops import CASES
from tests.support.builders import assert_outputs_close, expect_graphlab_error, make_random_array
from tests.support.paddle_programs import (
    DYNAMIC_SHAPE,
    needs_paddle,
    run_network,
    save_and_execute,
    save_expressions,
    save_network,
)
from tests.support.paddle_variants import TEMPLATES, generate_variants

pytestmark = needs_paddle

INPUTS = [make_random_array(2, 4, 7, 9), make_random_array(1, 4, 8, 6, seed=1)]
SWEEP_SHAPES = [(2, 4, 7, 9), (1, 4, 8, 6), (3, 4, 5, 5), (1, 4, 2, 3), (2, 4, 1, 4)]
# Paddle does not save a program that ignores its input.
INPUT_READER = "x * 2"
TOLERANCE = 2e-5


def is_array_close(actual, expected):
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    # The median ignores the lowest float, which is the maximum of an empty window.
    magnitudes = np.abs(expected[np.abs(expected) < 1e30])
    scale = max(np.median(magnitudes), 1) if magnitudes.size else 1
    return np.allclose(actual, expected, TOLERANCE, TOLERANCE * scale, equal_nan=True)


def find_mismatched_outputs(model, inputs, expected_results):
    mismatches = []
    for x, expected_arrays in zip(inputs, expected_results, strict=True):
        for (name, actual), expected in zip(gl.run(model, x).items(), expected_arrays, strict=True):
            if not is_array_close(actual, expected):
                mismatches.append((name, x.shape))
    return mismatches


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """For each group, a program with one variant of each template, and Paddle's results."""
    results = {}
    for group in TEMPLATES:
        directory = tmp_path_factory.mktemp(group)
        expressions = generate_variants(group, 1)
        results[group] = directory, save_and_execute(expressions, directory, DYNAMIC_SHAPE, INPUTS)
    return results


@pytest.mark.parametrize("group", TEMPLATES)
def test_a_variant_of_each_op_matches_paddle(programs, group):
    directory, expected_results = programs[group]
    assert find_mismatched_outputs(gl.load(directory), INPUTS, expected_results) == []


@pytest.mark.extended
@pytest.mark.parametrize("group", TEMPLATES)
def test_many_variants_match_paddle(group, tmp_path):
    expressions = generate_variants(group, 12)
    compared_count = 0
    failures = []
    for index, expression in enumerate(expressions):
        rng = random.Random(expression)
        x = make_random_array(*rng.choice(SWEEP_SHAPES), seed=index)
        declared_shape = rng.choice([DYNAMIC_SHAPE, list(x.shape)])
        directory = tmp_path / str(index)
        try:
            expected = save_and_execute([expression, INPUT_READER], directory, declared_shape, [x])
        except RuntimeError, WorkerCrashError:
            continue  # Paddle rejects this combination
        if not expected[0][0].size and group in ("convolution", "pooling"):
            continue  # no window fits, which is an error here
        compared_count += 1
        if find_mismatched_outputs(gl.load(directory), [x], expected):
            failures.append((expression, x.shape))
    assert failures == []
    assert compared_count > 0.85 * len(expressions)


@pytest.mark.extended
@pytest.mark.parametrize("group", [group for group in TEMPLATES if group != "recurrent"])
def test_variants_convert_to_onnx_for_other_input_shapes(group, tmp_path):
    expressions = generate_variants(group, 1)
    expected_results = save_and_execute(expressions, tmp_path, DYNAMIC_SHAPE, INPUTS)
    converted = gl.convert(tmp_path, "onnx", inputs=INPUTS[0], verify=False).model
    assert find_mismatched_outputs(converted, INPUTS, expected_results) == []


@pytest.mark.extended
def test_converted_model_matches_paddle_at_the_smallest_sizes(tmp_path):
    expressions = [
        "F.interpolate(x, [n[2] // 2 + 1, n[3] // 2], mode='bilinear')",
        "F.interpolate(x, [n[2], n[3] // 2], mode='bicubic')",
        "F.max_pool2d(x, 2, 2)",
        "F.unfold(x, 2, 2)",
    ]
    inputs = [INPUTS[0], make_random_array(1, 4, 1, 3)]
    expected_results = save_and_execute(expressions, tmp_path, DYNAMIC_SHAPE, inputs)
    converted = gl.convert(tmp_path, "onnx", inputs=inputs[0], verify=False).model
    assert find_mismatched_outputs(converted, inputs, expected_results) == []


@pytest.mark.extended
def test_converted_nms_matches_paddle_on_inverted_and_empty_boxes(tmp_path):
    operands = "(x[:, 0] * 2).round() * 0.7, F.sigmoid(x[:, 1:, :, 0])"
    expressions = [
        f"C.multiclass_nms3({operands}, None, 0.3, 30, 50, {options}, -1)"
        for options in ("0.3, True, 1.0", "0.2, False, 1.0", "0.7, True, 0.8")
    ]
    inputs = [make_random_array(2, 3, 40, 4, seed=seed) for seed in range(2)]
    inputs[1][:, 0, :, 2:] = inputs[1][:, 0, :, :2] + 3  # only valid boxes
    expected_results = save_and_execute(expressions, tmp_path, [2, 3, 40, 4], inputs)
    converted = gl.convert(tmp_path, "onnx", verify=False).model
    assert find_mismatched_outputs(converted, inputs, expected_results) == []


@pytest.mark.extended
@pytest.mark.parametrize("mode", ["LSTM", "GRU", "RNN_TANH", "RNN_RELU"])
def test_padded_sequences_convert_to_onnx(mode, tmp_path):
    expression = f"rnn(last[0], '{mode}', 1, True, (x[0, 0].argmax(0) + 1).astype('int32'))"
    inputs = [make_random_array(1, 4, 4, 3, seed=seed) for seed in range(2)]
    expected_results = save_and_execute([expression], tmp_path, [1, 4, 4, 3], inputs)
    converted = gl.convert(tmp_path, "onnx", verify=False).model
    assert find_mismatched_outputs(converted, inputs, expected_results) == []


@pytest.mark.parametrize("name", ["lstm", "gru", "simple_rnn", "in_place"])
def test_saved_layers_match_eager_paddle_on_both_runtimes(name, tmp_path):
    model = gl.load(save_network(name, tmp_path, [None, None, 4]))
    x = make_random_array(2, 5, 4)
    for subject in (model, model.on("paddle")):
        assert_outputs_close(gl.run(subject, x), run_network(name, x))


@pytest.mark.extended
@pytest.mark.parametrize("name", ["lstm", "gru", "simple_rnn"])
def test_saved_layers_convert_to_onnx_with_a_dynamic_length(name, tmp_path):
    directory = save_network(name, tmp_path, [None, None, 4])
    converted = gl.convert(directory, "onnx", inputs=make_random_array(2, 5, 4), verify=False).model
    x = make_random_array(3, 7, 4)
    assert_outputs_close(gl.run(converted, x), run_network(name, x))


def test_a_loop_over_a_cell_runs_and_its_conversion_is_rejected(tmp_path):
    model = gl.load(save_network("lstm_cell_loop", tmp_path, [None, None, 4]))
    for x in (make_random_array(2, 5, 4), make_random_array(3, 1, 4)):
        assert_outputs_close(gl.run(model, x), run_network("lstm_cell_loop", x))
    with expect_graphlab_error("tensor array.*does not convert"):
        gl.convert(model, "torch")


@pytest.mark.extended
def test_every_op_has_a_test_case(tmp_path):
    expressions = [expression for group in CASES.values() for expression in group]
    for group in TEMPLATES:
        expressions += generate_variants(group, 12)
    directories = [save_network("lstm_cell_loop", tmp_path / "loop", [None, None, 4])]
    for index, expression in enumerate(expressions):
        with contextlib.suppress(RuntimeError):
            directories.append(save_expressions([expression, INPUT_READER], tmp_path / str(index)))
    tested_ops = set()
    for directory in directories:
        tested_ops.update(node.op_type.rstrip("_") for node in walk_nodes(gl.load(directory).graph))
    assert registry.BUILTIN_OPS.keys() - tested_ops == set()


def test_float64_sums_round_a_convolution_only_once(tmp_path):
    model = gl.load(save_expressions(["F.conv2d(x, k(3, 4, 5, 5))"], tmp_path))
    weight = np.random.default_rng(1).standard_normal((3, 4, 5, 5), dtype=np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(INPUTS[0].astype(float), (5, 5), (2, 3))
    expected = np.einsum("nchwij,kcij->nkhw", windows, weight).astype(np.float32)
    (actual,) = gl.run(model.on("torch", float64_sums=True), INPUTS[0]).values()
    np.testing.assert_array_equal(actual, expected)
