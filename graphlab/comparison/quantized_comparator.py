"""Decide whether two tensors are equal except for the quantization of either one."""

import dataclasses
import math
from collections.abc import Container

import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics, quantization_noise
from graphlab.comparison.backward_slices import BackwardSlice
from graphlab.comparison.layouts import Layout, Shape
from graphlab.comparison.matching_tolerances import (
    BASE_QUANTIZED_TOLERANCE,
    INHERITED_ERROR_MARGIN,
    MAX_QUANTIZED_TOLERANCE,
    MAX_RMS_ERROR_STEPS,
    QUANTIZATION_NOISE_MARGIN,
    UNRELATED_DISTANCE,
)
from graphlab.comparison.reference import Reference, ReferenceTensor
from graphlab.comparison.tensor_comparator import TensorComparator, TensorMatch
from graphlab.comparison.weight_rounding import WeightRounding

_UNMEASURED_TOLERANCE = MAX_QUANTIZED_TOLERANCE / 2
"""Quantization noise varies widely between ops, so the estimate before measuring it is loose."""


@dataclasses.dataclass
class RoundedWeightMatch(TensorMatch):
    """A match for which the error of rounding the weights is known, and not just bounded."""

    weight_error: float = 0.0
    """The relative L2 error that those weights cause in the reference's own ops."""

    def exclude_weight_error(self, error: float) -> float:
        """Return the other part of a relative L2 `error`. Independent errors add in squares."""
        return math.sqrt(max(error * error - self.weight_error**2, 0))


class QuantizedTensorComparator(TensorComparator):
    """Allows for quantization noise wherever the model's or the reference's ops are quantized."""

    def __init__(self, reference: Reference, tolerance: float | None) -> None:
        super().__init__(reference, tolerance)
        self.max_tolerance = max(MAX_QUANTIZED_TOLERANCE, self.max_tolerance)
        self.tainted_values: set[ir.Value] = set()
        """Tensors that cannot represent the reference's data, so their consumers are unchecked."""
        self.weight_rounding: WeightRounding | None = None
        self.retained_errors: dict[ir.Value, float] = {}
        """The part of a match's error that may remain once the reference's data replaces it."""

    def compute_base_tolerance(
        self, model_slice: BackwardSlice, reference_tensor: ReferenceTensor
    ) -> float:
        is_quantized = self._find_quantized_slices(model_slice, reference_tensor)
        if is_quantized and self.user_tolerance is None:
            return _UNMEASURED_TOLERANCE
        tolerance = super().compute_base_tolerance(model_slice, reference_tensor)
        if reference_tensor.is_matched and self.user_tolerance is None:
            # An input was matched too early, as before a tiny bias that this op adds.
            return max(tolerance, super()._compute_inherited_tolerance(model_slice))
        return tolerance

    def compare_tensors(
        self,
        actual: np.ndarray,
        model_slice: BackwardSlice,
        reference_tensor: ReferenceTensor,
        layout: Layout,
        is_final: bool = False,
        ignores_clipping: bool = False,
    ) -> TensorMatch:
        """With `ignores_clipping`, values outside the result's representable range are no error."""
        quantized_slices = self._find_quantized_slices(model_slice, reference_tensor)
        if not quantized_slices or self.user_tolerance is not None or actual.dtype.kind in "iub":
            return super().compare_tensors(actual, model_slice, reference_tensor, layout, is_final)
        expected = layout.to_model_layout(reference_tensor.load_array(), actual.shape)
        errors = metrics.measure_errors(actual, expected)
        has_tainted_input = not self.tainted_values.isdisjoint(model_slice.input_values)
        if errors.rms == math.inf or (has_tainted_input and not reference_tensor.is_matched):
            return TensorMatch(reference_tensor, layout, errors, math.inf)

        tolerance = max(BASE_QUANTIZED_TOLERANCE, self._compute_inherited_tolerance(model_slice))
        if reference_tensor.is_matched:
            tolerance = max(tolerance, super()._compute_inherited_tolerance(model_slice))
        tensor_match = TensorMatch(reference_tensor, layout, errors, tolerance)
        if errors.rel_l2 <= tolerance:
            return tensor_match
        bounds = _find_clip_bounds(model_slice, actual.shape) if ignores_clipping else None
        residual_errors = errors
        if bounds:
            residual_errors = metrics.measure_errors(actual, expected.clip(*bounds))
        prediction = None
        if self.weight_rounding and residual_errors.rel_l2 < UNRELATED_DISTANCE:
            prediction = self.weight_rounding.predict_result(model_slice, reference_tensor)
        if prediction is None:
            _allow_quantization_noise(tensor_match, residual_errors, quantized_slices, is_final)
            return tensor_match

        predicted = layout.to_model_layout(prediction.array, actual.shape)
        if bounds:
            predicted = predicted.clip(*bounds)
            expected = expected.clip(*bounds)
        weight_error = metrics.measure_errors(predicted, expected).rel_l2
        tensor_match = RoundedWeightMatch(reference_tensor, layout, errors, tolerance, weight_error)
        # A quantizer that corrects the bias is closer to the reference than the prediction is.
        unexplained_error = min(
            metrics.measure_errors(actual, predicted).rel_l2,
            tensor_match.exclude_weight_error(residual_errors.rel_l2),
        )
        residual_errors = _rescale_errors(residual_errors, unexplained_error)
        _allow_quantization_noise(
            tensor_match, residual_errors, quantized_slices, is_final, prediction.weights
        )
        return tensor_match

    def _find_quantized_slices(
        self, model_slice: BackwardSlice, reference_tensor: ReferenceTensor
    ) -> list[BackwardSlice]:
        slices = self._collect_slices(model_slice, reference_tensor)
        return list(filter(quantization_noise.is_quantized, slices))

    def _compute_inherited_tolerance(self, model_slice: BackwardSlice) -> float:
        """The rounding error of an input's layer is gone once the reference's data replaces it."""
        input_errors = (self.retained_errors.get(value, 0) for value in model_slice.input_values)
        return min(INHERITED_ERROR_MARGIN * max(input_errors, default=0), self.max_tolerance)


def _find_clip_bounds(
    model_slice: BackwardSlice, shape: Shape
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the representable range of the result, or None if it is not quantized."""
    qparams = model_slice.cache.get_qparams(model_slice.result)
    if qparams is None:
        return None
    return qparams.get_representable_range(shape, model_slice.cache[model_slice.result].dtype)


def _rescale_errors(errors: metrics.ErrorMetrics, rel_l2: float) -> metrics.ErrorMetrics:
    if not errors.rel_l2:
        return errors
    return errors._replace(rel_l2=rel_l2, rms=errors.rms * rel_l2 / errors.rel_l2)


def _allow_quantization_noise(
    tensor_match: TensorMatch,
    residual_errors: metrics.ErrorMetrics,
    quantized_slices: list[BackwardSlice],
    is_final: bool,
    exact_values: Container[ir.Value] = (),
) -> None:
    """Raise the tolerance of `tensor_match` by the noise of `quantized_slices`.

    The match is accepted if that noise explains `residual_errors`, a part of its own errors.
    The rounding of the inputs in `exact_values` is not among those.
    """
    quantization_step = max(map(quantization_noise.get_quantization_step, quantized_slices))
    allowed_rms_error = MAX_RMS_ERROR_STEPS * quantization_step
    is_explained = (
        residual_errors.rms <= allowed_rms_error or residual_errors.rel_l2 <= tensor_match.tolerance
    )
    if not is_explained and (is_final or residual_errors.rel_l2 < UNRELATED_DISTANCE):
        for backward_slice in quantized_slices:
            allowed_rms_error += _measure_allowed_noise(backward_slice, exact_values)
        is_explained = residual_errors.rms <= allowed_rms_error
    tensor_match.allow_rms_error(allowed_rms_error)
    if is_explained:
        tensor_match.tolerance = max(tensor_match.tolerance, tensor_match.errors.rel_l2)


def _measure_allowed_noise(
    backward_slice: BackwardSlice, exact_values: Container[ir.Value]
) -> float:
    propagated_noise = quantization_noise.measure_propagated_noise(backward_slice, exact_values)
    internal_noise = quantization_noise.measure_internal_noise(backward_slice)
    return QUANTIZATION_NOISE_MARGIN * propagated_noise + internal_noise
