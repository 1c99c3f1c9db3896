"""Size expressions such as 2*s0 + 1. They come from a file, so they are never passed to `eval`."""

import ast
import contextlib
import functools
import keyword
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from graphlab.model.types import UNKNOWN_DIM

# These limits bound the time and memory that an expression from a file can take.
_MAX_LENGTH = 4000
_MAX_EXPONENT = 8
_MAX_BASE = 2**64
_MAX_CACHE_SIZE = 4096

EXPRESSION_ERRORS = (
    ArithmeticError,
    KeyError,
    MemoryError,
    RecursionError,
    SyntaxError,
    TypeError,
    ValueError,
)
"""What parsing or evaluating an invalid expression may raise."""


def _compute_power(base: float, exponent: float) -> float:
    if abs(exponent) > _MAX_EXPONENT or abs(base) > _MAX_BASE:
        raise ValueError("the power is too large")
    return base**exponent


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: _compute_power,
    ast.USub: operator.neg,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: all,
    ast.Or: any,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    "abs": abs,
    "int": int,
    "float": float,
    "round": round,
    "math.floor": math.floor,
    "math.ceil": math.ceil,
    "math.trunc": math.trunc,
}

_SYMPY_OPERATORS = {
    "Add": ast.Add,
    "Mul": ast.Mult,
    "Pow": ast.Pow,
    "PowByNatural": ast.Pow,
    "Rational": ast.Div,
    "IntTrueDiv": ast.Div,
    "FloatTrueDiv": ast.Div,
    "FloorDiv": ast.FloorDiv,
    "CleanDiv": ast.FloorDiv,
    "Mod": ast.Mod,
    "PythonMod": ast.Mod,
}
_SYMPY_FUNCTIONS = {
    "Min": "min",
    "Max": "max",
    "Abs": "abs",
    "ToFloat": "float",
    "TruncToInt": "int",
    "RoundToInt": "round",
    "floor": "math.floor",
    "FloorToInt": "math.floor",
    "ceiling": "math.ceil",
    "CeilToInt": "math.ceil",
}


def parse_expression(text: str) -> ast.expr:
    if len(text) > _MAX_LENGTH:
        raise ValueError("the expression is too long")
    return ast.parse(text, mode="eval").body


_parse_cached_expression = functools.lru_cache(maxsize=_MAX_CACHE_SIZE)(parse_expression)


@functools.lru_cache(maxsize=_MAX_CACHE_SIZE)
def from_sympy(text: str) -> str:
    """Convert `Mul(Integer(2), Symbol('s0'))` to "2*s0". Unsupported `text` gives `UNKNOWN_DIM`."""
    try:
        python_text = ast.unparse(_translate_sympy_tree(parse_expression(text)))
    except EXPRESSION_ERRORS:
        return UNKNOWN_DIM
    return python_text.replace(" * ", "*").replace("+ -", "- ")


def _translate_sympy_tree(tree: ast.expr) -> ast.expr:
    """Replace the calls of SymPy's constructors by Python's operators and functions."""
    match tree:
        case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]) if is_symbol(name):
            return ast.Name(name)
        case ast.Call(ast.Name("Integer"), [literal]):
            return _translate_sympy_tree(literal)
        case ast.Call(ast.Name("Float"), [ast.Constant(str(digits))]):
            return ast.Constant(_parse_finite_float(digits))
        case ast.Constant(int()) | ast.UnaryOp(ast.USub(), ast.Constant(int())):
            return tree
        case ast.Call(ast.Name(name), [first_operand, *other_operands]) if name in _SYMPY_OPERATORS:
            result = _translate_sympy_tree(first_operand)
            for operand in other_operands:
                result = ast.BinOp(result, _SYMPY_OPERATORS[name](), _translate_sympy_tree(operand))
            return result
        case ast.Call(ast.Name(name), operands) if name in _SYMPY_FUNCTIONS:
            function = parse_expression(_SYMPY_FUNCTIONS[name])
            return ast.Call(function, [_translate_sympy_tree(operand) for operand in operands], [])
    raise ValueError("not a size expression")


def _parse_finite_float(digits: str) -> float:
    number = float(digits)
    if not math.isfinite(number):
        raise ValueError("not a finite number")
    return number


def is_symbol(text: str) -> bool:
    """Whether `text` is a name such as s0 or u12, which export gives to a dynamic size."""
    return re.fullmatch(r"[a-z]{1,2}\d+", text) is not None and not keyword.iskeyword(text)


def find_symbols(text: str) -> list[str]:
    """The distinct symbols in the expression `text`, in order of appearance."""
    return list(dict.fromkeys(filter(is_symbol, re.findall(r"\w+", text))))


def rename_symbols(text: str, names: Mapping[str, str]) -> str:
    """`text` with each symbol that is a key of `names` replaced by its value."""
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text)


def evaluate_expression(text: str, symbol_values: Mapping[str, int]) -> Any:
    """The value of `text`. Raises one of `EXPRESSION_ERRORS` if it has none."""
    return _evaluate_tree(_parse_cached_expression(text), symbol_values)


def resolve_dim(dim: int | str, symbol_values: Mapping[str, int]) -> int | str:
    """`dim` as an integer if `symbol_values` has all its symbols, and else unchanged."""
    if isinstance(dim, str) and symbol_values:
        with contextlib.suppress(*EXPRESSION_ERRORS):
            return int(evaluate_expression(dim, symbol_values))
    return dim


def _evaluate_tree(tree: ast.expr, symbol_values: Mapping[str, int]) -> Any:
    match tree:
        case ast.Constant(int() | float() as constant):
            return constant
        case ast.Name(name):
            return symbol_values[name]
        case ast.BinOp(left, operation, right) | ast.Compare(left, [operation], [right]):
            function = _OPERATORS[type(operation)]
            return function(
                _evaluate_tree(left, symbol_values), _evaluate_tree(right, symbol_values)
            )
        case ast.UnaryOp(operation, operand):
            return _OPERATORS[type(operation)](_evaluate_tree(operand, symbol_values))
        case ast.BoolOp(operation, operands):
            conditions = [_evaluate_tree(operand, symbol_values) for operand in operands]
            return _OPERATORS[type(operation)](conditions)
        case ast.Call(callee, operands, []):
            function = FUNCTIONS[ast.unparse(callee)]
            return function(*(_evaluate_tree(operand, symbol_values) for operand in operands))
    raise ValueError("not a size expression")
