"""The ops that static quantization would break, and that therefore stay in float."""

import math
from collections.abc import Mapping
from typing import SupportsFloat

import onnx_ir as ir

from graphlab.deployment.quantization.calibration import Range
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.formats.onnx.rules.magnitudes import MAX_SAFE_MAGNITUDE, estimate_magnitude
from graphlab.model import Model
from graphlab.model.graph import get_constant_tensor, get_input_values, get_subgraphs, walk_nodes

_SOFTMAX_OPS = ("Softmax", "LogSoftmax")
_MASKING_OPS = frozenset(
    "Add Sub Mul Div Where Max Min Clip Cast Concat Pad Slice Gather Reshape Transpose Expand "
    "Squeeze Unsqueeze Flatten Identity".split()
)
"""The ops that may lie between a mask's fill value and its Softmax."""
_REQUANTIZING_OPS = ("Conv", "Gemm", "MatMul", "Add", "Mul")
"""In the operator form, each of these gives its output a range of its own."""


def find_mask_ops(model: Model, ranges: Mapping[str, Range]) -> set[str]:
    """The ops from a mask's fill value to its Softmax, and all others on infinite tensors.

    A range that includes the fill value rounds every score to 0. One that lacks it, because no
    sample is padded, clips the mask away. So the graph's constants count as well as the samples.
    """
    context = OnnxContext(model)

    def holds_fill_value(value: ir.Value) -> bool:
        if (tensor := get_constant_tensor(value)) is not None:
            return tensor.dtype.is_floating_point() and _is_fill_value(
                tensor.numpy().min(initial=0)
            )
        tensor_range = ranges.get(str(value.name))
        if tensor_range is None:
            return False
        if _is_fill_value(tensor_range.low):
            return True
        return estimate_magnitude(value, context).max_abs >= MAX_SAFE_MAGNITUDE

    nodes = list(walk_nodes(model.graph))
    infinite_names = {name for name, item in ranges.items() if not math.isfinite(item.max_abs)}
    mask_ops = set()
    masked_values: set[ir.Value] = set()
    softmax_ancestors = _find_softmax_ancestors(nodes)
    for node in nodes:
        inputs = get_input_values(node)
        if node in softmax_ancestors:
            if any(value in masked_values or holds_fill_value(value) for value in inputs):
                mask_ops.add(str(node.name))
                masked_values.update(node.outputs if node.op_type in _MASKING_OPS else ())
        if any(value.name in infinite_names for value in (*inputs, *node.outputs)):
            mask_ops.add(str(node.name))
    return mask_ops


def _is_fill_value(number: SupportsFloat) -> bool:
    return float(number) <= -MAX_SAFE_MAGNITUDE


def _find_softmax_ancestors(nodes: list[ir.Node]) -> set[ir.Node]:
    """Each Softmax, and the masking ops that lead to one."""
    ancestors: set[ir.Node] = set()
    for node in reversed(nodes):
        leads_to_softmax = node.op_type in _MASKING_OPS and ancestors.intersection(
            node.successors()
        )
        if node.op_type in _SOFTMAX_OPS or leads_to_softmax:
            ancestors.add(node)
    return ancestors


def find_size_arithmetic_ops(model: Model) -> set[str]:
    """The ops that compute with sizes and counters alone, where rounding would change a shape."""
    size_values: set[ir.Value] = set()
    size_ops = set()
    for node in walk_nodes(model.graph):
        if node.op_type == "Loop":
            size_values.update(body.inputs[0] for body in get_subgraphs(node).values())
        inputs = [value for value in get_input_values(node) if get_constant_tensor(value) is None]
        reads_only_sizes = bool(inputs) and size_values.issuperset(inputs)
        if node.op_type in ("Shape", "Size") or (reads_only_sizes and not _reads_matrix(node)):
            size_values.update(node.outputs)
            size_ops.add(str(node.name))
    return size_ops


def _reads_matrix(node: ir.Node) -> bool:
    """Such as a table of position embeddings, whose rows are data."""
    tensors = map(get_constant_tensor, node.inputs)
    return any(tensor is not None and len(tensor.shape) > 1 for tensor in tensors)


def find_uncalibrated_ops(
    model: Model, ranges: Mapping[str, Range], float_names: set[str]
) -> set[str]:
    """The ops with a float output that no sample computes, as in a branch that none takes."""
    return {
        str(node.name)
        for node in walk_nodes(model.graph)
        if any(value.name in float_names and value.name not in ranges for value in node.outputs)
    }


def find_unfusable_activations(model: Model) -> set[str]:
    """The operator form drops each Relu and Clip, even if its input's range does not clip."""
    names = set()
    for node in walk_nodes(model.graph):
        x = node.inputs[0] if node.op_type in ("Relu", "Clip") else None
        if x is None:
            continue
        producer = x.producer()
        has_own_range = producer is not None and producer.op_type in _REQUANTIZING_OPS
        if not has_own_range or len(x.uses()) > 1 or x.is_graph_output():
            names.add(str(node.name))
    return names


def find_ops_without_weights(model: Model) -> set[str]:
    """The ops that read no stored matrix, such as the product of queries and keys."""
    return {str(node.name) for node in walk_nodes(model.graph) if not _reads_matrix(node)}
