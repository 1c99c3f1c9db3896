"""Measure the activations of a model on samples, inside its branches and loops too.

Each tensor is reduced as soon as it is computed. So the samples may differ in shape, and memory
does not grow with their count.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.deployment.quantization import private_api
from graphlab.display import iterate_with_progress
from graphlab.execution.inputs import Feeds
from graphlab.execution.program import (
    FrameInputs,
    Program,
    ValueStore,
    create_main_frame,
)
from graphlab.model import Model

type Observer = Callable[[ir.Value, np.ndarray], None]

_FLOAT_DTYPES = (np.dtype(np.float32), np.dtype(np.float16))
_PERCENTILE = 99.999
_BIN_COUNTS = {"percentile": 2048, "entropy": 512}
"""The time of the entropy search is quadratic in its bins."""


class Range(NamedTuple):
    low: np.floating[Any]
    high: np.floating[Any]

    @property
    def max_abs(self) -> float:
        return float(np.maximum(-self.low, self.high))


class Calibration:
    """The statistics of each float tensor, by name. Each is measured on first use."""

    def __init__(self, model: Model, feeds_list: Sequence[Feeds]) -> None:
        self._program = Program.from_model(model.on("onnxruntime"))
        self._feeds_list = feeds_list
        self._clipped_ranges: dict[str, dict[str, Range]] = {}

    @cached_property
    def full_ranges(self) -> dict[str, Range]:
        """The lowest and the highest value. A tensor that no sample computes is left out."""
        ranges: dict[str, Range] = {}

        def extend_range(value: ir.Value, array: np.ndarray) -> None:
            name = str(value.name)
            zero = array.dtype.type(0)  # every quantized range includes it
            low, high = ranges.get(name, (zero, zero))
            ranges[name] = Range(array.min(initial=low), array.max(initial=high))

        self._observe_tensors(extend_range)
        return ranges

    def compute_ranges(self, method: str) -> dict[str, Range]:
        """The range to quantize each tensor to. "percentile" and "entropy" clip outliers."""
        if method == "minmax":
            return self.full_ranges
        if method not in self._clipped_ranges:
            ranges = dict(self.full_ranges)
            histograms = self._collect_histograms(_BIN_COUNTS[method])
            for name, counts in iterate_with_progress(histograms.items(), "Choosing ranges"):
                ranges[name] = _clip_range(ranges[name], counts, method)
            self._clipped_ranges[method] = ranges
        return self._clipped_ranges[method]

    def measure_channel_maxima(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """For the tensors `names`, the largest magnitude at each index of the last axis."""
        requested_names = set(names)
        maxima: dict[str, np.ndarray] = {}

        def extend_maxima(value: ir.Value, array: np.ndarray) -> None:
            name = str(value.name)
            if name in requested_names and array.size:
                sample_maxima = np.abs(array).reshape(-1, array.shape[-1]).max(axis=0)
                maxima[name] = np.maximum(sample_maxima, maxima.get(name, 0))

        self._observe_tensors(extend_maxima)
        return maxima

    def _collect_histograms(self, bin_count: int) -> dict[str, np.ndarray]:
        """The bins of each tensor span -max_abs to max_abs."""
        histograms: dict[str, np.ndarray] = {}

        def add_counts(value: ir.Value, array: np.ndarray) -> None:
            name = str(value.name)
            max_abs = self.full_ranges[name].max_abs if name in self.full_ranges else 0
            if 0 < max_abs < np.inf:
                # Dividing first keeps a mask's fill value from overflowing.
                normalized = array.astype(np.float32, copy=False) / max_abs
                counts, _ = np.histogram(normalized, bin_count, range=(-1, 1))
                histograms[name] = counts + histograms.get(name, 0)

        self._observe_tensors(add_counts)
        return histograms

    def _observe_tensors(self, observe: Observer) -> None:
        for feeds in iterate_with_progress(self._feeds_list, "Calibrating"):
            _run_frame(create_main_frame(self._program, feeds), observe)


def _run_frame(frame: FrameInputs, observe: Observer) -> list[Any]:
    """Run a graph, and pass each float tensor of it and of its bodies to `observe`."""
    program = frame.program
    values = ValueStore(program, {})
    values.update(frame.arguments)

    def observe_values(tensors: Iterable[ir.Value]) -> None:
        for value in tensors:
            array = program.runtime.to_numpy(values.get(value))
            if isinstance(array, np.ndarray) and array.dtype in _FLOAT_DTYPES:
                observe(value, array)

    observe_values(program.graph.inputs)
    for instruction in program.compute_instructions:
        outputs = None
        if instruction in program.control_flows:
            arguments = [values[value] for value in instruction.inputs]
            outputs = program.execute_frames(
                instruction, arguments, lambda body: _run_frame(body, observe), sys.maxsize
            )
        if outputs is None:
            next(program.execute_instructions(values, [instruction], free=False))
        else:
            values.update(zip(instruction.outputs, outputs, strict=True))
        observe_values(instruction.outputs)
        for value in instruction.values_to_free:
            del values[value]
    return [values[value] for value in program.output_values]


def _clip_range(full_range: Range, counts: np.ndarray, method: str) -> Range:
    if method == "entropy":
        fraction = private_api.find_entropy_threshold(counts)
    else:
        half_count = len(counts) // 2
        magnitude_counts = counts[half_count:] + counts[:half_count][::-1]
        cumulative_shares = magnitude_counts.cumsum() / counts.sum()
        fraction = (np.searchsorted(cumulative_shares, _PERCENTILE / 100) + 1) / half_count
    threshold = full_range.low.dtype.type(min(fraction, 1) * full_range.max_abs)
    return Range(max(full_range.low, -threshold), min(full_range.high, threshold))
