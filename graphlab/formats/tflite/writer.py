"""Serialize graphs as a .tflite file."""

import io
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import flatbuffers
import numpy as np
import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.formats.tflite import buffers, options, sparsity
from graphlab.formats.tflite.records import (
    CUSTOM_DOMAIN,
    Quantization,
    TensorRecord,
    get_file_record,
    get_op_record,
    get_tensor_record,
    is_built_in_op,
)
from graphlab.formats.tflite.schema import (
    DYNAMIC_SIZE,
    FILE_IDENTIFIER,
    OMITTED_INDEX,
    SCHEMA_VERSION,
    TENSOR_TYPE_NAMES,
    get_enum_numbers,
    load_schema,
)
from graphlab.formats.tflite.tensor_reader import create_initial_state
from graphlab.model.graph import get_attributes

MAX_INLINE_BYTES = 2**31 - 2**26
"""Larger weights follow the FlatBuffer, which is limited to 2 GiB including the graph."""
_BUFFER_ALIGNMENT = 16
_EMPTY_BUFFER_INDEX = 0


@dataclass
class Subgraph:
    """The ops to write, which need not be all ops of their graph."""

    nodes: Iterable[ir.Node]
    inputs: Sequence[ir.Value]
    outputs: Sequence[ir.Value]
    name: str | None = None
    constants: Mapping[ir.Value, np.ndarray] = field(default_factory=dict)
    """Data to store for these values, instead of their own."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Attributes to write for each of `nodes`, instead of their own."""

    @classmethod
    def from_graph(cls, graph: ir.Graph) -> Subgraph:
        return cls(graph, list(graph.inputs), list(graph.outputs), graph.name)


def serialize_subgraph(subgraph: Subgraph, graph: ir.Graph) -> bytes:
    """A file for the interpreter. It has the metadata of `graph`, which may select kernels."""
    writer = _FileWriter(graph)
    writer.add_subgraph(subgraph)
    return writer.pack_file()


def serialize_file(graph: ir.Graph) -> bytes:
    """A file with `graph`, and with the other signatures and attachments of its original."""
    record = get_file_record(graph)
    writer = _FileWriter(graph)
    writer.add_subgraph(Subgraph.from_graph(graph), record.signature)
    for key, other_graph in record.other_signatures.items():
        writer.add_subgraph(Subgraph.from_graph(other_graph), key)
    data = writer.pack_file()
    return _append_archive(data, record.associated_files) if record.associated_files else data


class _InlineBuffer:
    """Replaces the generated `BufferT`, which ignores the alignment that the schema requires."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def Pack(self, builder: Any) -> int:
        schema = load_schema()
        builder.Prep(_BUFFER_ALIGNMENT, len(self._data))
        vector = builder.CreateByteVector(self._data)
        schema.BufferStart(builder)
        schema.BufferAddData(builder, vector)
        return schema.BufferEnd(builder)


class _FileWriter:
    def __init__(self, graph: ir.Graph) -> None:
        self._schema = load_schema()
        self._subgraphs: list[Any] = []
        self._signatures: list[Any] = []
        self._opcode_indices: dict[tuple[str, str, int], int] = {}
        self._buffer_indices: dict[bytes, int] = {b"": _EMPTY_BUFFER_INDEX}
        """Equal weights share a buffer, as those of several signatures do."""
        self._initializer_indices: dict[str | None, int] = {}
        record = get_file_record(graph)
        self._description = record.description
        self._metadata = [
            self._schema.MetadataT(name, self.add_buffer(data.tobytes()))
            for name, data in record.metadata
        ]

    def add_subgraph(self, subgraph: Subgraph, signature_key: str | None = None) -> int:
        index = len(self._subgraphs)
        table = self._schema.SubGraphT(name=subgraph.name)
        self._subgraphs.append(table)
        tensors = _TensorWriter(self, subgraph.constants)
        table.inputs = list(map(tensors.add_value, subgraph.inputs))
        table.operators = [
            self._create_operator(node, subgraph.attributes, tensors) for node in subgraph.nodes
        ]
        table.outputs = list(map(tensors.add_value, subgraph.outputs))
        table.tensors = tensors.tables
        if signature_key is not None:
            self._add_signature(signature_key, index, subgraph, tensors)
        return index

    def add_buffer(self, data: bytes) -> int:
        return self._buffer_indices.setdefault(data, len(self._buffer_indices))

    def pack_file(self) -> bytes:
        contents = list(self._buffer_indices)[1:]
        content_size = sum(map(len, contents))
        if content_size <= MAX_INLINE_BYTES:
            return self._pack_flatbuffer(list(map(_InlineBuffer, contents)), content_size)
        # The offsets have a fixed width, so their values do not change the FlatBuffer's size.
        tables = [self._schema.BufferT(offset=1, size=len(data)) for data in contents]
        offset = len(self._pack_flatbuffer(tables))
        chunks = []
        for table, data in zip(tables, contents, strict=True):
            padding = bytes(-offset % _BUFFER_ALIGNMENT)
            table.offset = offset + len(padding)
            chunks += [padding, data]
            offset = table.offset + len(data)
        return b"".join([self._pack_flatbuffer(tables), *chunks])

    def _pack_flatbuffer(self, buffer_tables: list[Any], expected_size: int = 0) -> bytes:
        file_table = self._schema.ModelT(
            version=SCHEMA_VERSION,
            operatorCodes=[self._create_opcode(*key) for key in self._opcode_indices],
            subgraphs=self._subgraphs,
            description=self._description,
            buffers=[self._schema.BufferT(), *buffer_tables],
            metadata=self._metadata,
            signatureDefs=self._signatures,
        )
        builder = flatbuffers.Builder(expected_size + expected_size // _BUFFER_ALIGNMENT)
        builder.Finish(file_table.Pack(builder), FILE_IDENTIFIER)
        return bytes(builder.Output())

    def _add_signature(
        self, key: str, index: int, subgraph: Subgraph, tensors: _TensorWriter
    ) -> None:
        create_entry = self._schema.TensorMapT
        inputs = [create_entry(value.name, tensors.add_value(value)) for value in subgraph.inputs]
        outputs = []
        for value in dict.fromkeys(subgraph.outputs):
            for name in get_tensor_record(value).output_names or [value.name]:
                outputs.append(create_entry(name, tensors.add_value(value)))
        self._signatures.append(self._schema.SignatureDefT(inputs, outputs, key, index))

    def _create_operator(
        self, node: ir.Node, attributes: Mapping[str, Any], tensors: _TensorWriter
    ) -> Any:
        record = get_op_record(node)
        opcode_key = (node.domain, node.op_type, record.version)
        operator = self._schema.OperatorT(
            opcodeIndex=self._opcode_indices.setdefault(opcode_key, len(self._opcode_indices)),
            inputs=list(map(tensors.add_value, node.inputs)),
            outputs=list(map(tensors.add_value, node.outputs)),
            intermediates=list(map(tensors.add_record, record.intermediates)) or None,
        )
        if record.custom_options:
            operator.customOptions = np.frombuffer(record.custom_options, np.uint8)
        add_body = self._add_initializer if is_built_in_op(node, "CALL_ONCE") else self._add_body
        all_attributes = get_attributes(node) | dict(attributes)
        options.write_options(operator, record.options_table, all_attributes, add_body)
        return operator

    def _add_body(self, graph: ir.Graph) -> int:
        return self.add_subgraph(Subgraph.from_graph(graph))

    def _add_initializer(self, graph: ir.Graph) -> int:
        """A second copy would reset the variables when another signature is first called."""
        if graph.name not in self._initializer_indices:
            self._initializer_indices[graph.name] = self._add_body(graph)
        return self._initializer_indices[graph.name]

    def _create_opcode(self, domain: str, op_type: str, version: int) -> Any:
        numbers = get_enum_numbers("BuiltinOperator")
        opcode = self._schema.OperatorCodeT(version=version)
        if domain == CUSTOM_DOMAIN:
            opcode.customCode = op_type
            opcode.builtinCode = numbers["CUSTOM"]
        elif op_type in numbers:
            opcode.builtinCode = numbers[op_type]
        else:
            opcode.builtinCode = int(op_type.removeprefix("BUILTIN_"))
        max_deprecated_code = numbers["PLACEHOLDER_FOR_GREATER_OP_CODES"]
        opcode.deprecatedBuiltinCode = min(opcode.builtinCode, max_deprecated_code)
        return opcode


class _TensorWriter:
    """The tensors of one subgraph."""

    def __init__(self, file_writer: _FileWriter, constants: Mapping[ir.Value, np.ndarray]) -> None:
        self.tables: list[Any] = []
        self._file_writer = file_writer
        self._constants = constants
        self._indices: dict[ir.Value, int] = {}

    def add_value(self, value: ir.Value | None) -> int:
        """The index of `value`, which is added on its first use."""
        if value is None:
            return OMITTED_INDEX
        if value not in self._indices:
            index = self.add_record(get_tensor_record(value))
            self._indices[value] = index
            self._complete_table(self.tables[index], value)
        return self._indices[value]

    def add_record(self, record: TensorRecord) -> int:
        table = load_schema().TensorT(
            shape=list(record.shape),
            type=get_enum_numbers("TensorType").get(record.type_name, 0),
            name=record.file_name,
            isVariable=record.is_variable,
        )
        if record.quantization is not None:
            table.quantization = self._create_quantization(record.quantization, record.file_name)
        self.tables.append(table)
        return len(self.tables) - 1

    def _complete_table(self, table: Any, value: ir.Value) -> None:
        record = get_tensor_record(value)
        table.name = record.file_name or str(value.name)
        if value.dtype:
            table.type = _get_type_number(value.dtype, table.name)
        array = self._constants.get(value)
        if array is None and value.const_value is not None:
            array = buffers.load_array(value.const_value)
        if array is None:
            _declare_shape(table, value)
        elif not record.is_variable:
            self._store_array(table, array, record.sparse_layout)
        elif not np.array_equal(array, create_initial_state(record)):
            raise GraphlabError(
                f"{value.name!r} is a variable tensor, for which a .tflite file cannot hold data. "
                "Leave it at zero."
            )

    def _store_array(
        self, table: Any, array: np.ndarray, layout: sparsity.SparseLayout | None = None
    ) -> None:
        table.shape = list(array.shape)
        table.hasRank = True
        if layout is not None:
            array, table.sparsity = sparsity.compress_array(array, layout)
        table.buffer = self._file_writer.add_buffer(buffers.encode_buffer(array))

    def _add_array(self, array: np.ndarray, name: str) -> int:
        table = load_schema().TensorT(
            type=_get_type_number(ir.Tensor(array).dtype, name), name=name
        )
        self._store_array(table, array)
        self.tables.append(table)
        return len(self.tables) - 1

    def _create_quantization(self, quantization: Quantization, tensor_name: str) -> Any:
        schema = load_schema()
        if not quantization.block_size:
            return schema.QuantizationParametersT(
                scale=quantization.scale,
                zeroPoint=quantization.zero_point,
                quantizedDimension=quantization.axis,
            )
        scale_index = self._add_array(quantization.scale, f"{tensor_name}_scales")
        details = schema.BlockwiseQuantizationT(scale_index, OMITTED_INDEX, quantization.block_size)
        if quantization.zero_point is not None:
            name = f"{tensor_name}_zero_points"
            details.zeroPoints = self._add_array(quantization.zero_point, name)
        details_type = get_enum_numbers("QuantizationDetails")["BlockwiseQuantization"]
        return schema.QuantizationParametersT(detailsType=details_type, details=details)


def _get_type_number(dtype: ir.DataType, tensor_name: str) -> int:
    if dtype not in TENSOR_TYPE_NAMES:
        raise GraphlabError(f"Tensor {tensor_name!r} is {dtype.name}, which TFLite does not have.")
    return get_enum_numbers("TensorType")[TENSOR_TYPE_NAMES[dtype]]


def _declare_shape(table: Any, value: ir.Value) -> None:
    """A dynamic axis keeps the size that the file allocated for it, or else has size 1."""
    if value.shape is None:
        return
    default_sizes = table.shape if len(table.shape) == len(value.shape) else [1] * len(value.shape)
    signature = [size if isinstance(size, int) else DYNAMIC_SIZE for size in value.shape]
    table.shape = [
        default_size if size == DYNAMIC_SIZE else size
        for size, default_size in zip(signature, default_sizes, strict=True)
    ]
    table.hasRank = True
    if DYNAMIC_SIZE in signature:
        table.shapeSignature = signature


def _append_archive(data: bytes, archive_data: bytes) -> bytes:
    """The offsets in the archive count from the start of the file, so it is written again."""
    file = io.BytesIO(data)
    file.seek(0, io.SEEK_END)
    try:
        with (
            zipfile.ZipFile(io.BytesIO(archive_data)) as source,
            zipfile.ZipFile(file, "w") as copy,
        ):
            for entry in source.infolist():
                if entry.compress_type != zipfile.ZIP_STORED:  # LiteRT's readers reject it too
                    return data + archive_data
                copy.writestr(entry, source.read(entry))
    except zipfile.BadZipFile, RuntimeError, ValueError:
        return data + archive_data
    return file.getvalue()
