"""Shape rules for activations, arithmetic, normalizations and reductions."""

import math

from graphlab.formats.ncnn.buffers import get_layer_buffers
from graphlab.formats.ncnn.layers import LayerParams
from graphlab.formats.ncnn.shapes.blob_shape import (
    BlobShape,
    ShapeMismatchError,
    ShapeRule,
    broadcast_shapes,
    check_equal_shapes,
    check_size,
    format_shape,
    is_known_unequal,
    replace_size,
)

ELEMENTWISE_LAYERS = """AbsVal BNLL CELU Cast Clip DeepCopy Dropout ELU Erf Exp GELU HardSigmoid
    HardSwish Log Mish Noop Packing Power ReLU SELU Shrink Sigmoid Softplus Split Swish TanH
    Threshold UnaryOp""".split()
_PER_CHANNEL_LAYERS = """BatchNorm Bias Dequantize GroupNorm InstanceNorm Normalize PReLU Quantize
    Requantize Scale ShuffleChannel""".split()


def _copy_input_shape(params: LayerParams, shape: BlobShape, *_: BlobShape) -> list[BlobShape]:
    return [shape] * len(params.node.outputs)


def _infer_axis_op_shape(params: LayerParams, shape: BlobShape) -> BlobShape:
    if not -len(shape) <= params.axis < len(shape):
        raise ShapeMismatchError(f"a blob of shape {format_shape(shape)} has no axis {params.axis}")
    size = shape[params.axis]
    if params.layer_type == "GLU":  # one half of the axis gates the other
        size //= 2
    return replace_size(shape, params.axis, size)


def _infer_per_channel_shape(params: LayerParams, shape: BlobShape, *_: BlobShape) -> BlobShape:
    channel_count = shape[0]
    for buffer in get_layer_buffers(params.node):
        is_shared_scalar = buffer.shape == (1,) and not params.channels
        if not is_shared_scalar:
            check_size(channel_count, buffer.shape[0], "channels")
    if channel_count % (params.group or 1) > 0:
        raise ShapeMismatchError(
            f"its {params.group} groups do not divide {channel_count} channels"
        )
    return shape


def _infer_layer_norm_shape(params: LayerParams, shape: BlobShape) -> BlobShape:
    """The layer normalizes as many trailing axes as have `affine_size` elements in total."""
    first_axis = 1 if len(shape) > 1 else 0
    trailing_sizes = [math.prod(shape[axis:]) for axis in range(first_axis, len(shape))]
    is_static = not math.isnan(trailing_sizes[0])
    if params.affine and is_static and params.affine_size not in trailing_sizes:
        check_size(shape[-1], params.affine_size, "features")
    return shape


def _infer_binary_op_shape(params: LayerParams, *shapes: BlobShape) -> BlobShape:
    """A blob of lower rank aligns with the outer axes.

    The exception is a vector whose length differs from the first axis: it aligns with the last.
    """
    check_size(len(shapes), 1 if params.with_scalar else 2, "inputs")
    shorter, longer = sorted([shapes[0], shapes[-1]], key=len)
    unit_sizes = (1,) * (len(longer) - len(shorter))
    if len(shorter) == 1 and is_known_unequal(shorter[0], longer[0]):
        return broadcast_shapes(longer, unit_sizes + shorter)
    return broadcast_shapes(longer, shorter + unit_sizes)


def _infer_eltwise_shape(
    params: LayerParams, shape: BlobShape, *other_shapes: BlobShape
) -> BlobShape:
    check_equal_shapes(shape, *other_shapes)
    return shape


def _infer_reduction_shape(params: LayerParams, shape: BlobShape) -> BlobShape:
    all_axes = range(len(shape))
    reduced_axes = all_axes if params.reduce_all else [all_axes[axis] for axis in params.axes]
    sizes = []
    for axis, size in enumerate(shape):
        if axis not in reduced_axes:
            sizes.append(size)
        elif params.keepdims:
            sizes.append(1)
    return tuple(sizes) or (1,)


SHAPE_RULES: dict[str, ShapeRule] = {
    **dict.fromkeys(ELEMENTWISE_LAYERS, _copy_input_shape),
    **dict.fromkeys(["CopyTo", "Flip", "LRN", "MVN", "RotaryEmbed"], _copy_input_shape),
    **dict.fromkeys(["Softmax", "CumulativeSum", "GLU"], _infer_axis_op_shape),
    **dict.fromkeys(_PER_CHANNEL_LAYERS, _infer_per_channel_shape),
    **dict.fromkeys(["LayerNorm", "RMSNorm"], _infer_layer_norm_shape),
    "BinaryOp": _infer_binary_op_shape,
    "Eltwise": _infer_eltwise_shape,
    "Reduction": _infer_reduction_shape,
}
