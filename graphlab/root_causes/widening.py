"""Larger sites around a fault.

Where the two sides compute a normalization or a rotary embedding in different ways, their inner
tensors do not correspond, and one mistake shows as several faults that no small edit explains.
"""

import itertools
from collections.abc import Container, Iterator, Mapping
from typing import TYPE_CHECKING

import onnx_ir as ir

from graphlab.comparison import metrics
from graphlab.comparison.backward_slices import BackwardSlice
from graphlab.comparison.causes import FaultSite
from graphlab.comparison.tensor_comparator import TensorMatch
from graphlab.execution.program import Instruction
from graphlab.model.arrays import to_host
from graphlab.model.traits import Category

if TYPE_CHECKING:
    from graphlab.comparison.tensor_matcher import TensorMatcher

_MAX_DISTANCE = 9
"""In ops, from a fault to the end of a larger site, and from there to its start."""
_MAX_SITE_COUNT = 4
_LAYER_CATEGORIES = (
    Category.CONVOLUTION,
    Category.MATRIX_PRODUCT,
    Category.ATTENTION,
    Category.RECURRENT,
    Category.NORMALIZATION,
    Category.POOLING,
    Category.RESAMPLING,
    Category.OTHER,
)
"""A site does not grow across these."""


def generate_wider_slices(
    matcher: TensorMatcher,
    site: FaultSite,
    sites_by_input: Mapping[ir.Value, FaultSite],
    explained_values: Container[ir.Value],
) -> Iterator[BackwardSlice]:
    """Yield slices that contain that of `site`, and that stop at `explained_values`."""
    for end in itertools.islice(_generate_ends(matcher, site), _MAX_SITE_COUNT):
        inner_values = _find_inner_values(matcher, end, explained_values)
        inner_values.update(site.model_slice.output_values)
        wide_slice = _build_slice(matcher, end, inner_values)
        inner_values |= _find_moved_values(matcher, wide_slice, explained_values)
        wide_slice = _build_slice(matcher, end, inner_values)
        if set(wide_slice.nodes) > set(site.model_slice.nodes):
            yield wide_slice
        # The last ops of a function may have been blamed together with the next layer.
        if next_site := sites_by_input.get(end):
            next_slice = next_site.model_slice
            inner_values.update([end, *next_slice.output_values])
            yield _build_slice(matcher, next_slice.result, inner_values)


def _build_slice(
    matcher: TensorMatcher, result: ir.Value, inner_values: Container[ir.Value]
) -> BackwardSlice:
    def is_boundary(value: ir.Value) -> bool:
        return value in matcher.matches and value not in inner_values

    return BackwardSlice(matcher.cache, result, is_boundary)


def create_site(matcher: TensorMatcher, model_slice: BackwardSlice) -> FaultSite | None:
    """Run `model_slice` with its faults. Returns None if its result is right even so."""
    actual = to_host(model_slice.compute_result())
    if actual is None or matcher.cache.get_qparams(model_slice.result):
        return None
    old_match = matcher.matches[model_slice.result]
    reference_tensor = old_match.reference_tensor
    expected = to_host(old_match.load_expected_array(actual.shape))
    errors = metrics.measure_errors(actual, expected)
    tensor_match = TensorMatch(reference_tensor, old_match.layout, errors, old_match.tolerance)
    if tensor_match.is_within_tolerance:
        return None
    reference_slice = None
    reference = matcher.reference
    if reference.cache is not None and reference_tensor.value is not None:
        inner_values = _list_reference_values(matcher, model_slice.output_values)
        inner_values -= _list_reference_values(matcher, model_slice.input_values)

        def is_boundary(value: ir.Value) -> bool:
            tensor = reference.tensors_by_value.get(value)
            return tensor is not None and tensor.is_matched and value not in inner_values

        reference_slice = BackwardSlice(reference.cache, reference_tensor.value, is_boundary)
    return FaultSite(
        actual, expected, tensor_match, model_slice, reference_slice, model_slice.nodes
    )


def _find_moved_values(
    matcher: TensorMatcher, model_slice: BackwardSlice, explained_values: Container[ir.Value]
) -> set[ir.Value]:
    """Return the inputs of `model_slice` that only rearrange an earlier tensor, and so on."""
    moved_values = set()
    for value in model_slice.input_values:
        while (producer := matcher.program.producer.get(value)) and value not in explained_values:
            if not producer.inputs or not model_slice.get_traits(producer.node).is_data_movement:
                break
            moved_values.add(value)
            value = producer.inputs[0]
    return moved_values


def _list_reference_values(matcher: TensorMatcher, values: list[ir.Value]) -> set[ir.Value | None]:
    tensor_matches = filter(None, map(matcher.matches.get, values))
    return {tensor_match.reference_tensor.value for tensor_match in tensor_matches}


def _is_layer(matcher: TensorMatcher, instruction: Instruction) -> bool:
    return matcher.program.dialect.get_traits(instruction.node).category in _LAYER_CATEGORIES


def _generate_ends(matcher: TensorMatcher, site: FaultSite) -> Iterator[ir.Value]:
    """Yield the matched tensors from the fault on where two paths join, or a layer starts."""
    program = matcher.program
    frontier = [site.model_slice.result]
    for _ in range(_MAX_DISTANCE):
        next_values: list[ir.Value] = []
        for value in frontier:
            consumers = program.consumers.get(value, [])
            plain_consumers = [item for item in consumers if not _is_layer(matcher, item)]
            next_values += (output for item in plain_consumers for output in item.outputs)
            is_last = not consumers or len(plain_consumers) < len(consumers)
            is_evidence = value in matcher.informative_values or value in matcher.faulty_arrays
            is_matched = value in matcher.matches and is_evidence
            if is_matched and (is_last or _is_join(matcher, value)):
                yield value
        frontier = list(dict.fromkeys(next_values))


def _is_join(matcher: TensorMatcher, value: ir.Value) -> bool:
    producer = matcher.program.producer.get(value)
    if producer is None:
        return False
    return sum(item in matcher.informative_values for item in producer.inputs) > 1


def _find_inner_values(
    matcher: TensorMatcher, result: ir.Value, explained_values: Container[ir.Value]
) -> set[ir.Value]:
    """Return the tensors before `result`, back to the outputs of layers."""
    inner_values: set[ir.Value] = set()
    frontier = {result}
    for _ in range(_MAX_DISTANCE):
        producers = filter(None, map(matcher.program.producer.get, frontier))
        instructions = [item for item in producers if not _is_layer(matcher, item)]
        inner_values.update(value for item in instructions for value in item.outputs)
        inputs = (value for item in instructions for value in item.inputs)
        frontier = {value for value in inputs if value not in explained_values} - inner_values
    return inner_values
