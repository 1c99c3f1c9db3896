"""Shape rules for the layers that work on images: convolution, pooling, resizing and detection."""

from typing import NamedTuple

import numpy as np

from graphlab.formats.ncnn.layers import (
    CONVOLUTION_LAYERS,
    DECONVOLUTION_LAYERS,
    PAD_SAME_LOWER,
    PAD_SAME_UPPER,
    SIDES_BY_AXIS,
    UNSET,
    LayerParams,
    PoolingPadMode,
    get_spatial_axes,
)
from graphlab.formats.ncnn.shapes.blob_shape import (
    UNKNOWN_SIZE,
    BlobShape,
    ShapeMismatchError,
    ShapeRule,
    Size,
    check_size,
    format_shape,
)
from graphlab.formats.ncnn.shapes.matrices import count_input_channels, infer_inner_product_shape
from graphlab.formats.ncnn.shapes.size_expressions import evaluate_size_expressions

_BOX_FIELD_COUNT = 5
"""A YOLO box has four coordinates and a confidence before its class scores."""
_DETECTION_FIELD_COUNT = 6
"""A detection has a label, a score and four coordinates."""


class _WindowAxis(NamedTuple):
    """One axis that the window of a convolution or a pooling moves along."""

    name: str
    size: Size
    kernel_extent: int
    stride: int
    total_padding: int


def _list_window_axes(params: LayerParams, shape: BlobShape) -> list[_WindowAxis]:
    axis_names = get_spatial_axes(params.layer_type)
    if len(shape) != len(axis_names) + 1:
        raise ShapeMismatchError(
            f"it takes a blob of [c, {', '.join(axis_names)}], but gets {format_shape(shape)}"
        )
    axes = []
    for name, size in zip(axis_names, shape[1:], strict=True):
        dilation = params[f"dilation_{name}"] or 1
        kernel_extent = (params[f"kernel_{name}"] - 1) * dilation + 1
        total_padding = sum(params[f"pad_{side}"] for side in SIDES_BY_AXIS[name])
        axes.append(_WindowAxis(name, size, kernel_extent, params[f"stride_{name}"], total_padding))
    return axes


def _infer_convolution_shape(
    params: LayerParams, shape: BlobShape, *_: BlobShape
) -> BlobShape | None:
    if params.dynamic_weight:
        return None
    if params.num_output % (params.group or 1) != 0:
        raise ShapeMismatchError("its groups do not divide its outputs")
    is_pointwise = params.layer_type == "Convolution" and params.kernel_w == params.kernel_h == 1
    if is_pointwise and len(shape) == 1:
        return infer_inner_product_shape(params, shape)

    axes = _list_window_axes(params, shape)
    if params.layer_type in CONVOLUTION_LAYERS:
        sizes = [_compute_convolution_size(params, axis) for axis in axes]
    else:
        sizes = [_compute_deconvolution_size(params, axis) for axis in axes]
    check_size(shape[0], count_input_channels(params.node), "channels")
    return params.num_output, *sizes


def _compute_convolution_size(params: LayerParams, axis: _WindowAxis) -> Size:
    if params.pad_left in (PAD_SAME_UPPER, PAD_SAME_LOWER):
        return (axis.size - 1) // axis.stride + 1
    return (axis.size + axis.total_padding - axis.kernel_extent) // axis.stride + 1


def _compute_deconvolution_size(params: LayerParams, axis: _WindowAxis) -> Size:
    _, trailing_side = SIDES_BY_AXIS[axis.name]
    output_padding = params[f"output_pad_{trailing_side}"]
    uncropped_size = (axis.size - 1) * axis.stride + axis.kernel_extent + output_padding
    if axis.total_padding > 0:
        return uncropped_size - axis.total_padding
    return params[f"output_{axis.name}"] or uncropped_size


def _infer_pooling_shape(params: LayerParams, shape: BlobShape) -> BlobShape:
    sizes = []
    for axis in _list_window_axes(params, shape):
        if params.adaptive_pooling:
            requested_size = params[f"out_{axis.name}"]
            sizes.append(axis.size if requested_size == UNSET else requested_size)
        elif not params.global_pooling:
            pad_mode = list(PoolingPadMode)[params.pad_mode]
            sizes.append(_compute_pooling_size(pad_mode, axis))
    return shape[0], *sizes


def _compute_pooling_size(pad_mode: PoolingPadMode, axis: _WindowAxis) -> Size:
    last_window_start = axis.size + axis.total_padding - axis.kernel_extent
    if pad_mode is PoolingPadMode.CEIL:
        return (last_window_start + axis.stride - 1) // axis.stride + 1
    if pad_mode is PoolingPadMode.FLOOR:
        return last_window_start // axis.stride + 1
    return (axis.size - 1) // axis.stride + 1


def _infer_interp_shape(
    params: LayerParams, shape: BlobShape, *other_shapes: BlobShape
) -> BlobShape:
    """A vector is resized as one pixel per channel, and a matrix only along its width."""
    if len(shape) == 1:
        shape = (*shape, 1, 1)
    if params.size_expr:
        sizes = evaluate_size_expressions(params.size_expr, (shape, *other_shapes))
        width = sizes[0]
        height = sizes[1] if len(sizes) > 1 else shape[-2]
    elif other_shapes:
        height, width = other_shapes[0][-2:]
    elif params.output_height and params.output_width:
        height, width = params.output_height, params.output_width
    else:
        height = _scale_size(shape[-2], params.height_scale)
        width = _scale_size(shape[-1], params.width_scale)
    if len(shape) == 2:
        return shape[0], width
    return shape[0], height, width


def _scale_size(size: Size, scale: float) -> Size:
    """In float32, as ncnn computes it: 86 * 2.976744 is 255."""
    return float(np.floor(np.float32(size) * np.float32(scale)))


def _infer_pixel_shuffle_shape(params: LayerParams, shape: BlobShape) -> BlobShape:
    channel_count, height, width = shape
    factor = params.upscale_factor or 1
    return channel_count // factor**2, height * factor, width * factor


def _infer_reorg_shape(params: LayerParams, shape: BlobShape) -> BlobShape:
    channel_count, height, width = shape
    factor = params.stride or 1
    return channel_count * factor**2, height // factor, width // factor


def _infer_grid_sample_shape(params: LayerParams, shape: BlobShape, grid: BlobShape) -> BlobShape:
    """The grid's coordinate axis is its last, or with `permute_fusion` its first."""
    spatial_sizes = grid[1:] if params.permute_fusion else grid[:-1]
    return shape[0], *spatial_sizes


def _infer_detection_shape(params: LayerParams, *shapes: BlobShape) -> BlobShape:
    if params.num_box:
        for shape in shapes:
            channel_count = params.num_box * (_BOX_FIELD_COUNT + params.num_class)
            check_size(shape[0], channel_count, "channels")
    return UNKNOWN_SIZE, _DETECTION_FIELD_COUNT


SHAPE_RULES: dict[str, ShapeRule] = {
    **dict.fromkeys(CONVOLUTION_LAYERS + DECONVOLUTION_LAYERS, _infer_convolution_shape),
    **dict.fromkeys(["Pooling", "Pooling1D", "Pooling3D"], _infer_pooling_shape),
    "DetectionOutput": _infer_detection_shape,
    "GridSample": _infer_grid_sample_shape,
    "Interp": _infer_interp_shape,
    "PixelShuffle": _infer_pixel_shuffle_shape,
    "Reorg": _infer_reorg_shape,
    "YoloDetectionOutput": _infer_detection_shape,
    "Yolov3DetectionOutput": _infer_detection_shape,
}
