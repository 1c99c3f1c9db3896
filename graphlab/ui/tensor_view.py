"""The statistics and heat maps of an array. Statistics are exact, and only one slice is sent."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphlab.model import TensorType
from graphlab.model.arrays import choose_chunk_size, to_host

HISTOGRAM_BIN_COUNT = 48
MAX_IMAGE_SIZE = 256
THUMBNAIL_SIZE = 32
THUMBNAILS_PER_PAGE = 36
VALUE_WINDOW_SHAPE = (8, 4)
"""The rows and columns of the table of exact values."""
_CHUNK_SIZE = 2**14
"""The float64 copies of a chunk fit in the processor's cache."""
_TEXT_DTYPE_KINDS = "OU"
_INTEGER_DTYPE_KINDS = "iub"


@dataclass
class _Totals:
    """The result of the first pass over an array. The range and the mean are of finite elements."""

    finite_count: int = 0
    nan_count: int = 0
    zero_count: int = 0
    minimum: float = math.inf
    maximum: float = -math.inf
    mean: float = 0.0


def compute_statistics(array: np.ndarray) -> dict[str, Any]:
    """The numbers are formatted as text, since JSON has no NaN and no 64-bit integers."""
    statistics = {"elements": f"{array.size:,}"}
    summary = {
        "type": str(TensorType.from_data(array)),
        "shape": array.shape,
        "statistics": statistics,
        "histogram": [],
        "range": [0, 0],
    }
    if array.dtype.kind in _TEXT_DTYPE_KINDS or not array.size:
        return summary
    totals = _compute_totals(array)
    if totals.finite_count:
        std, histogram = _compute_std_and_histogram(array, totals)
        statistics["min"], statistics["max"] = _format_range(array, totals)
        statistics["mean"] = f"{totals.mean:.9g}"
        statistics["std"] = f"{std:.9g}"
        summary["histogram"] = histogram.tolist()
        summary["range"] = [float(totals.minimum), float(totals.maximum)]
    statistics["zeros"] = f"{totals.zero_count / array.size:.1%}"
    statistics["NaN"] = f"{totals.nan_count:,}"
    statistics["Inf"] = f"{array.size - totals.finite_count - totals.nan_count:,}"
    return summary


def _compute_totals(array: np.ndarray) -> _Totals:
    totals = _Totals()
    scaled_sum = 0.0
    for chunk in _iterate_chunks(array):
        finite_values = _select_finite_values(chunk)
        totals.finite_count += finite_values.size
        if finite_values.size < chunk.size:
            totals.nan_count += int(np.count_nonzero(np.isnan(chunk)))
        totals.zero_count += int(np.count_nonzero(chunk == 0))
        if finite_values.size:
            totals.minimum = min(totals.minimum, finite_values.min())
            totals.maximum = max(totals.maximum, finite_values.max())
        scaled_sum += (finite_values / array.size).sum()  # an unscaled sum may overflow
    if totals.finite_count:
        totals.mean = scaled_sum * array.size / totals.finite_count
    return totals


def _compute_std_and_histogram(array: np.ndarray, totals: _Totals) -> tuple[float, np.ndarray]:
    """The values are scaled to at most 1, so that their squares cannot overflow."""
    scale = max(abs(totals.minimum), abs(totals.maximum)) or 1.0
    scaled_minimum = totals.minimum / scale
    scaled_span = (totals.maximum / scale - scaled_minimum) or 1.0
    squared_deviation_sum = 0.0
    histogram = np.zeros(HISTOGRAM_BIN_COUNT, int)
    for chunk in _iterate_chunks(array):
        scaled_values = _select_finite_values(chunk) / scale
        squared_deviation_sum += np.square(scaled_values - totals.mean / scale).sum()
        fractions = (scaled_values - scaled_minimum) / scaled_span
        bin_indices = np.minimum(fractions * HISTOGRAM_BIN_COUNT, HISTOGRAM_BIN_COUNT - 1)
        histogram += np.bincount(bin_indices.astype(int), minlength=HISTOGRAM_BIN_COUNT)
    return scale * math.sqrt(squared_deviation_sum / totals.finite_count), histogram


def _select_finite_values(chunk: np.ndarray) -> np.ndarray:
    is_finite = np.isfinite(chunk)
    return chunk if is_finite.all() else chunk[is_finite]


def _format_range(array: np.ndarray, totals: _Totals) -> tuple[str, str]:
    """The shortest texts that round-trip in the array's own dtype."""
    if array.dtype.kind in _INTEGER_DTYPE_KINDS:  # float64 would round a large integer
        return str(array.min()), str(array.max())
    if array.dtype.kind == "c":  # these are magnitudes
        return str(totals.minimum), str(totals.maximum)
    return str(array.dtype.type(totals.minimum)), str(array.dtype.type(totals.maximum))


def _iterate_chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    elements = array.reshape(-1)
    chunk_size = choose_chunk_size(array, _CHUNK_SIZE)
    for start in range(0, elements.size, chunk_size):
        yield _to_float64(elements[start : start + chunk_size])


def _to_float64(array: np.ndarray) -> np.ndarray:
    """A complex number becomes its magnitude, and text becomes zero."""
    if array.dtype.kind in _TEXT_DTYPE_KINDS:
        return np.zeros(array.shape)
    if array.dtype.kind == "c":
        array = np.abs(array)
    return array.astype(np.float64)


@dataclass(frozen=True)
class SliceSelection:
    """Which two-dimensional slices of a tensor are shown."""

    rows: int
    """The axis that runs down the heat map."""
    columns: int
    """The axis that runs across it."""
    index: Sequence[int]
    """The index along each axis. Those of the row and column axes are unused."""
    grid_axis: int | None = None
    """If set, a page of consecutive slices along this axis is shown."""
    corner: Sequence[int] = (0, 0)
    """The row and column at which the table of exact values starts."""


def get_default_slice(shape: tuple[int, ...]) -> SliceSelection:
    """The last two axes that are longer than 1, as far as there are such axes."""
    index = [0] * len(shape)
    if len(shape) < 2:
        return SliceSelection(0, 0, index)
    axes = sorted(range(len(shape)), key=lambda axis: shape[axis] > 1)
    return SliceSelection(axes[-2], axes[-1], index)


def render_slice(
    arrays: Sequence[np.ndarray], selection: SliceSelection
) -> tuple[dict[str, Any], list[bytes]]:
    """The `Slice` of widgets/src/panels/slice-selection.ts, and float64 heat maps per array.

    For two arrays, the heat maps of their difference follow as a third buffer.
    """
    if arrays[0].ndim < 2:
        arrays = [np.atleast_2d(array) for array in arrays]
        selection = replace(selection, rows=0, columns=1, index=[0, 0])
    stacks = [_extract_planes(array, selection) for array in arrays]
    _, height, width = stacks[0].shape
    max_size = MAX_IMAGE_SIZE if selection.grid_axis is None else THUMBNAIL_SIZE
    strides = (math.ceil(height / max_size), math.ceil(width / max_size))
    with np.errstate(all="ignore"):
        float_stacks = [_to_float64(stack) for stack in stacks]
        if len(float_stacks) == 2:
            actual, expected = float_stacks
            # Equal infinities differ by zero, and not by NaN.
            float_stacks.append(np.where(actual == expected, 0, actual - expected))
        heat_maps = [_downsample_planes(stack, strides) for stack in float_stacks]
    description = {
        "size": heat_maps[0].shape,
        "strides": strides,
        "values": _format_value_window(stacks[0][0], selection.corner),
    }
    return description, [heat_map.tobytes() for heat_map in heat_maps]


def _extract_planes(array: np.ndarray, selection: SliceSelection) -> np.ndarray:
    """Returns an array of the shape (planes, rows, columns)."""
    displayed_axes = (selection.rows, selection.columns)
    slices = []
    for axis, start in enumerate(selection.index):
        if axis == selection.grid_axis:
            slices.append(slice(start, start + THUMBNAILS_PER_PAGE))
        elif axis in displayed_axes:
            slices.append(slice(None))
        else:
            slices.append(slice(start, start + 1))
    planes = np.moveaxis(to_host(array[tuple(slices)]), displayed_axes, (-2, -1))
    return planes.reshape(-1, array.shape[selection.rows], array.shape[selection.columns])


def _format_value_window(plane: np.ndarray, corner: Sequence[int]) -> list[list[str]]:
    first_row, first_column = corner
    row_count, column_count = VALUE_WINDOW_SHAPE
    window = plane[first_row : first_row + row_count, first_column : first_column + column_count]
    return [list(map(str, row)) for row in window]


def _downsample_planes(planes: np.ndarray, strides: tuple[int, int]) -> np.ndarray:
    """Each pixel has the most extreme value that it covers, so no outlier or NaN is skipped."""
    maxima = planes
    minima = planes
    for axis, stride in enumerate(strides, 1):
        if stride == 1:
            continue
        starts = np.arange(0, planes.shape[axis], stride)
        maxima = np.maximum.reduceat(maxima, starts, axis)
        minima = np.minimum.reduceat(minima, starts, axis)
    return np.where(-minima > maxima, minima, maxima)
