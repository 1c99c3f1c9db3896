"""Replace a Loop or a Scan by a copy of its body for each iteration."""

import itertools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.formats.onnx.rules.evaluation import ConstantEvaluator
from graphlab.formats.onnx.shape_inference.control_flow import get_control_input_shape
from graphlab.model.graph import create_weight, get_subgraphs, is_unused, walk_nodes
from graphlab.rewriting.pass_types import MatchFailure, RuleResult, require, rule

MAX_UNROLLED_OPS = 20_000
"""A larger graph takes too long to simplify and to draw."""

_TOO_LONG_REASON = f"it would become over {MAX_UNROLLED_OPS:,} ops"
_UNBATCHED_SCAN_OPSET = 9


@rule("Loop", "Scan")
def unroll_loop(loop: ir.Node, context: OnnxContext) -> RuleResult:
    """A loop that always runs n times is n copies of its body, each fed by the one before.

    The trip count and the condition may be computed in any way from constants, static shapes and
    counters. The scan outputs of all iterations are stacked at the end.
    """
    require(not context.is_random(loop), "its copies would repeat their random draws")
    body = get_subgraphs(loop)["body"]
    max_iterations = MAX_UNROLLED_OPS // max(len(list(walk_nodes(body))), 1)
    if loop.op_type == "Scan":
        return _unroll_scan(loop, body, max_iterations, context)
    return _unroll_loop(loop, body, max_iterations, context)


def _unroll_loop(
    loop: ir.Node, body: ir.Graph, max_iterations: int, context: OnnxContext
) -> RuleResult:
    trip_count, condition, *carried_values = loop.inputs
    require(trip_count is not None or condition is not None, "it never stops")
    evaluator = ConstantEvaluator(context)
    limit = None if trip_count is None else evaluator.evaluate_scalar(trip_count)
    if limit is not None and _is_condition_preserved(body, context):
        require(limit <= max_iterations, _TOO_LONG_REASON)

    carried_count = len(carried_values)
    true = _create_control_input(np.True_, body.inputs[1], f"{loop.name}/", context)
    scan_rows = []
    for iteration in itertools.count():
        if limit is not None and iteration >= limit:
            break
        if condition is not None and not _evaluate_condition(condition, evaluator):
            # The standard ignores the body's condition then, and ONNX Runtime does not.
            require(loop.inputs[1] is not None, "runtimes differ on whether it stops early")
            break
        require(iteration < max_iterations, _TOO_LONG_REASON)
        prefix = f"{loop.name}/turn.{iteration}/"
        index = _create_control_input(np.int64(iteration), body.inputs[0], prefix, context)
        condition, *outputs = context.inline_graph(body, [index, true, *carried_values], prefix)
        carried_values = [*outputs[:carried_count]]
        scan_rows.append(outputs[carried_count:])
    if not scan_rows:
        has_scan_outputs = not all(map(is_unused, loop.outputs[carried_count:]))
        require(not has_scan_outputs, "it never runs, so its scan outputs have no known shape")
    scan_outputs = [_stack_tensors(rows, 0, context) for rows in zip(*scan_rows, strict=True)]
    return [*carried_values, *scan_outputs]


def _evaluate_condition(condition: ir.Value, evaluator: ConstantEvaluator) -> bool:
    try:
        return bool(evaluator.evaluate_scalar(condition))
    except MatchFailure as failure:
        raise MatchFailure(f"it may stop early, since {failure}") from None


def _is_condition_preserved(body: ir.Graph, context: OnnxContext) -> bool:
    """Whether a Loop's body returns its condition input, or a constant true."""
    condition = body.outputs[0]
    producer = condition.producer()
    while producer and producer.op_type == "Identity" and producer.inputs[0]:
        condition = producer.inputs[0]
        producer = condition.producer()
    return condition is body.inputs[1] or context.is_filled_with(condition, True)


def _unroll_scan(
    scan: ir.Node, body: ir.Graph, max_iterations: int, context: OnnxContext
) -> RuleResult:
    require(context.opset >= _UNBATCHED_SCAN_OPSET, f"opset {context.opset} has another Scan")
    input_count = scan.attributes.get_int("num_scan_inputs", 0)
    state_count = len(scan.inputs) - input_count
    output_count = len(body.outputs) - state_count
    states = list(scan.inputs[:state_count])
    scan_inputs = scan.inputs[state_count:]
    input_axes = scan.attributes.get_ints("scan_input_axes") or [0] * input_count
    input_directions = scan.attributes.get_ints("scan_input_directions") or [0] * input_count
    length = _find_scan_length(scan_inputs, input_axes, context)
    require(length <= max_iterations, _TOO_LONG_REASON)

    scan_rows = []
    for iteration in range(length):
        slices = []
        for value, axis, is_reversed in zip(scan_inputs, input_axes, input_directions, strict=True):
            index = length - 1 - iteration if is_reversed else iteration
            slices.append(context.op("Gather", value, np.int64(index), axis=axis))
        outputs = context.inline_graph(body, [*states, *slices], f"{scan.name}/turn.{iteration}/")
        states = [*outputs[:state_count]]
        scan_rows.append(outputs[state_count:])

    output_axes = scan.attributes.get_ints("scan_output_axes") or [0] * output_count
    output_directions = scan.attributes.get_ints("scan_output_directions") or [0] * output_count
    scan_outputs = []
    for index, rows in enumerate(zip(*scan_rows, strict=True)):
        ordered_rows = rows[::-1] if output_directions[index] else rows
        scan_outputs.append(_stack_tensors(ordered_rows, output_axes[index], context))
    return [*states, *scan_outputs]


def _find_scan_length(
    scan_inputs: Sequence[ir.Value | None], axes: Sequence[int], context: OnnxContext
) -> int:
    """All scan inputs have the same length, so one static dimension is enough."""
    for value, axis in zip(scan_inputs, axes, strict=True):
        shape = context.get_shape(value)
        length = shape[axis] if shape else None
        if isinstance(length, int) and length > 0:
            return length
    raise MatchFailure("the length of its inputs is 0, or is known only at run time")


def _create_control_input(
    scalar: np.generic, body_input: ir.Value, prefix: str, context: OnnxContext
) -> ir.Value:
    """It needs a name at once, since the ops that read it are analyzed before their insertion."""
    name = context.tensor_names.generate_name(f"{prefix}{body_input.name}")
    return create_weight(name, np.full(get_control_input_shape(body_input), scalar))


def _stack_tensors(tensors: Sequence[ir.Value], axis: int, context: OnnxContext) -> ir.Value:
    rows = [context.create_unsqueeze(tensor, [axis]) for tensor in tensors]
    return context.op("Concat", *rows, axis=axis)
