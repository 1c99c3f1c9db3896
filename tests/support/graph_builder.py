"""Build an ONNX graph op by op, and judge a rewrite of it by ONNX Runtime on the saved file."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import graphlab as gl
from tests.support.builders import run_onnxruntime


class GraphBuilder:
    """A subgraph's builder shares `name_counter` and `weights` with that of the main graph."""

    def __init__(self, opset=18, parent=None):
        self.opset = opset
        self.nodes = []
        self.inputs = []
        self.name_counter = parent.name_counter if parent else itertools.count()
        self.weights = parent.weights if parent else []

    def create_name(self):
        return f"v{next(self.name_counter)}"

    def add_input(self, dtype, shape, name=None):
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        name = name or self.create_name()
        self.inputs.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def add_weight(self, data):
        self.weights.append(numpy_helper.from_array(np.asarray(data), self.create_name()))
        return self.weights[-1].name

    def add_op(self, op_type, *inputs, output_count=None, domain=None, **attributes):
        """Return the output's name, or with `output_count` a list. Other data becomes weights."""
        names = [item if isinstance(item, str) else self.add_weight(item) for item in inputs]
        outputs = [self.create_name() for _ in range(output_count or 1)]
        self.nodes.append(
            helper.make_node(
                op_type, names, outputs, f"{outputs[0]}_op", None, domain, **attributes
            )
        )
        return outputs if output_count else outputs[0]

    def build_graph(self, outputs, weights=()):
        infos = [onnx.ValueInfoProto(name=name) for name in outputs]
        return helper.make_graph(self.nodes, self.create_name(), self.inputs, infos, weights)

    def build_model(self, *outputs):
        imports = [helper.make_opsetid("", self.opset), helper.make_opsetid("ai.onnx.ml", 3)]
        graph = self.build_graph(outputs, self.weights)
        model = helper.make_model(graph, opset_imports=imports, ir_version=10)
        inferred_graph = onnx.shape_inference.infer_shapes(model).graph
        for output, inferred in zip(model.graph.output, inferred_graph.output, strict=True):
            output.type.CopyFrom(inferred.type)
        return model


def count_ops(graph, *op_types):
    """Count the ops of these types in a `GraphProto` and its subgraphs."""
    count = 0
    for node in graph.node:
        count += node.op_type in op_types
        count += sum(count_ops(item.g, *op_types) for item in node.attribute if item.HasField("g"))
    return count


def save_rewritten_model(proto, passes, directory):
    """Rewrite without graphlab's own verification, and return the file as ONNX reads it back."""
    path = directory / "rewritten.onnx"
    gl.rewrite(proto, passes, verify=False).model.save(path)
    return onnx.load(path)


def assert_same_outputs(actual_proto, expected_proto, feeds, tolerance=1e-5):
    actual_outputs = run_onnxruntime(actual_proto, feeds)
    expected_outputs = run_onnxruntime(expected_proto, feeds)
    assert list(actual_outputs) == list(expected_outputs)
    for name, expected in expected_outputs.items():
        actual = actual_outputs[name]
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(actual, expected)


def parametrize_seeds(quick_count, total_count):
    """Run the first `quick_count` seeds by default, and all of them among the extended tests."""
    seeds = range(quick_count, total_count)
    extended = [pytest.param(seed, marks=pytest.mark.extended) for seed in seeds]
    return pytest.mark.parametrize("seed", [*range(quick_count), *extended])
