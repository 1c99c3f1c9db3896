"""Real ONNX models: the error against ONNX Runtime, and the time to load, run, profile, rewrite."""

from collections.abc import Iterator

import onnx
import onnxruntime as ort
import zoo
from measurement import Row, compute_relative_error, measure_interleaved_ms, measure_seconds

import graphlab as gl

# A fast model runs several times per round, so that a round is long enough to time.
TARGET_ROUND_SECONDS = 0.2
MAX_CALLS_PER_ROUND = 30


def measure_model(name: str) -> Row:
    path = zoo.MODELS[name]()
    feeds = zoo.generate_feeds(name)
    load_ms, onnx_load_ms = measure_interleaved_ms(
        lambda: gl.load(path).to_networkx(), lambda: onnx.load(path), round_count=7
    )
    row: Row = {"model": name, "to networkx ms": load_ms, "onnx.load ms": onnx_load_ms}

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(path, options)
    model = gl.load(path)
    row["first run s"] = measure_seconds(lambda: gl.run(model, feeds))
    pairs = zip(gl.run(model, feeds).values(), session.run(None, feeds), strict=True)
    row["error"] = max(compute_relative_error(actual, expected) for actual, expected in pairs)

    seconds_per_call = measure_seconds(lambda: session.run(None, feeds))
    call_count = min(MAX_CALLS_PER_ROUND, int(TARGET_ROUND_SECONDS / seconds_per_call))
    run_ms, onnxruntime_ms = measure_interleaved_ms(
        lambda: gl.run(model, feeds),
        lambda: session.run(None, feeds),
        round_count=9,
        calls_per_round=max(1, call_count),
    )
    row["gl.run ms"] = run_ms
    row["ONNX Runtime ms"] = onnxruntime_ms
    row["run ratio"] = run_ms / onnxruntime_ms
    row["profile s"] = measure_seconds(lambda: gl.profile(model, feeds))
    row["rewrite s"] = measure_seconds(lambda: gl.rewrite(model, inputs=feeds))
    return row


def generate_rows() -> Iterator[Row]:
    for name in zoo.MODELS:
        yield measure_model(name)
