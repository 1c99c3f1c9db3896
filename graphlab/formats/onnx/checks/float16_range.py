"""The check for values of a float32 model that float16 cannot hold."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.compatibility.checker import FindingsWithFixes
from graphlab.compatibility.findings import Finding
from graphlab.display import iterate_with_progress
from graphlab.errors import GraphlabError
from graphlab.execution.loading import resolve_feeds
from graphlab.execution.program import Program, ValueStore
from graphlab.formats.onnx.checks.check_context import OnnxCheckContext, format_nodes, get_op_names
from graphlab.model import Model
from graphlab.model.graph import get_input_values, get_output_values, get_stored_tensor

_FLOAT16_MAX = float(np.finfo(np.float16).max)
_MIN_RISKY_PEAK = _FLOAT16_MAX / 2
"""Other inputs than the example easily double a peak."""
_MAX_CONSTANT_SIZE = 64
"""Without a run, only constants up to this size are read, such as a fill value or an epsilon."""
_MAX_PARAMETERS_WITHOUT_EXAMPLE = 500_000_000
"""A larger model is run only on inputs that the user has chosen."""
_GUARDED_OPS = ("Div", "Log", "Sqrt", "Reciprocal", "Pow")
_BOUND_OPS = ("Clip", "Min", "Max")
"""A huge constant is only an absent bound for these, and infinity serves as well."""
_REMEDY = "Keep these ops in float32, as passes.float16(keep=finding.ops) does."


def check_float16_range(context: OnnxCheckContext) -> FindingsWithFixes:
    target = context.target
    if target is not None and not target.float16:
        return
    with contextlib.suppress(GraphlabError):  # the weights are missing
        for finding in (*_check_overflow(context), *_check_epsilons(context)):
            yield finding, []


def _check_overflow(context: OnnxCheckContext) -> Iterator[Finding]:
    peaks = _measure_constant_peaks(context)
    if _should_run(context):
        peaks |= _measure_activation_peaks(context.model)
    nodes = []
    for node in context.nodes:
        values = [*filter(None, node.inputs), *get_output_values(node)]
        if node.op_type in _BOUND_OPS:
            values = [value for value in values if get_stored_tensor(value) is None]
        if risky_values := [value for value in values if value in peaks]:
            nodes.append((node, max(risky_values, key=peaks.__getitem__)))
    if not nodes:
        return
    first_value = nodes[0][1]
    origin = "on the example inputs" if context.model.example_inputs else "on generated inputs"
    if get_stored_tensor(first_value) is not None:
        origin = "as a constant"
    risky_nodes = [node for node, _ in nodes]
    message = (
        f"float16 ends at {_FLOAT16_MAX:,.0f}, and {first_value.name!r} reaches "
        f"{peaks[first_value]:.3g} {origin}. That puts {format_nodes(risky_nodes)} at risk of "
        f"overflow. {_REMEDY}"
    )
    yield Finding("float16-range", None, get_op_names(risky_nodes), message, subject="overflow")


def _check_epsilons(context: OnnxCheckContext) -> Iterator[Finding]:
    nodes: list[ir.Node] = []
    epsilons = []
    for node in context.nodes:
        if node.op_type not in ("Add", "Max", "Clip") or node.domain:
            continue
        guarded_nodes = [item for item in node.successors() if item.op_type in _GUARDED_OPS]
        epsilon = _find_vanishing_constant(node)
        if guarded_nodes and epsilon is not None:
            epsilons.append(epsilon)
            nodes += [node, *guarded_nodes]
    if nodes:
        nodes = list(dict.fromkeys(nodes))
        message = (
            f"The epsilon {epsilons[0]:.3g} is 0 in float16, so {format_nodes(nodes)} may divide "
            f"by zero. {_REMEDY}"
        )
        yield Finding("float16-range", None, get_op_names(nodes), message, subject="underflow")


def _find_vanishing_constant(node: ir.Node) -> float | None:
    for value in get_input_values(node):
        array = _read_small_constant(value)
        if array is not None and array.size == 1 and 0 < array.item() < 1:
            if array.astype(np.float16).item() == 0:
                return float(array.item())
    return None


def _read_small_constant(value: ir.Value) -> np.ndarray | None:
    tensor = get_stored_tensor(value)
    if tensor is None or tensor.dtype != ir.DataType.FLOAT or tensor.size > _MAX_CONSTANT_SIZE:
        return None
    return tensor.numpy()


def _should_run(context: OnnxCheckContext) -> bool:
    """A Loop may not end on generated inputs."""
    if context.model.example_inputs is not None:
        return True
    has_loop = any(node.op_type == "Loop" for node in context.nodes)
    return not has_loop and context.model.parameters <= _MAX_PARAMETERS_WITHOUT_EXAMPLE


def _measure_constant_peaks(context: OnnxCheckContext) -> dict[ir.Value, float]:
    arrays = {}
    for node in context.nodes:
        arrays.update({value: _read_small_constant(value) for value in filter(None, node.inputs)})
    return _select_risky_peaks(arrays)


def _measure_activation_peaks(model: Model) -> dict[ir.Value, float]:
    """The risky peaks in one run of the main graph, up to the first op that fails."""
    peaks: dict[ir.Value, float] = {}
    with contextlib.suppress(GraphlabError):
        program = Program.from_model(model)
        values = ValueStore(program, resolve_feeds(model))
        peaks |= _select_risky_peaks({item: values.get(item) for item in model.graph.inputs})
        instructions = iterate_with_progress(program.compute_instructions, "Measuring ranges")
        for instruction in program.execute_instructions(values, instructions, free=True):
            peaks |= _select_risky_peaks({item: values[item] for item in instruction.outputs})
    return peaks


def _select_risky_peaks(arrays: Mapping[ir.Value, Any]) -> dict[ir.Value, float]:
    """The largest finite magnitude of each float32 array that comes near the end of float16."""
    peaks = {}
    for value, array in arrays.items():
        if not isinstance(array, np.ndarray) or array.dtype != np.float32 or not array.size:
            continue
        peak = max(array.max(), -array.min())
        if not np.isfinite(peak):
            peak = np.abs(array).max(initial=0, where=np.isfinite(array))
        if peak > _MIN_RISKY_PEAK:
            peaks[value] = float(peak)
    return peaks
