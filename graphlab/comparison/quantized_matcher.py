"""Match tensors where the model and the reference are not quantized alike.

Tensors are compared as the real numbers that they represent. An op is correct if its result is the
reference's, rounded and clipped by its quantization parameters. Whether those parameters suit the
values is a second question, whose faults are recorded separately.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics, quantization_causes, quantization_ranges
from graphlab.comparison.backward_slices import BackwardSlice
from graphlab.comparison.calibration_record import is_calibrated_range
from graphlab.comparison.causes import Cause, RootCause
from graphlab.comparison.matching_tolerances import (
    BASE_QUANTIZED_TOLERANCE,
    MAX_QUANTIZED_TOLERANCE,
)
from graphlab.comparison.quantization_noise import is_quantized_op
from graphlab.comparison.quantized_comparator import QuantizedTensorComparator
from graphlab.comparison.reference import MatchCandidate, Reference, ReferenceTensor
from graphlab.comparison.retained_errors import estimate_retained_error
from graphlab.comparison.substitute_search import Substitute, find_downstream_tensors
from graphlab.comparison.tensor_comparator import TensorMatch
from graphlab.comparison.tensor_matcher import TensorMatcher
from graphlab.comparison.weight_comparison import compare_weight
from graphlab.comparison.weight_rounding import WeightRounding
from graphlab.execution.program import Instruction
from graphlab.model import Model
from graphlab.model.constants import find_constant_values
from graphlab.model.quantization_params import QuantizationParams

MAX_BIAS_ERROR = 0.01
"""Two biases within this relative L2 error are one parameter, possibly in another float type."""

_CLIPPING_FUNCTIONS = {"relu", "relu6", "clip", "hard_tanh"}
"""The activations that a quantization range can replace."""

_MAX_FUSED_OPS = 4
"""The reference's ops that one quantized op may cover, such as a batch norm and an activation."""
_MAX_CLIPPED_DISTANCE = 2 * MAX_QUANTIZED_TOLERANCE
"""The distance of a sample may exceed the error of its tensor."""
_MAX_CLIPPED_CANDIDATES = 2
"""Each comparison may need a noise measurement."""


def has_different_quantization(model: Model, reference_model: Model | None) -> bool:
    """Return whether two models are quantized differently. None stands for dumped floats."""
    if reference_model is None:
        return bool(_summarize_quantization(model))
    has_qparams = bool(model.quantization_table.qparams_by_value)
    if has_qparams != bool(reference_model.quantization_table.qparams_by_value):
        return True  # this needs no scale to be read
    return _summarize_quantization(model) != _summarize_quantization(reference_model)


def _summarize_quantization(model: Model) -> set[object]:
    """Return the distinct quantization parameters, or else the types of the quantized ops."""
    summary: set[object] = set()
    for qparams in model.quantization_table.qparams_by_value.values():
        static = qparams.resolve_static_params()
        if static is None:
            summary.add(None)
        else:
            summary.add((static.scale.tobytes(), static.zero_point.tobytes(), static.axis))
    if summary:
        return summary
    return {node.op_type for node in model.graph if is_quantized_op(model.dialect.get_traits(node))}


@dataclasses.dataclass
class QuantizationFault:
    """A fault in the quantization parameters of one tensor."""

    nodes: list[ir.Node]
    cause: Cause
    reference_name: str
    actual: np.ndarray
    expected: np.ndarray


class QuantizedTensorMatcher(TensorMatcher):
    """Also checks each scale and zero point, and fills `quantization_faults`."""

    comparator: QuantizedTensorComparator

    def __init__(
        self, model: Model, feeds: Mapping[str, Any], reference: Reference, tolerance: float | None
    ) -> None:
        super().__init__(model, feeds, reference, QuantizedTensorComparator(reference, tolerance))
        self.quantization_faults: dict[ir.Value, QuantizationFault] = {}
        self._weight_rounding = WeightRounding(reference, self.cache)
        self.comparator.weight_rounding = self._weight_rounding
        self.weight_comparisons = self._weight_rounding.comparisons
        # A weight is never replaced, so that its rounding error counts against its layer.
        self.excluded_values = find_constant_values(model)
        self.should_check_weights = True
        self._table = model.quantization_table

    def match_tensors(self) -> None:
        for value in self._table.qparams_by_value:
            if value in self.excluded_values and self.should_check_weights:
                self._check_weight(value)
        super().match_tensors()

    def explain_fault(self, model_slice: BackwardSlice) -> RootCause | None:
        if root_cause := quantization_causes.find_quantization_cause(self, model_slice):
            return root_cause
        value = model_slice.result
        wrong_scales = self._weight_rounding.find_wrong_scales(
            model_slice, self.matches[value], self.faulty_arrays[value]
        )
        if wrong_scales is None:
            return None
        weight, cause = wrong_scales
        layers = [node for node in self.find_weight_consumers(weight) if node in model_slice.nodes]
        return RootCause(cause, tuple(layers))

    # Weights

    def find_weight_consumers(self, weight: ir.Value) -> list[ir.Node]:
        """Return the ops that dequantize or rearrange `weight`, and those that then use it."""
        consumers = list(weight.consumers())
        for node in consumers:  # the list grows, for a breadth-first search
            if node.outputs and node.outputs[0] in self.excluded_values:
                consumers += [
                    consumer for consumer in node.successors() if consumer not in consumers
                ]
        return consumers

    def _check_weight(self, weight: ir.Value) -> None:
        """Compare a quantized `weight` with the reference's, and record its columns and fault."""
        data = self.cache[weight]
        qparams = self.cache.get_qparams(weight)
        if qparams is None or data.ndim <= 1:
            return
        comparison = compare_weight(data, qparams, self.reference)
        if comparison is None:
            return
        self.weight_comparisons[weight] = comparison
        consumers = self.find_weight_consumers(weight)
        level_count = 2 ** qparams.packing[0] if qparams.packing else None
        range_usage = quantization_ranges.compute_range_usage(qparams, data, level_count)
        self.extra_columns[weight] = {"weight_sqnr_db": comparison.sqnr_db} | range_usage
        for consumer in consumers:
            for output in consumer.outputs:
                self.extra_columns[output]["weight_sqnr_db"] = comparison.sqnr_db
        if comparison.cause is None:
            return
        actual = qparams.dequantize_array(data)
        self.comparator.tainted_values.add(weight)
        self.quantization_faults[weight] = QuantizationFault(
            nodes=[*quantization_causes.list_producers(weight), *consumers],
            cause=comparison.cause.with_subject(f"weight {weight.name!r}"),
            reference_name=comparison.reference_tensor.name,
            actual=actual,
            expected=comparison.load_float_weight(actual.shape),
        )

    # Activations

    def _match_value(self, value: ir.Value, array: np.ndarray, instruction: Instruction) -> None:
        if value in self.excluded_values:
            return
        is_dequantizer = instruction.node in self._table.dequantizers
        has_matched_source = is_dequantizer and instruction.inputs[0] in self.matches
        mismatches = quantization_causes.find_qparams_mismatches(self.cache, instruction)
        if has_matched_source:
            source = instruction.inputs[0]
            if source in self.informative_values:
                self.informative_values.add(value)
            if mismatches and self._try_rescaled_match(value, array):
                return
            source_match = dataclasses.replace(self.matches[source])
            self.accept_match(value, source_match, array, equivalent_value=source)

        for misread_value, cause in mismatches.items():
            fault = self._record_qparams_mismatch(misread_value, instruction.node, cause)
            if is_dequantizer and not has_matched_source:
                # With no reference tensor to continue from, continue from the intended values.
                self.cache.override_value(
                    value, functools.partial(fault.expected.astype, array.dtype)
                )
                return
            self.comparator.tainted_values.add(misread_value)

        if value not in self.matches:
            self._match_computed_value(value, array, instruction)

    def _match_computed_value(
        self, value: ir.Value, array: np.ndarray, instruction: Instruction
    ) -> None:
        if tensor_match := self._find_clipped_match(array, self.build_slice(value)):
            if metrics.is_informative(array):
                self.informative_values.add(value)
            self.accept_match(value, tensor_match, array)
            return
        super()._match_value(value, array, instruction)
        if value in self.matches:
            return
        qparams = self.cache.get_qparams(value)
        if qparams and array.size:
            range_usage = quantization_ranges.compute_range_usage(qparams, self.cache[value])
            self.extra_columns[value] |= range_usage

    def _try_rescaled_match(self, value: ir.Value, array: np.ndarray) -> bool:
        """Match a dequantized tensor whose scale includes a multiplication of the reference."""
        tensor_match = self.find_match(array, self.build_slice(value))
        if tensor_match is None or not tensor_match.is_within_tolerance:
            return False
        if tensor_match.reference_tensor.is_matched:
            return False
        self.accept_match(value, tensor_match, array)
        return True

    def _record_qparams_mismatch(
        self, value: ir.Value, consumer: ir.Node, cause: Cause
    ) -> QuantizationFault:
        """Record that `consumer` reads `value` with other parameters than it was quantized with."""
        if value in self.quantization_faults:
            earlier_nodes = self.quantization_faults[value].nodes
        else:
            earlier_nodes = quantization_causes.list_producers(value)
        read_qparams = self._table.qparams_by_use[consumer, value]
        read_qparams = read_qparams.resolve_params(self.cache.__getitem__)
        tensor_match = self.matches.get(value)
        self.quantization_faults[value] = QuantizationFault(
            nodes=list(dict.fromkeys([*earlier_nodes, consumer])),
            cause=cause,
            reference_name=tensor_match.reference_tensor.name if tensor_match else "",
            actual=read_qparams.dequantize_array(self.cache[value]),
            expected=self.cache.get_dequantized(value),
        )
        return self.quantization_faults[value]

    def _find_clipped_match(
        self, array: np.ndarray, model_slice: BackwardSlice
    ) -> TensorMatch | None:
        """Return the match of a quantized tensor, however much of it its range clips."""
        compare_with = functools.partial(
            self.comparator.compare_tensors, array, model_slice, ignores_clipping=True
        )
        for tensor, layout in self._find_clipped_candidates(array, model_slice):
            activation_tensor = self._find_dropped_activation(model_slice.result, tensor)
            if activation_tensor:
                activation_match = compare_with(activation_tensor, layout)
                if activation_match.is_within_tolerance:
                    return activation_match
            tensor_match = compare_with(tensor, layout)
            if not tensor_match.is_within_tolerance:
                continue
            if activation_tensor:
                # The op is correct, but its range keeps values that the activation removes.
                return dataclasses.replace(activation_match, tolerance=math.inf)
            return tensor_match
        return None

    def _find_clipped_candidates(
        self, array: np.ndarray, model_slice: BackwardSlice
    ) -> list[Substitute]:
        """Return none unless the result has one scale, and its op's first input is matched."""
        value = model_slice.result
        producer = self.program.producer[value]
        qparams = self.cache.get_qparams(value)
        input_match = self.matches.get(producer.inputs[0]) if producer.inputs else None
        if qparams is None or qparams.axis is not None or input_match is None:
            return []
        if producer.node in self._table.quantizers:
            return [Substitute(input_match.reference_tensor, input_match.layout)]
        tensor_match = self.find_match(array, model_slice)
        if tensor_match and tensor_match.is_within_tolerance:
            return [Substitute(tensor_match.reference_tensor, tensor_match.layout)]

        downstream_tensors = find_downstream_tensors(self, model_slice, _MAX_FUSED_OPS)
        bounds = qparams.get_representable_range((), self.cache[value].dtype)
        candidates = self.reference.find_nearest_tensors(
            array, _MAX_CLIPPED_DISTANCE, clip_bounds=bounds
        )
        substitutes = []
        for _, tensor, layout in sorted(candidates, key=lambda candidate: candidate.distance):
            is_downstream = downstream_tensors is None or tensor in downstream_tensors
            if is_downstream and not tensor.is_matched:
                substitutes.append(Substitute(tensor, layout))
        return substitutes[:_MAX_CLIPPED_CANDIDATES]

    def _filter_candidates(
        self, value: ir.Value, candidates: list[MatchCandidate]
    ) -> list[MatchCandidate]:
        """Drop the candidates that include a bias that the model has yet to add to `value`.

        A small bias is within the tolerance, and continuing from such a candidate adds it twice.
        """
        bias = self._find_pending_bias(value) if candidates else None
        if bias is None:
            return candidates
        bias_candidates = self.reference.find_nearest_tensors(self.cache[bias], MAX_BIAS_ERROR)
        reference_biases = {candidate.reference_tensor.value for candidate in bias_candidates}

        def has_bias(candidate: MatchCandidate) -> bool:
            reference_slice = self.reference.build_slice(candidate.reference_tensor)
            if reference_slice is None:
                return False
            return not reference_biases.isdisjoint(reference_slice.input_values)

        return [candidate for candidate in candidates if not has_bias(candidate)]

    def _find_pending_bias(self, value: ir.Value) -> ir.Value | None:
        """Return the constant that is added to `value` next, possibly after reshapes and casts."""
        while len(self.program.consumers.get(value, ())) == 1:
            (consumer,) = self.program.consumers[value]
            traits = self.program.dialect.get_traits(consumer.node)
            if traits.function == "add" and not traits.fused_functions:
                return next(filter(self.excluded_values.__contains__, consumer.inputs), None)
            if not traits.is_data_movement or not consumer.outputs:
                break
            value = consumer.outputs[0]
        return None

    def _find_dropped_activation(
        self, value: ir.Value, tensor: ReferenceTensor
    ) -> ReferenceTensor | None:
        """Return the output of an activation that follows `tensor`, if none follows `value`.

        Quantizers drop a ReLU where the range starts at zero, and `value` then is its output.
        """
        reference_consumers = self.reference.get_consumers(tensor)
        if len(reference_consumers) != 1:
            return None
        (activation,) = reference_consumers
        if not _is_clipping_op(self.reference.model, activation.node):
            return None
        consumers = []
        for instruction in self.program.consumers.get(value, ()):
            consumers.append(instruction.node)
            if instruction.node in self._table.dequantizers:
                consumers += instruction.node.successors()
        if any(_is_clipping_op(self.model, consumer) for consumer in consumers):
            return None
        return self.reference.tensors_by_value.get(activation.outputs[0])

    # Recording matches and faults

    def accept_match(
        self,
        value: ir.Value,
        tensor_match: TensorMatch,
        actual: np.ndarray,
        equivalent_value: ir.Value | None = None,
    ) -> None:
        qparams = self.cache.get_qparams(value) if equivalent_value is None else None
        reference_size = math.prod(tensor_match.reference_tensor.shape)
        if qparams and actual.size == reference_size and actual.size > 0:
            lower_bound, _ = qparams.get_representable_range(actual.shape, self.cache[value].dtype)
            if lower_bound.min() == 0:
                tensor_match = self._skip_dropped_activation(value, tensor_match)
            self._check_range(value, qparams, actual, tensor_match)
        is_unchecked = tensor_match.tolerance == math.inf
        is_imprecise = tensor_match.errors.rel_l2 > BASE_QUANTIZED_TOLERANCE
        if is_unchecked and is_imprecise and equivalent_value not in self.quantization_faults:
            # It is matched only by similarity, so perhaps to a neighbour of the right tensor.
            self.comparator.tainted_values.add(value)
        super().accept_match(value, tensor_match, actual, equivalent_value)
        self.comparator.retained_errors[value] = estimate_retained_error(self, value)

    def _skip_dropped_activation(self, value: ir.Value, tensor_match: TensorMatch) -> TensorMatch:
        """Return `tensor_match`, moved to the output of an activation that the model drops."""
        activation_tensor = self._find_dropped_activation(value, tensor_match.reference_tensor)
        if activation_tensor is None:
            return tensor_match
        return dataclasses.replace(tensor_match, reference_tensor=activation_tensor)

    def _check_range(
        self,
        value: ir.Value,
        qparams: QuantizationParams,
        actual: np.ndarray,
        tensor_match: TensorMatch,
    ) -> None:
        """Record how well the range of `qparams` suits the reference's data, and any fault."""
        expected = tensor_match.load_expected_array(actual.shape)
        integers = self.cache[value]
        is_activation = _is_clipping_op(self.reference.model, tensor_match.reference_tensor.node)
        clipped_fraction, cause = quantization_ranges.check_quantization_range(
            qparams,
            integers,
            expected,
            is_activation and value not in self.faulty_arrays,
            is_calibrated=is_calibrated_range(self.model, qparams),
        )
        self.extra_columns[value]["clipped"] = clipped_fraction
        self.extra_columns[value] |= quantization_ranges.compute_range_usage(qparams, integers)
        if cause is None or self.comparator.user_tolerance is not None:
            return
        # After a tainted tensor the match is a guess, whose values say nothing about this range.
        if tensor_match.tolerance == math.inf and self._has_tainted_input(value):
            return
        self.comparator.tainted_values.add(value)
        self.quantization_faults[value] = QuantizationFault(
            nodes=quantization_causes.list_producers(value),
            cause=cause,
            reference_name=tensor_match.reference_tensor.name,
            actual=actual,
            expected=expected,
        )

    def _has_tainted_input(self, value: ir.Value) -> bool:
        return not self.comparator.tainted_values.isdisjoint(self.program.producer[value].inputs)

    def _reset_value(self, value: ir.Value) -> None:
        super()._reset_value(value)
        self.quantization_faults.pop(value, None)
        self.comparator.tainted_values.discard(value)
        self.comparator.retained_errors.pop(value, None)


def _is_clipping_op(model: Model | None, node: ir.Node | None) -> bool:
    """Return whether `node`, an op of `model`, is an activation that only clips its input."""
    if model is None or node is None:
        return False
    return model.dialect.get_traits(node).function in _CLIPPING_FUNCTIONS
