"""Deciding whether a dynamic first axis is a batch, which the lowering removes."""

import numpy as np
import pytest

import graphlab as gl
from tests.formats.ncnn.assertions import assert_matches_onnxruntime, convert_and_save
from tests.support.builders import (
    create_session,
    expect_graphlab_error,
    make_random_array,
    parse_model,
)

DEPENDENT_ROW_CASES = {
    "centering": "a = MatMul(x, w)  m = ReduceMean(a, first)  y = Sub(a, m)",
    "weak_dependence": """a = MatMul(x, w)  m = ReduceMean(a, first)  s = Mul(m, small)
        y = Sub(a, s)""",
    "max_over_points": """a = MatMul(x, w)  b = BatchNormalization(a, v, v, v, v)
        y = ReduceMax(b, first)""",
    "softmax_over_rows": "y = Softmax<axis=0>(x)",
    "similarity": "t = Transpose(x)  y = MatMul(x, t)",
    "running_sum": "y = CumSum(x, axis)",
    "first_six_rows": "y = Slice(x, first, six, first)",
}


def assert_matches_on_rows(path, proto, row_count):
    feeds = {"x": make_random_array(row_count, 3)}
    assert_matches_onnxruntime(path, proto, feeds, has_batch=False)


@pytest.mark.parametrize("dim_name", ["batch", "n"])
@pytest.mark.parametrize("case", DEPENDENT_ROW_CASES)
def test_first_axis_with_dependent_rows_stays_dynamic(case, dim_name, tmp_path):
    proto = parse_model(
        f"(float[{dim_name},3] x) => (float[] y) {{ {DEPENDENT_ROW_CASES[case]} }}",
        w=make_random_array(3, 8),
        v=make_random_array(8) ** 2 + 1,
        small=np.float32(5e-4),
        first=np.int64([0]),
        axis=np.int64(0),
        six=np.int64([6]),
    )
    path = convert_and_save(proto, tmp_path)
    for row_count in (1, 5, 8):
        assert_matches_on_rows(path, proto, row_count)


def test_independent_rows_are_a_batch_unless_the_dimension_names_a_set(tmp_path):
    template = "(float[{},3] x) => (float[] y) {{ y = MatMul(x, w) }}"
    weight = make_random_array(3, 8)
    batched_path = convert_and_save(parse_model(template.format("n"), w=weight), tmp_path)
    with expect_graphlab_error("one sample at a time"):
        gl.run(batched_path, make_random_array(5, 3))

    proto = parse_model(template.format("num_points"), w=weight)
    assert_matches_on_rows(convert_and_save(proto, tmp_path), proto, row_count=5)


def test_first_axis_that_cannot_have_size_one_stays_dynamic(tmp_path):
    text = "(float[n,3] x) => (float[] y) { pairs = Reshape(x, shape)  y = Softmax(pairs) }"
    proto = parse_model(text, shape=np.int64([-1, 6]))
    assert_matches_on_rows(convert_and_save(proto, tmp_path), proto, row_count=10)


def test_convolution_over_dependent_frames_takes_any_number_of_them(tmp_path):
    text = """(float[t,2,4,4] x) => (float[] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, k)  y = ReduceMean(a, first) }"""
    proto = parse_model(text, k=make_random_array(2, 2, 3, 3), first=np.int64([0]))
    path = convert_and_save(proto, tmp_path)
    for frame_count in (1, 4, 7):
        feeds = {"x": make_random_array(frame_count, 2, 4, 4)}
        assert_matches_onnxruntime(path, proto, feeds, has_batch=False)


def test_image_batch_is_detected_beside_an_input_with_dynamic_rows(tmp_path):
    text = """(float[n,2,4,4] image, float[m,2] points) => (float[] y) {
        a = Conv(image, k)  b = GlobalAveragePool(a)  c = Flatten(b)
        d = ReduceMax(points, first)  y = Add(c, d) }"""
    proto = parse_model(text, k=make_random_array(2, 2, 1, 1), first=np.int64([0]))
    feeds = {"image": make_random_array(1, 2, 4, 4), "points": make_random_array(7, 2)}
    actual = gl.run(convert_and_save(proto, tmp_path), feeds)["y"]
    (expected,) = create_session(proto).run(None, feeds)
    np.testing.assert_allclose(actual, expected[0], atol=1e-5)
