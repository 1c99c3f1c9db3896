"""Rules for convolutions and transposed convolutions."""

import onnx_ir as ir

from graphlab.formats.ncnn.layers import PAD_SAME_LOWER, PAD_SAME_UPPER, SIDES_BY_AXIS
from graphlab.formats.ncnn.lowering import windows
from graphlab.formats.ncnn.lowering.linear import emit_inner_product, make_weight_params
from graphlab.formats.ncnn.lowering.net import NetBuilder
from graphlab.formats.onnx.lowering import op_params
from graphlab.formats.onnx.lowering.lowerer import Blob
from graphlab.rewriting.context import get_optional_input
from graphlab.rewriting.pass_types import require, rule

_BIAS_INPUT_INDEX = 2
_MAX_DYNAMIC_WEIGHT_RANK = 2


@rule("Conv")
def lower_dynamic_convolution(node: ir.Node, net: NetBuilder) -> Blob:
    """A computed weight and bias, as in a tracker's correlation, are further input blobs."""
    x, weight = node.inputs[:2]
    bias = get_optional_input(node, _BIAS_INPUT_INDEX)
    is_computed = not net.is_constant(weight) or (bias is not None and not net.is_constant(bias))
    require(is_computed, "its weights are constant")
    axes = net.choose_channels_first_axes(x)
    window = op_params.parse_window_params(node, net)
    require(len(window.kernel_shape) <= _MAX_DYNAMIC_WEIGHT_RANK, "its weight has too many axes")
    weight_shape = tuple(net.get_static_shape(weight))
    blobs = [net.materialize_view(x, axes), net.materialize_shape(weight, weight_shape)]
    if bias is not None:
        blobs.append(net.materialize_shape(bias, weight_shape[:1]))

    group_count = node.attributes.get_int("group", 1)
    params = windows.convert_window(window)
    params |= {
        "num_output": weight_shape[0],
        "bias_term": int(bias is not None),
        "dynamic_weight": 1,
    }
    if group_count > 1:
        params["group"] = group_count
    layer_type = _get_layer_type("Convolution", group_count, window)
    return net.wrap_output(node, net.emit_layer(layer_type, *blobs, **params), axes)


@rule("Conv")
def lower_convolution(node: ir.Node, net: NetBuilder) -> Blob:
    """Conv becomes Convolution, or ConvolutionDepthWise if it has groups.

    On a single pixel it is an InnerProduct.
    """
    x = node.inputs[0]
    weight = net.array(node.inputs[1])
    bias = op_params.get_optional_constant(node, _BIAS_INPUT_INDEX, net)
    group_count = node.attributes.get_int("group", 1)
    axes = net.choose_channels_first_axes(x)
    window, auto_pad = windows.parse_window(node, net)

    is_single_pixel = {*net.shape(x)[2:], *window.kernel_shape} == {1}
    if is_single_pixel and group_count == 1 and not windows.has_padding(window):
        return emit_inner_product(x, weight, bias, net)

    if auto_pad:
        sentinel = PAD_SAME_UPPER if auto_pad == "SAME_UPPER" else PAD_SAME_LOWER
        pads = [sentinel] * len(window.kernel_shape)
        window = window._replace(pads_begin=pads, pads_end=pads)
    params = windows.convert_window(window) | make_weight_params(weight, bias, len(weight))
    if group_count > 1:
        params["group"] = group_count
    layer_type = _get_layer_type("Convolution", group_count, window)
    return net.emit_op_layer(layer_type, node, axes, weights=[weight, bias], **params)


@rule("ConvTranspose")
def lower_deconvolution(node: ir.Node, net: NetBuilder) -> Blob:
    """ONNX stores this weight as [inputs, outputs, ...]. ncnn swaps those axes in each group."""
    axes = net.choose_channels_first_axes(node.inputs[0])
    weight = net.array(node.inputs[1])
    window = op_params.parse_window_params(node, net)
    bias = op_params.get_optional_constant(node, _BIAS_INPUT_INDEX, net)
    group_count = node.attributes.get_int("group", 1)

    input_count, outputs_per_group = weight.shape[:2]
    grouped_weight = weight.reshape(group_count, input_count // group_count, outputs_per_group, -1)
    transposed_weight = grouped_weight.swapaxes(1, 2)

    params = windows.convert_window(window)
    params |= make_weight_params(weight, bias, outputs_per_group * group_count)
    axis_names = windows.AXIS_NAMES_BY_SPATIAL_RANK[len(window.kernel_shape)]
    output_padding = node.attributes.get_ints("output_padding") or ()
    for axis_name, padding in zip(axis_names, output_padding, strict=False):
        _, trailing_side = SIDES_BY_AXIS[axis_name]
        params[f"output_pad_{trailing_side}"] = padding
    if group_count > 1:
        params["group"] = group_count
    layer_type = _get_layer_type("Deconvolution", group_count, window)
    return net.emit_op_layer(layer_type, node, axes, weights=[transposed_weight, bias], **params)


def _get_layer_type(base_name: str, group_count: int, window: op_params.WindowParams) -> str:
    """ncnn's DepthWise layers handle every grouped convolution."""
    infix = "DepthWise" if group_count > 1 else ""
    suffix = windows.LAYER_SUFFIX_BY_SPATIAL_RANK[len(window.kernel_shape)]
    return f"{base_name}{infix}{suffix}"
