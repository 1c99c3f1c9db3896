"""Decompositions of the ops that read or write elements at a tensor of indices."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.lowering.decompositions.op_builder import (
    OpBuilder,
    Size,
    to_indices,
)
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.rewriting.pass_types import require, rule

_COMBINING_OP_BY_REDUCTION = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
_MAX_INDEXED_ELEMENTS = 2**25
"""Each element needs an index of 8 bytes during the conversion."""
_MAX_COMPUTED_UPDATES = 64
"""Each takes a pass over the whole tensor."""


@rule("GatherND", "GatherElements")
def decompose_computed_gather(node: ir.Node, context: OnnxContext) -> ir.Value:
    """The coordinates times the strides are the indices of a Gather on the flattened axes."""
    builder = OpBuilder(context)
    x, indices = node.inputs
    sizes = builder.read_sizes(x)
    row_sizes: list[Size] = []
    positions = context.op("Cast", indices, to=ir.DataType.INT64)
    if node.op_type == "GatherElements":
        offset_rank = len(sizes)
        axis = node.attributes.get_int("axis", 0) % offset_rank
        wrapped = context.op("Mod", positions, builder.join_sizes([sizes[axis]]))
        offsets = _multiply_by_stride(wrapped, sizes, axis, builder)
        implicit_axes = [other_axis for other_axis in range(offset_rank) if other_axis != axis]
    else:
        offset_rank = context.rank(indices) - 1
        batch_rank = node.attributes.get_int("batch_dims", 0)
        indexed_rank = batch_rank + context.get_static_shape(indices, offset_rank)[0]
        sizes, row_sizes = sizes[:indexed_rank], sizes[indexed_rank:]
        offsets = _flatten_indices(positions, sizes[batch_rank:], builder)
        offsets = builder.remove_axes(offsets, [offset_rank])
        implicit_axes = list(range(batch_rank))

    # Along the other axes, the coordinate is the position in the tensor of indices.
    for axis in implicit_axes:
        if context.shape(indices)[axis] != 1:
            coordinates = builder.create_range(builder.read_size(indices, axis))
            coordinates = builder.insert_axes(coordinates, range(1, offset_rank - axis))
            steps = _multiply_by_stride(coordinates, sizes, axis, builder)
            offsets = context.op("Add", offsets, steps)
    return context.op("Gather", builder.reshape_tensor(x, [-1, *row_sizes]), offsets)


def _multiply_by_stride(
    coordinates: ir.Value, sizes: Sequence[Size], axis: int, builder: OpBuilder
) -> ir.Value:
    stride = builder.multiply_sizes(sizes[axis + 1 :])
    return builder.create_op("Mul", coordinates, builder.join_sizes([stride]))


@rule("ScatterND", "ScatterElements", "GatherND", "GatherElements")
def decompose_constant_indexing(node: ir.Node, context: OnnxContext) -> ir.Value:
    """With constant indices, the source of each element of the result is known.

    An assignment to a slice, which exporters write as a scatter, becomes Slice and Concat. Any
    other selection becomes a Gather on the flattened tensor.
    """
    builder = OpBuilder(context)
    x = node.inputs[0]
    require(context.is_constant(node.inputs[1]), "its indices are computed")
    shape = context.get_static_shape(x)
    require(0 < math.prod(shape) <= _MAX_INDEXED_ELEMENTS, "it is empty or too large")
    offsets = _compute_offsets(node, shape, context)
    require(offsets.size, "it selects nothing")
    if node.op_type.startswith("Gather"):
        return builder.gather_axis(builder.reshape_tensor(x, [-1]), 0, offsets)

    offsets = offsets.ravel()
    updates = builder.reshape_tensor(node.inputs[2], [-1])
    reduction = node.attributes.get_string("reduction", "none")
    if reduction != "none":
        require(len(np.unique(offsets)) == len(offsets), "it updates an element several times")
        old_values = builder.gather_axis(builder.reshape_tensor(x, [-1]), 0, offsets)
        updates = context.op(_COMBINING_OP_BY_REDUCTION[reduction], old_values, updates)

    if ranges := _match_box(offsets, shape):
        box = builder.reshape_tensor(updates, [len(axis_range) for axis_range in ranges])
        return _assign_box(context.op("Identity", x), box, ranges, shape, 0, builder)
    sources: np.ndarray = np.arange(math.prod(shape))
    sources[offsets] = len(sources) + np.arange(len(offsets))
    candidates = context.op("Concat", builder.reshape_tensor(x, [-1]), updates, axis=0)
    return builder.gather_axis(candidates, 0, sources.reshape(shape))


def _compute_offsets(node: ir.Node, shape: list[int], context: OnnxContext) -> np.ndarray:
    """The flat index of each element that `node` reads or writes in its first input."""
    indices = context.array(node.inputs[1])
    if node.op_type.endswith("Elements"):
        coordinates: list[np.ndarray] = list(np.indices(indices.shape, sparse=True))
        coordinates[node.attributes.get_int("axis", 0)] = indices
    else:
        batch_rank = node.attributes.get_int("batch_dims", 0)
        batch_coordinates = np.indices(indices.shape[:-1], sparse=True)[:batch_rank]
        coordinates = [*batch_coordinates, *np.moveaxis(indices, -1, 0)]
    for size, axis_indices in zip(shape, coordinates, strict=False):
        require(((-size <= axis_indices) & (axis_indices < size)).all(), "an index is out of range")
    return np.asarray(np.arange(math.prod(shape)).reshape(shape)[tuple(coordinates)])


def _match_box(offsets: np.ndarray, shape: list[int]) -> list[range] | None:
    """The range along each axis, if `offsets` lists the elements of a slice in their order."""
    first_corner, last_corner = np.transpose(np.unravel_index(offsets[[0, -1]], shape)).tolist()
    ranges = [range(first, last + 1) for first, last in zip(first_corner, last_corner, strict=True)]
    if math.prod(map(len, ranges)) != len(offsets):
        return None
    box_offsets = np.ravel_multi_index(np.ix_(*ranges), shape)
    return ranges if np.array_equal(box_offsets.ravel(), offsets) else None


def _assign_box(
    x: ir.Value, box: ir.Value, ranges: list[range], shape: list[int], axis: int, builder: OpBuilder
) -> ir.Value:
    """`x` with `box` at `ranges`. Along the axes before `axis`, the two have the same sizes."""
    partial_axes = [index for index in range(axis, len(shape)) if len(ranges[index]) < shape[index]]
    if not partial_axes:
        return box
    axis = partial_axes[0]
    start, end = ranges[axis].start, ranges[axis].stop
    parts = [box]
    if len(partial_axes) > 1:
        middle = builder.slice_axis(x, axis, start, end)
        parts = [_assign_box(middle, box, ranges, shape, axis + 1, builder)]
    if start > 0:
        parts.insert(0, builder.slice_axis(x, axis, 0, start))
    if end < shape[axis]:
        parts.append(builder.slice_axis(x, axis, end))
    return builder.create_op("Concat", *parts, axis=axis)


@rule("ScatterND", "ScatterElements")
def decompose_computed_scatter(node: ir.Node, context: OnnxContext) -> ir.Value:
    """Each of a few updates is a Where, at the positions that equal its index."""
    builder = OpBuilder(context)
    x, indices, updates = node.inputs
    shape = context.get_static_shape(x)
    index_shape = context.get_static_shape(indices)
    indices = context.op("Cast", indices, to=ir.DataType.INT64)
    if node.op_type == "ScatterElements":
        axis = node.attributes.get_int("axis", 0) % len(shape)
        update_count = index_shape[axis]
        index_shape[axis] = shape[axis]
        require(index_shape == shape, "its computed indices cover only a part of its input")
        positions = np.indices(shape, sparse=True)[axis]
        offsets = context.op("Mod", indices, np.int64(shape[axis]))  # an index may be negative
    else:  # the indexed axes are merged, which makes it a scatter of rows
        axis = 0
        indexed_shape = shape[: index_shape[-1]]
        update_count = math.prod(index_shape[:-1])
        positions = np.arange(math.prod(indexed_shape))[:, None]
        offsets = builder.reshape_tensor(_flatten_indices(indices, indexed_shape, builder), [-1, 1])
        x = builder.reshape_tensor(x, [len(positions), -1])
        updates = builder.reshape_tensor(updates, [update_count, -1])
    require(
        update_count <= _MAX_COMPUTED_UPDATES,
        f"it takes at most {_MAX_COMPUTED_UPDATES} computed indices",
    )

    reduction = node.attributes.get_string("reduction", "none")
    for index in range(update_count):
        offset = builder.slice_axis(offsets, axis, index, index + 1)
        update = builder.slice_axis(updates, axis, index, index + 1)
        if reduction != "none":
            update = context.op(_COMBINING_OP_BY_REDUCTION[reduction], x, update)
        x = context.op("Where", context.op("Equal", offset, to_indices(positions)), update, x)
    return builder.reshape_tensor(x, shape)


def _flatten_indices(indices: ir.Value, sizes: Sequence[Size], builder: OpBuilder) -> ir.Value:
    """The flat index into `sizes` of the coordinates on the last axis, which keeps size 1."""
    strides = builder.join_sizes(
        [builder.multiply_sizes(sizes[i + 1 :]) for i in range(len(sizes))]
    )
    coordinates = builder.create_op("Mod", indices, builder.join_sizes(sizes))  # some are negative
    return builder.reduce_axes("ReduceSum", builder.create_op("Mul", coordinates, strides), [-1])
