"""Find the axes of a tensor that run over the tokens of the input text."""

import dataclasses
from typing import Any

import onnx_ir as ir

from graphlab.model import Model, TensorType
from graphlab.model.graph import get_stored_tensor
from graphlab.model.types import Shape

_DECLARED_TYPES_KEY = "types without example inputs"
_ATTENTION_RANK = 4
"""Batch, heads, and then two of queries, keys and features."""


def describe_token_axes(
    model: Model, value: ir.Value, shape: tuple[int, ...]
) -> dict[str, Any] | None:
    """The `TokenAxes` of widgets/src/panels/token-labels.ts, or None if no axis has tokens."""
    tokens = model.input_tokens
    if not tokens or get_stored_tensor(value) is not None:
        return None
    axes = _find_token_axes(model, value, shape, token_count=len(tokens[0]))
    has_batch_axis = shape[:1] == (len(tokens),) and 0 not in axes
    if not axes or (len(tokens) > 1 and not has_batch_axis):
        return None
    return {"axes": axes, "tokens": tokens}


def _find_token_axes(
    model: Model, value: ir.Value, shape: tuple[int, ...], token_count: int
) -> list[int]:
    """Another size, such as the head count, may equal `token_count` by chance."""
    if token_count <= 1:
        return []
    axes = [axis for axis, size in enumerate(shape) if size == token_count]
    if len(model.input_tokens) == token_count and 0 in axes:
        axes.remove(0)  # the batch
    declared_shape = _find_dynamic_shape(model, value) if axes else None
    if declared_shape is not None and len(declared_shape) == len(shape):
        axes = [axis for axis in axes if isinstance(declared_shape[axis], str)]
    if len(shape) != _ATTENTION_RANK or len(axes) < 2:
        return axes
    # Heads and tokens come in either order, except in a matrix of attention scores.
    return [2, 3] if axes[-2:] == [2, 3] else []


def _find_dynamic_shape(model: Model, value: ir.Value) -> Shape | None:
    """The shape for any text, in which a static size is no length. None for a static model."""
    input_shapes = [TensorType.from_input(item).shape or () for item in model.graph.inputs]
    if not any(isinstance(dim, str) for shape in input_shapes for dim in shape[1:]):
        return None
    if _DECLARED_TYPES_KEY not in model.cache:
        dynamic_model = dataclasses.replace(model, example_inputs=None, measure_types=None)
        model.cache[_DECLARED_TYPES_KEY] = dynamic_model.types
    return model.cache[_DECLARED_TYPES_KEY].get(value, TensorType()).shape
