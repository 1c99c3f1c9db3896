"""Resolve the names and iterations that a stepper is given to frames, and replace tensors there."""

import collections
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import onnx_ir as ir

from graphlab.errors import GraphlabError, format_name_suggestion
from graphlab.execution.cursor import Cursor
from graphlab.execution.frame_search import FrameQuery, FrameSearch, walk_programs
from graphlab.execution.frames import (
    Address,
    AddressPattern,
    Frame,
    Invocation,
    OverrideKey,
    RunSettings,
)
from graphlab.execution.program import FrameSequence, Program
from graphlab.model.graph import get_stored_tensor


class FrameValue(NamedTuple):
    """One tensor of a run."""

    frame: Frame
    value: ir.Value


class Navigator:
    """A cursor over the frames that `generate_main_frames` starts."""

    def __init__(
        self, generate_main_frames: Callable[[], FrameSequence], budget_bytes: int
    ) -> None:
        self._generate_main_frames = generate_main_frames
        self._settings = RunSettings(budget_bytes)
        self.cursor = Cursor(Invocation(generate_main_frames, self._settings))

    def walk_programs(self) -> Iterator[Program]:
        return walk_programs(self.cursor.stack[0].program)

    def locate_op(self, name: str, iteration: tuple[int, ...], within: str | None) -> Address:
        """The location just after the op: in an open frame, or else its next or its last run."""
        query = FrameQuery(lambda program: name in program.instructions_by_name, iteration, within)
        frame = self._find_open_frame(query)
        if frame is None and not iteration:
            frame = next(self._search_frames(query, start=self.cursor.location), None)
            frame = frame or self._find_last_frame(query)
        elif frame is None:
            frame = next(self._search_frames(query), None)
        if frame is None:
            raise self._make_unreached_error("op", name, query, "does not run")
        return (*frame.address, frame.program.instructions_by_name[name].index + 1)

    def find_tensor(
        self, name: str, iteration: tuple[int, ...] = (), within: str | None = None
    ) -> FrameValue:
        """The tensor, or the op's first output: in an open frame, or else in its latest one."""
        query = FrameQuery(lambda program: name in program.values_by_name, iteration, within)
        frame = self._find_open_frame(query)
        if frame is None and not any(map(query.is_target, self.walk_programs())):
            main_program = self.cursor.stack[0].program
            known_names = [
                str(value.name)
                for program in self.walk_programs()
                for value in program.values_by_name.values()
            ]
            suggestion = format_name_suggestion(name, dict.fromkeys(known_names))
            raise GraphlabError(f"{main_program.name} has no tensor {name!r}. {suggestion}")
        frame = frame or self._find_last_frame(query)
        if frame is None:
            raise self._make_unreached_error("tensor", name, query, "has not been computed")
        return FrameValue(frame, frame.program.values_by_name[name])

    def find_value(self, value: ir.Value) -> FrameValue | None:
        """`value` in an open frame, or else in its latest one. None if no frame has had it."""
        query = FrameQuery(lambda program: _find_counterpart(program, value) is not None)
        frame = self._find_open_frame(query) or self._find_last_frame(query)
        if frame is None:
            return None
        return FrameValue(frame, _find_counterpart(frame.program, value) or value)

    def is_computed(self, tensor: FrameValue) -> bool:
        producer = tensor.frame.program.producer.get(tensor.value)
        if producer is None:
            return True
        return (*tensor.frame.address, producer.index + 1) <= self.cursor.location

    def override_tensor(self, tensor: FrameValue, array: Any | None) -> None:
        """Replace `tensor` by `array`, or with None restore it, and rewind to its first consumer.

        A weight is replaced in every frame of its graph.
        """
        frame, value = tensor
        pattern: AddressPattern = frame.address
        consumer_indices = [consumer.index for consumer in frame.program.consumers.get(value, ())]
        first_use = (*frame.address, min(consumer_indices, default=len(frame.program.instructions)))
        if get_stored_tensor(value) is not None:
            pattern = tuple(index if depth % 2 else None for depth, index in enumerate(pattern))
            first_use = (0, first_use[1])
        if array is None:
            self._settings.overrides.pop(OverrideKey(pattern, value), None)
        else:
            self._settings.overrides[OverrideKey(pattern, value)] = array
        location = min(self.cursor.location, first_use)
        if not frame.is_main or frame.iteration:
            # The op around the frame, and later frames, depend on the tensor too.
            self.cursor = Cursor(Invocation(self._generate_main_frames, self._settings))
        elif array is None:
            frame.cache.remove_override(value)
        else:
            frame.cache.override_value(value, array.view)
        frame.invalidate_dependents(value)
        self.cursor.jump_to_location(location)

    def _find_open_frame(self, query: FrameQuery) -> Frame | None:
        for frame in reversed(self.cursor.stack):
            if query.is_target(frame.program) and query.accepts_frame(frame):
                return frame
        return None

    def _find_last_frame(self, query: FrameQuery) -> Frame | None:
        """Search the current decode step first, since that avoids computing the others again."""
        location = self.cursor.location
        for start in dict.fromkeys([location[:1], (0,)]):
            frames = self._search_frames(query, start, stop=location)
            if last_frames := collections.deque(frames, maxlen=1):
                return last_frames[0]
        return None

    def _search_frames(
        self, query: FrameQuery, start: Address = (), stop: Address | None = None
    ) -> Iterator[Frame]:
        return FrameSearch(query, start, stop).find_frames(self.cursor.main_frames)

    def _make_unreached_error(
        self, noun: str, name: str, query: FrameQuery, predicate: str
    ) -> GraphlabError:
        model_name = self.cursor.frame.program.name
        if not any(map(query.is_target, self.walk_programs())):
            return GraphlabError(
                f"{model_name}: {noun} {name!r} is inside an op that steps as one, since it is "
                "random or mutates a tensor, or in a function that nothing calls. Run to that op."
            )
        remedy = "Its branch is not taken, or its loop ends earlier."
        if noun == "tensor":
            remedy = "Call run_to with its op first."
        return GraphlabError(
            f"{model_name}: {noun} {name!r} {predicate}{query.describe_constraints()} "
            f"on these inputs. {remedy}"
        )


def _find_counterpart(program: Program, value: ir.Value) -> ir.Value | None:
    """`value` in `program`. Each call of a function runs its own copy of the function's graph."""
    if value.graph is program.graph:
        return value
    candidate = program.values_by_name.get(str(value.name))
    if candidate is None or value.graph is None or value.graph.name != program.graph.name:
        return None
    producers = (value.producer(), candidate.producer())
    first_name, second_name = (node.name if node else None for node in producers)
    return candidate if first_name == second_name else None
