"""Restate the results for an unrolled run in terms of the model's own ops."""

from graphlab.comparison.fault import Fault
from graphlab.comparison.fault_report import merge_faults
from graphlab.comparison.result import TensorRow
from graphlab.execution.flat_graph import get_origin
from graphlab.execution.unrolling import UnrolledRun
from graphlab.model import Model
from graphlab.model.graph import get_output_values


def relocate_faults(flat_model: Model, faults: list[Fault]) -> list[Fault]:
    """Change the ops of `faults` from those of `flat_model` to the ops that they are copies of."""
    for fault in faults:
        origins = [get_origin(flat_model, name) for name in fault.ops]
        origins = [origin for origin in origins if not origin.is_auxiliary] or origins
        fault.slice_model = flat_model
        if origins:
            fault.ops = list(dict.fromkeys(origin.op_name for origin in origins))
            path = next(origin.frame_path for origin in origins if origin.op_name == fault.ops[-1])
            fault.call_stack = fault.call_stack or path.call_stack
            fault.iteration = fault.iteration or path.iteration
    return faults


def drop_repeated_faults(run: UnrolledRun, faults: list[Fault]) -> list[Fault]:
    """Keep the first iteration of each fault, and no op with bodies whose inner fault is known."""
    if not run.calls:
        return faults
    explained_names = {name for fault in faults for name in fault.call_stack}
    independent_faults = [
        fault
        for fault in faults
        if not (fault.slice_ops and explained_names.intersection(fault.ops))
    ]
    return merge_faults(independent_faults)


def has_truncated_fault(run: UnrolledRun, faults: list[Fault]) -> bool:
    """Return whether a fault lies in the iterations of a loop that were not unrolled."""
    truncated_names = _find_truncated_names(run)
    return any(not truncated_names.isdisjoint(fault.ops) for fault in faults)


def relocate_rows(run: UnrolledRun, rows: list[TensorRow]) -> list[TensorRow]:
    """Return `rows` with the model's op names, and with rows for the outputs of unrolled ops."""
    if not run.calls:
        return rows
    outer_outputs: dict[str | None, list[tuple[str, str, str]]] = {}
    for call in reversed(run.calls):  # an inner op ends before the op around it
        node = call.node
        for value, flat_value in zip(get_output_values(node), call.outputs, strict=False):
            output = (call.frame_path.format_key(value.name), str(node.name), node.op_type)
            outer_outputs.setdefault(flat_value.name, []).append(output)
    relocated_rows = []
    for row in rows:
        origin = get_origin(run.model, row.op)
        if not origin.is_auxiliary:
            relocated_rows.append(row._replace(op=origin.op_name))
        for tensor, op_name, op_type in outer_outputs.get(row.tensor, ()):
            if tensor != row.tensor:
                relocated_rows.append(row._replace(tensor=tensor, op=op_name, op_type=op_type))
    return relocated_rows


def _find_truncated_names(run: UnrolledRun) -> set[str]:
    return {str(call.node.name) for call in run.calls if call.is_truncated}
