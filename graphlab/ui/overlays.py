"""An overlay is a number for each op of the main graph, by which the graph is coloured."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import onnx_ir as ir

from graphlab.comparison import Diff
from graphlab.display import abbreviate_number
from graphlab.errors import GraphlabError, format_name_suggestion
from graphlab.execution import Profile
from graphlab.model import Model, costs
from graphlab.model.dialect import walk_nested_nodes
from graphlab.model.graph import get_input_values, get_output_values, get_stored_tensor

DEFAULT_OVERLAY = "op"
"""It colours each op by its category, and has no numbers."""

_MAX_MAGNITUDE = 1e30
"""Replaces infinity, and is small enough that the sum for a group stays finite."""


class ValuesByOp(Protocol):
    """A dict or a pandas Series, with a number for each op name."""

    def items(self) -> Iterable[tuple[Any, Any]]: ...


@dataclass
class Overlay:
    name: str
    values: list[float | None]
    unit: str = ""
    aggregation: Literal["sum", "max"] = "sum"
    """How a collapsed group gets its value."""
    caption: str = ""
    faults: list[int] = field(default_factory=list)
    """The indices of the faulty ops."""
    nested_values: dict[str, float | None] = field(default_factory=dict)
    """The values of the ops in subgraphs and functions, by name."""
    nested_faults: list[str] = field(default_factory=list)


def build_latency_overlay(profile: Profile) -> Overlay:
    caption = f"{profile.total_ms:.3g} ms in all, from {profile.method}"
    # The column exists only if an op has a body, and then includes the time of that body.
    times_by_op = profile.table.get("total_ms", profile.table["median_ms"]).to_dict()
    values, nested_values = _split_by_nesting(profile.model, times_by_op)
    return Overlay("latency", values, "ms", caption=caption, nested_values=nested_values)


def _split_by_nesting(
    model: Model, values_by_op: Mapping[Any, float]
) -> tuple[list[float | None], dict[str, float | None]]:
    """The values of the main graph's ops by index, and those of all other ops by name."""
    nested_values = dict(values_by_op)
    values = _to_json_numbers(nested_values.pop(node.name, None) for node in model.graph)
    numbers = _to_json_numbers(nested_values.values())
    return values, dict(zip(map(str, nested_values), numbers, strict=True))


def build_flops_overlay(model: Model) -> Overlay:
    flop_counts = [costs.count_flops(model, node) for node in model.graph]
    return Overlay("flops", _to_json_numbers(flop_counts), "FLOP")


def build_parameters_overlay(model: Model) -> Overlay:
    parameter_counts = [model.parameter_counts[node] for node in model.graph]
    return Overlay("parameters", _to_json_numbers(parameter_counts))


def build_memory_overlay(model: Model) -> Overlay:
    output_bytes = []
    for node in model.graph:
        outputs = get_output_values(node)
        output_bytes.append(sum(_count_activation_bytes(model, value) for value in outputs))
    caption = "the size of each op's results"
    return Overlay("memory", _to_json_numbers(output_bytes), "B", caption=caption)


def build_live_memory_overlay(model: Model) -> Overlay:
    """The activations that exist while each op runs, if each is freed after its last consumer."""
    live_bytes = _compute_live_bytes(model)
    caption = ""
    if live_bytes:
        peak_bytes = max(live_bytes)
        peak_node = model.graph[live_bytes.index(peak_bytes)]
        caption = f"peak {abbreviate_number(peak_bytes)}B at {peak_node.name}"
    return Overlay("live memory", _to_json_numbers(live_bytes), "B", "max", caption)


def _compute_live_bytes(model: Model) -> list[int]:
    op_count = len(model.graph)
    if op_count == 0:
        return []
    first_indices = dict.fromkeys(model.graph.inputs, 0)
    last_use_indices = {}
    for index, node in enumerate(model.graph):
        first_indices.update(dict.fromkeys(get_output_values(node), index))
        last_use_indices.update(dict.fromkeys(get_input_values(node), index))
    last_use_indices.update(dict.fromkeys(model.graph.outputs, op_count - 1))
    byte_deltas = [0] * (op_count + 1)
    for value, first_index in first_indices.items():
        byte_count = _count_activation_bytes(model, value)
        byte_deltas[first_index] += byte_count
        byte_deltas[last_use_indices.get(value, first_index) + 1] -= byte_count
    return list(itertools.accumulate(byte_deltas[:op_count]))


def _count_activation_bytes(model: Model, value: ir.Value) -> int:
    """Zero for a weight, and for a tensor of unknown size."""
    if get_stored_tensor(value) is not None:
        return 0
    return model.types[value].nbytes or 0


def build_error_overlay(model: Model, diff: Diff) -> Overlay:
    max_error_by_op: dict[str, float] = {}
    for row in diff.rows.values():
        if not math.isnan(row.rel_l2):
            max_error_by_op[row.op] = max(row.rel_l2, max_error_by_op.get(row.op, 0))
    faulty_op_names: set[str] = set()
    for fault in diff.faults:
        faulty_op_names.update(fault.ops)
    _, nested_errors = _split_by_nesting(model, max_error_by_op)
    faults = []
    errors = []
    for index, node in enumerate(model.graph):
        names = [str(inner_node.name) for inner_node in walk_nested_nodes(model.ir, node)]
        if not faulty_op_names.isdisjoint(names):
            faults.append(index)
        op_errors = [max_error_by_op[name] for name in names if name in max_error_by_op]
        errors.append(max(op_errors, default=None))
    return Overlay(
        "error",
        _to_json_numbers(errors),
        aggregation="max",
        caption="each op's own relative error",
        faults=faults,
        nested_values=nested_errors,
        nested_faults=sorted(faulty_op_names.difference(node.name for node in model.graph)),
    )


def build_custom_overlay(model: Model, name: str, series: ValuesByOp) -> Overlay:
    values_by_op = dict(series.items())
    if values_by_op and model.nodes.keys().isdisjoint(values_by_op):
        first_key = next(iter(values_by_op))
        raise GraphlabError(
            f"The overlay's index must hold op names, and has {first_key!r}. "
            f"{format_name_suggestion(first_key, model.nodes)}"
        )
    values = [values_by_op.get(str(node.name)) for node in model.graph]
    try:
        numbers = _to_json_numbers(values)
    except TypeError:
        raise GraphlabError(
            f"Overlay {name!r} holds values that are not numbers. Use .astype(float)."
        ) from None
    return Overlay(name, numbers)


def _to_json_numbers(values: Iterable[float | None]) -> list[float | None]:
    """JSON has neither NaN nor infinity."""
    numbers: list[float | None] = []
    for value in values:
        if value is None or math.isnan(value):
            numbers.append(None)
        else:
            numbers.append(max(min(float(value), _MAX_MAGNITUDE), -_MAX_MAGNITUDE))
    return numbers
