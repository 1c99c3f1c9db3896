"""Rules that merge two consecutive ops into one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.rules.cleanup import get_permutation, parse_slice_ranges
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.formats.onnx.rules.folding import create_reshape, resolve_reshape_target
from graphlab.formats.onnx.shape_inference.value_info import (
    SLICE_END_SENTINEL,
)
from graphlab.model.graph import has_single_consumer
from graphlab.rewriting.pass_types import MatchFailure, RuleResult, require, rule

_RESHAPE_OPS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_ALLOWZERO_OPSET = 14
_MAX_CONCAT_INPUTS = 64
"""Without a limit, merging a long chain of Concats would take quadratic time."""


@rule(*_RESHAPE_OPS)
def merge_reshapes(node: ir.Node, context: OnnxContext) -> RuleResult:
    """Reshape, Flatten, Squeeze and Unsqueeze move no element, so only the last shape matters.

        Reshape(Reshape(x, a), b) = Reshape(x, b)

    A 0 in b copies a dimension of the intermediate tensor, not of x, so it is resolved first.
    """
    x = context.producer(node.inputs[0], *_RESHAPE_OPS, shared=True).inputs[0]
    inferred_shape = context.get_shape(node.outputs[0])
    if inferred_shape is not None and inferred_shape == context.get_shape(x):
        return x
    if node.op_type != "Reshape":
        output_shape = context.shape(node.outputs[0])
        require(has_single_consumer(node.inputs[0]), "the tensor in between is needed elsewhere")
        return create_reshape(node, x, output_shape, context)
    if context.opset >= _ALLOWZERO_OPSET and node.attributes.get_int("allowzero"):
        return context.like(node, x, node.inputs[1])
    return create_reshape(node, x, resolve_reshape_target(node, context), context)


@rule("Squeeze", "Unsqueeze")
def merge_squeezes(node: ir.Node, context: OnnxContext) -> RuleResult:
    """Two Unsqueezes are one with both sets of axes, and so are two Squeezes.

    A Squeeze and an Unsqueeze of the same axes cancel.
    """
    first = context.producer(node.inputs[0], "Squeeze", "Unsqueeze", shared=True)
    x = first.inputs[0]
    first_axes = _parse_squeeze_axes(first, context)
    second_axes = _parse_squeeze_axes(node, context)
    if first.op_type != node.op_type:
        require(first_axes == second_axes, "their axes differ")
        return x
    if node.op_type == "Unsqueeze":
        axes = _combine_axes(second_axes, first_axes)
    else:
        axes = _combine_axes(first_axes, second_axes)
    if "axes" in node.attributes:
        return context.like(node, x, axes=axes)
    return context.like(node, x, np.array(axes, np.int64))


def _parse_squeeze_axes(node: ir.Node, context: OnnxContext) -> list[int]:
    """The sorted, non-negative axes of a Squeeze or an Unsqueeze."""
    axes = context.setting(node, "axes", 1)
    require(axes, "it names no axes")
    unsqueezed = node.outputs[0] if node.op_type == "Unsqueeze" else node.inputs[0]
    return sorted(axis if axis >= 0 else axis + context.rank(unsqueezed) for axis in axes)


def _combine_axes(outer_axes: list[int], inner_axes: list[int]) -> list[int]:
    """`outer_axes` index the tensor of the highest rank, and `inner_axes` its remaining axes."""
    min_rank = len(outer_axes) + max(inner_axes) + 1
    remaining_axes = [axis for axis in range(min_rank) if axis not in outer_axes]
    return sorted(outer_axes + [remaining_axes[axis] for axis in inner_axes])


@rule("Transpose")
def merge_transposes(node: ir.Node, context: OnnxContext) -> RuleResult:
    """Axis i of the result is axis q[i] of the intermediate tensor, which is axis p[q[i]] of x.

    Transpose(Transpose(x, p), q) = Transpose(x, p[q])
    """
    first = context.producer(node.inputs[0], "Transpose", shared=True)
    p = get_permutation(first, context)
    q = get_permutation(node, context)
    return context.like(node, first.inputs[0], perm=[p[axis] for axis in q])


@rule("Slice")
def merge_slices(node: ir.Node, context: OnnxContext) -> RuleResult:
    """One Slice can cut several axes, and a slice of a slice is a slice.

    x[a:b][:, c:d] = x[a:b, c:d]
    x[a:b][c:d]    = x[a + c : min(b, a + d)]        if all are non-negative, with steps of 1
    """
    first = context.producer(node.inputs[0], "Slice")
    x = first.inputs[0]
    ranges = parse_slice_ranges(first, context)
    for axis, (c, d, step) in parse_slice_ranges(node, context).items():
        if axis not in ranges:
            ranges[axis] = (c, d, step)
            continue
        a, b, first_step = ranges[axis]
        require(
            step == first_step == 1 and min(a, b, c, d) >= 0,
            "they cut one axis in strides or from the back",
        )
        ranges[axis] = (min(a + c, SLICE_END_SENTINEL), min(b, a + d), step)
    axes = list(ranges)
    starts, ends, steps = np.array(list(ranges.values()), np.int64).T.copy()
    if "starts" in node.attributes:
        return context.like(node, x, starts=starts.tolist(), ends=ends.tolist(), axes=axes)
    return context.like(node, x, starts, ends, np.array(axes, np.int64), steps)


@rule("Cast")
def merge_casts(node: ir.Node, context: OnnxContext) -> RuleResult:
    """Cast(Cast(x, a), b) = Cast(x, b), if type a holds every value of x exactly.

    A Cast to an integer or to a narrower float rounds, and so it stays.
    """
    x = context.producer(node.inputs[0], "Cast", shared=True).inputs[0]
    source = context.dtype(x)
    intermediate = context.dtype(node.inputs[0])
    target = context.dtype(node.outputs[0])
    is_numeric = all(dtype.kind in "biuf" for dtype in (source, intermediate, target))
    require(is_numeric, "a type is not a plain number")
    require(_is_exact_cast(source, intermediate), f"{intermediate} does not hold every {source}")
    is_integer_via_float = source.kind != "f" and intermediate.kind == "f" and target.kind in "iu"
    if is_integer_via_float:
        require(np.can_cast(source, target), "an integer and a float overflow in different ways")
    return context.like(node, x)


def _is_exact_cast(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    if source.kind == "b":
        return True
    # NumPy calls int64 to float64 safe, but that rounds above 2**53.
    return np.can_cast(source, target) and source.itemsize < target.itemsize


@rule("Concat")
def merge_concats(node: ir.Node, context: OnnxContext) -> RuleResult:
    """Concat(a, Concat(b, c)) = Concat(a, b, c), along one axis."""
    axis = node.attributes.get_int("axis")
    inputs: list[ir.Value | None] = []
    for value in node.inputs:
        inputs += _expand_concat(value, axis, context)
    require(
        tuple(inputs) != tuple(node.inputs),
        "no part is a Concat along the same axis that only it reads",
    )
    return context.like(node, *inputs)


def _expand_concat(
    value: ir.Value | None, axis: int | None, context: OnnxContext
) -> Sequence[ir.Value | None]:
    """The inputs of the Concat along `axis` that produces `value`, or else `value` alone."""
    try:
        concat = context.producer(value, "Concat")
    except MatchFailure:
        return [value]
    if concat.attributes.get_int("axis") != axis or len(concat.inputs) >= _MAX_CONCAT_INPUTS:
        return [value]
    return concat.inputs
