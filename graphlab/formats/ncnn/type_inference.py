"""The element type and shape of each blob, as `TensorType`s."""

import contextlib
import math
from collections.abc import Mapping

import onnx_ir as ir

from graphlab.formats.ncnn.buffers import get_input_blobs, get_layer_buffers
from graphlab.formats.ncnn.input_shapes import get_shape_hint
from graphlab.formats.ncnn.shapes.blob_shape import BlobShape, ShapeMismatchError
from graphlab.formats.ncnn.shapes.inference import propagate_shapes
from graphlab.model import Model, TensorType
from graphlab.model.types import UNKNOWN_DIM, Shape

_QUANTIZING_LAYERS = {"Quantize", "Requantize"}
_INT8_PRESERVING_LAYERS = {"Split", "ReLU", "Pooling", "Padding", "Flatten", "Noop"}


def infer_types(model: Model) -> dict[ir.Value, TensorType]:
    graph = model.graph
    shapes = _infer_shapes(model)
    types = {value: TensorType.from_value(value) for value in graph.initializers.values()}
    for value in graph.inputs:
        input_dtype = TensorType.from_value(value).dtype
        types[value] = TensorType(input_dtype, _to_shape(shapes.get(value)))
    for node in graph:
        dtype = "int8" if _has_int8_outputs(node, types) else "float32"
        for value in node.outputs:
            types[value] = TensorType(dtype, _to_shape(shapes.get(value)))
    return types


def get_hinted_shapes(graph: ir.Graph) -> dict[str, Shape]:
    """The shape that each Input layer suggests, where it suggests one."""
    hinted_shapes = {}
    for value in graph.inputs:
        if shape := _to_shape(get_shape_hint(value)):
            hinted_shapes[str(value.name)] = shape
    return hinted_shapes


def _infer_shapes(model: Model) -> dict[ir.Value, BlobShape]:
    """The shapes up to the first layer that rejects its inputs. A run reports that layer."""
    example_inputs = model.example_inputs or {}
    input_shapes = {}
    for value in model.graph.inputs:
        name = str(value.name)
        if name in example_inputs:
            input_shapes[name] = example_inputs[name].shape
        else:
            input_shapes[name] = get_shape_hint(value)
    shapes: dict[ir.Value, BlobShape] = {}
    with contextlib.suppress(ShapeMismatchError):
        for value, shape in propagate_shapes(model.graph, input_shapes):
            shapes[value] = shape
    return shapes


def _has_int8_outputs(node: ir.Node, types: Mapping[ir.Value, TensorType]) -> bool:
    if node.op_type in _QUANTIZING_LAYERS:
        return True
    if any(buffer.role == "output_scale" for buffer in get_layer_buffers(node)):
        return True
    if node.op_type not in _INT8_PRESERVING_LAYERS:
        return False
    return any(types[value].dtype == "int8" for value in get_input_blobs(node))


def _to_shape(dims: BlobShape | None) -> Shape | None:
    """Shape inference writes an unknown dimension as NaN, so that it propagates."""
    if dims is None:
        return None
    return tuple(UNKNOWN_DIM if math.isnan(size) else int(size) for size in dims)
