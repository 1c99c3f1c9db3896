"""A static image of a graph's outer groups, for viewers that do not render widgets."""

import itertools
import re
from html import escape

from graphlab.ui.graph_view import GraphView, ItemType
from graphlab.ui.static_layout import Point, StaticLayout, compute_static_layout

# In pixels.
_BOX_HEIGHT = 28
_MIN_BOX_WIDTH = 120
_CHARACTER_WIDTH = 7
_BOX_PADDING = 20
_COLUMN_GAP = 24
_LABEL_HEIGHT = 16
_ARROW_HEIGHT = 14
_ROW_PITCH = _BOX_HEIGHT + _LABEL_HEIGHT + _ARROW_HEIGHT + 16
_MARGIN = 12

_MAX_BOXES = 80
_MAX_EDGES = 160
_MAX_EXPANDED_BOXES = 16
"""A lone group is opened if the picture then has at most this many boxes."""
_MAX_LABEL_LENGTH = 44
_MAX_SHAPE_LIST_LENGTH = 24
_CHARACTERS_INVALID_IN_XML = re.compile(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]")
_LINE_COLOR = "#5f6c7b"
# The outline keeps a label legible where an edge passes behind it.
_EDGE_LABEL_STYLE = (
    'font-size="11" fill="#4b5765" stroke="#fafbfc" stroke-width="3" paint-order="stroke"'
)
_ARROW_MARKER = (
    '<marker id="graphlab-arrow" viewBox="0 0 7 7" refX="7" refY="3.5" markerWidth="7"'
    ' markerHeight="7" markerUnits="userSpaceOnUse" orient="auto">'
    f'<path d="M0,0L7,3.5L0,7z" fill="{_LINE_COLOR}"/></marker>'
)

type _Edge = tuple[int, int]


def render_svg_overview(view: GraphView) -> str:
    """Draw the outer items of `view` in layers, on a background that suits any page."""
    all_boxes = _choose_boxes(view)
    boxes = all_boxes[:_MAX_BOXES]
    all_shapes = _find_edge_shapes(view, boxes)
    shapes_by_edge = dict(itertools.islice(all_shapes.items(), _MAX_EDGES))
    label_length = max((len(_shorten_label(view.label[box])) for box in boxes), default=0)
    box_width = max(_MIN_BOX_WIDTH, _CHARACTER_WIDTH * label_length + _BOX_PADDING)
    pitch = Point(box_width + _COLUMN_GAP, _ROW_PITCH)
    layout = compute_static_layout(boxes, list(shapes_by_edge), pitch)

    elements = [_render_edge(route) for route in layout.routes.values()]
    elements += _render_edge_labels(layout, shapes_by_edge)
    elements += [_render_box(view, box, layout.positions[box], box_width) for box in boxes]
    height = layout.height
    if len(boxes) < len(all_boxes) or len(shapes_by_edge) < len(all_shapes):
        note = f"{len(boxes)} of {len(all_boxes):,} boxes, with {len(shapes_by_edge)} edges"
        elements.append(f'<text x="0" y="{height:.0f}" fill="#1c2733">{note}</text>')
    # The label of an edge in the last column may be wider than half a box.
    width = layout.width + _MIN_BOX_WIDTH / 2
    return _render_document(elements, round(width) + 2 * _MARGIN, round(height) + _MARGIN)


def _choose_boxes(view: GraphView) -> list[int]:
    children: dict[int, list[int]] = {}
    for item, parent in enumerate(view.parent):
        if view.item_type[item] not in (ItemType.FOLDED, ItemType.SHAPE_GROUP):
            children.setdefault(parent, []).append(item)
    boxes = children.get(view.root, [])
    # A lone module, such as "encoder", says nothing about a model.
    while True:
        groups = [box for box in boxes if view.item_type[box] == ItemType.GROUP]
        if len(groups) != 1 or len(boxes) - 1 + len(children[groups[0]]) > _MAX_EXPANDED_BOXES:
            return sorted(boxes, key=lambda box: view.item_type[box] == ItemType.OUTPUT)
        boxes = [box for box in boxes if box != groups[0]] + children[groups[0]]


def _find_edge_shapes(view: GraphView, boxes: list[int]) -> dict[_Edge, list[str]]:
    """For each pair of connected boxes, the distinct shapes of the tensors between them."""
    enclosing_boxes: list[int | None] = [None] * len(view.parent)
    for box in boxes:
        enclosing_boxes[box] = box
    for item in reversed(range(view.root)):  # a group follows its descendants
        if enclosing_boxes[item] is None and view.item_type[item] != ItemType.SHAPE_GROUP:
            enclosing_boxes[item] = enclosing_boxes[view.parent[item]]
    shapes_by_edge: dict[_Edge, list[str]] = {}
    for source, target, tensor in zip(view.source, view.target, view.tensor, strict=True):
        source_box = enclosing_boxes[source]
        target_box = enclosing_boxes[target]
        if source_box is None or target_box is None or source_box == target_box:
            continue
        shapes = shapes_by_edge.setdefault((source_box, target_box), [])
        if view.tensor_shape[tensor] not in shapes:
            shapes.append(view.tensor_shape[tensor])
    return shapes_by_edge


def _render_edge(route: list[Point]) -> str:
    """An edge is vertical beside the boxes of a row, and bends only between two rows."""
    commands = [f"M{route[0].x:.0f},{route[0].y + _BOX_HEIGHT:.0f}"]
    for start, end in itertools.pairwise(route):
        bend_top = start.y + _BOX_HEIGHT + _LABEL_HEIGHT
        bend_bottom = end.y - _ARROW_HEIGHT
        middle = (bend_top + bend_bottom) / 2
        if round(start.x) != round(end.x):
            commands.append(f"V{bend_top:.0f}C{start.x:.0f},{middle:.0f} {end.x:.0f},{middle:.0f}")
            commands.append(f" {end.x:.0f},{bend_bottom:.0f}")
    commands.append(f"V{route[-1].y:.0f}")
    return (
        f'<path d="{"".join(commands)}" fill="none" stroke="{_LINE_COLOR}"'
        ' marker-end="url(#graphlab-arrow)"/>'
    )


def _render_edge_labels(layout: StaticLayout, shapes_by_edge: dict[_Edge, list[str]]) -> list[str]:
    """A box's edges share a label if their shapes are equal. Else each has one at its target."""
    edges_by_source: dict[int, list[_Edge]] = {}
    for edge in shapes_by_edge:
        edges_by_source.setdefault(edge[0], []).append(edge)
    shapes_by_position: dict[Point, list[str]] = {}
    for source, edges in edges_by_source.items():
        is_uniform = all(shapes_by_edge[edge] == shapes_by_edge[edges[0]] for edge in edges)
        if is_uniform:
            x, y = layout.positions[source]
            shapes_by_position[Point(x, y + _BOX_HEIGHT + 12)] = shapes_by_edge[edges[0]]
            continue
        for edge in edges:
            x, y = layout.positions[edge[1]]
            shapes_by_position.setdefault(Point(x, y - 3), []).extend(shapes_by_edge[edge])
    return [
        f'<text x="{x + 6:.0f}" y="{y:.0f}" {_EDGE_LABEL_STYLE}>'
        f"{_escape_label(_summarize_shapes(shapes))}</text>"
        for (x, y), shapes in shapes_by_position.items()
    ]


def _summarize_shapes(shapes: list[str]) -> str:
    text = ", ".join(shapes)
    if len(shapes) == 1 or len(text) <= _MAX_SHAPE_LIST_LENGTH:
        return text
    return f"{shapes[0]}, +{len(shapes) - 1}"


def _render_box(view: GraphView, item: int, position: Point, width: int) -> str:
    x, y = position
    item_type = view.item_type[item]
    fill = "#e8eef6" if item_type >= ItemType.GROUP else "#ffffff"
    radius = _BOX_HEIGHT // 2 if item_type in (ItemType.INPUT, ItemType.OUTPUT) else 6
    return (
        f'<rect x="{x - width / 2:.0f}" y="{y:.0f}" width="{width}" height="{_BOX_HEIGHT}"'
        f' rx="{radius}" fill="{fill}" stroke="#748191"/>'
        f'<text x="{x:.0f}" y="{y + 18:.0f}" text-anchor="middle" fill="#1c2733">'
        f"{_escape_label(view.label[item])}</text>"
    )


def _render_document(elements: list[str], width: int, height: int) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
        f' viewBox="{-_MARGIN} {-_MARGIN} {width} {height}" style="background:#fafbfc"'
        f' font-family="sans-serif" font-size="12">{_ARROW_MARKER}{"".join(elements)}</svg>'
    )


def _shorten_label(label: str) -> str:
    return f"{label[: _MAX_LABEL_LENGTH - 1]}…" if len(label) > _MAX_LABEL_LENGTH else label


def _escape_label(label: str) -> str:
    return escape(_CHARACTERS_INVALID_IN_XML.sub(" ", _shorten_label(label)))
