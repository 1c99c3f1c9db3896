"""Paddle's `if` and `while`, as sequences of executions of their blocks."""

import functools
import itertools

import onnx_ir as ir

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
    """How `node` runs its blocks, or None if it has none."""
    blocks = get_subgraphs(node)
    if node.op_type == "if" and blocks.keys() == {"true_block", "false_block"}:
        return create_branch(blocks["true_block"], blocks["false_block"])
    if node.op_type == "while" and "body" in blocks:
        return ControlFlow([blocks["body"]], functools.partial(_drive_loop, blocks["body"]))
    return None


def _drive_loop(body: ir.Graph, operations: TensorOperations, inputs: list[Tensor]) -> BodyCalls:
    condition, *carried_values = inputs
    for iteration in itertools.count():
        if not operations.read_scalar(condition):
            break
        condition, *carried_values = yield BodyCall(body, carried_values, iteration)
    return carried_values
