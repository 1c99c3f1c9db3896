"""How one tensor differs from another. A relation must explain the whole difference."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np

from graphlab.comparison.causes import CauseKind
from graphlab.model.types import is_float
from graphlab.root_causes.distances import is_within_distance, measure_distance
from graphlab.root_causes.expressions import Expression, call
from graphlab.root_causes.permutations import describe_channel_order, solve_channel_order
from graphlab.root_causes.primitives import apply_formula
from graphlab.root_causes.statements import MAX_QUOTED_ELEMENTS, format_value

_MIN_TOLERANCE = 2e-6
_MIN_ERROR_REDUCTION = 20
"""The residual of a relation must be small beside the error that it explains."""
_FITTED_ELEMENT_COUNT = 2**14
_FITTED_CHANNEL_SIZE = 64
_ELEMENT_MARGIN = 30
"""The error of one element may exceed that of the whole tensor by this factor."""
_MAX_PERMUTED_RANK = 4
_MIN_ELEMENTS_PER_PARAMETER = 2
_NARROW_DTYPES = (np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn)
_MAX_ROUNDING_ERROR = 0.2
"""Rounding to four bits loses less."""
_STEP_MARGIN = 1.01


class Relation(NamedTuple):
    predicate: str
    """What is wrong with the actual tensor, such as "is scaled by 2"."""
    correction: Callable[[Expression], Expression] | None = None
    """Maps the actual tensor to the expected one. None if information is lost."""
    kind: CauseKind = CauseKind.LOGIC
    free_parameter_count: int = 0


class TensorPair:
    """Two tensors of one shape that differ by more than the relative `tolerance`."""

    def __init__(self, actual: np.ndarray, expected: np.ndarray, tolerance: float = 0) -> None:
        working_dtype = np.float32 if is_float(actual.dtype) else np.float64
        self.actual = np.asarray(actual, working_dtype)
        self.expected = np.asarray(expected, working_dtype).reshape(actual.shape)
        error = measure_distance(self.actual, self.expected)
        self.max_error = min(max(tolerance, _MIN_TOLERANCE), error / _MIN_ERROR_REDUCTION)
        self._axes = [axis for axis, size in enumerate(actual.shape) if size > 1]

    def find_relation(self) -> Relation | None:
        """Return the simplest relation that holds."""
        if loss := self._find_lost_values():
            return loss
        for relation in itertools.chain(
            self._generate_uniform_relations(),
            self._generate_axis_relations(),
            self._generate_channel_relations(),
        ):
            assert relation.correction is not None
            max_count = self.actual.size / _MIN_ELEMENTS_PER_PARAMETER
            if relation.free_parameter_count > max_count:
                continue
            if self.is_close(apply_formula(relation.correction, self.actual), self.expected):
                return relation
        return self._find_other_layout() or self._find_rounding()

    def is_close(self, first: np.ndarray, second: np.ndarray) -> bool:
        return first.shape == second.shape and is_within_distance(first, second, self.max_error)

    def _find_lost_values(self) -> Relation | None:
        first_element = self.actual.flat[0]
        if self.actual.size == 1 or first_element not in (0, 1):
            return None
        if np.any(self.actual != first_element) or np.ptp(self.expected) == 0:
            return None
        return Relation(f"is all {'ones' if first_element else 'zeros'}")

    def _generate_uniform_relations(self) -> Iterator[Relation]:
        stride = max(self.actual.size // _FITTED_ELEMENT_COUNT, 1) | 1  # odd, to meet all columns
        actual, expected = (
            array.flat[::stride].astype(float)[np.newaxis] for array in (self.actual, self.expected)
        )
        for factors, offsets in _generate_affine_fits(actual, expected):
            yield _make_affine_relation(
                _reshape_coefficients(factors, ()), _reshape_coefficients(offsets, ()), ""
            )

    def _generate_axis_relations(self) -> Iterator[Relation]:
        shape = self.actual.shape
        for first_axis, second_axis in itertools.combinations(self._axes, 2):
            if shape[first_axis] == shape[second_axis]:
                yield _make_transposition(len(shape), first_axis, second_axis)
        for axis in self._axes[-2:] if len(shape) > 2 else ():
            yield _make_flip(f"axis {axis}", [axis])
        if len(shape) > 3:
            yield _make_flip("both spatial axes", [-2, -1])

    def _generate_channel_relations(self) -> Iterator[Relation]:
        for axis in self._axes:
            if self._has_same_channels(axis):
                sources = solve_channel_order(self.actual, self.expected, axis)
                if sources is not None:
                    yield _make_reordering(sources, axis)
        for axis in self._axes:
            actual, expected = (
                _sample_channels(item, axis) for item in (self.actual, self.expected)
            )
            unit_axes = (1,) * (self.actual.ndim - 1 - axis)
            for fit in _generate_affine_fits(actual, expected):
                if self.is_close(_apply_affine_fit(actual, *fit), expected):
                    factors, offsets = (
                        _reshape_coefficients(item, (-1, *unit_axes)) for item in fit
                    )
                    scope = _describe_changed_channels(actual, expected, axis, self.max_error)
                    yield _make_affine_relation(factors, offsets, scope)

    def _has_same_channels(self, axis: int) -> bool:
        """Whether each expected element of one line along `axis` is among the actual ones."""
        index = [size // 2 for size in self.actual.shape]
        line = (*index[:axis], slice(None), *index[axis + 1 :])
        actual, expected = np.sort(self.actual[line]), self.expected[line]
        margin = _ELEMENT_MARGIN * self.max_error * np.abs(expected).max()
        first_indices = np.searchsorted(actual, expected - margin, "left")
        return bool(np.all(np.searchsorted(actual, expected + margin, "right") > first_indices))

    def _find_other_layout(self) -> Relation | None:
        """The memory of one tensor is that of the other with its axes in another order."""
        for axes, array in generate_misread_arrays(self.actual):
            if self.is_close(array, self.expected):
                predicate = "is transposed" if len(axes) == 2 else f"has its axes as {axes}"
                return Relation(f"{predicate}, in the shape of the original", kind=CauseKind.LAYOUT)
        return None

    def _find_rounding(self) -> Relation | None:
        actual, expected = self.actual, self.expected
        for dtype in _NARROW_DTYPES:
            if self.is_close(actual, expected.astype(dtype).astype(expected.dtype)):
                return Relation(f"is rounded to {np.dtype(dtype).name}", kind=CauseKind.PRECISION)
        if measure_distance(actual, expected) > _MAX_ROUNDING_ERROR:
            return None
        if step := _find_rounding_step(actual, expected):
            return Relation(f"is rounded to multiples of {step:.3g}", kind=CauseKind.PRECISION)
        for axis in self._axes[:2] if len(self._axes) > 1 else ():
            if _find_rounding_step(np.take(actual, 0, axis), np.take(expected, 0, axis)):
                predicate = f"is rounded, with a step for each channel along axis {axis}"
                return Relation(predicate, kind=CauseKind.PRECISION)
        return None


def _find_rounding_step(actual: np.ndarray, expected: np.ndarray) -> float | None:
    """Return the step of a grid to which `expected` was rounded or truncated, if there is one."""
    levels = np.unique(actual)
    if not 1 < len(levels) < len(np.unique(expected)):
        return None
    step = float(np.diff(levels).min())
    return step if np.abs(actual - expected).max() <= _STEP_MARGIN * step else None


def generate_misread_arrays(array: np.ndarray) -> Iterator[tuple[list[int], np.ndarray]]:
    """Yield each other axis order, with `array` as if it were written or read in that order."""
    squeezed_array = array.squeeze()
    if squeezed_array.ndim > _MAX_PERMUTED_RANK:
        return
    original_axes = [axis for axis, size in enumerate(array.shape) if size > 1]
    _identity, *permutations = itertools.permutations(range(squeezed_array.ndim))
    for permutation in permutations:
        axes = [original_axes[axis] for axis in permutation]
        permuted_shape = [squeezed_array.shape[axis] for axis in permutation]
        inverse_permutation = np.argsort(permutation).tolist()
        read_array = squeezed_array.reshape(permuted_shape).transpose(inverse_permutation)
        yield axes, read_array.reshape(array.shape)
        if permuted_shape != list(squeezed_array.shape):
            yield axes, squeezed_array.transpose(permutation).reshape(array.shape)


type _Coefficients = np.ndarray | None


def _generate_affine_fits(
    actual: np.ndarray, expected: np.ndarray
) -> Iterator[tuple[_Coefficients, _Coefficients]]:
    """Yield columns of factors and offsets for `expected = actual * factors + offsets`."""

    def fit_slopes(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        slopes = np.sum(x * y, 1, keepdims=True) / np.sum(x * x, 1, keepdims=True)
        return np.where(np.isfinite(slopes), slopes, 1)

    actual_means = actual.mean(1, keepdims=True)
    expected_means = expected.mean(1, keepdims=True)
    yield fit_slopes(actual, expected), None
    yield None, expected_means - actual_means
    factors = fit_slopes(actual - actual_means, expected - expected_means)
    yield factors, expected_means - factors * actual_means


def _apply_affine_fit[T: (Expression, np.ndarray)](
    x: T, factors: _Coefficients, offsets: _Coefficients
) -> T:
    scaled = x if factors is None else x * factors
    return scaled if offsets is None else scaled + offsets


def _make_affine_relation(factors: _Coefficients, offsets: _Coefficients, scope: str) -> Relation:
    """The predicate has the inverse of the correction, which is what happened to the tensor."""
    phrases = []
    if factors is not None:
        phrases.append(f"scaled by {_describe_coefficients(1 / factors, 'a factor')}")
    if offsets is not None:
        shifts = -offsets if factors is None else -offsets / factors
        phrases.append(f"offset by {_describe_coefficients(shifts, 'a constant')}")
    return Relation(
        f"is {' and '.join(phrases)}{scope}",
        lambda x: _apply_affine_fit(x, factors, offsets),
        free_parameter_count=sum(item.size for item in (factors, offsets) if item is not None),
    )


def _describe_changed_channels(
    actual: np.ndarray, expected: np.ndarray, axis: int, max_error: float
) -> str:
    errors = np.linalg.norm(actual - expected, axis=1)
    channels = np.flatnonzero(errors > max_error * np.linalg.norm(expected, axis=1))
    if len(channels) > len(errors) // 2:
        return f" per channel along axis {axis}"
    return f" in {describe_channels(channels, len(errors), axis)}"


def describe_channels(channels: np.ndarray, channel_count: int, axis: int) -> str:
    indices = format_value(channels.tolist()).strip("[]")
    return f"{len(channels)} of {channel_count} channels along axis {axis}: {indices}"


def _describe_coefficients(coefficients: np.ndarray, noun: str) -> str:
    if coefficients.size > MAX_QUOTED_ELEMENTS:
        return noun
    return format_value(np.array([float(f"{number:.5g}") for number in coefficients.ravel()]))


def _reshape_coefficients(coefficients: _Coefficients, shape: tuple[int, ...]) -> _Coefficients:
    return None if coefficients is None else coefficients.reshape(shape)


def _sample_channels(array: np.ndarray, axis: int) -> np.ndarray:
    """Return a float64 matrix with some elements of each index along `axis`."""
    channels = np.moveaxis(array, axis, 0)
    element_count = channels[0].size
    indices = np.unique(np.linspace(0, element_count - 1, _FITTED_CHANNEL_SIZE).astype(int))
    if channels.ndim == 1:
        return channels[:, np.newaxis].astype(float)
    return channels[:, *np.unravel_index(indices, channels.shape[1:])].astype(float)


def _make_transposition(rank: int, first_axis: int, second_axis: int) -> Relation:
    permutation = list(range(rank))
    permutation[first_axis], permutation[second_axis] = second_axis, first_axis
    return Relation(
        f"is transposed (axes {first_axis} and {second_axis} swapped)",
        lambda x: call("transpose", x, perm=permutation),
        CauseKind.LAYOUT,
    )


def _make_flip(label: str, axes: list[int]) -> Relation:
    def flip_axes(x: Expression) -> Expression:
        for axis in axes:
            x = call("flip", x, axis=axis)
        return x

    return Relation(f"is flipped along {label}", flip_axes, CauseKind.LAYOUT)


def _make_reordering(sources: np.ndarray, axis: int) -> Relation:
    predicate = describe_channel_order(sources, axis)
    return Relation(predicate, lambda x: x.gather(sources, axis), CauseKind.LAYOUT)
