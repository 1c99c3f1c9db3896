"""Reductions, and other ops that work along an axis."""

from collections.abc import Callable

import torch
from torch import Tensor

from graphlab.formats.paddle.builtin_ops.attributes import parse_dtype
from graphlab.formats.paddle.registry import register_builtin_op


def _scan_axis(
    x: Tensor, axis: int, scan: Callable[..., Tensor], identity: int, exclusive: bool, reverse: bool
) -> Tensor:
    """An `exclusive` scan starts with the `identity` of its operation, and omits the last term."""
    if reverse:
        return _scan_axis(x.flip(axis), axis, scan, identity, exclusive, False).flip(axis)
    if exclusive:
        first = torch.full_like(x.narrow(axis, 0, 1), identity)
        x = torch.cat([first, x], axis).narrow(axis, 0, x.shape[axis])
    return scan(x, axis, dtype=x.dtype)


@register_builtin_op
def cumsum(x: Tensor, axis: int, *, flatten: bool, exclusive: bool, reverse: bool) -> Tensor:
    if flatten:
        x, axis = x.flatten(), 0
    return _scan_axis(x, axis, torch.cumsum, 0, exclusive, reverse)


@register_builtin_op
def cumprod(x: Tensor, *, dim: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return _scan_axis(x, dim, torch.cumprod, 1, exclusive, reverse)


@register_builtin_op
def argsort(
    x: Tensor, *, axis: int, descending: bool, stable: bool = False
) -> tuple[Tensor, Tensor]:
    """Equal elements keep their order, as in PyTorch's CPU kernel and in ONNX's TopK."""
    return tuple(x.sort(axis, descending=descending))


@register_builtin_op
def searchsorted(sequence: Tensor, values: Tensor, *, out_int32: bool, right: bool) -> Tensor:
    if torch.compiler.is_exporting():  # ONNX has no binary search, so it counts the smaller ones
        is_smaller = torch.le if right else torch.lt
        indices = is_smaller(sequence.unsqueeze(-2), values.unsqueeze(-1)).sum(-1)
    else:
        indices = torch.searchsorted(sequence.contiguous(), values.contiguous(), right=right)
    return indices.int() if out_int32 else indices


@register_builtin_op
def topk(x: Tensor, k: int, *, axis: int, largest: bool, sorted: bool) -> tuple[Tensor, Tensor]:
    """It is a stable sort, as PyTorch's own `topk` returns equal elements in any order."""
    if torch.compiler.is_exporting():  # ONNX's TopK is stable
        return tuple(x.topk(k, axis, largest, sorted=True))
    values, indices = x.sort(dim=axis, descending=largest, stable=True)
    return (values.narrow(axis, 0, k), indices.narrow(axis, 0, k)) if x.dim() else (values, indices)


def _resolve_axes(x: Tensor, axes: list[int]) -> list[int]:
    """An empty list means every axis."""
    return axes or list(range(x.dim()))


@register_builtin_op
def sum_(x: Tensor, axes: list[int], *, dtype: str, keepdim: bool) -> Tensor:
    return x.sum(_resolve_axes(x, axes), keepdim, dtype=parse_dtype(dtype))


@register_builtin_op
def mean(
    x: Tensor, axes: list[int] | None = None, *, keepdim: bool, axis: list[int] | None = None
) -> Tensor:
    """Paddle 3.0 has the axes as an attribute, and later versions as an input."""
    return x.mean(_resolve_axes(x, axes or axis or []), keepdim)


@register_builtin_op
def max_(x: Tensor, axes: list[int], *, keepdim: bool) -> Tensor:
    return x.amax(_resolve_axes(x, axes), keepdim)


@register_builtin_op
def min_(x: Tensor, axes: list[int], *, keepdim: bool) -> Tensor:
    return x.amin(_resolve_axes(x, axes), keepdim)


@register_builtin_op
def amax(x: Tensor, *, axis: list[int], keepdim: bool) -> Tensor:
    return max_(x, axis, keepdim=keepdim)


@register_builtin_op
def amin(x: Tensor, *, axis: list[int], keepdim: bool) -> Tensor:
    return min_(x, axis, keepdim=keepdim)


@register_builtin_op
def logsumexp(x: Tensor, *, axis: list[int], keepdim: bool, reduce_all: bool) -> Tensor:
    return x.logsumexp(_resolve_axes(x, [] if reduce_all else axis), keepdim)


@register_builtin_op
def p_norm(
    x: Tensor, *, porder: float, axis: int, epsilon: float, keepdim: bool, asvector: bool
) -> Tensor:
    """`epsilon` serves only the gradient."""
    return torch.linalg.vector_norm(
        x, porder, _resolve_axes(x, [] if asvector else [axis]), keepdim
    )


@register_builtin_op
def frobenius_norm(x: Tensor, axes: list[int], *, keep_dim: bool, reduce_all: bool) -> Tensor:
    return torch.linalg.vector_norm(x, 2, _resolve_axes(x, [] if reduce_all else axes), keep_dim)


@register_builtin_op
def prod(x: Tensor, axes: list[int], *, keepdim: bool, reduce_all: bool) -> Tensor:
    reduced_axes = [axis % x.dim() for axis in _resolve_axes(x, [] if reduce_all else axes)]
    for axis in sorted(reduced_axes, reverse=True):  # PyTorch reduces one axis at a time
        x = x.prod(axis, keepdim, dtype=x.dtype)
    return x


@register_builtin_op
def any_(x: Tensor, *, axis: list[int], keepdim: bool) -> Tensor:
    return x.any(_resolve_axes(x, axis), keepdim)


@register_builtin_op
def all_(x: Tensor, *, axis: list[int], keepdim: bool) -> Tensor:
    return x.all(_resolve_axes(x, axis), keepdim)


@register_builtin_op
def argmax(x: Tensor, axis: int, *, keepdims: bool, flatten: bool, dtype: str) -> Tensor:
    return x.argmax(None if flatten else axis, keepdims).to(parse_dtype(dtype))


@register_builtin_op
def argmin(x: Tensor, axis: int, *, keepdims: bool, flatten: bool, dtype: str) -> Tensor:
    return x.argmin(None if flatten else axis, keepdims).to(parse_dtype(dtype))
