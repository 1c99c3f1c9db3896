"""The constant analysis."""

import numpy as np

import graphlab as gl
from graphlab.model.constants import find_constant_values
from tests.support.builders import parse_model

GRAPH = """(float[2] x, float[n] dynamic, float[2] default, bool flag) => (float[2] y) {
    literal = Constant<value_floats = [1.0, 2.0]>()
    folded = Add(weight, literal)
    from_default = Neg(default)
    noise = RandomUniformLike(weight)
    from_noise = Neg(noise)
    sample = RandomNormal<shape = [2]>()
    generated = acme.Generate()
    custom = acme.Transform(weight)
    static_shape = Shape(x)
    dynamic_shape = Shape(dynamic)
    y = If(flag) <
        then_branch = first () => (float[2] from_weight) { from_weight = Neg(weight) },
        else_branch = second () => (float[2] from_folded) { from_folded = Neg(folded) }>
}"""
DEFAULT_NAMES = {"weight", "default", "literal", "folded", "from_default", "custom"}


def load_model():
    weight = np.ones(2, np.float32)
    return gl.load(parse_model(GRAPH, weight=weight, default=weight))


def find_constant_names(model, graph=None, **options):
    return {value.name for value in find_constant_values(model, graph, **options)}


def test_values_computed_from_weights_are_constant_unless_random():
    assert find_constant_names(load_model()) == DEFAULT_NAMES


def test_include_generated_adds_deterministic_ops_without_inputs():
    names = find_constant_names(load_model(), include_generated=True)
    assert names == DEFAULT_NAMES | {"generated"}


def test_subgraph_sees_only_the_weights_of_its_enclosing_graph():
    model = load_model()
    then_branch, else_branch = model.graph.subgraphs()
    assert find_constant_names(model, then_branch) == {"weight", "from_weight"}
    assert find_constant_names(model, else_branch) == set()


def test_compile_time_constants_include_static_shapes_and_exclude_overridable_weights():
    model = load_model()
    names = find_constant_names(
        model, has_static_shape=lambda value: model.types[value].size is not None
    )
    assert names == {"weight", "literal", "folded", "static_shape", "from_weight", "from_folded"}
