"""`Diff.apply_fixes`: apply the fixes, compare with the reference again, and repeat."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Iterable
from typing import Any, Self

from graphlab.comparison import Diff, Fault
from graphlab.comparison.causes import Recheck
from graphlab.comparison.findings import group_faults
from graphlab.comparison.result import MAX_LISTED_FAULTS
from graphlab.display import format_count, iterate_with_progress
from graphlab.errors import GraphlabError
from graphlab.model import Model
from graphlab.model.sources import Dims, FilePath, Inputs, ModelSource
from graphlab.rewriting.history import History
from graphlab.rewriting.read_back import save_and_read_back
from graphlab.rewriting.stage import Stage, run_stage
from graphlab.rewriting.verification import Verification
from graphlab.root_causes.fixes import Fix
from graphlab.system.paths import expand_path

MAX_ROUNDS = 8
"""A fix may expose a fault that the first one hid, or that only other inputs show."""


class FixHistory(History):
    """A history that is verified against the reference of a diff, and not against its original."""

    def __init__(self, diff: Diff, recheck: Recheck) -> None:
        super().__init__(recheck.model)
        self._reference_name = diff.reference_name
        self._compare_model = recheck.compare_model
        self._verifications[self.original.ir] = self._create_verification(self.original, diff)

    @property
    def remaining_faults(self) -> list[Fault]:
        """The faults of the current model."""
        return self.verification.faults

    def append_fixes(self, faults: Iterable[Fault]) -> Self:
        """Apply the fix of each of `faults` that has one."""
        self.stages = self._redo_stages = self.stages + _run_fixes(self.model, faults)
        return self

    def append_stages(
        self,
        new_stages: list[Stage],
        module: ModelSource | None = None,
        inputs: Inputs | None = None,
    ) -> Self:
        super().append_stages(new_stages, module, inputs)
        if new_stages:  # that has compared them with the fixed model, and not with the reference
            del self._verifications[self.model.ir]
        return self

    def save(self, path: FilePath, *, verify: bool | None = None, **options: Any) -> Verification:
        """Save the model, even if faults remain, and compare the file with the reference."""
        if verify is False:
            return super().save(path, verify=False, **options)
        file_path = expand_path(path)
        verification = save_and_read_back(self.model, file_path, options, self._verify_model)
        return dataclasses.replace(verification, artifact=str(file_path))

    def copy(self, inputs: Inputs | None = None, dims: Dims | None = None) -> History:
        return copy.copy(self) if inputs is None and not dims else super().copy(inputs, dims)

    def _verify_model(self, model: Model) -> Verification:
        try:
            return self._create_verification(model, self._compare_model(model))
        except GraphlabError as error:
            verification = self._create_verification(model, None)
            return dataclasses.replace(verification, failure_message=str(error).rstrip("."))

    def _create_verification(self, model: Model, diff: Diff | None) -> Verification:
        artifact = f"the {model.format.name} model in memory"
        return Verification(self._reference_name, artifact, diff, reference_role="the reference")

    def _format_summary(self) -> list[str]:
        lines = self.describe_steps()
        faults = self.remaining_faults
        if self.verified or not faults:
            return [*lines, repr(self.verification)]
        verb = "remains" if len(faults) == 1 else "remain"
        lines.append(f"Unverified: {format_count(len(faults), 'fault')} {verb}")
        return lines + [repr(finding) for finding in group_faults(faults)[:MAX_LISTED_FAULTS]]


def apply_fixes(diff: Diff, recheck: Recheck, faults: Iterable[Fault] | None) -> FixHistory:
    """Apply the fixes of `faults`, or else those of `diff` and of each later comparison."""
    history = FixHistory(diff, recheck)
    if faults is not None:
        return history.append_fixes(faults)
    earlier_faults = []
    for _ in range(MAX_ROUNDS):
        faults = history.remaining_faults
        # Faults that come back after their fixes would come back in every round.
        summary = [(fault.ops, fault.cause) for fault in faults]
        if summary in earlier_faults:
            break
        earlier_faults.append(summary)
        step_count = len(history.steps)
        was_comparable = _is_comparable(history.verification)
        history.append_fixes(faults)
        if was_comparable and not _is_comparable(history.verification):
            return history.undo(len(history.steps) - step_count)
    return history


def _is_comparable(verification: Verification) -> bool:
    """Whether the model runs on its first inputs, and gives outputs of the right shapes."""
    return verification.diff is not None and verification.diff.cases[0].rel_l2 < math.inf


def _run_fixes(model: Model, faults: Iterable[Fault]) -> list[Stage]:
    stages = []
    fixes = [fault.fix for fault in faults if isinstance(fault.fix, Fix)]
    for index, fix in enumerate(iterate_with_progress(fixes, "Fixing")):
        later_names = [name for item in fixes[index + 1 :] for name in item.tensor_names]
        # An earlier fix may have replaced this one's op. The next comparison then finds it again.
        with contextlib.suppress(GraphlabError):
            stages.append(run_stage(model, [fix.keep_tensors(later_names)]))
            model = stages[-1].end
    return stages
