"""Create the ONNX ops that decompositions share, in the form that the model's opset has."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.rules.context import AXES_INPUT_OPSET, OnnxContext
from graphlab.formats.onnx.shape_inference.value_info import is_static
from graphlab.rewriting.context import Operand
from graphlab.rewriting.pass_types import require

type Size = int | ir.Value
"""A static size, or a tensor of one element that holds a dynamic size."""

END_OF_AXIS = 2**63 - 1
_MIN_OPSET = 10
"""Slice takes its ranges as inputs from this opset on."""
_REDUCE_AXES_INPUT_OPSET = 18


def to_indices(values: Iterable[int] | np.ndarray) -> np.ndarray:
    return np.array(values if isinstance(values, np.ndarray) else list(values), np.int64)


class OpBuilder:
    """Each method creates ops in a rule's context, and returns their result."""

    def __init__(self, context: OnnxContext) -> None:
        require(context.opset >= _MIN_OPSET, f"its opset is below {_MIN_OPSET}")
        self.context = context
        self.create_op = context.op

    def read_size(self, x: ir.Value | None, axis: int) -> Size:
        """The size of an axis of `x`, which must be a tensor of the original graph."""
        size = self.context.shape(x)[axis]
        if isinstance(size, int):
            return size
        return self.read_dynamic_size(x, axis % self.context.rank(x))

    def read_dynamic_size(self, x: Operand, axis: int) -> ir.Value:
        return self.create_op("Gather", self.create_op("Shape", x), to_indices([axis]))

    def read_sizes(self, x: ir.Value | None, start: int = 0, end: int | None = None) -> list[Size]:
        axes = range(self.context.rank(x))[start:end]
        return [self.read_size(x, axis) for axis in axes]

    def multiply_sizes(self, sizes: Sequence[Size]) -> Size:
        product: Size = math.prod(size for size in sizes if isinstance(size, int))
        for size in sizes:
            if not isinstance(size, int):
                is_first_factor = product == 1
                product = (
                    size if is_first_factor else self.create_op("Mul", _to_operand(product), size)
                )
        return product

    def join_sizes(self, sizes: Sequence[Size]) -> Operand:
        """`sizes` as the shape input of an op."""
        if is_static(sizes):
            return to_indices(sizes)
        return self.create_op("Concat", *map(_to_operand, sizes), axis=0)

    def reshape_tensor(self, x: Operand, sizes: Sequence[Size]) -> ir.Value:
        return self.create_op("Reshape", x, self.join_sizes(sizes))

    def expand_tensor(self, x: Operand, sizes: Sequence[Size]) -> ir.Value:
        return self.create_op("Expand", x, self.join_sizes(sizes))

    def transpose_tensor(self, x: Operand, axis_order: Iterable[int]) -> ir.Value:
        return self.create_op("Transpose", x, perm=list(axis_order))

    def insert_axes(self, x: Operand, axes: Iterable[int]) -> ir.Value:
        return self._create_op_with_axes("Unsqueeze", x, axes, AXES_INPUT_OPSET)

    def remove_axes(self, x: Operand, axes: Iterable[int]) -> ir.Value:
        return self._create_op_with_axes("Squeeze", x, axes, AXES_INPUT_OPSET)

    def reduce_axes(self, op_type: str, x: Operand, axes: Iterable[int]) -> ir.Value:
        """The reduced axes stay, with size 1."""
        input_opset = AXES_INPUT_OPSET if op_type == "ReduceSum" else _REDUCE_AXES_INPUT_OPSET
        return self._create_op_with_axes(op_type, x, axes, input_opset)

    def _create_op_with_axes(
        self, op_type: str, x: Operand, axes: Iterable[int], input_opset: int
    ) -> ir.Value:
        axis_list = list(axes)
        if not axis_list:
            return self.create_op("Identity", x)
        if self.context.opset < input_opset:
            return self.create_op(op_type, x, axes=axis_list)
        return self.create_op(op_type, x, to_indices(axis_list))

    def slice_axis(
        self, x: Operand, axis: int, start: Size, end: Size = END_OF_AXIS, step: int = 1
    ) -> ir.Value:
        return self.create_op("Slice", x, *map(_to_operand, (start, end, axis, step)))

    def reverse_axis(self, x: Operand, axis: int) -> ir.Value:
        return self.slice_axis(x, axis, -1, -END_OF_AXIS, -1)

    def gather_axis(self, x: Operand, axis: int, indices: Iterable[int] | np.ndarray) -> ir.Value:
        return self.create_op("Gather", x, to_indices(indices), axis=axis)

    def pad_tensor(
        self, x: Operand, pads_begin: Sequence[int], pads_end: Sequence[int], fill_value: float = 0
    ) -> ir.Value:
        """`x` is float32. A negative size crops it."""
        pads = [*pads_begin, *pads_end]
        if not any(pads):
            return self.create_op("Identity", x)
        if self.context.opset == _MIN_OPSET:
            return self.create_op("Pad", x, pads=pads, value=float(fill_value))
        return self.create_op("Pad", x, to_indices(pads), np.float32(fill_value))

    def create_range(self, size: Size) -> ir.Value:
        """The indices from 0 to `size`."""
        end = np.int64(size) if isinstance(size, int) else self.remove_axes(size, [0])
        return self.create_op("Range", np.int64(0), end, np.int64(1))

    def combine_tensors(self, op_type: str, operands: Sequence[ir.Value]) -> ir.Value:
        """Apply a binary op to all `operands`, from the left."""
        result = operands[0]
        for operand in operands[1:]:
            result = self.create_op(op_type, result, operand)
        return result

    def require_float32(self, x: ir.Value | None) -> None:
        require(self.context.dtype(x) == np.float32, "it is not float32")


def _to_operand(size: Size) -> Operand:
    return to_indices([size]) if isinstance(size, int) else size
