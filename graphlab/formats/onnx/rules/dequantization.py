"""Rules that turn a quantized model back into a float model. They are applied only on request."""

import math

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.formats.onnx.rules.folding import evaluate_constant_node
from graphlab.formats.onnx.rules.linear import split_constant_operand
from graphlab.model.graph import get_attributes
from graphlab.rewriting.context import get_optional_input
from graphlab.rewriting.pass_types import RuleResult, require, rule

_FUSING_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "BatchNormalization")
"""Quantizers drop the activation that follows one of these ops."""
_RELU6_MAX = 6
_RELU6_TOLERANCE = 1e-3
"""A stored scale is rounded, so its range only approximates [0, 6]."""
CLIP_INPUTS_OPSET = 11
"""From this opset on, Clip takes its bounds as inputs."""


@rule("DequantizeLinear", changes_results=True)
def strip_quantization(node: ir.Node, context: OnnxContext) -> RuleResult:
    """Dequantize(Quantize(x)) ≈ x, and a quantised weight is stored as the floats that it encodes.

    Quantisers drop a Relu where the integer range starts at zero, as the range then clips by
    itself. That Relu is restored.
    """
    quantized, scale = node.inputs[:2]
    zero_point = get_optional_input(node, 2)
    if context.is_constant(quantized):
        return evaluate_constant_node(node, context)
    producer = context.producer(
        quantized, "QuantizeLinear", "DynamicQuantizeLinear", "Gather", shared=True
    )
    if producer.op_type == "Gather":  # an embedding, looked up before it is dequantized
        require(context.get_element_count(scale) == 1, "the table has more than one scale")
        table, indices = producer.inputs
        float_table = _dequantize_weight(table, scale, zero_point, 0, context)
        return context.like(producer, float_table, indices)
    x = producer.inputs[0]
    require(_has_same_qparams(producer, node, context), "the two use different scales")
    keeps_type = context.get_element_type(x) == context.get_element_type(node.outputs[0])
    require(keeps_type, "the pair changes the type")
    if x is None or producer.op_type == "DynamicQuantizeLinear":
        return x
    return _restore_activation(x, scale, zero_point, context)


def _has_same_qparams(quantize: ir.Node, dequantize: ir.Node, context: OnnxContext) -> bool:
    scale = dequantize.inputs[1]
    zero_point = get_optional_input(dequantize, 2)
    first_qparams: tuple[ir.Value | None, ...]
    if quantize.op_type == "DynamicQuantizeLinear":
        first_qparams = tuple(quantize.outputs[1:])
    else:
        first_qparams = (quantize.inputs[1], get_optional_input(quantize, 2))
    for first, second in zip(first_qparams, (scale, zero_point), strict=True):
        if first is not second and not np.array_equal(context.array(first), context.array(second)):
            return False
    is_per_tensor = context.get_element_count(scale) == 1
    first_axis = quantize.attributes.get_int("axis", 1)
    return is_per_tensor or first_axis == dequantize.attributes.get_int("axis", 1)


def _restore_activation(
    x: ir.Value, scale: ir.Value | None, zero_point: ir.Value | None, context: OnnxContext
) -> ir.Value:
    """Apply the Relu or Relu6 to `x` that its quantized range implies, if it implies one."""
    if not context.is_constant(scale):
        return x
    zero_level = np.array(0, np.uint8) if zero_point is None else context.array(zero_point)
    upper_bound = infer_activation_bound(x, context.array(scale), zero_level)
    if upper_bound is None:
        return x
    if upper_bound < math.inf and context.opset >= CLIP_INPUTS_OPSET:
        dtype = context.dtype(x)
        return context.op("Clip", x, np.array(0, dtype), np.array(upper_bound, dtype))
    return context.op("Relu", x)


def infer_activation_bound(x: ir.Value, scale: np.ndarray, zero_point: np.ndarray) -> float | None:
    """6 if the quantized range of `x` implies a Relu6, infinity for a Relu, and otherwise None."""
    producer = x.producer()
    if producer is None or producer.op_type not in _FUSING_OPS:
        return None
    if scale.size != 1 or zero_point.dtype.kind not in "iu":
        return None
    limits = np.iinfo(zero_point.dtype)
    if zero_point != limits.min:
        return None
    range_max = scale.item() * (limits.max - limits.min)
    is_relu6 = np.isclose(range_max, _RELU6_MAX, rtol=_RELU6_TOLERANCE)
    return _RELU6_MAX if is_relu6 else math.inf


@rule("Mul", changes_results=True)
def strip_dynamic_quantization(node: ir.Node, context: OnnxContext) -> RuleResult:
    """Dynamic quantisation finds the scale of x at run time, multiplies integers and rescales.

    MatMulInteger(Quantize(x), Q) * (x's scale * Q's scale) ≈ MatMul(x, Dequantize(Q))
    """
    cast = context.producer(node.inputs[0], "Cast")
    layer = context.producer(cast.inputs[0], "MatMulInteger", "ConvInteger")
    quantized_input, weight = layer.inputs[:2]
    weight_zero_point = get_optional_input(layer, 3)
    quantize = context.producer(quantized_input, "DynamicQuantizeLinear", shared=True)
    scale_product = context.producer(node.inputs[1], "Mul", shared=True)
    input_scale, weight_scale = split_constant_operand(scale_product, context)
    require(input_scale is quantize.outputs[1], "the result is not scaled back by the scale of x")
    if layer.op_type == "ConvInteger":
        require(context.get_element_count(weight_scale) == 1, "the kernel has more than one scale")
    channel_axis = 0 if layer.op_type == "ConvInteger" else -1
    float_weight = _dequantize_weight(
        weight, weight_scale, weight_zero_point, channel_axis, context
    )
    float_op_type = layer.op_type.removesuffix("Integer")
    return context.op(float_op_type, quantize.inputs[0], float_weight, **get_attributes(layer))


def _dequantize_weight(
    weight: ir.Value | None,
    scale: ir.Value | None,
    zero_point: ir.Value | None,
    axis: int,
    context: OnnxContext,
) -> np.ndarray:
    """scale * (weight - zero_point), where `scale` and `zero_point` may vary along `axis`."""
    levels = np.moveaxis(context.array(weight), axis, -1)
    scales = context.array(scale).ravel()
    offsets = 0 if zero_point is None else context.array(zero_point).ravel().astype(scales.dtype)
    dequantized = (levels.astype(scales.dtype) - offsets) * scales
    return np.ascontiguousarray(np.moveaxis(dequantized, -1, axis))
