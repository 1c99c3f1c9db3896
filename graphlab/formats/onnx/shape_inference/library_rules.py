"""Look up the symbolic rule that the library `onnx_shape_inference` has for an op."""

from collections.abc import Callable

import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext, registry

from graphlab.formats.onnx import op_versions

LibraryRule = Callable[[ShapeInferenceContext, ir.Node], None]

_LIBRARY_OPSET = 28
"""The newest opset that the library's rules were checked against."""

registry.collect()


def find_library_rule(node: ir.Node, context: ShapeInferenceContext) -> LibraryRule | None:
    """None if the library has no rule, or only one for an incompatible older version of the op."""
    opset = context.get_opset_version(node.domain)
    if not node.domain and _is_incompatible_with_library(node, opset):
        return None
    return registry.get(node.domain, node.op_type, version=opset)


def _is_incompatible_with_library(node: ir.Node, opset: int) -> bool:
    if not op_versions.has_changed("", node.op_type, opset, _LIBRARY_OPSET):
        return False
    if opset > (op_versions.get_installed_opset("") or 0):
        return False  # ONNX has no rule either, so the old one is the best guess
    input_types = [_get_input_type(value) for value in node.inputs]
    return op_versions.find_incompatibility(node, opset, _LIBRARY_OPSET, input_types) is not None


def _get_input_type(value: ir.Value | None) -> op_versions.InputType:
    if value is None:
        return op_versions.InputType()
    return op_versions.InputType(value.dtype, None if value.shape is None else len(value.shape))
