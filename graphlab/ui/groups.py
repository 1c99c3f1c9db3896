"""Groups of ops, and the labels that summarise their contents."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from graphlab.model.traits import Category, OpTraits
from graphlab.ui import block_patterns
from graphlab.ui.block_patterns import TERM_SEPARATOR, format_function_name

LAYER_CATEGORIES = frozenset(
    {Category.CONVOLUTION, Category.MATRIX_PRODUCT, Category.RECURRENT, Category.POOLING}
)
"""Such an op starts a block. Any other, such as a bias or an activation, continues one."""

_MAX_NAMES_IN_LABEL = 2
_NAME_SEPARATOR = ", "
_TRANSFORMER_LAYER = "transformer layer"
_TRANSFORMER_HALVES = [block_patterns.RESIDUAL_ATTENTION, block_patterns.RESIDUAL_FEED_FORWARD]
_PLURALS = {
    block_patterns.RESIDUAL_BLOCK: "residual blocks",
    block_patterns.PARALLEL_BRANCHES: "branched blocks",
    _TRANSFORMER_LAYER: "transformer layers",
}
_DISTINCTIVE_CATEGORIES = LAYER_CATEGORIES | {Category.ATTENTION, Category.NORMALIZATION}
_DISTINCTIVE_FUNCTIONS = frozenset(
    {"softmax", "log_softmax", "resize", "concat"}
    | {"erf", "gelu", "sigmoid", "hard_sigmoid", "log_sigmoid"}
)


@dataclass(eq=False)
class Group:
    label: str
    children: list[GroupMember]
    category: Literal["scope", "pattern", "block", "repeat"] = "scope"
    """A scope is a module of the source code. A pattern is a known block, such as attention."""

    def get_op_indices(self) -> list[int]:
        ops: list[int] = []
        for child in self.children:
            if isinstance(child, int):
                ops.append(child)
            else:
                ops += child.get_op_indices()
        return ops


type GroupMember = Group | int
"""A group, or the index of an op."""


def get_member_ops(member: GroupMember) -> list[int]:
    return [member] if isinstance(member, int) else member.get_op_indices()


def create_block_group(children: list[GroupMember], traits: Sequence[OpTraits]) -> Group:
    """A group with a label such as '3 residual blocks, Conv', from its largest parts."""
    if [child.label for child in children if isinstance(child, Group)] == _TRANSFORMER_HALVES:
        return Group(_TRANSFORMER_LAYER, children, "pattern")
    parts = _list_named_parts(children, traits)
    if not parts:
        ops = Group("", children).get_op_indices()
        parts = [(format_function_name(traits[op].function), 1) for op in ops]
    part_counts = Counter(name for name, _ in parts)
    op_counts: Counter[str] = Counter()
    for name, op_count in parts:
        op_counts[name] += op_count
    largest_names = dict(op_counts.most_common(_MAX_NAMES_IN_LABEL))
    labels = [
        f"{count} {_PLURALS.get(name, name)}" if count > 1 else name
        for name, count in part_counts.items()
        if name in largest_names
    ]
    return Group(_NAME_SEPARATOR.join(labels), children, "block")


def format_repeat_label(unit: Group, count: int) -> str:
    name = strip_index(unit.label) if unit.category == "scope" else unit.label
    if name[:1].isdigit() or _NAME_SEPARATOR in name or TERM_SEPARATOR in name:
        name = f"({name})"
    return f"{name} ×{count}"


def strip_index(label: str) -> str:
    return re.sub(r"[._ ]?\d+$", "", label) or "block"


def _list_named_parts(
    members: list[GroupMember], traits: Sequence[OpTraits]
) -> list[tuple[str, int]]:
    """The name and the op count of each module, known block and distinctive op in `members`."""
    parts = []
    for member in members:
        if isinstance(member, int):
            if _is_distinctive(traits[member]):
                parts.append((format_function_name(traits[member].function), 1))
        elif member.category == "scope":
            parts.append((strip_index(member.label), len(member.get_op_indices())))
        elif member.category == "pattern":
            layer_name, _, _ = member.label.partition(TERM_SEPARATOR)
            parts.append((layer_name, len(member.get_op_indices())))
        else:
            parts += _list_named_parts(member.children, traits)
    return parts


def _is_distinctive(traits: OpTraits) -> bool:
    """Whether an op says what its block does, as a reshape or an addition does not."""
    return traits.category in _DISTINCTIVE_CATEGORIES or traits.function in _DISTINCTIVE_FUNCTIONS
