"""Write an `onnx_ir` model as an ONNX file."""

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir
from google.protobuf.message import EncodeError, Message

from graphlab.display import iterate_with_progress
from graphlab.errors import GraphlabError, find_root_cause
from graphlab.formats.onnx import wire_format
from graphlab.formats.onnx.external_data import choose_data_path, find_own_data_files
from graphlab.formats.onnx.map_types import restore_interface_types
from graphlab.formats.onnx.weights import Tensor, is_large_tensor, read_raw_bytes
from graphlab.model.graph import get_subgraphs, walk_nodes
from graphlab.system.atomic_files import report_write_errors, write_file_set

MAX_EMBEDDED_BYTES = 1_900_000_000
"""Protobuf holds 2 GiB at most. Weights beyond this go to a second file."""

_DATA_ALIGNMENT = 4096
"""The page size. ONNX Runtime can map external data at such offsets into memory."""


def save_model(model: ir.Model, path: Path) -> None:
    """Write `model` atomically, with a data file if its weights exceed `MAX_EMBEDDED_BYTES`."""
    weight_bytes = sum(tensor.nbytes for tensor, _ in _iterate_tensor_slots(model))
    with write_file_set(path, find_own_data_files) as draft_path:
        if weight_bytes <= MAX_EMBEDDED_BYTES:
            with draft_path.open("wb") as file:
                _write_single_file(model, file)
        else:
            _write_with_data_file(model, draft_path, choose_data_path(path).name)


def write_for_runtime(model: ir.Model, directory: Path) -> Path:
    """Write a temporary copy, so that ONNX Runtime never follows a path from the user's file."""
    path = directory / "model.onnx"
    with report_write_errors(directory):
        _write_with_data_file(model, path, "weights")
    return path


def _write_with_data_file(model: ir.Model, path: Path, data_name: str) -> None:
    with path.with_name(data_name).open("wb") as data_file:
        stripped_model = _externalize_weights(model, data_file, data_name)
    path.write_bytes(_encode_message(serialize_model(stripped_model)))


def _write_single_file(model: ir.Model, file: BinaryIO) -> None:
    """Append the large weights to the graph one at a time, so that only one is in memory."""
    stripped_model = model.clone()
    streamed_weights = []
    value_infos = []
    for name, value in list(stripped_model.graph.initializers.items()):
        tensor = value.const_value
        if tensor is None or not _is_streamable(tensor) or value.meta:
            continue
        del stripped_model.graph.initializers[name]
        header = wire_format.encode_initializer_header(
            _describe_tensor(name, tensor), tensor.nbytes
        )
        streamed_weights.append((header, tensor))
        if (value.doc_string or value.metadata_props) and not value.is_graph_input():
            value_infos.append(ir.serde.serialize_value(value))
    proto = serialize_model(stripped_model)
    proto.graph.value_info.extend(value_infos)
    graph_bytes = _encode_message(proto.graph)
    proto.ClearField("graph")
    streamed_length = sum(len(header) + tensor.nbytes for header, tensor in streamed_weights)
    file.write(_encode_message(proto))
    file.write(wire_format.encode_graph_header(len(graph_bytes) + streamed_length))
    file.write(graph_bytes)
    for header, tensor in iterate_with_progress(streamed_weights, "Writing weights"):
        file.write(header)
        file.write(read_raw_bytes(tensor))


def _is_streamable(tensor: Tensor) -> bool:
    """Whether `tensor` is written outside protobuf's serializer. Strings have no raw data."""
    return not tensor.dtype.is_string() and is_large_tensor(tensor)


def _describe_tensor(name: str, tensor: Tensor) -> onnx.TensorProto:
    """Every field of the tensor except its data."""
    proto = onnx.TensorProto(name=name, data_type=tensor.dtype, dims=tensor.shape.numpy())
    if tensor.doc_string:
        proto.doc_string = tensor.doc_string
    for key, text in tensor.metadata_props.items():
        proto.metadata_props.add(key=key, value=text)
    return proto


def _encode_message(proto: Message) -> bytes:
    try:
        return proto.SerializeToString()
    except EncodeError:
        raise GraphlabError(
            "The model cannot be written: its ops, strings and small tensors exceed the 2 GiB "
            "that protobuf holds. Save it in parts, with model.extract."
        ) from None


def serialize_model(model: ir.Model) -> onnx.ModelProto:
    try:
        proto: onnx.ModelProto = ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        raise GraphlabError(f"The model cannot be written. {find_root_cause(error)}") from None
    restore_interface_types(model.graph, proto.graph)
    return proto


def _externalize_weights(model: ir.Model, data_file: BinaryIO, location: str) -> ir.Model:
    """Write the large tensors to `data_file`, and return a copy of `model` that refers to it."""
    stripped_model = model.clone()
    tensor_slots = list(_iterate_tensor_slots(stripped_model))
    for tensor, replace_tensor in iterate_with_progress(tensor_slots, "Writing weights"):
        if not _is_streamable(tensor):
            continue
        padding_length = -data_file.tell() % _DATA_ALIGNMENT
        data_file.write(bytes(padding_length))
        offset = data_file.tell()
        length = data_file.write(read_raw_bytes(tensor))
        external_tensor = ir.ExternalTensor(
            location,
            offset,
            length,
            tensor.dtype,
            shape=ir.Shape(tensor.shape.numpy()),
            name=tensor.name or "",
            doc_string=tensor.doc_string,
            metadata_props=dict(tensor.metadata_props),
        )
        replace_tensor(external_tensor)
    return stripped_model


def _iterate_tensor_slots(model: ir.Model) -> Iterator[tuple[Tensor, Callable[[Tensor], None]]]:
    """Every weight and tensor attribute, with a function that replaces it."""
    graphs = [model.graph]
    for node in walk_nodes(itertools.chain(model.graph, *model.functions.values())):
        graphs += get_subgraphs(node).values()
        for name, attribute in list(node.attributes.items()):
            if attribute.type is ir.AttributeType.TENSOR and not attribute.is_ref():
                yield attribute.value, functools.partial(_set_attribute, node, name)
    for graph in graphs:
        for value in graph.initializers.values():
            if value.const_value is not None:
                yield value.const_value, functools.partial(setattr, value, "const_value")


def _set_attribute(node: ir.Node, name: str, tensor: Tensor) -> None:
    node.attributes.add(ir.AttrTensor(name, tensor, node.attributes[name].doc_string))
