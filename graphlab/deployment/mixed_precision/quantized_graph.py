"""The quantizers of an ONNX model, in any of its forms and in any of its subgraphs."""

from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.quantization_params import (
    QPARAMS_PRESERVING_OPS,
    build_quantization_table,
)
from graphlab.model.graph import get_constant_tensor, get_stored_tensor, walk_nodes
from graphlab.model.quantization_params import QuantizationParams

QUANTIZE_OPS = ("QuantizeLinear", "DynamicQuantizeLinear")
DEQUANTIZE_OP = "DequantizeLinear"
CONVERSION_OPS = (*QUANTIZE_OPS, DEQUANTIZE_OP)


class Quantizer(NamedTuple):
    """One source of rounding error."""

    name: str
    """That of `node`. An integer op with weights has two quantizers: its output's has that name."""
    kind: Literal["weight", "activation"]
    node: ir.Node
    """The op that reads the weights, or the op that rounds the activation."""

    @property
    def layer(self) -> ir.Node | None:
        """The op that reads the weights or computes the activation. None for a model's input."""
        if self.node.op_type not in QUANTIZE_OPS:
            return self.node
        return get_producer(self.node.inputs[0])


class QuantizedGraph:
    """The scale and the zero point with which each op reads and writes integers.

    They are stored by op and input index, so they remain valid while an edit replaces tensors.
    """

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.input_qparams: dict[ir.Node, dict[int, QuantizationParams]] = {}
        self.output_qparams: dict[ir.Node, QuantizationParams] = {}
        for scope in (graph, *graph.subgraphs()):
            self._read_qparams(scope)

    def _read_qparams(self, graph: ir.Graph) -> None:
        table = build_quantization_table(graph)
        for node in graph:
            for index, value in enumerate(node.inputs):
                if value is None:
                    continue
                qparams = table.qparams_by_use.get((node, value))
                if index == 0 and node.op_type in QPARAMS_PRESERVING_OPS:
                    qparams = table.qparams_by_value.get(value)
                if qparams is not None:
                    self.input_qparams.setdefault(node, {})[index] = qparams
            if node.outputs and node.outputs[0] in table.qparams_by_value:
                self.output_qparams[node] = table.qparams_by_value[node.outputs[0]]

    def find_quantizers(self) -> dict[str, Quantizer]:
        """Each quantizer by name, in execution order."""
        nodes = list(walk_nodes(self.graph))
        repeated_quantizers = set()
        for node in nodes:
            if node.op_type == DEQUANTIZE_OP:
                repeated_quantizers.update(self.find_repeated_quantizers(node))
        quantizers = {}
        for node in nodes:
            name = str(node.name)
            if node.op_type not in CONVERSION_OPS and self.find_weights(node):
                quantizers[name] = Quantizer(name, "weight", node)
                name = str(node.outputs[0].name)
            if self._rounds_activation(node) and node not in repeated_quantizers:
                quantizers.setdefault(name, Quantizer(name, "activation", node))
        return quantizers

    def find_weights(self, node: ir.Node) -> list[ir.Value]:
        """The quantized weights that `node` reads, directly or through a DequantizeLinear."""
        weights = []
        for index, value in enumerate(node.inputs):
            integers = value
            if dequantizer := self.get_dequantizer(value):
                integers = dequantizer.inputs[0]
            elif index not in self.input_qparams.get(node, {}):
                continue
            if integers is not None and is_weight(integers):
                weights.append(integers)
        return weights

    def get_dequantizer(self, value: ir.Value | None) -> ir.Node | None:
        """The DequantizeLinear that computes `value` from integers, if one does."""
        producer = get_producer(value)
        is_dequantizer = producer is not None and producer.op_type == DEQUANTIZE_OP
        return producer if is_dequantizer and producer in self.input_qparams else None

    def find_repeated_quantizers(self, dequantizer: ir.Node) -> list[ir.Node]:
        """The ops that round the output of `dequantizer` to the same values, after it is moved.

        They add no error, but would bring it back if the first quantizer alone were removed.
        """
        qparams = self.input_qparams.get(dequantizer, {}).get(0)
        quantizers = []
        pending_values = list(dequantizer.outputs)
        while qparams and pending_values:
            for consumer, index in pending_values.pop().uses():
                if index != 0:
                    continue
                if consumer.op_type in QPARAMS_PRESERVING_OPS:
                    pending_values += consumer.outputs
                elif consumer.op_type in QUANTIZE_OPS:
                    if have_same_qparams(qparams, self.output_qparams.get(consumer)):
                        quantizers.append(consumer)
        return quantizers

    def _rounds_activation(self, node: ir.Node) -> bool:
        if node not in self.output_qparams or node.op_type in QPARAMS_PRESERVING_OPS:
            return False
        return not is_weight(node.outputs[0])


def get_producer(value: ir.Value | None) -> ir.Node | None:
    return None if value is None else value.producer()


def is_weight(integers: ir.Value) -> bool:
    """Whether `integers` is stored, or is quantized from a stored tensor, as training leaves it."""
    producer = integers.producer()
    if producer is not None and producer.op_type == "QuantizeLinear":
        return get_constant_tensor(producer.inputs[0]) is not None
    return get_stored_tensor(integers) is not None


def have_same_qparams(first: QuantizationParams, second: QuantizationParams | None) -> bool:
    if second is None:
        return False
    if first.scale is second.scale and first.zero_point is second.zero_point:
        return True
    first_arrays = first.resolve_static_params()
    second_arrays = second.resolve_static_params()
    if first_arrays is None or second_arrays is None or first_arrays.axis != second_arrays.axis:
        return False
    has_same_scale = np.array_equal(first_arrays.scale, second_arrays.scale)
    return has_same_scale and np.array_equal(first_arrays.zero_point, second_arrays.zero_point)
