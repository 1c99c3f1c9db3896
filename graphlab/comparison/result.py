"""The result of `gl.diff`."""

import math
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from graphlab import plots
from graphlab.comparison.baseline import write_baseline
from graphlab.comparison.causes import Recheck, load_cause_finder
from graphlab.comparison.decode_metrics import DecodeStepMetrics, describe_decode_steps
from graphlab.comparison.fault import Fault
from graphlab.comparison.findings import Finding, group_faults
from graphlab.comparison.output_comparison import OutputMetrics
from graphlab.comparison.regressions import find_regressions
from graphlab.comparison.result_json import OUTPUT_COLUMNS, serialize_diff
from graphlab.comparison.sample_results import SampleResult, Score, build_sample_table
from graphlab.comparison.tolerances import (
    DEFAULT_OUTPUT_TOLERANCE,
    INCONCLUSIVE,
    LOSSY,
    MATCH,
    MISMATCH,
    SEVERITY,
    SKIPPED,
)
from graphlab.display import format_count, render_html_summary
from graphlab.errors import GraphlabError
from graphlab.model.sources import FilePath
from graphlab.system.paths import expand_path

if TYPE_CHECKING:
    import pandas as pd
    from plotly.graph_objects import Figure

    from graphlab.comparison.diff_sources import DiffSources
    from graphlab.root_causes.repair import FixHistory

MAX_LISTED_FAULTS = 10
"""A summary with more would not fit on a screen."""

_REPORT_WRITER = "graphlab.ui.report:write_report"
"""It draws with the Explorer, which is in a higher layer and slow to import."""


class TensorRow(NamedTuple):
    """A row of `Diff.table`. The columns with a default are those of quantized models."""

    tensor: str
    op: str
    op_type: str
    status: str
    reference: str | None
    evidence: str | None
    max_abs: float
    mean_abs: float
    rel_l2: float
    cosine: float
    sqnr_db: float
    worst_index: tuple[int, ...] | None
    tolerance: float
    total_rel_l2: float
    weight_sqnr_db: float = math.nan
    clipped: float = math.nan
    range_used: float = math.nan
    scale: float = math.nan
    zero_point: float = math.nan


class CaseResult(NamedTuple):
    """A row of `Diff.test_cases`."""

    variation: str
    status: str
    rel_l2: float
    reason: str | None
    is_variant: bool
    error: GraphlabError | None = None
    """The exception with which a side rejected the inputs of a skipped test case."""


@dataclass(repr=False, eq=False)
class Diff:
    """The status, the errors and the faults of a model against a reference."""

    model_name: str
    reference_name: str
    output_tolerance: float = DEFAULT_OUTPUT_TOLERANCE
    cases: list[CaseResult] = field(default_factory=list)
    outputs: dict[tuple[str | None, str | None], tuple[OutputMetrics, bool]] = field(
        default_factory=dict
    )
    """The worst result of each pair of outputs, and whether a variant gave it."""
    faults: list[Fault] = field(default_factory=list)
    """One for each independent fault, in execution order."""
    rows: dict[str, TensorRow] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    inconclusive_reason: str | None = None
    """Why outputs that agree still prove nothing."""
    samples: int = 0
    """How many inputs were compared, without their variants."""
    prediction_count: int = 0
    matching_prediction_count: int = 0
    decode_steps: list[DecodeStepMetrics] = field(default_factory=list)
    """Those of the first inputs."""
    score: Score | None = None
    """The mean score of both sides on `samples=`, with confidence intervals."""
    sample_results: list[SampleResult] = field(default_factory=list)
    checks_output_error: bool = True
    """False if the score alone decides whether a lossy result is ok."""
    range_faults: list[Fault] = field(default_factory=list)
    """Those of `faults` that only say which quantization ranges cause too large a loss."""
    input_digest: str | None = None
    """Identifies the inputs and the labels. None if the inputs were generated."""
    sources: "DiffSources | None" = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"sources": None}  # a live module or an iterator may not be pickled

    @property
    def status(self) -> str:
        """One of "match", "lossy", "mismatch" and "inconclusive", by the end-to-end outputs."""
        statuses = (case.status for case in self.cases)
        worst_status = max(statuses, key=SEVERITY.__getitem__, default=SKIPPED)
        if worst_status == MISMATCH:
            return MISMATCH
        if self.inconclusive_reason or worst_status == SKIPPED:
            return INCONCLUSIVE
        return worst_status

    @property
    def reason(self) -> str | None:
        """Why the result is not ok, or None if it is."""
        if self.ok:
            return None
        status = self.status
        if status == LOSSY:
            return self._describe_excessive_loss()
        for case in self.cases:
            if case.status == status:
                return f"with {case.variation}, {case.reason}" if case.is_variant else case.reason
        if self.inconclusive_reason:
            return self.inconclusive_reason
        return self.cases[0].reason if self.cases else None

    @property
    def ok(self) -> bool:
        """True for a match, and for a lossy result within `max_drop` or `output_tolerance`."""
        if self.status == LOSSY:
            return self._describe_excessive_loss() is None
        return self.status == MATCH

    @property
    def output_error(self) -> float:
        """The relative L2 error of the worst output."""
        worst_output = self._find_worst_output()
        return math.nan if worst_output is None else worst_output.rel_l2

    @property
    def findings(self) -> list[Finding]:
        """`faults`, grouped where they are one mistake in several locations."""
        return group_faults(self.faults)

    @property
    def uncompared(self) -> list[str]:
        """The names of the model's outputs that the reference lacks."""
        return [
            name
            for name, reference_name in self.outputs
            if name is not None and reference_name is None
        ]

    @property
    def output_metrics(self) -> "pd.DataFrame":
        """A row per output, from its worst test case. A missing one has the reference's name."""
        import pandas as pd

        rows = [
            row._replace(output=row.output or row.reference_output) for row in self._output_rows
        ]
        table = pd.DataFrame(rows, columns=list(OutputMetrics._fields))
        return table[list(OUTPUT_COLUMNS)].set_index("output")

    @property
    def test_cases(self) -> "pd.DataFrame":
        """A row per set of inputs: what it varies, its status, its worst error and the reason."""
        import pandas as pd

        table = pd.DataFrame(self.cases, columns=list(CaseResult._fields))
        return table.drop(columns=["is_variant", "error"]).fillna({"reason": ""})

    @property
    def sample_metrics(self) -> "pd.DataFrame":
        """A row per sample: each side's prediction and score, and the worst output's error."""
        return build_sample_table(self.sample_results)

    @property
    def decode_step_metrics(self) -> "pd.DataFrame":
        """A row per decode step: its status, errors, KL divergence and each side's token."""
        import pandas as pd

        table = pd.DataFrame(self.decode_steps, columns=list(DecodeStepMetrics._fields))
        optional_columns = DecodeStepMetrics._field_defaults
        empty_columns = [column for column in optional_columns if table[column].isna().all()]
        return table.drop(columns=empty_columns).set_index("step")

    @property
    def first_token_mismatch_index(self) -> int | None:
        """The first decode step, from 0, at which the sides choose other tokens. None if none."""
        steps = (row.step for row in self.decode_steps if row.token != row.reference_token)
        return next(steps, None)

    @property
    def agreement(self) -> float | None:
        """The fraction of equal decisions in the first output: the argmax, or the side of 0.5."""
        if not self.prediction_count:
            return None
        return self.matching_prediction_count / self.prediction_count

    @property
    def table(self) -> "pd.DataFrame":
        """A row per computed tensor. `rel_l2` is its op's own error; `total_rel_l2` accumulates."""
        import pandas as pd

        table = pd.DataFrame(list(self.rows.values()), columns=list(TensorRow._fields))
        table = table.set_index("tensor")
        with np.errstate(divide="ignore"):
            total_sqnr_db = -20 * np.log10(table["total_rel_l2"].astype(float))
        column_index = list(table.columns).index("total_rel_l2") + 1
        table.insert(column_index, "total_sqnr_db", total_sqnr_db)
        optional_columns = TensorRow._field_defaults
        empty_columns = [column for column in optional_columns if table[column].isna().all()]
        return table.drop(columns=empty_columns)

    @property
    def title(self) -> str:
        """The first line of the summary."""
        return f"{self.headline} · {self.subtitle}"

    @property
    def headline(self) -> str:
        """The status, and the score if that decides, or else the error of the worst output."""
        if self.score and self.status == LOSSY and not self.checks_output_error:
            return f"{self.status}: {self.score.describe_values()}"
        worst_output = self._find_worst_output()
        if worst_output is None:
            return self.status
        headline = f"{self.status}: output error {worst_output.rel_l2:.2g}"
        if len(self.outputs) > 1:
            headline += f" in {worst_output.output or worst_output.reference_output!r}"
        return headline

    @property
    def subtitle(self) -> str:
        """The names of the two sides, and the count of faults."""
        subtitle = f"{self.model_name} against {self.reference_name}"
        if self.faults:
            subtitle += f" · {format_count(len(self.faults), 'fault')}"
        return subtitle

    def plot(self) -> "Figure":
        """Plot the error of each tensor, in execution order.

        Returns:
            A Plotly figure of the columns of `table`.
        """
        return plots.plot_errors(self.table, f"{self.model_name} against {self.reference_name}")

    def assert_ok(self, baseline: FilePath | None = None) -> None:
        """Check the result, as in a test.

        Args:
            baseline: A file from `save_baseline`. Only a new fault or a worse score then fails.

        Raises:
            AssertionError: `ok` is False, or the result is worse than `baseline`, or that is for
                other samples or another metric. The message has the summary.
            GraphlabError: `baseline` cannot be read.
        """
        __tracebackhide__ = True  # pytest then points at the caller
        if baseline is None:
            if not self.ok:
                raise AssertionError(repr(self))
        elif regressions := find_regressions(self, expand_path(baseline)):
            lines = [f"Worse than the baseline {baseline}:", *regressions, "", repr(self)]
            raise AssertionError("\n".join(lines))

    def apply_fixes(self, faults: Iterable[Fault] | None = None) -> "FixHistory":
        """Apply each `fault.fix` to a copy of the model.

        Args:
            faults: The faults to fix. By default all, and any that only show once those are gone.

        Returns:
            A history that is verified against the reference, and lists its `remaining_faults`.

        Raises:
            GraphlabError: The model is no graph that can be edited, as a live module is not.
        """
        sources = self.sources
        if sources is None or not sources.binding.model.is_editable:
            raise GraphlabError(
                f"{self.model_name} cannot be edited through this diff, as it is a live module, "
                "an optimised graph or a copy from another process. Make each fault.remedy at its "
                "fault.source, or compare gl.load(model, inputs) with the reference."
            )
        model, _ = sources.binding.model.trace_graph(sources.feeds)
        return load_cause_finder().apply_fixes(self, Recheck(model, sources.compare_model), faults)

    def save_baseline(self, path: FilePath) -> None:
        """Store this result as accepted, with its faults and its score, for `assert_ok`.

        Args:
            path: The .json file to write.

        Raises:
            GraphlabError: The result is inconclusive, or the file cannot be written.
        """
        write_baseline(self, expand_path(path))

    def save_report(self, path: FilePath) -> None:
        """Write one page that works offline. It times both sides, and holds no weights.

        Args:
            path: The .html file to write.

        Raises:
            GraphlabError: The file cannot be written.
        """
        pkgutil.resolve_name(_REPORT_WRITER)(self, expand_path(path))

    def to_dict(self) -> dict[str, Any]:
        """Convert the summary to values that JSON can hold.

        Returns:
            The status, outputs, faults, test cases and notes. A non-finite error is None.
        """
        return serialize_diff(self)

    def describe_result(self) -> list[str]:
        """Return the lines of the summary between the title and the faults."""
        reason = self.reason
        lines = [reason[0].upper() + reason[1:]] if reason else []
        if self.score:
            lines += self.score.describe_lines()
        return lines + self.notes

    def describe_coverage(self) -> list[str]:
        """Return the lines of the summary that state how much was compared."""
        skipped_count = sum(case.status == SKIPPED for case in self.cases)
        line = f"{format_count(len(self.cases) - skipped_count, 'test case')} compared"
        if skipped_count:
            line += f", {skipped_count:,} skipped"
        if self.rows:
            errors = [row.rel_l2 for row in self.rows.values() if row.status == "ok"]
            line += (
                f"; {len(errors):,} of {format_count(len(self.rows), 'tensor')} agree op by op, "
                f"within {max(errors, default=0):.2g}"
            )
        lines = [line]
        if self.decode_steps:
            lines.append(describe_decode_steps(self.decode_steps))
        if self.samples > 1 and self.agreement is not None:
            lines.append(
                f"Worst cases of {self.samples:,} samples; {self.agreement:.1%} of decisions agree"
            )
        return lines

    @property
    def _output_rows(self) -> list[OutputMetrics]:
        return [row for row, _ in self.outputs.values()]

    def _describe_excessive_loss(self) -> str | None:
        score = self.score
        if score and not score.is_within_budget:
            drop = score.format_drop(score.drop.value)
            return f"the score drops by {drop}, which exceeds max_drop={score.max_drop:g}"
        if not self.checks_output_error or self.output_error <= self.output_tolerance:
            return None
        return (
            f"the error of {self.output_error:.2g} exceeds "
            f"output_tolerance={self.output_tolerance:g}"
        )

    def _find_worst_output(self) -> OutputMetrics | None:
        compared_rows = [
            row for row in self._output_rows if row.status != SKIPPED and not math.isnan(row.rel_l2)
        ]
        return max(compared_rows, key=lambda row: (SEVERITY[row.status], row.rel_l2), default=None)

    def _describe_faults(self) -> list[str]:
        variant_names = {case.variation for case in self.cases if case.is_variant}
        lines = []
        findings = self.findings
        for position, finding in enumerate(findings[:MAX_LISTED_FAULTS], start=1):
            line = f"{position}. {finding!r}"
            fault = finding.faults[0]
            if fault.test_case in variant_names:
                line += f". Seen with {fault.test_case}"
            lines.append(line)
        if len(findings) > MAX_LISTED_FAULTS:
            lines.append(f"… and {len(findings) - MAX_LISTED_FAULTS} more in .findings")
        if fixable_count := sum(fault.fix is not None for fault in self.faults):
            lines.append(f".apply_fixes() has a fix for {format_count(fixable_count, 'fault')}")
        return lines

    def __repr__(self) -> str:
        lines = [self.title]
        lines += self.describe_result()
        lines += self._describe_faults()
        lines += self.describe_coverage()
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        title, *lines = repr(self).splitlines()
        return render_html_summary(title, lines, self.output_metrics.drop(columns="reason"))
