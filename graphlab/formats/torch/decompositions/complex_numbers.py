"""Complex ops in terms of real ones. In ONNX, the two parts of a number lie on a last axis."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphlab.formats.torch import private_api
from graphlab.formats.torch.decompositions.table import aten, decomposes, decomposes_each

_LINEAR_ARGUMENT_INDICES = {
    aten._unsafe_view.default: (0,),
    aten.add.Tensor: (0, 1),
    aten.alias.default: (0,),
    aten.cat.default: (0,),
    aten.constant_pad_nd.default: (0, 2),
    aten.contiguous.default: (0,),
    aten.copy.default: (0, 1),
    aten.cumsum.default: (0,),
    aten.expand.default: (0,),
    aten.flatten.using_ints: (0,),
    aten.flip.default: (0,),
    aten.full_like.default: (0, 1),
    aten.gather.default: (0,),
    aten.index.Tensor: (0,),
    aten.index_put.default: (0, 2),
    aten.index_select.default: (0,),
    aten.masked_fill.Scalar: (0, 2),
    aten.mean.default: (0,),
    aten.mean.dim: (0,),
    aten.permute.default: (0,),
    aten.repeat.default: (0,),
    aten.reshape.default: (0,),
    aten.roll.default: (0,),
    aten.select.int: (0,),
    aten.select_scatter.default: (0, 1),
    aten.slice.Tensor: (0,),
    aten.slice_scatter.default: (0, 1),
    aten.split.Tensor: (0,),
    aten.split_with_sizes.default: (0,),
    aten.chunk.default: (0,),
    aten.squeeze.dim: (0,),
    aten.stack.default: (0,),
    aten.sub.Tensor: (0, 1),
    aten.sum.default: (0,),
    aten.sum.dim_IntList: (0,),
    aten.transpose.int: (0,),
    aten.unbind.int: (0,),
    aten.unflatten.int: (0,),
    aten.unsqueeze.default: (0,),
    aten.where.self: (1, 2),
    aten.zeros_like.default: (0,),
}
"""Ops that are linear in these arguments, and so apply to each part separately."""


def _has_complex_leaf(tree: Any) -> bool:
    return any(
        leaf.is_complex() if isinstance(leaf, Tensor) else isinstance(leaf, complex)
        for leaf in private_api.get_tree_leaves(tree)
    )


def _only_if_complex(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def decompose_op(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if _has_complex_leaf(args) else NotImplemented

    return decompose_op


def _get_real_part(number: Any) -> Any:
    if isinstance(number, Tensor) and number.is_complex():
        return torch.view_as_real(number.resolve_conj())[..., 0]
    return number.real if isinstance(number, complex) else number


def _get_imaginary_part(number: Any) -> Any:
    if not isinstance(number, Tensor):
        return number.imag if isinstance(number, complex) else 0
    if number.is_complex():
        return torch.view_as_real(number.resolve_conj())[..., 1]
    return torch.zeros_like(number)


def _split_parts(number: Any) -> tuple[Any, Any]:
    return _get_real_part(number), _get_imaginary_part(number)


def _join_parts(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack([real, imaginary], -1))


def _to_real_dtype(option: Any) -> Any:
    return option.to_real() if isinstance(option, torch.dtype) else option


@decomposes_each(*_LINEAR_ARGUMENT_INDICES)
@_only_if_complex
def apply_to_each_part(op: Any, *args: Any, **kwargs: Any) -> Any:
    options = private_api.map_tree(_to_real_dtype, kwargs)
    results = []
    for get_part in (_get_real_part, _get_imaginary_part):
        part_args = list(args)
        for index in _LINEAR_ARGUMENT_INDICES[op]:
            part_args[index] = private_api.map_tree(get_part, args[index])
        results.append(op(*part_args, **options))
    if isinstance(results[0], Tensor):
        return _join_parts(*results)
    return list(map(_join_parts, *results, strict=True))


@decomposes_each(aten.mul.Tensor, aten.mm.default, aten.bmm.default, aten.matmul.default)
@_only_if_complex
def multiply_parts(op: Any, left: Any, right: Any) -> Tensor:
    """(a + bi)(c + di) = (ac - bd) + (ad + bc)i"""
    a, b = _split_parts(left)
    c, d = _split_parts(right)
    if not _has_complex_leaf(right):
        return _join_parts(op(a, c), op(b, c))
    return _join_parts(op(a, c) - op(b, d), op(a, d) + op(b, c))


@decomposes(aten.div.Tensor)
@_only_if_complex
def divide_numbers(dividend: Any, divisor: Any) -> Tensor:
    a, b = _split_parts(dividend)
    c, d = _split_parts(divisor)
    if not _has_complex_leaf(divisor):
        return _join_parts(a / c, b / c)
    squared_norm = c * c + d * d
    return _join_parts((a * c + b * d) / squared_norm, (b * c - a * d) / squared_norm)


@decomposes_each(aten.einsum.default, aten.pad.default)
@_only_if_complex
def expand_composite_op(op: Any, *args: Any, **kwargs: Any) -> Any:
    return private_api.run_composite_kernel(op, *args, **kwargs)


@decomposes(aten.ones_like.default)
@_only_if_complex
def create_ones(z: Tensor, **options: Any) -> Tensor:
    return torch.full_like(z, 1, **options)


@decomposes(aten.exp.default)
@_only_if_complex
def compute_exponential(z: Tensor) -> Tensor:
    real, imaginary = _split_parts(z)
    return torch.polar(real.exp(), imaginary)


@decomposes(aten.log.default)
@_only_if_complex
def compute_logarithm(z: Tensor) -> Tensor:
    return _join_parts(z.abs().log(), z.angle())


@decomposes(aten.pow.Tensor_Scalar)
@_only_if_complex
def compute_power(z: Tensor, exponent: complex) -> Any:
    if isinstance(exponent, complex):
        return NotImplemented
    return torch.polar(z.abs() ** exponent, z.angle() * exponent)


@decomposes(aten.sqrt.default)
def compute_square_root(z: Tensor) -> Any:
    return compute_power(z, 0.5)


@decomposes(aten.angle.default)
@_only_if_complex
def compute_angle(z: Tensor) -> Tensor:
    real, imaginary = _split_parts(z)
    return torch.atan2(imaginary, real)


@decomposes(aten.conj_physical.default, aten._conj_physical.default)
@_only_if_complex
def conjugate_numbers(z: Tensor) -> Tensor:
    real, imaginary = _split_parts(z)
    return _join_parts(real, -imaginary)


@decomposes(aten._to_copy.default)
def cast_numbers(x: Tensor, *, dtype: torch.dtype | None, **options: Any) -> Any:
    dtype = dtype or x.dtype
    if not x.is_complex() and not dtype.is_complex:
        return NotImplemented
    real, imaginary = _split_parts(x)
    if dtype == torch.bool:
        return (real != 0) | (imaginary != 0)
    if not dtype.is_complex:
        return real.to(dtype)
    return _join_parts(real.to(dtype.to_real()), imaginary.to(dtype.to_real()))
