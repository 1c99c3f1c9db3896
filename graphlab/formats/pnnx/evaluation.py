"""Evaluate the expression of a pnnx.Expression op, such as `add(mul(@0,2),size(@1,0))`."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphlab.formats.ncnn.expressions import LIST_FUNCTION, CallExpression, parse_expressions
from graphlab.formats.pnnx.functions import find_function
from graphlab.formats.pnnx.reader import PYTHON_CONSTANTS

_TORCH_NAMES = {"max": "maximum", "min": "minimum"}
_UNBRACKETED_FUNCTIONS = ("expm1", "log1p")
_GROWING_OPERATORS = ("mul", "lshift")
_MAX_EXACT_OPERAND = 2**31
"""Python's integers have no bound, so larger operands of a growing operator become floats."""


def _compute_power(base: Any, exponent: Any) -> Any:
    if torch.is_tensor(base) or torch.is_tensor(exponent):
        return base**exponent
    return math.pow(base, exponent)


_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "rsub": lambda left, right: right - left,
    "mul": operator.mul,
    "div": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "pow": _compute_power,
    "neg": operator.neg,
    "abs": operator.abs,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "lshift": operator.lshift,
    "rshift": operator.rshift,
    "int": int,
    "torch.bool": lambda x: torch.as_tensor(x).bool(),
    "torch.float": lambda x: torch.as_tensor(x).float(),
    "torch.long": lambda x: torch.as_tensor(x).long(),
    "size": lambda x, axis: x.shape[axis],
    LIST_FUNCTION: lambda *items: list(items),
}


def parse_expression(text: str) -> CallExpression | str:
    """pnnx omits the brackets of some functions, and writes `log1p,@0` for `log1p(@0)`."""
    (expression,) = _restore_calls(parse_expressions(text))
    return expression


def _restore_calls(items: Sequence[CallExpression | str]) -> list[CallExpression | str]:
    reversed_items: list[CallExpression | str] = []
    for item in reversed(items):
        if isinstance(item, CallExpression):
            item = item._replace(arguments=_restore_calls(item.arguments))
        elif item in _UNBRACKETED_FUNCTIONS and reversed_items:
            item = CallExpression(item, [reversed_items.pop()])
        reversed_items.append(item)
    return reversed_items[::-1]


def evaluate_expression(expression: CallExpression | str, operands: Sequence[Any]) -> Any:
    if isinstance(expression, str):
        return _evaluate_token(expression, operands)
    name = expression.function
    arguments = [evaluate_expression(argument, operands) for argument in expression.arguments]
    if name in _GROWING_OPERATORS and not all(map(_is_bounded, arguments)):
        arguments = [item if torch.is_tensor(item) else float(item) for item in arguments]
    if name in _OPERATORS:
        return _OPERATORS[name](*arguments)
    function = find_function(f"torch.{_TORCH_NAMES.get(name, name)}")
    result = function(*map(torch.as_tensor, arguments))
    return result if any(map(torch.is_tensor, arguments)) else result.item()


def _evaluate_token(token: str, operands: Sequence[Any]) -> Any:
    if token.startswith("@"):
        return operands[int(token[1:])]
    if token in PYTHON_CONSTANTS:
        return PYTHON_CONSTANTS[token]
    if token.endswith("j"):
        return complex(token)
    return int(token) if token.lstrip("-").isdigit() else float(token)


def _is_bounded(argument: Any) -> bool:
    return torch.is_tensor(argument) or abs(argument) < _MAX_EXACT_OPERAND
