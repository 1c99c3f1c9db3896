"""Interpolation, and patches of an unbatched image."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphlab.formats.torch.decompositions.size_arithmetic import is_exact_in_float32
from graphlab.formats.torch.decompositions.table import (
    aten,
    decomposes,
    decomposes_each,
    is_static,
    multiply_along_axis,
)
from graphlab.formats.torch.sampling import (
    apply_cubic_filter,
    sample_cubic,
    sample_floor,
    sample_linear,
)

_ANTIALIASING_CUBIC_SLOPE = -0.5
_SAMPLERS = {
    aten.upsample_nearest1d.vec: sample_floor,
    aten.upsample_nearest2d.vec: sample_floor,
    aten.upsample_nearest3d.vec: sample_floor,
    aten.upsample_linear1d.vec: sample_linear,
    aten.upsample_bilinear2d.vec: sample_linear,
    aten.upsample_trilinear3d.vec: sample_linear,
    aten.upsample_bicubic2d.vec: sample_cubic,
}
_MAX_SMALL_IMAGE_EXTENT = 128
"""Up to this height plus width of its output, PyTorch's nearest resizing has another kernel."""


def _apply_triangle_filter(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


_FILTERS: dict[Any, Callable[[Tensor], Tensor]] = {
    aten._upsample_bilinear2d_aa.default: _apply_triangle_filter,
    aten._upsample_bicubic2d_aa.default: functools.partial(
        apply_cubic_filter, slope=_ANTIALIASING_CUBIC_SLOPE
    ),
}


@decomposes_each(*_FILTERS)
def resize_with_antialiasing(
    op: Any, x: Tensor, output_size: Sequence[int], align_corners: bool, *factors: float | None
) -> Any:
    """The exporter ignores `factors`, and ONNX's Resize aligns corners differently."""
    if not align_corners and not any(factors):
        return NotImplemented
    for axis, new_size, factor in zip((-2, -1), output_size, factors, strict=True):
        size = x.shape[axis]
        if is_static(size, new_size) and size == new_size:
            continue
        step = _compute_source_step(size, new_size, align_corners, factor)
        centers = (torch.arange(new_size) + 0.5) * step
        distance = (torch.arange(size)[:, None] + 0.5 - centers).abs()
        weights = _FILTERS[op](distance / step.clamp(min=1))
        x = multiply_along_axis(x, (weights / weights.sum(0)).to(x.dtype), axis)
    return x


def _compute_source_step(
    size: int, new_size: int, align_corners: bool, factor: float | None
) -> Tensor:
    """The distance in the input between two neighbouring elements of the output."""
    if align_corners:
        interval_count = torch.scalar_tensor(new_size - 1)
        return torch.where(interval_count > 0, torch.scalar_tensor(size - 1) / interval_count, 0)
    if factor:
        return torch.scalar_tensor(1 / factor)
    return torch.scalar_tensor(size) / torch.scalar_tensor(new_size)


@decomposes_each(*_SAMPLERS)
def resize_by_sampling(op: Any, x: Tensor, output_size: list[int] | None, *options: Any) -> Any:
    """Resize axis by axis, at the few sizes and factors where ONNX's Resize would differ."""
    sample_axis = _SAMPLERS[op]
    is_nearest = sample_axis is sample_floor
    sizes = x.shape[2:]
    factors: list[Any] = options[-1] or [None] * len(sizes)
    pairs = zip(sizes, output_size or factors, strict=True)
    if not any(_differs_in_onnx(is_nearest, size, target) for size, target in pairs):
        return NotImplemented
    new_sizes = output_size or [torch.sym_int(n * f) for n, f in zip(sizes, factors, strict=True)]
    aligns_corners = not is_nearest and options[0]
    if aligns_corners:
        return op(x, new_sizes, True, None)  # the factors only give the sizes
    for index, (size, new_size) in enumerate(zip(sizes, new_sizes, strict=True)):
        step = _compute_source_step(size, new_size, False, factors[index])
        # Some of PyTorch's kernels ignore the factor of an axis whose size stays or doubles.
        growth = torch.scalar_tensor(new_size) / torch.scalar_tensor(size)
        if sample_axis is sample_linear:
            step = torch.where(growth == 1, 1, step)
        elif op is aten.upsample_nearest2d.vec:
            is_small = torch.scalar_tensor(sum(new_sizes)) <= _MAX_SMALL_IMAGE_EXTENT
            step = torch.where(is_small & ((growth == 1) | (growth == 2)), 1 / growth, step)
        positions = torch.arange(new_size)
        coordinates = positions * step if is_nearest else (positions + 0.5) * step - 0.5
        x = sample_axis(x, 2 + index, coordinates)
    return x


def _differs_in_onnx(is_nearest: bool, size: int, target: float) -> bool:
    """`target` is the axis's new size if it is an integer, and its scale factor if a float."""
    is_factor = isinstance(target, float)
    if not is_static(size) or not isinstance(target, int | float):
        # With these factors, an axis of two or more elements may keep or double its size.
        may_take_shortcut = is_factor and (1 < target < 1.5 or (is_nearest and 2 < target < 2.5))
        return may_take_shortcut or (is_factor and not is_exact_in_float32(target))
    new_size = int(size * target) if is_factor else target
    scale = np.float32(target if is_factor else new_size / size)
    if is_factor:
        is_rounded_differently = int(size * scale) != new_size
        if is_rounded_differently or (new_size in (size, 2 * size) and new_size != size * target):
            return True
    if not is_nearest:
        return False
    positions = np.arange(new_size, dtype=np.float32)
    step = np.float32(1 / target if is_factor else size / new_size)
    return bool((np.floor(positions / scale) != np.floor(positions * step)).any())


@decomposes(
    aten._upsample_nearest_exact1d.vec,
    aten._upsample_nearest_exact2d.vec,
    aten._upsample_nearest_exact3d.vec,
)
def resize_to_nearest_center(
    x: Tensor, output_size: list[int] | None, factors: list[float] | None
) -> Tensor:
    """PyTorch's decomposition rounds a coordinate between two pixels otherwise than its kernel."""
    for index, size in enumerate(x.shape[2:]):
        factor: Any = factors[index] if factors else None
        new_size = output_size[index] if output_size else torch.sym_int(size * factor)
        step = _compute_source_step(size, new_size, False, factor)
        x = sample_floor(x, 2 + index, (torch.arange(new_size) + 0.5) * step)
    return x


@decomposes(aten.im2col.default)
def unfold_unbatched_image(x: Tensor, *options: Any) -> Any:
    return aten.im2col(x[None], *options)[0] if x.dim() == 3 else NotImplemented


@decomposes(aten.col2im.default)
def fold_unbatched_image(x: Tensor, *options: Any) -> Any:
    return aten.col2im(x[None], *options)[0] if x.dim() == 2 else NotImplemented
