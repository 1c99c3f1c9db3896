"""Read an ONNX file without its weights, and write one without holding them all in memory.

A protobuf message is a list of fields. Each has a tag, which holds the field number and the wire
type, and then a payload. Small fields are copied unchanged. Large ones that can contain tensors
are parsed, and a tensor's bytes are replaced by their offset and length. This also opens a single
file of over 2 GB, which protobuf itself rejects.
"""

from io import BufferedReader

import onnx

SAME_FILE = "<this file>"
"""The external data location of bytes that were skipped."""

MAX_INLINE_BYTES = 4096
"""Tensors up to this size, which include shapes and axes, stay in the message."""
MAX_DEPTH = 100
"""Protobuf's own limit on the nesting of messages."""

_WIRE_TYPE_BITS = 3
_WIRE_TYPE_MASK = 0x07
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_SIZES_BY_WIRE_TYPE = {1: 8, 5: 4}
_WIRE_TYPES = (_VARINT, _LENGTH_DELIMITED, *_FIXED_SIZES_BY_WIRE_TYPE)

# Each byte of a varint holds seven bits of the number, and a flag that more bytes follow.
_VARINT_BITS = 7
_VARINT_MASK = 0x7F
_CONTINUATION_BIT = 0x80
_MAX_VARINT_BYTES = 10

_SHORT_TAG_MASK = _CONTINUATION_BIT | _WIRE_TYPE_MASK
_MAX_SHORT_HEADER_BYTES = 3
"""A tag of one byte, and a length of up to two."""

_PAYLOAD_TYPES = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor"},
    "function": {7: "node"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
    # Packed floats and doubles have the same bytes as raw data.
    "tensor": {4: "data", 9: "data", 10: "data"},
}
"""For each message type, the fields that can contain tensor data, by number in onnx.proto."""


class WireFormatError(ValueError):
    """The bytes are not a protobuf message."""


class TruncatedFileError(WireFormatError):
    """A field extends past the end of the file."""


def read_without_weights(file: BufferedReader, size: int) -> bytes:
    """The `ModelProto` in a `file` of `size` bytes, with large tensors as external data."""
    return bytes(_copy_message(file, size, "model", 0))


def _copy_message(file: BufferedReader, end: int, message_type: str, depth: int) -> bytearray:
    if depth > MAX_DEPTH:
        raise WireFormatError(f"its messages are nested more than {MAX_DEPTH} deep")
    message = bytearray()
    while file.tell() < end:
        if byte_count := _measure_small_fields(file.peek()[: end - file.tell()]):
            message += file.read(byte_count)
            continue
        tag = _read_varint(file)
        wire_type = tag & _WIRE_TYPE_MASK
        if tag >> _WIRE_TYPE_BITS == 0 or wire_type not in _WIRE_TYPES:
            raise WireFormatError(f"byte {file.tell() - 1:,} starts no protobuf field")
        if wire_type == _LENGTH_DELIMITED:
            message += _copy_delimited_field(file, tag, end, message_type, depth)
        elif wire_type == _VARINT:
            message += encode_varint(tag) + encode_varint(_read_varint(file))
        else:
            message += encode_varint(tag) + file.read(_FIXED_SIZES_BY_WIRE_TYPE[wire_type])
    return message


def _copy_delimited_field(
    file: BufferedReader, tag: int, message_end: int, message_type: str, depth: int
) -> bytes:
    """Copy the field whose `tag` has just been read, without its tensor data."""
    length = _read_varint(file)
    start = file.tell()
    end = start + length
    payload_type = _PAYLOAD_TYPES[message_type].get(tag >> _WIRE_TYPE_BITS)
    if end > message_end:
        cause = f"it ends at byte {message_end:,}, but its contents go on to byte {end:,}"
        if message_type == "model" and payload_type is not None:
            raise TruncatedFileError(cause)
        raise WireFormatError(cause)
    payload: bytes | bytearray
    if payload_type is None or length <= MAX_INLINE_BYTES:
        payload = file.read(length)
    elif payload_type == "data":
        file.seek(end)
        return _encode_data_location(start, length)
    else:
        payload = _copy_message(file, end, payload_type, depth + 1)
    return encode_varint(tag) + encode_varint(len(payload)) + payload


def _measure_small_fields(buffer: bytes) -> int:
    """The byte count of the complete, small, length-delimited fields at the start of `buffer`.

    Copying thousands of ops in one read is several times faster than parsing each.
    """
    offset = 0
    while offset + _MAX_SHORT_HEADER_BYTES <= len(buffer):
        tag = buffer[offset]
        if tag & _SHORT_TAG_MASK != _LENGTH_DELIMITED or tag >> _WIRE_TYPE_BITS == 0:
            break
        low_byte = buffer[offset + 1]
        if low_byte < _CONTINUATION_BIT:
            field_size = 2 + low_byte
        else:  # a length of three bytes or more comes out above MAX_INLINE_BYTES
            field_size = 3 + (low_byte & _VARINT_MASK | buffer[offset + 2] << _VARINT_BITS)
        if field_size > MAX_INLINE_BYTES or offset + field_size > len(buffer):
            break
        offset += field_size
    return offset


def _encode_data_location(offset: int, length: int) -> bytes:
    """Fields that point into the file itself. Protobuf merges them with the tensor's others."""
    tensor = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
    for key, value in (("location", SAME_FILE), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
    return tensor.SerializeToString()


def encode_graph_header(length: int) -> bytes:
    """The bytes that precede a model's graph of `length` bytes."""
    return _encode_field_header(onnx.ModelProto.GRAPH_FIELD_NUMBER, length)


def encode_initializer_header(tensor: onnx.TensorProto, data_length: int) -> bytes:
    """The initializer field of a graph for `tensor`, up to its raw data, which must follow."""
    data_header = _encode_field_header(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, data_length)
    fields = tensor.SerializeToString() + data_header
    length = len(fields) + data_length
    return _encode_field_header(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, length) + fields


def _encode_field_header(field_number: int, length: int) -> bytes:
    tag = field_number << _WIRE_TYPE_BITS | _LENGTH_DELIMITED
    return encode_varint(tag) + encode_varint(length)


def _read_varint(file: BufferedReader) -> int:
    integer = 0
    for index in range(_MAX_VARINT_BYTES):
        data = file.read(1)
        if not data:
            raise TruncatedFileError("it ends in the middle of a number")
        integer |= (data[0] & _VARINT_MASK) << (index * _VARINT_BITS)
        if data[0] < _CONTINUATION_BIT:
            return integer
    raise WireFormatError(f"the number before byte {file.tell():,} is too long")


def encode_varint(integer: int) -> bytes:
    if integer < _CONTINUATION_BIT:
        return bytes((integer,))
    first_byte = integer & _VARINT_MASK | _CONTINUATION_BIT
    return bytes((first_byte,)) + encode_varint(integer >> _VARINT_BITS)
