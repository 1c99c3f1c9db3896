"""The ops that resize or resample an image."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from graphlab.formats.paddle.builtin_ops.attributes import accept_data_format
from graphlab.formats.paddle.registry import BUILTIN_OPS, register_builtin_op, require_attribute
from graphlab.formats.torch import expressions
from graphlab.formats.torch.sampling import sample_cubic, sample_floor, sample_linear

_HALF_PIXEL_MODE = 0
"""The `align_mode` that PyTorch has. With mode 1, pixel corners align and not their centers."""
_EXACT_FRACTIONS = (0.5, 0.25, 0.125)
_MAX_DOWNSAMPLING_FACTOR = 1024
_METHODS = ("nearest", "linear", "bilinear", "trilinear", "bicubic")


@accept_data_format
def _interpolate_image(
    x: Tensor,
    out_size: list[int] | None,
    size_list: list[int] | None,
    factors: list[float] | None,
    *,
    out_d: int,
    out_h: int,
    out_w: int,
    scale: list[float],
    interp_method: str,
    align_corners: bool,
    align_mode: int,
) -> Tensor:
    """A size input takes precedence over a factor, and an input over an attribute."""
    require_attribute("interp_method", interp_method, *_METHODS)
    input_sizes = x.shape[2:]
    sizes: Any = size_list or out_size
    factors = None if sizes else _expand_factors(factors or scale, len(input_sizes))
    if factors:
        sizes = list(map(_scale_size, input_sizes, factors, strict=True))
    elif not sizes:
        sizes = [out_d, out_h, out_w][-len(input_sizes) :]

    # One aten op becomes one Resize in ONNX, which every target has.
    if interp_method == "nearest":
        is_half_pixel = False
        has_torch_convention = not align_corners
    else:
        uses_pixel_centers = align_mode == _HALF_PIXEL_MODE or interp_method == "bicubic"
        is_half_pixel = uses_pixel_centers and not align_corners
        has_torch_convention = is_half_pixel or align_corners
    # Paddle's 2-D kernels map an output of one pixel to the start of the axis, not to its center.
    collapsed_axes = _find_collapsible_axes(x, sizes) if is_half_pixel and x.dim() == 4 else []
    if interp_method == "bicubic" and collapsed_axes:
        has_torch_convention = False
    if has_torch_convention and not _is_special_case(x, sizes, factors):
        for axis in collapsed_axes:
            is_single_pixel = torch.full([], sizes[axis - 2], device=x.device) == 1
            x = torch.where(is_single_pixel, x.narrow(axis, 0, 1), x)
        align_option = None if interp_method == "nearest" else align_corners
        if factors:
            return F.interpolate(x, None, factors, interp_method, align_option)
        return F.interpolate(x, sizes, None, interp_method, align_option)

    all_coordinates = _compute_coordinates(x, sizes, factors, align_corners, is_half_pixel)
    for axis, coordinates in enumerate(all_coordinates, start=2):
        if interp_method == "nearest":
            x = sample_floor(x, axis, coordinates + 0.5 if align_corners else coordinates)
        elif interp_method == "bicubic":
            x = sample_cubic(x, axis, coordinates)
        else:
            x = sample_linear(x, axis, coordinates)
    return x


def _expand_factors(factors: list[float], axis_count: int) -> list[float]:
    """One factor applies to every axis."""
    return factors * axis_count if len(factors) == 1 else factors[:axis_count]


def _scale_size(size: Any, factor: Any) -> Any:
    return size * int(factor) if factor == int(factor) else torch.sym_int(size * factor)


def _find_collapsible_axes(x: Tensor, sizes: list[Any]) -> list[int]:
    """The axes that may go from several pixels to one, at these or any other dynamic sizes."""
    return [axis for axis, size in enumerate(sizes, start=2) if _may_collapse(x.shape[axis], size)]


def _may_collapse(input_size: Any, size: Any) -> bool:
    """Export's own reasoning cannot tell, as it takes each dynamic size to be at least 2."""
    if isinstance(size, int):
        return size == 1
    formulas = [str(input_size), str(size)]
    symbols = {symbol for formula in formulas for symbol in expressions.find_symbols(formula)}
    if len(symbols) != 1:
        return True
    for symbol_value in range(1, _MAX_DOWNSAMPLING_FACTOR):
        values = dict.fromkeys(symbols, symbol_value)
        try:
            old, new = (expressions.evaluate_expression(formula, values) for formula in formulas)
        except expressions.EXPRESSION_ERRORS:
            return True
        if new > 1 or (new == 1 and old > 1):  # sizes grow with their symbol
            return new == 1
    return True


def _is_special_case(x: Tensor, sizes: list[Any], factors: list[float] | None) -> bool:
    """Whether PyTorch may take a shortcut at these sizes that Paddle does not."""
    for input_size, size, factor in zip(x.shape[2:], sizes, factors or (), strict=False):
        if factor == int(factor) or factor in _EXACT_FRACTIONS:
            continue
        # PyTorch ignores the factor of an axis whose size stays or doubles.
        if not isinstance(size, int) or size in (1, input_size, 2 * input_size):
            return True
    return False


def _compute_coordinates(
    x: Tensor,
    sizes: list[Any],
    factors: list[float] | None,
    align_corners: bool,
    is_half_pixel: bool,
) -> list[Tensor]:
    """For each spatial axis, the input coordinate of each output pixel, in float32 as in Paddle.

    The sizes are compared as tensors, so that a converted model is right for each of them.
    """

    def to_tensor(number: Any) -> Tensor:
        return torch.full([], number, dtype=torch.float32, device=x.device)

    size_pairs = [
        (to_tensor(input_size), to_tensor(size))
        for input_size, size in zip(x.shape[2:], sizes, strict=True)
    ]
    # If no size changes, Paddle copies the input, whatever the factors.
    is_copy = sum((input_size - size).abs() for input_size, size in size_pairs) == 0
    all_coordinates = []
    for index, (input_size, size) in enumerate(size_pairs):
        if align_corners:
            step = (input_size - 1) / (size - 1).clamp(min=1)
        else:
            step = to_tensor(1 / factors[index]) if factors else input_size / size
        if len(sizes) == 2:  # only Paddle's 2-D kernel maps a single pixel to the first one
            step = step * (size > 1)
        positions = torch.arange(sizes[index], dtype=torch.float32, device=x.device)
        coordinates = (positions + 0.5) * step - 0.5 if is_half_pixel else positions * step
        all_coordinates.append(torch.where(torch.as_tensor(is_copy), positions, coordinates))
    return all_coordinates


BUILTIN_OPS.update({f"{method}_interp": _interpolate_image for method in _METHODS})


@register_builtin_op
def grid_sample(
    x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: bool
) -> Tensor:
    require_attribute("mode", mode, "bilinear", "nearest")
    return F.grid_sample(x, grid, mode, padding_mode, align_corners)


@register_builtin_op
def affine_grid(theta: Tensor, output_shape: list[int], *, align_corners: bool) -> Tensor:
    """Each pixel's coordinates (x, y, 1), from -1 to 1, times the transposed `theta`."""
    axis_coordinates = []
    for size in output_shape[2:]:
        positions = torch.arange(size, dtype=theta.dtype, device=theta.device)
        if align_corners:
            axis_coordinates.append(2 * positions / (size - 1) - 1)
        else:
            axis_coordinates.append((2 * positions + 1) / size - 1)
    grids = torch.meshgrid(*axis_coordinates, indexing="ij")
    points = torch.stack([*reversed(grids), torch.ones_like(grids[0])], -1)
    return (points.flatten(0, -2) @ theta.mT).unflatten(1, output_shape[2:])
