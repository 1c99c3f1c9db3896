"""Parse an ONNX op's parameters to one canonical form for every opset, for the lowering rules."""

import enum
import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.formats.onnx.rules.linear import parse_pad_sizes, split_constant_operand
from graphlab.formats.onnx.shape_inference.value_info import SymbolicDim, is_static
from graphlab.rewriting.context import get_optional_input
from graphlab.rewriting.pass_types import MatchFailure, require

GLOBAL_POOL_OPS = (
    "GlobalAveragePool",
    "GlobalMaxPool",
    "ReduceMean",
    "ReduceMax",
    "AveragePool",
    "MaxPool",
)
_SINGLE_AXIS_SOFTMAX_OPSET = 13
"""Before this opset, Softmax flattened all axes from `axis` on, and `axis` was 1 by default."""

# ONNX's defaults for the attributes of activations.
SELU_ALPHA = 1.6732632
SELU_GAMMA = 1.050701
LEAKY_RELU_ALPHA = 0.01
HARD_SIGMOID_ALPHA = 0.2
HARD_SIGMOID_BETA = 0.5
HARD_SWISH_ALPHA = 1 / 6
_EPSILON = 1e-5
_LRN_DEFAULTS = {"alpha": 1e-4, "beta": 0.75, "bias": 1.0}
RECURRENT_ACTIVATIONS = {
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "RNN": ["Tanh"],
}

RESIZE_REGION_OPSET = 11
"""Before this opset, the only inputs of Resize were the data and the scales."""


class RecurrentInput(enum.IntEnum):
    """The index of each input of RNN, GRU and LSTM."""

    SEQUENCE = 0
    INPUT_WEIGHT = 1
    HIDDEN_WEIGHT = 2
    BIAS = 3
    SEQUENCE_LENGTHS = 4
    HIDDEN_STATE = 5
    CELL_STATE = 6
    PEEPHOLE = 7


class WindowParams(NamedTuple):
    """The window of a convolution or a pooling, with one entry for each spatial axis."""

    kernel_shape: list[int]
    strides: list[int]
    dilations: list[int]
    pads_begin: list[int]
    pads_end: list[int]

    def get_kernel_extent(self, axis: int) -> int:
        """The number of pixels that the dilated kernel spans along a spatial `axis`."""
        return (self.kernel_shape[axis] - 1) * self.dilations[axis] + 1

    def count_windows(self, axis: int, input_size: int, rounds_up: bool = False) -> int:
        """The output size of a convolution or a pooling along a spatial `axis`."""
        stride = self.strides[axis]
        input_end = self.pads_begin[axis] + input_size
        last_start = input_end + self.pads_end[axis] - self.get_kernel_extent(axis)
        if not rounds_up:
            return math.trunc(last_start / stride) + 1  # one window may exceed the input
        count = math.ceil(last_start / stride) + 1
        starts_in_padding = (count - 1) * stride >= input_end
        return count - 1 if starts_in_padding else count


def parse_window_params(
    node: ir.Node,
    context: OnnxContext,
    pads_itself: bool = False,
    is_decomposed: bool = False,
) -> WindowParams:
    """The window of `node`. SAME padding is made explicit, unless the target `pads_itself`.

    A ConvTranspose that `is_decomposed` may have negative padding, which extends its result.
    """
    attributes = node.attributes
    spatial_dims = context.shape(node.inputs[0])[2:]
    kernel_shape = attributes.get_ints("kernel_shape")
    if not kernel_shape:
        kernel_shape = context.get_static_shape(node.inputs[1], 2)
    rank = len(kernel_shape)
    strides = list(attributes.get_ints("strides") or [1] * rank)
    dilations = list(attributes.get_ints("dilations") or [1] * rank)
    pads = attributes.get_ints("pads") or [0, 0] * rank
    pads_begin, pads_end = np.reshape(pads, (2, -1)).tolist()
    window = WindowParams(list(kernel_shape), strides, dilations, pads_begin, pads_end)

    auto_pad = attributes.get_string("auto_pad", "NOTSET")
    needs_same_padding = auto_pad.startswith("SAME") and not pads_itself
    if needs_same_padding or attributes.get_ints("output_shape"):
        for axis, (dim, _) in enumerate(zip(spatial_dims, strides, strict=True)):
            total_padding = _compute_total_padding(node, window, axis, dim)
            if total_padding < 0:
                require(is_decomposed, "its result is larger than its kernel reaches")
                pads_begin[axis], pads_end[axis] = 0, total_padding
                continue
            smaller_half = total_padding // 2
            larger_half = total_padding - smaller_half
            pads_begin[axis] = smaller_half if auto_pad == "SAME_UPPER" else larger_half
            pads_end[axis] = total_padding - pads_begin[axis]
    if node.op_type == "ConvTranspose" and not is_decomposed:
        _require_inferred_sizes(node, window, context)
    return window


def _require_inferred_sizes(node: ir.Node, window: WindowParams, context: OnnxContext) -> None:
    """With SAME padding, ONNX's shape inference may differ from ONNX Runtime's kernel."""
    size_pairs = zip(
        context.shape(node.inputs[0])[2:], context.shape(node.outputs[0])[2:], strict=True
    )
    for axis, (input_size, output_size) in enumerate(size_pairs):
        if isinstance(input_size, int) and isinstance(output_size, int):
            padding = window.pads_begin[axis] + window.pads_end[axis]
            actual_size = _compute_unpadded_size(node, window, axis, input_size) - padding
            require(actual_size == output_size, "the size of its result is ambiguous")


def _compute_unpadded_size(node: ir.Node, window: WindowParams, axis: int, input_size: int) -> int:
    """The output size of a ConvTranspose along a spatial `axis`, before its padding is removed."""
    output_padding = node.attributes.get_ints("output_padding") or [0] * len(window.kernel_shape)
    last_start = (input_size - 1) * window.strides[axis]
    return last_start + window.get_kernel_extent(axis) + output_padding[axis]


def _compute_total_padding(node: ir.Node, window: WindowParams, axis: int, dim: SymbolicDim) -> int:
    """The implicit padding of both ends of the spatial `axis`, whose input size is `dim`."""
    stride = window.strides[axis]
    kernel_extent = window.get_kernel_extent(axis)
    output_shape = node.attributes.get_ints("output_shape")
    is_transposed = node.op_type == "ConvTranspose"
    if not isinstance(dim, int):
        is_size_independent = not output_shape and (stride == 1 or is_transposed)
        require(is_size_independent, "its padding depends on a dynamic size")
        dim = 1
    if not is_transposed:
        return max(kernel_extent - 1 - (dim - 1) % stride, 0)
    rank = len(window.kernel_shape)
    unpadded_size = _compute_unpadded_size(node, window, axis, dim)
    if output_shape:
        return unpadded_size - output_shape[axis - rank]
    return max(unpadded_size - dim * stride, 0)


def is_global_pool(node: ir.Node, context: OnnxContext) -> bool:
    """Whether one of `GLOBAL_POOL_OPS` reduces each channel to one element."""
    spatial_dims = context.shape(node.inputs[0])[2:]
    if node.op_type.startswith("Reduce"):
        spatial_axes = list(range(-len(spatial_dims), 0))
        return bool(spatial_axes) and parse_reduced_axes(node, context) == spatial_axes
    if node.op_type.startswith("Global"):
        return True
    window = parse_window_params(node, context)
    if not is_static(spatial_dims):
        return False
    size_pairs = zip(window.kernel_shape, spatial_dims, strict=True)
    covers_input = all(kernel_size >= int(dim) for kernel_size, dim in size_pairs)
    has_padding = any(window.pads_begin + window.pads_end)
    return covers_input and not has_padding and set(window.dilations) == {1}


class LinearMatch(NamedTuple):
    """y = x @ weight + bias"""

    x: ir.Value
    weight: np.ndarray
    bias: np.ndarray | None


def match_linear(value: ir.Value | None, context: OnnxContext, shared: bool = True) -> LinearMatch:
    """Match the Gemm, or the MatMul and an optional Add, that computes `value` with a weight."""
    node = context.producer(value, "Gemm", "MatMul", "Add", shared=shared)
    if node.op_type == "Add":
        product, constant = split_constant_operand(node, context)
        x, weight = context.producer(product, "MatMul").inputs
        require(context.rank(constant) <= context.rank(product), "its bias adds axes")
        return _create_linear_match(x, context.array(weight), context.array(constant))
    matrix = context.array(node.inputs[1])
    require(not node.attributes.get_int("transA"), "its input is transposed")
    if node.attributes.get_int("transB"):
        matrix = matrix.T
    alpha = node.attributes.get_float("alpha", 1.0)
    if alpha != 1:
        matrix = matrix * alpha
    beta = node.attributes.get_float("beta", 1.0)
    bias = None if beta == 0 else get_optional_constant(node, 2, context)
    return _create_linear_match(node.inputs[0], matrix, None if bias is None else bias * beta)


def _create_linear_match(
    x: ir.Value | None, weight: np.ndarray, bias: np.ndarray | None
) -> LinearMatch:
    assert x is not None
    require(weight.ndim == 2, "its weight is not a matrix")
    if bias is None:
        return LinearMatch(x, weight, None)
    require(math.prod(bias.shape[:-1]) == 1, "its bias differs from row to row")
    return LinearMatch(x, weight, np.broadcast_to(bias.ravel(), weight.shape[1]))


def get_optional_constant(node: ir.Node, index: int, context: OnnxContext) -> np.ndarray | None:
    """The data of the constant input `index`, or None if it is omitted."""
    value = get_optional_input(node, index)
    return None if value is None else context.array(value)


def parse_clip_range(node: ir.Node, context: OnnxContext) -> tuple[float, float]:
    """The bounds of a Clip. An omitted one is infinite."""
    lower_bound = context.setting(node, "min", 1) or [-math.inf]
    upper_bound = context.setting(node, "max", 2) or [math.inf]
    return float(lower_bound[0]), float(upper_bound[0])


def get_epsilon(node: ir.Node) -> float:
    """What a normalization adds to the variance."""
    return node.attributes.get_float("epsilon", _EPSILON)


def parse_lrn_params(node: ir.Node) -> dict[str, float]:
    """The alpha, beta and bias of an LRN."""
    return {name: node.attributes.get_float(name, value) for name, value in _LRN_DEFAULTS.items()}


def get_resize_target(node: ir.Node, context: OnnxContext) -> tuple[ir.Value, bool]:
    """The sizes or the scales of a Resize, and whether it is the sizes."""
    sizes = get_optional_input(node, 3)
    if sizes is not None and context.get_element_count(sizes) != 0:
        return sizes, True
    scales = get_optional_input(node, 1 if context.opset < RESIZE_REGION_OPSET else 2)
    if scales is None:
        raise MatchFailure("it has neither scales nor sizes")
    return scales, False


def parse_softmax_axis(node: ir.Node, context: OnnxContext) -> int:
    """The one axis that a Softmax normalizes, as a negative index."""
    shape = context.shape(node.inputs[0])
    flattens_axes = context.opset < _SINGLE_AXIS_SOFTMAX_OPSET
    axis = node.attributes.get_int("axis", 1 if flattens_axes else -1) % len(shape)
    if flattens_axes:
        require(all(dim == 1 for dim in shape[axis + 1 :]), "it spans several axes")
    return axis - len(shape)


def parse_reduced_axes(node: ir.Node, context: OnnxContext) -> list[int]:
    """The axes of a reduction, as sorted negative indices."""
    rank = context.rank(node.inputs[0])
    axes = context.setting(node, "axes", 1)
    if not axes:
        require(not node.attributes.get_int("noop_with_empty_axes"), "it reduces no axis")
        axes = range(rank)
    return sorted(axis % rank - rank for axis in axes)


def parse_pads(node: ir.Node, context: OnnxContext) -> np.ndarray:
    """The sizes of a Pad as two rows, begin and end, with a column for each axis."""
    return parse_pad_sizes(node, context.rank(node.inputs[0]), context)


def parse_split_sizes(node: ir.Node, context: OnnxContext) -> list[int]:
    """The size of each output of a Split along its axis."""
    axis = node.attributes.get_int("axis", 0)
    sizes = [context.shape(value)[axis] for value in node.outputs]
    require(is_static(sizes), "the sizes of its parts are dynamic")
    return list(map(int, sizes))
