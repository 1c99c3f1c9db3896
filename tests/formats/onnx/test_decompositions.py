"""The forms of decomposed ops that the sweep does not generate."""

import numpy as np
import pytest

import graphlab as gl
from tests.support.builders import make_random_array, parse_model, run_onnxruntime


def assert_converts_correctly(proto, feeds, target="ncnn"):
    outputs = gl.run(gl.convert(proto, target, verify=False).model, feeds)
    for name, expected in run_onnxruntime(proto, feeds).items():
        np.testing.assert_allclose(outputs[name].reshape(expected.shape), expected, atol=1e-5)


@pytest.mark.parametrize("is_causal", [0, 1])
def test_attention_with_a_cache_of_any_length(is_causal):
    text = f"""(float[1, 4, n, 8] q, float[1, 2, n, 8] k, float[1, 2, n, 8] v,
                float[1, 2, past, 8] past_k, float[1, 2, past, 8] past_v)
        => (float[] y, float[] present_k, float[] present_v) {{
        y, present_k, present_v = Attention<is_causal = {is_causal}>(q, k, v, , past_k, past_v)
    }}"""
    shapes = {"q": (4, 3), "k": (2, 3), "v": (2, 3), "past_k": (2, 5), "past_v": (2, 5)}
    feeds = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        feeds[name] = make_random_array(1, *shape, 8, seed=seed)
    assert_converts_correctly(parse_model(text, 23), feeds)


def test_bidirectional_lstm_stops_at_each_sequence_length():
    text = """(float[4, 2, 3] x, int32[2] lengths) => (float[] y, float[] hidden) {
        y, hidden = LSTM<hidden_size = 2, direction = "bidirectional">(x, w, r, , lengths) }"""
    proto = parse_model(text, w=make_random_array(2, 8, 3), r=make_random_array(2, 8, 2))
    assert_converts_correctly(proto, {"x": make_random_array(4, 2, 3), "lengths": np.int32([4, 2])})


def test_average_pool_whose_kernel_exceeds_its_input():
    text = """(float[1, 2, 4, 4] x) => (float[] y) {
        y = AveragePool<kernel_shape = [5, 2], strides = [2, 1], count_include_pad = 1>(x) }"""
    assert_converts_correctly(parse_model(text), {"x": make_random_array(1, 2, 4, 4)})
