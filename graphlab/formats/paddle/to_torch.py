"""Lower a Paddle model to aten ops, by exporting the same functions that run it."""

import dataclasses
import re
from collections import defaultdict

import numpy as np
import onnx_ir as ir
import torch

from graphlab.errors import UnsupportedConversionError
from graphlab.formats.paddle import registry
from graphlab.formats.paddle.operation import get_operation
from graphlab.formats.paddle.tracing import GraphModule
from graphlab.formats.torch import live_programs, writer
from graphlab.formats.torch.calls import get_call
from graphlab.formats.torch.interface import get_interface
from graphlab.model import Lowering, Model, TensorType
from graphlab.model.graph import UniqueNameGenerator, get_output_values, walk_nodes

_MIN_DYNAMIC_SIZE = 2
"""Export treats a size of 1 as static."""
_DEFAULT_EXAMPLE_SHAPE = (_MIN_DYNAMIC_SIZE, 224, 224, 224, 224, 224)
_SOURCE_OP_SCOPE = re.compile(r"ops\.(\d+)")
_EMPTY_PATH_COMPONENT = re.compile(r"^\.+|\.+$|\.(?=\.)")
"""PyTorch reads the dots in a weight's name as a module path."""


def lower_model(model: Model) -> Lowering:
    if unsupported_nodes := registry.find_unsupported_nodes(model.graph):
        raise UnsupportedConversionError(
            f"{model.name} cannot be converted. {registry.describe_unsupported_ops(model.graph)}",
            op_names=registry.get_first_op_names(unsupported_nodes).values(),
        )
    module = GraphModule(model.graph)
    inputs = tuple(_make_example_tensor(model, value) for value in model.graph.inputs)
    dynamic_axes = tuple(map(_get_dynamic_axes, model.graph.inputs))
    dynamic_shapes = (dynamic_axes,) if inputs else None
    with writer.guard_export(model, "PyTorch"):
        program = torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes)
    lowered = live_programs.read_program(program, model.name, copy_weights=False)
    _restore_value_names(lowered.ir, model.graph, module.weights)
    lowered_nodes_by_source = _group_nodes_by_source(lowered.graph, model.graph)
    for source_node, lowered_nodes in lowered_nodes_by_source.items():
        _adopt_name_and_scope(lowered_nodes, source_node)
    return Lowering(lowered, lowered_nodes_by_source)


def _make_example_tensor(model: Model, value: ir.Value) -> torch.Tensor:
    """Only its shape and type matter."""
    dtype, declared_shape = TensorType.from_value(value)
    example = (model.example_inputs or {}).get(str(value.name), 0)
    example_shape = np.shape(example) or _DEFAULT_EXAMPLE_SHAPE
    shape = [
        dim if isinstance(dim, int) else max(size, _MIN_DYNAMIC_SIZE)
        for dim, size in zip(declared_shape or (), example_shape, strict=False)
    ]
    return torch.empty(shape, dtype=getattr(torch, str(dtype)))


def _get_dynamic_axes(value: ir.Value) -> dict[int, object]:
    shape = TensorType.from_value(value).shape or ()
    return {axis: torch.export.Dim.AUTO for axis, dim in enumerate(shape) if isinstance(dim, str)}


def _group_nodes_by_source(lowered: ir.Graph, source: ir.Graph) -> dict[ir.Node, list[ir.Node]]:
    """An op that export adds by itself goes with the op after it."""
    source_nodes = list(source)
    nodes_by_source: dict[ir.Node, list[ir.Node]] = defaultdict(list)
    source_index = -1
    for node in reversed(lowered):
        if match := _SOURCE_OP_SCOPE.match(get_call(node).scope):
            source_index = int(match[1])
        nodes_by_source[source_nodes[source_index]].insert(0, node)
    return nodes_by_source


def _adopt_name_and_scope(lowered_nodes: list[ir.Node], source_node: ir.Node) -> None:
    scope = get_operation(source_node).scope
    for node in walk_nodes(lowered_nodes):
        node.name = f"{source_node.name}.{node.name}"
        node.meta["call"] = dataclasses.replace(get_call(node), scope=scope, stack_trace="")


def _restore_value_names(lowered: ir.Model, source: ir.Graph, weights: dict[str, ir.Value]) -> None:
    """Give the inputs, the outputs and the weights their names in Paddle."""
    graph = lowered.graph
    source_input_names = {
        str(value.name): str(source_value.name)
        for value, source_value in zip(graph.inputs, source.inputs, strict=True)
    }
    source_io = dict(
        zip([*graph.inputs, *graph.outputs], [*source.inputs, *source.outputs], strict=True)
    )
    names = UniqueNameGenerator(value.name for value in source_io.values())
    inner_values = list(graph.initializers.values())
    for node in walk_nodes(graph):
        inner_values += get_output_values(node)
    for value in inner_values:
        if value not in source_io:
            name = weights.get(str(value.name), value).name
            value.name = names.generate_name(_EMPTY_PATH_COMPONENT.sub("_", str(name)))
    for value, source_value in source_io.items():
        value.name = source_value.name
    _rename_interface_inputs(lowered, source_input_names)


def _rename_interface_inputs(lowered: ir.Model, new_names: dict[str, str]) -> None:
    interface = get_interface(lowered)
    interface.arguments = {str(value.name): value for value in lowered.graph.inputs}
    interface.sources = {
        symbol: source._replace(name=new_names[source.name])
        for symbol, source in interface.sources.items()
    }
    interface.rules = [rule._replace(name=new_names[rule.name]) for rule in interface.rules]
