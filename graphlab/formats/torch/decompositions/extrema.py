"""Maxima, minima and their indices. PyTorch's are NaN if an element is, and ONNX Runtime's not."""

from typing import Any

import torch
from torch import Tensor

from graphlab.formats.torch.decompositions.table import (
    aten,
    call_without_decomposition,
    decomposes_each,
)


def propagate_nan(extremum: Tensor, x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    """The L1 norm of `x` is NaN only if an element is, and otherwise no less than any element."""
    if not x.is_floating_point():
        return extremum
    return torch.minimum(extremum, torch.linalg.vector_norm(x, 1, dims, keepdim))


@decomposes_each(aten.amax.default, aten.amin.default)
def find_extremum(op: Any, x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    """The exporter also requires `dims`."""
    if x.dim() == 0:
        return x.clone()
    dims = dims or list(range(x.dim()))
    return propagate_nan(call_without_decomposition(op, x, dims, keepdim), x, dims, keepdim)


@decomposes_each(aten.max.default, aten.min.default)
def find_global_extremum(op: Any, x: Tensor) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    return x.amax() if op is aten.max.default else x.amin()


@decomposes_each(aten.argmax.default, aten.argmin.default)
def find_extremum_index(op: Any, x: Tensor, dim: int | None, keepdim: bool) -> Any:
    """The first NaN takes precedence. Without `dim`, the exporter also keeps only one axis."""
    if x.dim() == 0:
        return torch.zeros_like(x, dtype=torch.int64)
    if dim is None:
        return op(x.reshape(-1), 0).reshape([1] * x.dim() if keepdim else [])
    if not x.is_floating_point():
        return NotImplemented
    is_nan = x.isnan().to(x.dtype)
    has_nan = call_without_decomposition(aten.amax.default, is_nan, [dim], keepdim) > 0
    nan_index = call_without_decomposition(aten.argmax.default, is_nan, dim, keepdim)
    return torch.where(has_nan, nan_index, call_without_decomposition(op, x, dim, keepdim))


@decomposes_each(aten.max.dim, aten.min.dim)
def find_extremum_with_index(op: Any, x: Tensor, dim: int, keepdim: bool) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    if op is aten.max.dim:
        return x.amax(dim, keepdim), x.argmax(dim, keepdim)
    return x.amin(dim, keepdim), x.argmin(dim, keepdim)
