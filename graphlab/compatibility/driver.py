"""Run a format's checks, and try the fixes that they propose."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from graphlab.compatibility.checker import Check, CheckContext, Checker, FindingsWithFixes
from graphlab.compatibility.findings import Finding, Fix
from graphlab.compatibility.targets import Target
from graphlab.display import iterate_with_progress
from graphlab.model import Model
from graphlab.model.graph import pause_gc

type FindingsByCheck = list[Iterable[tuple[Finding, Iterable[Fix]]]]


class _Summary(NamedTuple):
    """What decides whether a fix has helped."""

    op_counts: dict[tuple[str, str], int]
    """The number of ops in each finding, by its code and subject."""
    severity: tuple[int, ...]
    """The number of failures of each check, and then the number of its pieces of advice.

    Every fix must lower it in lexicographic order, so no sequence of fixes is a cycle. A fix may
    thus uncover a problem of a later check, but never bring back a root cause.
    """


class CheckDriver:
    """Offers a fix only if, once applied, it removes its finding and lowers the severity."""

    def __init__(self, checker: Checker, model: Model, target: Target | None) -> None:
        self._checker = checker
        self._context = checker.context_class(model, target)
        self._summary_by_fix: dict[Fix, _Summary | None] = {}
        self._first_code_by_fix: dict[Fix, str] = {}
        self._required_fixes: list[Fix] = []
        """The fixes of earlier failures, which are tried first since they are applied anyway."""

    def collect_findings(self) -> list[Finding]:
        """The findings of all checks, root causes first."""
        checks = self._checker.checks
        findings: list[Finding] = []
        with pause_gc():
            results = _run_checks(checks, self._context)
            summary = _summarize_results(checks, results)
            checks_with_results = list(zip(checks, results, strict=False))
            for check, result in iterate_with_progress(checks_with_results, "Trying fixes"):
                if check.is_optimization:
                    findings += self._select_optimization(result, summary)
                    continue
                if not check.has_fixes:  # it is not run again, so no fix is shown to resolve it
                    findings += [finding for finding, _ in result]
                    continue
                new_findings = [self._attach_fix(*item, summary) for item in result]
                findings += sorted(new_findings, key=lambda finding: finding.follows is not None)
        return findings

    def _attach_fix(
        self, finding: Finding, candidate_fixes: Iterable[Fix], summary: _Summary
    ) -> Finding:
        """Attach the first fix that resolves `finding`, or else mention one that reduces it."""
        key = (finding.code, finding.subject)
        partial_fix_note = ""
        for fix in itertools.chain(self._required_fixes, candidate_fixes):
            fixed_summary = self._summarize_fixed_model(fix)
            if fixed_summary is None:
                continue
            remaining_count = fixed_summary.op_counts.get(key)
            if remaining_count is None and fixed_summary.severity < summary.severity:
                if finding.stage and fix not in self._required_fixes:
                    self._required_fixes.append(fix)
                first_code = self._first_code_by_fix.setdefault(fix, finding.code)
                follows = None if first_code == finding.code else first_code
                return dataclasses.replace(finding, fix=fix, follows=follows)
            if remaining_count and remaining_count < len(finding.ops) and not partial_fix_note:
                partial_fix_note = f" Of these, {fix} leaves {remaining_count:,}."
        return dataclasses.replace(finding, message=finding.message + partial_fix_note)

    def _select_optimization(
        self, alternatives: Iterable[tuple[Finding, Iterable[Fix]]], summary: _Summary
    ) -> list[Finding]:
        """The first alternative whose fix leaves the model no worse for the target, if any."""
        for finding, candidate_fixes in alternatives:
            for fix in candidate_fixes:
                fixed_summary = self._summarize_fixed_model(fix)
                if fixed_summary is not None and fixed_summary.severity <= summary.severity:
                    return [dataclasses.replace(finding, fix=fix)]
        return []

    def _summarize_fixed_model(self, fix: Fix) -> _Summary | None:
        """Check the model again after `fix`. Returns None if `fix` fails or changes nothing."""
        if fix not in self._summary_by_fix:
            summary = None
            history = self._context.try_fix(fix)
            if history is not None and history.steps:
                context = self._checker.context_class(history.model, self._context.target)
                checks = list(filter(_counts_toward_severity, self._checker.checks))
                summary = _summarize_results(checks, _run_checks(checks, context))
            self._summary_by_fix[fix] = summary
        return self._summary_by_fix[fix]


def _counts_toward_severity(check: Check[CheckContext]) -> bool:
    return check.has_fixes and not check.is_optimization


def _run_checks(checks: Sequence[Check[CheckContext]], context: CheckContext) -> FindingsByCheck:
    results: FindingsByCheck = []
    for check in iterate_with_progress(checks, "Checking"):
        result = _run_check(check, context)
        # An optimization's later alternatives are computed only if the earlier ones do harm.
        results.append(result if check.is_optimization else list(result))
        if context.model.validation_errors:  # later checks need a valid graph
            break
    return results


def _summarize_results(checks: Sequence[Check[CheckContext]], results: FindingsByCheck) -> _Summary:
    op_counts = {}
    failure_counts = []
    advice_counts = []
    for check, result in zip(checks, results, strict=False):
        if not _counts_toward_severity(check):
            continue
        findings = [finding for finding, _ in result]
        op_counts.update({(item.code, item.subject): len(item.ops) for item in findings})
        failure_counts.append(sum(finding.stage is not None for finding in findings))
        advice_counts.append(len(findings) - failure_counts[-1])
    return _Summary(op_counts, (*failure_counts, *advice_counts))


def _run_check(check: Check[CheckContext], context: CheckContext) -> FindingsWithFixes:
    """A lowering simplifies the model first, so a failure that it gets past is only advice."""
    for finding, candidate_fixes in check.function(context):
        if finding.stage and not check.overrides_lowering and _is_lowered(finding, context):
            yield dataclasses.replace(finding, stage=None), candidate_fixes
        else:
            context.has_failure |= finding.stage is not None
            yield finding, candidate_fixes


def _is_lowered(finding: Finding, context: CheckContext) -> bool:
    """Whether the target's lowering accepts all ops of `finding`."""
    reasons = context.unsupported_reasons
    return reasons is not None and reasons.keys().isdisjoint(finding.ops)
