"""Small models and modules for the tests of the output comparison."""

import numpy as np
from torch import nn

import graphlab as gl
from tests.support.builders import make_random_array, parse_model

WEIGHT = make_random_array(16, 16)
INPUT = make_random_array(4, 16, seed=5)


def build_model(body, outputs="y", **weights):
    """Return an ONNX model whose input `x` has the shape of `INPUT`, with `WEIGHT` as `w`."""
    return parse_model(f"(float[4, 16] x) => ({outputs}) {{ {body} }}", w=WEIGHT, **weights)


def make_module(function):
    """Return a module in eval mode whose `forward` is `function`."""
    module_class = type("Function", (nn.Module,), {"forward": lambda self, x: function(x)})
    return module_class().eval()


def export_module(module, example_inputs):
    return gl.convert(module, "onnx", inputs=example_inputs, verify=False).model


def compute_rel_l2(actual, expected):
    return np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(np.float64(expected))
