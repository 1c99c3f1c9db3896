"""The statistics and heat maps of the Tensor tab."""

import numpy as np
import pytest

from graphlab.ui.tensor_view import SliceSelection, compute_statistics, render_slice


def test_statistics_are_exact_and_count_non_finite_values():
    array = np.array([1, 3, np.nan, np.inf, -np.inf], np.float32)
    statistics = compute_statistics(array)["statistics"]
    expected = {"min": "1.0", "max": "3.0", "mean": "2", "std": "1", "NaN": "1", "Inf": "2"}
    assert {key: statistics[key] for key in expected} == expected
    assert compute_statistics(np.array([2**62 + 1]))["statistics"]["max"] == str(2**62 + 1)


def test_downsampling_keeps_an_outlier():
    array = np.zeros((3, 1000, 1000), np.float32)
    array[1, 501, 7] = -9
    selection = SliceSelection(rows=1, columns=2, index=[1, 0, 0], corner=[501, 7])
    description, (heat_map,) = render_slice([array], selection)
    assert description["size"] == (1, 250, 250)
    assert description["values"][0][0] == "-9.0"
    assert np.frombuffer(heat_map).min() == -9


@pytest.mark.parametrize("shape", [(), (5,), (1, 1, 1)])
def test_a_tensor_of_any_rank_has_a_heat_map(shape):
    rank = len(shape)
    selection = SliceSelection(rows=rank - 2, columns=rank - 1, index=[0] * rank)
    description, _ = render_slice([np.ones(shape)], selection)
    assert np.prod(description["size"]) == np.prod(shape)
