"""The three types of pass, the `Step` that each records, and how a rule declines an op."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np
import onnx_ir as ir

ANY_FORMAT = "*"
"""The `format` of a pass that relies only on the hooks of `Context`."""

type Replacement = ir.Value | np.ndarray | np.generic | None
"""What replaces one output of an op. An array becomes a weight, and None drops an unused output."""

type RuleResult = Replacement | Sequence[Replacement]


class MatchFailure(Exception):
    """A rule does not apply to an op. The message gives the reason."""

    def format_without_names(self, placeholder: str) -> str:
        """The reason with `placeholder` for the name of a tensor or op, to group equal reasons."""
        return str(self)


class NamedMatchFailure(MatchFailure):
    """A failure about one tensor or op: `NamedMatchFailure("{name} is empty", value)`."""

    def __init__(self, template: str, subject: ir.Value | ir.Node | None) -> None:
        self.template = template
        self.name = None if subject is None else subject.name

    def __str__(self) -> str:
        return self.template.replace("{name}", repr(self.name))

    def format_without_names(self, placeholder: str) -> str:
        if self.name is None:
            return str(self)
        return self.template.replace("{name}", placeholder)


class UnknownTypeFailure(NamedMatchFailure):
    """The rank or element type of a tensor is unknown, often because of an earlier op."""


def require(condition: object, otherwise: str) -> None:
    """Decline the op that a rule is matching, unless `condition` is true.

    Args:
        condition: A precondition of the rule.
        otherwise: The reason, which `History.why_not` returns.

    Raises:
        MatchFailure: `condition` is false. The rewrite driver catches it.
    """
    if not condition:
        raise MatchFailure(otherwise)


@dataclass(frozen=True, repr=False)
class Pass:
    """A function whose name and docstring are the pass's name and explanation."""

    function: Callable[..., Any]
    changes_results: bool = field(default=False, kw_only=True)
    """Whether the pass is meant to change the outputs, so that they are not compared."""
    removes_inputs: bool = field(default=False, kw_only=True)
    """Whether it turns inputs into constants. The original then gets those constants too."""
    format: str | None = field(default=None, kw_only=True)
    """The key or name of the format that it works on, or `ANY_FORMAT`.

    None is the format of the built-in rules.
    """

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def explanation(self) -> str:
        return inspect.getdoc(self.function) or ""

    @property
    def source(self) -> str:
        """The function's source code, or "" if it was typed at a prompt that keeps none."""
        try:
            return inspect.cleandoc("\n" + inspect.getsource(self.function))
        except OSError:
            return ""

    def __repr__(self) -> str:
        return f"{self.name}: {self.explanation}"


@dataclass(frozen=True, repr=False)
class Rule(Pass):
    """`function(node, context)` returns the replacement of the op's output, or a list of them."""

    op_types: tuple[str, ...] = ()
    """The op types that it matches, as 'domain.Op' outside the default domain. Empty means all."""
    target_op_name: str | None = None
    """If set, the rule is applied once, to this op."""
    is_version_independent: bool = field(default=False, kw_only=True)
    """Whether a built-in rule holds whatever its op computes."""

    @property
    def checks_op_versions(self) -> bool:
        """Built-in rules decline unreviewed op versions. A user's rule may be written for one."""
        if self.is_version_independent or self.target_op_name is not None:
            return False
        module_name = getattr(self.function, "__module__", None) or ""
        return module_name.startswith("graphlab.")

    def matches_op_type(self, op_type: str) -> bool:
        """Whether the rule is tried on ops of the qualified type `op_type`."""
        return not self.op_types or op_type in self.op_types


class InPlacePass(Pass):
    """`function(context)` mutates the graph, and returns a `Step` if it changed anything."""


class FunctionalPass(Pass):
    """`function(model)` returns a new model and its steps, which have no intermediate models."""


type PassSelection = str | Pass | Sequence[PassSelection]
"""The name of a pass, a pass, or a nested list of those."""

type RuleFunction = Callable[..., Any]


@overload
def rule(function: RuleFunction, /) -> Rule: ...


@overload
def rule(
    *op_types: str, changes_results: bool = False, format: str | None = None
) -> Callable[[RuleFunction], Rule]: ...


def rule(
    *op_types: Any, changes_results: bool = False, format: str | None = None
) -> Rule | Callable[[RuleFunction], Rule]:
    """Make a rule of a function of `(node, context)`, as in `@gl.rule("Div")`.

    Args:
        *op_types: The op types to match, as 'domain.Op' outside the default domain. A bare
            `@gl.rule` matches every op.
        changes_results: Whether the rule is meant to change the model's outputs.
        format: The key or name of the format whose graphs it rewrites. By default, the format of
            the built-in rules.

    Returns:
        A decorator that returns a `Rule`.
    """

    def create_rule(function: RuleFunction) -> Rule:
        return Rule(function, op_types, changes_results=changes_results, format=format)

    if op_types and callable(op_types[0]):
        return Rule(op_types[0], changes_results=changes_results, format=format)
    return create_rule


def get_qualified_op_type(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


@dataclass(frozen=True)
class Step:
    """One change to a graph, by the names of its ops and tensors."""

    rule: str
    removed: list[str]
    added: list[str]
    """An op that was changed and kept its name is in both lists."""
    tensors: dict[str, str]
    """For each removed tensor, the tensor that now holds its data."""
    source_pass: Pass | None = field(default=None, compare=False, repr=False)
