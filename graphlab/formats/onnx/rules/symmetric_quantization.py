"""Requantize a model to int8 with zero points of 0, the only form that TensorRT takes."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.formats.onnx.rules.folding import evaluate_constant_node
from graphlab.rewriting.context import get_optional_input
from graphlab.rewriting.pass_types import RuleResult, require, rule

_INT8_MAX = 127
_UINT8_MIDPOINT = 128
_CLIP_INPUTS_OPSET = 11


class _Qparams(NamedTuple):
    scale: np.ndarray
    zero_point: np.ndarray


@rule("DequantizeLinear", changes_results=True)
def make_quantization_symmetric(node: ir.Node, context: OnnxContext) -> RuleResult:
    """A range [low, high] becomes [-m, m] in int8, where m = max(-low, high).

    That costs up to one bit. A quantiser drops a Relu or a Clip where the range clips by itself, so
    the old range is restored as an op. An int32 bias is stored as floats.
    """
    quantized = node.inputs[0]
    require(not node.attributes.get_int("block_size"), "it quantizes in blocks")
    dtype = context.dtype(quantized)
    if dtype == np.int32 and context.is_constant(quantized):
        return evaluate_constant_node(node, context)
    require(dtype in (np.int8, np.uint8, np.int16, np.uint16), f"its type is {dtype}")
    qparams = _read_qparams(node, dtype, context)
    require(dtype != np.int8 or qparams.zero_point.any(), "it is symmetric already")
    if context.is_constant(quantized):
        return _requantize_weight(node, qparams, context)
    if context.is_produced_by(quantized, "QuantizeLinear"):
        return _requantize_activation(node, qparams, context)
    # The integers come from elsewhere, as the pixels of a uint8 input do.
    require(qparams.scale.size == 1, "it has a scale for each channel")
    levels = context.op("Cast", quantized, to=context.get_element_type(node.inputs[1]))
    offset = qparams.zero_point.astype(qparams.scale.dtype).reshape(())
    return context.op("Mul", context.op("Sub", levels, offset), qparams.scale.reshape(()))


def _read_qparams(node: ir.Node, dtype: np.dtype[np.integer], context: OnnxContext) -> _Qparams:
    scale = context.array(node.inputs[1])
    require(scale.dtype.kind == "f" and (scale > 0).all(), "a scale is not a positive float")
    require(not node.attributes.get_int("output_dtype"), "it sets output_dtype")
    zero_point = get_optional_input(node, 2)
    if zero_point is None:
        return _Qparams(scale, np.zeros(scale.shape, dtype))
    return _Qparams(scale, context.array(zero_point))


def _requantize_weight(node: ir.Node, qparams: _Qparams, context: OnnxContext) -> ir.Value:
    """A weight, or a channel, whose levels fit int8 around zero keeps its values exactly."""
    levels = context.array(node.inputs[0]).astype(np.int32)
    parameter_shape = [1] * levels.ndim
    if qparams.scale.size > 1:
        parameter_shape[node.attributes.get_int("axis", 1)] = -1
    levels -= qparams.zero_point.reshape(parameter_shape)
    reduced_axes = tuple(axis for axis, dim in enumerate(parameter_shape) if dim == 1)
    peaks = np.abs(levels).max(reduced_axes, keepdims=True, initial=0)
    factors = np.maximum(peaks / _INT8_MAX, 1)
    new_levels = np.rint(levels / factors).astype(np.int8)
    scale = (qparams.scale * factors.reshape(qparams.scale.shape)).astype(qparams.scale.dtype)
    return context.like(node, new_levels, scale, np.zeros(scale.shape, np.int8))


def _requantize_activation(node: ir.Node, qparams: _Qparams, context: OnnxContext) -> ir.Value:
    quantize = context.producer(node.inputs[0], "QuantizeLinear", shared=True)
    first_qparams = _read_qparams(quantize, qparams.zero_point.dtype, context)
    has_same_qparams = all(map(np.array_equal, first_qparams, qparams, strict=True))
    require(has_same_qparams, "the two use different scales")
    limits = np.iinfo(qparams.zero_point.dtype)
    offsets = qparams.zero_point.astype(np.float64).reshape(qparams.scale.shape)
    low = (limits.min - offsets) * qparams.scale
    high = (limits.max - offsets) * qparams.scale
    x = quantize.inputs[0]
    if limits.dtype == np.uint8 and (offsets == _UINT8_MIDPOINT).all():
        scale = qparams.scale  # the same levels, shifted
    else:
        scale = np.asarray(np.maximum(-low, high) / _INT8_MAX, qparams.scale.dtype)
        if scale.size == 1:
            x = _clip_to_range(x, low.item(), high.item(), context)
        else:
            # Only a weight that is quantized at run time needs no clipping for each channel.
            require(context.is_constant(x), "it has a scale for each channel")
    zero_point = np.zeros(scale.shape, np.int8)
    return context.like(node, context.like(quantize, x, scale, zero_point), scale, zero_point)


def _clip_to_range(
    x: ir.Value | None, low: float, high: float, context: OnnxContext
) -> ir.Value | None:
    if low == 0:
        return x if context.is_produced_by(x, "Relu") else context.op("Relu", x)
    if context.opset < _CLIP_INPUTS_OPSET:
        return context.op("Clip", x, min=low, max=high)
    dtype = context.dtype(x)
    return context.op("Clip", x, np.array(low, dtype), np.array(high, dtype))
