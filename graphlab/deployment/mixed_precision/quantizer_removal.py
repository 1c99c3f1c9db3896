"""Remove quantizers from a model, so that chosen weights and activations are float again."""

import math
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from graphlab.deployment.graph_editor import GraphEditor, read_weight
from graphlab.deployment.mixed_precision.float_source import Bounds, FloatSource
from graphlab.deployment.mixed_precision.integer_ops import IntegerOpExpander
from graphlab.deployment.mixed_precision.quantized_graph import (
    DEQUANTIZE_OP,
    QUANTIZE_OPS,
    QuantizedGraph,
    get_producer,
    have_same_qparams,
    is_weight,
)
from graphlab.errors import GraphlabError
from graphlab.formats.onnx.rules.dequantization import CLIP_INPUTS_OPSET, infer_activation_bound
from graphlab.model import Model
from graphlab.model.graph import get_constant_tensor, get_stored_tensor, is_unused
from graphlab.model.quantization_params import QuantizationParams
from graphlab.rewriting.context import get_optional_input

PER_CHANNEL_OPSET = 13
SMOOTHING_SUFFIX = "_smoothing"
"""After the name of a layer, it names the factors that smoothing has taken out of its weight."""

_QUANTIZED_NAME_SUFFIXES = ("_QuantizeLinear_Output", "_quantized")
"""ONNX Runtime's quantizer appends one of these to the name of the float tensor."""
_MATMUL_NBITS_BIAS_INDEX = 5


def remove_quantizers(model: Model, names: Iterable[str], source: FloatSource) -> Model:
    """A copy of `model` without the quantizers that `QuantizedGraph.find_quantizers` so names."""
    remover = QuantizerRemover(model, source)
    quantizers = remover.quantized_graph.find_quantizers()
    for name in names:
        quantizer = quantizers[name]
        if quantizer.kind == "weight":
            remover.restore_inputs(quantizer.node)
        else:
            remover.restore_activation(quantizer.node)
    return remover.finish_edits()


class QuantizerRemover:
    """Edits a copy of a model. Its methods take the ops of `self.model`, in any order."""

    def __init__(self, model: Model, source: FloatSource) -> None:
        self._editor = GraphEditor(model)
        self._source = source
        self.model = self._editor.model
        self.quantized_graph = QuantizedGraph(self.model.graph)
        self._expander = IntegerOpExpander(self._editor, self.quantized_graph)
        self._float_values: dict[ir.Value | ir.Node, ir.Value] = {}
        """For a quantized weight or a quantizing op, the float tensor that replaces it."""

    def restore_inputs(self, node: ir.Node) -> None:
        """Give `node` its float weights, and let it read activations from before their rounding."""
        if node.op_type == "MatMulNBits":
            self._restore_matmul_nbits(node)
            return
        node = self._expander.expand_op(node)
        for index, value in enumerate(node.inputs):
            dequantizer = self.quantized_graph.get_dequantizer(value)
            integers = None if dequantizer is None else dequantizer.inputs[0]
            if dequantizer is None or integers is None:
                continue
            if not is_weight(integers):
                node.replace_input_with(index, self._find_unrounded_value(dequantizer) or value)
                continue
            repeated_quantizers = self.quantized_graph.find_repeated_quantizers(dequantizer)
            qparams = self.quantized_graph.input_qparams[dequantizer][0]
            node.replace_input_with(index, self._restore_weight(node, integers, qparams) or value)
            still_repeated = self.quantized_graph.find_repeated_quantizers(dequantizer)
            for quantizer in repeated_quantizers:
                if quantizer not in still_repeated:
                    self.restore_activation(quantizer)

    def restore_activation(self, node: ir.Node) -> None:
        """Remove the rounding of the output of `node`, for all of its consumers."""
        pending_nodes = [node]
        while pending_nodes:
            quantizer = self._expander.expose_quantizer(pending_nodes.pop())
            integers = quantizer.outputs[0]
            for consumer in integers.consumers():
                self._expander.expand_op(consumer)
            for consumer in integers.consumers():
                if consumer.op_type != DEQUANTIZE_OP or is_unused(consumer.outputs[0]):
                    continue
                if unrounded_value := self._find_unrounded_value(consumer):
                    pending_nodes += self.quantized_graph.find_repeated_quantizers(consumer)
                    self._editor.bypass_op(consumer, unrounded_value)

    def finish_edits(self) -> Model:
        if self._editor.opset < PER_CHANNEL_OPSET:
            self._fold_per_channel_dequantizers()
        self._hoist_weight_dequantizers()
        return self._editor.finish_edits()

    def _find_unrounded_value(self, dequantizer: ir.Node) -> ir.Value | None:
        """The tensor that the output of `dequantizer` approximates, if the graph can compute it."""
        producer = get_producer(dequantizer.inputs[0])
        if producer is None or dequantizer not in self.quantized_graph.input_qparams:
            return None
        self._expander.expand_op(producer)
        quantizer = get_producer(dequantizer.inputs[0])
        if quantizer is None or quantizer.op_type not in QUANTIZE_OPS:
            return None
        qparams = self.quantized_graph.input_qparams[dequantizer][0]
        if not have_same_qparams(qparams, self.quantized_graph.output_qparams.get(quantizer)):
            return None
        if quantizer not in self._float_values:
            bounds = self._find_dropped_bounds(quantizer)
            if bounds == Bounds():
                return quantizer.inputs[0]
            self._float_values[quantizer] = self._clip_input(quantizer, bounds)
        return self._float_values[quantizer]

    def _find_dropped_bounds(self, quantizer: ir.Node) -> Bounds:
        """A quantized range clips by itself, so quantizers drop the Relu or Clip before it."""
        x, *qparams = quantizer.inputs
        tensors = map(get_constant_tensor, qparams)
        arrays = [tensor.numpy() for tensor in tensors if tensor is not None]
        if x is None or not arrays:
            return Bounds()
        tensor_name = str(quantizer.outputs[0].name)
        for suffix in _QUANTIZED_NAME_SUFFIXES:
            if tensor_name.endswith(suffix):
                if bounds := self._source.find_dropped_bounds(tensor_name.removesuffix(suffix)):
                    return bounds
        zero_point = arrays[1] if len(arrays) > 1 else np.array(0, np.uint8)
        upper_bound = infer_activation_bound(x, arrays[0], zero_point)
        return Bounds() if upper_bound is None else Bounds(0, upper_bound)

    def _clip_input(self, quantizer: ir.Node, bounds: Bounds) -> ir.Value:
        x, scale = quantizer.inputs[:2]
        if bounds == Bounds(0, math.inf):
            return self._editor.insert_op(quantizer, "Relu", [x]).outputs[0]
        if self._editor.opset < CLIP_INPUTS_OPSET:
            attributes = {"min": float(bounds.low), "max": float(bounds.high)}
            return self._editor.insert_op(quantizer, "Clip", [x], attributes).outputs[0]
        dtype = read_weight(scale).dtype
        inputs = [self._editor.add_weight("bound", np.array(bound, dtype)) for bound in bounds]
        return self._editor.insert_op(quantizer, "Clip", [x, *inputs]).outputs[0]

    def _restore_weight(
        self, layer: ir.Node, integers: ir.Value, qparams: QuantizationParams
    ) -> ir.Value | None:
        """None if the scale is computed."""
        if get_stored_tensor(integers) is None:
            quantizer = integers.producer()
            assert quantizer is not None
            return quantizer.inputs[0]
        if integers not in self._float_values and qparams.is_stored:
            array = self._load_float_weight(layer, integers, qparams)
            name = str(integers.name).removesuffix("_quantized")
            self._float_values[integers] = self._editor.add_weight(name, array)
        return self._float_values.get(integers)

    def _load_float_weight(
        self, layer: ir.Node, integers: ir.Value, qparams: QuantizationParams
    ) -> np.ndarray:
        arrays = qparams.resolve_static_params()
        weight = None
        if arrays is not None:
            weight = self._source.find_weight(integers, arrays, self._find_smoothing_factors(layer))
            data = read_weight(integers)
            if weight is None and (data.ndim < 2 or data.dtype == np.int32):
                weight = arrays.dequantize_array(data)  # a bias that another tool has folded
        if weight is None:
            raise GraphlabError(
                f"{self._source.name} has no weight like {integers.name!r} of op {layer.name!r}, "
                f"so it is not the model that {self.model.name} was quantised from."
            )
        return np.asarray(weight, read_weight(qparams.scale).dtype, order="C")

    def _find_smoothing_factors(self, layer: ir.Node) -> np.ndarray | None:
        """The vector by which smoothing may have divided the weight of `layer`."""
        if layer.op_type == "Gather":
            factors = self.model.graph.initializers.get(f"{layer.name}{SMOOTHING_SUFFIX}")
            return None if factors is None else read_weight(factors).ravel()
        producer = get_producer(layer.inputs[0])
        while producer is not None and producer.op_type in (DEQUANTIZE_OP, *QUANTIZE_OPS):
            producer = get_producer(producer.inputs[0])
        if producer is None or producer.op_type != "Mul":
            return None
        tensor = get_constant_tensor(producer.inputs[1])
        return tensor.numpy() if tensor is not None and len(tensor.shape) == 1 else None

    def _restore_matmul_nbits(self, node: ir.Node) -> None:
        x, packed_weight = node.inputs[:2]
        assert packed_weight is not None
        qparams = self.quantized_graph.input_qparams[node][1]
        array = self._load_float_weight(node, packed_weight, qparams)
        weight = self._editor.add_weight(f"{packed_weight.name}_float", array.T.copy())
        product = last_node = self._editor.insert_op(node, "MatMul", [x, weight])
        if bias := get_optional_input(node, _MATMUL_NBITS_BIAS_INDEX):
            last_node = self._editor.insert_op(node, "Add", [product.outputs[0], bias])
        self._editor.replace_output(node.outputs[0], last_node.outputs[0])
        self._editor.transfer_identity(node, product)

    def _fold_per_channel_dequantizers(self) -> None:
        """An old opset has a scale per channel only inside integer ops, so store the floats."""
        for node, qparams_by_index in self.quantized_graph.input_qparams.items():
            if node.op_type != DEQUANTIZE_OP or "axis" not in node.attributes:
                continue
            arrays = qparams_by_index[0].resolve_static_params()
            tensor = get_constant_tensor(node.inputs[0])
            if arrays is not None and tensor is not None and not is_unused(node.outputs[0]):
                array = arrays.dequantize_array(tensor.numpy())
                self._editor.bypass_op(node, self._editor.add_weight(f"{node.name}_float", array))

    def _hoist_weight_dequantizers(self) -> None:
        """ONNX Runtime cannot load a float MatMul in a body that dequantizes an outer weight."""
        graph = self.model.graph
        for subgraph in list(graph.subgraphs()):
            for node in list(subgraph):
                if node.op_type != DEQUANTIZE_OP or node.outputs[0].is_graph_output():
                    continue
                inputs = filter(None, node.inputs)
                if not all(value.is_initializer() and value.graph is graph for value in inputs):
                    continue
                if not all(map(_has_8_bit_input, node.successors())):
                    subgraph.remove(node)
                    graph[0].prepend(node)


def _has_8_bit_input(layer: ir.Node) -> bool:
    producer = get_producer(layer.inputs[0])
    if producer is None or producer.op_type != DEQUANTIZE_OP:
        return False
    zero_point = get_constant_tensor(get_optional_input(producer, 2))
    return zero_point is None or zero_point.dtype.itemsize == 1
