"""The sliding window that convolutions and poolings share."""

import onnx_ir as ir

from graphlab.formats.ncnn.layers import SIDES_BY_AXIS
from graphlab.formats.ncnn.lowering.net import NetBuilder, Params
from graphlab.formats.onnx.lowering.op_params import WindowParams, parse_window_params
from graphlab.rewriting.pass_types import MatchFailure, require

AXIS_NAMES_BY_SPATIAL_RANK = {1: "w", 2: "hw", 3: "dhw"}
LAYER_SUFFIX_BY_SPATIAL_RANK = {1: "1D", 2: "", 3: "3D"}

_MAX_AUTO_PAD_RANK = 2


def parse_window(node: ir.Node, net: NetBuilder) -> tuple[WindowParams, str | None]:
    """The window of `node`, and its `auto_pad` if ncnn must compute the padding at run time.

    That is the case only if the padding depends on a dynamic size.
    """
    try:
        return parse_window_params(node, net), None
    except MatchFailure:
        window = parse_window_params(node, net, pads_itself=True)
    # ncnn pads incorrectly in three dimensions, and if a stride exceeds the kernel size.
    kernels_and_strides = zip(window.kernel_shape, window.strides, strict=True)
    has_gaps = any(stride > kernel_size for kernel_size, stride in kernels_and_strides)
    require(
        not has_gaps and len(window.kernel_shape) <= _MAX_AUTO_PAD_RANK,
        "its padding depends on a dynamic size",
    )
    return window, node.attributes.get_string("auto_pad")


def has_padding(window: WindowParams) -> bool:
    return any(window.pads_begin) or any(window.pads_end)


def convert_window(window: WindowParams, include_dilation: bool = True) -> Params:
    """The layer parameters that describe `window`."""
    params = {}
    for index, axis_name in enumerate(AXIS_NAMES_BY_SPATIAL_RANK[len(window.kernel_shape)]):
        leading_side, trailing_side = SIDES_BY_AXIS[axis_name]
        params[f"kernel_{axis_name}"] = window.kernel_shape[index]
        params[f"stride_{axis_name}"] = window.strides[index]
        if include_dilation:
            params[f"dilation_{axis_name}"] = window.dilations[index]
        params[f"pad_{leading_side}"] = window.pads_begin[index]
        params[f"pad_{trailing_side}"] = window.pads_end[index]
    return params
