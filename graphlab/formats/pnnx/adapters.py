"""The ops whose parameters in a .pnnx.param file are not those of PyTorch's function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

_SLICE_FIELDS = ("start", "end", "step", "select")
_NO_SELECTION = 2**31 - 1
"""As `select`, this means that the axis is sliced and not indexed."""


def _build_slice_index(x: torch.Tensor, attributes: dict[str, Any]) -> tuple[Any, ...]:
    """pnnx describes one slice by dim, start, end and step, and several by dims, starts, ..."""
    axes = attributes["dims"] if "dims" in attributes else [attributes["dim"]]
    columns = []
    for field in _SLICE_FIELDS:
        columns.append(attributes.get(f"{field}s", [attributes.get(field)] * len(axes)))
    index: list[Any] = [slice(None)] * x.dim()
    for axis, start, end, step, position in zip(axes, *columns, strict=True):
        is_sliced = position is None or position == _NO_SELECTION
        index[axis] = slice(start, end, step) if is_sliced else int(position)
    return tuple(index)


def _slice_tensor(x: torch.Tensor, /, **attributes: Any) -> torch.Tensor:
    return x[_build_slice_index(x, attributes)]


def _assign_slice(x: torch.Tensor, /, *operands: torch.Tensor, **attributes: Any) -> torch.Tensor:
    (source,) = operands or (attributes["src"],)
    result = x.clone()
    result[_build_slice_index(x, attributes)] = source
    return result


def _list_slice_indices(*operands: Any, indexes: Sequence[int | str]) -> list[Any]:
    """The starts, ends, steps or selections of a slice. "@1" stands for operand 1."""
    return [operands[int(item[1:])] if isinstance(item, str) else item for item in indexes]


def _convert_index(items: Sequence[Any]) -> tuple[Any, ...]:
    """As in aten, None selects a whole axis."""
    return tuple(slice(None) if item is None else torch.as_tensor(item) for item in items)


def _index_tensor(x: torch.Tensor, /, expr: Sequence[Any]) -> torch.Tensor:
    return x[_convert_index(expr)]


def _put_at_index(
    x: torch.Tensor, /, indices: Sequence[Any], values: Any, accumulate: bool = False
) -> torch.Tensor:
    tensors = [None if item is None else torch.as_tensor(item, device=x.device) for item in indices]
    updates = torch.as_tensor(False if values is None else values, dtype=x.dtype, device=x.device)
    return torch.ops.aten.index_put(x, tensors, updates, accumulate)


def _copy_tensor(x: torch.Tensor, /, *operands: torch.Tensor, **keywords: Any) -> torch.Tensor:
    (source,) = *operands, *keywords.values()
    result = x.clone()
    result[...] = source
    return result


def _reshape_tensor(x: torch.Tensor, /, shape: Sequence[int]) -> torch.Tensor:
    """As in ONNX, a size of 0 is that of the input's axis."""
    if x.numel():
        shape = [x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)]
    return x.reshape(list(shape))


def _list_axes(dim: int | Sequence[int], rank: int) -> list[int]:
    """`dim` as ascending axes of a tensor of `rank`."""
    axes = dim if isinstance(dim, Sequence) else [dim]
    return sorted(axis % rank for axis in axes)


def _insert_axes(x: torch.Tensor, /, dim: int | Sequence[int]) -> torch.Tensor:
    added_count = len(dim) if isinstance(dim, Sequence) else 1
    return functools.reduce(torch.unsqueeze, _list_axes(dim, x.dim() + added_count), x)


def _multiply_elements(
    x: torch.Tensor, /, dim: int | Sequence[int] | None = None, **options: Any
) -> torch.Tensor:
    if dim is None:
        return x.prod()
    for axis in reversed(_list_axes(dim, x.dim())):
        x = x.prod(axis, **options)
    return x


def _pad_tensor(
    x: torch.Tensor, /, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> torch.Tensor:
    return torch.nn.functional.pad(x, pad, mode, value if mode == "constant" else None)


def _select_elements(condition: torch.Tensor, /, input: Any, other: Any) -> torch.Tensor:
    """pnnx writes None for a branch that is False."""
    if_true: Any = False if input is None else input
    if_false: Any = False if other is None else other
    return torch.where(condition, if_true, if_false)


def _apply_sizes(method: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """pnnx's name for the list of sizes has varied between its versions."""
    return lambda x, /, *operands, **keywords: method(x, *operands, *keywords.values())


ADAPTED_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "F.pad": _pad_tensor,
    "Tensor.copy": _copy_tensor,
    "Tensor.expand": _apply_sizes(torch.Tensor.expand),
    "Tensor.fill": lambda x, /, value: x.clone().fill_(value),
    "Tensor.index": _index_tensor,
    "Tensor.index_put": _put_at_index,
    "Tensor.repeat": _apply_sizes(torch.Tensor.repeat),
    "Tensor.reshape": _reshape_tensor,
    "Tensor.slice": _slice_tensor,
    "Tensor.slice_copy": _assign_slice,
    "Tensor.view": _reshape_tensor,
    "pnnx.SliceIndexes": _list_slice_indices,
    "torch.einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "torch.prod": _multiply_elements,
    "torch.split": lambda x, /, split_size_or_sections, dim: x.split(split_size_or_sections, dim),
    "torch.unsqueeze": _insert_axes,
    "torch.where": _select_elements,
}
"""Each takes the op's first operand by position."""
