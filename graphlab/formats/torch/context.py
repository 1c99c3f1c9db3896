"""The rewrite context of aten graphs, which updates each `Call` and the model's `Interface`."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import onnx_ir as ir

from graphlab.formats.torch.calls import Argument, TorchConstant, get_call, has_leaf, is_scalar
from graphlab.formats.torch.interface import get_interface
from graphlab.formats.torch.quantization_params import get_recorded_qparams
from graphlab.model import TensorType
from graphlab.model.graph import get_attributes, get_defined_values
from graphlab.rewriting.attributes import create_untyped_attribute, find_changed_attributes
from graphlab.rewriting.context import Context, require_same_inputs
from graphlab.rewriting.op_catalog import OpCatalog
from graphlab.rewriting.pass_types import MatchFailure, require


class TorchContext(Context):
    def create_catalog(self) -> OpCatalog:
        from graphlab.formats.torch.op_catalog import TorchCatalog  # other edits need no PyTorch

        return TorchCatalog(self)

    @cached_property
    def is_editable(self) -> bool:
        """Buffer updates and recorded scales describe tensors that an edit may replace."""
        if get_interface(self.model.ir).buffer_updates:
            return False
        return not any(map(get_recorded_qparams, get_defined_values(self.model.graph)))

    def convert_attribute(self, node: ir.Node, name: str, value: object) -> object:
        """An op omits the arguments that have their default values, but they may be set."""
        is_stated = get_attributes(node).get(name) is not None
        domains = {} if is_stated else self.create_catalog().get_attribute_domains(node)
        if name not in domains or value is None:
            return super().convert_attribute(node, name, value)
        domain = domains[name]
        example = domain.value
        if example is None:
            example = domain.choices[0] if domain.choices else domain.element_type()
        return create_untyped_attribute(ir.Attr(name, ir.AttributeType.UNDEFINED, example), value)

    def finalize_node(self, node: ir.Node, original: ir.Node | None) -> None:
        """The runtime and the generated code read the `Call`. The attributes only display it."""
        if original is None:
            raise MatchFailure("a new aten op must be a copy, from context.like")
        require_same_inputs(node, original)
        call = get_call(original)
        changed_values = find_changed_attributes(node, original, allows_additions=True)
        stated_names = {name for name, _ in call.arguments}
        new_keywords = [item for item in changed_values.items() if item[0] not in stated_names]
        for name, _ in new_keywords:
            is_argument = name in self.create_catalog().get_attribute_domains(original)
            require(is_argument, "only a named argument can be set")
        node.meta["call"] = dataclasses.replace(
            call,
            positional=_replace_arguments(call.positional, changed_values),
            keywords=_replace_arguments(call.keywords, changed_values) + new_keywords,
        )
        for value, original_value in zip(node.outputs, original.outputs, strict=True):
            value.meta.update(original_value.meta)

    def get_bypass_value(self, node: ir.Node, source: ir.Value) -> ir.Value:
        require(
            is_scalar(source) == is_scalar(node.outputs[0]),
            "only one of its input and its output is a tensor",
        )
        return super().get_bypass_value(node, source)

    def declare_output(self, value: ir.Value, tensor_type: TensorType) -> None:
        super().declare_output(value, tensor_type)
        interface = get_interface(self.model.ir)
        results = interface.results
        if isinstance(results, dict) and value.name not in results:
            interface.results = results | {value.name: value}
        elif isinstance(results, list | tuple):
            interface.results = (*results, value)
        else:
            interface.results = (results, value)

    def update_interface(self) -> None:
        """Point the nested arguments and results at the values that now have their names."""
        graph = self.model.graph
        interface = get_interface(self.model.ir)
        values_by_name = _index_values_by_name(graph)
        graph.meta["interface"] = dataclasses.replace(
            interface,
            arguments=_rebind_values(interface.arguments, values_by_name),
            results=_rebind_values(interface.results, values_by_name),
        )
        for subgraph in graph.subgraphs():
            values_by_name = _index_values_by_name(subgraph)
            subgraph.meta["results"] = _rebind_values(subgraph.meta["results"], values_by_name)


def _replace_arguments(arguments: list[Argument], values: Mapping[str, Any]) -> list[Argument]:
    new_arguments = []
    for name, tree in arguments:
        if name in values:
            require(not has_leaf(tree, TorchConstant), f"{name} is a torch object, not a number")
        new_arguments.append((name, values.get(name, tree)))
    return new_arguments


def _index_values_by_name(graph: ir.Graph) -> dict[str | None, ir.Value]:
    return {value.name: value for value in get_defined_values(graph)}


def _rebind_values(tree: Any, values_by_name: Mapping[str | None, ir.Value]) -> Any:
    if isinstance(tree, ir.Value):
        return values_by_name[tree.name]
    if isinstance(tree, dict):
        return {key: _rebind_values(item, values_by_name) for key, item in tree.items()}
    if isinstance(tree, list):
        return [_rebind_values(item, values_by_name) for item in tree]
    if isinstance(tree, tuple):
        return tuple(_rebind_values(item, values_by_name) for item in tree)
    return tree
