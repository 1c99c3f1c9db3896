"""Non-maximum suppression (NMS).

The candidates keep a fixed shape, [batch, classes, candidates], beside a mask of those that remain.
So only the last step has a size that depends on the data, and a dynamic batch exports.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from graphlab.errors import GraphlabError
from graphlab.formats.paddle.builtin_ops.boxes import import_torchvision_ops
from graphlab.formats.paddle.registry import register_builtin_op

_MIN_ADAPTIVE_THRESHOLD = 0.5
"""`nms_eta` lowers the IoU threshold only while it is above this."""
_MIN_THRESHOLD = 1e-9
"""Stands in for an IoU threshold of 0 as a divisor."""


class _Candidates(NamedTuple):
    """The best boxes of each image and class, by descending score."""

    boxes: Tensor
    scores: Tensor
    box_indices: Tensor
    """Into the boxes of all images."""
    is_valid: Tensor


def _compute_iou(first: Tensor, second: Tensor, normalized: bool) -> Tensor:
    """The intersection over the union. Boxes that are not normalized include their last pixel."""
    last_pixel = 0 if normalized else 1

    def compute_area(starts: Tensor, ends: Tensor) -> Tensor:
        width, height = (ends - starts + last_pixel).unbind(-1)
        return width * height

    first_starts, first_ends = first.split(2, -1)
    second_starts, second_ends = second.split(2, -1)
    intersection = compute_area(
        first_starts.maximum(second_starts), first_ends.minimum(second_ends)
    )
    union = -intersection
    for starts, ends in ((first_starts, first_ends), (second_starts, second_ends)):
        union = union + compute_area(starts, ends).masked_fill((ends < starts).any(-1), 0)
    is_disjoint = ((second_starts > first_ends) | (second_ends < first_starts)).any(-1)
    return (intersection / union).masked_fill(is_disjoint, 0)


def _collapse_inverted_boxes(boxes: Tensor) -> Tensor:
    """A box that ends before it starts has no area. ONNX would swap its corners instead."""
    starts, ends = boxes.split(2, -1)
    return torch.cat([starts, ends.maximum(starts)], -1)


def _export_suppression(boxes: Tensor, threshold: float) -> Tensor:
    """The indices of the remaining `boxes`, which are [count, 4] and sorted by their scores."""
    descending_scores = -torch.arange(boxes.shape[0], dtype=boxes.dtype)
    return import_torchvision_ops().nms(boxes, descending_scores, threshold)


@register_builtin_op
def nms(boxes: Tensor, *, threshold: float) -> Tensor:
    """The boxes are already sorted by their scores."""
    boxes = _collapse_inverted_boxes(boxes)
    if torch.compiler.is_exporting():
        return _export_suppression(boxes, threshold)
    is_kept = torch.ones(len(boxes), dtype=torch.bool, device=boxes.device)
    for index, box in enumerate(boxes):
        if is_kept[index]:
            is_kept[index + 1 :] &= ~(_compute_iou(box, boxes[index + 1 :], True) > threshold)
    return is_kept.nonzero().squeeze(1)


def _select_candidates(
    boxes: Tensor, scores: Tensor, score_threshold: float, top_k: int, background_label: int
) -> _Candidates:
    """`boxes` is [batch, boxes, 4] and `scores` is [batch, classes, boxes]."""
    if scores.dim() != 3 or boxes.shape[-1] != 4:
        raise GraphlabError(
            f"Its scores have {scores.dim()} axes and its boxes {boxes.shape[-1]} coordinates, not "
            "3 and 4. Supply that form with @gl.paddle_op."
        )
    batch_size, class_count, box_count = scores.shape
    scores, box_indices = scores.sort(-1, descending=True)
    if top_k >= 0:
        positions = torch.arange(torch.sym_min(top_k, box_count), device=scores.device)
        scores = scores.index_select(-1, positions)
        box_indices = box_indices.index_select(-1, positions)
    images = torch.arange(batch_size, device=scores.device).reshape(-1, 1, 1)
    labels = torch.arange(class_count, device=scores.device).unsqueeze(1)
    box_indices = box_indices + images * box_count
    is_valid = (scores > score_threshold) & (labels != background_label)
    return _Candidates(boxes.flatten(0, 1)[box_indices], scores, box_indices, is_valid)


def _suppress_greedily(
    candidates: _Candidates, threshold: float, eta: float, normalized: bool
) -> Tensor:
    """Paddle's own algorithm, for all images and classes at once. Returns the remaining mask."""
    is_kept = candidates.is_valid.clone()
    max_overlaps = torch.zeros_like(candidates.scores)
    thresholds = candidates.scores.new_full(is_kept.shape[:2], threshold)
    count = int(is_kept.sum(-1).max()) if is_kept.numel() else 0
    for index in range(count):
        is_kept[..., index] &= max_overlaps[..., index] <= thresholds
        rows = is_kept[..., index].nonzero(as_tuple=True)
        boxes = candidates.boxes[(*rows, slice(index, count))]
        overlaps = _compute_iou(boxes[:, 1:], boxes[:, :1], normalized)
        later_boxes = (*rows, slice(index + 1, count))
        max_overlaps[later_boxes] = max_overlaps[later_boxes].maximum(overlaps)
        if eta < 1:
            thresholds[is_kept[..., index] & (thresholds > _MIN_ADAPTIVE_THRESHOLD)] *= eta
    return is_kept


def _suppress_for_export(
    candidates: _Candidates, threshold: float, eta: float, normalized: bool
) -> Tensor:
    """ONNX's NMS op serves each class of each image, unless Paddle's result could differ."""
    if eta < 1 and threshold > _MIN_ADAPTIVE_THRESHOLD:
        return _suppress_in_loop(candidates, threshold, eta, normalized)
    # Paddle's IoU is negative or NaN for boxes without an area. Unnormalized boxes less than a
    # pixel apart are disjoint in Paddle alone, and their IoU is below 1 / (both widths + 1).
    starts, ends = candidates.boxes.split(2, -1)
    min_side = 0 if normalized else max(1 / max(threshold, _MIN_THRESHOLD) - 1, 0) / 2
    is_degenerate = (ends - starts <= min_side).any(-1) & candidates.is_valid
    needs_loop = is_degenerate.any(-1, keepdim=True)
    looped = candidates._replace(is_valid=candidates.is_valid & needs_loop)
    regular = candidates._replace(is_valid=candidates.is_valid & ~needs_loop)
    is_kept = _suppress_with_nms_op(regular, threshold, normalized)
    return is_kept | _suppress_in_loop(looped, threshold, 1.0, normalized)


def _suppress_in_loop(
    candidates: _Candidates, threshold: float, eta: float, normalized: bool
) -> Tensor:
    """`_suppress_greedily` as an exportable loop. Each iteration keeps one box of each class."""

    def has_pending_box(is_pending: Tensor, *_: Tensor) -> Tensor:
        return is_pending.any()

    def keep_best_boxes(
        is_pending: Tensor, is_kept: Tensor, max_overlaps: Tensor, thresholds: Tensor, boxes: Tensor
    ) -> tuple[Tensor, ...]:
        pending_flags = is_pending.long()
        is_best = is_pending & (pending_flags.cumsum(-1) == 1)
        best_indices = pending_flags.argmax(-1)[..., None, None].expand(-1, -1, 1, 4)
        overlaps = _compute_iou(boxes, boxes.gather(2, best_indices), normalized)
        max_overlaps = max_overlaps.maximum(overlaps)
        thresholds = torch.where(thresholds > _MIN_ADAPTIVE_THRESHOLD, thresholds * eta, thresholds)
        is_pending = is_pending & ~is_best & (max_overlaps <= thresholds)
        return is_pending, is_kept | is_best, max_overlaps, thresholds

    is_valid = candidates.is_valid
    max_overlaps = torch.zeros_like(candidates.scores)
    state = (is_valid, torch.zeros_like(is_valid), max_overlaps, max_overlaps + threshold)
    operands = (candidates.boxes,)
    return torch.ops.higher_order.while_loop(has_pending_box, keep_best_boxes, state, operands)[1]


def _suppress_with_nms_op(candidates: _Candidates, threshold: float, normalized: bool) -> Tensor:
    """One NMS op for each class. The boxes of each image are shifted away from the others'."""
    boxes = candidates.boxes
    if not normalized:
        boxes = boxes + boxes.new_tensor([0, 0, 1, 1])
    # Equal boxes suppress each other at once, which keeps the invalid ones cheap.
    boxes = torch.where(candidates.is_valid.unsqueeze(-1), boxes, boxes.new_tensor([0, 0, 1, 1]))
    images = torch.arange(boxes.shape[0], dtype=boxes.dtype).reshape(-1, 1, 1, 1)
    boxes = boxes + images * (boxes.max() - boxes.min() + 1)
    boxes_by_class = boxes.transpose(0, 1).flatten(1, 2)
    kept_indices = [
        _export_suppression(class_boxes, threshold) + label * class_boxes.shape[0]
        for label, class_boxes in enumerate(boxes_by_class.unbind())
    ]
    indices = torch.cat(kept_indices)
    flags = indices.new_zeros(candidates.scores.numel()).scatter(0, indices, 1)
    batch_size, class_count, _ = candidates.scores.shape
    return candidates.is_valid & (flags.reshape(class_count, batch_size, -1).transpose(0, 1) == 1)


def _rank_detections(scores: Tensor, is_kept: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Returns each image's candidates by descending score, and which of those are detections."""
    is_kept = is_kept.flatten(1)
    _, order = scores.flatten(1).masked_fill(~is_kept, -torch.inf).sort(-1, descending=True)
    is_detection = is_kept.long().gather(1, order) == 1
    if top_k >= 0:
        is_detection = is_detection & (torch.arange(order.shape[1], device=order.device) < top_k)
    return order, is_detection


def _collect_detections(
    candidates: _Candidates, order: Tensor, is_detection: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns rows of (label, score, box), the index of each box, and each image's row count."""
    images, positions = is_detection.nonzero().unbind(1)
    selected = (images, order[images, positions])
    labels = selected[1] // candidates.scores.shape[2]
    scores = candidates.scores.flatten(1)[selected]
    boxes = candidates.boxes.flatten(1, 2)[selected]
    rows = torch.cat([labels.to(scores.dtype).unsqueeze(1), scores.unsqueeze(1), boxes], 1)
    box_indices = candidates.box_indices.flatten(1)[selected]
    return rows, box_indices.int().unsqueeze(1), is_detection.long().sum(1).int()


@register_builtin_op
def multiclass_nms3(
    boxes: Tensor,
    scores: Tensor,
    box_counts: Tensor | None,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float,
    normalized: bool,
    nms_eta: float,
    background_label: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """An image's detections are ordered by class, and then by score."""
    candidates = _select_candidates(boxes, scores, score_threshold, nms_top_k, background_label)
    if not torch.compiler.is_exporting():
        is_kept = _suppress_greedily(candidates, nms_threshold, nms_eta, normalized)
    else:
        is_kept = _suppress_for_export(candidates, nms_threshold, min(nms_eta, 1.0), normalized)
    order, is_detection = _rank_detections(candidates.scores, is_kept, keep_top_k)
    class_order, positions = order.sort(-1)
    return _collect_detections(
        candidates, class_order, is_detection.long().gather(1, positions) == 1
    )


@register_builtin_op
def matrix_nms(
    boxes: Tensor,
    scores: Tensor,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    post_threshold: float,
    use_gaussian: bool,
    gaussian_sigma: float,
    background_label: int,
    normalized: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """SOLOv2's NMS: a score decays by the box's overlap with each better box."""
    if not torch.compiler.is_exporting() and scores.numel():
        # Each class has a square matrix, so it is limited to the boxes above the threshold.
        valid_count = max(int((scores > score_threshold).sum(-1).max()), 1)
        nms_top_k = valid_count if nms_top_k < 0 else min(nms_top_k, valid_count)
    candidates = _select_candidates(boxes, scores, score_threshold, nms_top_k, background_label)
    positions = torch.arange(candidates.scores.shape[-1], device=scores.device)
    is_not_better = positions >= positions.unsqueeze(1)
    overlaps = _compute_iou(
        candidates.boxes.unsqueeze(3), candidates.boxes.unsqueeze(2), normalized
    )
    overlaps = overlaps.masked_fill(is_not_better, 0)
    max_overlaps = overlaps.masked_fill(overlaps.isnan(), 0).amax(-1).unsqueeze(2)
    if use_gaussian:
        decays = ((max_overlaps.square() - overlaps.square()) * gaussian_sigma).exp()
    else:
        decays = (1 - overlaps) / (1 - max_overlaps)
    decayed_scores = candidates.scores * decays.masked_fill(is_not_better | decays.isnan(), 1).amin(
        -1
    )
    is_kept = candidates.is_valid & (decayed_scores > post_threshold)
    order, is_detection = _rank_detections(decayed_scores, is_kept, keep_top_k)
    return _collect_detections(candidates._replace(scores=decayed_scores), order, is_detection)
