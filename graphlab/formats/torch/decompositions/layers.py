"""Convolution, attention, embedding bags and losses."""

import math
from typing import Any

import torch
from torch import Tensor

from graphlab.formats.torch import private_api
from graphlab.formats.torch.decompositions.table import (
    aten,
    call_without_decomposition,
    decomposes,
    decomposes_each,
    expand_option,
)

_BAG_REDUCTIONS = ("sum", "mean", "amax")
"""By the `mode` of an embedding bag."""
_ATTENTION_RANK = 4
"""The only rank that the exporter translates: [batch, heads, length, features]."""


@decomposes_each(aten.conv2d.default, aten.conv3d.default)
def complete_convolution(
    op: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> Any:
    """The exporter does not repeat a single option, and gives conv3d a default bias of rank 2."""
    *axis_options, groups = options
    rank = weight.dim() - 2
    if all(len(option) == rank for option in axis_options) and (rank == 2 or bias is not None):
        return NotImplemented
    if bias is None:
        bias = weight.new_zeros(weight.shape[0])
    return op(x, weight, bias, *(expand_option(option, rank) for option in axis_options), groups)


@decomposes(aten.scaled_dot_product_attention.default)
def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Any:
    """A query whose keys `mask` all hides gives zeros, where the exporter gives a mean or NaN.

    The exporter also requires four dimensions, and takes the square root of `scale`.
    """
    has_negative_scale = isinstance(scale, int | float) and scale < 0
    has_supported_rank = query.dim() == key.dim() == value.dim() == _ATTENTION_RANK
    if has_supported_rank and mask is None and not has_negative_scale:
        return NotImplemented
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    if scale is None:
        scale = 1 / torch.sym_sqrt(query.shape[-1])
    scores = (query * scale) @ key.transpose(-2, -1)
    if is_causal:
        mask = torch.arange(query.shape[-2])[:, None] >= torch.arange(key.shape[-2])
    if mask is None:
        return _compute_weights(scores, dropout_p) @ value

    # A fully masked row must have finite scores, as zero times NaN is NaN.
    if mask.dtype == torch.bool:
        is_visible = mask.to(query.dtype)
        has_visible_key = _find_nonzero_rows(is_visible)
        bias = (1 - is_visible) * torch.finfo(query.dtype).min
    else:
        has_visible_key = _find_nonzero_rows((mask > -math.inf).to(query.dtype))
        bias = torch.where(has_visible_key > 0, mask, 0)
    return (_compute_weights(scores + bias, dropout_p) @ value) * has_visible_key


def _find_nonzero_rows(flags: Tensor) -> Tensor:
    """`flags` and the result hold 0 and 1 as floats, which every target has."""
    return call_without_decomposition(aten.amax.default, flags, [-1], True)


def _compute_weights(scores: Tensor, dropout_p: float) -> Tensor:
    weights = scores.softmax(-1)
    return torch.dropout(weights, dropout_p, train=True) if dropout_p else weights


@decomposes_each(aten.cross_entropy_loss.default)
def expand_cross_entropy(op: Any, logits: Tensor, target: Tensor, *options: Any) -> Any:
    """ONNX's loss has no label smoothing, and takes no probabilities as targets."""
    *_, label_smoothing = options
    if not label_smoothing and not target.is_floating_point():
        return NotImplemented
    return private_api.run_composite_kernel(op, logits, target, *options)


@decomposes(
    aten.embedding_bag.padding_idx,
    aten._embedding_bag.default,
    aten._embedding_bag_forward_only.default,
)
def reduce_embedding_bags(
    weight: Tensor, indices: Tensor, offsets: Tensor, *options: Any
) -> tuple[Tensor, ...]:
    """The exporter's nested loops crash ONNX Runtime's optimizer.

    The other three results serve only the backward pass, and are empty.
    """
    _, mode, _, sample_weights, includes_last_offset, padding_index = options
    bag_count = offsets.shape[0] - int(includes_last_offset)
    offsets = offsets.long()
    bag_starts = offsets.new_zeros(indices.shape[0] + 1)
    bags = bag_starts.scatter_add(0, offsets, torch.ones_like(offsets)).cumsum(0)[:-1] - 1
    if padding_index is not None and padding_index >= 0:
        bags = torch.where(indices == padding_index, bag_count, bags)  # a bag that is dropped
    rows = weight.index_select(0, indices)
    if sample_weights is not None:
        rows = rows * sample_weights[:, None]
    result = weight.new_zeros(bag_count + 1, weight.shape[1]).scatter_reduce(
        0, bags[:, None].expand(rows.shape), rows, _BAG_REDUCTIONS[mode], include_self=False
    )
    return result[:-1], *(offsets.new_zeros(0) for _ in range(3))
