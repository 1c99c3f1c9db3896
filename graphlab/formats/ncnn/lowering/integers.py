"""Integers and bools in ncnn, whose layers compute in float32.

A blob holds them as floats, which is exact up to 2**24. Only Embed reads int32.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.kernels import RESHAPE_OPS
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.model.graph import get_constant_tensor
from graphlab.rewriting.pass_types import require

_MAX_EXACT_INTEGER = 2**24
_MOVEMENT_OPS = {
    *RESHAPE_OPS,
    *"Transpose Concat Split Slice Gather Pad Tile Expand Cast Where".split(),
    *"Equal Greater Less GreaterOrEqual LessOrEqual output".split(),
}
"""These hold for every integer type. "output" stands for an input that is also an output."""
_ARITHMETIC_OPS = {
    *"Add Sub Mul Div Mod Neg Abs Sign Max Min Clip Relu And Or Xor Not CumSum".split(),
    *"ReduceSum ReduceMax ReduceMin ReduceProd Range Shape ConstantOfShape IsNaN IsInf".split(),
}
"""These would wrap around in a narrow type."""
_WIDE_TYPES = ("bool", "int32", "int64")


def require_supported_type(value: ir.Value | None, op_type: str, context: OnnxContext) -> None:
    """Decline an op of `op_type` that would not compute the same on `value` as floats."""
    dtype = context.dtype(value)
    if dtype == np.float32:
        return
    is_moved = dtype.kind in "biu" and op_type in _MOVEMENT_OPS
    is_computed = dtype.name in _WIDE_TYPES and op_type in _ARITHMETIC_OPS
    require(is_moved or is_computed, f"it computes only in float32, not {dtype.name}")
    if context.is_constant(value):
        magnitudes = np.abs(context.array(value).astype(float))
        require((magnitudes <= _MAX_EXACT_INTEGER).all(), "its integers are too large for float32")


def find_index_limit(value: ir.Value, example_inputs: Mapping[str, Any]) -> int | None:
    """The rows of the largest embedding table that the graph input `value` indexes, if any.

    Embed takes no negative index, so an input whose example has one indexes no embedding.
    """
    if np.any(np.asarray(example_inputs.get(str(value.name), 0)) < 0):
        return None
    row_counts = []
    pending_values = [value]
    while pending_values:
        for node, index in pending_values.pop().uses():
            is_integer_cast = node.op_type == "Cast" and node.attributes.get_int("to") in (
                ir.DataType.INT32,
                ir.DataType.INT64,
            )
            if index == 0 and (node.op_type in RESHAPE_OPS or is_integer_cast):
                pending_values.append(node.outputs[0])
            elif node.op_type == "Gather" and node.attributes.get_int("axis", 0) == 0:
                table = get_constant_tensor(node.inputs[0])
                if table is not None and table.dtype is ir.DataType.FLOAT:
                    row_counts.append(table.shape.numpy()[0])
    return max(row_counts, default=None)
