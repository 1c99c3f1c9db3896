"""Rules for the ops that reshape, reorder, join or extend tensors."""

import numpy as np
import onnx_ir as ir

from graphlab.formats.ncnn.layers import SIDES_BY_AXIS, PaddingType
from graphlab.formats.ncnn.lowering.net import NetBuilder, Params
from graphlab.formats.ncnn.lowering.shape_expressions import derive_formulas
from graphlab.formats.ncnn.lowering.views import (
    Shape,
    compute_view_shape,
    list_non_unit_axes,
    merge_axes_around,
    multiply_dims,
)
from graphlab.formats.ncnn.shapes.blob_shape import MAX_RANK, list_axis_orders
from graphlab.formats.onnx.lowering import op_params
from graphlab.formats.onnx.lowering.lowerer import Blob
from graphlab.formats.onnx.rules.cleanup import get_permutation
from graphlab.formats.onnx.shape_inference.value_info import is_static
from graphlab.rewriting.pass_types import require, rule

_SWAP_MIDDLE_AXES = (0, 2, 1, 3)
_PADDING_TYPE_BY_MODE = {
    "constant": PaddingType.CONSTANT,
    "edge": PaddingType.REPLICATE,
    "reflect": PaddingType.REFLECT,
}


@rule("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout")
def lower_reshape(node: ir.Node, net: NetBuilder) -> Blob:
    """The elements keep their order, so a layer is emitted only once a consumer needs the shape."""
    x = node.inputs[0]
    output_shape = net.shape(node.outputs[0])
    if node.op_type == "Dropout":
        require(net.setting(node, "training_mode", 2) in (None, [False]), "it is training")
    if node.op_type == "Reshape":
        _record_dim_formulas(node, output_shape, net)
    if not net.is_constant(x):
        return net.get_mapped_blob(x)
    flat_shape = (net.array(x).size,)
    return Blob(net.materialize_shape(x, flat_shape), flat_shape)


def _record_dim_formulas(node: ir.Node, shape: Shape, net: NetBuilder) -> None:
    """Record how to compute the dynamic sizes of a Reshape's output, which no blob may have."""
    dynamic_dims = [dim for dim in shape if isinstance(dim, str)]
    if len(dynamic_dims) <= 1:
        element_count = multiply_dims(net.shape(node.inputs[0]))
        divisor = multiply_dims([dim for dim in shape if isinstance(dim, int)])
        for dim in dynamic_dims:
            if not net.is_computable(dim) and net.is_computable(element_count):
                net.dim_formulas[dim] = ("//", element_count, divisor)
        return
    for size, formula in zip(shape, derive_formulas(node.inputs[1], net), strict=True):
        if isinstance(size, str) and isinstance(formula, tuple):
            net.dim_formulas.setdefault(size, formula)


@rule("Transpose")
def lower_transpose(node: ir.Node, net: NetBuilder) -> Blob:
    """Permute reorders up to four axes. Moving an axis of size 1 moves no data, so it is free."""
    x = node.inputs[0]
    shape = net.shape(x)
    axis_order = [axis - len(shape) for axis in get_permutation(node, net)]
    non_unit_order = [axis for axis in axis_order if shape[axis] != 1]
    if non_unit_order == sorted(non_unit_order):
        return net.materialize_blob(x)
    if len(non_unit_order) > MAX_RANK:
        return _emit_staged_permutes(x, non_unit_order, net)

    axes = net.choose_axes(x)
    blob_order = tuple(axes.index(axis) for axis in axis_order if axis in axes)
    blob = Blob(net.materialize_view(x, axes), net.get_view_shape(x, axes))
    return emit_permute(blob, blob_order, net)


def emit_permute(blob: Blob, axis_order: tuple[int, ...], net: NetBuilder) -> Blob:
    order_type = list_axis_orders(len(axis_order)).index(axis_order)
    output = net.emit_layer("Permute", blob.value, order_type=order_type)
    return Blob(output, tuple(blob.shape[axis] for axis in axis_order))


def _emit_staged_permutes(x: ir.Value | None, target_order: list[int], net: NetBuilder) -> Blob:
    """Reorder over four axes by swapping two adjacent groups of axes at a time.

    Each swap views the tensor as four merged axes: [placed, skipped, moved, remaining].
    """
    shape = net.shape(x)
    blob = net.materialize_blob(x)
    current_order = sorted(target_order)
    for index, axis in enumerate(target_order):
        start = current_order.index(axis)
        if start == index:
            continue
        end = start + _count_common_prefix(current_order[start:], target_order[index:])
        placed = current_order[:index]
        skipped = current_order[index:start]
        moved = current_order[start:end]
        remaining = current_order[end:]

        sizes = []
        for group in (placed, skipped, moved, remaining):
            sizes.append(multiply_dims([shape[group_axis] for group_axis in group]))
        grouped_shape = tuple(sizes)
        grouped_blob = Blob(net.reshape_blob(blob, grouped_shape), grouped_shape)
        blob = emit_permute(grouped_blob, _SWAP_MIDDLE_AXES, net)
        current_order = placed + moved + skipped + remaining
    return blob


def _count_common_prefix(left: list[int], right: list[int]) -> int:
    max_length = min(len(left), len(right))
    for index in range(max_length):
        if left[index] != right[index]:
            return index
    return max_length


@rule("Concat")
def lower_concat(node: ir.Node, net: NetBuilder) -> Blob:
    """The axis is renumbered for the blob, which has no batch axis."""
    inputs = [value for value in node.inputs if value is not None and 0 not in net.shape(value)]
    # A constant can take any shape, so the view follows the first computed input.
    require(inputs, "a blob cannot be empty")
    view_source = next((value for value in inputs if value in net.value_map), inputs[0])
    view, axis = net.choose_view(view_source, node.attributes["axis"].value)
    blobs = [net.materialize_view(value, view) for value in inputs]
    return net.wrap_output(node, net.emit_layer("Concat", *blobs, axis=axis), view)


@rule("Pad")
def lower_pad(node: ir.Node, net: NetBuilder) -> Blob:
    """Padding has one parameter for each side of the three innermost axes."""
    require(
        all(net.is_constant(value) for value in node.inputs[1:] if value is not None),
        "its amounts must be constant, and not depend on dynamic sizes",
    )
    pads = op_params.parse_pads(node, net)  # [2, rank]: before and after each axis
    mode = node.attributes.get_string("mode", "constant")
    require(pads.min() >= 0 and mode != "wrap", "it cannot crop or wrap around")

    rank = pads.shape[1]
    padded_axes = [int(axis) - rank for axis in np.flatnonzero(pads.any(axis=0))]
    axes = net.choose_axes(node.inputs[0], padded_axes)
    if len(axes) == MAX_RANK:
        require(axes[0] not in padded_axes, "it cannot pad the first of four axes")

    fill_values = net.setting(node, "value", 2) or [0]
    params: Params = {"type": _PADDING_TYPE_BY_MODE[mode], "value": float(fill_values[0])}
    for axis, axis_name in zip(reversed(axes), "whd", strict=False):
        leading_side, trailing_side = SIDES_BY_AXIS[axis_name]
        params[leading_side], params[trailing_side] = pads[:, axis].tolist()
    return net.emit_op_layer("Padding", node, axes, **params)


@rule("Expand", "Tile")
def lower_tile(node: ir.Node, net: NetBuilder) -> Blob:
    """Expanding an axis of size 1 is tiling it."""
    x = node.inputs[0]
    output_shape = net.shape(node.outputs[0])
    all_axes = range(-len(output_shape), 0)
    input_shape = net.get_view_shape(x, all_axes)
    if node.op_type == "Tile":
        repeats = net.setting(node, "repeats", 1)
    else:
        repeats = _compute_repeats(input_shape, net.get_view_shape(node.outputs[0], all_axes))
    axes = list_non_unit_axes(output_shape) or [-1]
    if len(axes) <= MAX_RANK:
        return net.emit_op_layer("Tile", node, axes, repeats=[repeats[axis] for axis in axes])

    blob = net.materialize_blob(x)
    sizes = list(input_shape)
    for axis, repeat_count in enumerate(repeats):
        if repeat_count > 1:
            view = merge_axes_around(axis, len(sizes))
            merged = net.reshape_blob(blob, compute_view_shape(tuple(sizes), view))
            sizes[axis] = output_shape[axis]
            tiled = net.emit_layer("Tile", merged, repeats=[1, repeat_count, 1])
            blob = Blob(tiled, compute_view_shape(tuple(sizes), view))
    return blob


def _compute_repeats(input_shape: Shape, output_shape: Shape) -> list[int]:
    repeats = []
    for input_size, output_size in zip(input_shape, output_shape, strict=True):
        if input_size == output_size:
            repeats.append(1)
        else:
            require(is_static([input_size, output_size]), "it cannot expand to a dynamic size")
            repeats.append(int(output_size))
    return repeats


@rule("DepthToSpace", "SpaceToDepth")
def lower_pixel_shuffle(node: ir.Node, net: NetBuilder) -> Blob:
    """PixelShuffle and Reorg. Their mode is 1 if the channel varies faster than the block index."""
    axes = net.choose_channels_first_axes(node.inputs[0])
    block_size = node.attributes["blocksize"].value
    mode = int(node.attributes.get_string("mode", "DCR") == "DCR")
    if node.op_type == "SpaceToDepth":
        return net.emit_op_layer("Reorg", node, axes, stride=block_size, mode=mode)
    return net.emit_op_layer("PixelShuffle", node, axes, upscale_factor=block_size, mode=mode)
