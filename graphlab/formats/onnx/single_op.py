"""One op as an ONNX model of its own, to run it or to infer its shapes."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, MutableSequence, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphlab.formats.onnx.deserializer import walk_node_protos
from graphlab.formats.onnx.dialect import DIALECT
from graphlab.model.graph import (
    get_implicit_inputs,
    get_input_values,
    get_output_values,
    walk_nodes,
)
from graphlab.model.runtime import derive_seed
from graphlab.model.traits import Category

_IR_VERSION = 10
"""The first IR version with function overloads. Every supported ONNX Runtime reads it."""
_TRAINING_MODE_INPUT = 2

_LITERAL_ATTRIBUTE_TYPES = {
    ir.AttributeType.INT,
    ir.AttributeType.INTS,
    ir.AttributeType.FLOAT,
    ir.AttributeType.FLOATS,
    ir.AttributeType.STRING,
    ir.AttributeType.STRINGS,
}


def find_called_functions(model: ir.Model, node: ir.Node) -> list[ir.Function]:
    """The local functions that `node` calls, directly or indirectly."""
    called_functions: dict[ir.OperatorIdentifier, ir.Function] = {}
    pending_nodes = [node] if model.functions else []
    while pending_nodes:
        for inner_node in walk_nodes([pending_nodes.pop()]):
            identifier = inner_node.op_identifier()
            if identifier in model.functions and identifier not in called_functions:
                called_functions[identifier] = model.functions[identifier]
                pending_nodes.extend(model.functions[identifier])
    return list(called_functions.values())


def is_random(model: ir.Model, node: ir.Node) -> bool:
    """Whether `node`, or an op in its subgraphs or functions, may use a random generator.

    Unlike `Dialect.is_random`, this includes a Dropout whose `training_mode` is a constant false,
    since a kernel takes that input as an argument, which a caller may replace.
    """
    nodes = walk_nodes(itertools.chain([node], *find_called_functions(model, node)))
    return any(_is_random_op(inner.op_type, len(inner.inputs)) for inner in nodes)


def _is_random_op(op_type: str, input_count: int) -> bool:
    traits = DIALECT.get_traits_by_op_type(op_type)
    if not traits.may_be_random:
        return False
    if traits.category is Category.RANDOM:
        return True
    return op_type == "Dropout" and input_count > _TRAINING_MODE_INPUT


def compute_op_signature(model: ir.Model, node: ir.Node) -> Hashable | None:
    """A key that is equal for two ops only if they compute the same function of their inputs.

    Returns None for a random op, a function call, or an op with a subgraph or a large attribute.
    """
    identifier = node.op_identifier()
    if identifier in model.functions or _is_random_op(node.op_type, len(node.inputs)):
        return None
    attribute_keys: list[Any] = []
    for name, attribute in node.attributes.data.items():
        if attribute.is_ref():
            return None
        value = attribute.value
        if attribute.type in _LITERAL_ATTRIBUTE_TYPES:
            attribute_keys.append((name, repr(value)))
        elif attribute.type is ir.AttributeType.TENSOR and value.size == 1:
            attribute_keys.append((name, value.dtype, repr(value.numpy().tolist())))
        else:
            return None
    operands = (*node.inputs, *node.outputs)
    presence_mask = tuple([operand is not None and operand.name != "" for operand in operands])
    opset = model.opset_imports.get(node.domain)
    return identifier, opset, len(node.inputs), presence_mask, tuple(attribute_keys)


def get_input_names(node: ir.Node) -> list[str]:
    """The name of each of `get_input_values(node)` in the single-op model.

    Implicit inputs keep their names, since the subgraphs refer to them.
    """
    implicit_names = [str(value.name) for value in get_implicit_inputs(node)]
    explicit_count = len(get_input_values(node)) - len(implicit_names)
    return [f"input {index + 1}" for index in range(explicit_count)] + implicit_names


def get_output_names(node: ir.Node) -> list[str]:
    """The name of each of `get_output_values(node)` in the single-op model."""
    return [f"output {index + 1}" for index in range(len(get_output_values(node)))]


def build_single_op_model(
    model: ir.Model,
    node: ir.Node,
    input_types: Sequence[onnx.TypeProto],
    constants: Mapping[str, np.ndarray],
) -> onnx.ModelProto:
    """A model that holds only `node` and the functions that it calls.

    Args:
        model: The model that contains `node`.
        node: The op.
        input_types: The type of each of `get_input_values(node)`.
        constants: The data of the inputs that become initializers, by `get_input_names`.
    """
    functions = find_called_functions(model, node)
    opsets: dict[str, int] = {}
    if node.domain not in model.opset_imports:  # the op is inside a function
        for function in model.functions.values():
            opsets.update(function.opset_imports)
    for function in functions:
        opsets.update(function.opset_imports)
    opsets.update(model.opset_imports)
    proto = onnx.helper.make_model(
        _build_single_op_graph(node, input_types, constants),
        ir_version=_IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid(*entry) for entry in opsets.items()],
        functions=[ir.serde.serialize_function(function) for function in functions],
    )
    _seed_random_ops(proto, str(node.name))
    return proto


def _build_single_op_graph(
    node: ir.Node, input_types: Sequence[onnx.TypeProto], constants: Mapping[str, np.ndarray]
) -> onnx.GraphProto:
    input_names = get_input_names(node)
    output_names = get_output_names(node)
    node_proto = ir.serde.serialize_node(node)
    node_proto.ClearField("metadata_props")
    node_proto.ClearField("name")
    _rename_operands(node_proto.input, input_names)
    _rename_operands(node_proto.output, output_names)
    inputs = []
    for name, type_proto in zip(input_names, input_types, strict=True):
        if name not in constants:
            inputs.append(onnx.helper.make_value_info(name, type_proto))
    outputs = [onnx.ValueInfoProto(name=name) for name in output_names]
    initializers = [onnx.numpy_helper.from_array(data, name) for name, data in constants.items()]
    return onnx.helper.make_graph([node_proto], "op", inputs, outputs, initializers)


def _rename_operands(operand_names: MutableSequence[str], new_names: Iterable[str]) -> None:
    """An omitted operand keeps its empty name."""
    remaining_names = iter(new_names)
    operand_names[:] = [next(remaining_names) if name else "" for name in operand_names]


def _seed_random_ops(proto: onnx.ModelProto, node_name: str) -> None:
    """Without a seed, equal random ops in separate models would generate equal numbers."""
    for node_proto in walk_node_protos([proto.graph]):
        # An op in a branch draws the same numbers when it runs alone.
        _add_seed(node_proto, node_proto.name or node_name)
    for node_proto in walk_node_protos(proto.functions):
        _add_seed(node_proto, node_name + node_proto.name)


def _add_seed(node_proto: onnx.NodeProto, seed_name: str) -> None:
    if node_proto.domain or not _is_random_op(node_proto.op_type, len(node_proto.input)):
        return
    if any(attribute.name == "seed" for attribute in node_proto.attribute):
        return
    seed = derive_seed(seed_name)
    typed_seed = seed if node_proto.op_type == "Dropout" else float(seed)
    node_proto.attribute.append(onnx.helper.make_attribute("seed", typed_seed))
