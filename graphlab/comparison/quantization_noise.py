"""Measure how far quantization may move a result, by rounding its inputs and weights again."""

import math
from collections.abc import Container

import ml_dtypes
import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics
from graphlab.comparison.backward_slices import BackwardSlice, ValueOverrides
from graphlab.comparison.matching_tolerances import MAX_PARAMETER_SIZE, NOISE_PATTERN_LENGTH
from graphlab.model.graph import get_stored_tensor
from graphlab.model.traits import OpTraits

_FLOAT_RANGE_STEPS = 127
"""The steps of a range that an op chooses at run time. Some runtimes use only seven bits."""
_OFF_BY_ONE_PROBABILITY = 1 / 12
"""Moving this fraction of the integers by one step gives the variance of rounding."""
_SMALL_TENSOR_SIZE = 256
_SMALL_TENSOR_PROBABILITY = 1 / 3
"""In a small tensor, the usual probability would move too few integers to measure anything."""
_FINAL_ROUND_TRIP_OP_COUNT = 2
"""The quantize and dequantize ops that end a slice. `get_quantization_step` covers those."""


def is_quantized_op(traits: OpTraits) -> bool:
    """Return whether an op is quantized in a way whose noise this module can measure."""
    return traits.is_quantized and not traits.has_internal_scales


def is_quantized(backward_slice: BackwardSlice) -> bool:
    """Return whether the result, an op or an input of `backward_slice` is quantized."""
    quantized_values = backward_slice.cache.program.quantization_table.qparams_by_value
    return (
        backward_slice.result in quantized_values
        or any(is_quantized_op(backward_slice.get_traits(node)) for node in backward_slice.nodes)
        or any(value in quantized_values for value in backward_slice.input_values)
    )


def has_dynamic_quantization(backward_slice: BackwardSlice) -> bool:
    """Return whether an op quantizes its input internally, with a scale that no tensor shows."""
    all_traits = map(backward_slice.get_traits, backward_slice.nodes)
    return any(traits.is_dynamically_quantized for traits in all_traits)


def get_quantization_step(backward_slice: BackwardSlice) -> float:
    """Return the largest scale of the result, or of the tensor that it is dequantized from."""
    cache = backward_slice.cache
    values = [backward_slice.result]
    if backward_slice.result.producer() in cache.program.quantization_table.dequantizers:
        values += backward_slice.instructions[-1].inputs[:1]
    all_qparams = filter(None, map(cache.get_qparams, values))
    return max((float(qparams.scale.max()) for qparams in all_qparams), default=0.0)


def measure_propagated_noise(
    backward_slice: BackwardSlice, exact_values: Container[ir.Value] = ()
) -> float:
    """Return the RMS change of the result when each quantized input gets a new rounding error.

    The inputs in `exact_values` stay as they are.
    """
    cache = backward_slice.cache
    rng = np.random.default_rng(0)
    replacements = {}
    for value in backward_slice.input_values:
        if value in exact_values:
            continue
        data = cache[value]
        qparams = cache.get_qparams(value)
        if qparams and data.dtype != np.int32:  # an int32 bias has a negligible rounding error
            bit_width = qparams.packing[0] if qparams.packing else None
            replacements[value] = _perturb_integers(data, bit_width, rng)
        elif _is_quantized_internally(backward_slice, value, data):
            replacements[value] = _perturb_floats(data, rng)
    return _measure_result_change(backward_slice, backward_slice.compute_result(replacements))


def measure_internal_noise(backward_slice: BackwardSlice) -> float:
    """Return the RMS change of the result when the inner quantize ops clip but do not round."""
    cache = backward_slice.cache
    program = cache.program
    table = program.quantization_table
    inner_nodes = backward_slice.nodes[:-_FINAL_ROUND_TRIP_OP_COUNT]
    inner_quantizers = table.quantizers.intersection(inner_nodes)
    if not inner_quantizers:
        return 0.0
    values = ValueOverrides(cache)
    instructions = backward_slice.instructions
    for instruction in program.execute_instructions(values, instructions, free=False):
        if instruction.node not in table.dequantizers:
            continue
        quantized_value = instruction.inputs[0]
        quantizer = program.producer.get(quantized_value)
        if quantizer is None or quantizer.node not in inner_quantizers:
            continue
        qparams = cache.get_qparams(quantized_value)
        if qparams is None:
            continue
        float_array = program.runtime.to_numpy(values[quantizer.inputs[0]])
        bounds = qparams.get_representable_range(float_array.shape, cache[quantized_value].dtype)
        clipped_array = np.asarray(float_array.clip(*bounds), float_array.dtype)
        output_value = instruction.outputs[0]
        values[output_value] = program.runtime.from_numpy(clipped_array, output_value)
    new_result = metrics.to_array(program.runtime.to_numpy(values[backward_slice.result]))
    return _measure_result_change(backward_slice, new_result)


def _is_quantized_internally(backward_slice: BackwardSlice, value: ir.Value, data: object) -> bool:
    """Return whether an op of `backward_slice` may quantize the float input `value`."""
    if not isinstance(data, np.ndarray) or data.dtype != np.float32:
        return False
    if data.size <= MAX_PARAMETER_SIZE:
        return False
    quantizers = backward_slice.cache.program.quantization_table.quantizers
    if not quantizers.isdisjoint(backward_slice.nodes):
        return True
    is_bias = get_stored_tensor(value) is not None and data.ndim <= 1
    return not is_bias and has_dynamic_quantization(backward_slice)


def _measure_result_change(backward_slice: BackwardSlice, new_result: np.ndarray | None) -> float:
    """Return the RMS difference of `new_result` from the slice's own, or 0 if it has none."""
    result = backward_slice.cache[backward_slice.result]
    qparams = backward_slice.cache.get_qparams(backward_slice.result)
    if new_result is None or not isinstance(result, np.ndarray):
        return 0.0
    if qparams:
        new_result = qparams.dequantize_array(new_result)
        result = qparams.dequantize_array(result)
    rms = metrics.measure_errors(new_result, result).rms
    return rms if math.isfinite(rms) else 0.0


def _perturb_floats(array: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `array` with uniform noise of one quantization step of its range."""
    unmasked_elements = array[np.abs(array) < -metrics.MASK_FILL_THRESHOLD]
    value_range = unmasked_elements.max(initial=0) - unmasked_elements.min(initial=0)
    quantization_step = np.float32(value_range / _FLOAT_RANGE_STEPS)
    noise: np.ndarray = rng.random(array.shape, np.float32) - np.float32(0.5)
    return array + quantization_step * noise


def _perturb_integers(
    array: np.ndarray, bit_width: int | None, rng: np.random.Generator
) -> np.ndarray:
    """Return `array` with some integers off by one. With `bit_width`, each byte packs several."""
    is_small = array.size <= _SMALL_TENSOR_SIZE
    probability = _SMALL_TENSOR_PROBABILITY if is_small else _OFF_BY_ONE_PROBABILITY
    offsets = rng.choice(
        np.array([-1, 0, 1], np.int8),
        NOISE_PATTERN_LENGTH,
        p=[probability / 2, 1 - probability, probability / 2],
    )
    if bit_width:
        # An addition could carry into the next integer, so the lowest bit of each is flipped.
        flip_mask = np.zeros(NOISE_PATTERN_LENGTH, np.uint8)
        for shift in range(0, 8, bit_width):
            flip_mask += np.abs(rng.permutation(offsets)).astype(np.uint8) << shift
        return array ^ np.resize(flip_mask, array.shape)
    limits = ml_dtypes.iinfo(array.dtype)
    perturbed_array: np.ndarray = array.astype(np.int32) + np.resize(offsets, array.shape)
    return perturbed_array.clip(limits.min, limits.max).astype(array.dtype)
