"""The rules that correct or refine the output shape that a library has inferred for an op.

A rule returns the shape of the op's outputs, or None if it does not apply. `SHAPE_RULES` lists the
mode of each rule. A sound rule must hold for every input, in the standard and in ONNX Runtime.
"""

import enum
import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.shape_inference.value_info import (
    SLICE_END_SENTINEL,
    InferredValueInfo,
    PartialShape,
    SymbolicDim,
    broadcast_shapes,
    get_symbolic_elements,
    is_static,
)
from graphlab.model import Model
from graphlab.model.graph import get_constant_tensor

POOLING_OPS = ("MaxPool", "AveragePool", "LpPool")
WINDOW_OPS = ("Conv", *POOLING_OPS)
FIRST_SPATIAL_AXIS = 2
"""The batch axis and the channel axis come before the spatial axes."""

_MAX_MEASURED_ELEMENTS = 2**24
"""Running an op on a larger input, only for its output shape, would take too long."""

_SLICE_ENDS_INPUT = 2
_SLICE_AXES_INPUT = 3
_SLICE_STEPS_INPUT = 4
_PAD_AXES_INPUT = 3
_RESIZE_SIZES_INPUT = 3


class Mode(enum.Enum):
    """Whether an inferred shape must be proven."""

    SOUND = enum.auto()
    BEST_EFFORT = enum.auto()


class OpInfo(NamedTuple):
    """What a rule may read."""

    model: Model
    node: ir.Node
    inputs: list[InferredValueInfo]
    """The info of each of `node.inputs`, including the omitted ones."""
    output_shape: PartialShape | None
    """The shape of the first output, as the library has inferred it."""


class ShapeRule(NamedTuple):
    """One row of `SHAPE_RULES`."""

    op_types: Collection[str]
    mode: Mode
    infer_shape: Callable[[OpInfo], PartialShape | None]


def has_shape_rules(node: ir.Node, mode: Mode) -> bool:
    return not node.domain and bool(_select_rules(node.op_type, mode))


def apply_shape_rules(op: OpInfo, mode: Mode) -> PartialShape | None:
    """The shape from the first rule of `mode` that applies to `op`, or None if none does."""
    if op.node.domain:
        return None
    for rule in _select_rules(op.node.op_type, mode):
        shape = rule.infer_shape(op)
        if shape is not None:
            return shape
    return None


@functools.lru_cache(maxsize=1024)
def _select_rules(op_type: str, mode: Mode) -> list[ShapeRule]:
    return [rule for rule in SHAPE_RULES if rule.mode is mode and op_type in rule.op_types]


# Ops that take their output shape from the elements of an input


def _infer_reshape_shape(op: OpInfo) -> PartialShape | None:
    """In the requested shape, 0 copies a dimension of the input and -1 takes the remainder."""
    input_shape = op.inputs[0].shape
    requested_shape = get_symbolic_elements(op.inputs[1])
    if requested_shape is None:
        return None
    dims = list(requested_shape)
    if not op.node.attributes.get_int("allowzero", 0):
        for axis, dim in enumerate(requested_shape):
            if dim == 0:
                dims[axis] = input_shape[axis] if input_shape else None
    unknown_axes = [axis for axis, dim in enumerate(dims) if dim in (-1, None)]
    remaining_dim = None
    if len(unknown_axes) == 1 and input_shape is not None:
        known_dims = [dim for dim in dims if dim not in (-1, None)]
        remaining_dim = _divide_products(input_shape, known_dims)
    for axis in unknown_axes:
        dims[axis] = remaining_dim
    return dims


def _divide_products(dividend: PartialShape, divisor: PartialShape) -> SymbolicDim | None:
    """The quotient of two products of dimensions, if it is an integer or a single symbol."""
    dividend_factor, dividend_symbols = _factorize_dims(dividend)
    divisor_factor, divisor_symbols = _factorize_dims(divisor)
    factor, remainder = divmod(dividend_factor, divisor_factor)
    if remainder or divisor_symbols - dividend_symbols:
        return None
    symbols = list((dividend_symbols - divisor_symbols).elements())
    if not symbols:
        return factor
    if len(symbols) == 1 and factor == 1:
        return symbols[0]
    return None


def _factorize_dims(dims: PartialShape) -> tuple[int, Counter[str]]:
    """The product of the static dimensions, and the exponent of each symbol."""
    factor = math.prod(dim for dim in dims if isinstance(dim, int))
    return factor, Counter(dim for dim in dims if isinstance(dim, str))


def _infer_expand_shape(op: OpInfo) -> PartialShape | None:
    input_shape = op.inputs[0].shape
    requested_shape = get_symbolic_elements(op.inputs[1])
    if input_shape is None or requested_shape is None:
        return None
    return broadcast_shapes(input_shape, requested_shape)


def _infer_constant_of_shape(op: OpInfo) -> PartialShape | None:
    return get_symbolic_elements(op.inputs[0])


def _infer_range_length(op: OpInfo) -> PartialShape | None:
    """Range(0, n, 1) has n elements if n is a dimension, which is never negative."""
    start, limit, step = (info.symbolic_data for info in op.inputs)
    if start == (0,) and step == (1,) and limit and isinstance(limit[0], str):
        return limit
    return None


def _infer_requested_resize_shape(op: OpInfo) -> PartialShape | None:
    """Symbolic `sizes` are the output shape, if they cover all axes and ignore the aspect ratio."""
    attributes = op.node.attributes
    if len(op.inputs) != _RESIZE_SIZES_INPUT + 1 or "axes" in attributes:
        return None
    if attributes.get_string("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    requested_shape = get_symbolic_elements(op.inputs[_RESIZE_SIZES_INPUT])
    if not requested_shape or is_static(requested_shape):
        return None
    return requested_shape


def _infer_comparison_shape(op: OpInfo) -> PartialShape | None:
    """ONNX defines these comparisons as functions, and infers no shape for some versions."""
    left_shape, right_shape = (info.shape for info in op.inputs)
    if left_shape is None or right_shape is None:
        return None
    return broadcast_shapes(left_shape, right_shape)


# Axes that keep their dimension, even if it is symbolic


def _copy_input_dims(op: OpInfo, axes: Collection[int]) -> PartialShape:
    """The inferred output shape, with the first input's dimension on each of `axes`."""
    input_shape = op.inputs[0].shape or ()
    output_shape = op.output_shape or [None] * len(input_shape)
    return [dim if axis in axes else output_shape[axis] for axis, dim in enumerate(input_shape)]


def _get_dynamic_input_rank(op: OpInfo) -> int | None:
    """The rank of the first input, or None unless it has a symbolic dimension."""
    input_shape = op.inputs[0].shape
    if input_shape is None or is_static(input_shape):
        return None
    return len(input_shape)


def _keep_unsliced_dims(op: OpInfo) -> PartialShape | None:
    """Whatever the bounds of a Slice, the axes that it does not list keep their dimension."""
    input_shape = op.inputs[0].shape
    if not input_shape or len(op.inputs) <= _SLICE_AXES_INPUT:
        return None
    axes = op.inputs[_SLICE_AXES_INPUT].symbolic_data
    if not is_static(axes):
        return None
    rank = len(input_shape)
    sliced_axes = {axis % rank for axis in axes}
    return _copy_input_dims(op, set(range(rank)) - sliced_axes)


def _keep_unsliced_symbols(op: OpInfo) -> PartialShape | None:
    return _keep_unsliced_dims(op) if _get_dynamic_input_rank(op) else None


def _refine_inferred_slice(op: OpInfo) -> PartialShape | None:
    return None if op.output_shape is None else _keep_unsliced_dims(op)


def _get_pads_for_all_axes(op: OpInfo) -> PartialShape | None:
    """The input `pads` of a Pad op: the padding before each axis, and then that after each."""
    has_pads_input = len(op.inputs) > 1
    has_axes_input = len(op.inputs) > _PAD_AXES_INPUT
    return op.inputs[1].symbolic_data if has_pads_input and not has_axes_input else None


def _keep_unpadded_dims(op: OpInfo) -> PartialShape | None:
    rank = _get_dynamic_input_rank(op)
    pads = _get_pads_for_all_axes(op)
    if not rank or not pads:
        return None
    unpadded_axes = [axis for axis in range(rank) if pads[axis] == pads[axis + rank] == 0]
    return _copy_input_dims(op, unpadded_axes)


def _keep_same_padded_dims(op: OpInfo) -> PartialShape | None:
    """With stride 1, a convolution keeps each dimension whose padding makes up for the kernel."""
    weight_shape = op.inputs[1].shape
    if not _get_dynamic_input_rank(op) or not is_static(weight_shape):
        return None
    windows = _parse_windows(op, weight_shape[FIRST_SPATIAL_AXIS:])
    preserved_axes = []
    for axis, window in enumerate(windows, FIRST_SPATIAL_AXIS):
        if window.preserves_dim:
            preserved_axes.append(axis)
    return _copy_input_dims(op, preserved_axes)


class _Window(NamedTuple):
    """A sliding window along one axis."""

    size_reduction: Any
    """By how much the output is shorter than the input at stride 1. It may be symbolic."""
    stride: int

    @property
    def preserves_dim(self) -> bool:
        return self.size_reduction == 0 and self.stride == 1


def _parse_windows(op: OpInfo, kernel_shape: Any) -> list[_Window]:
    """The window of a convolution or a pooling op along each spatial axis."""
    attributes = op.node.attributes
    spatial_rank = len(op.inputs[0].shape or ()) - FIRST_SPATIAL_AXIS
    strides = attributes.get_ints("strides") or [1] * spatial_rank
    dilations = attributes.get_ints("dilations") or [1] * spatial_rank
    pads = attributes.get_ints("pads") or [0] * (2 * spatial_rank)
    has_same_padding = attributes.get_string("auto_pad", "NOTSET").startswith("SAME")
    windows = []
    for axis, stride, dilation in zip(range(spatial_rank), strides, dilations, strict=True):
        size_reduction = 0
        if not has_same_padding:
            kernel_extent = dilation * (kernel_shape[axis] - 1)
            size_reduction = kernel_extent - pads[axis] - pads[axis + spatial_rank]
        windows.append(_Window(size_reduction, stride))
    return windows


# Dimensions on which the standard and ONNX Runtime may disagree


def _discard_ambiguous_slice_dims(op: OpInfo) -> PartialShape | None:
    """A negative step up to the sentinel selects nothing in the standard, and all in a run."""
    input_shape = op.inputs[0].shape
    if not input_shape or len(op.inputs) != _SLICE_STEPS_INPUT + 1:
        return None
    ends = op.inputs[_SLICE_ENDS_INPUT].symbolic_data or ()
    steps = op.inputs[_SLICE_STEPS_INPUT].symbolic_data or ()
    for end, step in zip(ends, steps, strict=False):
        is_reversed = isinstance(step, int) and step < 0
        if is_reversed and isinstance(end, int) and end >= SLICE_END_SENTINEL:
            return [None] * len(input_shape)
    return None


def _confirm_rounded_pooling_dims(op: OpInfo) -> PartialShape | None:
    """With `auto_pad` or `ceil_mode`, a spatial dimension is proven only if a run agrees."""
    attributes = op.node.attributes
    input_shape = op.inputs[0].shape
    is_rounded = "auto_pad" in attributes or attributes.get_int("ceil_mode")
    if not input_shape or not is_rounded:
        return None
    confirmed_shape = _confirm_shape_by_running(op)
    if confirmed_shape is not None:
        return confirmed_shape
    return [dim if axis < FIRST_SPATIAL_AXIS else None for axis, dim in enumerate(input_shape)]


def _confirm_resized_dims(op: OpInfo) -> PartialShape | None:
    """A dimension that is a product with a float scale is proven only if a run agrees."""
    input_shape = op.inputs[0].shape
    if not input_shape:
        return None
    confirmed_shape = _confirm_shape_by_running(op)
    if confirmed_shape is not None:
        return confirmed_shape
    uses_scales = len(op.inputs) <= _RESIZE_SIZES_INPUT
    if uses_scales and is_static(input_shape):
        return [None] * len(input_shape)
    return None


def _confirm_shape_by_running(op: OpInfo) -> PartialShape | None:
    """The inferred dimensions that a run on zeros also gives. None if the op cannot be run."""
    data = op.inputs[0]
    if not data.dtype or not is_static(data.shape):
        return None
    if not 0 < math.prod(data.shape) < _MAX_MEASURED_ELEMENTS:
        return None
    arguments = [np.zeros(data.shape, data.dtype.numpy())]
    for value in filter(None, op.node.inputs[1:]):
        tensor = get_constant_tensor(value)
        if tensor is None:
            return None
        arguments.append(tensor.numpy())
    try:
        actual_shape = op.model.op_runtime.create_kernel(op.node)(*arguments)[0].shape
    except Exception:  # ONNX Runtime's errors share no base class
        return None
    if op.output_shape is None or len(op.output_shape) != len(actual_shape):
        return None
    dim_pairs = zip(op.output_shape, actual_shape, strict=True)
    return [inferred if inferred == actual else None for inferred, actual in dim_pairs]


def _discard_ambiguous_upsampled_dims(op: OpInfo) -> PartialShape | None:
    """With SAME padding, ONNX adds `output_padding` to the size, and ONNX Runtime does not."""
    attributes = op.node.attributes
    is_same_padded = attributes.get_string("auto_pad", "").startswith("SAME")
    has_output_padding = any(attributes.get_ints("output_padding", ()))
    if not op.output_shape or not is_same_padded or not has_output_padding:
        return None
    spatial_rank = len(op.output_shape) - FIRST_SPATIAL_AXIS
    return [*op.output_shape[:FIRST_SPATIAL_AXIS], *[None] * spatial_rank]


def _infer_transposed_rank(op: OpInfo) -> PartialShape | None:
    """The permutation gives the rank, even if that of the input is unknown."""
    permutation = op.node.attributes.get_ints("perm")
    if op.output_shape is not None or not permutation:
        return None
    return [None] * len(permutation)


# Dimensions as expressions. The sound mode has only plain symbols.


def has_symbolic_windows(node: ir.Node, input_shape: PartialShape) -> bool:
    """Whether `_compute_window_dims` replaces the spatial dimensions of a window op's outputs."""
    is_dynamic = not is_static(input_shape[FIRST_SPATIAL_AXIS:])
    return is_dynamic and not node.attributes.get_int("ceil_mode")


def _compute_window_dims(op: OpInfo) -> PartialShape | None:
    """The library is slow on symbolic windows, and has no formula for SAME padding."""
    input_shape = op.inputs[0].shape
    if not input_shape or not op.output_shape or not has_symbolic_windows(op.node, input_shape):
        return None
    kernel_shape: Any = op.node.attributes.get_ints("kernel_shape")
    if not kernel_shape:
        kernel_shape = ir.Shape(op.inputs[1].shape or ())[FIRST_SPATIAL_AXIS:]
    spatial_dims = ir.Shape(input_shape)[FIRST_SPATIAL_AXIS:]
    windows = _parse_windows(op, kernel_shape)
    window_counts = map(_count_windows, spatial_dims, windows, strict=True)
    return [*op.output_shape[:FIRST_SPATIAL_AXIS], *from_ir_dims(window_counts)]


@functools.lru_cache(maxsize=1024)  # a network has few distinct windows
def _count_windows(dim: Any, window: _Window) -> Any:
    if window.preserves_dim:
        return dim
    return (dim - (window.size_reduction + 1)) // window.stride + 1


def _compute_padded_dims(op: OpInfo) -> PartialShape | None:
    """The library takes only constant pads, but they may be symbolic."""
    input_shape = op.inputs[0].shape
    pads = _get_pads_for_all_axes(op)
    if input_shape is None or not pads:
        return None
    rank = len(input_shape)
    terms = zip(ir.Shape(input_shape), ir.Shape(pads[:rank]), ir.Shape(pads[rank:]), strict=True)
    return from_ir_dims(dim + before + after for dim, before, after in terms)


def from_ir_dims(dims: Iterable[int | ir.SymbolicDim]) -> list[SymbolicDim | None]:
    return [dim.value if isinstance(dim, ir.SymbolicDim) else int(dim) for dim in dims]


SHAPE_RULES = [
    ShapeRule(["Reshape"], Mode.SOUND, _infer_reshape_shape),
    ShapeRule(["Transpose"], Mode.SOUND, _infer_transposed_rank),
    ShapeRule(["Expand"], Mode.SOUND, _infer_expand_shape),
    ShapeRule(["ConstantOfShape"], Mode.SOUND, _infer_constant_of_shape),
    ShapeRule(["Range"], Mode.SOUND, _infer_range_length),
    ShapeRule(["GreaterOrEqual", "LessOrEqual"], Mode.SOUND, _infer_comparison_shape),
    ShapeRule(["Resize"], Mode.SOUND, _infer_requested_resize_shape),
    ShapeRule(["Resize", "Upsample"], Mode.SOUND, _confirm_resized_dims),
    ShapeRule(["Slice"], Mode.SOUND, _discard_ambiguous_slice_dims),
    ShapeRule(["Slice"], Mode.SOUND, _keep_unsliced_symbols),
    ShapeRule(["Slice"], Mode.BEST_EFFORT, _refine_inferred_slice),
    ShapeRule(["Pad"], Mode.SOUND, _keep_unpadded_dims),
    ShapeRule(["Pad"], Mode.BEST_EFFORT, _compute_padded_dims),
    ShapeRule(["Conv"], Mode.SOUND, _keep_same_padded_dims),
    ShapeRule(["ConvTranspose"], Mode.SOUND, _discard_ambiguous_upsampled_dims),
    ShapeRule(POOLING_OPS, Mode.SOUND, _confirm_rounded_pooling_dims),
    ShapeRule(WINDOW_OPS, Mode.BEST_EFFORT, _compute_window_dims),
]
"""For each op, the first rule of the current mode that returns a shape wins."""
