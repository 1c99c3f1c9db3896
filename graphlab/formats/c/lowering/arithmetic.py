"""Rules for activations, arithmetic and reductions. They keep the axis order of their input."""

import contextlib
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.formats.c.lowering.lowerer import CLowerer, get_memory_shape
from graphlab.formats.c.lowering.strides import (
    AxisOrder,
    compute_broadcast_strides,
    get_natural_order,
    merge_loops,
    permute_items,
    split_at_axes,
)
from graphlab.formats.onnx.lowering import op_params
from graphlab.formats.onnx.lowering.lowerer import Blob
from graphlab.rewriting.pass_types import MatchFailure, require, rule

_SAME_NAME_FUNCTIONS = """Abs Ceil Cos Erf Exp Floor Log Mish Reciprocal Round Sigmoid Sin Softplus
    Sqrt Tanh Acos Acosh Asin Asinh Atan Atanh Cosh Sinh Tan Sign Softsign""".split()
_OTHER_FUNCTIONS = """Relu Clip LeakyRelu Elu Celu Selu HardSigmoid HardSwish Gelu Neg Shrink
    ThresholdedRelu""".split()
_BINARY_KERNELS = {
    "Add": "add",
    "Sum": "add",
    "Mean": "add",
    "Sub": "sub",
    "Mul": "mul",
    "Div": "div",
    "Mod": "mod",
    "Pow": "pow",
    "Max": "maximum",
    "Min": "minimum",
    "PRelu": "prelu",
}
_KERNELS_BY_EXPONENT = {2: "square", 0.5: "sqrt"}
_BINARY_LOOP_COUNT = 5
"""The nested loops in the binary kernel."""


class _Reduction(NamedTuple):
    name: str
    input_function: str | None = None
    output_function: str | None = None
    is_mean: bool = False


_REDUCTIONS = {
    "ReduceSum": _Reduction("sum"),
    "ReduceMean": _Reduction("sum", is_mean=True),
    "GlobalAveragePool": _Reduction("sum", is_mean=True),
    "ReduceMax": _Reduction("max"),
    "GlobalMaxPool": _Reduction("max"),
    "ReduceMin": _Reduction("min"),
    "ReduceProd": _Reduction("product"),
    "ReduceL1": _Reduction("sum", input_function="abs"),
    "ReduceL2": _Reduction("sum", input_function="square", output_function="sqrt"),
    "ReduceSumSquare": _Reduction("sum", input_function="square"),
    "ReduceLogSum": _Reduction("sum", output_function="log"),
}


def emit_unary(kernel: str, x: Blob, lowerer: CLowerer, a: float = 0.0, b: float = 0.0) -> Blob:
    """`a` and `b` are the parameters of the kernel, such as a clip's bounds."""
    shape = get_memory_shape(x)
    size = math.prod(shape)
    output = lowerer.emit_layer(kernel, x.value, shape=shape, size=size, a=float(a), b=float(b))
    return x._replace(value=output)


def emit_binary(kernel: str, left: Blob, right: Blob, order: AxisOrder, lowerer: CLowerer) -> Blob:
    """Broadcasting arithmetic on two blobs whose axes lie in `order`."""
    left_shape = _expand_rank(left.shape, len(order))
    right_shape = _expand_rank(right.shape, len(order))
    shape = tuple(map(max, left_shape, right_shape, strict=True))
    memory_shape = permute_items(shape, order)
    sizes, (left_strides, right_strides) = merge_loops(
        memory_shape,
        permute_items(compute_broadcast_strides(left_shape, order), order),
        permute_items(compute_broadcast_strides(right_shape, order), order),
    )
    unused_loop_count = _BINARY_LOOP_COUNT - len(sizes)
    require(unused_loop_count >= 0, f"it broadcasts along at most {_BINARY_LOOP_COUNT} axes")
    output = lowerer.emit_layer(
        kernel,
        left.value,
        right.value,
        shape=memory_shape,
        sizes=[1] * unused_loop_count + sizes,
        first=[0] * unused_loop_count + left_strides,
        second=[0] * unused_loop_count + right_strides,
    )
    return Blob(output, shape, order)


def combine_with_constant(kernel: str, x: Blob, array: np.ndarray, lowerer: CLowerer) -> Blob:
    order = x.axis_order or get_natural_order(len(x.shape))
    array = array.reshape((1,) * (len(order) - array.ndim) + array.shape)
    constant = lowerer.create_layer_weight("constant", array.transpose(order))
    return emit_binary(kernel, x, Blob(constant, array.shape, order), order, lowerer)


def _expand_rank(shape: tuple[Any, ...], rank: int) -> tuple[Any, ...]:
    return (1,) * (rank - len(shape)) + shape


def _get_slope_and_offset(gate: ir.Node) -> tuple[float, float]:
    """Of a HardSigmoid or a HardSwish."""
    default_slope = (
        op_params.HARD_SWISH_ALPHA if gate.op_type == "HardSwish" else op_params.HARD_SIGMOID_ALPHA
    )
    slope = gate.attributes.get_float("alpha", default_slope)
    return slope, gate.attributes.get_float("beta", op_params.HARD_SIGMOID_BETA)


@rule(*_SAME_NAME_FUNCTIONS, *_OTHER_FUNCTIONS)
def lower_activation(node: ir.Node, lowerer: CLowerer) -> Blob:
    """A function of each element, computed on vectors. ReLU is a clip with no upper bound."""
    x = lowerer.get_blob(node.inputs[0])
    get_float = node.attributes.get_float
    match node.op_type:
        case "Relu":
            return emit_unary("clip", x, lowerer, 0, math.inf)
        case "Clip":
            clipped = emit_unary("clip", x, lowerer, *op_params.parse_clip_range(node, lowerer))
            return lowerer.check_integer_range(clipped, node.outputs[0])
        case "HardSigmoid":
            return emit_unary("hard_sigmoid", x, lowerer, *_get_slope_and_offset(node))
        case "HardSwish":
            return emit_unary("hard_swish", x, lowerer, *_get_slope_and_offset(node))
        case "Elu":
            return emit_unary("elu", x, lowerer, get_float("alpha", 1.0), 1)
        case "Celu":
            alpha = get_float("alpha", 1.0)
            return emit_unary("elu", x, lowerer, alpha, 1 / alpha)
        case "Selu":
            elu = emit_unary("elu", x, lowerer, get_float("alpha", op_params.SELU_ALPHA), 1)
            return emit_unary("affine", elu, lowerer, get_float("gamma", op_params.SELU_GAMMA))
        case "Gelu":
            is_approximate = node.attributes.get_string("approximate") == "tanh"
            return emit_unary("gelu_tanh" if is_approximate else "gelu", x, lowerer)
        case "LeakyRelu":
            return emit_unary(
                "leaky_relu", x, lowerer, get_float("alpha", op_params.LEAKY_RELU_ALPHA)
            )
        case "Neg":
            negated = emit_unary("affine", x, lowerer, -1)
            return lowerer.check_integer_range(negated, node.outputs[0])
        case "Abs":
            return lowerer.check_integer_range(emit_unary("abs", x, lowerer), node.outputs[0])
        case "Shrink":
            return emit_unary("shrink", x, lowerer, get_float("lambd", 0.5), get_float("bias", 0.0))
        case "ThresholdedRelu":
            return emit_unary("threshold", x, lowerer, get_float("alpha", 1.0))
    return emit_unary(node.op_type.lower(), x, lowerer)


@rule("Mul")
def lower_gate(node: ir.Node, lowerer: CLowerer) -> Blob:
    """Swish(x) = x * Sigmoid(x)        HardSwish(x) = x * HardSigmoid(x)"""
    for x, factor in (node.inputs, node.inputs[::-1]):
        with contextlib.suppress(MatchFailure):
            gate = lowerer.producer(factor, "Sigmoid", "HardSigmoid")
            require(gate.inputs[0] is x, "it gates another tensor")
            blob = lowerer.get_blob(x)
            if gate.op_type == "Sigmoid":
                return emit_unary("swish", blob, lowerer)
            return emit_unary("hard_swish", blob, lowerer, *_get_slope_and_offset(gate))
    raise MatchFailure("neither factor is a gate on the other")


@rule("Where")
def lower_nan_guard(node: ir.Node, lowerer: CLowerer) -> Blob:
    """Where(IsNaN(x), number, x), as PyTorch's attention has after its Softmax."""
    condition, replacement, x = node.inputs
    reason = "only to replace NaN with a number"
    require(lowerer.is_produced_by(condition, "IsNaN"), reason)
    require(lowerer.producer(condition, "IsNaN", shared=True).inputs[0] is x, reason)
    blob = lowerer.get_blob(x)
    return emit_unary("nan_to", blob, lowerer, lowerer.scalar(replacement, beside=x))


@rule(*_BINARY_KERNELS)
def lower_arithmetic(node: ir.Node, lowerer: CLowerer) -> Blob:
    """The output has the layout of the largest operand. Broadcasting is a stride of 0."""
    kernel = _BINARY_KERNELS[node.op_type]
    if node.attributes.get_int("fmod", 0):
        kernel = "fmod"
    if kernel == "pow":
        base, exponent = node.inputs
        with contextlib.suppress(MatchFailure):
            if unary_kernel := _KERNELS_BY_EXPONENT.get(lowerer.scalar(exponent, beside=base)):
                return emit_unary(unary_kernel, lowerer.get_blob(base), lowerer)
    result, *other_operands = align_operands(node, lowerer)
    for operand in other_operands:
        result = emit_binary(kernel, result, operand, operand.axis_order, lowerer)
    if kernel == "div" and lowerer.dtype(node.outputs[0]).kind != "f":
        result = emit_unary("trunc", result, lowerer)
    if node.op_type == "Mean":
        return emit_unary("affine", result, lowerer, 1 / len(node.inputs))
    return lowerer.check_integer_range(result, node.outputs[0])


def align_operands(node: ir.Node, lowerer: CLowerer) -> list[Blob]:
    """The inputs of a broadcasting op, all with their axes in one order."""
    order = _choose_operand_order(node, lowerer.rank(node.outputs[0]), lowerer)
    return [lowerer.get_blob(value, order) for value in node.inputs]


def _choose_operand_order(node: ir.Node, rank: int, lowerer: CLowerer) -> AxisOrder:
    """That of the largest computed operand. On a tie, a reordered operand keeps its order."""
    natural_order = get_natural_order(rank)

    def rank_operand(value: ir.Value | None) -> tuple[int, bool]:
        return math.prod(lowerer.get_dims(value)), lowerer.get_axis_order(value) != natural_order

    computed_operands = [value for value in node.inputs if value in lowerer.value_map]
    candidates = [value for value in computed_operands if lowerer.rank(value) == rank]
    if not candidates:
        return natural_order
    return lowerer.get_axis_order(max(candidates, key=rank_operand))


@rule(*_REDUCTIONS, "ReduceLogSumExp", "AveragePool", "MaxPool")
def lower_reduction(node: ir.Node, lowerer: CLowerer) -> Blob:
    """Axes that are adjacent in memory are reduced in one call."""
    x = lowerer.get_blob(node.inputs[0])
    rank = len(x.shape)
    op_type = node.op_type
    if op_type.endswith("Pool"):
        is_global = op_params.is_global_pool(node, lowerer)
        require(is_global, "it does not reduce each channel to one number")
        axes = list(range(2, rank))
        op_type = f"Global{op_type.removeprefix('Global')}"
    else:
        axes = [axis + rank for axis in op_params.parse_reduced_axes(node, lowerer)]
    if op_type == "ReduceLogSumExp":
        y = _emit_log_sum_exp(x, axes, lowerer)
    elif op_type == "ReduceSum" and lowerer.dtype(node.outputs[0]).kind != "f":
        y = _emit_integer_sum(x, axes, node.outputs[0], lowerer)
    else:
        y = _emit_reduction(_REDUCTIONS[op_type], x, axes, lowerer)
    if node.attributes.get_int("keepdims", 1):
        return y
    remaining_axes = [axis for axis in range(rank) if axis not in axes]
    order = tuple(remaining_axes.index(axis) for axis in y.axis_order if axis in remaining_axes)
    return Blob(y.value, lowerer.get_dims(node.outputs[0]), order)


def _emit_integer_sum(x: Blob, axes: list[int], output: ir.Value, lowerer: CLowerer) -> Blob:
    """Each sign has a sum of its own, so that a partial sum that was rounded cannot cancel out."""
    sums = []
    for low, high in ((0, math.inf), (-math.inf, 0)):
        terms = emit_unary("clip", x, lowerer, low, high)
        total = _emit_reduction(_Reduction("sum"), terms, axes, lowerer)
        sums.append(lowerer.check_integer_range(total, output))
    return emit_binary("add", sums[0], sums[1], x.axis_order, lowerer)


def _emit_log_sum_exp(x: Blob, axes: list[int], lowerer: CLowerer) -> Blob:
    """The maximum is subtracted first, or exp would overflow."""
    maximum = _emit_reduction(_Reduction("max"), x, axes, lowerer)
    shifted = emit_binary("sub", x, maximum, x.axis_order, lowerer)
    log_sum = _emit_reduction(_Reduction("sum", "exp", "log"), shifted, axes, lowerer)
    return emit_binary("add", log_sum, maximum, x.axis_order, lowerer)


def _emit_reduction(reduction: _Reduction, x: Blob, axes: list[int], lowerer: CLowerer) -> Blob:
    if reduction.input_function:
        x = emit_unary(reduction.input_function, x, lowerer)
    for is_reduced, group in itertools.groupby(x.axis_order, lambda axis: axis in axes):
        if is_reduced:
            x = _reduce_adjacent_axes(reduction, x, list(group), lowerer)
    if reduction.output_function:
        x = emit_unary(reduction.output_function, x, lowerer)
    return x


def _reduce_adjacent_axes(
    reduction: _Reduction, x: Blob, axes: list[int], lowerer: CLowerer
) -> Blob:
    sizes = split_at_axes(x.shape, x.axis_order, *axes)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    factor = 1 / sizes["size"] if reduction.is_mean else 1.0
    memory_shape = permute_items(shape, x.axis_order)
    kernel = f"reduce_{reduction.name}"
    output = lowerer.emit_layer(kernel, x.value, shape=memory_shape, factor=factor, **sizes)
    return Blob(output, shape, x.axis_order)


RULES = [lower_gate, lower_nan_guard, lower_activation, lower_arithmetic, lower_reduction]
