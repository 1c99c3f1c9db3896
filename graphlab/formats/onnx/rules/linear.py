"""Rules that fold ops into a Conv, a ConvTranspose or a Gemm, each of which is y = W x + b."""

from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.rules.cleanup import get_permutation
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.model.graph import get_output_values, has_single_consumer
from graphlab.model.types import Shape
from graphlab.rewriting.context import get_optional_input
from graphlab.rewriting.pass_types import NamedMatchFailure, RuleResult, require, rule

LINEAR_OPS = ("Conv", "ConvTranspose", "Gemm")
GEMM_ANY_RANK_OPSET = 29
"""From this opset on, a Gemm's first input and its output may have any rank."""

_DEFAULT_EPSILON = 1e-5
_MIN_FLOAT16_PEAK = 16 * np.finfo(np.float16).smallest_normal
"""If the largest weight is below this, many of the others are subnormal and lose their bits."""


@rule("BatchNormalization")
def fold_batch_norm(norm: ir.Node, context: OnnxContext) -> RuleResult:
    """Outside training, batch norm scales and shifts each channel. The layer before it can do that.

    s = gamma / sqrt(variance + epsilon)
    BN(W x + b) = (s W) x + s (b - mean) + beta
    """
    layer = context.producer(norm.inputs[0], *LINEAR_OPS)
    is_training = len(get_output_values(norm)) != 1 or norm.attributes.get_int("training_mode")
    require(not is_training, "it is in training mode")
    require(
        _get_output_rank(layer, context) == context.rank(layer.inputs[1]),
        "axis 1 is not the Gemm's last axis",
    )
    gamma, beta, mean, variance = (
        context.array(value).astype(np.float64) for value in norm.inputs[1:]
    )
    channel_count = _count_output_channels(layer, context)
    require(gamma.shape == (channel_count,), "it does not hold one number for each channel")
    epsilon = norm.attributes.get_float("epsilon", _DEFAULT_EPSILON)
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + epsilon)
        return _fold_affine(layer, scale, beta - scale * mean, context)


@rule("Add", "Sub")
def fold_bias(node: ir.Node, context: OnnxContext) -> RuleResult:
    """A constant for each channel can be added to the layer's own bias.

    (W x + b) + c = W x + (b + c)
    """
    layer, constant = _match_channel_constant(node, context)
    shift = -constant if node.op_type == "Sub" else constant
    return _fold_affine(layer, None, shift, context)


@rule("Mul", "Div")
def fold_scale(node: ir.Node, context: OnnxContext) -> RuleResult:
    """A factor for each channel can be multiplied into the layer's weights.

    s (W x + b) = (s W) x + s b
    """
    layer, constant = _match_channel_constant(node, context)
    with np.errstate(all="ignore"):
        scale = 1 / constant if node.op_type == "Div" else constant
        return _fold_affine(layer, scale, None, context)


@rule(*LINEAR_OPS)
def fold_input_scale(layer: ir.Node, context: OnnxContext) -> RuleResult:
    """A scalar factor on the input can be multiplied into the weights. Zero padding stays zero.

    W (s x) + b = (s W) x + b
    """
    scaling_op = context.producer(layer.inputs[0], "Mul", "Div")
    x, constant = split_constant_operand(scaling_op, context)
    weight = _load_foldable_weight(layer, context)
    factor = np.float64(context.scalar(constant, beside=x))
    with np.errstate(all="ignore"):
        scale = 1 / factor if scaling_op.op_type == "Div" else factor
        scaled_weight = weight * scale
    new_weight = _create_layer_weight(layer, scaled_weight, context)
    return context.like(layer, x, new_weight, *layer.inputs[2:])


@rule("Conv")
def fold_pad(conv: ir.Node, context: OnnxContext) -> RuleResult:
    """A Conv can pad its own input, though only with zeros and only along its spatial axes.

    Conv(Pad(x, p), pads = q) = Conv(x, pads = p + q)
    """
    pad = context.producer(conv.inputs[0], "Pad", shared=True)
    mode = pad.attributes.get_string("mode", "constant")
    require(mode == "constant", "the Pad mirrors or repeats the edge")
    fill_value = context.setting(pad, "value", 2)
    require(fill_value in (None, [0]), "the Pad fills with something other than zero")
    auto_pad = conv.attributes.get_string("auto_pad", "NOTSET")
    require(auto_pad in ("NOTSET", "VALID"), "the Conv pads automatically")
    pad_sizes = parse_pad_sizes(pad, context.rank(conv.inputs[1]), context)
    require(
        pad_sizes.min() >= 0 and not pad_sizes[:, :2].any(),
        "the Pad crops, or pads the batch or the channels",
    )
    pads = pad_sizes[:, 2:].ravel() + (conv.attributes.get_ints("pads") or 0)
    return context.like(conv, pad.inputs[0], *conv.inputs[1:], pads=pads.tolist(), auto_pad=None)


def parse_pad_sizes(pad: ir.Node, rank: int, context: OnnxContext) -> np.ndarray:
    """The sizes of a Pad as two rows, begin and end, with a column for each of `rank` axes."""
    stated_sizes = np.reshape(context.setting(pad, "pads", 1), (2, -1))
    axes = context.setting(pad, "axes", 3) or slice(None)
    pad_sizes = np.zeros((2, rank), int)
    pad_sizes[:, axes] = stated_sizes
    return pad_sizes


@rule("Add")
def fuse_matmul_add(node: ir.Node, context: OnnxContext) -> RuleResult:
    """For matrices, Gemm multiplies and adds at once, and the product is never stored.

    MatMul(a, b) + c = Gemm(a, b, c)
    """
    product, c = split_constant_operand(node, context)
    a, b = context.producer(product, "MatMul").inputs
    require(context.rank(a) == context.rank(b) == 2, "Gemm takes only matrices")
    require(context.dtype(product).kind == "f", "runtimes have Gemm only for floats")
    require(_is_broadcastable(context.shape(c), context.shape(product)), "the sum may be larger")
    return context.op("Gemm", a, b, c)


@rule("Gemm")
def fold_transpose(gemm: ir.Node, context: OnnxContext) -> RuleResult:
    """Gemm can read either matrix transposed, at no cost.

    Gemm(Transpose(a), b) = Gemm(a, b, transA = 1)
    """
    inputs = list(gemm.inputs)
    flags = {}
    for index, flag_name in enumerate(("transA", "transB")):
        if not context.is_produced_by(inputs[index], "Transpose"):
            continue
        transpose = context.producer(inputs[index], "Transpose", shared=True)
        if get_permutation(transpose, context) == [1, 0]:
            inputs[index] = transpose.inputs[0]
            flags[flag_name] = int(not gemm.attributes.get_int(flag_name))
    require(flags, "neither matrix comes from a Transpose")
    return context.like(gemm, *inputs, **flags)


def split_constant_operand(node: ir.Node, context: OnnxContext) -> tuple[ir.Value, ir.Value]:
    """The operands x and c of x + c, c + x, x - c, x * c, c * x or x / c, where c is constant."""
    x, constant = node.inputs
    if node.op_type in ("Add", "Mul") and context.is_constant(x):
        x, constant = constant, x
    if x is None or constant is None or not context.is_constant(constant):
        raise NamedMatchFailure("{name} is not a constant", constant)
    return x, constant


def _is_broadcastable(shape: Shape, target_shape: Shape) -> bool:
    """Whether `shape` broadcasts to `target_shape` without enlarging it."""
    if len(shape) > len(target_shape):
        return False
    dim_pairs = zip(reversed(shape), reversed(target_shape), strict=False)
    return all(dim in (1, target_dim) for dim, target_dim in dim_pairs)


def _match_channel_constant(node: ir.Node, context: OnnxContext) -> tuple[ir.Node, np.ndarray]:
    """The linear layer and the per-channel constant that the binary op `node` combines."""
    x, constant = split_constant_operand(node, context)
    layer = context.producer(x, *LINEAR_OPS)
    spatial_rank = context.rank(layer.inputs[1]) - 2
    constant_shape = context.shape(constant)
    channel_count = _count_output_channels(layer, context)
    require(len(constant_shape) <= _get_output_rank(layer, context), "the constant would add axes")
    per_channel_shape = (1, channel_count) + (1,) * spatial_rank
    require(
        _is_broadcastable(constant_shape, per_channel_shape),
        "the constant varies along an axis other than the channels",
    )
    elements = context.array(constant).astype(np.float64).ravel()
    return layer, np.broadcast_to(elements, channel_count)


def _get_output_rank(layer: ir.Node, context: OnnxContext) -> int:
    x, weight = layer.inputs[:2]
    has_any_rank = layer.op_type == "Gemm" and context.opset >= GEMM_ANY_RANK_OPSET
    return context.rank(x if has_any_rank else weight)


def _count_output_channels(layer: ir.Node, context: OnnxContext) -> int:
    weight_shape = context.get_static_shape(layer.inputs[1])
    if layer.op_type == "ConvTranspose":
        return weight_shape[1] * layer.attributes.get_int("group", 1)
    if layer.op_type == "Conv" or layer.attributes.get_int("transB"):
        return weight_shape[0]
    return weight_shape[1]


def _fold_affine(
    layer: ir.Node, scale: np.ndarray | None, shift: np.ndarray | None, context: OnnxContext
) -> ir.Value:
    """A copy of `layer` that computes scale * y + shift. Gemm's beta is folded into the bias."""
    x, weight = layer.inputs[:2]
    dtype = context.dtype(weight)
    require(dtype.kind == "f", "integers would round differently")
    beta = layer.attributes.get_float("beta", 1.0)
    # With a beta of 0 the bias is ignored, even if it holds NaN.
    bias = None if beta == 0 else get_optional_input(layer, 2)
    if scale is not None:
        scaled_weight = _scale_channels(layer, _load_foldable_weight(layer, context), scale)
        weight = _create_layer_weight(layer, scaled_weight, context)
    if bias is None and shift is None:
        return context.like(layer, x, weight)
    new_bias = 0.0 if bias is None else context.array(bias).astype(np.float64) * beta
    if scale is not None:
        new_bias = new_bias * scale
    new_bias = new_bias + (0.0 if shift is None else shift)
    return context.like(layer, x, weight, _round_to_dtype(np.asarray(new_bias), dtype), beta=None)


def _scale_channels(layer: ir.Node, weight: np.ndarray, scale: np.ndarray) -> np.ndarray:
    if layer.op_type == "ConvTranspose":  # [input channel, output channel within its group, ...]
        group_count = layer.attributes.get_int("group", 1)
        grouped = weight.reshape(group_count, len(weight) // group_count, weight.shape[1], -1)
        return (grouped * scale.reshape(group_count, 1, -1, 1)).reshape(weight.shape)
    if layer.op_type == "Gemm" and not layer.attributes.get_int("transB"):
        return weight * scale
    return weight * scale.reshape(-1, *[1] * (weight.ndim - 1))


def _load_foldable_weight(layer: ir.Node, context: OnnxContext) -> np.ndarray:
    weight = context.array(layer.inputs[1])
    require(weight.dtype.kind == "f", "integers would round differently")
    require(
        has_single_consumer(layer.inputs[1]) or weight.nbytes <= context.max_growth_bytes,
        "the weight is shared, and a copy would enlarge the model",
    )
    return weight


def _create_layer_weight(layer: ir.Node, array: np.ndarray, context: OnnxContext) -> ir.Value:
    """A constant that holds `array` in the element type of the weight of `layer`."""
    dtype = context.dtype(layer.inputs[1])
    if dtype == np.float16:
        underflows = 0 < np.abs(array).max(initial=0) < _MIN_FLOAT16_PEAK
        require(not underflows, "the new weights would be too small for float16")
    return context.create_weight(_round_to_dtype(array, dtype))


def _round_to_dtype(array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    with np.errstate(over="ignore"):
        rounded = array.astype(dtype)
    require(np.isfinite(rounded).all(), "the new weights would not be finite")
    return rounded
