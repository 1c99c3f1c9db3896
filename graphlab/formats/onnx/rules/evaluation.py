"""Compute a tensor ahead of time, however it is derived from constants and static shapes."""

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.formats.onnx.rules.folding import UNBOUNDED_OUTPUT_OPS, run_kernel
from graphlab.formats.onnx.rules.sequences import find_sequence_elements
from graphlab.formats.onnx.shape_inference.value_info import is_static
from graphlab.model.graph import get_input_values, get_output_values, walk_nodes
from graphlab.rewriting.pass_types import NamedMatchFailure, require

_MAX_GENERATED_ELEMENTS = 2**20
"""Bounds the result of an op such as Range, whose inputs are small."""


class ConstantEvaluator:
    """Runs only the ops that a requested value depends on, each once. The graph is not changed."""

    def __init__(self, context: OnnxContext) -> None:
        self._context = context
        self._arrays: dict[ir.Value, np.ndarray] = {}

    def evaluate_scalar(self, value: ir.Value) -> int | float | bool:
        """The one element of `value`. Declines if it depends on the data of an input."""
        pending_values = [value]
        while pending_values:  # no recursion, since a counter passes through every iteration
            current_value = pending_values.pop()
            if current_value in self._arrays or self._load_known_array(current_value):
                continue
            node = current_value.producer()
            if node is None:
                raise NamedMatchFailure("it depends on the data of {name}", current_value)
            inputs = get_input_values(node)
            if missing_inputs := [item for item in inputs if item not in self._arrays]:
                pending_values += [current_value, *missing_inputs]
            else:
                self._require_evaluable(node)
                arrays = run_kernel(node, [self._arrays[item] for item in inputs], self._context)
                self._arrays.update(zip(get_output_values(node), arrays, strict=True))
        array = self._arrays[value]
        require(array.size == 1, f"{value.name!r} is not a scalar")
        return array.item()

    def _load_known_array(self, value: ir.Value) -> bool:
        """Store the data of `value` if it is known without its producer's inputs."""
        context = self._context
        producer = value.producer()
        if context.is_constant(value):
            self._arrays[value] = context.array(value)
        elif is_static(context.shape_analysis[value].symbolic_data):
            self._arrays[value] = context.get_static_data(value)
        elif producer is not None and context.is_produced_by(value, "SequenceLength"):
            elements = find_sequence_elements(producer.inputs[0], context)
            self._arrays[value] = np.array(len(elements), np.int64)
        return value in self._arrays

    def _require_evaluable(self, node: ir.Node) -> None:
        require(not self._context.is_random(node), "it depends on random numbers")
        for inner_node in walk_nodes([node]):
            is_safe = not inner_node.domain and inner_node.op_type != "Loop"
            require(is_safe, "it depends on a custom op or on another Loop")
            if inner_node.op_type in UNBOUNDED_OUTPUT_OPS:
                self._require_small_output(inner_node)

    def _require_small_output(self, node: ir.Node) -> None:
        element_count = self._context.get_element_count(node.outputs[0])
        is_small = element_count is not None and element_count <= _MAX_GENERATED_ELEMENTS
        require(is_small, f"it depends on a {node.op_type} whose result may be large")
