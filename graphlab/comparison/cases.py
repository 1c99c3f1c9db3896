"""A test case, what all test cases share, and the results of one while it runs."""

import math
from dataclasses import dataclass, field

from graphlab.comparison import localization, merging
from graphlab.comparison.binding import InputBinding
from graphlab.comparison.fault import Fault
from graphlab.comparison.localization import TensorMatching
from graphlab.comparison.output_comparison import OutputComparator, OutputComparison, OutputMetrics
from graphlab.comparison.output_pairing import Outputs
from graphlab.comparison.reference import DumpReference
from graphlab.comparison.result import CaseResult, Diff
from graphlab.comparison.subjects import Subject
from graphlab.comparison.tolerances import INCONCLUSIVE, LOSSY, MISMATCH, SEVERITY, SKIPPED
from graphlab.errors import GraphlabError
from graphlab.execution.inputs import Feeds


@dataclass
class ComparisonCase:
    name: str
    feeds: Feeds
    expected: Outputs | None
    """The reference's outputs. None for dumps, in which only tensor matching can find them."""
    sample: int = 0
    """The index in `samples=`."""
    is_variant: bool = False
    varied_dimensions: list[str] = field(default_factory=list)
    timeout_seconds: float | None = None
    should_match_tensors: bool = False
    """Whether to match every tensor even if the outputs match."""
    should_localize: bool = True
    is_repeated_matching: bool = False
    """Whether an earlier decode step has checked the weights, and measured the total errors."""

    @classmethod
    def from_sample(cls, index: int, feeds: Feeds, expected: Outputs | None) -> ComparisonCase:
        return cls(f"sample {index}", feeds, expected, sample=index)


@dataclass
class CaseContext:
    """What all test cases of one comparison share."""

    binding: InputBinding
    comparator: OutputComparator
    tolerance: float | None
    has_random_ops: bool
    ignores_extra_outputs: bool = False
    tolerates_clipping: bool = False
    """Whether the score judges a range that clips, so that it is no mismatch by itself."""
    explained_loss: float = 0.0
    """The largest loss so far in which tensor matching found no fault."""
    is_unstable: bool = False
    """Whether rounding alone moves an output so far that only op-by-op runs can be compared."""

    def compare_outputs(
        self, case: ComparisonCase, actual: Outputs, *, is_baseline: bool = True
    ) -> OutputComparison:
        """Compare `actual` with `case.expected`, which is from a first call if `is_baseline`."""
        assert case.expected is not None
        reference = self.binding.reference
        if isinstance(reference, DumpReference):
            noise_source = self.binding.model  # dumps cannot run
            is_baseline = False
        else:
            noise_source = reference
            is_baseline = is_baseline and reference.is_eager
        return OutputComparison(
            self.comparator,
            case.name,
            case.feeds,
            actual,
            case.expected,
            run_reference=noise_source.run_eagerly,
            is_variant=case.is_variant,
            is_baseline=is_baseline,
        )

    def make_diff(
        self,
        case: ComparisonCase,
        rows: list[OutputMetrics],
        status: str = SKIPPED,
        reason: str | None = None,
    ) -> Diff:
        """Return the result of `case`, whose status is the worst of `status` and of `rows`."""
        if case.is_variant:
            rows = [row._replace(status=_to_variant_status(row.status)) for row in rows]
            status = _to_variant_status(status)
        error = math.nan
        if rows:
            worst_row = max(rows, key=merging.rank_output)
            error = worst_row.rel_l2
            if reason is None or SEVERITY[worst_row.status] > SEVERITY[status]:
                status = worst_row.status
                reason = worst_row.reason
        return Diff(
            self.binding.model.name,
            self.binding.reference.name,
            self.comparator.output_tolerance,
            cases=[CaseResult(case.name, status, error, reason, case.is_variant)],
            outputs={(row.output, row.reference_output): (row, case.is_variant) for row in rows},
        )

    def make_skipped_diff(self, case: ComparisonCase, error: GraphlabError) -> Diff:
        """Return the result of a `case` whose inputs a side rejected with `error`."""
        _release_tracebacks(error)
        diff = self.make_diff(case, [], SKIPPED, str(error))
        diff.cases[0] = diff.cases[0]._replace(error=error)
        return diff


@dataclass
class CaseState:
    """The results of one test case so far."""

    context: CaseContext
    case: ComparisonCase
    rows: list[OutputMetrics] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    status: str = SKIPPED
    reason: str | None = None
    """With `status`, a result that no single output shows."""
    inconclusive_reason: str | None = None
    """Why outputs that agree still prove nothing."""
    matching: TensorMatching | None = None
    """None until `match_tensors` is called."""
    comparison: OutputComparison | None = None
    """The outputs that decided the status. None if the model failed."""

    @property
    def model(self) -> Subject:
        return self.context.binding.model

    @property
    def reference(self) -> Subject | DumpReference:
        return self.context.binding.reference

    @property
    def is_mismatch(self) -> bool:
        return self.status == MISMATCH or any(row.status == MISMATCH for row in self.rows)

    @property
    def loss(self) -> float:
        """The largest relative L2 error of a lossy output."""
        return max((row.rel_l2 for row in self.rows if row.status == LOSSY), default=0)

    def set_status(self, status: str, reason: str) -> None:
        self.status = status
        self.reason = reason

    def match_tensors(self) -> TensorMatching:
        """Match the tensors op by op. The result is cached in `matching`."""
        if self.matching is None:
            self.matching = localization.match_tensors(
                self.model,
                self.reference,
                self.case.feeds,
                self.context.tolerance,
                is_repeated=self.case.is_repeated_matching,
            )
            if self.context.tolerates_clipping:
                faults = self.matching.faults
                self.matching.faults = [fault for fault in faults if not fault.is_clipping]
        return self.matching

    def compare_eager_outputs(self) -> OutputComparison:
        """Run the model op by op, and compare its outputs with the expected ones."""
        return self.context.compare_outputs(self.case, self.model.run_eagerly(self.case.feeds))


def _release_tracebacks(error: BaseException | None) -> None:
    """Drop the frames of `error` and its context, which hold the tensors of the failed run."""
    while error is not None:
        error.__traceback__ = None
        error = error.__context__


def _to_variant_status(status: str) -> str:
    """Inputs that the user did not choose cannot make the comparison inconclusive."""
    return SKIPPED if status == INCONCLUSIVE else status
