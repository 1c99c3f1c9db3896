"""Edits of aten graphs, against a module that has the same edit in its source."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import graphlab as gl
from graphlab import passes
from tests.support.builders import expect_graphlab_error, make_random_array, run_onnxruntime

EXAMPLE = make_random_array(2, 3, 8, 8)
OTHER_INPUT = make_random_array(2, 3, 8, 8, seed=1)
WEIGHT = make_random_array(4, 3, 3, 3, seed=2)


class Network(nn.Module):
    def __init__(self, weight=WEIGHT, stride=2, slope=0.5, keepdim=True, factor=2, tanh=True):
        super().__init__()
        self.weight = nn.Parameter(torch.from_numpy(weight))
        self.settings = (stride, slope, keepdim, factor, tanh)

    def forward(self, x):
        stride, slope, keepdim, factor, has_tanh = self.settings
        x = functional.leaky_relu(functional.conv2d(x, self.weight, stride=stride), slope)
        y = x.mean(1, keepdim=keepdim) * factor
        return {"y": y.tanh() if has_tanh else y}


def run_module(module, x=OTHER_INPUT):
    with torch.no_grad():
        return {name: tensor.numpy() for name, tensor in module(torch.from_numpy(x)).items()}


def assert_arrays_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)


@pytest.fixture(scope="module")
def model():
    return gl.load(Network(), EXAMPLE)


@pytest.mark.parametrize(
    ("edit", "settings"),
    [
        (passes.set_attribute("conv2d", "stride", [1, 1]), {"stride": 1}),
        (passes.set_attribute("leaky_relu", "negative_slope", 0.1), {"slope": 0.1}),
        (passes.set_attribute("mean", "keepdim", False), {"keepdim": False}),
        (passes.set_attribute("mul", "other", 0.25), {"factor": 0.25}),
        (passes.bypass("leaky_relu"), {"slope": 1.0}),
        (passes.bypass("tanh"), {"tanh": False}),
        (passes.replace_weight("weight", -WEIGHT), {"weight": -WEIGHT}),
    ],
)
def test_an_edited_graph_runs_saves_and_converts(model, edit, settings, tmp_path):
    expected = run_module(Network(**settings))["y"]
    edited = gl.rewrite(model, edit).model
    (actual,) = gl.run(edited, OTHER_INPUT).values()
    assert_arrays_close(actual, expected)

    edited.save(tmp_path / "m.pt2")
    assert_arrays_close(run_module(torch.export.load(tmp_path / "m.pt2").module())["y"], expected)

    gl.convert(edited, "onnx").model.save(tmp_path / "m.onnx")
    (actual,) = run_onnxruntime(tmp_path / "m.onnx", {"x": OTHER_INPUT}).values()
    assert_arrays_close(actual, expected)

    (unchanged,) = gl.run(model, OTHER_INPUT).values()
    assert_arrays_close(unchanged, run_module(Network())["y"])


def test_an_added_output_reaches_the_saved_program(model, tmp_path):
    gl.rewrite(model, passes.add_output("mul")).model.save(tmp_path / "m.pt2")
    outputs = run_module(torch.export.load(tmp_path / "m.pt2").module())
    assert_arrays_close(outputs["y"], run_module(Network())["y"])
    assert_arrays_close(outputs["mul"], run_module(Network(tanh=False))["y"])
    assert len(gl.run(model)) == 1


def test_an_edit_reaches_into_a_branch(tmp_path):
    class Branching(nn.Module):
        def forward(self, x):
            branches = (lambda x: functional.leaky_relu(x, 0.5), lambda x: x.cos())
            return {"y": torch.cond(x.sum() > -1000, *branches, (x,))}

    model = gl.load(Branching(), EXAMPLE)
    (op_name,) = [name for name, node in model.nodes.items() if node.op_type == "leaky_relu"]
    edited = gl.rewrite(model, passes.set_attribute(op_name, "negative_slope", 0.1)).model
    expected = np.maximum(OTHER_INPUT, np.float32(0.1) * OTHER_INPUT)
    (actual,) = gl.run(edited, OTHER_INPUT).values()
    assert_arrays_close(actual, expected)
    edited.save(tmp_path / "m.pt2")
    assert_arrays_close(run_module(torch.export.load(tmp_path / "m.pt2").module())["y"], expected)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (passes.set_attribute("mean", "keepdim", 2), "keepdim is True, which 2 cannot replace"),
        (passes.set_attribute("mean", "keepdim", None), "not removed"),
        (passes.set_attribute("mean", "keepdims", False), "Did you mean 'keepdim'"),
    ],
)
def test_an_invalid_edit_is_rejected(model, edit, cause):
    with expect_graphlab_error(cause):
        gl.rewrite(model, edit)


def test_a_wrong_rule_fails_verification(model):
    @gl.rule("aten.leaky_relu", format="torch")
    def remove_activation(node, context):
        return node.inputs[0]

    with expect_graphlab_error("remove_activation"):
        gl.rewrite(model, remove_activation)


def test_a_program_with_buffer_updates_is_not_edited():
    program = torch.export.export(nn.BatchNorm2d(3).train(), (torch.from_numpy(EXAMPLE),))
    with expect_graphlab_error("cannot be edited"):
        gl.rewrite(program.run_decompositions(), passes.replace_weight("weight", np.zeros(3)))
