"""Apply the shape rules to one layer, or to a whole graph."""

import math
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from graphlab.formats.ncnn.buffers import get_input_blobs
from graphlab.formats.ncnn.layers import LayerParams
from graphlab.formats.ncnn.shapes import data_movement, elementwise, matrices, spatial
from graphlab.formats.ncnn.shapes.blob_shape import (
    MAX_RANK,
    BlobShape,
    ShapeMismatchError,
    format_shape,
)

SHAPE_RULES = {
    **data_movement.SHAPE_RULES,
    **elementwise.SHAPE_RULES,
    **matrices.SHAPE_RULES,
    **spatial.SHAPE_RULES,
}

_ELEMENT_COUNT_LIMIT = 2**31
"""ncnn counts the elements of a blob in an int32."""


def infer_output_shapes(node: ir.Node, input_shapes: Sequence[BlobShape]) -> list[BlobShape] | None:
    """The shapes of a layer's outputs. None if it has no rule, or if they depend on the data.

    Raises ShapeMismatchError if the layer cannot take blobs of `input_shapes`.
    """
    shape_rule = SHAPE_RULES.get(node.op_type)
    if shape_rule is None:
        return None
    try:
        result = shape_rule(LayerParams(node), *input_shapes)
        if result is None:
            return None
        output_shapes = [result] if isinstance(result, tuple) else result
        for shape in output_shapes:
            _check_output_shape(shape)
    except ShapeMismatchError:
        raise
    except TypeError, ValueError, LookupError, ArithmeticError:
        # A file can give a layer any number of blobs, and each parameter any type and value.
        shapes_text = ", ".join(map(format_shape, input_shapes))
        raise ShapeMismatchError(
            f"its parameters do not suit inputs of shape {shapes_text}"
        ) from None
    return [_cast_known_sizes(shape) for shape in output_shapes]


def propagate_shapes(
    graph: ir.Graph, input_shapes: Mapping[str, BlobShape | None]
) -> Iterator[tuple[ir.Value, BlobShape]]:
    """Yield each blob whose shape follows from `input_shapes`, with that shape, in graph order.

    Raises ShapeMismatchError at the first layer that cannot take its inputs.
    """
    shapes: dict[ir.Value, BlobShape] = {}
    for value in graph.inputs:
        input_shape = input_shapes.get(str(value.name))
        if input_shape is not None:
            shapes[value] = input_shape
            yield value, input_shape

    for node in graph:
        blobs = get_input_blobs(node)
        if not all(blob in shapes for blob in blobs):
            continue
        try:
            output_shapes = infer_output_shapes(node, [shapes[blob] for blob in blobs])
        except ShapeMismatchError as error:
            raise ShapeMismatchError(
                f"layer {node.name!r} ({node.op_type}) cannot run: {error}"
            ) from None
        for value, shape in zip(node.outputs, output_shapes or (), strict=False):
            shapes[value] = shape
            yield value, shape


def _check_output_shape(shape: BlobShape) -> None:
    if any(size < 1 for size in shape):
        raise ShapeMismatchError(f"it would give an empty result of shape {format_shape(shape)}")
    if not 0 < len(shape) <= MAX_RANK or math.prod(shape) >= _ELEMENT_COUNT_LIMIT:
        raise ShapeMismatchError("its result would be too large for ncnn")


def _cast_known_sizes(shape: BlobShape) -> BlobShape:
    """A rule that multiplies by a scale returns floats."""
    return tuple(size if math.isnan(size) else int(size) for size in shape)
