"""Decompositions of elementwise ops."""

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.lowering import op_params
from graphlab.formats.onnx.lowering.decompositions.op_builder import OpBuilder
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.rewriting.context import get_optional_input
from graphlab.rewriting.pass_types import require, rule

_ZERO = np.float32(0)
_ONE = np.float32(1)


@rule("PRelu", "HardSigmoid", "ThresholdedRelu")
def decompose_activation(node: ir.Node, context: OnnxContext) -> ir.Value:
    """An activation becomes its formula.

    PRelu(x, slope) = Relu(x) + slope * Min(x, 0)
    HardSigmoid(x) = Min(Relu(alpha * x + beta), 1)
    ThresholdedRelu(x) = Where(x > alpha, x, 0)
    """
    x = node.inputs[0]
    OpBuilder(context).require_float32(x)
    if node.op_type == "PRelu":
        negative_part = context.op("Mul", context.op("Min", x, _ZERO), node.inputs[1])
        return context.op("Add", context.op("Relu", x), negative_part)
    if node.op_type == "ThresholdedRelu":
        threshold = np.float32(node.attributes.get_float("alpha", 1.0))
        return context.op("Where", context.op("Greater", x, threshold), x, _ZERO)
    alpha = np.float32(node.attributes.get_float("alpha", op_params.HARD_SIGMOID_ALPHA))
    beta = np.float32(node.attributes.get_float("beta", op_params.HARD_SIGMOID_BETA))
    line = context.op("Add", context.op("Mul", x, alpha), beta)
    return context.op("Min", context.op("Relu", line), _ONE)


@rule("Clip")
def decompose_clip(node: ir.Node, context: OnnxContext) -> ir.Value:
    """Clip(x, low, high) = Min(Max(x, low), high), whose bounds may be computed."""
    require(not node.attributes, "its bounds are attributes")
    result = context.op("Identity", node.inputs[0])
    for index, op_type in ((1, "Max"), (2, "Min")):
        if bound := get_optional_input(node, index):
            result = context.op(op_type, result, bound)
    return result


@rule("Trilu")
def decompose_trilu(node: ir.Node, context: OnnxContext) -> ir.Value:
    """The upper triangle is where column >= row + k, and the lower one where column <= row + k."""
    builder = OpBuilder(context)
    x = node.inputs[0]
    rows = builder.insert_axes(builder.create_range(builder.read_size(x, -2)), [1])
    columns = builder.create_range(builder.read_size(x, -1))
    if diagonal := get_optional_input(node, 1):
        rows = context.op("Add", rows, diagonal)
    comparison = "GreaterOrEqual" if node.attributes.get_int("upper", 1) else "LessOrEqual"
    is_kept = context.op(comparison, columns, rows)
    if context.dtype(x) == np.bool_:
        return context.op("And", is_kept, x)
    return context.op("Where", is_kept, x, np.zeros((), context.dtype(x)))
