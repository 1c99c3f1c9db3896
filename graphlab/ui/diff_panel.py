"""What the Diff tab shows."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

from graphlab.comparison import Diff
from graphlab.comparison.decode_metrics import DecodeStepMetrics
from graphlab.comparison.fault import Fault
from graphlab.comparison.output_comparison import OutputMetrics
from graphlab.comparison.tolerances import LOSSY, SEVERITY
from graphlab.display import iterate_with_progress
from graphlab.errors import GraphlabError
from graphlab.model import Model
from graphlab.model.extensions import ExtensionPoint
from graphlab.model.graph import get_output_values

LAYER_RANKERS = ExtensionPoint[Callable[[Model, Any], Any]]("layer_rankers", "layer ranker")
"""For a format's key, a function like `gl.sensitivity`."""

_MAX_MEASURED_FAULTS = 32
"""The output error of each costs one run of the reference."""


def summarize_diff(diff: Diff, model: Model, is_editable: bool) -> dict[str, Any]:
    """The `DiffSummary` of widgets/src/panels/diff.ts."""
    test_cases = [
        _describe_result(case.variation, case.status, case.rel_l2, case.reason)
        for case in sorted(diff.cases, key=lambda case: -SEVERITY[case.status])
    ]
    return {
        "ok": diff.ok,
        "status": diff.status,
        "headline": diff.headline,
        "subtitle": diff.subtitle,
        "lines": diff.describe_result(),
        **_describe_findings(diff, is_editable),
        "outputs": [_describe_output(row) for row, _ in diff.outputs.values()],
        "testCases": test_cases,
        "decodeSteps": [_describe_decode_step(row) for row in diff.decode_steps],
        "coverage": diff.describe_coverage(),
        "isLossy": diff.status == LOSSY or bool(model.quantization_table.qparams_by_value),
    }


def rank_layers(diff: Diff, model: Model, reference: object) -> dict[str, Any]:
    """The `LayerRanking` of widgets/src/panels/diff.ts, the layer with the most error first."""
    if model.format.key in LAYER_RANKERS:
        with contextlib.suppress(GraphlabError):  # no layer can be restored from this reference
            table = LAYER_RANKERS.load(model.format.key)(model, reference).table
            layers = list(zip(table.index, table["op"], table["gain"], strict=True))
            return {"measure": "output", "layers": layers}
    rows = [row for row in diff.rows.values() if row.rel_l2 > 0]
    rows.sort(key=lambda row: row.rel_l2, reverse=True)
    layers_by_op: dict[str, tuple[str, str, float]] = {}
    for row in rows:
        layers_by_op.setdefault(row.op, (row.op, row.op_type, float(row.rel_l2)))
    return {"measure": "own", "layers": list(layers_by_op.values())}


def _describe_findings(diff: Diff, is_editable: bool) -> dict[str, list[dict[str, Any]]]:
    """By decreasing effect. One that cannot be measured, such as a failure, comes first."""
    findings = diff.findings
    # Each finding's first location has priority over the other locations.
    faults = dict.fromkeys([*(finding.faults[0] for finding in findings), *diff.faults])
    measured_faults = iterate_with_progress(list(faults)[:_MAX_MEASURED_FAULTS], "Ranking faults")
    output_errors = {fault: fault.output_error for fault in measured_faults}

    def rank_finding(index: int) -> float:
        errors = [output_errors.get(fault, 0) for fault in findings[index].faults]
        return math.inf if any(map(math.isnan, errors)) else math.hypot(*errors)

    variant_names = {case.variation for case in diff.cases if case.is_variant}
    described_findings = []
    described_faults: list[dict[str, Any]] = []
    for index in sorted(range(len(findings)), key=rank_finding, reverse=True):
        locations = findings[index].faults
        start = len(described_faults)
        described_faults += [
            _describe_fault(fault, output_errors.get(fault, math.nan), variant_names)
            for fault in locations
        ]
        described_findings.append(
            {
                "index": index,
                "faultIndices": list(range(start, len(described_faults))),
                "remedy": locations[0].remedy,
                "ruledOut": locations[0].ruled_out,
                "canFix": is_editable and any(fault.fix is not None for fault in locations),
            }
        )
    return {"findings": described_findings, "faults": described_faults}


def _describe_fault(fault: Fault, output_error: float, variant_names: set[str]) -> dict[str, Any]:
    return {
        "ops": fault.ops,
        "cause": fault.cause,
        "tensor": _get_displayed_tensor(fault),
        "error": _format_error(fault.errors.rel_l2),
        "effect": _format_error(output_error),
        "source": fault.source,
        "iteration": fault.iteration,
        "frame": fault.describe_frame().strip(" ,"),
        "variation": fault.test_case if fault.test_case in variant_names else None,
    }


def _get_displayed_tensor(fault: Fault) -> str:
    """The model's own name for `fault.tensor`, which in a body also has the iteration."""
    if not fault.call_stack or fault.model is None or fault.ops[-1] not in fault.model.nodes:
        return fault.tensor
    names = [str(value.name) for value in get_output_values(fault.model.nodes[fault.ops[-1]])]
    return max((name for name in names if name in fault.tensor), key=len, default=fault.ops[-1])


def _describe_decode_step(row: DecodeStepMetrics) -> dict[str, str | None]:
    tokens = (
        (row.token, row.reference_token) if row.text is None else (row.text, row.reference_text)
    )
    token, reference_token = (None if item is None else str(item) for item in tokens)
    return _describe_result(str(row.step), row.status, row.rel_l2, None) | {
        "kl_divergence": _format_error(row.kl_divergence),
        "token": token,
        "reference_token": None if row.token == row.reference_token else reference_token,
    }


def _describe_output(row: OutputMetrics) -> dict[str, str | None]:
    name = row.output or row.reference_output
    return _describe_result(name, row.status, row.rel_l2, row.reason) | {
        "max_abs": _format_error(row.max_abs),
        "cosine": f"{row.cosine:.6f}" if math.isfinite(row.cosine) else None,
    }


def _describe_result(
    name: str | None, status: str, error: float, reason: str | None
) -> dict[str, str | None]:
    return {"name": name, "status": status, "error": _format_error(error), "reason": reason}


def _format_error(error: float) -> str | None:
    return f"{error:.2g}" if math.isfinite(error) else None
