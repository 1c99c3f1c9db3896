"""The elements of small integer tensors, through the ops that split and rebuild a shape.

`propagate_data` is sound and accepts unknown elements. `evaluate_constant_op` runs the op, so it
covers every op, but needs all elements and assumes that no Cast overflows.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.kernels import RESHAPE_OPS
from graphlab.formats.onnx.shape_inference.value_info import (
    INDEX_TYPES,
    InferredValueInfo,
    SymbolicData,
    SymbolicDim,
    get_symbolic_elements,
    is_static,
)
from graphlab.model import Model
from graphlab.model.types import ELEMENT_TYPES

Inputs = Sequence[InferredValueInfo]

_INT32_LIMIT = 2**31
_FIRST_PLACEHOLDER = 2**62
"""Integers from here on replace symbols in a run. No real dimension or index is as large."""

_FIRST_INPUT_MOVING_OPS = frozenset(
    "Reshape Transpose Slice Gather Squeeze Unsqueeze Flatten Tile Expand Split".split()
)
"""Each output element is a copy of an element of the first input."""
_INT64_PRESERVING_OPS = ("Concat", "Cast", "Identity")


def propagate_data(node: ir.Node, inputs: Inputs, output_dtype: Any) -> SymbolicData | None:
    """The elements of the first output of `node`, as far as they are proven."""
    if node.domain:
        return None
    if node.op_type == "Shape":
        return _get_shape_elements(node, inputs[0])
    if node.op_type == "Size":
        return (inputs[0].element_count,)
    if all(info.symbolic_data is None for info in inputs):
        return None
    if node.op_type in RESHAPE_OPS:
        return inputs[0].symbolic_data
    if node.op_type == "Cast":
        return _cast_elements(inputs[0], output_dtype)
    if node.op_type not in _ARRAY_RULES:
        return None
    output = _ARRAY_RULES[node.op_type](node, *map(_to_object_array, inputs))
    return tuple(np.array(output, object).ravel())


def _get_shape_elements(node: ir.Node, data: InferredValueInfo) -> SymbolicData | None:
    if data.shape is None:
        return None
    return data.shape[node.attributes.get_int("start") : node.attributes.get_int("end")]


def _cast_elements(data: InferredValueInfo, output_dtype: Any) -> SymbolicData | None:
    if data.dtype not in INDEX_TYPES or output_dtype not in INDEX_TYPES:
        return None
    elements = []
    for element in data.symbolic_data or ():
        may_overflow = isinstance(element, int) and abs(element) >= _INT32_LIMIT
        elements.append(None if may_overflow else element)
    return tuple(elements)


def _to_object_array(info: InferredValueInfo) -> np.ndarray:
    return np.array(get_symbolic_elements(info), object).reshape(info.shape)  # type: ignore[arg-type]


def _concatenate_elements(node: ir.Node, *arrays: np.ndarray) -> Any:
    return np.concatenate(arrays, node.attributes.get_int("axis"))


def _gather_elements(node: ir.Node, data: np.ndarray, indices: np.ndarray) -> Any:
    return np.take(data, indices.astype(int), node.attributes.get_int("axis", 0))


def _slice_elements(
    node: ir.Node,
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    axes: np.ndarray | None = None,
    steps: np.ndarray | None = None,
) -> Any:
    """Slice along one axis. Raises ValueError for several axes, or for a symbolic bound."""
    (start,) = starts
    axis = 0 if axes is None else int(axes.item())
    step = 1 if steps is None else int(steps.item())
    # With a negative step, ONNX clamps a start before the first element, and Python does not.
    start = max(int(start), -data.shape[axis])
    return data.swapaxes(0, axis)[start : int(ends.item()) : step].swapaxes(0, axis)


def _transpose_elements(node: ir.Node, data: np.ndarray) -> Any:
    return data.transpose(node.attributes.get_ints("perm"))


def _compare_elements(node: ir.Node, left: np.ndarray, right: np.ndarray) -> Any:
    return np.frompyfunc(_compare_dims, 2, 1)(left, right)


def _compare_dims(left: SymbolicDim | None, right: SymbolicDim | None) -> bool | None:
    """Whether `left` equals `right`, or None if that depends on the inputs."""
    if left is None or right is None:
        return None
    if left == right or is_static([left, right]):
        return left == right
    # One of them is a symbol, and so a dimension, which is never negative.
    has_negative_integer = any(isinstance(dim, int) and dim < 0 for dim in (left, right))
    return False if has_negative_integer else None


def _select_elements(node: ir.Node, *arrays: np.ndarray) -> Any:
    return np.frompyfunc(_select_element, 3, 1)(*arrays)


def _select_element(condition: bool | None, true_element: Any, false_element: Any) -> Any:
    if condition is None:
        return None
    return true_element if condition else false_element


_ARRAY_RULES: dict[str, Callable[..., Any]] = {
    "Concat": _concatenate_elements,
    "Gather": _gather_elements,
    "Slice": _slice_elements,
    "Transpose": _transpose_elements,
    "Equal": _compare_elements,
    "Where": _select_elements,
}
"""Each takes the node, and the elements of each input as an array of objects."""


def evaluate_constant_op(
    model: Model, node: ir.Node, inputs: Inputs, output_dtype: ir.DataType | None
) -> list[InferredValueInfo] | None:
    """Run `node` on the elements of `inputs`, which are those of `get_input_values(node)`.

    Returns None if some are unknown, or are symbols that the op would compute with.
    """
    if not inputs or any(info.symbolic_data is None for info in inputs):
        return None
    symbols_by_input = [_find_symbols(info) for info in inputs]
    if not _is_copying_symbols(node, symbols_by_input, output_dtype):
        return None
    symbols = itertools.chain.from_iterable(symbols_by_input)
    placeholders = {symbol: index for index, symbol in enumerate(symbols, _FIRST_PLACEHOLDER)}
    arrays = [to_array(info, placeholders) for info in inputs]
    symbols_by_placeholder = {index: symbol for symbol, index in placeholders.items()}
    outputs = []
    for array in model.op_runtime.create_kernel(node)(*arrays):
        elements = _substitute_elements(array.ravel().tolist(), symbols_by_placeholder)
        outputs.append(InferredValueInfo(ELEMENT_TYPES[array.dtype.name], array.shape, elements))
    return outputs


def _find_symbols(info: InferredValueInfo) -> set[str]:
    return {element for element in info.symbolic_data or () if isinstance(element, str)}


def _is_copying_symbols(
    node: ir.Node, symbols_by_input: list[set[str]], output_dtype: ir.DataType | None
) -> bool:
    """Whether the op at most copies the symbols of its inputs, so that placeholders survive."""
    if not any(symbols_by_input):
        return True
    if node.op_type in _INT64_PRESERVING_OPS and output_dtype == ir.DataType.INT64:
        return True
    return node.op_type in _FIRST_INPUT_MOVING_OPS and not any(symbols_by_input[1:])


def to_array(info: InferredValueInfo, placeholders: dict[str, int] | None = None) -> np.ndarray:
    """The elements of `info`, with each symbol replaced by its integer in `placeholders`."""
    assert info.dtype is not None and info.symbolic_data is not None
    elements = info.symbolic_data
    if placeholders:
        elements = _substitute_elements(elements, placeholders)
    return np.array(elements, info.dtype.numpy()).reshape(info.shape)  # type: ignore[arg-type]


def _substitute_elements(elements: Sequence[Any], substitutes: dict[Any, Any]) -> SymbolicData:
    return tuple(substitutes.get(element, element) for element in elements)
