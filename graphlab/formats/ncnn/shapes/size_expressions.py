"""Evaluate the expressions that Reshape, Crop and Interp accept in place of sizes."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from graphlab.formats.ncnn.expressions import CallExpression, parse_expressions
from graphlab.formats.ncnn.shapes.blob_shape import (
    UNKNOWN_SIZE,
    BlobShape,
    ShapeMismatchError,
    get_sizes_by_axis_name,
)


def _compute_sign(scalar: float) -> int:
    if scalar == 0:
        return 0
    return 1 if scalar > 0 else -1


SIZE_FUNCTIONS: dict[str, Callable[..., float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "max": max,
    "min": min,
    "neg": operator.neg,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "sqrt": math.sqrt,
    "pow": math.pow,
    "sign": _compute_sign,
}


def evaluate_size_expressions(text: str, input_shapes: Sequence[BlobShape]) -> list[Any]:
    """Each comma-separated expression in `text` as an integer, or as `UNKNOWN_SIZE`."""
    try:
        expressions = parse_expressions(str(text))
    except ValueError as error:  # no shape of the inputs would help, so the message must say why
        raise ShapeMismatchError(str(error)) from None
    sizes = []
    for expression in expressions:
        result = _evaluate_expression(expression, input_shapes)
        sizes.append(result if math.isnan(result) else int(result))
    return sizes


def _evaluate_expression(
    expression: CallExpression | str, input_shapes: Sequence[BlobShape]
) -> float:
    """A token is a number or a reference to a size: `1h` is the height of input 1."""
    if isinstance(expression, CallExpression):
        arguments = [_evaluate_expression(item, input_shapes) for item in expression.arguments]
        if expression.function not in SIZE_FUNCTIONS or any(map(math.isnan, arguments)):
            return UNKNOWN_SIZE
        return SIZE_FUNCTIONS[expression.function](*arguments)
    axis_name = expression[-1]
    if axis_name in "ncdhw":
        shape = input_shapes[int(expression[:-1])]
        return get_sizes_by_axis_name(shape).get(axis_name, 1)
    return float(expression)
