"""The check for declared types that contradict the ops."""

from collections.abc import Iterator

import onnx_ir as ir

from graphlab.compatibility.checker import FindingsWithFixes
from graphlab.compatibility.findings import FailureStage, Finding, Fix
from graphlab.formats.onnx.checks.check_context import OnnxCheckContext, format_nodes, get_op_names
from graphlab.formats.onnx.rules.declarations import TypeConflict, find_type_conflicts


def check_declared_types(context: OnnxCheckContext) -> FindingsWithFixes:
    conflicts = list(find_type_conflicts(context.rule_context))
    dtype_conflicts = [conflict for conflict in conflicts if conflict.has_wrong_dtype]
    shape_conflicts = [conflict for conflict in conflicts if not conflict.has_wrong_dtype]
    if dtype_conflicts:
        # Other targets infer the types themselves.
        is_rejected = context.target is None or context.targets_installed_runtime
        stage: FailureStage | None = "parse" if is_rejected else None
        finding = _create_finding(dtype_conflicts, stage, "dtype", "ONNX Runtime rejects the file.")
        yield finding, _propose_fixes(dtype_conflicts, context)
    if shape_conflicts:
        consequence = "A runtime that trusts the declaration may fail, or fold a wrong size."
        finding = _create_finding(shape_conflicts, None, "shape", consequence)
        yield finding, _propose_fixes([], context)


def _create_finding(
    conflicts: list[TypeConflict], stage: FailureStage | None, subject: str, consequence: str
) -> Finding:
    value, declared_type, actual_type = conflicts[0]
    producer = value.producer()
    source = f"{format_nodes([producer])} makes" if producer else "its data is"
    message = f"Tensor {value.name!r} is declared as {declared_type}, but {source} {actual_type}"
    if len(conflicts) > 1:
        message += f", and {len(conflicts) - 1:,} more declarations are wrong"
    nodes: list[ir.Node] = []
    for conflict in conflicts:
        producer = conflict.value.producer()
        nodes += [producer] if producer else conflict.value.consumers()
    op_names = get_op_names(dict.fromkeys(nodes))
    return Finding("declared-type", stage, op_names, f"{message}. {consequence}", subject=subject)


def _propose_fixes(conflicts: list[TypeConflict], context: OnnxCheckContext) -> Iterator[Fix]:
    """If a consumer needs the declared type, then the Cast is wrong and the declaration is not."""
    if any(_is_rejected_cast(conflict.value, context) for conflict in conflicts):
        yield context.create_fix("retarget_casts", "retarget_casts")
        passes = ("retarget_casts", "correct_declared_types")
        yield context.create_fix(", ".join(passes), *passes)
    yield context.create_fix("correct_declared_types", "correct_declared_types")


def _is_rejected_cast(value: ir.Value, context: OnnxCheckContext) -> bool:
    if not context.rule_context.is_produced_by(value, "Cast"):
        return False
    return any(map(context.rule_context.shape_analysis.find_shape_conflict, value.consumers()))
