"""Find the reference tensors that an unmatched tensor of the model most likely corresponds to."""

import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.comparison import layouts, metrics
from graphlab.comparison.backward_slices import BackwardSlice
from graphlab.comparison.layouts import Layout, Shape
from graphlab.comparison.matching_tolerances import MAX_LOOKAHEAD_OPS, UNRELATED_DISTANCE
from graphlab.comparison.reference import MatchCandidate, Reference, ReferenceTensor
from graphlab.execution.program import Instruction
from graphlab.model.graph import get_input_values, get_stored_tensor

if TYPE_CHECKING:
    from graphlab.comparison.tensor_matcher import TensorMatcher

# Each substitute costs a lookahead, so each source of them has a limit.
_MAX_STRUCTURAL_TENSORS = 3
_MAX_NEXT_TENSORS = 5
_MAX_SIMILAR_TENSORS = 2

_MAX_LOCAL_CONSUMERS = 8
"""A tensor with more consumers is shared by many layers."""

_MAX_WEIGHT_DISTANCE = 1e-3
"""Two matrices this close are one weight, possibly in another float type."""

_MAX_LAYOUT_DISTANCE = 0.5
"""Below this distance, the values show which layout is right. Otherwise the shapes decide."""
_MAX_LAYOUT_DISTANCE_RATIO = 0.7
"""A layout that permutes only similar elements, as within a channel, may be nearer by chance."""


class Substitute(NamedTuple):
    reference_tensor: ReferenceTensor
    layout: Layout

    def load_array(self, shape: Shape) -> np.ndarray:
        """Return the reference tensor in the model's layout, and in `shape` if its size fits."""
        return self.layout.to_model_layout(self.reference_tensor.load_array(), shape)


def find_substitutes(
    matcher: TensorMatcher, value: ir.Value, array: np.ndarray
) -> list[Substitute]:
    """Return the unmatched reference tensors to try for `value`, the most likely first.

    These are the tensors of the same op or name, those that meet the same weight, the next ones
    of the size of `array`, and the most similar ones.
    """
    structural_substitutes = _find_structural_substitutes(matcher, value, array)
    structural_substitutes += _find_weight_substitutes(matcher, value, array)
    producer = value.producer()
    if producer is not None and not get_input_values(producer):
        # This op is a literal argument, which any number might resemble.
        return structural_substitutes
    candidates = _find_downstream_candidates(matcher, value, array)
    start_index = -1
    if matcher.reference.model is None:
        start_index = find_last_input_index(matcher, matcher.build_slice(value))
    next_substitutes = _select_next_substitutes(candidates, start_index)
    similar_substitutes = _select_similar_substitutes(candidates)
    if matcher.reference.model is None:  # the order of dumps may be arbitrary
        substitutes = structural_substitutes + similar_substitutes + next_substitutes
    else:
        substitutes = structural_substitutes + next_substitutes + similar_substitutes
    return list(dict.fromkeys(substitutes))


def find_downstream_tensors(
    matcher: TensorMatcher, model_slice: BackwardSlice, extra_depth: int = MAX_LOOKAHEAD_OPS
) -> set[ReferenceTensor] | None:
    """Return the reference tensors that follow those matched to the inputs of `model_slice`.

    The search goes `extra_depth` ops deeper than the slice is long. Returns None, for any tensor,
    if the slice reads only weights or the reference has no graph.
    """
    reference = matcher.reference
    input_matches = filter(None, map(matcher.matches.get, model_slice.input_values))
    start_tensors = [input_match.reference_tensor for input_match in input_matches]
    if not start_tensors or reference.cache is None:
        return None
    # A mask or a rotary table leads to every layer.
    local_tensors = [
        tensor
        for tensor in start_tensors
        if len(reference.get_consumers(tensor)) <= _MAX_LOCAL_CONSUMERS
    ]
    if not any(tensor.value not in reference.constant_values for tensor in local_tensors):
        local_tensors = start_tensors
    consumers = reference.cache.program.consumers
    frontier = {tensor.value for tensor in local_tensors if tensor.value is not None}
    visited_values: set[ir.Value] = set()
    for _ in range(extra_depth + len(model_slice.instructions)):
        next_values: set[ir.Value] = set()
        for value in frontier:
            for consumer in consumers.get(value, ()):
                next_values.update(consumer.outputs)
        frontier = next_values - visited_values
        visited_values |= frontier
    return set(filter(None, map(reference.tensors_by_value.get, visited_values)))


def find_last_input_index(matcher: TensorMatcher, model_slice: BackwardSlice) -> int:
    """Return the largest index of a reference tensor that an input of `model_slice` matches."""
    input_matches = filter(None, map(matcher.matches.get, model_slice.input_values))
    return max((input_match.reference_tensor.index for input_match in input_matches), default=-1)


def find_equivalent_tensors(matcher: TensorMatcher, value: ir.Value) -> list[ReferenceTensor]:
    """Return the outputs of the reference's ops with the type and inputs of `value`'s producer."""
    node = value.producer()
    if node is None:
        return []
    activations = [source for source in get_input_values(node) if get_stored_tensor(source) is None]
    if not activations or any(source not in matcher.matches for source in activations):
        return []
    reference = matcher.reference
    input_tensors = [matcher.matches[source].reference_tensor for source in activations]
    equivalent_tensors = []
    for consumer in reference.get_consumers(input_tensors[0]):
        if consumer.node.op_type != node.op_type or len(consumer.node.outputs) != len(node.outputs):
            continue
        if not all(_has_equal_input(reference, consumer, tensor) for tensor in input_tensors):
            continue
        output = consumer.node.outputs[value.index() or 0]
        if output in reference.tensors_by_value:
            equivalent_tensors.append(reference.tensors_by_value[output])
    return equivalent_tensors


def choose_layout(
    array: np.ndarray, reference_tensor: ReferenceTensor, is_strict: bool = True
) -> Layout:
    """Return the layout that fits both shapes and gives the smallest distance.

    With `is_strict`, equal shapes imply equal layouts, so a transposed square tensor is a fault.
    """
    compatible_layouts = [
        layout
        for layout in layouts.find_candidate_layouts(array.shape, reference_tensor.shape)
        if layout.is_shape_compatible(array.shape, reference_tensor.shape)
    ]
    if not compatible_layouts:
        return layouts.IDENTITY_LAYOUT
    if len(compatible_layouts) == 1 or (is_strict and array.shape == reference_tensor.shape):
        return compatible_layouts[0]

    substitutes = [Substitute(reference_tensor, layout) for layout in compatible_layouts]
    return min(substitutes, key=functools.partial(measure_sample_distance, array)).layout


def measure_sample_distance(array: np.ndarray, substitute: Substitute) -> float:
    """Return the relative L2 distance between the samples of two tensors of one size."""
    sample = layouts.sample_elements(substitute.layout.to_reference_layout(array))
    reference_sample = substitute.reference_tensor.sample
    if sample.shape != reference_sample.shape:  # only one is complex
        return math.inf
    return float(metrics.compute_distances(sample, reference_sample[np.newaxis])[0])


def _has_equal_input(
    reference: Reference, instruction: Instruction, expected_tensor: ReferenceTensor
) -> bool:
    """Return whether an input of the reference's `instruction` has `expected_tensor`'s sample."""
    input_tensors = filter(None, map(reference.tensors_by_value.get, instruction.inputs))
    return any(
        np.array_equal(tensor.sample, expected_tensor.sample, equal_nan=True)
        for tensor in input_tensors
    )


def _find_structural_substitutes(
    matcher: TensorMatcher, value: ir.Value, array: np.ndarray
) -> list[Substitute]:
    """Return the tensors of the same op or name, each in its strict and its closest layout."""
    tensors = find_equivalent_tensors(matcher, value)
    if named_tensor := matcher.reference.find_by_name(value.name):
        tensors.append(named_tensor)
    eligible_tensors = []
    for tensor in tensors:
        # With another rank and another size, the op or the name is a coincidence.
        is_comparable = len(tensor.shape) == array.ndim or math.prod(tensor.shape) == array.size
        if is_comparable and not tensor.is_matched:
            eligible_tensors.append(tensor)
    substitutes = []
    for tensor in eligible_tensors[:_MAX_STRUCTURAL_TENSORS]:
        substitutes.append(Substitute(tensor, choose_layout(array, tensor)))
        substitutes.append(Substitute(tensor, choose_layout(array, tensor, is_strict=False)))
    return substitutes


def _find_weight_substitutes(
    matcher: TensorMatcher, value: ir.Value, array: np.ndarray
) -> list[Substitute]:
    """Return the tensors that meet the same matrix in the reference as `value` does here.

    This finds the result of a fused op, which in the reference lies far from that op's inputs.
    """
    reference = matcher.reference
    tensors: list[ReferenceTensor] = []
    for weight_tensor in _find_consumer_weights(matcher, value):
        for consumer in reference.get_consumers(weight_tensor):
            tensors += filter(None, map(reference.tensors_by_value.get, consumer.inputs))
    eligible_tensors = [
        tensor
        for tensor in dict.fromkeys(tensors)
        if math.prod(tensor.shape) == array.size
        and not tensor.is_matched
        and tensor.value not in reference.constant_values
    ]
    return [
        Substitute(tensor, choose_layout(array, tensor))
        for tensor in eligible_tensors[:_MAX_STRUCTURAL_TENSORS]
    ]


def _find_consumer_weights(matcher: TensorMatcher, value: ir.Value) -> Iterator[ReferenceTensor]:
    """Yield the reference's copy of each stored matrix that a consumer of `value` reads."""
    for consumer in matcher.program.consumers.get(value, ()):
        for source in consumer.inputs:
            stored_tensor = get_stored_tensor(source)
            if stored_tensor is None or len(stored_tensor.shape) != 2:
                continue
            weight = matcher.cache.get_array(source)
            for matrix in (weight, weight.T):  # formats disagree on the orientation
                candidates = matcher.reference.find_nearest_tensors(
                    matrix, _MAX_WEIGHT_DISTANCE, matcher.last_matched_index
                )
                yield from (candidate.reference_tensor for candidate in candidates)


def _find_downstream_candidates(
    matcher: TensorMatcher, value: ir.Value, array: np.ndarray
) -> list[MatchCandidate]:
    """Return each unmatched downstream tensor of the size of `array`, in its best layout."""
    downstream_tensors = find_downstream_tensors(matcher, matcher.build_slice(value))
    candidates_by_tensor: dict[ReferenceTensor, list[MatchCandidate]] = {}
    center_index = None
    if downstream_tensors:
        center_index = min(tensor.index for tensor in downstream_tensors)
    for candidate in matcher.reference.find_nearest_tensors(array, math.inf, center_index):
        tensor = candidate.reference_tensor
        is_downstream = downstream_tensors is None or tensor in downstream_tensors
        if is_downstream and not tensor.is_matched:
            candidates_by_tensor.setdefault(tensor, []).append(candidate)
    return [_select_layout(candidates, array.shape) for candidates in candidates_by_tensor.values()]


def _select_layout(candidates: list[MatchCandidate], shape: Shape) -> MatchCandidate:
    """Return the best of `candidates`, which are one reference tensor in several layouts."""

    def make_sort_key(candidate: MatchCandidate) -> tuple[bool, bool, float, Layout]:
        distance, tensor, layout = candidate
        has_wrong_shape = not layout.is_shape_compatible(shape, tensor.shape)
        is_reordered = bool(layout.axes)
        return has_wrong_shape, is_reordered, distance, layout

    plainest = min(candidates, key=make_sort_key)
    nearest = min(candidates, key=lambda candidate: (candidate.distance, candidate.layout))
    max_distance = min(_MAX_LAYOUT_DISTANCE, _MAX_LAYOUT_DISTANCE_RATIO * plainest.distance)
    return nearest if nearest.distance < max_distance else plainest


def _select_next_substitutes(
    candidates: list[MatchCandidate], start_index: int
) -> list[Substitute]:
    """Return the first candidates in the reference's order, those after `start_index` first."""

    def make_sort_key(candidate: MatchCandidate) -> tuple[bool, int]:
        index = candidate.reference_tensor.index
        return index <= start_index, index

    ordered_candidates = sorted(candidates, key=make_sort_key)
    return [
        Substitute(candidate.reference_tensor, candidate.layout)
        for candidate in ordered_candidates[:_MAX_NEXT_TENSORS]
    ]


def _select_similar_substitutes(candidates: list[MatchCandidate]) -> list[Substitute]:
    ordered_candidates = sorted(candidates, key=lambda candidate: candidate.distance)
    return [
        Substitute(candidate.reference_tensor, candidate.layout)
        for candidate in ordered_candidates[:_MAX_SIMILAR_TENSORS]
        if candidate.distance < UNRELATED_DISTANCE
    ]
