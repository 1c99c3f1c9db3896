"""The traits of ncnn's layers. A layer's inputs are its blobs, and then its weights.

"1D" and "3D" are ignored in op types. A layer that has the name of its canonical function, such as
BatchNorm or Softmax, needs no declaration.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import onnx_ir as ir

from graphlab.formats.ncnn import layers
from graphlab.formats.ncnn.buffers import get_layer_buffers
from graphlab.model import flops
from graphlab.model.dialect import Dialect, TraitRefiner, declare_ops, derive_traits
from graphlab.model.flops import FLOPS_PER_MULTIPLY_ADD, OpShapes
from graphlab.model.traits import OpTraits

# Each list is indexed by the layer's parameter that selects its function.
_ELTWISE_OPERATIONS = ["mul", "add", "max"]
_POOLING_TYPES = ["max_pool", "average_pool"]
_REDUCTIONS = """reduce_sum reduce_l1 reduce_sum_square reduce_mean reduce_max reduce_min
    reduce_prod reduce_l1 reduce_l2 reduce_log_sum reduce_log_sum_exp""".split()

_MATRIX_ROLES = ("weight", "projection", "A", "B")
_QUANTIZATION_SCALE_ROLES = ("_scale", "_scales")
_CACHE_BLOB_COUNT = 2
_GATE_COUNTS = {"LSTM": 4, "GRU": 3, "RNN": 1}
# PyTorch and ONNX have one bias for the input, and one for the hidden state.
_BIASES_PER_GATE = 2


def _count_deconvolution_flops(op: OpShapes) -> int:
    """The whole weight is applied once per input pixel. A blob has no batch axis."""
    pixel_count = math.prod(op.inputs[0][1:])
    return FLOPS_PER_MULTIPLY_ADD * pixel_count * math.prod(op.weights[0])


def _count_deformable_conv_flops(op: OpShapes) -> int:
    """The weight follows the offsets and the optional mask, so its index varies."""
    pixel_count = math.prod(op.outputs[0][1:])
    return FLOPS_PER_MULTIPLY_ADD * pixel_count * op.attributes["weight_data_size"]


def _count_gemm_flops(op: OpShapes) -> int:
    """If A is a weight, the first input is B."""
    if op.attributes.get("constantA"):
        return FLOPS_PER_MULTIPLY_ADD * op.output_size * op.attributes["constantK"]
    column_axis = 0 if op.attributes.get("output_transpose") else -1
    return FLOPS_PER_MULTIPLY_ADD * op.input_size * op.outputs[0][column_axis]


def _count_pooling_flops(op: OpShapes) -> int:
    settings = layers.LayerParams(op.node)
    kernel = [settings[f"kernel_{axis}"] for axis in layers.get_spatial_axes(op.node.op_type)]
    return op.output_size * math.prod(kernel)


def _count_multi_head_attention_flops(op: OpShapes) -> int:
    """The blobs are one to three operands, then the optional mask and cache."""
    operand_count = len(op.inputs) - len(get_layer_buffers(op.node))
    if op.attributes.get("attn_mask"):
        operand_count -= 1
    if op.attributes.get("kv_cache"):
        operand_count -= _CACHE_BLOB_COUNT
    return flops.count_projected_attention_flops(op, op.inputs[:operand_count], sequence_axis=-2)


def _get_choice(node: ir.Node, parameter: str, choices: Sequence[str]) -> str | None:
    """Return the item of `choices` that `parameter` selects, or None if it is out of range."""
    attribute = node.attributes.get(parameter)
    index = 0 if attribute is None else attribute.value
    return choices[index] if isinstance(index, int) and 0 <= index < len(choices) else None


def _make_operation_refiner(parameter: str, operations: Sequence[str]) -> TraitRefiner:
    """Return the refiner of a layer whose `parameter` selects one of `operations`."""

    def refine_operation(node: ir.Node, traits: OpTraits) -> OpTraits:
        operation = _get_choice(node, parameter, operations)
        return traits if operation is None else DIALECT.get_traits_by_op_type(operation)

    return refine_operation


def _refine_pooling(node: ir.Node, traits: OpTraits) -> OpTraits:
    function = _get_choice(node, "pooling_type", _POOLING_TYPES)
    if function is None:
        return traits
    settings = layers.LayerParams(node)
    if settings.global_pooling:
        return derive_traits(f"global_{function}")
    if settings.adaptive_pooling:
        return derive_traits(f"adaptive_{function}")
    return derive_traits(function, flop_formula=_count_pooling_flops)


def _refine_relu(node: ir.Node, traits: OpTraits) -> OpTraits:
    return derive_traits("leaky_relu") if layers.LayerParams(node).slope else traits


def _refine_dropout(node: ir.Node, traits: OpTraits) -> OpTraits:
    """In inference, the layer multiplies its input by `scale`."""
    scale = node.attributes.get("scale")
    return traits if scale is None or scale.value == 1 else derive_traits("scale")


def _refine_linear_layer(node: ir.Node, traits: OpTraits) -> OpTraits:
    """A convolution or an InnerProduct may have an activation, and may be quantised."""
    if "int8_scale_term" in node.attributes:
        traits = _refine_weighted_layer(node, traits)
    activation = _get_choice(node, "activation_type", layers.ACTIVATIONS)
    if activation in (None, "none"):
        return traits
    return _fuse_activation(traits, activation)


@functools.cache
def _fuse_activation(traits: OpTraits, activation: str) -> OpTraits:
    return dataclasses.replace(traits, fused_functions=(activation,))


def _refine_weighted_layer(node: ir.Node, traits: OpTraits) -> OpTraits:
    """The layer's parameters decide which weights and quantisation scales it has."""
    buffers = get_layer_buffers(node)
    weight_inputs = []
    scale_inputs = []
    for index, buffer in enumerate(buffers, start=len(node.inputs) - len(buffers)):
        if buffer.role.endswith(_MATRIX_ROLES):
            weight_inputs.append(index)
        elif buffer.role.endswith(_QUANTIZATION_SCALE_ROLES):
            scale_inputs.append(index)
    return dataclasses.replace(
        traits,
        weight_inputs=tuple(weight_inputs) or traits.weight_inputs,
        setting_inputs=(*traits.setting_inputs, *scale_inputs),
        is_quantized=bool(scale_inputs),
        has_internal_scales=bool(scale_inputs),
    )


_OPS = {
    **declare_ops(
        {
            "conv": "Convolution ConvolutionDepthWise",
            "attention": "SDPA",
            "local_response_norm": "LRN",
            "lp_normalize": "Normalize",
            "mean_variance_norm": "MVN",
            "silu": "Swish",
            "softplus": "BNLL",
            "max_pool": "Pooling",
            "adaptive_max_pool": "SPP",
            "global_average_pool": "StatisticsPooling",
            "roi_pool": "ROIPooling PSROIPooling",
            "reduce_sum": "Reduction",
            "cumsum": "CumulativeSum",
            "resize": "Interp",
            "abs": "AbsVal UnaryOp",
            "add": "Bias BinaryOp",
            "mul": "Eltwise",
            "pow": "Power",
            "rotary_embedding": "RotaryEmbed",
            "non_max_suppression": "DetectionOutput YoloDetectionOutput Yolov3DetectionOutput",
            "identity": "Noop MemoryData",
            "split": "Slice",
            "slice": "Crop",
            "unsqueeze": "ExpandDims",
            "copy": "DeepCopy Packing",
            "transpose": "Permute",
            "pad": "Padding",
            "depth_to_space": "PixelShuffle",
            "space_to_depth": "Reorg",
            "channel_shuffle": "ShuffleChannel",
            "image_to_columns": "Unfold",
            "slice_scatter": "CopyTo",
        }
    ),
    # The operations of BinaryOp. A leading "r" swaps the operands.
    # Split gives one blob to several consumers. The layer that splits a blob is Slice.
    **declare_ops({"identity": "Split"}, is_fan_out=True),
    **declare_ops(
        {
            "maximum": "max",
            "minimum": "min",
            "sub": "rsub",
            "div": "rdiv",
            "pow": "rpow",
            "atan2": "ratan2",
            "mod": "fmod rfmod remainder rremainder",
            "floor_divide": "rfloor_divide",
        }
    ),
    **declare_ops(
        {"conv_transpose": "Deconvolution DeconvolutionDepthWise"},
        flop_formula=_count_deconvolution_flops,
    ),
    **declare_ops({"deform_conv": "DeformableConv2D"}, flop_formula=_count_deformable_conv_flops),
    # It flattens its input, so each row of the weight acts as a filter.
    **declare_ops({"linear": "InnerProduct"}, flop_formula=flops.count_conv_flops),
    **declare_ops({"linear": "Gemm"}, flop_formula=_count_gemm_flops),
    **declare_ops(
        {"projected_attention": "MultiHeadAttention"},
        flop_formula=_count_multi_head_attention_flops,
    ),
    **declare_ops({"embedding": "Embed"}, weight_inputs=(1,), setting_inputs=(0,)),
}

_LINEAR_LAYERS = """Convolution ConvolutionDepthWise Deconvolution DeconvolutionDepthWise
    DeformableConv2D InnerProduct""".split()
_WEIGHTED_LAYERS = "Gemm MultiHeadAttention LSTM GRU RNN Embed".split()


class NcnnDialect(Dialect):
    """ncnn's layers, whose recurrent ones store the sum of two bias vectors."""

    def count_weight_elements(self, node: ir.Node, index: int, tensor: ir.TensorProtocol) -> int:
        gate_count = _GATE_COUNTS.get(node.op_type)
        if gate_count is None:
            return tensor.size
        input_weight_index = self.get_traits(node).weight_inputs[0]
        if index != input_weight_index + 1:
            return tensor.size
        direction_count, _, hidden_size = tensor.shape.numpy()
        return direction_count * gate_count * _BIASES_PER_GATE * hidden_size


DIALECT: Dialect = NcnnDialect(
    _OPS,
    {
        **dict.fromkeys(_LINEAR_LAYERS, _refine_linear_layer),
        **dict.fromkeys(_WEIGHTED_LAYERS, _refine_weighted_layer),
        "BinaryOp": _make_operation_refiner("op_type", layers.BINARY_OPERATIONS),
        "UnaryOp": _make_operation_refiner("op_type", layers.UNARY_OPERATIONS),
        "Eltwise": _make_operation_refiner("op_type", _ELTWISE_OPERATIONS),
        "Reduction": _make_operation_refiner("operation", _REDUCTIONS),
        "Pooling": _refine_pooling,
        "ReLU": _refine_relu,
        "Dropout": _refine_dropout,
    },
)
