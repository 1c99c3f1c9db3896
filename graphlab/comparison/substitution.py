"""Test whether matching resumes when a tensor of the model is replaced by one of the reference."""

import contextlib
import heapq
import math
from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics
from graphlab.comparison.backward_slices import ValueOverrides
from graphlab.comparison.matching_tolerances import (
    MAX_LOOKAHEAD_OPS,
    MAX_PARAMETER_SIZE,
    MIN_UNEXPLAINED_ERROR,
    NEAR_MATCH_DISTANCE,
)
from graphlab.comparison.quantized_comparator import RoundedWeightMatch
from graphlab.comparison.tensor_comparator import TensorMatch
from graphlab.errors import GraphlabError
from graphlab.execution.activation_cache import ActivationCache
from graphlab.execution.program import Instruction, Program

if TYPE_CHECKING:
    from graphlab.comparison.tensor_matcher import TensorMatcher

_MIN_IMPROVEMENT_RATIO = 4
"""A substitute must reduce the error of a later tensor by more than rounding could."""
_MAX_DEAD_END_MISSES = 10
"""A matched tensor is seldom the faulty one, so its lookahead ends after this many tensors."""
_MIN_RELATIVE_ERROR = 1e-7
"""About one float32 epsilon. An exact match counts as this error."""


class SubstitutionResult(IntEnum):
    """How strongly the matches after a substitution localize the fault."""

    MISALIGNED = -1
    """The substitute belongs to a later tensor, as when ReLU is given its own output."""
    NONE = 0
    WEAK = 1
    """Only an op such as ReLU matches again, which it would on the input of any layer."""
    STRONG = 2
    """An op that also reads a weight or another tensor matches again."""


class _LookaheadTensor(NamedTuple):
    value: ir.Value
    array: np.ndarray
    evidence: SubstitutionResult
    """The result of the substitution if this tensor matches."""


def evaluate_substitution(
    matcher: TensorMatcher, value: ir.Value, trial_match: TensorMatch
) -> SubstitutionResult:
    """Run the ops after `value` on the data of `trial_match`, and grade their matches."""
    result = SubstitutionResult.NONE
    if not matcher.is_replaceable(value):
        return result
    data = matcher.cache.get_array(value)
    # Dumps may be a whole block apart.
    is_dead_end = value in matcher.matches and matcher.reference.model is not None
    miss_count = 0
    # A substitute of another shape can fail in any later op, or in a reshape to its layout.
    with contextlib.suppress(GraphlabError, ValueError):
        qparams = matcher.cache.get_qparams(value)
        replacement = matcher.load_replacement(trial_match, data.shape, data.dtype, qparams)
        for tensor in _run_lookahead(matcher.cache, value, replacement):
            later_match = _match_lookahead_tensor(matcher, value, trial_match, tensor)
            if later_match is None:
                miss_count += tensor.evidence is SubstitutionResult.STRONG
                if is_dead_end and miss_count >= _MAX_DEAD_END_MISSES:
                    break
                continue
            later_sample = later_match.reference_tensor.sample
            if np.array_equal(later_sample, trial_match.reference_tensor.sample):
                if result is SubstitutionResult.NONE:
                    return SubstitutionResult.MISALIGNED
            elif _is_inverted(matcher, trial_match, later_match):
                continue
            elif _is_improved_by_substitute(matcher, tensor.value, later_match):
                if tensor.value.is_graph_output() or tensor.evidence is SubstitutionResult.STRONG:
                    return SubstitutionResult.STRONG
                result = tensor.evidence
    return result


def _is_inverted(
    matcher: TensorMatcher, trial_match: TensorMatch, later_match: TensorMatch
) -> bool:
    """Return whether an op undid the substitute's producer, as a Sub in place of an Add does."""
    reference = matcher.reference
    consumers = reference.get_consumers(later_match.reference_tensor)
    return any(trial_match.reference_tensor.value in consumer.outputs for consumer in consumers)


def _match_lookahead_tensor(
    matcher: TensorMatcher,
    replaced_value: ir.Value,
    trial_match: TensorMatch,
    tensor: _LookaheadTensor,
) -> TensorMatch | None:
    """Return the match of `tensor`, if it is within tolerance and can prove anything."""
    if tensor.evidence is SubstitutionResult.NONE or not metrics.is_informative(tensor.array):
        return None
    model_slice = matcher.build_slice(tensor.value).stop_at({replaced_value})
    tensor_match = matcher.find_match(tensor.array, model_slice, trial_match.reference_tensor.index)
    if tensor_match is None or not tensor_match.is_within_tolerance:
        return None
    return tensor_match


def _is_improved_by_substitute(
    matcher: TensorMatcher, value: ir.Value, later_match: TensorMatch
) -> bool:
    """Return whether `value` is clearly further from `later_match` without the substitute."""
    if later_match.reference_tensor.is_matched and value not in matcher.matches:
        return False  # that tensor belongs to another value
    try:
        actual = matcher.get_array(value)
        if actual is None:
            return True
        expected = later_match.load_expected_array(actual.shape)
        error = metrics.measure_errors(actual, expected).rel_l2
    except GraphlabError, ValueError:  # without the substitute, an op fails or a shape differs
        return True
    if isinstance(later_match, RoundedWeightMatch):
        remaining_error = later_match.exclude_weight_error(later_match.errors.rel_l2)
        min_error = _MIN_IMPROVEMENT_RATIO * max(remaining_error, MIN_UNEXPLAINED_ERROR)
        return later_match.exclude_weight_error(error) > min_error
    if error > NEAR_MATCH_DISTANCE and actual.size == expected.size:
        # An elementwise op matches on data in any order, so a mere permutation proves nothing.
        sorted_actual = np.sort(actual, axis=None)
        error = metrics.measure_errors(sorted_actual, np.sort(expected, axis=None)).rel_l2
    return error > _MIN_IMPROVEMENT_RATIO * max(later_match.errors.rel_l2, _MIN_RELATIVE_ERROR)


def _run_lookahead(
    cache: ActivationCache, value: ir.Value, replacement: np.ndarray
) -> Iterator[_LookaheadTensor]:
    """Yield the outputs of the next ops that depend on `value`, if it held `replacement`."""
    program = cache.program
    values = ValueOverrides(cache)
    values[value] = program.runtime.from_array(replacement, value)
    evidence_by_value = {value: SubstitutionResult.NONE}
    has_same_shape = replacement.shape == cache.get_array(value).shape
    queued_indices = {consumer.index for consumer in program.consumers.get(value, ())}
    index_heap = sorted(queued_indices)
    executed_count = 0
    while index_heap and executed_count < MAX_LOOKAHEAD_OPS:
        instruction = program.instructions[heapq.heappop(index_heap)]
        if has_same_shape and program.dialect.get_traits(instruction.node).function == "shape":
            continue
        next(program.execute_instructions(values, [instruction], free=False))
        executed_count += 1
        evidence = _grade_evidence(program, instruction, values, evidence_by_value)
        for output in instruction.outputs:
            evidence_by_value[output] = evidence
            array = _read_dequantized_array(program, values, output)
            if array is not None:
                yield _LookaheadTensor(output, array, evidence)
            for consumer in program.consumers.get(output, ()):
                if consumer.index not in queued_indices:
                    queued_indices.add(consumer.index)
                    heapq.heappush(index_heap, consumer.index)


def _grade_evidence(
    program: Program,
    instruction: Instruction,
    values: ValueOverrides,
    evidence_by_value: Mapping[ir.Value, SubstitutionResult],
) -> SubstitutionResult:
    """Return what a match of the outputs of `instruction` would prove."""
    inherited_evidence = SubstitutionResult.NONE
    has_independent_input = False
    for value in instruction.inputs:
        if value in evidence_by_value:
            inherited_evidence = max(inherited_evidence, evidence_by_value[value])
        elif math.prod(getattr(values[value], "shape", ())) > MAX_PARAMETER_SIZE:
            has_independent_input = True
    if _is_value_preserving(program, instruction.node):
        return inherited_evidence
    if has_independent_input:
        return SubstitutionResult.STRONG
    return max(inherited_evidence, SubstitutionResult.WEAK)


def _is_value_preserving(program: Program, node: ir.Node) -> bool:
    table = program.quantization_table
    if node in table.quantizers or node in table.dequantizers:
        return True
    return program.dialect.get_traits(node).is_data_movement


def _read_dequantized_array(
    program: Program, values: ValueOverrides, value: ir.Value
) -> np.ndarray | None:
    def read_value(requested_value: ir.Value) -> Any:
        return program.runtime.to_array(values[requested_value])

    array = metrics.to_array(read_value(value))
    qparams = program.quantization_table.qparams_by_value.get(value)
    if array is None or qparams is None:
        return array
    return qparams.resolve_params(read_value).dequantize_array(array)
