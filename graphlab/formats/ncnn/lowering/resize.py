"""The rule for the forms of Resize that Interp has. The others are decomposed."""

from typing import Any, NamedTuple

import onnx_ir as ir

from graphlab.formats.ncnn.layers import ResizeType
from graphlab.formats.ncnn.lowering import nearest_resize
from graphlab.formats.ncnn.lowering.net import NetBuilder, Params
from graphlab.formats.ncnn.lowering.shape_expressions import derive_formulas
from graphlab.formats.onnx.lowering import op_params
from graphlab.formats.onnx.lowering.lowerer import Blob
from graphlab.formats.onnx.shape_inference.value_info import SymbolicDim, is_static
from graphlab.rewriting.pass_types import require, rule

_RESIZE_TYPE_BY_MODE = {
    "nearest": ResizeType.NEAREST,
    "linear": ResizeType.BILINEAR,
    "cubic": ResizeType.BICUBIC,
}
_INTERPOLATION_COORDINATE_MODES = ("half_pixel", "pytorch_half_pixel", "align_corners")
_CUBIC_COEFFICIENT = -0.75
"""ONNX's default, and the only value that ncnn has."""


class _ResizeTarget(NamedTuple):
    """What a Resize does to the height and the width. A 1D resize has a height of 1."""

    input_sizes: list[SymbolicDim]
    targets: list[Any]
    """The formulas of the output sizes if `is_by_size`, and otherwise the scales."""
    is_by_size: bool


@rule("Resize")
def lower_resize(node: ir.Node, net: NetBuilder) -> Blob:
    """Interp samples as PyTorch does.

    Nearest rounds coordinates down, and the other modes align pixel centers or corners.
    """
    x = node.inputs[0]
    axes = net.choose_channels_first_axes(x)
    _require_supported_form(node, net)
    target = _parse_target(node, net)

    mode = node.attributes.get_string("mode", "nearest")
    is_single_pixel = set(target.input_sizes) == {1}
    if is_single_pixel:
        mode = "nearest"  # every mode repeats the one pixel
    elif mode != "nearest":
        _require_supported_interpolation(node, target, net)

    params: Params = {"resize_type": _RESIZE_TYPE_BY_MODE[mode]}
    if mode != "nearest" and _get_coordinate_mode(node, net) == "align_corners":
        params["align_corner"] = 1
    blobs = [Blob(net.materialize_view(x, axes), net.get_view_shape(x, axes))]
    if mode == "nearest" and not is_single_pixel:
        target = _match_reference_pixels(node, target, net)
    params |= _convert_target(target, blobs, net)
    output = net.emit_layer("Interp", *(blob.value for blob in blobs), **params)
    return net.wrap_output(node, output, axes)


def _get_coordinate_mode(node: ir.Node, net: NetBuilder) -> str:
    if net.opset < op_params.RESIZE_REGION_OPSET:
        return "asymmetric"
    return node.attributes.get_string("coordinate_transformation_mode", "half_pixel")


def _require_supported_form(node: ir.Node, net: NetBuilder) -> None:
    spatial_rank = net.rank(node.inputs[0]) - 2
    require(spatial_rank in (1, 2), "it resizes only the last one or two axes")
    require(_get_coordinate_mode(node, net) != "tf_crop_and_resize", "it cannot crop")
    attributes = node.attributes
    has_filter_options = attributes.get_int("antialias") or attributes.get_int("exclude_outside")
    is_stretched = attributes.get_string("keep_aspect_ratio_policy", "stretch") == "stretch"
    require(is_stretched and not has_filter_options, "it cannot smooth or keep the aspect ratio")


def _parse_target(node: ir.Node, net: NetBuilder) -> _ResizeTarget:
    shape = net.shape(node.inputs[0])
    target_value, is_by_size = op_params.get_resize_target(node, net)
    identity_targets: list[Any]
    if is_by_size:
        identity_targets = list(shape)
        requested_targets = derive_formulas(target_value, net)
    else:
        identity_targets = [1.0] * len(shape)
        requested_targets = net.array(target_value).tolist()

    targets = list(identity_targets)
    resized_axes = node.attributes.get_ints("axes") or range(len(shape))
    for axis, requested_target in zip(resized_axes, requested_targets, strict=True):
        targets[axis] = requested_target
    require(targets[:2] == identity_targets[:2], "it cannot resize the channels")

    input_sizes = list(shape[2:])
    spatial_targets = targets[2:]
    if len(input_sizes) == 1:
        input_sizes.insert(0, 1)
        spatial_targets.insert(0, 1)
    return _ResizeTarget(input_sizes, spatial_targets, is_by_size)


def _require_floor_sampling(node: ir.Node, net: NetBuilder) -> None:
    coordinate_mode = _get_coordinate_mode(node, net)
    rounding = node.attributes.get_string("nearest_mode", "round_prefer_floor")
    require(
        coordinate_mode == "asymmetric" and rounding == "floor",
        f"its nearest pixel is not {coordinate_mode}, {rounding}",
    )


def _require_supported_interpolation(node: ir.Node, target: _ResizeTarget, net: NetBuilder) -> None:
    coordinate_mode = _get_coordinate_mode(node, net)
    require(
        coordinate_mode in _INTERPOLATION_COORDINATE_MODES, f"it cannot sample as {coordinate_mode}"
    )
    if not target.is_by_size:
        for input_size, scale in zip(target.input_sizes, target.targets, strict=True):
            # Only an integer scale gives an integer at every size of a dynamic axis.
            output_size = scale * input_size if isinstance(input_size, int) else scale
            require(output_size % 1 == 0, "its scale must give a whole number of pixels")

    if coordinate_mode == "pytorch_half_pixel":
        output_sizes = net.shape(node.outputs[0])[2:]
        require(1 not in output_sizes, "it cannot sample one pixel as pytorch_half_pixel")
    coefficient = node.attributes.get_float("cubic_coeff_a", _CUBIC_COEFFICIENT)
    require(coefficient == _CUBIC_COEFFICIENT, f"its cubic coefficient is {_CUBIC_COEFFICIENT}")


def _match_reference_pixels(node: ir.Node, target: _ResizeTarget, net: NetBuilder) -> _ResizeTarget:
    """A target with which Interp selects the same nearest pixels as ONNX Runtime."""
    if target.is_by_size:
        if not is_static([*target.input_sizes, *target.targets]):
            _require_floor_sampling(node, net)  # the pixels cannot be compared at every size
            return target
        axis_targets = list(zip(target.input_sizes, target.targets, strict=True))
        if all(
            nearest_resize.is_exact_by_size(node, int(input_size), output_size, net)
            for input_size, output_size in axis_targets
        ):
            return target
    else:
        axis_targets = list(zip(target.input_sizes, map(float, target.targets), strict=True))

    scales = []
    for input_size, axis_target in axis_targets:
        scales.append(nearest_resize.find_matching_scale(node, input_size, axis_target, net))
    return _ResizeTarget(target.input_sizes, scales, is_by_size=False)


def _convert_target(target: _ResizeTarget, blobs: list[Blob], net: NetBuilder) -> Params:
    """Interp's parameters for `target`. Any blob whose size they read is appended to `blobs`."""
    height, width = target.targets
    if not target.is_by_size:
        return {"height_scale": float(height), "width_scale": float(width)}
    if is_static(target.targets):
        return {"output_height": height, "output_width": width}
    return {"size_expr": net.format_formulas([width, height], blobs)}
