"""The record of a run that compared a changed model with its original."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from graphlab.comparison import Diff, Fault
from graphlab.comparison.comparison import Comparison, ComparisonOptions
from graphlab.comparison.subjects import GraphSubject
from graphlab.comparison.tolerances import LOSSY, MISMATCH, SKIPPED
from graphlab.display import format_count, render_html_summary
from graphlab.errors import FailureCause, GraphlabError, get_failure_cause
from graphlab.execution.input_search import run_on_generated_inputs
from graphlab.model import Model
from graphlab.model.sources import Inputs, ModelSource
from graphlab.system.atomic_files import WriteError

if TYPE_CHECKING:
    import pandas as pd

MAX_LOSSY_OUTPUT_ERROR = 0.05
"""Above this relative error, a result with no faulty op is still too imprecise to be verified."""

VERIFICATION_OPTIONS = ComparisonOptions(
    output_tolerance=MAX_LOSSY_OUTPUT_ERROR, should_match_tensors=False, ignores_extra_outputs=True
)


@dataclass(frozen=True, repr=False, eq=False)
class Verification:
    """What was run, on which inputs, and how far its outputs were from the original's."""

    reference: str
    """The name of what the result was compared with."""
    artifact: str
    """What ran: the path of a saved file, or a description of a model in memory."""
    diff: Diff | None = None
    """None if nothing could be compared."""
    inputs: Mapping[str, Any] | None = None
    """The first inputs. The other test cases are variants of them."""
    skip_reason: str | None = None
    """Why no run could verify the result."""
    failure_message: str | None = None
    """The error of a result that does not run although its original does."""
    failure_cause: FailureCause | None = None
    reference_role: str = "the original"

    @property
    def verified(self) -> bool:
        """Whether a run showed that the outputs match."""
        return self.reason is None

    @property
    def reason(self) -> str | None:
        """Why the result is not verified, or None if it is."""
        if self.skip_reason or self.diff is None:
            return self.skip_reason or self.failure_message
        if self.diff.status == MISMATCH and self.diff.faults:
            fault = self.diff.faults[0]
            return ". ".join([f"{fault!r}, with {fault.test_case}", *self.diff.notes])
        if self.diff.status == LOSSY and not self.diff.ok:
            return (
                f"no op is at fault, but the loss of precision moves an output by {self.error:.0%}"
            )
        if not self.diff.ok:
            return self.diff.reason or f"the comparison is {self.diff.status}"
        return None

    @property
    def is_wrong(self) -> bool:
        """Whether the run showed a fault. An inconclusive run is neither wrong nor verified."""
        if self.failure_message is not None:
            return True
        return self.diff is not None and self.diff.status == MISMATCH

    @property
    def faults(self) -> list[Fault]:
        """The faults of `diff`."""
        return [] if self.diff is None else self.diff.faults

    @property
    def error(self) -> float:
        """The relative L2 error of the worst output, or NaN if nothing was compared."""
        return math.nan if self.diff is None else self.diff.output_error

    @property
    def test_cases(self) -> "pd.DataFrame | None":
        """A row for each variant of the inputs, or None if nothing was compared."""
        return None if self.diff is None else self.diff.test_cases

    def __repr__(self) -> str:
        if self.diff is None or not self.verified:
            return f"Unverified: {self.reason}"
        case_count = sum(case.status != SKIPPED for case in self.diff.cases)
        return (
            f"Verified against {self.reference_role}: {self.diff.status}, "
            f"output error {self.error:.2g}, in {format_count(case_count, 'test case')}"
        )

    def _repr_html_(self) -> str:
        lines = [f"{self.artifact} against {self.reference}"]
        return render_html_summary(repr(self), lines, self.test_cases)


def create_empty_verification(result: Model, reference: ModelSource) -> Verification:
    """A record that names both sides. The caller adds a diff, or the reason for having none."""
    reference_name = getattr(reference, "name", type(reference).__name__)
    return Verification(reference_name, f"the {result.format.name} model in memory")


def verify_model(
    result: Model, reference: ModelSource, inputs: Inputs | None = None, *, vary_inputs: bool = True
) -> Verification:
    """Run `result` as it will be deployed, and compare its outputs with those of `reference`."""
    verification = create_empty_verification(result, reference)
    options = dataclasses.replace(VERIFICATION_OPTIONS, vary_inputs=vary_inputs)
    if isinstance(reference, Model) and not result.format.has_batch_axis:
        # A tracer may assume a batch of two or more, and `result` takes only one sample.
        reference = dataclasses.replace(reference, enforces_guards=False)
    comparison = Comparison.from_sources(result, reference, inputs, None, options)
    try:
        diff = comparison.run_cases()
        if not diff.ok:
            diff = _compare_both_deployed(comparison) or diff
    except WriteError:
        raise
    except GraphlabError as error:
        if comparison.has_first_inputs:
            return dataclasses.replace(
                verification,
                failure_message=str(error).rstrip("."),
                failure_cause=get_failure_cause(error),
            )
        return dataclasses.replace(verification, skip_reason=f"the original does not run. {error}")
    verification = dataclasses.replace(verification, diff=diff, inputs=comparison.feeds)
    if diff.ok and _has_left_recorded_path(diff):
        skip_reason = (
            "the original is one recorded path through Python code, and other inputs take another"
        )
        return dataclasses.replace(verification, skip_reason=skip_reason)
    return verification


def _has_left_recorded_path(diff: Diff) -> bool:
    return any(get_failure_cause(case.error) is FailureCause.RECORDED_PATH for case in diff.cases)


def _compare_both_deployed(comparison: Comparison) -> Diff | None:
    """A runtime's optimizer may be wrong for both models alike, which is no fault of the change."""
    reference = comparison.binding.reference
    if not isinstance(reference, GraphSubject) or reference.is_deployed:
        return None
    if not comparison.has_deployment_fault:
        return None
    deployed_reference = GraphSubject(reference.model, is_deployed=True)
    binding = dataclasses.replace(comparison.binding, reference=deployed_reference)
    try:
        diff = Comparison(binding, comparison.options).run_cases()
    except GraphlabError:
        return None
    return diff if diff.ok else None


def check_model_runs(result: Model, original: Model) -> Verification:
    """For passes that change the results: the record `is_wrong` if only `original` runs."""
    verification = create_empty_verification(result, original)
    try:
        _run_deployed_model(result)
    except WriteError:
        raise
    except GraphlabError as error:
        if _is_runnable(original):
            return dataclasses.replace(
                verification,
                failure_message=str(error).rstrip("."),
                failure_cause=get_failure_cause(error),
            )
    return verification


def _is_runnable(model: Model) -> bool:
    try:
        _run_deployed_model(model)
    except GraphlabError:
        return False
    return True


def _run_deployed_model(model: Model) -> None:
    with contextlib.closing(GraphSubject(model, is_deployed=True)) as subject:
        if model.example_inputs is None:
            run_on_generated_inputs(model, subject.compute_outputs)
        else:
            subject.compute_outputs(dict(model.example_inputs))
