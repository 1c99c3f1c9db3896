"""Check each tensor that a runtime returned, against a recomputation from its earlier tensors.

An error that an op only inherits is thus no error of its own, and one call shows every wrong op.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics, tolerances
from graphlab.comparison.black_box.narrow_types import FLOAT16, NarrowType, simulate_rounding
from graphlab.comparison.black_box.subgraphs import ReferenceRun, Subgraph
from graphlab.comparison.matching_tolerances import (
    BASE_QUANTIZED_TOLERANCE,
    MAX_QUANTIZED_TOLERANCE,
)
from graphlab.comparison.output_comparison import OutputComparator, OutputComparison
from graphlab.comparison.output_pairing import Outputs
from graphlab.comparison.precision import Precision
from graphlab.errors import GraphlabError
from graphlab.execution.hooked_run import run_with_hook
from graphlab.execution.inputs import Feeds
from graphlab.execution.program import Instruction, ValueStore
from graphlab.model import Model
from graphlab.model.graph import get_input_values
from graphlab.model.op_hooks import OpHook
from graphlab.model.traits import Category
from graphlab.model.types import Shape, is_float

_NOISE_MARGIN = 3
"""The factor by which an op's error may exceed that of a simulation in the narrow type."""
_SLICE_NOISE_MARGIN = 6
"""The same for several ops. A fused kernel rounds other values than the simulation does."""
_SIMULATION_COUNT = 3
"""The error of one simulation may be small by chance."""
_PEAK_ERROR_WEIGHT = 0.25
"""Rounding noise then has a smaller peak error than its relative L2 error."""
_MAX_LOSSY_DISCRETE_SHARE = 0.01
"""A narrow type creates ties, which may change this share of an op's indices or flags."""
_MAX_FILL_VALUE = -1e9
"""A value this low is a mask's, and no result that overflows float16."""
_QUANTIZED_DTYPES = ("int8", "uint8", "int16", "uint16", "int4", "uint4")


@dataclass
class TensorCheck:
    value: ir.Value
    nodes: list[ir.Node]
    """The ops that compute `value` from other returned tensors. Empty for an exact result."""
    actual: np.ndarray
    expected: np.ndarray
    errors: metrics.ErrorMetrics
    is_wrong: bool = False
    tolerance: float = math.nan
    """The relative L2 error that was allowed, where one number decided."""


class TensorChecker:
    """`tolerance` is the user's limit for each op, and `narrow_type` the runtime's, if any."""

    def __init__(
        self, run: ReferenceRun, tolerance: float | None, narrow_type: NarrowType | None
    ) -> None:
        self.narrow_type = narrow_type
        self._run = run
        self._tolerance = tolerance
        self._has_narrow_sums = False
        """Whether an op has shown that the runtime accumulates in the narrow type."""

    def check_tensors(
        self, subgraph: Subgraph, results: Mapping[ir.Value, np.ndarray]
    ) -> Iterator[TensorCheck]:
        """Yield a check for each of the runtime's `results`, in execution order.

        There is none for a result that depends on an unseen random draw or an unusable tensor.
        """
        program = self._run.program
        runtime = program.runtime
        tensors = dict(subgraph.inputs)
        values = ValueStore(program, {})
        values.update((value, runtime.from_numpy(data, value)) for value, data in tensors.items())
        unknown_values: set[ir.Value] = set()

        def store_tensor(value: ir.Value, array: np.ndarray) -> None:
            tensors[value] = array
            values[value] = runtime.from_numpy(array, value)

        def store_draw(value: ir.Value) -> None:
            if value in results:
                store_tensor(value, results[value])
            else:
                unknown_values.add(value)

        for node in subgraph.nodes:
            instruction = self._run.get_instruction(node)
            if runtime.is_random(node):
                for value in instruction.outputs:
                    store_draw(value)
                continue
            has_inputs = unknown_values.isdisjoint(instruction.inputs)
            if not has_inputs or not self._try_instruction(instruction, values):
                unknown_values.update(instruction.outputs)
                continue
            for value in filter(results.__contains__, instruction.outputs):
                expected = runtime.to_numpy(values[value])
                check = self._check_tensor(value, results[value], expected, tensors)
                yield check
                if _is_usable(check):
                    store_tensor(value, check.actual)
                else:
                    unknown_values.add(value)
            for value in instruction.values_to_free:
                values.pop(value, None)

    def _try_instruction(self, instruction: Instruction, values: ValueStore) -> bool:
        try:
            next(self._run.program.execute_instructions(values, [instruction], free=False))
        except GraphlabError:  # a wrong tensor may lie outside the op's domain
            return False
        return True

    def _check_tensor(
        self,
        value: ir.Value,
        result: np.ndarray,
        expected: np.ndarray,
        tensors: Mapping[ir.Value, Any],
    ) -> TensorCheck:
        actual = conform_array(result, expected.dtype, expected.shape)
        if actual.shape != expected.shape:
            nodes = self._run.find_slice(value, tensors)
            errors = metrics.INCOMPARABLE_METRICS
            return TensorCheck(value, nodes, actual, expected, errors, is_wrong=True)
        actual = self._restore_fill_values(actual, expected)
        check = TensorCheck(value, [], actual, expected, metrics.measure_errors(actual, expected))
        if check.errors.max_abs == 0:
            return check
        check.nodes = self._run.find_slice(value, tensors)
        tolerance = self._find_tolerance(check, tensors)
        if tolerance is None:
            check.is_wrong = self._exceeds_rounding_noise(check, tensors)
        else:
            check.tolerance = tolerance
            check.is_wrong = not _measure_error(check.actual, expected) <= tolerance
        return check

    def _restore_fill_values(self, actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """A narrow type cannot hold a mask's fill value, and any value as low does as well."""
        if self.narrow_type is None or not is_float(expected.dtype) or not expected.size:
            return actual
        if expected.min() > _MAX_FILL_VALUE:
            return actual
        is_fill = (expected <= _MAX_FILL_VALUE) & (actual <= metrics.MASK_FILL_THRESHOLD)
        return np.where(is_fill, expected, actual)

    def _find_tolerance(self, check: TensorCheck, tensors: Mapping[ir.Value, Any]) -> float | None:
        """Return the relative error that `check` may have, or None to measure float32's noise."""
        if self._tolerance is not None:
            return self._tolerance * len(check.nodes)
        tolerance = self._find_quantization_tolerance(check)
        if self.narrow_type is None:
            return tolerance
        return max(tolerance or 0, self._find_narrow_tolerance(check, tensors, self.narrow_type))

    def _find_quantization_tolerance(self, check: TensorCheck) -> float | None:
        """Runtimes round some integers differently, and each later op passes that on."""
        data_nodes = list(filter(self._run.is_data_op, check.nodes))
        traits = map(self._run.get_traits, data_nodes)
        quantized_traits = [item for item in traits if item.is_quantized]
        if not quantized_traits:
            return None
        if len(data_nodes) == 1:
            if check.expected.dtype.name in _QUANTIZED_DTYPES:
                return math.inf if check.errors.max_abs <= 1 else 0
            is_conversion = quantized_traits[0].category is Category.QUANTIZATION
            if is_conversion or not is_float(check.expected.dtype):
                return None
        tolerance = BASE_QUANTIZED_TOLERANCE * math.sqrt(len(quantized_traits))
        return min(tolerance, MAX_QUANTIZED_TOLERANCE)

    def _find_narrow_tolerance(
        self, check: TensorCheck, tensors: Mapping[ir.Value, Any], narrow_type: NarrowType
    ) -> float:
        is_discrete = not is_float(check.expected.dtype)
        tolerance = _MAX_LOSSY_DISCRETE_SHARE if is_discrete else narrow_type.epsilon
        error = _measure_error(check.actual, check.expected)
        is_single_op = len(check.nodes) == 1
        margin = _NOISE_MARGIN if is_single_op else _SLICE_NOISE_MARGIN
        # Phones add up in float16 too. No hardware does so in a coarser type.
        may_have_narrow_sums = is_single_op and narrow_type is FLOAT16
        for index in range(_SIMULATION_COUNT):
            if error <= tolerance:
                break
            is_last_try = index == _SIMULATION_COUNT - 1
            has_narrow_sums = self._has_narrow_sums or (is_last_try and may_have_narrow_sums)
            simulated = simulate_rounding(
                self._run, check.nodes, tensors, check.value, narrow_type, index, has_narrow_sums
            )
            if simulated is None or simulated.shape != check.expected.shape:
                continue
            noise = _measure_error(simulated, check.expected)
            if math.isfinite(noise):
                tolerance = max(tolerance, margin * noise)
            if has_narrow_sums and error <= tolerance:
                self._has_narrow_sums = True
        return tolerance

    def _exceeds_rounding_noise(self, check: TensorCheck, tensors: Mapping[ir.Value, Any]) -> bool:
        """Apply the test of a model's outputs, with the ops of `check` as the model."""
        name = str(check.value.name)
        inputs: dict[ir.Value, Any] = {}
        for node in check.nodes:
            inputs |= {item: tensors[item] for item in get_input_values(node) if item in tensors}

        @functools.cache
        def extract_slice() -> tuple[Model, Feeds]:
            subgraph = Subgraph(check.nodes, inputs, [check.value])
            return self._run.extract_model(subgraph, self._run.op_model)

        def run_slice(feeds: Feeds, hook: OpHook | None) -> Outputs:
            assert hook is not None
            model, slice_feeds = extract_slice()
            slice_feeds = {name: feeds[name] for name in slice_feeds}
            return Outputs.from_results(run_with_hook(model, slice_feeds, hook))

        comparison = OutputComparison(
            self._comparator,
            test_case="",
            feeds={str(value.name): data for value, data in inputs.items()},
            actual=Outputs.from_results({name: check.actual}),
            expected=Outputs.from_results({name: check.expected}),
            run_reference=run_slice,
            is_variant=False,
            is_baseline=True,
        )
        return comparison.status == tolerances.MISMATCH

    @functools.cached_property
    def _comparator(self) -> OutputComparator:
        precision = Precision.from_graphs([self._run.op_model])
        return OutputComparator(
            dataclasses.replace(precision, is_quantized=False),
            tolerances.DEFAULT_OUTPUT_TOLERANCE,
            shares_names=True,
            allows_layouts=False,
        )


def conform_array(array: np.ndarray, dtype: np.dtype[Any], shape: tuple[int, ...]) -> np.ndarray:
    """Undo what a runtime may do to a tensor's type: another width, and other axes of size 1."""
    if array.dtype != dtype and array.dtype.kind not in "OUS" and dtype.kind not in "OUS":
        with np.errstate(all="ignore"):
            array = array.astype(dtype)
    return array.reshape(shape) if has_same_sizes(array.shape, shape) else array


def has_same_sizes(shape: Shape, other_shape: Shape) -> bool:
    """Return whether two shapes differ at most in axes of size 1."""
    return [size for size in shape if size != 1] == [size for size in other_shape if size != 1]


def _measure_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the relative L2 error, or for indices and flags the share that differ.

    A few wrong elements vanish in the norm of a large tensor, so the largest error counts too.
    """
    if not is_float(expected.dtype) and expected.dtype.name not in _QUANTIZED_DTYPES:
        return float(np.mean(actual != expected))
    errors = metrics.measure_errors(actual, expected)
    peak = float(np.abs(expected.astype(np.float32)).max(initial=0))
    if not 0 < peak < math.inf:
        return errors.rel_l2
    return max(errors.rel_l2, _PEAK_ERROR_WEIGHT * errors.max_abs / peak)


def _is_usable(check: TensorCheck) -> bool:
    """A wrong shape, size or NaN could make a later op fail, or exhaust the memory."""
    if not check.is_wrong:
        return True
    return is_float(check.expected.dtype) and math.isfinite(check.errors.max_abs)
