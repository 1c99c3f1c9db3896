"""Find a constant that an exporter wrote in place of a dynamic dimension."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.comparison.metrics import is_informative
from graphlab.errors import GraphlabError
from graphlab.execution.program import Instruction, Program, ValueStore
from graphlab.model import Model
from graphlab.model.constants import find_constant_values
from graphlab.model.graph import get_input_values, get_stored_tensor
from graphlab.model.traits import OpTraits

MAX_SHAPE_LENGTH = 8
"""A longer tensor is data, and not a shape."""
MAX_SIZE_TRIALS = 6
"""Each trial runs both sides."""
MAX_TRIAL_SIZE = 2**16
"""A larger number is a sentinel such as the end of a slice, and too large to run."""

_AXIS_OR_WEIGHT_FUNCTIONS = frozenset(
    ("squeeze", "unsqueeze", "cumsum", "conv", "conv_transpose", "linear", "batch_norm")
)
_SHAPE_BUILDING_FUNCTIONS = ("concat", "cast")

type SizeTest = Callable[[str, int], bool]
"""Takes a dimension's name and a size, and returns whether the outputs match at that size."""


class FrozenDimension(NamedTuple):
    """The dynamic dimension `name`, which `constant` fixes at `size`."""

    name: str
    size: int
    constant: ir.Value
    nodes: list[ir.Node]
    """The op that reads `constant`, and the op whose output shape depends on that."""


class _Candidate(NamedTuple):
    size: int
    constant: ir.Value
    nodes: list[ir.Node]


def find_frozen_dimension(
    model: Model,
    nodes: list[ir.Node],
    sizes: Mapping[str, int],
    is_match_at_size: SizeTest,
    has_right_shape: bool,
) -> FrozenDimension | None:
    """Search the constants of `nodes`, which are wrong when the dimensions have `sizes`.

    A number in a constant is confirmed if the outputs match with a dimension of that size.
    `has_right_shape` is True if only the values of the faulty tensor are wrong.
    """
    tried_sizes: set[tuple[str, int]] = set()
    for candidate in _find_candidates(model, nodes, has_right_shape):
        for name, current_size in sizes.items():
            if candidate.size == current_size or (name, candidate.size) in tried_sizes:
                continue
            if len(tried_sizes) >= MAX_SIZE_TRIALS:
                return None
            tried_sizes.add((name, candidate.size))
            if is_match_at_size(name, candidate.size):
                return FrozenDimension(name, candidate.size, candidate.constant, candidate.nodes)
    return None


def _find_candidates(model: Model, nodes: list[ir.Node], has_right_shape: bool) -> list[_Candidate]:
    """Return the sizes in the constants that `nodes` read, those in shape inputs first."""
    constant_values = find_constant_values(model)
    program = Program.from_model(model)
    values = ValueStore(program, {})
    shape_candidates = []
    other_candidates = []
    for node in reversed(nodes):
        traits = model.dialect.get_traits(node)
        if _takes_axes_or_weights(traits):
            continue
        for index, source in enumerate(node.inputs):
            if source is None:
                continue
            for consumer, constant in _find_constant_sources(model, node, source, constant_values):
                faulty_nodes = list(dict.fromkeys([consumer, node]))
                array = _evaluate_constant(program, values, constant)
                if array is None or (has_right_shape and _is_weight(array)):
                    continue  # a weight of another size would fail, or change the shape
                for size in _list_sizes(array):
                    candidate = _Candidate(size, constant, faulty_nodes)
                    if index == traits.shape_input and size > 0:
                        shape_candidates.append(candidate)
                    elif size > 1:  # outside a shape, many constants are 1 by chance
                        other_candidates.append(candidate)
    return shape_candidates + other_candidates


def _takes_axes_or_weights(traits: OpTraits) -> bool:
    """Return whether an op's constants are axes or weights, and so never sizes of an input."""
    return traits.function.startswith("reduce_") or traits.function in _AXIS_OR_WEIGHT_FUNCTIONS


def _find_constant_sources(
    model: Model, consumer: ir.Node, value: ir.Value, constant_values: set[ir.Value]
) -> Iterator[tuple[ir.Node, ir.Value]]:
    """Yield `value` if it is constant, or else the constant parts of a shape built at run time.

    Each constant comes with the op that reads it.
    """
    if value in constant_values:
        yield consumer, value
        return
    producer = value.producer()
    if producer is None:
        return
    if model.dialect.get_traits(producer).function not in _SHAPE_BUILDING_FUNCTIONS:
        return
    element_count = model.types[value].size
    if element_count and element_count <= MAX_SHAPE_LENGTH:
        for part in get_input_values(producer):
            yield from _find_constant_sources(model, producer, part, constant_values)


def _is_weight(array: np.ndarray) -> bool:
    return array.size > 1 and is_informative(array)


def _list_sizes(array: np.ndarray) -> list[int]:
    """Return the integers in a short constant, and the shape of a table such as a mask."""
    if array.dtype.kind not in "iubf":
        return []
    sizes = []
    may_be_shape = array.dtype.kind in "iu" and array.size <= MAX_SHAPE_LENGTH
    if array.size == 1 or may_be_shape:
        for element in array.flat:
            if abs(element) < MAX_TRIAL_SIZE and element == int(element):
                sizes.append(int(element))
    sizes += [size for size in array.shape if size > 1]
    return list(dict.fromkeys(sizes))


def _evaluate_constant(program: Program, values: ValueStore, value: ir.Value) -> np.ndarray | None:
    instructions = _find_required_instructions(program, value)
    try:
        for _ in program.execute_instructions(values, instructions, free=False):
            pass
        array = program.runtime.to_numpy(values[value])
    except GraphlabError:
        return None
    return array if isinstance(array, np.ndarray) else None


def _find_required_instructions(program: Program, value: ir.Value) -> list[Instruction]:
    """Return the instructions that compute `value` from stored tensors, in execution order."""
    instructions: set[Instruction] = set()
    pending_values = [value]
    while pending_values:
        source = pending_values.pop()
        if get_stored_tensor(source) is not None:
            continue
        instruction = program.producer.get(source)
        if instruction is not None and instruction not in instructions:
            instructions.add(instruction)
            pending_values += instruction.inputs
    return sorted(instructions, key=lambda instruction: instruction.index)
