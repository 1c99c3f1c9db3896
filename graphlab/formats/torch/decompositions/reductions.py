"""Cumulative ops and order statistics."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from graphlab.formats.torch.decompositions.table import (
    align_with_axis,
    aten,
    call_without_decomposition,
    decomposes,
    decomposes_each,
    is_static,
)

_MAX_SCAN_STEP_COUNT = 31
"""Enough for a dynamic axis of 2 ** 31 elements."""


def _scan_axis(x: Tensor, dim: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Hillis and Steele's scan: step k combines each element with the one 2 ** k before it."""
    if x.dim() == 0:
        return x.clone()
    size = x.shape[dim]
    positions = torch.arange(size)
    for step in range(size.bit_length() if is_static(size) else _MAX_SCAN_STEP_COUNT):
        earlier_positions = positions - 2**step
        earlier = x.index_select(dim, earlier_positions.clamp(min=0))
        has_earlier = align_with_axis(earlier_positions >= 0, dim, x.dim())
        x = torch.where(has_earlier, combine(earlier, x), x)
    return x


def _get_accumulator_dtype(x: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    if dtype is not None:
        return dtype
    return x.dtype if x.is_floating_point() or x.is_complex() else torch.int64


@decomposes(aten.cumprod.default)
def accumulate_product(x: Tensor, dim: int, *, dtype: torch.dtype | None) -> Tensor:
    return _scan_axis(x.to(_get_accumulator_dtype(x, dtype)), dim, torch.mul)


@decomposes(aten.logcumsumexp.default)
def accumulate_log_sum_exp(x: Tensor, dim: int) -> Tensor:
    """The exporter subtracts the maximum of the whole axis, so early elements underflow."""
    return _scan_axis(x, dim, torch.logaddexp)


@decomposes_each(aten.cummax.default, aten.cummin.default)
def accumulate_extremum(op: Any, x: Tensor, dim: int) -> Any:
    """Each index is that of the last element which equalled the running extremum."""
    if x.dim() == 0:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    values = _scan_axis(x, dim, torch.maximum if op is aten.cummax.default else torch.minimum)
    positions = align_with_axis(torch.arange(x.shape[dim]), dim, x.dim())
    indices = torch.where((x == values) | (x != x), positions, 0)
    return values, _scan_axis(indices, dim, torch.maximum)


@decomposes(aten.sort.stable)
def sort_stably(x: Tensor, *, stable: bool | None, dim: int, descending: bool) -> Any:
    """ONNX's TopK is always stable."""
    return aten.sort.default(x, dim, descending)


@decomposes(aten.kthvalue.default)
def select_kth_value(x: Tensor, k: int, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
    position = torch.full((1,), k - 1)
    results = [result.index_select(dim, position) for result in x.sort(dim)]
    return tuple(result if keepdim else result.squeeze(dim) for result in results)


@decomposes_each(aten.median.dim, aten.nanmedian.dim)
def select_median(op: Any, x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
    """The lower of the two middle elements, as in PyTorch. NaN sorts last."""
    if x.dim() == 0:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    number_count = (x == x).sum(dim, keepdim=True)
    position = (number_count - 1).clamp(min=0) // 2
    if op is aten.median.dim:
        position = torch.where(number_count < x.shape[dim], number_count, position)  # the first NaN
    results = [result.gather(dim, position) for result in x.sort(dim)]
    return tuple(result if keepdim else result.squeeze(dim) for result in results)


@decomposes_each(aten.median.default, aten.nanmedian.default)
def select_global_median(op: Any, x: Tensor) -> Tensor:
    return op.overloadpacket.dim(x.reshape(-1), 0)[0]


@decomposes_each(aten.logsumexp.default)
def sum_exponentials(op: Any, x: Tensor, dims: list[int], keepdim: bool) -> Any:
    """ONNX Runtime's result is infinite where `x` has both an infinity and a NaN."""
    if x.dim() == 0 or not x.is_floating_point():
        return NotImplemented
    result = call_without_decomposition(op, x, dims, keepdim)
    norm = torch.linalg.vector_norm(x, 1, dims, keepdim)
    return torch.where(norm.isnan(), norm, result)


@decomposes(aten.any.default, aten.any.dim, aten.any.dims)
def reduce_any(x: Tensor, dims: int | list[int] | None = None, keepdim: bool = False) -> Tensor:
    """The exporter's is true for no elements, and reduces all axes for an empty `dims`."""
    if x.dim() == 0 or dims == []:
        return x.bool().clone()
    return x.bool().sum(list(range(x.dim())) if dims is None else dims, keepdim) > 0


@decomposes(aten.all.dim, aten.all.dims)
def reduce_all(x: Tensor, dims: int | list[int] | None, keepdim: bool) -> Tensor:
    return ~reduce_any(~x.bool(), dims, keepdim)


@decomposes(aten.mean.default, aten.mean.dim)
def compute_mean(
    x: Tensor, dims: Sequence[int] | None = (), keepdim: bool = False, *, dtype: torch.dtype | None
) -> Any:
    """The exporter casts the result, and not `x`. ONNX Runtime's mean of no elements is 0."""
    if x.dim() == 0:
        return x.to(dtype or x.dtype).clone()
    axes = list(dims or range(x.dim()))
    count = math.prod(x.shape[axis] for axis in axes)
    if not statically_known_true(count > 0):
        return x.sum(axes, keepdim, dtype=dtype) / count
    if dims is None or dtype not in (None, x.dtype):
        return x.to(dtype or x.dtype).mean(axes, keepdim)
    return NotImplemented


@decomposes_each(aten.var.correction)
def compute_scalar_variance(op: Any, x: Tensor, dims: list[int] | None, **options: Any) -> Any:
    """ONNX has no axis 0 of a scalar."""
    return op(x.reshape(1), [0], **options).reshape([]) if x.dim() == 0 else NotImplemented


@decomposes(aten.prod.dim_int)
def multiply_scalar(x: Tensor, dim: int, keepdim: bool, *, dtype: torch.dtype | None) -> Any:
    """ONNX has no axis 0 of a scalar."""
    return x.to(_get_accumulator_dtype(x, dtype)).clone() if x.dim() == 0 else NotImplemented


@decomposes_each(aten.linalg_vector_norm.default)
def keep_norm_axes(
    op: Any, x: Tensor, order: float, dims: list[int] | None, keepdim: bool, **options: Any
) -> Any:
    """Without `dims`, the exporter ignores `keepdim`."""
    if dims or not keepdim or x.dim() == 0:
        return NotImplemented
    return op(x, order, list(range(x.dim())), keepdim, **options)


@decomposes_each(aten.max.dim, aten.min.dim, aten.sort.default)
def order_booleans(op: Any, x: Tensor, *options: Any) -> Any:
    if x.dtype != torch.bool:
        return NotImplemented
    values, indices = op(x.int(), *options)
    return values != 0, indices


@decomposes_each(aten.softmax.int, aten.log_softmax.int)
def cast_before_softmax(op: Any, x: Tensor, dim: int, dtype: torch.dtype | None) -> Any:
    """The exporter casts the result instead, and so computes in the narrower type."""
    return NotImplemented if dtype in (None, x.dtype) else op(x.to(dtype), dim)
