"""`gl.weigh`: the cost of shipping a model on each runtime, and as generated C."""

import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphlab import plots
from graphlab.comparison.feeds import adapt_feeds
from graphlab.display import iterate_with_progress, render_html_summary
from graphlab.errors import GraphlabError, import_optional_dependency
from graphlab.execution.inputs import Feeds
from graphlab.execution.loading import attach_example_inputs, prepare_model_and_feeds
from graphlab.execution.running import compute_outputs
from graphlab.formats.c import compiler
from graphlab.formats.ncnn.runtime import is_installed
from graphlab.formats.onnx.sessions import OPTIMIZATION_LEVELS
from graphlab.model import Model
from graphlab.model.sources import Dims, Inputs, ModelSource
from graphlab.rewriting.conversion import convert
from graphlab.system.atomic_files import WriteError, raise_if_disk_full, report_write_errors
from graphlab.system.worker_process import describe_exit_code

if TYPE_CHECKING:
    import pandas as pd
    from plotly.graph_objects import Figure

type BenchmarkJob = dict[str, Any]
"""What benchmark_worker.py reads as JSON."""
type Packager = Callable[[Model, Path], tuple[Model, BenchmarkJob]]
"""Converts an ONNX model for one backend, and writes the files to ship into a directory."""

_WORKER_PATH = Path(__file__).with_name("benchmark_worker.py")
_MAX_ERROR_LENGTH = 300
_BYTES_PER_MEGABYTE = 1e6


def weigh(model: ModelSource, inputs: Inputs | None = None, *, dims: Dims | None = None) -> Routes:
    """Benchmark ONNX Runtime at each optimization level, ncnn, and generated C.

    Each backend runs in a new process, on one thread.

    Args:
        model: Anything that `gl.load` opens.
        inputs: By default, those that the model was loaded with, or else generated ones.
        dims: Sizes for generated inputs, such as {"batch": 2}.

    Returns:
        Each backend's start-up time, latency, memory, size and error, or why it was skipped.

    Raises:
        GraphlabError: The model does not run, or cannot be converted to ONNX.
    """
    import pandas as pd

    original, feeds = prepare_model_and_feeds(model, inputs, dims)
    expected_outputs = list(compute_outputs(original, feeds).values())
    onnx_model = convert(attach_example_inputs(original, feeds), "onnx", verify=False).model
    rows = {}
    skip_reasons = {}
    with (
        report_write_errors("the temporary files of gl.weigh"),
        tempfile.TemporaryDirectory(prefix="graphlab-") as root_directory,
    ):
        for backend, package_model in iterate_with_progress(_list_backends(), "Benchmarking"):
            directory = Path(root_directory, backend)
            directory.mkdir()
            try:
                converted, job = package_model(onnx_model, directory)
                own_feeds = adapt_feeds(feeds, converted)
                rows[backend] = _benchmark_backend(job, own_feeds, expected_outputs, directory)
            except WriteError:
                raise
            except GraphlabError as error:
                skip_reasons[backend] = str(error)
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("route")
    return Routes(original.name, table, skip_reasons)


def _list_backends() -> list[tuple[str, Packager]]:
    backends: list[tuple[str, Packager]] = []
    for level_name, level in OPTIMIZATION_LEVELS.items():
        packager = functools.partial(_package_for_onnxruntime, level=int(level))
        backends.append((f"onnxruntime {level_name}", packager))
    return [*backends, ("ncnn", _package_for_ncnn), ("c", _package_as_c)]


def _package_for_onnxruntime(
    model: Model, directory: Path, level: int
) -> tuple[Model, BenchmarkJob]:
    path = directory / "net.onnx"
    model.save(path)
    return model, {"backend": "onnxruntime", "model_path": str(path), "level": level}


def _package_for_ncnn(model: Model, directory: Path) -> tuple[Model, BenchmarkJob]:
    if not is_installed():
        import_optional_dependency("ncnn", extra="ncnn")
    converted = convert(model, "ncnn", verify=False).model
    path = directory / "net.param"
    converted.save(path)
    output_names = list(converted.outputs)
    return converted, {"backend": "ncnn", "model_path": str(path), "output_names": output_names}


def _package_as_c(model: Model, directory: Path) -> tuple[Model, BenchmarkJob]:
    converted = convert(model, "c", verify=False).model
    with tempfile.TemporaryDirectory(dir=directory) as source_directory:
        source_path = Path(source_directory, "net.c")
        converted.save(source_path, side_file=True)
        path = compiler.build_library(source_path, directory / f"net{compiler.LIBRARY_SUFFIX}")
    output_types = [(dtype, shape) for dtype, shape in converted.outputs.values()]
    return converted, {"backend": "c", "model_path": str(path), "output_types": output_types}


def _benchmark_backend(
    job: BenchmarkJob, feeds: Feeds, expected_outputs: list[Any], directory: Path
) -> dict[str, float]:
    """One row of the table. At the start, `directory` holds only the files to ship."""
    model_bytes = sum(path.stat().st_size for path in directory.iterdir())
    input_paths = {}
    for index, (name, array) in enumerate(feeds.items()):
        input_paths[name] = str(directory / f"{index}.npy")
        np.save(input_paths[name], array)
    result_path = directory / "result.npz"
    row = _run_worker(
        job | {"input_paths": input_paths, "result_path": str(result_path)}, directory
    )
    row["shipped_mb"] += model_bytes / _BYTES_PER_MEGABYTE
    with np.load(result_path) as outputs:
        row["error"] = _find_max_error(outputs.values(), expected_outputs)
    return row


def _run_worker(job: BenchmarkJob, directory: Path) -> dict[str, float]:
    command = [sys.executable, "-P", str(_WORKER_PATH)]
    process = subprocess.run(
        command, input=json.dumps(job), capture_output=True, text=True, errors="replace"
    )
    if process.returncode:
        raise_if_disk_full(process.stderr, directory)
        exit_reason = describe_exit_code(process.returncode)
        last_line = process.stderr.strip().rpartition("\n")[2]
        raise GraphlabError(
            f"The benchmark process failed ({exit_reason}). {last_line[:_MAX_ERROR_LENGTH]}"
        )
    return json.loads(process.stdout.splitlines()[-1])


def _find_max_error(actual_outputs: Iterable[Any], expected_outputs: list[Any]) -> float:
    """The largest absolute error of any output, relative to that output's peak."""
    errors = []
    for actual_output, expected_output in zip(actual_outputs, expected_outputs, strict=True):
        actual = np.ravel(actual_output).astype(float)
        expected = np.ravel(expected_output).astype(float)
        if actual.size != expected.size:
            return np.inf
        peak = np.abs(expected).max(initial=0) or 1
        errors.append(np.abs(actual - expected).max(initial=0) / peak)
    return max(errors)


@dataclass(repr=False, eq=False)
class Routes:
    """The result of `gl.weigh`."""

    name: str
    table: pd.DataFrame
    """A row per backend. `error` is the largest absolute error, relative to the output's peak."""
    skipped: dict[str, str]
    """The reason for each backend that could not run the model."""

    def plot(self) -> "Figure":
        """Plot each backend's start-up time, latency, memory and size as bars."""
        return plots.plot_backend_benchmark(self.table, self._format_title())

    def _format_title(self) -> str:
        return f"{self.name}, on one thread"

    def _format_skip_reasons(self) -> list[str]:
        return [f"No {backend}: {reason}" for backend, reason in self.skipped.items()]

    def __repr__(self) -> str:
        table = self.table.to_string(float_format="{:.3g}".format)
        return "\n".join([self._format_title(), *self._format_skip_reasons(), table])

    def _repr_html_(self) -> str:
        return render_html_summary(self._format_title(), self._format_skip_reasons(), self.table)
