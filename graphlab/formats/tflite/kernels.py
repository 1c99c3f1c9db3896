"""Run one op in an interpreter of its own."""

import operator
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphlab.formats.tflite.interpreter import InterpreterSettings, RemoteInterpreter
from graphlab.formats.tflite.records import is_built_in_op, is_resource
from graphlab.formats.tflite.variables import RANDOM_OP_TYPES
from graphlab.formats.tflite.writer import Subgraph
from graphlab.model import Kernel
from graphlab.model.graph import get_input_values
from graphlab.model.runtime import derive_seed
from graphlab.model.types import ELEMENT_NAMES, get_dtype_name

_WEIGHT_DECODERS = ("DENSIFY", "DEQUANTIZE")
"""The interpreter applies these to a weight once, when it loads the file."""


def create_kernel(node: ir.Node, graph: ir.Graph, settings: InterpreterSettings) -> Kernel:
    """`graph` is the main graph, whose CALL_ONCE ops initialize the variables and tables."""
    if is_built_in_op(node, "VAR_HANDLE"):
        return lambda: [_read_initial_contents(node, graph, settings)]
    if is_built_in_op(node, "READ_VARIABLE"):
        return _read_variable
    if is_built_in_op(node, "ASSIGN_VARIABLE"):
        return lambda handle, contents, mutated_handle: [contents]
    if is_built_in_op(node, "CALL_ONCE", "HASHTABLE"):
        return lambda: [np.zeros(0) for _ in node.outputs]
    if is_built_in_op(node, "DENSIFY"):  # the reader has done that
        return lambda weight: [weight]
    return OpKernel(node, graph, settings)


class OpKernel:
    """The op's weights are stored in its file, so LiteRT picks the same kernel as for the model."""

    def __init__(self, node: ir.Node, graph: ir.Graph, settings: InterpreterSettings) -> None:
        self._node = node
        self._graph = graph
        self._settings = settings
        self._values = get_input_values(node)
        distinct_values = [value for value in dict.fromkeys(self._values) if not is_resource(value)]
        self._weights = [value for value in distinct_values if _is_weight(value)]
        self._inputs = [value for value in distinct_values if not _is_weight(value)]
        self.is_weight_decoder = any(map(_is_weight, node.outputs))
        self._cache: tuple[list[np.ndarray], RemoteInterpreter] | None = None
        """The weights of the last call, and the interpreter that holds them."""
        self._decoded_weights: tuple[np.ndarray, list[np.ndarray]] | None = None
        """Returning the same arrays spares each consumer from loading its weights again."""

    def __call__(self, *arrays: np.ndarray) -> Sequence[np.ndarray]:
        if self.is_weight_decoder:
            return self._decode_weight(arrays[0])
        interpreter, inputs = self._bind_arrays(arrays)
        return interpreter.run_calls([inputs])

    def time_calls(self, arrays: Sequence[np.ndarray], call_count: int) -> list[float]:
        interpreter, inputs = self._bind_arrays(arrays)
        return interpreter.time_calls(inputs, call_count)

    def _decode_weight(self, weight: np.ndarray) -> list[np.ndarray]:
        cached = self._decoded_weights
        if cached is None or cached[0] is not weight:
            if weight.dtype == np.float16:
                outputs = [weight.astype(np.float32)]
            else:
                outputs = self._create_interpreter([weight]).run_calls([[]])
            cached = self._decoded_weights = (weight, outputs)
        return cached[1]

    def _bind_arrays(
        self, arrays: Sequence[np.ndarray]
    ) -> tuple[RemoteInterpreter, list[np.ndarray]]:
        """The interpreter for the weights among `arrays`, and its inputs."""
        array_by_value = dict(zip(self._values, arrays, strict=True))
        weights = [array_by_value[value] for value in self._weights]
        cached = self._cache
        if cached is None or not all(map(operator.is_, weights, cached[0], strict=True)):
            cached = self._cache = (weights, self._create_interpreter(weights))
        return cached[1], [np.asarray(array_by_value[value]) for value in self._inputs]

    def _create_interpreter(self, weights: list[np.ndarray]) -> RemoteInterpreter:
        node = self._node
        constants = dict(zip(self._weights, map(np.asarray, weights), strict=True))
        for value, array in constants.items():
            if value.dtype and get_dtype_name(array.dtype) != ELEMENT_NAMES[value.dtype]:
                raise ValueError(f"{value.name!r} must be {ELEMENT_NAMES[value.dtype]}")
        nodes = [node]
        for handle in filter(is_resource, self._values):
            nodes = [*_list_setup_nodes(handle, self._graph), node]
        subgraph = Subgraph(nodes, self._inputs, list(node.outputs), constants=constants)
        if is_built_in_op(node, *RANDOM_OP_TYPES) and not node.attributes.get_int("seed"):
            subgraph.attributes = {"seed": derive_seed(node.name) + 1}
        settings = self._settings
        if not self._inputs and settings.kernels == "xnnpack":
            settings = settings._replace(kernels="builtin")  # XNNPACK fails on a constant graph
        return RemoteInterpreter(subgraph, self._graph, settings)


def _is_weight(value: ir.Value) -> bool:
    """Whether `value` is stored, or is only decoded from a stored tensor."""
    source: ir.Value | None = value
    while source is not None and (producer := source.producer()):
        if not is_built_in_op(producer, *_WEIGHT_DECODERS) or len(producer.inputs) != 1:
            return False
        source = producer.inputs[0]
    return source is not None and source.const_value is not None


def _list_setup_nodes(handle: ir.Value, graph: ir.Graph) -> list[ir.Node]:
    """The ops that initialize all resources, and the op that produces `handle`."""
    nodes = [node for node in graph if is_built_in_op(node, "CALL_ONCE")]
    producer = handle.producer()
    return nodes if producer is None else [*nodes, producer]


def _read_initial_contents(
    handle_node: ir.Node, graph: ir.Graph, settings: InterpreterSettings
) -> np.ndarray:
    """An empty array if the variable is assigned before it is read."""
    (handle,) = handle_node.outputs
    consumers = set(handle.consumers())
    first_consumer = next((node for node in graph if node in consumers), None)
    if first_consumer is None or not is_built_in_op(first_consumer, "READ_VARIABLE"):
        return np.zeros(0)
    nodes = [*_list_setup_nodes(handle, graph), first_consumer]
    subgraph = Subgraph(nodes, [], list(first_consumer.outputs))
    (contents,) = RemoteInterpreter(subgraph, graph, settings).run_calls([[]])
    return contents


def _read_variable(contents: np.ndarray) -> list[np.ndarray]:
    return [contents]
