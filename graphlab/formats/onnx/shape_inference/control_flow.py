"""How the inputs and outputs of an If, a Loop or a Scan relate to those of its subgraphs."""

from typing import NamedTuple

import onnx_ir as ir

from graphlab.formats.onnx.shape_inference.value_info import InferredValueInfo, SymbolicDim
from graphlab.model.graph import get_subgraphs

_LOOP_CONTROL_INPUT_COUNT = 2
"""The trip count and the condition come before the carried values."""


class CarriedValue(NamedTuple):
    """A tensor that each iteration passes to the next."""

    initial_value: ir.Value | None
    body_input: ir.Value
    body_output: ir.Value
    final_value: ir.Value | None


def is_loop(node: ir.Node) -> bool:
    return node.op_type in ("Loop", "Scan") and not node.domain and "body" in get_subgraphs(node)


def get_body_results(loop: ir.Node) -> list[ir.Value]:
    """The body's output for each output of `loop`. A Loop's body returns its condition first."""
    outputs = list(get_subgraphs(loop)["body"].outputs)
    return outputs[1:] if loop.op_type == "Loop" else outputs


def get_carried_values(loop: ir.Node) -> list[CarriedValue]:
    """The carried values of a Loop, or the states of a Scan. Empty if their counts disagree."""
    body = get_subgraphs(loop)["body"]
    if len(loop.inputs) != len(body.inputs):  # as in the first version of Scan
        return []
    if loop.op_type == "Loop":
        initial_values = loop.inputs[_LOOP_CONTROL_INPUT_COUNT:]
        body_inputs = body.inputs[_LOOP_CONTROL_INPUT_COUNT:]
    else:
        initial_values = loop.inputs[: -loop.attributes.get_int("num_scan_inputs", 0)]
        body_inputs = body.inputs[:]
    body_outputs = get_body_results(loop)
    if len(body_outputs) < len(initial_values):
        return []
    final_values = [*loop.outputs, *[None] * len(initial_values)]
    rows = zip(initial_values, body_inputs, body_outputs, final_values, strict=False)
    return [CarriedValue(*row) for row in rows]


def get_control_input_shape(body_input: ir.Value) -> tuple[int, ...]:
    """ONNX Runtime gives a Loop's counter and condition the rank that the body declares."""
    return (1,) if body_input.shape is not None and len(body_input.shape) else ()


def describe_scan_slice(scan_input: InferredValueInfo, axis: int) -> InferredValueInfo:
    """What the body of a Scan receives from `scan_input` in each iteration."""
    shape = scan_input.shape
    if shape is None or not -len(shape) <= axis < len(shape):
        return InferredValueInfo(scan_input.dtype)
    dims = list(shape)
    del dims[axis]
    return InferredValueInfo(scan_input.dtype, tuple(dims))


type SharedShape = tuple[SymbolicDim | None, ...] | None
"""None is a dimension, or a rank, in which two tensors may differ."""


def intersect_shapes(first: SharedShape, second: SharedShape) -> SharedShape:
    """What holds for a tensor that has one of the two shapes."""
    if first is None or second is None or len(first) != len(second):
        return None
    dim_pairs = zip(first, second, strict=True)
    return tuple(dim if dim == other_dim else None for dim, other_dim in dim_pairs)
