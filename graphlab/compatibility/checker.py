"""How a format provides checks: a `Checker` in the extension group "checkers", under its key."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from graphlab.compatibility.findings import Finding, Fix
from graphlab.compatibility.targets import TARGETS, Target
from graphlab.errors import GraphlabError
from graphlab.model import Model
from graphlab.model.extensions import ExtensionPoint
from graphlab.rewriting.history import History
from graphlab.rewriting.lowerings import find_conversion_targets
from graphlab.rewriting.pass_types import PassSelection

type FindingsWithFixes = Iterator[tuple[Finding, Iterable[Fix]]]
"""Each finding, with the fixes that might resolve it, best first."""


class CheckContext:
    """The state that the checks of one model share. A format may subclass it."""

    def __init__(self, model: Model, target: Target | None) -> None:
        self.model = model
        self.target = target
        self.has_failure = False
        """Whether an earlier check has found something that would fail."""
        self._histories_by_fix: dict[Fix, History | None] = {}

    @cached_property
    def unsupported_reasons(self) -> Mapping[str, str] | None:
        """The reason for each op that the target's lowering rejects. None if that is unknown."""
        if self.target is None or self.target.try_lowering is None:
            return None
        try:
            return self.target.try_lowering(self.model)
        except GraphlabError:  # the model is invalid, which another check reports
            return None

    def create_fix(self, label: str, *passes: PassSelection, is_optional: bool = False) -> Fix:
        return Fix(label, passes, self.model, is_optional)

    def try_fix(self, fix: Fix) -> History | None:
        """Apply `fix` once, without verification. Returns None if it fails."""
        if fix not in self._histories_by_fix:
            history = None
            with contextlib.suppress(GraphlabError):
                history = fix(verify=False)
            self._histories_by_fix[fix] = history
        return self._histories_by_fix[fix]


@dataclass(frozen=True)
class Check[ContextType: CheckContext]:
    """A function that yields the findings of one code."""

    code: str
    function: Callable[[ContextType], FindingsWithFixes]
    overrides_lowering: bool = False
    """Whether its failures count even if the target's lowering accepts their ops."""
    is_optimization: bool = False
    """Whether it yields alternatives of one piece of advice, each of which its fix resolves."""
    has_fixes: bool = True
    """If not, it gives only advice, and is not run again to test a fix."""


@dataclass(frozen=True)
class Checker[ContextType: CheckContext = CheckContext]:
    """The checks for the models of one format, and of each format that converts to it."""

    format_key: str
    checks: Sequence[Check[ContextType]]
    """Root causes first."""
    context_class: type[ContextType]
    target_names: Sequence[str] = ()
    """The targets that read this format directly."""


CHECKERS = ExtensionPoint[Checker]("checkers", "checker")


def find_checker(model: Model) -> Checker:
    """The checker of `model`'s format, or else of the nearest format that it converts to."""
    if model.format.key in CHECKERS:
        return CHECKERS.load(model.format.key)
    for format_key in find_conversion_targets(model.format.key):
        if format_key in CHECKERS:
            return CHECKERS.load(format_key)
    raise GraphlabError(
        f"{model.name} ({model.format.name}) is converted already. Check its original instead."
    )


def list_target_names() -> list[str]:
    """The targets that read a checked format, then those that it converts to, then the rest."""
    names: list[str] = []
    for checker in CHECKERS.load_all():
        names += checker.target_names
        names += find_conversion_targets(checker.format_key)
    names += TARGETS.names
    return [name for name in dict.fromkeys(names) if name in TARGETS]
