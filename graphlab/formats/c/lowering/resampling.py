"""Rules for the ops whose output elements are weighted sums of a few inputs, mostly by a table."""

from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.formats.c.lowering.lowerer import MAX_EXACT_INTEGER, CLowerer
from graphlab.formats.c.lowering.strides import get_natural_order, permute_items, split_at_axes
from graphlab.formats.onnx.lowering import op_params
from graphlab.formats.onnx.lowering.lowerer import Blob
from graphlab.model.graph import get_attributes
from graphlab.rewriting.pass_types import MatchFailure, require, rule

_MAX_RESIZED_AXIS_SIZE = 4096
"""Deriving the table takes an identity matrix of the axis's size."""
_FILL_INDEX = -1
_IMAGE_RANK = 4
_SAMPLING_MODES = ("nearest", "linear", "cubic")
_PADDING_MODES = ("zeros", "border", "reflection")
_MIN_RESIZE_OPSET = 11
_RESIZE_SCALES_INPUT = 2
_RESIZE_SIZES_INPUT = 3


def _emit_resample(
    x: Blob,
    axis: int,
    indices: np.ndarray,
    lowerer: CLowerer,
    weights: np.ndarray | float = 1.0,
    fill: float = 0.0,
) -> Blob:
    """`indices` has a row for each output element along `axis`, and a column for each tap."""
    entries = np.stack(np.broadcast_arrays(indices, weights), -1)
    table = lowerer.create_layer_weight("table", entries)
    output_size, tap_count = indices.shape
    shape = (*x.shape[:axis], output_size, *x.shape[axis + 1 :])
    sizes = split_at_axes(x.shape, x.axis_order, axis)
    require(sizes["size"] <= MAX_EXACT_INTEGER, "its axis is too long")
    output = lowerer.emit_layer(
        "resample",
        x.value,
        table,
        shape=permute_items(shape, x.axis_order),
        **sizes,
        count=output_size,
        taps=tap_count,
        fill=float(fill),
    )
    return Blob(output, shape, x.axis_order)


@rule("Gather")
def lower_gather(node: ir.Node, lowerer: CLowerer) -> Blob:
    """Constant indices become a table."""
    x, indices = node.inputs
    require(lowerer.is_constant(indices), "its indices must be constant")
    shape = lowerer.get_dims(x)
    axis = node.attributes.get_int("axis", 0) % len(shape)
    keeps_rank = lowerer.rank(indices) == 1
    source = lowerer.get_blob(x, None if keeps_rank else get_natural_order(len(shape)))
    index_column = lowerer.array(indices).reshape(-1, 1)
    is_in_range = -shape[axis] <= index_column.min() and index_column.max() < shape[axis]
    require(bool(is_in_range), "its indices must be in range")
    y = _emit_resample(source, axis, index_column % shape[axis], lowerer)
    return y if keeps_rank else Blob(y.value, lowerer.get_dims(node.outputs[0]))


@rule("Pad")
def lower_pad(node: ir.Node, lowerer: CLowerer) -> Blob:
    """For each axis, a table gives the source index of each element."""
    y = lowerer.get_blob(node.inputs[0])
    fill = (lowerer.setting(node, "value", 2) or [0])[0]
    is_integer = lowerer.dtype(node.inputs[0]).kind != "f"
    require(not is_integer or abs(fill) <= MAX_EXACT_INTEGER, "its integers must be below 2²⁴")
    mode = node.attributes.get_string("mode", "constant")
    for axis, (before, after) in enumerate(op_params.parse_pads(node, lowerer).T):
        if before or after:
            indices = _compute_padded_indices(int(y.shape[axis]), before, after, mode)
            y = _emit_resample(y, axis, indices[:, None], lowerer, fill=fill)
    return y


def _compute_padded_indices(size: int, before: int, after: int, mode: Any) -> np.ndarray:
    """A negative amount crops."""
    indices = np.arange(max(-before, 0), size + min(after, 0))
    amounts = (max(before, 0), max(after, 0))
    if mode == "constant":
        return np.pad(indices, amounts, constant_values=_FILL_INDEX)
    return np.pad(indices, amounts, mode)


@rule("Resize")
def lower_resize(node: ir.Node, lowerer: CLowerer) -> Blob:
    """Resizing is linear and separable. Each axis's table is a resized identity matrix."""
    x = node.inputs[0]
    shape = lowerer.get_dims(x)
    output_shape = lowerer.get_dims(node.outputs[0])
    is_stretched = node.attributes.get_string("keep_aspect_ratio_policy", "stretch") == "stretch"
    require(lowerer.opset >= _MIN_RESIZE_OPSET and is_stretched, "it cannot keep the aspect ratio")
    coordinate_mode = node.attributes.get_string("coordinate_transformation_mode")
    require(coordinate_mode != "tf_crop_and_resize", "it cannot crop")
    scales = _read_scales(node, len(shape), lowerer)
    y = lowerer.get_blob(x)
    for axis in reversed(y.axis_order):
        scale = None if scales is None else scales.get(axis, 1)
        if shape[axis] == output_shape[axis] and scale in (None, 1):
            continue
        matrix = _compute_resize_matrix(node, shape[axis], output_shape[axis], scale, lowerer)
        tap_count = max(np.count_nonzero(matrix, 1).max(), 1)
        nonzero_first = np.argsort(matrix == 0, 1, kind="stable")
        indices = nonzero_first[:, :tap_count]
        y = _emit_resample(y, axis, indices, lowerer, np.take_along_axis(matrix, indices, 1))
    return y


def _read_scales(node: ir.Node, rank: int, lowerer: CLowerer) -> dict[int, float] | None:
    """The scale of each resized axis, or None if the op has sizes instead."""
    if len(node.inputs) > _RESIZE_SIZES_INPUT and node.inputs[_RESIZE_SIZES_INPUT] is not None:
        return None
    axes = [axis % rank for axis in node.attributes.get_ints("axes") or range(rank)]
    return dict(zip(axes, lowerer.array(node.inputs[_RESIZE_SCALES_INPUT]).tolist(), strict=True))


def _compute_resize_matrix(
    node: ir.Node, size: int, output_size: int, scale: float | None, lowerer: CLowerer
) -> np.ndarray:
    """The [output_size, size] matrix by which ONNX Runtime resizes one axis."""
    limit = _MAX_RESIZED_AXIS_SIZE
    require(size <= limit, f"it resizes axes of up to {limit:,}")
    if scale is None:
        inputs = [ir.Value(name="x"), None, None, ir.Value(name="sizes")]
        argument = np.array([1, size, 1, output_size])
    else:
        inputs = [ir.Value(name="x"), None, ir.Value(name="scales")]
        argument = np.array([1, 1, 1, scale], np.float32)
    attributes = ir.convenience.convert_attributes(get_attributes(node) | {"axes": None})
    probe = ir.Node("", "Resize", inputs, attributes, outputs=[ir.Value(name="y")], name="probe")
    identity = np.eye(size, dtype=np.float32).reshape(1, size, 1, size)
    try:
        (resized,) = lowerer.runtime.create_kernel(probe)(identity, argument)
    except Exception as error:  # ONNX Runtime's errors share no base class
        cause = lowerer.runtime.describe_error(error)
        raise MatchFailure(f"its sampling cannot be worked out: {cause}") from None
    return resized[0, :, 0].T


@rule("GridSample")
def lower_grid_sample(node: ir.Node, lowerer: CLowerer) -> Blob:
    """Its points are known only at run time, so it computes each one's taps itself."""
    x, grid = node.inputs
    require(lowerer.rank(x) == _IMAGE_RANK, "it samples only 2-D images")
    # Both names become identifiers in the source.
    sampling = node.attributes.get_string("mode", "linear").removeprefix("bi")
    padding = node.attributes.get_string("padding_mode", "zeros")
    require(sampling in _SAMPLING_MODES and padding in _PADDING_MODES, "its mode is not known")
    order = lowerer.get_channels_last_order(x)
    _, height, width, _ = lowerer.get_dims(grid)
    fields: dict[str, Any] = {
        "in": permute_items(lowerer.get_dims(x), order),
        "count": height * width,
        "aligns_corners": node.attributes.get_int("align_corners", 0),
        "sampling": sampling.upper(),
        "padding": padding.upper(),
    }
    inputs = lowerer.arrange_value(x, order), lowerer.arrange_value(grid)
    return lowerer.emit_result("grid_sample", node, order, *inputs, **fields)


RULES = [lower_gather, lower_pad, lower_resize, lower_grid_sample]
