"""What shape inference knows about one value, and queries on symbolic shapes."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import onnx_ir as ir

MAX_SHAPE_TENSOR_SIZE = 64
"""Tensors with up to this many elements may be shapes, axes or scales."""

SLICE_END_SENTINEL = 2**31 - 1
"""Exporters write this value, or a larger one, for the omitted end of `x[a:]`."""

INDEX_TYPES = (ir.DataType.INT64, ir.DataType.INT32)

SymbolicDim = int | str
"""A string is a symbol or an expression, for a size that is known only at run time."""

SymbolicData = tuple[SymbolicDim | None, ...]
"""The elements of a tensor in row-major order. None is an unknown element."""

PartialShape = Sequence[SymbolicDim | None]
"""A shape in which None is an unknown dimension that has no symbol yet."""


class InferredValueInfo(NamedTuple):
    """The type of a value, and its elements if it is small. An unknown field is None."""

    dtype: ir.DataType | None = None
    shape: tuple[SymbolicDim, ...] | None = None
    symbolic_data: SymbolicData | None = None
    container_type: ir.TypeProtocol | None = None
    """The type of a sequence or an optional. Only the best-effort mode sets it."""

    @property
    def element_count(self) -> int | None:
        """The number of elements, or None unless the shape is static."""
        shape = self.shape
        return math.prod(shape) if is_static(shape) else None


UNKNOWN_INFO = InferredValueInfo()


def is_static(dims: Sequence[Any] | None) -> TypeGuard[Sequence[int]]:
    """Whether `dims` is known and holds only integers."""
    return dims is not None and all(isinstance(dim, int) for dim in dims)


def get_symbolic_elements(info: InferredValueInfo) -> SymbolicData | None:
    """The elements of a small tensor, with None for each unknown one. None for other tensors."""
    if info.symbolic_data is not None:
        return info.symbolic_data
    element_count = info.element_count
    if element_count is None or element_count > MAX_SHAPE_TENSOR_SIZE:
        return None
    return (None,) * element_count


def broadcast_shapes(left: PartialShape, right: PartialShape) -> list[SymbolicDim | None]:
    """The shape of an elementwise op's output, with None for each dimension that is not proven."""
    dim_pairs = itertools.zip_longest(reversed(left), reversed(right), fillvalue=1)
    reversed_dims = [_broadcast_dims(*dim_pair) for dim_pair in dim_pairs]
    return reversed_dims[::-1]


def _broadcast_dims(left: SymbolicDim | None, right: SymbolicDim | None) -> SymbolicDim | None:
    if right in (1, left):
        return left
    if left == 1 or isinstance(right, int):
        return right
    if isinstance(left, int):
        return left
    return None  # either of two different symbols may be 1
