"""Passes that clean up all of a model's constants in one step."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable

import onnx_ir as ir

from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.formats.onnx.single_op import find_called_functions
from graphlab.formats.onnx.weights import read_prefix_bytes, read_raw_bytes
from graphlab.model.graph import (
    create_weight,
    get_constant_tensor,
    is_constant_op,
    is_unused,
    walk_nodes,
)
from graphlab.rewriting.pass_types import InPlacePass, Step


@InPlacePass
def store_constants(context: OnnxContext) -> Step | None:
    """A Constant op is a weight written as an op. Storing it as a weight removes the op."""
    graph = context.model.graph
    removed_names = []
    for node in list(filter(is_constant_op, walk_nodes(graph))):
        (output,) = node.outputs
        tensor = get_constant_tensor(output)
        if tensor is None or output.is_graph_output():
            continue
        weight = create_weight(output.name, tensor)
        graph.register_initializer(weight)
        output.replace_all_uses_with(weight)
        assert node.graph is not None
        node.graph.remove(node)
        removed_names.append(str(node.name))
    return Step("store_constants", removed_names, [], {}) if removed_names else None


@InPlacePass
def merge_weights(context: OnnxContext) -> Step | None:
    """Weights of the same type, shape and bytes are stored once.

    One that is also an input stays, as it may be fed. So does one that the runtime overwrites.
    """
    graph = context.model.graph
    constants: list[ir.Value] = []
    for scope in (graph, *graph.subgraphs()):
        constants += filter(context.is_constant, scope.initializers.values())
    numeric_weights = [weight for weight in constants if weight.dtype != ir.DataType.STRING]
    replaced_tensors = {}
    for first_weight, *duplicates in _group_equal_weights(numeric_weights):
        for duplicate in duplicates:
            if duplicate.is_graph_output():
                continue
            if first_weight.graph is not graph:  # every subgraph can read the main graph's weights
                if first_weight.is_graph_output():
                    break
                _remove_weight(first_weight)
                graph.register_initializer(first_weight)
            duplicate.replace_all_uses_with(first_weight)
            _remove_weight(duplicate)
            replaced_tensors[str(duplicate.name)] = str(first_weight.name)
    return Step("merge_weights", [], [], replaced_tensors) if replaced_tensors else None


def _remove_weight(weight: ir.Value) -> None:
    assert isinstance(weight.graph, ir.Graph)
    del weight.graph.initializers[str(weight.name)]


def _group_equal_weights(weights: list[ir.Value]) -> list[list[ir.Value]]:
    """The groups of two or more equal weights."""
    groups = [weights]
    # The cheapest key comes first, so that most weights are never read entirely.
    for compute_key in (_get_dtype_and_shape, read_prefix_bytes, _compute_digest):
        refined_groups = []
        for group in groups:
            refined_groups += _group_by_key(group, compute_key)
        groups = refined_groups
    return groups


def _group_by_key(
    weights: list[ir.Value], compute_key: Callable[[ir.TensorProtocol], Hashable]
) -> list[list[ir.Value]]:
    weights_by_key = defaultdict(list)
    for weight in weights:
        assert weight.const_value is not None
        weights_by_key[compute_key(weight.const_value)].append(weight)
    return [group for group in weights_by_key.values() if len(group) > 1]


def _get_dtype_and_shape(tensor: ir.TensorProtocol) -> Hashable:
    return tensor.dtype, tensor.shape.numpy()


def _compute_digest(tensor: ir.TensorProtocol) -> Hashable:
    return hashlib.sha256(read_raw_bytes(tensor)).digest()


@InPlacePass
def remove_unused(context: OnnxContext) -> Step | None:
    """Weights that no op reads, and functions that no op calls, are removed."""
    weight_count = _remove_unused_weights(context.model.graph)
    function_count = _remove_unused_functions(context.model.ir)
    return Step("remove_unused", [], [], {}) if weight_count or function_count else None


@InPlacePass
def remove_unused_functions(context: OnnxContext) -> Step | None:
    """Functions that no op calls are removed."""
    function_count = _remove_unused_functions(context.model.ir)
    return Step("remove_unused_functions", [], [], {}) if function_count else None


def _remove_unused_weights(main_graph: ir.Graph) -> int:
    """Returns the number of removed weights."""
    removed_count = 0
    for graph in (main_graph, *main_graph.subgraphs()):
        for name, weight in list(graph.initializers.items()):
            if is_unused(weight):
                del graph.initializers[name]
                removed_count += 1
    return removed_count


def _remove_unused_functions(model: ir.Model) -> int:
    """Remove them with the opset imports that only they needed. Returns their number."""
    if not model.functions:
        return 0
    unused_ids = set(model.functions)
    for node in model.graph:
        unused_ids -= {function.identifier() for function in find_called_functions(model, node)}
    unused_domains = {model.functions.pop(function_id).domain for function_id in unused_ids}
    for graph in (model.graph, *model.functions.values()):
        unused_domains -= {node.domain for node in walk_nodes(graph)}
    for domain in unused_domains - {""}:
        model.opset_imports.pop(domain, None)
    return len(unused_ids)
