"""Align the operands of an elementwise op.

ONNX broadcasts from the last axis and ncnn from the first, so all blobs get the same axes.
"""

import math
from collections.abc import Sequence

import onnx_ir as ir

from graphlab.formats.ncnn.lowering.net import NetBuilder
from graphlab.formats.ncnn.lowering.numerics import Operand
from graphlab.formats.ncnn.lowering.views import Shape, list_non_unit_axes, require_blob_rank
from graphlab.formats.ncnn.shapes.blob_shape import MAX_RANK


def is_scalar_constant(value: ir.Value | None, net: NetBuilder) -> bool:
    if value is None or not net.is_constant(value):
        return False
    return net.shape_analysis[value].element_count == 1


def align_operands(node: ir.Node, net: NetBuilder) -> tuple[list[Operand], Shape]:
    """The operands of `node`, and the shape of its output blob. One of two may be a scalar."""
    if len(node.inputs) == 2:
        left, right = node.inputs
        if _is_finite_scalar(right, net):
            blob = net.materialize_blob(left)
            return [blob.value, float(net.scalar(right))], blob.shape
        if _is_finite_scalar(left, net):
            blob = net.materialize_blob(right)
            return [float(net.scalar(left)), blob.value], blob.shape
    blobs, output_shape = align_blobs(node, net, keep_channel_vectors=True)
    return list(blobs), output_shape


def align_blobs(
    node: ir.Node, net: NetBuilder, keep_channel_vectors: bool
) -> tuple[list[ir.Value], Shape]:
    """The inputs of `node` as blobs that broadcast correctly, and the shape of its output blob."""
    output_shape = net.shape(node.outputs[0])
    computed_inputs = [value for value in node.inputs if value in net.value_map]
    tensor_shapes = {net.shape(value) for value in node.inputs}
    blob_shapes = {net.get_mapped_blob(value).shape for value in computed_inputs}
    has_many_axes = len(list_non_unit_axes(output_shape)) > MAX_RANK
    if len(tensor_shapes) == 1 and (len(blob_shapes) == 1 or has_many_axes):
        # Nothing is broadcast, so the blobs can have any shape.
        shape = net.materialize_blob((computed_inputs or node.inputs)[0]).shape
        return [net.materialize_shape(value, shape) for value in node.inputs], shape

    axes = _choose_common_axes(computed_inputs, output_shape, net)
    blobs = []
    for value in node.inputs:
        shape = net.get_view_shape(value, axes)
        if keep_channel_vectors and _is_channel_vector(value, node, axes, net):
            shape = shape[:1]
        blobs.append(net.materialize_shape(value, shape))
    return blobs, net.get_view_shape(node.outputs[0], axes)


def _is_finite_scalar(value: ir.Value | None, net: NetBuilder) -> bool:
    """A parameter cannot hold an infinity or NaN."""
    if not is_scalar_constant(value, net):
        return False
    net.require_supported_type(value)
    return math.isfinite(net.scalar(value))


def _choose_common_axes(
    computed_inputs: Sequence[ir.Value | None], output_shape: Shape, net: NetBuilder
) -> list[int]:
    """Prefer the axes that the blob of highest rank has, so that it needs no Reshape."""
    required_axes = list_non_unit_axes(output_shape)
    require_blob_rank(required_axes)
    if not computed_inputs:
        return required_axes or [-1]
    candidates = [sorted({*net.choose_axes(value), *required_axes}) for value in computed_inputs]
    axes = max(candidates, key=len)
    return axes if len(axes) <= MAX_RANK else required_axes


def _is_channel_vector(
    value: ir.Value | None, node: ir.Node, axes: list[int], net: NetBuilder
) -> bool:
    """Whether `value` is held as a vector that BinaryOp broadcasts along the other's channels."""
    if value not in net.value_map or len(node.inputs) != 2:
        return False
    left, right = node.inputs
    other_value = right if value is left else left
    channel_count, *inner_sizes = net.get_view_shape(value, axes)
    other_channel_count, *other_inner_sizes = net.get_view_shape(other_value, axes)
    is_vector = net.value_map[value].shape == (channel_count,) and set(inner_sizes) == {1}
    return is_vector and other_channel_count == channel_count and set(other_inner_sizes) != {1}
