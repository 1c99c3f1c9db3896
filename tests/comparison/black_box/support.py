"""A small network, and a runtime with injected bugs that runs in the test's own process."""

import onnx
import pytest
from faulty_runtime import FaultyRuntime

import graphlab as gl
from graphlab.model.black_box import Runner
from tests.support.builders import make_random_array, parse_model

WIDTH = 16
INPUT = make_random_array(1, 4, WIDTH, seed=100)
FUSED_OPS = ["product3_op", "biased3_op", "active3_op"]


def mark_extended(*values):
    return [pytest.param(value, marks=pytest.mark.extended) for value in values]


def build_network(block_count=6):
    """Return residual blocks of five ops, and a Reshape to a computed shape."""
    lines = ["sum0 = Identity(x)"]
    weights = {}
    for index in range(block_count):
        lines += [
            f"product{index} = MatMul(sum{index}, weight{index})",
            f"biased{index} = Add(product{index}, bias{index})",
            f"active{index} = Tanh(biased{index})",
            f"negated{index} = Neg(active{index})",
            f"sum{index + 1} = Sub(sum{index}, negated{index})",
        ]
        weights[f"weight{index}"] = make_random_array(WIDTH, WIDTH, seed=index) / 4
        weights[f"bias{index}"] = make_random_array(WIDTH, seed=50 + index)
    lines += ["shape = Shape(x)", f"y = Reshape(sum{block_count}, shape)"]
    tensor_type = f"float[batch, 4, {WIDTH}]"
    return parse_model(f"({tensor_type} x) => ({tensor_type} y) {{ {' '.join(lines)} }}", **weights)


class InProcessRunner(Runner):
    """Saves the time to start a worker. It records the op types of each call."""

    def __init__(self, run_model):
        super().__init__("vendor")
        self.run_model = run_model
        self.calls = []

    def run_file(self, model_path, feeds, directory, timeout_seconds):
        self.calls.append([node.op_type for node in onnx.load(model_path).graph.node])
        return self.run_model(str(model_path), feeds)


def diff_runtime(run_model, proto=None, inputs=INPUT, options=None, **diff_options):
    """Return the diff of `proto` on `run_model` against itself, and the count of calls."""
    model = gl.load(proto or build_network())
    runner = InProcessRunner(run_model)
    diff = gl.diff(model.on(runner, **options or {}), model, inputs, **diff_options)
    return diff, len(runner.calls)


def diff_bugs(*bugs, precision=None, **options):
    return diff_runtime(FaultyRuntime(bugs, precision), **options)


def list_ops(diff):
    return [fault.ops for fault in diff.faults]
