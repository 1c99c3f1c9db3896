"""The traits of TFLite's ops. An op that is named like a canonical function needs no entry."""

import dataclasses
import functools
import math

import onnx_ir as ir

from graphlab.formats.tflite.records import is_quantized_value
from graphlab.model.dialect import Dialect, declare_ops, derive_traits
from graphlab.model.flops import FLOPS_PER_MULTIPLY_ADD, OpShapes
from graphlab.model.graph import get_input_values
from graphlab.model.traits import Category, OpTraits, select_inputs_from

FUSED_ACTIVATION = "fused_activation_function"
_FUNCTION_BY_ACTIVATION = {
    "RELU": "relu",
    "RELU6": "relu6",
    "RELU_N1_TO_1": "hard_tanh",
    "SIGN_BIT": "sign",
    "TANH": "tanh",
}
_HYBRID_CATEGORIES = (Category.CONVOLUTION, Category.MATRIX_PRODUCT, Category.RECURRENT)
"""With quantized weights and a float input, these quantize that input in each call."""
_LSTM_MATRIX_INPUTS = (1, 2, 3, 4, 5, 6, 7, 8, 16)
_BACKWARD_LSTM_MATRIX_INPUTS = (18, 19, 20, 21, 22, 23, 24, 25, 33)


def _count_filters_last_flops(op: OpShapes) -> int:
    """A depthwise or a 3D filter has the output channels on its last axis."""
    return FLOPS_PER_MULTIPLY_ADD * op.output_size * math.prod(op.weights[0][:-1])


def _count_conv_transpose_flops(op: OpShapes) -> int:
    """Each element of the image, which is input 2, meets the filter for its channel."""
    return FLOPS_PER_MULTIPLY_ADD * math.prod(op.inputs[2]) * math.prod(op.weights[0][:-1])


def _count_custom_conv_transpose_flops(op: OpShapes) -> int:
    return FLOPS_PER_MULTIPLY_ADD * op.input_size * math.prod(op.weights[0][:-1])


def _count_fully_connected_flops(op: OpShapes) -> int:
    """The input is flattened to rows of the weight's width, whatever its last axis is."""
    return FLOPS_PER_MULTIPLY_ADD * op.output_size * op.weights[0][-1]


def _count_batch_matmul_flops(op: OpShapes) -> int:
    inner_axis = -2 if op.attributes.get("adj_x") else -1
    return FLOPS_PER_MULTIPLY_ADD * op.output_size * op.inputs[0][inner_axis]


def _count_pooling_flops(op: OpShapes) -> int:
    return op.output_size * op.attributes["filter_height"] * op.attributes["filter_width"]


_OPS = {
    **declare_ops(
        {
            "add": "STABLEHLO_ADD",
            "bit_cast": "BITCAST",
            "bit_shift": "RIGHT_SHIFT STABLEHLO_SHIFT_LEFT",
            "cast": "STABLEHLO_CONVERT",
            "clip": "RELU_0_TO_1",
            "concat": "CONCATENATION STABLEHLO_CONCATENATE",
            "copy": "DENSIFY",
            "div": "STABLEHLO_DIVIDE",
            "expand": "BROADCAST_TO",
            "fake_quantize": "FAKE_QUANT",
            "flip": "REVERSE_V2 REVERSE_SEQUENCE",
            "full": "FILL",
            "full_like": "ZEROS_LIKE",
            "floor_divide": "FLOOR_DIV",
            "hard_tanh": "RELU_N1_TO_1",
            "if": "STABLEHLO_CASE",
            "local_response_norm": "LOCAL_RESPONSE_NORMALIZATION",
            "loop": "WHILE STABLEHLO_WHILE",
            "lp_normalize": "L2_NORMALIZATION",
            "maximum": "STABLEHLO_MAXIMUM",
            "minimum": "STABLEHLO_MINIMUM",
            "mod": "FLOOR_MOD",
            "mul": "STABLEHLO_MULTIPLY",
            "non_max_suppression": "NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5",
            "nonzero": "WHERE",
            "numel": "RANK",
            "pad": "PADV2 MIRROR_PAD STABLEHLO_PAD",
            "random_normal": "RANDOM_STANDARD_NORMAL",
            "reduce_mean": "MEAN",
            "reduce_sum": "SUM",
            "resize": "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR",
            "rnn": "UNIDIRECTIONAL_SEQUENCE_RNN SVDF",
            "sigmoid": "LOGISTIC",
            "slice": "STRIDED_SLICE",
            "slice_scatter": "DYNAMIC_UPDATE_SLICE",
            "space_to_depth": "SPACE_TO_BATCH_ND",
            "depth_to_space": "BATCH_TO_SPACE_ND",
            "split": "SPLIT_V",
            "stack": "PACK",
            "top_k": "TOPK_V2",
            "unbind": "UNPACK",
            "unsqueeze": "EXPAND_DIMS",
            "where": "SELECT SELECT_V2",
        }
    ),
    **declare_ops({"conv": "DEPTHWISE_CONV_2D"}, flop_formula=_count_filters_last_flops),
    **declare_ops(
        {"conv_transpose": "TRANSPOSE_CONV CONV_3D_TRANSPOSE"},
        flop_formula=_count_conv_transpose_flops,
        setting_inputs=(0,),
        shape_input=0,
    ),
    **declare_ops(
        {"conv_transpose": "Convolution2DTransposeBias"},
        flop_formula=_count_custom_conv_transpose_flops,
    ),
    **declare_ops({"linear": "FULLY_CONNECTED"}, flop_formula=_count_fully_connected_flops),
    **declare_ops({"matmul": "BATCH_MATMUL"}, flop_formula=_count_batch_matmul_flops),
    **declare_ops(
        {"average_pool": "AVERAGE_POOL_2D", "lp_pool": "L2_POOL_2D", "max_pool": "MAX_POOL_2D"},
        flop_formula=_count_pooling_flops,
    ),
    **declare_ops({"lstm": "LSTM UNIDIRECTIONAL_SEQUENCE_LSTM"}, weight_inputs=_LSTM_MATRIX_INPUTS),
    **declare_ops(
        {"lstm": "BIDIRECTIONAL_SEQUENCE_LSTM"},
        weight_inputs=_LSTM_MATRIX_INPUTS + _BACKWARD_LSTM_MATRIX_INPUTS,
    ),
    **declare_ops({"rnn": "BIDIRECTIONAL_SEQUENCE_RNN"}, weight_inputs=(1, 2, 5, 6)),
    # These take their axis or their indices first.
    **declare_ops(
        {"split": "SPLIT"}, setting_inputs=(0,), shape_input=None, is_data_movement=False
    ),
    **declare_ops({"embedding": "EMBEDDING_LOOKUP"}, setting_inputs=(0,), weight_inputs=(1,)),
    **declare_ops({"non_max_suppression": "TFLite_Detection_PostProcess"}),
    **declare_ops({"identity": "READ_VARIABLE"}, is_data_movement=False),
    **declare_ops({"overwrite": "ASSIGN_VARIABLE"}),
    **declare_ops({"tuple": "CALL_ONCE VAR_HANDLE"}, setting_inputs=select_inputs_from(0)),
}


class TfliteDialect(Dialect):
    """Any op may have a fused activation or quantized operands, so one refiner serves them all."""

    def get_traits(self, node: ir.Node) -> OpTraits:
        traits = super().get_traits(node)
        if node.op_type == "CONV_3D":  # its key is that of CONV_2D
            traits = derive_traits("conv", flop_formula=_count_filters_last_flops)
        is_quantized = any(map(is_quantized_value, (*get_input_values(node), *node.outputs)))
        if traits.function == "dequantize" and not is_quantized:
            return derive_traits("cast", has_threshold=False)  # it widens a float16 weight
        if traits.function == "quantize" and node.inputs and is_quantized_value(node.inputs[0]):
            return derive_traits("requantize")
        fused_functions: tuple[str, ...] = ()
        activation = node.attributes.get(FUSED_ACTIVATION)
        # In a recurrent op, the attribute is the activation of the cell.
        if activation is not None and traits.category is not Category.RECURRENT:
            if activation.value in _FUNCTION_BY_ACTIVATION:
                fused_functions = (_FUNCTION_BY_ACTIVATION[activation.value],)
        is_hybrid = (
            is_quantized
            and traits.category in _HYBRID_CATEGORIES
            and not any(map(is_quantized_value, node.outputs))
        )
        return _refine_traits(traits, fused_functions, is_quantized, is_hybrid)


@functools.lru_cache(maxsize=1024)
def _refine_traits(
    traits: OpTraits, fused_functions: tuple[str, ...], is_quantized: bool, is_hybrid: bool
) -> OpTraits:
    return dataclasses.replace(
        traits,
        fused_functions=fused_functions,
        is_data_movement=traits.is_data_movement and not fused_functions,
        is_quantized=traits.is_quantized or is_quantized,
        is_dynamically_quantized=is_hybrid,
    )


DIALECT = TfliteDialect(_OPS)
