"""Elementwise arithmetic and activations."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from graphlab.formats.paddle.builtin_ops.attributes import accept_data_format, convert_scalar
from graphlab.formats.paddle.registry import BUILTIN_OPS, register_builtin_op, require_attribute

# The ops that PyTorch has under the same name.
_TORCH_UNARY_OPS = """abs ceil cos erf exp floor log reciprocal rsqrt sigmoid sign sin sqrt square
    tanh isnan isinf isfinite logical_not bitwise_not tan asin acos atan sinh cosh asinh acosh atanh
    expm1 log1p log2 log10""".split()
_TORCH_ACTIVATIONS = "relu relu6 silu hardswish softsign".split()
_TORCH_BINARY_OPS = """maximum minimum bmm not_equal less_equal greater_equal logical_and
    logical_or logical_xor bitwise_and bitwise_or bitwise_xor atan2 mv""".split()

_UNARY_FUNCTIONS = {
    **{name: getattr(torch, name) for name in _TORCH_UNARY_OPS},
    **{name: getattr(F, name) for name in _TORCH_ACTIVATIONS},
    "swish": F.silu,
    "tanh_shrink": F.tanhshrink,
    # PyTorch's own exports as Log(Sigmoid(x)), which is inexact far below zero.
    "logsigmoid": lambda x: -F.softplus(-x),
}
_BINARY_FUNCTIONS = {
    **{name: getattr(torch, name) for name in _TORCH_BINARY_OPS},
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "elementwise_pow": torch.pow,
    # PyTorch's own fmax and fmin do not export.
    "fmax": lambda x, y: torch.where((x >= y) | y.isnan(), x, y),
    "fmin": lambda x, y: torch.where((x <= y) | y.isnan(), x, y),
    "equal": torch.eq,
    "less_than": torch.lt,
    "greater_than": torch.gt,
}


# Each wrapper gives a native function a signature, which shows that it takes no attributes.
def _wrap_unary(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: function(x)


def _wrap_binary(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda x, y: function(x, y)


BUILTIN_OPS.update({name: _wrap_unary(function) for name, function in _UNARY_FUNCTIONS.items()})
BUILTIN_OPS.update({name: _wrap_binary(function) for name, function in _BINARY_FUNCTIONS.items()})


@register_builtin_op
def divide(x: Tensor, y: Tensor) -> Tensor:
    return x / y if x.is_floating_point() else torch.div(x, y, rounding_mode="trunc")


def _truncate_float(number: Any) -> Any:
    """A symbolic integer stays symbolic."""
    return int(number) if isinstance(number, float) else number


@register_builtin_op
def scale(x: Any, factor: float, *, bias: float, bias_after_scale: bool) -> Any:
    """Integers are scaled in their own type, so the factor and the bias are truncated first."""
    if isinstance(x, np.ndarray) or not x.is_floating_point():
        factor = _truncate_float(factor)
        bias = _truncate_float(bias)
    if not bias:
        return x * factor
    return x * factor + bias if bias_after_scale else (x + bias) * factor


@register_builtin_op
def pow_(x: Tensor, *, y: float) -> Tensor:
    if not x.is_floating_point() and y >= 0 and y == int(y):
        return x.pow(int(y))  # a float exponent would round the result to float32
    return x.pow(y).to(x.dtype)


@register_builtin_op
def round_(x: Tensor, *, decimals: int = 0) -> Tensor:
    return x.round(decimals=decimals) if decimals else x.round()


@register_builtin_op
def clip(x: Tensor, low: float, high: float) -> Tensor:
    return x.clamp(convert_scalar(low, x.dtype), convert_scalar(high, x.dtype)).to(x.dtype)


@register_builtin_op
def trunc(x: Tensor) -> Tensor:
    return x.trunc() if x.is_floating_point() else x


@register_builtin_op
def increment(x: Tensor, *, value: float) -> Tensor:
    return x + convert_scalar(value, x.dtype)


@register_builtin_op
def add_n(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


@register_builtin_op
def lerp(x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    return x + weight * (y - x)


@register_builtin_op
def isclose(x: Tensor, y: Tensor, rtol: float, atol: float, *, equal_nan: bool) -> Tensor:
    is_close = (x == y) | (((x - y).abs() <= atol + rtol * y.abs()) & x.isfinite() & y.isfinite())
    return is_close | (x.isnan() & y.isnan()) if equal_nan else is_close


@register_builtin_op
def logit(x: Tensor, *, eps: float) -> Tensor:
    clamped = x.clamp(eps, 1 - eps) if eps else x
    return (clamped / (1 - clamped)).log()


@register_builtin_op
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return torch.where(condition, x, y)


@register_builtin_op
def hardsigmoid(x: Tensor, *, slope: float, offset: float) -> Tensor:
    """PyTorch's own has a fixed slope of 1/6, and Paddle's models also use 0.2."""
    return (x * slope + offset).clamp(0, 1)


@register_builtin_op
def gelu(x: Tensor, *, approximate: bool) -> Tensor:
    return F.gelu(x, approximate="tanh" if approximate else "none")


@register_builtin_op
def leaky_relu(x: Tensor, *, negative_slope: float) -> Tensor:
    return F.leaky_relu(x, negative_slope)


@register_builtin_op
def elu(x: Tensor, *, alpha: float) -> Tensor:
    return F.elu(x, alpha)


@register_builtin_op
@accept_data_format
def prelu(x: Tensor, slopes: Tensor, *, mode: str) -> Tensor:
    require_attribute("mode", mode, "all", "channel")
    return F.prelu(x, slopes.flatten())


@register_builtin_op
def softplus(x: Tensor, *, beta: float, threshold: float) -> Tensor:
    return F.softplus(x, beta, threshold)


@register_builtin_op
def mish(x: Tensor, *, lambda_: float) -> Tensor:
    return x * F.softplus(x, 1, lambda_).tanh()


@register_builtin_op
def celu(x: Tensor, *, alpha: float) -> Tensor:
    return F.celu(x, alpha)


@register_builtin_op
def selu(x: Tensor, *, scale: float, alpha: float) -> Tensor:
    return F.elu(x, alpha) * scale


@register_builtin_op
def hardtanh(x: Tensor, *, t_min: float, t_max: float) -> Tensor:
    return x.clamp(t_min, t_max)


@register_builtin_op
def hardshrink(x: Tensor, *, threshold: float) -> Tensor:
    return x.masked_fill(x.abs() <= threshold, 0)


@register_builtin_op
def softshrink(x: Tensor, *, threshold: float) -> Tensor:
    return x - x.clamp(-threshold, threshold)


@register_builtin_op
def thresholded_relu(x: Tensor, *, threshold: float, value: float = 0.0) -> Tensor:
    return torch.where(x > threshold, x, value)


@register_builtin_op
def stanh(x: Tensor, *, scale_a: float, scale_b: float) -> Tensor:
    return (x * scale_a).tanh() * scale_b


@register_builtin_op
def rrelu(x: Tensor, *, lower: float, upper: float, is_test: bool) -> Tensor:
    require_attribute("is_test", is_test, True)
    return F.leaky_relu(x, (lower + upper) / 2)


@register_builtin_op
def swiglu(x: Tensor, y: Tensor | None) -> Tensor:
    gate, values = x.chunk(2, -1) if y is None else (x, y)
    return F.silu(gate) * values
