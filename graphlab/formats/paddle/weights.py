"""Read a Paddle model's weights from a .pdiparams or .npz file."""

import math
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import onnx_ir as ir
from google.protobuf import empty_pb2, message, unknown_fields

from graphlab.errors import GraphlabError, format_names
from graphlab.formats.onnx.weights import StoredTensor
from graphlab.formats.paddle.operation import ELEMENT_TYPES_BY_TAG
from graphlab.model import TensorType
from graphlab.model.types import ELEMENT_TYPES, get_dtype_name
from graphlab.system.source_files import CORRUPT_NUMPY_FILE_ERRORS, Extent, SourceFile

type Weights = dict[str, ir.TensorProtocol]

_TAGS_BY_TYPE_CODE = {
    0: "bool",
    1: "i16",
    2: "i32",
    3: "i64",
    4: "f16",
    5: "f32",
    6: "f64",
    20: "ui8",
    21: "i8",
    22: "bf16",
}
_RECORD_HEADER = struct.Struct("<IQIi")
"""A version, a count of LoD levels and another version, all zero, and the descriptor's length."""
_MAX_DESCRIPTOR_BYTES = 255
"""Enough for any rank that Paddle supports."""
_MAX_LISTED_KEYS = 3


class _Record(NamedTuple):
    extent: Extent
    dtype: ir.DataType
    shape: ir.Shape


def attach_weights(graph: ir.Graph, path: Path, model_name: str) -> None:
    """Give each initializer of `graph` its tensor from the file at `path`."""
    names = [
        name for name, value in graph.initializers.items() if not value.meta.get("is_optional")
    ]
    try:
        if zipfile.is_zipfile(path):
            tensors = _read_npz(path, names, model_name)
        else:
            tensors = _read_pdiparams(path, names, list(graph.initializers), model_name)
    except OSError as error:
        raise GraphlabError(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from None
    for name, tensor in tensors.items():
        weight = graph.initializers[name]
        expected = TensorType.from_value(weight)
        actual = TensorType(get_dtype_name(tensor.dtype.numpy()), tuple(tensor.shape.numpy()))
        if actual != expected:
            cause = f"parameter {name!r} is {expected}, but the file has {actual}"
            raise _make_mismatch_error(path, model_name, cause)
        weight.const_value = tensor


def _read_npz(path: Path, names: list[str], model_name: str) -> Weights:
    tensors: Weights = {}
    try:
        with np.load(path) as archive:
            if missing_names := [name for name in names if name not in archive]:
                cause = (
                    f"it lacks {format_names(missing_names, _MAX_LISTED_KEYS)}, "
                    f"and has {format_names(archive, _MAX_LISTED_KEYS)}. "
                    "Its keys must be the graph's names, not those of a state_dict"
                )
                raise _make_mismatch_error(path, model_name, cause)
            for name in names:
                array = archive[name]
                tensors[name] = ir.Tensor(array, ELEMENT_TYPES[get_dtype_name(array.dtype)])
    except (*CORRUPT_NUMPY_FILE_ERRORS, KeyError, TypeError) as error:
        raise GraphlabError(
            f"{path.name} is damaged, or holds more than numbers: {error}. Save it again."
        ) from None
    return tensors


def _read_pdiparams(path: Path, names: list[str], all_names: list[str], model_name: str) -> Weights:
    """The records have no names. They are in the order of the sorted `names`.

    Some exporters also write the optional weights, which `all_names` includes.
    """
    records = list(_read_records(SourceFile(path)))
    if len(records) == len(all_names):
        required_names = set(names)
        pairs = zip(sorted(all_names), records, strict=True)
        records = [record for name, record in pairs if name in required_names]
    if len(records) != len(names):
        cause = f"it holds {len(records):,} tensors, not {len(names):,}"
        if len(records) < len(names):
            cause += ", so it may also be truncated"
        raise _make_mismatch_error(path, model_name, cause)
    return {
        name: StoredTensor(record.extent, name, record.dtype, record.shape)
        for name, record in zip(sorted(names), records, strict=True)
    }


def _read_records(source: SourceFile) -> Iterator[_Record]:
    with source.path.open("rb") as file:
        while header := file.read(_RECORD_HEADER.size):
            descriptor_length = _parse_header(header, source, file.tell())
            dtype, dims = _read_descriptor(file, descriptor_length, source)
            start = file.tell()
            byte_count = math.prod(dims) * dtype.bitwidth // 8
            if start + byte_count > source.size:
                raise _make_truncation_error(source)
            yield _Record(Extent(source, start, byte_count), dtype, ir.Shape(dims))
            file.seek(start + byte_count)


def _parse_header(header: bytes, source: SourceFile, end_offset: int) -> int:
    """Returns the length of the descriptor that follows."""
    if header.startswith(b"version https://git"):
        raise GraphlabError(
            f"{source.name} is a Git LFS pointer. Fetch the weights with `git lfs pull`."
        )
    if len(header) < _RECORD_HEADER.size:
        raise _make_truncation_error(source)
    *zero_fields, descriptor_length = _RECORD_HEADER.unpack(header)
    if any(zero_fields) or not 0 < descriptor_length <= _MAX_DESCRIPTOR_BYTES:
        raise _make_corruption_error(source, end_offset)
    if end_offset + descriptor_length > source.size:
        raise _make_truncation_error(source)
    return descriptor_length


def _read_descriptor(
    file: BinaryIO, length: int, source: SourceFile
) -> tuple[ir.DataType, list[int]]:
    """The descriptor is a protobuf message: the element type's code, and then each dimension."""
    try:
        fields: Any = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(file.read(length)))
        type_code, *dims = (int(field.data) for field in fields)
        return ELEMENT_TYPES_BY_TAG[_TAGS_BY_TYPE_CODE[type_code]], dims
    except ValueError, KeyError, message.DecodeError:
        raise _make_corruption_error(source, file.tell()) from None


def _make_truncation_error(source: SourceFile) -> GraphlabError:
    return GraphlabError(
        f"{source.name} is truncated at byte {source.size:,}. Download or copy it again."
    )


def _make_corruption_error(source: SourceFile, offset: int) -> GraphlabError:
    return GraphlabError(
        f"{source.name} is damaged near byte {offset:,}, or is not a .pdiparams file (a .pdparams "
        "checkpoint is a pickle, and is not read). Export the model again with paddle.jit.save."
    )


def _make_mismatch_error(path: Path, model_name: str, cause: str) -> GraphlabError:
    return GraphlabError(
        f"{path.name} holds the weights of another model than {model_name}: {cause}. "
        "Export both together."
    )
