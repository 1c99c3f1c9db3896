"""`gl.step`: a debugger for models."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from graphlab.display import abbreviate_number, iterate_with_progress, render_html_summary
from graphlab.errors import GraphlabError, format_name_suggestion
from graphlab.execution import breakpoints
from graphlab.execution.activation_cache import DEFAULT_BUDGET_BYTES
from graphlab.execution.breakpoints import BreakpointPredicate, Breakpoints
from graphlab.execution.cursor import Cursor
from graphlab.execution.decode_run import DecodeRun
from graphlab.execution.decoding import parse_decode_options
from graphlab.execution.frame_search import FrameQuery, Iteration, normalize_iteration
from graphlab.execution.frames import Address, Frame, create_single_frame_sequence
from graphlab.execution.loading import prepare_model_and_feeds
from graphlab.execution.navigation import FrameValue, Navigator
from graphlab.execution.program import Instruction, Program, create_main_frame
from graphlab.execution.tensor_editing import convert_replacement, describe_data
from graphlab.model import Model
from graphlab.model.arrays import to_host
from graphlab.model.graph import get_output_values
from graphlab.model.quantization_params import QuantizationParams
from graphlab.model.sources import Dims, Inputs, ModelSource

type TensorKey = str | tuple[str, *tuple[Iteration, ...]]
"""The name of a tensor or of its producer, and optionally its iteration."""


def step(
    model: ModelSource,
    inputs: Inputs | None = None,
    *,
    dims: Dims | None = None,
    budget: int = DEFAULT_BUDGET_BYTES,
    decode_steps: int | None = None,
    state_bindings: Mapping[str, str] | None = None,
) -> Stepper:
    """Start a debugger for a model.

    Args:
        model: Anything that `gl.load` opens.
        inputs: By default, those that the model was loaded with, or else generated ones.
        dims: Sizes for generated inputs, such as {"batch": 2}.
        budget: The bytes of earlier tensors to cache. Others are recomputed on request.
        decode_steps: Run the model this many times, on its own tokens and cache. The step is then
            the first item of every iteration.
        state_bindings: The input that takes each output in the next step, where the names are not
            conventional.

    Returns:
        A stepper that is positioned before the first op.

    Raises:
        GraphlabError: The inputs do not fit the model, or its runtime cannot run single ops.
    """
    inputs, decode_options = parse_decode_options(inputs, decode_steps, state_bindings)
    if decode_options is None:
        return Stepper(*prepare_model_and_feeds(model, inputs, dims), budget)
    decode_run = DecodeRun.from_source(model, inputs, dims, decode_options)
    return Stepper(decode_run.model, decode_run.feeds, budget, decode_run)


class Stepper:
    """Steps through the ops of a model. Each move returns the stepper, so moves can be chained.

    A move raises GraphlabError if an op fails. The tensors before that op can still be read.
    """

    def __init__(
        self,
        model: Model,
        feeds: Mapping[str, Any],
        budget: int = DEFAULT_BUDGET_BYTES,
        decode_run: DecodeRun | None = None,
    ) -> None:
        self.model = model
        self.stopped_by: str | None = None
        """The name of the breakpoint that ended the last move."""
        self.on_change: Callable[[], None] = lambda: None
        self.decode_step_count = decode_run.step_count if decode_run else None
        if decode_run is None:
            main_frame = create_main_frame(Program.from_model(model), feeds)
            generate_frames = functools.partial(create_single_frame_sequence, main_frame)
            self._navigator = Navigator(generate_frames, budget)
        else:
            self._navigator = Navigator(decode_run.generate_frames, budget)
        self._breakpoints = Breakpoints()

    @property
    def cursor(self) -> Cursor:
        """The open frames, for the Explorer."""
        return self._navigator.cursor

    @property
    def position(self) -> int:
        """The number of ops of the main graph that have run, in this decode step."""
        return self.cursor.stack[0].cache.position

    @property
    def op(self) -> str | None:
        """The name of the op that ran last in the current frame."""
        instruction = self.cursor.previous_instruction
        return instruction.node.name if instruction else None

    @property
    def next_op(self) -> str | None:
        """The name of the op that runs next in the current frame."""
        instruction = self.cursor.next_instruction
        return instruction.node.name if instruction else None

    @property
    def call_stack(self) -> list[str]:
        """The names of the ops whose bodies are running, the outermost first."""
        return [str(site.instruction.node.name) for site in self.cursor.frame.invocation.sites]

    @property
    def iteration(self) -> tuple[int, ...]:
        """The decode step, if there are any, and then the iteration of each running loop."""
        return self.cursor.frame.iteration

    @property
    def decode_step(self) -> int | None:
        """The current decode step, from 0. None without `decode_steps`."""
        return None if self.decode_step_count is None else self.iteration[0]

    @property
    def done(self) -> bool:
        """Whether every op has run."""
        is_last_step = self.cursor.stack[0].index + 1 == (self.decode_step_count or 1)
        return is_last_step and self.cursor.frame.is_main and self.next_op is None

    @property
    def history_bytes(self) -> int:
        """The size of the cached tensors."""
        return sum(frame.cache.used_bytes for frame in self.cursor.stack)

    @property
    def outputs(self) -> dict[str, Any]:
        """A copy of each output by name. Raises GraphlabError until they are all computed."""
        frame = self.cursor.stack[0]
        return {
            name: copy.deepcopy(self._read_tensor(FrameValue(frame, value)))
            for name, value in frame.program.outputs.items()
        }

    # Moves

    def step(self, count: int = 1) -> Self:
        """Run the next `count` ops, ignoring breakpoints. An op with bodies counts as one."""
        if count < 0:
            return self.back(-count)

        def run_ops() -> None:
            for _ in iterate_with_progress(range(count), "Running"):
                if self.cursor.run_next_op(lambda frame, instruction: False) is None:
                    return

        return self._run_move(run_ops)

    def step_into(self) -> Self:
        """Stop before the first op of the next op's body. For any other op, this is `step`."""
        return self._run_move(lambda: self.cursor.enter_next_op() or self.step())

    def step_out(self) -> Self:
        """Finish the op whose body is running, or in the main graph the decode step."""
        if self.cursor.frame.is_main:
            return self.seek_position(len(self.cursor.frame.program.instructions))
        return self._run_move(self.cursor.leave_op)

    def back(self, count: int = 1) -> Self:
        """Move back by `count` ops."""
        if count < 0:
            return self.step(-count)

        def undo_ops() -> None:
            for _ in range(count):
                if self.cursor.location == (0, 0):
                    return
                self.cursor.undo_op()

        return self._run_move(undo_ops)

    def run_to(
        self, op: str, iteration: Iteration | None = None, *, within: str | None = None
    ) -> Self:
        """Move forward or back to just after an op. A breakpoint stops a forward move earlier.

        Args:
            op: The name of an op, which may be inside a body.
            iteration: The decode step or the iteration, or a tuple of them from the outermost. By
                default the current one, or else the first in which the op runs from here on.
            within: The name of an enclosing op, such as one of several calls of a function.

        Raises:
            GraphlabError: There is no such op, or it does not run in that iteration.
        """
        return self.seek_location(self.locate_op(op, iteration, within=within), breakpoints=True)

    def locate_op(
        self, op: str, iteration: Iteration | None = None, *, within: str | None = None
    ) -> Address:
        """The location that `run_to` moves to."""
        self._check_op_names(op, within)
        return self._navigator.locate_op(op, normalize_iteration(iteration), within)

    def finish(self) -> Self:
        """Run to the end, or to the next breakpoint."""
        return self.seek_location((self.decode_step_count or 1,), breakpoints=True)

    def seek_position(self, position: int, breakpoints: bool = False) -> Self:
        """Move to where `position` ops of the main graph have run in this decode step."""
        frame = self.cursor.stack[0]
        position = min(max(position, 0), len(frame.program.instructions))
        return self.seek_location((frame.index, position), breakpoints)

    def seek_location(self, location: Address, breakpoints: bool = False) -> Self:
        """Move to a `Cursor.location`, or with `breakpoints` to the first one that is hit."""
        if location <= self.cursor.location:
            return self._run_move(lambda: self.cursor.jump_to_location(location))
        return self._run_move(lambda: self._run_to_location(location, breakpoints))

    # Tensors

    def __getitem__(self, key: TensorKey) -> Any:
        """A copy of a tensor, as in `stepper["x"]`, or in an iteration, as in `stepper["x", 3]`."""
        return copy.deepcopy(self._read_tensor(self._find_tensor(key)))

    def __contains__(self, key: TensorKey) -> bool:
        try:
            return self._navigator.is_computed(self._find_tensor(key))
        except GraphlabError:
            return False

    def read_tensor(
        self, tensor: str, iteration: Iteration | None = None, *, within: str | None = None
    ) -> Any:
        """Copy an input, a weight or a tensor that has been computed.

        Args:
            tensor: Its name, or its producer's.
            iteration: As in `run_to`. By default the current one, or else the latest.
            within: As in `run_to`.

        Raises:
            GraphlabError: The tensor is unknown, or not computed yet.
        """
        target = self._navigator.find_tensor(tensor, normalize_iteration(iteration), within)
        return copy.deepcopy(self._read_tensor(target))

    def real(self, tensor: TensorKey) -> np.ndarray:
        """A copy of `tensor`, dequantized. `stepper[tensor]` has the integers."""
        target = self._find_tensor(tensor)
        self._require_tensor(target)
        return copy.deepcopy(to_host(target.frame.cache.get_dequantized(target.value)))

    def grid(self, tensor: TensorKey) -> QuantizationParams | None:
        """The `scale`, `zero_point` and `axis` of `tensor`, or None if it is not quantized."""
        frame, value = self._find_tensor(tensor)
        return frame.cache.get_qparams(value)

    def has_value(self, value: ir.Value) -> bool:
        """Whether `value` is an input or a weight, or its producer has run."""
        target = self._navigator.find_value(value)
        return target is not None and self._navigator.is_computed(target)

    def peek_value(self, value: ir.Value) -> Any:
        """The data of `value` without a copy. It may be a `DeviceArray`, and is read-only."""
        target = self._navigator.find_value(value) or self._find_tensor(str(value.name))
        self._require_tensor(target)
        return target.frame.cache.get_array(target.value)

    def get_observed_shape(self, value: ir.Value) -> tuple[int, ...] | None:
        """The shape that `value` had when it was last computed or read in an open frame."""
        for frame in self.cursor.stack:
            dtype, shape = frame.cache.observed_types.get(value, (None, ()))
            if dtype is not None:
                return tuple(shape)
        return None

    def set(self, tensor: TensorKey, value: ArrayLike) -> Self:
        """Override a tensor until `unset`. The stepper moves back to its first consumer.

        Args:
            tensor: A tensor that is available, as in `stepper[tensor]`. A weight is replaced in
                every iteration, and any other tensor in one.
            value: An array of the tensor's shape, or a number to fill it with.

        Raises:
            GraphlabError: The tensor is unknown or not computed yet, or `value` does not fit it.
        """
        target = self._find_tensor(tensor)
        subject = f"{self.model.name}: the new value of {tensor!r}"
        new_data = convert_replacement(value, self._read_tensor(target), tensor, subject)
        return self._run_move(lambda: self._navigator.override_tensor(target, new_data))

    def unset(self, tensor: TensorKey) -> Self:
        """Undo `set` for `tensor`. The stepper moves back to its first consumer."""
        target = self._find_tensor(tensor)
        return self._run_move(lambda: self._navigator.override_tensor(target, None))

    # Breakpoints

    def break_on(
        self,
        op: str | None = None,
        *,
        op_type: str | None = None,
        nan: bool = False,
        when: BreakpointPredicate | None = None,
        iteration: Iteration | None = None,
        within: str | None = None,
    ) -> Self:
        """Add breakpoints, which stop `run_to` and `finish` just after an op, also in a body.

        Args:
            op: Stop after the op of this name.
            op_type: Stop after any op of this type.
            nan: Stop after an op that introduces NaN or Inf.
            when: Stop where `when(op_name, {tensor_name: array})` is true.
            iteration: Stop only in this decode step or iteration.
            within: Stop only inside the op of this name.

        Raises:
            GraphlabError: The model has no such op or op type.
        """
        self._check_op_names(op, within)
        indices = normalize_iteration(iteration)

        def add_breakpoint(name: str, is_hit: breakpoints.HitTest) -> None:
            query = FrameQuery(lambda program: True, indices, within)
            self._breakpoints.add_breakpoint(name, query, is_hit)

        def add_node_breakpoint(name: str, is_hit: Callable[[ir.Node], bool]) -> None:
            query = FrameQuery(lambda program: any(map(is_hit, program.graph)), indices, within)
            self._breakpoints.add_breakpoint(name, query, lambda _, item: is_hit(item.node))

        if op is not None:
            add_node_breakpoint(f"op {op}", lambda node: node.name == op)
        if op_type is not None:
            self._check_op_type(op_type)
            add_node_breakpoint(f"op type {op_type}", lambda node: node.op_type == op_type)
        if nan:
            add_breakpoint(breakpoints.NAN_BREAKPOINT_NAME, breakpoints.introduces_nan_or_inf)
        if when is not None:
            name = f"predicate {len(self._breakpoints.names) + 1}"
            add_breakpoint(name, functools.partial(breakpoints.evaluate_predicate, when))
        return self

    def clear_breakpoints(self, *names: str) -> Self:
        """Remove the breakpoints with these `names`, as in `stopped_by`, or else all of them."""
        for name in names or self._breakpoints.names:
            self._breakpoints.remove_breakpoint(name)
        return self

    def _run_move(self, move: Callable[[], object]) -> Self:
        self.stopped_by = None
        try:
            move()
        finally:
            self.on_change()
        return self

    def _run_to_location(self, location: Address, has_breakpoints: bool) -> None:
        cursor = self.cursor

        def should_enter(frame: Frame, instruction: Instruction) -> bool:
            address = (*frame.address, instruction.index)
            if len(location) > len(address) and location[: len(address)] == address:
                return True
            return has_breakpoints and self._breakpoints.may_stop_inside(frame, instruction)

        def run_ops() -> Iterator[Instruction]:
            while cursor.location < location and (instruction := cursor.run_next_op(should_enter)):
                yield instruction

        program = cursor.frame.program
        is_linear = self.decode_step_count is None and not program.control_flows
        stop_position = location[1] if len(location) > 1 else len(program.instructions)
        op_count = stop_position - self.position if is_linear and cursor.frame.is_main else None
        for instruction in iterate_with_progress(run_ops(), "Running", op_count):
            if has_breakpoints:
                self.stopped_by = self._breakpoints.find_hit(cursor.frame, instruction)
            if self.stopped_by:
                return
        if cursor.location > location:  # `location` is the start of a frame
            cursor.jump_to_location(location)

    def _find_tensor(self, key: TensorKey) -> FrameValue:
        name, *indices = key if isinstance(key, tuple) else (key,)
        iteration: Any = indices[0] if len(indices) == 1 else indices
        return self._navigator.find_tensor(name, normalize_iteration(iteration))

    def _require_tensor(self, tensor: FrameValue) -> None:
        if not self._navigator.is_computed(tensor):
            producer_name = tensor.frame.program.producer[tensor.value].node.name
            raise GraphlabError(
                f"Tensor {tensor.value.name!r} is not computed yet. "
                f"Call run_to({producer_name!r}) first."
            )

    def _read_tensor(self, tensor: FrameValue) -> Any:
        self._require_tensor(tensor)
        return tensor.frame.cache[tensor.value]

    def _check_op_names(self, *names: str | None) -> None:
        for name in names:
            if name is not None and name not in self.cursor.stack[0].program.instructions_by_name:
                self.model.get_node(name)

    def _check_op_type(self, op_type: str) -> None:
        known_types = dict.fromkeys(node.op_type for node in self.model.nodes.values())
        if op_type not in known_types:
            suggestion = format_name_suggestion(op_type, known_types)
            raise GraphlabError(f"{self.model.name} has no op of type {op_type!r}. {suggestion}")

    def __repr__(self) -> str:
        op_count = len(self.cursor.stack[0].program.instructions)
        parts = [f"Stepper: {self.position}/{op_count} ops of {self.model.name}"]
        loop_iteration = self.iteration
        if self.decode_step_count is not None:
            parts.append(f"decode step {self.decode_step}")
            loop_iteration = loop_iteration[1:]
        if self.call_stack:
            parts.append(f"inside {' > '.join(self.call_stack)}")
        if loop_iteration:
            parts.append(f"iteration {', '.join(map(str, loop_iteration))}")
        parts.append(f"after {self.op}" if self.op else "at the start")
        if self.stopped_by:
            parts.append(f"stopped by {self.stopped_by}")
        return ", ".join(parts)

    def _repr_html_(self) -> str:
        lines = []
        if instruction := self.cursor.previous_instruction:
            for value in get_output_values(instruction.node):
                array = self.cursor.frame.cache.get_array(value)
                lines.append(f"{value.name}: {describe_data(array)}")
        history_size = f"{abbreviate_number(self.history_bytes)}B"
        lines.append(f"next: {self.next_op or 'nothing'} · history: {history_size}")
        return render_html_summary(repr(self), lines)
