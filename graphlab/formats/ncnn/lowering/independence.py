"""Test whether the rows of an axis are independent, so that the model can run row by row."""

import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.execution import run
from graphlab.execution.input_generation import generate_inputs
from graphlab.formats.onnx.rules.cleanup import parse_slice_ranges
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.formats.onnx.shape_inference.value_info import SLICE_END_SENTINEL, SymbolicDim
from graphlab.model import Model, TensorType
from graphlab.model.graph import find_ancestors
from graphlab.rewriting.pass_types import MatchFailure, get_qualified_op_type


class BatchAxis(NamedTuple):
    position: int
    dim_name: str


BatchAxes = dict[str, BatchAxis]
"""The batch axis of each input that has one, by input name."""
Arrays = dict[str, np.ndarray]

_ROW_COUNT = 3
"""The batch size of the test."""
_COMPOSITE_ROW_COUNT = 16
"""A model that groups its rows in twos, fours or eights accepts this many."""
_ROUNDING_TOLERANCE = 1e-3
"""A runtime may sum in another order for another number of rows."""
_REPEAT_TOLERANCE = 1e-6
"""With the same shapes it sums in the same order, so this detects a weak dependence too."""
_MIN_MAGNITUDE = 1e-4
"""An output smaller than this, such as that of a saturated sigmoid, is mostly rounding noise."""
_NUMERIC_DTYPE_KINDS = "biuf"


def has_independent_rows(model: Model, batch_axes: BatchAxes) -> bool:
    """Whether running `model` on each row gives the outputs of running it on the whole batch.

    True also if the model runs only on a single row, or not at all: nothing then contradicts it.
    """
    live_nodes = find_ancestors(model.graph.outputs, lambda _: False)
    if any(node.op_type.endswith("QuantizeLinear") for node in live_nodes):
        return True  # a dynamic scale couples the rows, but the error should name the quantization
    general_model = dataclasses.replace(model, example_inputs=None, measure_types=None)
    if _is_sliced_along_batch(general_model, batch_axes):
        return False
    for feeds in _generate_batches(model, batch_axes):
        try:
            batch_outputs = run(general_model, feeds)
        except GraphlabError:
            continue
        try:
            return _is_reproduced_row_by_row(general_model, batch_axes, feeds, batch_outputs)
        except GraphlabError:  # it needs several rows
            return False
    return not _is_single_row_rejected(model, batch_axes)


def select_rows(feeds: Mapping[str, Any], batch_axes: BatchAxes, indices: list[int]) -> Arrays:
    """`feeds` with only the rows at `indices` in each input that has a batch axis."""
    selected_feeds = dict(feeds)
    for name, axis in batch_axes.items():
        selected_feeds[name] = np.take(feeds[name], indices, axis.position)
    return selected_feeds


def _is_single_row_rejected(model: Model, batch_axes: BatchAxes) -> bool:
    """Whether the model fails on one row but runs on more, as one that pairs its rows does."""
    dim_names = [axis.dim_name for axis in batch_axes.values()]
    if _is_runnable(model, dims=dict.fromkeys(dim_names, 1)):
        return False
    example = model.example_inputs
    if not example:
        return _is_runnable(model, dims=dict.fromkeys(dim_names, _COMPOSITE_ROW_COUNT))

    row_counts = []
    for name, axis in batch_axes.items():
        if name in example:
            row_counts.append(example[name].shape[axis.position])
    if max(row_counts, default=0) <= 1:
        return False
    first_row = select_rows(example, batch_axes, [0])
    return _is_runnable(model, inputs=example) and not _is_runnable(model, inputs=first_row)


def _is_runnable(model: Model, **run_options: Any) -> bool:
    try:
        run(model, **run_options)
    except GraphlabError:
        return False
    return True


def _is_sliced_along_batch(model: Model, batch_axes: BatchAxes) -> bool:
    """x[:100] depends on the number of rows, which a run on a few rows would not show."""
    context = OnnxContext(model)
    batch_dims = set()
    for name, axis in batch_axes.items():
        batch_dims.add(context.shape(model.values[name])[axis.position])
    for node in model.graph:
        if get_qualified_op_type(node) == "Slice":
            with contextlib.suppress(MatchFailure, IndexError):  # its ranges or shape are unknown
                if _is_partial_slice(node, batch_dims, context):
                    return True
    return False


def _is_partial_slice(node: ir.Node, dims: Collection[SymbolicDim], context: OnnxContext) -> bool:
    """Whether the Slice `node` may omit elements along an axis whose size is one of `dims`."""
    for axis, (start, end, step) in parse_slice_ranges(node, context).items():
        starts_at_first = start == 0 or start <= -SLICE_END_SENTINEL
        is_full_axis = starts_at_first and end >= SLICE_END_SENTINEL and step == 1
        if not is_full_axis and context.shape(node.inputs[0])[axis] in dims:
            return True
    return False


def _generate_batches(model: Model, batch_axes: BatchAxes) -> Iterator[Arrays]:
    """Feeds with several different rows: generated ones, and then variants of the example."""
    dims = {axis.dim_name: _ROW_COUNT for axis in batch_axes.values()}
    # With one row, another input's dynamic first axis would hide how the two axes interact.
    for value in model.graph.inputs:
        first_dim = (TensorType.from_input(value).shape or (1,))[0]
        if isinstance(first_dim, str) and value.const_value is None:
            if value.name not in batch_axes:
                dims.setdefault(first_dim, _ROW_COUNT + 1)
    with contextlib.suppress(GraphlabError):
        yield generate_inputs(model, dims)

    if model.example_inputs:
        feeds = dict(model.example_inputs)
        for name, axis in batch_axes.items():
            feeds[name] = _vary_first_row(feeds[name], axis.position)
        yield feeds


def _vary_first_row(array: np.ndarray, axis: int) -> np.ndarray:
    """A batch of different rows, each a rotation of the first row of `array`, plus noise."""
    first_row = np.take(array, [0], axis)
    rows = [np.roll(first_row, shift) for shift in range(_ROW_COUNT)]
    if array.dtype.kind == "f":
        rng = np.random.default_rng(0)
        rows = [(row + rng.uniform(0, 1, row.shape)).astype(array.dtype) for row in rows]
    return np.concatenate(rows, axis)


def _is_reproduced_row_by_row(
    model: Model, batch_axes: BatchAxes, feeds: Arrays, batch_outputs: Arrays
) -> bool:
    def run_rows(indices: list[int]) -> Arrays:
        return run(model, select_rows(feeds, batch_axes, indices))

    row_outputs = [run_rows([index]) for index in range(_ROW_COUNT)]
    for name, expected in batch_outputs.items():
        if not isinstance(expected, np.ndarray) or expected.dtype.kind not in _NUMERIC_DTYPE_KINDS:
            continue  # ncnn cannot produce this output anyway
        error, axis = _find_closest_join([outputs[name] for outputs in row_outputs], expected)
        if error > _ROUNDING_TOLERANCE:
            return False

        # A small error is rounding or a weak dependence. In the second case, the first row's
        # output changes when the other rows are replaced by copies of it.
        has_row_axis = expected.ndim > 0 and expected.shape[axis] % _ROW_COUNT == 0
        if error > _REPEAT_TOLERANCE and has_row_axis:
            repeated_output = run_rows([0] * _ROW_COUNT)[name]
            actual_row = np.split(repeated_output, _ROW_COUNT, axis)[0]
            expected_row = np.split(expected, _ROW_COUNT, axis)[0]
            if _compute_error(actual_row, expected_row) > _REPEAT_TOLERANCE:
                return False
    return True


def _find_closest_join(rows: Sequence[np.ndarray], expected: np.ndarray) -> tuple[float, int]:
    """The smallest error of any way to join `rows` into `expected`, and the axis that gives it."""
    candidates = []
    for joined, axis in _iterate_joins(rows, expected.shape):
        candidates.append((_compute_error(joined, expected), axis))
    return min(candidates, default=(math.inf, 0))


def _iterate_joins(
    rows: Sequence[np.ndarray], shape: tuple[int, ...]
) -> Iterator[tuple[np.ndarray, int]]:
    """Each way to build an array of `shape` from `rows`, with the axis that holds the rows."""
    if len({row.shape for row in rows}) > 1:
        return
    first_row = rows[0]
    if first_row.shape == shape:
        if all(np.array_equal(row, first_row, equal_nan=True) for row in rows):
            yield first_row, 0  # the output does not depend on the batched inputs
    if first_row.size * _ROW_COUNT != math.prod(shape):
        return
    for axis, size in enumerate(shape):
        if size % _ROW_COUNT == 0:
            row_shape = (*shape[:axis], size // _ROW_COUNT, *shape[axis + 1 :])
            yield np.concatenate([row.reshape(row_shape) for row in rows], axis), axis


def _compute_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The relative L2 error. Elements that are not finite count as zero."""
    if actual.shape != expected.shape:
        return math.inf
    actual = _to_finite_float64(actual)
    expected = _to_finite_float64(expected)
    min_norm = _MIN_MAGNITUDE * math.sqrt(max(expected.size, 1))
    expected_norm = max(float(np.linalg.norm(expected)), min_norm)
    return float(np.linalg.norm(actual - expected)) / expected_norm


def _to_finite_float64(array: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(array), array, 0).astype(np.float64)
