"""Rules for Gather."""

import numpy as np
import onnx_ir as ir

from graphlab.formats.ncnn.layers import GridPaddingMode, GridSampleType
from graphlab.formats.ncnn.lowering.cropping import Bounds, crop_blob
from graphlab.formats.ncnn.lowering.data_movement import emit_permute
from graphlab.formats.ncnn.lowering.dynamic_sizes import emit_size
from graphlab.formats.ncnn.lowering.net import NetBuilder
from graphlab.formats.ncnn.lowering.numerics import Operand, emit_binary
from graphlab.formats.ncnn.lowering.views import Shape, multiply_dims
from graphlab.formats.onnx.lowering.lowerer import Blob
from graphlab.formats.onnx.shape_inference.value_info import SLICE_END_SENTINEL, SymbolicDim
from graphlab.rewriting.pass_types import require, rule

_MAX_CROPPED_RANGES = 8
"""Each range of consecutive indices takes one Crop layer."""
_MAX_SAMPLED_SIZE = 2**21
"""Along a longer axis, a float32 coordinate could round to the next element."""
_SWAP_LAST_AXES = (0, 2, 1)


@rule("Gather")
def lower_embedding(node: ir.Node, net: NetBuilder) -> Blob:
    """A lookup of an input's indices in a constant table is Embed."""
    table = net.array(node.inputs[0])
    indices = net.get_mapped_blob(node.inputs[1])
    is_row_lookup = node.attributes.get_int("axis", 0) == 0 and table.dtype == np.float32
    require(is_row_lookup and indices.value in net.index_limits, "it is not an embedding")
    return net.emit_embedding(table, indices)


@rule("Gather")
def lower_cropped_gather(node: ir.Node, net: NetBuilder) -> Blob:
    """Constant indices become one Crop for each range of consecutive ones."""
    x = node.inputs[0]
    indices = net.array(node.inputs[1]).ravel()
    view, blob_axis = net.choose_view(x, node.attributes.get_int("axis", 0))
    shape = net.get_view_shape(x, view)
    axis_size = shape[blob_axis]
    if isinstance(axis_size, int):
        indices = indices % axis_size
    ranges = _find_consecutive_ranges(indices)
    require(0 < len(ranges) <= _MAX_CROPPED_RANGES, "its indices are scattered")

    blob = Blob(net.materialize_view(x, view), shape)
    parts = [crop_blob(blob, {blob_axis: bounds}, net) for bounds in ranges]
    output = parts[0] if len(parts) == 1 else net.emit_layer("Concat", *parts, axis=blob_axis)
    output_sizes = list(shape)
    output_sizes[blob_axis] = indices.size
    return Blob(output, tuple(output_sizes))


def _find_consecutive_ranges(indices: np.ndarray) -> list[Bounds]:
    """The start and end of each sequence of consecutive `indices`, which may be negative."""
    if not indices.size:
        return []
    # -1 and 0 are consecutive numbers, but lie at opposite ends of the axis.
    is_boundary = (np.diff(indices) != 1) | (indices[1:] == 0)
    ranges: list[Bounds] = []
    for sequence in np.split(indices, np.flatnonzero(is_boundary) + 1):
        last_index = int(sequence[-1])
        end = SLICE_END_SENTINEL if last_index == -1 else last_index + 1
        ranges.append((int(sequence[0]), end))
    return ranges


@rule("Gather")
def lower_sampled_gather(node: ir.Node, net: NetBuilder) -> Blob:
    """GridSample reads the nearest pixels of an image of one row, which is the gathered axis.

    All other axes become its channels.
    """
    x, indices = node.inputs
    shape = net.shape(x)
    axis = node.attributes.get_int("axis", 0) % len(shape)
    size = shape[axis]
    require(not isinstance(size, int) or size <= _MAX_SAMPLED_SIZE, "its axis is too long")
    outer_size = multiply_dims(shape[:axis])
    inner_size = multiply_dims(shape[axis + 1 :])
    index_count = multiply_dims(net.shape(indices))

    blob = net.materialize_blob(x)
    if inner_size != 1:
        blob = _swap_last_axes(blob, (outer_size, size, inner_size), net)
    channel_count = multiply_dims([outer_size, inner_size])
    output = net.emit_layer(
        "GridSample",
        net.reshape_blob(blob, (channel_count, 1, size)),
        _emit_grid(indices, index_count, size, net),
        sample_type=GridSampleType.NEAREST,
        padding_mode=GridPaddingMode.ZEROS,
        align_corner=1,
        permute_fusion=1,
    )
    blob = Blob(output, (channel_count, 1, index_count))
    if inner_size == 1:
        return blob
    return _swap_last_axes(blob, (outer_size, inner_size, index_count), net)


def _swap_last_axes(blob: Blob, shape: Shape, net: NetBuilder) -> Blob:
    return emit_permute(Blob(net.reshape_blob(blob, shape), shape), _SWAP_LAST_AXES, net)


def _emit_grid(
    indices: ir.Value | None, index_count: SymbolicDim, size: SymbolicDim, net: NetBuilder
) -> ir.Value:
    """Coordinates from -1 to 1 as [2, 1, indices]. In an image of one row, y has no effect."""
    if net.is_constant(indices) and isinstance(size, int):
        coordinates = net.array(indices).ravel() % size * 2 / max(size - 1, 1) - 1
        require(coordinates.size, "a blob cannot be empty")
        return net.emit_constant(np.tile(coordinates, 2), (2, 1, index_count))

    size_operand: Operand
    step: Operand
    if isinstance(size, int):
        size_operand = size
        step = 2 / max(size - 1, 1)
    else:
        size_operand = emit_size(size, net)
        last_index = emit_binary("max", emit_binary("sub", size_operand, 1, net), 1, net)
        step = emit_binary("div", 2, last_index, net)
    blob = net.materialize_shape(indices, (1, 1, index_count))
    minus_one_if_negative = net.emit_layer("Clip", blob, min=-1.0, max=0.0)
    blob = emit_binary(
        "sub", blob, emit_binary("mul", minus_one_if_negative, size_operand, net), net
    )
    row = emit_binary("sub", emit_binary("mul", blob, step, net), 1, net)
    return net.emit_layer("Concat", row, row, axis=0)
