"""The stepper's frames as the front end shows them, and its moves between them."""

import contextlib
from typing import Any

from graphlab.errors import GraphlabError
from graphlab.execution import Stepper
from graphlab.execution.flat_graph import FramePath
from graphlab.model.control_flow import prepend_iteration
from graphlab.ui.graph_view import GraphView


def describe_frame(stepper: Stepper) -> dict[str, Any]:
    """The `Frame` of widgets/src/protocol.ts."""
    frame = stepper.cursor.frame
    counters = []
    for open_frame in stepper.cursor.stack:
        if len(open_frame.iteration) > len(open_frame.invocation.iteration):
            sites = open_frame.invocation.sites
            loop_name = sites[-1].instruction.node.name if sites else None
            counters.append({"loop": loop_name, "index": open_frame.iteration[-1]})
    return {
        "call_stack": stepper.call_stack,
        "counters": counters,
        "op": stepper.op,
        "position": frame.cache.position,
        "op_count": len(frame.program.instructions),
    }


def step_drawn_ops(stepper: Stepper, views: list[GraphView], step_count: int) -> None:
    """Move by `step_count` ops, across frames, without counting those that have no box."""
    hidden_names = {
        view.name[op] for view in views for op in range(view.op_count) if view.is_hidden(op)
    }
    direction = 1 if step_count > 0 else -1
    for _ in range(abs(step_count)):
        stepper.step(direction)
        while stepper.op in hidden_names and stepper.next_op is not None:
            stepper.step(direction)


def step_into_body(stepper: Stepper, selected_op: str | None) -> None:
    """Enter the selected op if it has bodies in this frame, and else the next op that has any."""
    frame = stepper.cursor.frame
    instructions = list(frame.program.control_flows)
    selected = [item for item in instructions if item.node.name == selected_op]
    upcoming = [item for item in instructions if item.index >= frame.cache.position]
    if not selected and not upcoming:
        raise GraphlabError("No later op of this graph has a body. Select one that has.")
    instruction = (selected or upcoming)[0]
    stepper.seek_location((*frame.address, instruction.index)).step_into()


def seek_iteration(stepper: Stepper, depth: int, index: int) -> None:
    """Move to the same op, with item `depth` of the iteration changed to `index`."""
    iteration = list(stepper.iteration)
    iteration[depth] = index
    if stepper.op is not None:
        within = stepper.call_stack[-1] if stepper.call_stack else None
        with contextlib.suppress(GraphlabError):  # that iteration takes another path
            stepper.seek_location(stepper.locate_op(stepper.op, tuple(iteration), within=within))
            return
    loop_frame = next(frame for frame in stepper.cursor.stack if len(frame.iteration) > depth)
    for frame in loop_frame.invocation.iterate_frames():
        if frame.iteration[depth] == index:
            stepper.seek_location((*frame.address, 0))
            return
    raise GraphlabError(f"There is no iteration {index}: the run ends earlier.")


def format_row_key(stepper: Stepper, name: str) -> tuple[int, str, str]:
    """The current decode step, and `name` as in that step's flat graph and in `Diff.table`."""
    path = FramePath()
    key = name
    for frame in stepper.cursor.stack[1:]:
        program, instruction, _, outer_iteration = frame.invocation.sites[-1]
        iteration = frame.iteration[-1] if len(frame.iteration) > len(outer_iteration) else None
        is_function_call = program.control_flows[instruction].is_function_call
        path = path.enter_body(str(instruction.node.name), iteration, is_function_call)
        if name in frame.program.values_by_name:
            key = path.format_key(name)
    step = stepper.decode_step or 0
    return step, key, prepend_iteration(key, step) if step else key


def format_stepper_calls(stepper: Stepper) -> str:
    """The calls that take a new stepper to where `stepper` is."""
    if not stepper.call_stack and not stepper.decode_step:
        return f".step({stepper.position})"
    op_name = stepper.op or stepper.next_op
    iteration = f", {stepper.iteration}" if stepper.iteration else ""
    return f".run_to({op_name!r}{iteration})" + ("" if stepper.op else ".back()")
