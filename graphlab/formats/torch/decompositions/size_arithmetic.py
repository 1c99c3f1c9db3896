"""Python's arithmetic on dynamic sizes, where the exporter's translation is wrong or missing."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset20
from torch.fx.experimental.symbolic_shapes import statically_known_true

from graphlab.formats.torch.decompositions.table import is_integral

_ROUNDING_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "Ceil": math.ceil,
    "Floor": math.floor,
    "Round": round,
}
_ROUNDING_OP_TYPES = {
    **{function: op_type for op_type, function in _ROUNDING_FUNCTIONS.items()},
    # The Cast to an integer truncates.
    math.trunc: "Identity",
    torch.sym_int: "Identity",
}


def is_exact_in_float32(number: float) -> bool:
    return float(np.float32(number)) == number


def correct_size_arithmetic(graph: torch.fx.Graph) -> None:
    """Give each node that the exporter would mistranslate a target from `SIZE_TRANSLATIONS`."""
    for node in graph.nodes:
        if node.target is operator.floordiv and _may_have_negative_operand(node):
            node.target = _divide_size
        elif node.target in _ROUNDING_OP_TYPES and node.args[0].target is operator.mul:
            operands = node.args[0].args
            size, factor = sorted(operands, key=lambda operand: isinstance(operand, float))
            if isinstance(factor, float) and not is_exact_in_float32(factor):
                node.args = (size, factor, _ROUNDING_OP_TYPES[node.target])
                node.target = _scale_size


def _may_have_negative_operand(node: Any) -> bool:
    operands = [arg.meta["val"] if isinstance(arg, torch.fx.Node) else arg for arg in node.args]
    return is_integral(*operands) and not all(statically_known_true(size >= 0) for size in operands)


def _divide_size(size: Any, divisor: Any) -> Any:
    return size // divisor


def _translate_divide_size(size: Any, divisor: Any) -> Any:
    """ONNX's Div truncates, so with it `-(-n // 5)` would round down, and not up."""
    return opset20.Div(opset20.Sub(size, opset20.Mod(size, divisor)), divisor)


def _scale_size(size: Any, factor: float, rounding_op_type: str) -> Any:
    return _ROUNDING_FUNCTIONS.get(rounding_op_type, math.trunc)(size * factor)


def _translate_scale_size(size: Any, factor: float, rounding_op_type: str) -> Any:
    """`math.floor(90 * 0.7)` is 62 in Python's float64, and 63 in the exporter's float32."""
    ops: Any = opset20  # its annotations describe scripts, and not tracing
    factor_constant = ops.Constant(value=ir.tensor(np.array(factor, np.float64)))
    product = ops.Mul(ops.Cast(size, to=ir.DataType.DOUBLE), factor_constant)
    return ops.Cast(getattr(ops, rounding_op_type)(product), to=ir.DataType.INT64)


def _translate_round(number: Any, digit_count: int | None = None) -> Any:
    """Both Python and ONNX round halves to even."""
    if digit_count is not None:
        raise NotImplementedError("a size cannot be rounded to a number of digits")
    return opset20.Cast(opset20.Round(number), to=ir.DataType.INT64)


SIZE_TRANSLATIONS: dict[Any, Any] = {
    _divide_size: _translate_divide_size,
    _scale_size: _translate_scale_size,
    round: _translate_round,
}
