"""Random access to the frames of a run: each execution of a graph, with its tensors.

The frames form a tree. The main graph runs once per decode step, and an op with bodies has a frame
for each execution of a body. Kernels are pure, so a frame is opened, dropped and computed again as
needed, and nothing here has a current position.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx_ir as ir

from graphlab.execution.activation_cache import ActivationCache, count_bytes
from graphlab.execution.program import FrameInputs, FrameSequence, Instruction, Program

_FRAME_OVERHEAD_BYTES = 2048
"""The Python objects of a retained frame, which outweigh its tensors in a loop over scalars."""

type Address = tuple[int, ...]
"""The index of a main frame, and then an instruction's index and a frame's for each nesting level.

An address followed by a count of executed ops is a location. Locations sort in execution order.
"""
type AddressPattern = tuple[int | None, ...]
"""An address in which None stands for every frame."""


class OverrideKey(NamedTuple):
    pattern: AddressPattern
    value: ir.Value


@dataclass
class RunSettings:
    """What all frames of one run share."""

    budget_bytes: int
    """For the tensors of each open frame, and for the inputs that each `Invocation` retains."""
    overrides: dict[OverrideKey, Any] = field(default_factory=dict)
    """The NumPy arrays that replace tensors."""


class Frame:
    """One execution of a graph."""

    def __init__(self, invocation: Invocation, index: int, inputs: FrameInputs) -> None:
        self.invocation = invocation
        self.index = index
        self.program = inputs.program
        self.address: Address = (*invocation.address, index)
        self.iteration: tuple[int, ...] = invocation.iteration
        """The decode step, if there are any, and then the iteration of each enclosing loop."""
        if inputs.iteration is not None:
            self.iteration += (inputs.iteration,)
        self.cache = ActivationCache(self.program, {}, invocation.settings.budget_bytes)
        self.cache.add_arguments(inputs.arguments)
        self._last_invocation: tuple[Instruction, Invocation] | None = None
        self._apply_overrides()

    @property
    def is_main(self) -> bool:
        return len(self.address) == 1

    def invoke_instruction(self, instruction: Instruction) -> Invocation:
        """The frames of one of `program.control_flows`. This computes the op's inputs."""
        if self._last_invocation is None or self._last_invocation[0] is not instruction:
            arguments = self.cache.get_native_tensors(instruction.inputs)
            invocation = self.invocation.create_child(self.locate_op(instruction), arguments)
            self._last_invocation = (instruction, invocation)
        return self._last_invocation[1]

    def locate_op(self, instruction: Instruction) -> CallSite:
        return CallSite(
            self.program, instruction, (*self.address, instruction.index), self.iteration
        )

    def invalidate_dependents(self, value: ir.Value) -> None:
        """Drop every tensor and inner frame that may have been computed from `value`."""
        self.cache.invalidate_dependents(value)
        self._last_invocation = None

    def compute_outputs(self) -> list[Any]:
        return self.cache.get_native_tensors(self.program.output_values)

    def _apply_overrides(self) -> None:
        depth = len(self.address)
        for (pattern, value), array in self.invocation.settings.overrides.items():
            if not _matches_address(pattern[:depth], self.address):
                continue
            if len(pattern) == depth:
                self.cache.override_value(value, array.view)
                continue
            instruction_index = pattern[depth]
            assert instruction_index is not None
            instruction = self.program.instructions[instruction_index]
            # The op's own kernel would not see a tensor that is replaced inside its body.
            site = self.locate_op(instruction)
            self.cache.replace_kernel(
                instruction, functools.partial(_run_as_frames, self.invocation, site)
            )


class CallSite(NamedTuple):
    """An op with bodies, in one frame."""

    program: Program
    instruction: Instruction
    address: Address
    iteration: tuple[int, ...]


class Invocation:
    """The frames of one execution of an op with bodies, or the main frames of a run.

    Args:
        generate_frames: Starts the sequence of frames from its beginning.
        settings: Those of the run.
        sites: The enclosing ops, from the outermost to this one. Empty for the main frames.
    """

    def __init__(
        self,
        generate_frames: Callable[[], FrameSequence],
        settings: RunSettings,
        sites: Sequence[CallSite] = (),
    ) -> None:
        self.settings = settings
        self.sites = sites
        self.address: Address = sites[-1].address if sites else ()
        self.iteration: tuple[int, ...] = sites[-1].iteration if sites else ()
        self.outputs: list[Any] | None = None
        """The op's outputs, once its last frame has run."""
        self._generate_frames = generate_frames
        self._sequence: FrameSequence | None = None
        self._newest_frame: Frame | None = None
        """The last frame that `_sequence` has yielded."""
        self._earlier_frame: Frame | None = None
        """The last frame that was opened again from `_retained_inputs`."""
        self._frame_count: int | None = None
        self._retained_inputs: list[FrameInputs] = []
        """Those of the first frames, which can be opened again without a replay."""
        self._retained_bytes = 0

    def create_child(self, site: CallSite, arguments: Sequence[Any]) -> Invocation:
        """The invocation of the op at `site`, which is in one of this invocation's frames."""
        generate_frames = functools.partial(
            site.program.generate_frames, site.instruction, arguments
        )
        return Invocation(generate_frames, self.settings, (*self.sites, site))

    def get_frame(self, index: int) -> Frame | None:
        """The frame at `index`, or None if there are fewer. The frames before it run first."""
        if self._frame_count is not None and index >= self._frame_count:
            return None
        for frame in (self._newest_frame, self._earlier_frame):
            if frame is not None and frame.index == index:
                return frame
        if index < len(self._retained_inputs):
            self._earlier_frame = Frame(self, index, self._retained_inputs[index])
            return self._earlier_frame
        if self._newest_frame is not None and index < self._newest_frame.index:
            self._newest_frame = None
        while self._newest_frame is None or self._newest_frame.index < index:
            if not self._open_next_frame():
                return None
        return self._newest_frame

    def iterate_frames(self, start_index: int = 0) -> Iterator[Frame]:
        for index in itertools.count(start_index):
            frame = self.get_frame(index)
            if frame is None:
                return
            yield frame

    def _open_next_frame(self) -> bool:
        """Finish the newest frame and open the next. Returns False if there is none."""
        previous_frame = self._newest_frame
        outputs: Any = None
        if previous_frame is None or self._sequence is None:
            self._sequence = self._generate_frames()
            index = 0
        else:
            outputs = previous_frame.compute_outputs()
            index = previous_frame.index + 1
        try:
            inputs = self._sequence.send(outputs)
        except StopIteration as stop:
            self.outputs = stop.value
            self._frame_count = index
            return False
        except BaseException:  # a generator that has raised cannot resume
            self._newest_frame = None
            raise
        self._retain_inputs(index, inputs)
        self._newest_frame = Frame(self, index, inputs)
        return True

    def _retain_inputs(self, index: int, inputs: FrameInputs) -> None:
        if index != len(self._retained_inputs) or self._retained_bytes > self.settings.budget_bytes:
            return
        self._retained_inputs.append(inputs)
        own_arguments = [inputs.arguments.get(value) for value in inputs.program.graph.inputs]
        self._retained_bytes += count_bytes(own_arguments) + _FRAME_OVERHEAD_BYTES


def _run_as_frames(parent: Invocation, site: CallSite, *arguments: Any) -> Sequence[Any]:
    invocation = parent.create_child(site, arguments)
    for _ in invocation.iterate_frames():
        pass
    if invocation.outputs is None:
        return site.instruction.kernel(*arguments)
    return invocation.outputs


def _matches_address(pattern: AddressPattern, address: Address) -> bool:
    if len(pattern) != len(address):
        return False
    return all(expected in (None, index) for expected, index in zip(pattern, address, strict=True))


def create_single_frame_sequence(inputs: FrameInputs) -> FrameSequence:
    """The main frames of a run without decode steps."""
    outputs = yield inputs
    return outputs
