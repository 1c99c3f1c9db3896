"""Checks of the IR version and the opsets."""

from graphlab.compatibility.checker import FindingsWithFixes
from graphlab.compatibility.findings import Finding
from graphlab.formats.onnx import op_versions, runtime_versions
from graphlab.formats.onnx.checks.check_context import (
    OnnxCheckContext,
    format_nodes,
    get_op_names,
)
from graphlab.formats.onnx.checks.fixes import create_opset_fix
from graphlab.formats.onnx.rules.external_passes import set_ir_version


def check_ir_version(context: OnnxCheckContext) -> FindingsWithFixes:
    target = context.target
    version = context.model.ir.ir_version
    if target is None or not target.max_ir_version or version <= target.max_ir_version:
        return
    max_version = target.max_ir_version
    message = f"The file has IR version {version}, and {target} reads up to {max_version}."
    fix = context.create_fix(f"set_ir_version({max_version})", set_ir_version(max_version))
    yield Finding("ir-version", "parse", [], message), [fix]


def check_opset(context: OnnxCheckContext) -> FindingsWithFixes:
    if context.targets_installed_runtime:
        yield from _check_runtime_default_opset(context)
        yield from _check_runtime_domain_opsets(context)
    else:
        yield from _check_opset_range(context)


def _check_opset_range(context: OnnxCheckContext) -> FindingsWithFixes:
    target = context.target
    opset = context.rule_context.opset
    if target is None or not target.opsets or not opset:
        return
    min_opset = min(target.opsets)
    max_opset = max(target.opsets)
    if min_opset <= opset <= max_opset:
        return
    message = f"The model has opset {opset}, and {target} reads {min_opset} to {max_opset}."
    nearest_opset = min_opset if opset < min_opset else max_opset
    yield Finding("opset", "parse", [], message), [create_opset_fix(context, nearest_opset)]


def _check_runtime_default_opset(context: OnnxCheckContext) -> FindingsWithFixes:
    """ONNX Runtime may lack the kernels of some ops in the newest opsets that it reads."""
    opset = context.rule_context.opset
    max_opset = runtime_versions.get_max_opset()
    max_opset_by_node = {}
    for node in context.nodes:
        if not node.domain:
            max_opset_by_node[node] = runtime_versions.get_max_opset_for_op(node.op_type, opset)
    max_runnable_opset = min([max_opset, *max_opset_by_node.values()])
    if opset <= max_runnable_opset:
        return
    message = f"The model has opset {opset}, and {context.target} reads 1 to {max_opset}."
    readable_opset = min(opset, max_opset)
    nodes = [node for node, limit in max_opset_by_node.items() if limit < readable_opset]
    if nodes:
        message += f" It runs {format_nodes(nodes)} only up to opset {max_runnable_opset}."
    fix = create_opset_fix(context, max_runnable_opset)
    yield Finding("opset", "parse", get_op_names(nodes), message), [fix]


def _check_runtime_domain_opsets(context: OnnxCheckContext) -> FindingsWithFixes:
    """ONNX Runtime has a limit for each of the other standard domains too."""
    for domain, opset in context.model.ir.opset_imports.items():
        if not domain or not op_versions.get_installed_opset(domain):
            continue
        max_opset = runtime_versions.get_max_opset(domain)
        if opset > max_opset:
            message = (
                f"The model has opset {opset} of {domain}, and {context.target} reads 1 to "
                f"{max_opset}. Export it again at that opset."
            )
            yield Finding("opset", "parse", [], message, subject=domain), []
