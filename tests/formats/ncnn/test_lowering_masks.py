"""Masks, integers and dynamic sizes as data, which ncnn holds in float32 blobs."""

import numpy as np
import pytest

import graphlab as gl
from tests.formats.ncnn.assertions import assert_matches_onnxruntime, convert_and_save
from tests.support.builders import (
    expect_graphlab_error,
    make_random_array,
    parse_model,
    run_onnxruntime,
)


def assert_runs_like_onnxruntime(path, proto, feeds):
    (expected,) = run_onnxruntime(proto, feeds).values()
    (actual,) = gl.run(path, feeds).values()
    np.testing.assert_allclose(actual.reshape(expected.shape), expected, rtol=1e-4, atol=1e-5)


def test_masked_attention_holds_at_every_length_and_for_a_fully_masked_row(tmp_path):
    text = """(float[1, 2, n, 4] x, bool[1, 1, n, n] mask) => (float[] y) {
        keys = Transpose<perm = [0, 1, 3, 2]>(x)  scores = MatMul(x, keys)
        bias = Where(mask, zero, minus_infinity)  masked = Add(scores, bias)
        p = Softmax(masked)  is_nan = IsNaN(p)  guarded = Where(is_nan, zero, p)
        y = MatMul(guarded, x) }"""
    proto = parse_model(text, zero=np.float32(0), minus_infinity=np.float32(-np.inf))
    path = convert_and_save(proto, tmp_path)
    for length in (2, 5, 16):
        mask = np.tril(np.ones((1, 1, length, length), bool), -1)  # the first row is all False
        feeds = {"x": make_random_array(1, 2, length, 4), "mask": mask}
        assert_runs_like_onnxruntime(path, proto, feeds)


def test_where_ignores_the_nan_and_infinity_that_it_does_not_select(tmp_path):
    text = """(float[1, 6] x) => (float[] y) {
        is_positive = Greater(x, zero)  logarithm = Log(x)
        y = Where(is_positive, logarithm, x) }"""
    proto = parse_model(text, zero=np.float32(0))
    feeds = {"x": np.float32([[-2, 0, 3, np.inf, -np.inf, np.nan]])}
    assert_matches_onnxruntime(convert_and_save(proto, tmp_path), proto, feeds)


def test_token_ids_serve_both_an_embedding_and_a_padding_mask(tmp_path):
    text = """(int64[1, n] ids) => (float[] y) {
        vectors = Gather(table, ids)  is_token = Greater(ids, zero)  counts = Cast<to = 7>(is_token)
        positions = CumSum(counts, one)  offsets = Gather(table, positions)
        y = Add(vectors, offsets) }"""
    proto = parse_model(text, table=make_random_array(9, 4), zero=np.int64(0), one=np.int64(1))
    history = gl.convert(proto, "ncnn", inputs=np.int64([[3, 8, 0, 0]]))
    assert history.verified
    assert history.model.inputs["ids"].dtype == "int32"
    assert "'ids' takes only indices from 0 to 8" in history.model.notes[0]
    history.model.save(tmp_path / "m.param")
    assert_runs_like_onnxruntime(tmp_path / "m.param", proto, {"ids": np.int64([[5, 0, 1, 7, 2]])})


def test_lookup_in_a_slice_of_the_position_table_holds_at_every_length(tmp_path):
    """transformers' BERT computes its token types in this way."""
    text = """(float[1, n] x) => (float[] y) {
        length = Shape<start = 1>(x)  positions = Slice(all_positions, zero, length, one)
        rows = Shape<end = 1>(positions)  sizes = Concat<axis = 0>(rows, one)
        expanded = Expand(table, sizes)  types = GatherElements<axis = 1>(expanded, positions)
        y = Add(x, types) }"""
    weights = {"table": make_random_array(1, 9), "all_positions": np.arange(9)[None, ::-1].copy()}
    proto = parse_model(text, zero=np.int64([0]), one=np.int64([1]), **weights)
    path = convert_and_save(proto, tmp_path)
    for length in (1, 4, 9):
        assert_runs_like_onnxruntime(path, proto, {"x": make_random_array(1, length)})


def test_integers_that_float32_would_round_are_rejected():
    text = "(int64[1, 3] x) => (int64[1, 3] y) { y = Add(x, offset) }"
    with expect_graphlab_error("too large for float32: 'y_op'"):
        gl.convert(parse_model(text, offset=np.int64(2**24 + 1)), "ncnn")


def test_arithmetic_that_would_wrap_around_is_rejected():
    with expect_graphlab_error("not uint8"):
        gl.convert(parse_model("(uint8[1, 3] x) => (uint8[1, 3] y) { y = Add(x, x) }"), "ncnn")


def test_mask_input_and_five_axes_are_verified():
    text = "(float[2, 3, 2, 2, 2] x, bool[2] keep) => (float[] y) { y = Where(keep, x, zero) }"
    feeds = {"x": make_random_array(2, 3, 2, 2, 2), "keep": np.array([True, False])}
    history = gl.convert(parse_model(text, zero=np.float32(0)), "ncnn", inputs=feeds)
    assert history.verified
    assert history.model.inputs["x"].shape == (6, 2, 2, 2)


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
def test_nearest_grid_sample_rounds_ties_to_even(padding_mode, tmp_path):
    text = f"""(float[1, 1, 4, 4] x, float[1, 1, 41, 2] grid) => (float[] y) {{
        y = GridSample<mode = "nearest", padding_mode = "{padding_mode}">(x, grid) }}"""
    proto = parse_model(text)
    grid = np.linspace(-5, 5, 41, dtype=np.float32).repeat(2).reshape(1, 1, 41, 2)
    feeds = {"x": make_random_array(1, 1, 4, 4), "grid": grid}
    assert_matches_onnxruntime(convert_and_save(proto, tmp_path), proto, feeds)


def test_reshape_from_four_axes_keeps_a_dynamic_count_of_packed_channels(tmp_path):
    text = "(float[1, channels, 2, 3, 4] x) => (float[] y) { a = Relu(x)  y = Reshape(a, shape) }"
    proto = parse_model(text, shape=np.int64([1, 0, 6, 4]))
    feeds = {"x": make_random_array(1, 8, 2, 3, 4)}
    assert_matches_onnxruntime(convert_and_save(proto, tmp_path), proto, feeds)


def test_slice_assignment_becomes_crops_and_a_concat(tmp_path):
    text = """(float[1, 3, 7] x) => (float[] y) {
        part = Slice(x, two, four, last)  doubled = Add(part, part)
        y = ScatterND(x, indices, doubled) }"""
    indices = np.moveaxis(np.indices((1, 3, 7))[..., 2:4], 0, -1)
    bounds = {"two": np.int64([2]), "four": np.int64([4]), "last": np.int64([-1])}
    proto = parse_model(text, indices=indices, **bounds)
    path = convert_and_save(proto, tmp_path)
    assert {"Crop", "Concat"} <= set(gl.load(path).ops["op"])
    assert "GridSample" not in set(gl.load(path).ops["op"])
    assert_matches_onnxruntime(path, proto, {"x": make_random_array(1, 3, 7)})


def test_decomposition_is_an_explained_step_of_the_history():
    text = "(float[1, 3] x, float low) => (float[1, 3] y) { y = Clip(x, low) }"
    history = gl.convert(parse_model(text), "ncnn")
    assert history.verified
    (step,) = [step for step in history.steps if step.rule == "decompose_clip"]
    assert step.source_pass.explanation.startswith("Clip(x, low, high)")
