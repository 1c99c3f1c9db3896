"""The orders that the indices of one axis are commonly confused between, and their names."""

from collections.abc import Iterator

import numpy as np

from graphlab.root_causes.statements import format_value

_MAX_SOLVED_CHANNELS = 8192
_PROJECTION_COUNT = 3
"""Rows are compared by so many random projections, which also separates those of few elements."""
_MAX_NAMED_BLOCKS = 6
_MAX_SWAPPED_CHANNELS = 3
"""A rotation of more channels is reported as a shift, and not as a swap."""


def interleave_groups(size: int, group_count: int) -> np.ndarray:
    """Return the indices that take one element of each of `group_count` groups in turn."""
    return np.arange(size).reshape(group_count, -1).T.ravel()


def list_divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def generate_pair_orders(size: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the conversions between halves and interleaved pairs, for each size of a head."""
    for head_size in reversed(list_divisors(size)):
        if head_size % 2 or head_size < 4:
            continue
        starts = np.arange(0, size, head_size)[:, np.newaxis]
        scope = "" if head_size == size else f" in each group of {head_size}"
        to_pairs = interleave_groups(head_size, 2)
        yield f"in halves instead of interleaved pairs{scope}", (starts + to_pairs).ravel()
        to_halves = np.argsort(to_pairs)
        yield f"in interleaved pairs instead of halves{scope}", (starts + to_halves).ravel()


def solve_channel_order(actual: np.ndarray, expected: np.ndarray, axis: int) -> np.ndarray | None:
    """Return for each expected channel the index of the nearest actual one."""
    channel_count = actual.shape[axis]
    if not 1 < channel_count <= _MAX_SOLVED_CHANNELS:
        return None
    from scipy.spatial import KDTree  # here, as most faults do not need it

    rng = np.random.default_rng(0)
    directions = rng.standard_normal((actual.size // channel_count, _PROJECTION_COUNT), np.float32)
    actual_points, expected_points = (
        np.moveaxis(array, axis, 0).reshape(channel_count, -1) @ directions
        for array in (actual, expected)
    )
    if not (np.isfinite(actual_points).all() and np.isfinite(expected_points).all()):
        return None
    distances, sources = KDTree(actual_points).query(expected_points)
    # Equal channels, such as dead ones, stay where they are.
    is_unmoved = np.linalg.norm(actual_points - expected_points, axis=1) <= distances
    return np.where(is_unmoved, np.arange(channel_count), sources)


def describe_channel_order(sources: np.ndarray, axis: int) -> str:
    """Return a predicate for a tensor whose channel `sources[i]` should be channel i."""
    size = len(sources)
    indices = np.arange(size)
    moved = np.flatnonzero(sources != indices)
    if np.array_equal(sources, indices[::-1]):
        return f"has its channels in reverse order along axis {axis}"
    if len(moved) <= _MAX_SWAPPED_CHANNELS:
        return f"has channels {', '.join(map(str, moved))} swapped along axis {axis}"
    for block_count in range(2, _MAX_NAMED_BLOCKS + 1):
        if size % block_count:
            continue
        block_order = sources[:: size // block_count] // (size // block_count)
        if np.array_equal(sources, indices.reshape(block_count, -1)[block_order].ravel()):
            order_text = format_value(np.argsort(block_order))
            return f"has its {block_count} blocks along axis {axis} in the order {order_text}"
    for description, order in generate_pair_orders(size):
        if np.array_equal(sources, order):
            return f"has its channels along axis {axis} {description}"
    if np.array_equal(sources, np.roll(indices, -sources[0])):
        shift = sources[0] if sources[0] <= size // 2 else sources[0] - size
        return f"is shifted by {shift:+} along axis {axis}, and wraps around"
    return f"has {len(moved)} of {size} channels permuted along axis {axis}"
