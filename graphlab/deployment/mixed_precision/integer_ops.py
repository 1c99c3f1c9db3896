"""Restate an op on integers as its float op between DequantizeLinear and QuantizeLinear.

In that form every quantizer is an op of its own, so one edit removes any of them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.deployment.graph_editor import GraphEditor
from graphlab.deployment.mixed_precision.quantized_graph import (
    DEQUANTIZE_OP,
    QuantizedGraph,
    get_producer,
)
from graphlab.formats.onnx.quantization_params import QPARAMS_PRESERVING_OPS
from graphlab.model.graph import get_attributes
from graphlab.model.quantization_params import QuantizationParams
from graphlab.rewriting.context import get_optional_input

_QLINEAR_FUNCTIONS = (
    "Conv MatMul Add Mul Sigmoid LeakyRelu AveragePool GlobalAveragePool Softmax Concat Where"
)
_FLOAT_OP_BY_QLINEAR_OP = {f"QLinear{name}": name for name in _QLINEAR_FUNCTIONS.split()}
_FLOAT_OP_BY_QLINEAR_OP["QGemm"] = "Gemm"
_BIAS_INDEX_BY_OP = {"QLinearConv": 8, "QGemm": 6}
_QLINEAR_ATTRIBUTES = ("channels_last", "opset")
"""The float ops lack these."""
_DYNAMIC_OPS = ("MatMulInteger", "ConvInteger")
"""Each is followed by a Cast and a Mul, which scale its int32 output to float."""
_DATA_INDICES_BY_OP = {"Pad": (0, 2), "Clip": (0, 1, 2)}
"""The fill value and the bounds are integers of the same scale as the first input."""


class IntegerOpExpander:
    """Edits the graph of `editor`, and keeps `quantized_graph` up to date."""

    def __init__(self, editor: GraphEditor, quantized_graph: QuantizedGraph) -> None:
        self._editor = editor
        self._graph = quantized_graph
        self._float_nodes: dict[ir.Node, ir.Node] = {}
        self._quantizers: dict[ir.Node, ir.Node] = {}

    def expand_op(self, node: ir.Node) -> ir.Node:
        """The float op that replaces `node`, or `node` itself if it has no such form."""
        if node not in self._float_nodes:
            self._float_nodes[node] = self._create_float_op(node) or node
        return self._float_nodes[node]

    def expose_quantizer(self, node: ir.Node) -> ir.Node:
        """The QuantizeLinear that rounds the output of `node`, or `node` itself if none can."""
        self.expand_op(node)
        return self._quantizers.get(node, node)

    def _create_float_op(self, node: ir.Node) -> ir.Node | None:
        if node not in self._graph.input_qparams:
            return None
        if node.op_type in _FLOAT_OP_BY_QLINEAR_OP and not node.attributes.get_int("channels_last"):
            return self._expand_qlinear_op(node)
        if node.op_type in _DYNAMIC_OPS:
            return self._expand_dynamic_op(node)
        if node.op_type in QPARAMS_PRESERVING_OPS and not node.domain:
            return self._expand_data_movement_op(node)
        return None

    def _expand_qlinear_op(self, node: ir.Node) -> ir.Node | None:
        input_qparams = self._graph.input_qparams[node]
        bias = None
        if node.op_type in _BIAS_INDEX_BY_OP:
            bias = get_optional_input(node, _BIAS_INDEX_BY_OP[node.op_type])
        bias_qparams = None if bias is None else self._create_bias_qparams(node)
        if bias is not None and bias_qparams is None:
            return None
        operands = list(node.inputs[:1]) if node.op_type == "QLinearWhere" else []
        for index, qparams in input_qparams.items():
            operands.append(self._dequantize_value(node, node.inputs[index], qparams))
        if bias_qparams is not None:
            operands.append(self._dequantize_value(node, bias, bias_qparams))
        return self._replace_op(node, _FLOAT_OP_BY_QLINEAR_OP[node.op_type], operands)

    def _create_bias_qparams(self, node: ir.Node) -> QuantizationParams | None:
        """A bias has the scale of the products that it is added to."""
        scale = np.array(node.attributes.get_float("alpha", 1.0), np.float32)
        for qparams in self._graph.input_qparams[node].values():
            arrays = qparams.resolve_static_params()
            if arrays is None:
                return None
            scale = scale * arrays.scale.squeeze()
        weight = self._editor.add_weight(f"{node.name}_bias_scale", np.asarray(scale))
        return QuantizationParams(weight, axis=-1)

    def _expand_dynamic_op(self, node: ir.Node) -> ir.Node | None:
        x, weight = node.inputs[:2]
        quantizer = get_producer(x)
        rescaling = _find_only_consumer(_find_only_consumer(node, "Cast"), "Mul")
        if quantizer is None or quantizer not in self._graph.output_qparams or rescaling is None:
            return None
        operands = [
            self._dequantize_value(node, x, self._graph.output_qparams[quantizer]),
            self._dequantize_value(node, weight, self._graph.input_qparams[node][1]),
        ]
        op_type = node.op_type.removesuffix("Integer")
        float_node = self._editor.insert_op(node, op_type, operands, get_attributes(node))
        self._editor.replace_output(rescaling.outputs[0], float_node.outputs[0])
        self._editor.transfer_identity(node, float_node)
        return float_node

    def _expand_data_movement_op(self, node: ir.Node) -> ir.Node | None:
        if node not in self._graph.output_qparams and node.op_type != "Gather":
            return None
        if len(node.outputs) > 1 and node.op_type != "Split":  # MaxPool with indices
            return None
        qparams = self._graph.input_qparams[node][0]
        self._graph.output_qparams[node] = qparams
        operands = list(node.inputs)
        for index in _DATA_INDICES_BY_OP.get(node.op_type, (0,)):
            if get_optional_input(node, index) is not None:
                operands[index] = self._dequantize_value(node, operands[index], qparams)
        return self._replace_op(node, node.op_type, operands)

    def _replace_op(
        self, node: ir.Node, op_type: str, operands: Sequence[ir.Value | None]
    ) -> ir.Node:
        attributes = get_attributes(node)
        for name in _QLINEAR_ATTRIBUTES:
            attributes.pop(name, None)
        float_node = self._editor.insert_op(node, op_type, operands, attributes, len(node.outputs))
        qparams = self._graph.output_qparams.get(node)
        for old_output, new_output in zip(node.outputs, float_node.outputs, strict=True):
            if qparams is not None:
                inputs = [new_output, *_get_qparams_inputs(qparams)]
                quantizer = self._editor.insert_op(node, "QuantizeLinear", inputs)
                self._graph.output_qparams[quantizer] = qparams
                self._quantizers[node] = quantizer
                new_output = quantizer.outputs[0]
            self._editor.replace_output(old_output, new_output)
        self._editor.transfer_identity(node, float_node)
        return float_node

    def _dequantize_value(
        self, consumer: ir.Node, integers: ir.Value | None, qparams: QuantizationParams
    ) -> ir.Value:
        attributes: dict[str, Any] = {}
        arrays = qparams.resolve_static_params()
        if arrays is not None and arrays.axis is not None:
            attributes["axis"] = arrays.axis
        inputs = [integers, *_get_qparams_inputs(qparams)]
        dequantizer = self._editor.insert_op(consumer, DEQUANTIZE_OP, inputs, attributes)
        self._graph.input_qparams[dequantizer] = {0: qparams}
        return dequantizer.outputs[0]


def _get_qparams_inputs(qparams: QuantizationParams) -> list[ir.Value]:
    """The scale, and the zero point unless it is the default."""
    return [param for param in (qparams.scale, qparams.zero_point) if isinstance(param, ir.Value)]


def _find_only_consumer(node: ir.Node | None, op_type: str) -> ir.Node | None:
    consumers = [] if node is None else node.successors()
    return consumers[0] if len(consumers) == 1 and consumers[0].op_type == op_type else None
