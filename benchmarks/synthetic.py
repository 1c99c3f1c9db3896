"""Runnable graphs of any op count, with tiny weights."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPS_PER_REDUNDANT_BLOCK = 8


def make_float_value_info(name: str, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)


def make_filled_initializer(name: str, shape: Sequence[int], value: float) -> onnx.TensorProto:
    return numpy_helper.from_array(np.full(shape, value, np.float32), name)


def make_model(graph: onnx.GraphProto) -> onnx.ModelProto:
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def count_ops_per_layer(expert_count: int) -> int:
    """Return the op count of one layer of `build_mixture_of_experts`."""
    return 3 + 6 * expert_count


def build_mixture_of_experts(layer_count: int, expert_count: int) -> onnx.ModelProto:
    """Return layers of parallel experts. Every layer consumes the same mask."""
    nodes = []

    def add_node(scope: str, op_type: str, *inputs: str) -> str:
        name = f"/{scope}/{op_type}_{len(nodes)}"
        output_name = f"{name}_out"
        nodes.append(helper.make_node(op_type, inputs, [output_name], name))
        return output_name

    def add_expert(scope: str, x: str, gate: str) -> str:
        y = add_node(scope, "MatMul", x, "w")
        y = add_node(scope, "Add", y, "b")
        y = add_node(scope, "Relu", y)
        y = add_node(scope, "MatMul", y, "w")
        y = add_node(scope, "Tanh", y)
        return add_node(scope, "Mul", y, gate)

    x = "x"
    for layer_index in range(layer_count):
        scope = f"layer.{layer_index}"
        masked = add_node(scope, "Add", x, "mask")
        gate = add_node(scope, "Softmax", masked)
        expert_outputs = [
            add_expert(f"{scope}/expert.{index}", x, gate) for index in range(expert_count)
        ]
        x = add_node(scope, "Sum", x, *expert_outputs)

    shape = [4, 8]
    inputs = [make_float_value_info("x", shape), make_float_value_info("mask", shape)]
    outputs = [make_float_value_info(x, shape)]
    weights = [make_filled_initializer("w", [8, 8], 0.01), make_filled_initializer("b", [8], 0.01)]
    return make_model(helper.make_graph(nodes, "mixture", inputs, outputs, weights))


def build_redundant_chain(block_count: int) -> onnx.ModelProto:
    """Return a chain of blocks that share their weights. Each simplifies to Conv and Tanh."""
    nodes = []
    x = "x"
    for block_index in range(block_count):
        names = [f"/block.{block_index}/{index}" for index in range(OPS_PER_REDUNDANT_BLOCK)]
        ops = [
            ("Conv", [x, "w"]),
            ("BatchNormalization", [names[0], "c", "c", "c", "c"]),
            ("Identity", [names[1]]),
            ("Shape", [names[2]]),
            ("Reshape", [names[2], names[3]]),
            ("Transpose", [names[4]]),
            ("Transpose", [names[5]]),
            ("Tanh", [names[6]]),
        ]
        for (op_type, input_names), name in zip(ops, names, strict=True):
            nodes.append(helper.make_node(op_type, input_names, [name], f"{name}_op"))
        x = names[-1]

    shape = ["n", 2, 4]
    inputs = [make_float_value_info("x", shape)]
    outputs = [make_float_value_info(x, shape)]
    weights = [make_filled_initializer("w", [2, 2, 1], 0.5), make_filled_initializer("c", [2], 0.5)]
    return make_model(helper.make_graph(nodes, "cluttered", inputs, outputs, weights))
