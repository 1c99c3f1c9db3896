"""Formulas over tensors. A trial evaluates one with NumPy, and a fix turns it into ops."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphlab.model import Model

_BOOLEAN_FUNCTIONS = frozenset("equal less less_equal greater greater_equal logical_not".split())

type Operand = Expression | np.ndarray | float
"""A number or an array becomes a constant of the type of the expression that it meets."""


@dataclass(frozen=True, eq=False)
class Expression:
    dtype: np.dtype[Any]

    def __add__(self, other: Operand) -> Expression:
        return call("add", self, other)

    def __sub__(self, other: Operand) -> Expression:
        return call("sub", self, other)

    def __mul__(self, other: Operand) -> Expression:
        return call("mul", self, other)

    def __truediv__(self, other: Operand) -> Expression:
        return call("div", self, other)

    def cast(self, dtype: np.dtype[Any]) -> Expression:
        return self if dtype == self.dtype else Call(dtype, "cast", (self,))

    def gather(self, indices: np.ndarray, axis: int) -> Expression:
        return call("gather", self, make_constant(np.asarray(indices, np.int64)), axis=axis)


@dataclass(frozen=True, eq=False)
class Constant(Expression):
    array: np.ndarray


@dataclass(frozen=True, eq=False)
class OpInput(Expression):
    """An input of the edited op, as it was before the edit."""

    index: int


@dataclass(frozen=True, eq=False)
class OpOutput(Expression):
    """The output of the edited op, which the expression then replaces."""


@dataclass(frozen=True, eq=False)
class NamedTensor(Expression):
    """Any tensor that the graph computes before the edited op."""

    name: str


@dataclass(frozen=True, eq=False)
class Call(Expression):
    """A function of `primitives`."""

    function: str
    operands: tuple[Expression, ...]
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class ReferenceOps(Expression):
    """The output of some ops of the reference, which a fix converts and inserts."""

    model: Model
    operands: tuple[Expression, ...]


def make_constant(array: np.ndarray) -> Constant:
    return Constant(array.dtype, array)


def call(function: str, *operands: Operand, **settings: Any) -> Expression:
    """Apply `function`. Its last operand that is no index or condition gives the dtype."""
    data_operands = operands[:1] if function == "gather" else operands
    dtype = [item.dtype for item in data_operands if isinstance(item, Expression)][-1]
    expressions = tuple(_to_expression(operand, dtype) for operand in operands)
    result_dtype = np.dtype(bool) if function in _BOOLEAN_FUNCTIONS else dtype
    return Call(result_dtype, function, expressions, settings)


def walk_expression(expression: Expression) -> list[Expression]:
    """Return `expression` and all of its operands, recursively."""
    expressions = [expression]
    if isinstance(expression, Call | ReferenceOps):
        for operand in expression.operands:
            expressions += walk_expression(operand)
    return expressions


def _to_expression(operand: Operand, dtype: np.dtype[Any]) -> Expression:
    if isinstance(operand, Expression):
        return operand
    return make_constant(np.asarray(operand).astype(dtype))
