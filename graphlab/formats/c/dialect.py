"""The traits of the C kernels. Their attributes hold the sizes, with the channels last."""

import math

import onnx_ir as ir

from graphlab.formats.c.calls import CONVOLUTIONS
from graphlab.model import flops
from graphlab.model.dialect import Dialect, declare_ops, derive_traits
from graphlab.model.flops import FLOPS_PER_MULTIPLY_ADD, OpShapes
from graphlab.model.graph import get_attributes
from graphlab.model.traits import OpTraits

_WEIGHT_INPUT = 1
_BIAS_INPUT = 2
_RESIDUAL_INPUT = 3
_IMAGE_RANK = 4
_RELU_RANGE = [0, math.inf]
# The scale and the bias are separate calls, which count the other two operations of a layer norm.
_NORMALIZE_FORMULA = flops.make_elementwise_formula(3)


def _count_filter_elements(node: ir.Node) -> int:
    """Return the size of a convolution's weight, without the padding of its panels."""
    attributes = get_attributes(node)
    channel_pair_count = attributes["in"][-1] * attributes["out"][-1] // attributes["groups"]
    return channel_pair_count * math.prod(attributes["kernel"])


def _count_conv_flops(op: OpShapes) -> int:
    """The weight is applied once per output pixel, or per input pixel if it is transposed."""
    image_shape = op.attributes["in" if "spread" in op.attributes else "out"]
    return FLOPS_PER_MULTIPLY_ADD * math.prod(image_shape[:-1]) * _count_filter_elements(op.node)


def _count_matmul_flops(op: OpShapes) -> int:
    return FLOPS_PER_MULTIPLY_ADD * op.output_size * op.attributes["depth"]


def _count_recurrent_flops(op: OpShapes) -> int:
    """Each gate's input gets one row of R h. The layer before it counts W x."""
    return FLOPS_PER_MULTIPLY_ADD * op.input_size * op.attributes["hidden"]


def _refine_convolution(node: ir.Node, traits: OpTraits) -> OpTraits:
    attributes = get_attributes(node)
    is_single_row = attributes["in"][:2] == [1, 1] and len(attributes["shape"]) < _IMAGE_RANK
    if "spread" in attributes:
        function = "conv_transpose"
    elif is_single_row and attributes["kernel"] == [1, 1] and attributes["groups"] == 1:
        function = "linear"  # lowered to a 1 × 1 convolution whose pixels are the matrix's rows
    else:
        function = "conv"

    fused_functions = []
    if len(node.inputs) > _RESIDUAL_INPUT:
        fused_functions.append("add")
    if attributes.get("range") == _RELU_RANGE:
        fused_functions.append("relu")
    elif "activation" in attributes:
        fused_functions.append(attributes["activation"].lower())
    return derive_traits(
        function, flop_formula=_count_conv_flops, fused_functions=tuple(fused_functions)
    )


def _refine_clip(node: ir.Node, traits: OpTraits) -> OpTraits:
    bounds = [node.attributes.get_float("a"), node.attributes.get_float("b")]
    return derive_traits("relu") if bounds == _RELU_RANGE else traits


def _refine_sum(node: ir.Node, traits: OpTraits) -> OpTraits:
    """A mean is a sum with the factor 1 / size."""
    is_sum = node.attributes.get_float("factor", 1.0) == 1
    return traits if is_sum else derive_traits("reduce_mean")


_OPS = {
    **declare_ops(
        {
            "scale": "affine",
            "gelu": "gelu_tanh",
            "silu": "swish",
            "nan_to_num": "nan_to",
            "reduce_prod": "reduce_product",
            "resize": "resample",
            "cast": "from_integers to_integers",
            "identity": "check_range",
            "argsort": "top_indices",
            "mod": "fmod",
            "is_inf": "is_either",
            "masked_fill": "keep_if keep_unless",
            "where": "merge_bits",
        }
    ),
    **declare_ops(
        {"conv": "conv conv_plain pointwise depthwise winograd", "conv_transpose": "deconv"},
        flop_formula=_count_conv_flops,
    ),
    **declare_ops({"matmul": "matmul"}, flop_formula=_count_matmul_flops),
    **declare_ops(
        {"max_pool": "max_pool", "average_pool": "average_pool"},
        flop_formula=flops.make_pooling_formula("kernel"),
    ),
    **declare_ops(
        {"lstm": "lstm", "gru": "gru", "rnn": "rnn"},
        flop_formula=_count_recurrent_flops,
        weight_inputs=(1,),
    ),
    **declare_ops({"layer_norm": "normalize"}, flop_formula=_NORMALIZE_FORMULA),
}


class CDialect(Dialect):
    """The C kernels, whose convolutions have padded weights and always a bias."""

    def count_weight_elements(self, node: ir.Node, index: int, tensor: ir.TensorProtocol) -> int:
        if node.op_type not in CONVOLUTIONS:
            return tensor.size
        if index == _WEIGHT_INPUT:
            return _count_filter_elements(node)
        if index == _BIAS_INPUT and not tensor.numpy().any():
            return 0  # the lowering adds zeros to a layer that has no bias
        return tensor.size


DIALECT = CDialect(
    _OPS,
    {
        **dict.fromkeys(CONVOLUTIONS, _refine_convolution),
        "clip": _refine_clip,
        "reduce_sum": _refine_sum,
    },
)
