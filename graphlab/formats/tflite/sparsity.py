"""Sparse weights: a generalization of compressed sparse rows to any rank, with blocks.

Each blocked axis is split in two, and the axes are then visited in `traversal_order`. Each of these
levels is dense, or lists the indices that it stores for each stored position of the level above.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from graphlab.formats.tflite.schema import get_enum_numbers, load_schema, to_list


class SparseLayout(NamedTuple):
    traversal_order: tuple[int, ...]
    """A permutation of the tensor's axes, followed by one axis for each item of `block_map`."""
    block_map: tuple[int, ...]
    """The blocked axes."""
    block_sizes: tuple[int, ...]
    sparse_levels: tuple[bool, ...]

    def get_level_sizes(self, shape: tuple[int, ...]) -> list[int]:
        split_shape, axes = self._split_axes(shape)
        return [split_shape[axis] for axis in axes]

    def to_levels(self, dense: np.ndarray) -> np.ndarray:
        """A view of the contiguous array `dense` with one axis per level."""
        split_shape, axes = self._split_axes(dense.shape)
        return dense.reshape(split_shape).transpose(axes)

    def _split_axes(self, shape: tuple[int, ...]) -> tuple[list[int], list[int]]:
        """The shape in which each axis is (block count, block size), and its axes by level."""
        block_size_by_axis = dict(zip(self.block_map, self.block_sizes, strict=True))
        split_shape = []
        for axis, size in enumerate(shape):
            block_size = block_size_by_axis.get(axis, 1)
            split_shape += [size // block_size, block_size]
        block_count_axes = [2 * axis for axis in range(len(shape))]
        block_axes = [2 * axis + 1 for axis in self.block_map]
        level_axes = [(block_count_axes + block_axes)[index] for index in self.traversal_order]
        unit_axes = [axis for axis in range(len(split_shape)) if axis not in level_axes]
        return split_shape, level_axes + unit_axes


def read_layout(sparsity: Any, shape: tuple[int, ...]) -> SparseLayout:
    """Raises ValueError if the `SparsityParameters` do not fit `shape`."""
    order = to_list(sparsity.traversalOrder)
    block_map = to_list(sparsity.blockMap)
    levels = to_list(sparsity.dimMetadata)
    level_count = len(shape) + len(block_map)
    if sorted(order) != list(range(level_count)) or len(levels) != level_count:
        raise ValueError("its sparse levels do not fit its rank")
    block_sizes = []
    for index, axis in enumerate(block_map):
        block_size = levels[order.index(len(shape) + index)].denseSize
        if not 0 <= axis < len(shape) or block_size <= 0 or shape[axis] % block_size:
            raise ValueError(f"its sparse blocks of {block_size} do not fit axis {axis}")
        block_sizes.append(block_size)
    dense_format = get_enum_numbers("DimensionType")["DENSE"]
    sparse_levels = tuple(level.format != dense_format for level in levels)
    return SparseLayout(tuple(order), tuple(block_map), tuple(block_sizes), sparse_levels)


def decompress_array(elements: np.ndarray, sparsity: Any, shape: tuple[int, ...]) -> np.ndarray:
    """The dense array of the stored `elements`. Raises ValueError if the indices are invalid."""
    layout = read_layout(sparsity, shape)
    sizes = layout.get_level_sizes(shape)
    levels = sparsity.dimMetadata
    # A valid file has a segment or an element for each position, which bounds the memory here.
    segment_counts = [len(_read_vector(level.arraySegments)) for level in levels]
    max_position_count = max([elements.size, *segment_counts])
    positions = np.zeros(1, np.int64)
    for level, size, is_sparse in zip(levels, sizes, layout.sparse_levels, strict=False):
        if is_sparse:
            positions = _expand_sparse_level(positions, level, size)
        elif positions.size * size <= max_position_count:
            positions = _expand_dense_level(positions, size).ravel()
        else:
            raise ValueError("it has fewer elements than its sparse indices")
    if positions.size != elements.size:
        raise ValueError(f"it has {elements.size} elements for {positions.size} sparse indices")
    dense = np.zeros(shape, elements.dtype)
    layout.to_levels(dense).flat[positions] = elements
    return dense


def compress_array(dense: np.ndarray, layout: SparseLayout) -> tuple[np.ndarray, Any]:
    """The elements to store, and their `SparsityParameters`."""
    schema = load_schema()
    array = layout.to_levels(np.ascontiguousarray(dense))
    is_nonzero = array != 0
    positions = np.zeros(1, np.int64)
    levels = []
    for depth, is_sparse in enumerate(layout.sparse_levels):
        size = array.shape[depth]
        children = _expand_dense_level(positions, size)
        if not is_sparse:
            levels.append(schema.DimensionMetadataT(denseSize=size))
            positions = children.ravel()
            continue
        position_count = math.prod(array.shape[: depth + 1])
        is_stored = is_nonzero.reshape(position_count, -1).any(axis=1)[children]
        level = schema.DimensionMetadataT(get_enum_numbers("DimensionType")["SPARSE_CSR"])
        segments = np.cumulative_sum(is_stored.sum(axis=1), include_initial=True)
        level.arraySegmentsType, level.arraySegments = _create_vector(segments)
        level.arrayIndicesType, level.arrayIndices = _create_vector(is_stored.nonzero()[1])
        levels.append(level)
        positions = children[is_stored]
    order = list(layout.traversal_order)
    return array.flat[positions], schema.SparsityParametersT(order, list(layout.block_map), levels)


def _expand_dense_level(positions: np.ndarray, size: int) -> np.ndarray:
    """A row for each of `positions`, with the flat indices of its children."""
    return positions[:, None] * size + np.arange(size)


def _expand_sparse_level(positions: np.ndarray, level: Any, size: int) -> np.ndarray:
    child_counts = np.diff(_read_vector(level.arraySegments))
    indices = _read_vector(level.arrayIndices)
    has_valid_segments = child_counts.size == positions.size and child_counts.sum() == indices.size
    if not has_valid_segments or np.any((indices < 0) | (indices >= size)):
        raise ValueError("its sparse indices are out of range")
    return np.repeat(positions, child_counts) * size + indices


def _read_vector(vector: Any) -> np.ndarray:
    if vector is None or vector.values is None:
        return np.zeros(0, np.int64)
    return np.asarray(vector.values, np.int64)


def _create_vector(indices: np.ndarray) -> tuple[int, Any]:
    """A `SparseIndexVector` of the narrowest type that holds `indices`, and its type number."""
    dtype = np.min_scalar_type(indices.max(initial=0))
    if dtype.itemsize > np.dtype(np.uint16).itemsize:
        dtype = np.dtype(np.int32)
    table_name = f"{dtype.name.capitalize()}Vector"
    vector = getattr(load_schema(), f"{table_name}T")(indices.astype(dtype))
    return get_enum_numbers("SparseIndexVector")[table_name], vector
