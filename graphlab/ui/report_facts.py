"""What a report states beside the diff: each side's size and latency, the recipe, the versions."""

import contextlib
import importlib.metadata
import json
import platform
import statistics
import sys
import time

import graphlab
from graphlab.comparison.diff_sources import DiffSources
from graphlab.comparison.subjects import GraphSubject, Subject
from graphlab.display import abbreviate_number
from graphlab.errors import GraphlabError
from graphlab.execution.inputs import Feeds
from graphlab.model import Model
from graphlab.ui.overview import count_weight_bytes
from graphlab.ui.saved_diff import Table

_RECIPE_KEY = "graphlab.quantization"
"""In a model's metadata, JSON whose "description" says how it was quantized."""
_MIN_TIMED_RUNS = 3
_MAX_TIMED_RUNS = 50
_MAX_TIMING_SECONDS = 2
_DISTRIBUTIONS_BY_MODULE = {
    "numpy": "numpy",
    "onnx": "onnx",
    "onnxruntime": "onnxruntime",
    "torch": "torch",
    "transformers": "transformers",
    "ncnn": "ncnn",
    "openvino": "openvino",
    "ai_edge_litert": "ai-edge-litert",
}


def tabulate_sides(sources: DiffSources) -> Table:
    """Return a row for each side that can run."""
    subjects = sources.binding.subjects
    latencies = _measure_latencies(subjects, sources.feeds)
    rows = []
    for role, subject, latency in zip(("Model", "Reference"), subjects, latencies, strict=False):
        graph_cells = ["", "", ""]
        if graph := find_graph(subject, sources.feeds):
            size = f"{abbreviate_number(count_weight_bytes(graph))}B"
            graph_cells = [graph.format.name, f"{len(graph.nodes):,}", size]
        rows.append([role, subject.name, *graph_cells, latency])
    columns = ["Side", "Name", "Format", "Ops", "Size of the weights", "Median latency"]
    return Table("Size and latency", columns, rows)


def find_graph(subject: Subject, feeds: Feeds) -> Model | None:
    """Return None for a function, and for a module that cannot be traced."""
    if isinstance(subject, GraphSubject):
        return subject.model
    with contextlib.suppress(GraphlabError):
        return subject.trace_graph(feeds)[0]
    return None


def describe_recipe(model: Model) -> str | None:
    """Return how `model` was quantized, or None if it is not."""
    # The metadata of a stranger's file may hold anything.
    with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
        return str(json.loads(model.ir.metadata_props[_RECIPE_KEY])["description"])
    all_qparams = model.quantization_table.qparams_by_value.values()
    if not all_qparams:
        return None
    static_count = sum(qparams.is_stored for qparams in all_qparams)
    return (
        f"not recorded in the model. It has {len(all_qparams):,} quantised tensors, "
        f"{static_count:,} of them with a stored scale"
    )


def list_versions() -> list[str]:
    """Return the versions of graphlab, of the runtimes that it has imported, and of the system."""
    versions = [f"graphlab {graphlab.__version__}", f"Python {platform.python_version()}"]
    for module_name, distribution in _DISTRIBUTIONS_BY_MODULE.items():
        if module := sys.modules.get(module_name):
            # A GPU build is a distribution of another name.
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                version = getattr(module, "__version__", None)
                versions.append(
                    f"{module_name} {version or importlib.metadata.version(distribution)}"
                )
    return [*versions, f"{platform.system()} {platform.machine()}"]


def _measure_latencies(subjects: list[Subject], feeds: Feeds) -> list[str]:
    """Time the sides in turns, so that a change of the machine's load affects both."""
    with contextlib.ExitStack() as stack:
        seconds_by_subject: dict[Subject, list[float]] = {}
        deployed_subjects = list(map(_deploy_subject, subjects))
        for subject in deployed_subjects:
            stack.callback(subject.close)
            with contextlib.suppress(GraphlabError):  # the diff reports a model that fails
                subject.compute_outputs(feeds)  # the first run loads it
                seconds_by_subject[subject] = []
        deadline = time.monotonic() + _MAX_TIMING_SECONDS
        for run_count in range(1, _MAX_TIMED_RUNS + 1):
            for subject, seconds in seconds_by_subject.items():
                start_time = time.perf_counter()
                subject.compute_outputs(feeds)
                seconds.append(time.perf_counter() - start_time)
            if run_count >= _MIN_TIMED_RUNS and time.monotonic() > deadline:
                break
    return [_format_latency(seconds_by_subject.get(subject)) for subject in deployed_subjects]


def _deploy_subject(subject: Subject) -> Subject:
    """The diff may run a reference op by op, which its users would not."""
    if isinstance(subject, GraphSubject):
        return GraphSubject(subject.model, is_deployed=True)
    return subject


def _format_latency(seconds: list[float] | None) -> str:
    if not seconds:
        return "does not run"
    milliseconds = 1000 * statistics.median(seconds)
    return f"{milliseconds:,.0f} ms" if milliseconds >= 100 else f"{milliseconds:.3g} ms"
