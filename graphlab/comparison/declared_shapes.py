"""Find the dimensions of a comparison's feeds that the model claims to accept at any size."""

import numpy as np

from graphlab.execution.inputs import Feeds
from graphlab.model import Model, TensorType
from graphlab.model.types import Shape


def map_declared_shapes(
    model: Model, arrays: dict[str, np.ndarray], model_feeds: Feeds
) -> dict[str, Shape]:
    """Return the shape that `model` declares for each of `arrays`, with named dynamic dimensions.

    `model_feeds` holds the same data as `arrays`, under the input names of `model`.
    """
    shapes: dict[str, Shape] = {}
    for value in model.graph.inputs:
        model_array = model_feeds.get(str(value.name))
        if not isinstance(model_array, np.ndarray):
            continue
        candidate_names = [
            name
            for name, array in arrays.items()
            if name not in shapes and array.shape == model_array.shape
        ]
        if not candidate_names:
            continue
        name = str(value.name) if value.name in candidate_names else candidate_names[0]
        declared_shape = TensorType.from_input(value).shape
        shapes[name] = guess_shape(model_array) if declared_shape is None else declared_shape
    # An input that the exporter pruned has the dynamic dimensions of the others.
    dimension_names = _index_dimension_names(shapes, arrays)
    for name in arrays.keys() - shapes.keys():
        sizes = enumerate(arrays[name].shape)
        shapes[name] = tuple(dimension_names.get((axis, size), size) for axis, size in sizes)
    return {name: shapes[name] for name in arrays}


def guess_shape(array: np.ndarray) -> Shape:
    """Name the dimensions that most modules accept at any size: batch and sequence length."""
    dims: list[int | str] = list(array.shape)
    if array.ndim >= 2:
        dims[0] = "batch"
    is_token_sequence = array.ndim == 2 and array.dtype.kind in "iub"
    is_feature_sequence = array.ndim == 3
    if is_token_sequence or is_feature_sequence:
        dims[1] = "length"
    return tuple(dims)


def _index_dimension_names(
    shapes: dict[str, Shape], arrays: dict[str, np.ndarray]
) -> dict[tuple[int, int], str]:
    """Return the name of each dynamic dimension in `shapes`, by its axis and its current size."""
    dimension_names = {}
    for name, shape in shapes.items():
        for axis, dim in enumerate(shape):
            if isinstance(dim, str):
                dimension_names[axis, arrays[name].shape[axis]] = dim
    return dimension_names
