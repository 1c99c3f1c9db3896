"""Rules for comparisons, logic, Where and Cast. A blob holds a bool as 0 or 1.

Two layers give a number for NaN, and so serve to detect and to remove it: Threshold computes
`x > t ? 1 : 0`, and Shrink without a margin computes `x < 0 ? x : x > 0 ? x : 0`.
"""

import contextlib

import numpy as np
import onnx_ir as ir

from graphlab.formats.ncnn.lowering.broadcasting import align_blobs, align_operands
from graphlab.formats.ncnn.lowering.net import NetBuilder
from graphlab.formats.ncnn.lowering.numerics import (
    Operand,
    emit_binary,
    emit_nan_if_negative,
    emit_unary,
)
from graphlab.formats.ncnn.lowering.reductions import emit_reduction
from graphlab.formats.onnx.lowering import op_params
from graphlab.formats.onnx.lowering.lowerer import Blob
from graphlab.rewriting.pass_types import MatchFailure, require, rule

_LOGIC_OPERATIONS = {"And": "min", "Or": "max"}
_HALVED_INFINITY_THRESHOLD = 2e38
"""Only half of an infinity is greater. The largest float32 would not survive ncnn's parser."""


@rule("Greater", "Less", "GreaterOrEqual", "LessOrEqual", "Equal", "And", "Or", "Xor")
def lower_logic(node: ir.Node, net: NetBuilder) -> Blob:
    """a > b is Threshold(a - b, 0), and the other comparisons follow. And is min, and Or is max."""
    (left, right), shape = align_operands(node, net)
    if node.op_type in _LOGIC_OPERATIONS:
        return Blob(emit_binary(_LOGIC_OPERATIONS[node.op_type], left, right, net), shape)
    if node.op_type == "Greater":
        return Blob(_emit_is_greater(left, right, net), shape)
    if node.op_type == "Less":
        return Blob(_emit_is_greater(right, left, net), shape)
    if node.op_type == "Xor":
        return Blob(_emit_differs(left, right, net), shape)

    if node.op_type == "GreaterOrEqual":
        is_false = _emit_is_greater(right, left, net)
    elif node.op_type == "LessOrEqual":
        is_false = _emit_is_greater(left, right, net)
    else:
        is_false = _emit_differs(left, right, net)
    result = _emit_not(is_false, net)
    for value, operand in zip(node.inputs, (left, right), strict=True):
        if isinstance(operand, ir.Value) and _may_be_nan(value, net):
            result = emit_binary("mul", result, _emit_is_number(operand, net), net)
    return Blob(result, shape)


@rule("Not", "IsNaN", "IsInf")
def lower_predicate(node: ir.Node, net: NetBuilder) -> Blob:
    """Not(x) is 1 - x. Every magnitude but NaN is greater than -1."""
    x, shape = net.materialize_blob(node.inputs[0])[:2]
    if node.op_type == "Not":
        return Blob(_emit_not(x, net), shape)
    if node.op_type == "IsNaN":
        return Blob(_emit_not(_emit_is_number(x, net), net), shape)
    detections = []
    for attribute_name, factor in (("detect_positive", 0.5), ("detect_negative", -0.5)):
        is_detected = node.attributes.get_int(attribute_name, 1)
        scaled = emit_binary("mul", x, factor if is_detected else 0, net)
        detections.append(_emit_threshold(scaled, _HALVED_INFINITY_THRESHOLD, net))
    return Blob(emit_binary("add", detections[0], detections[1], net), shape)


@rule("Cast")
def lower_cast(node: ir.Node, net: NetBuilder) -> Blob:
    """Every blob is float32. So a Cast truncates, tests for zero, or needs no layer."""
    x = node.inputs[0]
    source_type = net.dtype(x)
    target_type = net.dtype(node.outputs[0])
    is_supported = target_type.name in ("float32", "int64", "int32", "bool")
    require(is_supported, f"it computes only in float32, not {target_type.name}")
    blob = net.materialize_blob(x)
    if target_type.kind == "b" and source_type.kind != "b":
        is_zero = _emit_not(_emit_differs(blob.value, 0.0, net), net)
        if _may_be_nan(x, net):
            is_zero = emit_binary("mul", is_zero, _emit_is_number(blob.value, net), net)
        return Blob(_emit_not(is_zero, net), blob.shape)
    if target_type.kind == "i" and source_type.kind == "f":
        return Blob(emit_unary("trunc", blob.value, net), blob.shape)
    return net.value_map.get(x, blob) if x else blob


@rule("Where")
def lower_nan_guard(node: ir.Node, net: NetBuilder) -> Blob:
    """Where(IsNaN(x), 0, x) is Shrink. PyTorch puts it after the Softmax of a masked attention.

    ncnn's Softmax of a row of -infinity is not NaN, so such rows are set to zero by their maximum.
    """
    condition, replacement, x = node.inputs
    is_guard = net.producer(condition, "IsNaN", shared=True).inputs[0] is x
    require(is_guard and net.scalar(replacement, beside=x) == 0, "it does not replace NaN by 0")
    with contextlib.suppress(MatchFailure):
        softmax = net.producer(x, "Softmax", shared=True)
        view, axis = net.choose_view(x, op_params.parse_softmax_axis(softmax, net))
        # The layer starts its search at the lowest float32, so the scores are halved beforehand.
        halved_scores = emit_binary("mul", net.materialize_view(softmax.inputs[0], view), 0.5, net)
        maximum = emit_reduction("max", halved_scores, [axis], net)
        is_finite_row = _emit_threshold(maximum, -_HALVED_INFINITY_THRESHOLD, net)
        guarded = emit_binary("mul", net.materialize_view(x, view), is_finite_row, net)
        return net.wrap_output(node, _emit_nan_to_zero(guarded, net), view)
    blob = net.materialize_blob(x)
    return Blob(_emit_nan_to_zero(blob.value, net), blob.shape)


@rule("Where")
def lower_where(node: ir.Node, net: NetBuilder) -> Blob:
    """Where(c, a, b) is c * a + (1 - c) * b.

    An infinity or NaN that is not selected would make its product NaN, so extra layers remove that.
    """
    (condition, *branches), shape = align_blobs(node, net, keep_channel_vectors=False)
    masks = (condition, _emit_not(condition, net))
    terms = []
    for value, branch, mask in zip(node.inputs[1:], branches, masks, strict=True):
        term = emit_binary("mul", branch, mask, net)
        if not _is_finite(value, net):
            term = _emit_nan_to_zero(term, net)
        if _may_be_nan(value, net):
            minus_one_if_selected = emit_binary("sub", _emit_is_number(branch, net), mask, net)
            term = emit_binary("add", term, emit_nan_if_negative(minus_one_if_selected, net), net)
        terms.append(term)
    return Blob(emit_binary("add", terms[0], terms[1], net), shape)


def _is_finite(value: ir.Value | None, net: NetBuilder) -> bool:
    if net.dtype(value).kind != "f":
        return True
    return net.is_constant(value) and bool(np.isfinite(net.array(value)).all())


def _may_be_nan(value: ir.Value | None, net: NetBuilder) -> bool:
    if net.dtype(value).kind != "f":
        return False
    return not net.is_constant(value) or bool(np.isnan(net.array(value)).any())


def _emit_threshold(x: ir.Value, threshold: float, net: NetBuilder) -> ir.Value:
    return net.emit_layer("Threshold", x, threshold=float(threshold))


def _emit_is_greater(left: Operand, right: Operand, net: NetBuilder) -> ir.Value:
    return _emit_threshold(emit_binary("sub", left, right, net), 0, net)


def _emit_differs(left: Operand, right: Operand, net: NetBuilder) -> ir.Value:
    """0 where an operand is NaN."""
    return _emit_threshold(emit_unary("abs", emit_binary("sub", left, right, net), net), 0, net)


def _emit_is_number(x: ir.Value, net: NetBuilder) -> ir.Value:
    return _emit_threshold(emit_unary("abs", x, net), -1, net)


def _emit_not(x: ir.Value, net: NetBuilder) -> ir.Value:
    return emit_binary("sub", 1, x, net)


def _emit_nan_to_zero(x: ir.Value, net: NetBuilder) -> ir.Value:
    return net.emit_layer("Shrink", x, bias=0.0, lambd=0.0)
