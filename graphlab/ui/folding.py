"""Choose the ops that get no box of their own, and the drawn op that owns each of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from graphlab.model import Model
from graphlab.model.constants import find_constant_values
from graphlab.model.graph import get_input_values, get_stored_tensor
from graphlab.model.traits import Category, OpTraits

_MAX_SHAPE_TENSOR_SIZE = 16
"""A larger tensor holds data, even if it is computed from shapes alone."""
_MAX_CONSTANT_CHAIN_LENGTH = 8
_GROWING_FUNCTIONS = frozenset({"expand", "tile", "pad", "one_hot", "repeat_interleave"})


class IndexedGraph:
    """The ops of one graph by their index in execution order, with what each pass looks up."""

    def __init__(self, model: Model, graph: ir.Graph) -> None:
        self.model = model
        self.graph = graph
        self.nodes = list(graph)
        self.input_values = [get_input_values(node) for node in self.nodes]
        self.traits = list(map(model.dialect.get_traits, self.nodes))
        self.producer_indices: dict[ir.Value, int] = {}
        for index, node in enumerate(self.nodes):
            for value in node.outputs:
                self.producer_indices[value] = index


class QuantizedEdge(NamedTuple):
    """A quantise-dequantise pair that is drawn as an edge."""

    float_input: ir.Value
    quantized_value: ir.Value


@dataclass
class Folding:
    """The default folds nothing."""

    folded_op_owners: dict[int, int] = field(default_factory=dict)
    """For each constant op and each op of a `QuantizedEdge`, the index of its owner."""
    shape_op_owners: dict[int, int] = field(default_factory=dict)
    """For each op of shape arithmetic, the index of its owner."""
    quantized_edges: dict[ir.Value, QuantizedEdge] = field(default_factory=dict)
    """By the output of the dequantise op."""

    def resolve_owner(self, owner: int) -> int:
        """An owner that is itself folded passes its ops on to its own owner."""
        return self.folded_op_owners.get(owner, owner)

    def get_edge_source(self, value: ir.Value) -> ir.Value:
        """The tensor at which the edge that delivers `value` starts."""
        edge = self.quantized_edges.get(value)
        return value if edge is None else edge.float_input


def fold_ops(ops: IndexedGraph) -> Folding:
    """Fold constant ops, shape arithmetic and quantise-dequantise pairs."""
    constant_values = find_constant_values(ops.model, ops.graph, include_generated=True)
    constant_ops = _find_constant_ops(ops, constant_values)
    shape_ops = _find_shape_ops(ops, constant_ops, constant_values)
    folding = Folding()
    for index, owner in _assign_owners(ops, constant_ops, shape_ops).items():
        if index in constant_ops:
            folding.folded_op_owners[index] = owner
        else:
            folding.shape_op_owners[index] = owner
    _fold_quantization_pairs(ops, folding)
    return folding


def _find_constant_ops(ops: IndexedGraph, constant_values: set[ir.Value]) -> set[int]:
    constant_ops = set()
    for index, node in enumerate(ops.nodes):
        # An op without outputs, such as an assertion, is classified by its inputs.
        if constant_values.issuperset(node.outputs or ops.input_values[index]):
            constant_ops.add(index)
    return constant_ops


def _find_shape_ops(
    ops: IndexedGraph, constant_ops: set[int], constant_values: set[ir.Value]
) -> set[int]:
    """Find the ops that compute sizes, from their traits: the first paint precedes inference."""
    shape_ops: set[int] = set()
    shape_values: set[ir.Value] = set()
    # These depend only on the length of a shape, so a tensor of such a size is small too.
    rank_values: set[ir.Value] = set()
    for index, traits in enumerate(ops.traits):
        input_values = ops.input_values[index]
        reads_shape = traits.category is Category.SHAPE
        if index in constant_ops or (not reads_shape and shape_values.isdisjoint(input_values)):
            continue
        constants = [value for value in input_values if value in constant_values]
        variables = [value for value in input_values if value not in constant_values]
        if reads_shape:
            is_rank = shape_values.issuperset(variables)
        else:
            if not shape_values.issuperset(variables) or any(map(_is_large_constant, constants)):
                continue
            is_rank = rank_values.issuperset(variables)
            if _creates_tensor(traits, input_values[1:], constants) and not is_rank:
                continue
        shape_ops.add(index)
        shape_values.update(ops.nodes[index].outputs)
        if is_rank and traits.function != "full":
            rank_values.update(ops.nodes[index].outputs)
    return shape_ops


def _creates_tensor(
    traits: OpTraits, later_inputs: list[ir.Value], constants: list[ir.Value]
) -> bool:
    """Whether the size of an op's output is one of the computed sizes that it reads."""
    if traits.category in (Category.CONSTANT, Category.RANDOM, Category.CONTROL_FLOW):
        return True
    if traits.function in _GROWING_FUNCTIONS:
        return any(value not in constants for value in later_inputs)
    return False


def _is_large_constant(value: ir.Value) -> bool:
    """Whether `value` is a stored tensor of data, or is computed from one."""
    for _ in range(_MAX_CONSTANT_CHAIN_LENGTH):
        tensor = get_stored_tensor(value)
        if tensor is not None:
            return tensor.size > _MAX_SHAPE_TENSOR_SIZE
        producer = value.producer()
        if producer is None or not producer.inputs or producer.inputs[0] is None:
            break
        value = producer.inputs[0]
    return False


def _assign_owners(
    ops: IndexedGraph, constant_ops: set[int], shape_ops: set[int]
) -> dict[int, int]:
    """An op's owner is its first consumer, or that consumer's owner.

    A constant stays with the shape op that reads it. An op that produces a graph output is drawn.
    """
    owners: dict[int, int] = {}
    output_ops = {ops.producer_indices.get(value) for value in ops.graph.outputs}
    next_drawn_op: int | None = None
    for index in reversed(range(len(ops.nodes))):
        is_constant = index in constant_ops
        if index in output_ops:
            owners.pop(index, None)
        elif is_constant and index not in owners and next_drawn_op is not None:
            owners[index] = next_drawn_op  # an unused op, as exporters leave them
        if not is_constant and index not in shape_ops:
            next_drawn_op = index
        for value in ops.input_values[index]:
            producer = ops.producer_indices.get(value)
            if producer is None or producer >= index:  # an invalid graph may be unsorted
                continue
            if producer in constant_ops and not is_constant:
                owners[producer] = index
            elif producer in constant_ops or producer in shape_ops:
                owners[producer] = owners.get(index, index)
    return owners


def _fold_quantization_pairs(ops: IndexedGraph, folding: Folding) -> None:
    """A quantise op that only dequantise ops read becomes the label of their edges."""
    table = ops.model.quantization_table
    if not table.quantizers:
        return
    indices = {node: index for index, node in enumerate(ops.nodes)}
    constant_ops = set(folding.folded_op_owners)
    for quantizer in table.quantizers:
        if quantizer not in indices or indices[quantizer] in constant_ops:
            continue
        float_input = quantizer.inputs[0]
        quantized_value = quantizer.outputs[0]
        consumers = quantizer.successors()
        if float_input is None or quantized_value.is_graph_output() or not consumers:
            continue
        if not all(node in table.dequantizers and node in indices for node in consumers):
            continue
        owner = ops.producer_indices.get(float_input)
        if owner is None:  # the pair quantises a graph input
            owner = _find_first_consumer(consumers, indices)
        if owner is None or owner in constant_ops:
            continue
        if ops.nodes[owner] in table.quantizers or ops.nodes[owner] in table.dequantizers:
            continue
        folding.folded_op_owners[indices[quantizer]] = owner
        for dequantizer in consumers:
            folding.folded_op_owners[indices[dequantizer]] = owner
            edge = QuantizedEdge(float_input, quantized_value)
            folding.quantized_edges[dequantizer.outputs[0]] = edge


def _find_first_consumer(producers: Sequence[ir.Node], indices: dict[ir.Node, int]) -> int | None:
    consumer_indices = []
    for producer in producers:
        consumer_indices += [indices[node] for node in producer.successors() if node in indices]
    return min(consumer_indices, default=None)
