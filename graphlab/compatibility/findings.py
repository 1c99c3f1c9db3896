"""What a check reports, and the rewrite that resolves it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from graphlab.model import Model
from graphlab.model.sources import ModelSource
from graphlab.rewriting.catalog import resolve_passes
from graphlab.rewriting.history import History, rewrite
from graphlab.rewriting.pass_types import Pass, PassSelection

type FailureStage = Literal["parse", "compile"]

_SEVERITY_LABELS = {"parse": "parsing fails", "compile": "compiling fails", None: "advice"}


@dataclass(frozen=True)
class Fix:
    """A rewrite that resolves a finding. Call it, or pass it to `gl.rewrite` or `History.apply`."""

    label: str
    passes: PassSelection = field(compare=False)
    model: Model = field(compare=False)
    is_optional: bool = field(default=False, compare=False)
    """Whether it gives something up, such as dynamic sizes, which mere advice does not justify."""

    def __call__(self, model: ModelSource | None = None, verify: bool = True) -> History:
        """Apply the fix.

        Args:
            model: The model to rewrite. By default, the one that was checked.
            verify: Whether to compare the result's outputs with those of `model`.

        Returns:
            The history of the rewrite.

        Raises:
            GraphlabError: A pass fails, or verification finds a mismatch.
        """
        return rewrite(self.model if model is None else model, list(self), verify)

    def __iter__(self) -> Iterator[Pass]:
        return resolve_passes(self.passes)

    def __repr__(self) -> str:
        return self.label


@dataclass(frozen=True)
class Finding:
    """One incompatibility between a model and a target, or one piece of advice."""

    code: str
    stage: FailureStage | None
    """The stage that would fail. None is advice: the model would still convert."""
    ops: list[str]
    message: str
    fix: Fix | None = None
    """A rewrite that was tried, and after which this finding was gone."""
    follows: str | None = None
    """The code of an earlier finding whose fix resolves this one too."""
    subject: str = field(default="", repr=False)
    """Distinguishes the findings of one code, as an op type does."""

    @property
    def severity_label(self) -> str:
        return _SEVERITY_LABELS[self.stage]

    @property
    def full_message(self) -> str:
        if not self.follows:
            return self.message
        return f"{self.message} The fix for {self.follows} resolves this too."

    def __str__(self) -> str:
        text = f"{self.code} ({self.severity_label}): {self.full_message}"
        if self.fix and not self.follows:
            return f"{text} Fix: {self.fix}."
        return text
