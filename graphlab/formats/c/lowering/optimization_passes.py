"""The passes that make the C fast. The model runs after each, so each gain can be measured."""

import contextlib
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.formats.c.calls import FLOAT_BYTES, PANEL_WIDTH, count_elements
from graphlab.formats.c.lowering.lowerer import get_layer
from graphlab.model.graph import get_attributes
from graphlab.rewriting.context import Context
from graphlab.rewriting.pass_types import MatchFailure, require, rule

_NAIVE_CONVOLUTION = "c.conv_plain"
_BLOCK_PIXEL_COUNT = 8
_MAX_UNROLLED_WIDTH = 32
"""The input pixels under a block of a depthwise convolution, which its loops unroll over."""
_BLOCK_VECTOR_COUNT = 3
_SINGLE_PIXEL_VECTOR_COUNT = 4
_MIN_PIXELS_FOR_BLOCKS = 3
_WINOGRAD_POINTS = (0, 0.625, -0.625, 1.5, -1.5)
"""As in kernels/winograd.c."""
_TILE_SIZE = 4
_MIN_WINOGRAD_CHANNELS = 8
_MIN_WINOGRAD_TILES = 12
_MAX_TILES = 32
_MAX_TILES_FOR_CACHED_WEIGHTS = 16
_CACHED_WEIGHT_BYTES = 2**20


def _change_kernel(
    layer: ir.Node, op_type: str, context: Context, *inputs: Any, **fields: Any
) -> ir.Value:
    output = context.like(layer, *inputs, **fields)
    get_layer(output).op_type = op_type
    return output


def _has_residual(layer: ir.Node) -> bool:
    """A convolution's inputs are x, the weight, the bias and an optional residual."""
    return len(layer.inputs) > 3


@rule("c.add", format="c")
def fuse_residual(node: ir.Node, context: Context) -> ir.Value:
    """A convolution can add another tensor to its sums while they are still in registers."""
    sizes = {count_elements(value) for value in filter(None, [*node.inputs, *node.outputs])}
    require(len(sizes) == 1, "it broadcasts")
    for y, residual in (node.inputs, node.inputs[::-1]):
        with contextlib.suppress(MatchFailure):
            layer = context.producer(y, _NAIVE_CONVOLUTION)
            can_fuse = not _has_residual(layer) and y is not residual
            require(can_fuse, "the layer adds a tensor already")
            return context.like(layer, *layer.inputs, residual, shape=node.attributes["shape"])
    raise MatchFailure("neither term comes from a convolution that only it reads")


@rule("c.clip", "c.hard_swish", "c.hard_sigmoid", format="c")
def fuse_activation(node: ir.Node, context: Context) -> ir.Value:
    """A convolution can apply a cheap activation in registers, which saves a pass over memory.

    HardSigmoid(W x + b) = Clip((a W) x + (a b + c), 0, 1)
    """
    layer = context.producer(node.inputs[0], _NAIVE_CONVOLUTION)
    require("activation" not in layer.attributes, "the layer has an activation already")
    parameters = [node.attributes["a"].value, node.attributes["b"].value]
    shape = node.attributes["shape"]
    if node.op_type != "hard_sigmoid":
        return context.like(layer, activation=node.op_type.upper(), range=parameters, shape=shape)
    require(not _has_residual(layer), "the layer adds another tensor")
    x, weight, bias = layer.inputs
    slope, offset = map(np.float32, parameters)
    scaled_weight = context.array(weight) * slope
    scaled_bias = context.array(bias) * slope + offset
    return context.like(
        layer, x, scaled_weight, scaled_bias, activation="CLIP", range=[0.0, 1.0], shape=shape
    )


@rule(_NAIVE_CONVOLUTION, "c.conv", format="c")
def specialise_on_shapes(node: ir.Node, context: Context) -> ir.Value:
    """With the shapes known, a layer can have a kernel that fits it.

    A depthwise convolution gets a function compiled for its own width and stride, whose loops then
    unroll. A 1 × 1 convolution needs no window and no padding.
    """
    if node.op_type == "conv":
        return _specialize_pointwise(node, context)
    return _specialize_depthwise(node, context)


def _specialize_pointwise(node: ir.Node, context: Context) -> ir.Value:
    fields = get_attributes(node)
    has_unit_window = fields["kernel"] == fields["stride"] == [1, 1]
    keeps_image_size = fields["in"][:3] == fields["out"][:3]
    require(has_unit_window and keeps_image_size, "it is not 1 × 1")
    return _change_kernel(node, "pointwise", context)


def _specialize_depthwise(node: ir.Node, context: Context) -> ir.Value:
    fields = get_attributes(node)
    has_group_per_channel = fields["groups"] == fields["in"][3] == fields["out"][3] > 1
    require(has_group_per_channel and "spread" not in fields, "it is not depthwise")
    block_extent = (_BLOCK_PIXEL_COUNT - 1) * fields["stride"][1]
    kernel_extent = (fields["kernel"][1] - 1) * fields["dilation"][1]
    require(block_extent + kernel_extent < _MAX_UNROLLED_WIDTH, "its loops would be too long")
    x, weight, *other_inputs = node.inputs
    channels_last_weight = np.moveaxis(context.array(weight)[..., 0], 0, -1).copy()
    return _change_kernel(node, "depthwise", context, x, channels_last_weight, *other_inputs)


@rule(_NAIVE_CONVOLUTION, format="c")
def pack_weights(node: ir.Node, context: Context) -> ir.Value:
    """The weights are stored in the order of reading: for each input, 16 outputs side by side.

    One multiplication then serves a whole vector of output channels.
    """
    x, weight, *other_inputs = node.inputs
    groups = node.attributes["groups"].value
    filters = context.array(weight)
    filters = filters.reshape(groups, len(filters) // groups, -1)
    _, filter_count, filter_size = filters.shape
    padded_filters = np.pad(filters, [(0, 0), (0, -filter_count % PANEL_WIDTH), (0, 0)])
    panels = padded_filters.reshape(groups, -1, PANEL_WIDTH, filter_size).swapaxes(2, 3).copy()
    op_type = "deconv" if "spread" in node.attributes else "conv"
    return _change_kernel(node, op_type, context, x, panels, *other_inputs, vectors=1)


@rule("c.conv", "c.deconv", "c.pointwise", format="c")
def block_for_registers(node: ir.Node, context: Context) -> ir.Value:
    """A block of 8 pixels by 3 vectors loads 11 operands for 24 multiplications, and not 48.

    Its sums are also independent of each other. A layer with a single pixel takes 4 vectors.
    """
    require(node.attributes.get_int("vectors") == 1, "it works in blocks already")
    pixel_count = math.prod(get_attributes(node)["out"][:3])
    if pixel_count >= _MIN_PIXELS_FOR_BLOCKS:
        return context.like(node, rows=1, vectors=_BLOCK_VECTOR_COUNT)
    return context.like(node, rows=0, vectors=_SINGLE_PIXEL_VECTOR_COUNT)


@rule("c.conv", format="c")
def apply_winograd(node: ir.Node, context: Context) -> ir.Value:
    """A 3 × 3 convolution is a product of polynomials, so it can be evaluated and interpolated.

    A tile of 4 × 4 outputs then takes 36 multiplications for each pair of channels, and not 144.
    The weights grow fourfold, and the rounding error about as much.
    """
    fields = get_attributes(node)
    is_dense = fields["stride"] == fields["dilation"] == [1, 1] and fields["groups"] == 1
    require(fields["kernel"] == [3, 3] and is_dense, "it is not a dense 3 × 3 convolution")
    batch_size, height, width, output_channels = fields["out"]
    input_channels = fields["in"][3]
    tile_count = batch_size * math.ceil(height / _TILE_SIZE) * math.ceil(width / _TILE_SIZE)
    is_large = min(input_channels, output_channels) >= _MIN_WINOGRAD_CHANNELS
    require(is_large and tile_count >= _MIN_WINOGRAD_TILES, "the transforms would not pay off")

    x, weight, *other_inputs = node.inputs
    panels = context.array(weight).reshape(-1, 3, 3, input_channels, PANEL_WIDTH)
    require(bool(np.isfinite(panels).all()), "a weight is not finite")
    panels = np.pad(panels, [(0, 0)] * 3 + [(0, -input_channels % PANEL_WIDTH), (0, 0)])
    matrix = _build_kernel_transform()
    transformed = np.einsum("ai,bj,pijck->bapck", matrix, matrix, panels, optimize=True)
    # Weights that exceed the cache are read once for many tiles. Else the tiles stay in the cache.
    fits_cache = transformed.size * FLOAT_BYTES <= _CACHED_WEIGHT_BYTES
    max_tiles = _MAX_TILES_FOR_CACHED_WEIGHTS if fits_cache else _MAX_TILES
    block_count = math.ceil(min(tile_count, max_tiles) / _BLOCK_PIXEL_COUNT)
    inputs = x, np.ascontiguousarray(transformed, np.float32), *other_inputs
    tiles = block_count * _BLOCK_PIXEL_COUNT
    return _change_kernel(node, "winograd", context, *inputs, tiles=tiles, rows=None, vectors=None)


def _build_kernel_transform() -> np.ndarray:
    """G: a kernel's polynomial at each point, divided as in Lagrange's interpolation."""
    rows = []
    for point in _WINOGRAD_POINTS:
        divisor = math.prod(point - other for other in _WINOGRAD_POINTS if other != point)
        rows.append(np.array([1, point, point**2]) / divisor)
    return np.array([*rows, [0, 0, 1]])  # at infinity, only the highest coefficient counts


PASSES = [
    fuse_residual,
    fuse_activation,
    specialise_on_shapes,
    pack_weights,
    specialise_on_shapes,
    block_for_registers,
    apply_winograd,
]
