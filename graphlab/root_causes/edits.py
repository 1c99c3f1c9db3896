"""An edit of one op, which is first a trial and then a fix, and the hypothesis that it tests."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from graphlab.comparison.causes import CauseKind
from graphlab.rewriting.op_catalog import OpCatalog
from graphlab.root_causes.expressions import Expression, OpOutput, walk_expression
from graphlab.root_causes.statements import Statement


@dataclass(frozen=True)
class OpEdit:
    op_name: str
    attributes: Mapping[str, Any] = field(default_factory=dict)
    inputs: Mapping[int, Expression | None] = field(default_factory=dict)
    """The inputs to replace, by index. None omits an optional one."""
    op_type: str | None = None
    result: Expression | None = None
    """What replaces output `output_index` of the op."""
    output_index: int = 0

    @property
    def expressions(self) -> list[Expression]:
        """All expressions of this edit, with their operands."""
        expressions = []
        for expression in filter(None, [*self.inputs.values(), self.result]):
            expressions += walk_expression(expression)
        return expressions

    def needs_op(self, node: ir.Node) -> bool:
        """Whether the op `node` still runs after this edit."""
        if self.result is None or len(node.outputs) > 1:
            return True
        return any(isinstance(item, OpOutput) for item in walk_expression(self.result))

    def create_op(
        self, catalog: OpCatalog, node: ir.Node, inputs: Sequence[ir.Value | None]
    ) -> ir.Node:
        """Return the edited copy of `node`, which reads `inputs`. Raises MatchFailure."""
        context = catalog.context
        if self.op_type is not None:
            catalog.create_alternative(node, self.op_type, inputs)
        else:
            attributes = {
                name: context.convert_attribute(node, name, value)
                for name, value in self.attributes.items()
            }
            context.like(node, *inputs, **attributes)
        return context.pending_nodes[-1]


@dataclass(frozen=True)
class Hypothesis:
    """Edits after which one side computes the other's tensor, and what they mean."""

    edits: Sequence[OpEdit]
    statement: Statement
    remedy: Statement
    """An imperative, such as "set epsilon to 1e-05"."""
    kind: CauseKind = CauseKind.LOGIC
    free_parameter_count: int = 0
    """How many numbers were fitted to the very tensor that tests them."""
    faulty_nodes: Sequence[ir.Node] = ()
    """By default, the edited ops."""
    fix_edits: Sequence[OpEdit] | None = None
    """The edits that the fix makes, if they are not `edits`. Empty if there is no fix."""

    def list_fix_edits(self) -> Sequence[OpEdit]:
        return self.edits if self.fix_edits is None else self.fix_edits


def merge_edits(edits: Iterable[OpEdit]) -> list[OpEdit]:
    """Return one edit for each op."""
    merged_edits: dict[str, OpEdit] = {}
    for edit in edits:
        if previous := merged_edits.get(edit.op_name):
            edit = dataclasses.replace(
                edit if edit.result else previous,
                attributes={**previous.attributes, **edit.attributes},
                inputs={**previous.inputs, **edit.inputs},
            )
        merged_edits[edit.op_name] = edit
    return list(merged_edits.values())
