"""The error that each fault alone causes in the outputs.

The model's faulty tensor was computed from correct inputs. So the reference, with that tensor in
place of its own, gives the outputs of a model that has no other fault. Dumps cannot run. There the
model runs with the local errors of the other faults subtracted, which is an estimate.
"""

import copy
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics
from graphlab.comparison.fault import Fault
from graphlab.comparison.reference import ModelReference
from graphlab.comparison.tensor_matcher import TensorMatcher
from graphlab.errors import GraphlabError
from graphlab.execution.flat_graph import get_origin
from graphlab.execution.program import Program, ValueStore
from graphlab.model.arrays import to_host

type _Edits = Mapping[ir.Value, Callable[[np.ndarray], np.ndarray]]


class _TensorChange(NamedTuple):
    old_array: np.ndarray
    new_array: np.ndarray

    def apply_change(self, array: np.ndarray) -> np.ndarray:
        """Return `new_array` for `old_array`, and add their difference to any other `array`."""
        if array.size != self.old_array.size or array.size != self.new_array.size:
            return self.new_array.astype(array.dtype)
        old_array = self.old_array.reshape(array.shape)
        new_array = self.new_array.reshape(array.shape).astype(array.dtype)
        if not metrics.is_float_array(array) or np.array_equal(array, new_array):
            return new_array
        with np.errstate(all="ignore"):
            changed_array = new_array + (array - old_array)
        return np.where(np.isfinite(changed_array), changed_array, new_array).astype(array.dtype)


@dataclass
class _EditedRuns:
    """Runs one side with some tensors changed. It holds no activations between runs."""

    program: Program
    feeds: Mapping[str, Any]
    output_values: list[ir.Value]
    random_edits: _Edits
    """They repeat the draws of the run that was matched."""
    correct_edits: _Edits
    """With them, the outputs are correct."""

    @functools.cached_property
    def _expected_outputs(self) -> list[np.ndarray | None]:
        return self._compute_outputs(self.correct_edits)

    def measure_output_error(self, edits: _Edits) -> float:
        """Return the relative L2 error of the worst output with `edits`, or NaN if unknown."""
        try:
            expected_outputs = self._expected_outputs
        except GraphlabError, TypeError:
            return math.nan
        try:
            outputs = self._compute_outputs(edits)
        except GraphlabError:  # as after a wrong shape
            return math.inf
        except TypeError:
            return math.nan
        errors = [
            metrics.measure_errors(actual, expected).rel_l2
            for actual, expected in zip(outputs, expected_outputs, strict=True)
            if actual is not None and expected is not None
        ]
        return max(errors, default=math.nan)

    def _compute_outputs(self, edits: _Edits) -> list[np.ndarray | None]:
        program = self.program
        runtime = program.runtime
        values = ValueStore(program, self.feeds)
        edits = {**self.random_edits, **edits}

        def edit_value(value: ir.Value) -> None:
            data = runtime.to_numpy(values[value])
            if isinstance(data, list | dict):
                raise TypeError(f"{value.name!r} is a sequence or a map, and takes no difference")
            array = edits[value](data)
            values[value] = runtime.from_numpy(np.asarray(array, order="C"), value)

        for value in edits.keys() - program.producer.keys():
            edit_value(value)
        for instruction in program.execute_instructions(values, program.compute_instructions, True):
            for value in edits.keys() & instruction.outputs:
                edit_value(value)
        return [metrics.to_array(runtime.to_numpy(values[value])) for value in self.output_values]


def attach_output_errors(
    matcher: TensorMatcher, feeds: Mapping[str, Any], faults: Sequence[Fault]
) -> None:
    """Let each of `faults` measure its `output_error` on demand, since that costs a run."""
    if not faults:
        return
    values_by_fault = _group_faulty_values(matcher, faults)
    reference = matcher.reference
    if isinstance(reference, ModelReference):
        runs = _prepare_reference_runs(reference)
        for fault, values in values_by_fault.items():
            if edits := _build_reference_edits(matcher, fault, values):
                fault.defer_output_error(functools.partial(runs.measure_output_error, edits))
        return
    if matcher.random_values:
        return
    corrections = {}
    for value, actual in matcher.faulty_arrays.items():
        if matcher.cache.get_qparams(value) is None:
            expected = matcher.matches[value].load_expected_array(actual.shape)
            corrections[value] = _TensorChange(to_host(actual), to_host(expected)).apply_change
    runs = _EditedRuns(
        matcher.program, copy.deepcopy(feeds), matcher.program.output_values, {}, corrections
    )

    def measure_alone(values: list[ir.Value]) -> float:
        other_values = corrections.keys() - values
        return runs.measure_output_error({value: corrections[value] for value in other_values})

    for fault, values in values_by_fault.items():
        if all(value in corrections for value in values):
            fault.defer_output_error(functools.partial(measure_alone, values))


def _group_faulty_values(
    matcher: TensorMatcher, faults: Sequence[Fault]
) -> dict[Fault, list[ir.Value]]:
    """Return the matched tensors in which each fault shows: several for a loop or a shared mask."""
    faults_by_tensor = {fault.tensor: fault for fault in faults}
    faults_by_op = {name: fault for fault in reversed(faults) for name in fault.ops}
    values_by_fault = defaultdict(list)
    for value in matcher.faulty_arrays:
        fault = faults_by_tensor.get(str(value.name))
        if fault is None:
            nodes = reversed(matcher.build_slice(value).nodes)
            op_names = (get_origin(matcher.model, str(node.name)).op_name for node in nodes)
            fault = next(filter(None, map(faults_by_op.get, op_names)), None)
        if fault is not None:
            values_by_fault[fault].append(value)
    for fault in faults:
        quantized_value = matcher.program.values_by_name.get(fault.tensor)
        if fault not in values_by_fault and quantized_value is not None:  # a scale or a zero point
            if matched_value := _find_first_match(matcher, quantized_value):
                values_by_fault[fault].append(matched_value)
    return values_by_fault


def _find_first_match(matcher: TensorMatcher, value: ir.Value) -> ir.Value | None:
    """Return `value`, or else its first matched descendant along the first consumers."""
    while value not in matcher.matches:
        consumers = matcher.program.consumers.get(value)
        if not consumers or not consumers[0].outputs:
            return None
        value = consumers[0].outputs[0]
    return value


def _prepare_reference_runs(reference: ModelReference) -> _EditedRuns:
    # The model may omit an auxiliary output.
    outputs = [tensor for tensor in reference.outputs.values() if tensor.is_matched]
    output_values = [tensor.value for tensor in outputs if tensor.value is not None]
    random_edits = {}
    for tensor in reference.random_tensors:
        draw = to_host(tensor.load_array())
        assert tensor.value is not None
        random_edits[tensor.value] = functools.partial(_get_draw, draw)
    feeds = copy.deepcopy(reference.feeds)  # the caller may reuse its arrays
    return _EditedRuns(reference.cache.program, feeds, output_values, random_edits, {})


def _get_draw(draw: np.ndarray, _array: np.ndarray) -> np.ndarray:
    return draw


def _build_reference_edits(matcher: TensorMatcher, fault: Fault, values: list[ir.Value]) -> _Edits:
    """Return the changes that give the reference the faulty `values`, or none if it cannot."""
    reference = matcher.reference
    assert reference.cache is not None
    edits = {}
    for value in values:
        actual = _load_faulty_array(matcher, fault, value)
        tensor_match = matcher.matches[value]
        tensor = tensor_match.reference_tensor
        if actual is None or tensor.value is None or reference.cache.get_qparams(tensor.value):
            return {}
        expected = to_host(tensor.load_array())
        actual = to_host(actual)
        if actual.size == expected.size:
            actual = tensor_match.layout.to_reference_layout(actual)
        change = _TensorChange(expected, actual)
        edits[tensor.value] = change.apply_change
        # The reference may hold equal copies, as of a mask, where the model shares one.
        for _, duplicate, layout in reference.find_nearest_tensors(expected, 0, tensor.index):
            if duplicate.value is not None and not duplicate.is_matched and not layout.axes:
                edits[duplicate.value] = change.apply_change
    return edits


def _load_faulty_array(matcher: TensorMatcher, fault: Fault, value: ir.Value) -> np.ndarray | None:
    """Return the model's own data for `value`, which the matcher has replaced."""
    if value in matcher.faulty_arrays:
        return matcher.faulty_arrays[value]
    if value.name == fault.tensor:
        return fault.actual
    result = matcher.build_slice(value).compute_result()
    qparams = matcher.cache.get_qparams(value)
    return qparams.dequantize_array(result) if qparams and result is not None else result
