"""Find what has become worse in a diff since its baseline."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING

from graphlab.comparison.baseline import (
    Baseline,
    StoredFault,
    StoredOutput,
    StoredScore,
    convert_fault,
    create_baseline,
    read_baseline,
)
from graphlab.comparison.sample_results import Score
from graphlab.comparison.scoring import DEFAULT_MAX_DROP, is_within_budget
from graphlab.comparison.tolerances import INCONCLUSIVE, MATCH, MISMATCH
from graphlab.display import format_count
from graphlab.errors import GraphlabError

if TYPE_CHECKING:
    from graphlab.comparison.result import Diff

MAX_ERROR_GROWTH = 1.5
"""The error of a quantized output varies by less between processors and runtime versions."""
_MIN_SCORE_TOLERANCE = 1e-6
_SIGNATURE_TOLERANCE = 1e-4
_FAULT_ERROR_TOLERANCE = 0.01
_NAME_OR_NUMBER = re.compile(r"""'[^']*'|"[^"]*"|[-+]?\d[\d.,]*(e[-+]?\d+)?""")


class IncomparableBaselineError(GraphlabError, AssertionError):
    """The baseline is for other inputs or another metric. A test fails with it."""


def find_regressions(diff: Diff, path: Path) -> list[str]:
    """Return a sentence for each way in which `diff` is worse than the baseline at `path`."""
    accepted = read_baseline(path)
    current = create_baseline(diff)
    if difference := _describe_other_setup(current, accepted):
        raise IncomparableBaselineError(
            f"The baseline {path} does not apply: {difference}. "
            "Compare as it did, or save a new baseline."
        )
    if diff.status == INCONCLUSIVE:
        return [f"The result is inconclusive: {diff.reason}"]
    regressions = _describe_new_faults(diff, accepted.faults)
    if diff.status == MISMATCH and accepted.status != MISMATCH:
        regressions.append(f"The status was {accepted.status}, and is a mismatch: {diff.reason}")
    elif diff.status == MISMATCH or diff.checks_output_error:
        regressions += _describe_worse_outputs(current.outputs, accepted.outputs)
    if diff.score is not None and accepted.score is not None:
        regressions += _describe_worse_score(diff.score, accepted.score)
    return regressions


def _describe_other_setup(current: Baseline, accepted: Baseline) -> str | None:
    if current.input_digest != accepted.input_digest:
        if current.sample_count == accepted.sample_count:
            return "it was saved for other inputs or labels"
        count = format_count(accepted.sample_count, "sample")
        return f"it was saved for {count}, and this diff has {current.sample_count:,}"
    score = current.score
    accepted_score = accepted.score
    if score is None or accepted_score is None:
        # A model whose outputs cannot be scored is a mismatch, which is a regression.
        has_lost_score = accepted_score is not None and current.status != MISMATCH
        return "it has a score, and this diff has no samples=" if has_lost_score else None
    if score.metric != accepted_score.metric:
        return f"its metric is {accepted_score.metric}, and this diff's is {score.metric}"
    if score.metric_digest != accepted_score.metric_digest:
        return f"its metric is another function of the name {score.metric}"
    is_custom_metric = score.metric_digest is not None
    if is_custom_metric and current.status != MISMATCH:
        values = (score.reference_value, accepted_score.reference_value)
        tolerance = _compute_score_tolerance(accepted_score, DEFAULT_MAX_DROP)
        if not _is_close(*values, relative_tolerance=_SIGNATURE_TOLERANCE, tolerance=tolerance):
            return (
                f"the reference scored {values[1]} and now scores {values[0]}, "
                "so it or the metric has changed"
            )
    return None


def _describe_new_faults(diff: Diff, accepted_faults: list[StoredFault]) -> list[str]:
    """Each accepted fault matches one fault. A range fault explains a loss, which is judged."""
    unmatched_faults = list(accepted_faults)
    regressions = []
    for fault in diff.faults:
        if fault in diff.range_faults:
            continue
        stored_fault = convert_fault(fault)
        candidates = [item for item in unmatched_faults if _is_same_fault(stored_fault, item)]
        if not candidates:
            regressions.append(f"New fault: {fault!r}")
            continue
        # A new export may give a generated name to another op, so equal values come first.
        unmatched_faults.remove(
            max(candidates, key=lambda item: _has_signature(stored_fault, item))
        )
    return regressions


def _is_same_fault(fault: StoredFault, accepted: StoredFault) -> bool:
    """Names survive new weights, and the reference's values survive a new export."""
    has_same_reference = bool(fault.reference) and fault.reference == accepted.reference
    has_same_ops = fault.ops == accepted.ops or not set(fault.ops).isdisjoint(accepted.ops)
    if not (has_same_reference or has_same_ops or _has_signature(fault, accepted)):
        return False
    if _NAME_OR_NUMBER.sub("", fault.cause) == _NAME_OR_NUMBER.sub("", accepted.cause):
        return True
    # A later release may word a cause differently.
    has_error = fault.rel_l2 is not None
    return has_error and _is_close(fault.rel_l2, accepted.rel_l2, _FAULT_ERROR_TOLERANCE)


def _has_signature(fault: StoredFault, accepted: StoredFault) -> bool:
    if fault.signature is None or accepted.signature is None:
        return False
    pairs = zip(fault.signature, accepted.signature, strict=True)
    return all(_is_close(*pair, _SIGNATURE_TOLERANCE) for pair in pairs)


def _describe_worse_outputs(
    outputs: list[StoredOutput], accepted_outputs: list[StoredOutput]
) -> list[str]:
    accepted_by_name = {output.reference_output: output for output in accepted_outputs}
    if len(outputs) == len(accepted_outputs):
        is_renamed = any(output.reference_output not in accepted_by_name for output in outputs)
        if is_renamed:
            names = [output.reference_output for output in outputs]
            accepted_by_name = dict(zip(names, accepted_outputs, strict=True))
    regressions = []
    for output in outputs:
        if output.status == MATCH:
            continue
        subject = f"The error of output {output.reference_output!r}"
        error = _get_error(output)
        accepted = accepted_by_name.get(output.reference_output)
        if accepted is None:
            regressions.append(f"{subject} is {error:.2g}, and the baseline has no such output")
        elif accepted.status == MATCH or error > MAX_ERROR_GROWTH * _get_error(accepted):
            regressions.append(f"{subject} rose from {_get_error(accepted):.2g} to {error:.2g}")
    return regressions


def _get_error(output: StoredOutput) -> float:
    return math.inf if output.rel_l2 is None else output.rel_l2


def _describe_worse_score(score: Score, accepted: StoredScore) -> list[str]:
    if accepted.value is None:
        return []
    max_drop = DEFAULT_MAX_DROP if score.max_drop is None else score.max_drop
    tolerance = _compute_score_tolerance(accepted, max_drop)
    if is_within_budget(accepted.value - score.model.value, tolerance):
        return []
    return [
        f"The score ({score.metric}) fell from {score.format_value(accepted.value)} to "
        f"{score.format_value(score.model.value)}, by more than {score.format_drop(tolerance)}"
    ]


def _compute_score_tolerance(accepted: StoredScore, max_drop: float) -> float:
    """Another processor may move a score by chance, but never by more than the user's budget."""
    width = math.inf if accepted.interval_width is None else accepted.interval_width
    return max(min(width, max_drop), _MIN_SCORE_TOLERANCE)


def _is_close(
    first: float | None, second: float | None, relative_tolerance: float, tolerance: float = 0
) -> bool:
    if first is None or second is None:
        return first is second
    return math.isclose(first, second, rel_tol=relative_tolerance, abs_tol=tolerance)
