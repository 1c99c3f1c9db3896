"""The rewrite context of generated C.

A call's integer attributes hold the sizes that its kernel loops over, and nothing checks them
against the buffers. So an edit by hand must leave every size as it is.
"""

import onnx_ir as ir

from graphlab.formats.c.calls import DOMAIN
from graphlab.rewriting.context import Context
from graphlab.rewriting.pass_types import require


class CContext(Context):
    op_domain = DOMAIN

    def convert_attribute(self, node: ir.Node, name: str, value: object) -> object:
        attribute = super().convert_attribute(node, name, value)
        require(
            node.attributes[name].type is ir.AttributeType.FLOAT and value is not None,
            "only the value of a float attribute can be set in C. Edit the ONNX model instead",
        )
        return attribute

    def get_bypass_value(self, node: ir.Node, source: ir.Value) -> ir.Value:
        require(
            self.shape(source) == self.shape(node.outputs[0]),
            "its input and its output differ in shape. Edit the ONNX model instead",
        )
        return super().get_bypass_value(node, source)
