"""Convolution and pooling."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from graphlab.formats.paddle.builtin_ops.attributes import (
    Pads,
    accept_data_format,
    apply_pads,
    is_static_value,
    pair_pads,
)
from graphlab.formats.paddle.registry import BUILTIN_OPS, register_builtin_op, require_attribute

_MIN_LARGE_KERNEL_SIZE = 5
# PyTorch's functions, by the rank of their input.
_CONVOLUTIONS = {4: F.conv2d, 5: F.conv3d}
_TRANSPOSED_CONVOLUTIONS = {4: F.conv_transpose2d, 5: F.conv_transpose3d}
_MAX_POOLS: dict[int, Callable[..., Tensor]] = {4: F.max_pool2d, 5: F.max_pool3d}
_AVERAGE_POOLS = {4: F.avg_pool2d, 5: F.avg_pool3d}


def _resolve_pads(
    x: Tensor, kernel: list[int], strides: list[int], paddings: list[int], algorithm: str
) -> Pads:
    require_attribute("padding_algorithm", algorithm, "EXPLICIT", "SAME", "VALID")
    if algorithm == "SAME":
        totals = list(map(_compute_total_padding, x.shape[2:], kernel, strides, strict=True))
        return [(total // 2, total - total // 2) for total in totals]  # an odd pixel goes last
    if algorithm == "VALID":
        return [(0, 0)] * len(kernel)
    if len(paddings) == len(kernel):
        return [(amount, amount) for amount in paddings]
    return pair_pads(paddings)


def _compute_total_padding(size: Any, kernel_size: int, stride: int) -> Any:
    """The SAME padding of both sides of one axis."""
    total = kernel_size - 1
    if stride != 1:
        total = torch.sym_max(total - (size - 1) % stride, 0)
    return total


def _pad_overhanging_windows(
    x: Tensor,
    kernel: list[int],
    strides: list[int],
    dilations: list[int],
    pads: Pads,
    pads_dynamic_axes: bool = False,
) -> Pads:
    """Paddle's division truncates, so a window that exceeds the input by under a stride counts.

    A dynamic axis is not padded by default, as few targets have a dynamic Pad. ONNX Runtime pools
    such a window as Paddle does, and rejects it in a convolution.
    """
    extended_pads = []
    for index, (before, after) in enumerate(pads):
        kernel_extent = (kernel[index] - 1) * dilations[index] + 1
        overhang = kernel_extent - (before + x.shape[2 + index] + after)
        if isinstance(overhang, int) and 0 < overhang < strides[index]:
            after += overhang
        elif pads_dynamic_axes and not isinstance(overhang, int):
            after += torch.sym_min(torch.sym_max(overhang, 0), strides[index] - 1)
        extended_pads.append((before, after))
    return extended_pads


def _resolve_dilations(dilations: list[int], padding_algorithm: str) -> list[int]:
    """Paddle silently ignores the dilations with SAME padding."""
    return [1] * len(dilations) if padding_algorithm == "SAME" else dilations


def _find_symmetric_padding(pads: Pads) -> list[int] | None:
    """The amount for each axis, if PyTorch's own `padding` argument can express `pads`."""
    for before, after in pads:
        if not (isinstance(before, int) and isinstance(after, int) and before == after):
            return None
    return [before for before, _ in pads]


def _convolve_by_rows(padded: Tensor, weight: Tensor) -> Tensor:
    """Each kernel row is a filter of its own, and their shifted results are added.

    PyTorch adds all the taps of 16 channels to one running sum, whose error grows with its length.
    """
    kernel_height = weight.shape[2]
    row_filters = weight.movedim(2, 0).flatten(0, 1).unsqueeze(2)
    row_results = F.conv2d(padded, row_filters).chunk(kernel_height, 1)
    height = padded.shape[2] - kernel_height + 1
    output = row_results[0].narrow(2, 0, height).clone()
    for row in range(1, kernel_height):
        output += row_results[row].narrow(2, row, height)
    return output


@register_builtin_op
@accept_data_format
def conv2d(
    x: Tensor,
    weight: Tensor,
    *,
    strides: list[int],
    paddings: list[int],
    padding_algorithm: str,
    dilations: list[int],
    groups: int,
) -> Tensor:
    kernel = list(weight.shape[2:])
    dilations = _resolve_dilations(dilations, padding_algorithm)
    pads = _resolve_pads(x, kernel, strides, paddings, padding_algorithm)
    pads = _pad_overhanging_windows(x, kernel, strides, dilations, pads)
    has_large_kernel = len(kernel) == 2 and min(kernel) >= _MIN_LARGE_KERNEL_SIZE
    is_dense = groups == 1 and strides == dilations == [1, 1]
    if has_large_kernel and is_dense and not torch.compiler.is_exporting():
        return _convolve_by_rows(apply_pads(x, pads), weight)
    padding = _find_symmetric_padding(pads)
    convolve = _CONVOLUTIONS[x.dim()]
    # The ONNX exporter gives a 3-D convolution without a bias one of the wrong shape.
    bias = weight.new_zeros(weight.shape[0]) if len(kernel) == 3 else None
    if padding is not None:
        return convolve(x, weight, bias, strides, padding, dilations, groups)
    return convolve(apply_pads(x, pads), weight, bias, strides, 0, dilations, groups)


@register_builtin_op
@accept_data_format
def conv2d_transpose(
    x: Tensor,
    weight: Tensor,
    output_size: list[int] | None,
    *,
    strides: list[int],
    paddings: list[int],
    output_padding: list[int],
    padding_algorithm: str,
    dilations: list[int],
    groups: int,
) -> Tensor:
    """Here padding crops the output. `output_size` or `output_padding` extends its end again."""
    pads = _resolve_pads(x, list(weight.shape[2:]), strides, paddings, padding_algorithm)
    dilations = _resolve_dilations(dilations, padding_algorithm)
    padding = _find_symmetric_padding(pads)
    convolve = _TRANSPOSED_CONVOLUTIONS[x.dim()]
    if padding is not None and not output_size and not any(output_padding):
        return convolve(x, weight, None, strides, padding, 0, groups, dilations)
    uncropped = convolve(x, weight, None, strides, 0, 0, groups, dilations)
    output_pads = []
    for index, (before, after) in enumerate(pads):
        if output_size:
            end = output_size[index] + before - uncropped.shape[2 + index]
        else:
            end = (output_padding[index] if output_padding else 0) - after
        output_pads.append((-before, end))
    return apply_pads(uncropped, output_pads)


BUILTIN_OPS.update(
    conv3d=conv2d, depthwise_conv2d=conv2d, depthwise_conv2d_transpose=conv2d_transpose
)


@register_builtin_op
def conv3d_transpose(
    x: Tensor, weight: Tensor, *, output_size: list[int], **attributes: Any
) -> Tensor:
    """Here `output_size` is an attribute."""
    return conv2d_transpose(x, weight, output_size, **attributes)


@register_builtin_op
def unfold(
    x: Tensor,
    *,
    kernel_sizes: list[int],
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
) -> Tensor:
    top, left, bottom, right = paddings
    pads = [(top, bottom), (left, right)]
    # ONNX's result would be empty where a window exceeds a dynamic size.
    pads = _pad_overhanging_windows(
        x, kernel_sizes, strides, dilations, pads, pads_dynamic_axes=True
    )
    return F.unfold(apply_pads(x, pads), tuple(kernel_sizes), tuple(dilations), 0, tuple(strides))


@register_builtin_op
@accept_data_format
def pool2d(
    x: Tensor,
    kernel: list[int],
    *,
    strides: list[int],
    paddings: list[int],
    ceil_mode: bool,
    exclusive: bool,
    pooling_type: str,
    global_pooling: bool,
    adaptive: bool,
    padding_algorithm: str,
) -> Tensor:
    """With `adaptive`, `kernel` is the output size. An `exclusive` average omits the padding."""
    require_attribute("pooling_type", pooling_type, "max", "avg")
    is_max = pooling_type == "max"
    if global_pooling or adaptive:
        return _pool_adaptively(x, [1] * len(kernel) if global_pooling else kernel, is_max)
    pads = _resolve_pads(x, kernel, strides, paddings, padding_algorithm)
    if ceil_mode:  # rounding the output size up is the same as padding the end further
        pairs = zip(pads, strides, strict=True)
        pads = [(before, after + (stride - 1)) for (before, after), stride in pairs]
    pads = _pad_overhanging_windows(x, kernel, strides, [1] * len(kernel), pads)
    padding = _find_symmetric_padding(pads)
    if padding is not None and _can_torch_pad(padding, kernel):
        if is_max:
            return _MAX_POOLS[x.dim()](x, kernel, strides, padding)
        return _AVERAGE_POOLS[x.dim()](x, kernel, strides, padding, count_include_pad=not exclusive)
    if is_max:  # zeros would exceed negative values
        return _MAX_POOLS[x.dim()](apply_pads(x, pads, torch.finfo(x.dtype).min), kernel, strides)
    return _average_padded_windows(x, kernel, strides, pads, exclusive)


@register_builtin_op
def pool3d(x: Tensor, *, kernel_size: list[int], **attributes: Any) -> Tensor:
    """Here the kernel's size is an attribute."""
    return pool2d(x, kernel_size, **attributes)


def _can_torch_pad(padding: list[int], kernel: list[int]) -> bool:
    """PyTorch's pooling pads by at most half a kernel. In 3-D it checks the size before that."""
    if len(kernel) == 3:
        return not any(padding)
    return all(2 * amount <= size for amount, size in zip(padding, kernel, strict=True))


def _average_padded_windows(
    x: Tensor, kernel: list[int], strides: list[int], pads: Pads, exclusive: bool
) -> Tensor:
    """Divide each window's sum by the number of its elements that count."""
    # Where padding counts, Paddle counts as much of it at the end as there is at the start.
    counted_pads = [(before, before) for before, _ in pads]
    is_counted = apply_pads(torch.ones_like(x[:1, :1]), counted_pads, 0.0 if exclusive else 1.0)
    is_counted = apply_pads(is_counted, [(0, after - before) for before, after in pads])
    average_pool = _AVERAGE_POOLS[x.dim()]
    means = average_pool(apply_pads(x, pads), kernel, strides)
    return means / average_pool(is_counted, kernel, strides)


def _pool_adaptively(x: Tensor, output_sizes: list[int], is_max: bool) -> Tensor:
    spatial_axes = list(range(2, x.dim()))
    if all(is_static_value(size, 1) for size in output_sizes):
        return x.amax(spatial_axes, True) if is_max else x.mean(spatial_axes, True)
    size_pairs = list(zip(x.shape[2:], output_sizes, strict=True))
    if all(isinstance(size, int) and size % count == 0 for size, count in size_pairs):
        pool = _MAX_POOLS[x.dim()] if is_max else _AVERAGE_POOLS[x.dim()]
        return pool(x, [size // count for size, count in size_pairs])
    # ONNX has no pooling with uneven windows, so each axis is reduced under a mask.
    for axis, (size, count) in zip(spatial_axes, size_pairs, strict=True):
        positions = torch.arange(size, device=x.device).unsqueeze(1)
        windows = torch.arange(count, device=x.device)
        starts = windows * size // count
        ends = ((windows + 1) * size + (count - 1)) // count
        is_inside = (positions >= starts) & (positions < ends)
        rows = x.movedim(axis, -1)
        if is_max:
            pooled = torch.where(is_inside, rows.unsqueeze(-1), -torch.inf).amax(-2)
        else:
            pooled = rows @ is_inside.to(x.dtype) / (ends - starts).to(x.dtype)
        x = pooled.movedim(-1, axis)
    return x


@register_builtin_op
def max_pool2d_with_index(
    x: Tensor,
    *,
    kernel_size: list[int],
    global_pooling: bool,
    adaptive: bool,
    strides: list[int],
    paddings: list[int],
    ceil_mode: bool = False,
    dilations: list[int] | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Paddle exports adaptive max pooling as this op too. That form computes no indices here."""
    if global_pooling or adaptive:
        return _pool_adaptively(x, [1, 1] if global_pooling else kernel_size, is_max=True)
    require_attribute("ceil_mode", ceil_mode, False)
    values, indices = F.max_pool2d_with_indices(
        x, kernel_size, strides, paddings, dilations or [1, 1]
    )
    return values, indices.int()
