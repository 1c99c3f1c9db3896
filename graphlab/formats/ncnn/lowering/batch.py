"""The first stage of the lowering to ncnn: find the batch axes, and fix their size at 1."""

import dataclasses
import re
from collections.abc import Mapping

import onnx_ir as ir

from graphlab.execution.dimensions import resolve_dims
from graphlab.execution.loading import attach_example_inputs
from graphlab.formats.ncnn.layers import RECURRENT_LAYERS
from graphlab.formats.ncnn.lowering.independence import (
    BatchAxes,
    BatchAxis,
    has_independent_rows,
    select_rows,
)
from graphlab.model import Model, TensorType
from graphlab.model.types import Shape
from graphlab.rewriting.input_shapes import fix_shapes
from graphlab.rewriting.pass_types import FunctionalPass, Step

_SET_DIM_PATTERN = re.compile(
    "point|node|vert|edge|token|word|frame|row|box|roi|item|step", re.IGNORECASE
)
"""A matrix whose rows have such a name is one sample, even if the rows are independent."""
_MATRIX_RANK = 2
_BATCHED_IMAGE_RANK = 4


@FunctionalPass
def drop_batch_axis(model: Model) -> tuple[Model, list[Step]]:
    """ncnn runs one sample at a time, and has no batch axis: [1, 3, 224, 224] is [3, 224, 224].

    So the batch size is fixed at 1. An axis of size 1 can be removed without moving data, and each
    layer numbers its axes without it. A dynamic first axis whose rows affect each other is not a
    batch, and stays.
    """
    consumer_names: list[str] = []
    for value in model.graph.inputs:
        consumer_names.extend(str(use.node.name) for use in value.uses())
    consumer_names = list(dict.fromkeys(consumer_names))
    step = Step("drop_batch_axis", consumer_names, consumer_names, {})

    batch_axes = _find_batch_axes(model)
    if not batch_axes:
        return model, [step]
    model_without_example = dataclasses.replace(model, example_inputs=None, measure_types=None)
    fix_batch_size = fix_shapes({axis.dim_name: 1 for axis in batch_axes.values()})
    result, _ = fix_batch_size.function(model_without_example)
    if model.example_inputs:
        result = attach_example_inputs(result, select_rows(model.example_inputs, batch_axes, [0]))
    return result, [step]


def _find_batch_axes(model: Model) -> BatchAxes:
    candidates = _guess_batch_axes(model)
    if not candidates or has_independent_rows(model, candidates):
        return candidates

    # An image may have a batch while another input has a dynamic number of rows.
    likely_dims = set()
    for name, axis in candidates.items():
        is_image = len(model.values[name].shape or ()) >= _BATCHED_IMAGE_RANK
        if is_image or _is_named_batch(axis.dim_name):
            likely_dims.add(axis.dim_name)
    likely_axes = {name: axis for name, axis in candidates.items() if axis.dim_name in likely_dims}
    if likely_axes and likely_axes != candidates and has_independent_rows(model, likely_axes):
        return likely_axes
    return {}


def _guess_batch_axes(model: Model) -> BatchAxes:
    """The dynamic axes that their position or name suggests to be a batch."""
    input_shapes = {}
    for value in model.graph.inputs:
        if value.const_value is None:
            input_shapes[value] = TensorType.from_input(value).shape or ()

    default_dims = resolve_dims(model)
    batch_dims = set()
    for value, shape in input_shapes.items():
        dim_name = _guess_batch_dim(value, shape, default_dims)
        if dim_name is not None and not _is_data_dim(dim_name, input_shapes):
            batch_dims.add(dim_name)

    batch_axes = {}
    for value, shape in input_shapes.items():
        for index, dim in enumerate(shape):
            if dim in batch_dims:
                batch_axes[str(value.name)] = BatchAxis(index, str(dim))
    return batch_axes


def _guess_batch_dim(value: ir.Value, shape: Shape, default_dims: Mapping[str, int]) -> str | None:
    """The later of the first two dimensions for which generated inputs have size 1."""
    if len(shape) < _MATRIX_RANK:
        return None
    if _is_time_major(value):
        return shape[1] if isinstance(shape[1], str) else None
    for dim in reversed(shape[:2]):
        if default_dims.get(str(dim)) == 1:
            return dim if isinstance(dim, str) else None
    return None


def _is_data_dim(dim_name: str, input_shapes: Mapping[ir.Value, Shape]) -> bool:
    """Whether a dimension counts the items within one sample, such as a graph's nodes."""
    shapes = [shape for shape in input_shapes.values() if dim_name in shape]
    if any(shape.count(dim_name) > 1 for shape in shapes):  # as in an adjacency matrix
        return True
    if max(map(len, shapes)) != _MATRIX_RANK:
        return False
    if not _SET_DIM_PATTERN.search(dim_name) or _is_named_batch(dim_name):
        return False
    # The name counts only if the file declares it. An anonymous dimension has a generated one.
    return any(dim_name in (TensorType.from_value(value).shape or ()) for value in input_shapes)


def _is_named_batch(dim_name: str) -> bool:
    return "batch" in dim_name.lower()


def _is_time_major(value: ir.Value) -> bool:
    """Whether a recurrent op takes `value` with its default layout, [time, batch, features]."""
    consumers = [use.node for use in value.uses() if use.node.op_type in RECURRENT_LAYERS]
    return any(not node.attributes.get_int("layout") for node in consumers)
