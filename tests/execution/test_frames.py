"""Stepping and profiling inside If, Loop, Scan and functions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import graphlab as gl
from graphlab.execution.running import compute_outputs
from graphlab.execution.unrolling import unroll_run
from tests.support import control_flow_models as models
from tests.support.builders import (
    assert_outputs_close,
    expect_graphlab_error,
    make_random_array,
    run_onnxruntime,
)
from tests.support.control_flow_models import build_model, get_weights
from tests.support.paddle_programs import needs_paddle, run_network, save_network

X = np.abs(make_random_array(2, 6))
SEQUENCE_LOOP = """(float[2, 6] x) => (float[n, 6] y) {
    empty = SequenceEmpty()
    items = Loop(count, , empty) <body = b (int64 i, bool go, seq(float[2, 6]) before)
        => (bool on, seq(float[2, 6]) after) {
        on = Identity(go)  item = Sin(x)  after = SequenceInsert(before, item) }>
    y = ConcatFromSequence<axis = 0>(items) }"""
CASES = {
    "then": (models.BRANCH, {"x": X}),
    "else": (models.BRANCH, {"x": -X}),
    "loop": (models.RECURRENCE, {"x": X}),
    "nested": (models.NESTED, {"x": X}),
    "scan": (models.SCAN, {"x": X[0], "items": make_random_array(6, 4)}),
    "functions": (models.FUNCTIONS, {"x": X}),
    "sequence": (SEQUENCE_LOOP, {"x": X}),
}


def compute_states(proto, start=X, count=4):
    """The states of `RECURRENCE` after each iteration, by NumPy."""
    states = [start]
    for _ in range(count):
        states.append(np.tanh(states[-1] @ get_weights(proto)["w1"] + X))
    return states[1:]


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("max_loop_ops", [1, 2000])
def test_an_unrolled_run_gives_the_outputs_of_onnxruntime(case, max_loop_ops):
    text, feeds = CASES[case]
    proto = build_model(text)
    run = unroll_run(gl.load(proto), feeds, max_loop_ops)
    assert run.calls
    assert max_loop_ops == 1 or not any(call.is_truncated for call in run.calls)
    expected = run_onnxruntime(proto, feeds)
    for name, array in compute_outputs(run.model, feeds).items():
        assert_close(array, expected[name])


@pytest.mark.parametrize("case", CASES)
def test_stepping_into_every_op_gives_the_outputs_of_onnxruntime(case):
    text, feeds = CASES[case]
    proto = build_model(text)
    stepper = gl.step(proto, feeds)
    depth = 0
    while not stepper.done:
        depth = max(depth, len(stepper.step_into().call_stack))
    assert depth >= 1
    for name, array in run_onnxruntime(proto, feeds).items():
        assert_close(stepper.outputs[name], array)


@pytest.mark.parametrize("budget", [0, 2**20])
def test_tensors_are_read_at_any_iteration(budget):
    proto = build_model(models.RECURRENCE)
    states = compute_states(proto)
    stepper = gl.step(proto, X, budget=budget).run_to("next_op", iteration=2)
    assert (stepper.call_stack, stepper.iteration, stepper.op) == (["last_op"], (2,), "next_op")
    assert_close(stepper["next"], states[2])
    assert_close(stepper["state"], states[1])
    assert_close(stepper["next", 0], states[0])
    assert ("next", 3) not in stepper
    assert "row" not in stepper
    stepper.finish()
    assert_close(stepper["next"], states[3])
    assert_close(stepper.read_tensor("next_op", iteration=1), states[1])
    assert stepper.run_to("mixed_op", 0).iteration == (0,)


def test_moves_cross_the_frames_of_a_loop():
    stepper = gl.step(build_model(models.RECURRENCE), X).step_into()
    assert (stepper.op, stepper.next_op, stepper.position) == (None, "on_op", 0)
    assert (stepper.step(6).op, stepper.iteration) == ("on_op", (1,))
    assert (stepper.back(2).op, stepper.iteration) == ("next_op", (0,))
    assert "inside last_op, iteration 0" in repr(stepper)
    assert (stepper.step_out().op, stepper.call_stack) == ("last_op", [])
    assert stepper.back().step_into().back().call_stack == []


def test_breakpoints_stop_in_nested_bodies():
    stepper = gl.step(build_model(models.NESTED), X).break_on(op_type="Tanh")
    iterations = []
    while not stepper.finish().done:
        iterations.append(stepper.iteration)
        assert stepper.call_stack == ["y_op", "chosen_op", "late_op"]
    assert iterations == [(2, 0), (2, 1), (3, 0), (3, 1)]
    stepper.clear_breakpoints().seek_position(0).break_on("product_op", iteration=(3, 1))
    assert stepper.finish().iteration == (3, 1)
    assert_close(stepper["inner"], stepper["squashed", 3, 0])


def test_the_nan_breakpoint_names_the_op_in_the_body():
    proto = build_model(models.NESTED, "Tanh(product)", "Log(product)")
    stepper = gl.step(proto, X).break_on(nan=True).finish()
    assert (stepper.op, stepper.iteration) == ("squashed_op", (2, 0))


def test_run_to_finds_the_first_iteration_that_takes_a_branch():
    stepper = gl.step(build_model(models.NESTED), X)
    assert stepper.run_to("product_op").iteration == (2, 0)
    with expect_graphlab_error("'early_op' does not run in iteration 3"):
        stepper.run_to("early_op", 3)
    with expect_graphlab_error("iteration=-1 is not an iteration"):
        stepper.run_to("early_op", -1)
    assert stepper.run_to("early_op").iteration == (1,)


def test_calls_of_one_function_have_their_own_attributes():
    stepper = gl.step(build_model(models.FUNCTIONS), X).finish()
    for call, slope in [("first_op", 0.25), ("y_op", 0.5)]:
        product = stepper.read_tensor("product", within=call)
        expected = np.where(product > 0, product, slope * product)
        assert_close(stepper.read_tensor("leaky", within=call), expected)
    assert stepper.run_to("b_op", within="y_op").call_stack == ["y_op", "output_op"]


def test_a_tensor_that_is_set_in_one_iteration_reaches_the_outputs():
    proto = build_model(models.RECURRENCE)
    stepper = gl.step(proto, X).finish()
    original = stepper["last"]
    stepper.set(("next", 1), 0)
    assert (stepper.iteration, stepper.next_op) == ((1,), "row_op")
    assert_close(stepper.finish()["last"], compute_states(proto, 0 * X, count=2)[-1])
    assert_close(stepper["history"][0], compute_states(proto)[0] @ get_weights(proto)["w2"])
    assert_close(stepper.unset(("next", 1)).finish()["last"], original)


def test_setting_an_outer_tensor_changes_the_branch():
    stepper = gl.step(build_model(models.BRANCH), X).run_to("p_op")
    with expect_graphlab_error("'q_op' does not run"):
        stepper.run_to("q_op")
    assert stepper.set("is_positive", np.array(False)).run_to("q_op").op == "q_op"


def test_an_error_names_the_op_in_the_body():
    text = models.RECURRENCE.replace("on = Identity(go)", "on = Identity(go)  item = Gather(x, i)")
    with expect_graphlab_error("'item_op' .Gather. failed.*inside 'last_op@2'"):
        gl.run(build_model(text), X)


def test_the_profile_splits_an_op_between_the_ops_of_its_bodies():
    profile = gl.profile(build_model(models.NESTED), X, runs=1)
    table = profile.table
    assert table["calls"][["y_op", "next_op", "early_op", "product_op"]].tolist() == [1, 4, 2, 4]
    assert table.loc["product_op", "parent"] == "late_op"
    assert table.loc["y_op", "total_ms"] == pytest.approx(profile.kernels["median_ms"].sum())
    assert table.loc["y_op", "total_ms"] == pytest.approx(profile.total_ms)
    rows = profile.iterations.loc["product_op"]
    assert rows["iteration"].tolist() == [(2, 0), (2, 1), (3, 0), (3, 1)]
    assert rows["median_ms"].sum() == pytest.approx(table.loc["product_op", "median_ms"])
    assert gl.profile(build_model(models.FUNCTIONS), X, runs=1).table.loc["b_op", "calls"] == 2


@needs_paddle
@pytest.mark.extended
def test_the_blocks_of_a_paddle_program_have_frames(tmp_path):
    model = gl.load(save_network("branch_and_loop", tmp_path, [None, 3]))
    x = X[:, :3]
    stepper = gl.step(model, x)
    iterations = set()
    while not stepper.done:
        iterations.add(stepper.step_into().iteration)
    assert {(), (0,)} <= iterations
    expected = run_network("branch_and_loop", x)
    assert_outputs_close(stepper.outputs, expected)
    run = unroll_run(model, dict.fromkeys(model.inputs, x))
    assert_outputs_close(compute_outputs(run.model, dict.fromkeys(model.inputs, x)), expected)
