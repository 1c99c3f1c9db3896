"""What the Passes and Doctor tabs show."""

import contextlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from graphlab.compatibility.checker import CHECKERS
from graphlab.compatibility.findings import Finding
from graphlab.compatibility.report import Report, check
from graphlab.errors import GraphlabError
from graphlab.model import Model
from graphlab.model.extensions import ExtensionPoint
from graphlab.model.format import FORMATS
from graphlab.rewriting.catalog import list_rules
from graphlab.rewriting.context import get_default_format
from graphlab.rewriting.driver import RewriteDriver
from graphlab.rewriting.history import History
from graphlab.rewriting.lowerings import find_conversion_targets
from graphlab.rewriting.pass_types import Rule, get_qualified_op_type
from graphlab.ui.graph_view import GraphView
from graphlab.ui.graph_view_builder import build_graph_views

PASS_PRESETS = ExtensionPoint[Mapping[str, str]]("pass_presets", "list of preset passes")
"""For a format's key, the description of each pass that the Passes tab offers, by its name."""

_MAX_PREVIEW_LABEL_LENGTH = 16
# Beyond these, a check takes more than a few seconds.
_MAX_QUICK_OPS = 5000
_MAX_QUICK_PARAMETERS = 200_000_000


class RewriteViewModel:
    """Queries on one history and the model at its end. Slow results are cached."""

    def __init__(self, history: History) -> None:
        self._history = history
        self.tuning_summary: dict[str, Any] | None = None
        """Describes the search for a quantized model, if one led to this model."""
        self._reports_by_target: dict[str | None, Report] = {}

    def get_overview(self) -> dict[str, Any]:
        """The `history` of `Capabilities` in widgets/src/protocol.ts."""
        model_format = self._history.model.format
        presets = PASS_PRESETS.load(model_format.key) if model_format.key in PASS_PRESETS else {}
        rules = self._rules_by_name if model_format.key == get_default_format().key else {}
        return {
            "step_count": len(self._history.steps),
            "summary": self._summarize_history(),
            "conversions": _find_conversion_names(model_format.key),
            "presets": dict(presets),
            "rules": {name: rule.explanation for name, rule in rules.items()},
            "can_tune": bool(rules) and not self._history.model.quantization_table.qparams_by_value,
            "tuning": self.tuning_summary,
        }

    def find_matches(self, rule_name: str) -> list[str]:
        return self._driver.find_matching_ops(self._rules_by_name[rule_name])

    def get_match_failures(self, op_name: str) -> dict[str, str | None]:
        """For each rule that is tried on the op's type: why it declines, or None if it matches."""
        op_type = get_qualified_op_type(self._history.model.get_node(op_name))
        return {
            name: self._driver.get_match_failure_reason(rule, op_name)
            for name, rule in self._rules_by_name.items()
            if rule.matches_op_type(op_type)
        }

    def describe_step(self, step_index: int) -> dict[str, Any]:
        model_before, model_after = self._history.around(step_index)
        step = self._history.steps[step_index]
        return {
            "rule": step.rule,
            "explanation": step.source_pass.explanation if step.source_pass else "",
            "source": step.source_pass.source if step.source_pass else "",
            "removed": step.removed,
            "added": step.added,
            "before": _build_preview(model_before, "before"),
            "after": _build_preview(model_after, "after"),
        }

    def get_report(self, target: str | None) -> Report:
        if target not in self._reports_by_target:
            self._reports_by_target[target] = check(self._history.model, target)
        return self._reports_by_target[target]

    def get_findings(self, target: str | None) -> dict[str, Any]:
        report = self.get_report(target)
        findings = [_describe_finding(finding) for finding in report.findings]
        return {"ok": report.ok, "title": report.title, "findings": findings}

    def _summarize_history(self) -> dict[str, Any] | None:
        if not self._history.steps:
            return None
        verification = self._history.verification
        return {
            "title": self._history.describe_steps()[0],
            "verification": repr(verification),
            "is_verified": verification.verified,
        }

    def is_check_quick(self) -> bool:
        """Whether the overview may run `gl.check` unasked: it needs no conversion, and is small."""
        model = self._history.model
        if None in self._reports_by_target:
            return True
        if model.format.key not in CHECKERS:
            return False
        return len(model.nodes) <= _MAX_QUICK_OPS and model.parameters <= _MAX_QUICK_PARAMETERS

    @cached_property
    def _rules_by_name(self) -> dict[str, Rule]:
        return {rule.name: rule for rule in list_rules("simplify")}

    @cached_property
    def _driver(self) -> RewriteDriver:
        return RewriteDriver(self._history.model)


def _find_conversion_names(format_key: str) -> dict[str, str]:
    """The display name of each format that `format_key` converts to, by its key."""
    names_by_key = {}
    for target_key in find_conversion_targets(format_key):
        with contextlib.suppress(GraphlabError):  # a broken extension must not block the Explorer
            names_by_key[target_key] = FORMATS.load(target_key).name
    return names_by_key


def _describe_finding(finding: Finding) -> dict[str, Any]:
    return {
        "code": finding.code,
        "severity": finding.severity_label,
        "is_failure": finding.stage is not None,
        "message": finding.full_message,
        "ops": finding.ops,
        "fix": finding.fix.label if finding.fix else None,
    }


def _build_preview(model: Model | None, title: str) -> list[GraphView] | None:
    if model is None:
        return None
    views = build_graph_views(model, flat=True)
    main_view = views[0]
    # A long input or output name would shrink the entire preview.
    for item in range(main_view.op_count, main_view.root):
        label = main_view.label[item]
        if len(label) > _MAX_PREVIEW_LABEL_LENGTH:
            main_view.label[item] = "…" + label[-(_MAX_PREVIEW_LABEL_LENGTH - 1) :]
    main_view.label[main_view.root] = title
    return views
