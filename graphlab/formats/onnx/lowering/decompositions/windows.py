"""Decompositions of convolutions and poolings. Each position of the kernel is a strided Slice."""

import itertools
import math

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.lowering import op_params
from graphlab.formats.onnx.lowering.decompositions.op_builder import OpBuilder
from graphlab.formats.onnx.lowering.op_params import WindowParams
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.model.graph import is_unused
from graphlab.rewriting.context import get_optional_input
from graphlab.rewriting.pass_types import require, rule

_FIRST_SPATIAL_AXIS = 2
_NO_PADDING = (0, 0)
"""Of the batch and the channels."""
_MAX_KERNEL_SIZE = 256
"""The most Slices along one axis."""
_LOWEST_FLOAT32 = float(np.finfo(np.float32).min)


@rule("Conv")
def decompose_convolution(node: ir.Node, context: OnnxContext) -> ir.Value:
    """A convolution is the weight times a matrix whose columns are the pixels under the kernel."""
    builder = OpBuilder(context)
    x, weight = node.inputs[:2]
    builder.require_float32(x)
    window = op_params.parse_window_params(node, context)
    batch_size, channel_count, *input_sizes = context.get_static_shape(x)
    output_sizes = _count_windows(window, input_sizes, rounds_up=False)
    group_count = node.attributes.get_int("group", 1)
    filter_count = context.get_static_shape(weight)[0]

    # Each axis adds its kernel positions to the channels: [batch, channels * positions, *sizes].
    patches = builder.pad_tensor(
        x, [*_NO_PADDING, *window.pads_begin], [*_NO_PADDING, *window.pads_end]
    )
    sizes = [
        sum(terms) for terms in zip(input_sizes, window.pads_begin, window.pads_end, strict=True)
    ]
    for index, output_size in enumerate(output_sizes):
        sizes[index] = output_size
        taps = _slice_taps(patches, window, index, output_size, builder)
        rows = [builder.reshape_tensor(tap, [batch_size * channel_count, 1, -1]) for tap in taps]
        channel_count *= len(taps)
        stacked_rows = context.op("Concat", *rows, axis=1)
        patches = builder.reshape_tensor(stacked_rows, [batch_size, channel_count, *sizes])

    matrices = builder.reshape_tensor(patches, [batch_size, group_count, -1, math.prod(sizes)])
    filters = builder.reshape_tensor(weight, [group_count, filter_count // group_count, -1])
    product = context.op("MatMul", filters, matrices)
    result = builder.reshape_tensor(product, [batch_size, filter_count, *sizes])
    if bias := get_optional_input(node, 2):
        result = context.op("Add", result, builder.insert_axes(bias, range(1, len(sizes) + 1)))
    return result


@rule("ConvTranspose")
def decompose_deconvolution(node: ir.Node, context: OnnxContext) -> ir.Value:
    """With stride - 1 zeros after each pixel, it is a convolution with the reversed kernel."""
    builder = OpBuilder(context)
    x, weight = node.inputs[:2]
    builder.require_float32(x)
    window = op_params.parse_window_params(node, context, is_decomposed=True)
    rank = len(window.kernel_shape)
    output_padding = node.attributes.get_ints("output_padding") or [0] * rank
    group_count = node.attributes.get_int("group", 1)

    sizes = builder.read_sizes(x)
    pads_begin = list(_NO_PADDING)
    pads_end = list(_NO_PADDING)
    for index, stride in enumerate(window.strides):
        axis = _FIRST_SPATIAL_AXIS + index
        if stride > 1:
            pixels = builder.reshape_tensor(x, [-1, 1, builder.multiply_sizes(sizes[axis + 1 :])])
            spaced_pixels = builder.pad_tensor(pixels, [0, 0, 0], [0, stride - 1, 0])
            sizes[axis] = builder.multiply_sizes([sizes[axis], stride])
            x = builder.reshape_tensor(spaced_pixels, sizes)
        margin = window.get_kernel_extent(index) - 1
        pads_begin.append(margin - window.pads_begin[index])
        pads_end.append(margin - window.pads_end[index] + output_padding[index] - (stride - 1))

    # The padding is added before it is cropped, as cropping could otherwise leave nothing.
    x = builder.pad_tensor(x, np.maximum(pads_begin, 0).tolist(), np.maximum(pads_end, 0).tolist())
    x = builder.pad_tensor(x, np.minimum(pads_begin, 0).tolist(), np.minimum(pads_end, 0).tolist())
    input_count, group_outputs = context.get_static_shape(weight)[:2]
    group_inputs = input_count // group_count
    grouped = builder.reshape_tensor(weight, [group_count, group_inputs, group_outputs, -1])
    reversed_kernels = builder.reverse_axis(builder.transpose_tensor(grouped, (0, 2, 1, 3)), 3)
    filters = builder.reshape_tensor(reversed_kernels, [-1, group_inputs, *window.kernel_shape])
    bias = get_optional_input(node, 2)
    return context.op("Conv", x, filters, bias, group=group_count, dilations=window.dilations)


@rule("MaxPool", "AveragePool")
def decompose_pooling(node: ir.Node, context: OnnxContext) -> list[ir.Value | None]:
    """A pooling is separable: along each axis, it is the maximum or the mean of its Slices."""
    builder = OpBuilder(context)
    x = node.inputs[0]
    builder.require_float32(x)
    require(all(map(is_unused, node.outputs[1:])), "its indices are used")
    window = op_params.parse_window_params(node, context)
    input_sizes = context.get_static_shape(x, _FIRST_SPATIAL_AXIS)
    rounds_up = bool(node.attributes.get_int("ceil_mode"))
    is_average = node.op_type == "AveragePool"

    for index, output_size in enumerate(_count_windows(window, input_sizes, rounds_up)):
        axis = _FIRST_SPATIAL_AXIS + index
        input_size = input_sizes[index]
        starts = np.arange(output_size) * window.strides[index] - window.pads_begin[index]
        offsets = np.arange(window.kernel_shape[index]) * window.dilations[index]
        positions = starts[:, None] + offsets
        pads = np.zeros((2, _FIRST_SPATIAL_AXIS + len(input_sizes)), int)
        pads[:, axis] = window.pads_begin[index], max(positions.max() + 1 - input_size, 0)
        pads_begin, pads_end = pads.tolist()
        padded = builder.pad_tensor(x, pads_begin, pads_end, 0 if is_average else _LOWEST_FLOAT32)
        taps = _slice_taps(padded, window, index, output_size, builder)
        x = builder.combine_tensors("Add" if is_average else "Max", taps)
        if not is_average:
            continue
        if node.attributes.get_int("count_include_pad"):
            # Only what `ceil_mode` adds beyond the padding is not counted.
            is_counted = (positions < input_size + window.pads_end[index]) | (not rounds_up)
        else:
            is_counted = (positions >= 0) & (positions < input_size)
        factors = 1 / np.maximum(is_counted.sum(axis=1), 1)
        trailing_sizes = [1] * (len(input_sizes) - index - 1)
        x = context.op("Mul", x, factors.astype(np.float32).reshape(-1, *trailing_sizes))
    return [x, *itertools.repeat(None, len(node.outputs) - 1)]


def _count_windows(window: WindowParams, input_sizes: list[int], rounds_up: bool) -> list[int]:
    counts = [window.count_windows(axis, size, rounds_up) for axis, size in enumerate(input_sizes)]
    require(min(counts) > 0, "its kernel is larger than its input")
    return counts


def _slice_taps(
    x: ir.Value, window: WindowParams, index: int, output_size: int, builder: OpBuilder
) -> list[ir.Value]:
    """For each position of the kernel along the spatial axis `index`, the pixels that it reads."""
    require(window.kernel_shape[index] <= _MAX_KERNEL_SIZE, "its kernel is too large")
    stride = window.strides[index]
    taps = []
    for position in range(window.kernel_shape[index]):
        start = position * window.dilations[index]
        end = start + (output_size - 1) * stride + 1
        taps.append(builder.slice_axis(x, _FIRST_SPATIAL_AXIS + index, start, end, stride))
    return taps
