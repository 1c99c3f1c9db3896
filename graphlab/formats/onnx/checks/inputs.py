"""Checks for inputs that are constants in practice."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.compatibility.checker import FindingsWithFixes
from graphlab.compatibility.findings import FailureStage, Finding, Fix
from graphlab.display import format_count
from graphlab.errors import GraphlabError, format_names
from graphlab.execution.input_uses import find_thresholds
from graphlab.execution.loading import resolve_feeds
from graphlab.formats.onnx.checks import fixes
from graphlab.formats.onnx.checks.check_context import OnnxCheckContext, format_nodes, get_op_names
from graphlab.formats.onnx.rules.interface import pin_inputs
from graphlab.model import TensorType
from graphlab.model.graph import find_ancestors, get_input_values

_MAX_LISTED_WEIGHTS = 3


def check_overridable_weights(context: OnnxCheckContext) -> FindingsWithFixes:
    model = context.model
    fed_names = model.example_inputs or {}
    weights = [
        value
        for value in model.graph.inputs
        if value.is_initializer() and value.name not in fed_names
    ]
    if not weights:
        return
    consumers: list[ir.Node] = []
    for weight in weights:
        consumers += weight.consumers()
    names = format_names([weight.name for weight in weights], _MAX_LISTED_WEIGHTS)
    message = (
        f"The inputs include {format_count(len(weights), 'weight')}: {names}. A caller could "
        "replace those, so they are not constants, and nothing may fold or pack them."
    )
    # Only a lowering needs constant weights. The driver makes this advice if it accepts the ops.
    stage: FailureStage | None = None if context.unsupported_reasons is None else "compile"
    finding = Finding("weights-as-inputs", stage, get_op_names(dict.fromkeys(consumers)), message)
    yield finding, [context.create_fix("freeze_initializers", "freeze_initializers")]


def check_branch_inputs(context: OnnxCheckContext) -> FindingsWithFixes:
    if context.targets_installed_runtime:
        return
    inputs_by_node = find_selecting_inputs(context)
    if not inputs_by_node:
        return
    nodes = list(inputs_by_node)
    names = format_names(value.name for value in _list_inputs(inputs_by_node))
    message = (
        f"Input {names} alone selects the path at {format_nodes(nodes)}. With one value for it, "
        "the other paths go. Load the model with the value that you deploy."
    )
    is_supported = all(map(context.is_op_type_supported, nodes))
    stage = None if is_supported else context.get_failure_stage("parse")
    finding = Finding("branch-input", stage, get_op_names(nodes), message)
    yield finding, propose_pinning_fixes(context)


def find_selecting_inputs(context: OnnxCheckContext) -> dict[ir.Node, list[ir.Value]]:
    """For each If or Loop that only scalar integer or boolean inputs control, those inputs."""
    inputs_by_node = {}
    for node in context.nodes:
        if node.domain or node.op_type not in ("If", "Loop"):
            continue
        if node.op_type == "Loop" and context.model.example_inputs is None:
            continue  # no trip count is a sensible default
        controls = [value for value in node.inputs[:2] if value is not None]
        sources = _find_sources(controls, context)
        if sources and all(_is_scalar_input(value, context) for value in sources):
            inputs_by_node[node] = sources
    return inputs_by_node


def propose_pinning_fixes(context: OnnxCheckContext) -> Iterator[Fix]:
    """Pin the selecting inputs to the example's values, and remove the control flow."""
    inputs_by_node = find_selecting_inputs(context)
    try:
        values = {
            str(item.name): _choose_value(item, context) for item in _list_inputs(inputs_by_node)
        }
    except GraphlabError:  # no inputs can be generated
        return
    if not values:
        return
    passes = ["simplify"]
    if any(node.op_type == "Loop" for node in inputs_by_node):
        passes = ["unroll_loop", "simplify"]
    label = ", ".join([f"pin_inputs({values})", *passes])
    pinning_fix = context.create_fix(label, pin_inputs(values), *passes, is_optional=True)
    yield pinning_fix
    # A branch may hold control flow of its own, which depends on the sizes.
    for shape_fix in fixes.propose_shape_fixes(context):
        label = f"{pinning_fix}, {shape_fix}"
        yield context.create_fix(label, pinning_fix.passes, shape_fix.passes, is_optional=True)


def _list_inputs(inputs_by_node: dict[ir.Node, list[ir.Value]]) -> list[ir.Value]:
    values: list[ir.Value] = []
    for inputs in inputs_by_node.values():
        values += inputs
    return list(dict.fromkeys(values))


def _find_sources(values: list[ir.Value], context: OnnxCheckContext) -> list[ir.Value]:
    """The graph inputs from which `values` are computed, sorted by name."""
    read_values = set(values)
    for node in find_ancestors(values, context.is_compile_time_constant):
        if not all(map(context.is_compile_time_constant, node.outputs)):
            read_values.update(get_input_values(node))
    sources = [value for value in read_values if value.is_graph_input()]
    return sorted(sources, key=lambda value: str(value.name))


def _is_scalar_input(value: ir.Value, context: OnnxCheckContext) -> bool:
    if value.graph is not context.model.graph or not isinstance(value.type, ir.TensorType):
        return False
    is_discrete = value.type.dtype.numpy().kind in "biu"
    return is_discrete and TensorType.from_value(value).size == 1 and not value.is_initializer()


def _choose_value(value: ir.Value, context: OnnxCheckContext) -> Any:
    """The example's value, or else a constant that the graph compares it with, as Python data."""
    model = context.model
    data = resolve_feeds(model)[str(value.name)]
    if model.example_inputs is None and (thresholds := find_thresholds(model.dialect, value)):
        data = np.full_like(data, thresholds[0])
    return data.tolist()
