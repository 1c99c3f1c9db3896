"""Trace the kernels of ONNX Runtime's optimized graph back to the ops that they cover.

A fused kernel keeps the name of the last tensor that it replaces. It covers the ops from the
producer of that tensor, its anchor, back to those that earlier kernels cover.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import onnx_ir as ir

from graphlab.model.graph import find_ancestors, get_input_values, get_output_values, is_constant_op

_BLOCKED_LAYOUT_KERNEL_NAME = re.compile(r"(.*?)(_bn|_mul)?_nchwc(_token_\d+)?")
_FUSED_SUM_INPUT = 3
"""A convolution in the blocked layout adds this input to its output."""

NodesByKernel = dict[ir.Node, list[ir.Node]]


class KernelCoverage(NamedTuple):
    """The ops of the original graph that one op of the optimized graph replaces."""

    kernel: ir.Node
    ops: list[ir.Node]
    nearest_op: ir.Node
    """The op that represents the kernel if `ops` is empty, as for a layout conversion."""


def map_kernels_to_nodes(original: ir.Graph, optimized: ir.Graph) -> Iterator[KernelCoverage]:
    """The coverage of each kernel of `optimized`, in graph order."""
    nodes_by_name = {node.name: node for node in original}
    producers_by_name: dict[str | None, ir.Node] = {}
    for node in original:
        for value in get_output_values(node):
            producers_by_name[value.name] = node
    kernels = [kernel for kernel in optimized if not is_constant_op(kernel)]
    anchors = {
        kernel: _find_anchors(kernel, nodes_by_name, producers_by_name) for kernel in kernels
    }
    covered_ops = _assign_ops_to_kernels(original, anchors)
    nearest_ops = _find_nearest_ops(original, anchors)
    return (KernelCoverage(kernel, covered_ops[kernel], nearest_ops[kernel]) for kernel in kernels)


def _find_anchors(
    kernel: ir.Node,
    nodes_by_name: Mapping[str | None, ir.Node],
    producers_by_name: Mapping[str | None, ir.Node],
) -> list[ir.Node]:
    """The last of the original ops that `kernel` replaces."""
    output_names = [value.name for value in get_output_values(kernel)]
    producers = [producers_by_name[name] for name in output_names if name in producers_by_name]
    if producers:
        return list(dict.fromkeys(producers))  # a Split is the producer of each of its outputs
    # A kernel in the blocked layout has new outputs, and is named after that of its first op.
    blocked_match = _BLOCKED_LAYOUT_KERNEL_NAME.fullmatch(str(kernel.name))
    if blocked_match:
        node = producers_by_name.get(blocked_match[1])
    else:
        node = nodes_by_name.get(kernel.name)
    if node is None:
        return []
    if blocked_match and len(kernel.inputs) > _FUSED_SUM_INPUT:
        node = _find_consumer(node, ("Add", "Sum"))
    activation = kernel.attributes.get_string("activation")
    if activation and node.op_type != activation:
        node = _find_consumer(node, (activation,))
    return [node]


def _find_consumer(node: ir.Node, op_types: tuple[str, ...]) -> ir.Node:
    """The consumer of `node` with one of `op_types`, skipping Identity ops, or else `node`."""
    for consumer in node.successors():
        if consumer.op_type == "Identity":
            consumer = _find_consumer(consumer, op_types)
        if consumer.op_type in op_types:
            return consumer
    return node


def _assign_ops_to_kernels(original: ir.Graph, anchors: NodesByKernel) -> NodesByKernel:
    """Give each op to the first kernel, in the order of `original`, whose anchors depend on it."""
    node_indices = {node: index for index, node in enumerate(original)}

    def get_last_anchor_index(kernel: ir.Node) -> int:
        return max((node_indices[node] for node in anchors[kernel]), default=-1)

    assigned_ops = _find_folded_ops(original).difference(*anchors.values())
    ops_by_kernel = {}
    for kernel in sorted(anchors, key=get_last_anchor_index):
        outputs = []
        for anchor in anchors[kernel]:
            if anchor not in assigned_ops:
                outputs += get_output_values(anchor)
        ops = find_ancestors(outputs, lambda value: value.producer() in assigned_ops)
        ops_by_kernel[kernel] = sorted(ops, key=node_indices.__getitem__)
        assigned_ops.update(ops)
    return ops_by_kernel


def _find_folded_ops(graph: ir.Graph) -> set[ir.Node]:
    """The ops that depend on no graph input. The optimizer folds them, so they take no time."""
    folded_ops: set[ir.Node] = set()
    for node in graph:
        inputs = get_input_values(node)
        if all(value.producer() in folded_ops or value.is_initializer() for value in inputs):
            folded_ops.add(node)
    return folded_ops


def _find_nearest_ops(original: ir.Graph, anchors: NodesByKernel) -> dict[ir.Node, ir.Node]:
    """For each kernel: its first anchor, or else that of a consumer, or else the last op."""
    nearest_ops: dict[ir.Node, ir.Node] = {}
    for kernel in reversed(anchors):
        consumers = [consumer for consumer in kernel.successors() if consumer in nearest_ops]
        if anchors[kernel]:
            nearest_ops[kernel] = anchors[kernel][0]
        elif consumers:
            nearest_ops[kernel] = nearest_ops[consumers[0]]
        else:
            nearest_ops[kernel] = original[-1]
    return nearest_ops
