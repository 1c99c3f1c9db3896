"""Decompositions of matrix products."""

import itertools
import string
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.lowering.decompositions.op_builder import OpBuilder, Size
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.rewriting.pass_types import require, rule

_ELLIPSIS = "..."
_MIN_MERGED_RANK = 5
"""A MatMul of this rank has more batch axes than a target supports."""


class _Term(NamedTuple):
    """An operand of an Einsum, with a label for each axis."""

    value: ir.Value
    labels: str


@rule("MatMul")
def decompose_mat_mul(node: ir.Node, context: OnnxContext) -> ir.Value:
    """A vector becomes a matrix of one row or column. Many batch axes are merged into one."""
    builder = OpBuilder(context)
    left, right = node.inputs
    output = node.outputs[0]
    if context.rank(right) == 1:
        product = context.op("MatMul", left, builder.insert_axes(right, [1]))
        return builder.remove_axes(product, [context.rank(output)])
    if context.rank(left) == 1:
        product = context.op("MatMul", builder.insert_axes(left, [0]), right)
        return builder.remove_axes(product, [context.rank(output) - 1])

    require(context.rank(output) >= _MIN_MERGED_RANK, "it has few batch axes")
    batch_sizes = context.get_static_shape(output)[:-2]
    matrices = []
    for value in (left, right):
        matrix_sizes = builder.read_sizes(value, -2)
        expanded = builder.expand_tensor(value, [*batch_sizes, *matrix_sizes])
        matrices.append(builder.reshape_tensor(expanded, [-1, *matrix_sizes]))
    return builder.reshape_tensor(context.op("MatMul", *matrices), context.get_static_shape(output))


@rule("Einsum")
def decompose_einsum(node: ir.Node, context: OnnxContext) -> ir.Value:
    """Each pair of operands is transposed to [batch, rows, inner] and [batch, inner, columns].

    Their contraction is then a MatMul.
    """
    builder = OpBuilder(context)
    builder.require_float32(node.inputs[0])
    terms, output_labels = _parse_equation(node, context)
    sizes: dict[str, Size] = {}
    for term in terms:
        for axis, label in enumerate(term.labels):
            size = builder.read_size(term.value, axis)
            known_size = sizes.setdefault(label, size)
            require((size == 1) == (known_size == 1), "it broadcasts an axis")

    result, *other_terms = [_extract_diagonals(term, sizes, builder) for term in terms]
    for index, term in enumerate(other_terms):
        needed_labels = output_labels + "".join(item.labels for item in other_terms[index + 1 :])
        left = _sum_other_labels(result, needed_labels + term.labels, builder)
        right = _sum_other_labels(term, needed_labels + left.labels, builder)
        result = _contract_terms(left, right, needed_labels, sizes, builder)
    return _reorder_labels(
        _sum_other_labels(result, output_labels, builder), output_labels, builder
    )


def _parse_equation(node: ir.Node, context: OnnxContext) -> tuple[list[_Term], str]:
    """The operands and the output's labels, with an ellipsis replaced by unused labels."""
    equation = node.attributes.get_string("equation", "").replace(" ", "")
    input_text, arrow, output_labels = equation.partition("->")
    unused_labels = "".join(label for label in string.ascii_letters if label not in equation)
    terms = []
    ellipsis_labels = ""
    for value, text in zip(node.inputs, input_text.split(","), strict=True):
        assert value is not None
        ellipsis_rank = context.rank(value) - len(text.replace(_ELLIPSIS, ""))
        labels = unused_labels[:ellipsis_rank][::-1]  # ellipses align at their last axis
        ellipsis_labels = max(ellipsis_labels, labels, key=len)
        terms.append(_Term(value, text.replace(_ELLIPSIS, labels)))
    if not arrow:
        single_labels = [label for label in string.ascii_letters if input_text.count(label) == 1]
        output_labels = _ELLIPSIS + "".join(sorted(single_labels))
    return terms, output_labels.replace(_ELLIPSIS, ellipsis_labels)


def _extract_diagonals(term: _Term, sizes: dict[str, Size], builder: OpBuilder) -> _Term:
    """A repeated label selects every (size + 1)th element of its two merged axes."""
    for first_axis, second_axis in itertools.combinations(range(len(term.labels)), 2):
        label = term.labels[first_axis]
        if label != term.labels[second_axis]:
            continue
        size = sizes[label]
        require(isinstance(size, int), "its diagonal has a dynamic size")
        assert isinstance(size, int)
        other_axes = [a for a in range(len(term.labels)) if a not in (first_axis, second_axis)]
        other_labels = "".join(term.labels[axis] for axis in other_axes)
        transposed = builder.transpose_tensor(term.value, [*other_axes, first_axis, second_axis])
        merged = builder.reshape_tensor(
            transposed, [*map(sizes.__getitem__, other_labels), size**2]
        )
        diagonal = builder.gather_axis(merged, len(other_axes), np.arange(size) * (size + 1))
        return _extract_diagonals(_Term(diagonal, other_labels + label), sizes, builder)
    return term


def _sum_other_labels(term: _Term, needed_labels: str, builder: OpBuilder) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed_labels]
    if not axes:
        return term
    total = builder.remove_axes(builder.reduce_axes("ReduceSum", term.value, axes), axes)
    return _Term(total, _select_labels(term.labels, needed_labels))


def _contract_terms(
    left: _Term, right: _Term, needed_labels: str, sizes: dict[str, Size], builder: OpBuilder
) -> _Term:
    common_labels = _select_labels(left.labels, right.labels)
    batch = _select_labels(common_labels, needed_labels)
    inner = _remove_labels(common_labels, batch)
    rows = _remove_labels(left.labels, common_labels)
    columns = _remove_labels(right.labels, common_labels)

    def merge_groups(term: _Term, groups: Sequence[str]) -> ir.Value:
        group_sizes = [
            builder.multiply_sizes([sizes[label] for label in group]) for group in groups
        ]
        return builder.reshape_tensor(_reorder_labels(term, "".join(groups), builder), group_sizes)

    left_matrices = merge_groups(left, (batch, rows, inner))
    right_matrices = merge_groups(right, (batch, inner, columns))
    product = builder.create_op("MatMul", left_matrices, right_matrices)
    labels = batch + rows + columns
    return _Term(builder.reshape_tensor(product, [sizes[label] for label in labels]), labels)


def _reorder_labels(term: _Term, labels: str, builder: OpBuilder) -> ir.Value:
    if labels == term.labels:
        return builder.create_op("Identity", term.value)
    return builder.transpose_tensor(term.value, map(term.labels.index, labels))


def _select_labels(labels: str, selected_labels: str) -> str:
    return "".join(label for label in labels if label in selected_labels)


def _remove_labels(labels: str, removed_labels: str) -> str:
    return "".join(label for label in labels if label not in removed_labels)
