"""The rewrite context of TFLite graphs, which keeps each op's and each tensor's record in step."""

import dataclasses
import struct

import numpy as np
import onnx_ir as ir

from graphlab.errors import GraphlabError, format_name_suggestion, format_names
from graphlab.formats.tflite import buffers, options
from graphlab.formats.tflite.interpreter import InterpreterSettings, RemoteInterpreter
from graphlab.formats.tflite.op_catalog import TfliteCatalog
from graphlab.formats.tflite.records import (
    BUILT_IN_DOMAIN,
    RECORD_KEY,
    OpRecord,
    TensorRecord,
    get_op_record,
    get_tensor_record,
)
from graphlab.formats.tflite.schema import ELEMENT_TYPES, get_enum_numbers
from graphlab.formats.tflite.writer import Subgraph
from graphlab.model.graph import get_attributes, get_input_values, get_subgraphs
from graphlab.model.traits import Category
from graphlab.rewriting.attributes import create_attribute, require_known_attribute
from graphlab.rewriting.context import Context
from graphlab.rewriting.pass_types import MatchFailure, require

_OUTPUT_TYPE_ATTRIBUTES = ("out_data_type", "out_type", "output_type")
_INDEX_FUNCTIONS = ("argmax", "argmin", "nonzero", "numel", "shape")


class TfliteContext(Context):
    op_domain = BUILT_IN_DOMAIN
    is_editable = True

    def create_catalog(self) -> TfliteCatalog:
        return TfliteCatalog(self)

    def load_array(self, tensor: ir.TensorProtocol) -> np.ndarray:
        return buffers.load_array(tensor)

    def is_updated_in_place(self, value: ir.Value | None) -> bool:
        return value is not None and get_tensor_record(value).is_variable

    def convert_attribute(self, node: ir.Node, name: str, value: object) -> object:
        """An op takes each field of its table, whether or not the file states it."""
        table = _get_options_table(node)
        require_known_attribute(node, name, options.get_field_names(table))
        require(name not in get_subgraphs(node), f"{name} is a subgraph")
        if value is None:
            return None
        return create_attribute(name, value, _get_attribute_type(node, table, name))

    def finalize_node(self, node: ir.Node, original: ir.Node | None) -> None:
        if original is None:
            op_types = get_enum_numbers("BuiltinOperator")
            suggestion = format_name_suggestion(node.op_type, op_types).rstrip(".?")
            require(node.op_type in op_types, f"TFLite has no op {node.op_type!r}. {suggestion}")
            record = OpRecord()
        else:
            record = get_op_record(original)
        node.meta[RECORD_KEY] = record
        # Some kernels read their table without checking that the op has one.
        if node.attributes or original is None:
            table = _get_options_table(node)
            node.meta[RECORD_KEY] = dataclasses.replace(record, options_table=table)
            _check_attributes(node, table)
        if original is None:
            self._declare_new_outputs(node)
        else:
            _copy_declarations(node, original)
        for name in _OUTPUT_TYPE_ATTRIBUTES:
            is_changed = original is None or node.attributes.get(name) != original.attributes.get(
                name
            )
            if name in node.attributes and is_changed:
                node.outputs[0].type = ir.TensorType(ELEMENT_TYPES[node.attributes[name].value])

    def _declare_new_outputs(self, node: ir.Node) -> None:
        """TFLite infers no element types. An output gets the type and scale of the op's data."""
        traits = self.model.dialect.get_traits(node)
        operands = [
            value
            for index, value in enumerate(node.inputs)
            if value is not None and index not in traits.setting_inputs
        ]
        for output in node.outputs:
            if traits.category is Category.COMPARISON:
                output.type = ir.TensorType(ir.DataType.BOOL)
            elif traits.function in _INDEX_FUNCTIONS:
                output.type = ir.TensorType(ir.DataType.INT32)
            elif operands:
                output.type = operands[0].type
                quantization = get_tensor_record(operands[0]).quantization
                output.meta[RECORD_KEY] = TensorRecord(quantization=quantization)
            else:
                raise MatchFailure(f"the output type of a new {node.op_type} is not known")

    def get_bypass_value(self, node: ir.Node, source: ir.Value) -> ir.Value:
        has_same_type = all(output.dtype == source.dtype for output in node.outputs[:1])
        require(has_same_type, f"its input {source.name!r} has another type than its output")
        return super().get_bypass_value(node, source)

    def transfer_type(self, old_value: ir.Value, new_value: ir.Value) -> None:
        """The same data needs the same scale."""
        producer = new_value.producer()
        if producer is not None and producer.graph is None:  # the op is new
            new_value.type = old_value.type
            new_value.shape = old_value.shape
            new_value.meta[RECORD_KEY] = get_tensor_record(old_value)
        elif RECORD_KEY not in new_value.meta:
            new_value.meta[RECORD_KEY] = get_tensor_record(old_value)

    def reset_declared_shapes(self) -> None:
        """`redeclare_types` needs them, to tell which axes are dynamic."""
        self.redeclare_types()

    def redeclare_types(self) -> None:
        """LiteRT infers the shapes of the main graph. If it cannot, they become unknown."""
        graph = self.model.graph
        values = [value for node in graph for value in node.outputs if value.dtype]
        subgraph = Subgraph(graph, list(graph.inputs), values)
        try:
            interpreter = RemoteInterpreter(subgraph, graph, InterpreterSettings("builtin"))
            shapes = interpreter.infer_output_shapes()
        except GraphlabError, RuntimeError:  # a run reports the error
            super().reset_declared_shapes()
            return
        for value, shape in zip(values, shapes, strict=True):
            _declare_shape(value, shape)


def _get_options_table(node: ir.Node) -> str:
    if node.domain != BUILT_IN_DOMAIN:
        return ""
    return get_op_record(node).options_table or options.find_options_table(node.op_type)


def _get_attribute_type(node: ir.Node, table: str, name: str) -> ir.AttributeType:
    if options.get_enum_choices(table, name):
        return ir.AttributeType.STRING
    if name in node.attributes:
        return node.attributes[name].type
    default_value = options.get_default_value(table, name)
    if default_value is None:
        return ir.AttributeType.INTS
    return ir.AttributeType.FLOAT if isinstance(default_value, float) else ir.AttributeType.INT


def _check_attributes(node: ir.Node, table: str) -> None:
    for name, attribute in node.attributes.items():
        require_known_attribute(node, name, options.get_field_names(table))
        if choices := options.get_enum_choices(table, name):
            require(
                attribute.value in list(choices),
                f"{name} takes {format_names(choices)}, not {attribute.value!r}",
            )
    try:
        options.check_options(table, get_attributes(node))
    except (TypeError, ValueError, struct.error) as error:
        raise MatchFailure(f"an attribute does not fit its field: {error}") from None


def _copy_declarations(copy: ir.Node, original: ir.Node) -> None:
    """A new weight has the scale of the one that it replaces, if it has the same type."""
    for output, original_output in zip(copy.outputs, original.outputs, strict=True):
        output.type = original_output.type
        output.shape = original_output.shape
        output.meta[RECORD_KEY] = get_tensor_record(original_output)
    for value, original_value in zip(copy.inputs, original.inputs, strict=False):
        if value is None or original_value is None or RECORD_KEY in value.meta:
            continue
        if value.dtype != original_value.dtype:
            continue
        record = get_tensor_record(original_value)
        if value.shape == original_value.shape:
            value.meta[RECORD_KEY] = record
        elif record.quantization is not None:
            require(record.quantization.scale.size == 1, "a weight would not fit its scales")
            value.meta[RECORD_KEY] = TensorRecord(quantization=record.quantization)


def _declare_shape(value: ir.Value, sizes: list[int]) -> None:
    """An axis that was dynamic stays so, since `sizes` are only those of the default inputs."""
    record = get_tensor_record(value)
    value.meta[RECORD_KEY] = dataclasses.replace(record, shape=tuple(sizes))
    if value.shape is not None and len(value.shape) == len(sizes):
        dims = zip(value.shape, sizes, strict=True)
        value.shape = ir.Shape([size if isinstance(dim, int) else None for dim, size in dims])
    elif _has_static_inputs(value):
        value.shape = ir.Shape(sizes)
    else:
        value.shape = ir.Shape([None] * len(sizes))


def _has_static_inputs(value: ir.Value) -> bool:
    producer = value.producer()
    assert producer is not None
    shapes = [source.shape for source in get_input_values(producer)]
    return all(shape is not None and shape.is_static() for shape in shapes)
