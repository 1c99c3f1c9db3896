"""The conventions of attention: causal and padding masks, masked rows, and head grouping."""

import functools
import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics
from graphlab.comparison.causes import CauseKind
from graphlab.model.traits import Category
from graphlab.root_causes.edits import Hypothesis
from graphlab.root_causes.expressions import Expression, call
from graphlab.root_causes.hypotheses.weights import list_weights
from graphlab.root_causes.permutations import list_divisors
from graphlab.root_causes.problem import Problem
from graphlab.root_causes.regions import Region
from graphlab.root_causes.roles import precedes_softmax
from graphlab.root_causes.sides import Side

_MASK_FILL = float(np.finfo(np.float16).min)
"""Fits each float type, and leaves no probability after a softmax."""
_MIN_HEAD_RANK = 3
_CAUSAL_DIAGONALS = {
    0: "lets each query see the keys up to its own",
    1: "lets each query see the next key too",
    -1: "hides each query's own key",
}


def propose_masks(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """A causal or a padding mask is missing or off by one, or a row with no key is not zero."""
    for value in list_weights(side):
        yield from _propose_diagonals(side, value)
    for node in side.nodes:
        output = side.get_output(node)
        if side.get_traits(node).function != "softmax" or output is None:
            continue
        scores = side.get_inputs(node)[0]
        if side[scores].ndim >= 2:
            yield from _propose_masked_rows(side, Region(scores, output, [node]))
            yield from _propose_missing_masks(side, scores)


def propose_head_groupings(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """Key and value heads are repeated as 0, 1, 0, 1 where they should be 0, 0, 1, 1, or so."""
    values = [side.result] if side.is_tensor(side.result) else []
    for node in side.nodes:
        if side.get_traits(node).category in (Category.MATRIX_PRODUCT, Category.ATTENTION):
            values += (item for item in side.get_inputs(node).values() if side.get_producer(item))
    edits = []
    orders = None
    for value in dict.fromkeys(values):
        if repetition := _find_repeated_heads(side[value]):
            axis, order, other_order = repetition
            first_positions = np.unique(order, return_index=True)[1]
            formula = functools.partial(
                Expression.gather, indices=first_positions[other_order], axis=axis
            )
            edits += side.transform_tensor(value, formula)
            orders = [", ".join(map(str, item[:8])) for item in (order, other_order)]
    if orders and side.is_solution(edits):
        statement = (
            f"the head grouping differs: the key and value heads are repeated as {orders[0]}, "
            f"where the reference has {orders[1]}"
        )
        yield Hypothesis(edits, statement, f"repeat the heads as {orders[1]}", CauseKind.LAYOUT)


def _find_repeated_heads(array: np.ndarray) -> tuple[int, np.ndarray, np.ndarray] | None:
    """Return an axis whose slices repeat, the source of each slice, and the other convention."""
    if array.ndim < _MIN_HEAD_RANK or not metrics.is_informative(array):
        return None
    for axis in range(array.ndim - 1):
        head_count = array.shape[axis]
        index = [size // 2 for size in array.shape[:-1]]
        heads = array[*index[:axis], :, *index[axis + 1 :]]
        for group_count in list_divisors(head_count)[1:-1]:
            tiled = np.arange(head_count) % group_count
            interleaved = np.sort(tiled)
            for order, other_order in ((tiled, interleaved), (interleaved, tiled)):
                first_positions = np.unique(order, return_index=True)[1]
                if np.array_equal(heads, heads[first_positions[order]]):
                    return axis, order, other_order
    return None


def _propose_diagonals(side: Side, value: ir.Value) -> Iterator[Hypothesis]:
    mask = side[value]
    consumer = side.get_consumers(value)[0]
    is_attention = side.get_traits(consumer).category is Category.ATTENTION
    if mask.ndim < 2 or not (is_attention or precedes_softmax(side, consumer)):
        return
    lower_left, upper_right = mask[..., -1:, :1], mask[..., :1, -1:]
    masks = {}
    for diagonal, predicate in _CAUSAL_DIAGONALS.items():
        is_visible = np.tri(mask.shape[-2], mask.shape[-1], diagonal, bool)
        masks[predicate] = np.where(is_visible, lower_left, upper_right)
    own_predicate = next((key for key, item in masks.items() if np.array_equal(item, mask)), None)
    for predicate, other_mask in masks.items() if own_predicate else ():
        edits = side.replace_constant(value, other_mask)
        if predicate != own_predicate and side.is_solution(edits):
            statement = t"the causal mask {value.name!r} {own_predicate}"
            statement = t"{statement}, where the reference's {predicate}"
            yield Hypothesis(edits, statement, f"use a mask that {predicate}")


def _propose_masked_rows(side: Side, softmax: Region) -> Iterator[Hypothesis]:
    is_masked = side[softmax.source].max(axis=-1) <= metrics.MASK_FILL_THRESHOLD
    if not is_masked.any():
        return
    own_rows = side[softmax.output][is_masked]
    own_text = "NaN" if np.isnan(own_rows).any() else "weights that sum to 1"
    for formula, text in ((_zero_masked_rows, "zeros"), (_average_masked_rows, "equal weights")):
        edits = softmax.replace_with(side, formula)
        if side.is_solution(edits):
            statement = (
                f"in a fully masked row, where a query may attend to no key, softmax gives "
                f"{own_text}, where the reference gives {text}"
            )
            yield Hypothesis(edits, statement, f"give {text} for each fully masked row")


def _find_masked_rows(scores: Expression) -> Expression:
    return call("less", call("reduce_max", scores, axis=-1), metrics.MASK_FILL_THRESHOLD)


def _zero_masked_rows(scores: Expression) -> Expression:
    return call("where", _find_masked_rows(scores), 0.0, call("softmax", scores, axis=-1))


def _average_masked_rows(scores: Expression) -> Expression:
    return call("softmax", call("where", _find_masked_rows(scores), 0.0, scores), axis=-1)


def _propose_missing_masks(side: Side, scores: ir.Value) -> Iterator[Hypothesis]:
    shape = side[scores].shape
    if shape[-2] == shape[-1]:
        edits = side.transform_tensor(scores, _hide_later_keys)
        if side.is_solution(edits):
            statement = (
                "the causal mask is missing: a query sees later keys, unlike the reference's"
            )
            yield Hypothesis(edits, statement, "apply a causal mask before the softmax")
    for value in side.runner.program.graph.inputs:
        if not side.is_tensor(value) or side[value].shape != (shape[0], shape[-1]):
            continue
        if not np.isin(side[value], (0, 1)).all():
            continue
        formula = functools.partial(_hide_padded_keys, side.refer_to(value), len(shape))
        edits = side.transform_tensor(scores, formula)
        if side.is_solution(edits):
            cause = t"the padding mask is missing: only the reference applies {value.name!r}"
            yield Hypothesis(edits, cause, t"apply {value.name!r} before the softmax")


def _hide_later_keys(scores: Expression) -> Expression:
    return scores + call("trilu", call("full_like", scores, value=-math.inf), diagonal=1)


def _hide_padded_keys(mask: Expression, rank: int, scores: Expression) -> Expression:
    for _ in range(rank - 2):
        mask = call("unsqueeze", mask, axis=1)
    return scores + call("sub", 1.0, mask.cast(scores.dtype)) * _MASK_FILL
