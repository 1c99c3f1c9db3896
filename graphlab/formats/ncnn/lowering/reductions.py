"""Rules for the ops that combine the elements along some axes.

ncnn rejects a Reduction or a Softmax without `fixbug0`, which marks its current axis numbering.
"""

import onnx_ir as ir

from graphlab.formats.ncnn.layers import REDUCTIONS
from graphlab.formats.ncnn.lowering.net import NetBuilder
from graphlab.formats.ncnn.lowering.numerics import emit_binary
from graphlab.formats.ncnn.lowering.views import merge_axes_around
from graphlab.formats.onnx.lowering import op_params
from graphlab.formats.onnx.lowering.lowerer import Blob
from graphlab.rewriting.pass_types import require, rule

_OPERATION_BY_OP_TYPE = {
    "ReduceSum": "sum",
    "ReduceSumSquare": "sumsquare",
    "ReduceMean": "mean",
    "ReduceMax": "max",
    "ReduceMin": "min",
    "ReduceProd": "prod",
    "ReduceL1": "l1",
    "ReduceL2": "l2",
    "ReduceLogSum": "logsum",
}
_MAX_CUMULATIVE_SUM_RANK = 3


@rule(*_OPERATION_BY_OP_TYPE, "ReduceLogSumExp")
def lower_reduction(node: ir.Node, net: NetBuilder) -> Blob:
    """A Reduction layer. The axes are renumbered for the blob, which has no batch axis."""
    x = node.inputs[0]
    view, blob_axes = net.choose_multi_axis_view(x, op_params.parse_reduced_axes(node, net))
    output_sizes = list(net.get_view_shape(x, view))
    for axis in blob_axes:
        output_sizes[axis] = 1

    blob = net.materialize_view(x, view)
    if node.op_type == "ReduceLogSumExp":
        output = _emit_log_sum_exp(blob, blob_axes, net)
    else:
        output = emit_reduction(_OPERATION_BY_OP_TYPE[node.op_type], blob, blob_axes, net)
    return Blob(output, tuple(output_sizes))


@rule("Softmax", "LogSoftmax")
def lower_softmax(node: ir.Node, net: NetBuilder) -> Blob:
    """Softmax has a layer, and LogSoftmax(x) is x - LogSumExp(x).

    The logarithm of a Softmax would turn small scores into -infinity.
    """
    x = node.inputs[0]
    view, axis = net.choose_view(x, op_params.parse_softmax_axis(node, net))
    if node.op_type == "Softmax":
        return net.emit_op_layer("Softmax", node, view, axis=axis, fixbug0=1)
    # The maximum is not added back: for large scores, that would round the logarithm away.
    blob = net.materialize_view(x, view)
    maximum = emit_reduction("max", blob, [axis], net)
    shifted = emit_binary("sub", blob, maximum, net)
    log_sum = emit_reduction("logsumexp", shifted, [axis], net)
    return net.wrap_output(node, emit_binary("sub", shifted, log_sum, net), view)


@rule("CumSum")
def lower_cumulative_sum(node: ir.Node, net: NetBuilder) -> Blob:
    """A running sum along one axis."""
    x = node.inputs[0]
    onnx_axis = net.scalar(node.inputs[1]) % net.rank(x)
    view, axis = net.choose_view(x, onnx_axis)
    if len(view) > _MAX_CUMULATIVE_SUM_RANK:
        view, axis = merge_axes_around(onnx_axis, net.rank(x)), 1
    has_options = node.attributes.get_int("exclusive") or node.attributes.get_int("reverse")
    require(not has_options, "it only sums forwards, and includes each element")
    return net.emit_op_layer("CumulativeSum", node, view, axis=axis)


def emit_reduction(operation: str, blob: ir.Value, axes: list[int], net: NetBuilder) -> ir.Value:
    return net.emit_layer(
        "Reduction",
        blob,
        operation=REDUCTIONS.index(operation),
        reduce_all=0,
        axes=axes,
        keepdims=1,
        fixbug0=1,
    )


def _emit_log_sum_exp(blob: ir.Value, axes: list[int], net: NetBuilder) -> ir.Value:
    """The maximum is subtracted first, or exp would overflow."""
    maximum = emit_reduction("max", blob, axes, net)
    shifted = emit_binary("sub", blob, maximum, net)
    log_sum = emit_reduction("logsumexp", shifted, axes, net)
    return emit_binary("add", log_sum, maximum, net)
