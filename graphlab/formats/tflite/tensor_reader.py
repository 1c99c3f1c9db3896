"""Read the tensors of a .tflite file as values."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.formats.tflite import sparsity
from graphlab.formats.tflite.buffers import decode_buffer
from graphlab.formats.tflite.records import RECORD_KEY, Quantization, TensorRecord
from graphlab.formats.tflite.schema import (
    DYNAMIC_SIZE,
    ELEMENT_TYPES,
    OMITTED_INDEX,
    decode_text,
    get_enum_names,
    get_item,
    to_list,
)
from graphlab.model.graph import create_missing_weight

MIN_APPENDED_OFFSET = 2
"""A FlatBuffer is limited to 2 GiB, so larger files append their data. 0 and 1 are no offsets."""
_MAX_RANK = 32
_MAX_UNSTORED_ELEMENTS = 2**28
"""The file's size does not bound a sparse weight or a variable, so this limit does."""


class TensorReader:
    """Each method raises ValueError for a tensor that contradicts itself."""

    def __init__(self, file_name: str, data: bytes, buffers: list[Any]) -> None:
        self._file_name = file_name
        self._data = np.frombuffer(data, np.uint8)
        self._buffers = buffers
        self._weights: dict[object, ir.TensorProtocol] = {}
        """Tensors of several subgraphs may share a buffer."""

    def read_value(self, tensor: Any, tensors: list[Any]) -> ir.Value:
        """An unnamed value for `tensor`, which is one of its subgraph's `tensors`."""
        record = self.read_record(tensor, tensors)
        dtype = ELEMENT_TYPES.get(record.type_name)
        value = ir.Value()
        value.meta[RECORD_KEY] = record
        if dtype is None:
            return value
        value.type = ir.TensorType(dtype)
        value.const_value = self._read_weight(tensor, record)
        shape_signature = to_list(tensor.shapeSignature)
        if value.const_value is None and len(shape_signature) == len(record.shape) > 0:
            value.shape = ir.Shape(
                [size if size > DYNAMIC_SIZE else None for size in shape_signature]
            )
        elif record.shape or tensor.hasRank or value.const_value is not None:
            value.shape = ir.Shape(record.shape)
        return value

    def read_record(self, tensor: Any, tensors: list[Any]) -> TensorRecord:
        type_name = get_enum_names("TensorType").get(tensor.type)
        if type_name is None:
            raise ValueError(f"its element type {tensor.type} is unknown")
        shape = tuple(to_list(tensor.shape))
        if len(shape) > _MAX_RANK or any(size < 0 for size in shape):
            raise ValueError("its shape is invalid")
        return TensorRecord(
            type_name,
            decode_text(tensor.name),
            shape,
            self._read_quantization(tensor.quantization, shape, tensors),
            sparsity.read_layout(tensor.sparsity, shape) if tensor.sparsity else None,
            tensor.isVariable,
        )

    def read_buffer(self, index: int) -> np.ndarray:
        """The bytes of a buffer, without a copy."""
        if index == 0 and not self._buffers:
            return self._data[:0]
        buffer = get_item(self._buffers, index, "buffer")
        if buffer.data is not None:
            return buffer.data
        return self.read_appended_bytes(buffer.offset, buffer.size)

    def read_appended_bytes(self, offset: int, size: int) -> np.ndarray:
        if offset < MIN_APPENDED_OFFSET:
            return self._data[:0]
        if offset + size > self._data.size:
            raise ValueError(f"its data at offset {offset} ends after the file")
        return self._data[offset : offset + size]

    def _read_weight(self, tensor: Any, record: TensorRecord) -> ir.TensorProtocol | None:
        dtype = ELEMENT_TYPES[record.type_name]
        if tensor.externalBuffer:
            message = (
                f"{self._file_name} keeps weight {record.file_name!r} in another file, which "
                "graphlab does not read. Export the model with its weights inside."
            )
            return create_missing_weight(message, dtype, ir.Shape(record.shape))
        is_unstored = record.is_variable or record.sparse_layout is not None
        if is_unstored and math.prod(record.shape) > _MAX_UNSTORED_ELEMENTS:
            raise ValueError(f"it has over {_MAX_UNSTORED_ELEMENTS:,} elements")
        if record.is_variable:
            return ir.Tensor(create_initial_state(record))
        data = self.read_buffer(tensor.buffer)
        if record.sparse_layout is not None:
            elements = data.view(dtype.numpy())
            return ir.Tensor(sparsity.decompress_array(elements, tensor.sparsity, record.shape))
        if not data.size:
            return None
        key = (tensor.buffer, dtype, record.shape)
        if key not in self._weights:
            self._weights[key] = decode_buffer(data, dtype, record.shape)
        return self._weights[key]

    def _read_quantization(
        self, parameters: Any, shape: tuple[int, ...], tensors: list[Any]
    ) -> Quantization | None:
        if parameters is None:
            return None
        if parameters.details is not None:
            return self._read_blockwise_quantization(parameters, shape, tensors)
        scale = np.array(to_list(parameters.scale), np.float32)
        zero_point = np.array(to_list(parameters.zeroPoint), np.int64)
        if not scale.size:
            return None
        if zero_point.size not in (1, scale.size):
            raise ValueError(f"it has {scale.size} scales and {zero_point.size} zero points")
        # Old converters gave a depthwise convolution's bias the axis of its filter.
        axis = parameters.quantizedDimension if len(shape) > 1 and scale.size > 1 else 0
        if scale.size > 1 and get_item(shape, axis, "axis") != scale.size:
            raise ValueError(f"it has {scale.size} scales for an axis of size {shape[axis]}")
        return Quantization(scale, zero_point, axis)

    def _read_blockwise_quantization(
        self, parameters: Any, shape: tuple[int, ...], tensors: list[Any]
    ) -> Quantization:
        """The scales and the zero points are tensors of their own."""
        details = parameters.details
        scheme = get_enum_names("QuantizationDetails")[parameters.detailsType]
        if scheme != "BlockwiseQuantization" or details.blockSize <= 0 or not shape:
            raise NotImplementedError(f"{scheme} other than blocks along the last axis")
        block_shape = (*shape[:-1], math.ceil(shape[-1] / details.blockSize))

        def read_parameter(index: int) -> np.ndarray:
            tensor = get_item(tensors, index, "tensor")
            dtype = ELEMENT_TYPES[get_enum_names("TensorType")[tensor.type]]
            return decode_buffer(self.read_buffer(tensor.buffer), dtype, block_shape).numpy()

        has_zero_points = details.zeroPoints != OMITTED_INDEX
        zero_point = read_parameter(details.zeroPoints) if has_zero_points else None
        scale = read_parameter(details.scales)
        return Quantization(scale, zero_point, len(shape) - 1, details.blockSize)


def create_initial_state(record: TensorRecord) -> np.ndarray:
    """The data to which the interpreter resets a variable tensor."""
    dtype = ELEMENT_TYPES[record.type_name].numpy()
    quantization = record.quantization
    fill_value = np.zeros((), dtype)
    if record.type_name == "INT8" and quantization and quantization.zero_point is not None:
        fill_value = quantization.zero_point[0].astype(dtype)
    return np.broadcast_to(fill_value, record.shape)
