"""Rules for elementwise arithmetic on several operands."""

import math

import numpy as np
import onnx_ir as ir

from graphlab.formats.ncnn.lowering import numerics
from graphlab.formats.ncnn.lowering.broadcasting import (
    align_blobs,
    align_operands,
    is_scalar_constant,
)
from graphlab.formats.ncnn.lowering.net import NetBuilder
from graphlab.formats.ncnn.lowering.numerics import Operand, emit_binary, emit_unary
from graphlab.formats.ncnn.lowering.sign_analysis import is_positive
from graphlab.formats.onnx.lowering.lowerer import Blob
from graphlab.rewriting.pass_types import require, rule

_OPERATION_BY_OP_TYPE = {
    "Add": "add",
    "Sum": "add",
    "Mean": "add",
    "Sub": "sub",
    "Mul": "mul",
    "Div": "div",
    "Max": "max",
    "Min": "min",
    "Pow": "pow",
    "Mod": "remainder",
}
_UNARY_OPERATION_BY_EXPONENT = {2: "square", 0.5: "sqrt"}
_UNARY_OPERATION_BY_NEGATIVE_EXPONENT = {-0.5: "rsqrt", -1: "reciprocal"}
"""These are wrong at zero, so they need a positive base."""
_MULTIPLIED_EXPONENTS = range(3, 9)
"""A power with one of these becomes repeated multiplications, one layer each."""


@rule("Floor", "Ceil")
def lower_rounded_quotient(node: ir.Node, net: NetBuilder) -> Blob:
    """ncnn divides with an approximate reciprocal, so Floor(3 / 3) could be 0.

    Extra layers make an integer quotient exact before it is rounded.
    """
    division = net.producer(node.inputs[0], "Div", shared=True)
    require(not _is_power_of_two(division.inputs[1], net), "its quotient is exact")
    (dividend, divisor), shape = align_operands(division, net)
    quotient = numerics.emit_exact_division(dividend, divisor, net)
    return Blob(emit_unary(node.op_type.lower(), quotient, net), shape)


@rule("Pow")
def lower_power(node: ir.Node, net: NetBuilder) -> Blob:
    """BinaryOp computes a power from the logarithm of the base, which must then be positive.

    So a small integer exponent becomes multiplications. Any other exponent needs the slower Power
    layer, unless the base is provably positive.
    """
    base = node.inputs[0]
    exponent = net.scalar(node.inputs[1], beside=base)
    is_base_positive = is_positive(base, net)
    blob = net.materialize_blob(base)

    if exponent in _UNARY_OPERATION_BY_EXPONENT:
        power = emit_unary(_UNARY_OPERATION_BY_EXPONENT[exponent], blob.value, net)
    elif exponent in _MULTIPLIED_EXPONENTS:
        power = emit_unary("square", blob.value, net)
        for _ in range(int(exponent) - 2):
            power = emit_binary("mul", power, net.materialize_shape(base, blob.shape), net)
    elif not is_base_positive:
        power = numerics.emit_scalar_power(blob.value, exponent, net)
    elif exponent in _UNARY_OPERATION_BY_NEGATIVE_EXPONENT:
        power = emit_unary(_UNARY_OPERATION_BY_NEGATIVE_EXPONENT[exponent], blob.value, net)
    else:
        power = emit_binary("pow", blob.value, exponent, net)
    return Blob(power, blob.shape)


@rule(*_OPERATION_BY_OP_TYPE)
def lower_arithmetic(node: ir.Node, net: NetBuilder) -> Blob:
    """ONNX broadcasts from the last axis and ncnn from the first, so both blobs get the same axes.

    A scalar is a parameter of the layer, and any other constant is a MemoryData layer. Where an
    operand may be zero or negative, a division, a power and a remainder take several layers.
    """
    if node.op_type == "Pow":
        return _lower_tensor_power(node, net)
    operands, shape = align_operands(node, net)
    if node.op_type == "Mod":
        is_fmod = node.attributes.get_int("fmod")
        emit_remainder = numerics.emit_fmod if is_fmod else numerics.emit_floor_mod
        return Blob(emit_remainder(operands[0], operands[1], net), shape)
    if node.op_type == "Div" and net.has_index_type(node.outputs[0]):
        quotient = numerics.emit_exact_division(operands[0], operands[1], net)
        return Blob(emit_unary("trunc", quotient, net), shape)
    if node.op_type == "Div":
        return Blob(_emit_quotient(node, operands[0], operands[1], net), shape)

    result = operands[0]
    for operand in operands[1:]:
        result = emit_binary(_OPERATION_BY_OP_TYPE[node.op_type], result, operand, net)
    if node.op_type == "Mean":
        result = emit_binary("div", result, len(operands), net)
    assert isinstance(result, ir.Value)  # a single operand is never a scalar
    return Blob(result, shape)


def _emit_quotient(node: ir.Node, dividend: Operand, divisor: Operand, net: NetBuilder) -> ir.Value:
    if isinstance(divisor, ir.Value):
        if _may_contain_zero(node.inputs[1], net):
            return numerics.emit_division(dividend, divisor, net)
    elif divisor == 0:
        # The reciprocal is an infinity, which a parameter cannot hold.
        infinity = np.array([math.copysign(math.inf, divisor)], np.float32)
        return emit_binary("mul", dividend, net.emit_constant(infinity, (1,)), net)
    elif _is_power_of_two(node.inputs[1], net):  # its reciprocal is exact
        return emit_binary("mul", dividend, 1 / divisor, net)
    return emit_binary("div", dividend, divisor, net)


def _lower_tensor_power(node: ir.Node, net: NetBuilder) -> Blob:
    """x ** y is exp(y * log(x)) for a positive x. Any other base needs correction factors."""
    if not is_positive(node.inputs[0], net):
        (base_blob, exponent_blob), shape = align_blobs(node, net, keep_channel_vectors=False)
        return Blob(numerics.emit_tensor_power(base_blob, exponent_blob, net), shape)
    (base, exponent), shape = align_operands(node, net)
    logarithm = net.emit_layer("Log", base) if isinstance(base, ir.Value) else math.log(base)
    return Blob(net.emit_layer("Exp", emit_binary("mul", logarithm, exponent, net)), shape)


def _is_power_of_two(value: ir.Value | None, net: NetBuilder) -> bool:
    if not is_scalar_constant(value, net):
        return False
    mantissa, _ = math.frexp(net.scalar(value))
    return abs(mantissa) == 0.5


def _may_contain_zero(value: ir.Value | None, net: NetBuilder) -> bool:
    if net.is_constant(value):
        return not net.array(value).all()
    return not is_positive(value, net)
