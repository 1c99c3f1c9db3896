"""Decompositions of the ops that combine the elements along some axes."""

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.lowering import op_params
from graphlab.formats.onnx.lowering.decompositions.op_builder import OpBuilder
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.rewriting.pass_types import require, rule

_STAGES_BY_REDUCTION = {
    "ReduceSum": (None, "ReduceSum", None),
    "ReduceMean": (None, "ReduceMean", None),
    "ReduceMax": (None, "ReduceMax", None),
    "ReduceMin": (None, "ReduceMin", None),
    "ReduceProd": (None, "ReduceProd", None),
    "ReduceLogSumExp": (None, "ReduceLogSumExp", None),
    "ReduceL1": ("Abs", "ReduceSum", None),
    "ReduceL2": ("Square", "ReduceSum", "Sqrt"),
    "ReduceSumSquare": ("Square", "ReduceSum", None),
    "ReduceLogSum": (None, "ReduceSum", "Log"),
}
"""The op on each element, the reduction that may be applied axis by axis, and the final op."""


@rule(*_STAGES_BY_REDUCTION)
def decompose_reduction(node: ir.Node, context: OnnxContext) -> ir.Value:
    """A reduction over several axes is a reduction over each in turn."""
    builder = OpBuilder(context)
    x = node.inputs[0]
    builder.require_float32(x)
    axes = []
    if context.setting(node, "axes", 1) or not node.attributes.get_int("noop_with_empty_axes"):
        axes = [axis + context.rank(x) for axis in op_params.parse_reduced_axes(node, context)]
    require(len(axes) != 1, "it has a single axis")

    first_op, reduction, last_op = _STAGES_BY_REDUCTION[node.op_type]
    result = (
        context.op("Mul", x, x) if first_op == "Square" else context.op(first_op or "Identity", x)
    )
    for axis in axes:
        result = builder.reduce_axes(reduction, result, [axis])
    if last_op:
        result = context.op(last_op, result)
    return result if node.attributes.get_int("keepdims", 1) else builder.remove_axes(result, axes)


@rule("ArgMax", "ArgMin")
def decompose_arg_reduction(node: ir.Node, context: OnnxContext) -> ir.Value:
    """Of the indices at which x equals its extreme, the first is the one of the highest priority.

    ArgMax(x) = n - ReduceMax((x == ReduceMax(x)) * [n, n - 1, ..., 1])
    """
    builder = OpBuilder(context)
    x = node.inputs[0]
    rank = context.rank(x)
    axis = node.attributes.get_int("axis", 0) % rank
    size = builder.read_size(x, axis)
    extreme = builder.reduce_axes(node.op_type.replace("Arg", "Reduce"), x, [axis])
    is_extreme = context.op("Cast", context.op("Equal", x, extreme), to=ir.DataType.INT64)
    priorities = builder.insert_axes(builder.create_range(size), range(1, rank - axis))

    selects_last = node.attributes.get_int("select_last_index")
    if not selects_last:
        priorities = context.op("Sub", builder.join_sizes([size]), priorities)
    index = builder.reduce_axes("ReduceMax", context.op("Mul", is_extreme, priorities), [axis])
    if not selects_last:
        index = context.op("Sub", builder.join_sizes([size]), index)
    return index if node.attributes.get_int("keepdims", 1) else builder.remove_axes(index, [axis])


@rule("CumSum")
def decompose_cumulative_sum(node: ir.Node, context: OnnxContext) -> ir.Value:
    """A reverse sum runs on the reversed axis. An exclusive sum is shifted by one element."""
    builder = OpBuilder(context)
    x = node.inputs[0]
    is_reverse = node.attributes.get_int("reverse")
    is_exclusive = node.attributes.get_int("exclusive")
    require(is_reverse or is_exclusive, "it is a forward, inclusive sum")
    axis = context.scalar(node.inputs[1]) % context.rank(x)

    result = builder.reverse_axis(x, axis) if is_reverse else x
    if is_exclusive:
        sizes = builder.read_sizes(x)
        sizes[axis] = 1
        zeros = builder.expand_tensor(np.zeros((), context.dtype(x)), sizes)
        result = builder.slice_axis(context.op("Concat", zeros, result, axis=axis), axis, 0, -1)
    result = context.op("CumSum", result, np.int64(axis))
    return builder.reverse_axis(result, axis) if is_reverse else result
