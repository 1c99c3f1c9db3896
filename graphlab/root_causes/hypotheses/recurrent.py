"""The conventions of recurrent layers: the order of gates and directions, and the forget bias."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.comparison.causes import CauseKind
from graphlab.model.traits import Category
from graphlab.root_causes.edits import Hypothesis
from graphlab.root_causes.hypotheses.weights import (
    Replacements,
    build_weight_edits,
    list_weights,
    try_weights,
)
from graphlab.root_causes.problem import Problem
from graphlab.root_causes.sides import Side
from graphlab.root_causes.statements import join_statements

_FORGET_BIAS = 1.0
"""TensorFlow's cell adds this to its forget gate, outside the stored bias."""


class _Layer(NamedTuple):
    node: ir.Node
    gate_names: Sequence[str]
    gate_blocks: dict[ir.Value, np.ndarray]
    """Each weight as [direction or other part, gate, element]."""


def propose_recurrent_conventions(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    for layer in _list_layers(side):
        values = list(layer.gate_blocks)
        yield from _propose_gate_orders(side, layer, values)
        yield from _propose_swapped_directions(side, layer)
        yield from _propose_forget_biases(side, layer)
        for count in range(1, len(values)):
            for subset in itertools.combinations(values, count) if len(values) <= 4 else ():
                yield from _propose_gate_orders(side, layer, subset)


def propose_translated_weights(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """The reference's weights, in the model's order of gates."""
    reference_layers = _list_layers(problem.reference) if problem.reference else []
    for layer, reference_layer in itertools.product(_list_layers(side), reference_layers):
        if set(layer.gate_names) != set(reference_layer.gate_names):
            continue
        order = [reference_layer.gate_names.index(name) for name in layer.gate_names]
        parts = [part[order] for blocks in reference_layer.gate_blocks.values() for part in blocks]
        for value, blocks in layer.gate_blocks.items():
            fitting_parts = [part for part in parts if part.shape == blocks.shape[1:]]
            arrays = map(np.stack, itertools.combinations(fitting_parts, len(blocks)))
            candidates = (
                {value: array.reshape(side[value].shape)}
                for array in arrays
                if not np.array_equal(array, blocks)
            )
            yield from try_weights(problem, side, candidates)


def _list_layers(side: Side) -> list[_Layer]:
    layers = []
    all_weights = set(list_weights(side))
    for node in side.nodes:
        traits = side.get_traits(node)
        if traits.category is not Category.RECURRENT:
            continue
        gate_names = side.catalog.get_gate_names(node) or ("hidden",)
        inputs = side.get_inputs(node).items()
        weights = [
            item for i, item in inputs if item in all_weights and i not in traits.setting_inputs
        ]
        if gate_blocks := _split_gates({value: side[value] for value in weights}, len(gate_names)):
            layers.append(_Layer(node, gate_names, gate_blocks))
    return layers


def _split_gates(weights: Replacements, gate_count: int) -> dict[ir.Value, np.ndarray]:
    """The matrix for the hidden state has that size as its width, and a row for each unit."""
    hidden_sizes = [
        array.shape[-1]
        for array in weights.values()
        if array.ndim > 1 and array.shape[-2] == gate_count * array.shape[-1]
    ]
    gate_blocks = {}
    for value, array in weights.items() if hidden_sizes else ():
        row_count = gate_count * hidden_sizes[0]
        is_matrix = array.ndim > 1 and array.shape[-2] == row_count
        block_size = hidden_sizes[0] * (array.shape[-1] if is_matrix else 1)
        if array.size % (gate_count * block_size) == 0:
            gate_blocks[value] = array.reshape(-1, gate_count, block_size)
    return gate_blocks


def _propose_gate_orders(
    side: Side, layer: _Layer, values: Sequence[ir.Value]
) -> Iterator[Hypothesis]:
    _identity, *orders = itertools.permutations(range(len(layer.gate_names)))
    for order in orders:
        replacements = {
            value: layer.gate_blocks[value][:, order].reshape(side[value].shape) for value in values
        }
        edits = build_weight_edits(side, replacements)
        if side.is_solution(edits):
            stored_order = ", ".join(
                layer.gate_names[index] for index in np.argsort(order).tolist()
            )
            read_order = ", ".join(layer.gate_names)
            names = join_statements([t"{value.name!r}" for value in values], ", ")
            statement = t"the gate order is {stored_order} in {names}"
            statement = t"{statement}, where {layer.node.op_type} reads {read_order}"
            yield Hypothesis(edits, statement, f"store the gates as {read_order}", CauseKind.LAYOUT)


def _propose_swapped_directions(side: Side, layer: _Layer) -> Iterator[Hypothesis]:
    if all(len(side[value]) == 2 for value in layer.gate_blocks):
        edits = build_weight_edits(side, {value: side[value][::-1] for value in layer.gate_blocks})
        if side.is_solution(edits):
            statement = "the weights of the forward and the reverse direction are swapped"
            yield Hypothesis(edits, statement, "store the forward weights first", CauseKind.LAYOUT)


def _propose_forget_biases(side: Side, layer: _Layer) -> Iterator[Hypothesis]:
    if "forget" not in layer.gate_names:
        return
    value, blocks = min(layer.gate_blocks.items(), key=lambda item: item[1].shape[-1])
    # A direction may have two biases, which are added.
    stride = max(len(blocks) // min(map(len, layer.gate_blocks.values())), 1)
    for offset, comparative in ((_FORGET_BIAS, "lower"), (-_FORGET_BIAS, "higher")):
        biases = blocks.copy()
        biases[::stride, layer.gate_names.index("forget")] += offset
        edits = side.replace_constant(value, biases.reshape(side[value].shape))
        if side.is_solution(edits):
            statement = t"the forget gate's bias in {value.name!r} is 1 {comparative}"
            remedy = f"add {offset:g} to the forget gate's bias"
            yield Hypothesis(edits, t"{statement} than the reference's", remedy)
