"""The stepper: seeking, overrides, breakpoints and its memory budget."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies

import graphlab as gl
from tests.support.builders import (
    assert_outputs_close,
    expect_graphlab_error,
    make_dense_model,
    make_random_array,
    parse_model,
)

X = make_random_array(2, 64)


def test_stepping_forward_back_and_to_an_op():
    stepper = gl.step(make_dense_model(), X)
    assert (stepper.position, stepper.op, stepper.next_op) == (0, None, "a_op")
    assert (stepper.step().step()["b"] == np.maximum(stepper["a"], 0)).all()
    with expect_graphlab_error(r"not computed yet. Call run_to\('b_op'\)"):
        stepper.back()["b"]
    assert (stepper.run_to("d_op").position, stepper.run_to("b_op").position) == (4, 2)
    assert_outputs_close(stepper.finish().step().outputs, gl.run(make_dense_model(), X))
    assert stepper.done
    assert stepper.back(99).position == 0
    with expect_graphlab_error("Did you mean 'w1'"):
        stepper["w11"]


def test_an_override_applies_downstream_until_it_is_unset():
    stepper = gl.step(make_dense_model(), X).finish()
    before = stepper["y"]
    assert stepper.set("b", 0).next_op == "c_op"
    assert not stepper.finish()["y"].any()
    assert not stepper.seek_position(0).finish()["y"].any()
    assert (stepper.unset("b").finish()["y"] == before).all()
    with expect_graphlab_error("must have shape"):
        stepper.set("b", make_random_array(3))


def test_overrides_and_edits_modify_neither_model_nor_inputs():
    model = gl.load(make_dense_model())
    x = X.copy()
    expected = gl.run(model, x)
    stepper = gl.step(model, x)
    x[:] = 0
    stepper.step()["a"][:] = 0
    assert_outputs_close(stepper.finish().outputs, expected)
    assert np.allclose(
        stepper.set("w3", 2.0 * stepper["w3"].astype(float)).finish()["y"], 2 * expected["y"]
    )
    assert_outputs_close(gl.run(model, X), expected)


@pytest.mark.parametrize(
    ("condition", "stops"),
    [
        ({"op": "c_op"}, ["c_op"]),
        ({"op_type": "Neg"}, ["b_op", "y_op"]),
        ({"nan": True}, ["c_op"]),
        ({"when": lambda op, outputs: any((x < -1).any() for x in outputs.values())}, ["b_op"]),
    ],
)
def test_breakpoints_stop_at_matching_ops(condition, stops):
    model = parse_model(
        "(float[1] x) => (y) { a = Abs(x)  b = Neg(a)  c = Sqrt(b)  d = Relu(c)  y = Neg(d) }"
    )
    stepper = gl.step(model, [4.0]).break_on(**condition)
    actual_stops = []
    while not stepper.done:
        if stepper.finish().stopped_by:
            actual_stops.append(stepper.op)
    assert actual_stops == stops


def test_tensors_before_a_failed_op_are_readable():
    stepper = gl.step(
        parse_model("(float[n] x) => (y) { a = Abs(x)  y = Add(a, w) }", w=make_random_array(3)),
        [1.0, -2.0],
    )
    with expect_graphlab_error(r"op 'y_op' \(Add\) failed on a: float32\[2\]; w: float32\[3\]"):
        stepper.finish()
    assert (stepper.next_op, stepper["a"].tolist()) == ("y_op", [1, 2])


def make_skip_chain():
    """Return 40 ops that read a random tensor, with a skip connection at every fifth."""
    statements = ["noise = RandomNormalLike(t0)"]
    for index in range(40):
        if index % 5 == 4:
            statements.append(f"t{index + 1} = Add(t{index}, t{index - 4})")
        else:
            statements.append(f"t{index + 1} = Sub(noise, t{index})")
    return parse_model(f"(float[256] t0) => (t40) {{ {' '.join(statements)} }}")


CHAIN = gl.load(make_skip_chain())


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    strategies.lists(
        strategies.tuples(strategies.integers(1, 41), strategies.integers(0, 40)), max_size=12
    )
)
def test_history_stays_within_its_budget_and_gives_the_same_values(reads):
    bounded = gl.step(CHAIN, budget=8 * 1024)
    unbounded = gl.step(CHAIN).finish()
    for position, tensor in reads:
        name = f"t{tensor % position}"
        assert (bounded.seek_position(position)[name] == unbounded[name]).all()
        assert bounded.history_bytes <= 8 * 1024 < unbounded.history_bytes
