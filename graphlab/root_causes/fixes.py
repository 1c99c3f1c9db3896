"""Turn the edits that a search has confirmed into a pass."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphlab.execution.flat_graph import get_origin
from graphlab.model import Model
from graphlab.model.graph import (
    create_weight,
    depends_on_op,
    get_stored_tensor,
    has_single_consumer,
)
from graphlab.rewriting.context import Context
from graphlab.rewriting.driver import RewriteDriver
from graphlab.rewriting.op_catalog import OpCatalog
from graphlab.rewriting.pass_types import (
    ANY_FORMAT,
    FunctionalPass,
    MatchFailure,
    Rule,
    RuleResult,
    Step,
    require,
)
from graphlab.rewriting.replacement import detach_nodes
from graphlab.root_causes.edits import OpEdit, merge_edits
from graphlab.root_causes.expressions import (
    Call,
    Constant,
    Expression,
    NamedTensor,
    OpInput,
    ReferenceOps,
)
from graphlab.root_causes.grafting import can_insert_model, insert_model
from graphlab.root_causes.primitives import DEFINITIONS
from graphlab.root_causes.sides import GraphFacts
from graphlab.root_causes.trials import create_placeholder

_PASS_NAME = "fix_fault"


@dataclass(frozen=True, repr=False, kw_only=True)
class Fix(FunctionalPass):
    """The pass that corrects one fault. It fits only the model in which that was found."""

    cause: str
    edits: Sequence[OpEdit]

    @property
    def tensor_names(self) -> list[str]:
        """The tensors that it makes ops read."""
        return _list_tensor_names(self.edits)

    def keep_tensors(self, names: Sequence[str]) -> Fix:
        """Return a copy that does not remove the tensors `names`, which later fixes need."""
        function = functools.partial(_apply_edits, self.edits, kept_names=names)
        return dataclasses.replace(self, function=function)

    @property
    def name(self) -> str:
        return _PASS_NAME

    @property
    def explanation(self) -> str:
        return f"Corrects this fault: {self.cause}."

    @property
    def source(self) -> str:
        return ""


def create_fix(facts: GraphFacts, edits: Sequence[OpEdit], cause: str) -> Fix | None:
    """Return the pass for `edits` of the graph that was matched, or None if there can be none."""
    edits = merge_edits(edits)
    if not edits or not facts.catalog.context.is_editable:
        return None
    edits_by_op = {}
    for edit in edits:
        origin = get_origin(facts.model, edit.op_name)
        # In a body, a tensor's name is that of one iteration, and a function has many callers.
        refers_to_names = bool(_list_tensor_names([edit]))
        if origin.is_auxiliary or origin.frame_path.name_prefix:
            return None
        if (refers_to_names and origin.frame_path.iteration) or not _is_expressible(facts, edit):
            return None
        edits_by_op[origin.op_name] = dataclasses.replace(edit, op_name=origin.op_name)
    edits = list(edits_by_op.values())
    function = functools.partial(_apply_edits, edits)
    return Fix(function, cause=cause, edits=edits, changes_results=True, format=ANY_FORMAT)


def _is_expressible(facts: GraphFacts, edit: OpEdit) -> bool:
    """Whether the dialect has the ops that `edit` needs. They are created outside the graph."""
    if isinstance(edit.result, ReferenceOps):  # converting those would take seconds
        return can_insert_model(edit.result.model, facts.model.format)
    node = facts.model.get_node(edit.op_name)
    inputs = [None if value is None else create_placeholder(value) for value in node.inputs]
    try:
        _create_replacement(edit, facts.catalog, node, inputs, lambda name: ir.Value(name=name))
    except MatchFailure:
        return False
    finally:
        facts.catalog.context.pending_nodes.clear()
    return True


def _list_tensor_names(edits: Sequence[OpEdit]) -> list[str]:
    expressions = (item for edit in edits for item in edit.expressions)
    return [item.name for item in expressions if isinstance(item, NamedTensor)]


def _apply_edits(
    edits: Sequence[OpEdit], model: Model, kept_names: Sequence[str] = ()
) -> tuple[Model, list[Step]]:
    driver = RewriteDriver(model)
    names = _list_tensor_names(edits) + [name for name in kept_names if name in model.values]
    # The driver removes each op that becomes unused, but a later edit may still need its output.
    holder = ir.Node("", "", list(map(driver.context.model.get_value, names)))

    def find_tensor(name: str) -> ir.Value:
        value = holder.inputs[names.index(name)]
        assert value is not None
        return value

    index_by_name = {name: index for index, name in enumerate(model.nodes)}
    steps: list[Step] = []
    for edit in sorted(edits, key=lambda edit: index_by_name.get(edit.op_name, 0)):
        steps += driver.apply_passes([_create_rule(edit, find_tensor)])
    detach_nodes([holder])
    driver.ir.graph.sort()  # an op may now read a tensor that was computed after it
    driver.context.redeclare_types()
    return model.replace_graph(driver.ir), [_merge_steps(steps)]


def _create_rule(edit: OpEdit, find_tensor: Callable[[str], ir.Value]) -> Rule:
    def fix_fault(node: ir.Node, context: Context) -> RuleResult:
        def find_earlier_tensor(name: str) -> ir.Value:
            value = find_tensor(name)
            require(not depends_on_op(value, node), f"{name!r} is computed from its output")
            return value

        catalog = context.create_catalog()
        return _create_replacement(edit, catalog, node, node.inputs, find_earlier_tensor)

    return Rule(fix_fault, target_op_name=edit.op_name, changes_results=True, format=ANY_FORMAT)


def _merge_steps(steps: Sequence[Step]) -> Step:
    removed = dict.fromkeys(name for step in steps for name in step.removed)
    added: dict[str, None] = {}
    for step in steps:
        added = {name: None for name in added if name not in step.removed}
        added |= dict.fromkeys(step.added)
    tensors = {name: new_name for step in steps for name, new_name in step.tensors.items()}
    return Step(_PASS_NAME, list(removed), list(added), tensors)


def _create_replacement(
    edit: OpEdit,
    catalog: OpCatalog,
    node: ir.Node,
    inputs: Sequence[ir.Value | None],
    find_tensor: Callable[[str], ir.Value],
) -> list[ir.Value | None]:
    """Create the ops that replace `node`, which reads `inputs`, and return their outputs."""
    outputs: list[ir.Value | None] = [None] * len(node.outputs)

    @functools.cache  # a formula may use one part twice
    def create_ops(expression: Expression) -> ir.Value:
        match expression:
            case Constant():
                return create_weight(None, np.array(expression.array, order="C"))
            case Call():
                return create_call(expression)
            case ReferenceOps():
                operands = list(map(create_ops, expression.operands))
                return insert_model(catalog, expression.model, operands)
            case NamedTensor():
                return find_tensor(expression.name)
            case OpInput():
                value = inputs[expression.index]
            case _:
                value = outputs[edit.output_index]
        if value is None:
            raise MatchFailure("it lacks an input that it had in the diff")
        return value

    def create_call(call: Call) -> ir.Value:
        operands = list(map(create_ops, call.operands))
        try:
            return catalog.create_function(call.function, operands, call.dtype, call.settings)
        except MatchFailure:
            if call.function not in DEFINITIONS:
                raise
        return create_ops(DEFINITIONS[call.function](*call.operands))

    if edit.needs_op(node):
        new_inputs = list(inputs)
        for index, expression in edit.inputs.items():
            new_inputs[index] = None if expression is None else create_ops(expression)
            if isinstance(expression, Constant):
                _inherit_name(new_inputs[index], inputs[index], node)
        outputs[:] = edit.create_op(catalog, node, new_inputs).outputs
    if edit.result is not None:
        outputs[edit.output_index] = create_ops(edit.result)
    return outputs


def _inherit_name(weight: ir.Value | None, old_weight: ir.Value | None, node: ir.Node) -> None:
    """A corrected weight keeps its name, unless the old one stays for other ops."""
    if weight is None or old_weight is None or get_stored_tensor(old_weight) is None:
        return
    is_read_once = has_single_consumer(old_weight) and node.inputs.count(old_weight) == 1
    if is_read_once and not old_weight.is_graph_input():
        weight.name = old_weight.name
        weight.meta.update(old_weight.meta)
