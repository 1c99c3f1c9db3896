"""Time the ops inside bodies. A runtime's profiler gives one duration for the op around them."""

import dataclasses
import functools
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphlab.display import iterate_with_progress
from graphlab.execution.program import (
    FrameInputs,
    Instruction,
    Program,
    create_main_frame,
    execute_frame,
)

MAX_TIMED_FRAMES = 1000
"""For each loop. Its first iterations then stand for the others."""
_TIMED_RUN_COUNT = 3
"""The fewest from which a median discards an outlier."""


class OpExecution(NamedTuple):
    """One execution of an op in a run."""

    path: tuple[str, ...]
    """The names of the enclosing ops from the outermost, and then the op's own."""
    iteration: tuple[int, ...]


def measure_frame_shares(program: Program, feeds: Mapping[str, Any]) -> dict[OpExecution, float]:
    """Split the time of each main-graph op with bodies between itself and the ops in them.

    Returns:
        A fraction for each execution, in execution order. Those of one such op sum to 1.
    """
    if not program.control_flows:
        return {}
    samples: defaultdict[OpExecution, list[float]] = defaultdict(list)
    for _ in iterate_with_progress(range(1 + _TIMED_RUN_COUNT), "Profiling bodies"):
        timer = _FrameTimer()
        timer.run_frame(create_main_frame(program, feeds), OpExecution((), ()))
        for execution, seconds in timer.own_seconds.items():
            samples[execution].append(seconds)
    medians = {execution: float(np.median(items[1:])) for execution, items in samples.items()}
    totals: defaultdict[str, float] = defaultdict(float)
    for execution, seconds in medians.items():
        totals[execution.path[0]] += seconds
    return {
        execution: seconds / (totals[execution.path[0]] or 1)
        for execution, seconds in medians.items()
    }


class _FrameTimer:
    def __init__(self) -> None:
        self.own_seconds: defaultdict[OpExecution, float] = defaultdict(float)
        """The time of each op, without that of its bodies."""

    def run_frame(self, frame: FrameInputs, caller: OpExecution) -> list[Any]:
        program = frame.program
        iteration = caller.iteration
        if frame.iteration is not None:
            iteration += (frame.iteration,)
        instructions = []
        for instruction in program.compute_instructions:
            execution = OpExecution((*caller.path, str(instruction.node.name)), iteration)
            if instruction in program.control_flows:
                kernel = functools.partial(self._time_bodies, program, instruction, execution)
            elif caller.path:
                kernel = functools.partial(self._time_kernel, program, instruction, execution)
            else:
                kernel = functools.partial(instruction.kernel)
            instructions.append(dataclasses.replace(instruction, kernel=kernel))
        return execute_frame(frame, instructions)

    def _time_kernel(
        self, program: Program, instruction: Instruction, execution: OpExecution, *arguments: Any
    ) -> Sequence[Any]:
        start_time = time.perf_counter()
        outputs = instruction.kernel(*arguments)
        program.runtime.synchronize_device()
        self.own_seconds[execution] += time.perf_counter() - start_time
        return outputs

    def _time_bodies(
        self, program: Program, instruction: Instruction, execution: OpExecution, *arguments: Any
    ) -> Sequence[Any]:
        """The op's own time is that between its frames, in which it slices and stacks tensors."""
        self.own_seconds[execution] += 0  # it precedes the ops of its bodies
        resume_time = time.perf_counter()

        def run_body(frame: FrameInputs) -> list[Any]:
            nonlocal resume_time
            self.own_seconds[execution] += time.perf_counter() - resume_time
            body_outputs = self.run_frame(frame, execution)
            resume_time = time.perf_counter()
            return body_outputs

        outputs = program.execute_frames(instruction, arguments, run_body, MAX_TIMED_FRAMES)
        self.own_seconds[execution] += time.perf_counter() - resume_time
        return instruction.kernel(*arguments) if outputs is None else outputs
