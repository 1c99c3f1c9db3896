"""Elementwise ops."""

import math
from typing import Any

import torch
from torch import Tensor

from graphlab.formats.torch.decompositions.table import (
    aten,
    call_without_decomposition,
    decomposes,
    decomposes_each,
    is_integral,
    promote_operands,
)


@decomposes(aten.logaddexp.default)
def add_exponentials(x: Tensor, y: Tensor) -> Any:
    """log(exp(x) + exp(y)), without overflow."""
    if x.is_complex() or y.is_complex():
        return NotImplemented
    difference = torch.where(x == y, 0, x - y)  # for equal infinities
    return torch.maximum(x, y) + torch.log1p(torch.exp(-difference.abs()))


@decomposes(aten.logaddexp2.default)
def add_powers_of_two(x: Tensor, y: Tensor) -> Tensor:
    return torch.logaddexp(x * math.log(2), y * math.log(2)) / math.log(2)


@decomposes(aten.log_sigmoid.default)
def compute_log_sigmoid(x: Tensor) -> Tensor:
    """The exporter's log(sigmoid(x)) underflows."""
    return x.clamp(max=0) - torch.log1p(torch.exp(-x.abs()))


@decomposes(aten.hypot.default)
def compute_hypotenuse(x: Tensor, y: Tensor) -> Tensor:
    return torch.sqrt(x * x + y * y)


@decomposes(aten.signbit.default)
def get_sign_bit(x: Tensor) -> Tensor:
    """The reciprocal tells -0.0 from 0.0."""
    return (x < 0) | (x.reciprocal() < 0)


@decomposes(aten.sign.default)
def compute_sign(x: Tensor) -> Any:
    """PyTorch's sign of NaN is 0."""
    if not x.is_floating_point():
        return NotImplemented
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@decomposes(aten.angle.default)
def compute_real_angle(x: Tensor) -> Any:
    if x.is_complex():
        return NotImplemented
    x = x.to(torch.result_type(x, 1.0))
    return torch.where(x.isnan(), x, get_sign_bit(x).to(x.dtype) * math.pi)


@decomposes(aten.copysign.Tensor, aten.copysign.Scalar)
def copy_sign(x: Tensor, sign: Tensor | float) -> Tensor:
    x, sign = promote_operands(x, sign if isinstance(sign, Tensor) else float(sign))
    return x.abs() * torch.where(get_sign_bit(sign), -1.0, 1.0).to(torch.result_type(x, 1.0))


@decomposes(aten.atan2.default)
def compute_arctangent(y: Tensor, x: Tensor) -> Tensor:
    """The exporter gives the wrong quadrant on the axes, where a spectrum's first bin lies."""
    angle = torch.atan(y.abs() / x.abs())
    angle = torch.where(y.abs() == x.abs(), math.pi / 4, angle).masked_fill((y == 0) & (x == 0), 0)
    angle = torch.where(get_sign_bit(x), math.pi - angle, angle)
    return copy_sign(angle, y)


@decomposes_each(aten.fmax.default, aten.fmin.default)
def select_ignoring_nan(op: Any, x: Tensor, y: Tensor) -> Tensor:
    is_preferred = x > y if op is aten.fmax.default else x < y
    return torch.where(is_preferred | (y != y), x, y)


@decomposes(aten.rrelu.default)
def apply_mean_slope(x: Tensor, lower: float, upper: float, training: bool, generator: Any) -> Any:
    return NotImplemented if training else aten.leaky_relu(x, (lower + upper) / 2)


@decomposes(aten.clamp.default)
def clamp_with_float_bounds(x: Tensor, low: float | None, high: float | None) -> Any:
    """ONNX's default bounds are finite, and the exporter rejects one integer and one float."""
    if not all(isinstance(bound, int | float | None) for bound in (low, high)):
        return NotImplemented
    if is_integral(x, low or 0, high or 0):
        return NotImplemented
    bounds = (-math.inf if low is None else float(low), math.inf if high is None else float(high))
    return call_without_decomposition(aten.clamp.default, x.to(torch.result_type(x, 1.0)), *bounds)


@decomposes_each(aten.clamp_min.default, aten.clamp_max.default)
def clamp_one_side(op: Any, x: Tensor, bound: float) -> Tensor:
    return x.clamp(min=bound) if op is aten.clamp_min.default else x.clamp(max=bound)


# Integers and Booleans, for which ONNX or ONNX Runtime lacks these ops


@decomposes_each(aten.maximum.default, aten.minimum.default, aten.bitwise_right_shift.Tensor)
def widen_narrow_integers(op: Any, x: Tensor, y: Tensor) -> Any:
    dtype = torch.result_type(x, y)
    if dtype not in (torch.int8, torch.uint8, torch.int16):
        return NotImplemented
    return op(x.int(), y.int()).to(dtype)


@decomposes(aten.rsub.Scalar)
def subtract_integers_from_float(x: Tensor, minuend: float, alpha: float) -> Any:
    if not is_integral(x) or is_integral(minuend):
        return NotImplemented
    return torch.rsub(x.to(torch.result_type(x, minuend)), minuend, alpha=alpha)


@decomposes(aten.round.default, aten.floor.default, aten.ceil.default, aten.trunc.default)
def round_integers(x: Tensor) -> Any:
    return x.clone() if is_integral(x) else NotImplemented


@decomposes(aten.relu.default)
def rectify_integers(x: Tensor) -> Any:
    return x.clamp(min=0) if is_integral(x) else NotImplemented


@decomposes_each(aten.isnan.default, aten.isfinite.default)
def classify_integers(op: Any, x: Tensor) -> Any:
    return op(x.float()) if is_integral(x) else NotImplemented


@decomposes(aten.pow.Tensor_Tensor)
def raise_integers(x: Tensor, exponent: Tensor) -> Any:
    if is_integral(x) and exponent.is_floating_point():
        return x.to(exponent.dtype) ** exponent
    return NotImplemented


@decomposes(aten.where.self)
def select_booleans(condition: Tensor, x: Tensor, y: Tensor) -> Any:
    if x.dtype == y.dtype == torch.bool:
        return (condition & x) | (~condition & y)
    return NotImplemented


@decomposes(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def fill_booleans(x: Tensor, mask: Tensor, value: Tensor | float) -> Any:
    if x.dtype != torch.bool:
        return NotImplemented
    if isinstance(value, Tensor):
        return select_booleans(mask, value != 0, x)
    return x | mask if value else x & ~mask
