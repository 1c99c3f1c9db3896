"""The rule for GridSample."""

import numpy as np
import onnx_ir as ir

from graphlab.formats.ncnn.layers import GridPaddingMode, GridSampleType
from graphlab.formats.ncnn.lowering.dynamic_sizes import emit_size
from graphlab.formats.ncnn.lowering.net import NetBuilder
from graphlab.formats.ncnn.lowering.numerics import emit_binary, emit_unary
from graphlab.formats.ncnn.lowering.views import Shape
from graphlab.formats.onnx.lowering.lowerer import Blob
from graphlab.formats.onnx.shape_inference.value_info import is_static
from graphlab.rewriting.pass_types import rule

_REFLECTION_PERIOD = 4


@rule("GridSample")
def lower_grid_sample(node: ir.Node, net: NetBuilder) -> Blob:
    """The same op, with enum values in place of its string attributes.

    Halfway between two pixels, ncnn's nearest one is the later, and ONNX's is the even one. So the
    grid is first rounded to the centers of pixels. ncnn also reflects a coordinate only once, so
    the grid is first reflected into the image.
    """
    x = node.inputs[0]
    axes = net.choose_channels_first_axes(x)
    # Before opset 20, the modes are named "bilinear" and "bicubic".
    mode = GridSampleType[node.attributes.get_string("mode", "linear").removeprefix("bi").upper()]
    aligns_corners = node.attributes.get_int("align_corners", 0)
    grid = net.materialize_view(node.inputs[1], axes)
    if mode is GridSampleType.NEAREST:
        grid = _emit_rounded_grid(grid, net.shape(x)[2:], aligns_corners, net)
    padding_mode = GridPaddingMode[node.attributes.get_string("padding_mode", "zeros").upper()]
    if padding_mode is GridPaddingMode.REFLECTION:
        grid = _emit_reflected_grid(grid, net)
    output = net.emit_layer(
        "GridSample",
        net.materialize_view(x, axes),
        grid,
        sample_type=mode,
        padding_mode=padding_mode,
        align_corner=aligns_corners,
    )
    return net.wrap_output(node, output, axes)


def _emit_reflected_grid(grid: ir.Value, net: NetBuilder) -> ir.Value:
    """A triangle wave of period 4 that is the identity from -1 to 1."""
    shifted = emit_binary("add", grid, 1, net)
    period_count = emit_unary(
        "round", emit_binary("mul", shifted, 1 / _REFLECTION_PERIOD, net), net
    )
    centered = emit_binary(
        "sub", shifted, emit_binary("mul", period_count, _REFLECTION_PERIOD, net), net
    )
    return emit_binary("sub", emit_unary("abs", centered, net), 1, net)


def _emit_rounded_grid(
    grid: ir.Value, image_shape: Shape, aligns_corners: int, net: NetBuilder
) -> ir.Value:
    """The pixel of a coordinate g is (g + 1) * span / 2 - offset."""
    dims = image_shape[::-1]  # the grid lists x first
    vector_shape = (*[1] * len(dims), len(dims))
    if is_static(dims):
        sizes = net.emit_constant(np.array(dims), vector_shape)
    else:
        vector = net.emit_layer("Concat", *(emit_size(dim, net) for dim in dims))
        sizes = net.reshape_blob(Blob(vector, (len(dims),)), vector_shape)
    spans = emit_binary("sub", sizes, aligns_corners, net)
    offset = 0 if aligns_corners else 0.5

    scaled = emit_binary(
        "mul", emit_binary("add", grid, 1, net), emit_binary("mul", spans, 0.5, net), net
    )
    pixels = emit_unary("round", emit_binary("sub", scaled, offset, net), net)
    steps = emit_binary("div", 2, emit_binary("max", spans, 1, net), net)
    return emit_binary(
        "sub", emit_binary("mul", emit_binary("add", pixels, offset, net), steps, net), 1, net
    )
