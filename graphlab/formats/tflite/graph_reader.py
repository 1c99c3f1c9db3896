"""Read the subgraphs of a .tflite file as graphs."""

import dataclasses
import posixpath
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.formats.tflite.options import read_options
from graphlab.formats.tflite.records import (
    BUILT_IN_DOMAIN,
    CUSTOM_DOMAIN,
    RECORD_KEY,
    OpRecord,
    get_tensor_record,
)
from graphlab.formats.tflite.schema import (
    OMITTED_INDEX,
    decode_text,
    get_enum_names,
    get_item,
    to_list,
)
from graphlab.formats.tflite.tensor_reader import TensorReader
from graphlab.model.graph import UniqueNameGenerator, check_op_count, create_missing_weight
from graphlab.model.model import ValidationError

_MAX_NESTING_DEPTH = 32


class GraphReader:
    """Reads one signature. Names are unique among its main graph and all of its bodies."""

    def __init__(self, file_table: Any, tensor_reader: TensorReader, op_count: int = 0) -> None:
        """`op_count` is that of the signatures that were read before. `MAX_OPS` limits the sum."""
        self.file_table = file_table
        self.tensor_reader = tensor_reader
        self.tensor_names = UniqueNameGenerator()
        self.op_names = UniqueNameGenerator()
        self.validation_errors: list[ValidationError] = []
        self.op_count = op_count
        self._depth = 0

    def read_graph(self, index: int, signature: Any = None) -> ir.Graph:
        """Each op that calls a subgraph gets its own copy. Raises ValueError if it is corrupt."""
        subgraph = get_item(self.file_table.subgraphs, index, "subgraph")
        self.op_count += max(len(to_list(subgraph.operators)), 1)
        check_op_count(self.op_count)
        if self._depth >= _MAX_NESTING_DEPTH:
            raise ValueError(f"subgraph {index} calls itself, or is nested too deeply")
        self._depth += 1
        graph = _SubgraphReader(self, subgraph).read_graph(signature)
        self._depth -= 1
        graph.name = decode_text(subgraph.name) or f"subgraph_{index}"
        return graph


class _SubgraphReader:
    def __init__(self, parent: GraphReader, subgraph: Any) -> None:
        self._parent = parent
        self._subgraph = subgraph
        self._tensors = to_list(subgraph.tensors)
        self._values: dict[int, ir.Value] = {}
        self._defined_values: set[ir.Value] = set()
        """The inputs, and the outputs of the ops so far."""

    def read_graph(self, signature: Any) -> ir.Graph:
        if signature is not None:
            self._apply_signature(signature)
        inputs = [self._get_value(index) for index in to_list(self._subgraph.inputs)]
        for value in inputs:
            self._define_value(value)
            if value.shape is None and value.type is not None:
                value.shape = ir.Shape([])
        nodes = [self._read_node(operator) for operator in to_list(self._subgraph.operators)]
        outputs = [self._get_value(index) for index in to_list(self._subgraph.outputs)]
        self._check_defined(outputs, op_name="")
        # Weights are named last, since converters often give one the name of its op's output.
        for value in self._values.values():
            self._name_value(value)
        weights = [value for value in self._values.values() if value.const_value is not None]
        return ir.Graph(inputs, outputs, nodes=nodes, initializers=weights)

    def _apply_signature(self, signature: Any) -> None:
        for entry in to_list(signature.inputs):
            self._name_value(self._get_value(entry.tensorIndex), decode_text(entry.name))
        for entry in to_list(signature.outputs):
            value = self._get_value(entry.tensorIndex)
            name = decode_text(entry.name)
            self._name_value(value, name)
            record = get_tensor_record(value)
            output_names = (*record.output_names, name)
            value.meta[RECORD_KEY] = dataclasses.replace(record, output_names=output_names)

    def _get_value(self, index: int) -> ir.Value:
        if index not in self._values:
            tensor = get_item(self._tensors, index, "tensor")
            try:
                self._values[index] = self._parent.tensor_reader.read_value(tensor, self._tensors)
            except ValueError as error:
                raise ValueError(f"tensor {decode_text(tensor.name)!r}: {error}") from None
        return self._values[index]

    def _name_value(self, value: ir.Value, name: str = "") -> None:
        if value.name is None:
            value.name = self._parent.tensor_names.generate_name(name or _shorten_name(value))

    def _define_value(self, value: ir.Value) -> None:
        self._name_value(value)
        if value in self._defined_values:
            raise ValueError(f"tensor {value.name!r} is defined twice")
        value.const_value = None
        self._defined_values.add(value)

    def _check_defined(self, values: Iterable[ir.Value | None], op_name: str) -> None:
        for value in values:
            if value is None or value in self._defined_values or value.const_value is not None:
                continue
            shape = get_tensor_record(value).shape
            if value.dtype and 0 in shape:  # an empty weight has no buffer
                value.const_value = ir.Tensor(np.zeros(shape, value.dtype.numpy()))
                continue
            self._name_value(value)
            message = f"Tensor {value.name!r} has no data, and no earlier op computes it."
            dtype = value.dtype or ir.DataType.UINT8
            value.const_value = create_missing_weight(message, dtype, ir.Shape(shape))
            self._parent.validation_errors.append(ValidationError(message, op_name))

    def _read_node(self, operator: Any) -> ir.Node:
        code = get_item(self._parent.file_table.operatorCodes, operator.opcodeIndex, "opcode")
        domain, op_type = _read_op_type(code)
        inputs = [
            None if index == OMITTED_INDEX else self._get_value(index)
            for index in to_list(operator.inputs)
        ]
        outputs = [self._get_value(index) for index in to_list(operator.outputs)]
        name = self._parent.op_names.generate_name(_choose_op_name(op_type, inputs, outputs))
        self._check_defined(inputs, name)
        for value in outputs:
            if value.uses():
                raise ValueError(f"op {name!r} overwrites a tensor that an earlier op reads")
            self._define_value(value)
        options_table, attributes = read_options(operator, self._parent.read_graph)
        if not options_table and (operator.builtinOptionsType or operator.builtinOptions2Type):
            message = f"Op {name!r} has options that this version of LiteRT does not know."
            self._parent.validation_errors.append(ValidationError(message, name))
        node = ir.Node(domain, op_type, inputs, attributes, outputs=outputs, name=name)
        node.meta[RECORD_KEY] = self._read_record(operator, code.version, options_table)
        return node

    def _read_record(self, operator: Any, version: int, options_table: str) -> OpRecord:
        tensor_reader = self._parent.tensor_reader
        custom_options = operator.customOptions
        if custom_options is None:
            custom_options = tensor_reader.read_appended_bytes(
                operator.largeCustomOptionsOffset, operator.largeCustomOptionsSize
            )
        intermediates = tuple(
            tensor_reader.read_record(get_item(self._tensors, index, "tensor"), self._tensors)
            for index in to_list(operator.intermediates)
        )
        return OpRecord(version, options_table, custom_options.tobytes(), intermediates)


def _read_op_type(code: Any) -> tuple[str, str]:
    """The domain and the type. Old files have only the deprecated field, which is one byte."""
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    op_type = get_enum_names("BuiltinOperator").get(number, f"BUILTIN_{number}")
    if op_type == "CUSTOM":
        return CUSTOM_DOMAIN, decode_text(code.customCode) or op_type
    return BUILT_IN_DOMAIN, op_type


def _choose_op_name(op_type: str, inputs: list[ir.Value | None], outputs: list[ir.Value]) -> str:
    """The format has no op names, but a tensor is named after the op that it came from."""
    if outputs:
        return outputs[0].name or _shorten_name(outputs[0])
    last_input = inputs[-1] if inputs else None
    scope = _shorten_name(last_input).rpartition("/")[0] if last_input is not None else ""
    return posixpath.join(scope, op_type.lower())


def _shorten_name(value: ir.Value) -> str:
    """Converters join the names of all fused ops with ';', the last op first."""
    return get_tensor_record(value).file_name.partition(";")[0] or "tensor"
