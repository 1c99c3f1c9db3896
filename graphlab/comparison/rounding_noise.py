"""Measure how far a correct output may deviate, by rerunning the reference with perturbations."""

import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from graphlab.comparison import metrics, tolerances
from graphlab.comparison.output_error import OutputError
from graphlab.comparison.output_pairing import Outputs
from graphlab.comparison.perturbation import BoundaryPerturbation, RoundingPerturbation
from graphlab.errors import GraphlabError
from graphlab.execution.inputs import Feeds
from graphlab.model.arrays import cast_array
from graphlab.model.op_hooks import OpHook
from graphlab.model.types import is_float

type HookedRun = Callable[[Feeds, OpHook | None], Outputs]


class NoiseEstimator:
    """Runs the reference on demand. All outputs of one test case share those runs."""

    def __init__(
        self,
        run_reference: HookedRun,
        feeds: Feeds,
        epsilon: float,
        baseline: Outputs | None = None,
        has_faulty_op: bool = False,
    ) -> None:
        """`baseline` is the result of `run_reference` without a hook, if the caller has it."""
        self._has_faulty_op = has_faulty_op
        self._run_reference = run_reference
        self._feeds = feeds
        self._epsilon = epsilon
        self._provided_baseline = baseline
        self._square_sums: dict[str, np.ndarray] = {}
        self._run_count = 0
        self._has_boundaries = False
        self._boundary_runs: list[Outputs] = []

    def is_within_noise(self, name: str, error: OutputError, absolute_tolerance: float) -> bool:
        """Return whether the `error` of output `name` is within the margins of its noise."""
        if error.is_discrete or not error.groupings:
            return False
        if not self._run_count:
            self._add_noise_run()
        while True:
            variance = self._compute_variance(name, error)
            if error.compute_tolerance_ratio(variance, absolute_tolerance) <= 1:
                return True
            if self._run_count >= tolerances.MAX_NOISE_RUNS:
                return False
            if self._is_far_above_noise(error, variance, absolute_tolerance):
                return False
            self._add_noise_run()

    def is_above_noise(self, name: str, error: OutputError) -> bool:
        """Return whether the `error` of output `name` exceeds its noise, however small it is."""
        if error.is_exact or error.is_discrete:
            return False
        while self._run_count <= tolerances.MIN_NOISE_RUNS:
            self._add_noise_run()
        variance = self._compute_variance(name, error)
        return error.compute_tolerance_ratio(variance, limit=tolerances.FAULTY_OP_TOLERANCE) > 1

    def find_unstable_masks(self, name: str) -> Iterator[np.ndarray]:
        """Yield masks of the elements of output `name` that depend on a tie or a threshold.

        Each mask includes one more pair of runs than the one before.
        """
        baseline = self._baseline.arrays.get(name)
        if baseline is None:
            return
        unstable_mask = np.zeros(baseline.shape, bool)
        for run_count, outputs in enumerate(self._generate_boundary_runs(), start=1):
            unstable_mask = unstable_mask | self._find_jumps(outputs.arrays.get(name), baseline)
            if not unstable_mask.any():
                if run_count >= tolerances.MIN_BOUNDARY_RUNS:
                    return
            elif run_count % 2 == 0:
                yield unstable_mask

    def has_unstable_shape(self, name: str) -> bool:
        """Return whether the shape of output `name` depends on a tie or a threshold."""
        baseline = self._baseline.arrays.get(name)
        if baseline is None:
            return False
        runs = itertools.islice(self._generate_boundary_runs(), tolerances.MIN_BOUNDARY_RUNS)
        for outputs in runs:
            perturbed = outputs.arrays.get(name)
            if perturbed is None or perturbed.shape != baseline.shape:
                return True
        return False

    def _is_far_above_noise(
        self, error: OutputError, variance: np.ndarray | None, absolute_tolerance: float
    ) -> bool:
        """Test only the output as a whole: a few runs may leave one element unchanged by chance."""
        if self._run_count < tolerances.MIN_NOISE_RUNS:
            return False
        if self._run_count * error.expected.size < tolerances.MIN_NOISE_SAMPLES:
            return False
        ratio = error.compute_tolerance_ratio(
            variance, absolute_tolerance, limit=tolerances.OUTPUT_TOLERANCE
        )
        if self._has_faulty_op:
            return ratio > tolerances.MAX_FAULTY_TOLERANCE_RATIO
        return ratio > tolerances.MAX_TOLERANCE_RATIO

    @functools.cached_property
    def _baseline(self) -> Outputs:
        if self._provided_baseline is not None:
            return self._provided_baseline
        return self._try_run_reference(self._feeds, None) or Outputs({})

    def _generate_boundary_runs(self) -> Iterator[Outputs]:
        if not self._run_count:
            self._add_noise_run()  # it shows whether there is a discontinuous op
        if not self._has_boundaries:
            return
        for index in range(tolerances.MAX_BOUNDARY_RUNS):
            if index == len(self._boundary_runs):
                hook = BoundaryPerturbation(self._epsilon, index)
                outputs = self._try_run_reference(self._feeds, hook)
                self._boundary_runs.append(outputs or self._baseline)
            yield self._boundary_runs[index]

    def _try_run_reference(self, feeds: Feeds, hook: OpHook | None) -> Outputs | None:
        """Return None if the run fails. It then shows no noise, which cannot cause a match."""
        try:
            return self._run_reference(feeds, hook)
        except GraphlabError:
            return None

    def _add_noise_run(self) -> None:
        hook = RoundingPerturbation(self._epsilon, seed=self._run_count)
        self._run_count += 1
        perturbed_feeds = {
            name: hook.perturb_array(data) if _has_float_elements(data) else data
            for name, data in self._feeds.items()
        }
        outputs = self._try_run_reference(perturbed_feeds, hook)
        if outputs is not None:
            self._accumulate_deviations(outputs)
        if hook.has_boundaries:
            self._has_boundaries = True

    def _accumulate_deviations(self, outputs: Outputs) -> None:
        for name, baseline in self._baseline.arrays.items():
            perturbed = outputs.arrays.get(name)
            if perturbed is None or perturbed.shape != baseline.shape:
                continue
            if not _has_float_elements(baseline):
                continue
            with np.errstate(all="ignore"):
                difference = perturbed.astype(np.float64) - baseline
                deviation = np.nan_to_num(difference, posinf=0, neginf=0)
            self._square_sums[name] = self._square_sums.get(name, 0) + np.square(deviation)

    def _compute_variance(self, name: str, error: OutputError) -> np.ndarray | None:
        """Return each element's noise variance, in units of `error.normalization_scale` squared."""
        square_sums = self._square_sums.get(name)
        if square_sums is None or square_sums.shape != error.expected.shape:
            return None
        return square_sums / (self._run_count * error.normalization_scale**2)

    def _find_jumps(self, perturbed: np.ndarray | None, baseline: np.ndarray) -> np.ndarray:
        """Return a mask of the elements that changed by more than a continuous op explains."""
        if perturbed is None or perturbed.shape != baseline.shape:
            return np.ones(baseline.shape, bool)
        if not is_float(baseline.dtype):
            return np.asarray(perturbed != baseline)
        boundary_width = max(tolerances.BOUNDARY_WIDTH, self._epsilon)
        threshold = min(tolerances.JUMP_FACTOR * boundary_width, tolerances.MAX_JUMP_THRESHOLD)
        baseline = baseline.astype(np.float64)
        with np.errstate(all="ignore"):
            changes = np.abs(perturbed.astype(np.float64) - baseline)
            magnitudes = np.nan_to_num(np.abs(baseline), posinf=0)
            return cast_array(
                changes > threshold * (magnitudes + np.median(magnitudes)), np.dtype(bool)
            )


def _has_float_elements(data: object) -> bool:
    return metrics.is_float_array(data) and data.size > 0
