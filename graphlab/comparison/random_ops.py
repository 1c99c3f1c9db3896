"""Run two graphs on the same random values, so that their outputs can be compared."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics, tolerances
from graphlab.execution.inputs import Feeds
from graphlab.execution.program import Instruction, Program, ValueStore
from graphlab.model import Model, OpRuntime
from graphlab.model.graph import get_attributes
from graphlab.model.traits import Category, OpTraits

_SAMPLE_SIZE = 2**14
"""With this many elements, the distribution test detects a difference of 3% in probability."""
_SAMPLE_DECIMALS = 3
"""Samples are rounded, so that equal discrete values do not differ by a rounding error."""
_SAMPLING_FUNCTIONS = ("dropout", "bernoulli", "multinomial", "poisson")
"""Their outputs are a sample of a distribution that their inputs determine."""


@dataclass(eq=False)
class RandomOutput:
    """One execution of a random op."""

    node: ir.Node
    traits: OpTraits
    float_inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    generate_sample: Callable[[], np.ndarray]
    """Returns a large output of the same op if possible. A small one shows no distribution."""


type _OutputHandler = Callable[[RandomOutput], list[np.ndarray]]
"""Returns the arrays with which a run continues after a random op."""


@dataclass
class SharedRandomRun:
    model_results: list[Any] = field(default_factory=list)
    reference_results: list[Any] = field(default_factory=list)
    mismatch_reason: str | None = None
    inconclusive_reason: str | None = None


def find_random_nodes(model: Model) -> list[ir.Node]:
    return [node for node in model.graph if model.dialect.is_random(model.ir, node)]


def is_pure_generator(traits: OpTraits) -> bool:
    """Return whether an op generates random values regardless of its inputs' values."""
    return traits.function.startswith("random_")


def find_active_dropouts(model: Model) -> list[str]:
    """Return the names of the dropout ops that are in training mode."""
    return [
        str(node.name)
        for node in find_random_nodes(model)
        if model.dialect.get_traits(node).function == "dropout"
    ]


def run_with_shared_randomness(
    model: Model, model_feeds: Feeds, reference: Model, reference_feeds: Feeds
) -> SharedRandomRun:
    """Run `reference`, and then `model` with the outputs of the reference's random ops.

    Each output that is replaced is checked first, so that the replacement hides no fault.
    """
    run = SharedRandomRun()
    unused_outputs: list[RandomOutput] = []

    def record_output(expected: RandomOutput) -> list[np.ndarray]:
        unused_outputs.append(expected)
        return expected.outputs

    def substitute_output(actual: RandomOutput) -> list[np.ndarray]:
        expected = _find_corresponding_output(actual, unused_outputs)
        if expected is None:
            return actual.outputs
        unused_outputs.remove(expected)
        _check_random_output(actual, expected, run)
        return _replace_arrays(actual.outputs, expected.outputs)

    run.reference_results = _run_with_handler(reference, reference_feeds, record_output)
    run.model_results = _run_with_handler(model, model_feeds, substitute_output)
    return run


def _find_corresponding_output(
    actual: RandomOutput, reference_outputs: list[RandomOutput]
) -> RandomOutput | None:
    """Among the outputs of the same size, return that of the op of the same name, or the first."""
    element_count = actual.outputs[0].size
    candidates = [output for output in reference_outputs if output.outputs[0].size == element_count]
    for candidate in candidates:
        if candidate.node.name == actual.node.name:
            return candidate
    return candidates[0] if candidates else None


def _replace_arrays(arrays: list[np.ndarray], replacements: list[np.ndarray]) -> list[np.ndarray]:
    """Return `arrays`, each with the data of its replacement if that has the same size."""
    results = list(arrays)
    for index, (array, replacement) in enumerate(zip(arrays, replacements, strict=False)):
        if array.size == replacement.size:
            results[index] = replacement.reshape(array.shape).astype(array.dtype)
    return results


def _check_random_output(
    actual: RandomOutput, expected: RandomOutput, run: SharedRandomRun
) -> None:
    """Set a reason in `run` unless the two ops have equal inputs and equal distributions."""
    name = actual.node.name
    is_generator = is_pure_generator(actual.traits)
    if not is_generator and actual.float_inputs and expected.float_inputs:
        error = metrics.measure_errors(actual.float_inputs[0], expected.float_inputs[0]).rel_l2
        if error > tolerances.MAX_RANDOM_OP_ERROR:
            run.mismatch_reason = (
                f"the input of random op {name!r} has a relative error of {error:.2g}"
            )
    output_error = metrics.measure_errors(actual.outputs[0], expected.outputs[0]).rel_l2
    if output_error <= tolerances.MAX_RANDOM_OP_ERROR:
        return
    if not is_generator and actual.traits.function not in _SAMPLING_FUNCTIONS:
        run.inconclusive_reason = (
            f"op {name!r} draws random numbers inside its computation, which differ on each side"
        )
    elif _has_other_parameters(actual.node, expected.node) or not _has_same_cdf(actual, expected):
        run.mismatch_reason = (
            f"random op {name!r} draws from another distribution than {expected.node.name!r}"
        )


def _has_other_parameters(node: ir.Node, reference_node: ir.Node) -> bool:
    """Return whether two generators of one op type, without inputs, differ in more than seeds."""
    if node.op_identifier() != reference_node.op_identifier() or node.inputs or node.domain:
        return False
    no_seed = {"seed": None}
    return {**get_attributes(node), **no_seed} != {**get_attributes(reference_node), **no_seed}


def _has_same_cdf(actual: RandomOutput, expected: RandomOutput) -> bool:
    """Apply the two-sample Kolmogorov-Smirnov test to the outputs of two random ops."""
    actual_sample = actual.generate_sample()
    expected_sample = expected.generate_sample()
    if actual_sample.size != expected_sample.size:
        actual_sample = actual.outputs[0]
        expected_sample = expected.outputs[0]
    actual_values = _sort_sample(actual_sample)
    expected_values = _sort_sample(expected_sample)
    points = np.concatenate([actual_values, expected_values])
    actual_counts = np.searchsorted(actual_values, points, side="right")
    expected_counts = np.searchsorted(expected_values, points, side="right")
    max_difference = np.abs(actual_counts - expected_counts).max(initial=0)
    limit = tolerances.KOLMOGOROV_SMIRNOV_FACTOR * math.sqrt(len(actual_values))
    return bool(max_difference <= limit)


def _sort_sample(sample: np.ndarray) -> np.ndarray:
    return np.sort(metrics.to_flat_float64(sample).round(_SAMPLE_DECIMALS))


def _run_with_handler(model: Model, feeds: Feeds, handler: _OutputHandler) -> list[Any]:
    """Run `model` with `handler` after each random op, and return its outputs in graph order."""
    program = Program.from_model(model)
    instructions = []
    for instruction in program.compute_instructions:
        if instruction.outputs and model.dialect.is_random(model.ir, instruction.node):
            traits = model.dialect.get_traits(instruction.node)
            kernel = _InterceptedKernel(program.runtime, instruction, traits, handler)
            instructions.append(dataclasses.replace(instruction, kernel=kernel))
        else:
            instructions.append(instruction)
    values = ValueStore(program, feeds)
    for _ in program.execute_instructions(values, instructions, free=True):
        pass
    output_values = [program.outputs[str(value.name)] for value in model.graph.outputs]
    return [program.runtime.to_numpy(values[value]) for value in output_values]


@dataclass
class _InterceptedKernel:
    """The kernel of a random op, whose outputs `handler` may replace."""

    runtime: OpRuntime
    instruction: Instruction
    traits: OpTraits
    handler: _OutputHandler

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        results = self.instruction.kernel(*arguments)
        arrays = [self.runtime.to_numpy(result) for result in results]
        if not all(isinstance(array, np.ndarray) for array in arrays):
            return results
        float_inputs = list(filter(metrics.is_float_array, map(self.runtime.to_numpy, arguments)))
        generate_sample = functools.partial(self._generate_sample, arguments, float_inputs, arrays)
        replacements = self.handler(
            RandomOutput(self.instruction.node, self.traits, float_inputs, arrays, generate_sample)
        )
        if replacements is arrays:
            return results
        return [
            self.runtime.from_numpy(array, value)
            for array, value in zip(replacements, self.instruction.outputs, strict=True)
        ]

    def _generate_sample(
        self, arguments: Sequence[Any], float_inputs: list[np.ndarray], outputs: list[np.ndarray]
    ) -> np.ndarray:
        if not float_inputs or not _takes_shape_from_input(self.traits):
            return outputs[0]
        first_input = float_inputs[0]
        shape = (_SAMPLE_SIZE,) + (1,) * (first_input.ndim - 1)
        ones = np.ones(shape, first_input.dtype)
        first_argument = self.runtime.from_numpy(ones, self.instruction.inputs[0])
        results = self.instruction.kernel(first_argument, *arguments[1:])
        return np.asarray(self.runtime.to_numpy(results[0]))


def _takes_shape_from_input(traits: OpTraits) -> bool:
    if traits.function == "dropout":
        return True
    return traits.category is Category.RANDOM and traits.function.endswith("_like")
