"""Copy the path that one run takes through branches, loops and functions to a flat graph.

An analysis of that graph needs to know nothing about frames. Each of its ops is one execution of an
op of the model, and is named by that op and its iteration, as in 'add@3'.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.execution.flat_graph import FlatGraphBuilder, FramePath, Origin
from graphlab.execution.program import Instruction, Program, ValueStore
from graphlab.model import Kernel, Model
from graphlab.model.control_flow import BodyCall, select_explicit_inputs, select_named_outputs
from graphlab.model.graph import get_input_values, get_output_values, pause_gc

DEFAULT_MAX_LOOP_OPS = 2000
"""Comparing an op takes about a millisecond, and most faults show in the first iterations."""

type CallKey = tuple[str, FramePath]
"""The name of an op with bodies, and the frame in which it runs."""


class Decision(NamedTuple):
    """A condition or a trip count on which the path depends."""

    value: ir.Value
    """In the flat graph."""
    scalar: Any
    """The value by which the path was taken."""


@dataclass
class UnrolledCall:
    """One execution of an op with bodies."""

    node: ir.Node
    kernel: Kernel
    frame_path: FramePath
    inputs: list[ir.Value]
    """The flat value for each of `get_input_values(node)`."""
    outputs: list[ir.Value] = field(default_factory=list)
    """The flat value for each of `get_output_values(node)`."""
    decisions: list[Decision] = field(default_factory=list)
    is_loop: bool = False
    is_truncated: bool = False
    """Whether only its first frames are unrolled. The op itself then follows them, as one op."""

    @property
    def key(self) -> CallKey:
        return str(self.node.name), self.frame_path


@dataclass
class UnrolledRun:
    model: Model
    """The flat graph, or the model itself if that has no bodies."""
    calls: list[UnrolledCall] = field(default_factory=list)
    """In the order in which they start."""
    unread_values: list[ir.Value] = field(default_factory=list)
    """The outputs of the last unrolled frame of each truncated loop."""

    def find_value(self, key: str) -> ir.Value | None:
        """The flat value of a tensor, or of an output of an op whose bodies are unrolled."""
        for call in self.calls:
            for value, flat_value in zip(get_output_values(call.node), call.outputs, strict=False):
                if call.frame_path.format_key(value.name) == key:
                    return flat_value
        return self.model.values.get(key)


class _FlatTensor(NamedTuple):
    value: ir.Value
    data: Any


class _TruncationError(Exception):
    """The next frame is beyond the limit, or depends on an op that has failed."""


def unroll_run(
    model: Model,
    feeds: Mapping[str, Any],
    max_loop_ops: int = DEFAULT_MAX_LOOP_OPS,
    forced_decisions: Mapping[CallKey, Sequence[Any]] | None = None,
) -> UnrolledRun:
    """Run `model` on `feeds`, and record each op that runs.

    Args:
        model: Any model whose runtime runs single ops.
        feeds: Its inputs. If an op fails on them, the remaining ops are copied as they are.
        max_loop_ops: Once loops have this many ops, each unrolls only its first iteration.
        forced_decisions: For some calls, the scalars that replace the computed decisions.
    """
    program = Program.from_model(model)
    if not program.control_flows:
        return UnrolledRun(model)
    builder = FlatGraphBuilder(model)
    unroller = _Unroller(builder, max_loop_ops, forced_decisions or {})
    scope = dict(builder.inputs_by_source)
    with pause_gc():
        unroller.unroll_frame(program, ValueStore(program, feeds), scope, FramePath())
        flat_model = builder.build_model(
            [builder.map_value(scope, value) for value in model.graph.outputs]
        )
    return UnrolledRun(flat_model, unroller.calls, unroller.unread_values)


class _Unroller:
    def __init__(
        self,
        builder: FlatGraphBuilder,
        max_loop_ops: int,
        forced_decisions: Mapping[CallKey, Sequence[Any]],
    ) -> None:
        self.builder = builder
        self.calls: list[UnrolledCall] = []
        self.unread_values: list[ir.Value] = []
        self.has_failed = False
        self._remaining_loop_ops = max_loop_ops
        self._forced_decisions = forced_decisions

    def unroll_frame(
        self, program: Program, values: ValueStore, scope: dict[ir.Value, ir.Value], path: FramePath
    ) -> None:
        """Run `program` on `values`, and add the flat copy of each of its values to `scope`."""
        if path.iteration:
            self._remaining_loop_ops -= len(program.compute_instructions)
        for instruction in program.instructions:
            is_enterable = instruction in program.control_flows and not self.has_failed
            if not (is_enterable and self._unroll_call(program, instruction, values, scope, path)):
                self.builder.copy_node(instruction.node, scope, path)
                self._execute_instruction(program, instruction, values)
            for value in instruction.values_to_free:
                values.pop(value, None)

    def _execute_instruction(
        self, program: Program, instruction: Instruction, values: ValueStore
    ) -> None:
        if self.has_failed:
            return
        try:
            next(program.execute_instructions(values, [instruction], free=False))
        except GraphlabError:  # the run of the flat graph reports it
            self.has_failed = True

    def _unroll_call(
        self,
        program: Program,
        instruction: Instruction,
        values: ValueStore,
        scope: dict[ir.Value, ir.Value],
        path: FramePath,
    ) -> bool:
        """Unroll the frames of `instruction`. Returns False if it must still run as one op."""
        node = instruction.node
        outer_tensors = {
            value: _FlatTensor(self.builder.map_value(scope, value), values[version])
            for value, version in zip(get_input_values(node), instruction.inputs, strict=False)
        }
        inputs = [outer_tensors[value].value for value in get_input_values(node)]
        call = UnrolledCall(node, instruction.kernel, path, inputs)
        self.calls.append(call)
        outputs = self._drive_bodies(program, instruction, call, outer_tensors)
        if outputs is None:
            return False
        named_outputs = select_named_outputs(node, outputs)
        for value, tensor in zip(get_output_values(node), named_outputs, strict=True):
            scope[value] = tensor.value
            values[value] = tensor.data
            call.outputs.append(tensor.value)
        return True

    def _drive_bodies(
        self,
        program: Program,
        instruction: Instruction,
        call: UnrolledCall,
        outer_tensors: dict[ir.Value, _FlatTensor],
    ) -> list[_FlatTensor] | None:
        control_flow = program.control_flows[instruction]
        forced_scalars = iter(self._forced_decisions.get(call.key, ()))
        operations = _FlatOperations(self, program, call, forced_scalars)
        inputs = select_explicit_inputs(call.node, outer_tensors)
        body_calls = control_flow.drive_bodies(operations, inputs)
        outputs: Any = None
        while True:
            try:
                body_call = body_calls.send(outputs)
                if body_call.iteration and (self.has_failed or self._remaining_loop_ops <= 0):
                    raise _TruncationError
            except StopIteration as stop:
                return stop.value
            except Exception:  # if the driver has failed, the op's own kernel reports that
                call.is_truncated = True
                self.unread_values += [tensor.value for tensor in outputs or ()]
                return None
            call.is_loop = body_call.iteration is not None
            path = call.frame_path.enter_body(
                str(call.node.name), body_call.iteration, control_flow.is_function_call
            )
            outputs = self._unroll_body(program, body_call, outer_tensors, path)

    def _unroll_body(
        self,
        outer_program: Program,
        body_call: BodyCall,
        outer_tensors: dict[ir.Value, _FlatTensor],
        path: FramePath,
    ) -> list[_FlatTensor]:
        graph = body_call.graph
        program = outer_program.get_body_program(graph)
        tensors = outer_tensors | dict(zip(graph.inputs, body_call.arguments, strict=True))
        scope = {value: tensor.value for value, tensor in tensors.items()}
        values = ValueStore(program, {})
        values.update((value, tensor.data) for value, tensor in tensors.items())
        self.unroll_frame(program, values, scope, path)
        return [
            _FlatTensor(
                self.builder.map_value(scope, value), None if self.has_failed else values[value]
            )
            for value in graph.outputs
        ]


@dataclass
class _FlatOperations:
    """`TensorOperations` that add to the flat graph, and also compute the data."""

    unroller: _Unroller
    program: Program
    call: UnrolledCall
    forced_scalars: Iterator[Any]

    def read_scalar(self, tensor: _FlatTensor) -> Any:
        if self.unroller.has_failed:
            raise _TruncationError
        scalar = next(self.forced_scalars, self.program.data_operations.read_scalar(tensor.data))
        self.call.decisions.append(Decision(tensor.value, scalar))
        return scalar

    def get_shape(self, tensor: _FlatTensor) -> tuple[int, ...]:
        return self.program.data_operations.get_shape(tensor.data)

    def create_constant(self, array: np.ndarray) -> _FlatTensor:
        value = self.unroller.builder.add_constant(f"{self.call.node.name}.constant", array)
        return _FlatTensor(value, self.program.data_operations.create_constant(array))

    def apply_op(
        self, op_type: str, inputs: Sequence[_FlatTensor], **attributes: Any
    ) -> _FlatTensor:
        if self.unroller.has_failed:
            raise _TruncationError
        arguments = [tensor.data for tensor in inputs]
        data = self.program.data_operations.apply_op(op_type, arguments, **attributes)
        origin = Origin(str(self.call.node.name), self.call.frame_path, is_auxiliary=True)
        input_values = [tensor.value for tensor in inputs]
        value = self.unroller.builder.add_auxiliary_op(op_type, input_values, attributes, origin)
        return _FlatTensor(value, data)
