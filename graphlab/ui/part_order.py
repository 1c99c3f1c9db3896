"""Order sets of ops so that no dependency between them points backwards.

networkx has these algorithms, but importing it would double the time to the first paint.
"""

import heapq
import itertools
from collections.abc import Iterable, Sequence

type Edge = tuple[int, int]


def find_part_edges(
    parts: Sequence[list[int]], producer_indices: Sequence[Sequence[int]]
) -> set[Edge]:
    """The data dependencies between `parts`, as pairs of their indices."""
    part_indices = _index_parts_by_op(parts)
    edges = set()
    for op, target in part_indices.items():
        for producer in producer_indices[op]:
            source = part_indices.get(producer)
            if source is not None and source != target:
                edges.add((source, target))
    return edges


def sort_parts(
    parts: list[list[int]], producer_indices: Sequence[Sequence[int]]
) -> list[list[int]]:
    """Sort `parts` topologically, and resolve the cycles between them."""
    if all(part[-1] < next_part[0] for part, next_part in itertools.pairwise(parts)):
        return parts
    edges = find_part_edges(parts, producer_indices)
    if all(source < target for source, target in edges):
        return parts
    components = _find_strong_components(len(parts), edges)
    members: dict[int, list[list[int]]] = {}
    for component, part in zip(components, parts, strict=True):
        members.setdefault(component, []).append(part)
    component_edges = {(components[source], components[target]) for source, target in edges}
    sorted_parts: list[list[int]] = []
    for component in _sort_topologically(members, component_edges):
        sorted_parts += _resolve_cycle(members[component])
    return sorted_parts


def _find_strong_components(node_count: int, edges: set[Edge]) -> list[int]:
    """Kosaraju's algorithm. Returns, for each node, the lowest node of its component."""
    successors: list[list[int]] = [[] for _ in range(node_count)]
    predecessors: list[list[int]] = [[] for _ in range(node_count)]
    for source, target in edges:
        successors[source].append(target)
        predecessors[target].append(source)
    visited_nodes: set[int] = set()
    finished_nodes: list[int] = []
    for node in range(node_count):
        finished_nodes += _list_in_postorder(node, successors, visited_nodes)
    components = [0] * node_count
    visited_nodes.clear()
    for node in reversed(finished_nodes):
        members = _list_in_postorder(node, predecessors, visited_nodes)
        lowest_member = min(members, default=node)
        for member in members:
            components[member] = lowest_member
    return components


def _list_in_postorder(
    start: int, neighbours: list[list[int]], visited_nodes: set[int]
) -> list[int]:
    """Search depth first from `start` without recursion, and add to `visited_nodes`."""
    if start in visited_nodes:
        return []
    visited_nodes.add(start)
    finished_nodes = []
    stack = [(start, iter(neighbours[start]))]
    while stack:
        node, remaining_neighbours = stack[-1]
        neighbour = next(remaining_neighbours, None)
        if neighbour is None:
            finished_nodes.append(node)
            stack.pop()
        elif neighbour not in visited_nodes:
            visited_nodes.add(neighbour)
            stack.append((neighbour, iter(neighbours[neighbour])))
    return finished_nodes


def _sort_topologically(nodes: Iterable[int], edges: set[Edge]) -> list[int]:
    """Kahn's algorithm, which takes the lowest node that is ready. It ignores self-loops."""
    in_degrees = dict.fromkeys(nodes, 0)
    successors: dict[int, list[int]] = {node: [] for node in in_degrees}
    for source, target in edges:
        if source != target:
            successors[source].append(target)
            in_degrees[target] += 1
    ready_nodes = sorted(node for node, degree in in_degrees.items() if degree == 0)
    sorted_nodes = []
    while ready_nodes:
        node = heapq.heappop(ready_nodes)
        sorted_nodes.append(node)
        for successor in successors[node]:
            in_degrees[successor] -= 1
            if in_degrees[successor] == 0:
                heapq.heappush(ready_nodes, successor)
    return sorted_nodes


def _resolve_cycle(parts: list[list[int]]) -> list[list[int]]:
    """Turn the parts of one strongly connected component into parts that form no cycle."""
    part_indices = _index_parts_by_op(parts)
    ops = sorted(part_indices)
    module_count = sum(len(part) > 1 for part in parts)
    if module_count == 1:  # the other ops lost their scope, amid those of this module
        return [ops]
    # A module that is entered twice is split into its consecutive runs.
    return [list(run) for _, run in itertools.groupby(ops, part_indices.get)]


def _index_parts_by_op(parts: Sequence[list[int]]) -> dict[int, int]:
    part_indices = {}
    for index, part in enumerate(parts):
        for op in part:
            part_indices[op] = index
    return part_indices
