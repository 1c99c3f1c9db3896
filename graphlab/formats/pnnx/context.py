"""The rewrite context of pnnx graphs."""

import onnx_ir as ir

from graphlab.formats.pnnx.roles import Roles
from graphlab.rewriting.context import Context, require_same_inputs


class PnnxContext(Context):
    is_editable = True

    def finalize_node(self, node: ir.Node, original: ir.Node | None) -> None:
        """A new op takes its inputs by position, and a copy keeps the roles of its original."""
        if original is None:
            node.meta["roles"] = Roles(operands=[None] * len(node.inputs), weights=[])
            return
        require_same_inputs(node, original)
        node.meta["roles"] = original.meta["roles"]
