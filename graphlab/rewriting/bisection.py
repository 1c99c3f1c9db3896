"""Find the first step of a history after which the outputs are wrong."""

import bisect
from collections.abc import Callable, Sequence

from graphlab.errors import format_names
from graphlab.model import Model
from graphlab.rewriting.stage import Stage
from graphlab.rewriting.verification import Verification

type Verifier = Callable[[Model], Verification]


def find_wrong_step(
    stages: Sequence[Stage], step_offset: int, verify: Verifier
) -> tuple[str, Verification]:
    """Bisect `stages`, whose final model is known to be wrong.

    Args:
        stages: Consecutive stages of a history.
        step_offset: The number of steps before the first of `stages`.
        verify: Compares an intermediate model with the original.

    Returns:
        A phrase that names the first wrong step, and the record that shows its fault.
    """
    stage_index, verification = _find_wrong_stage(stages, verify)
    stage = stages[stage_index]
    if stage.is_atomic:
        step_index = _find_step_by_faulty_ops(stage, verification)
    else:
        step_index = _bisect_steps(stage, verify)
    if step_index is None:
        return _describe_stage(stage), verification
    step = stage.steps[step_index]
    step_offset += sum(len(earlier_stage.steps) for earlier_stage in stages[:stage_index])
    removed_ops = f" on {format_names(step.removed)}" if step.removed else ""
    return f"step {step_offset + step_index} ({step.rule}{removed_ops})", verification


def _find_wrong_stage(stages: Sequence[Stage], verify: Verifier) -> tuple[int, Verification]:
    """A partial stage cannot run alone, so it is verified together with those that complete it."""
    runnable_indices = [index for index, stage in enumerate(stages[:-1]) if not stage.is_partial]

    def is_wrong_after(stage_index: int) -> bool:
        return verify(stages[stage_index].end).is_wrong

    correct_count = bisect.bisect_left(runnable_indices, True, key=is_wrong_after)
    first_index = runnable_indices[correct_count - 1] + 1 if correct_count else 0
    last_index = [*runnable_indices, len(stages) - 1][correct_count]
    return first_index, verify(stages[last_index].end)


def _bisect_steps(stage: Stage, verify: Verifier) -> int:
    def is_wrong_after(step_count: int) -> bool:
        return verify(stage.replay_steps(step_count)).is_wrong

    return bisect.bisect_left(range(1, len(stage.steps)), True, key=is_wrong_after)


def _find_step_by_faulty_ops(stage: Stage, verification: Verification) -> int | None:
    """An atomic stage cannot be bisected, so take the first step that added a faulty op."""
    for index, step in enumerate(stage.steps):
        if any(_is_faulty_op(op_name, verification) for op_name in step.added):
            return index
    return None


def _is_faulty_op(op_name: str, verification: Verification) -> bool:
    if verification.failure_message is not None:
        # A runtime that fails on a full graph identifies the op only in the text of its error.
        return repr(op_name) in verification.failure_message
    return bool(verification.faults) and op_name in verification.faults[0].ops


def _describe_stage(stage: Stage) -> str:
    source_pass = stage.steps[0].source_pass
    if source_pass is None or stage.changes_format:
        return f"lowering to {stage.end.format.name}"
    return source_pass.name
