"""Check a model's outputs at the end of a matcher's run. A wrong one proves a fault upstream."""

import math
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from graphlab.comparison.layouts import Layout
from graphlab.comparison.matching_tolerances import NEAR_MATCH_DISTANCE, UNRELATED_DISTANCE
from graphlab.comparison.reference import MatchCandidate, ReferenceTensor
from graphlab.comparison.resynchronization import record_mismatch, resynchronize_matching
from graphlab.comparison.substitute_search import choose_layout

if TYPE_CHECKING:
    from graphlab.comparison.tensor_matcher import TensorMatcher


def check_outputs(matcher: TensorMatcher) -> bool:
    """Compare the outputs up to the first fault, and return whether that rewound the run."""
    matcher.uncompared_outputs = []
    for name, value in matcher.program.outputs.items():
        array = matcher.get_array(value)
        if array is None or value in matcher.faulty_arrays:
            continue
        if _check_output(matcher, name, value, array):
            return True
    return False


def describe_later_dump(matcher: TensorMatcher) -> str | None:
    """Return a message if the last dump may be the real output, which the model never reaches."""
    last_tensor = matcher.reference.tensors[-1]
    if last_tensor.is_matched:
        return None
    for name, value in matcher.program.outputs.items():
        tensor_match = matcher.matches.get(value)
        if tensor_match is None or matcher.reference.find_by_name(name):
            continue
        tensor = tensor_match.reference_tensor
        if tensor.shape == last_tensor.shape:
            return (
                f"output {name!r} equals the dump {tensor.name!r}, but {last_tensor.name!r} comes "
                "later and has its shape, so the model may lack a last step. "
                f"Give the dump of the output the name {name!r}"
            )
    return None


def _check_output(matcher: TensorMatcher, name: str, value: ir.Value, array: np.ndarray) -> bool:
    """Compare one output with the reference's, and return whether that rewound the run."""
    is_unmatched = value not in matcher.matches
    if matcher.reference.model is None:
        reference_tensor = _find_dumped_output(matcher, name, value, array)
    else:
        reference_tensor = _find_reference_output(matcher, name, value, array)

    if reference_tensor is None:
        if is_unmatched:
            if resynchronize_matching(matcher, [value], is_final=True):
                return True
            matcher.uncompared_outputs.append(name)
        return False

    layout = choose_layout(array, reference_tensor)
    if _try_output_match(matcher, value, array, reference_tensor, layout):
        return False
    if is_unmatched:
        if resynchronize_matching(matcher, [value], is_final=True):
            return True
        if matcher.reference.model is None and _has_unmatched_random_op(matcher, value):
            matcher.uncompared_outputs.append(name)
            return False
    record_mismatch(matcher, value, reference_tensor, layout)
    return True


def _try_output_match(
    matcher: TensorMatcher,
    value: ir.Value,
    array: np.ndarray,
    reference_tensor: ReferenceTensor,
    layout: Layout,
) -> bool:
    """Return whether `array` equals `reference_tensor`. That becomes its match, if it has none."""
    if not layout.is_shape_compatible(array.shape, reference_tensor.shape):
        return False
    old_match = matcher.matches.get(value)
    if old_match and old_match.reference_tensor is reference_tensor and old_match.layout == layout:
        return True
    model_slice = matcher.build_slice(value)
    new_match = matcher.comparator.compare_tensors(array, model_slice, reference_tensor, layout)
    if new_match.is_within_tolerance and old_match is None:
        matcher.accept_match(value, new_match, array)
    return new_match.is_within_tolerance


def _has_unmatched_random_op(matcher: TensorMatcher, value: ir.Value) -> bool:
    """Return whether `value` depends on random numbers that the reference does not provide."""
    return any(map(matcher.is_random_op, matcher.build_slice(value).nodes))


def _find_dumped_output(
    matcher: TensorMatcher, name: str, value: ir.Value, array: np.ndarray
) -> ReferenceTensor | None:
    """Return the dump of an output, by name or by value. Dumps do not mark their outputs."""
    if named_tensor := matcher.reference.find_by_name(name):
        return named_tensor
    if value in matcher.matches:
        return None
    candidates = matcher.reference.find_nearest_tensors(array, math.inf)
    nearest = _select_nearest(
        [candidate for candidate in candidates if not candidate.reference_tensor.is_matched]
    )
    if nearest is not None and nearest.distance < UNRELATED_DISTANCE:
        return nearest.reference_tensor
    # The values are unrelated, but the last dump of a run is usually its output.
    last_tensor = matcher.reference.tensors[-1]
    is_only_output = len(matcher.program.outputs) == 1
    if is_only_output and not last_tensor.is_matched and last_tensor.shape == array.shape:
        return last_tensor
    return None


def _find_reference_output(
    matcher: TensorMatcher, name: str, value: ir.Value, array: np.ndarray
) -> ReferenceTensor | None:
    """Return the reference's output for the output `name`: by name, value, position or size."""
    reference_outputs = matcher.reference.outputs
    model_names = matcher.program.outputs.keys()
    if reference_outputs.keys() <= model_names:
        return reference_outputs.get(name)
    if reference_outputs.keys() >= model_names:
        return reference_outputs[name]

    output_tensors = list(reference_outputs.values())
    candidates = matcher.reference.find_nearest_tensors(array, math.inf)
    nearest = _select_nearest(
        [candidate for candidate in candidates if candidate.reference_tensor in output_tensors]
    )
    if nearest and nearest.distance <= NEAR_MATCH_DISTANCE:
        return nearest.reference_tensor
    if len(model_names) == len(output_tensors):
        return output_tensors[list(model_names).index(name)]
    # A model with more outputs than the reference may expose a matched intermediate tensor.
    is_extra_output = len(model_names) > len(output_tensors) and value in matcher.matches
    if nearest is None or is_extra_output:
        return None
    return nearest.reference_tensor


def _select_nearest(candidates: list[MatchCandidate]) -> MatchCandidate | None:
    return min(candidates, key=lambda candidate: candidate.distance, default=None)
