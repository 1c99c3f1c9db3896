"""Arrange ops into nested groups that are each small enough to read.

Groups come from module paths where there are any, and otherwise from the graph's structure. Every
step here wraps neighbours in execution order, so groups never form a cycle.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass

import numpy as np

from graphlab.model.traits import OpTraits
from graphlab.ui.block_patterns import find_blocks
from graphlab.ui.composite_ops import Block
from graphlab.ui.dataflow import Dataflow
from graphlab.ui.groups import (
    LAYER_CATEGORIES,
    Group,
    GroupMember,
    create_block_group,
    format_repeat_label,
    get_member_ops,
)
from graphlab.ui.part_order import find_part_edges, sort_parts

MAX_CHILDREN = 24
"""More boxes than this are not legible in one view."""
_PREFERRED_MAX_CHILDREN = MAX_CHILDREN // 2
_MAX_DEPTH = 32
"""Bounds the recursion on a module path of any length."""
_MAX_REPEAT_PERIOD = 8
_MIN_REPEAT_COUNT = 3
"""Two repetitions count only in a level that has too many children."""
_MAX_SKIP_LENGTH = 96
"""A longer edge, as in a feature pyramid, is not the skip connection of one block."""
_MAX_BLOCK_FRACTION = 0.7
"""A split must divide its level. If one block is larger, shorter skips are ignored too."""
_MIN_STAGE_COUNT = 3
_CHILDREN_PER_EQUAL_PART = 8
_MAX_EQUAL_PARTS = 10
_MAX_FLAT_PATTERN_OPS = 8
"""A level of this many boxes is not searched for known blocks."""
_MIN_SEARCHED_RUN_LENGTH = 4
"""Between two modules, fewer ops are clearer without a group."""


@dataclass
class Grouper:
    """Each field is indexed by op."""

    op_types: Sequence[str]
    traits: Sequence[OpTraits]
    scopes: Sequence[tuple[str, ...]]
    producer_indices: Sequence[Sequence[int]]
    """The ops whose data each op reads. Each graph input has a negative index of its own."""
    resampling_ops: Set[int]
    """The ops that change the resolution. This field is not indexed by op."""

    def group_ops(self, ops: list[int], depth: int = 0) -> list[GroupMember]:
        """Group `ops`, whose scopes agree in their first `depth` components."""
        children: list[GroupMember] = []
        for part in sort_parts(self._partition_by_scope(ops, depth), self.producer_indices):
            if len(part) == 1:
                children += part
                continue
            # A part that a cycle has joined may start with an op that has no scope.
            path = max(map(self.scopes.__getitem__, part), key=len)
            if len(path) <= depth:
                children += part
            else:
                label = _format_scope_label(path, depth)
                children.append(_create_scope_group(label, self.group_ops(part, depth + 1)))
        if len(children) > _PREFERRED_MAX_CHILDREN or depth == 0:
            children = self._wrap_patterns(children, is_named=depth > 0)
        return self._limit_child_count(children)

    # Scopes

    def _partition_by_scope(self, ops: list[int], depth: int) -> list[list[int]]:
        """An op whose scope ends before `depth` is a part of its own."""
        if depth >= _MAX_DEPTH:
            return [[op] for op in ops]
        parts: defaultdict[Hashable, list[int]] = defaultdict(list)
        for op in ops:
            path = self.scopes[op]
            parts[path[: depth + 1] if depth < len(path) else op].append(op)
        return list(parts.values())

    # Known blocks

    def _wrap_patterns(self, children: list[GroupMember], is_named: bool) -> list[GroupMember]:
        """Wrap the known blocks in each run of ops. If `is_named`, none may hold all ops."""
        if len(children) <= _MAX_FLAT_PATTERN_OPS:
            return children
        wrapped_children: list[GroupMember] = []
        for is_op_run, members in itertools.groupby(children, lambda child: isinstance(child, int)):
            run = list(members)
            if is_op_run and len(run) >= _MIN_SEARCHED_RUN_LENGTH:
                max_length = len(children) - 1 if is_named else len(children)
                ops = Group("", run).get_op_indices()
                blocks = find_blocks(Dataflow(ops, self.traits, self.producer_indices))
                blocks = [block for block in blocks if block.op_count <= max_length]
                blocks.sort(key=lambda block: -block.op_count)
                run = self._wrap_largest_blocks(ops, range(len(ops)), blocks)
            wrapped_children += run
        return wrapped_children

    def _wrap_largest_blocks(
        self, ops: list[int], indices: range, blocks: list[Block]
    ) -> list[GroupMember]:
        """Group the `ops` at `indices`. The `blocks` lie within them, and the largest is first."""
        owners: dict[int, Block] = {}
        inner_blocks: defaultdict[Block, list[Block]] = defaultdict(list)
        for block in blocks:
            # If a block overlaps a larger one, one of its ends lies within that one.
            first_owner = owners.get(block.start)
            last_owner = owners.get(block.stop - 1)
            if first_owner is None and last_owner is None:
                owners.update(dict.fromkeys(range(block.start, block.stop), block))
            elif first_owner is not None and first_owner is last_owner:
                inner_blocks[first_owner].append(block)

        members: list[GroupMember] = []
        for index in indices:
            owner = owners.get(index)
            if owner is None:
                members.append(ops[index])
            elif index == owner.start:
                members.append(self._create_pattern_group(ops, owner, inner_blocks[owner]))
        return members

    def _create_pattern_group(
        self, ops: list[int], block: Block, inner_blocks: list[Block]
    ) -> Group:
        inner_blocks = [inner for inner in inner_blocks if inner.op_count < block.op_count]
        if block.op_count <= _MAX_FLAT_PATTERN_OPS:
            inner_blocks = []
        children = self._wrap_largest_blocks(ops, range(block.start, block.stop), inner_blocks)
        return Group(block.label, self._limit_child_count(children), "pattern")

    # Blocks

    def _limit_child_count(self, children: list[GroupMember]) -> list[GroupMember]:
        """Add groups until there are at most `MAX_CHILDREN`, in order of preference."""
        if len(children) < _MIN_REPEAT_COUNT:
            return children
        if len(children) > _PREFERRED_MAX_CHILDREN and not _has_module(children):
            if stages := self._split_by_resolution(children):
                return [self._create_numbered_stage(*stage) for stage in enumerate(stages, 1)]
        children = self._fold_repeats(children)
        if len(children) > MAX_CHILDREN and _has_group(children):
            children = self._wrap_ops_between_groups(children)
        if len(children) <= MAX_CHILDREN:
            return children
        blocks = [self._create_block(run) for run in self._split_into_blocks(children)]
        return self._split_into_stages(self._fold_repeats(blocks), _PREFERRED_MAX_CHILDREN)

    def _wrap_ops_between_groups(self, children: list[GroupMember]) -> list[GroupMember]:
        """This keeps the named modules visible. It is skipped if too many boxes would remain."""
        # Consecutive ops share the key None, and each group is its own key.
        grouped = itertools.groupby(
            children, lambda child: None if isinstance(child, int) else child
        )
        runs = [list(run) for _, run in grouped]
        if len(runs) > _PREFERRED_MAX_CHILDREN:
            return children
        return [self._create_block(run) for run in runs]

    def _split_into_blocks(self, children: list[GroupMember]) -> list[list[GroupMember]]:
        max_run_length = min(len(children) // 2, MAX_CHILDREN)
        runs: list[list[GroupMember]] = []
        for start, stop in itertools.pairwise(self._find_block_boundaries(children)):
            run = children[start:stop]
            if runs and len(runs[-1]) < max_run_length and self._is_continuation(runs[-1], run):
                runs[-1] += run
            else:
                runs.append(run)
        return runs

    def _is_continuation(self, previous_run: list[GroupMember], run: list[GroupMember]) -> bool:
        """Whether `run` is one op, such as a bias or an activation, that follows another op."""
        if len(run) > 1 or isinstance(run[0], Group) or isinstance(previous_run[-1], Group):
            return False
        return self.traits[run[0]].category not in LAYER_CATEGORIES

    def _find_block_boundaries(self, children: list[GroupMember]) -> list[int]:
        """The indices at which no skip connection is open, including 0 and the child count."""
        edges = find_part_edges(list(map(get_member_ops, children)), self.producer_indices)
        child_count = len(children)
        max_skip_length = min(child_count // 2, _MAX_SKIP_LENGTH)
        while True:
            open_skip_deltas = np.zeros(child_count + 1, int)
            for source, target in edges:
                if 1 < target - source <= max_skip_length:
                    open_skip_deltas[source + 1] += 1
                    open_skip_deltas[target] -= 1
            open_skip_counts = np.cumsum(open_skip_deltas)[: child_count - 1]
            block_starts = np.flatnonzero(open_skip_counts == 0) + 1
            boundaries = [0, *block_starts.tolist(), child_count]
            if max(np.diff(boundaries)) <= _MAX_BLOCK_FRACTION * child_count:
                return boundaries
            max_skip_length //= 2

    def _create_block(self, children: list[GroupMember]) -> GroupMember:
        if len(children) == 1:
            return children[0]
        group = create_block_group(children, self.traits)
        if len(children) > MAX_CHILDREN:
            group.children = self._limit_child_count(children)
        return group

    # Repeats

    def _fold_repeats(self, children: list[GroupMember]) -> list[GroupMember]:
        """Wrap each run of a repeated child, or of a few children that repeat together."""
        if len(children) < _MIN_REPEAT_COUNT or not _has_group(children):
            return children
        signatures = [self._compute_signature(child) for child in children]
        folded_children = []
        start = 0
        while start < len(children):
            repeat_count, period = _find_longest_repeat(children, signatures, start)
            stop = start + repeat_count * period
            if repeat_count == 1:
                folded_children.append(children[start])
            else:
                folded_children.append(self._create_repeat_group(children[start:stop], period))
            start = stop
        return folded_children

    def _compute_signature(self, member: GroupMember) -> Hashable:
        """A key that is equal for the repetitions of one structure."""
        if isinstance(member, int):
            return self.op_types[member]
        if member.category == "scope":
            return "scope", member.label.rstrip("0123456789")
        return member.label, hash(tuple(self.op_types[op] for op in member.get_op_indices()))

    def _create_repeat_group(self, children: list[GroupMember], period: int) -> Group:
        batches = itertools.batched(children, period, strict=True)
        units = [self._create_block(list(batch)) for batch in batches]
        first_unit = units[0]
        assert isinstance(first_unit, Group)
        label = format_repeat_label(first_unit, len(units))
        return Group(label, self._split_into_stages(units), "repeat")

    # Stages

    def _split_into_stages(
        self, children: list[GroupMember], max_child_count: int = MAX_CHILDREN
    ) -> list[GroupMember]:
        """Wrap the children of each resolution, or as a last resort equal numbers of them."""
        if len(children) <= max_child_count:
            return children
        stages = self._split_by_resolution(children)
        if not stages:
            if len(children) <= MAX_CHILDREN:
                return children
            stages = _split_evenly(children)
        return [self._create_stage(stage) for stage in stages]

    def _split_by_resolution(self, children: list[GroupMember]) -> list[list[GroupMember]]:
        """Returns no stages if there would be too few or too many."""
        if not self.resampling_ops:
            return []
        stages: list[list[GroupMember]] = []
        for child in children:
            if not stages or not self.resampling_ops.isdisjoint(get_member_ops(child)):
                stages.append([])
            stages[-1].append(child)
            if len(stages) > _PREFERRED_MAX_CHILDREN:
                return []
        return stages if len(stages) >= _MIN_STAGE_COUNT else []

    def _create_numbered_stage(self, number: int, children: list[GroupMember]) -> GroupMember:
        if len(children) == 1:
            return children[0]
        label = f"stage {number}: {create_block_group(children, self.traits).label}"
        return Group(label, self._limit_child_count(children), "block")

    def _create_stage(self, children: list[GroupMember]) -> GroupMember:
        if len(children) == 1:
            return children[0]
        match children[0], children[-1]:
            case Group(category="scope") as first_module, Group(category="scope") as last_module:
                label = f"{first_module.label} … {last_module.label}"
            case _:
                label = create_block_group(children, self.traits).label
        return Group(label, self._split_into_stages(children), "block")


def _has_group(members: list[GroupMember]) -> bool:
    return any(isinstance(member, Group) for member in members)


def _has_module(members: list[GroupMember]) -> bool:
    return any(isinstance(member, Group) and member.category == "scope" for member in members)


def _format_scope_label(path: Sequence[str], depth: int) -> str:
    """An element of a module list is labelled 'layer.0', and not '0'."""
    if depth > 0 and path[depth].isdigit():
        return f"{path[depth - 1]}.{path[depth]}"
    return path[depth]


def _create_scope_group(label: str, children: list[GroupMember]) -> Group:
    """A module that holds nothing but one group is merged with that group."""
    first_child = children[0]
    if len(children) > 1 or not isinstance(first_child, Group):
        return Group(label, children)
    if first_child.category == "scope":
        return Group(label, first_child.children)
    return Group(f"{label}/{first_child.label}", first_child.children, first_child.category)


def _find_longest_repeat(
    children: list[GroupMember], signatures: list[Hashable], start: int
) -> tuple[int, int]:
    """The count and the period of the repeat at `start` that covers most children, or (1, 1).

    Of equally long repeats, the one with the shortest period wins.
    """
    max_child_count = _PREFERRED_MAX_CHILDREN if _has_module([children[start]]) else MAX_CHILDREN
    min_count = 2 if len(children) > max_child_count else _MIN_REPEAT_COUNT
    max_period = min(_MAX_REPEAT_PERIOD, (len(children) - start) // 2)
    best_count = 1
    best_period = 1
    for period in range(1, max_period + 1):
        if signatures[start + period] != signatures[start]:
            continue
        if not _has_group(children[start : start + period]):
            continue
        count = _count_repetitions(signatures, start, period)
        if count >= min_count and count * period > best_count * best_period:
            best_count = count
            best_period = period
    return best_count, best_period


def _count_repetitions(signatures: list[Hashable], start: int, period: int) -> int:
    unit = signatures[start : start + period]
    stop = start + period
    while signatures[stop : stop + period] == unit:
        stop += period
    return (stop - start) // period


def _split_evenly(children: list[GroupMember]) -> list[list[GroupMember]]:
    part_count = min(_MAX_EQUAL_PARTS, math.ceil(len(children) / _CHILDREN_PER_EQUAL_PART))
    boundaries = [len(children) * index // part_count for index in range(part_count + 1)]
    return [children[start:stop] for start, stop in itertools.pairwise(boundaries)]
