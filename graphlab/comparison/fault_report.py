"""Convert a finished matcher's results to faults, each with as few ops as the evidence allows."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics
from graphlab.comparison.backward_slices import BackwardSlice
from graphlab.comparison.causes import Cause, FaultSite, RootCause, load_cause_finder
from graphlab.comparison.fault import Fault
from graphlab.comparison.quantized_matcher import QuantizationFault, QuantizedTensorMatcher
from graphlab.comparison.tensor_matcher import TensorMatcher
from graphlab.model import Model
from graphlab.model.arrays import to_host
from graphlab.model.graph import get_output_values, get_stored_tensor

_PARTIAL_READ_FUNCTIONS = ("gather", "select", "slice", "split", "unbind")
_MAX_SHAPE_RANK = 8
"""An integer or boolean tensor with at most this many elements is taken to describe a shape."""


def localize_faults(matcher: TensorMatcher) -> list[Fault]:
    """Return the independent faults that `matcher` has found, in execution order."""
    faults = []
    if isinstance(matcher, QuantizedTensorMatcher):
        faults += _collect_quantization_faults(matcher)
    if matcher.faulty_arrays:
        faults += _collect_tensor_faults(matcher)
    if not faults:
        return []
    index_by_name = {node.name: index for node, index in matcher.program.index_by_node.items()}

    def get_last_op_index(fault: Fault) -> int:
        return index_by_name.get(fault.ops[-1], 0) if fault.ops else 0

    return sorted(merge_faults(faults), key=get_last_op_index)


def merge_faults(faults: list[Fault]) -> list[Fault]:
    """Drop each fault that shares an op with an earlier one: a wrong mask shows in every layer."""
    independent_faults = []
    seen_names: set[str] = set()
    for fault in faults:
        names = fault.ops or [fault.tensor]
        if seen_names.isdisjoint(names):
            independent_faults.append(fault)
        seen_names.update(names)
    return independent_faults


def _collect_quantization_faults(matcher: QuantizedTensorMatcher) -> list[Fault]:
    """Tensors with equal parameters, such as a pooling's input and output, share one fault."""
    faults_by_qparams: dict[tuple[bytes, bytes] | None, Fault] = {}
    for value, quantization_fault in matcher.quantization_faults.items():
        qparams = matcher.cache.get_qparams(value)
        key = (qparams.scale.tobytes(), qparams.zero_point.tobytes()) if qparams else None
        if key in faults_by_qparams:
            faults_by_qparams[key].ops += _list_names(quantization_fault.nodes)
        else:
            faults_by_qparams[key] = _convert_quantization_fault(matcher, value, quantization_fault)
    return list(faults_by_qparams.values())


def _convert_quantization_fault(
    matcher: TensorMatcher, value: ir.Value, fault: QuantizationFault
) -> Fault:
    model_slice = matcher.build_slice(value)
    return Fault(
        ops=_list_names(fault.nodes),
        cause=fault.cause.message,
        cause_kind=fault.cause.kind,
        is_clipping=fault.cause.is_clipping,
        tensor=str(value.name),
        reference=fault.reference_name,
        errors=metrics.measure_errors(fault.actual, fault.expected),
        source=_find_source_line(matcher.model, fault.nodes),
        actual=fault.actual,
        expected=fault.expected,
        slice_inputs=_load_slice_inputs(model_slice),
        slice_ops=_list_names(model_slice.nodes or fault.nodes),
    )


def _collect_tensor_faults(matcher: TensorMatcher) -> list[Fault]:
    validated_nodes = _find_validated_nodes(matcher)

    def get_producer_index(value: ir.Value) -> int:
        producer = value.producer()
        return -1 if producer is None else matcher.program.index_by_node.get(producer, -1)

    faulty_values = sorted(matcher.faulty_arrays, key=get_producer_index)
    faults = []
    unexplained_sites = []
    for value in faulty_values:
        site = _build_fault_site(matcher, value, validated_nodes)
        if root_cause := matcher.explain_fault(site.model_slice):
            faults.append(_build_tensor_fault(matcher, site, root_cause))
        else:
            unexplained_sites.append(site)
    if unexplained_sites:
        for site, root_cause in load_cause_finder()(matcher).find_root_causes(unexplained_sites):
            faults.append(_build_tensor_fault(matcher, site, root_cause))
    return faults


def _build_tensor_fault(matcher: TensorMatcher, site: FaultSite, root_cause: RootCause) -> Fault:
    faulty_nodes = list(root_cause.faulty_nodes) or _list_candidate_nodes(matcher, site)
    cause = root_cause.cause
    reference_model = matcher.reference.model
    source_line = root_cause.source or _find_source_line(matcher.model, reversed(faulty_nodes))
    if source_line is None and reference_model and site.reference_slice:
        source_line = _find_source_line(reference_model, reversed(site.reference_slice.nodes))
    return Fault(
        ops=_list_names(faulty_nodes),
        cause=cause.message if reference_model else _format_porting_mistake(cause),
        cause_kind=cause.kind,
        is_clipping=cause.is_clipping,
        tensor=str(site.model_slice.result.name),
        reference=site.tensor_match.reference_tensor.name,
        errors=site.tensor_match.errors,
        source=source_line,
        actual=site.actual,
        expected=site.expected,
        slice_inputs=_load_slice_inputs(site.model_slice),
        slice_ops=_list_names(site.model_slice.nodes),
        mistake=root_cause.mistake,
        remedy=root_cause.remedy,
        fix=root_cause.fix,
        ruled_out=list(root_cause.ruled_out),
    )


def _build_fault_site(
    matcher: TensorMatcher, value: ir.Value, validated_nodes: set[ir.Node]
) -> FaultSite:
    def is_boundary(input_value: ir.Value) -> bool:
        if input_value not in matcher.matches:
            return False
        # An op with several consumers would join the faults of two branches into one.
        is_shared = len(matcher.program.consumers.get(input_value, ())) > 1
        return is_shared or not _is_no_op_output(matcher, input_value)

    tensor_match = matcher.matches[value]
    model_slice = matcher.build_slice(value)
    reference_slice = matcher.reference.build_slice(tensor_match.reference_tensor)
    if reference_slice is None or not model_slice.has_same_op_types(reference_slice):
        # An op that changed nothing may be the one that should have, so the slice includes it.
        model_slice = BackwardSlice(matcher.cache, value, is_boundary)
    actual = to_host(matcher.faulty_arrays[value])
    suspect_nodes = [
        instruction.node
        for instruction in model_slice.instructions
        if instruction.node not in validated_nodes or value in instruction.outputs
    ]
    expected = to_host(tensor_match.load_expected_array(actual.shape))
    return FaultSite(actual, expected, tensor_match, model_slice, reference_slice, suspect_nodes)


def _find_validated_nodes(matcher: TensorMatcher) -> set[ir.Node]:
    """Return the ops that contribute to a tensor that matches the reference, and not by chance."""
    validated_nodes: set[ir.Node] = set()
    correct_values = matcher.matches.keys() - matcher.faulty_arrays.keys()
    for value in correct_values - matcher.duplicate_values:
        if value in matcher.informative_values and not _is_no_op_output(matcher, value):
            validated_nodes.update(_list_fully_read_nodes(matcher, value))
    # Each layer may compute its own copy of a mask. A validated copy validates the others.
    validated_fingerprints = {
        fingerprint
        for value, fingerprint in matcher.fingerprints.items()
        if value.producer() in validated_nodes
    }
    for value, fingerprint in matcher.fingerprints.items():
        if fingerprint in validated_fingerprints:
            validated_nodes.add(matcher.program.producer[value].node)
    return validated_nodes


def _list_fully_read_nodes(matcher: TensorMatcher, value: ir.Value) -> list[ir.Node]:
    """Return the ops behind the matched `value`, as far as all of their elements reach it.

    If one gate or one head is right, the product that computes all of them may still be wrong.
    """
    model_slice = matcher.build_slice(value)
    partly_read_values = set()
    for instruction in model_slice.instructions:
        function = model_slice.get_traits(instruction.node).function
        if function in _PARTIAL_READ_FUNCTIONS and instruction.inputs:
            partly_read_values.add(instruction.inputs[0])
    partly_read_values &= matcher.informative_values
    if not partly_read_values:
        return model_slice.nodes

    def is_boundary(source: ir.Value) -> bool:
        return source in matcher.matches or source in partly_read_values

    return BackwardSlice(matcher.cache, value, is_boundary).nodes


def _list_candidate_nodes(matcher: TensorMatcher, site: FaultSite) -> list[ir.Node]:
    """Return the ops that may be faulty, where no cause narrows them down."""
    value = site.model_slice.result
    nodes = list(site.suspect_nodes)
    if site.actual.shape == site.expected.shape and value in matcher.informative_values:
        nodes = [node for node in nodes if not _is_shape_arithmetic(matcher, node)]
    if value in matcher.stale_values and value.producer() and not _is_copy_of_input(site):
        # The reference computes more between this op and the next, so either may omit that.
        first_consumers = matcher.program.consumers[value][:1]
        nodes += [consumer.node for consumer in first_consumers if consumer.node not in nodes]
    return nodes


def _is_copy_of_input(site: FaultSite) -> bool:
    """Return whether the faulty tensor equals an input of its producer."""
    cache = site.model_slice.cache
    input_values = site.model_slice.instructions[-1].inputs
    return any(np.array_equal(cache.get_array(value), site.actual) for value in input_values)


def _is_no_op_output(matcher: TensorMatcher, value: ir.Value) -> bool:
    """Return whether the producer of the matched `value` only repeated an earlier tensor."""
    producer = matcher.program.producer.get(value)
    if producer is None or value in matcher.faulty_arrays:
        return False
    if value not in matcher.informative_values:
        return False
    if matcher.program.dialect.get_traits(producer.node).is_fan_out:  # repeating is its purpose
        return False
    if value in matcher.duplicate_values:
        return True
    if all(matcher.shapes.get(source) != matcher.shapes[value] for source in producer.inputs):
        return False
    sample = matcher.matches[value].reference_tensor.sample
    input_matches = filter(None, map(matcher.matches.get, producer.inputs))
    input_samples = (input_match.reference_tensor.sample for input_match in input_matches)
    return any(np.array_equal(input_sample, sample) for input_sample in input_samples)


def _is_shape_arithmetic(matcher: TensorMatcher, node: ir.Node) -> bool:
    arrays = map(matcher.cache.get_array, get_output_values(node))
    return all(map(_is_shape_tensor, arrays))


def _is_shape_tensor(data: object) -> bool:
    return isinstance(data, np.ndarray) and data.dtype.kind in "ib" and data.size <= _MAX_SHAPE_RANK


def _format_porting_mistake(cause: Cause) -> str:
    """Start the message with its kind, which tells the author of a port what to search for."""
    return f"{cause.kind} mistake: {cause.message}"


def _find_source_line(model: Model, nodes: Iterable[ir.Node]) -> str | None:
    """Return the first line of user code that is recorded for one of `nodes`."""
    return next(filter(None, map(model.format.get_source_line, nodes)), None)


def _load_slice_inputs(model_slice: BackwardSlice) -> dict[str, Any]:
    """Return the data of the inputs of `model_slice` by name, without the weights."""
    inputs = (value for value in model_slice.input_values if get_stored_tensor(value) is None)
    return {str(value.name): model_slice.cache[value] for value in inputs}


def _list_names(nodes: list[ir.Node]) -> list[str]:
    return [str(node.name) for node in nodes]
