"""The static picture of a graph."""

import itertools
from xml.etree import ElementTree

from hypothesis import given, settings, strategies

import graphlab as gl
from graphlab.ui.graph_view_builder import build_graph_views
from graphlab.ui.static_layout import Point, compute_static_layout
from graphlab.ui.svg_overview import render_svg_overview
from tests.support.builders import parse_model

BOX_COUNT = 14
PITCH = Point(100, 50)
BOX_INDICES = strategies.integers(0, BOX_COUNT - 1)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(strategies.sets(strategies.tuples(BOX_INDICES, BOX_INDICES), max_size=30))
def test_each_edge_joins_its_boxes_and_passes_beside_all_others(pairs):
    edges = sorted({(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]})
    layout = compute_static_layout(range(BOX_COUNT), edges, PITCH)
    assert sorted(layout.routes) == edges
    for first, second in itertools.combinations(layout.positions.values(), 2):
        assert first.y != second.y or abs(first.x - second.x) >= PITCH.x
    for (source, target), route in layout.routes.items():
        assert (route[0], route[-1]) == (layout.positions[source], layout.positions[target])
        assert all(end.y - start.y == PITCH.y for start, end in itertools.pairwise(route))
        for point, box in itertools.product(route[1:-1], layout.positions.values()):
            assert point.y != box.y or abs(point.x - box.x) > PITCH.x / 2


def test_the_cycle_of_an_invalid_graph_has_a_layout():
    layout = compute_static_layout(range(3), [(0, 1), (1, 0), (1, 2), (2, 0)], PITCH)
    assert len(set(layout.positions.values())) == 3


def list_texts(model):
    svg = render_svg_overview(build_graph_views(gl.load(model))[0])
    assert len(svg) < 60_000
    return list(ElementTree.fromstring(svg).itertext())


def test_each_edge_of_a_split_has_its_own_shape():
    text = "(float[2, 10] x) => (a, b) { a, b = Split<axis = 1>(x, sizes) }"
    assert {"2×3", "2×7"} <= set(list_texts(parse_model(text, sizes=[3, 7])))


def test_a_truncated_picture_counts_its_boxes():
    names = [f"x{index}" for index in range(300)]
    inputs = ", ".join(f"float[1] {name}" for name in names)
    texts = list_texts(parse_model(f"({inputs}) => (y) {{ y = Sum({', '.join(names)}) }}"))
    assert any(text.startswith("80 of 302 boxes") for text in texts)
