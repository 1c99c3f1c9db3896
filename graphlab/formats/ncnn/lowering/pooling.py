"""Rules for pooling."""

import onnx_ir as ir

from graphlab.formats.ncnn.layers import REDUCTIONS, PoolingPadMode, PoolingType
from graphlab.formats.ncnn.lowering import windows
from graphlab.formats.ncnn.lowering.net import NetBuilder
from graphlab.formats.ncnn.lowering.views import multiply_dims
from graphlab.formats.onnx.lowering import op_params
from graphlab.formats.onnx.lowering.lowerer import Blob
from graphlab.rewriting.pass_types import require, rule

_PAD_MODE_BY_AUTO_PAD = {
    None: PoolingPadMode.FLOOR,
    "SAME_UPPER": PoolingPadMode.SAME_UPPER,
    "SAME_LOWER": PoolingPadMode.SAME_LOWER,
}
_MAX_POOLED_PIXELS = 4096
"""Pooling sums pixel by pixel, which loses precision on a large image. Reduction sums by rows."""


def get_pooling_layer_type(blob_rank: int) -> str:
    return f"Pooling{windows.LAYER_SUFFIX_BY_SPATIAL_RANK[blob_rank - 1]}"


@rule("MaxPool", "AveragePool")
def lower_pooling(node: ir.Node, net: NetBuilder) -> Blob:
    """By default ncnn rounds the output size up, and ONNX rounds it down. So pad_mode is set."""
    axes = net.choose_channels_first_axes(node.inputs[0])
    window, auto_pad = windows.parse_window(node, net)
    is_average = node.op_type == "AveragePool"
    count_include_pad = node.attributes.get_int("count_include_pad", 0)
    require(set(window.dilations) == {1}, "it cannot dilate")

    if auto_pad:
        require(count_include_pad or not is_average, "it would count the padding that it adds")
    else:
        if not windows.has_padding(window):
            count_include_pad = 0
        if node.attributes.get_int("ceil_mode"):
            pads_end = _compute_ceil_mode_padding(node, window, count_include_pad, net)
            window = window._replace(pads_end=pads_end)

        for axis, size in enumerate(net.shape(node.inputs[0])[2:]):
            if isinstance(size, int):
                padded_size = window.pads_begin[axis] + size + window.pads_end[axis]
                require(window.kernel_shape[axis] <= padded_size, "its kernel exceeds its input")

    params = windows.convert_window(window, include_dilation=False)
    if is_average:
        params["avgpool_count_include_pad"] = count_include_pad
    return net.emit_op_layer(
        get_pooling_layer_type(len(axes)),
        node,
        axes,
        pooling_type=PoolingType.AVERAGE if is_average else PoolingType.MAX,
        pad_mode=_PAD_MODE_BY_AUTO_PAD[auto_pad],
        **params,
    )


def _compute_ceil_mode_padding(
    node: ir.Node, window: op_params.WindowParams, count_include_pad: int, net: NetBuilder
) -> list[int]:
    """The trailing padding with which rounding down gives the windows of `ceil_mode`.

    ncnn's own mode for rounding up adds a window where the input is smaller than the kernel.
    """
    pads_end = []
    for axis, pad_end in enumerate(window.pads_end):
        overhang = _compute_overhang(node, window, axis, net)
        if count_include_pad:
            require(overhang == 0, "it would count what the last window overhangs")
        pads_end.append(pad_end + overhang)
    return pads_end


def _compute_overhang(
    node: ir.Node, window: op_params.WindowParams, axis: int, net: NetBuilder
) -> int:
    """How far the last window can extend beyond the padded input, along a spatial `axis`."""
    size = net.shape(node.inputs[0])[2:][axis]
    kernel_size = window.kernel_shape[axis]
    stride = window.strides[axis]
    pad_begin = window.pads_begin[axis]
    pad_end = window.pads_end[axis]

    # ONNX omits a last window that would start in the padding, and ncnn does not.
    if not isinstance(size, int):
        max_overhang = stride - 1
        require(pad_end + max_overhang < kernel_size, "its last window may lie in the padding")
        return max_overhang

    padded_size = pad_begin + size + pad_end
    window_count = net.shape(node.outputs[0])[2:][axis]
    if not isinstance(window_count, int):  # it is not inferred if another axis is dynamic
        window_count = (padded_size - kernel_size + stride - 1) // stride + 1
        starts_in_input = (window_count - 1) * stride < pad_begin + size
        require(starts_in_input, "its last window lies in the padding")
    last_window_end = (window_count - 1) * stride + kernel_size
    return max(last_window_end - padded_size, 0)


@rule(*op_params.GLOBAL_POOL_OPS)
def lower_global_pooling(node: ir.Node, net: NetBuilder) -> Blob:
    """The output is a vector, which BinaryOp can broadcast over an image without a Reshape."""
    x = node.inputs[0]
    axes = net.choose_channels_first_axes(x)
    require(op_params.is_global_pool(node, net), "it does not reduce each channel to one number")
    input_shape = net.shape(x)
    pixel_count = multiply_dims(input_shape[2:])
    may_be_large = isinstance(pixel_count, str) or pixel_count > _MAX_POOLED_PIXELS

    blob = net.materialize_view(x, axes)
    if node.op_type == "ReduceMean" and may_be_large:
        output = net.emit_layer(
            "Reduction",
            blob,
            operation=REDUCTIONS.index("mean"),
            reduce_all=0,
            axes=list(range(1, len(axes))),
            fixbug0=1,
        )
    else:
        pooling_type = PoolingType.MAX if "Max" in node.op_type else PoolingType.AVERAGE
        layer_type = get_pooling_layer_type(len(axes))
        output = net.emit_layer(layer_type, blob, pooling_type=pooling_type, global_pooling=1)
    return Blob(output, input_shape[1:2])
