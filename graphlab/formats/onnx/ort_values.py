"""Pass data to and from ONNX Runtime.

An extended type is one that NumPy itself lacks: bfloat16, an 8-bit float, or a type of fewer than
8 bits. ONNX Runtime's Python API takes those only as raw memory.
"""

import ctypes
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx import helper

from graphlab.formats.onnx.weights import from_bytes
from graphlab.model.types import ELEMENT_TYPES, get_dtype_name

_NATIVE_TYPE_NAME = re.compile(r"bool|string|u?int(8|16|32|64)|float(16|32|64)?|double|complex.*")


def has_extended_dtype(data: Any) -> bool:
    if not isinstance(data, np.ndarray):
        return False
    return not _NATIVE_TYPE_NAME.fullmatch(get_dtype_name(data.dtype))


def is_extended_type_name(type_name: str) -> bool:
    """Whether one of ONNX Runtime's type names, such as 'tensor(bfloat16)', is an extended type."""
    if not type_name.startswith("tensor("):
        return False
    return not _NATIVE_TYPE_NAME.fullmatch(type_name.removeprefix("tensor(").removesuffix(")"))


def to_ort_value(data: Any) -> ort.OrtValue:
    """Wrap an array. It is copied if it has an extended type or is not contiguous."""
    if not has_extended_dtype(data):
        return ort.OrtValue.ortvalue_from_numpy(np.require(data, requirements="C"))
    tensor = ir.Tensor(data)
    value = ort.OrtValue.ortvalue_from_shape_and_type(data.shape, int(tensor.dtype))
    ctypes.memmove(value.data_ptr(), tensor.tobytes(), value.tensor_size_in_bytes())
    return value


def from_ort_value(value: ort.OrtValue) -> np.ndarray:
    data = np.empty(value.tensor_size_in_bytes(), np.uint8)
    ctypes.memmove(data.ctypes.data, value.data_ptr(), data.size)
    return from_bytes(data, ir.DataType(value.element_type()), tuple(value.shape())).numpy()


def run_session(
    session: ort.InferenceSession, feeds: Mapping[str, Any], options: ort.RunOptions
) -> list[Any]:
    """Like `session.run`, but also for extended types."""
    if any(is_extended_type_name(output.type) for output in session.get_outputs()):
        ort_feeds = {name: to_ort_value(data) for name, data in feeds.items()}
        outputs = session.run_with_ort_values(None, ort_feeds, options)
        return [from_ort_value(output) for output in outputs]
    converted_feeds = dict(feeds)
    for name, data in feeds.items():
        if has_extended_dtype(data):
            converted_feeds[name] = to_ort_value(data)
    return session.run(None, converted_feeds, options)


def make_tensor_type(dtype: np.dtype[Any], shape: Sequence[int | None] | None) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(ELEMENT_TYPES[get_dtype_name(dtype)], shape)


def parse_type(type_name: str) -> onnx.TypeProto:
    """Parse one of ONNX Runtime's type names, such as 'seq(tensor(float))'."""
    constructor, _, argument = type_name.removesuffix(")").partition("(")
    if constructor == "seq":
        return helper.make_sequence_type_proto(parse_type(argument))
    if constructor == "optional":
        return helper.make_optional_type_proto(parse_type(argument))
    if constructor == "map":
        key_type, _, value_type = argument.partition(",")
        return helper.make_map_type_proto(ir.DataType[key_type.upper()], parse_type(value_type))
    element_name = argument or constructor  # the values of a map may be written without "tensor"
    return helper.make_tensor_type_proto(ir.DataType[element_name.upper()], None)
