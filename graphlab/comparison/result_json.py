"""The summary of a `Diff`, as values that JSON can hold."""

import math
from typing import TYPE_CHECKING, Any

from graphlab.comparison.fault import Fault
from graphlab.comparison.output_comparison import OutputMetrics

if TYPE_CHECKING:
    from graphlab.comparison.result import Diff

OUTPUT_COLUMNS = tuple(name for name in OutputMetrics._fields if name != "is_tie_dependent")
_CASE_KEYS = ("variation", "status", "rel_l2", "reason", "is_variant")
_FAULT_KEYS = (
    "ops",
    "cause",
    "kind",
    "tensor",
    "reference",
    "source",
    "test_case",
    "remedy",
    "output_error",
)
_FRAME_KEYS = ("call_stack", "iteration", "decode_step")


def serialize_diff(diff: Diff) -> dict[str, Any]:
    """Return `Diff.to_dict`."""
    output_rows = [row for row, _ in diff.outputs.values()]
    summary = {
        "status": diff.status,
        "output_error": diff.output_error,
        "ok": diff.ok,
        "reason": diff.reason,
        "outputs": [_select_attributes(row, OUTPUT_COLUMNS) for row in output_rows],
        "faults": [_serialize_fault(fault) for fault in diff.faults],
        "uncompared": diff.uncompared,
        "test_cases": [_select_attributes(case, _CASE_KEYS) for case in diff.cases],
        "notes": diff.notes,
    }
    if diff.score:
        summary["score"] = diff.score.to_dict()
    if diff.decode_steps:
        summary["decode_steps"] = [row._asdict() for row in diff.decode_steps]
        summary["first_token_mismatch_index"] = diff.first_token_mismatch_index
    return _replace_non_finite(summary)


def _select_attributes(record: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names}


def _serialize_fault(fault: Fault) -> dict[str, Any]:
    is_in_frame = fault.call_stack or fault.iteration
    keys = _FAULT_KEYS + _FRAME_KEYS if is_in_frame else _FAULT_KEYS
    return _select_attributes(fault, keys) | fault.errors._asdict()


def _replace_non_finite(item: Any) -> Any:
    """Return a copy of `item` with None for each NaN and Inf, which JSON cannot hold."""
    if isinstance(item, dict):
        return {key: _replace_non_finite(value) for key, value in item.items()}
    if isinstance(item, list):
        return [_replace_non_finite(value) for value in item]
    if isinstance(item, float) and not math.isfinite(item):
        return None
    return item
