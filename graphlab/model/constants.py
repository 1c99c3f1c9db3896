"""Constant analysis: which tensors have the same data on every run."""

from collections.abc import Callable

import onnx_ir as ir

from graphlab.model.dialect import ModelWithDialect
from graphlab.model.graph import (
    get_constant_tensor,
    get_input_values,
    get_subgraphs,
    is_constant_op,
)
from graphlab.model.traits import Category


def find_constant_values(
    model: ModelWithDialect,
    graph: ir.Graph | None = None,
    *,
    include_generated: bool = False,
    has_static_shape: Callable[[ir.Value], bool] | None = None,
) -> set[ir.Value]:
    """Return the weights, and the values that are computed from them alone.

    The output of a random op is never constant, even if all of its inputs are.

    Args:
        model: The model that holds `graph`.
        graph: The graph to analyse, by default the main one. Of the values of an enclosing graph,
            only the weights count as constant.
        include_generated: Whether the outputs of ops without inputs, such as `arange(8)`, count.
        has_static_shape: If provided, the result is what a converter can fold at compile time,
            in `graph` and its subgraphs. That includes the shape of each value for which this
            returns true. It excludes a weight that an input can override, and the outputs of
            control flow and of ops outside the default domain.
    """
    if graph is None:
        graph = model.ir.graph
    analysis = _ConstantAnalysis(model, include_generated, has_static_shape)
    analysis.visit_graph(graph)
    return analysis.constant_values


class _ConstantAnalysis:
    """One pass over the nodes in execution order."""

    def __init__(
        self,
        model: ModelWithDialect,
        include_generated: bool,
        has_static_shape: Callable[[ir.Value], bool] | None,
    ) -> None:
        self._model = model
        self._include_generated = include_generated
        self._has_static_shape = has_static_shape
        self._is_compile_time = has_static_shape is not None
        self.constant_values: set[ir.Value] = set()

    def visit_graph(self, graph: ir.Graph) -> None:
        self.constant_values.update(filter(self._is_fixed_weight, graph.initializers.values()))
        for node in graph:
            input_values = get_input_values(node)
            # A subgraph may read the weights of an enclosing graph.
            self.constant_values.update(filter(self._is_fixed_weight, input_values))
            if self._has_constant_outputs(node, input_values):
                self.constant_values.update(node.outputs)
            if self._is_compile_time:
                for subgraph in get_subgraphs(node).values():
                    self.visit_graph(subgraph)

    def _is_fixed_weight(self, value: ir.Value) -> bool:
        if value.const_value is None or value.producer() is not None:
            return False
        return not (self._is_compile_time and value.is_graph_input())

    def _has_constant_outputs(self, node: ir.Node, input_values: list[ir.Value]) -> bool:
        if self._is_compile_time and not _is_foldable(node):
            return False
        if not input_values:
            is_determined = self._include_generated or is_constant_op(node)
        elif self.constant_values.issuperset(input_values):
            is_determined = True
        else:
            is_determined = self._reads_static_shape(node, input_values[0])
        return is_determined and not self._model.dialect.is_random(self._model.ir, node)

    def _reads_static_shape(self, node: ir.Node, value: ir.Value) -> bool:
        if self._has_static_shape is None:
            return False
        category = self._model.dialect.get_traits(node).category
        return category is Category.SHAPE and self._has_static_shape(value)


def _is_foldable(node: ir.Node) -> bool:
    """Return whether a converter can compute the outputs of `node` from constant inputs."""
    if is_constant_op(node):
        # In a function, the data may be an attribute that each call provides.
        return all(get_constant_tensor(value) is not None for value in node.outputs)
    return not node.domain and not get_subgraphs(node)
