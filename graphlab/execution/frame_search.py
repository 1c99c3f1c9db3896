"""Find the frames in which an op runs or a tensor is defined."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from graphlab.errors import GraphlabError
from graphlab.execution.frames import Address, Frame, Invocation
from graphlab.execution.program import Instruction, Program

type Iteration = int | tuple[int, ...]
"""An iteration of the outermost loop, or one for each loop from the outermost inwards."""
type ProgramTest = Callable[[Program], bool]


@dataclass(frozen=True)
class FrameQuery:
    is_target: ProgramTest
    iteration: tuple[int, ...] = ()
    """The leading items of `Frame.iteration`."""
    within: str | None = None
    """The name of an op that encloses the frame."""

    def accepts_frame(self, frame: Frame) -> bool:
        """Whether `frame` has the iteration and the enclosing op, whichever its program is."""
        if frame.iteration[: len(self.iteration)] != self.iteration:
            return False
        enclosing_names = [site.instruction.node.name for site in frame.invocation.sites]
        return self.within is None or self.within in enclosing_names

    def describe_constraints(self) -> str:
        """Text such as " in iteration 3 within 'loop'", which is empty without constraints."""
        text = ""
        if self.iteration:
            text += f" in iteration {', '.join(map(str, self.iteration))}"
        if self.within is not None:
            text += f" within {self.within!r}"
        return text


def normalize_iteration(iteration: Iteration | None) -> tuple[int, ...]:
    """Raises GraphlabError unless `iteration` is None, an index or a tuple of indices."""
    if iteration is None:
        return ()
    indices = iteration if isinstance(iteration, tuple | list) else (iteration,)
    if not all(hasattr(index, "__index__") and index >= 0 for index in indices):
        raise GraphlabError(
            f"iteration={iteration!r} is not an iteration. "
            "Use an index from 0, or a tuple with one for each nested loop."
        )
    return tuple(map(int, indices))


def walk_programs(program: Program) -> Iterator[Program]:
    """Yield `program`, and then the programs of all bodies below it."""
    yield program
    for instruction in program.control_flows:
        yield from walk_body_programs(program, instruction)


def walk_body_programs(program: Program, instruction: Instruction) -> Iterator[Program]:
    """Yield the programs below one of `program.control_flows`."""
    for body in program.control_flows[instruction].bodies:
        yield from walk_programs(program.get_body_program(body))


class FrameSearch:
    """Iterates over the frames that satisfy `query`, in execution order.

    Args:
        query: The frames to find.
        start: The location before which no frame is opened, except those that contain it.
        stop: The location from which no frame is opened. Without one, the search runs ops ahead.
    """

    def __init__(self, query: FrameQuery, start: Address = (), stop: Address | None = None) -> None:
        self._query = query
        self._start = start
        self._stop = stop
        self._routes: dict[Program, list[Instruction]] = {}

    def find_frames(self, invocation: Invocation) -> Iterator[Frame]:
        depth = len(invocation.address)
        contains_start = self._start[:depth] == invocation.address and len(self._start) > depth
        for index in itertools.count(self._start[depth] if contains_start else 0):
            if not self._is_in_range((*invocation.address, index)):
                return
            frame = invocation.get_frame(index)
            if frame is None:
                return
            actual_iteration = frame.iteration[: len(self._query.iteration)]
            requested_iteration = self._query.iteration[: len(frame.iteration)]
            if actual_iteration > requested_iteration:
                return
            if actual_iteration == requested_iteration:
                yield from self._search_frame(frame)

    def _search_frame(self, frame: Frame) -> Iterator[Frame]:
        if self._query.is_target(frame.program) and self._query.accepts_frame(frame):
            yield frame
        for instruction in self._find_routes(frame.program):
            if self._is_in_range((*frame.address, instruction.index), first_index=0):
                yield from self.find_frames(frame.invoke_instruction(instruction))

    def _find_routes(self, program: Program) -> list[Instruction]:
        """The ops of `program` that have a target among their bodies."""
        if program not in self._routes:
            self._routes[program] = [
                instruction
                for instruction in program.control_flows
                if any(map(self._query.is_target, walk_body_programs(program, instruction)))
            ]
        return self._routes[program]

    def _is_in_range(self, address: Address, first_index: int | None = None) -> bool:
        """`address` is a frame's, or with `first_index` that of an op with frames."""
        if address < self._start[: len(address)]:
            return False
        frame_address = address if first_index is None else (*address, first_index)
        return self._stop is None or frame_address < self._stop
