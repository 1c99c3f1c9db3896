"""A plain Python callable as the reference."""

import numpy as np
import pytest

import graphlab as gl
from tests.support.builders import expect_graphlab_error, make_random_array, parse_model

WEIGHT = make_random_array(16, 16)
FEEDS = {"a": make_random_array(2, 16, seed=1), "b": make_random_array(2, 16, seed=2)}
MODEL = parse_model(
    "(float[N,16] a, float[N,16] b) => (float[N,16] y, float[N,16] z)"
    " { y = MatMul(a, w) z = Sub(a, b) }",
    w=WEIGHT,
)


def overwrite_arguments(a, b):
    y = a @ WEIGHT
    a -= b
    return y, a


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a @ WEIGHT, a - b),
        lambda b, a: {"z": a - b, "y": a @ WEIGHT},
        lambda first, second: [first @ WEIGHT, first - second],
        lambda feeds: (feeds["a"] @ WEIGHT, feeds["a"] - feeds["b"]),
        lambda **feeds: (feeds["a"] @ WEIGHT, feeds["a"] - feeds["b"]),
        lambda a, b: ((np.float64(a) @ WEIGHT).tolist(), a - b),
        overwrite_arguments,
    ],
)
def test_equal_function_matches(function):
    diff = gl.diff(MODEL, function, FEEDS)
    assert diff.status == "match", diff
    assert (diff.test_cases.status == "match").sum() > 3


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a @ WEIGHT * 1.001, a - b),
        lambda a, b: (a @ WEIGHT, b - a),
        lambda a, b: (a @ WEIGHT, a - b, a),
        lambda a, b: (a @ WEIGHT, np.minimum(a - b, 8)),  # differs only on large inputs
    ],
)
def test_different_function_is_a_mismatch(function):
    assert gl.diff(MODEL, function, FEEDS).status == "mismatch"


def test_uncompared_output_is_inconclusive():
    assert gl.diff(MODEL, lambda a, b: a @ WEIGHT).status == "inconclusive"


def test_float16_model_is_lossy():
    model = gl.rewrite(MODEL, "float16").model
    assert gl.diff(model, lambda a, b: (a @ WEIGHT, a - b), FEEDS).status == "lossy"
    assert gl.diff(model, lambda a, b: (a @ WEIGHT * 1.08, a - b), FEEDS).status == "mismatch"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, b: 1 / 0, "<lambda> fails on these inputs: ZeroDivisionError"),
        (lambda a, b: None, "returned None"),
        (lambda a, b: object(), "must be an array"),
    ],
)
def test_bad_function_is_reported(function, message):
    with expect_graphlab_error(message):
        gl.diff(MODEL, function, FEEDS)


def test_function_cannot_be_the_model():
    with expect_graphlab_error("only be the reference"):
        gl.diff(np.tanh, MODEL)


def test_function_gets_tensors_if_it_needs_them():
    torch = pytest.importorskip("torch")
    module = torch.nn.Linear(4, 3).eval()
    x = torch.randn(2, 4)
    assert gl.diff(module, lambda x: x @ module.weight.T + module.bias, x).status == "match"
    assert gl.diff(module, module.forward, x.numpy()).status == "match"
    assert gl.diff(module, lambda x: x @ module.weight.T, x).status == "mismatch"
