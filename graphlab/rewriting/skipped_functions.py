"""Report the ops that rules did not visit because they are inside a model's own functions."""

from collections.abc import Sequence

from graphlab.errors import format_names
from graphlab.model import Model
from graphlab.model.graph import walk_nodes
from graphlab.rewriting.pass_types import Pass, Rule, get_qualified_op_type


def describe_skipped_functions(result: Model, passes: Sequence[Pass]) -> str | None:
    """A sentence about the functions of `result` with an op that a rule of `passes` may match."""
    rules = [item for item in passes if isinstance(item, Rule) and item.target_op_name is None]
    function_names = []
    for function in result.ir.functions.values():
        op_types = {get_qualified_op_type(node) for node in walk_nodes(function)}
        if any(rule.matches_op_type(op_type) for rule in rules for op_type in op_types):
            function_names.append(function.name)
    if not function_names:
        return None
    if any(rule.name == "inline_function" for rule in rules):
        remedy = 'It cannot be inlined: history.why_not("inline_function", op) gives the reason.'
    else:
        remedy = 'Apply "inline_function" and "remove_unused" first.'
    return f"Skipped the ops inside function {format_names(function_names)}. {remedy}"
