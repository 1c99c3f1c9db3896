"""Other sizes for a dynamic dimension, chosen to expose a size that an export has frozen."""

from collections.abc import Iterator, Mapping

from graphlab.execution.inputs import Feeds
from graphlab.execution.resizing import Dimension, InputResizer

LARGE_ELEMENT_COUNT = 2**18
"""Larger inputs are shrunk before they are varied, so that all variants cost about two runs."""
STRIDE = 32
"""Most image models that restrict their sizes accept its multiples."""
# Primes, so that no stride or window divides them.
SHORT_SIZE = 11
LONG_SIZE = 131
MAX_THRESHOLD_SIZE = 4096
"""A larger constant in a branch condition is too costly to try as a size."""
_SEQUENCE_GROWTH = 16
"""For a first axis that may be a sequence and not a batch."""
_IMAGE_RANK = 4


def count_elements(feeds: Feeds) -> int:
    return sum(getattr(data, "size", 0) for data in feeds.values())


def propose_sizes(
    dimension: Dimension, feeds: Feeds, thresholds: list[float]
) -> Iterator[list[int]]:
    """Each list holds the alternatives for one test: the most irregular first, then rounder."""
    element_count = count_elements(feeds)
    size = max(dimension.size, 1)
    for threshold in thresholds:
        is_affordable = element_count * threshold <= LARGE_ELEMENT_COUNT * size
        if dimension.size <= threshold and is_affordable:
            yield [int(threshold) + 1] if threshold <= MAX_THRESHOLD_SIZE else []
    can_be_long = element_count * LONG_SIZE // size <= LARGE_ELEMENT_COUNT
    if dimension.is_batch:
        yield from _propose_batch_sizes(dimension, can_be_long)
    else:
        yield from _propose_lengths(dimension, feeds, can_be_long)


def _propose_batch_sizes(dimension: Dimension, can_be_long: bool) -> Iterator[list[int]]:
    size = dimension.size
    if size <= 1:
        yield [3, 2, 4]
    else:
        yield [size + 1, 2 * size]
        yield [1]
    if "batch" not in dimension.name.lower() and can_be_long:
        yield [size + _SEQUENCE_GROWTH]


def _propose_lengths(dimension: Dimension, feeds: Feeds, can_be_long: bool) -> Iterator[list[int]]:
    size = dimension.size
    larger_odd_size = (size * 3 // 2 + 3) | 1
    yield [larger_odd_size, size + STRIDE, 2 * size, size + 2, size + 1]
    opposite_parity = (size + 1) % 2
    smaller_sizes = [size // 3 * 2 + opposite_parity, size - STRIDE, size // 2, size - 2, size - 1]
    yield [smaller_size for smaller_size in smaller_sizes if 1 < smaller_size < size]
    if size > 2 * STRIDE:
        yield [SHORT_SIZE, STRIDE]
    if size > 1 and not _is_image_dimension(dimension, feeds):
        yield [1]
    if 2 * size <= LONG_SIZE and can_be_long:
        yield [LONG_SIZE, LONG_SIZE // STRIDE * STRIDE]


def _is_image_dimension(dimension: Dimension, feeds: Feeds) -> bool:
    if "seq" in dimension.name.lower():
        return False
    return any(feeds[name].ndim >= _IMAGE_RANK for name, _ in dimension.axes)


def propose_size_assignments(
    resizer: InputResizer, dimension: Dimension, sizes: list[int]
) -> Iterator[Mapping[Dimension, int]]:
    """Each of `sizes` for `dimension`, with each group of dimensions that may have to follow it."""
    groups = _find_linked_groups(resizer, dimension)
    for size in dict.fromkeys(map(dimension.round_size, sizes)):
        if size <= 0 or size == dimension.size:
            continue
        growth = size - dimension.size
        for group in groups:
            yield {member: member.size + growth for member in (dimension, *group)}


def _find_linked_groups(resizer: InputResizer, dimension: Dimension) -> list[tuple[Dimension, ...]]:
    """Dimensions with different names may have to be equal, or one may be the sum of two others."""
    others = [other for other in resizer.dimensions if other != dimension]
    equal_dims = tuple(
        other
        for other in others
        if other.size == dimension.size and other.is_batch == dimension.is_batch
    )
    same_axis_dims = tuple(other for other in equal_dims if other.axis == dimension.axis)
    if dimension.is_batch:
        return list(dict.fromkeys([same_axis_dims, ()]))
    lengths = [other for other in others if not other.is_batch]
    addends = {other.size for other in lengths}
    sum_dims = tuple(other for other in lengths if other.size - dimension.size in addends)
    return list(dict.fromkeys([(), same_axis_dims, equal_dims, sum_dims]))
