"""The effect of each fault on the outputs, against models that have that fault alone."""

import pickle

import numpy as np
import onnxruntime
import pytest

import graphlab as gl
from graphlab.ui.workspace import Workspace
from tests.support.builders import make_random_array, parse_model

# The first fault is the larger at its op, but the second reaches the output undamped.
TEXT = """(float[4, 8] x) => (float[4, 8] y) {
    a = Mul(x, first)  b = Tanh(a)  c = Mul(b, damping)  d = Add(c, x)  e = Sin(d)
    f = Mul(e, second)  y = Add(f, x) }"""
INPUT = make_random_array(4, 8)


def make_model(first=1.0, second=1.0):
    weights = {"first": first, "second": second, "damping": 0.01}
    return parse_model(TEXT, **{name: np.float32(value) for name, value in weights.items()})


def measure_output_error(proto):
    expected, actual = (
        onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": INPUT})[0]
        for model in (make_model(), proto)
    )
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def measure_separate_errors():
    return [measure_output_error(make_model(first=2.0)), measure_output_error(make_model(1, 1.1))]


def test_output_error_is_that_of_the_fault_alone():
    diff = gl.diff(make_model(2.0, 1.1), make_model(), INPUT)
    expected = pytest.approx(measure_separate_errors(), rel=1e-4)
    assert [fault.output_error for fault in pickle.loads(pickle.dumps(diff.faults))] == expected
    assert [fault["output_error"] for fault in diff.to_dict()["faults"]] == expected
    assert f"{diff.faults[0].output_error:.2g} at the output" in repr(diff)


def test_output_error_is_estimated_against_dumps():
    stepper = gl.step(make_model(), INPUT).finish()
    dumps = {name: stepper[name] for name in "xabcdefy"}
    errors = [fault.output_error for fault in gl.diff(make_model(2.0, 1.1), dumps, INPUT).faults]
    assert errors == pytest.approx(measure_separate_errors(), rel=0.15)


def test_single_fault_has_all_of_the_output_error():
    diff = gl.diff(make_model(first=2.0), make_model(), INPUT)
    assert diff.faults[0].output_error == diff.output_error


def test_the_diff_tab_ranks_faults_by_effect():
    summary = Workspace(make_model(2.0, 1.1), INPUT, make_model()).analysis.diff_summary
    assert [fault["ops"] for fault in summary["faults"]] == [["f_op"], ["a_op"]]
