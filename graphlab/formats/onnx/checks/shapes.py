"""Checks for dynamic input shapes, and for shapes that cannot be inferred."""

import onnx_ir as ir

from graphlab.compatibility.checker import FindingsWithFixes
from graphlab.compatibility.findings import FailureStage, Finding
from graphlab.compatibility.targets import Target
from graphlab.display import format_count
from graphlab.formats.onnx.checks.check_context import OnnxCheckContext, format_nodes
from graphlab.formats.onnx.checks.fixes import propose_shape_fixes
from graphlab.model import TensorType
from graphlab.model.graph import get_input_values, get_output_values
from graphlab.model.types import ELEMENT_TYPES, UNKNOWN_DIM


def check_dynamic_shapes(context: OnnxCheckContext) -> FindingsWithFixes:
    dynamic_inputs = [value for value in context.model.graph.inputs if _is_dynamic_input(value)]
    if not dynamic_inputs or context.targets_installed_runtime:
        return
    first_input, *other_inputs = dynamic_inputs
    description = f"{first_input.name!r}, {TensorType.from_input(first_input)}"
    if other_inputs:
        description += f", and {len(other_inputs)} more"
    requirement = _describe_shape_requirement(context.target)
    message = f"Sizes are left open in input {description}. {requirement}"
    consumer_names: list[str] = []
    for value in dynamic_inputs:
        consumer_names += [str(use.node.name) for use in value.uses()]
    stage = _get_dynamic_shape_stage(context.target)
    finding = Finding("dynamic-shape", stage, list(dict.fromkeys(consumer_names)), message)
    yield finding, propose_shape_fixes(context)


def check_shape_inference(context: OnnxCheckContext) -> FindingsWithFixes:
    types = context.model_without_example.types

    def has_unknown_shape(values: list[ir.Value]) -> bool:
        return any(_is_shape_unknown(types[value]) for value in values)

    nodes = [node for node in context.model.graph if has_unknown_shape(get_output_values(node))]
    origins = [node for node in nodes if not has_unknown_shape(get_input_values(node))]
    if not origins:
        return
    message = (
        f"Shapes are first lost at {format_nodes(origins[:1])}, whose result depends on the data "
        f"or has no rule. In all, that affects {format_count(len(nodes), 'op')}."
    )
    stage = _get_dynamic_shape_stage(context.target)
    finding = Finding("shape-inference", stage, [str(origins[0].name)], message)
    yield finding, propose_shape_fixes(context)


def _is_dynamic_input(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and TensorType.from_input(value).size is None


def _is_shape_unknown(tensor_type: TensorType) -> bool:
    dtype, shape = tensor_type
    if dtype is not None and dtype not in ELEMENT_TYPES:  # a container has no shape
        return False
    return shape is None or UNKNOWN_DIM in shape


def _get_dynamic_shape_stage(target: Target | None) -> FailureStage | None:
    return None if target is None or target.dynamic_shapes else "compile"


def _describe_shape_requirement(target: Target | None) -> str:
    if target is not None and not target.dynamic_shapes:
        return f"{target} needs fixed sizes."
    if target is not None and target.try_lowering is not None and target.ops is not None:
        return (
            f"{target} takes a batch of 1, and keeps the other sizes open where its layers allow."
        )
    return "A compiler needs a range for each, or one size."
