"""Decompositions of normalizations, for a batch or for a scale and a bias that are computed."""

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.in_place import get_updated_input_indices
from graphlab.formats.onnx.lowering import op_params
from graphlab.formats.onnx.lowering.decompositions.op_builder import END_OF_AXIS, OpBuilder
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.model.graph import is_unused
from graphlab.rewriting.context import get_optional_input
from graphlab.rewriting.pass_types import require, rule


@rule("LayerNormalization", "RMSNormalization")
def decompose_layer_norm(node: ir.Node, context: OnnxContext) -> list[ir.Value | None]:
    """(x - mean) / Sqrt(variance + epsilon) * scale + bias. RMSNormalization has no mean."""
    builder = OpBuilder(context)
    x, scale = node.inputs[:2]
    require(all(map(is_unused, node.outputs[1:])), "its statistics are used")
    rank = context.rank(x)
    axes = range(node.attributes.get_int("axis", -1) % rank, rank)
    is_centered = node.op_type == "LayerNormalization"
    result = context.op("Mul", _standardize_axes(node, x, axes, is_centered, builder), scale)
    if bias := get_optional_input(node, 2):
        result = context.op("Add", result, bias)
    return [result] + [None] * (len(node.outputs) - 1)


@rule("BatchNormalization", "InstanceNormalization", "GroupNormalization")
def decompose_channel_norm(node: ir.Node, context: OnnxContext) -> ir.Value:
    """(x - mean) / Sqrt(variance + epsilon) * scale + bias, with a scale for each channel."""
    builder = OpBuilder(context)
    require(not get_updated_input_indices(node) and len(node.outputs) == 1, "it is training")
    x = node.inputs[0]
    vectors = []
    for value in node.inputs[1:]:
        require(context.shape(value) == context.shape(x)[1:2], "it has no scale for each channel")
        vectors.append(builder.insert_axes(value, range(1, context.rank(x) - 1)))
    scale, bias, *statistics = vectors

    if statistics:
        mean, variance = statistics
        result = _divide_by_deviation(node, context.op("Sub", x, mean), variance, builder)
    else:
        sizes = builder.read_sizes(x)
        group_count = node.attributes.get_int("num_groups") or sizes[1]
        groups = builder.reshape_tensor(x, [sizes[0], group_count, -1])
        result = builder.reshape_tensor(
            _standardize_axes(node, groups, range(2, 3), True, builder), sizes
        )
    return context.op("Add", context.op("Mul", result, scale), bias)


def _standardize_axes(
    node: ir.Node, x: ir.Value | None, axes: range, is_centered: bool, builder: OpBuilder
) -> ir.Value:
    if is_centered:
        x = builder.create_op("Sub", x, builder.reduce_axes("ReduceMean", x, axes))
    variance = builder.reduce_axes("ReduceMean", builder.create_op("Mul", x, x), axes)
    return _divide_by_deviation(node, x, variance, builder)


def _divide_by_deviation(
    node: ir.Node, x: ir.Value | None, variance: ir.Value, builder: OpBuilder
) -> ir.Value:
    builder.require_float32(node.inputs[0])
    padded_variance = builder.create_op("Add", variance, np.float32(op_params.get_epsilon(node)))
    return builder.create_op("Div", x, builder.create_op("Sqrt", padded_variance))


@rule("LRN")
def decompose_lrn(node: ir.Node, context: OnnxContext) -> ir.Value:
    """x / (bias + alpha / size * s) ** beta, where s sums the squares of `size` channels."""
    builder = OpBuilder(context)
    x = node.inputs[0]
    builder.require_float32(x)
    size = node.attributes.get_int("size", 1)
    alpha, beta, bias = op_params.parse_lrn_params(node).values()

    pads_begin = [0] * context.rank(x)
    pads_end = list(pads_begin)
    pads_begin[1] = (size - 1) // 2
    pads_end[1] = size // 2
    squares = builder.pad_tensor(context.op("Mul", x, x), pads_begin, pads_end)
    terms = []
    for offset in range(size):
        terms.append(builder.slice_axis(squares, 1, offset, offset + 1 - size or END_OF_AXIS))
    scaled_sum = context.op("Mul", builder.combine_tensors("Add", terms), np.float32(alpha / size))
    base = context.op("Add", scaled_sum, np.float32(bias))
    return context.op("Mul", x, context.op("Pow", base, np.float32(-beta)))
