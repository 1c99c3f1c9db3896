"""Extract subgraphs whose inputs hold the correct tensors of one run."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.comparison.black_box.dynamic_types import find_dynamic_types
from graphlab.execution.activation_cache import ActivationCache
from graphlab.execution.inputs import Feeds
from graphlab.execution.program import Instruction, Program
from graphlab.model import Model, TensorType
from graphlab.model.copying import extract_nodes
from graphlab.model.graph import (
    create_weight,
    find_ancestors,
    get_input_values,
    get_output_values,
    get_stored_tensor,
)
from graphlab.model.traits import Category, OpTraits
from graphlab.model.types import ELEMENT_NAMES


class ExtractionStyle(NamedTuple):
    """What a subgraph keeps of the file. With less it is smaller, and suits more runtimes."""

    has_constant_ops: bool = False
    """Whether a Constant op stays an op, and does not become a weight."""
    is_dynamic: bool = False
    """Whether the inputs keep the model's dynamic dimensions."""


DEFAULT_STYLE = ExtractionStyle()


@dataclass
class Subgraph:
    """Some ops of the model, with the data that they read from the others."""

    nodes: list[ir.Node]
    inputs: dict[ir.Value, Any]
    outputs: list[ir.Value]
    style: ExtractionStyle = DEFAULT_STYLE
    is_original: bool = False
    """Whether it stands for the model itself, and not for a copy of all its ops."""


class ReferenceRun:
    """The run of `op_model` on `feeds`. Raises GraphlabError if an op fails."""

    def __init__(self, op_model: Model, feeds: Feeds) -> None:
        self.op_model = op_model
        self.feeds = feeds
        self.program = Program.from_model(op_model)
        self.cache = ActivationCache(self.program, feeds)
        self.nodes = [instruction.node for instruction in self.program.compute_instructions]
        self.types: dict[ir.Value, TensorType] = {}
        self.non_tensor_values: set[ir.Value] = set()
        """Sequences, maps and empty optionals, which few runtimes take or return."""
        self._fed_values = {value for value in op_model.graph.inputs if value.name in feeds}
        self.data_values = {value for value in self._fed_values if value.const_value is None}
        """The values that depend on the data of the feeds, and not only on their shapes."""
        for _ in self.program.instructions:
            self._record_op(self.cache.execute_next_instruction().node)

    def list_styles(self) -> list[ExtractionStyle]:
        """Return the styles that differ for this model. Each keeps more than the one before."""
        styles = [DEFAULT_STYLE]
        if _find_constant_ops(self.nodes):
            styles.append(ExtractionStyle(has_constant_ops=True))
        if any(TensorType.from_value(value).size is None for value in self._fed_values):
            styles.append(ExtractionStyle(has_constant_ops=True, is_dynamic=True))
        return styles

    def get_traits(self, node: ir.Node) -> OpTraits:
        return self.program.dialect.get_traits(node)

    def get_shape(self, value: ir.Value) -> tuple[int, ...]:
        return tuple(map(int, self.types[value].shape or ()))

    def get_index(self, node: ir.Node) -> int:
        return self.program.index_by_node[node]

    def get_instruction(self, node: ir.Node) -> Instruction:
        return self.program.instructions[self.get_index(node)]

    def is_data_op(self, node: ir.Node) -> bool:
        return not self.data_values.isdisjoint(node.outputs)

    def sort_nodes(self, nodes: Iterable[ir.Node]) -> list[ir.Node]:
        return sorted(set(nodes), key=self.get_index)

    def find_slice(self, value: ir.Value, boundary: Collection[ir.Value]) -> list[ir.Node]:
        """Return the ops that compute `value` from the weights and the values in `boundary`."""

        def is_boundary(other: ir.Value) -> bool:
            return other in boundary or get_stored_tensor(other) is not None

        return self.sort_nodes(find_ancestors([value], is_boundary))

    def select_subgraph(
        self,
        nodes: Iterable[ir.Node],
        observed_values: Collection[ir.Value] = (),
        style: ExtractionStyle = DEFAULT_STYLE,
    ) -> Subgraph:
        """Return the subgraph of `nodes`, with those of `observed_values` in it as outputs too.

        Its other outputs are the tensors that the full graph needs from it. No fusion removes
        those in the full graph either.
        """
        selected_nodes = self._drop_unread_constants(self._add_sequence_producers(nodes))
        node_set = set(selected_nodes)
        input_values = []
        outputs = []
        for node in selected_nodes:
            for value in get_input_values(node):
                is_computed = value in self._fed_values or get_stored_tensor(value) is None
                if is_computed and value.producer() not in node_set:
                    input_values.append(value)
            for value in get_output_values(node):
                if value in self.non_tensor_values:
                    continue
                if value in observed_values or self._is_needed_outside(value, node_set):
                    outputs.append(value)
        inputs = {value: self.cache[value] for value in input_values}
        return Subgraph(selected_nodes, inputs, outputs, style)

    def get_full_graph(self) -> Subgraph:
        inputs = {value: self.cache[value] for value in self._fed_values}
        outputs = [value for value in self.op_model.graph.outputs if self._is_computed(value)]
        return Subgraph(self.nodes, inputs, list(dict.fromkeys(outputs)), is_original=True)

    def extract_model(self, subgraph: Subgraph, model: Model) -> tuple[Model, Feeds]:
        """Return `subgraph` as a model on the runtime of `model`, and its feeds.

        An input that is computed from weights and shapes alone becomes a weight, since most
        runtimes need such a tensor when they compile.
        """
        if subgraph.is_original:
            return model, self.feeds
        types = self._dynamic_types if subgraph.style.is_dynamic else self.types
        nodes = subgraph.nodes
        if subgraph.style.has_constant_ops:
            nodes = self.sort_nodes([*nodes, *_find_constant_ops(nodes)])
        extracted = extract_nodes(model.ir, nodes, subgraph.outputs, types)
        graph = extracted.graph
        copies = {value.name: value for value in (*graph.inputs, *graph.initializers.values())}
        has_data_input = not self.data_values.isdisjoint(subgraph.inputs)
        feeds = {}
        for value, data in subgraph.inputs.items():
            copy = copies[value.name]
            is_constant = has_data_input and value not in self.data_values
            if copy.is_initializer() or (is_constant and isinstance(data, np.ndarray)):
                _replace_by_weight(graph, copy, data)
            else:
                feeds[str(value.name)] = data
        model.format.finalize_extracted_model(extracted, model)
        extracted_model = dataclasses.replace(
            model, ir=extracted, example_inputs=None, measure_types=None, cache={}
        )
        return extracted_model, feeds

    @functools.cached_property
    def _dynamic_types(self) -> dict[ir.Value, TensorType]:
        return find_dynamic_types(self.op_model, self.types)

    def _record_op(self, node: ir.Node) -> None:
        input_values = get_input_values(node)
        output_values = get_output_values(node)
        for value in (*input_values, *output_values):
            if value not in self.types:
                self.types[value] = self._measure_type(value)
        reads_data = not self.data_values.isdisjoint(input_values)
        if reads_data and self.get_traits(node).category is not Category.SHAPE:
            self.data_values.update(output_values)

    def _measure_type(self, value: ir.Value) -> TensorType:
        tensor = get_stored_tensor(value)
        if tensor is not None and value not in self._fed_values:
            return TensorType(ELEMENT_NAMES.get(tensor.dtype), tuple(tensor.shape.numpy()))
        data = self.cache[value]
        if not isinstance(data, np.ndarray):
            self.non_tensor_values.add(value)
        return TensorType.from_data(data)

    def _is_computed(self, value: ir.Value) -> bool:
        return value in self.program.producer and value not in self.non_tensor_values

    def _is_needed_outside(self, value: ir.Value, node_set: set[ir.Node]) -> bool:
        consumers = self._get_consumers(value)
        if value not in self.data_values and not node_set.isdisjoint(consumers):
            return value.is_graph_output()  # the other ops get their own copy, as a weight
        if not consumers:  # an op with no used output is still a valid model
            sibling_values = get_output_values(self.program.producer[value].node)
            return value.is_graph_output() or not any(map(self._is_used, sibling_values))
        return value.is_graph_output() or not node_set.issuperset(consumers)

    def _is_used(self, value: ir.Value) -> bool:
        return value.is_graph_output() or value in self.program.consumers

    @functools.cached_property
    def _consumers(self) -> dict[ir.Value, list[ir.Node]]:
        return {
            value: [instruction.node for instruction in instructions]
            for value, instructions in self.program.consumers.items()
        }

    def _get_consumers(self, value: ir.Value) -> list[ir.Node]:
        """Unlike `value.consumers()`, it has the op of a body in place of the op inside it."""
        return self._consumers.get(value, [])

    def find_neighbors(self, node: ir.Node) -> list[ir.Node]:
        """Return the ops that write the inputs of `node`, and then those that read its outputs."""
        neighbors = []
        for value in get_input_values(node):
            if producer := self.program.producer.get(value):
                neighbors.append(producer.node)
        for value in get_output_values(node):
            neighbors += self._get_consumers(value)
        return neighbors

    def _add_sequence_producers(self, nodes: Iterable[ir.Node]) -> list[ir.Node]:
        """Return `nodes` in execution order, with the ops that build the sequences they read."""
        nodes = list(nodes)
        sequences: list[ir.Value] = []
        for node in nodes:
            sequences += self.non_tensor_values.intersection(get_input_values(node))
        producers = find_ancestors(sequences, lambda value: value not in self.non_tensor_values)
        return self.sort_nodes([*nodes, *producers])

    def _drop_unread_constants(self, nodes: Sequence[ir.Node]) -> list[ir.Node]:
        """Drop the arithmetic on weights and shapes that no other op of `nodes` reads."""
        kept_nodes: set[ir.Node] = set()
        for node in reversed(nodes):
            for value in get_output_values(node):
                is_read = not kept_nodes.isdisjoint(self._get_consumers(value))
                if is_read or value in self.data_values or value.is_graph_output():
                    kept_nodes.add(node)
        return [node for node in nodes if node in kept_nodes] or list(nodes)


def _find_constant_ops(nodes: Sequence[ir.Node]) -> list[ir.Node]:
    """Return the Constant ops whose stored tensors `nodes` read."""
    constant_ops = []
    for node in nodes:
        for value in get_input_values(node):
            producer = value.producer()
            if producer is not None and get_stored_tensor(value) is not None:
                constant_ops.append(producer)
    return constant_ops


def _replace_by_weight(graph: ir.Graph, value: ir.Value, data: np.ndarray) -> None:
    weight = create_weight(value.name, data)
    value.const_value = weight.const_value
    value.shape = weight.shape
    if value.is_graph_input():
        graph.inputs.remove(value)
        graph.register_initializer(value)
