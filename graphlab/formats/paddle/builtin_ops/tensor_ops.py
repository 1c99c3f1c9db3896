"""The ops that create, reshape and multiply tensors."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphlab.formats.paddle.builtin_ops.attributes import (
    convert_scalar,
    is_static_value,
    parse_dtype,
)
from graphlab.formats.paddle.registry import BUILTIN_OPS, register_builtin_op

SHAPE_ARITHMETIC_OPS = frozenset(
    "slice stack concat cast assign reshape add subtract multiply floor_divide scale".split()
)
"""During conversion, these also get NumPy arrays of symbolic sizes, so they work on both."""


@register_builtin_op
def matmul(x: Tensor, y: Tensor, *, transpose_x: bool, transpose_y: bool) -> Tensor:
    if transpose_x and x.dim() > 1:
        x = x.mT
    if transpose_y and y.dim() > 1:
        y = y.mT
    return x @ y


@register_builtin_op
def addmm(addend: Tensor, x: Tensor, y: Tensor, *, beta: float, alpha: float) -> Tensor:
    return torch.addmm(addend, x, y, beta=beta, alpha=alpha)


@register_builtin_op
def dot(x: Tensor, y: Tensor) -> Tensor:
    """Two matrices give one product for each row."""
    return (x * y).sum(-1, dtype=x.dtype)


@register_builtin_op
def einsum(operands: list[Tensor], *, equation: str) -> Tensor:
    return torch.einsum(equation, *operands)


@register_builtin_op
def full(*, shape: list[int], value: float, dtype: str) -> Tensor:
    element_type = parse_dtype(dtype)
    return torch.full(shape, convert_scalar(value, element_type), dtype=element_type)


@register_builtin_op
def full_batch_size_like(
    x: Tensor,
    *,
    shape: list[int],
    dtype: str,
    value: float,
    input_dim_idx: int,
    output_dim_idx: int,
) -> Tensor:
    sizes = list(shape)
    sizes[output_dim_idx] = x.shape[input_dim_idx]
    return full(shape=sizes, value=value, dtype=dtype)


@register_builtin_op
def empty(sizes: list[int], *, dtype: str) -> Tensor:
    """Zeros, so that each run gives the same result."""
    return torch.zeros(sizes, dtype=parse_dtype(dtype))


@register_builtin_op
def eye(row_count: int, column_count: int, *, dtype: str) -> Tensor:
    return (torch.arange(row_count).unsqueeze(1) == torch.arange(column_count)).to(
        parse_dtype(dtype)
    )


@register_builtin_op
def linspace(start: Tensor, stop: Tensor, count: int, *, dtype: str) -> Tensor:
    """The second half counts down from `stop`, so that it ends exactly there."""
    start, stop = (bound.reshape([]).to(parse_dtype(dtype)).double() for bound in (start, stop))
    positions = torch.arange(count, dtype=torch.float64, device=start.device)
    last_position = torch.sym_max(count - 1, 1)
    step = (stop - start) / last_position
    is_first_half = positions < torch.sym_max(count // 2, 1)
    from_stop = stop - step * (last_position - positions)
    return torch.where(is_first_half, start + step * positions, from_stop).to(parse_dtype(dtype))


@register_builtin_op
def one_hot(x: Tensor, class_count: int) -> Tensor:
    return (x.unsqueeze(-1) == torch.arange(class_count, device=x.device)).float()


@register_builtin_op
def sequence_mask(lengths: Tensor, max_length: int, *, out_dtype: str) -> Tensor:
    """A negative `max_length` stands for the largest of `lengths`."""
    end: Any = max_length
    if isinstance(end, int | float) and end < 0:
        end = lengths.max().item()
    positions = torch.arange(end, dtype=torch.int64, device=lengths.device)
    return (positions < lengths.unsqueeze(-1)).to(parse_dtype(out_dtype))


@register_builtin_op
def full_int_array(*, value: list[int], dtype: str) -> Tensor:
    return torch.tensor(value, dtype=parse_dtype(dtype))


@register_builtin_op
def assign_value(
    target: Tensor | None = None, *, shape: list[int], dtype: str, values: list[float]
) -> Tensor:
    return torch.tensor(values, dtype=parse_dtype(dtype)).reshape(shape)


@register_builtin_op
def full_like(x: Tensor, value: float, *, dtype: str) -> Tensor:
    element_type = parse_dtype(dtype) or x.dtype
    return torch.full_like(x, convert_scalar(value, element_type), dtype=element_type)


@register_builtin_op
def full_with_tensor(value: Tensor, shape: list[int], *, dtype: str) -> Tensor:
    return value.reshape([]).to(parse_dtype(dtype)).expand(shape)


@register_builtin_op
def arange(start: float, end: float, step: float, *, dtype: str) -> Tensor:
    return torch.arange(start, end, step, dtype=parse_dtype(dtype))


@register_builtin_op
def shape64(x: Tensor) -> Tensor:
    return torch.tensor(x.shape, dtype=torch.int64)


@register_builtin_op
def shape(x: Tensor) -> Tensor:
    return torch.tensor(x.shape, dtype=torch.int32)


@register_builtin_op
def assign(x: Any) -> Any:
    return x


BUILTIN_OPS.update(share_data=assign)


@register_builtin_op
def cast(x: Any, *, dtype: str) -> Any:
    return x if isinstance(x, np.ndarray) else x.to(parse_dtype(dtype))


@register_builtin_op
def reshape(x: Any, sizes: list[int]) -> Any:
    """A 0 copies that size of x."""
    output_shape = list(sizes)
    for axis, size in enumerate(sizes[: x.ndim]):
        if is_static_value(size, 0):
            output_shape[axis] = x.shape[axis]
    return x.reshape(output_shape)


@register_builtin_op
def flatten(x: Tensor, *, start_axis: int, stop_axis: int) -> Tensor:
    return x.flatten(start_axis, stop_axis)


@register_builtin_op
def squeeze(x: Tensor, axes: list[int]) -> Tensor:
    return x.squeeze(axes) if axes else x.squeeze()


@register_builtin_op
def unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    """Unlike in ONNX, each axis refers to the tensor after the earlier insertions."""
    for axis in axes:
        x = x.unsqueeze(axis)
    return x


@register_builtin_op
def transpose(x: Tensor, *, perm: list[int]) -> Tensor:
    return x.permute(perm)


@register_builtin_op
def concat(parts: list[Any], axis: int) -> Any:
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts, axis)
    return torch.cat(parts, axis)


@register_builtin_op
def stack(parts: list[Any], *, axis: int) -> Any:
    return np.stack(parts, axis) if isinstance(parts[0], np.ndarray) else torch.stack(parts, axis)


@register_builtin_op
def split(x: Tensor, sections: list[int], axis: int) -> list[Tensor]:
    """One section may be -1, and takes the remainder."""
    remainder = x.shape[axis] - sum(sections) - 1
    sizes = [remainder if is_static_value(size, -1) else size for size in sections]
    return list(x.split(sizes, axis))


@register_builtin_op
def split_with_num(x: Tensor, axis: int, *, num: int) -> list[Tensor]:
    return list(x.split([x.shape[axis] // num] * num, axis))


@register_builtin_op
def unbind(x: Tensor, *, axis: int) -> list[Tensor]:
    return list(x.unbind(axis))


@register_builtin_op
def unstack(x: Tensor, *, axis: int, num: int) -> list[Tensor]:
    return list(x.unbind(axis))


@register_builtin_op
def meshgrid(vectors: list[Tensor]) -> list[Tensor]:
    return list(torch.meshgrid(*vectors, indexing="ij"))


@register_builtin_op
def broadcast_tensors(tensors: list[Tensor]) -> list[Tensor]:
    return list(torch.broadcast_tensors(*tensors))


@register_builtin_op
def expand_as(x: Tensor, other: Tensor | None, *, target_shape: list[int]) -> Tensor:
    return x.expand(target_shape if other is None else other.shape)


@register_builtin_op
def repeat_interleave(x: Tensor, *, repeats: int, axis: int, output_size: int = -1) -> Tensor:
    return x.repeat_interleave(repeats, axis % x.dim())


@register_builtin_op
def repeat_interleave_with_tensor_index(
    x: Tensor, repeats: Tensor, *, axis: int, output_size: int = -1
) -> Tensor:
    """An output position reads the element after all those whose repeats end before it."""
    ends = repeats.cumsum(0)
    positions = torch.arange(ends[-1].item(), device=x.device)
    return x.index_select(axis, (positions.unsqueeze(1) >= ends).sum(1))


@register_builtin_op
def diagonal(x: Tensor, *, offset: int, axis1: int, axis2: int) -> Tensor:
    return x.diagonal(offset, axis1, axis2)


@register_builtin_op
def diag(x: Tensor, *, offset: int, padding_value: float) -> Tensor:
    """The diagonal of a matrix, or the matrix that has the vector `x` as its diagonal."""
    if x.dim() == 2:
        return x.diagonal(offset)
    vector = x.reshape(-1)
    positions = torch.arange(vector.shape[0] + abs(offset), device=x.device)
    is_diagonal = positions == positions.unsqueeze(1) + offset
    columns = torch.nn.functional.pad(vector, [max(offset, 0), max(-offset, 0)])
    return torch.where(is_diagonal, columns, convert_scalar(padding_value, x.dtype))


@register_builtin_op
def expand(x: Tensor, sizes: list[int]) -> Tensor:
    return x.expand(sizes)


@register_builtin_op
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    return x.tile(repeats)


@register_builtin_op
def flip(x: Tensor, *, axis: list[int]) -> Tensor:
    return x.flip(axis)


@register_builtin_op
def roll(x: Tensor, shifts: list[int], *, axis: list[int]) -> Tensor:
    if not axis:
        return x.flatten().roll(shifts[0], 0).reshape(x.shape)
    return x.roll(shifts, axis)


@register_builtin_op
def tril(x: Tensor, *, diagonal: int) -> Tensor:
    return x.tril(diagonal)


@register_builtin_op
def triu(x: Tensor, *, diagonal: int) -> Tensor:
    return x.triu(diagonal)


@register_builtin_op
def numel(x: Tensor) -> Tensor:
    return torch.scalar_tensor(math.prod(x.shape), dtype=torch.int64)
