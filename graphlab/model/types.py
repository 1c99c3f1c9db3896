"""The element type and shape of a tensor, as users see them."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.model.arrays import is_array
from graphlab.model.maps import MapType, get_map_type

UNKNOWN_DIM = "?"

MACHINE_EPSILONS = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
"""The relative spacing of each type's numbers. Wider types count as float32, like attributes."""

_UNKNOWN_DIM_NAMES = (None, "", "-1", "None")
"""What exporters write as the name of a dimension that has none."""

Shape = tuple[int | str, ...]


class TensorType(NamedTuple):
    """A dimension is an integer, an expression such as '2*batch', or '?'. None means unknown."""

    dtype: str | None = None
    shape: Shape | None = None

    @classmethod
    def from_data(cls, data: Any) -> TensorType:
        """The type of a computed tensor, which may be a sequence, a map or an empty optional."""
        if is_array(data):
            return cls(get_dtype_name(data.dtype), data.shape)
        if isinstance(data, list):
            dtype = f"sequence<{cls.from_data(data[0]).dtype}>" if data else "sequence"
            return cls(dtype, (len(data),))
        return cls("map" if isinstance(data, dict) else "optional")

    @classmethod
    def from_value(cls, value: ir.Value) -> TensorType:
        """The type that the file declares for `value`."""
        if map_type := get_map_type(value):
            return cls(get_map_type_name(map_type))
        dtype = get_type_name(value.type)
        if value.shape is None or not isinstance(value.type, ir.TensorType | None):
            return cls(dtype)
        return cls(dtype, tuple(map(_convert_dim, value.shape)))

    @classmethod
    def from_input(cls, value: ir.Value) -> TensorType:
        """The declared type, with each unknown dimension named by its input and axis: 'x_0'."""
        dtype, shape = cls.from_value(value)
        return cls(dtype, name_unknown_dims(value, shape))

    @property
    def size(self) -> int | None:
        """The number of elements, or None unless the shape is static."""
        if self.shape is None:
            return None
        static_dims = [dim for dim in self.shape if isinstance(dim, int)]
        return math.prod(static_dims) if len(static_dims) == len(self.shape) else None

    @property
    def nbytes(self) -> int | None:
        """The size of the data, or None unless the shape is static and the elements are numbers."""
        element_count = self.size
        element_type = ELEMENT_TYPES.get(self.dtype or "")
        if element_count is None or element_type is None or element_type == ir.DataType.STRING:
            return None
        return math.ceil(element_count * element_type.itemsize)

    def __str__(self) -> str:
        dtype = self.dtype or UNKNOWN_DIM
        if self.shape is None:
            return dtype
        return f"{dtype}[{', '.join(map(str, self.shape))}]"


def name_unknown_dims(value: ir.Value, shape: Shape | None) -> Shape | None:
    if shape is None:
        return None
    dims = list(shape)
    for axis, dim in enumerate(shape):
        if dim == UNKNOWN_DIM:
            dims[axis] = f"{value.name}_{axis}"
    return tuple(dims)


@functools.cache
def get_dtype_name(dtype: np.dtype[Any]) -> str:
    return "string" if dtype.kind in "OUST" else dtype.name


ELEMENT_TYPES = {get_dtype_name(element.numpy()): element for element in ir.DataType if element}
ELEMENT_NAMES = {element: name for name, element in ELEMENT_TYPES.items()}


def get_type_name(value_type: ir.TypeProtocol | None) -> str | None:
    if isinstance(value_type, ir.SequenceType):
        return f"sequence<{get_type_name(value_type.elem_type)}>"
    if isinstance(value_type, ir.OptionalType):
        return f"optional<{get_type_name(value_type.elem_type)}>"
    if value_type is None or not value_type.dtype:
        return None
    return ELEMENT_NAMES.get(value_type.dtype)


def get_map_type_name(map_type: MapType) -> str:
    name = f"map<{ELEMENT_NAMES[map_type.key_dtype]}, {ELEMENT_NAMES[map_type.value_dtype]}>"
    return f"sequence<{name}>" if map_type.is_sequence else name


def is_float(dtype: np.dtype[Any]) -> bool:
    """Also true for bfloat16 and the 8-bit floats, which NumPy does not classify as floats."""
    return dtype.kind in "fc" or "float" in get_dtype_name(dtype)


def _convert_dim(dim: int | ir.SymbolicDim) -> int | str:
    if isinstance(dim, int):
        return dim if dim >= 0 else UNKNOWN_DIM
    return UNKNOWN_DIM if dim.value in _UNKNOWN_DIM_NAMES else str(dim.value)
