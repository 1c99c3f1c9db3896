"""Prove that a tensor is positive. ncnn's fast layers are wrong at zero and below."""

import enum
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.kernels import RESHAPE_OPS
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.rewriting.context import get_optional_input
from graphlab.rewriting.pass_types import MatchFailure, get_qualified_op_type

_MAX_DEPTH = 6
"""Enough for a norm such as sqrt(mean(x * x) + epsilon). The search is exponential in this."""
_SIGN_PRESERVING_OPS = {
    *RESHAPE_OPS,
    *("Transpose", "Expand", "Tile", "Slice", "Gather", "Sqrt"),
    *("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "GlobalAveragePool", "GlobalMaxPool"),
}
_NONNEGATIVE_OPS = {
    *("Abs", "Relu", "ReduceL1", "ReduceL2", "ReduceSumSquare", "HardSigmoid"),
    *("Exp", "Sigmoid", "Softplus", "Softmax"),  # these can underflow to zero
}


class Sign(enum.IntEnum):
    """In order of increasing strength."""

    UNKNOWN = 0
    NONNEGATIVE = 1
    POSITIVE = 2


def is_positive(value: ir.Value | None, context: OnnxContext) -> bool:
    return infer_sign(value, context) is Sign.POSITIVE


def infer_sign(value: ir.Value | None, context: OnnxContext, depth: int = 0) -> Sign:
    if value is None or depth > _MAX_DEPTH:
        return Sign.UNKNOWN
    if context.is_constant(value):
        return _get_array_sign(context.array(value))
    node = value.producer()
    if node is None:
        return Sign.UNKNOWN
    try:
        context.require_known_version(node)
        return _infer_output_sign(node, context, depth + 1)
    except MatchFailure:
        return Sign.UNKNOWN


def _get_array_sign(array: np.ndarray) -> Sign:
    if (array > 0).all():
        return Sign.POSITIVE
    if (array >= 0).all():
        return Sign.NONNEGATIVE
    return Sign.UNKNOWN


def _infer_output_sign(node: ir.Node, context: OnnxContext, depth: int) -> Sign:
    op_type = get_qualified_op_type(node)
    if op_type in _NONNEGATIVE_OPS:
        return Sign.NONNEGATIVE
    if op_type == "Mul" and node.inputs[0] is node.inputs[1]:
        return Sign.NONNEGATIVE
    if op_type == "Pow" and context.scalar(node.inputs[1]) % 2 == 0:
        return Sign.NONNEGATIVE
    if op_type in _SIGN_PRESERVING_OPS:
        return infer_sign(node.inputs[0], context, depth)
    if op_type == "Clip":
        return _infer_clip_sign(node, context, depth)
    if op_type in _SIGN_RULES:
        input_signs = [infer_sign(value, context, depth) for value in node.inputs]
        return _SIGN_RULES[op_type](input_signs)
    return Sign.UNKNOWN


def _infer_clip_sign(node: ir.Node, context: OnnxContext, depth: int) -> Sign:
    """Clip(x, low, high) is min(max(x, low), high)."""
    sign = max(infer_sign(value, context, depth) for value in node.inputs[:2])
    upper_bound = get_optional_input(node, 2)
    if upper_bound is None:
        return sign
    return min(sign, infer_sign(upper_bound, context, depth))


def _infer_sum_sign(signs: Sequence[Sign]) -> Sign:
    return Sign.UNKNOWN if Sign.UNKNOWN in signs else max(signs)


def _infer_product_sign(signs: Sequence[Sign]) -> Sign:
    """A product of positive numbers can underflow to zero."""
    return min(*signs, Sign.NONNEGATIVE)


_SIGN_RULES: dict[str, Callable[[Sequence[Sign]], Sign]] = {
    "Add": _infer_sum_sign,
    "Mul": _infer_product_sign,
    "Max": max,
    "Min": min,
}
