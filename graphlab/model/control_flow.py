"""How a runtime describes an op with bodies, such as a branch, a loop or a function call.

The description is a generator. It yields each execution of a body, is sent that body's outputs, and
returns the op's outputs. It handles tensors only through `TensorOperations`, so that one
description serves both to run the bodies and to unroll them into a flat graph.
"""

import re
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import onnx_ir as ir

type Tensor = Any
"""Opaque to a driver: a runtime's data, or a value of an unrolled graph together with its data."""


class BodyCall(NamedTuple):
    """One execution of a body. It is called a frame while it runs."""

    graph: ir.Graph
    arguments: Sequence[Tensor]
    """One for each input of `graph`."""
    iteration: int | None = None
    """From 0 in a loop, and None for a branch or a function."""


class TensorOperations(Protocol):
    def read_scalar(self, tensor: Tensor) -> Any:
        """The Python value of a condition or a trip count, which decides the path."""

    def get_shape(self, tensor: Tensor) -> tuple[int, ...]: ...

    def create_constant(self, array: np.ndarray) -> Tensor: ...

    def apply_op(self, op_type: str, inputs: Sequence[Tensor], **attributes: Any) -> Tensor:
        """The only output of an op of the model's dialect. `attributes` must be hashable."""


type BodyCalls = Generator[BodyCall, list[Tensor], list[Tensor] | None]
"""It returns None if no body ran. The op's own kernel then gives the outputs."""

type Driver = Callable[[TensorOperations, list[Tensor]], BodyCalls]
"""Takes a tensor for each of `node.inputs`, with None for an omitted one."""


class ControlFlow(NamedTuple):
    bodies: Sequence[ir.Graph]
    drive_bodies: Driver
    is_function_call: bool = False
    """Whether other ops may share the body, so that only this op's name tells its calls apart."""


def create_branch(
    true_body: ir.Graph, false_body: ir.Graph, operand_indices: Sequence[int] = ()
) -> ControlFlow:
    """An op whose first input selects a body, which takes the inputs at `operand_indices`."""

    def drive_branch(operations: TensorOperations, inputs: list[Tensor]) -> BodyCalls:
        body = true_body if operations.read_scalar(inputs[0]) else false_body
        outputs = yield BodyCall(body, [inputs[index] for index in operand_indices])
        return outputs

    return ControlFlow([true_body, false_body], drive_branch)


def select_explicit_inputs(node: ir.Node, tensors: Mapping[ir.Value, Tensor]) -> list[Tensor]:
    """The inputs of a `Driver`, from `tensors`, which has each value that `node` reads."""
    return [None if value is None else tensors[value] for value in node.inputs]


def select_named_outputs(node: ir.Node, outputs: Sequence[Tensor]) -> list[Tensor]:
    """The `outputs` of a `Driver`, without those that `node` omits."""
    return [tensor for value, tensor in zip(node.outputs, outputs, strict=False) if value.name]


def prepend_iteration(key: str, decode_step: int) -> str:
    """The key of the same tensor in a later decode step: 'state@3' becomes 'state@1,3'."""
    if match := re.fullmatch(r"(.*)@([\d,]+)", key):
        return f"{match[1]}@{decode_step},{match[2]}"
    return format_tensor_key(key, [decode_step])


def format_tensor_key(name: str, iteration: Sequence[int]) -> str:
    """'state@3' for a tensor or an op in iteration 3, and 'state@3,0' in a nested loop."""
    if not iteration:
        return name
    return f"{name}@{','.join(map(str, iteration))}"
