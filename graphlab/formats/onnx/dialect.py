"""The traits of ONNX's ops, and of ONNX Runtime's in the domain com.microsoft.

An op that has the name of its canonical function, such as Relu or MatMul, needs no declaration.
"""

import dataclasses
import math
import re

import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.model import flops
from graphlab.model.dialect import Dialect, declare_ops
from graphlab.model.flops import FLOPS_PER_MULTIPLY_ADD, OpShapes
from graphlab.model.graph import get_constant_tensor
from graphlab.model.traits import OpTraits, select_inputs_from

_QUANTIZED_OP_TYPE = re.compile("[Qq]uantize|Integer|QLinear|NBits|QGemm|QAttention")
_DYNAMICALLY_QUANTIZED_OP_TYPES = ("DynamicQuantizeMatMul", "DynamicQuantizeLSTM", "QAttention")
_TRAINING_MODE_INPUT = 2
_PACKED_MATMUL_OP_TYPES = ("MatMulNBits", "MatMulBnb4")


def _count_linear_attention_flops(op: OpShapes) -> int:
    """Each token adds an outer product to the state, and its query reads the state.

    The delta rule reads the state once more.
    """
    key_width = op.inputs[1][-1] // op.attributes["kv_num_heads"]
    uses_delta_rule = "delta" in op.attributes.get("update_rule", "gated_delta")
    state_pass_count = 2 if uses_delta_rule else 1
    value_size = math.prod(op.inputs[2])
    return FLOPS_PER_MULTIPLY_ADD * key_width * (state_pass_count * value_size + op.output_size)


def _count_fused_attention_flops(op: OpShapes) -> int:
    """One matrix projects the input to queries, keys and values. Two products follow."""
    projection_count = op.input_size * op.weights[0][-1]
    product_count = 2 * op.output_size * op.inputs[0][-2]
    return FLOPS_PER_MULTIPLY_ADD * (projection_count + product_count)


def _count_cached_attention_flops(op: OpShapes) -> int:
    """Two products with all keys, which the second output lists with those of the cache."""
    key_count = op.outputs[1][-2]
    return FLOPS_PER_MULTIPLY_ADD * 2 * op.output_size * key_count


def _refine_fused_activation(node: ir.Node, traits: OpTraits) -> OpTraits:
    """ONNX Runtime's fused layers name the op type of their activation in an attribute."""
    attribute = node.attributes.get("activation")
    if attribute is None or not isinstance(attribute.value, str):
        return traits
    activation = DIALECT.get_traits_by_op_type(attribute.value).function
    return dataclasses.replace(traits, fused_functions=(activation,))


_OPS = {
    **declare_ops(
        {
            "conv": "FusedConv NhwcConv NhwcFusedConv",
            "conv_transpose": "ConvTransposeWithDynamicPads",
            "causal_conv": "CausalConvWithState VarlenCausalConvWithState",
            "matmul": "GroupedMatMul MatMulInteger16 SparseToDenseMatMul",
            "attention": "FlexAttention",
            "lstm": "AttnLSTM",
            "batch_norm": "BatchNormalization",
            "layer_norm": "LayerNormalization SkipLayerNormalization EmbedLayerNormalization "
            "QEmbedLayerNormalization QOrderedLayerNormalization",
            "instance_norm": "InstanceNormalization",
            "group_norm": "GroupNormalization SkipGroupNorm",
            "rms_norm": "RMSNormalization SimplifiedLayerNormalization GatedRMSNorm "
            "SkipSimplifiedLayerNormalization BranchwiseRMSNorm RMSNormRotary",
            "local_response_norm": "LRN",
            "lp_normalize": "LpNormalization Normalizer",
            "mean_variance_norm": "MeanVarianceNormalization",
            "silu": "Swish ScaledSiLU",
            "gelu": "FastGelu QuickGelu BiasGelu QOrderedGelu",
            "geglu": "BiasSplitGelu",
            "softmax": "BiasSoftmax",
            "threshold": "ThresholdedRelu",
            "roi_pool": "MaxRoiPool",
            "roi_align": "CropAndResize",
            "reduce_sum": "ReduceSumInteger",
            "resize": "Upsample",
            "add": "BiasAdd",
            "add_n": "Sum",
            "mean_n": "Mean",
            "logical_and": "And",
            "logical_or": "Or",
            "logical_xor": "Xor",
            "logical_not": "Not",
            "rotary_embedding": "GemmaRotaryEmbedding MRotaryEmbedding",
            "less_equal": "LessOrEqual",
            "greater_equal": "GreaterOrEqual",
            "masked_select": "Compress",
            "unsqueeze": "ExpandDims",
            "unbind": "SplitToSequence",
            "dropout": "BiasDropout BitmaskDropout BitmaskBiasDropout",
            "scatter_elements": "Scatter",
            "slice_scatter": "TensorScatter",
            "gather": "GatherBlockQuantized GatherPacked",
            "embedding": "TorchEmbedding",
            "numel": "Size",
            "eye": "EyeLike",
            "window": "BlackmanWindow HammingWindow HannWindow",
            "quantize": "QuantizeLinear QuantizeBFP QuantizeWithOrder",
            "dequantize": "DequantizeLinear DequantizePacked DequantizeBFP DequantizeWithOrder",
            "dynamic_quantize": "DynamicQuantizeLinear",
            "scan": "SequenceMap",
        }
    ),
    **declare_ops(
        {
            "linear": "Gemm FusedGemm GemmFloat8",
            "matmul": "FusedMatMul FusedMatMulActivation TransposeMatMul",
        },
        flop_formula=flops.count_gemm_flops,
    ),
    **declare_ops({"linear": "GemmFastGelu"}, fused_functions=("gelu",)),
    **declare_ops({"deform_conv": "DeformConv"}, setting_inputs=(2, 4)),
    **declare_ops(
        {
            "max_pool": "MaxPool NhwcMaxPool MaxpoolWithMask",
            "average_pool": "AveragePool QLinearAveragePool",
            "lp_pool": "LpPool",
        },
        flop_formula=flops.make_pooling_formula("kernel_shape"),
    ),
    # The sequence lengths and the initial states are not parameters. The peepholes are.
    **declare_ops({"lstm": "LSTM", "gru": "GRU", "rnn": "RNN"}, setting_inputs=(4, 5, 6)),
    **declare_ops(
        {"linear_attention": "LinearAttention"}, flop_formula=_count_linear_attention_flops
    ),
    **declare_ops(
        {"attention": "MultiHeadAttention PackedMultiHeadAttention"},
        setting_inputs=select_inputs_from(4),
    ),
    **declare_ops(
        {"attention": "GroupQueryAttention SparseAttention"},
        flop_formula=_count_cached_attention_flops,
    ),
    **declare_ops(
        {
            "attention": "PagedAttention SparsePagedAttention DynamicSparseAttention "
            "DecoderMaskedMultiHeadAttention",
            "projected_attention": "DecoderAttention LongformerAttention QOrderedAttention "
            "QOrderedLongformerAttention",
            "linear_attention": "GatedDeltaNet",
            "matmul": "MatMulNBitsMlp MatMulNBitsQkv MatMulNBitsQLoRA",
        },
        flop_formula=flops.count_elementwise_flops,  # these have no formula of their own yet
    ),
    **declare_ops(
        {"projected_attention": "QAttention PackedAttention DecoderMaskedSelfAttention"},
        flop_formula=_count_fused_attention_flops,
        weight_inputs=(1,),
        setting_inputs=select_inputs_from(3),
    ),
    # Unlike other dialects' maximum and minimum, these are tested for ties by the diff.
    **declare_ops({"maximum": "Max", "minimum": "Min"}, is_order_sensitive=True),
    **declare_ops({"resize": "Resize"}, shape_input=3),
    **declare_ops({"full": "ConstantOfShape"}, shape_input=0),
    **declare_ops({"dropout": "Dropout"}, may_be_random=True),
    # In quantised ops, the settings are the scales and the zero points.
    **declare_ops(
        {"conv": "QLinearConv", "matmul": "QLinearMatMul"},
        weight_inputs=(3,),
        setting_inputs=(1, 2, 4, 5, 6, 7),
    ),
    **declare_ops(
        {"linear": "QGemm"},
        flop_formula=flops.count_gemm_flops,
        weight_inputs=(3,),
        setting_inputs=(1, 2, 4, 5, 7, 8),
    ),
    **declare_ops({"matmul": "QOrderedMatMul"}, weight_inputs=(2,), setting_inputs=(1, 3, 4, 7)),
    **declare_ops(
        {
            "conv": "ConvInteger",
            "matmul": "MatMulInteger DynamicQuantizeMatMul MatMulBnb4 MatMulFpQ4 MatMulPacked "
            "MatMulBlockQuantizedFp4Weight MatMulBlockQuantizedFp8Weight",
        },
        setting_inputs=(2, 3),
    ),
    **declare_ops({"matmul": "MatMulNBits"}, setting_inputs=(2, 3, 4)),
    **declare_ops({"matmul": "MatMulIntegerToFloat"}, setting_inputs=(2, 3, 4, 5)),
    **declare_ops({"lstm": "DynamicQuantizeLSTM"}, setting_inputs=(4, 5, 6, 8, 9, 10, 11)),
    **declare_ops({"add": "QLinearAdd", "mul": "QLinearMul"}, setting_inputs=(1, 2, 4, 5, 6, 7)),
    **declare_ops({"mul": "MulInteger"}, setting_inputs=(1, 3)),
    **declare_ops({"where": "QLinearWhere"}, setting_inputs=(0, 2, 3, 5, 6, 7, 8)),
    **declare_ops(
        {
            "sigmoid": "QLinearSigmoid",
            "leaky_relu": "QLinearLeakyRelu",
            "softmax": "QLinearSoftmax",
            "global_average_pool": "QLinearGlobalAveragePool",
            "reduce_mean": "QLinearReduceMean",
        },
        setting_inputs=select_inputs_from(1),
    ),
    **declare_ops({"concat": "QLinearConcat"}, setting_inputs=(0, 1)),
}


class OnnxDialect(Dialect):
    """The ops of all ONNX domains, which are identified by their op type alone where possible."""

    def resolve_traits(self, domain: str, op_type: str) -> OpTraits:
        if (domain, op_type) == ("com.microsoft", "Attention"):
            # It projects its input, unlike the standard op of that name.
            return super().resolve_traits(domain, "PackedAttention")
        traits = super().resolve_traits(domain, op_type)
        if not _QUANTIZED_OP_TYPE.search(op_type):
            return traits
        is_dynamic = op_type in _DYNAMICALLY_QUANTIZED_OP_TYPES
        return dataclasses.replace(traits, is_quantized=True, is_dynamically_quantized=is_dynamic)

    def is_sampling_enabled(self, node: ir.Node) -> bool:
        if node.op_type != "Dropout":
            return True
        if len(node.inputs) <= _TRAINING_MODE_INPUT or node.inputs[_TRAINING_MODE_INPUT] is None:
            return False
        training_mode = get_constant_tensor(node.inputs[_TRAINING_MODE_INPUT])
        try:
            return training_mode is None or bool(training_mode.numpy().any())
        except GraphlabError:  # the file with the data is missing
            return True

    def count_weight_elements(self, node: ir.Node, index: int, tensor: ir.TensorProtocol) -> int:
        if node.op_type in _PACKED_MATMUL_OP_TYPES and index == 1:
            # Each byte holds several elements of a [K, N] matrix.
            return node.attributes.get_int("K", 0) * node.attributes.get_int("N", 0)
        return tensor.size


DIALECT = OnnxDialect(
    _OPS,
    dict.fromkeys(
        ["FusedConv", "NhwcFusedConv", "FusedGemm", "FusedMatMulActivation"],
        _refine_fused_activation,
    ),
)
