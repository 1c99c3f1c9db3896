"""Run Paddle's ops on PyTorch."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch

from graphlab.errors import GraphlabError
from graphlab.formats.paddle import builtin_ops, registry  # noqa: F401  (registers the ops)
from graphlab.formats.paddle.control_flow import find_control_flow
from graphlab.formats.paddle.dialect import DIALECT
from graphlab.formats.torch.device import TorchDeviceRuntime
from graphlab.model import Kernel, TensorType
from graphlab.model.control_flow import ControlFlow
from graphlab.model.graph import get_input_values, get_output_values, get_subgraphs
from graphlab.model.traits import Category

type SubgraphFunction = Callable[[dict[ir.Value, Any], Sequence[Any]], list[Any]]
"""Takes the data of the outer values, and the subgraph's arguments."""

_MAX_CHANNELS_LAST_FILTER_SIZE = 3000
"""With channels last a convolution is faster, but a longer sum rounds twice as much."""
_MATRIX_CATEGORIES = (Category.CONVOLUTION, Category.MATRIX_PRODUCT)


class PaddleOnTorchRuntime(TorchDeviceRuntime):
    """With `float64_sums`, convolutions and matrix products round only their results to float32."""

    def __init__(
        self,
        model: ir.Model,
        *,
        device: str | torch.device = "cpu",
        tf32: bool = False,
        float64_sums: bool = False,
    ) -> None:
        super().__init__(model, device=device, tf32=tf32)
        self._uses_float64_sums = float64_sums

    def create_kernel(self, node: ir.Node) -> Kernel:
        if node.op_type in registry.CONTROL_FLOW_OPS:
            return self._create_control_flow_kernel(node)
        bind_function = functools.cache(functools.partial(registry.bind_function, node))
        multiplies_matrices = DIALECT.get_traits(node).category in _MATRIX_CATEGORIES

        def run_op(*inputs: Any) -> Sequence[Any]:
            # Looked up on each call, so that a function that the user adds takes effect at once.
            function = registry.find_function(node)
            if function is None:
                raise GraphlabError(registry.describe_unsupported_ops(self.ir.graph))
            if multiplies_matrices and self._uses_float64_sums:
                return _call_in_float64(bind_function(function), inputs)
            if multiplies_matrices:
                with self.configure_precision():
                    return bind_function(function)(inputs)
            return [output.to(self.device) for output in bind_function(function)(inputs)]

        return run_op

    def find_control_flow(self, node: ir.Node) -> ControlFlow | None:
        return find_control_flow(node)

    def load_weight(self, tensor: ir.TensorProtocol) -> Any:
        weight = super().load_weight(tensor)
        if weight.dim() == 4 and self._uses_channels_last:
            return weight.contiguous(memory_format=torch.channels_last)
        return weight

    @functools.cached_property
    def _uses_channels_last(self) -> bool:
        """Each output passes its memory layout on, so this is decided for the whole model."""
        for value in self.ir.graph.initializers.values():
            shape = TensorType.from_value(value).shape or ()
            if len(shape) == 4 and math.prod(map(int, shape[1:])) > _MAX_CHANNELS_LAST_FILTER_SIZE:
                return False
        return True

    def _create_control_flow_kernel(self, node: ir.Node) -> Kernel:
        subgraphs = get_subgraphs(node)
        functions = {name: self._compile_subgraph(graph) for name, graph in subgraphs.items()}

        def run_control_flow(*inputs: Any) -> Sequence[Any]:
            outer_values = dict(zip(get_input_values(node), inputs, strict=True))
            condition, *carried_values = inputs[: len(node.inputs)]
            if node.op_type == "if":
                return functions["true_block" if condition else "false_block"](outer_values, [])
            while condition:
                condition, *carried_values = functions["body"](outer_values, carried_values)
            return carried_values

        return run_control_flow

    def _compile_subgraph(self, graph: ir.Graph) -> SubgraphFunction:
        instructions = [
            (self.create_kernel(node), get_input_values(node), get_output_values(node))
            for node in graph
        ]

        def run_subgraph(outer_values: dict[ir.Value, Any], arguments: Sequence[Any]) -> list[Any]:
            values = outer_values | dict(zip(graph.inputs, arguments, strict=True))
            for kernel, inputs, outputs in instructions:
                results = kernel(*map(values.__getitem__, inputs))
                values.update(zip(outputs, results, strict=True))
            return [values[value] for value in graph.outputs]

        return run_subgraph


def _call_in_float64(
    function: Callable[[Sequence[Any]], list[Any]], inputs: Sequence[Any]
) -> list[Any]:
    if inputs[0].dtype != torch.float32:
        return function(inputs)
    widened_inputs = [item.double() if item.is_floating_point() else item for item in inputs]
    return [output.float() for output in function(widened_inputs)]
