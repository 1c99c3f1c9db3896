"""The traits of Paddle's ops.

Underscores and "2d" or "3d" are ignored in op types, so "add" also declares `add_`. An op that has
the name of its canonical function, such as conv2d or softmax, needs no declaration.
"""

import dataclasses
import math

import onnx_ir as ir

from graphlab.formats.paddle.operation import READ_ONLY_OPS, get_operation, list_indices
from graphlab.model import flops
from graphlab.model.dialect import Dialect, declare_ops, derive_traits
from graphlab.model.flops import OpShapes
from graphlab.model.graph import get_attributes
from graphlab.model.traits import MemoryAccess, OpTraits

_RNN_WEIGHTS_OPERAND = 2


def _count_matmul_flops(op: OpShapes) -> int:
    if op.attributes.get("transpose_x") and len(op.inputs[0]) > 1:
        return flops.FLOPS_PER_MULTIPLY_ADD * op.output_size * op.inputs[0][-2]
    return flops.count_matmul_flops(op)


def _count_addmm_flops(op: OpShapes) -> int:
    """The addend is the first input."""
    return flops.FLOPS_PER_MULTIPLY_ADD * op.output_size * op.inputs[1][-1]


def _count_pooling_flops(op: OpShapes) -> int:
    """The kernel size is the second input, which a full_int_array op provides."""
    if "kernel_size" in op.attributes:  # of pool3d
        return op.output_size * math.prod(op.attributes["kernel_size"])
    kernel = op.node.inputs[1]
    producer = None if kernel is None else kernel.producer()
    if producer is None:
        raise ValueError("the kernel size is not known before the run")
    return op.output_size * math.prod(get_attributes(producer)["value"])


def _refine_pooling(node: ir.Node, traits: OpTraits) -> OpTraits:
    attributes = get_attributes(node)
    function = "max_pool" if attributes.get("pooling_type") == "max" else "average_pool"
    if attributes.get("global_pooling"):
        return derive_traits(f"global_{function}")
    if attributes.get("adaptive"):
        return derive_traits(f"adaptive_{function}")
    return derive_traits(function, flop_formula=_count_pooling_flops)


def _refine_recurrent(node: ir.Node, traits: OpTraits) -> OpTraits:
    """Its lists of states and weights are flattened, so the weights' indices vary."""
    function = {"LSTM": "lstm", "GRU": "gru"}.get(get_attributes(node).get("mode", ""), "rnn")
    weight_inputs = []
    for indices in get_operation(node).arguments[_RNN_WEIGHTS_OPERAND:][:1]:
        weight_inputs += list_indices(indices)
    return derive_traits(function, weight_inputs=tuple(weight_inputs))


_OPS = {
    **declare_ops(
        {
            "conv": "depthwise_conv2d",
            "conv_transpose": "depthwise_conv2d_transpose",
            "matmul": "bmm mv dot",
            "deform_conv": "deformable_conv",
            "silu": "swish",
            "average_pool": "pool2d",
            "reduce_sum": "sum",
            "reduce_mean": "mean",
            "reduce_max": "max amax",
            "reduce_min": "min amin",
            "reduce_log_sum_exp": "logsumexp",
            "vector_norm": "p_norm frobenius_norm",
            "sort": "argsort",
            "bucketize": "searchsorted",
            "non_max_suppression": "nms multiclass_nms3 matrix_nms",
            "sampling_grid": "affine_grid",
            "box_coding": "box_coder yolo_box",
            "anchor_boxes": "prior_box",
            "maximum": "fmax",
            "minimum": "fmin",
            "add": "increment",
            "equal": "isclose",
            "inverse_sigmoid": "logit",
            "scaled_tanh": "stanh",
            "expand": "broadcast_tensors expand_as meshgrid",
            "select": "diag diagonal array_read",
            "stack": "array_to_tensor",
            "shrink": "hardshrink",
            "threshold": "thresholded_relu",
            "gather_elements": "take_along_axis index_sample",
            "scatter_elements": "put_along_axis",
            "scatter_nd": "scatter scatter_nd_add",
            "index_update": "index_add",
            "slice_scatter": "set_value set_value_with_tensor array_write",
            "repeat_interleave": "repeat_interleave_with_tensor_index",
            "unbind": "unstack",
            "space_to_depth": "pixel_unshuffle",
            "image_to_columns": "unfold",
            "reduce_prod": "prod",
            "reduce_any": "any",
            "reduce_all": "all",
            "resize": "nearest_interp linear_interp bilinear_interp bicubic_interp "
            "trilinear_interp",
            "sub": "subtract",
            "mul": "multiply",
            "div": "divide",
            "pow": "elementwise_pow",
            "mod": "remainder",
            "less": "less_than sequence_mask",
            "greater": "greater_than",
            "trilu": "tril triu",
            "identity": "assign assign_out share_data",
            "depth_to_space": "pixel_shuffle",
            "slice": "strided_slice crop",
            "shape": "shape64",
            "constant": "full_int_array assign_value create_array",
            "full": "full_with_tensor full_batch_size_like empty",
            "range": "arange linspace",
            "random_uniform": "uniform",
            "random_normal": "gaussian",
            "random_integer": "randint",
            "quantize": "quantize_linear",
            "dequantize": "dequantize_linear",
            "loop": "while",
        }
    ),
    **declare_ops({"matmul": "matmul"}, flop_formula=_count_matmul_flops),
    **declare_ops(
        {"max_pool": "max_pool2d_with_index"},
        flop_formula=flops.make_pooling_formula("kernel_size"),
        is_order_sensitive=True,
    ),
    **declare_ops({"linear": "addmm"}, flop_formula=_count_addmm_flops, weight_inputs=(2,)),
    **declare_ops({"embedding": "embedding"}, weight_inputs=(1,), setting_inputs=(0,)),
    **declare_ops({"scale": "scale"}, setting_inputs=(1,)),
    **declare_ops({"split": "split_with_num"}, shape_input=None),
    # They run as PyTorch's views.
    **declare_ops(
        {"transpose": "transpose", "expand": "expand", "slice": "slice"},
        memory_access=MemoryAccess.NONE,
    ),
}


class PaddleDialect(Dialect):
    """Paddle's ops. A trailing underscore marks one that is in place."""

    def resolve_traits(self, domain: str, op_type: str) -> OpTraits:
        traits = super().resolve_traits(domain, op_type)
        is_in_place = op_type.endswith("_") and op_type not in READ_ONLY_OPS
        return dataclasses.replace(traits, is_in_place=is_in_place)


DIALECT = PaddleDialect(_OPS, {"pool2d": _refine_pooling, "rnn": _refine_recurrent})
