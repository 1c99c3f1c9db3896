"""Formulas: sizes that ncnn computes at run time, and the interval of values that each can take."""

import itertools
import math

from graphlab.formats.ncnn.shapes.size_expressions import SIZE_FUNCTIONS
from graphlab.formats.onnx.shape_inference.value_info import SLICE_END_SENTINEL

type Formula = int | float | str | tuple[Formula, ...]
"""A number, the symbol of a dynamic size, or a call such as `("*", "w", 2)`."""

_MONOTONIC_FUNCTIONS = SIZE_FUNCTIONS.keys() - {"sqrt", "pow"}
"""The functions that reach their extremes where each argument is at one of its bounds."""


def get_lower_bound(formula: Formula) -> float:
    return _compute_bounds(formula)[0]


def get_upper_bound(formula: Formula) -> float:
    return _compute_bounds(formula)[1]


def _compute_bounds(formula: Formula) -> tuple[float, float]:
    """An interval that contains the value of `formula`."""
    if isinstance(formula, str):
        return 1, SLICE_END_SENTINEL  # a blob cannot be empty
    if not isinstance(formula, tuple):
        return formula, formula

    function_name = str(formula[0])
    intervals = [_compute_bounds(argument) for argument in formula[1:]]
    is_finite = all(map(math.isfinite, itertools.chain(*intervals)))
    if function_name not in _MONOTONIC_FUNCTIONS or not is_finite:
        return -math.inf, math.inf
    if function_name in ("/", "//"):
        min_divisor, max_divisor = intervals[1]
        if min_divisor <= 0 <= max_divisor:
            return -math.inf, math.inf
    function = SIZE_FUNCTIONS[function_name]
    corner_values = [function(*corner) for corner in itertools.product(*intervals)]
    return min(corner_values), max(corner_values)
