"""Bodies, iterations and decode steps in the Explorer."""

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect

import graphlab as gl
from graphlab.ui.requests import RequestHandler
from tests.support import control_flow_models as models
from tests.support.browser import wait_until_equal
from tests.support.builders import expect_graphlab_error, make_random_array
from tests.support.control_flow_models import build_model, make_prompt

X = make_random_array(2, 6)


def summarize_tensor(handler, name):
    return handler.get_tensor_summary(name, None, None).result


def test_requests_move_through_nested_bodies():
    explorer = gl.explore(build_model(models.NESTED), X)
    handler = RequestHandler(explorer)
    assert summarize_tensor(handler, "product") == {"pending_producer": "product_op"}
    handler.step_into()
    assert (explorer.selection, explorer._frame["call_stack"]) == ("on_op", ["y_op"])
    handler.move_stepper(0, step_count=2)
    handler.seek_iteration(0, 3)
    assert (explorer.selection, explorer.stepper.iteration) == ("is_late_op", (3,))
    handler.run_to_op("product_op")
    assert explorer._frame["counters"] == [
        {"loop": "y_op", "index": 3},
        {"loop": "late_op", "index": 0},
    ]
    assert summarize_tensor(handler, "product")["shape"] == (2, 6)
    namespace = {"model": explorer.model}
    exec(explorer.script.splitlines()[-1], {"gl": gl}, namespace)
    assert np.array_equal(namespace["stepper"]["product"], explorer.stepper["product"])
    handler.seek_iteration(0, 1)  # this iteration takes the other branch
    assert (explorer.stepper.call_stack, explorer.stepper.iteration) == (["y_op"], (1,))
    with expect_graphlab_error("no iteration 9"):
        handler.seek_iteration(0, 9)
    handler.step_out()
    assert (explorer.selection, explorer.position) == ("y_op", 1)


def test_a_fault_is_shown_in_its_decode_step():
    model = build_model(
        models.DECODER, '"past_key_values.1.value", v1', '"past_key_values.0.value", v1'
    )
    explorer = gl.explore(model, make_prompt([[3, 1, 4]]), build_model(models.DECODER))
    handler = RequestHandler(explorer)
    assert explorer._capabilities["canDecode"]
    handler.set_decode_steps(3)
    summary = handler.get_diff()
    assert [step["status"] for step in summary["decodeSteps"]] == ["match", "mismatch", "mismatch"]
    assert "gl.diff(model, reference, decode_steps=3)" in explorer.script
    (fault,) = summary["faults"]
    handler.run_to_op(fault["ops"][-1], fault["iteration"])
    assert summarize_tensor(handler, fault["tensor"])["comparison"]["status"] == "fault"
    expected = explorer.workspace.analysis.get_reference_tensor(fault["tensor"], (1, 1, 4, 6))
    assert np.array_equal(expected[:, :, :3], explorer.stepper["past_key_values.1.value"])
    assert explorer.profile.decode.total_ms > 0


@pytest.mark.extended
def test_stepping_into_a_loop_in_the_browser(open_explorer, server):
    onnx.save(build_model(models.RECURRENCE), server.directory / "loop.onnx")
    onnx.save(build_model(models.RECURRENCE, "Tanh", "Erf"), server.directory / "faulty.onnx")
    options = "reference='loop.onnx', decode_steps=3, state_bindings={'y': 'x'}"
    notebook, explorer = open_explorer(
        f"import graphlab as gl\ne = gl.explore('faulty.onnx', {options})\ne"
    )
    panel = explorer.locator(".gl-panel")
    expect(panel).to_contain_text("in 'last_op', iteration 0 at decode step 0")
    explorer.get_by_role("button", name="see the values").click()
    expect(panel).to_contain_text("fault against next@0")
    for label, index in [("Iteration of last_op", "2"), ("Decode step", "1")]:
        field = explorer.get_by_label(label, exact=True)
        field.fill(index)
        field.press("Enter")
        wait_until_equal(notebook, f"{index} in e.stepper.iteration", True)
    wait_until_equal(notebook, "[e.stepper.op, *e.stepper.iteration]", ["next_op", 1, 2])
    explorer.get_by_role("button", name="Step out (o)").click()
    wait_until_equal(notebook, "e.selection", "last_op")
    explorer.get_by_role("button", name="Step into (i)").click()
    wait_until_equal(notebook, "e.stepper.call_stack", ["last_op"])
