"""Rules for the ops that select part of a tensor."""

import itertools
from typing import NamedTuple

import onnx_ir as ir

from graphlab.formats.ncnn.layers import PoolingPadMode
from graphlab.formats.ncnn.lowering.cropping import Bounds, crop_blob
from graphlab.formats.ncnn.lowering.formulas import Formula
from graphlab.formats.ncnn.lowering.net import NetBuilder, Params
from graphlab.formats.ncnn.lowering.pooling import get_pooling_layer_type
from graphlab.formats.ncnn.lowering.shape_expressions import derive_formulas
from graphlab.formats.ncnn.lowering.views import merge_axes_around
from graphlab.formats.ncnn.shapes.blob_shape import MAX_RANK
from graphlab.formats.onnx.lowering import op_params
from graphlab.formats.onnx.lowering.lowerer import Blob
from graphlab.formats.onnx.rules.cleanup import parse_slice_ranges
from graphlab.model.graph import is_unused
from graphlab.rewriting.pass_types import require, rule


class _SliceRange(NamedTuple):
    start: Formula
    end: Formula
    step: int

    def reverse_range(self) -> _SliceRange:
        """For a negative step, the range that selects the same elements of the flipped axis."""
        return _SliceRange(_mirror_index(self.start), _mirror_index(self.end), -self.step)


def _mirror_index(index: Formula) -> Formula:
    return -1 - index if isinstance(index, int) else ("-", -1, index)


@rule("Split")
def lower_split(node: ir.Node, net: NetBuilder) -> list[Blob]:
    """ncnn calls this Slice. Its own Split passes the whole blob to several consumers."""
    x = node.inputs[0]
    view, axis = net.choose_view(x, node.attributes.get_int("axis", 0))
    blob = net.materialize_view(x, view)
    sizes = op_params.parse_split_sizes(node, net)
    if any(map(is_unused, node.outputs)):
        # A blob without a consumer would become an output of the net. An unused Crop is removed.
        parts = []
        for start, end in itertools.pairwise([0, *itertools.accumulate(sizes)]):
            parts.append(net.emit_layer("Crop", blob, starts=[start], ends=[end], axes=[axis]))
    else:
        parts = net.emit_multi_output_layer("Slice", [blob], len(sizes), slices=sizes, axis=axis)
    shapes = [net.get_view_shape(value, view) for value in node.outputs]
    return list(map(Blob, parts, shapes, strict=True))


@rule("Slice")
def lower_slice(node: ir.Node, net: NetBuilder) -> Blob:
    """A Crop. It has no step, so a step becomes a strided pooling with a kernel of size 1.

    With a negative step, the axis is flipped first.
    """
    x = node.inputs[0]
    rank = net.rank(x)
    onnx_ranges = {axis % rank - rank: item for axis, item in _parse_ranges(node, net).items()}
    view, blob_axes = net.choose_multi_axis_view(x, list(onnx_ranges))
    ranges = dict(zip(blob_axes, onnx_ranges.values(), strict=True))
    # A pooling does not stride the first axis, so an axis of size 1 is prepended.
    strides_first_axis = 0 in ranges and abs(ranges[0].step) > 1
    if strides_first_axis and len(view) == MAX_RANK and len(ranges) == 1:
        view = merge_axes_around(next(iter(onnx_ranges)) % rank, rank)
        ranges = {1: ranges[0]}
    elif strides_first_axis and len(view) < MAX_RANK:
        view = [-rank - 1, *view]
        ranges = {axis + 1: item for axis, item in ranges.items()}
    blob = Blob(net.materialize_view(x, view), net.get_view_shape(x, view))
    output_shape = net.shape(node.outputs[0])
    require(0 not in output_shape, "a blob cannot be empty")
    for axis, size in enumerate(net.shape(x), start=-rank):
        # With computed bounds, an axis that is not sliced may have a new symbol, and be in no blob.
        if axis not in onnx_ranges and output_shape[axis] != size:
            net.dim_formulas.setdefault(output_shape[axis], size)

    bounds_by_axis: dict[int, Bounds] = {}
    steps = [1] * len(blob.shape)
    reversed_axes = [axis for axis, item in ranges.items() if item.step < 0]
    if reversed_axes:
        blob = Blob(net.emit_layer("Flip", blob.value, axes=reversed_axes), blob.shape)
    for axis, item in ranges.items():
        start, end, steps[axis] = item.reverse_range() if item.step < 0 else item
        bounds_by_axis[axis] = (start, end)

    output = crop_blob(blob, bounds_by_axis, net)
    if any(step != 1 for step in steps):
        output = _emit_subsampling(output, steps, net)
    return net.wrap_output(node, output, view)


def _parse_ranges(node: ir.Node, net: NetBuilder) -> dict[int, _SliceRange]:
    """The range of each sliced axis. Its start and end may be computed from dynamic sizes."""
    bound_values = [value for value in node.inputs[1:3] if value is not None]
    if all(map(net.is_constant, bound_values)):
        return {axis: _SliceRange(*item) for axis, item in parse_slice_ranges(node, net).items()}
    starts = derive_formulas(node.inputs[1], net)
    ends = derive_formulas(node.inputs[2], net)
    axes = net.setting(node, "axes", 3) or range(len(starts))
    steps = net.setting(node, "steps", 4) or [1] * len(starts)
    ranges = map(_SliceRange, starts, ends, steps, strict=True)
    return dict(zip(axes, ranges, strict=True))


def _emit_subsampling(blob: ir.Value, steps: list[int], net: NetBuilder) -> ir.Value:
    channel_step, *spatial_steps = steps
    require(channel_step == 1, "it cannot take steps along the channels")
    params: Params = {"kernel_w": 1, "pad_mode": PoolingPadMode.FLOOR}
    for axis_name, step in zip("whd", reversed(spatial_steps), strict=False):
        params[f"stride_{axis_name}"] = step
    return net.emit_layer(get_pooling_layer_type(len(steps)), blob, **params)
