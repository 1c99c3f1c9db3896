"""The FLOPs, memory traffic and parameters of ops, from their shapes and traits."""

import onnx_ir as ir

from graphlab.model.dialect import ModelWithDialect, walk_nested_nodes
from graphlab.model.flops import OpShapes, StaticShape
from graphlab.model.functions import FUNCTIONS
from graphlab.model.graph import (
    get_attributes,
    get_input_values,
    get_output_values,
    get_stored_tensor,
    get_subgraphs,
    is_constant_op,
    walk_nodes,
)
from graphlab.model.parameters import is_parameter
from graphlab.model.traits import MemoryAccess, OpTraits


def count_flops(model: ModelWithDialect, node: ir.Node) -> int | None:
    """Return the floating-point operations of `node`. A multiply-add counts as two.

    An op without a formula counts one per element. The result is None if a shape is not static, if
    the op has a subgraph, or if its inputs and attributes do not fit its formula.
    """
    output_values = get_output_values(node)
    values = [*get_input_values(node), *output_values]
    if get_subgraphs(node) or any(model.types[value].size is None for value in values):
        return None

    traits = model.dialect.get_traits(node)
    input_shapes = [_get_static_shape(model, value) for value in node.inputs]
    output_shapes = [_get_static_shape(model, value) for value in output_values]
    weight_shapes = [
        shape for index, shape in enumerate(input_shapes) if index in traits.weight_inputs
    ]
    op = OpShapes(node, input_shapes, output_shapes, weight_shapes, get_attributes(node))
    try:
        return traits.flop_formula(op) + _count_fused_flops(op, traits)
    except LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError:
        return None  # an invalid op, or a custom one that has a standard name


def _get_static_shape(model: ModelWithDialect, value: ir.Value | None) -> StaticShape:
    if value is None:
        return ()
    return tuple(map(int, model.types[value].shape or ()))


def _count_fused_flops(op: OpShapes, traits: OpTraits) -> int:
    """Each fused function costs what it would as a separate op on the output."""
    fused_op = op._replace(inputs=op.outputs[:1])
    flop_count = 0
    for function in traits.fused_functions:
        fused_traits = FUNCTIONS.get(function) or OpTraits(function)
        flop_count += fused_traits.flop_formula(fused_op)
    return flop_count


def count_bytes(model: ModelWithDialect, node: ir.Node) -> int | None:
    """Return the bytes that `node` reads and writes, or None if a shape is not static."""
    memory_access = model.dialect.get_traits(node).memory_access
    if memory_access is MemoryAccess.NONE:
        return 0
    written_values = get_output_values(node)
    read_values = get_input_values(node)
    if memory_access is MemoryAccess.PARTIAL:
        read_values = written_values
    total_bytes = 0
    for value in (*read_values, *written_values):
        byte_count = model.types[value].nbytes
        if byte_count is None:
            return None
        total_bytes += byte_count
    return total_bytes


def count_parameters(model: ModelWithDialect) -> dict[ir.Node, int]:
    """Return the parameter count of each op in the main graph. Their sum is the model's.

    A shared weight is charged to its first consumer. The weights of a subgraph or a function are
    charged to the op that holds or first calls it.
    """
    counts = {}
    visited_values: set[ir.Value] = set()
    visited_functions: set[ir.Function] = set()
    for node in model.ir.graph:
        counts[node] = 0
        for consumer in walk_nested_nodes(model.ir, node, visited_functions):
            for index, value in enumerate(consumer.inputs):
                if value is None or value in visited_values:
                    continue
                tensor = get_stored_tensor(value)
                if tensor is None or index in model.dialect.get_traits(consumer).setting_inputs:
                    continue
                visited_values.add(value)
                if is_parameter(model, value, tensor):
                    counts[node] += model.dialect.count_weight_elements(consumer, index, tensor)
    return counts


def count_stored_elements(model: ModelWithDialect) -> int:
    """Return the element count of all tensors that the main graph and its subgraphs store.

    Unlike the parameter count, it includes settings and unread tensors, so it suits size limits.
    """
    values = list(model.ir.graph.initializers.values())
    for node in walk_nodes(model.ir.graph):
        if is_constant_op(node):
            values += node.outputs
        for subgraph in get_subgraphs(node).values():
            values += subgraph.initializers.values()
    tensors = map(get_stored_tensor, values)
    return sum(tensor.size for tensor in tensors if tensor is not None)
