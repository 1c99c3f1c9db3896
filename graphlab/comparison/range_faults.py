"""Find the quantization ranges that cause the loss of a model whose ops compute correctly.

Most ranges lose something. One is reported only if rounding that tensor alone, in a run of the
reference, causes a good part of the model's output error.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics, tolerances
from graphlab.comparison.calibration_record import is_calibrated_range
from graphlab.comparison.causes import CauseKind
from graphlab.comparison.fault import Fault
from graphlab.comparison.output_error import OutputError
from graphlab.comparison.quantization_causes import list_producers
from graphlab.comparison.range_causes import RangeCause, explain_range
from graphlab.comparison.reference import ModelReference, Reference, ReferenceTensor
from graphlab.comparison.tensor_matcher import TensorMatcher
from graphlab.display import iterate_with_progress
from graphlab.execution.program import FrameInputs, Instruction, Program, execute_frame
from graphlab.model.quantization_params import QuantizationParams

MAX_RANGE_FAULTS = 5
MAX_TESTED_RANGES = 32
"""Each costs a run of the reference."""
MIN_ERROR_SHARE = 0.25
"""A range is reported if it alone causes this fraction of the output error."""


class _QuantizedTensor(NamedTuple):
    value: ir.Value
    reference_tensor: ReferenceTensor


@dataclass
class _Range:
    """The tensors with one scale and zero point, as a reshape's input and output have."""

    qparams: QuantizationParams
    dtype: np.dtype[Any]
    tensors: list[_QuantizedTensor]

    def round_array(self, array: np.ndarray) -> np.ndarray:
        integers = self.qparams.quantize_array(array, self.dtype)
        return self.qparams.dequantize_array(integers).astype(array.dtype, copy=False)


class _Candidate(NamedTuple):
    quantized_range: _Range
    tensor: _QuantizedTensor
    """The first of its tensors that shows the cause."""
    cause: RangeCause


class RangeLoss(NamedTuple):
    fault: Fault
    is_certain: bool
    """False for a coarse range, unless a calibrator is known to have chosen it."""


def find_range_losses(matcher: TensorMatcher, output_error: float) -> list[RangeLoss]:
    """Return the ranges that explain the `output_error` of `matcher`'s run, the worst first."""
    candidates = list(_find_candidates(matcher))
    candidates.sort(key=lambda candidate: candidate.cause.severity, reverse=True)
    reference = matcher.reference
    if not isinstance(reference, ModelReference):  # dumps cannot run, so nothing confirms more
        return [_build_loss(matcher, candidate) for candidate in candidates[:1]]
    min_effect = max(MIN_ERROR_SHARE * min(output_error, 1), tolerances.MIN_SUSPICIOUS_LOSS)
    effects = []
    for candidate in iterate_with_progress(candidates[:MAX_TESTED_RANGES], "Testing ranges"):
        effect = _measure_effect(reference, candidate.quantized_range)
        if effect >= min_effect:
            effects.append((effect, candidate))
    effects.sort(key=lambda item: item[0], reverse=True)
    return [_build_loss(matcher, candidate) for _, candidate in effects[:MAX_RANGE_FAULTS]]


def _find_candidates(matcher: TensorMatcher) -> Iterator[_Candidate]:
    reference = matcher.reference
    for quantized_range in _collect_ranges(matcher):
        candidates: list[_Candidate] = []
        for tensor in quantized_range.tensors:
            part_arrays = _load_concatenated_arrays(reference, tensor.reference_tensor)
            if candidates and not part_arrays:
                continue
            expected = tensor.reference_tensor.load_array()
            if not metrics.is_float_array(expected) or not expected.size:
                continue
            qparams = quantized_range.qparams
            if cause := explain_range(qparams, quantized_range.dtype, expected, part_arrays):
                candidates.append(_Candidate(quantized_range, tensor, cause))
        # The inputs of a concatenation may have its range, and only it shows why.
        yield from candidates[-1:]


def _collect_ranges(matcher: TensorMatcher) -> list[_Range]:
    """Return the static per-tensor ranges of the activations that the reference has in float."""
    table = matcher.program.quantization_table
    reference = matcher.reference
    reference_table = reference.model.quantization_table if reference.model else None
    ranges: dict[tuple[float, float], _Range] = {}
    for value, stored_qparams in table.qparams_by_value.items():
        tensor = _find_reference_tensor(matcher, value)
        if tensor is None or tensor.value in reference.constant_values:
            continue
        if reference_table and tensor.value in reference_table.qparams_by_value:
            continue
        qparams = matcher.cache.get_qparams(value) if stored_qparams.is_stored else None
        if qparams is None or qparams.axis is not None or not qparams.scale.item() > 0:
            continue
        key = qparams.scale.item(), qparams.zero_point.item()
        if key not in ranges:
            ranges[key] = _Range(qparams, matcher.cache[value].dtype, [])
        ranges[key].tensors.append(_QuantizedTensor(value, tensor))
    return list(ranges.values())


def _find_reference_tensor(matcher: TensorMatcher, value: ir.Value) -> ReferenceTensor | None:
    """A range may destroy its tensor, so that only a quantizer's float input has a match."""
    if value in matcher.matches:
        return matcher.matches[value].reference_tensor
    quantizer = value.producer()
    if quantizer is None or quantizer not in matcher.program.quantization_table.quantizers:
        return None
    source = quantizer.inputs[0]
    if source is not None and source in matcher.matches:
        return matcher.matches[source].reference_tensor
    return matcher.reference.find_by_name(source.name) if source is not None else None


def _load_concatenated_arrays(reference: Reference, tensor: ReferenceTensor) -> list[np.ndarray]:
    node = tensor.node
    if node is None or reference.model is None:
        return []
    if reference.model.dialect.get_traits(node).function != "concat":
        return []
    parts = [reference.tensors_by_value.get(value) for value in node.inputs if value is not None]
    return list(filter(metrics.is_float_array, (part.load_array() for part in parts if part)))


def _measure_effect(reference: ModelReference, quantized_range: _Range) -> float:
    """Return the reference's output error if only the tensors of `quantized_range` are rounded."""
    program = reference.cache.program
    values = {tensor.reference_tensor.value for tensor in quantized_range.tensors}
    round_tensors = functools.partial(_round_tensors, program, quantized_range, values)

    def add_rounding(instruction: Instruction) -> Instruction:
        def run_kernel(*arguments: Any) -> list[Any]:
            return round_tensors(instruction.outputs, instruction.kernel(*arguments))

        is_affected = not values.isdisjoint(instruction.outputs)
        return dataclasses.replace(instruction, kernel=run_kernel) if is_affected else instruction

    inputs = list(program.graph.inputs)
    arguments = round_tensors(inputs, reference.cache.get_native_tensors(inputs))
    frame = FrameInputs(program, dict(zip(inputs, arguments, strict=True)))
    results = execute_frame(frame, map(add_rounding, program.compute_instructions))
    errors = [0.0]
    for value, result in zip(program.output_values, results, strict=True):
        actual = metrics.to_array(program.runtime.to_numpy(result))
        if actual is not None and value in reference.tensors_by_value:
            expected = reference.tensors_by_value[value].load_array()
            errors.append(_measure_output_error(actual, expected))
    return max(errors)


def _round_tensors(
    program: Program,
    quantized_range: _Range,
    rounded_values: set[ir.Value | None],
    values: Sequence[ir.Value],
    tensors: Sequence[Any],
) -> list[Any]:
    """Return `tensors`, the runtime's data of `values`, with those in `rounded_values` rounded."""
    results = list(tensors)
    for index, value in enumerate(values):
        if value in rounded_values:
            array = program.runtime.to_numpy(results[index])
            results[index] = program.runtime.from_numpy(quantized_range.round_array(array), value)
    return results


def _measure_output_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Count a corrupted slice too, such as scores beside much larger coordinates."""
    if actual.shape != expected.shape:
        return metrics.INCOMPARABLE_METRICS.rel_l2
    error = OutputError(actual, expected)
    corrupted_slice = error.find_corrupted_slice(tolerances.DEFAULT_OUTPUT_TOLERANCE)
    return max(error.errors.rel_l2, corrupted_slice.rel_l2 if corrupted_slice else 0)


def _build_loss(matcher: TensorMatcher, candidate: _Candidate) -> RangeLoss:
    quantized_range, (value, reference_tensor), cause = candidate
    nodes = []
    for tensor in quantized_range.tensors:
        nodes += list_producers(tensor.value)
    expected = reference_tensor.load_array()
    actual = quantized_range.round_array(expected)
    errors = metrics.measure_errors(actual, expected)
    source_lines = map(matcher.model.format.get_source_line, nodes)
    fault = Fault(
        ops=[str(node.name) for node in nodes],
        cause=cause.message,
        cause_kind=CauseKind.QUANTIZATION,
        tensor=str(value.name),
        reference=reference_tensor.name,
        # A mask may itself be exact, and the loss is then in the sums that share its range.
        errors=errors if errors.rel_l2 else metrics.INCOMPARABLE_METRICS,
        source=next(filter(None, source_lines), None),
        actual=actual,
        expected=expected,
    )
    is_calibrated = is_calibrated_range(matcher.model, quantized_range.qparams)
    return RangeLoss(fault, is_certain=is_calibrated or not cause.is_only_coarse)
