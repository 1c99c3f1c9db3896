"""Stepping and profiling over decode steps."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import graphlab as gl
from tests.support import control_flow_models as models
from tests.support.builders import expect_graphlab_error, make_random_array, run_onnxruntime
from tests.support.control_flow_models import build_model, generate_greedily, make_prompt

PROMPT = [[3, 1, 4], [1, 5, 9]]


@pytest.mark.parametrize("budget", [0, 2**20])
def test_each_step_has_the_logits_of_a_run_without_a_cache(budget):
    proto = build_model(models.DECODER)
    stepper = gl.step(proto, make_prompt(PROMPT), decode_steps=4, budget=budget).finish()
    assert (stepper.done, stepper.decode_step) == (True, 3)
    for step, logits in enumerate(generate_greedily(proto, PROMPT, 4)):
        assert_allclose(stepper["logits", step][:, -1], logits, rtol=1e-4, atol=1e-4)
    assert stepper["position_ids", 2].tolist() == [[4], [4]]


def test_moves_and_breakpoints_cross_decode_steps():
    stepper = gl.step(build_model(models.DECODER), make_prompt(PROMPT), decode_steps=3)
    assert stepper.step_out().iteration == (0,)
    assert (stepper.step().op, stepper.decode_step) == ("words_op", 1)
    assert stepper.back(2).decode_step == 0
    stepper.break_on("p1_op", iteration=2).finish()
    assert (stepper.op, stepper.decode_step) == ("p1_op", 2)
    assert stepper["p1"].shape == (2, 1, 1, 5)
    assert stepper.run_to("p0_op", 0)["p0"].shape == (2, 1, 3, 3)


def test_a_token_that_is_set_changes_the_later_steps():
    proto = build_model(models.DECODER)
    stepper = gl.step(proto, make_prompt(PROMPT[:1]), decode_steps=3).finish()
    stepper.set(("input_ids", 1), 7).finish()
    expected = generate_greedily(proto, [[*PROMPT[0], 7]], 2)[-1]
    assert_allclose(stepper["logits"][:, -1], expected, rtol=1e-4, atol=1e-4)


def test_a_stream_takes_a_dict_for_each_step():
    proto = build_model(models.STREAM)
    chunks = [{"chunk": make_random_array(1, 6, seed=seed)} for seed in range(3)]
    stepper = gl.step(proto, chunks, state_bindings={"carry": "memory"}).finish()
    memory = np.zeros((1, 6), np.float32)
    for step, chunk in enumerate(chunks):
        outputs = run_onnxruntime(proto, chunk | {"memory": memory})
        memory = outputs["carry"]
        assert_allclose(stepper["y", step], outputs["y"], rtol=1e-5)


def test_a_loop_in_a_decode_step_has_both_indices():
    proto = build_model(models.RECURRENCE)
    stepper = gl.step(proto, make_random_array(2, 6), decode_steps=2, state_bindings={"y": "x"})
    assert stepper.run_to("next_op", (1, 2)).iteration == (1, 2)
    assert_allclose(stepper["state", 1, 0], stepper["y", 0])


def test_the_profile_keeps_prefill_and_decode_apart():
    profile = gl.profile(build_model(models.DECODER), make_prompt(PROMPT), decode_steps=5, runs=1)
    assert profile.total_ms == pytest.approx(profile.prefill.total_ms + 4 * profile.decode.total_ms)
    assert profile.prefill.table.loc["q0_op", "flops"] == 3 * profile.decode.table["flops"]["q0_op"]
    assert {"prefill_ms", "decode_ms"} <= set(profile.table.columns)
    assert "Prefill" in repr(profile)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decode_steps": 0}, "decode_steps=0 is not a count"),
        ({"decode_steps": 2}, "nothing passes from one decode step to the next"),
        ({"state_bindings": {"memory": "carry"}}, "has no output 'memory'"),
        ({"state_bindings": {"carry": "memry"}}, "no input 'memry'. Did you mean 'memory'"),
        ({"state_bindings": ["carry"]}, "not a dict of names"),
    ],
)
def test_invalid_options_are_explained(options, message):
    with expect_graphlab_error(message):
        gl.step(build_model(models.STREAM), **options)
