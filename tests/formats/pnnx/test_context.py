"""Edits of pnnx graphs."""

import numpy as np
import pytest

import graphlab as gl
from graphlab import passes
from tests.support.builders import make_random_array

PARAM_TEXT = """7767517
4 3
pnnx.Input in0 0 1 0 #0=(2,3)f32
F.leaky_relu activation 1 1 0 1 negative_slope=0.5 $input=0 #0=(2,3)f32 #1=(2,3)f32
torch.sum total 1 1 1 2 dim=(1) keepdim=False $input=1 #1=(2,3)f32 #2=(2)f32
pnnx.Output out0 1 0 2 #2=(2)f32
"""
X = make_random_array(2, 3)


@gl.rule("pnnx.F.leaky_relu", format="pnnx")
def replace_by_relu(node, context):
    return context.op("F.relu", node.inputs[0])


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (passes.set_attribute("activation", "negative_slope", 0.25), np.maximum(X, X / 4).sum(1)),
        (passes.set_attribute("total", "dim", [0]), np.maximum(X, X / 2).sum(0)),
        (passes.bypass("activation"), X.sum(1)),
        (replace_by_relu, np.maximum(X, 0).sum(1)),
    ],
)
def test_an_edited_graph_runs(edit, expected, tmp_path):
    path = tmp_path / "m.pnnx.param"
    path.write_text(PARAM_TEXT)
    (actual,) = gl.run(gl.rewrite(path, edit, verify=False).model, X).values()
    np.testing.assert_allclose(actual, expected, atol=1e-6, strict=True)
