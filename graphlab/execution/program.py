"""The one loop that runs a model. Running, stepping, timing and comparing all use it."""

import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx_ir as ir

from graphlab.errors import FailureCause, GraphlabError, RunError
from graphlab.execution.data_operations import DataOperations
from graphlab.model import Dialect, Kernel, Model, OpRuntime, TensorType
from graphlab.model.control_flow import (
    ControlFlow,
    format_tensor_key,
    select_explicit_inputs,
    select_named_outputs,
)
from graphlab.model.graph import (
    get_defined_values,
    get_input_values,
    get_output_values,
    get_stored_tensor,
    is_constant_op,
    pause_gc,
)
from graphlab.model.quantization_params import QuantizationTable

OUTPUT_NAMES_KEY = "output names"
"""In `Graph.meta`, the names of the outputs, if they are not those of the output values."""

_MAX_DESCRIBED_INPUTS = 8
"""In an error message. A Concat may have thousands."""
_MAX_SEARCHED_FRAMES = 10_000
"""For the op that fails in a loop. The loop may never end, and only have failed to load."""
_OP_ERROR_REMEDY = (
    "Check the model's inputs, which inputs= and dims= set, "
    "or inspect the tensors before this op with gl.step."
)


class OpExecutionError(RunError):
    """An op's kernel raised an exception."""

    def __init__(
        self,
        message: str,
        cause: FailureCause = FailureCause.OTHER,
        detail: str = "",
        op_name: str = "",
    ) -> None:
        super().__init__(message, cause)
        self.op_name = op_name
        """The innermost op that failed, which may be inside a body."""
        self.call_stack: tuple[str, ...] = ()
        self.iteration: tuple[int, ...] = ()
        self.detail = detail
        """`message` from the word "failed" on, without the remedy."""


@dataclass(slots=True, eq=False)
class Instruction:
    index: int
    node: ir.Node
    kernel: Kernel
    inputs: list[ir.Value]
    outputs: list[ir.Value]
    values_to_free: list[ir.Value] = field(default_factory=list)
    """The computed values that no later op reads."""


class FrameInputs(NamedTuple):
    """What one execution of a graph starts from."""

    program: Program
    arguments: dict[ir.Value, Any]
    """The runtime's data for the graph's inputs, and for the outer values that it reads."""
    iteration: int | None = None


type FrameSequence = Generator[FrameInputs, list[Any], list[Any] | None]
"""It is sent the outputs of each frame. It returns the op's outputs, or None if no body ran."""


def _skip_op() -> tuple[()]:
    """The kernel of a Constant op, whose output `ValueStore` loads like a weight."""
    return ()


class Program:
    """A graph's ops in execution order, with their kernels and def-use links."""

    def __init__(
        self,
        name: str,
        graph: ir.Graph,
        dialect: Dialect,
        runtime: OpRuntime,
        quantization_table: QuantizationTable,
    ) -> None:
        self.name = name
        """The model's name, for messages."""
        self.graph = graph
        self.dialect = dialect
        self.runtime = runtime
        self.quantization_table = quantization_table
        self._body_programs: dict[ir.Graph, Program] = {}
        self.weights: dict[ir.Value, Any] = {}
        """The weights that have been loaded, which all runs share."""

        # An in-place op defines a new version of each value that it mutates.
        latest_versions: dict[ir.Value, ir.Value] = {}
        self.instructions = [
            self._create_instruction(index, node, latest_versions)
            for index, node in enumerate(graph)
        ]
        self.output_values = [latest_versions.get(value, value) for value in graph.outputs]
        output_names = graph.meta.get(OUTPUT_NAMES_KEY) or [value.name for value in graph.outputs]
        self.outputs = dict(zip(map(str, output_names), self.output_values, strict=True))
        self.compute_instructions = [
            instruction for instruction in self.instructions if instruction.kernel is not _skip_op
        ]

        self.index_by_node: dict[ir.Node, int] = {}
        self.producer: dict[ir.Value, Instruction] = {}
        self.consumers: dict[ir.Value, list[Instruction]] = {}
        self.last_use_index: dict[ir.Value, int] = {}
        self._link_instructions()
        self._schedule_frees()

        aliased_names = {value.name for value in self.runtime.get_aliased_values()}
        self.aliased_values = {value for value in self.producer if value.name in aliased_names}

    @classmethod
    def from_model(cls, model: Model) -> Program:
        """The program of `model`, which is built once and cached."""
        if "program" not in model.cache:
            model.require_valid()
            with pause_gc():
                model.cache["program"] = cls(
                    model.name,
                    model.graph,
                    model.dialect,
                    model.op_runtime,
                    model.quantization_table,
                )
        return model.cache["program"]

    @functools.cached_property
    def control_flows(self) -> dict[Instruction, ControlFlow]:
        """The instructions whose bodies can run as frames."""
        control_flows = {}
        for instruction in self.compute_instructions:
            if control_flow := self.runtime.find_control_flow(instruction.node):
                control_flows[instruction] = control_flow
        return control_flows

    @functools.cached_property
    def instructions_by_name(self) -> dict[str, Instruction]:
        return {str(instruction.node.name): instruction for instruction in self.instructions}

    @functools.cached_property
    def values_by_name(self) -> dict[str, ir.Value]:
        """The tensors of the graph itself. An op's name stands for its first output."""
        values = {}
        for node in self.graph:
            if outputs := get_output_values(node):
                values[str(node.name)] = outputs[0]
        return values | {str(value.name): value for value in get_defined_values(self.graph)}

    @functools.cached_property
    def data_operations(self) -> DataOperations:
        return DataOperations(self.runtime)

    def get_body_program(self, body: ir.Graph) -> Program:
        """The program of one of the bodies in `control_flows`, which is built once."""
        if body not in self._body_programs:
            self._body_programs[body] = Program(
                self.name, body, self.dialect, self.runtime, QuantizationTable()
            )
        return self._body_programs[body]

    def execute_instructions(
        self, values: dict[ir.Value, Any], instructions: Iterable[Instruction], free: bool
    ) -> Iterator[Instruction]:
        """Run each instruction on `values`, and yield it. With `free`, dead values then go."""
        for instruction in instructions:
            try:
                outputs = instruction.kernel(*map(values.__getitem__, instruction.inputs))
            except Exception as error:  # runtimes raise errors of many classes
                raise self._make_op_error(instruction, values, error) from None
            values.update(zip(instruction.outputs, outputs))  # noqa: B905
            yield instruction
            if free:
                for value in instruction.values_to_free:
                    del values[value]

    def generate_frames(self, instruction: Instruction, arguments: Sequence[Any]) -> FrameSequence:
        """Yield each execution of a body of `instruction`, whose kernel takes `arguments`."""
        node = instruction.node
        outer_values = dict(zip(get_input_values(node), arguments, strict=False))
        inputs = select_explicit_inputs(node, outer_values)
        body_calls = self.control_flows[instruction].drive_bodies(self.data_operations, inputs)
        outputs: Any = None
        while True:
            try:
                call = body_calls.send(outputs)
            except StopIteration as stop:
                return None if stop.value is None else select_named_outputs(node, stop.value)
            except Exception as error:  # as from a condition with several elements
                values = dict(zip(instruction.inputs, arguments, strict=True))
                raise self._describe_op_error(instruction, values, error) from None
            body_arguments = outer_values | dict(
                zip(call.graph.inputs, call.arguments, strict=True)
            )
            program = self.get_body_program(call.graph)
            outputs = yield FrameInputs(program, body_arguments, call.iteration)

    def execute_frames(
        self,
        instruction: Instruction,
        arguments: Sequence[Any],
        run_frame: Callable[[FrameInputs], list[Any]],
        max_frame_count: int,
    ) -> list[Any] | None:
        """Return the outputs of `instruction`, with `run_frame` for each execution of a body.

        Returns None if no body runs, or if more than `max_frame_count` would.
        """
        frames = self.generate_frames(instruction, arguments)
        try:
            frame = next(frames)
            for _ in range(max_frame_count):
                frame = frames.send(run_frame(frame))
        except StopIteration as stop:
            return stop.value
        return None

    def _create_instruction(
        self, index: int, node: ir.Node, latest_versions: dict[ir.Value, ir.Value]
    ) -> Instruction:
        if is_constant_op(node) and node.outputs and get_stored_tensor(node.outputs[0]) is not None:
            return Instruction(index, node, _skip_op, [], [])
        mutated_values = self.runtime.get_mutated_values(node)
        inputs = get_input_values(node) + mutated_values
        inputs = [latest_versions.get(value, value) for value in inputs]
        for value in mutated_values:
            latest_versions[value] = ir.Value(name=value.name)
        outputs = get_output_values(node) + [latest_versions[value] for value in mutated_values]
        return Instruction(index, node, self.runtime.create_kernel(node), inputs, outputs)

    def _link_instructions(self) -> None:
        for instruction in self.instructions:
            self.index_by_node[instruction.node] = instruction.index
            for value in instruction.outputs:
                self.producer[value] = instruction
                self.last_use_index[value] = instruction.index
            for value in dict.fromkeys(instruction.inputs):
                self.consumers.setdefault(value, []).append(instruction)
                self.last_use_index[value] = instruction.index
        for value in self.outputs.values():
            self.last_use_index[value] = len(self.instructions)

    def _schedule_frees(self) -> None:
        for value in self.producer:
            index = self.last_use_index[value]
            if index < len(self.instructions):
                self.instructions[index].values_to_free.append(value)

    def _make_op_error(
        self, instruction: Instruction, values: dict[ir.Value, Any], error: Exception
    ) -> OpExecutionError:
        inner_error = self._find_inner_error(instruction, values)
        return inner_error or self._describe_op_error(instruction, values, error)

    def _find_inner_error(
        self, instruction: Instruction, values: dict[ir.Value, Any]
    ) -> OpExecutionError | None:
        """Run the bodies of a failed `instruction` op by op, to name the op that fails there."""
        if instruction not in self.control_flows or not all(
            map(values.__contains__, instruction.inputs)
        ):
            return None
        iteration: tuple[int, ...] = ()

        def run_frame(frame: FrameInputs) -> list[Any]:
            nonlocal iteration
            iteration = () if frame.iteration is None else (frame.iteration,)
            return execute_frame(frame)

        arguments = [values[value] for value in instruction.inputs]
        try:
            self.execute_frames(instruction, arguments, run_frame, _MAX_SEARCHED_FRAMES)
        except OpExecutionError as error:
            if error.op_name == instruction.node.name:
                return None
            error.call_stack = (str(instruction.node.name), *error.call_stack)
            error.iteration = (*iteration, *error.iteration)
            frame_name = format_tensor_key(str(instruction.node.name), iteration)
            error.args = (f"{error} The op is inside {frame_name!r}.",)
            return error
        return None

    def _describe_op_error(
        self, instruction: Instruction, values: dict[ir.Value, Any], error: Exception
    ) -> OpExecutionError:
        node = instruction.node
        op_type = f"{node.domain}::{node.op_type}" if node.domain else node.op_type
        subject = f"{self.name}: op {node.name!r} ({op_type})"
        cause = self.runtime.classify_error(error)
        if isinstance(error, GraphlabError):
            detail = f"failed. {error}"
            return OpExecutionError(f"{subject} {detail}", cause, detail, str(node.name))
        description = self.runtime.describe_error(error).rstrip(".")
        inputs = self._describe_inputs(instruction, values)
        hint = self._describe_dimension_conflict(values)
        detail = f"failed on {inputs}. {description}. {hint}".rstrip()
        message = f"{subject} {detail} {_OP_ERROR_REMEDY}"
        return OpExecutionError(message, cause, detail, str(node.name))

    def _describe_inputs(self, instruction: Instruction, values: dict[ir.Value, Any]) -> str:
        descriptions = []
        for value in instruction.inputs[:_MAX_DESCRIBED_INPUTS]:
            tensor_type = TensorType.from_data(self.runtime.to_array(values[value]))
            descriptions.append(f"{value.name}: {tensor_type}")
        omitted_count = len(instruction.inputs) - _MAX_DESCRIBED_INPUTS
        if omitted_count > 0:
            descriptions.append(f"{omitted_count} more")
        return "; ".join(descriptions) or "no inputs"

    def _describe_dimension_conflict(self, values: dict[ir.Value, Any]) -> str:
        """A hint if two inputs give one named dimension two sizes. Some models allow that."""
        first_uses: dict[str, tuple[int, str | None]] = {}
        for value in self.graph.inputs:
            declared_shape = TensorType.from_input(value).shape or ()
            actual_shape = getattr(values.get(value), "shape", ())
            for dim, size in zip(declared_shape, actual_shape, strict=False):
                if not isinstance(dim, str):
                    continue
                first_size, first_input = first_uses.setdefault(dim, (size, value.name))
                if first_size != size:
                    return (
                        f"Dimension {dim!r} is {first_size} in input {first_input!r} "
                        f"but {size} in {value.name!r}."
                    )
        return ""


class ValueStore(dict[ir.Value, Any]):
    """The tensors of one run. A weight is loaded the first time that any run reads it."""

    def __init__(self, program: Program, feeds: Mapping[str, Any]) -> None:
        super().__init__(program.weights)
        self._program = program
        self.update(create_main_frame(program, feeds).arguments)

    def __missing__(self, value: ir.Value) -> Any:
        tensor = get_stored_tensor(value)
        if tensor is None:
            raise GraphlabError(
                f"Nothing in {self._program.name} produces tensor {value.name!r}. Export it again."
            )
        runtime = self._program.runtime
        try:
            weight = runtime.finalize_weight(runtime.load_weight(tensor), value)
        except (ValueError, AssertionError) as error:  # onnx_ir asserts on a tensor's size
            raise GraphlabError(
                f"Weight {value.name!r} is damaged ({error}). Export the model again."
            ) from None
        self[value] = weight
        self._program.weights[value] = weight
        return weight


def execute_frame(
    frame: FrameInputs, instructions: Iterable[Instruction] | None = None
) -> list[Any]:
    """Return the outputs of `frame`. `instructions` replace those of its program."""
    program = frame.program
    values = ValueStore(program, {})
    values.update(frame.arguments)
    if instructions is None:
        instructions = program.compute_instructions
    for _ in program.execute_instructions(values, instructions, free=True):
        pass
    return [values[value] for value in program.output_values]


def create_main_frame(
    program: Program, feeds: Mapping[str, Any], decode_step: int | None = None
) -> FrameInputs:
    """The frame in which `program`, that of a main graph, runs on `feeds`."""
    arguments = {}
    for value in program.graph.inputs:
        if value.name in feeds:
            arguments[value] = program.runtime.from_numpy(feeds[str(value.name)], value)
    return FrameInputs(program, arguments, decode_step)
