"""The type and shape of an ncnn model's inputs.

A .param file seldom declares them, so they are inferred from the layers that consume the inputs.
"""

import contextlib
import math
from collections.abc import Iterator

import onnx_ir as ir

from graphlab.formats.ncnn.buffers import get_input_blobs
from graphlab.formats.ncnn.expressions import parse_expressions
from graphlab.formats.ncnn.layers import RECURRENT_LAYERS, LayerParams, get_spatial_axes
from graphlab.formats.ncnn.shapes.blob_shape import UNKNOWN_SIZE, BlobShape, to_blob_shape
from graphlab.formats.ncnn.shapes.elementwise import ELEMENTWISE_LAYERS
from graphlab.formats.ncnn.shapes.matrices import count_input_channels, count_input_features

IMAGE_RANK = 3
"""An image is a blob of [c, h, w]."""

_HINT_KEY = "hint"
_IS_STRICT_KEY = "is_strict"
_SHAPE_PRESERVING_LAYERS = {
    *ELEMENTWISE_LAYERS,
    *("BatchNorm", "InstanceNorm", "LayerNorm", "RMSNorm", "Softmax"),
}
_RANK_PRESERVING_LAYERS = {
    *_SHAPE_PRESERVING_LAYERS,
    *"""Bias BinaryOp Concat CopyTo Crop CumulativeSum Eltwise Flip GLU GroupNorm Interp Normalize
    Padding Permute PReLU Scale Slice Tile""".split(),
}
_IMAGE_LAYERS = """Convolution ConvolutionDepthWise Deconvolution DeconvolutionDepthWise
    DeformableConv2D LRN MVN PSROIPooling PixelShuffle Pooling PriorBox ROIAlign ROIPooling Reorg
    SPP Unfold""".split()


def declare_input(value: ir.Value, hint: BlobShape | None, is_strict: bool) -> None:
    """Set the type and shape of a graph input. Without a `hint`, its consumer implies the shape."""
    consumer = next(_iterate_constraining_consumers(value), None)
    is_index = consumer is not None and consumer.op_type == "Embed"
    value.type = ir.TensorType(ir.DataType.INT32 if is_index else ir.DataType.FLOAT)
    if not hint and consumer is not None:
        hint = _infer_input_shape(consumer)
    if not hint and _reaches_image_layer(value):
        hint = (UNKNOWN_SIZE,) * IMAGE_RANK  # so the first axis of [1, h, w] is not a batch
    set_shape_hint(value, hint or None, is_strict)


def set_shape_hint(value: ir.Value, hint: BlobShape | None, is_strict: bool) -> None:
    """Record the shape of a graph input.

    With `is_strict`, the model was converted for the rank and the static sizes of `hint`.
    Otherwise only an image's channel count is required: ncnn accepts other sizes than its Input
    layer declares.
    """
    value.meta[_HINT_KEY] = hint
    value.meta[_IS_STRICT_KEY] = is_strict and bool(hint)
    if hint and is_strict:
        value.shape = ir.Shape([None if math.isnan(size) else int(size) for size in hint])
    elif hint and len(hint) == IMAGE_RANK and hint[0] > 0:
        value.shape = ir.Shape([int(hint[0]), None, None])
    else:
        value.shape = None


def clear_shape_hint(value: ir.Value) -> None:
    value.meta.pop(_HINT_KEY, None)
    value.meta.pop(_IS_STRICT_KEY, None)


def get_shape_hint(value: ir.Value) -> BlobShape | None:
    """The recorded hint. An input of an extracted subgraph has none, so its shape is used."""
    if _HINT_KEY in value.meta:
        return value.meta[_HINT_KEY]
    if value.shape is None:
        return None
    return to_blob_shape(value.shape.dims)


def get_required_shape(value: ir.Value) -> BlobShape | None:
    """The shape that an input was converted for, or None if its sizes are only hints."""
    return value.meta[_HINT_KEY] if value.meta.get(_IS_STRICT_KEY) else None


def _iterate_constraining_consumers(value: ir.Value) -> Iterator[ir.Node]:
    """The layers whose first input is `value`, directly or through shape-preserving layers."""
    pending_values = [value]
    visited_nodes = set()
    while pending_values:
        for node, input_index in pending_values.pop().uses():
            if _is_shape_preserving(node):
                if node not in visited_nodes:
                    visited_nodes.add(node)
                    pending_values.extend(node.outputs)
            elif input_index == 0:
                yield node


def _reaches_image_layer(value: ir.Value) -> bool:
    """Whether `value` is the first input of a layer for images, with its rank unchanged."""
    pending_values = [value]
    visited_nodes = set()
    while pending_values:
        for node, input_index in pending_values.pop().uses():
            if input_index != 0 or node in visited_nodes:
                continue
            visited_nodes.add(node)
            if _is_image_layer(node):
                return True
            if node.op_type in _RANK_PRESERVING_LAYERS:
                pending_values.extend(node.outputs)
    return False


def _is_image_layer(node: ir.Node) -> bool:
    """An Interp takes a matrix too, but would then ignore the height that it states."""
    params = LayerParams(node)
    if node.op_type == "Interp":
        if params.size_expr:
            with contextlib.suppress(ValueError):
                return len(parse_expressions(str(params.size_expr))) > 1
        return params.height_scale != 1 or params.output_height not in (0, 1)
    return node.op_type in _IMAGE_LAYERS


def _is_shape_preserving(node: ir.Node) -> bool:
    """A BinaryOp counts if its other operand is a constant, as in input normalization."""
    if node.op_type != "BinaryOp":
        return node.op_type in _SHAPE_PRESERVING_LAYERS
    producers = [value.producer() for value in get_input_blobs(node)]
    if len(producers) == 1:
        return True
    return any(producer and producer.op_type == "MemoryData" for producer in producers)


def _infer_input_shape(node: ir.Node) -> BlobShape | None:
    """The shape that the weights of a layer imply for its first input."""
    params = LayerParams(node)
    is_linear_gemm = params.constantB and not params.transA
    # A layer with dynamic weights has no buffers, and a file can give a parameter any value.
    with contextlib.suppress(LookupError, TypeError, ArithmeticError):
        if node.op_type.startswith(("Convolution", "Deconvolution")):
            spatial_sizes = [UNKNOWN_SIZE] * len(get_spatial_axes(node.op_type))
            return count_input_channels(node), *spatial_sizes
        if node.op_type in (*RECURRENT_LAYERS, "MultiHeadAttention") or is_linear_gemm:
            return UNKNOWN_SIZE, count_input_features(node)
        if node.op_type == "InnerProduct":
            return (count_input_channels(node),)
        if node.op_type == "Embed":
            return (UNKNOWN_SIZE,)
    return None
