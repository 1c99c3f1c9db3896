"""Rules for convolution, pooling, matrix products and normalization."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.formats.c.lowering.arithmetic import combine_with_constant, emit_binary, emit_unary
from graphlab.formats.c.lowering.lowerer import CLowerer
from graphlab.formats.c.lowering.strides import (
    compute_broadcast_strides,
    get_natural_order,
    move_axis_last,
    permute_items,
    split_at_axes,
)
from graphlab.formats.onnx.in_place import get_updated_input_indices
from graphlab.formats.onnx.lowering import op_params
from graphlab.formats.onnx.lowering.lowerer import Blob
from graphlab.rewriting.pass_types import require, rule

MAX_TAPS = 1024
"""The blocked kernel keeps a pointer for each tap on the stack."""
_DEFAULT_EPSILON = 1e-5


def _expand_to_2d(values: Sequence[int], height_value: int = 1) -> list[int]:
    """A 1-D signal is an image of height 1."""
    return [height_value, *values][-2:]


def _get_image_dims(value: ir.Value | None, lowerer: CLowerer) -> list[int]:
    """[batch, height, width, channels]."""
    batch_size, channel_count, *spatial_dims = lowerer.get_dims(value)
    return [batch_size, *_expand_to_2d(spatial_dims), channel_count]


def _build_window_fields(
    node: ir.Node, window: op_params.WindowParams, lowerer: CLowerer
) -> dict[str, Any]:
    require(len(window.kernel_shape) <= 2, "it slides over one or two axes")
    return {
        "in": _get_image_dims(node.inputs[0], lowerer),
        "out": _get_image_dims(node.outputs[0], lowerer),
        "kernel": _expand_to_2d(window.kernel_shape),
        "stride": _expand_to_2d(window.strides),
        "dilation": _expand_to_2d(window.dilations),
        "pad": _expand_to_2d(window.pads_begin, height_value=0),
    }


def _create_convolution_weights(
    filters: np.ndarray, bias: np.ndarray | None, lowerer: CLowerer
) -> tuple[ir.Value, ir.Value]:
    """`filters` is [output channels, height, width, input channels]."""
    if bias is None:
        bias = np.zeros(len(filters))
    return lowerer.create_layer_weight("weight", filters), lowerer.create_layer_weight("bias", bias)


@rule("Conv", "ConvTranspose")
def lower_convolution(node: ir.Node, lowerer: CLowerer) -> Blob:
    """At first a convolution is the textbook's seven loops. The later steps make it fast.

    A transposed convolution is an ordinary one with a flipped kernel, on a dilated input.
    """
    fields = _build_window_fields(node, op_params.parse_window_params(node, lowerer), lowerer)
    groups = node.attributes.get_int("group", 1)
    filters = lowerer.array(node.inputs[1])
    bias = op_params.get_optional_constant(node, 2, lowerer)
    filters = filters.reshape(*filters.shape[:2], *fields["kernel"])
    require(math.prod(fields["kernel"]) <= MAX_TAPS, f"its kernel has at most {MAX_TAPS:,} taps")
    if node.op_type == "ConvTranspose":
        filters = _transpose_filters(filters, groups)
        kernel_extent = (np.array(fields["kernel"]) - 1) * fields["dilation"]
        fields["pad"] = (kernel_extent - fields["pad"]).tolist()
        fields["spread"] = fields["stride"]
        fields["stride"] = [1, 1]
    order = lowerer.get_channels_last_order(node.inputs[0])
    weights = _create_convolution_weights(filters.transpose(0, 2, 3, 1), bias, lowerer)
    x = lowerer.arrange_value(node.inputs[0], order)
    return lowerer.emit_result("conv_plain", node, order, x, *weights, groups=groups, **fields)


def _transpose_filters(filters: np.ndarray, groups: int) -> np.ndarray:
    """Swap the input and output channels within each group, and flip each kernel."""
    grouped_filters = filters.reshape(groups, -1, *filters.shape[1:]).swapaxes(1, 2)
    return grouped_filters.reshape(-1, *grouped_filters.shape[2:])[..., ::-1, ::-1]


@rule("Gemm", "MatMul", "Add")
def lower_linear(node: ir.Node, lowerer: CLowerer) -> Blob:
    """x @ W + b is a 1 × 1 convolution on an image whose pixels are the rows of x."""
    x, matrix, bias = op_params.match_linear(node.outputs[0], lowerer)
    lowerer.require_float(x)
    order = move_axis_last(lowerer.get_axis_order(x), lowerer.rank(x) - 1)
    shape = lowerer.get_dims(node.outputs[0])
    rows = lowerer.arrange_value(x, order)
    return Blob(emit_linear(rows, matrix, bias, permute_items(shape, order), lowerer), shape, order)


def emit_linear(
    rows: ir.Value,
    matrix: np.ndarray,
    bias: np.ndarray | None,
    output_shape: Sequence[int],
    lowerer: CLowerer,
) -> ir.Value:
    """Emit rows @ matrix + bias."""
    in_features, out_features = matrix.shape
    row_count = math.prod(output_shape) // out_features
    fields: dict[str, Any] = {
        "in": [1, 1, row_count, in_features],
        "out": [1, 1, row_count, out_features],
        "groups": 1,
        "pad": [0, 0],
        "kernel": [1, 1],
        "stride": [1, 1],
        "dilation": [1, 1],
    }
    weights = _create_convolution_weights(matrix.T[:, None, None], bias, lowerer)
    return lowerer.emit_layer("conv_plain", rows, *weights, shape=output_shape, **fields)


@rule("MatMul", "Gemm")
def lower_product(node: ir.Node, lowerer: CLowerer) -> Blob:
    """The product of two computed matrices, or of two batches of them."""
    order = get_natural_order(len(lowerer.get_dims(node.outputs[0])))
    left, left_shape = _arrange_matrix(node, 0, "transA", lowerer)
    right, right_shape = _arrange_matrix(node, 1, "transB", lowerer)
    batch_shape = np.broadcast_shapes(left_shape[:-2], right_shape[:-2])
    product = lowerer.emit_result(
        "matmul",
        node,
        order,
        _broadcast_batch(left, left_shape, batch_shape, lowerer),
        _broadcast_batch(right, right_shape, batch_shape, lowerer),
        batch=math.prod(batch_shape),
        rows=left_shape[-2],
        depth=left_shape[-1],
        columns=right_shape[-1],
    )
    return _apply_gemm_terms(node, product, lowerer) if node.op_type == "Gemm" else product


def _arrange_matrix(
    node: ir.Node, input_index: int, transpose_attribute: str, lowerer: CLowerer
) -> tuple[ir.Value, tuple[int, ...]]:
    """An operand and its shape. A vector is a row on the left, and a column on the right."""
    value = node.inputs[input_index]
    shape = lowerer.get_dims(value)
    if node.attributes.get_int(transpose_attribute):
        require(len(shape) == 2, f"{transpose_attribute} needs a matrix")
        return lowerer.arrange_value(value, (1, 0)), shape[::-1]
    if len(shape) == 1:
        shape = (1, shape[0]) if input_index == 0 else (shape[0], 1)
    return lowerer.arrange_value(value), shape


def _broadcast_batch(
    matrices: ir.Value, shape: tuple[int, ...], batch_shape: tuple[int, ...], lowerer: CLowerer
) -> ir.Value:
    """A matrix that serves several products is repeated."""
    if math.prod(shape[:-2]) == math.prod(batch_shape):
        return matrices
    output_shape = [*batch_shape, *shape[-2:]]
    expanded_shape = (1,) * (len(output_shape) - len(shape)) + shape
    strides = compute_broadcast_strides(expanded_shape, get_natural_order(len(output_shape)))
    return lowerer.emit_copy(matrices, output_shape, strides)


def _apply_gemm_terms(node: ir.Node, product: Blob, lowerer: CLowerer) -> Blob:
    """alpha * product + beta * C"""
    alpha = node.attributes.get_float("alpha", 1.0)
    beta = node.attributes.get_float("beta", 1.0)
    if alpha != 1:
        product = emit_unary("affine", product, lowerer, alpha)
    addend = node.inputs[2] if len(node.inputs) > 2 else None
    if addend is None or beta == 0:
        return product
    addend_blob = Blob(lowerer.arrange_value(addend), lowerer.get_dims(addend))
    scaled_addend = emit_unary("affine", addend_blob, lowerer, beta)
    return emit_binary("add", product, scaled_addend, product.axis_order, lowerer)


@rule("MaxPool", "AveragePool")
def lower_pooling(node: ir.Node, lowerer: CLowerer) -> Blob:
    """A window slides over all channels at once."""
    window = op_params.parse_window_params(node, lowerer)
    order = lowerer.get_channels_last_order(node.inputs[0])
    fields = _build_window_fields(node, window, lowerer)
    fields["pad_after"] = _expand_to_2d(window.pads_end, height_value=0)
    fields["counts_padding"] = node.attributes.get_int("count_include_pad", 0)
    kernel = "max_pool" if node.op_type == "MaxPool" else "average_pool"
    x = lowerer.arrange_value(node.inputs[0], order)
    return lowerer.emit_result(kernel, node, order, x, **fields)


def _apply_affine(x: Blob, scale: np.ndarray, shift: np.ndarray | None, lowerer: CLowerer) -> Blob:
    if np.any(scale != 1):
        x = combine_with_constant("mul", x, scale, lowerer)
    if shift is not None and np.any(shift != 0):
        x = combine_with_constant("add", x, shift, lowerer)
    return x


def _align_with_channels(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A value per channel or per group, shaped to broadcast along axis 1 of `shape`."""
    per_channel = np.repeat(array, shape[1] // array.size)
    return per_channel.reshape([-1] + [1] * (len(shape) - 2))


@rule("BatchNormalization")
def lower_batch_norm(node: ir.Node, lowerer: CLowerer) -> Blob:
    """A batch norm that was not folded into a layer is a scale and a shift for each channel."""
    require(not get_updated_input_indices(node), "it must not be in training mode")
    x, *parameters = node.inputs
    shape = lowerer.get_dims(x)
    gamma, beta, mean, variance = (
        _align_with_channels(lowerer.array(value).astype(float), shape) for value in parameters
    )
    scale = gamma / np.sqrt(variance + node.attributes.get_float("epsilon", _DEFAULT_EPSILON))
    return _apply_affine(lowerer.get_blob(x), scale, beta - scale * mean, lowerer)


@rule("LayerNormalization", "RMSNormalization", "InstanceNormalization", "GroupNormalization")
def lower_normalisation(node: ir.Node, lowerer: CLowerer) -> Blob:
    """All four scale rows to a variance of 1, and differ in which elements form a row."""
    x = node.inputs[0]
    shape = lowerer.get_dims(x)
    scale = lowerer.array(node.inputs[1])
    shift = op_params.get_optional_constant(node, 2, lowerer)
    if node.op_type in ("LayerNormalization", "RMSNormalization"):
        row_count = math.prod(shape[: node.attributes.get_int("axis", -1)])
    else:
        row_count = shape[0] * node.attributes.get_int("num_groups", shape[1])
        scale = _align_with_channels(scale, shape)
        shift = _align_with_channels(lowerer.array(node.inputs[2]), shape)
    normalized = lowerer.emit_result(
        "normalize",
        node,
        get_natural_order(len(shape)),
        lowerer.arrange_value(x),
        outer=row_count,
        size=math.prod(shape) // row_count,
        factor=0.0 if node.op_type == "RMSNormalization" else 1.0,  # times the mean to subtract
        epsilon=node.attributes.get_float("epsilon", _DEFAULT_EPSILON),
    )
    return _apply_affine(normalized, scale, shift, lowerer)


@rule("Softmax", "LogSoftmax")
def lower_softmax(node: ir.Node, lowerer: CLowerer) -> Blob:
    """Its axis goes last in memory, where the channels of an image already are."""
    x = node.inputs[0]
    shape = lowerer.get_dims(x)
    axis = op_params.parse_softmax_axis(node, lowerer) % len(shape)
    order = move_axis_last(lowerer.get_axis_order(x), axis)
    kernel = "softmax" if node.op_type == "Softmax" else "log_softmax"
    rows = lowerer.arrange_value(x, order)
    return lowerer.emit_result(kernel, node, order, rows, **split_at_axes(shape, order, axis))


RULES = [
    lower_convolution,
    lower_product,
    lower_pooling,
    lower_batch_norm,
    lower_normalisation,
    lower_softmax,
]
