"""A position in the frames of a run, which moves op by op."""

from collections.abc import Callable

from graphlab.execution.frames import Address, Frame, Invocation
from graphlab.execution.program import Instruction

type EntryTest = Callable[[Frame, Instruction], bool]
"""Whether to step into an op with bodies, instead of running it with its own kernel."""


class Cursor:
    """The stack of open frames. Each has its position in `cache.position`.

    In every frame but the innermost, that is the index of the op whose body is running.
    """

    def __init__(self, main_frames: Invocation) -> None:
        self.main_frames = main_frames
        self.stack: list[Frame] = []
        self.jump_to_location((0, 0))

    @property
    def frame(self) -> Frame:
        return self.stack[-1]

    @property
    def location(self) -> Address:
        return (*self.frame.address, self.frame.cache.position)

    @property
    def previous_instruction(self) -> Instruction | None:
        """The op before the position in the innermost frame."""
        position = self.frame.cache.position
        return self.frame.program.instructions[position - 1] if position else None

    @property
    def next_instruction(self) -> Instruction | None:
        """The op at the position in the innermost frame."""
        instructions = self.frame.program.instructions
        position = self.frame.cache.position
        return instructions[position] if position < len(instructions) else None

    def jump_to_location(self, location: Address) -> None:
        """Move without running the ops on the way. Their tensors are computed when they are read.

        If a frame of `location` does not exist, the cursor stops before the op that would open it.
        """
        stack: list[Frame] = []
        invocation = self.main_frames
        for depth in range(0, len(location), 2):
            frame_index, position = location[depth : depth + 2]
            frame = self._find_open_frame(invocation, frame_index)
            frame = frame or invocation.get_frame(frame_index)
            if frame is None:
                break
            stack.append(frame)
            frame.cache.position = position
            if depth + 2 < len(location):
                invocation = frame.invoke_instruction(frame.program.instructions[position])
        self.stack = stack

    def enter_next_op(self) -> bool:
        """Open the first frame of the next op. Returns False if it runs no body."""
        instruction = self.next_instruction
        if instruction is None or instruction not in self.frame.program.control_flows:
            return False
        frame = self.frame.invoke_instruction(instruction).get_frame(0)
        if frame is None:
            return False
        frame.cache.position = 0
        self.stack.append(frame)
        return True

    def run_next_op(self, should_enter: EntryTest) -> Instruction | None:
        """Run one op, and return it. An op with bodies ends in a step of its own, after theirs.

        Returns None at the end of the run.
        """
        while True:
            frame = self.frame
            instruction = self.next_instruction
            if instruction is None:
                if not self.advance_frame():
                    return None if frame.is_main else self.leave_op()
                continue
            has_bodies = instruction in frame.program.control_flows
            if not (has_bodies and should_enter(frame, instruction) and self.enter_next_op()):
                return frame.cache.execute_next_instruction()

    def advance_frame(self) -> bool:
        """Move to the start of the innermost frame's successor. Returns False if it has none."""
        next_frame = self.frame.invocation.get_frame(self.frame.index + 1)
        if next_frame is None:
            return False
        next_frame.cache.position = 0
        self.stack[-1] = next_frame
        return True

    def leave_op(self) -> Instruction:
        """Close the innermost frame, and run the op that encloses it to its end."""
        self.stack.pop()
        return self.frame.cache.execute_next_instruction()

    def undo_op(self) -> None:
        """Move back by one op: in this frame, or else in the previous one, or else out of it."""
        frame = self.frame
        if frame.cache.position:
            frame.cache.position -= 1
            return
        previous_frame = frame.invocation.get_frame(frame.index - 1) if frame.index else None
        if previous_frame is not None:
            previous_frame.cache.position = max(len(previous_frame.program.instructions) - 1, 0)
            self.stack[-1] = previous_frame
        elif not frame.is_main:
            self.stack.pop()

    def _find_open_frame(self, invocation: Invocation, index: int) -> Frame | None:
        """A frame of the stack has the tensors that were computed in it so far."""
        for frame in self.stack:
            if frame.invocation is invocation and frame.index == index:
                return frame
        return None
