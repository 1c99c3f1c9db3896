"""Find the other places in a graph that have the op types and the edges of some ops."""

from collections.abc import Sequence

import onnx_ir as ir

type Signature = tuple[tuple[str, str], ...]
"""The domain and the type of each op."""


def get_signature(nodes: Sequence[ir.Node]) -> Signature:
    return tuple((node.domain, node.op_type) for node in nodes)


def find_instances(pattern: Sequence[ir.Node], nodes: Sequence[ir.Node]) -> list[list[ir.Node]]:
    """Return the disjoint instances among `nodes` of `pattern`, whose last op reads the others."""
    unused_nodes = set(nodes)
    instances = []
    for node in nodes:
        instance = _match_pattern(pattern, node)
        if instance and unused_nodes.issuperset(instance):
            unused_nodes.difference_update(instance)
            instances.append(instance)
    return instances


def _match_pattern(pattern: Sequence[ir.Node], last_node: ir.Node) -> list[ir.Node] | None:
    """Return the op for each op of `pattern`, or None if the ops before `last_node` differ."""
    matches = {pattern[-1]: last_node}
    for pattern_node in reversed(pattern):
        node = matches.get(pattern_node)
        if node is None or get_signature([node]) != get_signature([pattern_node]):
            return None
        for pattern_input, node_input in zip(pattern_node.inputs, node.inputs, strict=False):
            pattern_producer = pattern_input.producer() if pattern_input else None
            producer = node_input.producer() if node_input else None
            if pattern_producer is None or producer is None:
                continue
            if pattern_producer in pattern:
                if matches.setdefault(pattern_producer, producer) is not producer:
                    return None
    return [matches[pattern_node] for pattern_node in pattern]
