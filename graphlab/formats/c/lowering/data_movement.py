"""Rules for the ops that are views or strided copies."""

from typing import NamedTuple

import onnx_ir as ir

from graphlab.formats.c.lowering.lowerer import CLowerer, set_output_shape
from graphlab.formats.c.lowering.strides import get_natural_order, permute_items, split_at_axes
from graphlab.formats.onnx.lowering import op_params
from graphlab.formats.onnx.lowering.lowerer import Blob
from graphlab.formats.onnx.rules.cleanup import get_permutation, parse_slice_ranges
from graphlab.rewriting.pass_types import require, rule


class _Loop(NamedTuple):
    size: int
    stride: int
    """In the source. A stride of 0 repeats."""


type _LoopsByAxis = list[list[_Loop]]
"""For each axis of the output, the nested loops that fill it."""


@rule("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout")
def lower_reshape(node: ir.Node, lowerer: CLowerer) -> Blob:
    """A Reshape costs nothing, once the axes lie in their natural order."""
    if node.op_type == "Dropout":
        require(lowerer.setting(node, "training_mode", 2) in (None, [False]), "it is training")
    return Blob(lowerer.arrange_value(node.inputs[0]), lowerer.get_dims(node.outputs[0]))


@rule("Transpose")
def lower_transpose(node: ir.Node, lowerer: CLowerer) -> Blob:
    """The data stays where it is, and only its axes are renumbered."""
    permutation = get_permutation(node, lowerer)
    x = lowerer.get_blob(node.inputs[0])
    order = tuple(permutation.index(axis) for axis in x.axis_order)
    return Blob(x.value, lowerer.get_dims(node.outputs[0]), order)


@rule("Slice", "Split")
def lower_slice(node: ir.Node, lowerer: CLowerer) -> Blob | list[Blob]:
    """A copy that starts at an offset, and may have a step."""
    x = node.inputs[0]
    shape = lowerer.get_dims(x)
    if node.op_type == "Split":
        return _lower_split(node, node.attributes.get_int("axis", 0) % len(shape), lowerer)
    starts = {}
    steps = {}
    for axis, (start, _, step) in parse_slice_ranges(node, lowerer).items():
        index = start + shape[axis] if start < 0 else start
        starts[axis] = min(max(index, 0), shape[axis] - 1)
        steps[axis] = step
    return _emit_slice(x, node.outputs[0], starts, steps, lowerer)


def _lower_split(node: ir.Node, axis: int, lowerer: CLowerer) -> list[Blob]:
    blobs = []
    start = 0
    for output, size in zip(node.outputs, op_params.parse_split_sizes(node, lowerer), strict=False):
        blobs.append(_emit_slice(node.inputs[0], output, {axis: start}, {}, lowerer))
        start += size
    return blobs


def _emit_slice(
    x: ir.Value | None,
    output: ir.Value,
    starts: dict[int, int],
    steps: dict[int, int],
    lowerer: CLowerer,
) -> Blob:
    """`starts` and `steps` are by axis."""
    order = lowerer.get_axis_order(x)
    strides = lowerer.get_strides(x)
    shape = lowerer.get_dims(output)
    offset = sum(start * strides[axis] for axis, start in starts.items())
    read_strides = [strides[axis] * steps.get(axis, 1) for axis in order]
    source = lowerer.arrange_value(x, order)
    copy = lowerer.emit_copy(source, permute_items(shape, order), read_strides, offset)
    return Blob(copy, shape, order)


@rule("Expand", "Tile", "DepthToSpace", "SpaceToDepth")
def lower_rearrangement(node: ir.Node, lowerer: CLowerer) -> Blob:
    """One copy, which splits an axis in two where it must. A stride of 0 repeats."""
    x = node.inputs[0]
    shape = lowerer.get_dims(node.outputs[0])
    source = lowerer.get_blob(x)
    if not shape:
        return source
    added_rank = len(shape) - len(source.shape)
    source_loops = [_Loop(1, 0)] * added_rank
    source_loops += map(_Loop, lowerer.get_dims(x), lowerer.get_strides(x), strict=True)
    if node.op_type in ("Expand", "Tile"):
        order = get_natural_order(len(shape)) if added_rank else source.axis_order
        loops_by_axis = _build_repeat_loops(source_loops, shape)
    elif node.op_type == "DepthToSpace":
        order = lowerer.get_channels_last_order(x)
        loops_by_axis = _build_depth_to_space_loops(node, source_loops)
    else:
        order = lowerer.get_channels_last_order(x)
        loops_by_axis = _build_space_to_depth_loops(node, source_loops)
    loops = []
    for axis in order:
        loops += loops_by_axis[axis]
    sizes = [loop.size for loop in loops]
    copy = lowerer.emit_copy(source.value, sizes, [loop.stride for loop in loops])
    set_output_shape(copy, permute_items(shape, order))
    return Blob(copy, shape, order)


def _build_repeat_loops(source_loops: list[_Loop], shape: tuple[int, ...]) -> _LoopsByAxis:
    pairs = zip(source_loops, shape, strict=True)
    return [[_Loop(size // loop.size, 0), loop] for loop, size in pairs]


def _has_channel_major_blocks(node: ir.Node) -> bool:
    """Whether the depth axis is [channel, row, column], and not [row, column, channel]."""
    return node.attributes.get_string("mode", "DCR") == "CRD"


def _build_depth_to_space_loops(node: ir.Node, source_loops: list[_Loop]) -> _LoopsByAxis:
    batch, depth, height, width = source_loops
    block_size = node.attributes["blocksize"].value
    channel_count = depth.size // block_size**2
    if _has_channel_major_blocks(node):
        channel_stride = depth.stride * block_size**2
        column_stride = depth.stride
    else:
        channel_stride = depth.stride
        column_stride = depth.stride * channel_count
    return [
        [batch],
        [_Loop(channel_count, channel_stride)],
        [height, _Loop(block_size, column_stride * block_size)],
        [width, _Loop(block_size, column_stride)],
    ]


def _build_space_to_depth_loops(node: ir.Node, source_loops: list[_Loop]) -> _LoopsByAxis:
    batch, channels, height, width = source_loops
    block_size = node.attributes["blocksize"].value
    block = [_Loop(block_size, height.stride), _Loop(block_size, width.stride)]
    return [
        [batch],
        [channels, *block] if _has_channel_major_blocks(node) else [*block, channels],
        [_Loop(height.size // block_size, height.stride * block_size)],
        [_Loop(width.size // block_size, width.stride * block_size)],
    ]


@rule("Concat")
def lower_concat(node: ir.Node, lowerer: CLowerer) -> Blob:
    """Row by row, each input's segment is copied after that of the one before."""
    inputs = [value for value in filter(None, node.inputs) if 0 not in lowerer.shape(value)]
    natural_order = get_natural_order(lowerer.rank(inputs[0]))
    input_orders = map(lowerer.get_axis_order, inputs)
    order = next((order for order in input_orders if order != natural_order), natural_order)
    axis = natural_order[node.attributes["axis"].value]
    views = [split_at_axes(lowerer.get_dims(value), order, axis) for value in inputs]
    return lowerer.emit_result(
        "concat",
        node,
        order,
        *[lowerer.arrange_value(value, order) for value in inputs],
        outer=views[0]["outer"],
        count=len(inputs),
        widths=[view["size"] * view["inner"] for view in views],
    )


RULES = [lower_reshape, lower_transpose, lower_slice, lower_rearrangement, lower_concat]
