"""The functions that an op is commonly mistaken for, and a test for which one gave a tensor."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from graphlab.comparison import metrics
from graphlab.model.types import is_float
from graphlab.root_causes.expressions import Expression, call
from graphlab.root_causes.primitives import apply_formula

_SAMPLED_ELEMENT_COUNT = 1500
"""Enough to tell the functions apart."""
_QUICK_GELU_FACTOR = 1.702


class Function(NamedTuple):
    title: str
    name: str
    """The canonical function of the op that computes it, or of the most distinctive one."""
    formula: Callable[..., Expression]
    axis: int = -1
    """The axis along which an element of the result depends on other elements."""
    free_parameter_count: int = 0


def _define_primitive(title: str, name: str, **settings: float) -> Function:
    return Function(title, name, lambda *operands: call(name, *operands, **settings))


def _define_clip(low: float, high: float) -> Function:
    title = "ReLU6" if (low, high) == (0, 6) else f"clipping to [{low:.6g}, {high:.6g}]"
    return _define_primitive(title, "clip", min=low, max=high)


def _define_leaky_relu(slope: float) -> Function:
    return _define_primitive(f"leaky ReLU with slope {slope:.6g}", "leaky_relu", alpha=slope)


def _define_hard_sigmoid(title: str, slope: float) -> Function:
    return Function(
        title, "hard_sigmoid", lambda x: call("clip", x * slope + 0.5, min=0.0, max=1.0)
    )


def _define_softmax(name: str, axis: int) -> Function:
    title = name.replace("_", "-") + ("" if axis == -1 else f" over axis {axis}")
    return _define_primitive(title, name, axis=axis)._replace(axis=axis)


def _define_l2_normalization(width: int) -> Function:
    def normalize(x: Expression) -> Expression:
        return x / call("sqrt", call("reduce_mean", x * x, axis=-1) * width)

    return Function("the division by the L2 norm", "vector_norm", normalize)


def _define_rotation(title: str, sources: np.ndarray, signs: np.ndarray) -> Function:
    return Function(f"the rotation of {title}", "concat", lambda x: x.gather(sources, -1) * signs)


IDENTITY = Function("the identity", "identity", lambda x: x)
_UNARY_FUNCTIONS = (
    _define_primitive("ReLU", "relu"),
    _define_clip(0.0, 6.0),
    _define_clip(-1.0, 1.0),
    *map(_define_leaky_relu, (0.01, 0.1, 0.2)),
    _define_primitive("GELU", "gelu"),
    _define_primitive("GELU's tanh approximation", "tanh_gelu")._replace(name="gelu"),
    Function(
        "GELU's sigmoid approximation",
        "sigmoid",
        lambda x: x * call("sigmoid", x * _QUICK_GELU_FACTOR),
    ),
    _define_primitive("SiLU", "silu"),
    _define_primitive("hard swish", "hard_swish"),
    _define_hard_sigmoid("hard sigmoid", 1 / 6),
    _define_hard_sigmoid("hard sigmoid with slope 0.2", 0.2),
    _define_primitive("ELU", "elu"),
    _define_primitive("SELU", "selu"),
    _define_primitive("Mish", "mish"),
    *(
        _define_primitive(name, name)
        for name in """sigmoid tanh softplus erf exp log sqrt sin cos sign floor ceil round
        trunc""".split()
    ),
    _define_primitive("the absolute value", "abs"),
    _define_primitive("the negation", "neg"),
    _define_primitive("the reciprocal", "reciprocal"),
    Function("the reciprocal square root", "rsqrt", lambda x: call("div", 1.0, call("sqrt", x))),
    Function("the square", "square", lambda x: x * x),
    Function("rounding half up", "floor", lambda x: call("floor", x + 0.5)),
)
_CENTERING = Function(
    "the subtraction of the mean", "reduce_mean", lambda x: x - call("reduce_mean", x, axis=-1)
)
_LOGICAL_NOT = _define_primitive("the logical negation", "logical_not")
_ARITHMETIC_FUNCTIONS = (
    _define_primitive("a + b", "add"),
    _define_primitive("a - b", "sub"),
    Function("b - a", "sub", lambda a, b: b - a),
    _define_primitive("a * b", "mul"),
    _define_primitive("max(a, b)", "maximum"),
    _define_primitive("min(a, b)", "minimum"),
    _define_primitive("a / b rounded down (floor division)", "floor_divide"),
    _define_primitive("a remainder with the sign of the dividend (fmod)", "fmod"),
)
_FLOAT_FUNCTIONS = (
    _define_primitive("a / b", "div"),
    Function("b / a", "div", lambda a, b: b / a),
    Function("a / b truncated toward zero", "div", lambda a, b: call("trunc", a / b)),
    Function(
        "a remainder with the sign of the divisor",
        "mod",
        lambda a, b: a - b * call("floor_divide", a, b),
    ),
    Function("the mean of a and b", "add", lambda a, b: (a + b) * 0.5),
)
_INTEGER_FUNCTIONS = (
    _define_primitive("a / b truncated toward zero", "div"),
    Function("a / b rounded up", "div", lambda a, b: call("floor_divide", a + b - 1, b)),
    _define_primitive("a remainder with the sign of the divisor", "mod"),
)
_COMPARISONS = (
    _define_primitive("a < b", "less"),
    _define_primitive("a <= b", "less_equal"),
    _define_primitive("a > b", "greater"),
    _define_primitive("a >= b", "greater_equal"),
    _define_primitive("a == b", "equal"),
    Function("a != b", "not_equal", lambda a, b: call("logical_not", call("equal", a, b))),
)


def list_unary_functions(x: np.ndarray, y: np.ndarray | None = None) -> list[Function]:
    """Return the functions of `x`. Given their result `y`, some have parameters fitted to it."""
    if x.dtype == bool:
        return [IDENTITY, _LOGICAL_NOT]
    if not is_float(x.dtype):
        return [IDENTITY]
    functions = [IDENTITY, *_UNARY_FUNCTIONS]
    if not x.ndim:
        return functions
    width = x.shape[-1]
    functions += [_CENTERING, _define_l2_normalization(width)]
    for axis in (-1, *range(x.ndim - 1)):
        functions += [_define_softmax(name, axis) for name in ("softmax", "log_softmax")]
    if width % 2 == 0:
        indices = np.arange(width)
        half_signs = np.where(indices < width // 2, -1, 1)
        functions.append(_define_rotation("halves", np.roll(indices, width // 2), half_signs))
        pair_signs = np.where(indices % 2, 1, -1)
        functions.append(_define_rotation("interleaved pairs", indices ^ 1, pair_signs))
    if y is not None and y.shape == x.shape and is_float(y.dtype):
        functions += _fit_functions(x, y)
    return functions


def _fit_functions(x: np.ndarray, y: np.ndarray) -> Iterator[Function]:
    """A bound that no element of `x` exceeds would fit any data, so it is left open."""
    lowest_index = x.argmin()
    lowest = x.flat[lowest_index]
    low = float(y.min()) if y.min() > lowest else -math.inf
    high = float(y.max()) if y.max() < x.max() else math.inf
    if low < high:  # a constant result shows no function of `x`
        yield _define_clip(low, high)._replace(free_parameter_count=2)
    if lowest < 0:
        slope = float(f"{y.flat[lowest_index] / lowest:.6g}")
        yield _define_leaky_relu(slope)._replace(free_parameter_count=1)


def list_binary_functions(dtype: np.dtype, result_dtype: np.dtype) -> Sequence[Function]:
    """Return the functions of two operands of `dtype`."""
    if result_dtype.kind == "b":
        return _COMPARISONS
    return _ARITHMETIC_FUNCTIONS + (_FLOAT_FUNCTIONS if is_float(dtype) else _INTEGER_FUNCTIONS)


def identify_functions(
    functions: Iterable[Function],
    operands: Sequence[np.ndarray],
    result: np.ndarray,
    max_error: float,
) -> list[Function]:
    """Return those of `functions` that map `operands` to `result` on a sample, the best first."""
    try:
        arrays = [*(np.broadcast_to(operand, result.shape) for operand in operands), result]
    except ValueError:  # no such function changes the shape
        return []
    sample_arrays = functools.cache(lambda axis: [sample_lines(item, axis) for item in arrays])
    errors = {}
    for function in functions:
        *samples, expected = sample_arrays(function.axis)
        error = metrics.measure_errors(apply_formula(function.formula, *samples), expected).rel_l2
        if error <= max_error:
            errors[function] = error
    return sorted(errors, key=lambda function: errors[function] > max_error / 10)


def sample_lines(array: np.ndarray, axis: int) -> np.ndarray:
    """Return evenly spaced lines along `axis`, which keeps its position in the shape."""
    if array.size <= _SAMPLED_ELEMENT_COUNT or array.ndim < 2:
        return array
    lines = np.moveaxis(array, axis, -1)
    line_length = lines.shape[-1]
    line_count = max(_SAMPLED_ELEMENT_COUNT // line_length, 2)
    indices = np.linspace(0, array.size // line_length - 1, line_count).astype(int)
    sample = lines[np.unravel_index(indices, lines.shape[:-1])]
    unit_axes = (1,) * (array.ndim - 2)
    return np.moveaxis(sample.reshape(*unit_axes, line_count, line_length), -1, axis)
