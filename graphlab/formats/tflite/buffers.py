"""Convert between the bytes of a weight's buffer and its tensor."""

import itertools
import math

import numpy as np
import onnx_ir as ir

_OFFSET_DTYPE = np.dtype("<i4")
_BITS_PER_BYTE = 8


def decode_buffer(
    data: np.ndarray, dtype: ir.DataType, shape: tuple[int, ...]
) -> ir.TensorProtocol:
    """A tensor that shares the bytes `data`. Raises ValueError if they do not fit `shape`."""
    if dtype == ir.DataType.STRING:
        return ir.StringTensor(_decode_strings(data, math.prod(shape)), shape=ir.Shape(shape))
    byte_count = math.ceil(math.prod(shape) * dtype.itemsize)
    if data.size < byte_count:
        raise ValueError(f"it has {data.size} bytes, and shape {list(shape)} needs {byte_count}")
    data = data[:byte_count]
    if dtype.bitwidth < _BITS_PER_BYTE:
        return ir.PackedTensor(data, dtype, shape=ir.Shape(shape))
    return ir.Tensor(data.view(dtype.numpy()).reshape(shape))


def encode_buffer(array: np.ndarray) -> bytes:
    """Integers of less than a byte are packed, with the first in the low bits."""
    if array.dtype.kind in "OSU":
        return _encode_strings(array)
    return ir.Tensor(array).tobytes()


def load_array(tensor: ir.TensorProtocol) -> np.ndarray:
    """The data of a weight as the kernels take it, with strings as `str` objects."""
    if not isinstance(tensor, ir.StringTensor):
        return tensor.numpy()
    texts = [text.decode(errors="surrogateescape") for text in tensor.string_data()]
    return np.array(texts, object).reshape(tensor.shape.numpy())


def _decode_strings(data: np.ndarray, string_count: int) -> list[bytes]:
    """The buffer has the count, the offset of each string and of the end, and then the text."""
    header = np.frombuffer(data, _OFFSET_DTYPE, string_count + 2)
    offsets = header[1:]
    if header[0] != string_count or np.any(np.diff(offsets) < 0):
        raise ValueError(f"it does not hold {string_count} strings")
    return [data[start:end].tobytes() for start, end in itertools.pairwise(offsets)]


def _encode_strings(array: np.ndarray) -> bytes:
    texts = [
        text if isinstance(text, bytes) else text.encode(errors="surrogateescape")
        for text in array.flat
    ]
    header_size = (len(texts) + 2) * _OFFSET_DTYPE.itemsize
    offsets = itertools.accumulate(map(len, texts), initial=header_size)
    return np.array([len(texts), *offsets], _OFFSET_DTYPE).tobytes() + b"".join(texts)
