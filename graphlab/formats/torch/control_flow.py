"""`torch.cond` and `torch.while_loop`, as sequences of executions of their bodies."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from graphlab.formats.torch.calls import InputReference, get_call
from graphlab.model.control_flow import (
    BodyCall,
    BodyCalls,
    ControlFlow,
    Tensor,
    TensorOperations,
    create_branch,
)
from graphlab.model.graph import get_subgraphs, walk_nodes


def find_control_flow(node: ir.Node, is_impure: Callable[[ir.Node], bool]) -> ControlFlow | None:
    """How `node` runs its bodies. None if it has none, or if it must run as one op.

    Args:
        node: Any op.
        is_impure: Whether an op is random, or mutates a tensor. Only the kernel of the whole
            `node` seeds such ops, and copies what they mutate.
    """
    if node.op_type not in ("cond", "while_loop"):
        return None
    bodies = list(get_subgraphs(node).values())
    if len(bodies) != 2 or any(map(is_impure, walk_nodes([node]))):
        return None
    # A Python constant among the results or the operands has no value in the graph.
    if any(len(body.meta["results"]) != len(body.outputs) for body in bodies):
        return None
    first_body, second_body = bodies
    arguments = [tree for _, tree in get_call(node).arguments]
    if node.op_type == "cond":
        predicate, _, _, operands = arguments
        if not _are_inputs([predicate, *operands]):
            return None
        return create_branch(first_body, second_body, [operand.index for operand in operands])
    _, _, carried_inputs, additional_inputs = arguments
    if not _are_inputs([*carried_inputs, *additional_inputs]):
        return None
    return _describe_while_loop(first_body, second_body, len(carried_inputs))


def _are_inputs(leaves: Sequence[Any]) -> bool:
    return all(isinstance(leaf, InputReference) for leaf in leaves)


def _describe_while_loop(condition: ir.Graph, body: ir.Graph, carried_count: int) -> ControlFlow:
    def drive_loop(operations: TensorOperations, inputs: list[Tensor]) -> BodyCalls:
        carried_values = inputs[:carried_count]
        additional_values = inputs[carried_count:]
        for iteration in itertools.count():
            arguments = [*carried_values, *additional_values]
            (should_continue,) = yield BodyCall(condition, arguments, iteration)
            if not operations.read_scalar(should_continue):
                break
            carried_values = yield BodyCall(body, arguments, iteration)
        return carried_values

    return ControlFlow([condition, body], drive_loop)
