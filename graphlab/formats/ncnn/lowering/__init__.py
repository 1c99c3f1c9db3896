"""The lowering from ONNX to ncnn."""

from graphlab.formats.ncnn.lowering import (
    activations,
    arithmetic,
    attention,
    convolution,
    data_movement,
    dynamic_sizes,
    gathering,
    grid_sample,
    linear,
    logic,
    normalization,
    pooling,
    post_passes,
    recurrent,
    reductions,
    resize,
    slicing,
)
from graphlab.formats.ncnn.lowering.batch import drop_batch_axis
from graphlab.formats.ncnn.lowering.decompositions import DECOMPOSITIONS
from graphlab.formats.ncnn.lowering.net import NetBuilder
from graphlab.formats.ncnn.runtime import is_installed
from graphlab.formats.onnx.lowering.pipeline import LoweringTarget

RULES = [
    attention.lower_attention,
    attention.lower_fused_attention,
    recurrent.lower_recurrent,
    convolution.lower_dynamic_convolution,
    convolution.lower_convolution,
    convolution.lower_deconvolution,
    pooling.lower_global_pooling,
    pooling.lower_pooling,
    linear.lower_linear,
    linear.lower_mat_mul,
    linear.lower_gemm,
    normalization.lower_batch_norm,
    normalization.lower_group_norm,
    normalization.lower_layer_norm,
    normalization.lower_lrn,
    resize.lower_resize,
    grid_sample.lower_grid_sample,
    activations.lower_gate,
    arithmetic.lower_rounded_quotient,
    activations.lower_activation,
    activations.lower_prelu,
    arithmetic.lower_power,
    arithmetic.lower_arithmetic,
    reductions.lower_reduction,
    reductions.lower_softmax,
    reductions.lower_cumulative_sum,
    linear.lower_einsum,
    data_movement.lower_reshape,
    data_movement.lower_transpose,
    data_movement.lower_concat,
    slicing.lower_split,
    slicing.lower_slice,
    gathering.lower_embedding,
    gathering.lower_cropped_gather,
    gathering.lower_sampled_gather,
    data_movement.lower_pad,
    data_movement.lower_tile,
    data_movement.lower_pixel_shuffle,
    dynamic_sizes.lower_dynamic_expand,
    dynamic_sizes.lower_range,
    dynamic_sizes.lower_shape,
    logic.lower_logic,
    logic.lower_predicate,
    logic.lower_cast,
    logic.lower_nan_guard,
    logic.lower_where,
]
"""The first rule that accepts an op lowers it, so a rule that matches several ops comes earlier."""


def _get_skip_reason() -> str | None:
    if is_installed():
        return None
    return 'ncnn is not installed: pip install "jupyter-graphlab[ncnn]"'


LOWERING_TARGET = LoweringTarget(
    "ncnn",
    pre_passes=[drop_batch_axis],
    lowerer_class=NetBuilder,
    rules=RULES,
    post_passes=[post_passes.fuse_activation, post_passes.insert_split],
    get_skip_reason=_get_skip_reason,
    decompositions=DECOMPOSITIONS,
)
