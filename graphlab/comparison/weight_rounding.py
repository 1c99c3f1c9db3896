"""Predict what the rounding of coarse weights does to a result, by running the reference on them.

At 4 bits that rounding is an error of about 10%, and a tolerance that covers it would also cover
most faults. The prediction leaves only the error that rounding does not explain.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics
from graphlab.comparison.backward_slices import BackwardSlice
from graphlab.comparison.causes import Cause, CauseKind
from graphlab.comparison.matching_tolerances import BASE_QUANTIZED_TOLERANCE
from graphlab.comparison.reference import Reference, ReferenceTensor
from graphlab.comparison.tensor_comparator import TensorMatch
from graphlab.comparison.weight_comparison import WeightComparison
from graphlab.execution.activation_cache import ActivationCache
from graphlab.model.quantization_params import QuantizationParams

MAX_COARSE_SQNR_DB = 34
"""An error of 2%. The base tolerance covers finer rounding."""
_MAX_WEIGHT_SIZE = 2**25
"""A prediction holds several float32 copies of the weight."""
_MAX_RMS_STEPS = 0.9
"""Rounding to nearest gives 0.29, and error compensation as in GPTQ up to three times that."""
_MAX_ELEMENT_STEPS = 2
"""A larger error in an element that is not clipped is a fault, and not rounding."""
_WRONG_GAIN_ERROR = 0.1
"""A scale that is off by this fraction is wrong, and not fitted with noise."""
_MAX_REMAINING_ERROR = 1 / 3
"""Wrong scales are the cause if they leave at most this fraction of the error."""
_CACHED_PREDICTION_COUNT = 8
"""Lookaheads compare the same few tensors repeatedly."""


class Prediction(NamedTuple):
    array: np.ndarray
    """In the reference's layout."""
    weights: frozenset[ir.Value]
    """The model's weights whose rounding `array` includes."""


class WeightRounding:
    """Runs ops of `reference` with the rounding errors of the weights in `comparisons`."""

    def __init__(self, reference: Reference, cache: ActivationCache) -> None:
        self.comparisons: dict[ir.Value, WeightComparison] = {}
        self._reference = reference
        self._cache = cache
        self._predict_cached = functools.lru_cache(_CACHED_PREDICTION_COUNT)(
            self._compute_prediction
        )

    def predict_result(
        self, model_slice: BackwardSlice, tensor: ReferenceTensor
    ) -> Prediction | None:
        """Return `tensor` as the weights of `model_slice` round it, or None if none is coarse."""
        weights = self._find_coarse_weights(model_slice, tensor)
        return self._predict_cached(tensor, frozenset(weights)) if weights else None

    def find_wrong_scales(
        self, model_slice: BackwardSlice, tensor_match: TensorMatch, actual: np.ndarray
    ) -> tuple[ir.Value, Cause] | None:
        """Return a weight whose scales turn the reference's tensor into `actual`, and the cause."""
        tensor = tensor_match.reference_tensor
        for weight in self._find_coarse_weights(model_slice, tensor):
            qparams, dequantized = self._load_weight(weight)
            comparison = self.comparisons[weight]._replace(scale_factors=1.0)
            float_weight = comparison.load_float_weight(dequantized.shape)
            gains = _fit_wrong_gains(dequantized, float_weight, qparams)
            if gains is None:
                continue
            errors = _subtract_gains(dequantized, float_weight, qparams, gains)
            result = self._run_reference(tensor, {weight: dequantized - float_weight})
            if errors is None or result is None:
                continue
            result = tensor_match.layout.to_model_layout(result, actual.shape)
            remaining_error = metrics.measure_errors(actual, result).rms
            if remaining_error <= _MAX_REMAINING_ERROR * tensor_match.errors.rms:
                message = (
                    f"weight {weight.name!r} has a wrong scale: its integers are right, "
                    f"but {_describe_gains(gains)}"
                )
                return weight, Cause(CauseKind.QUANTIZATION, message)
        return None

    def _find_coarse_weights(
        self, model_slice: BackwardSlice, tensor: ReferenceTensor
    ) -> list[ir.Value]:
        """Return those of `model_slice` whose float copy the reference reads for `tensor`."""
        weights = [
            value
            for value in (*model_slice.input_values, *model_slice.output_values)
            if value in self.comparisons and _is_predictable(self.comparisons[value])
        ]
        reference_slice = self._reference.build_slice(tensor)
        if not weights or reference_slice is None:
            return []
        float_values = {*reference_slice.input_values, *reference_slice.output_values}
        float_values -= reference_slice.cache.program.quantization_table.qparams_by_value.keys()
        return [
            weight
            for weight in weights
            if self.comparisons[weight].reference_tensor.value in float_values
        ]

    def _load_weight(self, weight: ir.Value) -> tuple[QuantizationParams, np.ndarray]:
        qparams = self._cache.get_qparams(weight)
        assert qparams is not None
        return qparams, qparams.dequantize_array(self._cache[weight])

    def _compute_prediction(
        self, tensor: ReferenceTensor, weights: frozenset[ir.Value]
    ) -> Prediction | None:
        errors_by_weight = {}
        for weight in weights:
            qparams, dequantized = self._load_weight(weight)
            comparison = self.comparisons[weight]
            float_weight = comparison.load_float_weight(dequantized.shape)
            gains = _fit_wrong_gains(dequantized, float_weight, qparams)
            errors = _subtract_gains(dequantized, float_weight, qparams, gains)
            if errors is not None:
                errors_by_weight[weight] = _divide_or_zero(errors, comparison.scale_factors)
        array = self._run_reference(tensor, errors_by_weight) if errors_by_weight else None
        return None if array is None else Prediction(array, frozenset(errors_by_weight))

    def _run_reference(
        self, tensor: ReferenceTensor, errors_by_weight: Mapping[ir.Value, np.ndarray]
    ) -> np.ndarray | None:
        """Return `tensor` with errors added to the reference's copies of the model's weights."""
        replacements = {}
        for weight, errors in errors_by_weight.items():
            comparison = self.comparisons[weight]
            float_weight = comparison.reference_tensor.load_array()
            oriented_errors = errors.transpose(comparison.axes)
            rounded_weight = float_weight + oriented_errors.reshape(float_weight.shape)
            assert comparison.reference_tensor.value is not None
            replacements[comparison.reference_tensor.value] = np.ascontiguousarray(
                rounded_weight, float_weight.dtype
            )
        reference_slice = self._reference.build_slice(tensor)
        assert reference_slice is not None
        return reference_slice.stop_at(replacements).compute_result(replacements)


def _is_predictable(comparison: WeightComparison) -> bool:
    if comparison.cause is not None or comparison.sqnr_db > MAX_COARSE_SQNR_DB:
        return False
    return bool(np.prod(comparison.reference_tensor.shape) <= _MAX_WEIGHT_SIZE)


def _fit_wrong_gains(
    dequantized: np.ndarray, float_weight: np.ndarray, qparams: QuantizationParams
) -> np.ndarray | None:
    """Return the factor by which each scale is off, or None if rounding explains the factors."""
    errors = dequantized - float_weight
    powers = _sum_by_scale(np.square(float_weight), qparams)
    gain_errors = _divide_or_zero(_sum_by_scale(errors * float_weight, qparams), powers)
    fitted_power = float(np.sum(np.square(gain_errors) * powers))
    # A fit absorbs the error of one element per scale by chance.
    residual_power = float(np.vdot(errors, errors)) - fitted_power
    chance_power = residual_power * powers.size / max(errors.size - powers.size, 1)
    if fitted_power - chance_power <= BASE_QUANTIZED_TOLERANCE**2 * powers.sum():
        return None
    return 1 + gain_errors


def _sum_by_scale(array: np.ndarray, qparams: QuantizationParams) -> np.ndarray:
    """Sum the elements of `array` that share a scale."""
    if qparams.axis is None:
        return np.asarray(array.sum())
    axis = qparams.axis % array.ndim
    if qparams.block_size:
        return np.add.reduceat(array, np.arange(0, array.shape[axis], qparams.block_size), axis)
    return np.asarray(array.sum(tuple(other for other in range(array.ndim) if other != axis)))


def _subtract_gains(
    dequantized: np.ndarray,
    float_weight: np.ndarray,
    qparams: QuantizationParams,
    gains: np.ndarray | None,
) -> np.ndarray | None:
    """Return the rounding errors of the weight, or None if it is not `float_weight` rounded.

    They exclude the errors of scales that are off by `gains`, and of single wrong elements.
    """
    scale, _ = qparams.broadcast_params(dequantized.shape)
    if gains is not None:
        gain_params = QuantizationParams(gains, np.zeros(()), qparams.axis, qparams.block_size)
        element_gains, _ = gain_params.broadcast_params(dequantized.shape)
        dequantized = _divide_or_zero(dequantized, element_gains)
        scale = _divide_or_zero(scale, element_gains)
    errors: np.ndarray = dequantized - float_weight
    steps = np.abs(_divide_or_zero(errors, scale))
    if np.vdot(steps, steps) > _MAX_RMS_STEPS**2 * steps.size:
        return None
    is_large = steps > _MAX_ELEMENT_STEPS
    if is_large.any():
        levels = _divide_or_zero(dequantized, scale)
        is_clipped = (np.abs(levels) >= np.abs(levels).max() / 2) & (errors * dequantized < 0)
        errors[is_large & ~is_clipped] = 0
    return errors


def _divide_or_zero(dividend: np.ndarray, divisor: np.ndarray | float) -> np.ndarray:
    quotient = np.zeros(np.broadcast_shapes(np.shape(dividend), np.shape(divisor)), np.float32)
    np.divide(dividend, divisor, out=quotient, where=np.not_equal(divisor, 0))
    return quotient


def _describe_gains(gains: np.ndarray) -> str:
    median_gain = float(np.median(gains))
    if np.abs(gains / median_gain - 1).max() < 2 * _WRONG_GAIN_ERROR:
        return f"its scales are {median_gain:.3g} times the right ones"
    wrong_gains = gains[np.abs(gains - 1) > _WRONG_GAIN_ERROR]
    return (
        f"{wrong_gains.size:,} of its {gains.size:,} scales are "
        f"{wrong_gains.min():.2g} to {wrong_gains.max():.2g} times the right ones"
    )
