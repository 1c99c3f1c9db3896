"""The one comparison of end-to-end outputs, from which every status comes."""

import functools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from graphlab.comparison import metrics, tolerances
from graphlab.comparison.output_error import OutputError
from graphlab.comparison.output_messages import (
    describe_corrupted_slice,
    describe_misplaced_output,
    describe_output_error,
)
from graphlab.comparison.output_pairing import (
    MisplacedOutput,
    OutputPair,
    Outputs,
    find_misplaced_output,
    pair_outputs,
)
from graphlab.comparison.precision import Precision
from graphlab.comparison.rounding_noise import HookedRun, NoiseEstimator
from graphlab.comparison.tolerances import INCONCLUSIVE, LOSSY, MATCH, MISMATCH, SEVERITY, SKIPPED
from graphlab.execution.inputs import Feeds
from graphlab.model.types import is_float

_RMS_SAMPLE_SIZE = 4096
"""Enough elements for an order of magnitude."""
_MIN_FILL_MAGNITUDE = 1e30
"""A larger element is a mask's fill value, which says nothing about the others."""


class OutputMetrics(NamedTuple):
    """A row of `Diff.output_metrics`."""

    output: str | None
    reference_output: str | None
    rel_l2: float
    max_abs: float
    cosine: float
    max_slice_rel_l2: float
    status: str
    """Also "skipped", where these inputs leave the output undefined."""
    test_case: str
    reason: str | None
    is_tie_dependent: bool = False
    """Whether it was skipped because ties decide its shape or all elements. It is no column."""


class _Classification(NamedTuple):
    status: str
    reason: str | None = None
    is_tie_dependent: bool = False


_TIE_DEPENDENT = _Classification(
    SKIPPED,
    "ties, or values at a threshold, decide the shape or all elements of an output",
    is_tie_dependent=True,
)


@dataclass
class OutputComparator:
    """The settings that all test cases of one pair of models share."""

    precision: Precision
    output_tolerance: float
    shares_names: bool
    allows_layouts: bool
    allows_loss: bool = False
    """Whether the user's own tolerance for each op makes any finite error a loss."""
    has_narrow_runtime: bool = False
    """Whether a runtime computes in a narrow type, and its ops are checked for each larger loss."""
    absolute_tolerances: dict[str, float] = field(default_factory=dict)
    """By the name of the reference's output."""
    baseline_magnitudes: dict[str, float] = field(default_factory=dict)
    """The root mean square of each of the reference's outputs on the first inputs."""

    def record_magnitudes(self, expected: Outputs) -> None:
        for name, array in expected.arrays.items():
            if is_float(array.dtype):
                self.baseline_magnitudes[name] = _estimate_rms(array)


@dataclass
class OutputComparison:
    """The outputs of both sides on one set of inputs."""

    comparator: OutputComparator
    test_case: str
    feeds: Feeds
    actual: Outputs
    expected: Outputs
    run_reference: HookedRun
    is_variant: bool
    is_baseline: bool
    """Whether `expected` is what `run_reference` gives without a hook."""
    has_faulty_op: bool = False
    """Whether tensor matching has already found a fault. It saves runs that measure noise."""
    is_unstable: bool = False
    """Whether `rows` found an output that rounding alone moves too far to prove a match."""

    @functools.cached_property
    def pairs(self) -> list[OutputPair]:
        return pair_outputs(
            self.actual,
            self.expected,
            shares_names=self.comparator.shares_names,
            allows_layouts=self.comparator.allows_layouts,
        )

    @functools.cached_property
    def rows(self) -> list[OutputMetrics]:
        return [self._compare_pair(index) for index in range(len(self.pairs))]

    @property
    def status(self) -> str:
        return max((row.status for row in self.rows), key=SEVERITY.__getitem__, default=SKIPPED)

    @property
    def is_within_base_tolerance(self) -> bool:
        """Whether every output matches without a measurement of its noise."""
        for pair, error in zip(self.pairs, self._errors, strict=True):
            if error is None or not self._is_within_base_tolerance(pair, error):
                return False
        return True

    @property
    def has_discrete_or_undefined_output(self) -> bool:
        """Such an output may stay the same however wrong the tensors before it are."""
        is_discrete = any(error is not None and error.is_discrete for error in self._errors)
        return is_discrete or any(row.status == SKIPPED for row in self.rows)

    def is_structural(self, index: int) -> bool:
        """Return whether output `index` is missing, has another shape or holds another output."""
        pair = self.pairs[index]
        return pair.mismatch_message is not None or self._find_misplaced_output(pair) is not None

    def is_swapped(self, index: int) -> bool:
        """Return whether output `index` holds values that belong in another, which lacks them."""
        pair = self.pairs[index]
        if pair.name is None:
            return False
        misplaced_output = self._find_misplaced_output(pair)
        return misplaced_output is not None and not misplaced_output.is_duplicate

    def find_outputs_above_noise(self) -> list[int]:
        """Return the indices of the pairs whose error exceeds the noise, however small it is."""
        indices = []
        for index, (pair, error) in enumerate(zip(self.pairs, self._errors, strict=True)):
            if error is None or not error.is_finite:
                continue
            if self._noise.is_above_noise(str(pair.reference_name), error):
                indices.append(index)
        return indices

    @functools.cached_property
    def _noise(self) -> NoiseEstimator:
        baseline = self.expected if self.is_baseline else None
        epsilon = self.comparator.precision.noise_epsilon
        return NoiseEstimator(self.run_reference, self.feeds, epsilon, baseline, self.has_faulty_op)

    @functools.cached_property
    def _errors(self) -> list[OutputError | None]:
        """The error of each comparable pair. `rows` removes the elements that depend on ties."""
        return [self._measure_error(pair) for pair in self.pairs]

    @functools.cached_property
    def _has_expected_nan(self) -> bool:
        float_arrays = filter(metrics.is_float_array, self.expected.arrays.values())
        return any(np.isnan(array).any() for array in float_arrays)

    @functools.cached_property
    def _input_magnitude(self) -> float:
        float_arrays = filter(metrics.is_float_array, self.feeds.values())
        return max([1, *map(_estimate_rms, float_arrays)])

    def _measure_error(self, pair: OutputPair) -> OutputError | None:
        if pair.mismatch_message:
            return None
        return OutputError(pair.actual, pair.expected, self._find_undefined_elements(pair))

    def _find_undefined_elements(self, pair: OutputPair) -> np.ndarray | None:
        """A variant may lie outside the reference's domain. What follows a NaN is undefined."""
        if not self.is_variant:
            return None
        if is_float(pair.expected.dtype):
            return np.isnan(pair.expected) | np.isposinf(pair.expected)
        return np.full(pair.expected.shape, self._has_expected_nan)

    def _compare_pair(self, index: int) -> OutputMetrics:
        pair = self.pairs[index]
        error = self._errors[index]
        if error is None:
            classification = self._classify_incomparable_pair(pair)
        else:
            classification, error = self._classify_error(pair, error)
            self._errors[index] = error
        reason = classification.reason
        if classification.status == MISMATCH and pair.name is not None:
            if misplaced_output := self._find_misplaced_output(pair):
                reason = describe_misplaced_output(pair, misplaced_output, self.expected)
        if error is not None:
            errors = error.errors
            measures = (errors.rel_l2, errors.max_abs, errors.cosine, error.max_slice_rel_l2)
        elif classification.status == MISMATCH:
            measures = (math.inf, math.inf, math.nan, math.inf)
        else:
            measures = (math.nan, math.nan, math.nan, math.nan)
        reference_key = None
        if pair.reference_name is not None:
            reference_key = self.expected.get_key(pair.reference_name)
        return OutputMetrics(
            pair.name,
            reference_key,
            *measures,
            status=classification.status,
            test_case=self.test_case,
            reason=reason,
            is_tie_dependent=classification.is_tie_dependent,
        )

    def _classify_incomparable_pair(self, pair: OutputPair) -> _Classification:
        if pair.reference_name is None:
            is_extra_sequence_item = self.actual.sources[str(pair.name)] != pair.name
            is_duplicate = not self.is_variant and self._find_misplaced_output(pair) is not None
            status = MISMATCH if is_extra_sequence_item or is_duplicate else INCONCLUSIVE
            return _Classification(status, pair.mismatch_message)
        has_same_rank = pair.name is not None and pair.actual.ndim == pair.expected.ndim
        if has_same_rank and self._noise.has_unstable_shape(pair.reference_name):
            return _TIE_DEPENDENT
        return _Classification(MISMATCH, pair.mismatch_message)

    def _classify_error(
        self, pair: OutputPair, error: OutputError
    ) -> tuple[_Classification, OutputError]:
        """Return the classification, and the error of the elements that depend on no tie."""
        if self._is_within_base_tolerance(pair, error):
            return self._classify_equal_pair(pair), error
        comparator = self.comparator
        if (comparator.precision.is_quantized or comparator.has_narrow_runtime) and error.is_finite:
            return self._classify_loss(pair, error), error
        if self._is_within_noise(pair, error):
            return self._classify_noise(pair, error), error
        for unstable_mask in self._noise.find_unstable_masks(str(pair.reference_name)):
            if unstable_mask.shape != pair.expected.shape:
                break
            if unstable_mask.all():
                return _TIE_DEPENDENT, error
            error = OutputError(error.actual, error.expected, unstable_mask)
            if self._is_within_base_tolerance(pair, error) or self._is_within_noise(pair, error):
                return self._classify_noise(pair, error), error
        if self.comparator.allows_loss and error.is_finite:
            return _Classification(LOSSY), error
        return _Classification(MISMATCH, describe_output_error(pair, error)), error

    def _classify_equal_pair(self, pair: OutputPair) -> _Classification:
        if self._has_defined_element(pair.expected):
            return _Classification(MATCH)
        reason = f"the reference gives no finite value in output {pair.name!r}"
        return _Classification(SKIPPED, reason)

    def _classify_noise(self, pair: OutputPair, error: OutputError) -> _Classification:
        """Classify an `error` that the noise explains."""
        if self.comparator.precision.is_lossy:
            return self._classify_loss(pair, error)
        rel_l2 = error.errors.rel_l2
        max_residue = tolerances.CANCELLATION_ERROR * self._input_magnitude
        is_cancellation = error.errors.max_abs <= max_residue
        if rel_l2 > tolerances.MAX_NOISE_ERROR and not is_cancellation:
            self.is_unstable = True
            return _Classification(
                INCONCLUSIVE,
                f"rounding alone moves output {pair.name!r} as far as its error of {rel_l2:.2g}",
            )
        return _Classification(MATCH)

    def _classify_loss(self, pair: OutputPair, error: OutputError) -> _Classification:
        output_tolerance = self.comparator.output_tolerance
        if not self.is_variant and error.errors.rel_l2 <= output_tolerance:
            if corrupted_slice := error.find_corrupted_slice(output_tolerance):
                return _Classification(MISMATCH, describe_corrupted_slice(pair, corrupted_slice))
        return _Classification(LOSSY)

    def _has_defined_element(self, expected: np.ndarray) -> bool:
        if is_float(expected.dtype):
            return bool(np.isfinite(expected).any())
        may_derive_from_nan = self.is_variant and self._has_expected_nan
        return expected.size > 0 and not may_derive_from_nan

    def _compute_absolute_tolerance(self, pair: OutputPair) -> float:
        name = str(pair.reference_name)
        tolerance = self.comparator.absolute_tolerances.get(name, 0)
        if is_float(pair.expected.dtype) and not pair.expected.any():
            # The terms cancel exactly in the reference, and need not in another order.
            usual_magnitude = self._input_magnitude
        elif self.is_variant:
            # A variant may shrink an output, but not the rounding errors of the sums in it.
            usual_magnitude = min(self.comparator.baseline_magnitudes.get(name, 0), 1)
        else:
            return tolerance
        residue = tolerances.CANCELLATION_ULPS * tolerances.FLOAT32_EPSILON * usual_magnitude
        return max(tolerance, residue)

    def _is_within_base_tolerance(self, pair: OutputPair, error: OutputError) -> bool:
        absolute_tolerance = self._compute_absolute_tolerance(pair)
        return error.compute_tolerance_ratio(absolute_tolerance=absolute_tolerance) <= 1

    def _is_within_noise(self, pair: OutputPair, error: OutputError) -> bool:
        absolute_tolerance = self._compute_absolute_tolerance(pair)
        return self._noise.is_within_noise(str(pair.reference_name), error, absolute_tolerance)

    def _find_misplaced_output(self, pair: OutputPair) -> MisplacedOutput | None:
        other_pairs = [other_pair for other_pair in self.pairs if other_pair is not pair]
        return find_misplaced_output(self.actual.arrays[str(pair.name)], other_pairs)


def _estimate_rms(array: np.ndarray) -> float:
    """Return the root mean square of a sample of `array`, without masks' fill values."""
    odd_stride = (array.size // _RMS_SAMPLE_SIZE) | 1  # an even one may line up with the rows
    magnitudes = np.abs(array.ravel()[::odd_stride].astype(np.complex128))
    magnitudes = magnitudes[magnitudes < _MIN_FILL_MAGNITUDE]
    return math.sqrt(float(np.mean(np.square(magnitudes)))) if magnitudes.size else 0.0
