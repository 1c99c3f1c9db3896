"""Decompositions for ncnn's own limits: layers take one sample, and blobs have four axes."""

import math

import onnx_ir as ir

from graphlab.formats.ncnn.lowering import arithmetic, logic, top_k
from graphlab.formats.ncnn.lowering.views import list_non_unit_axes
from graphlab.formats.ncnn.shapes.blob_shape import MAX_RANK
from graphlab.formats.onnx.lowering import decompositions, op_params
from graphlab.formats.onnx.lowering.decompositions.op_builder import OpBuilder
from graphlab.formats.onnx.lowering.op_params import RecurrentInput
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.model.graph import get_attributes, is_unused
from graphlab.rewriting.context import get_optional_input
from graphlab.rewriting.pass_types import require, rule

_MAX_SPLIT_BATCH_SIZE = 16
"""Each sample gets its own copy of the layer and its weights."""
_FIRST_SPATIAL_AXIS = 2


@rule("Conv")
def stack_samples(node: ir.Node, context: OnnxContext) -> ir.Value:
    """The samples of a batch are stacked to one tall image, with their padding between them."""
    builder = OpBuilder(context)
    x = node.inputs[0]
    shape = context.shape(x)
    require(shape[0] != 1, "it has one sample")
    require(isinstance(shape[_FIRST_SPATIAL_AXIS], int), "its height is dynamic")
    height = int(shape[_FIRST_SPATIAL_AXIS])
    window = op_params.parse_window_params(node, context)
    stride = window.strides[0]
    top_padding = window.pads_begin[0]
    # Each sample starts at a multiple of the stride.
    period = math.ceil((top_padding + height + window.pads_end[0]) / stride) * stride
    inner_axes = range(_FIRST_SPATIAL_AXIS + 1, len(shape))
    no_padding = [0] * len(inner_axes)
    swap_batch_and_channels = [1, 0, *range(_FIRST_SPATIAL_AXIS, len(shape))]

    bottom_padding = period - height - top_padding
    padded = builder.pad_tensor(
        x, [0, 0, top_padding, *no_padding], [0, 0, bottom_padding, *no_padding]
    )
    stacked_sizes = [1, builder.read_size(x, 1), -1, *builder.read_sizes(x, inner_axes.start)]
    stacked = builder.reshape_tensor(
        builder.transpose_tensor(padded, swap_batch_and_channels), stacked_sizes
    )
    last_padding = max(window.get_kernel_extent(0) - stride, 0)
    pads = [0, *window.pads_begin[1:], last_padding, *window.pads_end[1:]]
    attributes = get_attributes(node) | {"pads": pads, "auto_pad": None}
    result = context.op("Conv", stacked, *node.inputs[1:], **attributes)

    filter_count = context.get_static_shape(node.inputs[1])[0]
    inner_sizes = [builder.read_dynamic_size(result, axis) for axis in inner_axes]
    samples = builder.reshape_tensor(result, [filter_count, -1, period // stride, *inner_sizes])
    cropped = builder.slice_axis(samples, _FIRST_SPATIAL_AXIS, 0, window.count_windows(0, height))
    return builder.transpose_tensor(cropped, swap_batch_and_channels)


@rule("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
def merge_batch_into_channels(node: ir.Node, context: OnnxContext) -> list[ir.Value]:
    """A pooling treats each channel alone, so it takes the samples as more channels."""
    builder = OpBuilder(context)
    x = node.inputs[0]
    require(context.shape(x)[0] != 1, "it has one sample")
    merged = builder.reshape_tensor(x, [1, -1, *builder.read_sizes(x, _FIRST_SPATIAL_AXIS)])
    result = context.op(node.op_type, merged, **get_attributes(node))
    spatial_axes = range(_FIRST_SPATIAL_AXIS, context.rank(x))
    sizes = [builder.read_dynamic_size(result, axis) for axis in spatial_axes]
    return [builder.reshape_tensor(result, [-1, builder.read_size(x, 1), *sizes])]


@rule("GridSample", *op_params.RECURRENT_ACTIVATIONS)
def split_batch(node: ir.Node, context: OnnxContext) -> list[ir.Value | None]:
    """The op runs once for each sample of a small, static batch."""
    builder = OpBuilder(context)
    input_axes: dict[int, int]
    if node.op_type == "GridSample":
        input_axes = {0: 0, 1: 0}
        output_axes = [0]
    else:
        require(not node.attributes.get_int("layout"), "its batch axis is first")
        input_axes = {
            RecurrentInput.SEQUENCE: 1,
            RecurrentInput.SEQUENCE_LENGTHS: 0,
            RecurrentInput.HIDDEN_STATE: 1,
            RecurrentInput.CELL_STATE: 1,
        }
        output_axes = [2, 1, 1]
    batch_size = context.shape(node.inputs[0])[input_axes[0]]
    require(batch_size in range(2, _MAX_SPLIT_BATCH_SIZE + 1), "its batch is not small and static")

    outputs_by_sample = []
    for sample in range(int(batch_size)):
        inputs = list(node.inputs)
        for index, axis in input_axes.items():
            if value := get_optional_input(node, index):
                inputs[index] = builder.slice_axis(value, axis, sample, sample + 1)
        attributes = get_attributes(node)
        outputs_by_sample.append(
            context.ops(node.op_type, len(node.outputs), *inputs, **attributes)
        )
    results: list[ir.Value | None] = []
    for index, value in enumerate(node.outputs):
        parts = [outputs[index] for outputs in outputs_by_sample]
        results.append(
            None if is_unused(value) else context.op("Concat", *parts, axis=output_axes[index])
        )
    return results


@rule(*arithmetic.lower_arithmetic.op_types, *logic.lower_logic.op_types, "Where")
def expand_operands(node: ir.Node, context: OnnxContext) -> ir.Value:
    """Blobs broadcast over four axes. Operands of equal shapes may have any number."""
    builder = OpBuilder(context)
    require(len(list_non_unit_axes(context.shape(node.outputs[0]))) > MAX_RANK, "it has few axes")
    shape = tuple(context.get_static_shape(node.outputs[0]))
    require(any(context.shape(value) != shape for value in node.inputs), "it does not broadcast")
    operands = []
    for value in node.inputs:
        operands.append(
            value if context.shape(value) == shape else builder.expand_tensor(value, shape)
        )
    return context.op(node.op_type, *operands, **get_attributes(node))


DECOMPOSITIONS = (
    stack_samples,
    merge_batch_into_channels,
    split_batch,
    expand_operands,
    top_k.decompose_top_k,
    *decompositions.DECOMPOSITIONS,
)
