"""Convert every other float type of a model to float32, before it is lowered."""

import numpy as np
import onnx_ir as ir

from graphlab.comparison.feeds import adapt_feeds
from graphlab.execution.loading import attach_example_inputs
from graphlab.model import Model
from graphlab.model.graph import get_defined_values, get_input_values, walk_nodes
from graphlab.rewriting.driver import copy_model
from graphlab.rewriting.pass_types import FunctionalPass, Step

_OTHER_FLOAT_TYPES = (ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_TYPE_ATTRIBUTE_NAMES = ("to", "dtype")


@FunctionalPass
def narrow_float64(model: Model) -> tuple[Model, list[Step]]:
    """The target computes in float32 only.

    Every float64 input, weight and Cast is narrowed to float32, and 16-bit floats are widened.
    """
    has_values = bool(_find_other_float_values(model.graph))
    if not has_values and not any(map(_find_other_float_attributes, walk_nodes(model.graph))):
        return model, []
    result = copy_model(model)
    changed_names = []
    for node in walk_nodes(result.graph):
        attributes = _find_other_float_attributes(node)
        if attributes or any(map(_is_other_float, get_input_values(node))):
            changed_names.append(str(node.name))
        for attribute in attributes:
            node.attributes.add(_convert_attribute(attribute))
    for value in _find_other_float_values(result.graph):
        value.type = ir.TensorType(ir.DataType.FLOAT)
        if value.const_value is not None:
            value.const_value = _convert_tensor(value.const_value)
    step = Step("narrow_float64", changed_names, changed_names, {})
    return propagate_example(model, result), [step]


def propagate_example(source: Model, result: Model) -> Model:
    """`result` with the example inputs of `source`, adapted to its types and layout."""
    if not source.example_inputs:
        return result
    return attach_example_inputs(result, adapt_feeds(source.example_inputs, result))


def _is_other_float(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype in _OTHER_FLOAT_TYPES


def _find_other_float_values(main_graph: ir.Graph) -> list[ir.Value]:
    values: list[ir.Value] = []
    for graph in (main_graph, *main_graph.subgraphs()):
        values += filter(_is_other_float, get_defined_values(graph))
    return list(dict.fromkeys(values))


def _find_other_float_attributes(node: ir.Node) -> list[ir.Attr]:
    """The attributes that name another float type, or hold a tensor of one."""
    attributes = []
    for attribute in node.attributes.values():
        if attribute.name in _TYPE_ATTRIBUTE_NAMES and attribute.type is ir.AttributeType.INT:
            element_type = attribute.value
        else:
            element_type = getattr(attribute.value, "dtype", None)
        if element_type in _OTHER_FLOAT_TYPES:
            attributes.append(attribute)
    return attributes


def _convert_attribute(attribute: ir.Attr) -> ir.Attr:
    if attribute.type is ir.AttributeType.TENSOR:
        return ir.Attr(attribute.name, attribute.type, _convert_tensor(attribute.value))
    return ir.Attr(attribute.name, attribute.type, ir.DataType.FLOAT.value)


def _convert_tensor(tensor: ir.TensorProtocol) -> ir.Tensor:
    """A finite value saturates, so that a mask's fill value does not become infinite."""
    array = tensor.numpy().astype(np.float64)
    max_value = np.finfo(np.float32).max
    saturated = np.where(np.isfinite(array), array.clip(-max_value, max_value), array)
    return ir.Tensor(saturated.astype(np.float32))
