"""The tails of the normal distribution, where the exporter's 1 - erf(x) rounds to zero."""

import math

import torch
from torch import Tensor

from graphlab.formats.torch.decompositions.table import aten, decomposes

_TAIL_START = 1.5
_FRACTION_DEPTH = 20
"""From `_TAIL_START` on, the continued fraction then has the precision of float32."""


@decomposes(aten.special_erfcx.default)
def compute_scaled_erfc(x: Tensor) -> Tensor:
    """exp(x ** 2) * erfc(x)"""
    x = x.to(torch.result_type(x, 1.0))
    return torch.where(x < _TAIL_START, torch.exp(x * x) * torch.erfc(x), _compute_erfcx_tail(x))


@decomposes(aten.special_log_ndtr.default)
def compute_log_normal_cdf(x: Tensor) -> Tensor:
    """log(erfc(z) / 2), for z = -x / sqrt(2)"""
    z = x * -math.sqrt(0.5)
    tail = torch.log(_compute_erfcx_tail(z) / 2) - z * z
    return torch.where(z < _TAIL_START, torch.log(torch.erfc(z) / 2), tail)


def _compute_erfcx_tail(x: Tensor) -> Tensor:
    """Laplace's continued fraction: sqrt(pi) erfcx(x) = 1 / (x + (1/2) / (x + (2/2) / ...))"""
    denominator = x
    for depth in range(_FRACTION_DEPTH, 0, -1):
        denominator = x + (depth / 2) / denominator
    return 1 / (math.sqrt(math.pi) * denominator)
