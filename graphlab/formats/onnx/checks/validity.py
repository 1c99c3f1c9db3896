"""The check for graphs that no runtime can accept."""

from collections import defaultdict
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from graphlab.compatibility.checker import FindingsWithFixes
from graphlab.compatibility.findings import Finding, Fix
from graphlab.formats.onnx.checks.check_context import OnnxCheckContext, format_nodes
from graphlab.formats.onnx.checks.fixes import create_named_fix
from graphlab.formats.onnx.checks.runtime_support import find_runtime_error
from graphlab.model.graph import get_input_values

_REMEDY = "Export the model again."


def check_file(context: OnnxCheckContext) -> FindingsWithFixes:
    model = context.model
    for message, op_name in model.validation_errors:
        op_names = [op_name] if op_name in model.nodes else []
        yield Finding("invalid", "parse", op_names, f"{message} {_REMEDY}"), []


def check_ops(context: OnnxCheckContext) -> FindingsWithFixes:
    model = context.model
    nodes_by_error = defaultdict(list)
    for node in context.nodes:
        for error in _find_node_errors(node, context):
            nodes_by_error[error].append(node)
    for error, nodes in nodes_by_error.items():
        message = f"{format_nodes(nodes)} cannot be right: {error.rstrip('.')}. {_REMEDY}"
        finding = context.report_nodes(nodes, "invalid", "parse", message, subject=error)
        yield finding, _propose_fixes(nodes[0], context)
    for value in model.graph.outputs:
        if not _is_defined(value):
            message = f"Nothing produces output {value.name!r}. {_REMEDY}"
            yield Finding("invalid", "parse", [], message), []


def _propose_fixes(node: ir.Node, context: OnnxCheckContext) -> Iterator[Fix]:
    """Two mistakes of exporters can be undone without guessing."""
    if node.op_type == "Erfc":
        yield create_named_fix(context, "expand_erfc")
    if any(context.rule_context.is_produced_by(value, "Cast") for value in node.inputs):
        yield create_named_fix(context, "retarget_casts")


def _find_node_errors(node: ir.Node, context: OnnxCheckContext) -> Iterator[str]:
    for value in get_input_values(node):
        if not _is_defined(value):
            yield f"it reads {value.name!r}, which nothing produces"
    opset = context.model.ir.opset_imports.get(node.domain)
    is_in_main_graph = node.graph is context.model.graph
    if opset is None and is_in_main_graph:
        yield f"the model names no opset for domain {node.domain!r}"
    elif not node.domain and opset and not onnx.defs.has(node.op_type, opset, ""):
        # ONNX Runtime has a few ops of its own in the default domain.
        if not context.targets_installed_runtime or find_runtime_error(node, context):
            yield f"opset {opset} has no {node.op_type}"
    elif is_in_main_graph:  # a conflict in a branch that is never taken does no harm
        conflict = context.rule_context.shape_analysis.find_shape_conflict(node)
        if conflict:
            yield conflict


def _is_defined(value: ir.Value) -> bool:
    return value.producer() is not None or value.is_graph_input() or value.is_initializer()
