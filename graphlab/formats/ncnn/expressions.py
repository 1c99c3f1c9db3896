"""Parse ncnn's size expressions, such as `*(0w,2),1h`, and pnnx's, such as `add(mul(@0,2),1)`."""

import functools
import re
from typing import NamedTuple

MAX_DEPTH = 100
"""Evaluation is recursive, so this keeps it within Python's recursion limit."""
LIST_FUNCTION = "list"

_TOKEN_AND_DELIMITER = re.compile(r"([^(),]*)([(),]|$)")
_MAX_QUOTED_LENGTH = 60


class CallExpression(NamedTuple):
    function: str
    arguments: list[CallExpression | str]


@functools.lru_cache(maxsize=1024)
def parse_expressions(text: str) -> list[CallExpression | str]:
    """The items between the outermost commas. Square brackets parse as a call of `list`."""
    normalized_text = text.replace("[", f"{LIST_FUNCTION}(").replace("]", ")")
    call_stack = [CallExpression(LIST_FUNCTION, [])]
    for padded_token, delimiter in _TOKEN_AND_DELIMITER.findall(normalized_text):
        token = padded_token.strip()
        if delimiter == "(":
            call = CallExpression(token, [])
            call_stack[-1].arguments.append(call)
            call_stack.append(call)
        elif token:
            call_stack[-1].arguments.append(token)
        if delimiter == ")":
            call_stack.pop()
        if not 0 < len(call_stack) <= MAX_DEPTH:
            break
    if len(call_stack) != 1:
        excerpt = text[:_MAX_QUOTED_LENGTH]
        raise ValueError(f"the brackets of {excerpt!r} do not match, or are over {MAX_DEPTH} deep")
    return call_stack[0].arguments
