"""The table of built-in decompositions, and what several of them share."""

import contextvars
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from graphlab.formats.torch import private_api
from graphlab.formats.torch.op_substitution import call_with_all_arguments

type Decomposition = Callable[..., Any]

aten = torch.ops.aten

_DECOMPOSITIONS: dict[Any, list[Decomposition]] = defaultdict(list)
_IS_BYPASSED = contextvars.ContextVar("is_bypassed", default=False)


def decomposes[F: Decomposition](*ops: Any) -> Callable[[F], F]:
    """Register the decorated function for each of the overloads `ops`."""

    def register_function(function: F) -> F:
        for op in ops:
            _DECOMPOSITIONS[op].append(function)
        return function

    return register_function


def decomposes_each[F: Decomposition](*ops: Any) -> Callable[[F], F]:
    """Like `decomposes`, for a function that takes the op before the op's arguments."""

    def register_function(function: F) -> F:
        for op in ops:
            _DECOMPOSITIONS[op].append(functools.partial(function, op))
        return function

    return register_function


def extend_table(table: Mapping[Any, Decomposition]) -> dict[Any, Decomposition]:
    """The exporter's `table`, in which the built-in decompositions are tried first."""
    extended_table = dict(table)
    for op in _DECOMPOSITIONS:
        extended_table[op] = functools.partial(_decompose_call, op, table.get(op))
    return extended_table


def _decompose_call(op: Any, fallback: Decomposition | None, /, *args: Any, **kwargs: Any) -> Any:
    for decomposition in () if _IS_BYPASSED.get() else _DECOMPOSITIONS[op]:
        result = call_with_all_arguments(decomposition, op, args, kwargs)
        if result is not NotImplemented:
            return result
    return NotImplemented if fallback is None else fallback(*args, **kwargs)


def call_without_decomposition(op: Any, *args: Any) -> Any:
    """Call `op` as the exporter translates it, for a decomposition that corrects that result."""
    with _IS_BYPASSED.set(True):
        return op(*args)


def compute_constant(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Call `function` now, untraced, and make its result a constant of the program."""
    with private_api.disable_dispatch_modes():
        constant = function(*args, **kwargs)
    return aten.lift_fresh_copy(constant)


def expand_option(option: Sequence[int], rank: int) -> list[int]:
    """A kernel size, stride or padding for each of `rank` axes. One value applies to all."""
    return list(option) * rank if len(option) == 1 else list(option)


def align_with_axis(vector: Tensor, axis: int, rank: int) -> Tensor:
    """`vector` as a tensor of `rank` dimensions that broadcasts along all but `axis`."""
    shape = [1] * rank
    shape[axis] = vector.shape[0]
    return vector.reshape(shape)


def is_static(*sizes: Any) -> bool:
    """Whether a condition on `sizes` can be evaluated without constraining a dynamic dimension."""
    return not any(isinstance(size, torch.SymInt) for size in sizes)


def multiply_along_axis(x: Tensor, matrix: Tensor, axis: int) -> Tensor:
    """Apply `matrix`, of shape [input size, output size], to each vector of `x` along `axis`."""
    return (x.transpose(axis, -1) @ matrix).transpose(axis, -1)


def is_integral(*numbers: Any) -> bool:
    """Whether all of `numbers`, which are tensors or scalars, hold integers or Booleans."""
    return all(
        not (number.is_floating_point() or number.is_complex())
        if isinstance(number, Tensor)
        else isinstance(number, int | torch.SymInt)
        for number in numbers
    )


def promote_operands(x: Tensor | float, y: Tensor | float) -> tuple[Tensor, ...]:
    """Both operands as tensors of the type of their sum."""
    dtype = torch.result_type(x, y)
    return tuple(
        number.to(dtype) if isinstance(number, Tensor) else torch.scalar_tensor(number, dtype=dtype)
        for number in (x, y)
    )
