"""The rewrite context of ncnn graphs, which checks each new layer against its parameter table."""

import onnx_ir as ir

from graphlab.formats.ncnn import layers
from graphlab.formats.ncnn.buffers import get_layer_buffers
from graphlab.formats.ncnn.op_catalog import NcnnCatalog
from graphlab.formats.ncnn.parameter_types import get_parameter_type
from graphlab.rewriting.attributes import (
    create_attribute,
    infer_attribute_type,
    require_known_attribute,
)
from graphlab.rewriting.context import Context
from graphlab.rewriting.pass_types import MatchFailure, require


class NcnnContext(Context):
    identity_op_type = "Noop"
    op_domain = layers.DOMAIN

    def create_catalog(self) -> NcnnCatalog:
        return NcnnCatalog(self)

    def convert_attribute(self, node: ir.Node, name: str, value: object) -> object:
        """A layer takes each parameter of its type, whether or not the file states it."""
        known_names = [*node.attributes, *layers.get_parameter_specs(node.op_type)]
        require_known_attribute(node, name, dict.fromkeys(known_names))
        if value is None:
            return None
        return create_attribute(name, value, _get_parameter_type(node, name))

    def finalize_node(self, node: ir.Node, original: ir.Node | None) -> None:
        """The parameters determine how ncnn reads the weights, so the two must agree."""
        known_names = dict.fromkeys(layers.get_parameter_specs(node.op_type))
        for name in node.attributes:
            if not name.isdigit():  # the parameters of a custom layer have only an id
                require_known_attribute(node, name, known_names)
        try:
            buffers = get_layer_buffers(node)
        except (ValueError, ArithmeticError, LookupError) as error:
            raise MatchFailure(f"its parameters would be invalid: {error}") from None
        expected_shapes = [list(buffer.shape) for buffer in buffers]
        actual_shapes = _get_weight_shapes(node)
        require(
            actual_shapes == expected_shapes,
            f"its parameters would need weights of shapes {expected_shapes}, not {actual_shapes}",
        )


def _get_parameter_type(node: ir.Node, name: str) -> ir.AttributeType:
    if name not in layers.get_parameter_specs(node.op_type):
        return infer_attribute_type(node.attributes[name])
    return get_parameter_type(node.op_type, name)


def _get_weight_shapes(node: ir.Node) -> list[list[int]]:
    shapes = []
    for value in node.inputs:
        if value is not None and value.const_value is not None:
            shapes.append(list(value.const_value.shape.numpy()))
    return shapes
