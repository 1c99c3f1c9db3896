"""Diffs with a live module: compiled, in training mode, of another dtype or with state."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import graphlab as gl
from tests.comparison.output_models import INPUT, export_module, make_module
from tests.support.builders import make_random_array


def test_compiled_module_runs_compiled():
    def compile_with_fault(graph, example_inputs):
        return lambda *inputs: [2 * output for output in graph(*inputs)]

    module = nn.Linear(16, 4).eval()
    assert gl.diff(torch.compile(module, backend="eager"), module, INPUT).status == "match"
    (fault,) = gl.diff(torch.compile(module, backend=compile_with_fault), module, INPUT).faults
    assert "only the compiled run is wrong" in fault.cause


def test_training_mode_is_reported_and_the_module_is_unchanged():
    module = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
    model = export_module(copy.deepcopy(module).eval(), INPUT)
    initial_state = copy.deepcopy(module.state_dict())
    result = gl.diff(model, module, INPUT)
    assert result.status == "inconclusive"
    assert "training mode" in result.reason
    assert module.training
    for name, tensor in initial_state.items():
        assert torch.equal(module.state_dict()[name], tensor)
    module[0].weight.data *= 2
    result = gl.diff(model, module, INPUT)
    assert result.status == "mismatch"
    assert "linear" in result.faults[0].ops[0]
    assert "training mode" in str(result)


def test_training_mode_of_both_modules_is_one_note():
    model = nn.Sequential(nn.Linear(16, 8), nn.Dropout(0.5))
    reference = nn.Sequential(nn.Linear(16, 8), nn.Dropout(0.5))
    result = gl.diff(model, reference, INPUT)
    assert result.status == "mismatch"
    assert result.notes[-1].startswith("Both modules are in training mode")


def test_modules_may_differ_in_float_dtype():
    module = nn.Linear(16, 4).eval()
    assert gl.diff(copy.deepcopy(module).half(), module, INPUT).status == "lossy"


def test_samples_for_modules_may_differ_in_shape():
    module = nn.Linear(16, 4).eval()
    samples = [INPUT, make_random_array(7, 16)]
    assert gl.diff(copy.deepcopy(module), module, samples=samples).samples == 2


def test_skipped_variant_records_its_error_without_frames():
    module = make_module(lambda x: x + torch.ones(4, 16))
    result = gl.diff(module, module, np.stack([INPUT, INPUT]))
    skipped_cases = [case for case in result.cases if case.status == "skipped"]
    assert skipped_cases
    for case in skipped_cases:
        assert str(case.error) == case.reason
        assert case.error.__traceback__ is None
    assert "error" not in result.test_cases
    assert "error" not in result.to_dict()["test_cases"][0]


class RunningSum(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(16))

    def forward(self, x):
        self.total += x.sum(0)
        return x + self.total


@pytest.mark.parametrize("reference_type", ["module", "exported", "functional"])
def test_dropped_state_update_is_a_mismatch_in_the_second_call(reference_type):
    reference = RunningSum().eval()
    if reference_type != "module":
        reference = torch.export.export(reference, (torch.from_numpy(INPUT),))
    if reference_type == "functional":
        reference = reference.run_decompositions({})
    stateless_model = export_module(make_module(lambda x: x + x.sum(0)), INPUT)
    result = gl.diff(stateless_model, reference, INPUT)
    assert list(result.test_cases["status"]) == ["match", "mismatch"]
    assert "'total'" in result.faults[0].cause
    assert gl.diff(RunningSum().eval(), reference, INPUT).status == "match"


class StatefulModule(nn.Module):
    def __init__(self, function, initial_state):
        super().__init__()
        self.function = function
        self.register_buffer("state", initial_state)
        self.eval()

    def forward(self, x):
        return self.function(self.state, x)


def divide_by_running_max(state, x):
    return x / state.copy_(torch.maximum(state, x.abs().max()))


def add_delayed_input(state, x):
    output = x + state[0]
    state.copy_(torch.cat([state[1:], x[None]]))
    return output


@pytest.mark.parametrize(
    ("function", "initial_state", "stateless_function", "expected_status"),
    [
        (divide_by_running_max, torch.zeros(()), lambda x: x / x.abs().max(), "mismatch"),
        (add_delayed_input, torch.zeros(2, 4, 16), lambda x: x + 0, "mismatch"),
        (add_delayed_input, torch.zeros(9, 4, 16), lambda x: x + 0, "inconclusive"),
    ],
)
def test_state_without_effect_on_the_second_call_is_reported(
    function, initial_state, stateless_function, expected_status
):
    reference = StatefulModule(function, initial_state)
    result = gl.diff(make_module(stateless_function), reference, INPUT)
    assert result.status == expected_status
    assert "'state'" in str(result)
