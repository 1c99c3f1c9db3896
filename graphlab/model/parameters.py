"""Which stored tensors are parameters, as against shapes, indices, masks and other settings."""

from collections.abc import Iterator

import onnx_ir as ir

from graphlab.model.dialect import ModelWithDialect
from graphlab.model.traits import Category, OpTraits

# Wider integers are indices or sizes, unless a quantised op reads them, as it does a bias.
_MAX_QUANTIZED_WEIGHT_BITS = 8

_FORWARDING_CATEGORIES = (Category.VIEW, Category.COPY)
_FORWARDING_FUNCTIONS = ("slice", "select", "trilu")


def is_parameter(model: ModelWithDialect, value: ir.Value, tensor: ir.TensorProtocol) -> bool:
    """Return whether an op computes with `tensor`, the stored data of `value`, as a weight."""
    dtype = tensor.dtype
    is_scalar = len(tensor.shape) == 0
    if is_scalar or dtype == ir.DataType.BOOL or dtype.is_string():
        return False
    needs_quantized_consumer = dtype.is_integer() and dtype.bitwidth > _MAX_QUANTIZED_WEIGHT_BITS
    for consumer, traits in _find_data_consumers(model, value):
        if needs_quantized_consumer and not traits.is_quantized:
            continue
        if not _adds_attention_mask(model, consumer, traits, tensor):
            return True
    return False


def _find_data_consumers(
    model: ModelWithDialect, value: ir.Value
) -> Iterator[tuple[ir.Node, OpTraits]]:
    """Yield the ops that compute with the elements of `value`, past views, copies and calls."""
    pending_values = [value]
    visited_values = {value}
    while pending_values:
        for node, index in pending_values.pop().uses():
            traits = model.dialect.get_traits(node)
            function = model.ir.functions.get(node.op_identifier())
            if function is not None:
                forwarded_values = list(function.inputs[index : index + 1])
            elif index in traits.setting_inputs:
                continue
            elif _forwards_elements(node, traits):
                forwarded_values = list(node.outputs)
            else:
                yield node, traits
                continue
            pending_values.extend(set(forwarded_values) - visited_values)
            visited_values.update(forwarded_values)


def _forwards_elements(node: ir.Node, traits: OpTraits) -> bool:
    """Return whether `node` only passes its input's elements on to other ops of its graph."""
    if any(value.is_graph_output() for value in node.outputs):
        return False
    return traits.category in _FORWARDING_CATEGORIES or traits.function in _FORWARDING_FUNCTIONS


def _adds_attention_mask(
    model: ModelWithDialect, node: ir.Node, traits: OpTraits, tensor: ir.TensorProtocol
) -> bool:
    """Return whether `node` adds `tensor` to the input of a softmax, as a [query, key] matrix.

    The bias of a classifier is added before a softmax too, but it is a vector.
    """
    matrix_shape = tensor.shape.numpy()[-2:]
    if traits.function != "add" or len(matrix_shape) < 2 or 1 in matrix_shape:
        return False
    functions = {model.dialect.get_traits(consumer).function for consumer in node.successors()}
    return functions == {"softmax"}
