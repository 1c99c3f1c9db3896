"""A target describes what a runtime or a compiler accepts.

Each extension in the group "targets" is a `Target`, or a function that returns one.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import onnx_ir as ir

from graphlab.compatibility.findings import Finding
from graphlab.errors import GraphlabError, format_name_suggestion
from graphlab.model import Model
from graphlab.model.extensions import ExtensionPoint
from graphlab.model.types import ELEMENT_TYPES

if TYPE_CHECKING:
    import pandas as pd

type OpConstraint = Callable[[ir.Node, Any], None]
"""Takes an op and a rule's `context`, and raises `MatchFailure` for an unsupported form of it."""

ANY_OP = "*"
"""The key in `Target.limits` for every op, and in `Target.dtypes` for each op without an entry."""


class TargetAnalysis(NamedTuple):
    """The result of a target's own check."""

    findings: list[Finding]
    coverage: pd.DataFrame | None = None
    summary: str = ""
    """Replaces the count of failures in the report's title."""


@dataclass(frozen=True)
class Target:
    """What a runtime or a compiler accepts. The defaults accept every standard op.

    Raises:
        GraphlabError: `ops` or `dtypes` does not hold names, or `opsets` does not hold integers.
    """

    name: str = "the target"
    ops: Collection[str] | None = None
    """The supported op types, with 'domain.Op' for a custom one. None means every standard op."""
    opsets: Collection[int] | None = None
    """The oldest and the newest supported opset, or a range."""
    version: str = ""
    max_ir_version: int | None = None
    dynamic_shapes: bool = True
    dynamic_quant_scale: bool = True
    per_channel_quant: Literal["any", "weights", "none"] = "any"
    containers: bool = True
    """Whether it supports sequences, maps and optionals."""
    folds_constants: bool = False
    """Whether its converter folds the ops that depend on no input, so that they need no support."""
    limits: Mapping[str, OpConstraint] = field(default_factory=dict)
    """Further constraints on the op types in `ops`."""
    try_lowering: Callable[[Model], Mapping[str, str]] | None = field(
        default=None, repr=False, compare=False
    )
    """For a target of `gl.convert`: lowers a model, and returns the reason for each unsupported op.

    A finding about none of those ops is then only advice.
    """
    analyze_model: Callable[[Model], TargetAnalysis] | None = field(default=None, repr=False)
    """The target's own check of the unconverted model, which replaces all other checks."""
    dtypes: Mapping[str, Collection[str]] = field(default_factory=dict, repr=False)
    """The element types that each op type takes for its data, as in {"Add": ["float32"]}."""
    functions: bool = False
    """Whether it inlines the model's own functions."""
    float16: bool = True
    """Whether models are commonly run on it in float16, so that their ranges matter."""

    def __post_init__(self) -> None:
        if isinstance(self.ops, str) or not all(isinstance(op, str) for op in self.ops or ()):
            raise GraphlabError(
                f"A target's ops are a list of names, such as ['Conv', 'Relu'], not {self.ops!r}."
            )
        for op_type, dtypes in self.dtypes.items():
            if isinstance(dtypes, str) or not ELEMENT_TYPES.keys() >= set(dtypes):
                raise GraphlabError(
                    f"A target's dtypes for {op_type!r} are a list of names, such as "
                    f"['float32', 'int64'], not {dtypes!r}."
                )
        if isinstance(self.opsets, int):
            object.__setattr__(self, "opsets", [self.opsets])
        if self.opsets is None:
            return
        if not self.opsets or not all(isinstance(opset, int) for opset in self.opsets):
            raise GraphlabError(
                f"A target's opsets are integers, such as (11, 17), not {self.opsets!r}."
            )

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip()


type TargetSpec = Target | str | Mapping[str, Any] | Iterable[str]
"""A `Target`, the name of one, a dict of its fields, or its op types."""

TARGETS = ExtensionPoint[Target | Callable[[], Target]]("targets", "target")


def resolve_target(target: TargetSpec | None) -> Target | None:
    """Convert any description of a target to a `Target`. Raises GraphlabError if it is invalid."""
    if target is None or isinstance(target, Target):
        return target
    if isinstance(target, str):
        return _load_target(target)
    if isinstance(target, Mapping):
        return _create_target_from_fields(target)
    if isinstance(target, Iterable):
        return Target(ops=set(target))
    raise GraphlabError(f"{target!r} is not a target. Give a name, a list of ops or a gl.Target.")


def _load_target(name: str) -> Target:
    """A name that is registered in lower case may be written in any case."""
    extension = TARGETS.load(name.lower() if name.lower() in TARGETS else name)
    return extension if isinstance(extension, Target) else extension()


def _create_target_from_fields(field_values: Mapping[str, Any]) -> Target:
    field_names = [target_field.name for target_field in fields(Target)]
    for name in field_values:
        if name not in field_names:
            suggestion = format_name_suggestion(name, field_names)
            raise GraphlabError(f"A target has no {name!r}. {suggestion}")
    return Target(**field_values)
