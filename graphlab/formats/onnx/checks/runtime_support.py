"""Ask the installed ONNX Runtime whether it can load one op."""

import onnx
import onnx_ir as ir

from graphlab.errors import FailureCause
from graphlab.formats.onnx import probing, sessions, single_op
from graphlab.formats.onnx.checks.check_context import OnnxCheckContext
from graphlab.model import TensorType
from graphlab.model.graph import get_input_values, get_subgraphs
from graphlab.model.types import ELEMENT_TYPES


def find_runtime_error(node: ir.Node, context: OnnxCheckContext) -> str | None:
    """ONNX Runtime's reason for rejecting `node`, if that is certain.

    The ops in subgraphs and functions are probed one by one, so their parents are skipped.
    """
    ir_model = context.model.ir
    has_references = any(attribute.is_ref() for attribute in node.attributes.values())
    if get_subgraphs(node) or node.op_identifier() in ir_model.functions or has_references:
        return None
    types = context.model_without_example.types
    input_types = [types[value] for value in get_input_values(node)]
    dtypes = tuple(_get_element_type(input_type) for input_type in input_types)
    ranks = tuple(None if shape is None else len(shape) for _, shape in input_types)
    signature = single_op.compute_op_signature(ir_model, node) or node
    key = (signature, dtypes, ranks)
    cache = context.rule_context.iteration_cache
    if key not in cache:
        cache[key] = _probe_op(ir_model, node, input_types)
    error: str | None = cache[key]
    return error


def is_unregistered_op_error(error: str | None) -> bool:
    """Whether ONNX Runtime's `error` says that it does not know an op at all."""
    return error is not None and "registered" in error


def is_missing_kernel_error(error: str) -> bool:
    """Whether ONNX Runtime's `error` says that it knows an op, but not for these types."""
    cause = sessions.classify_error(RuntimeError(error), default=FailureCause.OTHER)
    return cause is FailureCause.MISSING_KERNEL


def _probe_op(ir_model: ir.Model, node: ir.Node, input_types: list[TensorType]) -> str | None:
    type_protos = [_to_type_proto(input_type) for input_type in input_types]
    error = probing.find_unsupported_reason(ir_model, node, type_protos)
    if not error:
        return None
    if is_unregistered_op_error(error):
        return error
    # The shapes and the unknown dtypes are guesses, so only a missing kernel counts.
    has_unknown_dtype = None in map(_get_element_type, input_types)
    if has_unknown_dtype or "ShapeInference" in error:
        return None
    return error


def _get_element_type(tensor_type: TensorType) -> ir.DataType | None:
    return ELEMENT_TYPES.get(tensor_type.dtype or "")


def _to_type_proto(tensor_type: TensorType) -> onnx.TypeProto:
    element_type = _get_element_type(tensor_type) or ir.DataType.FLOAT
    dims = None
    if tensor_type.shape is not None:
        dims = [dim if isinstance(dim, int) else None for dim in tensor_type.shape]
    return onnx.helper.make_tensor_type_proto(element_type, dims)
