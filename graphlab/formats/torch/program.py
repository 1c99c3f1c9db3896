"""Convert PyTorch's serialized program to `onnx_ir`, for .pt2 files and live programs alike."""

from collections.abc import Callable
from typing import Any

import msgspec
import onnx_ir as ir

from graphlab.formats.torch import schema
from graphlab.formats.torch.calls import (
    OpTarget,
    TorchConstant,
    is_scalar,
    make_node,
    select_values,
)
from graphlab.formats.torch.graph_deserializer import GraphDeserializer, SymbolTable, unpack_union
from graphlab.formats.torch.interface import Interface
from graphlab.formats.torch.nesting import name_positional_arguments, unflatten_spec
from graphlab.formats.torch.size_rules import add_size_rules
from graphlab.formats.torch.subclasses import SubclassWeight, WeightData, reject_subclasses
from graphlab.model.graph import UniqueNameGenerator, create_weight

IR_VERSION = 10
"""The first version of the ONNX IR whose nodes have an overload."""

_WEIGHT_NAME_FIELDS = {
    "parameter": "parameter_name",
    "buffer": "buffer_name",
    "tensor_constant": "tensor_constant_name",
}
"""For each tag of an input spec that is a weight, the field with its name in the state dict."""
_USER_INPUT_TAGS = ("user_input", "constant_input")

_TENSOR_IDENTITY_OP = OpTarget("aten", "alias", "default")
_SCALAR_IDENTITY_OP = OpTarget("operator", "pos", "")


def deserialize_program(
    program: schema.Program,
    read_weight: Callable[[str], WeightData],
    autocast_dtype: TorchConstant | None = None,
) -> ir.Model:
    """Convert `program`. `read_weight` returns the data for a name in its state dict.

    `autocast_dtype` is that of the region in which it was exported, which export does not record.
    """
    graph = _ProgramDeserializer(program, read_weight).deserialize_main_graph(autocast_dtype)
    return ir.Model(graph, ir_version=IR_VERSION)


class _ProgramDeserializer:
    def __init__(self, program: schema.Program, read_weight: Callable[[str], WeightData]) -> None:
        self._program = program
        self._module = program.graph_module
        self._read_weight = read_weight
        self._deserializer = GraphDeserializer()
        self._symbols: SymbolTable = {}
        self._weights: dict[str, ir.Value] = {}
        """By their names in the state dict, which may differ from the names of the values."""
        self._parameters: list[ir.Value] = []

    def deserialize_main_graph(self, autocast_dtype: TorchConstant | None) -> ir.Graph:
        deserializer = self._deserializer
        serialized_graph = self._module.graph

        user_inputs = self._define_weights()
        self._assign_weight_names()
        arguments = [
            deserializer.define_values(user_input, serialized_graph, self._symbols)
            for user_input in user_inputs
        ]
        nodes = list(
            deserializer.deserialize_nodes(serialized_graph, self._symbols, autocast_dtype)
        )
        results = alias_repeated_results(
            self._find_user_outputs(), nodes, deserializer.op_names, deserializer.tensor_names
        )
        graph = ir.Graph(
            select_values(arguments),
            select_values(results),
            nodes=nodes,
            initializers=list(self._weights.values()),
            name="main",
        )

        interface = _build_interface(self._module, arguments, results)
        interface.parameter_names = {str(value.name) for value in self._parameters}
        interface.size_hints = deserializer.size_hints
        program = self._program
        add_size_rules(interface, graph.inputs, program.range_constraints, program.guards_code)
        interface.buffer_updates = self._find_buffer_updates()
        graph.meta["interface"] = interface
        return graph

    def _define_weights(self) -> list[schema.OneOf]:
        """Define the inputs of the serialized graph that are weights, and return the others."""
        user_inputs = []
        input_specs = self._module.signature.input_specs
        for spec, graph_input in zip(input_specs, self._module.graph.inputs, strict=True):
            tag, fields = unpack_union(spec)
            if tag in _USER_INPUT_TAGS:
                user_inputs.append(graph_input)
                continue
            if tag == "token":  # it only orders side effects, and ops run in order anyway
                continue
            if tag not in _WEIGHT_NAME_FIELDS:
                raise ValueError(f"it has an input of kind {tag!r}, such as a custom object")
            name = fields[_WEIGHT_NAME_FIELDS[tag]]
            weight = self._define_weight(name, self._read_weight(name))
            self._symbols[fields["arg"]["name"]] = weight
            if tag == "parameter" and isinstance(weight, ir.Value):
                self._parameters.append(weight)
        return user_inputs

    def _define_weight(self, name: str, data: WeightData) -> ir.Value | SubclassWeight:
        """A tensor inside a subclass gets a name such as 'linear.weight.qdata'."""
        if isinstance(data, dict):
            inner_weights = {
                attribute: self._define_weight(f"{name}.{attribute}", inner_data)
                for attribute, inner_data in data.items()
            }
            return SubclassWeight(name, inner_weights)
        if name not in self._weights:
            self._weights[name] = create_weight(name, data)
        return self._weights[name]

    def _assign_weight_names(self) -> None:
        """A weight that has the name of an op's output, as 'mean' may, gets a suffix."""
        activation_names = self._module.graph.tensor_values.keys() - self._symbols.keys()
        weight_names = UniqueNameGenerator(activation_names)
        for weight in self._weights.values():
            unique_name = weight_names.generate_name(str(weight.name))
            weight.name = self._deserializer.tensor_names.generate_name(unique_name)

    def _list_outputs(self) -> list[tuple[schema.OneOf, schema.OneOf]]:
        """Each output of the serialized graph, after its spec."""
        output_specs = self._module.signature.output_specs
        return list(zip(output_specs, self._module.graph.outputs, strict=True))

    def _find_user_outputs(self) -> list[Any]:
        results = []
        for spec, output in self._list_outputs():
            if "user_output" in spec:
                results.append(self._deserializer.deserialize_argument(output, self._symbols))
        reject_subclasses(results, "the output")
        return results

    def _find_buffer_updates(self) -> dict[str, str]:
        buffer_updates = {}
        for spec, output in self._list_outputs():
            mutation = spec.get("buffer_mutation")
            if not mutation or mutation["buffer_name"] not in self._weights:
                continue
            buffer = self._weights[mutation["buffer_name"]]
            new_value = self._deserializer.deserialize_argument(output, self._symbols)
            if not isinstance(new_value, ir.Value):
                raise ValueError(f"the new value of its buffer {buffer.name!r} is not a tensor")
            buffer_updates[str(buffer.name)] = str(new_value.name)
        return buffer_updates


def _build_interface(
    module: schema.GraphModule, arguments: list[Any], results: list[Any]
) -> Interface:
    """Nest the flat `arguments` and `results` as the root module's call signature does."""
    signature = next((call.signature for call in module.module_call_graph if not call.fqn), None)
    if signature is None:
        inputs_by_name = {str(value.name): value for value in select_values(arguments)}
        return Interface(inputs_by_name, results=tuple(results))
    input_spec = _parse_tree_spec(signature.in_spec)
    output_spec = _parse_tree_spec(signature.out_spec)
    args, kwargs = unflatten_spec(input_spec, iter(arguments))
    return Interface(
        arguments=name_positional_arguments(signature.forward_arg_names or [], args) | dict(kwargs),
        keyword_only=set(kwargs),
        results=unflatten_spec(output_spec, iter(results)),
    )


def _parse_tree_spec(text: str) -> schema.TreeSpec:
    _protocol_version, spec = msgspec.json.decode(text, type=tuple[int, schema.TreeSpec])
    return spec


def alias_repeated_results(
    results: list[Any],
    nodes: list[ir.Node],
    op_names: UniqueNameGenerator,
    tensor_names: UniqueNameGenerator,
) -> list[Any]:
    """`results`, with an alias for each value that is returned twice or has no producer.

    Outputs are identified by name, so each needs its own value. The new ops are added to `nodes`.
    """
    returned_values = set()
    distinct_results = []
    for result in results:
        if isinstance(result, ir.Value):
            if result in returned_values or result.producer() is None:
                alias_node = _make_alias_node(result, op_names, tensor_names)
                nodes.append(alias_node)
                result = alias_node.outputs[0]
            returned_values.add(result)
        distinct_results.append(result)
    return distinct_results


def _make_alias_node(
    value: ir.Value, op_names: UniqueNameGenerator, tensor_names: UniqueNameGenerator
) -> ir.Node:
    alias = ir.Value(name=tensor_names.generate_name("alias"), type=value.type, shape=value.shape)
    alias.meta.update(value.meta)
    target = _SCALAR_IDENTITY_OP if is_scalar(value) else _TENSOR_IDENTITY_OP
    return make_node(op_names.generate_name("alias"), target, [("self", value)], [], [alias])
