"""Find the ops that a kernel's name or an error message of OpenVINO refers to.

It derives its names from those of ops and of tensors, in ways that cannot be parsed. So it gets a
copy of the model in which each of those is a tag with the index of its op.
"""

import re

import onnx_ir as ir

from graphlab.model.graph import get_output_values, walk_nodes

_TAG = re.compile(r"#op(\d+)#")


class TaggedModel:
    def __init__(self, model: ir.Model) -> None:
        self.ir = model.clone()
        self._original_nodes = list(walk_nodes(model.graph))
        for index, node in enumerate(walk_nodes(self.ir.graph)):
            node.name = f"#op{index}#"
            for output_index, value in enumerate(get_output_values(node)):
                value.name = f"{node.name}{output_index}"

    def find_nodes(self, text: str) -> list[ir.Node]:
        """The original ops whose tags are in `text`."""
        return list(dict.fromkeys(self._original_nodes[int(index)] for index in _TAG.findall(text)))

    def restore_names(self, text: str) -> str:
        """`text` with the op's name for each tag, including that of an output."""
        return re.sub(
            rf"{_TAG.pattern}\d*", lambda tag: str(self._original_nodes[int(tag[1])].name), text
        )
