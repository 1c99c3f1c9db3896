"""What the wrong values look like. That is no cause, but it helps where none is found."""

import math

import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics
from graphlab.comparison.backward_slices import BackwardSlice
from graphlab.comparison.causes import UNKNOWN, Cause, CauseKind, FaultSite, RootCause
from graphlab.model.types import is_float
from graphlab.root_causes.relations import TensorPair, describe_channels

_MAX_RESHAPE_ERROR = 1e-4
"""With equal sizes and a larger relative error, the values are wrong as well as the shape."""
_MAX_PRECISION_ERROR = 0.01
"""A larger relative error is more than even bfloat16 loses."""
_PEAK_TO_RMS_RATIO = 30
"""The tolerance limits an RMS error, but an element is wrong by its own error."""
_SHIFTS = (1, -1, 2, -2)
"""The offsets that wrong padding causes with the common kernel sizes."""
_BORDER_WIDTHS = (1, 2, 3)
"""The padding of kernels of size 3, 5 and 7."""


def describe_symptom(site: FaultSite) -> RootCause:
    """Return an unknown cause, with what the values themselves show."""
    actual, expected = site.actual, site.expected
    kind = CauseKind.LOGIC
    nodes: tuple[ir.Node, ...] = ()
    symptom = _describe_shape(site)
    if not symptom and actual.size == expected.size and actual.dtype.kind not in "OUSc":
        if symptom := _describe_non_finite_values(actual, expected):
            if division := _find_division_by_zero(site.model_slice):
                symptom, nodes = f"a division by zero gives {symptom}", (division,)
            else:
                symptom = f"there is {symptom}"
        else:
            predicate, kind = describe_difference(actual, expected, site.tensor_match.tolerance)
            symptom = predicate and f"the result {predicate}"
    error = site.tensor_match.errors.rel_l2
    if not symptom and site.reference_slice is None and 0 < error < _MAX_PRECISION_ERROR:
        symptom, kind = f"about {round(-math.log2(error))} bits agree", CauseKind.PRECISION
    return RootCause(Cause(kind, f"{UNKNOWN}, but {symptom}" if symptom else UNKNOWN), nodes)


def describe_consequence(site: FaultSite) -> str:
    """Return a sentence to follow a known cause, if that gives a wrong shape, NaN or Inf."""
    if symptom := _describe_shape(site):
        return f". So {symptom}"
    is_comparable = site.actual.size == site.expected.size
    symptom = _describe_non_finite_values(site.actual, site.expected) if is_comparable else None
    return f". So there is {symptom}" if symptom else ""


def describe_difference(
    actual: np.ndarray, expected: np.ndarray, tolerance: float = 0
) -> tuple[str | None, CauseKind]:
    """Return a predicate for `actual`, from a relation or else from where it is wrong."""
    pair = TensorPair(actual, expected, tolerance)
    if relation := pair.find_relation():
        return relation.predicate, relation.kind
    if predicate := _describe_shift(pair):
        return predicate, CauseKind.LOGIC
    if pair.is_close(np.sort(pair.actual, axis=None), np.sort(pair.expected, axis=None)):
        return "holds the right values, permuted into another order", CauseKind.LAYOUT
    expected_rms = np.sqrt(np.mean(np.square(pair.expected)))
    errors = np.abs(pair.actual - pair.expected)
    is_wrong = errors > min(_PEAK_TO_RMS_RATIO * pair.max_error * expected_rms, errors.max() / 2)
    return _describe_wrong_borders(is_wrong) or _describe_wrong_channels(is_wrong), CauseKind.LOGIC


def _describe_shape(site: FaultSite) -> str | None:
    actual = site.actual
    reference_shape = site.tensor_match.reference_tensor.shape
    if site.tensor_match.layout.is_shape_compatible(actual.shape, reference_shape):
        return None
    has_same_size = actual.size == site.expected.size
    if has_same_size and metrics.measure_errors(actual, site.expected).rel_l2 > _MAX_RESHAPE_ERROR:
        return None
    return f"the shape is {list(actual.shape)}, where the reference has {list(reference_shape)}"


def _describe_non_finite_values(actual: np.ndarray, expected: np.ndarray) -> str | None:
    if not is_float(actual.dtype):
        return None
    actual, expected = metrics.to_flat_float64(actual), metrics.to_flat_float64(expected)
    for label, is_special in (("NaN", np.isnan), ("Inf", np.isinf)):
        if count := np.count_nonzero(is_special(actual) & np.isfinite(expected)):
            return f"{label} in {count:,} of {actual.size:,} elements where the reference is finite"
        if count := np.count_nonzero(is_special(expected) & np.isfinite(actual)):
            return f"a number in {count:,} of {actual.size:,} elements where {label} is expected"
    return None


def _find_division_by_zero(model_slice: BackwardSlice) -> ir.Node | None:
    for instruction in model_slice.instructions:
        # With one input, the divisor is an attribute.
        if len(instruction.inputs) != 2:
            continue
        is_division = model_slice.get_traits(instruction.node).function == "div"
        if is_division and not np.all(model_slice.cache[instruction.inputs[1]]):
            return instruction.node
    return None


def _describe_shift(pair: TensorPair) -> str | None:
    rank = pair.actual.ndim
    axes_by_label = {f"axis {axis}": [axis] for axis in range(rank)}
    if rank >= 3:
        axes_by_label["both spatial axes"] = [-2, -1]
    for label, axes in axes_by_label.items():
        for shift in _SHIFTS:
            if any(pair.actual.shape[axis] <= 2 * abs(shift) + 1 for axis in axes):
                continue
            actual = _crop_array(pair.actual, axes, shift)
            if pair.is_close(actual, _crop_array(pair.expected, axes, -shift)) and np.ptp(actual):
                return f"is shifted by {shift:+} along {label}"
    return None


def _crop_array(array: np.ndarray, axes: list[int], count: int) -> np.ndarray:
    """Drop the first `count` indices along `axes`, or the last ones if `count` is negative."""
    selection = [slice(None)] * array.ndim
    for axis in axes:
        selection[axis] = slice(count, None) if count > 0 else slice(None, count)
    return array[tuple(selection)]


def _describe_wrong_borders(is_wrong: np.ndarray) -> str | None:
    spatial_shape = is_wrong.shape[2:]
    # A few wrong pixels may lie at a border by chance.
    if not spatial_shape or np.count_nonzero(is_wrong.any(axis=(0, 1))) < min(spatial_shape) // 2:
        return None
    for width in _BORDER_WIDTHS:
        interior = (slice(None),) * 2 + (slice(width, -width),) * len(spatial_shape)
        if min(spatial_shape) > 2 * width + 1 and not is_wrong[interior].any():
            return f"is wrong only at the borders ({width} wide)"
    return None


def _describe_wrong_channels(is_wrong: np.ndarray) -> str | None:
    """Name the axis along which the fewest indices have a wrong element, if at most half do."""
    wrong_channels = {}
    for axis, size in enumerate(is_wrong.shape):
        channels = np.flatnonzero(np.moveaxis(is_wrong, axis, 0).reshape(size, -1).any(axis=1))
        if len(channels) <= size // 2:
            wrong_channels[axis] = channels
    if not wrong_channels:
        return None
    axis = min(wrong_channels, key=lambda axis: len(wrong_channels[axis]) / is_wrong.shape[axis])
    return f"differs in {describe_channels(wrong_channels[axis], is_wrong.shape[axis], axis)}"
