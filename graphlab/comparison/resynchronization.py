"""Find the tensor at which matching stopped.

Substitute a likely reference tensor for an unmatched one. If the ops after it then match the
reference again, and did not before, that tensor is where the fault shows.
"""

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING

import onnx_ir as ir

from graphlab.comparison import metrics
from graphlab.comparison.fault_splitting import find_inner_fault
from graphlab.comparison.layouts import Layout
from graphlab.comparison.miswiring import find_miswired_counterpart
from graphlab.comparison.random_ops import is_pure_generator
from graphlab.comparison.reference import ReferenceTensor
from graphlab.comparison.substitute_search import (
    Substitute,
    choose_layout,
    find_equivalent_tensors,
    find_substitutes,
)
from graphlab.comparison.substitution import SubstitutionResult, evaluate_substitution
from graphlab.comparison.tensor_comparator import TensorMatch
from graphlab.execution.program import Instruction
from graphlab.model.graph import get_input_values
from graphlab.model.traits import Category

if TYPE_CHECKING:
    from graphlab.comparison.tensor_matcher import TensorMatcher

MAX_ATTEMPTED_VALUES = 200
"""Per resynchronization. Each costs several lookaheads, and the fault is among the earliest."""


def resynchronize_matching(
    matcher: TensorMatcher, values: Iterable[ir.Value], is_final: bool
) -> bool:
    """Record a fault at the earliest ancestor of `values` where a substitute resumes matching.

    Args:
        matcher: The matcher, whose run is rewound to the fault.
        values: The tensors that should have matched.
        is_final: Whether a fault is certain, so that the structure alone may localize it.

    Returns:
        Whether the run was rewound.
    """
    unmatched_values, dead_end_values = _find_candidate_values(matcher, values)
    producers = matcher.program.producer
    ordered_values = sorted(
        unmatched_values | dead_end_values,
        key=lambda value: (producers[value].index, value.index() or 0),
    )
    new_values = [value for value in ordered_values if value not in matcher.attempted_values]
    for value in new_values[:MAX_ATTEMPTED_VALUES]:
        matcher.attempted_values.add(value)
        is_unmatched = value in unmatched_values
        substitute = find_miswired_counterpart(matcher, value) if is_unmatched else None
        if substitute := substitute or _select_substitute(matcher, value, is_unmatched):
            record_mismatch(matcher, value, substitute.reference_tensor, substitute.layout)
            return True
    if not is_final:
        return False
    # With faults on parallel branches, no single substitute resumes matching.
    for value in ordered_values:
        if value in unmatched_values and _try_structural_match(matcher, value):
            return True
    return False


def try_near_match(matcher: TensorMatcher, value: ir.Value, near_match: TensorMatch) -> bool:
    """Record a fault if substituting `near_match` helps later ops, and return whether it does.

    This cannot wait until matching stops, since a small error may fade out downstream.
    """
    if near_match.reference_tensor.is_matched:
        return False
    if evaluate_substitution(matcher, value, near_match) < SubstitutionResult.WEAK:
        return False
    # The error may be the remainder of a larger one further upstream.
    input_values = matcher.program.producer[value].inputs
    if resynchronize_matching(matcher, input_values, is_final=False):
        return True
    # An op before it may have omitted a computation that changes little, such as a clip.
    for source in filter(functools.partial(_is_dead_end, matcher), input_values):
        if substitute := _select_substitute(matcher, source, accepts_weak_result=False):
            record_mismatch(matcher, source, *substitute)
            return True
    record_mismatch(matcher, value, near_match.reference_tensor, near_match.layout)
    return True


def check_random_input(
    matcher: TensorMatcher, instruction: Instruction, random_tensor: ReferenceTensor
) -> bool:
    """Record a fault in the input of a random op, and return whether it has one.

    Taking the op's output from `random_tensor` would hide that fault.
    """
    if not instruction.inputs:
        return False
    input_value = instruction.inputs[0]
    if input_value in matcher.matches or input_value not in matcher.informative_values:
        return False
    if is_pure_generator(matcher.program.dialect.get_traits(instruction.node)):
        return False
    if resynchronize_matching(matcher, [input_value], is_final=True):
        return True
    reference_inputs = get_input_values(random_tensor.node) if random_tensor.node else []
    if not reference_inputs:
        return False
    reference_tensor = matcher.reference.tensors_by_value.get(reference_inputs[0])
    array = matcher.get_array(input_value)
    if reference_tensor is None or array is None:
        return False
    record_mismatch(matcher, input_value, reference_tensor, choose_layout(array, reference_tensor))
    return True


def record_mismatch(
    matcher: TensorMatcher, value: ir.Value, reference_tensor: ReferenceTensor, layout: Layout
) -> None:
    """Compare `value` with `reference_tensor` a final time, and continue the run from that.

    If an earlier op of its slice is wrong by itself, the run continues from there.
    """
    array = matcher.get_array(value)
    assert array is not None
    tensor_match = matcher.comparator.compare_tensors(
        array, matcher.build_slice(value), reference_tensor, layout, is_final=True
    )
    # The shape of an intermediate tensor may differ, but that of an output may not.
    has_wrong_shape = not layout.is_shape_compatible(array.shape, reference_tensor.shape)
    if tensor_match.is_within_tolerance and value.is_graph_output() and has_wrong_shape:
        tensor_match.errors = metrics.INCOMPARABLE_METRICS
        tensor_match.tolerance = 0.0
    if not tensor_match.is_within_tolerance:
        if cut := find_inner_fault(matcher, value, Substitute(reference_tensor, layout)):
            record_mismatch(matcher, cut.value, *cut.substitute)
            return
    matcher.record_fault(value, tensor_match)


def _find_candidate_values(
    matcher: TensorMatcher, values: Iterable[ir.Value]
) -> tuple[set[ir.Value], set[ir.Value]]:
    """Return the unmatched ancestors of `values`, and the dead ends that those are computed from.

    A dead end may be faulty too: an op that omits a computation matches an earlier tensor.
    """
    instructions: set[Instruction] = set()
    for value in values:
        if value not in matcher.matches:
            instructions.update(matcher.build_slice(value).instructions)
    unmatched_values: set[ir.Value] = set()
    dead_end_values: set[ir.Value] = set()
    for instruction in instructions:
        unmatched_values.update(
            value for value in instruction.outputs if value not in matcher.matches
        )
        dead_end_values.update(
            value for value in instruction.inputs if _is_dead_end(matcher, value)
        )
    return unmatched_values - matcher.excluded_values, dead_end_values


def _is_dead_end(matcher: TensorMatcher, value: ir.Value) -> bool:
    """Return whether `value` has an informative match, but no output of its consumers has."""
    if not _has_informative_match(matcher, value):
        return False
    if value in matcher.faulty_arrays or value.is_graph_output():
        return False
    # After a branch of zeros, the next layer repeats the first tensors of the previous one.
    repeated_values = matcher.duplicate_values if value in matcher.duplicate_values else set()
    for consumer in matcher.program.consumers[value]:
        outputs = [output for output in consumer.outputs if output not in repeated_values]
        if any(_has_informative_match(matcher, output) for output in outputs):
            return False
    return True


def _has_informative_match(matcher: TensorMatcher, value: ir.Value) -> bool:
    return value in matcher.matches and value in matcher.informative_values


def _select_substitute(
    matcher: TensorMatcher, value: ir.Value, accepts_weak_result: bool
) -> Substitute | None:
    """Return the first substitute for `value` with a strong result, or else with a weak one."""
    array = matcher.get_array(value)
    if array is None:
        return None
    weak_substitute = None
    for substitute in find_substitutes(matcher, value, array):
        if _is_needed_unchanged(matcher, value, substitute.reference_tensor):
            continue
        trial_match = TensorMatch(
            substitute.reference_tensor, substitute.layout, metrics.INCOMPARABLE_METRICS, 0
        )
        result = evaluate_substitution(matcher, value, trial_match)
        if result is SubstitutionResult.STRONG:
            return substitute
        if result is SubstitutionResult.MISALIGNED:
            return None
        if result is SubstitutionResult.WEAK and accepts_weak_result:
            weak_substitute = weak_substitute or substitute
    return weak_substitute


def _is_needed_unchanged(
    matcher: TensorMatcher, value: ir.Value, substitute_tensor: ReferenceTensor
) -> bool:
    """Return whether the match of the dead end `value` is still read after `substitute_tensor`.

    If a normalization before a residual branch is missing, the skip connection is still right.
    """
    tensor_match = matcher.matches.get(value)
    reference_slice = matcher.reference.build_slice(substitute_tensor)
    if tensor_match is None or reference_slice is None:
        return False
    if len(matcher.program.consumers[value]) <= 1:
        return False
    last_index = reference_slice.instructions[-1].index if reference_slice.instructions else -1
    return any(
        consumer.index > last_index
        and reference_slice.get_traits(consumer.node).category is not Category.SHAPE
        for consumer in matcher.reference.get_consumers(tensor_match.reference_tensor)
    )


def _try_structural_match(matcher: TensorMatcher, value: ir.Value) -> bool:
    """Record a fault at `value` if the reference has the same op, or a dump the same name."""
    array = matcher.get_array(value)
    if array is None:
        return False
    tensors = find_equivalent_tensors(matcher, value)
    if matcher.reference.model is None:
        tensors += filter(None, [matcher.reference.find_by_name(value.name)])
    for tensor in tensors:
        if not tensor.is_matched:
            record_mismatch(matcher, value, tensor, choose_layout(array, tensor))
            return True
    return False
