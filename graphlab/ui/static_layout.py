"""A layered layout of equally wide boxes, computed by fast-sugiyama."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

_EDGE_SPACING = 14

type Edge = tuple[int, int]


class Point(NamedTuple):
    x: float
    y: float


@dataclass
class StaticLayout:
    positions: dict[int, Point] = field(default_factory=dict)
    """The midpoint of each box's top side."""
    routes: dict[Edge, list[Point]] = field(default_factory=dict)
    """The point at which each edge passes each row. Those in between are beside the boxes."""
    width: float = 0
    height: float = 0


def compute_static_layout(boxes: Sequence[int], edges: list[Edge], pitch: Point) -> StaticLayout:
    """Each box has a cell of the size `pitch`. Connected components stand side by side."""
    layout = StaticLayout()
    for component_edges in _split_into_components(edges):
        _add_component(layout, component_edges, pitch)
    isolated_boxes = [box for box in boxes if box not in layout.positions]
    for row, box in enumerate(isolated_boxes):
        layout.positions[box] = Point(layout.width + pitch.x / 2, row * pitch.y)
    if isolated_boxes:
        layout.width += pitch.x
    layout.height = max((point.y for point in layout.positions.values()), default=0) + pitch.y
    return layout


def _split_into_components(edges: list[Edge]) -> list[list[Edge]]:
    """Given several components, the library reuses the numbers of boxes for points on edges."""
    components: list[list[Edge]] = []
    for edge in edges:
        joined_edges = []
        for component in components.copy():
            if not set(edge).isdisjoint(itertools.chain.from_iterable(component)):
                joined_edges += component
                components.remove(component)
        components.append([*joined_edges, edge])
    return components


def _add_component(layout: StaticLayout, edges: list[Edge], pitch: Point) -> None:
    from fast_sugiyama import from_edges

    # The library numbers the points on long edges from the count of boxes upwards.
    boxes = list(dict.fromkeys(itertools.chain.from_iterable(edges)))
    vertex_edges = [(boxes.index(source), boxes.index(target)) for source, target in edges]
    # Its annotations also allow for names as vertices, and for a result without segments.
    result = cast(Any, from_edges(vertex_edges, vertex_spacing=100, dummy_vertices=True))
    ((positions, _width, _height, segments),) = result
    points = _convert_to_points(dict(positions), len(boxes), pitch, layout.width)
    for vertex, box in enumerate(boxes):
        layout.positions[box] = points[vertex]
    for path in _join_segments(segments, len(boxes)):
        layout.routes[boxes[path[0]], boxes[path[-1]]] = [points[vertex] for vertex in path]
    layout.width = max(point.x for point in points.values()) + pitch.x / 2


def _convert_to_points(
    positions: dict[int, tuple[float, float]], box_count: int, pitch: Point, left: float
) -> dict[int, Point]:
    """Keep the library's columns, and move each as far left as its boxes and edges allow."""
    row_ys = sorted({y for _, y in positions.values()}, reverse=True)
    rows = {y: row for row, y in enumerate(row_ys)}
    right_edges = [left] * len(rows)
    points = {}
    sorted_vertices = sorted(positions, key=lambda vertex: positions[vertex][0])
    for _, column in itertools.groupby(sorted_vertices, lambda vertex: positions[vertex][0]):
        cells = [
            (vertex, rows[positions[vertex][1]], pitch.x if vertex < box_count else _EDGE_SPACING)
            for vertex in column
        ]
        x = max(right_edges[row] + width / 2 for _, row, width in cells)
        for vertex, row, width in cells:
            # The maximum also separates any vertices that the library puts on one point.
            points[vertex] = Point(max(x, right_edges[row] + width / 2), row * pitch.y)
            right_edges[row] = points[vertex].x + width / 2
    return points


def _join_segments(segments: list[Edge], box_count: int) -> list[list[int]]:
    """The vertices of each edge, from its source box to its target box."""
    next_vertices = {source: target for source, target in segments if source >= box_count}
    paths = [[source, target] for source, target in segments if source < box_count]
    for path in paths:
        while path[-1] >= box_count:
            path.append(next_vertices[path[-1]])
    return paths
