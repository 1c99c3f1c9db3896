"""Choose the layout of each op in a region of layout-agnostic ops, to minimize the Transposes.

An op keeps its layout or takes the permuted one. A tensor needs a Transpose if its producer and its
consumers do not all agree. The best assignment is therefore a minimum cut between the two layouts.
"""

from collections.abc import Container, Hashable

import onnx_ir as ir

from graphlab.formats.onnx.rules.axis_permutation import (
    LAYOUT_AGNOSTIC_OPS,
    Permutation,
    PermutedOp,
    get_data_inputs,
    invert_permutation,
    permute_op,
)
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.formats.onnx.shape_inference.value_info import SymbolicDim
from graphlab.model.graph import get_constant_tensor, get_output_values, has_single_consumer
from graphlab.rewriting.pass_types import MatchFailure

type LayoutAssignment = dict[ir.Node, Permutation | None]
"""For each op of a region, the permutation that moves past it, or None if its layout stays."""

# The two terminals of the cut.
_ORIGINAL = "original layout"
_PERMUTED = "permuted layout"


def assign_layouts(
    start_node: ir.Node, assigned_nodes: Container[ir.Node], context: OnnxContext
) -> LayoutAssignment:
    """The assignment for the region of `start_node`, which ends at `assigned_nodes`."""
    region = _find_region(start_node, assigned_nodes)
    best_assignment: LayoutAssignment = dict.fromkeys(region)
    max_removed_count = 0
    for permutation in _find_boundary_permutations(region, context):
        removed_count, permuted_nodes = _cut_region(region, permutation, context)
        if removed_count > max_removed_count:
            max_removed_count = removed_count
            best_assignment = dict.fromkeys(region)
            best_assignment.update(dict.fromkeys(permuted_nodes, permutation))
    return best_assignment


def get_transpose_permutation(node: ir.Node | None, context: OnnxContext) -> Permutation | None:
    """The permutation of `node`, or None unless it is a Transpose with a known one."""
    if node is None or node.op_type != "Transpose" or node.domain:
        return None
    if permutation := node.attributes.get_ints("perm"):
        return tuple(permutation)
    shape = context.get_shape(node.inputs[0])
    return None if shape is None else tuple(reversed(range(len(shape))))


def find_equivalent_reshape(
    value: ir.Value, permutation: Permutation, context: OnnxContext
) -> list[SymbolicDim] | None:
    """The shape of `value` in the permuted layout, if a Reshape with a constant target gives it.

    That holds if only axes of size 1 move, as for a scale of shape [batch, 1, 1, channels].
    """
    shape = context.shape(value)
    padded_shape = (1,) * (len(permutation) - len(shape)) + shape
    source_axes = invert_permutation(permutation)
    wide_axes = [axis for axis in source_axes if padded_shape[axis] != 1]
    dynamic_dims = [dim for dim in shape if isinstance(dim, str)]
    if wide_axes != sorted(wide_axes) or len(dynamic_dims) > 1 or 0 in shape:
        return None
    return [padded_shape[axis] for axis in source_axes]


def _find_region(start_node: ir.Node, assigned_nodes: Container[ir.Node]) -> list[ir.Node]:
    """The layout-agnostic ops that are connected to `start_node`, within its graph."""
    region = {start_node: None}
    pending_nodes = [start_node]
    while pending_nodes:
        node = pending_nodes.pop()
        neighbors = [value.producer() for value in get_data_inputs(node)]
        for neighbor in (*neighbors, *node.successors()):
            if neighbor is None or neighbor in region or neighbor in assigned_nodes:
                continue
            is_agnostic = neighbor.op_type in LAYOUT_AGNOSTIC_OPS and not neighbor.domain
            if is_agnostic and neighbor.graph is start_node.graph:
                region[neighbor] = None
                pending_nodes.append(neighbor)
    return list(region)


def _find_boundary_permutations(region: list[ir.Node], context: OnnxContext) -> list[Permutation]:
    """The permutations that the Transposes before `region` apply, and those after it undo."""
    permutations = []
    for node in region:
        for value in get_data_inputs(node):
            if permutation := get_transpose_permutation(value.producer(), context):
                permutations.append(permutation)
        for consumer in node.successors():
            if permutation := get_transpose_permutation(consumer, context):
                permutations.append(invert_permutation(permutation))
    return list(dict.fromkeys(permutations))


def _cut_region(
    region: list[ir.Node], permutation: Permutation, context: OnnxContext
) -> tuple[int, list[ir.Node]]:
    """The number of Transposes that can be removed, and the fewest ops to permute for that."""
    permuted_ops = {}
    for node in region:
        try:
            permuted_ops[node] = permute_op(node, permutation, context)
        except MatchFailure:
            continue
    values: list[ir.Value] = []
    for node in permuted_ops:
        values += [*get_data_inputs(node), *get_output_values(node)]
    endpoints_by_value = {}
    for value in dict.fromkeys(values):
        if not _is_free_to_permute(value, permuted_ops, permutation, context):
            endpoints_by_value[value] = _find_endpoints(value, permuted_ops, permutation, context)
    transpose_count = 0
    for value, endpoints in endpoints_by_value.items():
        if _PERMUTED in endpoints and len(endpoints) > 1:
            transpose_count += _get_cut_cost(value)
    if not transpose_count:
        return 0, []
    min_transpose_count, permuted_side = _compute_minimum_cut(endpoints_by_value)
    permuted_nodes = [node for node in permuted_ops if node in permuted_side]
    return transpose_count - min_transpose_count, permuted_nodes


def _is_free_to_permute(
    value: ir.Value,
    permuted_ops: dict[ir.Node, PermutedOp],
    permutation: Permutation,
    context: OnnxContext,
) -> bool:
    """Whether `value` enters the region, and needs no Transpose to change its layout."""
    producer = value.producer()
    if producer in permuted_ops or get_transpose_permutation(producer, context):
        return False
    if context.is_updated_in_place(value):
        return False
    tensor = get_constant_tensor(value)
    if tensor is not None:
        return has_single_consumer(value) or tensor.nbytes <= context.max_growth_bytes
    return find_equivalent_reshape(value, permutation, context) is not None


def _find_endpoints(
    value: ir.Value,
    permuted_ops: dict[ir.Node, PermutedOp],
    permutation: Permutation,
    context: OnnxContext,
) -> set[Hashable]:
    """The ops of the region that produce or read `value`, and the layouts that other ops require.

    A Transpose with another permutation requires none, since it merges with a new one.
    """
    endpoints: set[Hashable] = set()
    producer = value.producer()
    producer_permutation = get_transpose_permutation(producer, context)
    if producer in permuted_ops and permuted_ops[producer].permutes_outputs:
        endpoints.add(producer)
    elif producer_permutation == permutation:
        endpoints.add(_PERMUTED)
    elif producer_permutation is None or len(producer_permutation) != len(permutation):
        endpoints.add(_ORIGINAL)
    if value.is_graph_output():
        endpoints.add(_ORIGINAL)
    for consumer, _ in value.uses():
        consumer_permutation = get_transpose_permutation(consumer, context)
        if consumer in permuted_ops and value in get_data_inputs(consumer):
            endpoints.add(consumer)
        elif consumer_permutation is None or _is_read_by(consumer.outputs[0], permuted_ops):
            # A Transpose between two ops of the region counts once, as the producer of its output.
            endpoints.add(_ORIGINAL)
        elif invert_permutation(consumer_permutation) == permutation:
            endpoints.add(_PERMUTED)
    return endpoints


def _is_read_by(value: ir.Value, nodes: Container[ir.Node]) -> bool:
    return any(consumer in nodes for consumer in value.consumers())


def _compute_minimum_cut(
    endpoints_by_value: dict[ir.Value, set[Hashable]],
) -> tuple[int, set[Hashable]]:
    """The fewest values whose endpoints must disagree, and the smallest permuted side for that."""
    import networkx as nx

    network: nx.DiGraph[Hashable] = nx.DiGraph()
    network.add_nodes_from([_ORIGINAL, _PERMUTED])
    for value, endpoints in endpoints_by_value.items():
        # Every path between two endpoints passes this edge. The others have infinite capacity.
        network.add_edge((value, "in"), (value, "out"), capacity=_get_cut_cost(value))
        for endpoint in endpoints:
            network.add_edge(endpoint, (value, "in"))
            network.add_edge((value, "out"), endpoint)
    cut_size, (_, permuted_side) = nx.minimum_cut(network, _ORIGINAL, _PERMUTED)
    return int(cut_size), permuted_side


def _get_cut_cost(value: ir.Value) -> int:
    """A Transpose between a QuantizeLinear and its DequantizeLinear would hide the pair."""
    producer = value.producer()
    return 2 if producer is not None and producer.op_type == "QuantizeLinear" else 1
