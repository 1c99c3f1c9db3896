"""Diffs with runtimes that implement only one of `GraphRuntime` and `OpRuntime`."""

import dataclasses

import numpy as np
import onnx_ir as ir
import pytest

import graphlab as gl
from graphlab.errors import GraphlabError
from graphlab.formats.onnx.format import Onnx
from graphlab.model import Format, GraphRuntime, Model, OpRuntime
from graphlab.model.runtime import FunctionSession
from tests.support.builders import make_random_array, parse_model

WEIGHT = make_random_array(16, 16) / 4
INPUT = make_random_array(4, 16, seed=5)
BODY = "a = MatMul(x, w)  b = Mul(a, gain)  y = Tanh(b)"
KERNELS = {
    "Add": np.add,
    "MatMul": np.matmul,
    "Mul": np.multiply,
    "RandomNormalLike": np.zeros_like,
    "Sub": np.subtract,
    "Tanh": np.tanh,
}


class NumPyOpRuntime(OpRuntime):
    name = "numpy"

    def create_kernel(self, node):
        return lambda *arrays: [KERNELS[node.op_type](*arrays)]


class CorrectGraphRuntime(GraphRuntime):
    name = "correct"
    kernels = KERNELS

    def open_session(self, model):
        return FunctionSession(model.name, self.run_nodes)

    def run_nodes(self, feeds):
        graph = self.ir.graph
        arrays = {name: value.const_value.numpy() for name, value in graph.initializers.items()}
        arrays.update(feeds)
        for node in graph:
            arguments = [arrays[value.name] for value in node.inputs]
            arrays[node.outputs[0].name] = self.kernels[node.op_type](*arguments)
        return [arrays[value.name] for value in graph.outputs]


class FaultyGraphRuntime(CorrectGraphRuntime):
    name = "faulty"
    kernels = KERNELS | {"Tanh": lambda array: np.clip(array, -1, 1)}


class FailingGraphRuntime(CorrectGraphRuntime):
    name = "failing"

    def run_nodes(self, feeds):
        raise RuntimeError("the device is out of memory")


GRAPH_RUNTIMES = [CorrectGraphRuntime, FaultyGraphRuntime, FailingGraphRuntime]


class ExtendedOnnx(Onnx):
    def get_runtimes(self):
        return [*super().get_runtimes(), *GRAPH_RUNTIMES]


class OpOnlyFormat(Format):
    key = name = "op_only"
    suffix = ".op_only"

    def get_runtimes(self):
        return [NumPyOpRuntime]


class GraphOnlyFormat(Format):
    key = name = "graph_only"
    suffix = ".graph_only"

    def get_runtimes(self):
        return GRAPH_RUNTIMES


def build_proto(body=BODY, outputs="y", gain=1):
    text = f"(float[4, 16] x) => ({outputs}) {{ {body} }}"
    return parse_model(text, w=WEIGHT, gain=np.float32(gain))


def load_on_runtime(runtime_name, proto):
    model = dataclasses.replace(gl.load(proto), format=ExtendedOnnx())
    return model.on(runtime_name)


def load_as_format(model_format, proto):
    return Model(ir.from_proto(proto), model_format, model_format.name)


def test_correct_graph_runtime_matches_on_either_side():
    model = load_on_runtime("correct", build_proto())
    with pytest.raises(GraphlabError, match="only full graphs"):
        _ = model.op_runtime
    for result in (gl.diff(model, build_proto()), gl.diff(build_proto(), model)):
        assert result.status == "match"
        assert result.notes == [f"{len(result.test_cases)} calls of correct"]


def test_faulty_op_of_a_graph_runtime_is_localized():
    result = gl.diff(load_on_runtime("faulty", build_proto()), build_proto(), INPUT)
    (fault,) = result.faults
    assert result.status == "mismatch"
    assert fault.ops == ["y_op"]
    assert "on this Tanh, faulty gives wrong values" in fault.cause
    np.testing.assert_allclose(fault.actual, np.clip(INPUT @ WEIGHT, -1, 1))


def test_faulty_op_of_the_references_graph_runtime_is_localized():
    result = gl.diff(build_proto(), load_on_runtime("faulty", build_proto()), INPUT)
    (fault,) = result.faults
    assert result.status == "mismatch"
    assert fault.ops == ["y_op"]
    assert fault.cause.startswith("in the reference")


def test_faulty_op_on_a_graph_runtime_is_localized_with_the_default_runtime():
    wrong_model = load_on_runtime("correct", build_proto(gain=1.1))
    for result in (gl.diff(wrong_model, build_proto()), gl.diff(build_proto(), wrong_model)):
        assert result.status == "mismatch"
        assert [fault.ops for fault in result.faults] == [["b_op"]]


def test_noise_of_a_graph_runtime_is_measured_with_the_default_runtime():
    """The reference loses 10 bits in a cancellation, which only a noise run explains."""
    body = "a = Add(x, gain)  y = Sub(a, gain)"
    reference = load_on_runtime("correct", build_proto(body, gain=1000))
    result = gl.diff(build_proto("y = Identity(x)"), reference, INPUT, vary_inputs=False)
    assert result.status == "match"
    assert result.output_error > 1e-5


def test_failing_graph_runtime_is_a_mismatch():
    result = gl.diff(load_on_runtime("failing", build_proto()), build_proto(), INPUT)
    (fault,) = result.faults
    assert result.status == "mismatch"
    assert "the device is out of memory" in fault.cause


def test_random_ops_on_a_graph_runtime_are_inconclusive():
    """The default runtime's outputs would match, but prove nothing about the graph runtime."""
    proto = build_proto("n = RandomNormalLike(x)  y = Add(x, n)")
    result = gl.diff(load_on_runtime("correct", proto), proto, INPUT)
    assert result.status == "inconclusive"
    assert "only as a full graph" in result.reason


def test_extra_output_of_a_graph_runtime_is_inconclusive():
    body = "y = MatMul(x, w)  t = Tanh(x)"
    model = load_on_runtime("faulty", build_proto(body, "y, t"))
    reference = build_proto("t = Tanh(x)  z = Sub(t, t)  a = MatMul(x, w)  y = Add(a, z)")
    assert gl.diff(build_proto(body, "y, t"), reference, INPUT).status == "match"
    assert gl.diff(model, reference, INPUT).status == "inconclusive"


@pytest.mark.parametrize(
    ("runtime_name", "expected_status"),
    [("correct", "match"), ("faulty", "mismatch"), ("failing", "mismatch")],
)
def test_format_without_an_op_runtime_gets_its_status_from_sessions(runtime_name, expected_status):
    model = load_as_format(GraphOnlyFormat(), build_proto()).on(runtime_name)
    assert gl.diff(model, build_proto(), INPUT).status == expected_status
    if runtime_name != "failing":
        assert gl.diff(build_proto(), model, INPUT).status == expected_status


def test_format_with_only_an_op_runtime_matches_on_either_side():
    model = load_as_format(OpOnlyFormat(), build_proto())
    assert gl.diff(model, build_proto()).status == "match"
    assert gl.diff(build_proto(), model).status == "match"
    assert gl.diff(model, model).status == "match"


@pytest.mark.parametrize("is_onnx_reference", [False, True])
def test_faulty_op_of_a_format_with_only_an_op_runtime_is_localized(is_onnx_reference):
    model = load_as_format(OpOnlyFormat(), build_proto(gain=1.1))
    reference = build_proto()
    if not is_onnx_reference:
        reference = load_as_format(OpOnlyFormat(), reference)
    result = gl.diff(model, reference)
    assert result.status == "mismatch"
    assert [fault.ops for fault in result.faults] == [["b_op"]]
