"""Converted models against ONNX Runtime, on values and sizes that an example does not cover."""

import itertools

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException
from random_layers import generate_random_network, generate_resized_feeds

import graphlab as gl
from graphlab.errors import UnsupportedConversionError
from tests.formats.ncnn.assertions import assert_matches_onnxruntime, convert_and_save
from tests.support.builders import (
    create_session,
    expect_graphlab_error,
    make_random_array,
    parse_model,
    run_onnxruntime,
)

SPECIAL_VALUES = np.float32(
    [0, 1, 1.5, 2, 3, 7, 21, 0.5, 1e-3, 95, 1e4, -1, -1.5, -2, -3, -7, -21, -0.5, -95, -1e4]
)
VECTOR_LENGTH = 19
"""Full SIMD vectors and a scalar tail, which ncnn computes with different code."""
FLOAT_MOD_OPSET = 28

ELEMENTWISE_CASES = {
    "y = Log(x)": [0],
    "y = Exp(x)": [0],
    "y = Reciprocal(x)": [0],
    "y = Sqrt(x)": [0],
    "y = Acosh(x)": [0],
    "y = Atanh(x)": [0],
    "y = LogSoftmax(x)": [0],
    "y = Pow(x, c)": [
        *(0, 2.2, 3, 9, 10, -1, -2, -3, -0.5, 1 / 3),
        np.resize([2, 3, 0, -1, 0.5], VECTOR_LENGTH),
    ],
    "y = Pow(c, x)": [0, 2, -2, 0.5],
    "y = Mod<fmod=0>(x, c)": [2, -3, 0.1],
    "y = Mod<fmod=1>(x, c)": [2, -3, 0.1],
    "y = Mod<fmod=0>(c, x)": [-3.5],
    "y = Mod<fmod=1>(c, x)": [-3.5],
    "q = Div(x, c)  y = Floor(q)": [2, 3, -7],
    "q = Div(x, c)  y = Ceil(q)": [2, 3, -7],
    "q = Div(c, x)  y = Tanh(q)": [3],
    "y = Div(x, c)": [0],
    "a = Abs(x)  b = Add(a, c)  y = Pow(b, c)": [1.5],
}
"""For each graph body, the values of its constant `c`."""

WIDTH_OPS = "shape = Shape(x)  width = Gather(shape, last)"
DYNAMIC_SIZE_CASES = {
    "last_64": "y = Slice(x, minus_64, end, last)",
    "start_at_minus_233": "y = Slice(x, minus_233, end, last)",
    "last_64_in_steps": "y = Slice(x, minus_64, end, last, two)",
    "computed_start": f"{WIDTH_OPS}  start = Sub(width, twelve)  y = Slice(x, start, end, last)",
    "truncated_division": f"""{WIDTH_OPS}  negative = Neg(width)  start = Div(negative, two)
        y = Slice(x, start, end, last)""",
    "ceil_mode": "y = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)",
    "ceil_mode_average": """y = AveragePool<kernel_shape=[2,3], strides=[2,2], pads=[0,1,0,1],
        ceil_mode=1>(x)""",
}
IMAGE_SIZES = [(1, 1), (3, 5), (2, 7), (9, 11), (2, 12), (3, 64), (2, 65), (2, 300), (2, 466)]
NEAREST_ATTRIBUTES = (
    'mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"'
)


def list_elementwise_cases():
    cases = []
    for body, constants in ELEMENTWISE_CASES.items():
        cases.extend((body, constant) for constant in constants)
    return cases


@pytest.mark.parametrize(("body", "constant"), list_elementwise_cases(), ids=str)
def test_elementwise_op_matches_at_zero_negative_and_large_values(body, constant, tmp_path):
    x = np.repeat(SPECIAL_VALUES[None, :, None], VECTOR_LENGTH, axis=2)
    text = f"(float{list(x.shape)} x) => (float[] y) {{ {body} }}"
    proto = parse_model(text, FLOAT_MOD_OPSET, c=np.float32(constant))
    assert_matches_onnxruntime(convert_and_save(proto, tmp_path), proto, {"x": x})


@pytest.mark.parametrize("op", ["Pow", "Div", "Mod", "Mod<fmod=1>"])
def test_binary_op_matches_on_every_pair_of_special_values(op, tmp_path):
    values = SPECIAL_VALUES[np.abs(SPECIAL_VALUES) < 50]
    feeds = {"a": values[None, :, None].copy(), "b": values[None, None, :].copy()}
    text = f"(float[1,n,1] a, float[1,1,m] b) => (float[] y) {{ y = {op}(a, b) }}"
    proto = parse_model(text, FLOAT_MOD_OPSET)
    (expected,) = run_onnxruntime(proto, feeds).values()
    actual = gl.run(convert_and_save(proto, tmp_path), feeds)["y"]
    np.testing.assert_allclose(actual, expected[0], rtol=1e-4, atol=1e-5)


def test_division_by_a_positive_tensor_needs_no_power_layer():
    text = """(float[1,8] x) => (float[1,8] y) {
        a = Mul(x, x)  b = Add(a, epsilon)  c = Sqrt(b)  y = Div(x, c) }"""
    model = gl.convert(parse_model(text, epsilon=np.float32(1e-5)), "ncnn").model
    assert "Power" not in set(model.ops["op"])


@pytest.mark.parametrize("case", DYNAMIC_SIZE_CASES)
def test_dynamic_model_matches_at_every_image_size(case, tmp_path):
    indices = {"minus_64": -64, "minus_233": -233, "end": 2**62, "last": 3, "two": 2, "twelve": 12}
    text = f"(float[1,4,h,w] x) => (float[] y) {{ {DYNAMIC_SIZE_CASES[case]} }}"
    proto = parse_model(text, 20, **{name: np.int64([index]) for name, index in indices.items()})
    path = convert_and_save(proto, tmp_path)
    for height, width in IMAGE_SIZES:
        assert_matches_onnxruntime(path, proto, {"x": make_random_array(1, 4, height, width)})


def test_input_size_that_makes_a_slice_empty_is_rejected(tmp_path):
    text = f"""(float[1,4,h,w] x) => (float[] y) {{
        {WIDTH_OPS}  stop = Sub(width, four)  y = Slice(x, zero, stop, last) }}"""
    proto = parse_model(text, last=np.int64([3]), four=np.int64([4]), zero=np.int64([0]))
    path = convert_and_save(proto, tmp_path)
    for width in (3, 5, 9):
        assert_matches_onnxruntime(path, proto, {"x": make_random_array(1, 4, 2, width)})
    with expect_graphlab_error("empty result"):
        gl.run(path, make_random_array(1, 4, 2, 4))


def test_nearest_resize_selects_the_same_pixels_as_onnxruntime(tmp_path):
    size_pairs = list(itertools.product((14, 26, 30), range(18, 48, 2)))
    converted_count = 0
    for input_size, output_size in size_pairs:
        text = f"""(float[1,2,2,{input_size}] x) => (float[] y) {{
            y = Resize<{NEAREST_ATTRIBUTES}>(x, , , sizes) }}"""
        proto = parse_model(text, sizes=np.int64([1, 2, 3, output_size]))
        if gl.check(proto, "ncnn").ok:
            feeds = {"x": make_random_array(1, 2, 2, input_size)}
            assert_matches_onnxruntime(convert_and_save(proto, tmp_path), proto, feeds)
            converted_count += 1
    assert converted_count > 0.9 * len(size_pairs)


@pytest.mark.extended
def test_random_networks_match_at_small_and_odd_sizes():
    checked_count = 0
    for seed in range(1000, 1080):
        proto, _ = generate_random_network(seed)
        try:
            history = gl.convert(proto, "ncnn", verify=False)
        except UnsupportedConversionError:
            continue
        model = history.model.on("ncnn", packing=True, threads=1)
        reference_session = create_session(proto)
        for feeds in generate_resized_feeds(proto, seed, count=4):
            try:
                (expected,) = reference_session.run(None, feeds)
                (actual,) = gl.run(model, feeds).values()
            except gl.GraphlabError as error:
                assert "empty result" in str(error), seed
                continue
            except Fail, InvalidArgument, RuntimeException:  # the original rejects this size
                continue
            tolerance = 2e-4 * max(np.abs(expected).max(initial=0), 0.1)
            np.testing.assert_allclose(
                actual.ravel(), expected.ravel(), atol=tolerance, err_msg=f"seed {seed}"
            )
            checked_count += 1
    assert checked_count > 200
