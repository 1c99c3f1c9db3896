"""ONNX Runtime's optimized graph and its profiler, which both need a session of the full graph."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from graphlab.display import iterate_with_progress
from graphlab.errors import GraphlabError
from graphlab.formats.onnx import fusion, sessions
from graphlab.formats.onnx.full_graph import OnnxSession
from graphlab.formats.onnx.reader import read_file
from graphlab.model import KernelTiming, Model, Timings
from graphlab.system.source_files import detach_source_file

MAX_PROFILER_EVENTS = 1_000_000
"""ONNX Runtime's profiler stops recording at this count."""

_MICROSECONDS_PER_MS = 1000


def optimize_model(model: Model, settings: sessions.SessionSettings) -> Model:
    """The graph that ONNX Runtime executes for `model` with `settings`."""
    with OnnxSession(model, settings, saves_optimized=True) as session:
        optimized_model = read_file(session.optimized_path)
        for path in session.directory.iterdir():
            detach_source_file(path)
    name = f"{model.name} (optimization={settings.optimization})"
    return dataclasses.replace(optimized_model, name=name)


def profile_model(
    model: Model,
    settings: sessions.SessionSettings,
    feeds: Mapping[str, Any],
    warmup: int,
    runs: int,
) -> Timings:
    """The duration of each kernel in each of `runs` runs, which follow `warmup` others."""
    with OnnxSession(model, settings, saves_optimized=True, records_profile=True) as session:
        optimized_graph = read_file(session.optimized_path).graph
        for _ in iterate_with_progress(range(warmup + runs), "Profiling"):
            session.run_graph(feeds)
        events = _read_profiler_events(session)
    measured_runs = _split_runs(events)[warmup:]
    if not measured_runs:
        raise GraphlabError(
            f"{model.name} fills the profiler's {MAX_PROFILER_EVENTS:,} events. "
            "Lower warmup= or the input size."
        )
    timings = []
    for kernel, ops, nearest_op in fusion.map_kernels_to_nodes(model.graph, optimized_graph):
        name = str(kernel.name)
        durations_ms = [run[name] for run in measured_runs]
        timings.append(KernelTiming(name, kernel.op_type, ops, nearest_op, durations_ms))
    return Timings(f"ONNX Runtime's profiler, optimization={settings.optimization}", timings)


def _read_profiler_events(session: OnnxSession) -> list[dict[str, Any]]:
    try:
        return json.loads(session.end_profiling().read_bytes(), strict=False)
    except ValueError, OSError:
        session.check_free_space()
        raise


def _split_runs(events: list[dict[str, Any]]) -> list[dict[str, float]]:
    """For each complete run, the milliseconds of each kernel by its name."""
    runs = []
    durations_ms: dict[str, float] = defaultdict(float)
    for event in events:
        if event["cat"] == "Node":
            kernel_name = event["name"].removesuffix("_kernel_time")
            durations_ms[kernel_name] += event["dur"] / _MICROSECONDS_PER_MS
        elif event["name"] == "model_run":  # an event is listed when it ends, so this is the last
            runs.append(durations_ms)
            durations_ms = defaultdict(float)
    return runs
