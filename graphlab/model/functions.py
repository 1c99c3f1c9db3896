"""The canonical functions, onto which each dialect maps its ops.

The input indices here are those of most dialects. A dialect overrides the ones that differ.
"""

from typing import Any

from graphlab.model import flops
from graphlab.model.traits import Category, MemoryAccess, OpTraits, select_inputs_from

_ALL_INPUTS = select_inputs_from(0)
_LATER_INPUTS = select_inputs_from(1)

# The running statistics fold into one multiplication and one addition.
_BATCH_NORM_FORMULA = flops.make_elementwise_formula(2)
# The mean, the subtraction, the variance, the scale and the bias.
_NORMALIZATION_FORMULA = flops.make_elementwise_formula(5)
# The same, without the subtraction.
_RMS_NORM_FORMULA = flops.make_elementwise_formula(4)
# The maximum, the subtraction, the exponential, the sum and the division.
_SOFTMAX_FORMULA = flops.make_elementwise_formula(5)
# A sigmoid and a multiplication, which many dialects have as two ops.
_SILU_FORMULA = flops.make_elementwise_formula(2)

_NO_FLOPS = {"flop_formula": flops.count_no_flops}
_CATEGORY_DEFAULTS: dict[Category, dict[str, Any]] = {
    Category.CONVOLUTION: {"flop_formula": flops.count_conv_flops, "weight_inputs": (1,)},
    Category.MATRIX_PRODUCT: {"flop_formula": flops.count_matmul_flops, "weight_inputs": (1,)},
    Category.RECURRENT: {"flop_formula": flops.count_recurrent_flops, "weight_inputs": (1, 2)},
    Category.POOLING: {"setting_inputs": _LATER_INPUTS},
    Category.REDUCTION: {"setting_inputs": _LATER_INPUTS},
    Category.RESAMPLING: {"setting_inputs": _LATER_INPUTS},
    Category.COMPARISON: {"setting_inputs": _ALL_INPUTS},
    Category.SELECTION: {"setting_inputs": _LATER_INPUTS},
    Category.VIEW: {
        **_NO_FLOPS,
        "memory_access": MemoryAccess.NONE,
        "setting_inputs": _LATER_INPUTS,
        "is_exact": True,
        "is_data_movement": True,
    },
    Category.COPY: {**_NO_FLOPS, "setting_inputs": _LATER_INPUTS, "is_exact": True},
    Category.LOOKUP: {
        **_NO_FLOPS,
        "memory_access": MemoryAccess.PARTIAL,
        "setting_inputs": _LATER_INPUTS,
        "is_exact": True,
    },
    Category.SHAPE: {
        **_NO_FLOPS,
        "memory_access": MemoryAccess.NONE,
        "setting_inputs": _ALL_INPUTS,
    },
    Category.CONSTANT: {**_NO_FLOPS, "setting_inputs": _ALL_INPUTS},
    Category.RANDOM: {"setting_inputs": _ALL_INPUTS, "may_be_random": True},
    Category.QUANTIZATION: {"setting_inputs": _LATER_INPUTS, "is_quantized": True},
}

FUNCTIONS: dict[str, OpTraits] = {}
"""The default traits of each canonical function."""


def _define_functions(category: Category, functions: str, **traits: Any) -> None:
    """Add the space-separated `functions`, with `traits` over the defaults of `category`."""
    fields = _CATEGORY_DEFAULTS.get(category, {}) | traits
    for function in functions.split():
        FUNCTIONS[function] = OpTraits(function, category, **fields)


_define_functions(Category.CONVOLUTION, "conv deform_conv causal_conv")
_define_functions(
    Category.CONVOLUTION, "conv_transpose", flop_formula=flops.count_conv_transpose_flops
)

_define_functions(Category.MATRIX_PRODUCT, "matmul linear")
_define_functions(Category.MATRIX_PRODUCT, "einsum", flop_formula=flops.count_einsum_flops)

_define_functions(
    Category.ATTENTION,
    "attention",
    flop_formula=flops.count_attention_flops,
    setting_inputs=select_inputs_from(3),
)
# "projected_attention" includes the linear layers before and after the attention.
_define_functions(Category.ATTENTION, "projected_attention linear_attention")

_define_functions(Category.RECURRENT, "lstm gru rnn", has_absolute_error=True)

_define_functions(Category.NORMALIZATION, "batch_norm", flop_formula=_BATCH_NORM_FORMULA)
_define_functions(
    Category.NORMALIZATION,
    "layer_norm instance_norm group_norm",
    flop_formula=_NORMALIZATION_FORMULA,
)
_define_functions(Category.NORMALIZATION, "rms_norm", flop_formula=_RMS_NORM_FORMULA)
_define_functions(
    Category.NORMALIZATION, "local_response_norm lp_normalize mean_variance_norm weight_norm"
)

_define_functions(Category.ACTIVATION, "relu relu6 hard_tanh", is_exact=True)
_define_functions(Category.ACTIVATION, "clip", is_exact=True, setting_inputs=_LATER_INPUTS)
_define_functions(Category.ACTIVATION, "leaky_relu prelu rrelu hard_sigmoid hard_swish softsign")
_define_functions(Category.ACTIVATION, "soft_shrink tanh_shrink glu geglu swiglu")
_define_functions(
    Category.ACTIVATION,
    "sigmoid log_sigmoid tanh erf gelu mish softplus elu celu selu",
    has_absolute_error=True,
)
_define_functions(Category.ACTIVATION, "silu", flop_formula=_SILU_FORMULA, has_absolute_error=True)
_define_functions(Category.ACTIVATION, "softmax log_softmax", flop_formula=_SOFTMAX_FORMULA)
_define_functions(Category.ACTIVATION, "maxout scaled_tanh inverse_sigmoid")
_define_functions(Category.ACTIVATION, "threshold shrink", has_threshold=True)

_define_functions(Category.POOLING, "max_pool global_max_pool adaptive_max_pool", is_exact=True)
_define_functions(
    Category.POOLING, "average_pool global_average_pool adaptive_average_pool", is_summation=True
)
_define_functions(Category.POOLING, "lp_pool global_lp_pool max_unpool roi_pool")

_define_functions(Category.REDUCTION, "reduce_max reduce_min", is_exact=True)
_define_functions(
    Category.REDUCTION,
    "reduce_sum reduce_mean reduce_sum_square reduce_l1 reduce_l2 vector_norm variance std",
    is_summation=True,
)
_define_functions(
    Category.REDUCTION, "reduce_prod reduce_log_sum reduce_log_sum_exp reduce_any reduce_all"
)
_define_functions(Category.REDUCTION, "cumsum cumprod log_cumsum_exp")

_define_functions(Category.RESAMPLING, "resize grid_sample", is_interpolation=True)
_define_functions(Category.RESAMPLING, "roi_align sampling_grid")
_define_functions(Category.OTHER, "box_coding anchor_boxes")

_define_functions(Category.ELEMENTWISE, "add sub mul div pow scale add_n mean_n lerp log_add_exp")
_define_functions(Category.ELEMENTWISE, "sqrt rsqrt square reciprocal exp exp2 log log2 log10")
_define_functions(Category.ELEMENTWISE, "sin cos tan asin acos atan atan2 cosh acosh")
_define_functions(
    Category.ELEMENTWISE, "expm1 log1p sinh asinh atanh erfc", has_absolute_error=True
)
_define_functions(Category.ELEMENTWISE, "neg abs maximum minimum", is_exact=True)
_define_functions(
    Category.ELEMENTWISE, "floor ceil round trunc sign", is_exact=True, has_threshold=True
)
_define_functions(Category.ELEMENTWISE, "mod floor_divide", has_threshold=True)
_define_functions(Category.ELEMENTWISE, "logical_and logical_or logical_xor logical_not")
_define_functions(Category.ELEMENTWISE, "bitwise_and bitwise_or bitwise_xor bitwise_not bit_shift")
_define_functions(Category.ELEMENTWISE, "nan_to_num")
_define_functions(Category.ELEMENTWISE, "rotary_embedding", setting_inputs=_LATER_INPUTS)

_define_functions(Category.COMPARISON, "equal not_equal is_nan is_inf is_finite")
_define_functions(Category.COMPARISON, "less less_equal greater greater_equal", has_threshold=True)

_define_functions(Category.SELECTION, "where", is_exact=True, setting_inputs=(0,))
_define_functions(Category.SELECTION, "masked_fill masked_select trilu", is_exact=True)
_define_functions(
    Category.SELECTION,
    "top_k sort max_with_indices min_with_indices",
    is_exact=True,
    is_order_sensitive=True,
)
_define_functions(
    Category.SELECTION,
    "argmax argmin argsort kth_value median hardmax non_max_suppression",
    is_order_sensitive=True,
)
_define_functions(Category.SELECTION, "bucketize", has_threshold=True)
_define_functions(Category.SELECTION, "nonzero unique one_hot")

_define_functions(Category.VIEW, "identity flatten squeeze unsqueeze")
_define_functions(Category.VIEW, "reshape", shape_input=1)

_define_functions(Category.COPY, "transpose dropout", is_data_movement=True)
_define_functions(Category.COPY, "copy", is_data_movement=True, setting_inputs=())
_define_functions(Category.COPY, "cast", is_data_movement=True, has_threshold=True)
_define_functions(Category.COPY, "split", is_data_movement=True, shape_input=1)
_define_functions(Category.COPY, "expand tile", shape_input=1)
_define_functions(Category.COPY, "concat stack", setting_inputs=())
_define_functions(Category.COPY, "cast_like unbind repeat_interleave pad flip roll")
_define_functions(Category.COPY, "depth_to_space space_to_depth bit_cast")
# These write their second input over all or a part of their first.
_define_functions(Category.COPY, "overwrite slice_scatter", setting_inputs=())
_define_functions(Category.COPY, "channel_shuffle image_to_columns", is_exact=False)
# These may add up the updates that have the same index.
_define_functions(
    Category.COPY,
    "scatter_elements scatter_nd index_put index_update",
    is_exact=False,
    setting_inputs=(),
)

_define_functions(Category.LOOKUP, "slice select")
_define_functions(
    Category.LOOKUP,
    "gather gather_elements gather_nd index index_select embedding",
    weight_inputs=(0,),
)

_define_functions(Category.SHAPE, "shape numel")

_define_functions(Category.CONSTANT, "constant", is_exact=True, memory_access=MemoryAccess.NONE)
# "fill" sets each element of its first input to one value.
_define_functions(Category.CONSTANT, "full full_like fill", is_exact=True)
_define_functions(Category.CONSTANT, "range eye window", flop_formula=flops.count_elementwise_flops)

# These ignore the values of their inputs. The "_like" ones take their shape from the first input.
_define_functions(Category.RANDOM, "random_uniform random_normal random_integer random_permutation")
_define_functions(Category.RANDOM, "random_uniform_like random_normal_like random_integer_like")
_define_functions(Category.RANDOM, "random_exponential")
# These take the parameters of their distribution from an input or an attribute.
_define_functions(Category.RANDOM, "bernoulli multinomial poisson sample_distribution")

_define_functions(Category.QUANTIZATION, "quantize fake_quantize", has_threshold=True)
_define_functions(Category.QUANTIZATION, "dequantize", is_exact=True)
_define_functions(Category.QUANTIZATION, "dynamic_quantize requantize")
_define_functions(Category.QUANTIZATION, "choose_quantization_params", is_quantized=False)

_define_functions(Category.CONTROL_FLOW, "if loop scan")

_define_functions(
    Category.OTHER,
    "assert",
    flop_formula=flops.count_no_flops,
    memory_access=MemoryAccess.NONE,
    setting_inputs=_ALL_INPUTS,
)
# "item" converts a tensor of one element to a scalar.
_define_functions(
    Category.OTHER, "item", flop_formula=flops.count_no_flops, setting_inputs=_ALL_INPUTS
)
# "tuple" packs or unpacks several tensors.
_define_functions(Category.OTHER, "tuple", flop_formula=flops.count_no_flops)
