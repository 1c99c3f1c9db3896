"""Verify a history from its original to its final model, and name the first wrong step."""

import dataclasses
import itertools
from collections.abc import Sequence

from graphlab.errors import FailureCause, GraphlabError
from graphlab.execution.loading import resolve_feeds
from graphlab.model import Model
from graphlab.model.sources import Inputs, ModelSource
from graphlab.rewriting.bisection import find_wrong_step
from graphlab.rewriting.stage import Stage
from graphlab.rewriting.verification import (
    Verification,
    check_model_runs,
    create_empty_verification,
    verify_model,
)


def verify_new_stages(
    original: Model, stages: Sequence[Stage], old_stage_count: int
) -> Verification:
    """Verify the stages after the first `old_stage_count`, and return the record for all stages.

    The stages after one that is meant to change the results must preserve its results.

    Raises:
        GraphlabError: A new stage is wrong.
    """
    verification = None
    stage_count = 0
    step_count = 0
    for changes_results, group in itertools.groupby(stages, lambda stage: stage.changes_results):
        segment = list(group)
        stage_count += len(segment)
        if stage_count > old_stage_count:
            if changes_results:
                verification = check_model_runs(segment[-1].end, segment[0].start)
            else:
                verification = verify_result(segment[0].start, segment, segment[-1].end)
            raise_if_wrong(verification, segment, step_count)
        step_count += sum(len(stage.steps) for stage in segment)
    if verification is None or any(stage.changes_results for stage in stages):
        return verify_result(original, stages, stages[-1].end)
    return verification


def verify_result(
    reference: ModelSource, stages: Sequence[Stage], result: Model, inputs: Inputs | None = None
) -> Verification:
    """Compare `result` with `reference`. It is the end of `stages`, perhaps saved and read back."""
    if skip_reason := find_skip_reason(stages):
        verification = create_empty_verification(result, reference)
        return dataclasses.replace(verification, skip_reason=skip_reason)
    if isinstance(reference, Model):
        reference = _remove_same_inputs(reference, stages)
    if inputs is None:
        inputs = _select_inputs(stages, result)
    verification = verify_model(result, reference, inputs)
    if any(stage.changes_format or stage.is_atomic for stage in stages):
        return _skip_if_kernel_is_missing(verification, result)
    return verification


def _remove_same_inputs(reference: Model, stages: Sequence[Stage]) -> Model:
    """`reference` with the constants that `stages` have put in the place of inputs."""
    for stage in stages:
        source_pass = stage.steps[0].source_pass if stage.steps else None
        if source_pass and source_pass.removes_inputs and stage.start.format is reference.format:
            reference, _ = source_pass.function(reference)
    return reference


def _skip_if_kernel_is_missing(verification: Verification, result: Model) -> Verification:
    """A translation may produce a valid op that only another runtime implements."""
    if verification.failure_cause is not FailureCause.MISSING_KERNEL:
        return verification
    skip_reason = f"the runtime lacks a kernel. {verification.failure_message}"
    return dataclasses.replace(
        verification, failure_message=None, failure_cause=None, skip_reason=skip_reason
    )


def find_skip_reason(stages: Sequence[Stage]) -> str | None:
    """Why the end of `stages` cannot be compared with their start, if it cannot."""
    for stage in stages:
        if stage.changes_results:
            return f"{stage.steps[0].rule} changes the results on purpose"
    return next((stage.skip_reason for stage in stages if stage.skip_reason), None)


def raise_if_wrong(
    verification: Verification, stages: Sequence[Stage], step_offset: int = 0
) -> None:
    """Raise GraphlabError that names the first wrong step, if `verification` shows a fault.

    `step_offset` is the number of steps before the first of `stages`.
    """
    if not verification.is_wrong or not stages:
        return
    start = stages[0].start
    changes_results = stages[0].changes_results
    failing_inputs = verification.faults[0].inputs if verification.faults else None

    def verify_intermediate_model(model: Model) -> Verification:
        if model is stages[-1].end:
            return verification
        if changes_results:
            return check_model_runs(model, start)
        return verify_model(model, start, failing_inputs, vary_inputs=failing_inputs is None)

    step_label, step_verification = find_wrong_step(stages, step_offset, verify_intermediate_model)
    effect = "breaks the model" if changes_results else "changes the result"
    reason = str(step_verification.reason).rstrip(".")
    raise GraphlabError(
        f"{start.name}: {step_label} {effect}: {reason}. "
        "Leave that pass out, or pass verify=False and inspect the result with gl.diff."
    )


def _select_inputs(stages: Sequence[Stage], result: Model) -> Inputs | None:
    """A format without a batch axis does not declare the sizes that `fix_shapes` has fixed."""
    if result.format.has_batch_axis or result.example_inputs is not None:
        return None
    steps = itertools.chain.from_iterable(stage.steps for stage in stages)
    if not any(step.rule == "fix_shapes" for step in steps):
        return None
    batched_models = [stage.start for stage in stages if stage.start.format.has_batch_axis]
    return resolve_feeds(batched_models[-1])
