"""Changes to the reference's tensors that another correct runtime could also make."""

import math
from collections.abc import Sequence

import numpy as np

from graphlab.comparison import tolerances
from graphlab.comparison.backward_slices import get_machine_epsilon, has_constant_regions
from graphlab.model.arrays import cast_array, to_common_device
from graphlab.model.traits import OpTraits

_JITTER_PERIOD = 65_521
"""A prime, so that the pattern does not line up with the rows of a tensor."""
_MAX_EXACT_INTEGER = 2**16
"""A larger float may be an integer by chance, since few bits remain for its fraction."""
_TIE_BREAK_RANGE = 1024
"""The spacing to which integers are spread, so that equal ones can be ordered at random."""
_RANDOM_SUM_DIVISOR = 4
"""A sum of n unrelated terms has an error of about sqrt(n) over this, in ULPs."""
_EQUAL_SUM_DIVISOR = 16
"""A sum of n equal terms has an error of about n over this, in ULPs."""
_INTERPOLATION_DIVISOR = 4
"""A coordinate is rounded to a ULP of the image's size n, which gives n over this, in ULPs."""
_SHIFT_FLOOR_DIVISOR = 10
"""An element near zero is shifted as if it had the tensor's typical magnitude over this."""

_SORTING_FUNCTIONS = ("top_k", "sort", "argsort")
_TRANSCENDENTAL_FUNCTIONS = ("pow", "exp", "log", "sin", "cos", "rsqrt")
"""Runtimes round these differently even on constants, as in a positional encoding."""
_SPATIAL_NORM_FUNCTIONS = ("instance_norm", "group_norm", "batch_norm")


class RoundingPerturbation:
    """An `OpHook` that moves each float result by up to `PERTURBATION_ULPS`.

    With an even `seed`, the elements move independently. With an odd one, equal elements move
    together: a runtime rounds all pixels of a blank image alike, so their errors do not cancel.
    """

    def __init__(self, epsilon: float, seed: int) -> None:
        self._epsilon = epsilon
        self._rng = np.random.default_rng(seed)
        self._is_correlated = seed % 2 == 1
        self._jitter = self._rng.uniform(-1, 1, _JITTER_PERIOD).astype(np.float32)
        self.has_boundaries = False
        """Whether the run had an op that is discontinuous in its inputs."""

    def perturb_array(
        self, array: np.ndarray, ulps: float = tolerances.PERTURBATION_ULPS, floor: float = 0
    ) -> np.ndarray:
        """Move each element by up to `ulps` of the sum of its magnitude and `floor`."""
        if array.dtype.kind == "c":
            real_part = self.perturb_array(array.real, ulps)
            imaginary_part = self.perturb_array(array.imag, ulps)
            return (real_part + 1j * imaginary_part).astype(array.dtype)
        epsilon = max(self._epsilon, get_machine_epsilon(array.dtype))
        with np.errstate(all="ignore"):
            jitter = self._generate_jitter(array)
            magnitudes = np.abs(array) + floor if floor else array
            shifts = magnitudes * jitter * np.float32(ulps * epsilon)
            perturbed = cast_array(array + shifts, array.dtype)
            is_unchanged = ~np.isfinite(perturbed)
            if not floor:
                # Integers are counts, masks and sizes, which every runtime computes exactly.
                is_unchanged = is_unchanged | _is_multiple(array, 1)
        return np.where(is_unchanged, array, perturbed)

    def transform_input(self, traits: OpTraits, index: int, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind == "i":
            if traits.function in _SORTING_FUNCTIONS:
                self.has_boundaries = True
            return array
        if traits.is_discontinuous:
            self.has_boundaries = True
        is_norm_input = index == 0 and traits.function in _SPATIAL_NORM_FUNCTIONS
        if is_norm_input and array.ndim > 2 and has_constant_regions(array):
            # The mean is a sum over the spatial axes, whose error shifts every element.
            spatial_size = math.prod(array.shape[2:])
            return self.perturb_array(array, _estimate_sum_ulps(array, spatial_size))
        return array

    def transform_output(
        self, traits: OpTraits, inputs: Sequence[np.ndarray], array: np.ndarray, is_data: bool
    ) -> np.ndarray:
        if traits.is_exact or not array.size:
            return array
        # Arithmetic on shapes must stay exact, or a floor or a ceil would change a size.
        if not is_data and traits.function not in _TRANSCENDENTAL_FUNCTIONS:
            return array
        if traits.has_absolute_error:
            return self.perturb_array(array, floor=1)
        if traits.is_summation and inputs:
            term_count = inputs[0].size // array.size
            return self.perturb_array(array, _estimate_sum_ulps(inputs[0], term_count))
        if traits.is_interpolation:
            ulps = _estimate_interpolation_ulps(inputs)
            return self.perturb_array(array, ulps, floor=float(np.abs(array).mean()))
        if traits.function == "cumsum" and inputs:
            ulps = _estimate_sum_ulps(inputs[0], max(array.shape, default=1))
            return self.perturb_array(array, ulps, floor=float(np.abs(array).mean()))
        return self.perturb_array(array)

    def _generate_jitter(self, array: np.ndarray) -> np.ndarray:
        """Return a number between -1 and 1 for each element of `array`."""
        table = np.roll(self._jitter, self._rng.integers(_JITTER_PERIOD))
        table, _ = to_common_device(table, array)
        if self._is_correlated:
            bit_patterns = array.astype(np.float32).view(np.int32)
            return table.take(bit_patterns % _JITTER_PERIOD)
        return np.resize(table, array.shape)


class BoundaryPerturbation:
    """An `OpHook` that breaks ties, and moves values across a threshold within rounding of them.

    Runs 0 and 1 shift in opposite directions, so together they flip every such decision. Later
    pairs of runs shift by random amounts.
    """

    def __init__(self, epsilon: float, run_index: int) -> None:
        self._epsilon = epsilon
        self._run_index = run_index

    def transform_input(self, traits: OpTraits, index: int, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind == "i":
            is_sort_key = index == 0 and traits.function in _SORTING_FUNCTIONS
            return self._break_integer_ties(array) if is_sort_key else array
        is_thresholded = index == 0 and traits.has_threshold
        if not traits.is_order_sensitive and not is_thresholded:
            return array
        if array.dtype.kind == "c" or not array.size:
            return array
        direction = 1 if self._run_index % 2 else -1
        with np.errstate(all="ignore"):
            shifts = self._compute_boundary_widths(array)
            if traits.is_order_sensitive:
                shifts = shifts * self._generate_tie_pattern(array.shape)
            else:
                # The side on which an exact integer or half falls is semantics, and not rounding.
                shifts = np.where(_is_multiple(array, 0.5), 0, shifts)
            return cast_array(array + direction * shifts, array.dtype)

    def transform_output(
        self, traits: OpTraits, inputs: Sequence[np.ndarray], array: np.ndarray, is_data: bool
    ) -> np.ndarray:
        """Values within an approximation's absolute error are ties too, however small they are."""
        if not traits.has_absolute_error or array.dtype.kind == "c":
            return array
        pattern = np.random.default_rng(self._run_index).uniform(-1, 1, array.shape)
        return cast_array(array + pattern * tolerances.APPROXIMATION_ERROR, array.dtype)

    def _compute_boundary_widths(self, array: np.ndarray) -> np.ndarray:
        """Return the distance by which rounding may have moved each element of `array`."""
        epsilon = max(self._epsilon, get_machine_epsilon(array.dtype))
        relative_width = max(tolerances.BOUNDARY_WIDTH, tolerances.BOUNDARY_ULPS * epsilon)
        magnitudes = np.nan_to_num(np.abs(array.astype(np.float64)), posinf=0)
        typical_magnitude = np.median(magnitudes) or magnitudes.mean() or 1
        return relative_width * (magnitudes + typical_magnitude / _SHIFT_FLOOR_DIVISOR)

    def _generate_tie_pattern(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return a factor between -1 and 1 for each element. Both runs of a pair get the same."""
        pair_index = self._run_index // 2
        pattern = np.random.default_rng(pair_index).uniform(-1, 1, shape)
        if pair_index > 0:
            return pattern
        # In the first pair, every element moves by at least half of its width.
        return np.sign(pattern) * (1 + np.abs(pattern)) / 2

    def _break_integer_ties(self, array: np.ndarray) -> np.ndarray:
        """Spread the integers apart and add random offsets, which reorder only equal ones."""
        max_magnitude = np.iinfo(array.dtype).max // _TIE_BREAK_RANGE
        if array.size and np.abs(array).max() >= max_magnitude:
            return array
        rng = np.random.default_rng(self._run_index)
        offsets = rng.integers(_TIE_BREAK_RANGE, size=array.shape)
        return np.asarray(array.astype(np.int64) * _TIE_BREAK_RANGE + offsets, array.dtype)


def _is_multiple(array: np.ndarray, unit: float) -> np.ndarray:
    scaled = array if unit == 1 else array / unit
    return (np.rint(scaled) == scaled) & (np.abs(scaled) < _MAX_EXACT_INTEGER)


def _estimate_sum_ulps(terms: np.ndarray, term_count: int) -> float:
    """The errors of a running sum add up like a random walk, unless the terms are equal."""
    if has_constant_regions(terms):
        ulps = term_count / _EQUAL_SUM_DIVISOR
    else:
        ulps = math.sqrt(term_count) / _RANDOM_SUM_DIVISOR
    return max(ulps, tolerances.PERTURBATION_ULPS)


def _estimate_interpolation_ulps(inputs: Sequence[np.ndarray]) -> float:
    spatial_shape = inputs[0].shape[-2:] if inputs else ()
    image_size = max(spatial_shape, default=1)
    return max(image_size / _INTERPOLATION_DIVISOR, tolerances.PERTURBATION_ULPS)
