"""Elementwise functions for which ncnn's obvious layer is wrong on part of the domain.

The vector kernels of UnaryOp and BinaryOp divide with an approximate reciprocal, and compute a
power as exp(y * log(x)) with a logarithm that is NaN for x <= 0. The Power, Log and Exp layers call
the C library instead.
"""

import numpy as np
import onnx_ir as ir

from graphlab.formats.ncnn.layers import BINARY_OPERATIONS, UNARY_OPERATIONS
from graphlab.formats.ncnn.lowering.net import NetBuilder

Operand = ir.Value | float
"""A blob or a scalar."""

_LARGEST_BELOW_ONE = float(np.nextafter(np.float32(1), np.float32(0)))


def emit_unary(operation: str, x: ir.Value, net: NetBuilder) -> ir.Value:
    return net.emit_layer("UnaryOp", x, op_type=UNARY_OPERATIONS.index(operation))


def emit_binary(operation: str, left: Operand, right: Operand, net: NetBuilder) -> ir.Value:
    """One BinaryOp layer. At most one operand may be a scalar."""
    if isinstance(left, ir.Value) and isinstance(right, ir.Value):
        return net.emit_layer("BinaryOp", left, right, op_type=BINARY_OPERATIONS.index(operation))
    if not isinstance(left, ir.Value):
        # The scalar must be the second operand. A non-commutative operation has a reversed variant.
        left, right = right, left
        if f"r{operation}" in BINARY_OPERATIONS:
            operation = f"r{operation}"
    assert isinstance(left, ir.Value) and not isinstance(right, ir.Value)
    return net.emit_layer(
        "BinaryOp", left, op_type=BINARY_OPERATIONS.index(operation), with_scalar=1, b=float(right)
    )


def emit_scalar_power(x: ir.Value, exponent: float, net: NetBuilder) -> ir.Value:
    return net.emit_layer("Power", x, power=float(exponent))


def emit_division(dividend: Operand, divisor: ir.Value, net: NetBuilder) -> ir.Value:
    """A division whose divisor may be zero, where BinaryOp gives NaN instead of an infinity."""
    reciprocal = emit_scalar_power(divisor, -1, net)
    if dividend == 1:
        return reciprocal
    return emit_binary("mul", dividend, reciprocal, net)


def emit_exact_division(dividend: Operand, divisor: Operand, net: NetBuilder) -> ir.Value:
    """A division that is exact where the quotient is an integer. BinaryOp's 3 / 3 is 0.99999994."""
    quotient = emit_binary("div", dividend, divisor, net)
    remainder = emit_binary("remainder", dividend, divisor, net)
    is_integer = _emit_zero_mask(remainder, net)
    rounded_quotient = emit_unary("round", quotient, net)
    rounding_error = emit_binary("sub", rounded_quotient, quotient, net)
    correction = emit_binary("mul", rounding_error, is_integer, net)
    return emit_binary("add", quotient, correction, net)


def emit_floor_mod(dividend: Operand, divisor: Operand, net: NetBuilder) -> ir.Value:
    """The remainder with the divisor's sign. Some ncnn versions give the one nearest to zero."""
    remainder = emit_binary("remainder", dividend, divisor, net)
    remainder_sign = emit_unary("sign", remainder, net)
    divisor_sign = _emit_sign(divisor, net)
    relative_sign = emit_binary("mul", remainder_sign, divisor_sign, net)
    minus_one_if_opposite = emit_binary("min", relative_sign, 0, net)
    correction = emit_binary("mul", minus_one_if_opposite, divisor, net)
    return emit_binary("sub", remainder, correction, net)


def emit_fmod(dividend: Operand, divisor: Operand, net: NetBuilder) -> ir.Value:
    """sign(x) * (|x| mod |y|). ncnn's fmod truncates an approximate quotient: fmod(2, 2) is 2."""
    dividend_magnitude = _emit_abs(dividend, net)
    divisor_magnitude = _emit_abs(divisor, net)
    magnitude = emit_floor_mod(dividend_magnitude, divisor_magnitude, net)
    return emit_binary("mul", magnitude, _emit_sign(dividend, net), net)


def emit_tensor_power(base: ir.Value, exponent: ir.Value, net: NetBuilder) -> ir.Value:
    """|x| ** y with 1 for a zero base, times correction factors for zero and negative bases."""
    is_zero = _emit_zero_mask(base, net)
    absolute_base = emit_unary("abs", base, net)
    nonzero_base = emit_binary("add", absolute_base, is_zero, net)
    logarithm = net.emit_layer("Log", nonzero_base)
    magnitude = net.emit_layer("Exp", emit_binary("mul", logarithm, exponent, net))

    zero_factor = _emit_zero_base_factor(is_zero, exponent, net)
    sign_factor = _emit_negative_base_factor(base, exponent, net)
    unsigned_power = emit_binary("mul", magnitude, zero_factor, net)
    return emit_binary("mul", unsigned_power, sign_factor, net)


def _emit_zero_base_factor(is_zero: ir.Value, exponent: ir.Value, net: NetBuilder) -> ir.Value:
    """(1 - s) / (1 + s), where s is the exponent's sign at a zero base, and 0 elsewhere.

    That is 0 for a positive exponent, infinity for a negative one, and otherwise 1.
    """
    exponent_sign = emit_unary("sign", exponent, net)
    masked_sign = emit_binary("mul", is_zero, exponent_sign, net)
    numerator = emit_binary("sub", 1, masked_sign, net)
    denominator = emit_binary("add", masked_sign, 1, net)
    return emit_division(numerator, denominator, net)


def _emit_negative_base_factor(base: ir.Value, exponent: ir.Value, net: NetBuilder) -> ir.Value:
    """(-1) ** n, where n is |exponent| at a negative base, and 0 elsewhere.

    That is 1 for an even n, -1 for an odd one, and NaN for a fractional one.
    """
    negated_sign = emit_unary("neg", emit_unary("sign", base, net), net)
    is_negative = net.emit_layer("ReLU", negated_sign)
    masked_exponent = emit_binary("mul", is_negative, emit_unary("abs", exponent, net), net)

    # The fractional part of n / 2 is 0 or 0.5, which 1 - 4 * fraction maps to 1 or -1.
    half_exponent = emit_binary("mul", masked_exponent, 0.5, net)
    half_parity = emit_binary("sub", half_exponent, emit_unary("floor", half_exponent, net), net)
    factor = emit_binary("add", emit_binary("mul", half_parity, -4, net), 1, net)

    integer_part = emit_unary("floor", masked_exponent, net)
    negated_fraction = emit_binary("sub", integer_part, masked_exponent, net)
    return emit_binary("add", factor, emit_nan_if_negative(negated_fraction, net), net)


def emit_acosh(x: ir.Value, net: NetBuilder) -> ir.Value:
    """ncnn's acosh is finite below 1, where the function is not defined."""
    domain_error = emit_nan_if_negative(emit_binary("sub", x, 1, net), net)
    return emit_binary("add", emit_unary("acosh", x, net), domain_error, net)


def emit_atanh(x: ir.Value, net: NetBuilder) -> ir.Value:
    """ncnn's atanh is NaN at -1 and 1, where the function is infinite."""
    clipped = net.emit_layer("Clip", x, min=-_LARGEST_BELOW_ONE, max=_LARGEST_BELOW_ONE)
    interior_value = emit_unary("atanh", clipped, net)

    # log(sign(1 - |x|)) is 0 inside the domain, -infinity at its ends, and NaN outside.
    margin = emit_binary("sub", 1, emit_unary("abs", x, net), net)
    domain_term = net.emit_layer("Log", emit_unary("sign", margin, net))
    signed_domain_term = emit_binary("mul", domain_term, emit_unary("sign", x, net), net)
    return emit_binary("sub", interior_value, signed_domain_term, net)


def _emit_sign(x: Operand, net: NetBuilder) -> Operand:
    return emit_unary("sign", x, net) if isinstance(x, ir.Value) else float(np.sign(x))


def _emit_abs(x: Operand, net: NetBuilder) -> Operand:
    return emit_unary("abs", x, net) if isinstance(x, ir.Value) else abs(x)


def _emit_zero_mask(x: ir.Value, net: NetBuilder) -> ir.Value:
    """1 where x is zero, and 0 elsewhere."""
    is_nonzero = emit_unary("abs", emit_unary("sign", x, net), net)
    return emit_binary("sub", 1, is_nonzero, net)


def emit_nan_if_negative(x: ir.Value, net: NetBuilder) -> ir.Value:
    """NaN where x is negative, and 0 elsewhere: sqrt(min(x, 0))."""
    return emit_scalar_power(emit_binary("min", x, 0, net), 0.5, net)
