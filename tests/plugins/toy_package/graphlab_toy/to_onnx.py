"""A lowering to ONNX, from which graphlab's own lowerings go on to ncnn and C."""

import numpy as np

from graphlab.model import Lowering, Model
from graphlab.model.format import FORMATS
from graphlab.model.graph import create_weight

_ONNX_OP_TYPES = {"dense": "MatMul", "relu": "Relu", "gain": "Mul"}


def lower_to_onnx(model: Model) -> Lowering:
    """Each layer becomes one ONNX op."""
    onnx_model = model.ir.clone()
    graph = onnx_model.graph
    graph.name = "toy"
    graph.opset_imports.clear()
    graph.opset_imports[""] = 18
    lowered_nodes_by_source = {}
    for source_node, node in zip(model.graph, graph, strict=True):
        if node.op_type == "gain":
            array = np.array(node.attributes.pop("factor").value, np.float32)
            factor = create_weight(f"{node.name}.factor", array)
            graph.register_initializer(factor)
            node.resize_inputs(2)
            node.replace_input_with(1, factor)
        node.domain = ""
        node.op_type = _ONNX_OP_TYPES[node.op_type]
        lowered_nodes_by_source[source_node] = [node]
    return Lowering(Model(onnx_model, FORMATS.load("onnx"), model.name), lowered_nodes_by_source)
