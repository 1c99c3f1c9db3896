"""The reference's ops replace the model's, where each side is too simple to hide another cause."""

from collections.abc import Iterator

import onnx_ir as ir

from graphlab.comparison.causes import CauseKind
from graphlab.model.traits import Category
from graphlab.root_causes.edits import Hypothesis
from graphlab.root_causes.grafting import graft_reference_ops
from graphlab.root_causes.hypotheses.weights import list_weights
from graphlab.root_causes.problem import Problem
from graphlab.root_causes.sides import Side
from graphlab.root_causes.statements import list_op_types

_MOVING_CATEGORIES = (Category.VIEW, Category.COPY, Category.LOOKUP)
_DISTINCT_CATEGORIES = (
    Category.ACTIVATION,
    Category.ELEMENTWISE,
    Category.NORMALIZATION,
    Category.REDUCTION,
)
"""In other categories two functions may be the same, as "matmul" and "linear" are."""
_MAX_DESCRIBED_OPS = 4


def propose_reference_ops(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """Both sides only move the elements of one tensor, or they differ in their one function."""
    reference = problem.reference
    if reference is None or not _has_same_sources(problem, reference):
        return
    nodes, reference_nodes = _list_computing_nodes(side), _list_computing_nodes(reference)
    if not nodes and not reference_nodes:
        own_text, text = _describe_moves(side), _describe_moves(reference)
        statement = f"the elements are rearranged as {own_text}, where the reference has {text}"
        remedy, kind = f"rearrange them as {text}", CauseKind.LAYOUT
    elif _is_other_function(problem, reference, nodes, reference_nodes):
        op_type = list_op_types(nodes or _list_data_nodes(side))
        other_op_type = list_op_types(reference_nodes or _list_data_nodes(reference))
        statement = f"another function: {op_type}, where the reference has {other_op_type}"
        remedy, kind = f"compute {other_op_type}", CauseKind.LOGIC
    else:
        return
    edits = graft_reference_ops(problem)
    if edits and side.is_solution(edits):
        yield Hypothesis(edits, statement, remedy, kind, faulty_nodes=nodes or side.nodes[::-1])


def _list_data_nodes(side: Side) -> dict[ir.Node, ir.Value]:
    """Return the ops of the slice with their outputs, without those that compute sizes."""
    outputs = {}
    for node in side.slice.nodes:
        output = side.get_output(node)
        if output and side[output].dtype == side.actual.dtype and not side.is_constant(output):
            outputs[node] = output
    return outputs


def _list_computing_nodes(side: Side) -> list[ir.Node]:
    nodes = _list_data_nodes(side)
    return [node for node in nodes if side.get_traits(node).category not in _MOVING_CATEGORIES]


def _list_sources(side: Side) -> list[ir.Value]:
    """Return the activations that enter the slice."""
    inputs = (value for node in _list_data_nodes(side) for value in side.get_inputs(node).values())
    return [
        value
        for value in dict.fromkeys(inputs)
        if side[value].dtype == side.actual.dtype
        and side.get_producer(value) is None
        and not side.is_constant(value)
    ]


def _has_same_sources(problem: Problem, reference: Side) -> bool:
    sources = _list_sources(problem.model)
    counterparts = [problem.find_model_values(value) for value in _list_sources(reference)]
    if not sources or len(sources) != len(counterparts):
        return False
    return all(any(source in values for values in counterparts) for source in sources)


def _is_other_function(
    problem: Problem, reference: Side, nodes: list[ir.Node], reference_nodes: list[ir.Node]
) -> bool:
    if len(nodes) > 1 or len(reference_nodes) > 1:
        return False
    traits = [*map(problem.model.get_traits, nodes), *map(reference.get_traits, reference_nodes)]
    if len({item.function for item in traits}) < len(traits):
        return False
    weights = list_weights(problem.model)
    has_same_weights = all(map(problem.is_validated_weight, weights))
    return has_same_weights and all(item.category in _DISTINCT_CATEGORIES for item in traits)


def _describe_moves(side: Side) -> str:
    """Return text such as "[2, 6], Reshape [2, 3, 2], Transpose [3, 2, 2]"."""
    descriptions = [str(list(side[value].shape)) for value in _list_sources(side)]
    for node, output in list(_list_data_nodes(side).items())[:_MAX_DESCRIBED_OPS]:
        descriptions.append(f"{node.op_type} to {list(side[output].shape)}")
    return ", ".join(descriptions)
