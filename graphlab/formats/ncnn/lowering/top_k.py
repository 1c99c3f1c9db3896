"""TopK from comparisons and sums, as ncnn has no layer that sorts."""

import math

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.lowering.decompositions.op_builder import OpBuilder, to_indices
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.rewriting.pass_types import require, rule

_MAX_UNFILTERED_PAIR_COUNT = 2**22
_MAX_PAIR_COUNT = 2**26
"""A blob of that many comparisons takes 256 MB."""


@rule("TopK")
def decompose_top_k(node: ir.Node, context: OnnxContext) -> list[ir.Value]:
    """An element's rank is the number of elements that are larger, or equal and before it.

    On a long axis, only the k groups of neighbours with the largest maxima are ranked.
    """
    builder = OpBuilder(context)
    x = node.inputs[0]
    shape = context.get_static_shape(x)
    count = int(context.scalar(node.inputs[1]))
    require(count > 0, "a blob cannot be empty")
    axis = node.attributes.get_int("axis", -1) % len(shape)
    axis_order = [*range(axis), *range(axis + 1, len(shape)), axis]
    outer_shape = [shape[index] for index in axis_order[:-1]]
    rows_shape = (math.prod(outer_shape), shape[axis])

    rows = builder.reshape_tensor(builder.transpose_tensor(x, axis_order), rows_shape)
    keys = context.op("Cast", rows, to=ir.DataType.FLOAT)
    if not node.attributes.get_int("largest", 1):
        keys = context.op("Neg", keys)
    indices = _find_largest(builder, keys, *rows_shape, count)
    results = []
    for result in (context.op("GatherElements", rows, indices, axis=1), indices):
        unflattened = builder.reshape_tensor(result, [*outer_shape, count])
        results.append(builder.transpose_tensor(unflattened, np.argsort(axis_order).tolist()))
    return results


def _find_largest(
    builder: OpBuilder, keys: ir.Value, row_count: int, size: int, count: int
) -> ir.Value:
    """The indices of the `count` largest of each row of `keys`, which is [row_count, size]."""
    create_op = builder.create_op
    group_size = math.isqrt(size // count)  # makes the two rankings equally large
    if row_count * size * size <= _MAX_UNFILTERED_PAIR_COUNT or group_size == 1:
        return _rank_pairwise(builder, keys, row_count, size, count)

    group_count = math.ceil(size / group_size)
    padded = builder.pad_tensor(keys, [0, 0], [0, -size % group_size], -math.inf)
    groups = builder.reshape_tensor(padded, [row_count, group_count, group_size])
    maxima = builder.remove_axes(builder.reduce_axes("ReduceMax", groups, [2]), [2])
    best_groups = _find_largest(builder, maxima, row_count, group_count, count)

    # The groups return to their original order, which decides between equal keys.
    group_keys = create_op("Neg", create_op("Cast", best_groups, to=ir.DataType.FLOAT))
    order = _rank_pairwise(builder, group_keys, row_count, count, count)
    best_groups = create_op("GatherElements", best_groups, order, axis=1)
    starts = builder.insert_axes(create_op("Mul", best_groups, np.int64(group_size)), [2])
    candidates = builder.reshape_tensor(
        create_op("Add", starts, to_indices(range(group_size))), [row_count, count * group_size]
    )
    candidate_keys = create_op("GatherElements", padded, candidates, axis=1)
    selection = _find_largest(builder, candidate_keys, row_count, count * group_size, count)
    return create_op("GatherElements", candidates, selection, axis=1)


def _rank_pairwise(
    builder: OpBuilder, keys: ir.Value, row_count: int, size: int, count: int
) -> ir.Value:
    """Like `_find_largest`, by comparing each key with each other one."""
    require(row_count * size * size <= _MAX_PAIR_COUNT, "k is too large for its axis to be ranked")
    create_op = builder.create_op
    positions = np.arange(size, dtype=np.float32)
    own_keys = builder.insert_axes(keys, [2])
    other_keys = builder.insert_axes(keys, [1])

    def compare_tensors(op_type: str, left: ir.Value, right: ir.Value | np.ndarray) -> ir.Value:
        return create_op("Cast", create_op(op_type, left, right), to=ir.DataType.FLOAT)

    is_larger = compare_tensors("Greater", other_keys, own_keys)
    is_smaller = builder.transpose_tensor(is_larger, [0, 2, 1])
    # Positive if the other key precedes. The positions decide only between equal keys. They are
    # added one by one, so that no constant of size * size elements is folded.
    priority = create_op("Mul", create_op("Sub", is_larger, is_smaller), np.float32(size))
    priority = create_op("Sub", create_op("Add", priority, positions[:, None]), positions)
    ranks = builder.reduce_axes("ReduceSum", create_op("Sign", create_op("Relu", priority)), [2])
    has_rank = compare_tensors("Equal", ranks, positions[:count])
    indices = builder.reduce_axes("ReduceSum", create_op("Mul", has_rank, positions[:, None]), [1])
    return create_op("Cast", builder.remove_axes(indices, [1]), to=ir.DataType.INT64)
