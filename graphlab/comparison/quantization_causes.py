"""Test whether quantization is the cause of a faulty tensor."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from graphlab.comparison import quantization_ranges, saturation
from graphlab.comparison.backward_slices import BackwardSlice
from graphlab.comparison.calibration_record import is_calibrated_range
from graphlab.comparison.causes import Cause, CauseKind, RootCause
from graphlab.execution.activation_cache import ActivationCache
from graphlab.execution.program import Instruction
from graphlab.model.quantization_params import QuantizationParams

if TYPE_CHECKING:
    from graphlab.comparison.quantized_matcher import QuantizedTensorMatcher

_PARAMETER_TOLERANCE = 1e-5
"""Two scales within this relative error are one number that was computed twice."""
_PARAMETER_LABELS = {"axis": "axis", "zero_point": "zero point", "scale": "scale"}
"""A wrong axis makes the others differ too, so it comes first."""

type _QuantizationTest = Callable[[QuantizedTensorMatcher, BackwardSlice], RootCause | None]


def find_quantization_cause(
    matcher: QuantizedTensorMatcher, model_slice: BackwardSlice
) -> RootCause | None:
    """Return the first cause that a test confirms for the faulty result of `model_slice`."""
    for check_hypothesis in _HYPOTHESIS_TESTS:
        if root_cause := check_hypothesis(matcher, model_slice):
            return root_cause
    return None


def find_qparams_mismatches(
    cache: ActivationCache, instruction: Instruction
) -> dict[ir.Value, Cause]:
    """Return the inputs that `instruction` reads with other parameters than their producer's."""
    causes = {}
    for value in instruction.inputs:
        if cause := _check_read_qparams(cache, value, instruction.node):
            causes[value] = cause
    return causes


def list_producers(value: ir.Value) -> list[ir.Node]:
    """Return the producer of `value` in a list, which is empty for an input or a weight."""
    producer = value.producer()
    return [] if producer is None else [producer]


def _check_read_qparams(cache: ActivationCache, value: ir.Value, consumer: ir.Node) -> Cause | None:
    table = cache.program.quantization_table
    declared_qparams = table.qparams_by_use.get((consumer, value))
    written_qparams = cache.get_qparams(value)
    if declared_qparams is None or written_qparams is None:
        return None
    if _has_same_parameters(declared_qparams, table.qparams_by_value[value]):
        return None
    read_qparams = declared_qparams.resolve_params(cache.__getitem__)
    for field_name, label in _PARAMETER_LABELS.items():
        written_parameter = getattr(written_qparams, field_name)
        if not _is_equal_parameter(written_parameter, getattr(read_qparams, field_name)):
            message = (
                f"wrong {label}: {value.name!r} is quantised with {written_qparams}, "
                f"and read with {read_qparams}"
            )
            return Cause(CauseKind.QUANTIZATION, message)
    return None


def _has_same_parameters(first: QuantizationParams, second: QuantizationParams) -> bool:
    """Return whether two unresolved parameter sets refer to the same tensors, as most do."""
    return (
        first.scale is second.scale
        and first.zero_point is second.zero_point
        and first.axis == second.axis
    )


def _is_equal_parameter(written: np.ndarray | int | None, read: np.ndarray | int | None) -> bool:
    written_array = np.ravel(np.asarray(written, float))  # an axis of None becomes NaN
    read_array = np.ravel(np.asarray(read, float))
    if written_array.size not in (1, read_array.size):
        return False
    return np.allclose(written_array, read_array, _PARAMETER_TOLERANCE, atol=0, equal_nan=True)


def _check_qparams_mismatch(
    matcher: QuantizedTensorMatcher, model_slice: BackwardSlice
) -> RootCause | None:
    """An op reads integers with other parameters than they were quantized with."""
    for instruction in model_slice.instructions:
        for value in instruction.inputs:
            if cause := _check_read_qparams(matcher.cache, value, instruction.node):
                return RootCause(cause, (*list_producers(value), instruction.node))
    return None


def _check_inner_ranges(
    matcher: QuantizedTensorMatcher, model_slice: BackwardSlice
) -> RootCause | None:
    """The range of a quantize op inside the slice does not suit its own input."""
    cache = matcher.cache
    for instruction in model_slice.instructions:
        if instruction.node not in cache.program.quantization_table.quantizers:
            continue
        qparams = cache.get_qparams(instruction.outputs[0])
        if qparams is None:
            continue
        integers = cache[instruction.outputs[0]]
        float_array = cache[instruction.inputs[0]]
        lower_bound, _ = qparams.get_representable_range(integers.shape, integers.dtype)
        if lower_bound.max() == 0:  # the range may replace a ReLU
            float_array = np.maximum(float_array, 0)
        _, cause = quantization_ranges.check_quantization_range(
            qparams,
            integers,
            float_array,
            is_activation_output=False,
            is_calibrated=is_calibrated_range(matcher.model, qparams),
        )
        if cause:
            return RootCause(cause, (instruction.node,))
    return None


def _check_saturation(
    matcher: QuantizedTensorMatcher, model_slice: BackwardSlice
) -> RootCause | None:
    """The result matches the reference once no integer sum can saturate."""
    unsaturated_result = saturation.run_without_saturation(model_slice)
    if unsaturated_result is None:
        return None
    result = model_slice.compute_result()
    if result is None or np.array_equal(unsaturated_result, result):
        return None
    if qparams := matcher.cache.get_qparams(model_slice.result):
        unsaturated_result = qparams.dequantize_array(unsaturated_result)
    old_match = matcher.matches[model_slice.result]
    new_match = matcher.comparator.compare_tensors(
        unsaturated_result, model_slice, old_match.reference_tensor, old_match.layout, is_final=True
    )
    max_error = saturation.MAX_REMAINING_ERROR * old_match.errors.rel_l2
    if not (new_match.is_within_tolerance and new_match.errors.rel_l2 < max_error):
        return None
    cause = Cause(CauseKind.LOGIC, matcher.program.runtime.saturation_message)
    return RootCause(cause, tuple(saturation.find_saturating_nodes(model_slice)))


def _check_weight_scale(
    matcher: QuantizedTensorMatcher, model_slice: BackwardSlice
) -> RootCause | None:
    """A weight is a multiple of the reference's, and no folded batch norm explains the factor."""
    actual = matcher.faulty_arrays[model_slice.result]
    expected = matcher.matches[model_slice.result].load_expected_array(actual.shape)
    if expected.shape != actual.shape:
        return None
    for value in (*model_slice.input_values, *model_slice.output_values):
        comparison = matcher.weight_comparisons.get(value)
        if comparison is None or np.ndim(comparison.scale_factors) == 0:
            continue
        gain_error = quantization_ranges.describe_gain_error(actual, expected)
        if gain_error is None:
            return None
        message = (
            f"weight {value.name!r} has a wrong scale: its integers are right, "
            f"but its result is {gain_error}"
        )
        consumers = matcher.find_weight_consumers(value)
        layers = tuple(node for node in consumers if node in model_slice.nodes)
        return RootCause(Cause(CauseKind.QUANTIZATION, message), layers)
    return None


_HYPOTHESIS_TESTS: tuple[_QuantizationTest, ...] = (
    _check_qparams_mismatch,
    _check_inner_ranges,
    _check_saturation,
    _check_weight_scale,
)
