"""Derive the rules for a model's input sizes from its symbolic shapes, ranges and guards."""

import ast
import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import onnx_ir as ir

from graphlab.formats.torch import expressions, schema
from graphlab.formats.torch.expressions import EXPRESSION_ERRORS
from graphlab.formats.torch.interface import Interface, SizeRule, SymbolSource
from graphlab.model import TensorType
from graphlab.model.types import UNKNOWN_DIM

MIN_DYNAMIC_SIZE = 2
"""Export treats sizes 0 and 1 as static, and records 2 as the minimum of an unbounded size."""

_LINEARITY_TEST_VALUE = 1009
"""A large prime, at which an expression with a floor division or a modulus is not linear."""

_SIZE_IN_GUARD = re.compile(r"L(?P<subscripts>(?:\[(?:'\w+'|\d+)\])+)\.size\(\)\[(?P<axis>\d+)\]")
"""Matches a term such as L['extras'][0].size()[1]."""
_SUBSCRIPT = re.compile(r"'\w+'|\d+")
_SYMBOLIC_FUNCTIONS = {
    "torch.sym_float": "",
    "torch.sym_int": "math.trunc",
    "torch.sym_max": "max",
    "torch.sym_min": "min",
}
"""Their forms in a rule. In generated code, `float` and `int` would make a size static."""
_GUARD_PREFIX = "satisfy "
_PERIOD_SEARCH_LENGTH = 1024
"""The sizes at which an equation is tried, to tell `s % 32 == 0` from `s // 32 == 7`."""


class _DynamicDim(NamedTuple):
    input_name: str
    axis: int
    expression: str


def add_size_rules(
    interface: Interface,
    inputs: Iterable[ir.Value],
    bounds: Mapping[str, schema.Range],
    guards: Iterable[str] = (),
) -> None:
    """Fill in the `sources`, `bounds` and `rules` of `interface`, and update its `size_hints`.

    Args:
        interface: Its `arguments` and `size_hints` must be set.
        inputs: The inputs of the graph.
        bounds: The range of each symbol that has one.
        guards: Conditions in Python that export recorded. An unsupported one is skipped.
    """
    dynamic_dims = list(_find_dynamic_dims(inputs))
    _add_symbol_sources(interface, dynamic_dims)

    for name, axis, expression in dynamic_dims:
        is_definition = interface.sources.get(expression) == SymbolSource(name, axis)
        if not is_definition:
            _add_rule(
                interface, SizeRule(name, axis, f"size == {expression}", f"equal {expression}")
            )

    for symbol in interface.sources:
        interface.bounds[symbol] = bounds.get(symbol, schema.Range())
        _add_bound_rules(interface, symbol)

    for guard in guards:
        with contextlib.suppress(*EXPRESSION_ERRORS, IndexError):
            _add_guard_rule(interface, guard)


def list_guards(interface: Interface) -> list[str]:
    """The conditions on sizes that tracing relied on, except those that exclude a single size."""
    conditions = [
        rule.condition for rule in interface.rules if rule.requirement.startswith(_GUARD_PREFIX)
    ]
    return [condition for condition in conditions if "!=" not in condition]


def find_pinned_symbols(interface: Interface) -> dict[str, int]:
    """The example's value of each symbol that a guard confines to a few sizes near it.

    `int(0.7 * size)` and the number of parts of a `split` are such constants of the graph.
    """
    pinned_symbols = {}
    for guard in list_guards(interface):
        symbol, *other_symbols = set(expressions.find_symbols(guard))
        if other_symbols or "==" not in guard:
            continue
        start = 2 * interface.size_hints[symbol] + _PERIOD_SEARCH_LENGTH
        sizes = range(start, start + _PERIOD_SEARCH_LENGTH)
        with contextlib.suppress(*EXPRESSION_ERRORS):
            if not any(expressions.evaluate_expression(guard, {symbol: size}) for size in sizes):
                pinned_symbols[symbol] = interface.size_hints[symbol]
    return pinned_symbols


def _find_dynamic_dims(inputs: Iterable[ir.Value]) -> Iterator[_DynamicDim]:
    for value in inputs:
        for axis, dim in enumerate(TensorType.from_value(value).shape or ()):
            if isinstance(dim, str) and dim != UNKNOWN_DIM:
                yield _DynamicDim(str(value.name), axis, dim)


def _add_symbol_sources(interface: Interface, dynamic_dims: list[_DynamicDim]) -> None:
    """Choose the dimension that defines each symbol, preferring one that is the bare symbol."""
    size_hints = {}
    ordered_dims = sorted(dynamic_dims, key=lambda dim: not expressions.is_symbol(dim.expression))
    for name, axis, expression in ordered_dims:
        symbols = expressions.find_symbols(expression)
        if len(symbols) != 1 or symbols[0] in interface.sources:
            continue
        [symbol] = symbols
        coefficients = _find_linear_coefficients(expression, symbol)
        if coefficients is None:
            continue
        factor, offset = coefficients
        interface.sources[symbol] = SymbolSource(name, axis, factor, offset)
        example_size = interface.size_hints.get(expression, MIN_DYNAMIC_SIZE * factor + offset)
        size_hints[symbol] = (example_size - offset) // factor
    interface.size_hints = size_hints


def _find_linear_coefficients(expression: str, symbol: str) -> tuple[int, int] | None:
    """`(factor, offset)` if `expression` is `factor * symbol + offset` with a positive factor."""
    try:
        sizes = [
            expressions.evaluate_expression(expression, {symbol: symbol_value})
            for symbol_value in (0, 1, _LINEARITY_TEST_VALUE)
        ]
    except EXPRESSION_ERRORS:
        return None
    if any(type(size) is not int for size in sizes):
        return None
    offset, size_at_one, size_at_test_value = sizes
    factor = size_at_one - offset
    if factor <= 0 or size_at_test_value != factor * _LINEARITY_TEST_VALUE + offset:
        return None
    return factor, offset


def _add_bound_rules(interface: Interface, symbol: str) -> None:
    source = interface.sources[symbol]
    minimum = interface.bounds[symbol].min_val
    maximum = interface.bounds[symbol].max_val
    # PyTorch itself accepts 0 and 1 for a size whose recorded minimum is `MIN_DYNAMIC_SIZE`.
    if minimum is not None and minimum > MIN_DYNAMIC_SIZE:
        condition = f"{symbol} >= {minimum}"
        requirement = f"have {symbol} of at least {minimum}"
        _add_rule(interface, SizeRule(source.name, source.axis, condition, requirement))
    if maximum is not None:
        condition = f"{symbol} <= {maximum}"
        requirement = f"have {symbol} of at most {maximum}"
        _add_rule(interface, SizeRule(source.name, source.axis, condition, requirement))


def _add_guard_rule(interface: Interface, guard: str) -> None:
    """Rewrite `guard` in terms of symbols, as a rule for the source of its first symbol."""

    def format_dim(match: re.Match[str]) -> str:
        keys = [ast.literal_eval(key) for key in _SUBSCRIPT.findall(match["subscripts"])]
        argument = _find_nested_argument(interface.arguments, keys)
        if not isinstance(argument, ir.Value) or not argument.shape:
            return f"({UNKNOWN_DIM})"
        return f"({argument.shape[int(match['axis'])]})"

    for name, replacement in _SYMBOLIC_FUNCTIONS.items():
        guard = guard.replace(name, replacement)
    condition = ast.unparse(expressions.parse_expression(_SIZE_IN_GUARD.sub(format_dim, guard)))
    source = interface.sources[expressions.find_symbols(condition)[0]]
    _add_rule(interface, SizeRule(source.name, source.axis, condition, _GUARD_PREFIX + condition))


def _find_nested_argument(arguments: Mapping[str, Any], keys: list[Any]) -> Any:
    """The item at a parameter name and the subscripts after it."""
    name, *subscripts = keys
    if name not in arguments:
        # The parameter is *args or **kwargs, each of whose items is an argument of its own.
        key = subscripts.pop(0)
        name = key if isinstance(key, str) else f"{name}_{key}"
    argument = arguments[name]
    for subscript in subscripts:
        argument = argument[subscript]
    return argument


def _add_rule(interface: Interface, rule: SizeRule) -> None:
    """Add `rule` if it evaluates, which proves that it is only arithmetic on known symbols."""
    symbol_values = interface.size_hints | {"size": MIN_DYNAMIC_SIZE}
    try:
        expressions.evaluate_expression(rule.condition, symbol_values)
    except EXPRESSION_ERRORS:
        return
    interface.rules.append(rule)
