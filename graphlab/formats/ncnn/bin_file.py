"""How a .bin file encodes one buffer: an optional tag, the data, and padding."""

import functools
import math
from typing import BinaryIO

import numpy as np
import onnx_ir as ir

from graphlab.formats.ncnn.buffers import Buffer
from graphlab.formats.onnx.weights import StoredTensor
from graphlab.system.source_files import Extent, SourceFile

_TAG_BYTES = 4
_ALIGNMENT_BYTES = 4
_FLOAT32_TAG = 0
_DTYPE_BY_TAG = {
    0x0002C056: ir.DataType.FLOAT,
    _FLOAT32_TAG: ir.DataType.FLOAT,
    0x01306B47: ir.DataType.FLOAT16,
    0x000D4B38: ir.DataType.INT8,
}
"""Any other tag selects a lookup table. Of two tags for one type, the later one is written."""
_TAG_BY_DTYPE = {dtype.numpy(): tag for tag, dtype in _DTYPE_BY_TAG.items()}
_LOOKUP_TABLE_BYTES = 256 * 4
"""256 float32 values. One byte for each element follows, which indexes them."""


def locate_buffer(
    buffer: Buffer, name: str, source: SourceFile, file: BinaryIO
) -> ir.TensorProtocol:
    """A lazy tensor for the buffer at the position of `file`, which advances to the next buffer.

    Raises EOFError if the file ends within the buffer.
    """
    tag = int.from_bytes(file.read(_TAG_BYTES), "little") if buffer.is_tagged else _FLOAT32_TAG
    dtype = _DTYPE_BY_TAG.get(tag)
    element_count = math.prod(buffer.shape)
    if dtype is None:
        byte_count = _LOOKUP_TABLE_BYTES + element_count
    else:
        byte_count = element_count * dtype.bitwidth // 8

    offset = file.tell()
    next_offset = offset + byte_count + _count_padding_bytes(byte_count)
    if next_offset > source.size:
        raise EOFError
    file.seek(next_offset)

    extent = Extent(source, offset, byte_count)
    shape = ir.Shape(buffer.shape)
    if dtype is None:
        decode_tensor = functools.partial(_decode_lookup_table, extent, buffer.shape)
        return ir.LazyTensor(decode_tensor, ir.DataType.FLOAT, shape, cache=True, name=name)
    return StoredTensor(extent, name, dtype, shape)


def encode_buffer(buffer: Buffer, array: np.ndarray) -> bytes:
    tag = b""
    if buffer.is_tagged:
        tag = _TAG_BY_DTYPE[array.dtype].to_bytes(_TAG_BYTES, "little")
    padding = bytes(_count_padding_bytes(array.nbytes))
    return b"".join([tag, np.ascontiguousarray(array).data, padding])


def _decode_lookup_table(extent: Extent, shape: tuple[int, ...]) -> ir.Tensor:
    data = extent.read_bytes()
    table = data[:_LOOKUP_TABLE_BYTES].view(np.float32)
    indices = data[_LOOKUP_TABLE_BYTES:]
    return ir.Tensor(table[indices].reshape(shape))


def _count_padding_bytes(byte_count: int) -> int:
    return -byte_count % _ALIGNMENT_BYTES
