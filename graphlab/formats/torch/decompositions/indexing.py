"""Scatter reductions, indexing, searches and changes of shape."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from graphlab.formats.torch.decompositions.table import (
    align_with_axis,
    aten,
    call_without_decomposition,
    compute_constant,
    decomposes,
    decomposes_each,
    is_static,
)


@decomposes(aten.scatter_reduce.two)
def reduce_scattered(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduction: str, *, include_self: bool
) -> Any:
    """ONNX has no mean, and requires `source` to have the shape of `index`."""
    if not _has_same_shape(source, index):
        source = _crop_to_shape(source, index)
    elif reduction != "mean":
        return NotImplemented
    if reduction != "mean":
        return x.scatter_reduce(dim, index, source, reduction, include_self=include_self)
    total = x.scatter_reduce(dim, index, source, "sum", include_self=include_self)
    ones = torch.ones_like(source)
    count = torch.ones_like(x).scatter_reduce(dim, index, ones, "sum", include_self=include_self)
    return total / count if x.is_floating_point() else total // count


@decomposes(aten.scatter.src)
def scatter_cropped(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    if _has_same_shape(source, index):
        return NotImplemented
    return x.scatter(dim, index, _crop_to_shape(source, index))


@decomposes(aten.scatter_add.default)
def add_scattered(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return x.scatter_reduce(dim, index, source, "sum")


@decomposes(aten.scatter.reduce, aten.scatter.value_reduce)
def reduce_scattered_legacy(
    x: Tensor, dim: int, index: Tensor, source: Tensor | float, *, reduce: str
) -> Tensor:
    if not isinstance(source, Tensor):
        source = x.new_full(index.shape, source)
    return x.scatter_reduce(dim, index, source, "sum" if reduce == "add" else "prod")


@decomposes(aten.index_reduce.default)
def reduce_indexed(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduction: str, *, include_self: bool
) -> Tensor:
    index = align_with_axis(index.long(), dim, x.dim()).expand(source.shape)
    return x.scatter_reduce(dim, index, source, reduction, include_self=include_self)


def _has_same_shape(source: Tensor, index: Tensor) -> bool:
    """As far as is known while tracing, for dynamic sizes."""
    if source.dim() != index.dim():
        return True  # a scalar, which the exporter handles
    return all(
        statically_known_true(size == index_size)
        for size, index_size in zip(source.shape, index.shape, strict=True)
    )


def _crop_to_shape(source: Tensor, index: Tensor) -> Tensor:
    """Unlike a slice, this has the same symbolic sizes as `index`."""
    for axis, size in enumerate(index.shape):
        if not statically_known_true(source.shape[axis] == size):
            source = source.index_select(axis, torch.arange(size))
    return source


@decomposes(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def search_sorted(
    boundaries: Tensor,
    x: Tensor | float,
    *,
    out_int32: bool,
    right: bool,
    side: str | None,
    sorter: Tensor | None,
) -> Tensor:
    """Count the boundaries before each value. Their order, and so `sorter`, does not matter."""
    if boundaries.dim() > 1:
        boundaries = boundaries.unsqueeze(-2)
    if isinstance(x, Tensor):
        x = x.unsqueeze(-1)
    is_after = boundaries > x if right or side == "right" else boundaries >= x
    return (~is_after).long().sum(-1).to(torch.int32 if out_int32 else torch.int64)


@decomposes_each(aten.index.Tensor, aten.index_put.default)
def widen_indices(op: Any, x: Tensor, indices: list[Tensor | None], *arguments: Any) -> Any:
    """GatherND and ScatterND take only int64."""
    if all(index is None or index.dtype != torch.int32 for index in indices):
        return NotImplemented
    wide_indices = [
        index.long() if index is not None and index.dtype == torch.int32 else index
        for index in indices
    ]
    return op(x, wide_indices, *arguments)


@decomposes(aten.masked_select.default)
def select_masked(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


@decomposes(aten.squeeze.dim)
def squeeze_larger_axis(x: Tensor, dim: int) -> Any:
    """PyTorch keeps an axis whose size is not 1, where ONNX fails."""
    if x.dim() > 0 and statically_known_true(x.shape[dim] == 1):
        return NotImplemented
    return x.clone()


@decomposes(aten.stack.default)
def stack_mixed_types(tensors: list[Tensor], dim: int) -> Any:
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) == 1:
        return NotImplemented
    dtype = functools.reduce(torch.promote_types, dtypes)
    return torch.stack([tensor.to(dtype) for tensor in tensors], dim)


@decomposes(aten.index_put.default)
def put_masked(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool) -> Any:
    """The exporter rejects a mask that follows a full slice, as in `x[:, mask] = 0`."""
    if not any(index is None for index in indices) or not any(map(_is_mask, indices)):
        return NotImplemented
    positions: list[Tensor | None] = []
    for index in indices:
        positions += index.nonzero().unbind(1) if index is not None and _is_mask(index) else [index]
    return aten.index_put(x, positions, values, accumulate)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype == torch.bool


@decomposes(aten.diagonal_scatter.default)
def scatter_diagonal(x: Tensor, source: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    """PyTorch's own decomposition mutates a view, which the exporter rejects."""
    is_diagonal = torch.diag_embed(torch.ones_like(source, dtype=torch.bool), offset, dim1, dim2)
    embedded = torch.diag_embed(source, offset, dim1, dim2)
    pads: list[int] = []
    for size, embedded_size in zip(x.shape, embedded.shape, strict=True):
        pads = [0, size - embedded_size, *pads]
    is_selected = aten.constant_pad_nd(is_diagonal, pads)
    return torch.where(is_selected, aten.constant_pad_nd(embedded, pads), x)


@decomposes(aten.as_strided.default)
def gather_strided(x: Tensor, shape: list[int], strides: list[int], offset: int | None) -> Any:
    """`strides` and `offset` refer to the storage, which the exporter takes to be `x` flattened."""
    start = 0 if offset is None else offset - x.storage_offset()
    stop = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + 1
    dense = x.permute(x.dim_order())
    if dense.is_contiguous() and start >= 0 and stop <= x.numel():
        return call_without_decomposition(aten.as_strided, dense.flatten(), shape, strides, start)
    if not is_static(start, stop, *x.shape, *x.stride()):
        raise NotImplementedError("with dynamic sizes, its input must have no gaps in storage")
    addresses = _compute_addresses(shape, strides) + start
    element_addresses = _compute_addresses(x.shape, x.stride()).ravel()
    if not np.isin(addresses, element_addresses).all():
        raise NotImplementedError("it reads storage outside its input")
    order = np.argsort(element_addresses)
    indices = order[np.searchsorted(element_addresses, addresses, sorter=order)]
    return x.flatten()[compute_constant(torch.tensor, indices)]


def _compute_addresses(shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """The position in storage of each element, relative to the first."""
    return np.tensordot(strides, np.indices(shape), 1)


@decomposes_each(aten.arange.start_step, aten.arange.start)
def generate_fractional_range(op: Any, *bounds: float, **options: Any) -> Any:
    """PyTorch counts the elements in float64, so `arange(1, 1.3, 0.1)` has four, and not three."""
    is_constant = all(isinstance(bound, int | float) for bound in bounds)
    if not is_constant or all(float(bound).is_integer() for bound in bounds):
        return NotImplemented
    return compute_constant(op, *bounds, **options)
