"""Checks for the ops and the types that a target lacks."""

import itertools
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from graphlab.compatibility.checker import FindingsWithFixes
from graphlab.compatibility.findings import FailureStage, Fix
from graphlab.compatibility.targets import ANY_OP, Target
from graphlab.errors import GraphlabError, format_names
from graphlab.formats.onnx.checks import fixes
from graphlab.formats.onnx.checks.check_context import OnnxCheckContext, format_nodes, group_nodes
from graphlab.formats.onnx.checks.dtype_support import find_unsupported_dtype
from graphlab.formats.onnx.checks.inputs import propose_pinning_fixes
from graphlab.formats.onnx.checks.runtime_support import (
    find_runtime_error,
    is_missing_kernel_error,
    is_unregistered_op_error,
)
from graphlab.formats.onnx.rules.ml_ops import ML_DOMAIN
from graphlab.formats.onnx.shape_inference.control_flow import is_loop
from graphlab.model.graph import get_input_values, get_output_values, get_subgraphs
from graphlab.rewriting.pass_types import MatchFailure, get_qualified_op_type, require

_CONTAINER_TYPE_PREFIXES = ("sequence", "optional", "map")
_RESTATING_PASSES = {
    "Einsum": "lowercase_einsum",
    "TopK": "sort_top_k",
    "MaxPool": "remove_unused_outputs",
    "LayerNormalization": "remove_unused_outputs",
}
_MIN_RUNTIME_OPSET = 7
"""ONNX Runtime has no kernels for most ops of older opsets."""
_UPGRADE_OPSET = 13
"""The opset that is proposed for such a model, since nearly every target reads it."""


def check_custom_domains(context: OnnxCheckContext) -> FindingsWithFixes:
    functions = context.model.ir.functions
    custom_nodes = [node for node in context.nodes if _is_unsupported_custom_op(node, context)]
    for domain, nodes in group_nodes(custom_nodes, lambda node: node.domain).items():
        op_types = format_names(dict.fromkeys(node.op_type for node in nodes))
        message = f"Domain {domain!r} is not standard ONNX, and the model uses its {op_types}."
        if domain == ML_DOMAIN:
            message = (
                f"Most compilers lack the domain {domain!r}, and the model uses its {op_types}."
            )
        elif not all(node.op_identifier() in functions for node in nodes):
            message += " Export without fused or custom ops, or give the target a plug-in for each."
        stage = context.get_failure_stage("parse")
        finding = context.report_nodes(nodes, "custom-domain", stage, message, subject=domain)
        yield finding, _propose_domain_fixes(domain, context)


def _propose_domain_fixes(domain: str, context: OnnxCheckContext) -> Iterator[Fix]:
    if domain != ML_DOMAIN:
        yield context.create_fix("inline_function", "inline_function", "remove_unused")
        return
    for passes in (["expand_ml_ops"], ["remove_maps", "expand_ml_ops"]):
        yield context.create_fix(", ".join(passes), *passes, is_optional=True)


def check_control_flow(context: OnnxCheckContext) -> FindingsWithFixes:
    target = context.target
    if target is not None and target.ops is None:
        return
    unsupported_nodes = [
        node for node in context.nodes if get_subgraphs(node) and not _is_listed(node, target)
    ]
    for op_type, nodes in group_nodes(unsupported_nodes, get_qualified_op_type).items():
        reason = f"{target} has no {op_type}" if target else "Many compilers have no control flow"
        message = (
            f"The graph branches or repeats at {format_nodes(nodes)}. "
            f"{reason}, so the path must be known at compile time."
        )
        stage = context.get_failure_stage("parse")
        finding = context.report_nodes(nodes, "control-flow", stage, message, subject=op_type)
        yield finding, _propose_control_flow_fixes(context)


def _propose_control_flow_fixes(context: OnnxCheckContext) -> Iterator[Fix]:
    """Those that keep the model's inputs come first."""
    yield from fixes.propose_simplify_fixes(context)
    has_loop = any(map(is_loop, context.nodes))
    unrolling_passes = ("simplify", "unroll_loop", "simplify")
    if has_loop:
        yield context.create_fix("unroll_loop, simplify", *unrolling_passes, is_optional=True)
    yield from propose_pinning_fixes(context)
    for shape_fix in fixes.propose_shape_fixes(context):
        yield shape_fix
        if has_loop:
            label = f"{shape_fix}, unroll_loop, simplify"
            yield context.create_fix(
                label, shape_fix.passes, unrolling_passes[1:], is_optional=True
            )


def check_container_types(context: OnnxCheckContext) -> FindingsWithFixes:
    if context.target is not None and context.target.containers:
        return
    nodes = [node for node in context.nodes if _uses_container(node, context)]
    if not nodes:
        return
    message = (
        f"Sequences, maps or optionals pass through {format_nodes(nodes)}, "
        "and compilers take only tensors."
    )
    stage = context.get_failure_stage("parse")
    finding = context.report_nodes(nodes, "container-type", stage, message)
    map_fix = context.create_fix("remove_maps", "remove_maps", is_optional=True)
    yield finding, itertools.chain([map_fix], _propose_control_flow_fixes(context))


def check_op_support(context: OnnxCheckContext) -> FindingsWithFixes:
    target = context.target
    if target is None:
        return
    unreported_nodes = [node for node in context.nodes if node not in context.reported_nodes]
    nodes_by_reason = group_nodes(
        unreported_nodes, lambda node: _find_unsupported_reason(node, target, context)
    )
    stage: FailureStage = "compile" if context.targets_installed_runtime else "parse"
    for reason, nodes in nodes_by_reason.items():
        message = f"{reason}: {format_nodes(nodes)}."
        finding = context.report_nodes(nodes, "unsupported-op", stage, message, subject=reason)
        yield finding, _propose_op_fixes(nodes[0], context)


def _propose_op_fixes(node: ir.Node, context: OnnxCheckContext) -> Iterator[Fix]:
    """Those that change the least come first."""
    if pass_name := _RESTATING_PASSES.get(node.op_type):
        yield fixes.create_named_fix(context, pass_name)
    if any(value.is_initializer() for value in context.model.graph.inputs):
        yield fixes.create_named_fix(context, "freeze_initializers")
    yield from fixes.propose_simplify_fixes(context)
    if 0 < context.rule_context.opset < _MIN_RUNTIME_OPSET:
        yield fixes.create_opset_fix(context, _UPGRADE_OPSET)
    yield from fixes.propose_cast_fixes(context)
    if get_subgraphs(node):
        yield from _propose_control_flow_fixes(context)
    yield from fixes.propose_shape_fixes(context)
    if any(map(_is_quantize_or_dequantize, context.nodes)):
        if context.target is not None and context.target.try_lowering is None:
            yield fixes.create_named_fix(context, "symmetric_quantization")
        yield fixes.create_strip_quantization_fix(context)


def _is_listed(node: ir.Node, target: Target | None) -> bool:
    """Whether `target.ops` explicitly holds the type of `node`."""
    return target is not None and get_qualified_op_type(node) in (target.ops or ())


def _is_unsupported_custom_op(node: ir.Node, context: OnnxCheckContext) -> bool:
    if not node.domain or node in context.reported_nodes:
        return False
    if context.targets_installed_runtime:
        return is_unregistered_op_error(find_runtime_error(node, context))
    if _is_supported_call(node, context):
        return False
    return not _is_listed(node, context.target)


def _is_supported_call(node: ir.Node, context: OnnxCheckContext) -> bool:
    is_call = node.op_identifier() in context.model.ir.functions
    return is_call and context.target is not None and context.target.functions


def _uses_container(node: ir.Node, context: OnnxCheckContext) -> bool:
    types = context.model_without_example.types
    for value in (*get_input_values(node), *get_output_values(node)):
        if (types[value].dtype or "").startswith(_CONTAINER_TYPE_PREFIXES):
            return True
    return node.op_type == "ZipMap"


def _is_quantize_or_dequantize(node: ir.Node) -> bool:
    return "quantize" in node.op_type.lower()


def _find_unsupported_reason(
    node: ir.Node, target: Target, context: OnnxCheckContext
) -> str | None:
    if context.unsupported_reasons is not None:
        reason = context.unsupported_reasons.get(str(node.name))
        return f"{target} {reason}" if reason else None
    if context.targets_installed_runtime:
        return _find_reason_by_probing(node, target, context)
    return _find_reason_in_op_list(node, target, context)


def _find_reason_by_probing(node: ir.Node, target: Target, context: OnnxCheckContext) -> str | None:
    if context.rule_context.opset > onnx.defs.onnx_opset_version():
        return None  # the "opset" finding covers every op
    error = find_runtime_error(node, context)
    if not error:
        return None
    op_type = get_qualified_op_type(node)
    if not is_missing_kernel_error(error):
        return f"{target} cannot run this {op_type} ({error.rstrip('.')})"
    types = context.model_without_example.types
    dtypes = dict.fromkeys(str(types[value].dtype) for value in get_input_values(node))
    return f"{target} has no kernel for {op_type} on {' and '.join(dtypes) or 'these attributes'}"


def _find_reason_in_op_list(node: ir.Node, target: Target, context: OnnxCheckContext) -> str | None:
    if _is_supported_call(node, context) or (
        target.folds_constants and _is_foldable(node, context)
    ):
        return None
    op_type = get_qualified_op_type(node)
    if target.ops is not None and op_type not in target.ops:
        return f"{target} has no {op_type}"
    rule_context = context.rule_context
    dtype = find_unsupported_dtype(
        node, list(map(rule_context.get_element_type, node.inputs)), target
    )
    try:
        if op_type in target.limits:
            target.limits[op_type](node, rule_context)
        require(dtype is None, f"not for {dtype}")
        if ANY_OP in target.limits:
            target.limits[ANY_OP](node, rule_context)
    except MatchFailure as failure:
        return f"{target} has {op_type}, but {failure}"
    except GraphlabError:  # the data of a weight is missing, so nothing is proven
        pass
    return None


def _is_foldable(node: ir.Node, context: OnnxCheckContext) -> bool:
    """Converters keep the quantisation ops of weights, since those carry the scales."""
    if _is_quantize_or_dequantize(node):
        return False
    return all(context.is_compile_time_constant(value) for value in get_output_values(node))
