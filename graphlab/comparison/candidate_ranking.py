"""Order the reference tensors whose samples are near that of a tensor of the model."""

from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.comparison.layouts import IDENTITY_LAYOUT, Shape, sample_elements
from graphlab.comparison.reference import MatchCandidate, ReferenceTensor
from graphlab.comparison.substitute_search import Substitute, measure_sample_distance
from graphlab.comparison.tolerances import FLOAT32_EPSILON

# Candidates within a ratio of the smallest distance are tied. Larger distances are noisier.
_MAX_PRECISE_DISTANCE = 1e-4
_PRECISE_TIE_RATIO = 1.001
_NOISY_TIE_RATIO = 1.5

_MAX_SAME_NAME_DISTANCE = 0.5
"""Beyond this, an equal name is a coincidence, or the error shows in later tensors anyway."""


def rank_candidates(
    candidates: list[MatchCandidate],
    value: ir.Value,
    shape: Shape,
    named_tensor: ReferenceTensor | None,
) -> list[MatchCandidate]:
    """Sort `candidates` for `value` by distance. Ties are decided by structure and by name.

    `shape` is that of `value`, and `named_tensor` is the reference's tensor of the same name.
    """
    if len(candidates) <= 1:
        return candidates
    min_distance = min(candidate.distance for candidate in candidates)
    tie_ratio = _PRECISE_TIE_RATIO if min_distance < _MAX_PRECISE_DISTANCE else _NOISY_TIE_RATIO
    max_tied_distance = min_distance * tie_ratio
    producer = value.producer()

    def make_sort_key(candidate: MatchCandidate) -> tuple[Any, ...]:
        distance, tensor, layout = candidate
        has_same_op_type = producer and tensor.node and tensor.node.op_type == producer.op_type
        return (
            0 if distance <= max_tied_distance else distance,
            tensor.is_matched,
            layout.axes,
            tensor.shape != shape,
            tensor is not named_tensor,
            not has_same_op_type,
            tensor.index,
        )

    return sorted(candidates, key=make_sort_key)


def has_identical_sample(reference_tensor: ReferenceTensor, array: np.ndarray) -> bool:
    """Return whether `reference_tensor` is unmatched, with the shape and sample of `array`."""
    if reference_tensor.is_matched or reference_tensor.shape != array.shape:
        return False
    return np.array_equal(reference_tensor.sample, sample_elements(array))


def may_hide_fault(array: np.ndarray, named_tensor: ReferenceTensor) -> bool:
    """Return whether `array` is near the 16-bit `named_tensor`, whose tolerance hides faults."""
    if named_tensor.machine_epsilon <= FLOAT32_EPSILON or named_tensor.is_matched:
        return False
    if named_tensor.shape != array.shape:
        return False
    distance = measure_sample_distance(array, Substitute(named_tensor, IDENTITY_LAYOUT))
    return distance < _MAX_SAME_NAME_DISTANCE
