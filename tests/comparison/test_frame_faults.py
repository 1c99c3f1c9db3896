"""Faults inside If, Loop, Scan and functions are named themselves."""

import numpy as np
import pytest
import torch

import graphlab as gl
from graphlab.comparison import localization
from tests.support import control_flow_models as models
from tests.support.builders import make_random_array, run_onnxruntime
from tests.support.control_flow_models import build_model, get_weights

X = np.abs(make_random_array(2, 6))
SCAN_INPUTS = {"x": X[0], "items": make_random_array(6, 4)}
EARLY_EXIT = models.RECURRENCE.replace("on = Identity(go)", "on = Less(i, two)")


@pytest.mark.parametrize(
    ("text", "old", "new", "op", "call_stack", "iteration"),
    [
        (models.BRANCH, "Tanh", "Erf", "activated_op", ("branch_op",), ()),
        (models.BRANCH, "Sigmoid", "Softsign", "gated_op", ("branch_op",), ()),
        (models.BRANCH, "Greater", "Less", "is_positive_op", (), ()),
        (models.RECURRENCE, "Add", "Sub", "shifted_op", ("last_op",), (0,)),
        (models.RECURRENCE, "next, w2", "shifted, w2", "row_op", ("last_op",), (0,)),
        (models.NESTED, "Tanh", "Erf", "squashed_op", ("y_op", "chosen_op", "late_op"), (2, 0)),
        (models.NESTED, "Greater", "GreaterOrEqual", "is_late_op", ("y_op",), (1,)),
        (models.SCAN, "Tanh", "Erf", "next_op", ("y_op",), (0,)),
        (models.FUNCTIONS, "0.25", "0.125", "leaky_op", ("first_op",), ()),
        (EARLY_EXIT, "Less", "LessOrEqual", "on_op", ("last_op",), (2,)),
    ],
    ids=lambda item: item if isinstance(item, str) and len(item) < 20 else "",
)
def test_a_wrong_op_is_named(text, old, new, op, call_stack, iteration):
    inputs = SCAN_INPUTS if text is models.SCAN else X
    diff = gl.diff(build_model(text, old, new), build_model(text), inputs)
    assert diff.status == "mismatch"
    assert [(fault.ops, fault.call_stack) for fault in diff.faults] == [([op], call_stack)]
    assert diff.faults[0].iteration == iteration


@pytest.mark.parametrize("text", [models.BRANCH, models.NESTED, models.FUNCTIONS], ids=len)
def test_equal_models_match_in_every_frame(text):
    diff = gl.diff(build_model(text), build_model(text), X)
    assert diff.status == "match"
    assert set(diff.table["status"]) == {"ok"}
    assert "y" in diff.table.index


def test_a_wrong_trip_count_is_a_fault_of_the_loop():
    model = build_model(models.NESTED, count=np.int64(3))
    (fault,) = gl.diff(model, build_model(models.NESTED), X).faults
    assert fault.ops == ["y_op"]
    assert "trip count of 'y_op' is 3, where the reference has 4" in fault.cause


def test_swapped_branches_are_a_fault_of_the_if():
    text = models.BRANCH.replace("then_", "t_").replace("else_", "then_").replace("t_b", "else_b")
    (fault,) = gl.diff(build_model(text), build_model(models.BRANCH), X).faults
    assert fault.ops == ["branch_op"]
    assert "swapped" in fault.cause


@pytest.mark.parametrize(
    ("text", "op"), [(models.RECURRENCE, "next_op"), (models.NESTED, "squashed_op")], ids=len
)
def test_a_fault_is_found_in_a_loop_that_is_too_long_to_unroll(monkeypatch, text, op):
    monkeypatch.setattr(localization, "DEFAULT_MAX_LOOP_OPS", 5)
    diff = gl.diff(build_model(text, "Tanh", "Erf"), build_model(text), X)
    assert [fault.ops for fault in diff.faults] == [[op]]


def test_the_reproducer_holds_the_op_of_one_iteration(tmp_path):
    model = build_model(models.NESTED, "Tanh", "Erf")
    (fault,) = gl.diff(model, build_model(models.NESTED), X).faults
    assert "'squashed_op' in 'late_op', iteration 2, 0" in repr(fault)
    path = fault.save(tmp_path)
    outputs = run_onnxruntime(path, dict(np.load(tmp_path / "inputs.npz")))
    np.testing.assert_allclose(outputs[fault.tensor], fault.actual, rtol=1e-5)


class Network(torch.nn.Module):
    """The PyTorch original of one of the ONNX models, with its control flow in `style`."""

    def __init__(self, text, style):
        super().__init__()
        weights = get_weights(build_model(text))
        self.w1 = torch.nn.Parameter(torch.tensor(weights["w1"]))
        self.w2 = torch.nn.Parameter(torch.tensor(weights["w2"]))
        self.style = style

    def forward(self, x):
        def run_then(x):
            return torch.tanh(x @ self.w1) @ self.w2

        def run_else(x):
            return torch.sigmoid(x @ self.w2) @ self.w1

        if self.style == "if":
            return torch.nn.functional.softplus(run_then(x) if x.sum() > 0 else run_else(x))
        if self.style == "cond":
            return torch.nn.functional.softplus(torch.cond(x.sum() > 0, run_then, run_else, (x,)))
        states = [x]
        for _ in range(4):
            states.append(torch.tanh(states[-1] @ self.w1 + x))
        history = torch.stack([state @ self.w2 for state in states[1:]])
        return torch.nn.functional.softplus(states[-1]), history


@pytest.mark.parametrize(
    ("text", "style", "old", "new", "op"),
    [
        (models.BRANCH, "if", "Tanh", "Erf", "activated_op"),
        (models.BRANCH, "if", "Greater", "Less", "is_positive_op"),
        (models.BRANCH, "cond", "Tanh", "Erf", "activated_op"),
        (models.RECURRENCE, "for", "Tanh", "Erf", "next_op"),
    ],
    ids=lambda item: item[:10],
)
def test_a_wrong_op_is_named_against_a_live_module(text, style, old, new, op):
    diff = gl.diff(build_model(text, old, new), Network(text, style).eval(), X)
    assert [fault.ops for fault in diff.faults] == [[op]]


def test_the_frames_of_a_while_loop_in_pytorch():
    class Doubler(torch.nn.Module):
        def forward(self, x):
            return torch.while_loop(lambda x: x.sum() < 40, lambda x: (x * 2,), (x,))[0]

    stepper = gl.step(Doubler(), torch.ones(3)).break_on(op_type="mul")
    results = []
    while not stepper.finish().done:
        results.append((stepper.iteration, stepper[stepper.op][0]))
    assert results == [((0,), 2), ((1,), 4), ((2,), 8), ((3,), 16)]
