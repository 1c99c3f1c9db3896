"""Decompositions of the ops that cut, extend or rearrange a tensor."""

import itertools
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.lowering import op_params
from graphlab.formats.onnx.lowering.decompositions.op_builder import (
    END_OF_AXIS,
    OpBuilder,
    Size,
)
from graphlab.formats.onnx.rules.cleanup import parse_slice_ranges
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.rewriting.pass_types import require, rule


@rule("Slice")
def decompose_slice(node: ir.Node, context: OnnxContext) -> ir.Value:
    """A Slice along several axes is one for each axis. Along one axis, it is a Gather."""
    builder = OpBuilder(context)
    x = node.inputs[0]
    ranges = parse_slice_ranges(node, context)
    if len(ranges) > 1:
        for axis, (start, end, step) in ranges.items():
            x = builder.slice_axis(x, axis, start, end, step)
        return context.op("Identity", x)
    ((axis, (start, end, step)),) = ranges.items()
    size = context.shape(x)[axis]
    require(isinstance(size, int), "its axis is dynamic")
    start = max(start, -int(size))  # in reverse, ONNX clamps to the first element, unlike Python
    indices = range(int(size))[start:end:step]
    require(indices, "it selects nothing")
    return builder.gather_axis(x, axis, indices)


@rule("Split")
def decompose_split(node: ir.Node, context: OnnxContext) -> list[ir.Value]:
    """Equal parts of a dynamic axis are Slices of Ceil(size / count) elements each."""
    builder = OpBuilder(context)
    x = node.inputs[0]
    require(not context.setting(node, "split", 1), "its sizes are given")
    axis = node.attributes.get_int("axis", 0)
    count = len(node.outputs)
    size = builder.join_sizes([builder.read_size(x, axis)])
    part_size = context.op("Div", context.op("Add", size, np.int64(count - 1)), np.int64(count))
    inner_bounds = [builder.multiply_sizes([part_size, index]) for index in range(1, count)]
    bounds: list[Size] = [0, *inner_bounds, END_OF_AXIS]
    return [builder.slice_axis(x, axis, start, end) for start, end in itertools.pairwise(bounds)]


@rule("Pad")
def decompose_pad(node: ir.Node, context: OnnxContext) -> ir.Value:
    """Negative padding is a Slice. Then each axis is a Concat of its borders and the tensor."""
    builder = OpBuilder(context)
    source = node.inputs[0]
    mode = node.attributes.get_string("mode", "constant")
    fill_value = np.array(context.setting(node, "value", 2) or [0], context.dtype(source))
    pads = op_params.parse_pads(node, context).T.tolist()
    sizes = builder.read_sizes(source)

    def add_to_size(x: ir.Value, axis: int, difference: int) -> None:
        size = sizes[axis]
        sizes[axis] = (
            size + difference if isinstance(size, int) else builder.read_dynamic_size(x, axis)
        )

    x = context.op("Identity", source)
    for axis, axis_pads in enumerate(pads):
        start, end = (min(pad, 0) for pad in axis_pads)
        if start or end:
            x = builder.slice_axis(x, axis, -start, end or END_OF_AXIS)
            add_to_size(x, axis, start + end)

    for axis, axis_pads in enumerate(pads):
        before, after = (max(pad, 0) for pad in axis_pads)
        if not before and not after:
            continue
        parts = []
        if mode != "constant":
            for indices in _compute_border_indices(mode, sizes[axis], before, after):
                parts.append(builder.gather_axis(x, axis, indices) if len(indices) else None)
        else:
            for count in (before, after):
                border_sizes = [*sizes[:axis], count, *sizes[axis + 1 :]]
                parts.append(builder.expand_tensor(fill_value, border_sizes) if count else None)
        x = context.op("Concat", *filter(None, (parts[0], x, parts[1])), axis=axis)
        add_to_size(x, axis, before + after)
    return x


def _compute_border_indices(
    mode: Any, size: Size, before: int, after: int
) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(size, int):
        indices = np.arange(size)
    else:
        require(mode != "wrap" or max(before, after) == 1, "it may wrap around several times")
        # These count from both ends, so they hold at every size.
        indices = np.concatenate([np.arange(before + after + 1), np.arange(-before - after - 1, 0)])
    padded = np.pad(indices, (before, after), mode)
    return padded[:before], padded[len(padded) - after :]


@rule("DepthToSpace", "SpaceToDepth")
def decompose_pixel_shuffle(node: ir.Node, context: OnnxContext) -> ir.Value:
    """A Transpose moves the two axes of a block between the channels and the image."""
    builder = OpBuilder(context)
    x = node.inputs[0]
    block = node.attributes["blocksize"].value
    batch, channels, height, width = context.get_static_shape(x)
    is_depth_first = node.attributes.get_string("mode", "DCR") == "DCR"
    if node.op_type == "SpaceToDepth":
        sizes = [batch, channels, height // block, block, width // block, block]
        axis_order = (0, 3, 5, 1, 2, 4) if is_depth_first else (0, 1, 3, 5, 2, 4)
    elif is_depth_first:
        sizes = [batch, block, block, -1, height, width]
        axis_order = (0, 3, 4, 1, 5, 2)
    else:
        sizes = [batch, -1, block, block, height, width]
        axis_order = (0, 1, 4, 2, 5, 3)
    transposed = builder.transpose_tensor(builder.reshape_tensor(x, sizes), axis_order)
    return builder.reshape_tensor(transposed, context.get_static_shape(node.outputs[0]))
