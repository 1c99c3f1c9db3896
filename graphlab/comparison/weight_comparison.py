"""Find the float weight behind a quantized one, and the cause if rounding does not explain it."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.comparison import layouts
from graphlab.comparison.causes import Cause, CauseKind
from graphlab.comparison.layouts import Shape
from graphlab.comparison.reference import Reference, ReferenceTensor
from graphlab.errors import format_names
from graphlab.model.graph import get_attributes, get_stored_tensor
from graphlab.model.quantization_params import QuantizationParams

MAX_ROUNDING_ERROR_STEPS = 0.42
"""An RMS error in quantization steps. Rounding to the nearest integer gives 0.29."""
MIN_ZEROED_STEPS = 2
"""A channel with a value of this many steps cannot have become zero by rounding."""
MAX_GAIN_ERROR = 0.05
"""The median relative error up to which predicted gains agree with the fitted ones."""

_MAX_CANDIDATE_COUNT = 2
"""Only the most correlated reference weights are loaded."""
_MIN_CORRELATION = 0.9
"""Above this, two weights are the same one, even if the quantizer did more than round it."""
_SAMPLED_COLUMN_COUNT = 192
"""Per row. Enough for a stable RMS error, and few enough for the weights of a large model."""
_MIN_FITTED_COLUMN_COUNT = 3
"""A straight line fits any two points."""
_MAX_CLIPPED_FRACTION = 0.005
"""A quantizer may clip this fraction of a weight as outliers."""
_MIN_SQUARED_NORM = 1e-37
"""Near the smallest normal float32. It avoids a division by zero for a row of zeros."""
_MAX_LISTED_CHANNELS = 4

_OTHER_AXIS_ORDERS: dict[int, list[Shape]] = {2: [(1, 0)], 4: [(0, 3, 1, 2), (0, 2, 3, 1)]}
"""By rank. Formats store a matrix either way round, and a filter as OIHW, OHWI or 1HWO."""

_BATCH_NORM_SCALE_INPUT = 1
_BATCH_NORM_VARIANCE_INPUT = 4
_DEFAULT_BATCH_NORM_EPSILON = 1e-5


class WeightComparison(NamedTuple):
    """How a quantized weight relates to the float weight of the reference."""

    reference_tensor: ReferenceTensor
    axes: Shape
    """They transpose the model's weight to the order of the reference's."""
    sqnr_db: float
    scale_factors: np.ndarray | float = 1.0
    """The factors of the reference's weight, which are not 1 if a batch norm is folded in."""
    cause: Cause | None = None
    """The fault, if there is one. Its message is a predicate, such as "has a wrong axis"."""

    def load_float_weight(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return the float32 weight in `shape`, as the model would have it unquantized."""
        weight = _load_weight(self.reference_tensor, self.axes, shape)
        return np.asarray(weight * self.scale_factors, np.float32)


class _Candidate(NamedTuple):
    reference_tensor: ReferenceTensor
    axes: Shape


class _RowSample(NamedTuple):
    """Some columns of a weight, with one row for each index along an axis."""

    integers: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray
    actual: np.ndarray
    expected: np.ndarray


def compare_weight(
    data: np.ndarray, qparams: QuantizationParams, reference: Reference
) -> WeightComparison | None:
    """Compare the quantized weight `data` with `reference`. Return None if that lacks it."""
    integers = qparams.unpack_integers(data)
    if integers.size < _MIN_FITTED_COLUMN_COUNT * qparams.scale.size:
        return None  # as in a 1×1 depthwise filter, whose integers would fit any weight
    for candidate in _find_candidates(integers, reference):
        if comparison := _compare_candidate(integers, qparams, candidate, reference):
            return comparison
    return None


def _compare_candidate(
    integers: np.ndarray, qparams: QuantizationParams, candidate: _Candidate, reference: Reference
) -> WeightComparison | None:
    """Return None if `candidate` is another weight than the one that `integers` represent."""
    rank = integers.ndim
    float_weight = _load_weight(*candidate, integers.shape)
    sample_rows = functools.cache(functools.partial(_sample_rows, integers, float_weight, qparams))
    if comparison := _check_zeroed_channels(sample_rows, rank, candidate, reference):
        return comparison

    cause = None
    quantization_axis = (qparams.axis or 0) % rank
    for axis in dict.fromkeys([quantization_axis, 0, 1]):
        sample = sample_rows(axis)
        if _is_rounding_error(sample.actual - sample.expected, sample.scale):
            return WeightComparison(*candidate, _compute_sqnr(sample.actual, sample.expected))
        gains = _fit_row_slopes(sample.expected, sample.actual)
        scaled_rows = gains * sample.expected
        if _is_rounding_error(sample.actual - scaled_rows, sample.scale):
            sqnr_db = _compute_sqnr(sample.actual, scaled_rows)
            return WeightComparison(*candidate, sqnr_db, _align_with_axis(gains, axis, rank))
        cause = cause or _check_clipping(sample) or _check_parameters(sample, axis, qparams)

    if cause is None and not _is_correlated(sample):
        return None
    return WeightComparison(*candidate, _compute_sqnr(sample.actual, sample.expected), cause=cause)


def _find_candidates(integers: np.ndarray, reference: Reference) -> list[_Candidate]:
    """Rank the reference's weights by correlation, which no wrong scale or zero point changes."""
    centered_samples: dict[Shape, np.ndarray] = {}
    for axes in (tuple(range(integers.ndim)), *_OTHER_AXIS_ORDERS.get(integers.ndim, ())):
        sample = layouts.sample_elements(integers.transpose(axes))
        sample -= np.median(sample)
        # Moving an axis of size 1 gives no other order.
        if not any(np.array_equal(sample, other) for other in centered_samples.values()):
            centered_samples[axes] = sample

    similarities = {}
    for tensor in reference.find_weights(integers.size):
        for axes, sample in centered_samples.items():
            shape = integers.transpose(axes).shape
            if layouts.squeeze_shape(tensor.shape) == layouts.squeeze_shape(shape):
                similarities[_Candidate(tensor, axes)] = _compute_similarity(sample, tensor.sample)
    return sorted(similarities, key=similarities.__getitem__, reverse=True)[:_MAX_CANDIDATE_COUNT]


def _check_clipping(sample: _RowSample) -> Cause | None:
    """The weight is the reference's, clipped to the range of its integers."""
    lower_bounds = (sample.integers.min() - sample.zero_point) * sample.scale
    upper_bounds = (sample.integers.max() - sample.zero_point) * sample.scale
    clipped_rows = np.clip(sample.expected, lower_bounds, upper_bounds)
    if not _is_rounding_error(sample.actual - clipped_rows, sample.scale):
        return None
    clipped_fraction = np.mean(np.abs(clipped_rows - sample.expected) > sample.scale)
    if clipped_fraction <= _MAX_CLIPPED_FRACTION:
        return None
    message = f"has a range that clips {clipped_fraction:.1%} of its values: its scale is too small"
    return Cause(CauseKind.QUANTIZATION, message)


def _check_parameters(sample: _RowSample, axis: int, qparams: QuantizationParams) -> Cause | None:
    """If each row of integers is linear in the reference's, the parameters are what is wrong."""
    if sample.integers.shape[1] < _MIN_FITTED_COLUMN_COUNT:
        return None
    integer_means = sample.integers.mean(axis=1, keepdims=True)
    expected_means = sample.expected.mean(axis=1, keepdims=True)
    centered_integers = sample.integers - integer_means
    centered_expected = sample.expected - expected_means
    slopes = _fit_row_slopes(centered_expected, centered_integers)
    if _is_poor_fit(centered_integers - slopes * centered_expected):
        return None

    # With the right zero point, the line passes through the origin.
    shifted_integers = sample.integers - sample.zero_point
    proportional_fit = _fit_row_slopes(sample.expected, shifted_integers) * sample.expected
    if _is_poor_fit(shifted_integers - proportional_fit):
        fitted_zero_points = np.rint(integer_means - slopes * expected_means)
        worst_row = int(np.abs(fitted_zero_points - sample.zero_point[:, :1]).argmax())
        fitted_zero_point = fitted_zero_points[worst_row, 0] + 0  # turns -0 into 0
        message = (
            f"has a wrong zero point: it is {sample.zero_point[worst_row, 0]:g}, "
            f"and its integers were made with {fitted_zero_point:g}"
        )
        return Cause(CauseKind.QUANTIZATION, message)

    if qparams.axis is None or qparams.block_size:
        return None
    message = (
        f"has a wrong axis: its scales are applied along axis {qparams.axis}, "
        f"and belong to axis {axis}"
    )
    return Cause(CauseKind.QUANTIZATION, message)


def _check_zeroed_channels(
    sample_rows: Callable[[int], _RowSample], rank: int, candidate: _Candidate, reference: Reference
) -> WeightComparison | None:
    """Return a comparison with a fault if some channels are zero, but not in the reference.

    An average over the weight hides such a channel, and a fitted gain of zero explains it.
    """
    channel_axes = (0, 1) if rank == 2 else (0,)  # a matrix has its outputs on either axis
    for axis in channel_axes:
        sample = sample_rows(axis)
        is_nonzero = sample.actual.any(axis=1)
        if is_nonzero.all() or not is_nonzero.any():
            continue
        fitted_gains = _fit_row_slopes(sample.expected[is_nonzero], sample.actual[is_nonzero])
        gains = _predict_gains(reference, candidate.reference_tensor, fitted_gains, is_nonzero)
        if gains is None:
            continue
        scaled_rows = sample.expected * gains
        # Quantizers give a channel of zeros an arbitrary scale, so the other channels' is used.
        step = sample.scale[is_nonzero].max()
        is_zeroed = ~is_nonzero & (np.abs(scaled_rows).max(axis=1) > MIN_ZEROED_STEPS * step)
        if not is_zeroed.any():
            continue
        indices = format_names(np.flatnonzero(is_zeroed).tolist(), _MAX_LISTED_CHANNELS)
        message = f"is zero in channel {indices} of axis {axis}, where the reference's is not"
        return WeightComparison(
            *candidate,
            sqnr_db=_compute_sqnr(sample.actual, scaled_rows),
            scale_factors=_align_with_axis(gains, axis, rank),
            cause=Cause(CauseKind.LOGIC, message),
        )
    return None


def _predict_gains(
    reference: Reference, weight: ReferenceTensor, fitted_gains: np.ndarray, is_fitted: np.ndarray
) -> np.ndarray | None:
    """Return a column with each channel's factor: that of a folded batch norm, or 1.

    Return None if neither agrees with `fitted_gains` in the channels that `is_fitted` selects.
    """
    channel_count = len(is_fitted)
    with np.errstate(all="ignore"):
        for gains in (*_find_batch_norm_gains(reference, weight), np.ones(channel_count)):
            if gains.size != channel_count:
                continue
            gain_column = gains.reshape(-1, 1)
            if np.median(np.abs(fitted_gains / gain_column[is_fitted] - 1)) < MAX_GAIN_ERROR:
                return gain_column
    return None


def _find_batch_norm_gains(reference: Reference, weight: ReferenceTensor) -> Iterator[np.ndarray]:
    """Yield scale / sqrt(variance + epsilon) of each batch norm after a layer with `weight`.

    A dialect that orders the inputs differently gives gains that `_predict_gains` rejects.
    """
    if reference.model is None or weight.value is None:
        return
    for layer in weight.value.consumers():
        for node in layer.successors():
            if reference.model.dialect.get_traits(node).function != "batch_norm":
                continue
            scale = _load_stored_input(node, _BATCH_NORM_SCALE_INPUT)
            variance = _load_stored_input(node, _BATCH_NORM_VARIANCE_INPUT)
            if scale is None or variance is None:
                continue
            attributes = get_attributes(node)
            epsilon = attributes.get("epsilon", attributes.get("eps", _DEFAULT_BATCH_NORM_EPSILON))
            yield scale / np.sqrt(variance + epsilon)


def _load_stored_input(node: ir.Node, index: int) -> np.ndarray | None:
    value = node.inputs[index] if index < len(node.inputs) else None
    tensor = None if value is None else get_stored_tensor(value)
    return None if tensor is None else tensor.numpy()


def _load_weight(tensor: ReferenceTensor, axes: Shape, shape: Shape) -> np.ndarray:
    """Return `tensor` in the model's `shape`, whose transposition by `axes` is the reference's."""
    weight = tensor.load_array().reshape([shape[axis] for axis in axes])
    return weight.transpose(np.argsort(axes).tolist())


def _sample_rows(
    integers: np.ndarray, float_weight: np.ndarray, qparams: QuantizationParams, axis: int
) -> _RowSample:
    scale, zero_point = qparams.broadcast_params(integers.shape)
    scale_rows = _select_columns(np.broadcast_to(scale, integers.shape), axis)
    zero_point_rows = _select_columns(np.broadcast_to(zero_point, integers.shape), axis)
    integer_rows = _select_columns(integers, axis)
    return _RowSample(
        integers=integer_rows,
        scale=scale_rows,
        zero_point=zero_point_rows,
        actual=(integer_rows - zero_point_rows) * scale_rows,
        expected=_select_columns(float_weight, axis),
    )


def _select_columns(array: np.ndarray, axis: int) -> np.ndarray:
    """Return a float32 matrix with evenly spaced elements for each index along `axis`."""
    rows = np.moveaxis(array, axis, 0)
    stride = max(rows[0].size // _SAMPLED_COLUMN_COUNT, 1)
    return rows[:, ::stride].astype(np.float32).reshape(len(rows), -1)


def _align_with_axis(gains: np.ndarray, axis: int, rank: int) -> np.ndarray:
    """Reshape `gains` to broadcast along `axis` of a tensor of `rank`."""
    trailing_shape = [1] * (rank - 1 - axis)
    return gains.reshape(-1, *trailing_shape)


def _compute_similarity(first: np.ndarray, second: np.ndarray) -> float:
    """A folded batch norm may flip the sign of a channel, so magnitudes are correlated too."""
    signed_correlation = _compute_correlation(first, second)
    return max(signed_correlation, _compute_correlation(np.abs(first), np.abs(second)))


def _compute_correlation(x: np.ndarray, y: np.ndarray) -> float:
    """Return Pearson's coefficient, or 0 if either vector is constant."""
    with np.errstate(all="ignore"):
        x = x - x.mean()
        y = y - y.mean()
        correlation = float(x @ y / np.sqrt((x @ x) * (y @ y)))
    return correlation if math.isfinite(correlation) else 0.0


def _is_correlated(sample: _RowSample) -> bool:
    correlation = np.corrcoef(sample.actual.ravel(), sample.expected.ravel())[0, 1]
    return bool(correlation > _MIN_CORRELATION)


def _fit_row_slopes(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return a column with the least-squares solution of `y = slope * x` for each row."""
    squared_norms = np.sum(x * x, axis=1, keepdims=True)
    return np.sum(x * y, axis=1, keepdims=True) / np.maximum(squared_norms, _MIN_SQUARED_NORM)


def _compute_rms_steps(errors: np.ndarray, scale: np.ndarray | float) -> float:
    with np.errstate(all="ignore"):
        return float(np.sqrt(np.mean(np.square(errors / scale))))


def _is_rounding_error(errors: np.ndarray, scale: np.ndarray) -> bool:
    return _compute_rms_steps(errors, scale) <= MAX_ROUNDING_ERROR_STEPS


def _is_poor_fit(integer_errors: np.ndarray) -> bool:
    return _compute_rms_steps(integer_errors, 1.0) > MAX_ROUNDING_ERROR_STEPS


def _compute_sqnr(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the signal-to-quantization-noise ratio, in decibels."""
    with np.errstate(all="ignore"):
        signal_power = np.sum(np.square(expected))
        noise_power = np.sum(np.square(actual - expected))
        return float(10 * np.log10(signal_power / noise_power))
