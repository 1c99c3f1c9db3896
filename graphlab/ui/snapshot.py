"""An Explorer without a kernel, as notebooks and exported pages store it.

docs/snapshot-format.md defines the format. It holds no weights and no local paths.
"""

import base64
import gzip
from typing import Any, NamedTuple

import msgspec

from graphlab.model import Model
from graphlab.ui.details import get_op_details
from graphlab.ui.graph_view_builder import build_graph_views
from graphlab.ui.overlays import Overlay
from graphlab.ui.overview import describe_model
from graphlab.ui.saved_diff import SavedDiff

MIME_TYPE = "application/vnd.graphlab.explorer+json"
VERSION = 1
MAX_NOTEBOOK_OP_COUNT = 50_000
"""The snapshot of a larger model would add many seconds to a cell, and megabytes to a notebook."""

_COMPRESSION_LEVEL = 6


class ViewSettings(NamedTuple):
    """What a snapshot shows when it opens."""

    overlay: str
    selection: str | None
    height: int
    measured_shapes: dict[int, str]


def encode_model_fields(model: Model) -> dict[str, msgspec.Raw]:
    """The fields of a snapshot that depend on `model` alone, as JSON."""
    graph_views = build_graph_views(model, show_values=False)
    op_details = []
    docs_by_op_type = {}
    for node in model.nodes.values():
        details = get_op_details(model, node, show_values=False)
        docs_by_op_type[details["op"]] = details.pop("doc")
        op_details.append(details)
    fields = {
        "graph_views": graph_views,
        "overview": describe_model(model, graph_views[0]),
        "ops": op_details,
        "docs": docs_by_op_type,
    }
    return {name: msgspec.Raw(msgspec.json.encode(value)) for name, value in fields.items()}


def pack_snapshot(
    model_fields: dict[str, msgspec.Raw],
    overlays: list[Overlay],
    settings: ViewSettings,
    diff: SavedDiff | None = None,
) -> dict[str, Any]:
    """The `PackedSnapshot` of widgets/src/protocol.ts. Equal content gives equal bytes."""
    content = {**model_fields, "overlays": overlays, **settings._asdict()}
    if diff is not None:
        content["diff"] = diff
    compressed = gzip.compress(msgspec.json.encode(content), _COMPRESSION_LEVEL, mtime=0)
    return {"version": VERSION, "content": base64.b64encode(compressed).decode("ascii")}
