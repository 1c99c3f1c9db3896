"""The built-in ONNX passes by name."""

from graphlab.formats.onnx.rules import (
    cleanup,
    dequantization,
    folding,
    inlining,
    linear,
    op_merging,
    pattern_fusion,
    precision,
    weights,
)
from graphlab.formats.onnx.rules.external_passes import onnxruntime
from graphlab.rewriting.input_shapes import fix_shapes
from graphlab.rewriting.pass_types import Pass

SIMPLIFY_RULES = [
    cleanup.remove_dead_code,
    inlining.inline_function,
    inlining.inline_branch,
    cleanup.remove_identity,
    folding.fold_constants,
    cleanup.settle_cast,
    folding.fold_shapes,
    cleanup.merge_twins,
    folding.reuse_shapes,
    cleanup.remove_neutral,
    cleanup.remove_settled_choice,
    cleanup.remove_same_shape,
    cleanup.remove_no_op,
    folding.fold_reshape_target,
    op_merging.merge_squeezes,
    op_merging.merge_reshapes,
    op_merging.merge_transposes,
    op_merging.merge_slices,
    op_merging.merge_casts,
    op_merging.merge_concats,
    op_merging.merge_sequences,
    pattern_fusion.recognize_hard_swish,
    pattern_fusion.recognize_gelu,
    pattern_fusion.recognize_layer_norm,
    pattern_fusion.recognize_rms_norm,
    pattern_fusion.fold_into_norm,
    linear.fold_batch_norm,
    linear.fold_bias,
    linear.fold_scale,
    linear.fold_input_scale,
    linear.fold_pad,
    linear.fuse_matmul_add,
    linear.fold_transpose,
]
"""On each op they are tried in this order."""

SIMPLIFY_PASSES: list[Pass] = [
    weights.store_constants,
    weights.remove_unused,
    weights.merge_weights,
    *SIMPLIFY_RULES,
    weights.remove_unused,
    weights.merge_weights,
]

PASSES: dict[str, list[Pass]] = {
    "simplify": SIMPLIFY_PASSES,
    "fix_shapes": [fix_shapes()],
    "float16": precision.float16(),
    "strip_quantization": [
        dequantization.strip_quantization,
        dequantization.strip_dynamic_quantization,
    ],
    "unroll_loop": [inlining.unroll_loop],
    "onnxruntime": onnxruntime(),
    **{graph_pass.name: [graph_pass] for graph_pass in SIMPLIFY_PASSES},
}
