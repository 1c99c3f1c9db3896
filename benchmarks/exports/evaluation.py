"""Runs gl.diff on a case, and scores its result against the label."""

import time
from dataclasses import dataclass

import graphlab as gl
from exports.cache import ExportedFiles, suppress_warnings
from exports.case import CaseDefinition

INPUT_MODES = ("given", "generated")
UNDECIDED_STATUSES = ("error", "inconclusive")


@dataclass(frozen=True)
class DiffResult:
    definition: CaseDefinition
    input_mode: str
    is_ok: bool
    # diff.status, or "error" if gl.diff raised.
    status: str
    # The summary of the diff, or the exception.
    message: str
    seconds: float

    @property
    def is_wrong(self) -> bool:
        """Whether a broken case passed, or a correct one was rejected."""
        return self.is_ok == self.definition.is_broken

    @property
    def is_undecided(self) -> bool:
        return self.status in UNDECIDED_STATUSES


def run_diff(definition: CaseDefinition, files: ExportedFiles, input_mode: str) -> DiffResult:
    # A new module for each diff, because a call can change its state.
    case = definition.build_case()
    reference = case.module if files.reference_path is None else files.reference_path
    inputs = case.example if input_mode == "given" else None
    start = time.perf_counter()
    try:
        with suppress_warnings():
            diff = gl.diff(files.model_path, reference, inputs)
    except Exception as error:
        # Any exception is a result to report, and must not hide the remaining cases.
        message = f"{type(error).__name__}: {error}"
        return DiffResult(
            definition, input_mode, False, "error", message, time.perf_counter() - start
        )
    seconds = time.perf_counter() - start
    status = diff.status
    return DiffResult(definition, input_mode, diff.ok, status, str(diff), seconds)
