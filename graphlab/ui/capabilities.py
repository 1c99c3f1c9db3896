"""What the front end may offer for the current model."""

from typing import Any

from graphlab.compatibility.checker import list_target_names
from graphlab.display import abbreviate_number, format_count
from graphlab.execution.decoding import has_conventional_state
from graphlab.ui.workspace import Workspace

_EMPTY_HISTORY: dict[str, Any] = {
    "step_count": 0,
    "summary": None,
    "conversions": {},
    "presets": {},
    "rules": {},
}


def describe_capabilities(workspace: Workspace) -> dict[str, Any]:
    """The `Capabilities` of widgets/src/protocol.ts.

    While the graph lacks its shapes, they lack what else would delay the first paint.
    """
    model = workspace.model
    analysis = workspace.analysis
    is_complete = analysis.model_view.has_inferred_labels or bool(analysis.history.steps)
    summary = format_count(len(model.graph), "op")
    if is_complete:
        summary += f" · {abbreviate_number(model.parameters)} parameters"
    return {
        "summary": summary,
        "warnings": model.get_warnings(),
        "overlays": analysis.overlay_names,
        "history": analysis.rewrite_view_model.get_overview() if is_complete else _EMPTY_HISTORY,
        "targets": list_target_names() if is_complete else [],
        "suffix": model.format.suffix,
        "hasReference": workspace.reference is not None,
        "canCompare": analysis.can_compare,
        "canDecode": analysis.decoding is not None or has_conventional_state(model),
        "decodeSteps": analysis.decoding.step_count if analysis.decoding else None,
        "samples": analysis.sample_view.describe_samples() if analysis.sample_view else None,
        "canUndo": workspace.can_undo,
        "canRedo": workspace.can_redo,
    }
