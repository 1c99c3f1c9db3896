"""Say where the error of a lossy model comes from, once every test case has run."""

import contextlib
import copy
import math

from graphlab.comparison import diagnosis, fault_report, frame_faults, tolerances
from graphlab.comparison.cases import CaseState
from graphlab.comparison.fault import Fault
from graphlab.comparison.range_faults import RangeLoss, find_range_losses
from graphlab.comparison.result import CaseResult, Diff
from graphlab.comparison.tolerances import LOSSY, MISMATCH
from graphlab.errors import GraphlabError


def explain_loss(diff: Diff, state: CaseState) -> None:
    """Add the ranges that lose most on the test case `state` to `diff`. The status stays."""
    if diff.status not in (LOSSY, MISMATCH):
        return
    losses = []
    if state.context.comparator.precision.is_calibrated:
        with contextlib.suppress(GraphlabError):  # an op may fail on rounded values
            losses = _find_losses(diff, state)
    if diff.status == LOSSY and not diff.ok:
        diff.notes += _describe_fused_loss(diff, state)
    if not diff.ok:
        diff.range_faults = [loss.fault for loss in losses if loss.is_certain]
    if losses and losses[0].fault not in diff.range_faults:
        diff.notes.append(f"The range that loses most is that of {losses[0].fault!r}")
    if diff.range_faults:
        _add_range_faults(diff, state)
    elif diff.status == LOSSY and not diff.ok and state.matching and state.matching.matcher:
        if growth := diagnosis.find_loss_growth(state.matching.matcher):
            diff.notes.append(
                f"No op is at fault. The error grows most at {growth.op_name!r}, "
                f"from {growth.input_error:.2g} to {growth.output_error:.2g}"
            )


def _describe_fused_loss(diff: Diff, state: CaseState) -> list[str]:
    """Fused integer kernels may saturate, where the ops that they replace compute in float."""
    matcher = state.matching.matcher if state.matching else None
    if (
        matcher is None
        or state.model.is_eager
        or not state.context.comparator.precision.is_quantized
    ):
        return []
    eager_errors = [matcher.total_errors.get(value) for value in matcher.program.output_values]
    eager_error = max((math.inf if error is None else error for error in eager_errors), default=0)
    error = _get_case_result(diff, state).rel_l2
    if not error > tolerances.MAX_LOSS_GROWTH * max(eager_error, tolerances.MIN_SUSPICIOUS_LOSS):
        return []
    note = (
        f"With {state.case.name}, the error is {eager_error:.2g} op by op, and {error:.2g} in the "
        "runtime's fused kernels"
    )
    hint = matcher.program.runtime.saturation_message
    return [f"{note}. The usual cause: {hint}" if hint else note]


def _get_case_result(diff: Diff, state: CaseState) -> CaseResult:
    return next(case for case in diff.cases if case.variation == state.case.name)


def _find_losses(diff: Diff, state: CaseState) -> list[RangeLoss]:
    case = _get_case_result(diff, state)
    is_negligible = case.status == LOSSY and case.rel_l2 < tolerances.MIN_SUSPICIOUS_LOSS
    # The ranges of a calibrated model need not suit generated inputs.
    if is_negligible or case.status not in (LOSSY, MISMATCH) or state.context.binding.is_generated:
        return []
    matching = state.match_tensors()
    if matching.matcher is None or matching.run is None:
        return []
    losses = find_range_losses(matching.matcher, case.rel_l2)
    faults = [loss.fault for loss in losses]
    for fault in faults:
        fault.test_case = case.variation
        fault.sample = state.case.sample
        fault.inputs = copy.deepcopy(state.model.bind_feeds(state.case.feeds))
    frame_faults.relocate_faults(matching.run.model, faults)
    return losses


def _add_range_faults(diff: Diff, state: CaseState) -> None:
    faults = diff.faults
    if not state.match_tensors().faults:
        # Where every op agreed, a fault only showed where the error grows. The ranges say why.
        faults = [fault for fault in faults if not _is_symptom(fault, state.case.name)]
    diff.faults = fault_report.merge_faults([*faults, *diff.range_faults])


def _is_symptom(fault: Fault, case_name: str) -> bool:
    return fault.test_case == case_name and not fault.is_deployment_only
