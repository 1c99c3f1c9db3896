"""The text of a cause. It is a template string, in which `!r` marks each name of an op or tensor.

Two faults are the same mistake if their statements differ only in those names.
"""

from collections.abc import Iterable, Sequence
from string.templatelib import Template
from typing import Any

import numpy as np
import onnx_ir as ir

type Statement = Template | str

MAX_QUOTED_ELEMENTS = 8
"""A constant of at most this size, such as a shape, is quoted in a statement."""


def render_statement(statement: Statement, *, includes_names: bool = True) -> str:
    """Return the text of `statement`, and of the statements that it interpolates."""
    if isinstance(statement, str):
        return statement
    parts = []
    for item in statement:
        if isinstance(item, str):
            parts.append(item)
        elif item.conversion == "r":
            parts.append(repr(item.value) if includes_names else "…")
        elif isinstance(item.value, Template):
            parts.append(render_statement(item.value, includes_names=includes_names))
        else:
            parts.append(format(item.value, item.format_spec))
    return "".join(parts)


def format_value(value: Any) -> str:
    """Format an attribute or a small constant, with six digits for each float."""
    if value is None:
        return "the default"
    if isinstance(value, np.ndarray):
        value = value.item() if value.size == 1 else value.ravel().tolist()
    if isinstance(value, list):
        if len(value) > MAX_QUOTED_ELEMENTS:
            return f"{format_value(value[:MAX_QUOTED_ELEMENTS]).removesuffix(']')}, …]"
        return f"[{', '.join(map(format_value, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def join_statements(statements: Sequence[Statement], separator: str) -> Statement:
    joined = statements[0]
    for statement in statements[1:]:
        joined = t"{joined}{separator}{statement}"
    return joined


def list_op_types(nodes: Iterable[ir.Node]) -> str:
    """Return text such as "Sub and Div"."""
    *op_types, last_op_type = dict.fromkeys(node.op_type for node in nodes)
    return f"{', '.join(op_types)} and {last_op_type}" if op_types else last_op_type
