"""Crop layers whose bounds mean what they do in ONNX, at every size of a dynamic axis.

Unlike ONNX, ncnn does not clamp a negative start, reads an end of 0 as the end of the axis, and
reads `UNSET` (-233) as an absent bound.
"""

from collections.abc import Mapping

import onnx_ir as ir

from graphlab.formats.ncnn.layers import UNSET
from graphlab.formats.ncnn.lowering.formulas import Formula, get_lower_bound, get_upper_bound
from graphlab.formats.ncnn.lowering.net import NetBuilder
from graphlab.formats.onnx.lowering.lowerer import Blob
from graphlab.formats.onnx.shape_inference.value_info import SLICE_END_SENTINEL, SymbolicDim

Bounds = tuple[Formula, Formula]
"""The start and the end of an ONNX Slice along one axis."""

_OUT_OF_RANGE_OFFSET = 2**20
"""An end of minus this lies before the start of any realistic axis."""


def crop_blob(blob: Blob, bounds_by_axis: Mapping[int, Bounds], net: NetBuilder) -> ir.Value:
    """Emit a Crop of `blob`, unless the bounds select all of it."""
    starts: list[Formula] = []
    ends: list[Formula] = []
    axes = []
    for axis, bounds in bounds_by_axis.items():
        size = blob.shape[axis]
        start, end = _convert_bounds(bounds, size)
        is_full_axis = start == 0 and end in (size, SLICE_END_SENTINEL)
        if not is_full_axis:
            starts.append(start)
            ends.append(end)
            axes.append(axis)
    if not axes:
        return blob.value
    if all(isinstance(bound, int) for bound in starts + ends):
        return net.emit_layer("Crop", blob.value, starts=starts, ends=ends, axes=axes)

    blobs = [blob]
    starts_expression = net.format_formulas(starts, blobs)
    ends_expression = net.format_formulas(ends, blobs)
    axes_expression = net.format_formulas(axes, blobs)
    return net.emit_layer(
        "Crop",
        *(item.value for item in blobs),
        starts_expr=starts_expression,
        ends_expr=ends_expression,
        axes_expr=axes_expression,
    )


def _convert_bounds(bounds: Bounds, size: SymbolicDim) -> Bounds:
    start, end = bounds
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        clamped_start, clamped_end, _ = slice(start, end).indices(size)
        return clamped_start, clamped_end
    return _convert_start(start, size), _convert_end(end, size)


def _convert_start(start: Formula, size: SymbolicDim) -> Formula:
    if isinstance(start, int) and start <= -SLICE_END_SENTINEL:
        return 0
    if start == -1:  # every axis has a last element, so this needs no clamping
        return start
    return _normalize_index(start, size)


def _convert_end(end: Formula, size: SymbolicDim) -> Formula:
    if get_lower_bound(end) >= 1:
        return _clamp_constant_index(end)
    if isinstance(end, int) and end < 0 and end != UNSET:
        return end
    # An end of 0 gives an empty result, which a blob cannot hold. It is moved out of range, so that
    # the layer fails instead of returning the whole axis.
    end = _normalize_index(end, size)
    minus_one_if_zero = ("min", ("-", end, 1), 0)
    return "+", end, ("*", minus_one_if_zero, _OUT_OF_RANGE_OFFSET)


def _normalize_index(index: Formula, size: SymbolicDim) -> Formula:
    """`index` counted from the front of an axis of `size`, and clamped to 0."""
    if get_lower_bound(index) >= 0:
        return _clamp_constant_index(index)
    if get_upper_bound(index) < 0:
        return "max", ("+", size, index), 0
    one_if_negative = ("neg", ("min", ("sign", index), 0))
    return "max", ("+", index, ("*", size, one_if_negative)), 0


def _clamp_constant_index(index: Formula) -> Formula:
    """ONNX's indices are int64, and ncnn's are int32."""
    if isinstance(index, int):
        return min(index, SLICE_END_SENTINEL)
    return index
