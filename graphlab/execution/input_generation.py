"""Seeded inputs that a model is likely to accept."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.execution.container_inputs import draw_categories, generate_map_input
from graphlab.execution.dimensions import DEFAULT_LENGTH, get_input_shapes, resolve_dims
from graphlab.execution.input_roles import (
    LENGTH_NAME_PATTERN,
    MASK_NAME_PATTERN,
    MAX_SCALAR_INPUT_SIZE,
    SCALAR_NAME_PATTERN,
    is_bounding_box_input,
)
from graphlab.execution.input_uses import InputShapes, find_index_limit
from graphlab.model import Model, TensorType
from graphlab.model.categories import get_categories
from graphlab.model.maps import get_map_type
from graphlab.model.types import Shape, is_float

MAX_ELEMENTS = 2**30
"""4 GiB of float32. A larger input comes from a corrupt shape or from a mistake in `dims`."""

_UNKNOWN_RANK_SHAPE = (1, DEFAULT_LENGTH)
_WORDS = ("a", "graph", "lab")
_MAX_BOX_COORDINATE = 2
"""Boxes this near the origin lie within any feature map."""
_SMALL_INTEGER_RANGE = (1, 4)
"""Without 0, since an integer of unknown purpose may be a divisor or a size."""


def generate_inputs(
    model: Model, dims: Mapping[str, int] | None = None, seed: int = 0
) -> dict[str, Any]:
    """An array for each required input, with the dynamic dimensions sized by `dims`."""
    generator = _InputGenerator(model, dims, seed)
    feeds: dict[str, Any] = {}
    for value in generator.shapes:
        if isinstance(value.type, ir.OptionalType):
            continue
        if map_type := get_map_type(value):
            feeds[str(value.name)] = generate_map_input(map_type, np.random.default_rng(seed))
            continue
        array = generator.generate_array(value)
        is_sequence = isinstance(value.type, ir.SequenceType)
        feeds[str(value.name)] = [array, generator.generate_array(value)] if is_sequence else array
    return feeds


class _InputGenerator:
    def __init__(self, model: Model, dims: Mapping[str, int] | None, seed: int) -> None:
        self._model = model
        self._rng = np.random.default_rng(seed)
        self._declared_shapes = get_input_shapes(model)
        sizes = resolve_dims(model, dims)
        self.shapes = {
            value: _substitute_sizes(shape or (), sizes)
            for value, shape in self._declared_shapes.items()
        }

    def generate_array(self, value: ir.Value) -> np.ndarray:
        shape = self.shapes[value]
        if not value.dtype or math.prod(shape) > MAX_ELEMENTS:
            raise GraphlabError(
                f"{self._model.name}: cannot generate input {value.name!r} of type "
                f"{TensorType.from_value(value)}, which is unknown or has over {MAX_ELEMENTS:,} "
                "elements. Pass inputs yourself."
            )
        if self._declared_shapes[value] is None:
            shape = _UNKNOWN_RANK_SHAPE
        dtype = value.dtype.numpy()
        array = np.asarray(self._generate_elements(value, shape, dtype)).astype(dtype)
        if categories := get_categories(value):
            return draw_categories(array, categories, self._rng)
        return array

    def _generate_elements(
        self, value: ir.Value, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> Any:
        name = str(value.name).lower()
        if value.dtype == ir.DataType.STRING:
            return self._rng.choice(_WORDS, shape)
        if "padding_mask" in name and dtype.kind == "b":
            return np.zeros(shape)  # as in torch.nn.Transformer, where True marks the padding
        if MASK_NAME_PATTERN.search(name):
            return np.ones(shape)
        if is_float(dtype):
            return self._generate_floats(value, name, shape)
        if dtype.kind == "b":
            return self._rng.integers(0, 2, shape) if math.prod(shape) > 1 else np.zeros(shape)
        return self._generate_integers(value, name, shape, dtype)

    def _generate_floats(self, value: ir.Value, name: str, shape: tuple[int, ...]) -> Any:
        if is_bounding_box_input(self._model.dialect, name, shape, value):
            corners, extents = self._rng.uniform(0, _MAX_BOX_COORDINATE, (2, *shape[:-1], 2))
            return np.concatenate([corners, corners + extents + 1], -1)
        if math.prod(shape) <= MAX_SCALAR_INPUT_SIZE and SCALAR_NAME_PATTERN.search(name):
            return np.ones(shape)
        return self._rng.standard_normal(shape, np.float32)

    def _generate_integers(
        self, value: ir.Value, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> Any:
        index_limit = find_index_limit(self._model.dialect, value, self.shapes)
        if "position" in name and shape:
            length = shape[-1]
            positions = np.arange(length)
            return np.broadcast_to(positions % index_limit if index_limit else positions, shape)
        if "type_id" in name or "segment_id" in name:
            return np.zeros(shape)
        if index_limit:
            return self._rng.integers(0, min(index_limit, np.iinfo(dtype).max), shape)
        if LENGTH_NAME_PATTERN.search(name):
            return np.full(shape, _find_sequence_length(self._declared_shapes, self.shapes))
        if dtype in (np.int8, np.uint8):
            limits = np.iinfo(dtype)
            return self._rng.integers(limits.min, limits.max, shape, endpoint=True)
        if math.prod(shape) == 1:
            return np.ones(shape)
        return self._rng.integers(*_SMALL_INTEGER_RANGE, shape)


def _substitute_sizes(shape: Shape, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes[dim] if isinstance(dim, str) else dim for dim in shape)


def _find_sequence_length(
    declared_shapes: Mapping[ir.Value, Shape | None], shapes: InputShapes
) -> int:
    """The first dynamic size above 1 among the inputs with several axes, or else that of axis 1."""
    multi_axis_shapes = {value: shape for value, shape in shapes.items() if len(shape) > 1}
    for value, shape in multi_axis_shapes.items():
        for dim, size in zip(declared_shapes[value] or (), shape, strict=True):
            if isinstance(dim, str) and size > 1:
                return size
    return next((shape[1] for shape in multi_axis_shapes.values()), DEFAULT_LENGTH)
