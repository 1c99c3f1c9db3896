"""The layouts in which two frameworks may store the same values."""

import functools
import math
from typing import NamedTuple

import numpy as np

from graphlab.comparison.metrics import to_flat_float64

SAMPLE_SIZE = 256
"""Enough elements to tell tensors apart, and few enough to keep for each reference tensor."""
_CHANNEL_BLOCK_SIZES = (8, 16)
"""The float32 lanes of AVX and AVX-512, by which SIMD kernels pack channels."""
_MAX_MERGED_RANK = 4
_MIN_CHANNELS_LAST_RANK = 3
"""A transposed matrix is a fault, and not another layout."""

Shape = tuple[int, ...]


class Layout(NamedTuple):
    """Converts a tensor of the model to the reference's element order.

    Reshape it to `split_shape`, transpose that by `axes`, and reshape the result to `shape`.
    Without `axes`, the order is the same.
    """

    split_shape: Shape = ()
    axes: Shape = ()
    shape: Shape = ()

    def to_reference_layout(self, actual: np.ndarray) -> np.ndarray:
        """Return a view of `actual` whose elements are in the reference's order."""
        if not self.axes:
            return actual
        return actual.reshape(self.split_shape).transpose(self.axes)

    def to_model_layout(self, expected: np.ndarray, shape: Shape) -> np.ndarray:
        """Return `expected` in the model's order, and in `shape` if the sizes are equal."""
        if self.axes:
            transposed_shape = [self.split_shape[axis] for axis in self.axes]
            inverse_axes = np.argsort(self.axes).tolist()
            expected = expected.reshape(transposed_shape).transpose(inverse_axes)
        if expected.size != math.prod(shape):
            return expected
        return expected.reshape(shape)

    def is_shape_compatible(self, model_shape: Shape, reference_shape: Shape) -> bool:
        """Return whether the shapes are equal in this layout, except for axes of size 1."""
        converted_shape = self.shape if self.axes else model_shape
        return squeeze_shape(converted_shape) == squeeze_shape(reference_shape)


IDENTITY_LAYOUT = Layout()


def squeeze_shape(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


@functools.lru_cache(maxsize=4096)
def find_candidate_layouts(model_shape: Shape, reference_shape: Shape) -> list[Layout]:
    """Return the identity layout, and each other layout that fits the two shapes."""
    return [
        IDENTITY_LAYOUT,
        *_find_channel_order_layouts(model_shape, reference_shape),
        *_find_blocked_layouts(model_shape, reference_shape),
        *_find_merged_layouts(model_shape, reference_shape),
    ]


def _find_merged_layouts(model_shape: Shape, reference_shape: Shape) -> list[Layout]:
    """Return the layout of a runtime that has four axes, and merges the outer ones of more."""
    outer_rank = len(reference_shape) - _MAX_MERGED_RANK + 1
    merged_shape = (math.prod(reference_shape[:outer_rank]), *reference_shape[outer_rank:])
    if len(squeeze_shape(reference_shape)) <= _MAX_MERGED_RANK or model_shape != merged_shape:
        return []
    return [Layout(reference_shape, tuple(range(len(reference_shape))), reference_shape)]


def _find_channel_order_layouts(model_shape: Shape, reference_shape: Shape) -> list[Layout]:
    """Return the layouts that convert between channels first and channels last."""
    if max(len(model_shape), len(reference_shape)) < _MIN_CHANNELS_LAST_RANK:
        return []
    source_shape = squeeze_shape(model_shape)
    target_shape = squeeze_shape(reference_shape)
    all_axes = tuple(range(len(source_shape)))
    layouts = []
    for batch_rank in (0, 1):
        batch_axes = all_axes[:batch_rank]
        sample_axes = all_axes[batch_rank:]
        if len(sample_axes) < 2:
            continue
        to_channels_last = batch_axes + sample_axes[1:] + sample_axes[:1]
        to_channels_first = batch_axes + sample_axes[-1:] + sample_axes[:-1]
        for axes in dict.fromkeys((to_channels_last, to_channels_first)):
            if tuple(source_shape[axis] for axis in axes) == target_shape:
                layouts.append(Layout(source_shape, axes, reference_shape))
    return layouts


def _find_blocked_layouts(model_shape: Shape, reference_shape: Shape) -> list[Layout]:
    """Return the layouts that pack or unpack blocks of channels, under one NCHW shape."""
    if len(model_shape) != 4 or model_shape != reference_shape:
        return []
    batch_size, channel_count, height, width = model_shape
    pixel_count = height * width
    if pixel_count <= 1:
        return []
    layouts = []
    for block_size in _CHANNEL_BLOCK_SIZES:
        if channel_count % block_size:
            continue
        block_count = batch_size * channel_count // block_size
        layouts.append(Layout((block_count, block_size, pixel_count), (0, 2, 1), reference_shape))
        layouts.append(Layout((block_count, pixel_count, block_size), (0, 2, 1), reference_shape))
    return layouts


def sample_elements(array: np.ndarray) -> np.ndarray:
    """Return up to `SAMPLE_SIZE` elements, at indices that depend only on the size of `array`."""
    return to_flat_float64(array.flat[_choose_sample_indices(array.size)])


@functools.lru_cache(maxsize=1024)
def _choose_sample_indices(element_count: int) -> np.ndarray:
    if element_count <= SAMPLE_SIZE:
        return np.arange(element_count)
    rng = np.random.default_rng(element_count)
    return np.sort(rng.integers(0, element_count, SAMPLE_SIZE))
