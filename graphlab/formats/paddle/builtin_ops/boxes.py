"""The ops of detectors that generate, decode and pool boxes. A box is (x1, y1, x2, y2)."""

import math
from typing import Any

import torch
from torch import Tensor

from graphlab.errors import import_optional_dependency
from graphlab.formats.paddle.registry import register_builtin_op, require_attribute

_ASPECT_RATIO_TOLERANCE = 1e-6
_YOLO_SPLIT = [2, 2, 1]
"""An anchor's center, size and confidence, which its class scores follow."""


def import_torchvision_ops() -> Any:
    """Its ops export as ONNX's NonMaxSuppression, RoiAlign and DeformConv."""
    return import_optional_dependency("torchvision", extra="paddle").ops


def _make_pixel_grid(x: Tensor) -> Tensor:
    """[height, width, 2]: the column and the row of each pixel of the image `x`."""
    rows, columns = (torch.arange(size, dtype=x.dtype, device=x.device) for size in x.shape[2:])
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)


def _get_width_and_height(x: Tensor) -> Tensor:
    return torch.stack([x.new_full([], x.shape[3]), x.new_full([], x.shape[2])])


def _convert_to_corners(centers: Tensor, sizes: Tensor) -> Tensor:
    return torch.cat([centers - sizes / 2, centers + sizes / 2], -1)


@register_builtin_op
def yolo_box(
    x: Tensor,
    image_sizes: Tensor,
    *,
    anchors: list[int],
    class_num: int,
    conf_thresh: float,
    downsample_ratio: int,
    clip_bbox: bool,
    scale_x_y: float,
    iou_aware: bool,
    iou_aware_factor: float,
) -> tuple[Tensor, Tensor]:
    """A box whose confidence is below `conf_thresh` is all zeros, and so are its scores."""
    anchor_count = len(anchors) // 2
    predictions = x[:, anchor_count:] if iou_aware else x
    predictions = predictions.unflatten(1, (anchor_count, -1)).movedim(2, -1)
    offsets, log_sizes, confidence, class_logits = predictions.split([*_YOLO_SPLIT, class_num], -1)
    confidence = confidence.sigmoid()
    if iou_aware:
        iou = x[:, :anchor_count].unsqueeze(-1).sigmoid()
        confidence = confidence ** (1 - iou_aware_factor) * iou**iou_aware_factor

    image_size = image_sizes.flip(-1).to(x.dtype).reshape(-1, 1, 1, 1, 2)
    grid_size = _get_width_and_height(x)
    offsets = offsets.sigmoid() * scale_x_y - 0.5 * (scale_x_y - 1)
    centers = (_make_pixel_grid(x) + offsets) * image_size / grid_size
    anchor_sizes = x.new_tensor(anchors).reshape(-1, 1, 1, 2)
    sizes = log_sizes.exp() * anchor_sizes * image_size / (grid_size * downsample_ratio)
    boxes = _convert_to_corners(centers, sizes)
    if clip_bbox:
        boxes = torch.cat([boxes[..., :2].clamp(min=0), boxes[..., 2:].minimum(image_size - 1)], -1)
    is_rejected = confidence < conf_thresh
    scores = (confidence * class_logits.sigmoid()).masked_fill(is_rejected, 0)
    return boxes.masked_fill(is_rejected, 0).flatten(1, 3), scores.flatten(1, 3)


@register_builtin_op
def box_coder(
    priors: Tensor,
    prior_variances: Tensor | None,
    targets: Tensor,
    *,
    code_type: str,
    box_normalized: bool,
    axis: int,
    variance: list[float],
) -> Tensor:
    """Boxes that are not normalized include their last pixel."""
    require_attribute("code_type", code_type, "encode_center_size", "decode_center_size")
    last_pixel = 0 if box_normalized else 1
    variances = prior_variances
    if variances is None:
        variances = priors.new_tensor([variance or [1.0] * 4])
    if code_type == "decode_center_size" and axis == 1:
        priors, variances = priors.unsqueeze(1), variances.unsqueeze(1)
    prior_sizes = priors[..., 2:] - priors[..., :2] + last_pixel
    prior_centers = priors[..., :2] + prior_sizes / 2

    if code_type == "encode_center_size":
        starts, ends = targets.unsqueeze(1).split(2, -1)
        offsets = ((starts + ends) / 2 - prior_centers) / prior_sizes
        log_sizes = ((ends - starts + last_pixel) / prior_sizes).abs().log()
        return torch.cat([offsets, log_sizes], -1) / variances
    offsets, log_sizes = (targets * variances).split(2, -1)
    centers = offsets * prior_sizes + prior_centers
    sizes = log_sizes.exp() * prior_sizes
    return torch.cat([centers - sizes / 2, centers + sizes / 2 - last_pixel], -1)


@register_builtin_op
def prior_box(
    features: Tensor,
    image: Tensor,
    *,
    min_sizes: list[float],
    max_sizes: list[float],
    aspect_ratios: list[float],
    variances: list[float],
    flip: bool,
    clip: bool,
    step_w: float,
    step_h: float,
    offset: float,
    min_max_aspect_ratios_order: bool,
) -> tuple[Tensor, Tensor]:
    """SSD's default boxes, as [height, width, boxes for each pixel, 4], and their variances."""
    ratios = _expand_aspect_ratios(aspect_ratios, flip)
    sizes = []
    for index, size in enumerate(min_sizes):
        group = [(size * math.sqrt(ratio), size / math.sqrt(ratio)) for ratio in ratios]
        if max_sizes:
            side = math.sqrt(size * max_sizes[index])
            group.insert(1 if min_max_aspect_ratios_order else len(group), (side, side))
        sizes += group
    image_size = _get_width_and_height(image)
    if step_w and step_h:
        step = features.new_tensor([step_w, step_h])
    else:
        step = image_size / _get_width_and_height(features)
    centers = (_make_pixel_grid(features).unsqueeze(2) + offset) * step
    boxes = _convert_to_corners(centers / image_size, features.new_tensor(sizes) / image_size)
    if clip:
        boxes = boxes.clamp(0, 1)
    return boxes, features.new_tensor(variances).expand_as(boxes)


def _expand_aspect_ratios(aspect_ratios: list[float], flip: bool) -> list[float]:
    """The distinct ratios, 1 first. With `flip`, each is followed by its reciprocal."""
    ratios = [1.0]
    for ratio in aspect_ratios:
        if all(abs(ratio - other) >= _ASPECT_RATIO_TOLERANCE for other in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    return ratios


@register_builtin_op
def roi_align(
    x: Tensor,
    boxes: Tensor,
    box_counts: Tensor,
    *,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """`box_counts` has the number of boxes of each image."""
    box_indices = torch.arange(boxes.shape[0], device=x.device).unsqueeze(1)
    image_indices = (box_indices >= box_counts.cumsum(0)).sum(1, keepdim=True)
    regions = torch.cat([image_indices.to(boxes.dtype), boxes], 1)
    output_size = (pooled_height, pooled_width)
    return import_torchvision_ops().roi_align(
        x, regions, output_size, spatial_scale, max(sampling_ratio, 0), aligned
    )


@register_builtin_op
def deformable_conv(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    *,
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
    deformable_groups: int,
    groups: int,
    im2col_step: int,
) -> Tensor:
    """Both numbers of groups follow from the shapes."""
    return import_torchvision_ops().deform_conv2d(
        x, offset, weight, None, strides, paddings, dilations, mask
    )
