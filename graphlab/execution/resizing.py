"""The same inputs at other sizes of their dynamic dimensions."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphlab.execution.dimensions import (
    SEQUENCE_NAME_PATTERN,
    evaluate_dimension,
    get_size_multiple,
)
from graphlab.execution.input_roles import InputRole
from graphlab.execution.inputs import Feeds
from graphlab.model.types import Shape, is_float

MAX_SEPARATE_DIMENSIONS = 6
"""With more, as in a KV cache without names, those of one size and axis are varied as one."""
_ROLL_STRIDE = 7
"""A prime, so that the copies of a row seldom line up."""
_COPY_SCALE = 0.75
"""Below 1, so that the copies stay within a calibrated range."""
_COPY_SCALE_COUNT = 3


@dataclass(frozen=True)
class Dimension:
    name: str
    size: int
    axes: tuple[tuple[str, int], ...]
    """Each input that has this dimension, with the axis."""

    @property
    def axis(self) -> int:
        """Its axis in the first input that has it."""
        return self.axes[0][1]

    @property
    def is_batch(self) -> bool:
        name = self.name.lower()
        return "batch" in name or (self.axis == 0 and not SEQUENCE_NAME_PATTERN.search(name))

    def round_size(self, size: int) -> int:
        """The nearest size below that a name such as '2*n' allows."""
        return size - (size - self.size) % get_size_multiple(self.name)


class InputResizer:
    def __init__(
        self, feeds: Feeds, declared_shapes: Mapping[str, Shape], roles: Mapping[str, InputRole]
    ) -> None:
        self.feeds = feeds
        self._roles = roles
        dimensions = _find_dimensions(feeds, declared_shapes)
        self._sizes = {dimension.name: dimension.size for dimension in dimensions}
        self._derived_dimensions = [
            dim for dim in dimensions if evaluate_dimension(dim.name, self._sizes) == dim.size
        ]
        self.dimensions = [
            dimension for dimension in dimensions if dimension not in self._derived_dimensions
        ]
        """The dynamic dimensions whose sizes do not follow from those of the others."""
        if len(self.dimensions) > MAX_SEPARATE_DIMENSIONS:
            self.dimensions = _merge_similar_dimensions(self.dimensions)

    def resize_inputs(self, sizes: Mapping[Dimension, int]) -> Feeds:
        sizes = dict(sizes)
        sizes_by_name = self._sizes | {dimension.name: size for dimension, size in sizes.items()}
        for dimension in self._derived_dimensions:
            sizes[dimension] = evaluate_dimension(dimension.name, sizes_by_name) or 0
        feeds = dict(self.feeds)
        for dimension, size in sizes.items():
            if size == dimension.size:
                continue
            for name, axis in dimension.axes:
                feeds[name] = _resize_axis(
                    feeds[name], axis, size, self._roles[name], dimension.is_batch
                )
            for name, role in self._roles.items():
                feeds[name] = _adapt_to_size(feeds[name], role, dimension, size)
        return feeds


def _find_dimensions(feeds: Feeds, declared_shapes: Mapping[str, Shape]) -> list[Dimension]:
    """The key includes the size, since some exporters give one name to different sizes."""
    axes_by_key = defaultdict(list)
    for name, declared_shape in declared_shapes.items():
        for axis, label in enumerate(declared_shape):
            if isinstance(label, str):
                axes_by_key[label, feeds[name].shape[axis]].append((name, axis))
    return [Dimension(label, size, tuple(axes)) for (label, size), axes in axes_by_key.items()]


def _merge_similar_dimensions(dimensions: list[Dimension]) -> list[Dimension]:
    merged: dict[tuple[int, int], Dimension] = {}
    for dimension in dimensions:
        key = dimension.size, dimension.axis
        if key in merged:
            merged[key] = dataclasses.replace(merged[key], axes=merged[key].axes + dimension.axes)
        else:
            merged[key] = dimension
    return list(merged.values())


def _resize_axis(
    array: np.ndarray, axis: int, size: int, role: InputRole, is_batch: bool
) -> np.ndarray:
    """Crop, or append similar values, so that real data stays within a calibrated range."""
    old_size = array.shape[axis]
    if size <= old_size:
        return array.take(np.arange(size), axis)
    if not array.size:
        shape = (*array.shape[:axis], size, *array.shape[axis + 1 :])
        if role is InputRole.DATA:
            return np.random.default_rng(0).standard_normal(shape).astype(array.dtype)
        return np.ones(shape).astype(array.dtype)
    if role is InputRole.POSITIONS and axis == array.ndim - 1:
        return (array[..., :1] + np.arange(size)).astype(array.dtype)
    if role is InputRole.MASK and not is_batch:
        return array.take(np.minimum(np.arange(size), old_size - 1), axis)
    copy_count = math.ceil(size / old_size)
    copies = [make_perturbed_copy(array, role, index) for index in range(copy_count)]
    resized = np.concatenate(copies, axis).take(np.arange(size), axis)
    if role is InputRole.LENGTHS:
        return -np.sort(-resized)  # a packed sequence needs decreasing lengths
    return resized


def make_perturbed_copy(array: np.ndarray, role: InputRole, index: int) -> np.ndarray:
    """Equal rows would hide an op that mixes them."""
    if index == 0 or role not in (InputRole.DATA, InputRole.TOKENS, InputRole.INTEGERS):
        return array
    if not array.size:  # an empty cache
        return array
    rng = np.random.default_rng(index)
    if not is_float(array.dtype):
        return rng.choice(array.ravel(), array.shape)
    if np.all(array == array.flat[0]):
        return (array + rng.standard_normal(array.shape)).astype(array.dtype)
    shift = index * _ROLL_STRIDE
    if array.shape[-1] % _ROLL_STRIDE == 0:
        shift += 1  # or the roll might be a full period
    scale = _COPY_SCALE ** (1 + index % _COPY_SCALE_COUNT)
    return (np.roll(array, shift, axis=-1) * scale).astype(array.dtype)


def _adapt_to_size(data: Any, role: InputRole, dimension: Dimension, size: int) -> Any:
    """Keep lengths equal to the size that they state, and indices within the resized axis."""
    if role not in (InputRole.LENGTHS, InputRole.INTEGERS) or not data.size:
        return data
    if role is InputRole.LENGTHS and not dimension.is_batch and data.max() == dimension.size:
        return np.where(data == dimension.size, size, np.minimum(data, size)).astype(data.dtype)
    if role is InputRole.LENGTHS and not dimension.is_batch and data.max() < dimension.size:
        return np.asarray(np.minimum(data, size), data.dtype)
    if role is InputRole.INTEGERS and 0 < size <= data.max() < dimension.size:
        return np.asarray(data % size, data.dtype)
    return data
