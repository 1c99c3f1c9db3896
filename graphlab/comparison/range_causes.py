"""Say why a per-tensor quantization range loses the values that it has to represent."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphlab.comparison import quantization_ranges
from graphlab.comparison.quantization_ranges import Interval, compute_rms
from graphlab.model.quantization_params import QuantizationParams

MIN_ROUNDING_ERROR = 0.08
"""Eight bits round normal values by about 1%. This relative error leaves them five bits."""
_MIN_LOST_GROUP_ERROR = 0.3
"""Rounding has all but erased a group of values with this relative error."""
_MIN_MAGNITUDE_RATIO = 20
"""Values are unlike others that are this many times larger."""
_TYPICAL_QUANTILE = 0.9
"""Outliers are rare, so larger magnitudes do not count as typical values."""
_MIN_SHARING_FRACTION = 0.15
"""A smaller fraction of large channels are outliers, and not another quantity."""
_MIN_CHANNEL_SIZE = 8
"""A channel with fewer elements may be small by chance."""
_MAX_WASTED_USAGE = 1 / 8
"""A range is wasted if the typical values span less than this fraction of it."""


class RangeCause(NamedTuple):
    message: str
    severity: float
    """The relative error of the values that the range loses."""
    is_only_coarse: bool = False
    """Whether no value shows why the range is so wide. It may be so on purpose."""


def explain_range(
    qparams: QuantizationParams,
    dtype: np.dtype[np.generic],
    expected: np.ndarray,
    part_arrays: Sequence[np.ndarray] = (),
) -> RangeCause | None:
    """Return what is wrong with `qparams` for integers of `dtype`, or None if nothing is.

    Args:
        qparams: Resolved parameters with one scale.
        dtype: The type of the integers.
        expected: The float tensor.
        part_arrays: The tensors that it is a concatenation of, if any.
    """
    bounds = Interval(*map(float, qparams.get_representable_range((), dtype)))
    rounded = qparams.dequantize_array(qparams.quantize_array(expected, dtype))
    if message := quantization_ranges.describe_quantized_mask(qparams, bounds, expected):
        return RangeCause(message, math.inf)
    if not np.isfinite(expected).all() or not expected.any():
        return None
    clipping_error = _measure_error(expected.clip(*bounds), expected)
    if clipping_error > quantization_ranges.MAX_CLIPPING_ERROR:
        message = quantization_ranges.describe_narrow_range(qparams, bounds, expected)
        return RangeCause(message, clipping_error)
    return (
        _explain_concatenation(qparams, dtype, part_arrays)
        or _explain_unlike_channels(qparams, expected, rounded)
        or _explain_outliers(qparams, bounds, expected, rounded)
    )


def _explain_concatenation(
    qparams: QuantizationParams, dtype: np.dtype[np.generic], part_arrays: Sequence[np.ndarray]
) -> RangeCause | None:
    parts = sorted(filter(np.any, part_arrays), key=compute_rms)
    if len(parts) < 2:
        return None
    rounded = qparams.dequantize_array(qparams.quantize_array(parts[0], dtype))
    subject = "the concatenation joins values"
    return _explain_shared_scale(qparams, parts[0], rounded, parts[-1], subject)


def _explain_unlike_channels(
    qparams: QuantizationParams, expected: np.ndarray, rounded: np.ndarray
) -> RangeCause | None:
    """Split the channels at the widest gap between their magnitudes, along either usual axis."""
    for axis in sorted({1, expected.ndim - 1}) if expected.ndim > 1 else ():
        channels = np.moveaxis(expected, axis, 0).reshape(expected.shape[axis], -1)
        magnitudes = np.abs(channels).max(axis=1).astype(float)
        sorted_magnitudes = np.sort(magnitudes[magnitudes > 0])
        if channels.shape[1] < _MIN_CHANNEL_SIZE or len(sorted_magnitudes) < 2:
            continue
        ratios = sorted_magnitudes[1:] / sorted_magnitudes[:-1]
        is_small = magnitudes <= sorted_magnitudes[ratios.argmax()]
        if ratios.max() < _MIN_MAGNITUDE_RATIO or np.mean(~is_small) < _MIN_SHARING_FRACTION:
            continue
        small_rounded = np.moveaxis(rounded, axis, 0).reshape(channels.shape)[is_small]
        subject = f"axis {axis} has channels"
        return _explain_shared_scale(
            qparams, channels[is_small], small_rounded, channels[~is_small], subject
        )
    return None


def _explain_shared_scale(
    qparams: QuantizationParams,
    small_values: np.ndarray,
    small_rounded: np.ndarray,
    large_values: np.ndarray,
    subject: str,
) -> RangeCause | None:
    error = _measure_error(small_rounded, small_values)
    is_unlike = np.abs(large_values).max() > _MIN_MAGNITUDE_RATIO * np.abs(small_values).max()
    if not is_unlike or error < _MIN_LOST_GROUP_ERROR:
        return None
    message = (
        f"one scale is shared by unlike values: {subject} in {Interval.from_array(large_values)} "
        f"and in {Interval.from_array(small_values)}, and a step of {qparams.scale.item():.3g} "
        "erases the latter. Keep this tensor in float, or give each part its own"
    )
    return RangeCause(message, error)


def _explain_outliers(
    qparams: QuantizationParams, bounds: Interval, expected: np.ndarray, rounded: np.ndarray
) -> RangeCause | None:
    magnitudes = np.abs(expected)
    is_typical = magnitudes <= np.quantile(magnitudes[magnitudes > 0], _TYPICAL_QUANTILE)
    error = _measure_error(rounded[is_typical], expected[is_typical])
    typical_span = Interval.from_array(expected[is_typical])
    usage = (max(typical_span.upper, 0) - min(typical_span.lower, 0)) / bounds.width
    if error < MIN_ROUNDING_ERROR or usage > _MAX_WASTED_USAGE:
        return None
    has_outliers = magnitudes.max() > _MAX_WASTED_USAGE * bounds.width
    outliers = "outliers" if has_outliers else "outliers that this input does not have"
    message = (
        f"the range is wasted on {outliers}: it is {bounds}, and {_TYPICAL_QUANTILE:.0%} of the "
        f"values lie in {typical_span}, which a step of {qparams.scale.item():.3g} rounds by "
        f"{error:.0%}. Keep this tensor in float, or use more bits for it"
    )
    return RangeCause(message, error, is_only_coarse=not has_outliers)


def _measure_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return compute_rms(actual.astype(float) - expected) / compute_rms(expected)
