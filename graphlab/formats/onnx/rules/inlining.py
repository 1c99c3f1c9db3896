"""Rules that replace a call or an If by the ops of its function or subgraph."""

import onnx
import onnx_ir as ir

from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.formats.onnx.rules.weights import remove_unused_functions
from graphlab.model.graph import get_subgraphs, walk_nodes
from graphlab.rewriting.pass_types import MatchFailure, Pass, RuleResult, require, rule


@rule
def inline_function(call: ir.Node, context: OnnxContext) -> RuleResult:
    """A call of a model's own function is replaced by that function's ops.

    Other rules can then match them.
    """
    model = context.model.ir
    function = model.functions.get(call.op_identifier()) if model.functions else None
    if function is None:
        raise MatchFailure("it is not a call of a function")
    for node in walk_nodes(function):
        versions = _find_op_versions(node, function, model)
        require(len(versions) == 1, f"its {node.op_type} is of another opset")
    for domain, opset in function.opset_imports.items():
        model.opset_imports.setdefault(domain, opset)
    attributes = {**function.attributes, **call.attributes}
    return context.inline_graph(function.graph, call.inputs, f"{call.name}/", attributes)


def _find_op_versions(node: ir.Node, function: ir.Function, model: ir.Model) -> set[int]:
    """The versions of `node`'s definition that the opsets of `function` and `model` select."""
    versions = set()
    for opset_imports in (function.opset_imports, model.opset_imports):
        opset = opset_imports.get(node.domain)
        if opset is None:
            continue
        if onnx.defs.has(node.op_type, opset, node.domain):
            versions.add(onnx.defs.get_schema(node.op_type, opset, node.domain).since_version)
        else:
            versions.add(opset)
    return versions


@rule("If")
def inline_branch(node: ir.Node, context: OnnxContext) -> RuleResult:
    """If(true, a, b) = a. With a constant condition, only one branch is needed."""
    branch_name = "then_branch" if context.scalar(node.inputs[0]) else "else_branch"
    return context.inline_graph(get_subgraphs(node)[branch_name], inputs=[])


INLINE_FUNCTIONS: list[Pass] = [inline_function, remove_unused_functions]
"""Goes before a pass that must reach every op, since rules do not look inside functions."""
