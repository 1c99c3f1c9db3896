"""The canonical functions that an expression may call, and their evaluation with NumPy."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphlab.execution.running import compute_outputs
from graphlab.model.types import is_float
from graphlab.root_causes.expressions import (
    Call,
    Constant,
    Expression,
    ReferenceOps,
    call,
    make_constant,
)

_GELU_CUBIC_FACTOR = 0.044715
_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


def _compute_erf(x: np.ndarray) -> np.ndarray:
    from scipy import special  # here, as most faults do not need it

    return special.erf(x.astype(np.float64))


def _compute_log_softmax(x: np.ndarray, axis: int) -> np.ndarray:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _compute_div(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Integers are truncated toward zero, as in C."""
    return a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b


_NUMPY_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    **{
        name: getattr(np, name)
        for name in """abs ceil cos equal exp floor fmod greater greater_equal less less_equal log
        logical_not maximum minimum mod pow reciprocal round sign sin sqrt tanh where""".split()
    },
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _compute_div,
    "neg": np.negative,
    "erf": _compute_erf,
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x, alpha: np.where(x > 0, x, alpha * x),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "selu": lambda x: _SELU_SCALE * np.where(x > 0, x, _SELU_ALPHA * np.expm1(x)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(0, x),
    "clip": lambda x, min, max: np.clip(x, min, max),
    "softmax": lambda x, axis: np.exp(_compute_log_softmax(x, axis)),
    "log_softmax": _compute_log_softmax,
    "reduce_mean": lambda x, axis: x.mean(axis, keepdims=True),
    "reduce_max": lambda x, axis: x.max(axis, keepdims=True),
    "cast": lambda x: x,
    "gather": np.take,
    "flip": np.flip,
    "unsqueeze": np.expand_dims,
    "transpose": lambda x, perm: x.transpose(perm),
    "full_like": lambda x, value: np.full_like(x, value),
    "trilu": lambda x, diagonal: np.triu(x, diagonal),
}


def _define_tanh_gelu(x: Expression) -> Expression:
    cubic = x + x * x * x * _GELU_CUBIC_FACTOR
    return x * (call("tanh", cubic * math.sqrt(2 / math.pi)) + 1) * 0.5


def _define_floor_divide(a: Expression, b: Expression) -> Expression:
    return call("floor", a / b) if is_float(a.dtype) else (a - call("mod", a, b)) / b


DEFINITIONS: dict[str, Callable[..., Expression]] = {
    "silu": lambda x: x * call("sigmoid", x),
    "gelu": lambda x: x * (call("erf", x / math.sqrt(2)) + 1) * 0.5,
    "tanh_gelu": _define_tanh_gelu,
    "mish": lambda x: x * call("tanh", call("softplus", x)),
    "hard_swish": lambda x: x * call("clip", x / 6 + 0.5, min=0.0, max=1.0),
    "trunc": lambda x: call("sign", x) * call("floor", call("abs", x)),
    "floor_divide": _define_floor_divide,
}
"""Functions in terms of others, for NumPy and for a dialect that has no op for them."""


def evaluate_expression(
    expression: Expression, read_leaf: Callable[[Expression], np.ndarray]
) -> np.ndarray:
    """Compute `expression`. `read_leaf` gives the data of each tensor in it."""

    @functools.cache  # a formula may use one part twice
    def evaluate(item: Expression) -> np.ndarray:
        if isinstance(item, Constant):
            return item.array
        if isinstance(item, ReferenceOps):
            names = (str(value.name) for value in item.model.graph.inputs)
            feeds = dict(zip(names, map(evaluate, item.operands), strict=True))
            (output,) = compute_outputs(item.model, feeds).values()
            return output
        if not isinstance(item, Call):
            return read_leaf(item)
        if item.function in DEFINITIONS:
            return evaluate(DEFINITIONS[item.function](*item.operands))
        function = _NUMPY_FUNCTIONS[item.function]
        result = function(*map(evaluate, item.operands), **item.settings)
        return np.asarray(result, item.dtype)

    try:
        return evaluate(expression)
    finally:
        evaluate.cache_clear()  # the closure is a cycle, which would keep the arrays


def apply_formula(formula: Callable[..., Expression], *arrays: np.ndarray) -> np.ndarray:
    """Compute `formula` of `arrays`."""
    return evaluate_expression(formula(*map(make_constant, arrays)), _reject_leaf)


def _reject_leaf(leaf: Any) -> np.ndarray:
    raise AssertionError(f"a formula of arrays refers to {leaf}")
