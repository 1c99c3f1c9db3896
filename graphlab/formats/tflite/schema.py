"""LiteRT's generated FlatBuffers classes, and the names of their enums' members."""

import functools
import importlib.machinery
import importlib.util
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from graphlab.errors import import_optional_dependency

FILE_IDENTIFIER = b"TFL3"
SCHEMA_VERSION = 3
DEFAULT_SIGNATURE = "serving_default"
OMITTED_INDEX = -1
"""Stands for an optional operand that an op does not have."""
DYNAMIC_SIZE = -1

ELEMENT_TYPES = {
    "BFLOAT16": ir.DataType.BFLOAT16,
    "BOOL": ir.DataType.BOOL,
    "COMPLEX64": ir.DataType.COMPLEX64,
    "COMPLEX128": ir.DataType.COMPLEX128,
    "FLOAT8_E4M3FN": ir.DataType.FLOAT8E4M3FN,
    "FLOAT8_E5M2": ir.DataType.FLOAT8E5M2,
    "FLOAT16": ir.DataType.FLOAT16,
    "FLOAT32": ir.DataType.FLOAT,
    "FLOAT64": ir.DataType.DOUBLE,
    "INT2": ir.DataType.INT2,
    "INT4": ir.DataType.INT4,
    "INT8": ir.DataType.INT8,
    "INT16": ir.DataType.INT16,
    "INT32": ir.DataType.INT32,
    "INT64": ir.DataType.INT64,
    "STRING": ir.DataType.STRING,
    "UINT4": ir.DataType.UINT4,
    "UINT8": ir.DataType.UINT8,
    "UINT16": ir.DataType.UINT16,
    "UINT32": ir.DataType.UINT32,
    "UINT64": ir.DataType.UINT64,
}
"""By the name of a `TensorType`. RESOURCE and VARIANT tensors have no elements."""
TENSOR_TYPE_NAMES = {element_type: name for name, element_type in ELEMENT_TYPES.items()}

_PACKAGE = "ai_edge_litert"


@functools.cache
def load_schema() -> Any:
    """The generated module. Its package is not imported, since that loads native libraries."""
    package_spec = importlib.util.find_spec(_PACKAGE)
    search_path = package_spec.submodule_search_locations if package_spec else None
    spec = importlib.machinery.PathFinder.find_spec("schema_py_generated", search_path or [])
    if spec is None or spec.loader is None:
        return import_optional_dependency(f"{_PACKAGE}.schema_py_generated", extra="litert")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def get_enum_numbers(enum_name: str) -> dict[str, int]:
    members = vars(getattr(load_schema(), enum_name))
    return {name: number for name, number in members.items() if not name.startswith("_")}


@functools.cache
def get_enum_names(enum_name: str) -> dict[int, str]:
    return {number: name for name, number in get_enum_numbers(enum_name).items()}


def to_list(vector: Any) -> list[Any]:
    """The items of a vector field, which is an array, a list, or None if the file omits it."""
    if vector is None:
        return []
    return vector if isinstance(vector, list) else vector.tolist()


def decode_text(text: bytes | None) -> str:
    return (text or b"").decode(errors="replace")


def get_item[T](items: Sequence[T] | None, index: int, noun: str) -> T:
    """Raises ValueError for an `index` out of range, including a negative one."""
    items = items or ()
    if not 0 <= index < len(items):
        raise ValueError(f"it refers to {noun} {index}, but has {len(items)}")
    return items[index]
