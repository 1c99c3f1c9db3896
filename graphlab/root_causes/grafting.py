"""Copy ops of the reference into the model, where no smaller edit fixes a known cause."""

from collections.abc import Sequence

import onnx_ir as ir

from graphlab.model import Format, Model
from graphlab.model.graph import find_ancestors
from graphlab.rewriting.lowerings import find_conversion_targets, lower_model
from graphlab.rewriting.op_catalog import OpCatalog
from graphlab.root_causes.edits import OpEdit
from graphlab.root_causes.expressions import ReferenceOps
from graphlab.root_causes.problem import Problem


def graft_reference_ops(problem: Problem) -> list[OpEdit]:
    """Return the edit that computes the result with the reference's slice, if that can be done."""
    side, reference = problem.model, problem.reference
    assert reference is not None
    counterparts: dict[ir.Value, ir.Value] = {}

    def has_counterpart(value: ir.Value) -> bool:
        if reference.is_constant(value) or not reference.is_tensor(value):
            return False
        for model_value in problem.find_model_values(value):
            has_same_type = side[model_value].dtype == reference[value].dtype
            has_same_shape = side[model_value].shape == reference[value].shape
            if has_same_type and has_same_shape and not problem.get_layout(model_value).axes:
                counterparts[value] = model_value
                return True
        return False

    nodes = find_ancestors([reference.result], has_counterpart)
    arrays = {str(value.name): reference[value] for value in (reference.result, *counterparts)}
    op_names = [str(node.name) for node in nodes]
    model = reference.model.extract(op_names, [str(reference.result.name)], like=arrays)
    operands = {value.name: side.refer_to(item) for value, item in counterparts.items()}
    has_all_operands = all(value.name in operands for value in model.graph.inputs)
    if not has_all_operands or reference.actual.shape != side.target.array.shape:
        return []
    inputs = tuple(operands[value.name] for value in model.graph.inputs)
    return [side.replace_output(side.result, ReferenceOps(side.actual.dtype, model, inputs))]


def can_insert_model(model: Model, target_format: Format) -> bool:
    source_key = model.format.key
    return target_format.key in (source_key, *find_conversion_targets(source_key))


def insert_model(catalog: OpCatalog, model: Model, inputs: Sequence[ir.Value]) -> ir.Value:
    """Create copies of the ops of `model`, in the dialect of `catalog`, and return its output."""
    context = catalog.context
    if stages := lower_model(model, context.model.format.key):
        model = stages[-1].end
    graph = catalog.adapt_model(model).graph
    copies: dict[ir.Value | None, ir.Value | None] = dict(zip(graph.inputs, inputs, strict=True))
    for weight in graph.initializers.values():
        assert weight.const_value is not None
        copies[weight] = context.create_weight(weight.const_value.numpy())
    for node in graph:
        context.like(node, *(copies.get(value) for value in node.inputs))
        copies.update(zip(node.outputs, context.pending_nodes[-1].outputs, strict=True))
    output = copies[graph.outputs[0]]
    assert output is not None
    return output
