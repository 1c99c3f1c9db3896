"""The driver of both inference modes: traversal, stored tensors, and the cache of op results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import onnx_ir as ir

from graphlab.formats.onnx.shape_inference.value_info import UNKNOWN_INFO, InferredValueInfo
from graphlab.model import Model
from graphlab.model.graph import get_constant_tensor, get_input_values, get_subgraphs

OpResult = Sequence[InferredValueInfo]
"""The info of each of `get_output_values(node)`."""


class ShapeDriver(ABC):
    """Infers values on demand or in graph order. It never modifies the model.

    A subclass is one mode. It decides what to assume about a value that no op computes, and how
    to infer the outputs of one op. An op that fails loses only the shapes of its own outputs.
    """

    max_data_sizes: ClassVar[Mapping[ir.DataType | None, int]]
    """For each dtype whose elements are propagated, the maximum element count of a tensor."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._infos: dict[ir.Value, InferredValueInfo] = {}
        self._op_results: dict[object, OpResult] = {}

    def __getitem__(self, requested_value: ir.Value) -> InferredValueInfo:
        """The info of `requested_value`, after inferring the values that it depends on."""
        infos = self._infos
        pending_values = [requested_value]
        while requested_value not in infos:  # a graph may be too deep for recursion
            value = pending_values.pop()
            if value in infos:
                continue
            node = value.producer()
            if node is None or get_constant_tensor(value) is not None:
                infos[value] = self._describe_source(value)
            elif missing_inputs := self._find_missing_inputs(node):
                pending_values += [value, *missing_inputs]
            else:
                self._infer_node(node)
        return infos[requested_value]

    def infer_graph(self, graph: ir.Graph) -> None:
        """Infer every value of `graph` and its subgraphs. The graph may be invalid or cyclic."""
        for value in graph.initializers.values():
            self._infos[value] = self._describe_tensor(value.const_value)
        for value in graph.inputs:
            self._infos[value] = self._describe_source(value)
        for node in graph:
            self._add_missing_sources(get_input_values(node))
            for subgraph in get_subgraphs(node).values():
                self.infer_graph(subgraph)
            self._infer_node(node)
        self._add_missing_sources(graph.outputs)

    @abstractmethod
    def _describe_source(self, value: ir.Value) -> InferredValueInfo:
        """The info of a value that is not inferred from other values, such as a graph input."""

    @abstractmethod
    def _infer_node(self, node: ir.Node) -> None:
        """Store the info of the outputs of `node`. That of its inputs is already stored."""

    def _find_missing_inputs(self, node: ir.Node) -> list[ir.Value]:
        return [value for value in node.inputs if value is not None and value not in self._infos]

    def _add_missing_sources(self, values: Sequence[ir.Value]) -> None:
        for value in values:
            if value not in self._infos:
                self._infos[value] = self._describe_source(value)

    def _get_input_infos(self, node: ir.Node) -> list[InferredValueInfo]:
        """The stored info of each of `node.inputs`, including the omitted ones."""
        return [UNKNOWN_INFO if value is None else self._infos[value] for value in node.inputs]

    def _is_data_propagated(self, dtype: ir.DataType | None, element_count: int | None) -> bool:
        if element_count is None or dtype not in self.max_data_sizes:
            return False
        return element_count <= self.max_data_sizes[dtype]

    def _describe_tensor(self, tensor: ir.TensorProtocol | None) -> InferredValueInfo:
        """The info of a stored tensor. Its data is read only if it is small."""
        if tensor is None:
            return UNKNOWN_INFO
        shape = tuple(tensor.shape.numpy())
        if not self._is_data_propagated(tensor.dtype, tensor.size):
            return InferredValueInfo(tensor.dtype, shape)
        try:
            array = tensor.numpy()
        except Exception:  # missing or corrupt data; onnx_ir raises several classes, and asserts
            return InferredValueInfo(tensor.dtype, shape)
        return InferredValueInfo(tensor.dtype, shape, tuple(array.ravel().tolist()))

    def _infer_with_cache(
        self,
        key: object,
        infer: Callable[[], OpResult],
        is_reusable: Callable[[OpResult], bool] | None = None,
    ) -> OpResult:
        """Call `infer` once per `key`, so that repeated layers cost one lookup each."""
        result = self._op_results.get(key)
        if result is None:
            result = infer()
            if is_reusable is None or is_reusable(result):
                self._op_results[key] = result
        return result
