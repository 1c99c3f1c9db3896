"""One side of a fault: its ops, their tensors, and the tensor that edits of them should give."""

import functools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics
from graphlab.comparison.layouts import Shape
from graphlab.model import Model
from graphlab.model.graph import depends_on_op, get_stored_tensor
from graphlab.model.traits import OpTraits
from graphlab.rewriting.op_catalog import OpCatalog
from graphlab.root_causes.budget import Budget
from graphlab.root_causes.distances import measure_distance
from graphlab.root_causes.edits import OpEdit
from graphlab.root_causes.expressions import (
    Expression,
    NamedTensor,
    OpInput,
    OpOutput,
    make_constant,
)
from graphlab.root_causes.primitives import apply_formula
from graphlab.root_causes.trials import SliceRunner

_SAMPLE_SIZE = 2048
"""Of the wrong elements, and again of all. Most trials are rejected on these alone."""
_SAMPLE_ERROR_MARGIN = 30
"""The error of the sample may exceed that of the whole tensor by this factor."""
_WRONG_ELEMENT_FRACTION = 0.01
"""An element counts as wrong if it has this fraction of the largest error."""

type Formula = Callable[[Expression], Expression]


class GraphFacts(NamedTuple):
    """What all searches in one graph share."""

    model: Model
    catalog: OpCatalog
    constant_values: Container[ir.Value]


class Target:
    """The tensor that an edit should give, and how far from it a result may be."""

    def __init__(
        self, actual: np.ndarray, expected: np.ndarray, is_valid_shape: Callable[[Shape], bool]
    ) -> None:
        self.array = expected
        self._is_valid_shape = is_valid_shape
        rng = np.random.default_rng(0)
        self.sample_indices = np.arange(expected.size)
        self.wrong_element_count = expected.size
        if expected.size > 2 * _SAMPLE_SIZE:
            self.sample_indices = rng.integers(0, expected.size, _SAMPLE_SIZE)
        if actual.size == expected.size and expected.dtype.kind not in "OUS":
            wrong_indices = _find_wrong_indices(actual, expected)
            self.wrong_element_count = len(wrong_indices)
            if expected.size > 2 * _SAMPLE_SIZE and len(wrong_indices):
                wrong_sample = rng.choice(wrong_indices, _SAMPLE_SIZE)
                self.sample_indices = np.concatenate([self.sample_indices, wrong_sample])
        self.sample = expected.flat[self.sample_indices]

    def measure_error(self, result: np.ndarray | None, max_error: float = math.inf) -> float:
        """Return the relative error of `result`. One far above `max_error` is only estimated."""
        if result is None or result.size != self.array.size:
            return math.inf
        if not self._is_valid_shape(result.shape):
            return math.inf
        sample_error = metrics.measure_errors(result.flat[self.sample_indices], self.sample).rel_l2
        if sample_error > _SAMPLE_ERROR_MARGIN * max_error:
            return sample_error
        return measure_distance(result, self.array)


class Side:
    """The slice of the model or of the reference, whose result differs from `target`."""

    def __init__(
        self,
        facts: GraphFacts,
        runner: SliceRunner,
        actual: np.ndarray,
        target: Target,
        max_error: float,
        budget: Budget,
        suspect_nodes: Sequence[ir.Node],
    ) -> None:
        self.model, self.catalog, self._constant_values = facts
        self.runner = runner
        self.slice = runner.slice
        self.result = runner.slice.result
        self.actual = actual
        self.target = target
        self.max_error = max_error
        """The relative error up to which an edit counts as giving `target`."""
        self.budget = budget
        self.cache: dict[object, Any] = {}
        """What the families of edits derive from the slice, and share."""
        self.nodes = list(reversed(suspect_nodes))
        """The ops that may be faulty. The last comes first, as the fault is most often there."""

    # Trials

    def run_edits(self, edits: Iterable[OpEdit]) -> np.ndarray | None:
        """Return the result after `edits`. Raises BudgetExhaustedError."""
        self.budget.require_remaining()
        return self.runner.run_edits(edits, self.budget)

    def measure_error(self, edits: Iterable[OpEdit]) -> float:
        return self.target.measure_error(self.run_edits(edits), self.max_error)

    def is_solution(self, edits: Iterable[OpEdit]) -> bool:
        return self.measure_error(edits) <= self.max_error

    # Tensors

    def __getitem__(self, value: ir.Value) -> np.ndarray:
        return self.runner.get_array(value)

    def is_tensor(self, value: ir.Value | None) -> bool:
        """Whether `value` holds an array of real numbers that is not empty."""
        if value is None or not value.name:
            return False
        data = self.runner.get_array(value)
        return isinstance(data, np.ndarray) and data.size > 0 and data.dtype.kind not in "OUSc"

    def is_constant(self, value: ir.Value) -> bool:
        return value in self._constant_values

    def get_traits(self, node: ir.Node) -> OpTraits:
        return self.slice.get_traits(node)

    def get_inputs(self, node: ir.Node) -> dict[int, ir.Value]:
        """The tensors that `node` reads, by index. After an in-place op, their latest versions."""
        program = self.runner.program
        arguments = program.instructions[program.index_by_node[node]].inputs
        indices = [index for index, value in enumerate(node.inputs) if value is not None]
        inputs = zip(indices, arguments, strict=False)
        return {index: value for index, value in inputs if self.is_tensor(value)}

    def get_output(self, node: ir.Node) -> ir.Value | None:
        """The first output of `node` if it is a tensor, or the result if `node` computes that."""
        program = self.runner.program
        outputs = program.instructions[program.index_by_node[node]].outputs
        output = self.result if self.result in outputs else next(iter(outputs), None)
        return output if self.is_tensor(output) else None

    def get_producer(self, value: ir.Value) -> ir.Node | None:
        """The op of the slice that computes `value`, if there is one."""
        producer = self.runner.program.producer.get(value)
        return producer.node if producer and producer.node in self._slice_nodes else None

    def may_read(self, node: ir.Node, value: ir.Value) -> bool:
        """Whether an edit may give `value` to `node`: that must make no cycle."""
        program = self.runner.program
        producer = program.producer.get(value)
        if producer is None or producer.index < program.index_by_node[node]:
            return True
        return self.get_producer(value) is None and not depends_on_op(value, node)

    def get_consumers(self, value: ir.Value) -> list[ir.Node]:
        """The suspect ops that read `value`, in execution order."""
        consumers = self.runner.program.consumers.get(value, ())
        return [item.node for item in consumers if item.node in self._suspect_nodes]

    @functools.cached_property
    def _slice_nodes(self) -> set[ir.Node]:
        return set(self.slice.nodes)

    @functools.cached_property
    def _suspect_nodes(self) -> set[ir.Node]:
        return set(self.nodes)

    @functools.cached_property
    def operands(self) -> list[ir.Value]:
        """Each tensor that a suspect op reads."""
        values: list[ir.Value] = []
        for node in self.nodes:
            values += self.get_inputs(node).values()
        return list(dict.fromkeys(values))

    @functools.cached_property
    def activations(self) -> list[ir.Value]:
        return [value for value in self.operands if not self.is_constant(value)]

    @functools.cached_property
    def constants(self) -> list[ir.Value]:
        """The stored tensors, and then those that the graph computes from such alone."""
        constants = filter(self.is_constant, self.operands)
        return sorted(constants, key=lambda value: get_stored_tensor(value) is None)

    @functools.cached_property
    def functions(self) -> set[str]:
        """The canonical functions of all ops of the slice."""
        functions = set()
        for traits in map(self.get_traits, self.slice.nodes):
            functions |= {traits.function, *traits.fused_functions}
        return functions

    # Edits

    def refer_to(self, value: ir.Value) -> Expression:
        return NamedTensor(self[value].dtype, str(value.name))

    def replace_operand(self, value: ir.Value, expression: Expression) -> list[OpEdit]:
        """Return the edits after which the suspect ops read `expression` in place of `value`."""
        return self._edit_consumers(value, lambda _: expression)

    def replace_constant(self, value: ir.Value, array: np.ndarray) -> list[OpEdit]:
        return self.replace_operand(value, make_constant(np.asarray(array, self[value].dtype)))

    def transform_tensor(self, value: ir.Value, formula: Formula) -> list[OpEdit]:
        """Return the edits that apply `formula` to `value`, which is an operand or the result."""
        if value is self.result:
            return [self.replace_output(value, formula(OpOutput(self[value].dtype)))]
        if self.is_constant(value):
            return self.replace_constant(value, apply_formula(formula, self[value]))
        return self._edit_consumers(value, formula)

    def replace_output(self, value: ir.Value, expression: Expression) -> OpEdit:
        """Return the edit after which `value`, which the slice computes, is `expression`."""
        instruction = self.runner.program.producer[value]
        output_index = instruction.outputs.index(value)
        return OpEdit(str(instruction.node.name), result=expression, output_index=output_index)

    def _edit_consumers(self, value: ir.Value, formula: Formula) -> list[OpEdit]:
        edits = []
        for node in self.get_consumers(value):
            indices = [index for index, item in self.get_inputs(node).items() if item is value]
            inputs = {index: formula(OpInput(self[value].dtype, index)) for index in indices}
            edits.append(OpEdit(str(node.name), inputs=inputs))
        return edits


def _find_wrong_indices(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    if expected.dtype.kind in "iub":
        return np.flatnonzero(actual.reshape(-1) != expected.reshape(-1))
    errors = np.abs(actual.reshape(-1) - expected.reshape(-1))
    is_finite = np.isfinite(errors)
    threshold = _WRONG_ELEMENT_FRACTION * errors.max(initial=0, where=is_finite)
    is_one_finite = np.isfinite(actual.reshape(-1)) != np.isfinite(expected.reshape(-1))
    return np.flatnonzero((errors > threshold) | is_one_finite)
