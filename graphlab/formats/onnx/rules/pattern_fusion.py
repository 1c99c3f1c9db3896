"""Rules that recognize a formula which an exporter has decomposed, and restore its single op."""

import contextlib
import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.formats.onnx.rules.linear import split_constant_operand
from graphlab.model.graph import has_single_consumer
from graphlab.rewriting.context import get_optional_input
from graphlab.rewriting.pass_types import (
    MatchFailure,
    RuleResult,
    get_qualified_op_type,
    require,
    rule,
)

_RELATIVE_TOLERANCES = {"float32": 1e-6, "float16": 1e-3}
"""How far rounding may move a formula's constant. Runtimes lack the fused ops for other types."""
_MAX_FACTORS = 6
"""No formula here has more, and the limit keeps a long chain of Muls from taking quadratic time."""
_GELU_CUBIC_COEFFICIENT = 0.044715
_HARD_SWISH_OPSET = 14
_FIRST_OPSETS = {"LayerNormalization": 17, "Gelu": 20, "RMSNormalization": 23}


class _Product(NamedTuple):
    """coefficient * factors[0] * factors[1] * ..."""

    coefficient: float
    factors: list[ir.Value | None]


class _Mean(NamedTuple):
    x: ir.Value | None
    first_axis: int
    """It is negative, and the mean is over all axes from this one on."""


@rule("Mul", "Div")
def recognize_hard_swish(node: ir.Node, context: OnnxContext) -> RuleResult:
    """HardSwish(x) = x * HardSigmoid(x) = x * Clip(x + 3, 0, 6) / 6

    HardSwish came with opset 14. Before that, the middle form is the shortest.
    """
    coefficient, x, gate = _match_gated_product(node, context, "Clip", "HardSigmoid")
    if gate.op_type == "Clip":
        require(_match_offset(gate.inputs[0], 3, context) is x, "the Clip is not of x + 3")
        bounds = [context.setting(gate, "min", 1), context.setting(gate, "max", 2)]
        require(bounds == [[0], [6]], "it is not to [0, 6]")
        _require_close(coefficient, 1 / 6, x, context)
        if context.opset < _HARD_SWISH_OPSET:
            return context.op("Mul", x, context.op("HardSigmoid", x, alpha=1 / 6, beta=0.5))
    else:
        require(gate.inputs[0] is x, "the HardSigmoid is of another tensor")
        _require_close(coefficient, 1, x, context)
        _require_close(gate.attributes.get_float("alpha", 0.2), 1 / 6, x, context)
        _require_close(gate.attributes.get_float("beta", 0.5), 0.5, x, context)
    return context.op("HardSwish", x)


@rule("Mul", "Div")
def recognize_gelu(node: ir.Node, context: OnnxContext) -> RuleResult:
    """Gelu(x) = x / 2 * (1 + Erf(x / sqrt(2)))
    Gelu(x, "tanh") = x / 2 * (1 + Tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))

    Gelu came with opset 20.
    """
    _require_op_in_opset("Gelu", context)
    coefficient, x, gate = _match_gated_product(node, context, "Add")
    _require_close(coefficient, 0.5, x, context)
    activation = context.producer(_match_offset(gate.outputs[0], 1, context), "Erf", "Tanh")
    argument = _factorize_product(activation.inputs[0], context, leaf=x)
    if activation.op_type == "Erf":
        _require_close(argument.coefficient, math.sqrt(0.5), x, context)
        require(argument.factors == [x], "the Erf is of another tensor")
        return context.op("Gelu", x)
    _require_close(argument.coefficient, math.sqrt(2 / math.pi), x, context)
    require(len(argument.factors) == 1, "the Tanh is not of a sum")
    terms = context.producer(argument.factors[0], "Add").inputs
    other_terms = [term for term in terms if term is not x]
    require(len(other_terms) == 1, "the Tanh is not of x plus its cube")
    cubic_term = _factorize_product(other_terms[0], context, leaf=x)
    require(cubic_term.factors == [x, x, x], "the Tanh is not of x plus its cube")
    _require_close(cubic_term.coefficient, _GELU_CUBIC_COEFFICIENT, x, context)
    return context.op("Gelu", x, approximate="tanh")


@rule("Mul", "Div")
def recognize_layer_norm(node: ir.Node, context: OnnxContext) -> RuleResult:
    """d = x - Mean(x)
    LayerNormalization(x) = d / Sqrt(Mean(d ** 2) + epsilon)

    Both means must be over the same last axes. The op came with opset 17.
    """
    _require_op_in_opset("LayerNormalization", context)
    deviation, axis, epsilon = _match_rms_normalization(node, context)
    x, mean = context.producer(deviation, "Sub", shared=True).inputs
    require(
        _match_mean(mean, context) == _Mean(x, axis),
        "what is subtracted is not the mean over the same axes",
    )
    scale = _create_unit_scale(x, axis, context)
    return context.op("LayerNormalization", x, scale, axis=axis, epsilon=epsilon)


@rule("Mul", "Div")
def recognize_rms_norm(node: ir.Node, context: OnnxContext) -> RuleResult:
    """RMSNormalization(x) = x / Sqrt(Mean(x ** 2) + epsilon)

    The mean must be over the last axes. The op came with opset 23.
    """
    _require_op_in_opset("RMSNormalization", context)
    x, axis, epsilon = _match_rms_normalization(node, context)
    scale = _create_unit_scale(x, axis, context)
    return context.op("RMSNormalization", x, scale, axis=axis, epsilon=epsilon)


@rule("Mul", "Add")
def fold_into_norm(node: ir.Node, context: OnnxContext) -> RuleResult:
    """A normalisation with a scale of one and no bias can absorb the scale and bias after it.

    Norm(x, 1) * gamma + beta = Norm(x, gamma, beta)
    """
    normalized, constant = split_constant_operand(node, context)
    norm = context.producer(normalized, "LayerNormalization", "RMSNormalization")
    x, scale = norm.inputs[:2]
    require(
        get_optional_input(norm, 2) is None and len(norm.outputs) == 1,
        "it has a bias already, or gives its statistics too",
    )
    require(
        context.shape(constant) == context.shape(scale),
        "the constant does not have the shape of the scale",
    )
    if node.op_type == "Mul":
        require(context.is_filled_with(scale, 1), "it has a scale already")
        return context.like(norm, x, constant)
    require(norm.op_type == "LayerNormalization", "RMSNormalization takes no bias")
    return context.like(norm, x, scale, constant)


def _factorize_product(
    product: ir.Value | None, context: OnnxContext, leaf: ir.Value | None = None
) -> _Product:
    """Flatten the Mul, Div and Pow ops that compute `product`. `leaf` is never expanded."""
    coefficient = 1.0
    factors: list[ir.Value | None] = []
    pending_values = [product]
    while pending_values:
        require(len(pending_values) + len(factors) <= _MAX_FACTORS, "the product is too long")
        value = pending_values.pop()
        is_expandable = value is not leaf and (value is product or has_single_consumer(value))
        node = value.producer() if value is not None and is_expandable else None
        if node is None or get_qualified_op_type(node) not in ("Mul", "Div", "Pow"):
            factors.append(value)
            continue
        context.require_known_version(node)
        if node.op_type == "Pow":
            factors += _expand_power(node, context)
        elif any(map(context.is_constant, node.inputs)):
            operand, constant = split_constant_operand(node, context)
            scalar = context.scalar(constant, beside=operand)
            require(scalar != 0, "a factor is zero")
            coefficient = coefficient * scalar if node.op_type == "Mul" else coefficient / scalar
            pending_values.append(operand)
        elif node.op_type == "Mul":
            pending_values += node.inputs
        else:
            factors.append(value)
    return _Product(coefficient, factors)


def _expand_power(power: ir.Node, context: OnnxContext) -> list[ir.Value | None]:
    """The factors of a square or a cube. Any other power is one factor."""
    base, exponent_value = power.inputs
    exponent = context.scalar(exponent_value, beside=base)
    return [base] * int(exponent) if exponent in (2, 3) else [power.outputs[0]]


def _match_gated_product(
    node: ir.Node, context: OnnxContext, *gate_op_types: str
) -> tuple[float, ir.Value | None, ir.Node]:
    """The coefficient, x and the gate's op, where `node` computes coefficient * x * gate."""
    coefficient, factors = _factorize_product(node.outputs[0], context)
    require(len(factors) == 2, "it is not a product of two tensors")
    for x, gate in (factors, factors[::-1]):
        with contextlib.suppress(MatchFailure):
            return coefficient, x, context.producer(gate, *gate_op_types)
    raise MatchFailure(f"no factor comes from a {' or '.join(gate_op_types)} that only it reads")


def _match_offset(value: ir.Value | None, offset: float, context: OnnxContext) -> ir.Value:
    """The x for which `value` is x + `offset`."""
    x, constant = split_constant_operand(context.producer(value, "Add"), context)
    actual_offset = context.scalar(constant, beside=x)
    require(actual_offset == offset, f"the constant that is added is not {offset}")
    return x


def _match_rms_normalization(
    node: ir.Node, context: OnnxContext
) -> tuple[ir.Value | None, int, float]:
    """The x, first axis and epsilon, where `node` computes x / Sqrt(Mean(x ** 2) + epsilon)."""
    x, divisor = _match_quotient(node, context)
    radicand = context.producer(divisor, "Sqrt").inputs[0]
    mean_square, epsilon = split_constant_operand(context.producer(radicand, "Add"), context)
    square, axis = _match_mean(mean_square, context)
    is_square = x is not None and _factorize_product(square, context, leaf=x) == _Product(1, [x, x])
    require(is_square, "the mean is not of the square")
    _require_fusable_dtype(x, context)
    return x, axis, float(context.scalar(epsilon, beside=x))


def _match_quotient(node: ir.Node, context: OnnxContext) -> tuple[ir.Value | None, ir.Value | None]:
    """The dividend and the divisor of a Div, or of a Mul by a reciprocal."""
    x, other_operand = node.inputs
    if node.op_type == "Div":
        return x, other_operand
    first_producer = None if x is None else x.producer()
    if first_producer is not None and first_producer.op_type in ("Reciprocal", "Div"):
        x, other_operand = other_operand, x
    reciprocal = context.producer(other_operand, "Reciprocal", "Div")
    if reciprocal.op_type == "Div":
        require(context.scalar(reciprocal.inputs[0], beside=x) == 1, "it is no inverse")
    return x, reciprocal.inputs[-1]


def _match_mean(value: ir.Value | None, context: OnnxContext) -> _Mean:
    mean = context.producer(value, "ReduceMean", shared=True)
    x = mean.inputs[0]
    stated_axes = context.setting(mean, "axes", 1) or ()
    axes = sorted(axis if axis < 0 else axis - context.rank(x) for axis in stated_axes)
    last_axes = list(range(-len(axes), 0))
    require(axes and axes == last_axes, "the mean is not over the last axes")
    require(mean.attributes.get_int("keepdims", 1), "the mean drops its axes")
    return _Mean(x, axes[0])


def _require_op_in_opset(op_type: str, context: OnnxContext) -> None:
    require(context.opset >= _FIRST_OPSETS[op_type], f"opset {context.opset} has no {op_type}")


def _require_fusable_dtype(x: ir.Value | None, context: OnnxContext) -> None:
    dtype_name = context.dtype(x).name
    require(dtype_name in _RELATIVE_TOLERANCES, f"runtimes lack the fused op for {dtype_name}")


def _require_close(
    actual: float, expected: float, x: ir.Value | None, context: OnnxContext
) -> None:
    """Decline unless `actual` is `expected` rounded to the element type of `x`."""
    _require_fusable_dtype(x, context)
    tolerance = _RELATIVE_TOLERANCES[context.dtype(x).name]
    is_close = math.isclose(actual, expected, rel_tol=tolerance)
    require(is_close, f"it has {actual:.7g} where {expected:.7g} belongs")


def _create_unit_scale(x: ir.Value | None, axis: int, context: OnnxContext) -> np.ndarray:
    shape = context.get_static_shape(x, axis)
    require(math.prod(shape) <= context.max_growth_bytes, "its scale would enlarge the model")
    return np.ones(shape, context.dtype(x))
