"""ONNX weights that stay on disk until they are needed."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from graphlab.errors import GraphlabError
from graphlab.formats.onnx.wire_format import MAX_INLINE_BYTES, SAME_FILE
from graphlab.model.graph import create_missing_weight
from graphlab.system.source_files import Extent, SourceFile

Tensor = ir.TensorProtocol

_BITS_PER_BYTE = 8
_NUMERIC_DATA_FIELDS = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")


class StoredTensor(ir.LazyTensor):
    """A tensor whose bytes are in a file."""

    def __init__(self, extent: Extent, name: str, dtype: ir.DataType, shape: ir.Shape) -> None:
        def read_tensor() -> Tensor:
            return from_bytes(extent.read_bytes(), dtype, shape.numpy())

        super().__init__(read_tensor, dtype, shape, cache=True, name=name)
        self.extent = extent

    def tobytes(self) -> bytes:
        return self.extent.read_bytes(keep=False).tobytes()

    def __repr__(self) -> str:
        return f"StoredTensor<{self.dtype},{self.shape}>({self.name!r})"


def from_bytes(data: NDArray[np.uint8], dtype: ir.DataType, shape: tuple[int, ...]) -> Tensor:
    """A tensor over `data`, which has the layout of `TensorProto.raw_data`."""
    if dtype.bitwidth < _BITS_PER_BYTE:
        return ir.PackedTensor(data, dtype, shape=ir.Shape(shape))
    return ir.Tensor(data.view(dtype.numpy()).reshape(shape), dtype)


def read_raw_bytes(tensor: Tensor) -> memoryview:
    """The raw data of `tensor`. Data that is still on disk is read once, and is not cached."""
    if isinstance(tensor, StoredTensor):
        return tensor.extent.read_bytes(keep=False).data
    return memoryview(tensor.tobytes())


def read_prefix_bytes(tensor: Tensor, count: int = 64) -> bytes:
    """The first `count` bytes of `tensor`, which distinguish most weights at little cost."""
    if isinstance(tensor, StoredTensor):
        return tensor.extent.read_prefix(count)
    return tensor.numpy().ravel()[:count].tobytes()[:count]


def to_array(tensor: Tensor) -> NDArray[Any]:
    """The data of `tensor`. Strings are decoded, as ONNX Runtime requires."""
    if tensor.dtype == ir.DataType.STRING:
        texts = [text.decode(errors="replace") for text in tensor.string_data()]  # type: ignore[attr-defined]
        return np.array(texts, dtype=object).reshape(tensor.shape.numpy())
    return tensor.numpy()


def is_large_tensor(tensor: Tensor) -> bool:
    """Whether `tensor` is too large to be copied into a temporary message."""
    return tensor.nbytes > MAX_INLINE_BYTES


class WeightResolver:
    """Links each `TensorProto` of a model to its data, after checking that the data exists."""

    def __init__(
        self,
        model_name: str,
        require_weights: bool,
        model_path: Path | None = None,
        source: SourceFile | None = None,
    ) -> None:
        """`model_path` and its `source` are None for a model that is not read from a file."""
        self._model_name = model_name
        self._require_weights = require_weights
        self._model_path = model_path
        self._sources_by_location = {SAME_FILE: source} if source else {}

    def resolve_tensor(self, proto: onnx.TensorProto) -> Tensor:
        """The tensor for `proto`, which may be modified."""
        if not proto.metadata_props and not proto.doc_string:
            return self._resolve_data(proto)
        metadata = {entry.key: entry.value for entry in proto.metadata_props}
        # onnx_ir writes both the message's entries and the tensor's, which would repeat every key.
        proto.ClearField("metadata_props")
        tensor = self._resolve_data(proto)
        tensor.metadata_props.update(metadata)
        if isinstance(tensor, ir.LazyTensor):
            tensor.doc_string = proto.doc_string or None
        return tensor

    def _resolve_data(self, proto: onnx.TensorProto) -> Tensor:
        dtype = ir.DataType(proto.data_type)
        shape = ir.Shape(proto.dims, frozen=True)
        # `onnx.load` sets data_location=DEFAULT explicitly, which overrides that of `wire_format`.
        is_in_same_file = any(entry.value == SAME_FILE for entry in proto.external_data)
        is_external = is_in_same_file or proto.data_location == onnx.TensorProto.EXTERNAL
        try:
            if is_external:
                return StoredTensor(self._find_extent(proto), proto.name, dtype, shape)
            self._check_inline_data(proto)
        except GraphlabError as error:
            if is_external and self._require_weights:
                raise
            return create_missing_weight(str(error), dtype, shape)
        return ir.serde.deserialize_tensor(proto)

    def _check_inline_data(self, proto: onnx.TensorProto) -> None:
        if proto.HasField("raw_data"):
            self._check_length(proto, len(proto.raw_data))
            return
        is_string = proto.data_type == onnx.TensorProto.STRING
        if not is_string and not any(getattr(proto, field) for field in _NUMERIC_DATA_FIELDS):
            self._check_length(proto, 0)

    def _find_extent(self, proto: onnx.TensorProto) -> Extent:
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = entries.get("location", "")
        offset = int(entries.get("offset", 0))
        if location not in self._sources_by_location:
            data_path = self._find_data_file(location, proto.name)
            self._sources_by_location[location] = SourceFile(data_path)
        source = self._sources_by_location[location]
        declared_length = int(entries.get("length", 0)) or None
        length = self._check_length(proto, declared_length)
        if not 0 <= offset <= source.size - length:
            raise GraphlabError(
                f"{self._model_name}: external data file {source.name!r} is truncated, is a Git "
                f"LFS pointer or belongs to another model: it has {source.size:,} bytes, and "
                f"tensor {proto.name!r} ends at byte {offset + length:,}. "
                "Download or copy it again."
            )
        return Extent(source, offset, length)

    def _find_data_file(self, location: str, tensor_name: str) -> Path:
        """The file at `location`, which is untrusted and must stay in the model's directory."""
        subject = f"{self._model_name}: the external data of tensor {tensor_name!r}, {location!r},"
        if self._model_path is None:
            raise GraphlabError(
                f"{subject} cannot be found from a ModelProto. Pass the model's path instead."
            )
        escape_error = GraphlabError(
            f"{subject} lies outside the model's directory, so it is not read. "
            "Put the data file itself beside the model and refer to it by name."
        )
        if not _is_contained_relative_path(location):
            raise escape_error
        model_directory = self._model_path.parent.resolve()
        # A Hugging Face cache links both the model and its data into one directory of blobs.
        blob_directory = self._model_path.resolve().parent
        for path in (model_directory / location, blob_directory / location):
            if not os.path.isfile(path):
                continue
            real_path = path.resolve()
            if real_path.is_relative_to(model_directory) or real_path.parent == blob_directory:
                return path
            raise escape_error
        raise GraphlabError(
            f"{subject} is missing. "
            "Put that file beside the model, or pass require_weights=False to view the graph."
        )

    def _check_length(self, proto: onnx.TensorProto, actual_length: int | None) -> int:
        """Return the byte count that `proto` needs, which must be `actual_length` if known."""
        dtype = ir.DataType(proto.data_type)
        shape = list(proto.dims)
        if dtype in (ir.DataType.UNDEFINED, ir.DataType.STRING) or min(shape, default=0) < 0:
            raise GraphlabError(
                f"{self._model_name}: tensor {proto.name!r} has no valid type. "
                "Export the model again."
            )
        bit_count = math.prod(shape) * dtype.bitwidth
        expected_length = (bit_count + _BITS_PER_BYTE - 1) // _BITS_PER_BYTE
        if actual_length not in (None, expected_length):
            raise GraphlabError(
                f"{self._model_name}: tensor {proto.name!r} of shape {shape} needs "
                f"{expected_length:,} bytes, but the file is damaged and holds {actual_length:,}. "
                "Export the model again."
            )
        return expected_length


def _is_contained_relative_path(location: str) -> bool:
    if "\0" in location or os.path.isabs(location):
        return False
    first_component = os.path.normpath(location).split(os.sep)[0]
    return first_component != ".."
