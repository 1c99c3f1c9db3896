"""Direct edits of a copy of an ONNX graph, for changes that span more ops than a rule sees."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.model import Model
from graphlab.model.graph import (
    UniqueNameGenerator,
    create_weight,
    get_defined_values,
    get_stored_tensor,
    get_subgraphs,
    is_unused,
    pause_gc,
)


class GraphEditor:
    """Holds a copy of `model`. Ops that an edit leaves unused stay until `finish_edits`."""

    def __init__(self, model: Model) -> None:
        with pause_gc():
            self.model = model.replace_graph(model.ir.clone())
        self.graph = self.model.graph
        self.opset = model.ir.opset_imports.get("", 0)
        self._op_names = UniqueNameGenerator(self.model.nodes)
        scopes = (self.graph, *self.graph.subgraphs())
        self._tensor_names = UniqueNameGenerator(
            value.name for scope in scopes for value in get_defined_values(scope)
        )

    def add_weight(self, name: str, array: np.ndarray) -> ir.Value:
        """A new weight of the main graph, which every subgraph can read."""
        weight = create_weight(self._tensor_names.generate_name(name), array)
        self.graph.register_initializer(weight)
        return weight

    def insert_op(
        self,
        next_node: ir.Node,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Mapping[str, Any] | None = None,
        output_count: int = 1,
    ) -> ir.Node:
        """A new op just before `next_node`, with the same scope."""
        name = self._op_names.generate_name(f"{next_node.name}_{op_type}")
        node = ir.node(op_type, inputs, attributes, num_outputs=output_count, name=name)
        node.metadata_props.update(next_node.metadata_props)
        for value in node.outputs:
            value.name = self._tensor_names.generate_name(f"{name}_output")
        next_node.prepend(node)
        return node

    def replace_output(self, old_value: ir.Value, new_value: ir.Value) -> None:
        """Let the new tensor `new_value` take the name and all uses of `old_value`."""
        old_value.name, new_value.name = new_value.name, old_value.name
        if old_value.is_graph_output():
            new_value.type = old_value.type
            new_value.shape = old_value.shape
        old_value.replace_all_uses_with(new_value, replace_graph_outputs=True)

    def bypass_op(self, node: ir.Node, source: ir.Value) -> None:
        """Let all that read the output of `node` read the existing tensor `source`."""
        (output,) = node.outputs
        if not output.is_graph_output():
            output.replace_all_uses_with(source)
            return
        if source.producer() is None or source.graph is not node.graph or source.is_graph_output():
            (source,) = self.insert_op(node, "Identity", [source]).outputs
        self.replace_output(output, source)

    def transfer_identity(self, old_node: ir.Node, new_node: ir.Node) -> None:
        """Give `new_node` the name of `old_node`, which no longer counts as a consumer."""
        old_node.name, new_node.name = new_node.name, old_node.name
        for index in range(len(old_node.inputs)):
            old_node.replace_input_with(index, None)

    def finish_edits(self) -> Model:
        """The edited model, without unused ops and weights."""
        _remove_unused(self.graph)
        return self.model.replace_graph(self.model.ir)


def read_weight(value: ir.Value | None) -> np.ndarray:
    """The data of `value`, which must be stored."""
    tensor = None if value is None else get_stored_tensor(value)
    assert tensor is not None
    return tensor.numpy()


def _remove_unused(graph: ir.Graph) -> None:
    for node in reversed(graph):
        if all(map(is_unused, node.outputs)):
            graph.remove(node, safe=True)
            continue
        for subgraph in get_subgraphs(node).values():
            _remove_unused(subgraph)
    for name, weight in list(graph.initializers.items()):
        if is_unused(weight):
            del graph.initializers[name]
