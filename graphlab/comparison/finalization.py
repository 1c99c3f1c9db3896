"""Complete a `Diff` after its last test case, with what no single test case shows."""

from graphlab.comparison import random_ops, state
from graphlab.comparison.precision_loss import describe_largest_losses
from graphlab.comparison.result import Diff
from graphlab.comparison.tolerances import INCONCLUSIVE, LOSSY, MISMATCH, SKIPPED
from graphlab.errors import format_names
from graphlab.model import Model

_MAX_LISTED_NAMES = 3
_RUNNING_MEAN_SUFFIX = "running_mean"
"""State with this name shows a batch norm in training mode."""


def finalize_diff(diff: Diff, graphs_by_role: dict[str, Model]) -> None:
    """Add the notes to `diff`, and drop the reason or the faults that its status makes obsolete.

    `graphs_by_role` has the graphs of "model" and "reference", for each side that has one.
    """
    for role, graph in graphs_by_role.items():
        diff.notes += _describe_training_mode(role, graph)
        if precision_note := graph.runtime.describe_precision():
            diff.notes.append(f"{role.capitalize()}: {precision_note}")
    if len(graphs_by_role) == 2 and not diff.inconclusive_reason:
        diff.inconclusive_reason = state.describe_unshared_state(*graphs_by_role.values())
    _report_skipped_outputs(diff)
    if diff.status == LOSSY and len(graphs_by_role) == 2:
        model, reference = graphs_by_role.values()
        diff.notes += describe_largest_losses(model, reference, diff.rows.values())
    if diff.status == MISMATCH:
        diff.inconclusive_reason = None
    elif diff.status != INCONCLUSIVE:
        diff.faults = []


def _describe_training_mode(role: str, model: Model) -> list[str]:
    notes = []
    if dropout_names := random_ops.find_active_dropouts(model):
        names = format_names(dropout_names, _MAX_LISTED_NAMES)
        notes.append(f"The {role} has an active Dropout, as in training mode: {names}")
    state_names = model.runtime.find_state()
    if statistic_names := [name for name in state_names if name.endswith(_RUNNING_MEAN_SUFFIX)]:
        names = format_names(statistic_names, _MAX_LISTED_NAMES)
        notes.append(f"The {role} is in training mode: it updates {names}")
    return notes


def _report_skipped_outputs(diff: Diff) -> None:
    """Report each output that no test case could compare."""
    for row, _ in diff.outputs.values():
        if row.status != SKIPPED:
            continue
        if not row.is_tie_dependent:
            diff.notes.append(f"Output {row.output!r} was empty or not finite in every test case")
        elif not diff.inconclusive_reason:
            diff.inconclusive_reason = row.reason
