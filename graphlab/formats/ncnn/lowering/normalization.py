"""Rules for normalizations."""

import math

import numpy as np
import onnx_ir as ir

from graphlab.formats.ncnn.input_shapes import IMAGE_RANK
from graphlab.formats.ncnn.lowering.net import NetBuilder, Params
from graphlab.formats.ncnn.lowering.numerics import emit_binary
from graphlab.formats.onnx.in_place import get_updated_input_indices
from graphlab.formats.onnx.lowering import op_params
from graphlab.formats.onnx.lowering.lowerer import Blob
from graphlab.rewriting.pass_types import MatchFailure, require, rule

_CHANNEL_AXIS = 1
_BIAS_INPUT_INDEX = 2


@rule("BatchNormalization")
def lower_batch_norm(node: ir.Node, net: NetBuilder) -> Blob:
    """A batch norm that could not be folded into the op before it.

    ncnn stores gamma, mean, variance and beta, in that order.
    """
    require(not get_updated_input_indices(node), "it must not be in training mode")
    x = node.inputs[0]
    gamma, beta, mean, variance = map(net.array, node.inputs[1:])
    epsilon = op_params.get_epsilon(node)
    if net.shape(x)[0] != 1:  # BatchNorm needs the channels on the blob's first axis
        scale = gamma / np.sqrt(variance + epsilon)
        return _emit_channel_affine(x, scale, mean, beta, net)
    return net.emit_op_layer(
        "BatchNorm",
        node,
        net.choose_channels_first_axes(x),
        weights=[gamma, mean, variance, beta],
        channels=gamma.size,
        eps=epsilon,
    )


def _emit_channel_affine(
    x: ir.Value | None, scale: np.ndarray, mean: np.ndarray, shift: np.ndarray, net: NetBuilder
) -> Blob:
    """(x - mean) * scale + shift along the channel axis, as three BinaryOp layers."""
    view, channel_index = net.choose_view(x, _CHANNEL_AXIS)
    constant_shape = [1] * len(view)
    constant_shape[channel_index] = scale.size
    output = net.materialize_view(x, view)
    for operation, array in (("sub", mean), ("mul", scale), ("add", shift)):
        constant = net.emit_constant(array, tuple(constant_shape))
        output = emit_binary(operation, output, constant, net)
    return Blob(output, net.get_view_shape(x, view))


@rule("InstanceNormalization", "GroupNormalization")
def lower_group_norm(node: ir.Node, net: NetBuilder) -> Blob:
    """Instance norm is group norm with one channel in each group."""
    x = node.inputs[0]
    axes = net.choose_channels_first_axes(x)
    channel_count = net.shape(x)[_CHANNEL_AXIS]
    if not isinstance(channel_count, int):
        raise MatchFailure("its channel count must be static")

    # Before opset 21, the scale and the bias have one element for each group.
    weights = []
    for value in node.inputs[1:]:
        array = net.array(value)
        weights.append(np.repeat(array, channel_count // array.size))

    params: Params = {"channels": channel_count, "eps": op_params.get_epsilon(node)}
    if node.op_type == "InstanceNormalization" and len(axes) == IMAGE_RANK:
        return net.emit_op_layer("InstanceNorm", node, axes, weights=weights, **params)
    group_count = node.attributes.get_int("num_groups", channel_count)
    return net.emit_op_layer("GroupNorm", node, axes, weights=weights, group=group_count, **params)


@rule("LayerNormalization", "RMSNormalization")
def lower_layer_norm(node: ir.Node, net: NetBuilder) -> Blob:
    """The layer normalizes the last axis of a blob, so several axes are merged into that one."""
    x = node.inputs[0]
    is_rms_norm = node.op_type == "RMSNormalization"
    first_axis = node.attributes.get_int("axis", -1) % net.rank(x)
    normalized_shape = net.get_static_shape(x, first_axis)
    # The layer computes x * a - mean * a, whose rounding error a tiny variance would amplify.
    require(is_rms_norm or math.prod(normalized_shape) > 1, "it normalizes a single element")
    gamma = net.array(node.inputs[1])
    beta = op_params.get_optional_constant(node, _BIAS_INPUT_INDEX, net)

    weights = [_broadcast_affine_weight(gamma, normalized_shape)]
    if not is_rms_norm:
        beta = np.zeros(()) if beta is None else beta
        weights.append(_broadcast_affine_weight(beta, normalized_shape))
    if len(normalized_shape) == 1:
        view, _ = net.choose_view(x, -1)
    else:
        view = [slice(first_axis), slice(first_axis, None)]
    return net.emit_op_layer(
        "RMSNorm" if is_rms_norm else "LayerNorm",
        node,
        view,
        weights=weights,
        affine_size=math.prod(normalized_shape),
        eps=op_params.get_epsilon(node),
    )


def _broadcast_affine_weight(array: np.ndarray, normalized_shape: list[int]) -> np.ndarray:
    rank = len(normalized_shape)
    require(math.prod(array.shape[:-rank]) == 1, "its scale differs from row to row")
    return np.broadcast_to(array.reshape(array.shape[-rank:]), normalized_shape)


@rule("LRN")
def lower_lrn(node: ir.Node, net: NetBuilder) -> Blob:
    """Local response normalization across channels."""
    x = node.inputs[0]
    window_size = node.attributes.get_int("size", 1)
    require(
        window_size % 2 == 1 and net.rank(x) == IMAGE_RANK + 1, "it takes images, and an odd size"
    )
    params: Params = {"local_size": window_size, **op_params.parse_lrn_params(node)}
    return net.emit_op_layer("LRN", node, net.choose_channels_first_axes(x), **params)
