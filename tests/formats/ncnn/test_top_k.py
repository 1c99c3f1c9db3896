"""TopK, which ncnn computes from comparisons."""

import numpy as np
import pytest

import graphlab as gl
from graphlab.formats.ncnn.lowering import top_k
from tests.formats.ncnn.assertions import assert_matches_onnxruntime, convert_and_save
from tests.support.builders import expect_graphlab_error, make_random_array, parse_model


def build_top_k(size, count, largest=1):
    text = f"""(float[2, {size}] x) => (float[2, {count}] y) {{
        values, indices = TopK<largest = {largest}>(x, k)
        positions = Cast<to = 1>(indices)  y = Add(values, positions) }}"""
    return parse_model(text, k=np.int64([count]))


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("filters_groups", [False, True])
def test_equal_elements_keep_their_order(largest, filters_groups, tmp_path, monkeypatch):
    if filters_groups:
        monkeypatch.setattr(top_k, "_MAX_UNFILTERED_PAIR_COUNT", 2000)
    proto = build_top_k(103, 5, largest)
    x = make_random_array(2, 103).round()
    x[1, 3:] = -np.inf if largest else np.inf
    path = convert_and_save(proto, tmp_path)
    assert_matches_onnxruntime(path, proto, {"x": x}, has_batch=False)


def test_sorting_a_long_axis_is_rejected_by_name():
    with expect_graphlab_error("TopK.*k is too large"):
        gl.convert(build_top_k(9000, 9000), "ncnn")
