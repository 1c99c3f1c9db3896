"""Measurements of time, memory and error that several benchmarks share."""

import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import psutil

SAMPLING_SECONDS = 0.02
# A runtime's threads spin after a call, and would slow down the next candidate.
COOLDOWN_SECONDS = 0.1

# A row of a printed table: column name -> cell.
Row = dict[str, Any]


class ProcessMeasurement(NamedTuple):
    total_seconds: float
    # The largest resident memory of any one command, with its child processes.
    peak_gigabytes: float
    # The stdout and stderr of the last command.
    output: str


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_interleaved_ms(
    *candidates: Callable[[], object], round_count: int, calls_per_round: int = 1
) -> list[float]:
    """Return the median milliseconds per call of each candidate, after one warm-up round.

    The candidates alternate, so that load from other processes affects them equally.
    """
    timings: list[list[float]] = [[] for _ in candidates]
    for _ in range(1 + round_count):
        for samples, candidate in zip(timings, candidates, strict=True):
            time.sleep(COOLDOWN_SECONDS)
            start_time = time.perf_counter()
            for _ in range(calls_per_round):
                candidate()
            elapsed_ms = (time.perf_counter() - start_time) * 1000
            samples.append(elapsed_ms / calls_per_round)
    return [statistics.median(samples[1:]) for samples in timings]


def measure_commands(*commands: Sequence[object]) -> ProcessMeasurement:
    """Run `commands` in sequence, each in a subprocess."""
    start_time = time.perf_counter()
    peak_bytes = 0
    for command in commands:
        arguments = [str(argument) for argument in command]
        with tempfile.TemporaryFile("w+") as log:
            process = psutil.Popen(arguments, stdout=log, stderr=subprocess.STDOUT)
            while process.poll() is None:
                peak_bytes = max(peak_bytes, measure_resident_bytes(process))
                time.sleep(SAMPLING_SECONDS)
            log.seek(0)
            output = log.read().strip()
    return ProcessMeasurement(time.perf_counter() - start_time, peak_bytes / 1e9, output)


def measure_resident_bytes(process: psutil.Process) -> int:
    try:
        process_tree = [process, *process.children(recursive=True)]
        return sum(member.memory_info().rss for member in process_tree)
    except psutil.NoSuchProcess:
        return 0


def compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the largest absolute error, divided by the largest magnitude in `expected`."""
    return np.abs(actual - expected).max() / np.abs(expected).max()


def score_output(output: np.ndarray, label: int | np.ndarray) -> float:
    """Top-1 accuracy for a class, and cosine similarity for an expected output."""
    if isinstance(label, int):
        return float(output.argmax() == label)
    return float(np.vdot(output, label) / np.linalg.norm(output) / np.linalg.norm(label))
