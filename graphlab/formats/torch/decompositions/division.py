"""Remainders and rounded quotients. The exporter's floor(x / y) is inexact: 1 // 0.1 is 9."""

import math
from typing import Any

import torch
from torch import Tensor

from graphlab.formats.torch.decompositions.table import (
    aten,
    decomposes,
    is_integral,
    promote_operands,
)


@decomposes(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def compute_remainder(x: Tensor | float, y: Tensor | float) -> Any:
    """The result has the sign of `y`, and that of the exact `fmod` has the sign of `x`."""
    if is_integral(x, y) or _has_exact_float_quotient(x, y):
        return NotImplemented
    dividend, divisor = promote_operands(x, y)
    remainder = torch.fmod(dividend, divisor)
    return torch.where(_has_opposite_sign(remainder, divisor), remainder + divisor, remainder)


@decomposes(aten.floor_divide.default, aten.floor_divide.Scalar)
def divide_with_floor(x: Tensor | float, y: Tensor | float) -> Any:
    if not isinstance(x, Tensor):
        return torch.floor_divide(*promote_operands(x, y))
    if is_integral(x, y):
        return NotImplemented
    if _has_exact_float_quotient(x, y):
        return torch.floor(x / y)
    dividend, divisor = promote_operands(x, y)
    remainder = torch.fmod(dividend, divisor)
    correction = _has_opposite_sign(remainder, divisor).to(dividend.dtype)
    quotient = (dividend - remainder) / divisor - correction
    return torch.where(divisor == 0, dividend / divisor, quotient.round())


@decomposes(aten.div.Tensor_mode)
def divide_with_rounding(x: Tensor, y: Tensor | float, *, rounding_mode: str | None) -> Any:
    """The exporter divides integers in float32, which is inexact beyond 2 ** 24."""
    if rounding_mode == "floor":
        return torch.floor_divide(x, y)
    if rounding_mode == "trunc" and is_integral(x, y):
        return torch.floor_divide(x - torch.fmod(x, y), y)
    return NotImplemented


def _has_exact_float_quotient(x: Tensor | float, y: Tensor | float) -> bool:
    """Whether `x` is a float and `y` is a power of two."""
    is_power_of_two = isinstance(y, int | float) and abs(math.frexp(y)[0]) == 0.5
    return is_power_of_two and not is_integral(x)


def _has_opposite_sign(remainder: Tensor, divisor: Tensor) -> Tensor:
    return ((remainder < 0) != (divisor < 0)) & (remainder != 0)
