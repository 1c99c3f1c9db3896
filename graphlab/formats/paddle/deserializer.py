"""Convert the JSON of a PIR program to `onnx_ir`.

The JSON's keys are abbreviated: "#" is an op's or a type's name, "%" a value's ID, "I" and "O" are
inputs and outputs, "A" attributes, "N" and "AT" an attribute's name and value, "TT" a value's
type, and "D" data.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.formats.paddle.mutation import (
    Mutations,
    MutationTracker,
    carry_values,
    expose_mutations,
)
from graphlab.formats.paddle.operation import (
    DOMAIN,
    ELEMENT_TYPES_BY_TAG,
    Json,
    OperandIndices,
    Operation,
    get_operation,
    list_indices,
)
from graphlab.model.graph import (
    UniqueNameGenerator,
    check_op_count,
    get_defined_values,
    get_subgraphs,
    walk_nodes,
)

type Operand = ir.Value | list[ir.Value] | None

_PARAMETER_OP = "p"
_PARAMETER_NAME_INDEX = 3
"""A parameter op's attributes are a list without names."""
_DROPOUT_STATE_NAME = "dropout_state__non_persistable"
"""A parameter of each recurrent layer. Inference does not read it, and `jit.save` omits it."""
_SUBGRAPH_NAMES = {"if": ["true_block", "false_block"], "while": ["body"]}
_OMITTED_VALUE_ID = 0
_FIRST_GENERATED_ID = 2**30
"""Above the IDs in any file."""


class _Fetch(NamedTuple):
    column: int
    name: str
    value: ir.Value


class _Block(NamedTuple):
    name: str
    graph: ir.Graph
    mutations: Mutations
    """Of the outer tensors that it changes."""


def deserialize_program(
    document: Json, create_tensor: Callable[[ir.Value], ir.TensorProtocol]
) -> ir.Model:
    """`create_tensor` supplies the initial tensor of each weight."""
    block = document["program"]["regions"][0]["blocks"][0]
    graph = _ProgramDeserializer(block).read_main_graph(create_tensor)
    _drop_unused_auxiliary_outputs(graph)
    graph.meta["base_code"] = document["base_code"]
    return ir.Model(graph, ir_version=10)


def _drop_unused_auxiliary_outputs(graph: ir.Graph) -> None:
    """Such as the five of a batch norm, which serve training. An empty name marks an omission."""
    for node in walk_nodes(graph):
        if get_subgraphs(node):
            continue
        for indices in get_operation(node).results[1:]:
            values = [node.outputs[index] for index in list_indices(indices)]
            if not any(value.uses() or value.is_graph_output() for value in values):
                for value in values:
                    value.name = ""


class _ProgramDeserializer:
    def __init__(self, main_block: Json) -> None:
        check_op_count(len(main_block["ops"]))
        self._main_block = main_block
        self._inputs: list[ir.Value] = []
        self._weights: dict[str, ir.Value] = {}
        self._fetches: list[_Fetch] = []
        self._names = UniqueNameGenerator(_list_reserved_names(main_block))
        self._operands: dict[int, Operand] = {_OMITTED_VALUE_ID: None}
        self._mutations = MutationTracker()
        self._generated_ids = itertools.count(_FIRST_GENERATED_ID)

    def read_main_graph(self, create_tensor: Callable[[ir.Value], ir.TensorProtocol]) -> ir.Graph:
        nodes = list(self._read_nodes(self._main_block))
        outputs: list[ir.Value] = []
        for _, name, value in sorted(self._fetches, key=lambda fetch: fetch.column):
            # Outputs are known by name, so each needs a value of its own.
            if value.producer() is None or value in outputs:
                nodes.append(self._create_assign_node(value))
                value = nodes[-1].outputs[0]
            value.name = self._names.generate_name(name)
            outputs.append(value)
        weights = list(self._weights.values())
        for weight in weights:
            if weight.const_value is None:
                weight.const_value = create_tensor(weight)
        return ir.Graph(self._inputs, outputs, nodes=nodes, initializers=weights, name="main")

    def _read_nodes(self, block: Json, name_prefix: str = "") -> Iterator[ir.Node]:
        """A node is named by its type and by its index in the block, as Paddle lists it."""
        for index, op in enumerate(block["ops"]):
            if op["#"] == _PARAMETER_OP:
                self._read_parameter(op)
                continue
            operands = [self._get_operand(item["%"]) for item in op.get("I", ())]
            attributes = _read_attributes(op)
            if not self._read_structural_op(op, operands, attributes):
                name = f"{name_prefix}{_get_op_type(op).rstrip('_')}_{index}"
                node = self._create_node(op, name, operands, attributes)
                self._mutations.record_op(node)
                yield node

    def _read_parameter(self, op: Json) -> None:
        name = str(op["A"][_PARAMETER_NAME_INDEX])
        value_id = op["O"]["%"]
        weight = _create_value(name, op["O"]["TT"], value_id)
        if _DROPOUT_STATE_NAME in name and weight.dtype is not None:
            # Paddle's kernel needs the tensor, even though it is a placeholder.
            weight.const_value = ir.Tensor(np.zeros(() if weight.shape == [] else 0, np.uint8))
            weight.meta["is_optional"] = True
        self._operands[value_id] = self._weights.setdefault(name, weight)

    def _read_structural_op(self, op: Json, operands: list[Any], attributes: Json) -> bool:
        """Handle an op that becomes no node. Returns False for any other op."""
        match op["#"]:
            case "1.data":
                self._inputs.append(self._define_operand(op["O"][0], attributes["name"]))
            case "1.fetch":
                value = _require_tensor(operands[0])
                self._fetches.append(_Fetch(attributes["col"], attributes["name"], value))
            case "0.combine":
                self._operands[op["O"][0]["%"]] = list(map(_require_tensor, operands))
            case "0.split":
                self._alias_list_items(op["O"], operands[0])
            case "0.slice":
                self._alias_list_items(op["O"], [operands[0][attributes["index"]]])
            case "2.yield" | "0.shadow_output":
                pass
            case _:
                return False
        return True

    def _alias_list_items(self, results: list[Json], values: list[ir.Value]) -> None:
        for result, value in zip(results, values, strict=True):
            self._operands[result["%"]] = value
            value.meta["id"] = result["%"]

    def _create_assign_node(self, value: ir.Value) -> ir.Node:
        result = {"%": next(self._generated_ids), "TT": value.meta["type"]}
        op = {"#": "1.assign", "A": [], "OA": [], "O": [result]}
        return self._create_node(op, "assign", [value], {})

    def _create_node(
        self, op: Json, requested_name: str, operands: list[Operand], attribute_values: Json
    ) -> ir.Node:
        name = self._names.generate_name(requested_name)
        scope = str(attribute_values.pop("struct_name", "")).strip("/")
        attributes = [
            ir.Attr(key, ir.AttributeType.UNDEFINED, value)
            for key, value in attribute_values.items()
        ]
        blocks = list(self._read_regions(op, name))
        attributes += [ir.AttrGraph(block.name, block.graph) for block in blocks]
        results = []
        for index, result in enumerate(op["O"]):
            output_name = self._names.generate_name(f"{name}.{index}") if index else name
            results.append(self._define_operand(result, output_name))
        inputs, argument_indices = _flatten_operands(operands)
        outputs, result_indices = _flatten_operands(results)
        if blocks:
            is_loop = _get_op_type(op) == "while"
            carried_inputs, changed_outputs = self._propagate_mutations(blocks, name, is_loop)
            inputs += carried_inputs
            outputs += changed_outputs
        node = ir.Node(DOMAIN, _get_op_type(op), inputs, attributes, outputs=outputs, name=name)
        node.meta["operation"] = Operation(argument_indices, result_indices, scope, op)
        return node

    def _read_regions(self, op: Json, node_name: str) -> Iterator[_Block]:
        subgraph_names = _SUBGRAPH_NAMES.get(_get_op_type(op))
        for index, region in enumerate(op.get("regions", ())):
            name = subgraph_names[index] if subgraph_names else f"region {index}"
            for block in region["blocks"]:
                self._mutations.enter_block()
                graph = self._read_subgraph(block, f"{node_name}.{name}.")
                yield _Block(name, graph, self._mutations.exit_block(get_defined_values(graph)))

    def _read_subgraph(self, block: Json, name_prefix: str) -> ir.Graph:
        inputs = []
        for index, argument in enumerate(block["args"]):
            result = {"%": argument["#"], "TT": argument["TT"]}
            inputs.append(self._define_operand(result, f"{name_prefix}{index}"))
        nodes = list(self._read_nodes(block, name_prefix))
        computed_values = {value for node in nodes for value in node.outputs}
        outputs = []
        for value_id in _list_yielded_ids(block):
            value = _require_tensor(self._get_operand(value_id))
            if value not in computed_values:  # a graph's output must be its own value
                nodes.append(self._create_assign_node(value))
                value = nodes[-1].outputs[0]
            outputs.append(value)
        return ir.Graph(inputs, outputs, nodes=nodes, name=name_prefix)

    def _propagate_mutations(
        self, blocks: list[_Block], node_name: str, is_loop: bool
    ) -> tuple[list[ir.Value], list[ir.Value]]:
        """Returns the further inputs and outputs of an op whose blocks change outer tensors."""
        outer_values = list(dict.fromkeys(value for block in blocks for value in block.mutations))

        def create_version(value: ir.Value) -> ir.Value:
            name = self._names.generate_name(f"{node_name}.{value.name}")
            return _create_value(name, value.meta["type"], next(self._generated_ids))

        for block in blocks:
            expose_mutations(block.graph, outer_values, block.mutations, self._create_assign_node)
            if is_loop and outer_values:
                carry_values(block.graph, {value: create_version(value) for value in outer_values})
        outputs = list(map(create_version, outer_values))
        for value, output in zip(outer_values, outputs, strict=True):
            self._mutations.record_mutation(value, output)
        return outer_values if is_loop else [], outputs

    def _get_operand(self, value_id: int) -> Operand:
        if value_id not in self._operands:
            raise ValueError(f"an op reads value {value_id}, which no earlier op makes")
        operand = self._operands[value_id]
        if isinstance(operand, list):
            return list(map(self._mutations.get_current_value, operand))
        return None if operand is None else self._mutations.get_current_value(operand)

    def _define_operand(self, result: Json, name: str) -> Any:
        """Create the value, or the list of values, that `result` declares."""
        result_type = result["TT"]
        operand: Operand
        if result_type["#"] == "0.t_vec":
            operand = []
            for index, item_type in enumerate(result_type["D"]):
                item_name = self._names.generate_name(f"{name}.{index}")
                operand.append(_create_value(item_name, item_type, next(self._generated_ids)))
        else:
            operand = _create_value(name, result_type, result["%"])
        self._operands[result["%"]] = operand
        return operand


def _list_reserved_names(block: Json) -> Iterator[str]:
    """The names of the weights and the inputs, which must stay as they are."""
    for op in block["ops"]:
        if op["#"] == _PARAMETER_OP:
            yield op["A"][_PARAMETER_NAME_INDEX]
        elif op["#"] == "1.data":
            yield _read_attributes(op)["name"]


def _list_yielded_ids(block: Json) -> list[int]:
    ops = block["ops"]
    if not ops or ops[-1]["#"] != "2.yield":
        return []
    return [item["%"] for item in ops[-1]["I"]]


def _get_op_type(op: Json) -> str:
    """Without the number of its dialect: "1.conv2d" gives "conv2d"."""
    return op["#"].partition(".")[2]


def _create_value(name: str, value_type: Json, value_id: int) -> ir.Value:
    value = ir.Value(name=str(name))
    value.meta.update(id=value_id, type=value_type)
    if value_type["#"] != "0.t_dtensor":
        return value
    element_tag = value_type["D"][0]["#"].removeprefix("0.t_")
    if dtype := ELEMENT_TYPES_BY_TAG.get(element_tag):
        value.type = ir.TensorType(dtype)
        value.shape = ir.Shape([None if size < 0 else size for size in value_type["D"][1]])
    return value


def _require_tensor(operand: Operand) -> ir.Value:
    if not isinstance(operand, ir.Value):
        raise ValueError("an operand that must be one tensor is a list, or is missing")
    return operand


def _flatten_operands(operands: list[Operand]) -> tuple[list[ir.Value], list[OperandIndices]]:
    values: list[ir.Value] = []
    indices: list[OperandIndices] = []
    for operand in operands:
        if operand is None:
            indices.append(None)
        elif isinstance(operand, list):
            indices.append(list(range(len(values), len(values) + len(operand))))
            values += operand
        else:
            indices.append(len(values))
            values.append(operand)
    return values, indices


def _read_attributes(op: Json) -> Json:
    return {str(item["N"]): _decode_attribute(item["AT"]) for item in op.get("A", ())}


def _decode_attribute(encoded: Any) -> Any:
    """Strip the type tags. "VD" holds NaN or an infinity as text, which JSON has no number for."""
    if isinstance(encoded, list):
        return list(map(_decode_attribute, encoded))
    if not isinstance(encoded, dict):
        return encoded
    if "VD" in encoded:
        return float(encoded["VD"])
    return _decode_attribute(encoded.get("D"))
