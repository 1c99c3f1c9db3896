"""Rules for the ops that create data from sizes that are known only at run time.

No layer does that. But Interp resizes one pixel to a size expression, which gives a vector of ones.
Its sum is the size, its running sum is a range, and a product with it expands a tensor.
"""

import numpy as np
import onnx_ir as ir

from graphlab.formats.ncnn.layers import ResizeType
from graphlab.formats.ncnn.lowering.formulas import Formula
from graphlab.formats.ncnn.lowering.net import NetBuilder
from graphlab.formats.ncnn.lowering.numerics import Operand, emit_binary
from graphlab.formats.ncnn.lowering.reductions import emit_reduction
from graphlab.formats.ncnn.lowering.shape_expressions import derive_formulas
from graphlab.formats.ncnn.lowering.views import list_non_unit_axes, require_blob_rank
from graphlab.formats.onnx.lowering.lowerer import Blob
from graphlab.formats.onnx.shape_inference.value_info import SymbolicDim
from graphlab.rewriting.pass_types import require, rule


def emit_size(size: SymbolicDim, net: NetBuilder) -> ir.Value:
    """A blob of one element that holds `size`."""
    if isinstance(size, int):
        return net.emit_constant(np.array(size), (1,))
    return emit_reduction("sum", _emit_ones(size, 0, 1, net), [0], net)


def _emit_ones(size: Formula, axis: int, rank: int, net: NetBuilder) -> ir.Value:
    """A blob of `rank` axes, with `size` ones along `axis`."""
    sizes: list[SymbolicDim] = [1] * rank
    if isinstance(size, int):
        require(size > 0, "a blob cannot be empty")
        sizes[axis] = size
        return net.emit_constant(np.ones(size), tuple(sizes))
    blobs = [Blob(net.emit_constant(np.ones(1), (1, 1)), (1, 1))]
    expression = net.format_formulas([size], blobs)
    inputs = [blob.value for blob in blobs]
    row = net.emit_layer("Interp", *inputs, resize_type=ResizeType.NEAREST, size_expr=expression)
    sizes[axis] = "size"
    return net.reshape_blob(Blob(row, (1, "size")), tuple(sizes))


@rule("Shape")
def lower_shape(node: ir.Node, net: NetBuilder) -> Blob:
    """Sizes that are used as data, as in x / Sqrt(width). Other uses need no layers."""
    start = node.attributes.get_int("start", 0)
    dims = net.shape(node.inputs[0])[start : node.attributes.get_int("end")]
    require(dims, "a blob cannot be empty")
    sizes = [emit_size(dim, net) for dim in dims]
    return Blob(net.emit_layer("Concat", *sizes) if len(sizes) > 1 else sizes[0], (len(sizes),))


@rule("Range")
def lower_range(node: ir.Node, net: NetBuilder) -> Blob:
    """Range(start, end, step) is start + step * (CumulativeSum(ones) - 1)."""
    start_value, end_value, step_value = node.inputs
    (start,), (end,) = derive_formulas(start_value, net), derive_formulas(end_value, net)
    step = net.scalar(step_value)
    count = end if start == 0 else ("-", end, start)
    if step != 1:
        count = ("ceil", ("/", count, step))
    offsets = net.emit_layer("CumulativeSum", _emit_ones(count, 0, 1, net), axis=0)
    offsets = emit_binary("sub", offsets, 1, net)
    if step != 1:
        offsets = emit_binary("mul", offsets, step, net)
    if start != 0:
        first: Operand = (
            start if isinstance(start, int | float) else net.materialize_shape(start_value, (1,))
        )
        offsets = emit_binary("add", offsets, first, net)
    return net.wrap_output(node, offsets, [-1])


@rule("Expand", "ConstantOfShape")
def lower_dynamic_expand(node: ir.Node, net: NetBuilder) -> Blob:
    """A product with a vector of ones broadcasts a tensor along that vector's axis."""
    output_shape = net.shape(node.outputs[0])
    axes = list_non_unit_axes(output_shape) or [-1]
    require_blob_rank(axes)
    if node.op_type == "Expand":
        input_shape = net.get_view_shape(node.inputs[0], axes)
        blob = net.materialize_shape(node.inputs[0], input_shape)
    else:
        input_shape = (1,) * len(axes)
        fill_value = node.attributes.get_tensor("value")
        blob = net.emit_constant(
            np.zeros(1) if fill_value is None else fill_value.numpy(), input_shape
        )

    sizes = derive_formulas(node.inputs[-1], net)
    for index, axis in enumerate(axes):
        is_expanded = input_shape[index] != output_shape[axis] and axis >= -len(sizes)
        if is_expanded:
            blob = emit_binary("mul", blob, _emit_ones(sizes[axis], index, len(axes), net), net)
    return net.wrap_output(node, blob, axes)
