"""State that lasts from one call to the next: resource variables, and variable tensors.

Op by op, a model starts from its initial state. The data of a variable's handle is then the
variable's contents, which READ_VARIABLE returns and ASSIGN_VARIABLE overwrites in place.
"""

from collections import Counter
from collections.abc import Iterable

import onnx_ir as ir

from graphlab.formats.tflite.records import get_tensor_record, is_built_in_op, is_resource
from graphlab.model.graph import get_input_values, get_subgraphs, walk_nodes

RANDOM_OP_TYPES = ("MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM")
_HANDLE_CONSUMERS = ("ASSIGN_VARIABLE", "HASHTABLE_FIND", "HASHTABLE_SIZE", "READ_VARIABLE")


def list_state_names(graph: ir.Graph) -> list[str]:
    """The variables that a call of `graph` updates."""
    names = []
    for node in _walk_call_nodes(graph):
        names += [str(value.name) for value in _get_updated_values(node)]
    return list(dict.fromkeys(names))


def has_state(nodes: Iterable[ir.Node]) -> bool:
    """Whether a second call of an interpreter may give other results than the first."""
    for node in _walk_call_nodes(nodes):
        if _get_updated_values(node) or is_built_in_op(node, *RANDOM_OP_TYPES):
            return True
    return False


def find_indivisible_op(graph: ir.Graph) -> ir.Node | None:
    """The first op that would give a wrong result in an interpreter of its own, if any."""
    handle_counts: Counter[tuple[str | None, ...]] = Counter()
    for node in _walk_call_nodes(graph):
        if is_built_in_op(node, "VAR_HANDLE"):
            key = tuple(map(node.attributes.get_string, ("container", "shared_name")))
            handle_counts[key] += 1
            if handle_counts[key] > 1:
                return node
        if _has_shared_state(node, is_in_body=node.graph is not graph):
            return node
    return None


def _has_shared_state(node: ir.Node, is_in_body: bool) -> bool:
    if any(get_tensor_record(value).type_name == "VARIANT" for value in node.outputs):
        return True
    if any(map(is_resource, node.inputs)):
        if is_in_body or not is_built_in_op(node, *_HANDLE_CONSUMERS):
            return True
    for value in get_input_values(node):
        if get_tensor_record(value).is_variable:
            if is_in_body or len(value.consumers()) > 1 or value.is_graph_output():
                return True
    return False


def _get_updated_values(node: ir.Node) -> list[ir.Value]:
    inputs = get_input_values(node)
    if is_built_in_op(node, "ASSIGN_VARIABLE"):
        return inputs[:1]
    return [value for value in inputs if get_tensor_record(value).is_variable]


def _walk_call_nodes(nodes: Iterable[ir.Node]) -> Iterable[ir.Node]:
    """The ops that each call may run, which excludes those that initialize the state."""
    for node in nodes:
        if is_built_in_op(node, "CALL_ONCE"):
            continue
        yield node
        for body in get_subgraphs(node).values():
            yield from walk_nodes(body)
