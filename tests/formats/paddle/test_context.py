"""Edits of Paddle graphs, against eager Paddle on an expression with the same edit."""

import numpy as np
import pytest

import graphlab as gl
from graphlab import passes
from tests.support.builders import expect_graphlab_error, make_random_array
from tests.support.paddle_programs import evaluate_eagerly, needs_paddle, save_expressions

pytestmark = needs_paddle

TEMPLATE = "F.leaky_relu(F.conv2d(x, k(6, 4, 3, 3), stride={stride}), {slope}){last_op}"
DEFAULTS = {"stride": 2, "slope": 0.5, "last_op": ".tanh()"}
INPUT = make_random_array(2, 4, 9, 9)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = save_expressions([TEMPLATE.format(**DEFAULTS)], tmp_path_factory.mktemp("paddle"))
    return gl.load(directory, INPUT)


def find_op(model, op_type):
    (name,) = model.ops.index[model.ops["op"] == op_type]
    return name


def assert_matches_eager_paddle(edited, settings):
    ((_, expected),) = evaluate_eagerly([TEMPLATE.format(**DEFAULTS | settings)], INPUT)
    for subject in (edited, edited.on("paddle"), gl.convert(edited, "onnx").model):
        (actual,) = gl.run(subject, INPUT).values()
        np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("op_type", "name", "value", "settings"),
    [
        ("conv2d", "strides", [1, 1], {"stride": 1}),
        ("leaky_relu", "negative_slope", 2, {"slope": 2.0}),
    ],
)
def test_an_attribute_is_set_for_every_runtime(model, op_type, name, value, settings):
    edited = gl.rewrite(model, passes.set_attribute(find_op(model, op_type), name, value)).model
    assert_matches_eager_paddle(edited, settings)


@pytest.mark.parametrize(
    ("op_type", "settings"), [("leaky_relu", {"slope": 1.0}), ("tanh", {"last_op": ""})]
)
def test_an_op_is_bypassed_for_every_runtime(model, op_type, settings):
    edited = gl.rewrite(model, passes.bypass(find_op(model, op_type))).model
    assert_matches_eager_paddle(edited, settings)


def test_a_float_is_rejected_for_an_integer_attribute(model):
    with expect_graphlab_error("it takes int, not 1.5"):
        gl.rewrite(model, passes.set_attribute(find_op(model, "conv2d"), "groups", 1.5))
