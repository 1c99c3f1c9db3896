"""Open a .tflite file."""

import io
import struct
import zipfile
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphlab.errors import GraphlabError, format_name_suggestion, format_names
from graphlab.formats.tflite.custom_ops import describe_missing_kernels
from graphlab.formats.tflite.graph_reader import GraphReader
from graphlab.formats.tflite.records import RECORD_KEY, FileRecord, get_file_record
from graphlab.formats.tflite.runtime import LiteRtGraphRuntime
from graphlab.formats.tflite.schema import (
    DEFAULT_SIGNATURE,
    FILE_IDENTIFIER,
    SCHEMA_VERSION,
    decode_text,
    load_schema,
    to_list,
)
from graphlab.formats.tflite.tensor_reader import TensorReader
from graphlab.formats.tflite.variables import find_indivisible_op
from graphlab.model import Format, LoadRequest, Model
from graphlab.model.graph import pause_gc

_MIN_TABLE_BYTES = 8
"""A table starts with the offset of its field list, and a vector holds the offset of the table."""
_OUT_OF_RANGE_ERRORS = (struct.error, TypeError, LookupError, OverflowError, MemoryError)
"""The generated classes do not verify a file, so they raise these where an offset is wrong."""
_IR_VERSION = 10


def read_file(path: Path, request: LoadRequest, model_format: Format) -> Model:
    """Raises GraphlabError if the file is corrupt, or lacks `request.signature`."""
    request.reject_weights(path.name)
    try:
        with pause_gc():
            return _read_model(path.name, path.read_bytes(), request.signature, model_format)
    except OSError as error:
        raise GraphlabError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except NotImplementedError as error:
        raise GraphlabError(
            f"{path.name} uses {error}, which graphlab does not read. Quantize it in another way."
        ) from None
    except ValueError as error:
        reason = str(error)
    except _OUT_OF_RANGE_ERRORS:
        reason = "an offset or an index is out of range, as in a truncated file"
    raise GraphlabError(
        f"{path.name} is not a valid TFLite file: {reason}. Download or export it again."
    )


def _read_model(
    file_name: str, data: bytes, requested_signature: str | None, model_format: Format
) -> Model:
    file_table = _unpack_file(data)
    tensor_reader = TensorReader(file_name, data, to_list(file_table.buffers))
    signatures = {
        decode_text(item.signatureKey): item for item in to_list(file_table.signatureDefs)
    }
    key = _choose_signature(file_name, list(signatures), requested_signature)
    reader = GraphReader(file_table, tensor_reader)
    if key is None:
        graph = reader.read_graph(0)
    else:
        graph = reader.read_graph(signatures[key].subgraphIndex, signatures[key])
    other_graphs = {}
    op_count = reader.op_count
    for other_key, signature in signatures.items():
        if other_key != key:
            other_reader = GraphReader(file_table, tensor_reader, op_count)
            other_graphs[other_key] = other_reader.read_graph(signature.subgraphIndex, signature)
            op_count = other_reader.op_count
    metadata = tuple(
        (decode_text(entry.name), tensor_reader.read_buffer(entry.buffer))
        for entry in to_list(file_table.metadata)
    )
    description = decode_text(file_table.description)
    associated_files = _read_associated_files(data)
    graph.meta[RECORD_KEY] = FileRecord(key, other_graphs, description, metadata, associated_files)
    return Model(
        ir.Model(graph, ir_version=_IR_VERSION, doc_string=description or None),
        model_format,
        file_name,
        runtime_name=LiteRtGraphRuntime.name if find_indivisible_op(graph) else None,
        validation_errors=tuple(reader.validation_errors),
        notes=tuple(_list_notes(graph)),
    )


def _unpack_file(data: bytes) -> Any:
    schema = load_schema()
    if not schema.Model.ModelBufferHasIdentifier(data, 0):
        raise ValueError(f"it lacks the identifier {FILE_IDENTIFIER.decode()}")
    root = schema.Model.GetRootAs(data)
    if root.Version() != SCHEMA_VERSION:
        raise ValueError(f"its schema version is {root.Version()}, not {SCHEMA_VERSION}")
    # Vectors may share their tables, so a small file could unpack to any number of objects.
    table_count = 0
    for subgraph in map(root.Subgraphs, range(root.SubgraphsLength())):
        table_count += 1 + subgraph.TensorsLength() + subgraph.OperatorsLength()
        if table_count * _MIN_TABLE_BYTES > len(data):
            raise ValueError("it lists more tensors and ops than its size allows")
    try:
        return schema.ModelT.InitFromObj(root)
    except ValueError:  # from NumPy, for a vector that ends after the file
        raise IndexError from None


def _choose_signature(file_name: str, keys: list[str], requested_key: str | None) -> str | None:
    if requested_key is None:
        return DEFAULT_SIGNATURE if DEFAULT_SIGNATURE in keys else next(iter(keys), None)
    if requested_key not in keys:
        remedy = format_name_suggestion(requested_key, keys) if keys else "Leave signature= out."
        raise GraphlabError(f"{file_name} has no signature {requested_key!r}. {remedy}")
    return requested_key


def _read_associated_files(data: bytes) -> bytes:
    """The ZIP archive that the metadata writers append to the FlatBuffer, if there is one."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            offsets = [entry.header_offset for entry in archive.infolist()]
    except zipfile.BadZipFile, ValueError, NotImplementedError:
        return b""
    return data[max(min(offsets), 0) :] if offsets else b""


def _list_notes(graph: ir.Graph) -> list[str]:
    notes = []
    record = get_file_record(graph)
    if record.other_signatures:
        notes.append(
            f"This is signature {record.signature!r}. The file also has "
            f"{format_names(record.other_signatures)}: open one with gl.load(path, signature=...)."
        )
    if message := describe_missing_kernels(graph):
        notes.append(message)
    if node := find_indivisible_op(graph):
        notes.append(
            f"Op {node.name!r} shares state or a tensor list with other ops, so the model runs "
            "only as a full graph, and cannot be stepped or profiled."
        )
    return notes
