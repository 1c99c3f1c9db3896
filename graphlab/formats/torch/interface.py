"""How a PyTorch model is called: its nested arguments and results, and the rules for its sizes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx_ir as ir

from graphlab.errors import FailureCause, RunError
from graphlab.formats.torch import expressions, schema


class SymbolSource(NamedTuple):
    """Defines a symbol: dimension `axis` of the input `name` is `factor * symbol + offset`."""

    name: str
    axis: int
    factor: int = 1
    offset: int = 0


class SizeRule(NamedTuple):
    """A constraint on dimension `axis` of the input `name`."""

    name: str
    axis: int
    condition: str
    """An expression in the symbols and in `size`, which is that dimension."""
    requirement: str
    """`condition` for an error message, to follow the word "must"."""


@dataclass
class Interface:
    """What a graph's flat inputs and outputs do not record about the module's `forward`."""

    arguments: dict[str, Any] = field(default_factory=dict)
    """By name. Each is a value, a constant that export fixed, or a list, tuple or dict of these."""
    keyword_only: set[str] = field(default_factory=set)
    results: Any = None
    size_hints: dict[str, int] = field(default_factory=dict)
    """The value of each symbol in the example that was exported."""
    dim_names: dict[str, str] = field(default_factory=dict)
    """For each symbol that came from a named `torch.export.Dim`, that name."""
    bounds: dict[str, schema.Range] = field(default_factory=dict)
    sources: dict[str, SymbolSource] = field(default_factory=dict)
    rules: list[SizeRule] = field(default_factory=list)
    parameter_names: set[str] = field(default_factory=set)
    """The weights that are not buffers or constants."""
    buffer_updates: dict[str, str] = field(default_factory=dict)
    """In a program without in-place ops, the tensor that each buffer holds after a call."""

    def compute_symbol_values(self, feeds: Mapping[str, Any]) -> dict[str, int]:
        """The value of each symbol, from the shapes of `feeds`."""
        symbol_values = {}
        for symbol, source in self.sources.items():
            size = feeds[source.name].shape[source.axis]
            symbol_values[symbol] = (size - source.offset) // source.factor
        return symbol_values

    def check_sizes(self, model_name: str, feeds: Mapping[str, Any]) -> None:
        """Raise GraphlabError if the shapes of `feeds` violate one of `rules`."""
        symbol_values = self.compute_symbol_values(feeds)
        for rule in self.rules:
            size = feeds[rule.name].shape[rule.axis]
            if _is_satisfied(rule.condition, symbol_values | {"size": size}):
                continue
            symbols_text = self._describe_symbols(rule.condition, symbol_values)
            raise RunError(
                f"{model_name}: dimension {rule.axis} of input {rule.name!r} is {size}, "
                f"but must {rule.requirement} (here {symbols_text}). "
                "Resize the input, or export the model with wider dynamic shapes.",
                FailureCause.INPUTS,
            )

    def _describe_symbols(self, condition: str, symbol_values: Mapping[str, int]) -> str:
        used_symbols = expressions.find_symbols(condition)
        return ", ".join(
            f"{symbol} = {symbol_values[symbol]} from dimension {source.axis} of {source.name!r}"
            for symbol, source in self.sources.items()
            if symbol in used_symbols
        )


def _is_satisfied(condition: str, symbol_values: Mapping[str, int]) -> bool:
    try:
        return bool(expressions.evaluate_expression(condition, symbol_values))
    except expressions.EXPRESSION_ERRORS:
        return False


def get_interface(model: ir.Model) -> Interface:
    return model.graph.meta["interface"]
