"""Rules that remove ops which have no effect, or which repeat an earlier op."""

import functools
from collections.abc import Callable, Hashable

import onnx_ir as ir

from graphlab.formats.onnx import single_op
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.formats.onnx.shape_inference.value_info import SLICE_END_SENTINEL, broadcast_shapes
from graphlab.model.graph import get_attributes, is_unused
from graphlab.rewriting.pass_types import Rule, RuleResult, require, rule

_NEUTRAL_ELEMENTS = {"Add": 0, "Sub": 0, "Or": 0, "Xor": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": 1}
COMMUTATIVE_OPS = {"Add", "Mul", "And", "Or", "Xor", "Equal"}


@functools.partial(Rule, is_version_independent=True)
def remove_dead_code(node: ir.Node, context: OnnxContext) -> RuleResult:
    """An op whose outputs are unused is removed. A use inside an If or a Loop counts."""
    require(all(map(is_unused, node.outputs)), "its result is used")
    return []


@rule("Identity", "Dropout")
def remove_identity(node: ir.Node, context: OnnxContext) -> RuleResult:
    """Identity(x) = x, and so is Dropout(x) outside training.

    A graph output must keep its name. So if the result is one, x is renamed to it.
    """
    training_mode = context.setting(node, "training_mode", 2)
    require(training_mode in (None, [False]), "it is in training mode")
    return node.inputs[0]


@rule("CastLike")
def settle_cast(node: ir.Node, context: OnnxContext) -> RuleResult:
    """CastLike(x, y) = Cast(x, the type of y)

    The result then no longer depends on y, and may be a constant.
    """
    x, type_source = node.inputs
    context.dtype(type_source)  # declines if the type is unknown
    target_type = context.get_element_type(type_source)
    return context.op("Cast", x, to=target_type, **get_attributes(node))


@rule
def merge_twins(node: ir.Node, context: OnnxContext) -> RuleResult:
    """Two ops with the same type, attributes and inputs give the same result, so one is enough.

    Compilers call this common subexpression elimination. Two random ops are never merged, since
    each draws its own numbers.
    """
    signature = single_op.compute_op_signature(context.model.ir, node)
    require(signature is not None and not node.domain, "it is random, custom or has a body")
    has_mutable_input = any(map(context.is_updated_in_place, node.inputs))
    require(not has_mutable_input, "an input is overwritten in place")
    input_keys = map(context.get_equivalence_key, node.inputs)
    operands: Hashable
    operands = frozenset(input_keys) if node.op_type in COMMUTATIVE_OPS else tuple(input_keys)
    first_node = context.iteration_cache.setdefault((node.graph, signature, operands), node)
    is_duplicate = first_node is not node and first_node.graph is node.graph
    require(is_duplicate, "no earlier op does the same")
    return first_node.outputs


@rule(*_NEUTRAL_ELEMENTS)
def remove_neutral(node: ir.Node, context: OnnxContext) -> RuleResult:
    """x + 0 = x - 0 = x * 1 = x / 1 = x ** 1 = x, and likewise for And, Or and Xor.

    The constant must be exactly neutral, since 1e-9 may be there to prevent 0 / 0. Broadcasting it
    must not enlarge x.
    """
    x, constant = node.inputs
    if node.op_type in COMMUTATIVE_OPS and context.is_constant(x):
        x, constant = constant, x
    neutral_element = _NEUTRAL_ELEMENTS[node.op_type]
    is_neutral = context.is_filled_with(constant, neutral_element)
    require(is_neutral, f"no operand is all {neutral_element}")
    _require_no_broadcast(x, constant, context)
    return x


@rule("Where")
def remove_settled_choice(node: ir.Node, context: OnnxContext) -> RuleResult:
    """Where(true, a, b) = a and Where(false, a, b) = b, unless broadcasting enlarges the result."""
    condition, selected, unselected = node.inputs
    if context.is_filled_with(condition, False):
        selected, unselected = unselected, selected
    else:
        is_true = context.is_filled_with(condition, True)
        require(is_true, "the condition is not one constant throughout")
    _require_no_broadcast(selected, condition, context)
    _require_no_broadcast(selected, unselected, context)
    return selected


def _require_no_broadcast(
    value: ir.Value | None, other_operand: ir.Value | None, context: OnnxContext
) -> None:
    other_shape = context.shape(other_operand)
    if not other_shape:  # a scalar enlarges nothing, even a tensor of unknown rank
        return
    shape = context.shape(value)
    keeps_shape = tuple(broadcast_shapes(shape, other_shape)) == shape
    require(keeps_shape, "broadcasting may enlarge the tensor")


@rule("Reshape", "Flatten", "Squeeze", "Expand", "Tile")
def remove_same_shape(node: ir.Node, context: OnnxContext) -> RuleResult:
    """These ops keep the order of the elements. So one that keeps the shape too has no effect."""
    x = node.inputs[0]
    require(context.shape(x) == context.shape(node.outputs[0]), "it may change the shape")
    return x


def _require_same_type(cast: ir.Node, context: OnnxContext) -> None:
    input_type = context.get_element_type(cast.inputs[0])
    is_same_type = input_type is not None and input_type == cast.attributes.get_int("to")
    require(is_same_type, "it may change the type")


def _require_single_input(node: ir.Node, context: OnnxContext) -> None:
    require(len(node.inputs) == 1, "it has several parts")


def _require_single_output(split: ir.Node, context: OnnxContext) -> None:
    require(len(split.outputs) == 1, "it has several parts")


def _require_zero_pads(pad: ir.Node, context: OnnxContext) -> None:
    require(not any(context.setting(pad, "pads", 1)), "it adds or removes elements")


def _require_full_slice(node: ir.Node, context: OnnxContext) -> None:
    for axis, (start, end, step) in parse_slice_ranges(node, context).items():
        reaches_end = end >= SLICE_END_SENTINEL
        if not reaches_end:
            size = context.shape(node.inputs[0])[axis]
            reaches_end = isinstance(size, int) and end >= size
        require(start == 0 and step == 1 and reaches_end, "it may leave elements out")


def _require_identity_permutation(transpose: ir.Node, context: OnnxContext) -> None:
    permutation = get_permutation(transpose, context)
    require(permutation == sorted(permutation), "it moves an axis")


_NO_OP_CONDITIONS: dict[str, Callable[[ir.Node, OnnxContext], None]] = {
    "Cast": _require_same_type,
    **dict.fromkeys(["Concat", "Sum", "Mean", "Min", "Max"], _require_single_input),
    "Split": _require_single_output,
    "Pad": _require_zero_pads,
    "Slice": _require_full_slice,
    "Transpose": _require_identity_permutation,
}


@rule(*_NO_OP_CONDITIONS)
def remove_no_op(node: ir.Node, context: OnnxContext) -> RuleResult:
    """An op has no effect if it casts to the same type, joins one tensor, splits into one, pads by
    zero elements, slices everything or leaves the axes in order.
    """
    require_no_effect = _NO_OP_CONDITIONS[node.op_type]
    require_no_effect(node, context)
    return node.inputs[0]


def parse_slice_ranges(node: ir.Node, context: OnnxContext) -> dict[int, tuple[int, int, int]]:
    """The start, end and step of a Slice, by non-negative axis."""
    starts = context.setting(node, "starts", 1)
    ends = context.setting(node, "ends", 2)
    axes = context.setting(node, "axes", 3) or range(len(starts))
    steps = context.setting(node, "steps", 4) or [1] * len(starts)
    ranges = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if axis < 0:
            axis += context.rank(node.inputs[0])
        ranges[axis] = (start, end, step)
    return ranges


def get_permutation(transpose: ir.Node, context: OnnxContext) -> list[int]:
    """The permutation of a Transpose, which by default reverses the axes."""
    if permutation := transpose.attributes.get_ints("perm"):
        return list(permutation)
    return list(reversed(range(context.rank(transpose.inputs[0]))))
