"""Rules for casts, comparisons and Boolean logic. A Boolean is the float 0 or 1."""

import math

import numpy as np
import onnx_ir as ir

from graphlab.formats.c.lowering.arithmetic import (
    align_operands,
    combine_with_constant,
    emit_binary,
    emit_unary,
)
from graphlab.formats.c.lowering.lowerer import CLowerer
from graphlab.formats.onnx.lowering.lowerer import Blob
from graphlab.rewriting.pass_types import rule

_COMPARISON_KERNELS = {
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "And": "minimum",
    "Or": "maximum",
    "Xor": "not_equal",
}


@rule("Cast")
def lower_cast(node: ir.Node, lowerer: CLowerer) -> Blob:
    """Integers are held as floats, so a cast at most truncates and checks the range."""
    source_type = lowerer.dtype(node.inputs[0])
    target_type = lowerer.get_supported_dtype(node.outputs[0])
    x = lowerer.get_blob(node.inputs[0])
    if target_type.kind == "f" or np.can_cast(source_type, target_type):
        return x
    if target_type.kind == "b":
        return combine_with_constant("not_equal", x, np.zeros(()), lowerer)
    if source_type.kind == "f":
        x = emit_unary("trunc", x, lowerer)
    return lowerer.check_integer_range(x, node.outputs[0])


@rule(*_COMPARISON_KERNELS)
def lower_comparison(node: ir.Node, lowerer: CLowerer) -> Blob:
    """On 0 and 1, And is the minimum and Or is the maximum."""
    left, right = align_operands(node, lowerer)
    return emit_binary(_COMPARISON_KERNELS[node.op_type], left, right, left.axis_order, lowerer)


@rule("Not", "IsNaN", "IsInf")
def lower_predicate(node: ir.Node, lowerer: CLowerer) -> Blob:
    """Not is 1 - x, and only NaN differs from itself."""
    x = lowerer.get_blob(node.inputs[0])
    if node.op_type == "Not":
        return emit_unary("affine", x, lowerer, -1, 1)
    if node.op_type == "IsNaN":
        return emit_binary("not_equal", x, x, x.axis_order, lowerer)
    # Nothing equals NaN.
    low = -math.inf if node.attributes.get_int("detect_negative", 1) else math.nan
    high = math.inf if node.attributes.get_int("detect_positive", 1) else math.nan
    return emit_unary("is_either", x, lowerer, low, high)


@rule("Where")
def lower_where(node: ir.Node, lowerer: CLowerer) -> Blob:
    """Each branch is cleared where the other is chosen, and then their bits are merged."""
    condition, if_true, if_false = align_operands(node, lowerer)
    order = condition.axis_order
    true_part = emit_binary("keep_if", if_true, condition, order, lowerer)
    false_part = emit_binary("keep_unless", if_false, condition, order, lowerer)
    return emit_binary("merge_bits", true_part, false_part, order, lowerer)


@rule("Trilu")
def lower_triangle(node: ir.Node, lowerer: CLowerer) -> Blob:
    """A constant mask clears the other elements."""
    x = lowerer.get_blob(node.inputs[0])
    diagonal = (lowerer.setting(node, "k", 1) or [0])[0]
    keep_triangle = np.triu if node.attributes.get_int("upper", 1) else np.tril
    mask = keep_triangle(np.ones(lowerer.get_dims(node.inputs[0])[-2:]), diagonal)
    return combine_with_constant("keep_if", x, mask, lowerer)


RULES = [lower_cast, lower_comparison, lower_predicate, lower_where, lower_triangle]
