"""Folding, grouping and categories in the view of a graph."""

import networkx as nx
import numpy as np
from hypothesis import given, settings, strategies

import graphlab as gl
from graphlab.model.dialect import Dialect
from graphlab.model.traits import Category
from graphlab.ui.graph_view import ItemType
from graphlab.ui.graph_view_builder import build_graph_views
from graphlab.ui.grouping import MAX_CHILDREN, Grouper
from graphlab.ui.groups import Group, get_member_ops
from tests.support.builders import parse_model


def build_main_view(source):
    (view,) = build_graph_views(gl.load(source))
    return view


def test_constants_and_shape_arithmetic_are_hidden_and_skipped_by_a_step():
    text = """(float[n, 4] x) => (y) {
        zero = Constant<value_ints = [0]>()  rest = Constant<value_ints = [-1]>()
        s = Shape(x)  n = Gather(s, zero)  to = Concat<axis = 0>(n, rest)  y = Reshape(x, to) }"""
    view = build_main_view(parse_model(text))
    assert [view.is_hidden(op) for op in range(6)] == [True] * 5 + [False]
    assert view.offset_position(0, 1) == 6
    assert view.offset_position(6, -1) == 0


def test_a_random_op_on_a_constant_is_drawn():
    text = "(float[2] x) => (y) { mask = Bernoulli(p)  y = Mul(x, mask) }"
    assert not build_main_view(parse_model(text, p=np.float32([0.5, 0.5]))).is_hidden(0)


def test_identical_blocks_form_a_repeat_group():
    view = build_main_view(gl.samples.cnn())
    assert view.label[view.item_type.index(ItemType.REPEAT_GROUP)] == "block ×3"


def test_categories_are_the_same_in_each_dialect():
    text = "(float[1, 1, 4, 4] x) => (y) { a = MaxPool<kernel_shape = [2, 2]>(x)  y = Sigmoid(a) }"
    model = gl.load(parse_model(text))
    expected = [Category.POOLING, Category.ACTIVATION]
    assert build_main_view(model).category == expected
    assert build_main_view(gl.convert(model, "ncnn", verify=False).model).category == expected


def create_random_grouper(op_count, max_scope_depth, rng):
    op_types = [str(op_type) for op_type in rng.choice(["Conv", "Relu", "Add"], op_count)]
    traits = list(map(Dialect().get_traits_by_op_type, op_types))
    scopes = []
    for op in range(op_count):
        scope_depth = rng.integers(max_scope_depth + 1)
        scopes.append(tuple(f"m.{op // 20 + rng.integers(2)}" for _ in range(scope_depth)))
    producer_indices = [[]]
    for op in range(1, op_count):
        producer_indices.append([max(0, op - int(distance)) for distance in rng.geometric(0.4, 2)])
    return Grouper(op_types, traits, scopes, producer_indices, set(range(0, op_count, 50)))


def build_dependency_graph(children, producer_indices):
    child_indices = {}
    for index, child in enumerate(children):
        child_indices.update(dict.fromkeys(get_member_ops(child), index))
    graph = nx.DiGraph()
    for op, target in child_indices.items():
        for producer in producer_indices[op]:
            source = child_indices.get(producer, target)
            if source != target:
                graph.add_edge(source, target)
    return graph


@settings(max_examples=60, deadline=None, derandomize=True)
@given(strategies.integers(1, 300), strategies.integers(0, 3), strategies.integers(0, 2**16))
def test_groups_hold_every_op_once_stay_small_and_form_no_cycle(op_count, max_scope_depth, seed):
    grouper = create_random_grouper(op_count, max_scope_depth, np.random.default_rng(seed))
    root = Group("root", grouper.group_ops(list(range(op_count))))
    assert sorted(root.get_op_indices()) == list(range(op_count))
    pending_groups = [root]
    while pending_groups:
        children = pending_groups.pop().children
        assert len(children) <= MAX_CHILDREN
        dependency_graph = build_dependency_graph(children, grouper.producer_indices)
        assert nx.is_directed_acyclic_graph(dependency_graph)
        pending_groups += [child for child in children if isinstance(child, Group)]
