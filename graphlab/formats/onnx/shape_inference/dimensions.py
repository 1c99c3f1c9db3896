"""Symbolic dimensions: valid symbols for the inference, and readable expressions for display."""

import functools
import re
from typing import Any

import onnx_ir as ir
import sympy

from graphlab.model.types import UNKNOWN_DIM

MAX_EXPRESSION_LENGTH = 200
"""A longer expression is slow to simplify and unreadable, so its dimension counts as unknown."""

_SYMBOL = re.compile(r"\bs\d+\b")
_UNRESOLVED_SYMBOL = re.compile(r"\b_d\d+\b")
_ARITHMETIC_OPERATOR = re.compile(r"[-+*/]")


class SymbolTable:
    """Maps the file's dimension names, which may be any text, to the symbols s0, s1 and so on."""

    def __init__(self) -> None:
        self._symbols_by_name: dict[str, str] = {}
        self._operands_by_symbol: dict[str, str] = {}
        self._formatted_dims: dict[str, str] = {}

    def intern_name(self, name: str) -> str:
        """The symbol for the dimension `name`."""
        symbol = self._symbols_by_name.setdefault(name, f"s{len(self._symbols_by_name)}")
        needs_parentheses = _ARITHMETIC_OPERATOR.search(name)
        self._operands_by_symbol[symbol] = f"({name})" if needs_parentheses else name
        self._formatted_dims[symbol] = name
        return symbol

    def format_dim(self, dim: int | str) -> int | str:
        """`dim` with the file's names in place of the symbols."""
        if isinstance(dim, int):
            return dim
        if dim not in self._formatted_dims:
            text = UNKNOWN_DIM if is_unresolved(dim) else _format_floor_division(dim)
            self._formatted_dims[dim] = _SYMBOL.sub(self._get_operand_text, text)
        return self._formatted_dims[dim]

    def _get_operand_text(self, symbol_match: re.Match[str]) -> str:
        return self._operands_by_symbol.get(symbol_match[0], UNKNOWN_DIM)


def is_unresolved(dim: object) -> bool:
    """Whether `dim` contains a symbol that no input dimension determines, as after NonZero."""
    return isinstance(dim, str) and _UNRESOLVED_SYMBOL.search(dim) is not None


def _parse_expression(text: str) -> Any:
    return ir.SymbolicDim(text)._expr


@functools.lru_cache(maxsize=4096)
def simplify_expression(text: str) -> int | str:
    """Merge nested floors, so that five convolutions of stride 2 give one division by 32."""
    if "floor(" not in text:
        return text
    expression = _parse_expression(text).replace(sympy.floor, _merge_nested_floor)
    return int(expression) if expression.is_Integer else str(expression)


def _merge_nested_floor(argument: Any) -> Any:
    """floor((floor(a) + k) / n) = floor((a + k) / n), for integers k and n > 0."""
    numerator, denominator = sympy.fraction(sympy.together(argument))
    terms = sympy.Add.make_args(numerator)
    inner_floors = [term for term in terms if isinstance(term, sympy.floor)]
    if len(inner_floors) == 1 and denominator.is_Integer and denominator > 0:
        offset = numerator - inner_floors[0]
        if offset.is_Integer:
            argument = sympy.expand((offset + inner_floors[0].args[0]) / denominator)
    return sympy.floor(argument)


@functools.lru_cache(maxsize=4096)
def _format_floor_division(text: str) -> str:
    """Write 'floor(s0/2 - 1/2) + 1' as '(s0 + 1)//2'."""
    if "floor(" not in text:
        return text
    offset, term = _parse_expression(text).as_coeff_Add()
    factor, floor_term = term.as_coeff_Mul()
    if not isinstance(floor_term, sympy.floor) or not (offset / factor).is_Integer:
        return text
    operands = sympy.fraction(sympy.together(floor_term.args[0] + offset / factor))
    quotient = "//".join(str(part) if part.is_Atom else f"({part})" for part in operands)
    return quotient if factor == 1 else f"{factor}*({quotient})"
