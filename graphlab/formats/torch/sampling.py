"""Sample a tensor along one axis at fractional coordinates. Its edge repeats beyond the ends."""

import torch
from torch import Tensor

_CUBIC_SLOPE = -0.75


def sample_floor(x: Tensor, axis: int, coordinates: Tensor) -> Tensor:
    return x.index_select(axis, coordinates.long().clamp(0, x.shape[axis] - 1))


def _compute_fractions(x: Tensor, axis: int, coordinates: Tensor) -> Tensor:
    """The distance of each coordinate from the pixel before it, shaped to broadcast with `x`."""
    trailing_dims = [1] * (x.dim() - 1 - axis)
    return (coordinates - coordinates.floor()).to(x.dtype).reshape(-1, *trailing_dims)


def sample_linear(x: Tensor, axis: int, coordinates: Tensor) -> Tensor:
    coordinates = coordinates.clamp(min=0)
    fractions = _compute_fractions(x, axis, coordinates)
    lower = sample_floor(x, axis, coordinates)
    upper = sample_floor(x, axis, coordinates.floor() + 1)
    return lower * (1 - fractions) + upper * fractions


def sample_cubic(x: Tensor, axis: int, coordinates: Tensor) -> Tensor:
    fractions = _compute_fractions(x, axis, coordinates)
    terms = []
    for offset in (-1, 0, 1, 2):
        weight = apply_cubic_filter((fractions - offset).abs(), _CUBIC_SLOPE)
        terms.append(weight * sample_floor(x, axis, coordinates.floor() + offset))
    return sum(terms[1:], terms[0])


def apply_cubic_filter(distance: Tensor, slope: float) -> Tensor:
    """Keys' cubic convolution kernel, which has `slope` at a distance of 1."""
    inner = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    outer = (((distance - 5) * distance + 8) * distance - 4) * slope
    return torch.where(distance < 1, inner, outer).masked_fill(distance >= 2, 0)
