"""The data dependencies within a run of consecutive ops, for the search for known blocks."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from graphlab.model.traits import Category, OpTraits

_WEIGHTED_CATEGORIES = (Category.CONVOLUTION, Category.MATRIX_PRODUCT)


class Fork(NamedTuple):
    """The latest op on which all inputs of a join depend."""

    source: int
    branches: list[set[int]]
    """For each input of the join, the ops between `source` and that input."""

    @property
    def ops(self) -> set[int]:
        return set().union(*self.branches)


class Dataflow:
    """An op is identified by its index in `ops`. Each producer outside has a negative index.

    Args:
        ops: The model's indices of the ops, in execution order.
        traits: The traits of each of the model's ops.
        producer_indices: For each of the model's ops, the ops whose data it reads.
    """

    def __init__(
        self,
        ops: Sequence[int],
        traits: Sequence[OpTraits],
        producer_indices: Sequence[Sequence[int]],
    ) -> None:
        self.traits = [traits[op] for op in ops]
        self.functions = [op_traits.function for op_traits in self.traits]
        self.sources: list[list[int]] = []
        self.consumers: list[list[int]] = [[] for _ in ops]
        local_indices: dict[int, int] = {}
        for index, op in enumerate(ops):
            sources = [
                local_indices.setdefault(producer, -1 - len(local_indices))
                for producer in producer_indices[op]
            ]
            if traits[op].is_fan_out and sources:  # its consumers read its source
                local_indices[op] = sources[0]
                sources = []
            else:
                local_indices[op] = index
            self.sources.append(sources)
            for source in sources:
                if source >= 0:
                    self.consumers[source].append(index)

    def __len__(self) -> int:
        return len(self.traits)

    def is_weighted_layer(self, op: int) -> bool:
        """Whether `op` is a convolution or a matrix product that is not of two activations."""
        traits = self.traits[op]
        if traits.category not in _WEIGHTED_CATEGORIES:
            return False
        # A dynamically quantised layer also reads the zero point of its input from one op.
        return traits.category is Category.CONVOLUTION or self._count_operands(op) == 1

    def _count_operands(self, op: int) -> int:
        sources = self.sources[op]
        return len(set(sources)) if self.traits[op].is_quantized else len(sources)

    def collect_functions(self, ops: Iterable[int]) -> set[str]:
        return {self.functions[op] for op in ops}

    def collect_categories(self, ops: Iterable[int]) -> set[Category]:
        return {self.traits[op].category for op in ops}

    def find_fork(self, join: int, max_distance: int) -> Fork | None:
        """Search the `max_distance` ops before `join`, latest first."""
        sources = self.sources[join]
        branch_masks: dict[int, int] = {}
        for branch, source in enumerate(sources):
            branch_masks[source] = branch_masks.get(source, 0) | 1 << branch
        full_mask = (1 << len(sources)) - 1
        pending_ops = sorted(branch_masks, reverse=True)
        branches: list[set[int]] = [set() for _ in sources]
        while pending_ops:
            op = heapq.heappop_max(pending_ops)
            mask = branch_masks[op]
            if mask == full_mask:
                return Fork(op, branches)
            if op < 0 or join - op > max_distance:
                continue
            for branch, branch_ops in enumerate(branches):
                if mask >> branch & 1:
                    branch_ops.add(op)
            for source in self.sources[op]:
                if source not in branch_masks:
                    heapq.heappush_max(pending_ops, source)
                branch_masks[source] = branch_masks.get(source, 0) | mask
        return None

    def slice_backward(
        self, op: int, is_boundary: Callable[[int], bool], max_distance: int
    ) -> set[int]:
        """The ops that feed `op`, as far back as and including those that are boundaries."""
        min_op = max(0, op - max_distance)
        ancestors: set[int] = set()
        pending_ops = list(self.sources[op])
        while pending_ops:
            ancestor = pending_ops.pop()
            if ancestor < min_op or ancestor in ancestors:
                continue
            ancestors.add(ancestor)
            if not is_boundary(ancestor):
                pending_ops += self.sources[ancestor]
        return ancestors
