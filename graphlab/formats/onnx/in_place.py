"""The inputs that ONNX Runtime overwrites. Such a weight is state: not constant, nor shareable."""

import itertools
from collections.abc import Iterable

import onnx_ir as ir

from graphlab.formats.onnx.single_op import find_called_functions
from graphlab.model.graph import get_output_values, walk_nodes

_RUNNING_STATISTICS_INPUTS = (3, 4)
_ALIASING_OPS = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
"""ONNX Runtime may give the output of these the buffer of their first input."""


def get_updated_input_indices(node: ir.Node) -> tuple[int, ...]:
    """BatchNormalization in training mode overwrites its running mean and variance."""
    if node.op_type != "BatchNormalization" or node.domain:
        return ()
    training_mode = node.attributes.get("training_mode")
    if training_mode is not None and training_mode.value != 0:
        return _RUNNING_STATISTICS_INPUTS
    # Before opset 14, only the extra outputs indicate training.
    return _RUNNING_STATISTICS_INPUTS if len(get_output_values(node)) > 1 else ()


def has_in_place_updates(nodes: Iterable[ir.Node]) -> bool:
    """Whether one of `nodes`, or an op in their subgraphs, overwrites an input."""
    return any(map(get_updated_input_indices, walk_nodes(nodes)))


def may_update_inputs(model: ir.Model, node: ir.Node) -> bool:
    """Whether `node`, or an op in its subgraphs or functions, overwrites an input."""
    return has_in_place_updates(itertools.chain([node], *find_called_functions(model, node)))


def is_updated_in_place(model: ir.Model, value: ir.Value) -> bool:
    """Whether a run may overwrite `value`: directly, by an alias, or in a function or subgraph."""
    aliases = [value]
    for alias in aliases:
        for node, index in alias.uses():
            if updated_indices := get_updated_input_indices(node):
                if index in updated_indices:
                    return True
            elif may_update_inputs(model, node):
                return True
            elif node.op_type in _ALIASING_OPS and index == 0:
                aliases.append(node.outputs[0])
    return False
