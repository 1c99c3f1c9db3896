"""The ops that read or write a part of a tensor, by slices, indices or a mask."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphlab.formats.paddle.builtin_ops.attributes import is_static_value
from graphlab.formats.paddle.registry import register_builtin_op, require_attribute

_MIN_UNBOUNDED_END = 2**31 - 1
"""Paddle writes the open end of a slice as the largest int32 or int64."""
_SCATTER_REDUCTIONS = {
    "add": "sum",
    "mul": "prod",
    "multiply": "prod",
    "amax": "amax",
    "amin": "amin",
}


class _AxisSlice(NamedTuple):
    """PyTorch only steps forward, so a backward slice is a forward one of the flipped axis."""

    axis: int
    start: Any
    end: Any
    step: int
    is_flipped: bool


def _resolve_slice_end(end: Any) -> Any:
    return None if isinstance(end, int) and end >= _MIN_UNBOUNDED_END else end


def _parse_slice(axis: int, start: Any, end: Any, step: int) -> _AxisSlice:
    if step < 0:
        return _AxisSlice(axis, -1 - start, _resolve_slice_end(-1 - end), -step, True)
    return _AxisSlice(axis, start, _resolve_slice_end(end), step, False)


def _read_slice(x: Tensor, part: _AxisSlice) -> Tensor:
    if part.is_flipped:
        x = x.flip(part.axis)
    leading_slices = [slice(None)] * (part.axis % x.dim())
    return x[(*leading_slices, slice(part.start, part.end, part.step))]


def _write_slice(x: Tensor, part: _AxisSlice, values: Tensor) -> Tensor:
    if part.is_flipped:
        x = x.flip(part.axis)
    x = x.slice_scatter(values, part.axis, part.start, part.end, part.step)
    return x.flip(part.axis) if part.is_flipped else x


@register_builtin_op
def slice_(
    x: Any,
    starts: list[int],
    ends: list[int],
    *,
    axes: list[int],
    infer_flags: list[int],
    decrease_axis: list[int],
) -> Any:
    """The axes in `decrease_axis` were indexed by a number, and are dropped."""
    index: list[Any] = [slice(None)] * x.ndim
    for axis, start, end in zip(axes, starts, ends, strict=True):
        index[axis] = start if axis in decrease_axis else slice(start, _resolve_slice_end(end))
    return x[(*index, ...)]


@register_builtin_op
def strided_slice(
    x: Tensor, starts: list[int], ends: list[int], strides: list[int], *, axes: list[int]
) -> Tensor:
    for part in map(_parse_slice, axes, starts, ends, strides, strict=True):
        x = _read_slice(x, part)
    return x


@register_builtin_op
def crop(x: Tensor, sizes: list[int], offsets: list[int]) -> Tensor:
    """A size of -1 extends to the end of its axis."""
    for axis, size in enumerate(sizes):
        offset = offsets[axis] if offsets else 0
        x = x.narrow(axis, offset, x.shape[axis] - offset if is_static_value(size, -1) else size)
    return x


@register_builtin_op
def set_value_with_tensor(
    x: Tensor,
    values: Tensor,
    starts: list[int],
    ends: list[int],
    steps: list[int],
    *,
    axes: list[int],
    decrease_axes: list[int],
    none_axes: list[int],
) -> Tensor:
    """`x[slices] = values`: each slice is read from the one before, and written back in reverse."""
    parts = []
    region = x
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if axis in decrease_axes:  # the index -1 has the end 0
            end = _MIN_UNBOUNDED_END if is_static_value(start, -1) else start + 1
        part = _parse_slice(axis, start, end, step)
        parts.append((region, part))
        region = _read_slice(region, part)

    indexed_shape = _get_indexed_shape(region, decrease_axes, none_axes)
    while values.dim() > len(indexed_shape):
        values = values.squeeze(0) if values.shape[0] == 1 else values.reshape(indexed_shape)
    result = values.to(x).expand(indexed_shape).reshape(region.shape)
    for outer_region, part in reversed(parts):
        result = _write_slice(outer_region, part, result)
    return result


def _get_indexed_shape(region: Tensor, decrease_axes: list[int], none_axes: list[int]) -> list[Any]:
    """The shape of `x[index]`: a number in the index drops an axis, and a None inserts one."""
    shape: list[Any] = []
    for axis, size in enumerate(region.shape):
        shape += [1] * none_axes.count(axis)
        if axis not in decrease_axes:
            shape.append(size)
    return shape + [1 for axis in none_axes if axis >= region.dim()]


@register_builtin_op
def set_value(
    x: Tensor,
    starts: list[int],
    ends: list[int],
    steps: list[int],
    *,
    axes: list[int],
    decrease_axes: list[int],
    none_axes: list[int],
    shape: list[int],
    values: list[float],
) -> Tensor:
    tensor = x.new_full([], values[0]) if len(values) == 1 else x.new_tensor(values).reshape(shape)
    return set_value_with_tensor(
        x, tensor, starts, ends, steps, axes=axes, decrease_axes=decrease_axes, none_axes=none_axes
    )


def _wrap_negative_indices(index: Tensor, size: Any) -> Tensor:
    """An index below `-size` stays negative, and so is still out of range."""
    index = index.long()
    return torch.where(index < 0, index + size, index)


@register_builtin_op
def index_select(x: Tensor, index: Tensor, *, axis: int) -> Tensor:
    return x.index_select(axis, _wrap_negative_indices(index.reshape(-1), x.shape[axis]))


@register_builtin_op
def gather(x: Tensor, index: Tensor, axis: int) -> Tensor:
    selected = index_select(x, index, axis=axis)
    return selected if index.dim() else selected.squeeze(axis)


@register_builtin_op
def gather_nd(x: Tensor, index: Tensor) -> Tensor:
    """The last axis of `index` holds the coordinates. Indexing by lists is exported as this op."""
    if index.shape[-1] == 0:
        return x.expand(*index.shape[:-1], *x.shape)
    return x[index.long().unbind(-1)]


@register_builtin_op
def take_along_axis(x: Tensor, index: Tensor, *, axis: int) -> Tensor:
    return x.gather(axis, _wrap_negative_indices(index, x.shape[axis]))


@register_builtin_op
def index_sample(x: Tensor, index: Tensor) -> Tensor:
    return x.gather(1, index.long())


@register_builtin_op
def put_along_axis(
    x: Tensor, index: Tensor, values: Tensor, *, axis: int, reduce: str, include_self: bool
) -> Tensor:
    require_attribute("reduce", reduce, "assign", *_SCATTER_REDUCTIONS)
    index = _wrap_negative_indices(index, x.shape[axis])
    if reduce == "assign":
        return x.scatter(axis, index, values)
    reduction = _SCATTER_REDUCTIONS[reduce]
    return x.scatter_reduce(axis, index, values, reduction, include_self=include_self)


@register_builtin_op
def index_put(x: Tensor, indices: list[Tensor], values: Tensor, *, accumulate: bool) -> Tensor:
    coordinates: list[Tensor] = []
    for index in indices:
        if index.dtype != torch.bool:
            coordinates.append(index.long())
        elif len(indices) == 1 and is_static_value(values.numel(), 1) and not accumulate:
            # Unlike a list of coordinates, this has no size that depends on the data.
            mask = index.reshape(*index.shape, *[1] * (x.dim() - index.dim()))
            return torch.where(mask, values.reshape([]), x)
        else:
            coordinates += index.nonzero().unbind(1)
    return x.index_put(tuple(coordinates), values, accumulate)


@register_builtin_op
def scatter(x: Tensor, index: Tensor, updates: Tensor, *, overwrite: bool) -> Tensor:
    """Without `overwrite`, a row becomes the sum of its updates, without its earlier value."""
    rows = (_wrap_negative_indices(index.reshape(-1), x.shape[0]),)
    updates = updates[: rows[0].shape[0]] if index.dim() else updates.unsqueeze(0)
    if overwrite:
        return x.index_put(rows, updates)
    return x.index_put(rows, torch.zeros_like(updates)).index_put(rows, updates, accumulate=True)


@register_builtin_op
def scatter_nd_add(x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    return x.index_put(index.long().unbind(-1), updates, accumulate=True)


@register_builtin_op
def index_add(x: Tensor, index: Tensor, updates: Tensor, *, axis: int) -> Tensor:
    rows = (index.long(),)
    result = x.movedim(axis, 0).index_put(rows, updates.movedim(axis, 0), accumulate=True)
    return result.movedim(0, axis)


@register_builtin_op
def masked_fill(x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    return torch.where(mask, value.to(x), x)


@register_builtin_op
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten().index_select(0, mask.flatten().nonzero().squeeze(1))


@register_builtin_op
def nonzero(condition: Tensor) -> Tensor:
    return condition.nonzero()
