"""A graph as the front end draws it. widgets/src/protocol.ts declares the same fields.

Saved notebooks store these fields, so a change to them needs a new version of the snapshot.
"""

from dataclasses import dataclass, field
from enum import IntEnum

from graphlab.model.traits import Category

NO_PARENT = -1


class ItemType(IntEnum):
    OP = 0
    INPUT = 1
    OUTPUT = 2
    FOLDED = 3
    """A constant op or half of a quantise-dequantise pair, which is drawn inside its parent op."""
    GROUP = 4
    REPEAT_GROUP = 5
    """A group of structurally identical blocks."""
    SHAPE_GROUP = 6
    """The shape arithmetic that one op consumes."""


@dataclass(kw_only=True)
class ViewLabels:
    """The text of a `GraphView` that depends on shape inference."""

    caption: list[str] = field(default_factory=list)
    """The second line of each item's box."""
    tensor_shape: list[str] = field(default_factory=list)
    """For each tensor, text such as 'N×64×H/2'."""
    tensor_quantization: dict[int, str] = field(default_factory=dict)
    """For each quantised tensor on an edge, its integer type, scale and zero point."""
    dim_definitions: dict[str, str] = field(default_factory=dict)
    """For each short name in `tensor_shape`, the name or the expression that it abbreviates."""


@dataclass
class GraphView(ViewLabels):
    """Parallel arrays. An item is an op, an input, an output or a group, identified by its index.

    The ops come first, in execution order, and the root group is last.
    """

    title: str
    op_count: int

    # Indexed by op.
    category: list[Category] = field(default_factory=list)

    # Indexed by item.
    item_type: list[ItemType] = field(default_factory=list)
    name: list[str] = field(default_factory=list)
    label: list[str] = field(default_factory=list)
    parent: list[int] = field(default_factory=list)

    # Indexed by edge.
    source: list[int] = field(default_factory=list)
    target: list[int] = field(default_factory=list)
    tensor: list[int] = field(default_factory=list)

    # Indexed by tensor. Each op's outputs are consecutive, and the weights are last.
    tensor_name: list[str] = field(default_factory=list)
    tensor_item: list[int] = field(default_factory=list)
    """The op or the input that produces the tensor. For a weight, the first op that reads it."""
    weight_count: int = 0

    subgraphs: dict[int, list[int]] = field(default_factory=dict)
    """For a control-flow op or a function call, the indices of its subgraphs' views."""

    @property
    def root(self) -> int:
        return len(self.item_type) - 1

    def is_hidden(self, op: int) -> bool:
        """Whether `op` has no box of its own until its parent is expanded."""
        if self.item_type[op] == ItemType.FOLDED:
            return True
        return self.item_type[self.parent[op]] == ItemType.SHAPE_GROUP

    def offset_position(self, position: int, step_count: int) -> int:
        """The stepper position `step_count` steps from `position`, not counting hidden ops."""
        direction = 1 if step_count > 0 else -1
        for _ in range(abs(step_count)):
            position += direction
            while 0 < position < self.op_count and self.is_hidden(position - 1):
                position += direction
        return position

    def add_item(self, item_type: ItemType, name: str, label: str) -> int:
        """Append an item without a parent, and return its index."""
        self.item_type.append(item_type)
        self.name.append(name)
        self.label.append(label)
        self.parent.append(NO_PARENT)
        return len(self.item_type) - 1
