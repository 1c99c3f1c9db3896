"""The traits of PyTorch's aten, quantized and torchvision ops. This does not import torch.

Underscores and "1d", "2d" or "3d" are ignored in op types, so "add" also declares `add_`. An op
that has the name of its canonical function, such as relu or softmax, needs no declaration.
"""

import dataclasses
import math
import re

import onnx_ir as ir

from graphlab.formats.torch.calls import OPAQUE_NAMESPACE
from graphlab.model import flops
from graphlab.model.dialect import Dialect, declare_ops, derive_traits
from graphlab.model.flops import FLOPS_PER_MULTIPLY_ADD, OpShapes
from graphlab.model.traits import MemoryAccess, OpTraits, select_inputs_from

# The aten ops that PyTorch tags as nondeterministic_seeded, without a trailing underscore.
_SEEDED_OP_TYPES = frozenset(
    """
    rand rand_like randn randn_like randint randint_like randperm random philox_rand uniform normal
    normal_functional log_normal exponential cauchy geometric bernoulli binomial multinomial poisson
    _standard_gamma _sample_dirichlet rrelu rrelu_with_noise rrelu_with_noise_functional
    dropout native_dropout alpha_dropout feature_dropout feature_alpha_dropout _fused_dropout
    _cudnn_init_dropout_state _fill_mem_eff_dropout_mask _nested_tensor_softmax_with_shape
    lstm gru rnn_relu rnn_tanh _cudnn_rnn miopen_rnn _lstm_mps
    scaled_dot_product_attention _fused_sdp_choice _triton_scaled_dot_attention
    _scaled_dot_product_attention_math _scaled_dot_product_attention_math_for_mps
    _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_fused_attention_overrideable _efficient_attention_forward
    _cudnn_attention_forward _cudnn_attention_forward_no_dropout_inplace _cudnn_attention_backward
    _flash_attention_forward _flash_attention_forward_no_dropout_inplace
    """.split()
)
# A seeded op is deterministic if one of these arguments is false or zero.
_SAMPLING_ARGUMENTS = ("train", "training", "dropout_p", "p", "dropout")

# A quantized op lists its fusions after its function, as in conv2d_add_relu.
_FUSED_OP_TYPE = re.compile(
    r"(?P<base>conv(_transpose)?[123]d|linear|add|mul|cat|batch_norm([123]d)?)(_scalar)?"
    r"(_(?P<addition>add))?(_(?P<activation>relu|leaky_relu|tanh))?(_dynamic)?(_fp16)?(_out)?"
)
_DYNAMICALLY_QUANTIZED_OP_TYPE = re.compile("_dynamic|quantized_(lstm|gru|rnn)")
_ATTENTION_OP_TYPE = re.compile("attention|sdp")
_SPATIAL_RANK = re.compile("([123])d")
_OPAQUE_TRAITS = OpTraits("opaque")


def _count_addmm_flops(op: OpShapes) -> int:
    """The first input is the bias, and the second is the left matrix."""
    return FLOPS_PER_MULTIPLY_ADD * op.output_size * op.inputs[1][-1]


def _count_pooling_flops(op: OpShapes) -> int:
    """One operation per element of each window. A single kernel size applies to every axis."""
    kernel_size = op.attributes["kernel_size"]
    if isinstance(kernel_size, int):
        kernel_size = [kernel_size]
    if len(kernel_size) == 1 and (spatial_rank := _SPATIAL_RANK.search(op.node.op_type)):
        kernel_size = kernel_size * int(spatial_rank[1])
    return op.output_size * math.prod(kernel_size)


def _count_native_attention_flops(op: OpShapes) -> int:
    """The query, the key and the value are [batch, sequence, features]."""
    return flops.count_projected_attention_flops(op, op.inputs[:3], sequence_axis=-2)


def _refine_convolution(node: ir.Node, traits: OpTraits) -> OpTraits:
    transposed = node.attributes.get("transposed")
    if transposed is not None and transposed.value:
        return derive_traits("conv_transpose")
    return traits


def _refine_extremum(node: ir.Node, traits: OpTraits) -> OpTraits:
    """With two tensors, max and min are elementwise."""
    if node.overload != "other":
        return traits
    function = "maximum" if traits.function == "max_with_indices" else "minimum"
    return derive_traits(function, is_order_sensitive=True)


def _refine_cast(node: ir.Node, traits: OpTraits) -> OpTraits:
    dtype = node.outputs[0].dtype if node.outputs else None
    return FLOAT_CAST_TRAITS if dtype and dtype.is_floating_point() else traits


FLOAT_CAST_TRAITS = derive_traits("cast", has_threshold=False)
"""Only a cast to integers jumps where its input crosses a threshold."""

OPS = {
    **declare_ops(
        {
            "conv": "convolution mkldnn_convolution cudnn_convolution thnn_conv2d slow_conv3d",
            "matmul": "mm bmm mv dot _int_mm linalg_matmul",
            "attention": "scaled_dot_product_attention _scaled_dot_product_attention_math "
            "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu "
            "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention",
            "batch_norm": "native_batch_norm cudnn_batch_norm _native_batch_norm_legit "
            "_native_batch_norm_legit_no_training _native_batch_norm_legit_functional "
            "_batch_norm_no_update _batch_norm_with_update quantized_batch_norm",
            "layer_norm": "native_layer_norm",
            "group_norm": "native_group_norm",
            "rms_norm": "_fused_rms_norm",
            "weight_norm": "_weight_norm_interface",
            "clip": "clamp clamp_min clamp_max",
            "prelu": "_prelu_kernel",
            "rrelu": "rrelu_with_noise rrelu_with_noise_functional",
            "log_sigmoid": "log_sigmoid_forward",
            "softmax": "_safe_softmax special_softmax",
            "erf": "special_erf",
            "shrink": "hardshrink",
            "adaptive_max_pool": "fractional_max_pool",
            "adaptive_average_pool": "adaptive_avg_pool",
            "reduce_sum": "sum",
            "reduce_mean": "mean",
            "reduce_max": "amax",
            "reduce_min": "amin",
            "reduce_prod": "prod",
            "reduce_any": "any",
            "reduce_all": "all",
            "reduce_log_sum_exp": "logsumexp",
            "vector_norm": "norm linalg_vector_norm linalg_norm",
            "variance": "var var_mean",
            "std": "std_mean",
            "resize": "upsample_linear upsample_bilinear upsample_trilinear upsample_bicubic "
            "_upsample_bilinear_aa _upsample_bicubic_aa",
            "grid_sample": "grid_sampler",
            "sub": "rsub subtract",
            "mul": "multiply",
            "div": "divide true_divide truediv",
            "mod": "fmod remainder",
            "floor_divide": "floordiv",
            "neg": "negative",
            "atanh": "arctanh",
            "maximum": "sym_max",
            "minimum": "sym_min",
            "logical_and": "__and__",
            "logical_or": "__or__",
            "logical_xor": "__xor__",
            "logical_not": "not_ sym_not",
            "bit_shift": "lshift rshift bitwise_left_shift bitwise_right_shift",
            "equal": "eq",
            "not_equal": "ne",
            "less": "lt",
            "less_equal": "le",
            "greater": "gt",
            "greater_equal": "ge",
            "trilu": "tril triu",
            "max_with_indices": "max",
            "min_with_indices": "min",
            "non_max_suppression": "nms",
            "bucketize": "searchsorted",
            "identity": "alias detach alias_copy lift lift_fresh",
            "bit_cast": "view_as_real view_as_complex",
            "reshape": "view view_as view_copy _unsafe_view reshape_as _reshape_alias unflatten",
            "squeeze": "squeeze_copy",
            "unsqueeze": "unsqueeze_copy",
            "copy": "clone contiguous lift_fresh_copy",
            "overwrite": "copy",
            "cast": "to _to_copy",
            "cast_like": "type_as",
            "dropout": "native_dropout alpha_dropout feature_dropout feature_alpha_dropout",
            "transpose": "permute_copy transpose_copy",
            "expand": "expand_copy",
            "tile": "repeat",
            "split": "chunk split_with_sizes split_with_sizes_copy split_copy tensor_split "
            "unsafe_split unsafe_split_with_sizes unsafe_chunk",
            "concat": "cat concatenate",
            "pad": "constant_pad_nd reflection_pad replication_pad",
            "depth_to_space": "pixel_shuffle",
            "space_to_depth": "pixel_unshuffle",
            "image_to_columns": "im2col",
            "scatter_elements": "scatter scatter_add scatter_reduce",
            "index_update": "index_add index_copy",
            "slice_scatter": "select_scatter",
            "slice": "slice_copy",
            "select": "select_copy",
            "gather_elements": "gather",
            "embedding": "embedding_byte embedding_4bit",
            "shape": "size sym_size",
            "numel": "sym_numel",
            "full": "zeros ones empty empty_permuted empty_strided scalar_tensor",
            "full_like": "zeros_like ones_like empty_like new_full new_zeros new_ones new_empty "
            "new_empty_strided",
            "fill": "zero",
            "range": "arange linspace",
            "window": "hann_window hamming_window blackman_window",
            "random_uniform": "rand uniform",
            "random_normal": "randn normal normal_functional",
            "random_integer": "randint random",
            "random_permutation": "randperm",
            "random_uniform_like": "rand_like",
            "random_normal_like": "randn_like",
            "random_integer_like": "randint_like",
            "random_exponential": "exponential",
            "sample_distribution": "binomial cauchy geometric log_normal _standard_gamma "
            "_sample_dirichlet",
            "quantize": "quantize_per_tensor quantize_per_tensor_dynamic quantize_per_channel "
            "quantize_per_channel_group quantize_per_token quantize_affine",
            "dequantize": "dequantize_per_tensor dequantize_per_channel dequantize_affine "
            "dequantize_per_channel_group dequantize_per_token",
            "fake_quantize": "fake_quantize_per_tensor_affine fake_quantize_per_channel_affine "
            "fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask",
            "choose_quantization_params": "choose_qparams choose_qparams_affine "
            "choose_qparams_symmetric choose_qparams_per_token choose_qparams_per_token_asymmetric",
            "if": "cond",
            "loop": "while_loop",
            "assert": "_assert_tensor_metadata _assert_scalar _assert_async "
            "sym_constrain_range_for_size",
            "item": "_local_scalar_dense",
        }
    ),
    **declare_ops({"resize": "upsample_nearest _upsample_nearest_exact"}, is_interpolation=False),
    # PyTorch changes only the strides for these.
    **declare_ops(
        {
            "transpose": "transpose permute t numpy_T mT swapaxes movedim",
            "expand": "expand expand_as broadcast_to broadcast_tensors",
            "slice": "slice narrow",
            "select": "select",
        },
        memory_access=MemoryAccess.NONE,
    ),
    **declare_ops(
        {"linear": "addmm", "matmul": "baddbmm"},
        flop_formula=_count_addmm_flops,
        weight_inputs=(2,),
    ),
    **declare_ops(
        {
            "max_pool": "max_pool quantized_max_pool",
            "average_pool": "avg_pool",
            "lp_pool": "lp_pool",
        },
        flop_formula=_count_pooling_flops,
    ),
    **declare_ops(
        {"max_pool": "max_pool_with_indices"},
        flop_formula=_count_pooling_flops,
        is_order_sensitive=True,
    ),
    **declare_ops(
        {"projected_attention": "_native_multi_head_attention"},
        flop_formula=_count_native_attention_flops,
        weight_inputs=(3, 5),
        setting_inputs=(7,),
    ),
    # The initial states come before the weights. An LSTM has two, and the others have one.
    **declare_ops(
        {"lstm": "lstm lstm_cell quantized_lstm quantized_lstm_cell quantized_lstm_cell_dynamic"},
        weight_inputs=select_inputs_from(3),
        setting_inputs=(1, 2),
    ),
    **declare_ops(
        {
            "gru": "gru gru_cell quantized_gru quantized_gru_cell quantized_gru_cell_dynamic",
            "rnn": "rnn_tanh rnn_relu rnn_tanh_cell rnn_relu_cell "
            "quantized_rnn_tanh_cell_dynamic quantized_rnn_relu_cell_dynamic",
        },
        weight_inputs=select_inputs_from(2),
        setting_inputs=(1,),
    ),
}


class TorchDialect(Dialect):
    """PyTorch's ops, whose names also show fusions, quantisation and in-place updates."""

    def resolve_traits(self, domain: str, op_type: str) -> OpTraits:
        if domain == "quantized" and (match := _FUSED_OP_TYPE.fullmatch(op_type)):
            fused_functions = tuple(filter(None, match.group("addition", "activation")))
            base_traits = super().resolve_traits(domain, match["base"])
            traits = dataclasses.replace(base_traits, fused_functions=fused_functions)
        else:
            traits = super().resolve_traits(domain, op_type)
        # Python's `operator.and_` and aten's `__and__` have their underscore for other reasons.
        has_in_place_name = op_type.endswith("_") and not op_type.endswith("__")
        return dataclasses.replace(
            traits,
            is_in_place=has_in_place_name and domain != "operator",
            may_be_random=domain != "quantized" and op_type.removesuffix("_") in _SEEDED_OP_TYPES,
            is_quantized=domain == "quantized" or "quantize" in op_type,
            is_dynamically_quantized=bool(_DYNAMICALLY_QUANTIZED_OP_TYPE.search(op_type)),
        )

    def get_traits(self, node: ir.Node) -> OpTraits:
        # The name of a user's class says nothing about its code.
        return _OPAQUE_TRAITS if node.domain == OPAQUE_NAMESPACE else super().get_traits(node)

    def is_sampling_enabled(self, node: ir.Node) -> bool:
        arguments = {name: attribute.value for name, attribute in node.attributes.items()}
        # A node omits the arguments that have their default values.
        if self.get_traits(node).function == "rrelu":
            arguments.setdefault("training", False)
        if _ATTENTION_OP_TYPE.search(node.op_type):
            arguments.setdefault("dropout_p", 0)
        return not any(arguments.get(name) == 0 for name in _SAMPLING_ARGUMENTS)


DIALECT = TorchDialect(
    OPS,
    {
        "convolution": _refine_convolution,
        "max": _refine_extremum,
        "min": _refine_extremum,
        "to": _refine_cast,
        "_to_copy": _refine_cast,
    },
)
