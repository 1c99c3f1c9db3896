"""Which tensors an in-place op mutates, and how its kernel stays pure.

An op such as `add_` mutates its argument and every view of it. Its kernel runs on a copy of that
storage, and the views that later ops read are rebuilt on the copy. So later ops see the update,
and tensors that were already displayed do not.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch
from networkx.utils import UnionFind

from graphlab.formats.torch import quantized
from graphlab.formats.torch.calls import InputReference, get_call, iterate_leaves
from graphlab.model.graph import get_input_values, get_output_values

type SchemaLookup = Callable[[ir.Node], torch.FunctionSchema | None]

_UNDECLARED_ALIASING_OPS = {
    "_unsafe_view",
    "alpha_dropout",
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
    "broadcast_tensors",
    "cond",
    "data",
    "dropout",
    "einsum",
    "feature_alpha_dropout",
    "feature_dropout",
    "meshgrid",
    "sum_to_size",
    "type_as",
    "unsafe_chunk",
    "unsafe_split",
    "unsafe_split_with_sizes",
    "while_loop",
}
"""These may return an argument or a view of it, although their schemas do not declare that."""

_UNDECLARED_MUTATING_OPS = {
    "_batch_norm_impl_index",
    "batch_norm",
    "cudnn_batch_norm",
    "instance_norm",
    "native_batch_norm",
}
"""In training mode these update their running statistics, which their schemas do not declare."""


@dataclass
class MutationEffects:
    """The effects of all in-place ops of a graph."""

    mutated_values: dict[ir.Node, list[ir.Value]] = field(default_factory=dict)
    """For each in-place op, the earlier values that it may mutate and that are still live."""
    aliased_values: set[ir.Value] = field(default_factory=set)
    """The values that are mutated together with another one."""


class _AliasGroups:
    """Disjoint sets of values that may share a storage. Each set keeps its insertion order."""

    def __init__(self) -> None:
        self._roots: Any = UnionFind()
        self._members_by_root: dict[ir.Value, list[ir.Value]] = {}

    def find_aliases(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        """The members of the group of each of `values`, concatenated."""
        aliases = []
        for value in values:
            aliases += self._members_by_root.get(self._roots[value], [value])
        return aliases

    def merge_groups(self, values: Sequence[ir.Value]) -> None:
        members = []
        for value in values:
            members += self._members_by_root.pop(self._roots[value], [value])
        self._roots.union(*values)
        self._members_by_root[self._roots[values[0]]] = list(dict.fromkeys(members))


def analyze_mutations(graph: ir.Graph, get_schema: SchemaLookup) -> MutationEffects:
    """Find the values that each in-place op of `graph` mutates, directly or through a view."""
    effects = MutationEffects()
    schemas = {node: get_schema(node) for node in graph}
    mutated_inputs = {node: _find_mutated_inputs(node, schemas[node]) for node in graph}
    if not any(mutated_inputs.values()):
        return effects

    last_use_indices = _find_last_use_indices(graph)
    groups = _AliasGroups()
    for index, node in enumerate(graph):
        aliases = groups.find_aliases(mutated_inputs[node])
        live_aliases = [value for value in aliases if last_use_indices.get(value, -1) > index]
        if live_aliases:
            effects.mutated_values[node] = list(dict.fromkeys(live_aliases))
            if len(aliases) > 1:
                effects.aliased_values.update(aliases)
        if aliased_values := _find_aliased_values(node, schemas[node]):
            groups.merge_groups(aliased_values)
    return effects


def _find_last_use_indices(graph: ir.Graph) -> dict[ir.Value, int]:
    """The index of the last consumer of each value. A graph output is live past the last op."""
    last_use_indices = {}
    for index, node in enumerate(graph):
        for value in get_input_values(node):
            last_use_indices[value] = index
    for value in graph.outputs:
        last_use_indices[value] = len(graph)
    return last_use_indices


def find_mutated_weights(graph: ir.Graph, get_schema: SchemaLookup) -> list[ir.Value]:
    """The weights that an in-place op mutates, directly or through a view."""
    base_weights_by_value = {weight: [weight] for weight in graph.initializers.values()}
    mutated_weights = []
    for node in graph:
        schema = get_schema(node)
        for value in _find_mutated_inputs(node, schema):
            mutated_weights += base_weights_by_value.get(value, [])
        base_weights = []
        for value in _find_aliased_values(node, schema):
            base_weights += base_weights_by_value.get(value, [])
        if base_weights:
            base_weights_by_value.update(dict.fromkeys(get_output_values(node), base_weights))
    return list(dict.fromkeys(mutated_weights))


def find_mutated_input_indices(node: ir.Node, schema: torch.FunctionSchema | None) -> list[int]:
    """The indices of the inputs that `node` writes to."""
    if schema is None:
        return []
    if node.op_type in _UNDECLARED_MUTATING_OPS:
        if not _is_in_training_mode(node):
            return []
        return _find_input_indices(node, schema, _is_running_statistic)
    if not schema.is_mutable:
        return []
    return _find_input_indices(node, schema, _is_mutable_parameter)


def _find_mutated_inputs(node: ir.Node, schema: torch.FunctionSchema | None) -> list[ir.Value]:
    return [get_input_values(node)[index] for index in find_mutated_input_indices(node, schema)]


def _find_aliased_values(node: ir.Node, schema: torch.FunctionSchema | None) -> list[ir.Value]:
    """The inputs and outputs of `node` that may share a storage."""
    if node.op_type in _UNDECLARED_ALIASING_OPS:
        return get_input_values(node) + get_output_values(node)
    if schema is None or not any(result.alias_info for result in schema.returns):
        return []
    inputs = get_input_values(node)
    indices = _find_input_indices(node, schema, _is_aliased_parameter)
    return [inputs[index] for index in indices] + get_output_values(node)


def _is_in_training_mode(node: ir.Node) -> bool:
    arguments = dict(get_call(node).arguments)
    return bool(arguments.get("training") or arguments.get("use_input_stats"))


def _is_running_statistic(parameter: torch.Argument) -> bool:
    return parameter.name.startswith("running_")


def _is_aliased_parameter(parameter: torch.Argument) -> bool:
    return parameter.alias_info is not None


def _is_mutable_parameter(parameter: torch.Argument) -> bool:
    return parameter.alias_info is not None and parameter.alias_info.is_write


def _find_input_indices(
    node: ir.Node, schema: torch.FunctionSchema, predicate: Callable[[torch.Argument], bool]
) -> list[int]:
    """The indices of the inputs that are passed for the parameters which satisfy `predicate`."""
    call = get_call(node)
    parameters = schema.arguments
    trees_by_name = {}
    for parameter, (_, tree) in zip(parameters, call.positional, strict=False):
        trees_by_name[parameter.name] = tree
    trees_by_name.update(call.keywords)
    trees = [trees_by_name.get(parameter.name) for parameter in parameters if predicate(parameter)]
    return [leaf.index for leaf in iterate_leaves(trees) if isinstance(leaf, InputReference)]


def copy_mutated_storages(arguments: Sequence[Any], mutated_indices: Iterable[int]) -> list[Any]:
    """`arguments`, with all views of each mutated tensor's storage moved to one copy of it."""
    storage_copies = {}
    for index in mutated_indices:
        storage = arguments[index].untyped_storage()
        if storage.data_ptr() not in storage_copies:
            storage_copies[storage.data_ptr()] = storage.clone()

    # A tensor that is passed twice stays one tensor, since an op may resize it.
    views_by_id: dict[int, torch.Tensor] = {}
    for argument in arguments:
        if not isinstance(argument, torch.Tensor) or id(argument) in views_by_id:
            continue
        storage_copy = storage_copies.get(argument.untyped_storage().data_ptr())
        if storage_copy is not None:
            views_by_id[id(argument)] = _rebuild_view(argument, storage_copy)
    return [views_by_id.get(id(argument), argument) for argument in arguments]


def _rebuild_view(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    """A tensor with the type, offset, shape and strides of `tensor`, on `storage`."""
    view = quantized.copy_quantized_tensor(tensor) if tensor.is_quantized else tensor.new_empty(0)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
