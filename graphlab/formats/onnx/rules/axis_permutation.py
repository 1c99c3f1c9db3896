"""Restate a layout-agnostic op for inputs whose axes are in another order.

Throughout, a tensor is `Transpose(u, permutation)`, and the restated op reads `u`. Axis `i` of the
tensor is axis `permutation[i]` of `u`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.rewriting.context import Operand, get_optional_input
from graphlab.rewriting.pass_types import require

type Permutation = tuple[int, ...]

_UNARY_OPS = """
    Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Clip Cos Cosh Elu Erf Exp Floor
    Gelu HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu
    Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu
""".split()
_BROADCASTING_OPS = """
    Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less
    LessOrEqual Max Mean Min Mod Mul Or Pow PRelu Sub Sum Where Xor
""".split()
_REDUCTION_OPS = """
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare
""".split()
_BROADCAST_OPSET = 8
"""Before this opset, some ops broadcast along the axis that an attribute names."""
_SINGLE_AXIS_SOFTMAX_OPSET = 13
"""Before this opset, a Softmax spans all axes from `axis` on."""
_RESIZE_INPUTS_OPSET = 11
_PAD_AXES_INPUT = 3


class PermutedOp(NamedTuple):
    """What changes in an op, besides its data inputs."""

    attributes: Mapping[str, Any] = {}
    settings: Mapping[int, Operand] = {}
    """The new value of each input that holds axes or has an entry per axis, by input index."""
    permutes_outputs: bool = True
    """False for a reduction whose remaining axes are in the same order in both layouts."""


def get_data_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs of a layout-agnostic op that have the layout of its outputs."""
    is_variadic = node.op_type in _BROADCASTING_OPS or node.op_type == "Concat"
    inputs = node.inputs if is_variadic else node.inputs[:1]
    return [value for value in inputs if value is not None]


def permute_op(node: ir.Node, permutation: Permutation, context: OnnxContext) -> PermutedOp:
    """Declines unless `node`, whose type is in `LAYOUT_AGNOSTIC_OPS`, can take that layout."""
    require(context.opset >= _BROADCAST_OPSET, f"opset {context.opset} broadcasts in another way")
    context.require_known_version(node)
    rank = max(context.rank(value) for value in get_data_inputs(node))
    require(rank == len(permutation), "it has another rank than the Transpose")
    return _PERMUTERS[node.op_type](node, permutation, context)


def invert_permutation(permutation: Sequence[int]) -> Permutation:
    return tuple(np.argsort(permutation).tolist())


def _reorder_entries(entries: Sequence[Any], permutation: Permutation) -> list[Any]:
    """Move a list with an entry per axis to the other layout."""
    require(len(entries) == len(permutation), "a list does not have an entry for each axis")
    return [entries[axis] for axis in invert_permutation(permutation)]


def _map_axes(axes: Sequence[int], permutation: Permutation) -> list[int]:
    rank = len(permutation)
    require(all(-rank <= axis < rank for axis in axes), "an axis is out of range")
    return [permutation[axis] for axis in axes]


def _set_integers(node: ir.Node, name: str, index: int, integers: list[int]) -> PermutedOp:
    """Set a list that is the attribute `name` or the input `index`, depending on the opset."""
    if name in node.attributes:
        return PermutedOp({name: integers})
    return PermutedOp(settings={index: np.array(integers, np.int64)})


def _permute_elementwise(
    node: ir.Node, permutation: Permutation, context: OnnxContext
) -> PermutedOp:
    return PermutedOp()


def _permute_quantization(
    node: ir.Node, permutation: Permutation, context: OnnxContext
) -> PermutedOp:
    require(context.get_element_count(node.inputs[1]) == 1, "it has more than one scale")
    require(not node.attributes.get_int("block_size"), "it quantizes in blocks")
    require(not context.is_constant(node.inputs[0]), "it quantizes a weight")
    return PermutedOp()


def _permute_axis(node: ir.Node, permutation: Permutation, context: OnnxContext) -> PermutedOp:
    (axis,) = _map_axes([node.attributes.get_int("axis", 0)], permutation)
    return PermutedOp({"axis": axis})


def _permute_softmax(node: ir.Node, permutation: Permutation, context: OnnxContext) -> PermutedOp:
    require(context.opset >= _SINGLE_AXIS_SOFTMAX_OPSET, "it spans several axes in this opset")
    (axis,) = _map_axes([node.attributes.get_int("axis", -1)], permutation)
    return PermutedOp({"axis": axis})


def _permute_reduction(node: ir.Node, permutation: Permutation, context: OnnxContext) -> PermutedOp:
    rank = len(permutation)
    axes = context.setting(node, "axes", 1)
    require(axes, "it names no axes")
    new_axes = sorted(_map_axes(axes, permutation))
    permuted_op = _set_integers(node, "axes", 1, new_axes)
    if not node.attributes.get_int("keepdims", 1):
        return _drop_reduced_axes(permuted_op, new_axes, permutation)
    is_trailing = min(axis % rank for axis in axes) == rank - len(axes)
    is_normalization = node.op_type == "ReduceMean" and is_trailing
    require(not is_normalization, "it may be a part of a LayerNormalization, which needs this axis")
    return permuted_op


def _permute_arg_reduction(
    node: ir.Node, permutation: Permutation, context: OnnxContext
) -> PermutedOp:
    permuted_op = _permute_axis(node, permutation, context)
    if node.attributes.get_int("keepdims", 1):
        return permuted_op
    return _drop_reduced_axes(permuted_op, [permuted_op.attributes["axis"]], permutation)


def _drop_reduced_axes(
    permuted_op: PermutedOp, reduced_axes: list[int], permutation: Permutation
) -> PermutedOp:
    remaining_axes = [axis for axis in permutation if axis not in reduced_axes]
    require(remaining_axes == sorted(remaining_axes), "its result would need another Transpose")
    return permuted_op._replace(permutes_outputs=False)


def _permute_slice(node: ir.Node, permutation: Permutation, context: OnnxContext) -> PermutedOp:
    axes = context.setting(node, "axes", 3) or range(len(context.setting(node, "starts", 1)))
    new_axes = _map_axes(axes, permutation)
    if "starts" in node.attributes:
        return PermutedOp({"axes": new_axes})
    return PermutedOp(settings={3: np.array(new_axes, context.dtype(node.inputs[1]))})


def _permute_pad(node: ir.Node, permutation: Permutation, context: OnnxContext) -> PermutedOp:
    if get_optional_input(node, _PAD_AXES_INPUT) is not None:
        axes = _map_axes(context.setting(node, "axes", _PAD_AXES_INPUT), permutation)
        return _set_integers(node, "axes", _PAD_AXES_INPUT, axes)
    pads = context.setting(node, "pads", 1)
    begins = _reorder_entries(pads[: len(permutation)], permutation)
    ends = _reorder_entries(pads[len(permutation) :], permutation)
    return _set_integers(node, "pads", 1, begins + ends)


def _permute_tile(node: ir.Node, permutation: Permutation, context: OnnxContext) -> PermutedOp:
    repeats = _reorder_entries(context.setting(node, "repeats", 1), permutation)
    return _set_integers(node, "repeats", 1, repeats)


def _permute_resize(node: ir.Node, permutation: Permutation, context: OnnxContext) -> PermutedOp:
    """Runtimes resize only the spatial axes of a channels-first tensor."""
    require(context.opset >= _RESIZE_INPUTS_OPSET, f"opset {context.opset} has another Resize")
    require("axes" not in node.attributes, "it names its axes")
    mode = node.attributes.get_string("coordinate_transformation_mode")
    require(mode != "tf_crop_and_resize", "it crops a region")
    scales = context.setting(node, "scales", 2)
    if scales:
        index = 2
        entries = _reorder_entries(scales, permutation)
        neutral_entries: list[Any] = [1, 1]
    else:
        index = 3
        entries = _reorder_entries(context.setting(node, "sizes", index) or [], permutation)
        neutral_entries = _reorder_entries(context.shape(node.inputs[0]), permutation)[:2]
    require(entries[:2] == neutral_entries, "it would resize the batch axis or the channel axis")
    return PermutedOp(settings={index: np.array(entries, context.dtype(node.inputs[index]))})


_PERMUTERS: dict[str, Callable[[ir.Node, Permutation, OnnxContext], PermutedOp]] = {
    **dict.fromkeys([*_UNARY_OPS, *_BROADCASTING_OPS], _permute_elementwise),
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear"], _permute_quantization),
    **dict.fromkeys(["Concat", "Split"], _permute_axis),
    **dict.fromkeys(["Softmax", "LogSoftmax", "Hardmax"], _permute_softmax),
    **dict.fromkeys(_REDUCTION_OPS, _permute_reduction),
    **dict.fromkeys(["ArgMax", "ArgMin"], _permute_arg_reduction),
    "Slice": _permute_slice,
    "Pad": _permute_pad,
    "Tile": _permute_tile,
    "Resize": _permute_resize,
}
LAYOUT_AGNOSTIC_OPS = frozenset(_PERMUTERS)
