"""The check for ops that "simplify" removes."""

from collections import Counter

from graphlab.compatibility.checker import FindingsWithFixes
from graphlab.compatibility.findings import Finding
from graphlab.display import format_count
from graphlab.formats.onnx.checks.check_context import OnnxCheckContext, get_op_names
from graphlab.formats.onnx.checks.fixes import propose_simplify_fixes
from graphlab.model import Model

_MAX_LISTED_OP_TYPES = 4


def check_redundant_ops(context: OnnxCheckContext) -> FindingsWithFixes:
    """A finding for each form of "simplify". The driver keeps the first that does no harm."""
    for fix in propose_simplify_fixes(context):
        history = context.try_fix(fix)
        if history is None:
            return
        finding = _describe_removed_ops(history.model, context)
        if finding is None:
            return
        yield finding, [fix]


def _describe_removed_ops(simplified_model: Model, context: OnnxCheckContext) -> Finding | None:
    removed_nodes = [node for node in context.nodes if node.name not in simplified_model.nodes]
    if not removed_nodes:
        return None
    op_count = len(context.nodes)
    simplified_op_count = len(OnnxCheckContext(simplified_model, None).nodes)
    if simplified_op_count >= op_count:
        return None
    counts = Counter(node.op_type for node in removed_nodes).most_common(_MAX_LISTED_OP_TYPES)
    summary = ", ".join(f"{count:,} {op_type}" for op_type, count in counts)
    message = (
        f"The same results take {format_count(simplified_op_count, 'op')}, not {op_count:,}. "
        f"Among those that go: {summary}."
    )
    return Finding("redundant-ops", None, get_op_names(removed_nodes), message)
