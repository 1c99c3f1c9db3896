"""Benchmark one backend of `gl.weigh` in a new process.

It imports nothing from graphlab, whose time and memory would otherwise be measured too.
"""

import ctypes
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

type Job = dict[str, Any]
type Feeds = dict[str, np.ndarray]
type RunFunction = Callable[[], list[Any]]

# Enough runs for a stable median of a fast model, and few of a slow one.
TIME_BUDGET_SECONDS = 0.5
MIN_RUNS = 8
MAX_RUNS = 2000

_ORT_LOG_FATAL_ONLY = 4
_NCNN_REDUCED_PRECISION_OPTIONS = (
    "use_fp16_packed",
    "use_fp16_storage",
    "use_fp16_arithmetic",
    "use_bf16_packed",
    "use_bf16_storage",
)
_BYTES_PER_MEGABYTE = 1e6


class Backend(NamedTuple):
    """A runtime that has been imported."""

    load_model: Callable[[], RunFunction]
    library_path: Path | None
    """The shared library that ships beside the model."""


def import_onnxruntime(job: Job, feeds: Feeds) -> Backend:
    import onnxruntime as ort

    def load_model() -> RunFunction:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel(job["level"])
        options.intra_op_num_threads = 1
        options.log_severity_level = _ORT_LOG_FATAL_ONLY
        session = ort.InferenceSession(job["model_path"], options, ["CPUExecutionProvider"])
        return lambda: session.run(None, feeds)

    return Backend(load_model, _find_library_path(ort.SessionOptions))


def import_ncnn(job: Job, feeds: Feeds) -> Backend:
    import ncnn

    def load_model() -> RunFunction:
        net = ncnn.Net()
        net.opt.num_threads = 1
        for option in _NCNN_REDUCED_PRECISION_OPTIONS:
            setattr(net.opt, option, False)
        net.load_param(job["model_path"])
        net.load_model(str(Path(job["model_path"]).with_suffix(".bin")))

        def run_model() -> list[Any]:
            extractor = net.create_extractor()
            for name, array in feeds.items():
                extractor.input(name, ncnn.Mat(array).clone())
            return [np.array(extractor.extract(name)[1]) for name in job["output_names"]]

        return run_model

    return Backend(load_model, _find_library_path(ncnn.Net))


def prepare_generated_c(job: Job, feeds: Feeds) -> Backend:
    outputs = [np.zeros(shape, dtype) for dtype, shape in job["output_types"]]
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in (*feeds.values(), *outputs)]

    def load_model() -> RunFunction:
        net_run = ctypes.CDLL(job["model_path"]).net_run
        net_run.restype = None

        def run_model() -> list[Any]:
            net_run(*pointers)
            return outputs

        return run_model

    return Backend(load_model, None)


_BACKENDS = {"onnxruntime": import_onnxruntime, "ncnn": import_ncnn, "c": prepare_generated_c}


def _find_library_path(native_class: type) -> Path:
    """The extension module that defines `native_class`."""
    return Path(str(sys.modules[native_class.__module__].__file__))


def get_peak_memory_bytes() -> int:
    """Return the peak resident size of this process."""
    # mypy skips another platform's code only in an if-else chain.
    if sys.platform == "linux":
        # A process starts with its parent's peak in `getrusage`, but not in /proc.
        kilobytes = Path("/proc/self/status").read_bytes().partition(b"VmHWM:")[2].split()[0]
        return 1024 * int(kilobytes)
    elif sys.platform == "win32":  # noqa: RET505
        import psutil

        return psutil.Process().memory_info().peak_wset
    else:
        import resource

        peak_size = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        # macOS counts bytes, and the BSDs kilobytes.
        return peak_size if sys.platform == "darwin" else 1024 * peak_size


def time_call[T](function: Callable[[], T]) -> tuple[T, float]:
    """The result of `function`, and its duration in milliseconds."""
    start = time.perf_counter()
    result = function()
    return result, 1000 * (time.perf_counter() - start)


def time_repeated_runs(run_model: RunFunction) -> list[float]:
    deadline = time.perf_counter() + TIME_BUDGET_SECONDS
    durations_ms: list[float] = []
    while len(durations_ms) < MAX_RUNS:
        if len(durations_ms) >= MIN_RUNS and time.perf_counter() > deadline:
            break
        durations_ms.append(time_call(run_model)[1])
    return durations_ms


def run_benchmark(job: Job) -> dict[str, float]:
    feeds = {name: np.load(path) for name, path in job["input_paths"].items()}
    initial_peak_bytes = get_peak_memory_bytes()
    backend, library_ms = time_call(lambda: _BACKENDS[job["backend"]](job, feeds))
    run_model, load_ms = time_call(backend.load_model)
    outputs, first_run_ms = time_call(run_model)
    durations_ms = time_repeated_runs(run_model)
    peak_bytes = get_peak_memory_bytes() - initial_peak_bytes
    np.savez(job["result_path"], *outputs)
    library_bytes = backend.library_path.stat().st_size if backend.library_path else 0
    return {
        "library_ms": library_ms,
        "load_ms": load_ms,
        "first_run_ms": first_run_ms,
        "cold_ms": library_ms + load_ms + first_run_ms,
        "median_ms": float(np.median(durations_ms)),
        "p90_ms": float(np.percentile(durations_ms, 90)),
        "peak_mb": peak_bytes / _BYTES_PER_MEGABYTE,
        "shipped_mb": library_bytes / _BYTES_PER_MEGABYTE,
    }


if __name__ == "__main__":
    print(json.dumps(run_benchmark(json.load(sys.stdin))))
