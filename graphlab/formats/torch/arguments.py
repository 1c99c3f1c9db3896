"""Rebuild the arguments of a PyTorch call from the data of its node's inputs."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from graphlab.formats.torch.calls import InputReference, PackedWeights, has_leaf, map_leaves
from graphlab.formats.torch.quantized import WeightPacker

type ArgumentBuilder = Callable[[Sequence[Any]], Any]
"""Maps the data of a node's inputs to one argument."""


def create_argument_builder(tree: Any, resolve_leaf: Callable[[Any], Any]) -> ArgumentBuilder:
    """The builder for `tree`. `resolve_leaf` is called once for each leaf, and not in each run."""
    if isinstance(tree, InputReference):
        return operator.itemgetter(tree.index)
    resolved_tree = map_leaves(resolve_leaf, tree)
    if not has_leaf(tree, InputReference):
        return lambda inputs: resolved_tree

    def substitute_inputs(inputs: Sequence[Any]) -> Any:
        def substitute_leaf(leaf: Any) -> Any:
            return inputs[leaf.index] if isinstance(leaf, InputReference) else leaf

        return map_leaves(substitute_leaf, resolved_tree)

    if not _has_packed_weights(tree):
        return substitute_inputs
    packer = WeightPacker()
    return lambda inputs: packer.pack_argument(substitute_inputs(inputs))


def _has_packed_weights(tree: list[Any]) -> bool:
    """Whether `tree` is packed weights, or a list of them as a recurrent layer takes."""
    return any(isinstance(item, PackedWeights) for item in (tree, *tree))
