"""Per-op latency: tables, fused kernels and plots."""

import numpy as np
import pytest

import graphlab as gl
from tests.support.builders import expect_graphlab_error, make_random_array, parse_model
from tests.support.graph_texts import LOOP


def test_table_has_one_row_per_op_and_consistent_totals():
    profile = gl.profile(gl.samples.cnn(), runs=5)
    table = profile.table
    assert list(table.index) == list(gl.load(gl.samples.cnn()).ops.index)
    assert (table["p90_ms"] >= table["median_ms"]).all()
    assert table["share"].sum() == pytest.approx(1)
    assert table.loc["/head/Gemm", ["flops", "bytes"]].tolist() == [
        2 * 24 * 10,
        4 * (24 + 240 + 10),
    ]
    assert profile.by_type["median_ms"].is_monotonic_decreasing
    assert profile.by_type.loc["Conv", "count"] == 7
    assert set(profile.by_scope(1).index) == {
        "normalise",
        "stem",
        "block.0",
        "block.1",
        "block.2",
        "head",
    }
    assert profile.by_scope()["median_ms"].sum() == pytest.approx(profile.total_ms)
    assert "ONNX Runtime's profiler" in profile.method
    assert profile.runs == 5


@pytest.mark.parametrize("level", ["basic", "extended", "all"])
def test_fused_kernels_are_attributed_to_their_ops(level):
    profile = gl.profile(gl.load(gl.samples.cnn()).on("onnxruntime", optimization=level), runs=2)
    kernel = profile.table["kernel"]
    covered_ops = profile.kernels.loc[kernel["/block.1/first/Conv"], "ops"]
    fused_types = ["Conv", "BatchNormalization"]
    if level != "basic":
        fused_types.append("Relu")
    assert covered_ops == [f"/block.1/first/{op_type}" for op_type in fused_types]
    assert profile.table.loc["/block.1/first/Conv", "median_ms"] > 0
    assert profile.table.loc["/normalise/Sqrt", "median_ms"] == 0
    assert profile.kernels["ops"].explode().dropna().is_unique
    assert profile.total_ms == pytest.approx(profile.kernels["median_ms"].sum())


def test_the_ops_of_a_body_follow_their_loop():
    table = gl.profile(parse_model(LOOP), (make_random_array(2), np.array(200))).table
    assert list(table["op"]) == ["Abs", "Loop", "Identity", "Add", "Identity"]
    assert list(table["calls"]) == [1, 1, 200, 200, 200]
    assert table.loc["y_op", "median_ms"] > 0
    assert table["share"].sum() == pytest.approx(1)


def test_plots_show_the_measured_latencies():
    profile = gl.profile(gl.samples.cnn(), runs=1)
    assert max(profile.plot().data[0].x) == profile.table["median_ms"].max()
    type_bars = profile.plot("type").data[0]
    assert (
        dict(zip(type_bars.y, type_bars.x, strict=True)) == profile.by_type["median_ms"].to_dict()
    )
    assert sum(profile.plot("scope").data[0].values) == pytest.approx(profile.total_ms)
    assert len(profile.plot("timeline").data[0].y) == len(profile.table)
    with expect_graphlab_error("Cannot plot"):
        profile.plot("colour")
