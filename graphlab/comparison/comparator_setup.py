"""Derive the settings of the output comparison from the two sides and the first inputs."""

import numpy as np
import onnx_ir as ir

from graphlab.comparison import tolerances
from graphlab.comparison.binding import InputBinding
from graphlab.comparison.cases import ComparisonCase
from graphlab.comparison.function_subject import FunctionSubject
from graphlab.comparison.output_comparison import OutputComparator
from graphlab.comparison.precision import Precision, has_low_precision
from graphlab.comparison.reference import DumpReference
from graphlab.comparison.subjects import GraphSubject, Subject
from graphlab.execution.inputs import Feeds
from graphlab.model import Model


def create_output_comparator(
    binding: InputBinding,
    graphs: list[Model],
    first_case: ComparisonCase,
    *,
    output_tolerance: float,
    allows_loss: bool,
) -> OutputComparator:
    """Return the comparator for all test cases. `graphs` has the graph of each side with one."""
    reference = binding.reference
    if isinstance(reference, DumpReference):
        dump_epsilon = max(tensor.machine_epsilon for tensor in reference.tensors)
        precision = Precision.from_graphs(graphs, dump_epsilon)
        shares_names = True
        allows_layouts = True
    else:
        # A function has no declared dtypes, and is taken for the float32 original.
        is_original = isinstance(reference, FunctionSubject) and any(map(has_low_precision, graphs))
        precision = Precision.from_graphs(
            graphs, tolerances.FLOAT32_EPSILON if is_original else None
        )
        shares_names = _has_comparable_names(binding.model, reference)
        allows_layouts = _may_differ_in_layout(binding.model, reference, first_case.feeds)
    comparator = OutputComparator(
        precision, output_tolerance, shares_names, allows_layouts, allows_loss
    )
    if isinstance(reference, GraphSubject):
        comparator.absolute_tolerances = _find_absolute_tolerances(reference.model)
    if first_case.expected is not None:
        comparator.record_magnitudes(first_case.expected)
    return comparator


def _has_comparable_names(model: Subject, reference: Subject) -> bool:
    """Return whether outputs with equal names are the same output."""
    is_same_format = model.format.key == reference.format.key
    return is_same_format and not model.format.has_positional_output_names


def _may_differ_in_layout(model: Subject, reference: Subject, feeds: Feeds) -> bool:
    """Return whether the sides lay out their inputs differently, and so perhaps their outputs."""
    model_shapes = _collect_shapes(model.bind_feeds(feeds))
    reference_shapes = _collect_shapes(reference.bind_feeds(feeds))
    has_same_shapes = model_shapes <= reference_shapes or reference_shapes <= model_shapes
    has_batch_axes = model.format.has_batch_axis and reference.format.has_batch_axis
    return not (has_same_shapes and has_batch_axes)


def _collect_shapes(feeds: Feeds) -> set[tuple[int, ...]]:
    """Return the shapes of the real arrays. The other side may hold a complex one as real pairs."""
    arrays = [data for data in feeds.values() if isinstance(data, np.ndarray)]
    return {array.shape for array in arrays if array.dtype.kind != "c"}


def _find_absolute_tolerances(model: Model) -> dict[str, float]:
    """Return a tolerance for each output of a function such as sigmoid, whose noise is known."""
    absolute_tolerances = {}
    for value in model.graph.outputs:
        producer = _find_computing_node(model, value)
        if producer and model.dialect.get_traits(producer).has_absolute_error:
            absolute_tolerances[str(value.name)] = tolerances.APPROXIMATION_ERROR
    return absolute_tolerances


def _find_computing_node(model: Model, value: ir.Value) -> ir.Node | None:
    """Return the last op before `value` that does more than move data."""
    producer = value.producer()
    while producer and model.dialect.get_traits(producer).is_data_movement:
        source = producer.inputs[0] if producer.inputs else None
        if source is None:
            break
        producer = source.producer()
    return producer
