"""Reduce a failing set of ops to one from which no op can be dropped, in few tests.

A binary search over prefixes finds the last op that the failure needs. The others are almost always
its neighbors, so they are searched by their distance from it.
"""

import bisect
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence

_MAX_SCANNED_ITEMS = 12
"""Up to this count most candidates are needed, so testing each beats a search for each."""

type FailureTest[T] = Callable[[list[T]], bool]
type NeighborFinder[T] = Callable[[T], Iterable[T]]


def reduce_items[T: Hashable](
    items: Sequence[T], is_failing: FailureTest[T], find_neighbors: NeighborFinder[T]
) -> list[T]:
    """Return a small failing subset of `items`, which are in execution order and fail together."""
    last_index = find_last_needed(items, is_failing)
    last_item = items[last_index]
    candidates = sort_by_distance(last_item, items[:last_index], find_neighbors)
    return reduce_around(last_item, candidates, is_failing)


def find_last_needed[T](items: Sequence[T], is_failing: FailureTest[T]) -> int:
    """Return the index at which the shortest failing prefix of the failing `items` ends."""
    return bisect.bisect_left(
        range(len(items) - 1), True, key=lambda index: is_failing(list(items[: index + 1]))
    )


def reduce_around[T](center: T, candidates: Sequence[T], is_failing: FailureTest[T]) -> list[T]:
    """Return a small failing subset of `center` and `candidates`, the nearest of which is first."""
    needed = [center]
    candidates = list(candidates)
    while candidates:
        count = _count_needed_candidates(needed, candidates, is_failing)
        if count == 0:
            break
        needed.append(candidates[count - 1])
        candidates = candidates[: count - 1]
        if len(candidates) <= _MAX_SCANNED_ITEMS:
            needed += _scan_candidates(needed, candidates, is_failing)
            break
    # The center may only have made the error of the others visible.
    if len(needed) > 2 and is_failing(needed[1:]):
        return needed[1:]
    return needed


def sort_by_distance[T: Hashable](
    center: T, items: Sequence[T], find_neighbors: NeighborFinder[T]
) -> list[T]:
    """Return `items` in breadth-first order from `center`, with the unconnected ones last."""
    unvisited = dict.fromkeys(reversed(items))
    unvisited.pop(center, None)
    sorted_items = []
    queue = deque([center])
    while queue:
        for neighbor in find_neighbors(queue.popleft()):
            if neighbor in unvisited:
                del unvisited[neighbor]
                sorted_items.append(neighbor)
                queue.append(neighbor)
    return sorted_items + list(unvisited)


def _count_needed_candidates[T](
    needed: list[T], candidates: list[T], is_failing: FailureTest[T]
) -> int:
    """Return the fewest leading `candidates` that fail with `needed`, by an exponential search."""

    def is_enough(count: int) -> bool:
        return is_failing(needed + candidates[:count])

    min_count = 0
    count = 0
    while count < len(candidates) and not is_enough(count):
        min_count = count + 1
        count = max(1, 2 * count)
    max_count = min(count, len(candidates))
    return bisect.bisect_left(range(max_count), True, lo=min_count, key=is_enough)


def _scan_candidates[T](
    needed: list[T], candidates: list[T], is_failing: FailureTest[T]
) -> list[T]:
    """Return the `candidates` that cannot be dropped, testing the farthest first."""
    for candidate in reversed(candidates):
        others = [other for other in candidates if other is not candidate]
        if is_failing(needed + others):
            candidates = others
    return candidates
