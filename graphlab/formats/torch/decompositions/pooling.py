"""Pooling with a divisor, and adaptive pooling with uneven windows or dynamic sizes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphlab.formats.torch.decompositions.table import (
    aten,
    decomposes,
    decomposes_each,
    expand_option,
    is_static,
    multiply_along_axis,
)

_AVERAGE_POOLS = {2: aten.avg_pool2d.default, 3: aten.avg_pool3d.default}
_POOL_RANKS = {op: rank for rank, op in _AVERAGE_POOLS.items()}


@decomposes_each(*_AVERAGE_POOLS.values())
def pool_with_divisor(
    op: Any,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Any:
    """The exporter ignores `divisor`. The sum of a full window is its mean times its size."""
    if divisor is None:
        return NotImplemented
    rank = _POOL_RANKS[op]
    kernel_size = expand_option(kernel_size, rank)
    stride = expand_option(stride or kernel_size, rank)
    padding = expand_option(padding, rank)
    if ceil_mode:
        pads: list[int] = []
        for size, step, pad in zip(kernel_size, stride, padding, strict=True):
            # This fills the last window, and adds none that starts beyond the input.
            pads = [pad, min(size - 1, pad + step - 1), *pads]
        x = aten.constant_pad_nd(x, pads)
        padding = [0] * rank
    return op(x, kernel_size, stride, padding) * (math.prod(kernel_size) / divisor)


@decomposes(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def pool_adaptive_average(x: Tensor, output_size: Sequence[int]) -> Tensor:
    """Uneven windows are one matrix product for each axis."""
    rank = len(output_size)
    if kernel_size := _find_even_kernel(x, output_size):
        return _AVERAGE_POOLS[rank](x, kernel_size, kernel_size)
    for axis, window_count in enumerate(output_size, start=-rank):
        starts, stops = _compute_windows(x.shape[axis], window_count)
        positions = torch.arange(x.shape[axis])[:, None]
        is_in_window = (positions >= starts) & (positions < stops)
        matrix = is_in_window.to(x.dtype) / (stops - starts).to(x.dtype)
        x = multiply_along_axis(x, matrix, axis)
    return x


@decomposes(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def pool_adaptive_maximum(x: Tensor, output_size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """A short window repeats its last element, so that all windows fit one tensor."""
    rank = len(output_size)
    if kernel_size := _find_even_kernel(x, output_size):
        pool = aten.max_pool2d_with_indices if rank == 2 else aten.max_pool3d_with_indices
        return pool(x, kernel_size, kernel_size)
    spatial_shape = x.shape[-rank:]
    indices = torch.arange(math.prod(spatial_shape)).reshape(spatial_shape).expand(x.shape)
    # From the last axis on, so that a tie gives the first index, as in PyTorch.
    for axis, window_count in zip(range(x.dim() - 1, -1, -1), reversed(output_size), strict=False):
        starts, stops = _compute_windows(x.shape[axis], window_count)
        offsets = torch.arange(x.shape[axis] // window_count + 2)
        positions = torch.minimum(starts[:, None] + offsets, stops[:, None] - 1)
        x, best_offsets = _gather_windows(x, axis, positions).max(axis + 1)
        indices = _gather_windows(indices, axis, positions)
        indices = indices.gather(axis + 1, best_offsets.unsqueeze(axis + 1)).squeeze(axis + 1)
    return x, indices


def _find_even_kernel(x: Tensor, output_size: Sequence[int]) -> list[int] | None:
    sizes = list(zip(x.shape[-len(output_size) :], output_size, strict=True))
    if all(is_static(size, count) and size % count == 0 for size, count in sizes):
        return [size // count for size, count in sizes]
    return None


def _compute_windows(size: int, window_count: int) -> tuple[Tensor, Tensor]:
    """Window i is [floor(i * size / count), ceil((i + 1) * size / count))."""
    products = torch.arange(window_count) * size
    return products // window_count, (products + size + window_count - 1) // window_count


def _gather_windows(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    return x.index_select(axis, positions.flatten()).unflatten(axis, positions.shape)
