"""Separate two faults that have no matched tensor between them.

After the first fault, the reference's tensor does not resume matching, because the next op is
wrong too. But it does not increase the error either, as it would if both sides only divided one
correct computation differently.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics, quantization_noise
from graphlab.comparison.backward_slices import BackwardSlice
from graphlab.comparison.reference import ReferenceTensor
from graphlab.comparison.substitute_search import (
    Substitute,
    find_last_input_index,
    find_substitutes,
    measure_sample_distance,
)
from graphlab.execution.program import Instruction, Program
from graphlab.model.arrays import cast_array
from graphlab.model.graph import get_stored_tensor

if TYPE_CHECKING:
    from graphlab.comparison.tensor_matcher import TensorMatcher

_MAX_INNER_VALUES = 24
_MAX_CUTS = 24
_MAX_CUT_PAIRS = 64
"""Each cut, and each pair of cuts, costs a run of the slice."""

_MAX_SIMILAR_DISTANCE = 0.5
"""Unrelated tensors are further apart."""

_MAX_ORIGINAL_ERROR = 2
"""About that of unrelated tensors. Against NaN or a huge error, any substitute would help."""

_ROUNDING_EPSILONS = 8
"""A result that changes by no more than this many epsilons of its dtype is the same result."""

# The ratios of the slice's error with a substitute to its error without.
_RESOLVED_ERROR_RATIO = 1e-3
"""No fault is left."""
_MAX_ERROR_RATIO = 0.7
"""For any substitute. Two independent errors of equal size give this."""
_MAX_COUNTERPART_ERROR_RATIO = 1.05
"""For a substitute that is similar, or has the same position. The other fault may be far larger."""


class Cut(NamedTuple):
    """A tensor inside the model's slice, and a possible counterpart inside the reference's."""

    value: ir.Value
    substitute: Substitute
    distance: float


def find_inner_fault(matcher: TensorMatcher, value: ir.Value, target: Substitute) -> Cut | None:
    """Return an earlier fault in the slice of `value`, which should have equalled `target`."""
    model_slice = matcher.build_slice(value)
    if value in matcher.matches or quantization_noise.is_quantized(model_slice):
        return None
    cuts = list(itertools.islice(_generate_cuts(matcher, model_slice, target), _MAX_CUTS))
    if not cuts:
        return None
    original_result = _compute_result(matcher, value, [])
    original_error = _measure_error(original_result, target)

    def measure_ratio(*trial_cuts: Cut) -> float:
        result = _compute_result(matcher, value, trial_cuts)
        error = _measure_error(result, target)
        if error == original_error or not original_error or _is_unchanged(result, original_result):
            return math.inf  # the result does not depend on these tensors
        return error / min(original_error, _MAX_ORIGINAL_ERROR)

    ratios = {cut: measure_ratio(cut) for cut in cuts}
    for cut, ratio in ratios.items():
        if ratio <= _RESOLVED_ERROR_RATIO:
            return cut
    # Faults on parallel branches, such as the query's and the key's, need a substitute each.
    for first, second in itertools.islice(_generate_cut_pairs(cuts), _MAX_CUT_PAIRS):
        if measure_ratio(first, second) <= _RESOLVED_ERROR_RATIO:
            return first
    confirmed_cuts = [cut for cut in cuts if ratios[cut] <= _get_max_ratio(matcher, cut)]
    return min(
        confirmed_cuts,
        key=lambda cut: (min(cut.distance, _MAX_SIMILAR_DISTANCE), ratios[cut]),
        default=None,
    )


def _generate_cuts(
    matcher: TensorMatcher, model_slice: BackwardSlice, target: Substitute
) -> Iterator[Cut]:
    """Yield the possible cuts in execution order."""
    inner_tensors = _find_inner_tensors(matcher, model_slice, target.reference_tensor)
    if not inner_tensors:
        return
    inner_values = [
        value
        for value in model_slice.output_values
        if value is not model_slice.result
        and (value in matcher.informative_values or _is_zero_tensor(matcher.get_array(value)))
        and value not in matcher.matches
        and not _is_data_movement(matcher.program, matcher.program.producer[value])
    ]
    for value in inner_values[:_MAX_INNER_VALUES]:
        array = matcher.get_array(value)
        if array is None or not matcher.is_replaceable(value):
            continue
        for substitute in find_substitutes(matcher, value, array):
            tensor = substitute.reference_tensor
            is_comparable = tensor in inner_tensors and math.prod(tensor.shape) == array.size
            if is_comparable and _has_same_epilogue(matcher, value, tensor):
                yield Cut(value, substitute, measure_sample_distance(array, substitute))


def _is_zero_tensor(array: np.ndarray | None) -> bool:
    """A weight that was never loaded gives zeros."""
    return metrics.is_float_array(array) and not np.any(array)


def _generate_cut_pairs(cuts: list[Cut]) -> Iterator[tuple[Cut, Cut]]:
    """Yield the pairs of other values and other tensors, those of the earliest cuts first."""
    for index, second in enumerate(cuts):
        for first in cuts[:index]:
            is_same_tensor = first.substitute.reference_tensor is second.substitute.reference_tensor
            if first.value is not second.value and not is_same_tensor:
                yield first, second


def _find_inner_tensors(
    matcher: TensorMatcher, model_slice: BackwardSlice, target_tensor: ReferenceTensor
) -> set[ReferenceTensor]:
    """Return the unmatched tensors from which the reference computes `target_tensor`."""
    reference = matcher.reference
    reference_slice = reference.build_slice(target_tensor)
    if reference_slice is None:  # dumps, of which only the order can tell
        start_index = find_last_input_index(matcher, model_slice) + 1
        tensors = reference.tensors[start_index : target_tensor.index]
    else:
        tensors = []
        for instruction in reference_slice.instructions:
            if not _is_data_movement(reference_slice.cache.program, instruction):
                tensors += filter(None, map(reference.tensors_by_value.get, instruction.outputs))
    return {
        tensor
        for tensor in tensors
        if not tensor.is_matched and not np.array_equal(tensor.sample, target_tensor.sample)
    }


def _compute_result(
    matcher: TensorMatcher, value: ir.Value, cuts: Iterable[Cut]
) -> np.ndarray | None:
    """Return the data of `value` if the value of each cut held its substitute."""
    replacements = {}
    for cut in cuts:
        array = matcher.cache.get_array(cut.value)
        expected = cut.substitute.load_array(array.shape)
        with np.errstate(over="ignore"):  # the model may have a narrower dtype
            replacements[cut.value] = cast_array(expected, array.dtype)
    return matcher.build_slice(value).stop_at(replacements).compute_result(replacements)


def _measure_error(result: np.ndarray | None, target: Substitute) -> float:
    if result is None:
        return math.inf
    return metrics.measure_errors(result, target.load_array(result.shape)).rel_l2


def _is_unchanged(result: np.ndarray | None, original_result: np.ndarray | None) -> bool:
    """Return whether only rounding differs, as when a constant is added before a softmax."""
    if result is None or original_result is None or not metrics.is_float_array(result):
        return False
    max_error = _ROUNDING_EPSILONS * ml_dtypes.finfo(result.dtype).eps
    return bool(metrics.measure_errors(result, original_result).rel_l2 <= max_error)


def _get_max_ratio(matcher: TensorMatcher, cut: Cut) -> float:
    if cut.distance < _MAX_SIMILAR_DISTANCE:
        return _MAX_COUNTERPART_ERROR_RATIO
    reference_slice = matcher.reference.build_slice(cut.substitute.reference_tensor)
    if reference_slice and all(
        map(_is_one_layer, [matcher.build_slice(cut.value), reference_slice])
    ):
        return _MAX_COUNTERPART_ERROR_RATIO
    return _MAX_ERROR_RATIO


def _is_one_layer(backward_slice: BackwardSlice) -> bool:
    """Return whether the slice has at most one op other than epilogues, views and shapes."""
    program = backward_slice.cache.program
    layer_count = 0
    for instruction in backward_slice.instructions:
        if _is_data_movement(program, instruction) or _is_epilogue(program, instruction):
            continue
        outputs = map(backward_slice.cache.get_array, instruction.outputs[:1])
        layer_count += any(map(metrics.is_float_array, outputs))
    return layer_count <= 1


def _has_same_epilogue(matcher: TensorMatcher, value: ir.Value, tensor: ReferenceTensor) -> bool:
    """Return False if only one side has yet to apply a bias or a batch norm: the other fused it."""
    reference_cache = matcher.reference.cache
    if reference_cache is None or tensor.value is None:
        return True
    is_pending = _has_pending_epilogue(matcher.program, value)
    return is_pending == _has_pending_epilogue(reference_cache.program, tensor.value)


def _has_pending_epilogue(program: Program, value: ir.Value) -> bool:
    consumers = program.consumers.get(value, [])
    return len(consumers) == 1 and _is_epilogue(program, consumers[0])


def _is_epilogue(program: Program, instruction: Instruction) -> bool:
    """Return whether `instruction` is a batch norm, or adds a stored vector."""
    function = program.dialect.get_traits(instruction.node).function
    if function == "add":
        stored_tensors = filter(None, map(get_stored_tensor, instruction.inputs))
        return any(len(tensor.shape) == 1 for tensor in stored_tensors)
    return function == "batch_norm"


def _is_data_movement(program: Program, instruction: Instruction) -> bool:
    return program.dialect.get_traits(instruction.node).is_data_movement
