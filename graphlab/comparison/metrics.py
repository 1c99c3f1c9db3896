"""Measures of the difference between two tensors."""

import math
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from graphlab.model.arrays import DeviceArray, choose_chunk_size, is_array, to_common_device
from graphlab.model.types import is_float

MASK_FILL_THRESHOLD = -9000
"""Attention masks add -10,000 or less. In a norm, such values would hide every real error."""
_MASK_FILL_TOLERANCE = 1e-6
"""Two fill values are equal within this relative error, a few ULPs of float32."""
_LOWEST_FILL_THRESHOLD = -1e30
"""Anything lower stands for minus infinity, for which each dtype has its own lowest value."""

_CHUNK_SIZE = 2**13
"""A chunk stays in the CPU's cache, and BLAS takes its dot product without starting threads."""
_PREFIX_SIZE = 64
"""Unequal tensors mostly differ in this many first elements, which saves a full comparison."""
_INFORMATIVE_SAMPLE_SIZE = 61
"""A prime, so that the sample's stride does not line up with the rows of a tensor."""
_HASH_RANGE = 2**52
"""float64 holds every integer in this range exactly."""


class ErrorMetrics(NamedTuple):
    max_abs: float
    mean_abs: float
    rel_l2: float
    cosine: float
    sqnr_db: float
    worst_index: tuple[int, ...] | None
    rms: float
    """The root mean square of the difference."""

    def to_table_columns(self) -> dict[str, Any]:
        """Return the metrics that `Diff.table` shows, by column name."""
        columns = self._asdict()
        del columns["rms"]
        return columns


EXACT_METRICS = ErrorMetrics(0.0, 0.0, 0.0, 1.0, math.inf, None, 0.0)
INCOMPARABLE_METRICS = ErrorMetrics(
    math.inf, math.inf, math.inf, math.nan, -math.inf, None, math.inf
)


def is_float_array(data: object) -> TypeGuard[np.ndarray]:
    return is_array(data) and is_float(data.dtype)


def to_array(data: Any) -> np.ndarray | None:
    """Return a tensor or None unchanged, and a sequence or a map as its concatenated items."""
    if is_array(data) or data is None:
        return data
    items = data.values() if isinstance(data, dict) else data
    flat_arrays = []
    for item in items:
        array: Any = to_array(item) if isinstance(item, dict | list) else item
        flat_arrays.append(np.ravel(array))
    return np.concatenate(flat_arrays) if flat_arrays else np.zeros(0)


def to_real_pairs(array: np.ndarray) -> np.ndarray:
    """Return a complex `array` with its two parts on a last axis, and any other unchanged."""
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def to_flat_float64(array: np.ndarray) -> np.ndarray:
    """Flatten `array` to float64. A complex number becomes two, and a string becomes its hash."""
    if array.dtype.kind in "OUS":
        return np.array([hash(str(item)) % _HASH_RANGE for item in array.flat], np.float64)
    if array.dtype.kind == "c":
        return array.astype(np.complex128).ravel().view(np.float64)
    return array.astype(np.float64).ravel()


def measure_errors(actual: np.ndarray, expected: np.ndarray) -> ErrorMetrics:
    """Compare two arrays in flat order. A NaN or Inf on one side only is an infinite error."""
    if actual.size != expected.size:
        return INCOMPARABLE_METRICS
    flat_actual, flat_expected = to_common_device(actual.reshape(-1), expected.reshape(-1))
    if _is_identical(flat_actual, flat_expected):
        return EXACT_METRICS
    accumulator = _ErrorAccumulator()
    chunk_size = choose_chunk_size(flat_actual, _CHUNK_SIZE)
    with np.errstate(all="ignore"):
        for start in range(0, actual.size, chunk_size):
            stop = start + chunk_size
            accumulator.add_chunk(flat_actual[start:stop], flat_expected[start:stop], start)
            if not math.isfinite(accumulator.max_error):
                break
    return accumulator.compute_metrics(actual.shape)


def _is_identical(flat_actual: np.ndarray, flat_expected: np.ndarray) -> bool:
    if not isinstance(flat_actual, DeviceArray):  # on a GPU, the prefix costs as much as the whole
        if not np.array_equal(flat_actual[:_PREFIX_SIZE], flat_expected[:_PREFIX_SIZE]):
            return False
    return np.array_equal(flat_actual, flat_expected)


class _ErrorAccumulator:
    """The sums from which `ErrorMetrics` follow, in float64."""

    __slots__ = (
        "_actual_square_sum",
        "_dot_product",
        "_error_square_sum",
        "_error_sum",
        "_expected_square_sum",
        "_max_error_index",
        "max_error",
    )

    def __init__(self) -> None:
        self.max_error = 0.0
        self._max_error_index = 0
        self._error_sum = 0.0
        self._error_square_sum = 0.0
        self._actual_square_sum = 0.0
        self._expected_square_sum = 0.0
        self._dot_product = 0.0

    def add_chunk(self, actual_chunk: np.ndarray, expected_chunk: np.ndarray, start: int) -> None:
        """Add the elements from the flat index `start` on."""
        actual, expected = zero_matching_extremes(
            to_flat_float64(actual_chunk), to_flat_float64(expected_chunk)
        )
        errors = np.abs(actual - expected)
        if actual_chunk.dtype.kind in "iu" and expected_chunk.dtype.kind in "iu":
            # float64 cannot tell large integers apart.
            errors = np.maximum(errors, actual_chunk != expected_chunk)
        index = int(errors.argmax())
        chunk_max_error = float(errors[index])
        if chunk_max_error > self.max_error or math.isnan(chunk_max_error):
            self.max_error = chunk_max_error
            # A complex element has two errors.
            self._max_error_index = start + index * len(actual_chunk) // len(errors)
        self._error_sum += float(errors.sum())
        self._error_square_sum += float(errors.dot(errors))
        self._actual_square_sum += float(actual.dot(actual))
        self._expected_square_sum += float(expected.dot(expected))
        self._dot_product += float(actual.dot(expected))

    def compute_metrics(self, shape: tuple[int, ...]) -> ErrorMetrics:
        if not self.max_error:
            return EXACT_METRICS
        worst_index = tuple(map(int, np.unravel_index(self._max_error_index, shape)))
        if not math.isfinite(self.max_error):
            return INCOMPARABLE_METRICS._replace(worst_index=worst_index)
        rel_l2 = math.inf
        if self._expected_square_sum:
            rel_l2 = math.sqrt(self._error_square_sum / self._expected_square_sum)
        norm_product = math.sqrt(self._actual_square_sum) * math.sqrt(self._expected_square_sum)
        element_count = math.prod(shape)
        return ErrorMetrics(
            max_abs=self.max_error,
            mean_abs=self._error_sum / element_count,
            rel_l2=rel_l2,
            cosine=self._dot_product / norm_product if norm_product else math.nan,
            sqnr_db=-20 * math.log10(rel_l2) if rel_l2 else math.inf,
            worst_index=worst_index,
            rms=math.sqrt(self._error_square_sum / element_count),
        )


def zero_matching_extremes(
    actual: np.ndarray, expected: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return both arrays with 0 where both hold NaN, the same infinity or a mask's fill value."""
    if not expected.size:
        return actual, expected
    if expected.min() > MASK_FILL_THRESHOLD and expected.max() < math.inf:
        return actual, expected
    is_fill = (expected <= MASK_FILL_THRESHOLD) & np.isfinite(expected)
    is_same_fill = is_fill & (np.abs(actual - expected) <= -_MASK_FILL_TOLERANCE * expected)
    is_both_lowest = (actual < _LOWEST_FILL_THRESHOLD) & (expected < _LOWEST_FILL_THRESHOLD)
    is_both_nan = np.isnan(actual) & np.isnan(expected)
    is_same_infinity = np.isinf(expected) & (actual == expected)
    is_matching = is_same_fill | is_both_lowest | is_both_nan | is_same_infinity
    return np.where(is_matching, 0, actual), np.where(is_matching, 0, expected)


def compute_distances(sample: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return the relative L2 distance from `sample` to each row of `candidates`."""
    with np.errstate(all="ignore"):
        actual, expected = zero_matching_extremes(sample, candidates)
        error_norms = np.linalg.norm(actual - expected, axis=1)
        expected_norms = np.linalg.norm(expected, axis=1)
        distances = np.where(error_norms == 0, 0, error_norms / expected_norms)
        return np.nan_to_num(distances, nan=math.inf, posinf=math.inf)


def is_informative(array: np.ndarray) -> bool:
    """Return whether `array` has fractions, and so cannot match by chance as shapes or masks do."""
    if not is_float(array.dtype) or not array.size:
        return False
    stride = max(1, array.size // _INFORMATIVE_SAMPLE_SIZE)
    sample = to_flat_float64(array.flat[::stride])
    return bool(np.any(np.isfinite(sample) & (sample != np.round(sample))))
