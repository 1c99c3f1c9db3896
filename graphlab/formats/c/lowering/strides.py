"""Arithmetic on memory layouts."""

import math
from collections.abc import Sequence
from typing import Any

type AxisOrder = tuple[int, ...]
"""A tensor's axes as they lie in memory, the outermost first."""


def get_natural_order(rank: int) -> AxisOrder:
    return tuple(range(rank))


def move_axis_last(order: AxisOrder, axis: int) -> AxisOrder:
    return *(other for other in order if other != axis), axis


def permute_items(items: Sequence[Any], order: AxisOrder) -> list[Any]:
    """One item per axis, such as its size or its stride, in the order of memory."""
    return [items[axis] for axis in order]


def compute_strides(shape: Sequence[Any], order: AxisOrder) -> list[int]:
    """The stride of each axis, in elements, for a dense tensor whose axes lie in `order`."""
    strides = [0] * len(shape)
    stride = 1
    for axis in reversed(order):
        strides[axis] = stride
        stride *= shape[axis]
    return strides


def compute_broadcast_strides(shape: Sequence[Any], order: AxisOrder) -> list[int]:
    """Like `compute_strides`, but 0 for an axis of size 1, so that reading along it repeats."""
    pairs = zip(shape, compute_strides(shape, order), strict=True)
    return [stride if size > 1 else 0 for size, stride in pairs]


def merge_loops(
    sizes: Sequence[int], *operand_strides: Sequence[int]
) -> tuple[list[int], list[list[int]]]:
    """Merge neighboring loops wherever every operand steps through both evenly.

    Returns the sizes of the remaining loops, and each operand's strides in them.
    """
    loop_sizes: list[int] = []
    loop_strides: list[list[int]] = []
    for size, *strides in zip(sizes, *operand_strides, strict=True):
        if size == 1:
            continue
        if loop_strides and loop_strides[-1] == [stride * size for stride in strides]:
            loop_sizes[-1] *= size
            loop_strides[-1] = strides
        else:
            loop_sizes.append(size)
            loop_strides.append(strides)
    if not loop_sizes:
        return [1], [[1] for _ in operand_strides]
    return loop_sizes, [list(strides) for strides in zip(*loop_strides, strict=True)]


def split_at_axes(shape: Sequence[Any], order: AxisOrder, *axes: int) -> dict[str, Any]:
    """A tensor as [outer, size, inner], where `axes` are adjacent in memory and make up `size`."""
    positions = [order.index(axis) for axis in axes]
    start = min(positions)
    stop = max(positions) + 1
    sizes = permute_items(shape, order)
    return {
        "outer": math.prod(sizes[:start]),
        "size": math.prod(sizes[start:stop]),
        "inner": math.prod(sizes[stop:]),
    }
