"""Decide whether two tensors are equal except for rounding."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics, quantization_noise
from graphlab.comparison.backward_slices import BackwardSlice
from graphlab.comparison.layouts import Layout, Shape
from graphlab.comparison.matching_tolerances import (
    FLOAT8_EPSILON,
    FLOAT32_BASE_TOLERANCE,
    INHERITED_ERROR_MARGIN,
    MAX_RMS_ERROR_STEPS,
    QUANTIZATION_NOISE_MARGIN,
)
from graphlab.comparison.reference import Reference, ReferenceTensor
from graphlab.model.types import is_float

MAX_FLOAT_TOLERANCE = 0.05
"""Limits the error that a float op may inherit, and the distance at which matches are searched."""
NOISE_MARGIN = 8
"""The factor by which an op's error may exceed its measured rounding noise."""
EPSILON_MARGIN = 2
"""The model and the reference may each be off by one machine epsilon."""

# An error above both limits is too large to be noise, so the cost of measuring that is saved.
_MAX_NOISE_ERROR = 1e-3
_MAX_NOISE_TOLERANCE_RATIO = 30


@dataclass
class TensorMatch:
    """The reference tensor for one tensor of the model, and the error between them."""

    reference_tensor: ReferenceTensor
    layout: Layout
    errors: metrics.ErrorMetrics
    tolerance: float
    """The relative L2 error that rounding explains."""

    @property
    def is_within_tolerance(self) -> bool:
        return self.errors.rel_l2 <= self.tolerance and self.errors.rms < math.inf

    def load_expected_array(self, shape: Shape) -> np.ndarray:
        """Return the reference tensor in the model's layout, and in `shape` if its size fits."""
        return self.layout.to_model_layout(self.reference_tensor.load_array(), shape)

    def allow_rms_error(self, rms_error: float) -> None:
        """Raise `tolerance` so that it covers an absolute error of `rms_error`."""
        self.tolerance = max(self.tolerance, to_relative_error(rms_error, self.errors))


class TensorComparator:
    """Compares a tensor with one of `reference`, within a tolerance derived from their ops.

    A `tolerance` from the user replaces the derived one.
    """

    def __init__(self, reference: Reference, tolerance: float | None) -> None:
        self.reference = reference
        self.user_tolerance = tolerance
        self.matches: dict[ir.Value, TensorMatch] = {}
        self.max_tolerance = max(MAX_FLOAT_TOLERANCE, tolerance or 0)

    def compute_base_tolerance(
        self, model_slice: BackwardSlice, reference_tensor: ReferenceTensor
    ) -> float:
        """Return the error that the dtypes and the long sums explain, without measuring noise."""
        if self.user_tolerance is not None:
            return self.user_tolerance
        slices = self._collect_slices(model_slice, reference_tensor)
        return max(
            FLOAT32_BASE_TOLERANCE,
            EPSILON_MARGIN * _find_coarsest_epsilon(slices, reference_tensor),
            max(backward_slice.accumulation_error for backward_slice in slices),
            self._compute_inherited_tolerance(model_slice),
        )

    def compare_tensors(
        self,
        actual: np.ndarray,
        model_slice: BackwardSlice,
        reference_tensor: ReferenceTensor,
        layout: Layout,
        is_final: bool = False,
    ) -> TensorMatch:
        """Measure the error of `actual`, the result of `model_slice`, and derive its tolerance.

        `is_final` marks the last comparison before a fault is reported. It measures noise however
        large the error is.
        """
        expected = layout.to_model_layout(reference_tensor.load_array(), actual.shape)
        errors = metrics.measure_errors(actual, expected)
        if not is_float(actual.dtype) and not is_float(expected.dtype):
            return TensorMatch(reference_tensor, layout, errors, self.user_tolerance or 0.0)
        tolerance = FLOAT32_BASE_TOLERANCE if self.user_tolerance is None else self.user_tolerance
        tensor_match = TensorMatch(reference_tensor, layout, errors, tolerance)
        if errors.rel_l2 <= tolerance:
            return tensor_match
        tensor_match.tolerance = self.compute_base_tolerance(model_slice, reference_tensor)
        if self.user_tolerance is None and math.isfinite(errors.rms):
            if quantization_noise.is_quantized(model_slice):
                tensor_match.allow_rms_error(_estimate_requantization_error(model_slice))
            if not tensor_match.is_within_tolerance:
                self._allow_rounding_noise(tensor_match, model_slice, is_final)
        return tensor_match

    def _collect_slices(
        self, model_slice: BackwardSlice, reference_tensor: ReferenceTensor
    ) -> list[BackwardSlice]:
        """Return `model_slice`, and then the reference's slice if the reference has a graph."""
        reference_slice = self.reference.build_slice(reference_tensor)
        return [model_slice, reference_slice] if reference_slice else [model_slice]

    def _compute_inherited_tolerance(self, model_slice: BackwardSlice) -> float:
        """An input may be matched to a neighbour of its true reference, as before a tiny bias."""
        max_input_error = 0.0
        for value in model_slice.input_values:
            input_match = self.matches.get(value)
            if input_match and input_match.is_within_tolerance:
                max_input_error = max(max_input_error, input_match.errors.rel_l2)
        return min(INHERITED_ERROR_MARGIN * max_input_error, self.max_tolerance)

    def _allow_rounding_noise(
        self, tensor_match: TensorMatch, model_slice: BackwardSlice, is_final: bool
    ) -> None:
        """Raise the tolerance of `tensor_match` by the measured noise of each slice in turn."""
        noise_limit = max(_MAX_NOISE_ERROR, _MAX_NOISE_TOLERANCE_RATIO * tensor_match.tolerance)
        is_large_error = tensor_match.errors.rel_l2 > noise_limit
        if is_large_error and not is_final:
            return
        slices = self._collect_slices(model_slice, tensor_match.reference_tensor)
        epsilon = _find_coarsest_epsilon(slices, tensor_match.reference_tensor)
        if is_large_error:  # a fault can itself make the model's ops that noisy
            slices.remove(model_slice)
        # At the epsilon of float8, NOISE_MARGIN would allow an error as large as the tensor itself.
        margin = QUANTIZATION_NOISE_MARGIN if epsilon == FLOAT8_EPSILON else NOISE_MARGIN
        for backward_slice in slices:
            rms_error = margin * backward_slice.measure_noise(epsilon)
            if backward_slice.has_saturating_op:
                rms_error = max(rms_error, EPSILON_MARGIN * epsilon)
            tensor_match.allow_rms_error(rms_error)
            if tensor_match.is_within_tolerance:
                return


def _find_coarsest_epsilon(slices: list[BackwardSlice], reference_tensor: ReferenceTensor) -> float:
    slice_epsilons = (backward_slice.machine_epsilon for backward_slice in slices)
    return max(reference_tensor.machine_epsilon, *slice_epsilons)


def _estimate_requantization_error(model_slice: BackwardSlice) -> float:
    """Return the RMS error between two runtimes that execute the same quantized ops.

    They round some integers differently, and may choose different scales at run time.
    """
    rms_error = MAX_RMS_ERROR_STEPS * quantization_noise.get_quantization_step(model_slice)
    if quantization_noise.has_dynamic_quantization(model_slice):
        noise = quantization_noise.measure_propagated_noise(model_slice)
        rms_error += QUANTIZATION_NOISE_MARGIN * noise
    return rms_error


def to_relative_error(rms_error: float, errors: metrics.ErrorMetrics) -> float:
    """Convert `rms_error` to the scale of `errors.rel_l2`, which is infinite against zeros."""
    if errors.rel_l2 == math.inf:
        return math.inf if errors.rms <= rms_error else 0.0
    return rms_error * errors.rel_l2 / errors.rms
