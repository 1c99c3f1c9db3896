"""The conditions on which a stepper stops."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.execution.frame_search import FrameQuery, walk_body_programs
from graphlab.execution.frames import Frame
from graphlab.execution.program import Instruction, Program
from graphlab.model.arrays import is_array
from graphlab.model.graph import get_output_values, get_stored_tensor
from graphlab.model.types import is_float

BreakpointPredicate = Callable[[str, dict[str, Any]], object]
"""Takes an op's name and its outputs by name."""

type HitTest = Callable[[Frame, Instruction], object]
"""Takes an op that has just run, and its frame."""

NAN_BREAKPOINT_NAME = "NaN or Inf"


class _Breakpoint(NamedTuple):
    query: FrameQuery
    """The frames in which it can be hit."""
    is_hit: HitTest


class Breakpoints:
    """Breakpoints by name."""

    def __init__(self) -> None:
        self._breakpoints: dict[str, _Breakpoint] = {}
        self._may_stop_inside = functools.cache(self._has_target_inside)

    @property
    def names(self) -> list[str]:
        return list(self._breakpoints)

    def add_breakpoint(self, name: str, query: FrameQuery, is_hit: HitTest) -> None:
        self._breakpoints[name + query.describe_constraints()] = _Breakpoint(query, is_hit)
        self._may_stop_inside.cache_clear()

    def remove_breakpoint(self, name: str) -> None:
        self._breakpoints.pop(name, None)
        self._may_stop_inside.cache_clear()

    def may_stop_inside(self, frame: Frame, instruction: Instruction) -> bool:
        """Whether an op in the bodies of `instruction` can hit a breakpoint."""
        return self._may_stop_inside(frame.program, instruction)

    def find_hit(self, frame: Frame, instruction: Instruction) -> str | None:
        """The name of the first breakpoint at `instruction`, which has just run in `frame`."""
        for name, (query, is_hit) in self._breakpoints.items():
            if query.accepts_frame(frame) and is_hit(frame, instruction):
                return name
        return None

    def _has_target_inside(self, program: Program, instruction: Instruction) -> bool:
        return any(
            any(map(query.is_target, walk_body_programs(program, instruction)))
            for query, _ in self._breakpoints.values()
        )


def evaluate_predicate(
    predicate: BreakpointPredicate, frame: Frame, instruction: Instruction
) -> object:
    values = get_output_values(instruction.node)
    outputs = {str(value.name): copy.deepcopy(frame.cache[value]) for value in values}
    return predicate(str(instruction.node.name), outputs)


def introduces_nan_or_inf(frame: Frame, instruction: Instruction) -> bool:
    """The model's inputs and weights do not count as earlier, so their first consumer is hit."""
    if frame.is_main:
        earlier_values = [value for value in instruction.inputs if value in frame.program.producer]
    else:
        earlier_values = [value for value in instruction.inputs if get_stored_tensor(value) is None]
    for test in (np.isnan, np.isinf):
        is_in_outputs = _has_matching_element(frame, instruction.outputs, test)
        if is_in_outputs and not _has_matching_element(frame, earlier_values, test):
            return True
    return False


def _has_matching_element(frame: Frame, values: list[ir.Value], test: np.ufunc) -> bool:
    for value in values:
        data = frame.cache.get_array(value)
        if is_array(data) and is_float(data.dtype) and test(data).any():
            return True
    return False
