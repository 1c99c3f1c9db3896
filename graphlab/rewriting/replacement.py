"""Replace one op by the ops that a rule has created."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.model.graph import (
    UniqueNameGenerator,
    get_input_values,
    get_subgraphs,
    is_unused,
    walk_nodes,
)
from graphlab.rewriting.context import Context
from graphlab.rewriting.pass_types import MatchFailure, require
from graphlab.rewriting.private_api import replace_input

type Replacements = dict[ir.Value, ir.Value]
"""For each output of an op, the value that replaces it."""


class GraphChange(NamedTuple):
    removed_names: list[str]
    added_nodes: list[ir.Node]
    """The new ops, each followed by the ops of its subgraphs."""
    replaced_tensors: dict[str, str]


def pair_outputs(node: ir.Node, rule_result: object, context: Context) -> Replacements:
    """Pair each output of `node` with its replacement in `rule_result`. The graph is not changed.

    Raises:
        MatchFailure: An output that is used has no replacement.
        TypeError, ValueError: The rule is faulty.
    """
    results = rule_result if isinstance(rule_result, list | tuple) else [rule_result]
    replacements: Replacements = {}
    for old_value, result in itertools.zip_longest(node.outputs, results[: len(node.outputs)]):
        if result is None or not old_value.name:
            require(is_unused(old_value), f"its result {old_value.name!r} is used")
            continue
        new_value = _convert_result(result, context)
        if old_value.is_graph_output() and not _can_become_output(new_value, node, replacements):
            new_value = _create_output_copy(new_value, node, context)
        replacements[old_value] = new_value
    _check_independent_of(node, replacements, context.pending_nodes)
    return replacements


def _convert_result(result: object, context: Context) -> ir.Value:
    if isinstance(result, ir.Value):
        return result
    if isinstance(result, np.ndarray | np.generic):
        return context.create_weight(result)
    raise TypeError(
        f"a rule must return a tensor of the graph or an array, not {type(result).__name__}"
    )


def _can_become_output(value: ir.Value, node: ir.Node, replacements: Replacements) -> bool:
    """A graph output keeps its name, so it needs a value of its own from an op in its graph."""
    producer = value.producer()
    if producer is None or producer.graph not in (node.graph, None):
        return False
    return not value.is_graph_output() and value not in replacements.values()


def _create_output_copy(value: ir.Value, node: ir.Node, context: Context) -> ir.Value:
    if (node.domain, node.op_type) == (context.op_domain, context.identity_op_type):
        raise MatchFailure("it joins an output to an input, a weight or another output")
    return context.create_identity(value)


def _check_independent_of(
    node: ir.Node, replacements: Replacements, pending_nodes: Sequence[ir.Node]
) -> None:
    required_values: list[ir.Value | None] = list(replacements.values())
    for pending_node in pending_nodes:
        required_values += pending_node.inputs
    if any(value is not None and value.producer() is node for value in required_values):
        raise ValueError(
            "the replacement needs the op itself, so make a copy with context.like(node)"
        )


def replace_node(
    node: ir.Node, replacements: Replacements, context: Context, op_names: UniqueNameGenerator
) -> GraphChange:
    """Insert the pending ops, and remove `node` with each op and weight that only it needed."""
    graph = node.graph
    assert graph is not None
    replaced_tensors = _redirect_uses(replacements)
    added_nodes = _select_used_nodes(context.pending_nodes)
    context.pending_nodes.clear()
    removed_nodes = _disconnect_unused_nodes(node)
    removed_names = [str(removed.name) for removed in walk_nodes(reversed(removed_nodes))]

    nested_nodes = list(walk_nodes(added_nodes))
    _name_nodes(nested_nodes, node, set(removed_names), op_names)
    _name_values(nested_nodes, context.tensor_names)
    graph.insert_before(node, added_nodes)
    for removed_node in removed_nodes:
        assert removed_node.graph is not None
        removed_node.graph.remove(removed_node)

    used_values = list(replacements.values())
    for added_node in added_nodes:
        used_values += get_input_values(added_node)
    _register_new_weights(used_values, context.model.graph)
    return GraphChange(removed_names, nested_nodes, replaced_tensors)


def _redirect_uses(replacements: Replacements) -> dict[str, str]:
    """Make the consumers of each old value read the new one. Returns the new name by old name."""
    replaced_tensors = {}
    for old_value, new_value in reversed(replacements.items()):
        if old_value.is_graph_output():
            _copy_declaration(old_value, new_value)
        elif new_value.name is None:
            new_value.name = old_value.name
        for consumer, index in old_value.uses():
            replace_input(consumer, index, new_value)
        old_value.replace_all_uses_with(new_value, replace_graph_outputs=True)
        replaced_tensors[str(old_value.name)] = str(new_value.name)
    return replaced_tensors


def _copy_declaration(output: ir.Value, new_value: ir.Value) -> None:
    """The model's interface keeps its names and types."""
    new_value.name = output.name
    new_value.type = output.type
    new_value.shape = output.shape
    new_value.doc_string = output.doc_string
    new_value.meta.update(output.meta)
    new_value.metadata_props.update(output.metadata_props)


def _select_used_nodes(pending_nodes: Sequence[ir.Node]) -> list[ir.Node]:
    used_nodes = []
    for node in reversed(pending_nodes):
        if all(map(is_unused, node.outputs)):
            detach_nodes([node])
        else:
            used_nodes.append(node)
    return used_nodes[::-1]


def _disconnect_unused_nodes(replaced_node: ir.Node) -> list[ir.Node]:
    """Detach `replaced_node`, and then each op that becomes unused. Unused weights are deleted."""
    unused_nodes: dict[ir.Node, None] = {}
    candidates = [replaced_node]
    while candidates:
        node = candidates.pop()
        if node in unused_nodes or not all(map(is_unused, node.outputs)):
            continue
        unused_nodes[node] = None
        input_values = get_input_values(node)
        detach_nodes([node])
        for value in filter(is_unused, input_values):
            if producer := value.producer():
                candidates.append(producer)
            elif value.is_initializer():
                assert isinstance(value.graph, ir.Graph)
                del value.graph.initializers[str(value.name)]
    return list(unused_nodes)


def detach_nodes(nodes: Iterable[ir.Node]) -> None:
    """Clear the inputs of `nodes` and of their subgraphs, so that they count as no consumers."""
    for node in nodes:
        for subgraph in get_subgraphs(node).values():
            detach_nodes(subgraph)
            for inner_node in subgraph:
                inner_node.graph = None  # marks it as removed, for the driver
        for index in range(len(node.inputs)):
            replace_input(node, index, None)


def _name_nodes(
    nodes: Sequence[ir.Node],
    replaced_node: ir.Node,
    free_names: set[str],
    op_names: UniqueNameGenerator,
) -> None:
    """A new op gets the scope and the source line of `replaced_node`."""
    # Some exporters join the names of fused ops with ";".
    first_name = str(replaced_node.name).partition(";")[0]
    scope, separator, _ = first_name.rpartition("/")
    for node in nodes:
        if node.name not in free_names:
            node.name = op_names.generate_name(node.name or f"{scope}{separator}{node.op_type}")
        free_names.discard(str(node.name))
        if not node.metadata_props:
            node.metadata_props.update(replaced_node.metadata_props)


def _name_values(nodes: Sequence[ir.Node], tensor_names: UniqueNameGenerator) -> None:
    for node in nodes:
        for role, values in (("output", node.outputs), ("input", node.inputs)):
            for index, value in enumerate(values):
                if value is not None and value.name is None:
                    value.name = tensor_names.generate_name(f"{node.name}_{role}_{index}")


def _register_new_weights(values: Iterable[ir.Value], graph: ir.Graph) -> None:
    for value in values:
        if value.graph is None and value.const_value is not None and not is_unused(value):
            graph.register_initializer(value)
