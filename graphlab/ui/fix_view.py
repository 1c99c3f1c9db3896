"""The Diff tab's Fix button."""

from collections.abc import Callable
from typing import Any, NamedTuple

from graphlab.comparison import Diff
from graphlab.comparison.causes import Recheck, load_cause_finder
from graphlab.comparison.comparison import Comparison
from graphlab.errors import GraphlabError
from graphlab.model import Model
from graphlab.rewriting.history import History


class FixedModel(NamedTuple):
    history: History
    comparison: Comparison | None
    diff: Diff | None
    """With `comparison`, that of the fixed model, if it is the one that was compared last."""
    summary: dict[str, Any]
    """The `FixSummary` of widgets/src/panels/faults.ts."""


def fix_findings(
    model: Model,
    diff: Diff,
    finding_index: int | None,
    create_comparison: Callable[[Model], Comparison],
) -> FixedModel:
    """Fix one finding of `diff`, or with None every fault.

    Raises:
        GraphlabError: No fix changes `model`.
    """
    comparison: Comparison | None = None
    last_diff: Diff | None = None

    def compare_model(fixed_model: Model) -> Diff:
        nonlocal comparison, last_diff
        comparison = create_comparison(fixed_model)
        last_diff = comparison.run_cases()
        return last_diff

    faults = None if finding_index is None else diff.findings[finding_index].faults
    history = load_cause_finder().apply_fixes(diff, Recheck(model, compare_model), faults)
    if not history.steps:
        raise GraphlabError("No fix could be applied. Each fault says what to change.")
    summary = {"stepCount": len(history.steps), "before": diff.headline}
    fixed_diff = history.verification.diff
    if fixed_diff is None or fixed_diff is not last_diff:
        return FixedModel(history, None, None, summary)
    return FixedModel(history, comparison, fixed_diff, summary)
