"""`gl.check`, and the `Report` that it returns."""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING

from graphlab.compatibility.checker import find_checker
from graphlab.compatibility.driver import CheckDriver
from graphlab.compatibility.findings import Finding, Fix
from graphlab.compatibility.targets import Target, TargetSpec, resolve_target
from graphlab.display import format_count, render_html_summary
from graphlab.errors import UnsupportedConversionError
from graphlab.execution import load
from graphlab.model import Model
from graphlab.model.sources import Inputs, ModelSource
from graphlab.rewriting.conversion import convert
from graphlab.rewriting.history import History
from graphlab.rewriting.provenance import map_ops_to_original

if TYPE_CHECKING:
    import pandas as pd


def check(
    model: ModelSource, target: TargetSpec | None = None, *, inputs: Inputs | None = None
) -> Report:
    """Find what prevents a model from converting to a target, and the rewrites that fix it.

    If the model's format has no checks, it is converted to one that has. The findings still name
    the model's own ops.

    Args:
        model: Anything that `gl.load` opens.
        target: A target's name, a list of op types, a `Target` or a dict of its fields. Without
            one, the report lists what is invalid, and as advice what many compilers reject.
        inputs: Example inputs, for tracing a module and for fixing dynamic shapes.

    Returns:
        A report whose findings are sorted with root causes first.

    Raises:
        GraphlabError: `target` is unknown, or the model cannot be loaded or is converted already.
    """
    source = load(model, inputs)
    resolved_target = resolve_target(target)
    checker = find_checker(source)
    if resolved_target is not None and resolved_target.analyze_model is not None:
        analysis = resolved_target.analyze_model(source)
        return Report(
            source, resolved_target, analysis.findings, analysis.coverage, analysis.summary
        )
    try:
        conversion = convert(source, checker.format_key, verify=False)
    except UnsupportedConversionError as error:
        op_names = [name for name in source.nodes if name in error.op_names]
        finding = Finding("unsupported-op", "parse", op_names, str(error))
        return Report(source, resolved_target, [finding])
    findings = CheckDriver(checker, conversion.model, resolved_target).collect_findings()
    return Report(source, resolved_target, _map_findings_to_original(findings, conversion))


def _map_findings_to_original(findings: list[Finding], conversion: History) -> list[Finding]:
    """Replace each op of the converted model by its primary source."""
    if not conversion.stages:
        return findings
    sources_by_op = map_ops_to_original(conversion.original, conversion.stages)
    mapped_findings = []
    for finding in findings:
        source_ops = [sources_by_op[op][0] for op in finding.ops if op in sources_by_op]
        mapped_findings.append(dataclasses.replace(finding, ops=list(dict.fromkeys(source_ops))))
    return mapped_findings


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """The result of `gl.check`."""

    model: Model
    target: Target | None
    findings: list[Finding]
    """Root causes first."""
    coverage: "pd.DataFrame | None" = None
    """Where each op runs and how long it takes there, if the target's own check reports that."""
    summary: str = ""
    """What the target's own check puts in `title`, instead of the count of failures."""

    @property
    def ok(self) -> bool:
        """Whether nothing would fail. There may still be advice."""
        return not any(finding.stage for finding in self.findings)

    def fix(self, verify: bool = True, *, optional: bool = False) -> History:
        """Apply the first fix and check again, until none is left.

        Args:
            verify: Whether to compare the outputs after each fix with the original's.
            optional: Whether to apply a fix that gives something up, such as dynamic sizes, even
                if its finding is only advice.

        Returns:
            One history of the conversion, if there is one, and all fixes.

        Raises:
            GraphlabError: The model cannot be converted, or verification finds a mismatch.
        """
        history = convert(self.model, find_checker(self.model).format_key, verify=verify)
        report = self
        # The driver's fixes form no cycle, but a target's own check may offer any fix.
        visited_reports = set()
        while (next_fix := report._find_next_fix(optional)) and repr(report) not in visited_reports:
            visited_reports.add(repr(report))
            history.apply(list(next_fix))
            report = check(history.model, self.target)
        return history

    def _find_next_fix(self, optional: bool) -> Fix | None:
        for finding in self.findings:
            if finding.fix and (finding.stage or optional or not finding.fix.is_optional):
                return finding.fix
        return None

    @property
    def table(self) -> "pd.DataFrame":
        """A row per finding."""
        import pandas as pd

        rows = []
        for finding in self.findings:
            fix_label = finding.fix.label if finding.fix else None
            rows.append((finding.code, finding.stage, finding.ops, finding.message, fix_label))
        return pd.DataFrame(rows, columns=["code", "stage", "ops", "message", "fix"])

    @property
    def title(self) -> str:
        """The model, the target and the result, in one line."""
        subject = f"{self.model.name} for {self.target}" if self.target else self.model.name
        if self.summary:
            return f"{subject}: {self.summary}"
        failure_count = sum(finding.stage is not None for finding in self.findings)
        if not failure_count:
            return f"{subject}: no obstacle found"
        return f"{subject}: {format_count(failure_count, 'obstacle')}"

    def _format_findings(self) -> list[str]:
        return [f"{index}. {finding}" for index, finding in enumerate(self.findings, 1)]

    def __repr__(self) -> str:
        return "\n".join([self.title, *self._format_findings()])

    def _repr_html_(self) -> str:
        return render_html_summary(self.title, self._format_findings())
