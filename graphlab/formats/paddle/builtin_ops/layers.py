"""Normalization, padding and other layers."""

from torch import Tensor
from torch.nn import functional as F

from graphlab.formats.paddle.builtin_ops.attributes import accept_data_format, apply_pads, pair_pads
from graphlab.formats.paddle.registry import register_builtin_op, require_attribute

_NO_PADDING_INDEX = -1
_MIN_SHIFTED_LOGIT = -64.0


@register_builtin_op
@accept_data_format
def batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    *,
    is_test: bool,
    momentum: float,
    epsilon: float,
    use_global_stats: bool,
    trainable_statistics: bool,
) -> Tensor:
    """The statistics come before the scale and the bias, the reverse of ONNX's order."""
    if not use_global_stats:
        require_attribute("is_test", is_test, True)
        require_attribute("trainable_statistics", trainable_statistics, False)
    return F.batch_norm(x, mean, variance, scale, bias, False, 0.0, epsilon)


@register_builtin_op
def layer_norm(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, *, epsilon: float, begin_norm_axis: int
) -> Tensor:
    """The scale and the bias are flat, however many axes are normalized."""
    normalized_shape = x.shape[begin_norm_axis:]
    if len(normalized_shape) != 1:
        scale = None if scale is None else scale.reshape(normalized_shape)
        bias = None if bias is None else bias.reshape(normalized_shape)
    return F.layer_norm(x, normalized_shape, scale, bias, epsilon)


@register_builtin_op
def instance_norm(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, *, epsilon: float
) -> Tensor:
    return F.instance_norm(x, weight=scale, bias=bias, eps=epsilon)


@register_builtin_op
@accept_data_format
def group_norm(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, *, epsilon: float, groups: int
) -> Tensor:
    return F.group_norm(x, groups, scale, bias, epsilon)


@register_builtin_op
def pad(x: Tensor, value: float, *, paddings: list[int]) -> Tensor:
    return apply_pads(x, pair_pads(paddings), value)


@register_builtin_op
@accept_data_format
def pad3d(x: Tensor, paddings: list[int], *, mode: str, pad_value: float) -> Tensor:
    return F.pad(x, paddings, mode, pad_value if mode == "constant" else None)


@register_builtin_op
@accept_data_format
def pixel_shuffle(x: Tensor, *, upscale_factor: int) -> Tensor:
    return F.pixel_shuffle(x, upscale_factor)


@register_builtin_op
@accept_data_format
def pixel_unshuffle(x: Tensor, *, downscale_factor: int) -> Tensor:
    return F.pixel_unshuffle(x, downscale_factor)


@register_builtin_op
def maxout(x: Tensor, *, groups: int, axis: int) -> Tensor:
    axis %= x.dim()
    return x.unflatten(axis, (-1, groups)).amax(axis + 1)


@register_builtin_op
@accept_data_format
def channel_shuffle(x: Tensor, *, groups: int) -> Tensor:
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)


@register_builtin_op
def embedding(ids: Tensor, table: Tensor, *, padding_idx: int, sparse: bool) -> Tensor:
    """The padding row reads as zeros, whatever the table holds."""
    rows = F.embedding(ids, table)
    if padding_idx == _NO_PADDING_INDEX:
        return rows
    return rows * (ids != padding_idx).unsqueeze(-1)


@register_builtin_op
def dropout(
    x: Tensor,
    seed_tensor: Tensor | None,
    p: float,
    *,
    is_test: bool,
    mode: str,
    seed: int,
    fix_seed: bool,
) -> Tensor:
    require_attribute("is_test", is_test or p == 0, True)
    return x if mode == "upscale_in_train" else x * (1 - p)


@register_builtin_op
def softmax(x: Tensor, *, axis: int) -> Tensor:
    return x.softmax(axis)


@register_builtin_op
def log_softmax(x: Tensor, *, axis: int) -> Tensor:
    """Paddle's CPU kernel limits how far a logit is below the largest one."""
    shifted = x - x.amax(axis, keepdim=True)
    return shifted.clamp(min=_MIN_SHIFTED_LOGIT).log_softmax(axis)
