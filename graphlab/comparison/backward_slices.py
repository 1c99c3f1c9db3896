"""The ops that compute one tensor from matched tensors, and the rounding error that they add."""

import functools
import itertools
import math
from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics
from graphlab.comparison.matching_tolerances import (
    FLOAT8_EPSILON,
    MAX_PARAMETER_SIZE,
    NOISE_PATTERN_LENGTH,
)
from graphlab.comparison.tolerances import FLOAT32_EPSILON
from graphlab.errors import GraphlabError
from graphlab.execution.activation_cache import ActivationCache
from graphlab.execution.program import Instruction
from graphlab.model.arrays import is_array, to_common_device
from graphlab.model.graph import get_stored_tensor
from graphlab.model.traits import OpTraits
from graphlab.model.types import MACHINE_EPSILONS

_SUMMING_FUNCTIONS = {"instance_norm", "group_norm", "reduce_log_sum", "reduce_log_sum_exp"}
"""These contain a long sum, although their result is not one."""
_RUNNING_SUM_FUNCTIONS = {"cumsum", "log_cumsum_exp"}
_SATURATING_FUNCTIONS = frozenset(
    "sigmoid hard_sigmoid log_sigmoid tanh hard_tanh tanh_shrink atanh erf lstm gru rnn".split()
)
_SATURATING_OP_WINDOW = 2
"""The last ops of a slice whose absolute error reaches the result, as in `x * sigmoid(x)`."""

_ERROR_PER_TERM = 1 / 4
"""The typical rounding error of one addition, in machine epsilons."""
_DRIFT_PER_TERM = 1 / 64
"""The part of each addition's error that does not cancel, in machine epsilons."""

_NEIGHBOR_SAMPLE_COUNT = 251
"""The pairs of adjacent elements that are sampled to detect constant regions."""
_MIN_REPEATED_FRACTION = 0.1
"""Above this fraction of equal neighbours, correlated rounding errors dominate a sum."""

_UNTYPED_VALUE = ir.Value()
"""For `from_array`, where the data alone determines the runtime's type."""

type TensorTransform = Callable[[Any], Any]
"""Maps a tensor to another one, both in the runtime's own type."""


class ValueOverrides(dict[ir.Value, Any]):
    """The values of a trial run. A missing one is read from `cache`, which is not modified.

    `transform` is applied to each input and activation that is read, but not to weights.
    """

    def __init__(self, cache: ActivationCache, transform: TensorTransform | None = None) -> None:
        super().__init__()
        self._cache = cache
        self._transform = transform

    def __missing__(self, value: ir.Value) -> Any:
        data = self._cache.get_native_tensor(value)
        if self._transform and (value.is_graph_input() or value in self._cache.program.producer):
            data = self._transform(data)
        self[value] = data
        return data


class BackwardSlice:
    """The instructions that compute `result`, back to the values that satisfy `is_boundary`.

    The graph is traversed on first use, since most slices of unmatched tensors are never read.
    """

    def __init__(
        self, cache: ActivationCache, result: ir.Value, is_boundary: Callable[[ir.Value], bool]
    ) -> None:
        self.cache = cache
        self.result = result
        self._is_boundary = is_boundary

    @functools.cached_property
    def instructions(self) -> list[Instruction]:
        """In execution order."""
        instructions: set[Instruction] = set()
        pending_values = [self.result]
        while pending_values:
            producer = self.cache.program.producer.get(pending_values.pop())
            if producer is not None and producer not in instructions:
                instructions.add(producer)
                pending_values += itertools.filterfalse(self._is_boundary, producer.inputs)
        return sorted(instructions, key=lambda instruction: instruction.index)

    @functools.cached_property
    def nodes(self) -> list[ir.Node]:
        return [instruction.node for instruction in self.instructions]

    @functools.cached_property
    def input_values(self) -> list[ir.Value]:
        """The boundary values and the weights that the instructions read."""
        internal_values = set(self.output_values)
        read_values = []
        for instruction in self.instructions:
            read_values += instruction.inputs
        return [value for value in dict.fromkeys(read_values) if value not in internal_values]

    @property
    def output_values(self) -> list[ir.Value]:
        """The outputs of all instructions, in execution order."""
        values = []
        for instruction in self.instructions:
            values += instruction.outputs
        return values

    @property
    def machine_epsilon(self) -> float:
        """That of the coarsest float type in the slice, or of the runtime if that is coarser."""
        runtime = self.cache.program.runtime
        epsilon = max(map(runtime.get_op_epsilon, self.nodes), default=runtime.machine_epsilon)
        for value in (self.result, *self.input_values, *self.output_values):
            epsilon = max(epsilon, get_machine_epsilon(get_observed_dtype(self.cache, value)))
        return epsilon

    @property
    def accumulation_error(self) -> float:
        """The relative error of the longest sum. Perturbing the inputs does not show that."""
        return FLOAT32_EPSILON * max(map(self._estimate_accumulation, self.instructions), default=0)

    @property
    def has_saturating_op(self) -> bool:
        """Whether it ends in a function that runtimes approximate to a fixed absolute error."""
        last_nodes = self.nodes[-_SATURATING_OP_WINDOW:]
        return any(self.get_traits(node).function in _SATURATING_FUNCTIONS for node in last_nodes)

    def stop_at(self, values: Container[ir.Value]) -> BackwardSlice:
        """Return the part of this slice that remains if `values` are boundaries too."""
        return BackwardSlice(
            self.cache, self.result, lambda value: value in values or self._is_boundary(value)
        )

    def get_traits(self, node: ir.Node) -> OpTraits:
        return self.cache.program.dialect.get_traits(node)

    def is_identity_op(self, node: ir.Node) -> bool:
        """Return whether `node` returns its input unchanged, and has no other purpose."""
        traits = self.get_traits(node)
        return traits.function == "identity" and not traits.is_fan_out

    def find_non_identity_nodes(self) -> list[ir.Node]:
        return [node for node in self.nodes if not self.is_identity_op(node)]

    def has_same_op_types(self, other: BackwardSlice) -> bool:
        """Return whether both slices have the same sequence of op types, identities aside."""
        op_types = [node.op_type for node in self.find_non_identity_nodes()]
        return op_types == [node.op_type for node in other.find_non_identity_nodes()]

    def load_weights(self) -> dict[ir.Value, np.ndarray]:
        """Return the data of the input values that the model's file stores."""
        weights = (value for value in self.input_values if get_stored_tensor(value) is not None)
        return {value: self.cache[value] for value in weights}

    def compute_result(
        self,
        replacements: Mapping[ir.Value, np.ndarray] | None = None,
        instructions: list[Instruction] | None = None,
        transform: TensorTransform | None = None,
    ) -> np.ndarray | None:
        """Run the slice again, and return `result`, or None if an op fails.

        Args:
            replacements: Other data for some of `input_values`.
            instructions: The instructions to run in place of the slice's own.
            transform: Applied to every tensor but the weights and `replacements`.
        """
        program = self.cache.program
        values = ValueOverrides(self.cache, transform)
        for value, array in (replacements or {}).items():
            values[value] = program.runtime.from_array(array, value)
        instructions = instructions or self.instructions
        try:
            for instruction in program.execute_instructions(values, instructions, free=False):
                if transform:
                    for value in instruction.outputs:
                        values[value] = transform(values[value])
        except GraphlabError:
            return None
        return metrics.to_array(program.runtime.to_array(values[self.result]))

    def measure_noise(self, machine_epsilon: float) -> float:
        """Return the RMS change of `result` when each element is off by one `machine_epsilon`."""
        runtime = self.cache.program.runtime
        rng = np.random.default_rng(0)
        factors = 1 + machine_epsilon * np.array([-1, 0, 1], np.float32)

        def perturb_tensor(data: Any) -> Any:
            array = runtime.to_array(data)
            if not _is_rounded_tensor(array, machine_epsilon):
                return data
            pattern = rng.choice(factors, min(array.size, NOISE_PATTERN_LENGTH))
            pattern, _ = to_common_device(pattern, array)
            with np.errstate(over="ignore"):
                perturbed_array = array * np.resize(pattern, array.shape)
            finite_array = np.where(np.isfinite(perturbed_array), perturbed_array, array)
            return runtime.from_array(finite_array.astype(array.dtype), _UNTYPED_VALUE)

        unperturbed_result = self.compute_result()
        perturbed_result = self.compute_result(transform=perturb_tensor)
        if unperturbed_result is None or perturbed_result is None:
            return 0.0
        rms = metrics.measure_errors(perturbed_result, unperturbed_result).rms
        return rms if math.isfinite(rms) else 0.0

    def _estimate_accumulation(self, instruction: Instruction) -> float:
        """Return the error that grows with the size of an op's input, in machine epsilons."""
        if not instruction.inputs:
            return 0.0
        traits = self.get_traits(instruction.node)
        if instruction.outputs and (traits.is_summation or traits.function in _SUMMING_FUNCTIONS):
            return self._estimate_sum_error(instruction.inputs[0], instruction.outputs[0])
        if traits.is_interpolation or traits.function in _RUNNING_SUM_FUNCTIONS:
            axis_length = max(self._get_observed_shape(instruction.inputs[0]), default=1)
            # A coordinate's error is proportional to it. A running sum's is a random walk.
            return axis_length if traits.is_interpolation else math.sqrt(axis_length)
        return 0.0

    def _estimate_sum_error(self, input_value: ir.Value, output_value: ir.Value) -> float:
        """Return the error of adding the terms one at a time, in machine epsilons."""
        input_shape = self._get_observed_shape(input_value)
        output_shape = self._get_observed_shape(output_value)
        if input_shape == output_shape:  # a normalization over the spatial axes
            term_count = math.prod(input_shape[2:])
        else:
            term_count = math.prod(input_shape) // (math.prod(output_shape) or 1)
        if has_constant_regions(self.cache.get_array(input_value)):
            # Equal terms, as in a blank image, are rounded alike, so their errors do not cancel.
            return term_count * _ERROR_PER_TERM
        return max(math.sqrt(term_count) * _ERROR_PER_TERM, term_count * _DRIFT_PER_TERM)

    def _get_observed_shape(self, value: ir.Value) -> tuple[int, ...]:
        _, shape = self.cache.observed_types.get(value, (None, ()))
        return shape


def _is_rounded_tensor(data: Any, machine_epsilon: float) -> bool:
    """Return whether a run at `machine_epsilon` may round the elements of `data` differently."""
    if not is_array(data) or "float" not in data.dtype.name:
        return False
    if data.size <= MAX_PARAMETER_SIZE:
        return False
    # Float8 is a storage type: the wider tensors around it are not rounded to its epsilon.
    return machine_epsilon != FLOAT8_EPSILON or get_machine_epsilon(data.dtype) == FLOAT8_EPSILON


def has_constant_regions(data: Any) -> bool:
    """Return whether many elements equal their neighbour, other than the zeros of a ReLU."""
    elements = np.ravel(data)
    stride = elements.size // _NEIGHBOR_SAMPLE_COUNT + 1
    indices = np.arange(0, elements.size - 1, stride)
    is_repeated = (elements[indices] == elements[indices + 1]) & (elements[indices] != 0)
    return int(np.sum(is_repeated)) / max(len(indices), 1) > _MIN_REPEATED_FRACTION


def get_observed_dtype(cache: ActivationCache, value: ir.Value) -> Any:
    """Return the runtime's own dtype of `value`, or None if no op has read or written it."""
    dtype, _ = cache.observed_types.get(value, (None, ()))
    return dtype


@functools.cache
def get_dtype_name(dtype: Any) -> str:
    """Return the name of a runtime's `dtype`, without the module that its text may start with."""
    return str(dtype).rpartition(".")[2]


@functools.cache
def get_machine_epsilon(dtype: Any) -> float:
    """Return the relative spacing of `dtype`. Wider and non-float types count as float32."""
    name = get_dtype_name(dtype)
    if name.startswith("float8"):
        return FLOAT8_EPSILON
    return MACHINE_EPSILONS.get(name, FLOAT32_EPSILON)
