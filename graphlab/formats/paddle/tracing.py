"""A Paddle graph as a module that `torch.export` can trace.

Small constants and shapes stay NumPy object arrays of numbers or symbols, since axes and sizes must
be known while tracing. They become tensors only where an op needs one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from graphlab.formats.paddle import builtin_ops, registry  # noqa: F401  (registers the ops)
from graphlab.formats.paddle.builtin_ops.tensor_ops import SHAPE_ARITHMETIC_OPS
from graphlab.formats.torch import tensors
from graphlab.model import TensorType
from graphlab.model.graph import (
    get_implicit_inputs,
    get_input_values,
    get_output_values,
    get_subgraphs,
    walk_nodes,
)

type Values = dict[ir.Value, Any]
type TensorTuple = tuple[torch.Tensor, ...]

_CONSTANT_OPS = ("full", "full_int_array", "assign_value")
_MAX_FOLDED_CONSTANT_SIZE = 64
"""Enough for any shape or list of axes."""
_INDEX_TYPES = (ir.DataType.INT64, ir.DataType.INT32)
_PYTHON_NUMBER_TYPES = (int, float, bool)


class GraphModule(torch.nn.Module):
    """Each op runs in the submodule `ops[index]`, so export records each aten op's source."""

    def __init__(self, graph: ir.Graph) -> None:
        super().__init__()
        self.source = graph
        self.weights = {}
        """The graph's weights, by the names of their buffers."""
        for index, value in enumerate(graph.initializers.values()):
            assert value.const_value is not None
            name = f"weight{index}"
            self.weights[name] = value
            self.register_buffer(name, tensors.from_numpy(value.const_value.numpy()))
        self.ops = torch.nn.ModuleList(_OpScope() for _ in graph)
        self.constants = _fold_small_constants(graph)

    def forward(self, *inputs: torch.Tensor) -> Any:
        values: Values = self.constants | dict(zip(self.source.inputs, inputs, strict=True))
        values |= {value: getattr(self, name) for name, value in self.weights.items()}
        for node, scope in zip(self.source, self.ops, strict=True):
            scope(functools.partial(_trace_node, node, values))
        outputs = tuple(_get_tensor(value, values) for value in self.source.outputs)
        return outputs[0] if len(outputs) == 1 else outputs


class _OpScope(torch.nn.Module):
    def forward(self, trace_op: Callable[[], None]) -> None:
        trace_op()


def _fold_small_constants(graph: ir.Graph) -> Values:
    constants = {}
    for node in walk_nodes(graph):
        op_type = node.op_type.rstrip("_")
        if op_type not in _CONSTANT_OPS or len(node.outputs) != 1:
            continue
        size = TensorType.from_value(node.outputs[0]).size
        if size is not None and size <= _MAX_FOLDED_CONSTANT_SIZE:
            compute_outputs = registry.bind_function(node, registry.BUILTIN_OPS[op_type])
            (tensor,) = compute_outputs([None] * len(node.inputs))
            constants[node.outputs[0]] = np.array(tensor.tolist(), object).reshape(tensor.shape)
    return constants


def _trace_node(node: ir.Node, values: Values) -> None:
    outputs = get_output_values(node)
    is_folded = bool(outputs) and outputs[0] in values
    if not is_folded:
        values.update(zip(outputs, _compute_outputs(node, values), strict=True))


def _compute_outputs(node: ir.Node, values: Values) -> Sequence[Any]:
    function = registry.find_function(node)
    if function is None:
        return _trace_control_flow(node, values)
    inputs = get_input_values(node)
    if node.op_type in ("shape", "shape64"):
        return [np.array(list(values[inputs[0]].shape), object)]
    call_function = registry.bind_function(node, function)
    if _is_shape_arithmetic(node, values):
        results = call_function([values[value] for value in inputs])
        return [np.array(result, object) for result in results]
    scalar_inputs = registry.find_scalar_inputs(node, function)
    arguments = [
        values[value] if index in scalar_inputs else _get_tensor(value, values)
        for index, value in enumerate(inputs)
    ]
    return call_function(arguments)


def _is_shape_arithmetic(node: ir.Node, values: Values) -> bool:
    if node.op_type not in SHAPE_ARITHMETIC_OPS or node.outputs[0].dtype not in _INDEX_TYPES:
        return False
    for index, value in enumerate(get_input_values(node)):
        is_scale_factor = node.op_type == "scale" and index == 1  # a float even for integers
        has_index_type = value.dtype in _INDEX_TYPES or is_scale_factor
        if not has_index_type or not isinstance(values[value], np.ndarray):
            return False
    return True


def _get_tensor(value: ir.Value, values: Values) -> torch.Tensor:
    data = values[value]
    if not isinstance(data, np.ndarray):
        return data
    dtype = getattr(torch, str(TensorType.from_value(value).dtype))
    elements = data.ravel().tolist()
    if not elements:
        return torch.zeros(data.shape, dtype=dtype)
    is_uniform = _is_static_array(data) and all(element == elements[0] for element in elements)
    if len(elements) == 1 or is_uniform:
        return torch.full(data.shape, elements[0], dtype=dtype)
    scalars = [torch.full([], element, dtype=dtype) for element in elements]
    return torch.stack(scalars).reshape(data.shape)


def _is_static_array(data: Any) -> bool:
    """Whether `data` is an array of numbers, with no symbol among them."""
    if not isinstance(data, np.ndarray):
        return False
    return all(type(element) in _PYTHON_NUMBER_TYPES for element in data.flat)


def _trace_control_flow(node: ir.Node, values: Values) -> Sequence[Any]:
    """PyTorch's subgraphs take all that they read as operands, and must return new tensors."""
    condition, *carried = (_get_tensor(value, values) for value in filter(None, node.inputs))
    captured_values = [
        value for value in get_implicit_inputs(node) if not _is_static_array(values[value])
    ]
    operands = tuple(_get_tensor(value, values) for value in captured_values)
    functions = {
        name: _make_subgraph_function(graph, captured_values, values)
        for name, graph in get_subgraphs(node).items()
    }
    condition = condition.reshape([])
    if node.op_type == "if":
        branches = functions["true_block"], functions["false_block"]
        return torch.ops.higher_order.cond(condition, *branches, operands)

    # Paddle's body returns the next condition, so that is carried as the first loop variable.
    def get_condition(condition: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        return condition.clone()

    def run_iteration(_: torch.Tensor, *arguments: torch.Tensor) -> TensorTuple:
        next_condition, *next_carried = functions["body"](*arguments)
        return next_condition.reshape([]), *next_carried

    initial_state = (condition, *carried)
    return torch.ops.higher_order.while_loop(get_condition, run_iteration, initial_state, operands)[
        1:
    ]


def _make_subgraph_function(
    graph: ir.Graph, captured_values: list[ir.Value], outer_values: Values
) -> Callable[..., TensorTuple]:
    def run_subgraph(*arguments: torch.Tensor) -> TensorTuple:
        parameters = [*graph.inputs, *captured_values]
        values = outer_values | dict(zip(parameters, arguments, strict=True))
        for node in graph:
            _trace_node(node, values)
        return tuple(_get_tensor(value, values).clone() for value in graph.outputs)

    return run_subgraph
