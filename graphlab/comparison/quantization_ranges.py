"""Check whether a quantization range suits the values that it has to represent."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from graphlab.comparison.causes import Cause, CauseKind
from graphlab.comparison.metrics import MASK_FILL_THRESHOLD
from graphlab.model.quantization_params import QuantizationParams

MAX_CLIPPING_ERROR = 0.03
"""Clipping is a fault if it causes this relative error. Calibrators clip less on purpose."""

# A range that is wide enough, but clips at one end and is unused at the other, is offset.
MAX_UNUSED_RANGE_FRACTION = 0.15
_MIN_RANGE_COVERAGE = 0.98
"""Rounding the zero point and the scale may narrow a correct range slightly."""
_MAX_OFFSET_CLIPPING_STEPS = 1 / 3
"""As an RMS error, that is about what rounding alone causes."""
_EIGHT_BIT_STEPS = 255
"""Finer steps count as those of eight bits, since clipping by one of them shows nothing."""

# After a ReLU, this fraction of values this many steps below zero is not due to rounding.
_MAX_NEGATIVE_STEPS = 1.5
_MAX_NEGATIVE_FRACTION = 0.02

_MIN_FILL_RATIO = 100
"""A mask's fill value is this many times larger than the values that it leaves unmasked."""
_MAX_EFFECTIVE_FILL = -5
"""A higher fill value leaves a masked position about 1% of its weight in a softmax, or more."""

_MAX_GAIN_ERROR = 0.05
"""Quantization noise may change a channel's standard deviation by this fraction."""
_MIN_CHANNEL_SIZE = 8
"""The standard deviation of a channel needs more elements than this."""
_MIN_RELATIVE_DEVIATION = 0.2
"""A channel that varies less than this fraction of the average is mostly quantization noise."""


class RangeCheck(NamedTuple):
    clipped_fraction: float
    """The fraction of the values that clipping moves by more than one step."""
    cause: Cause | None
    """None if the range suits the values."""


class Interval(NamedTuple):
    lower: float
    upper: float

    @classmethod
    def from_array(cls, array: np.ndarray) -> Interval:
        return cls(float(array.min()), float(array.max()))

    @property
    def width(self) -> float:
        return self.upper - self.lower

    def __str__(self) -> str:
        return f"[{self.lower:.3g}, {self.upper:.3g}]"


def check_quantization_range(
    qparams: QuantizationParams,
    integers: np.ndarray,
    expected: np.ndarray,
    is_activation_output: bool,
    is_calibrated: bool = False,
) -> RangeCheck:
    """Check the range of `qparams` against the real values that `integers` should represent.

    Args:
        qparams: The resolved parameters of `integers`.
        integers: The quantized tensor.
        expected: The float tensor.
        is_activation_output: Whether `expected` comes from a ReLU that the range should replace.
        is_calibrated: Whether the range is known to be as a calibrator chose it. Its zero point
            is then not wrong, however far the range is from these values.
    """
    lower_bounds, upper_bounds = qparams.get_representable_range(integers.shape, integers.dtype)
    step = float(qparams.scale.max())
    bounds = Interval(float(lower_bounds.max()), float(upper_bounds.min()))
    span = Interval.from_array(expected)

    clipped_fraction = 0.0
    clipping_rms = 0.0
    if not (bounds.lower - step <= span.lower and span.upper <= bounds.upper + step):
        clipping_errors: np.ndarray = expected - expected.clip(lower_bounds, upper_bounds)
        clipped_count = int(np.count_nonzero(np.abs(clipping_errors) > step))
        clipped_fraction = clipped_count / clipping_errors.size
        clipping_rms = compute_rms(clipping_errors)

    if is_activation_output and span.lower == 0 and _has_negative_values(qparams, integers, bounds):
        label = "the range cannot replace an activation" if is_calibrated else "wrong zero point"
        summary = _summarize_range(qparams, bounds, span)
        message = f"{label}: {summary}, so it lets through what the activation cuts off"
        return RangeCheck(clipped_fraction, Cause(CauseKind.QUANTIZATION, message))

    # A symmetric scheme fixes the zero point at 0, whatever the values are.
    is_symmetric = integers.dtype.kind == "i" and not qparams.zero_point.any()
    min_offset_clipping = _MAX_OFFSET_CLIPPING_STEPS * max(step, bounds.width / _EIGHT_BIT_STEPS)
    is_offset = clipping_rms > min_offset_clipping and _is_offset_range(bounds, span)
    if is_offset and not is_calibrated and not is_symmetric:
        summary = _summarize_range(qparams, bounds, span)
        message = f"wrong zero point: {summary}, so it clips {clipped_fraction:.1%} of them"
    elif clipping_rms > step and clipping_rms > MAX_CLIPPING_ERROR * compute_rms(expected):
        mask_message = describe_quantized_mask(qparams, bounds, expected)
        if mask_message and bounds.lower > _MAX_EFFECTIVE_FILL:
            # The model is wrong on every padded input, however well its other ranges suit that.
            return RangeCheck(clipped_fraction, Cause(CauseKind.QUANTIZATION, mask_message))
        message = mask_message or describe_narrow_range(qparams, bounds, expected)
    else:
        return RangeCheck(clipped_fraction, None)
    return RangeCheck(clipped_fraction, Cause(CauseKind.QUANTIZATION, message, is_clipping=True))


def describe_narrow_range(
    qparams: QuantizationParams, bounds: Interval, expected: np.ndarray
) -> str:
    """Return the cause for a range `bounds` that clips `expected`."""
    clipped_fraction = np.mean((expected < bounds.lower) | (expected > bounds.upper))
    summary = _summarize_range(qparams, bounds, Interval.from_array(expected))
    return (
        f"the range is too narrow, and clips {100 * clipped_fraction:.3g}% of the values: "
        f"{summary}. Its scale is too small for this input"
    )


def describe_quantized_mask(
    qparams: QuantizationParams, bounds: Interval, expected: np.ndarray
) -> str | None:
    """Return the cause if the range `bounds` or `expected` reaches the fill value of a mask."""
    fill_value = min(bounds.lower, float(expected.min()))
    if fill_value > MASK_FILL_THRESHOLD:
        return None
    unmasked_values = expected[expected > MASK_FILL_THRESHOLD]
    masked_values = expected[expected <= MASK_FILL_THRESHOLD]
    max_magnitude = float(np.abs(unmasked_values).max(initial=0))
    if not masked_values.size:  # only the range shows a mask, and a merely wide one has two ends
        max_magnitude = max(max_magnitude, bounds.upper)
    if _MIN_FILL_RATIO * max_magnitude > -float(masked_values.max(initial=fill_value)):
        return None
    if bounds.lower > MASK_FILL_THRESHOLD:
        effect = f"is clipped to {bounds.lower:.3g}"
    else:
        effect = f"sets the range, and a step of {qparams.scale.max():.3g} erases all other values"
    return (
        f"an additive mask is quantised: its fill value of {fill_value:.3g} {effect}. "
        "Keep the mask and its sum in float"
    )


def compute_range_usage(
    qparams: QuantizationParams, data: np.ndarray, level_count: int | None = None
) -> dict[str, float]:
    """Return the columns of `Diff.table` that describe the quantized tensor `data`.

    `level_count` is the number of representable integers, if fewer than those of the dtype.
    """
    integers = qparams.unpack_integers(data)
    limits = ml_dtypes.iinfo(data.dtype)
    level_count = level_count or limits.max - limits.min + 1
    used_level_count = float(integers.max()) - float(integers.min()) + 1
    columns = {"range_used": used_level_count / level_count}
    if qparams.axis is None:
        columns["scale"] = qparams.scale.item()
        columns["zero_point"] = qparams.zero_point.item()
    return columns


def describe_gain_error(actual: np.ndarray, expected: np.ndarray) -> str | None:
    """Describe the ratio of the channels' standard deviations, or return None if it is near 1."""
    actual_deviations = _compute_channel_deviations(actual)
    expected_deviations = _compute_channel_deviations(expected)
    is_significant = expected_deviations > _MIN_RELATIVE_DEVIATION * np.mean(expected_deviations)
    gains: np.ndarray = actual_deviations[is_significant] / expected_deviations[is_significant]
    if not gains.size or np.abs(gains - 1).max() < _MAX_GAIN_ERROR:
        return None
    min_gain, median_gain, max_gain = np.percentile(gains, [0, 50, 100])
    if abs(median_gain - 1) > _MAX_GAIN_ERROR:
        return f"{median_gain:.3g} times the reference's"
    return f"{min_gain:.2g} to {max_gain:.2g} times the reference's"


def compute_rms(array: np.ndarray) -> float:
    return math.sqrt(float(np.mean(np.square(array, dtype=np.float64))))


def _summarize_range(qparams: QuantizationParams, bounds: Interval, span: Interval) -> str:
    return f"with {qparams} the range is {bounds}, where the values span {span}"


def _has_negative_values(
    qparams: QuantizationParams, integers: np.ndarray, bounds: Interval
) -> bool:
    threshold = -_MAX_NEGATIVE_STEPS * float(qparams.scale.max())
    if bounds.lower >= threshold:
        return False
    return bool(np.mean(qparams.dequantize_array(integers) < threshold) > _MAX_NEGATIVE_FRACTION)


def _is_offset_range(bounds: Interval, span: Interval) -> bool:
    """Return whether `bounds` is wide enough for `span`, but partly unused."""
    required_width = max(span.upper, 0) - min(span.lower, 0)  # a range always includes zero
    unused_width = max(span.lower - bounds.lower, bounds.upper - span.upper)
    is_wide_enough = bounds.width >= _MIN_RANGE_COVERAGE * required_width
    return is_wide_enough and unused_width > MAX_UNUSED_RANGE_FRACTION * bounds.width


def _compute_channel_deviations(array: np.ndarray) -> np.ndarray:
    """Return the standard deviation of each channel, or of all of `array` if those are small."""
    channel_axis = 1 if array.ndim == 4 else array.ndim - 1  # NCHW, or features last
    other_axes = tuple(axis for axis in range(array.ndim) if axis != channel_axis)
    channel_size = math.prod(array.shape[axis] for axis in other_axes)
    return np.ravel(np.std(array, axis=other_axes if channel_size > _MIN_CHANNEL_SIZE else None))
