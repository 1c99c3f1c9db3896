"""IF, WHILE and composite ops, as sequences of executions of their subgraphs."""

import functools
import itertools

import onnx_ir as ir

from graphlab.formats.tflite.records import is_built_in_op
from graphlab.model.control_flow import (
    BodyCall,
    BodyCalls,
    ControlFlow,
    Tensor,
    TensorOperations,
    create_branch,
)
from graphlab.model.graph import get_subgraphs


def find_control_flow(node: ir.Node) -> ControlFlow | None:
    """How `node` runs its subgraphs. None if it has none, or applies one to single elements."""
    bodies = get_subgraphs(node)
    if is_built_in_op(node, "IF") and "then_subgraph" in bodies:
        operand_indices = range(1, len(node.inputs))
        return create_branch(bodies["then_subgraph"], bodies["else_subgraph"], operand_indices)
    if is_built_in_op(node, "WHILE", "STABLEHLO_WHILE") and "cond_subgraph" in bodies:
        condition, body = bodies["cond_subgraph"], bodies["body_subgraph"]
        return ControlFlow([condition, body], functools.partial(_drive_loop, condition, body))
    if is_built_in_op(node, "STABLEHLO_COMPOSITE") and "decomposition_subgraph" in bodies:
        body = bodies["decomposition_subgraph"]
        return ControlFlow([body], functools.partial(_drive_call, body))
    return None


def _drive_loop(
    condition: ir.Graph, body: ir.Graph, operations: TensorOperations, inputs: list[Tensor]
) -> BodyCalls:
    carried_values = inputs
    for iteration in itertools.count():
        (should_continue,) = yield BodyCall(condition, carried_values, iteration)
        if not operations.read_scalar(should_continue):
            break
        carried_values = yield BodyCall(body, carried_values, iteration)
    return carried_values


def _drive_call(body: ir.Graph, operations: TensorOperations, inputs: list[Tensor]) -> BodyCalls:
    outputs = yield BodyCall(body, inputs)
    return outputs
