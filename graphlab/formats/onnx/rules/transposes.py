"""Move Transposes through layout-agnostic ops, so that opposite ones meet and cancel."""

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.rules.axis_permutation import (
    LAYOUT_AGNOSTIC_OPS,
    Permutation,
    get_data_inputs,
    invert_permutation,
    permute_op,
)
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.formats.onnx.rules.layout_assignment import (
    LayoutAssignment,
    assign_layouts,
    find_equivalent_reshape,
    get_transpose_permutation,
)
from graphlab.rewriting.context import Operand
from graphlab.rewriting.pass_types import MatchFailure, RuleResult, require, rule

_MAX_LAYOUT_CHANGES = 4
"""Other rules change a region between two assignments, so this ensures that "simplify" ends."""


@rule(*sorted(LAYOUT_AGNOSTIC_OPS))
def sink_transpose(node: ir.Node, context: OnnxContext) -> RuleResult:
    """An op that works alike in every layout commutes with a Transpose.

        Elu(Transpose(x, p)) = Transpose(Elu(x), p)
        Concat(Transpose(a, p), Transpose(b, p), axis) = Transpose(Concat(a, b, p[axis]), p)

    TensorFlow's exporter puts each Conv between two Transposes, which cancel once they meet. An op
    changes its layout only if that leaves fewer Transposes around it and its neighbors.
    """
    assignment: LayoutAssignment = context.iteration_cache.setdefault(assign_layouts, {})
    if node not in assignment:
        change_count = context.layout_change_counts[node.name]
        require(change_count < _MAX_LAYOUT_CHANGES, "its layout has changed too often")
        assignment.update(assign_layouts(node, assignment, context))
    permutation = assignment[node]
    if permutation is None:
        raise MatchFailure("another layout would not leave fewer Transposes")

    context.layout_change_counts[node.name] += 1
    permuted_op = permute_op(node, permutation, context)
    inputs: list[Operand] = list(node.inputs)
    for index, value in enumerate(get_data_inputs(node)):
        inputs[index] = _permute_input(value, permutation, context)
    for index, setting in permuted_op.settings.items():
        inputs += [None] * (index + 1 - len(inputs))
        inputs[index] = setting
    result = context.like(node, *inputs, **permuted_op.attributes)
    outputs = result if isinstance(result, list) else [result]
    # Until the rest of the region follows, moving the Transpose back could look like a gain.
    assignment[outputs[0].producer()] = None
    if not permuted_op.permutes_outputs:
        return outputs
    return [context.op("Transpose", output, perm=permutation) for output in outputs]


def _permute_input(value: ir.Value, permutation: Permutation, context: OnnxContext) -> Operand:
    """The tensor `u` for which `Transpose(u, permutation)` broadcasts as `value` does."""
    producer = value.producer()
    producer_permutation = get_transpose_permutation(producer, context)
    if producer is not None and producer_permutation == permutation:
        return producer.inputs[0]
    if context.get_element_count(value) == 1:
        return value
    source_axes = invert_permutation(permutation)
    missing_axes = list(range(len(permutation) - context.rank(value)))
    if context.is_constant(value):
        array = np.expand_dims(context.array(value), missing_axes)
        return np.ascontiguousarray(array.transpose(source_axes))
    if dims := find_equivalent_reshape(value, permutation, context):
        target = [dim if isinstance(dim, int) else -1 for dim in dims]
        return context.op("Reshape", value, np.array(target, np.int64))
    if missing_axes:
        value = context.create_unsqueeze(value, missing_axes)
    return context.op("Transpose", value, perm=source_axes)
