"""The error of one output: as a whole, in each slice along each axis, and in each element.

One huge channel dominates the norm of a tensor. Only the smaller groups show an error in the rest.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphlab.comparison import metrics, tolerances
from graphlab.comparison.tolerances import Tolerance
from graphlab.model.arrays import to_common_device
from graphlab.model.types import MACHINE_EPSILONS, is_float

_QUARTILE_SAMPLE_SIZE = 4096
"""Enough values for a quartile, and few enough to sort quickly."""
_LABEL_DTYPES = ("int32", "int64")
_MIN_IMAGE_RANK = 4
"""A batch axis, a channel axis and two spatial axes."""


@dataclass
class Grouping:
    """One way to divide an output into groups, with the root mean square of each group."""

    tolerance: Tolerance
    axis: int | None
    """For slices, the axis that indexes them."""
    reduced_axes: tuple[int, ...]
    has_small_groups: bool
    error_rms: np.ndarray
    expected_rms: np.ndarray


class SliceError(NamedTuple):
    """The error of the slice at `position` along `axis`."""

    rel_l2: float
    position: int
    axis: int


class OutputError:
    def __init__(
        self, actual: np.ndarray, expected: np.ndarray, ignored_mask: np.ndarray | None = None
    ) -> None:
        """The elements where `ignored_mask` is true count as equal."""
        actual, expected = to_common_device(actual, expected)
        if ignored_mask is not None and ignored_mask.any():
            actual = np.where(ignored_mask, expected, actual)
        self.actual = actual
        self.expected = expected
        self.errors = metrics.measure_errors(actual, expected)
        self.is_discrete = not is_float(actual.dtype) or not is_float(expected.dtype)
        has_labels = actual.dtype.name in _LABEL_DTYPES and expected.dtype.name in _LABEL_DTYPES
        if has_labels and not self.is_exact:
            # Labels and indices are right or wrong, and never close.
            self.errors = self.errors._replace(rel_l2=float(np.mean(actual != expected)))
        self.groupings: list[Grouping] = []
        """The output as a whole comes first. Empty unless the error is finite and not zero."""
        self.normalization_scale = 1.0
        """`groupings` hold values divided by this, so that no square overflows or underflows."""
        is_numeric = actual.dtype.kind not in "OUS" and expected.dtype.kind not in "OUS"
        if is_numeric and 0 < self.errors.max_abs < math.inf:
            self._measure_groups()

    @property
    def is_exact(self) -> bool:
        return self.errors.max_abs == 0

    @property
    def is_finite(self) -> bool:
        return self.errors.max_abs < math.inf

    @property
    def expected_rms(self) -> float:
        if not self.groupings:
            return 0.0
        return float(self.groupings[0].expected_rms) * self.normalization_scale

    @property
    def max_slice_rel_l2(self) -> float:
        worst_slice = self.find_worst_slice()
        return max(self.errors.rel_l2, worst_slice.rel_l2 if worst_slice else 0.0)

    def find_worst_slice(self) -> SliceError | None:
        """Return the slice with the largest relative error, or None if there are no slices."""
        slice_errors = []
        for grouping in self.groupings:
            if grouping.axis is None:
                continue
            scales = self._compute_scales(grouping) + self._negligible_error
            with np.errstate(all="ignore"):
                ratios = np.nan_to_num(grouping.error_rms / scales, posinf=math.inf)
            index = int(ratios.argmax())
            slice_errors.append(SliceError(float(ratios[index]), index, grouping.axis))
        return max(slice_errors, default=None)

    def compute_tolerance_ratio(
        self,
        noise_variance: np.ndarray | None = None,
        absolute_tolerance: float = 0,
        limit: Tolerance | None = None,
    ) -> float:
        """Return the largest ratio of a group's error to its tolerance.

        Args:
            noise_variance: That of each element, in units of `normalization_scale` squared.
            absolute_tolerance: An error that every group may have in addition.
            limit: If provided, only the output as a whole is tested, against this tolerance.
        """
        if self.is_exact:
            return 0.0
        if self.is_discrete or not self.groupings:
            return math.inf
        groupings = self.groupings if limit is None else self.groupings[:1]
        max_ratio = 0.0
        for grouping in groupings:
            allowed_errors = self._compute_allowed_errors(
                grouping, limit or grouping.tolerance, noise_variance, absolute_tolerance
            )
            with np.errstate(all="ignore"):
                ratios = np.where(grouping.error_rms == 0, 0, grouping.error_rms / allowed_errors)
            max_ratio = max(max_ratio, float(ratios.max()))
        return max_ratio

    def find_corrupted_slice(self, output_tolerance: float) -> SliceError | None:
        """Return a slice that has lost its values, although the output as a whole is close."""
        max_error = max(tolerances.CORRUPTED_SLICE_ERROR, output_tolerance)
        for grouping in self.groupings:
            axis = grouping.axis
            if axis is None or grouping.has_small_groups or self._is_spatial_axis(axis):
                continue
            errors = grouping.error_rms * self.normalization_scale
            magnitudes = grouping.expected_rms * self.normalization_scale
            is_significant = magnitudes >= min(self.expected_rms, tolerances.MIN_SIGNIFICANT_RMS)
            is_wrong = errors > max_error * magnitudes
            is_outlier = errors > tolerances.CORRUPTED_SLICE_ERROR_RATIO * np.median(errors)
            is_hidden = magnitudes * tolerances.CORRUPTED_SLICE_SCALE_RATIO < self.expected_rms
            indices = np.flatnonzero(is_significant & is_wrong & (is_outlier | is_hidden))
            if indices.size:
                index = int(indices[0])
                return SliceError(float(errors[index] / magnitudes[index]), index, axis)
        return None

    def _compute_allowed_errors(
        self,
        grouping: Grouping,
        tolerance: Tolerance,
        noise_variance: np.ndarray | None,
        absolute_tolerance: float,
    ) -> np.ndarray:
        """Return the RMS error that each group may have, in units of `normalization_scale`."""
        relative_tolerance = tolerance.base_tolerance + self._storage_epsilon
        absolute_error = max(absolute_tolerance / self.normalization_scale, self._negligible_error)
        allowed_errors = relative_tolerance * self._compute_scales(grouping) + absolute_error
        if noise_variance is None:
            return allowed_errors
        noise_rms = _compute_rms(noise_variance, grouping.reduced_axes)
        max_floor = tolerances.MAX_NOISE_FLOOR / self.normalization_scale
        noise_rms = _raise_to_quartile(noise_rms, grouping, max_floor)
        return allowed_errors + tolerance.noise_margin * noise_rms

    def _is_spatial_axis(self, axis: int) -> bool:
        """A row of an image may gain or lose the edge of a region through any small error."""
        shape = self.expected.shape
        if len(shape) < _MIN_IMAGE_RANK or axis < 2:
            return False
        is_last_channel_axis = axis == len(shape) - 1 and shape[axis] < shape[1]
        return not is_last_channel_axis

    def _compute_scales(self, grouping: Grouping) -> np.ndarray:
        """Return the magnitude to which each group's error is relative."""
        max_floor = tolerances.MAX_SCALE_FLOOR / self.normalization_scale
        return _raise_to_quartile(grouping.expected_rms, grouping, max_floor)

    @property
    def _storage_epsilon(self) -> float:
        """Values that are equal in float32 but for rounding may be one ULP apart in 16 bits."""
        if self.actual.dtype != self.expected.dtype:
            return 0
        return MACHINE_EPSILONS.get(self.expected.dtype.name, 0)

    @property
    def _negligible_error(self) -> float:
        """One ULP of the output's typical value, as where a runtime flushes denormals to zero."""
        return tolerances.FLOAT32_EPSILON * min(self.expected_rms, 1) / self.normalization_scale

    def _measure_groups(self) -> None:
        """Set `normalization_scale` and `groupings`."""
        dtype = np.float64 if self.is_discrete or self.expected.dtype == np.float64 else np.float32
        with np.errstate(all="ignore"):
            actual, expected = _zero_equal_extremes(
                self.actual.astype(dtype), self.expected.astype(dtype)
            )
            scale = float(max(expected.max(), -expected.min(), self.errors.max_abs))
            error_squares = np.square((actual - expected) / scale)
            expected_squares = np.square(expected / scale)
        self.normalization_scale = scale

        def add_grouping(tolerance: Tolerance, axis: int | None, reduced: tuple[int, ...]) -> None:
            group_size = math.prod(expected.shape[reduced_axis] for reduced_axis in reduced)
            grouping = Grouping(
                tolerance,
                axis,
                reduced,
                has_small_groups=group_size < min(tolerances.MIN_SLICE_SIZE, expected.size),
                error_rms=_compute_rms(error_squares, reduced),
                expected_rms=_compute_rms(expected_squares, reduced),
            )
            self.groupings.append(grouping)

        all_axes = tuple(range(expected.ndim))
        add_grouping(tolerances.OUTPUT_TOLERANCE, None, all_axes)
        sliced_axes = [axis for axis in all_axes if expected.shape[axis] > 1]
        for axis in sliced_axes:
            add_grouping(tolerances.SLICE_TOLERANCE, axis, all_axes[:axis] + all_axes[axis + 1 :])
        if len(sliced_axes) > 1:  # otherwise each slice is already one element
            add_grouping(tolerances.ELEMENT_TOLERANCE, None, ())


def _zero_equal_extremes(actual: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Zero the fill values of either sign that both arrays have, so that they set no scale."""
    actual, expected = metrics.zero_matching_extremes(actual, expected)
    max_value = expected.max()
    if max_value >= -metrics.MASK_FILL_THRESHOLD:
        is_fill = (expected == max_value) & (actual == max_value)
        if np.count_nonzero(is_fill) > 1:
            return np.where(is_fill, 0, actual), np.where(is_fill, 0, expected)
    return actual, expected


def _compute_rms(squares: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    return np.sqrt(squares.mean(axes) if axes else squares)


def _raise_to_quartile(rms: np.ndarray, grouping: Grouping, max_floor: float) -> np.ndarray:
    """For small groups, raise `rms` to its lower quartile, or to `max_floor` if that is less."""
    if not grouping.has_small_groups:
        return rms
    odd_stride = (rms.size // _QUARTILE_SAMPLE_SIZE) | 1  # an even one may line up with the rows
    sample = rms.ravel()[::odd_stride]
    positive_values = np.sort(sample[sample > 0])
    if not positive_values.size:
        return rms
    lower_quartile = positive_values[(positive_values.size - 1) // 4]
    return np.maximum(rms, min(lower_quartile, max_floor))
