"""Build a graph from copies of a model's ops, one for each time that an op runs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.execution.program import OUTPUT_NAMES_KEY
from graphlab.model import Model
from graphlab.model.annotations import copy_model_annotations
from graphlab.model.control_flow import format_tensor_key
from graphlab.model.graph import (
    UniqueNameGenerator,
    create_weight,
    get_defined_values,
    get_subgraphs,
    is_constant_op,
    walk_nodes,
)

_ORIGIN_KEY = "unrolled from"

type Scope = dict[ir.Value, ir.Value]
"""The flat value for each value of the model that one frame can read."""


class FramePath(NamedTuple):
    """Identifies a frame by names, so that it holds in another model with the same names."""

    call_stack: tuple[str, ...] = ()
    """The names of the enclosing ops, the outermost first."""
    iteration: tuple[int, ...] = ()
    name_prefix: str = ""
    """The enclosing function calls, as in 'block1/attention/'."""

    def enter_body(self, op_name: str, iteration: int | None, is_function_call: bool) -> FramePath:
        return FramePath(
            (*self.call_stack, op_name),
            self.iteration if iteration is None else (*self.iteration, iteration),
            f"{self.name_prefix}{op_name}/" if is_function_call else self.name_prefix,
        )

    def format_key(self, name: str | None) -> str:
        """The name of an op or a tensor of this frame in the flat graph."""
        return format_tensor_key(f"{self.name_prefix}{name}", self.iteration)


class Origin(NamedTuple):
    """The op of the model that a flat op is one execution of."""

    op_name: str
    frame_path: FramePath
    is_auxiliary: bool = False
    """Whether the flat op only slices or stacks tensors for the loop `op_name`."""


def get_origin(graph: Model, op_name: str) -> Origin:
    """The origin of an op of `graph`. Unless that is a flat graph, the op is its own origin."""
    node = graph.nodes.get(op_name)
    origin = node.meta.get(_ORIGIN_KEY) if node else None
    return origin or Origin(op_name, FramePath())


class FlatGraphBuilder:
    """The ops and tensors of the main graph keep their names."""

    def __init__(self, source: Model) -> None:
        self._source = source
        self._nodes: list[ir.Node] = []
        self._op_names = UniqueNameGenerator(node.name for node in source.graph)
        self._tensor_names = UniqueNameGenerator(source.values)
        self.inputs_by_source = {
            value: _copy_value(value, value.name) for value in source.graph.inputs
        }
        self._constants: Scope = {}
        """The weights and the outputs of Constant ops, which all frames share."""
        self._initializers = [
            value for value in self.inputs_by_source.values() if value.const_value is not None
        ]

    def map_value(self, scope: Scope, value: ir.Value) -> ir.Value:
        """The flat copy of `value`. A weight is copied when it is first read."""
        if value in scope:
            return scope[value]
        if value not in self._constants:
            name = value.name
            if value.graph is not self._source.graph:
                name = self._tensor_names.generate_name(str(name))
            self._constants[value] = _copy_value(value, name)
            if value.const_value is not None:
                self._initializers.append(self._constants[value])
        return self._constants[value]

    def copy_node(self, node: ir.Node, scope: Scope, path: FramePath) -> None:
        """Append a copy of `node`, and add its outputs to `scope`."""
        is_constant = is_constant_op(node)
        if is_constant and all(value in self._constants for value in node.outputs):
            return
        name = node.name
        outputs = [_copy_value(value, value.name) for value in node.outputs]
        if path.call_stack:
            name = self._op_names.generate_name(path.format_key(name))
            for value in outputs:
                if value.name:
                    value.name = self._tensor_names.generate_name(path.format_key(value.name))
        copy = ir.Node(
            node.domain,
            node.op_type,
            [None if value is None else self.map_value(scope, value) for value in node.inputs],
            self._copy_attributes(node, scope),
            overload=node.overload,
            outputs=outputs,
            version=node.version,
            name=name,
            metadata_props=dict(node.metadata_props),
        )
        copy.meta.update(node.meta)
        copy.meta[_ORIGIN_KEY] = Origin(str(node.name), path)
        self._nodes.append(copy)
        (self._constants if is_constant else scope).update(zip(node.outputs, outputs, strict=True))

    def add_constant(self, name: str, array: np.ndarray) -> ir.Value:
        weight = create_weight(self._tensor_names.generate_name(name), array)
        self._initializers.append(weight)
        return weight

    def add_auxiliary_op(
        self,
        op_type: str,
        inputs: Sequence[ir.Value],
        attributes: Mapping[str, Any],
        origin: Origin,
    ) -> ir.Value:
        """Append an op that the model does not have, and return its output."""
        requested_name = origin.frame_path.format_key(f"{origin.op_name}.{op_type}")
        name = self._op_names.generate_name(requested_name)
        output = ir.Value(name=self._tensor_names.generate_name(name))
        node = ir.node(op_type, inputs, attributes, outputs=[output], name=name)
        node.meta[_ORIGIN_KEY] = origin
        self._nodes.append(node)
        return output

    def build_model(self, outputs: Sequence[ir.Value]) -> Model:
        """The flat model. `outputs` has a flat value for each output of the source."""
        source = self._source.ir
        opset_imports: dict[str, int] = {}
        for function in source.functions.values():
            opset_imports.update(function.opset_imports)
        graph = ir.Graph(
            list(self.inputs_by_source.values()),
            outputs,
            nodes=self._nodes,
            initializers=self._initializers,
            opset_imports=opset_imports | source.opset_imports,
            name=source.graph.name,
        )
        graph.meta.update(source.graph.meta)
        graph.meta[OUTPUT_NAMES_KEY] = [value.name for value in source.graph.outputs]
        functions = list(source.functions.values())
        flat_ir = ir.Model(graph, ir_version=source.ir_version, functions=functions)
        flat_ir.meta.update(source.meta)
        copy_model_annotations(source, flat_ir)
        return dataclasses.replace(self._source, ir=flat_ir, measure_types=None, cache={})

    def _copy_attributes(self, node: ir.Node, scope: Scope) -> list[ir.Attr]:
        if not get_subgraphs(node):
            return list(node.attributes.values())
        attributes = []
        for name, attribute in node.attributes.items():
            if attribute.type is ir.AttributeType.GRAPH:
                attributes.append(ir.AttrGraph(name, self._copy_body(attribute.value, scope)))
            elif attribute.type is ir.AttributeType.GRAPHS:
                bodies = [self._copy_body(body, scope) for body in attribute.value]
                attributes.append(ir.AttrGraphs(name, bodies))
            else:
                attributes.append(attribute)
        return attributes

    def _copy_body(self, body: ir.Graph, scope: Scope) -> ir.Graph:
        """A copy of the body of an op that stays whole, which reads flat values."""
        copy = body.clone(allow_outer_scope_values=True)
        own_graphs = {copy, *copy.subgraphs()}
        for node in walk_nodes(copy):
            for index, value in enumerate(node.inputs):
                if value is not None and value.graph not in own_graphs:
                    node.replace_input_with(index, self.map_value(scope, value))
        # An unrolled iteration of the same body may have taken the names of its tensors.
        for graph in own_graphs:
            for value in get_defined_values(graph):
                if value.name and value.const_value is None:  # a weight's tensor is shared
                    value.name = self._tensor_names.generate_name(value.name)
        for source_graph, graph in zip(
            (body, *body.subgraphs()), (copy, *copy.subgraphs()), strict=True
        ):
            _relink_metadata(source_graph, graph)
        return copy


def _relink_metadata(source: ir.Graph, copy: ir.Graph) -> None:
    """A dialect may list a graph's values in its `meta`. Those of `copy` must be its own."""
    copies = dict(zip(get_defined_values(source), get_defined_values(copy), strict=True))
    for key, items in source.meta.items():
        if isinstance(items, list):
            copy.meta[key] = [
                copies.get(item, item) if isinstance(item, ir.Value) else item for item in items
            ]


def _copy_value(value: ir.Value, name: str | None) -> ir.Value:
    copy = ir.Value(name=name, type=value.type, shape=value.shape, const_value=value.const_value)
    copy.meta.update(value.meta)
    copy.metadata_props.update(value.metadata_props)
    return copy
