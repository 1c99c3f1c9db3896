"""Graphs that are recorded in eager mode: TorchScript, and modules that export rejects."""

import functools

import pytest
import torch

import graphlab as gl
from tests.support import torch_models as models
from tests.support.builders import expect_graphlab_error
from tests.support.torch_helpers import IMAGE, MATRIX, assert_matches_module, assert_trees_close


@pytest.mark.parametrize(
    "module",
    [
        models.Branching(),
        models.FunctionModule(lambda x: x * float(x.numpy().max() > 0)),
        models.FunctionModule(lambda x: x * len(x[x > 0].tolist())),
    ],
)
def test_a_recorded_graph_has_a_note_and_rejects_inputs_that_take_another_path(module):
    model = gl.load(module, MATRIX.abs())
    assert "recorded in eager mode" in str(model)
    assert_trees_close(gl.run(model), module(MATRIX.abs()))
    with expect_graphlab_error("another path"):
        gl.run(model, -MATRIX.abs())


@pytest.mark.parametrize(
    "to_torchscript", [models.script_module, functools.partial(models.trace_module, example=IMAGE)]
)
def test_torchscript_loads_only_if_trusted(to_torchscript, tmp_path):
    module = models.Convolutional().eval()
    to_torchscript(module).save(tmp_path / "m.pt")
    with expect_graphlab_error("can run code.*trusted=True"):
        gl.load(tmp_path / "m.pt", IMAGE)
    model = gl.load(tmp_path / "m.pt", IMAGE, trusted=True)
    assert_matches_module(model, module, 2 * IMAGE)
    assert "block" in set(model.ops["scope"])
    assert gl.convert(model, "onnx").verified


def test_torchscript_without_a_forward_method_is_rejected(tmp_path):
    models.script_module(torch.nn.Module()).save(tmp_path / "m.pt")
    with expect_graphlab_error("no method 'forward'"):
        gl.load(tmp_path / "m.pt", MATRIX, trusted=True)


def test_dynamic_shapes_are_rejected_for_a_recorded_graph():
    traced_module = models.trace_module(torch.nn.ReLU(), MATRIX)
    with expect_graphlab_error("cannot be loaded with dynamic_shapes=. TorchScript"):
        gl.load(traced_module, MATRIX, dynamic_shapes=({0: torch.export.Dim.AUTO},))
    with expect_graphlab_error("cannot be loaded with dynamic_shapes=. torch.export failed"):
        gl.load(torch.nn.Linear(4, 2), MATRIX, dynamic_shapes=({1: torch.export.Dim("width")},))
