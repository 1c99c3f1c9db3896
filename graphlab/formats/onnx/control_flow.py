"""If, Loop, Scan and calls of local functions, as sequences of executions of their bodies.

Where ONNX Runtime departs from the specification, these follow ONNX Runtime.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from graphlab.formats.onnx import in_place, single_op
from graphlab.model.control_flow import (
    BodyCall,
    BodyCalls,
    ControlFlow,
    Tensor,
    TensorOperations,
    create_branch,
)
from graphlab.model.graph import get_attributes, get_subgraphs, walk_nodes

_FIRST_UNBATCHED_SCAN_OPSET = 9
"""The Scan of opset 8 also loops over a batch axis."""
_AXES_INPUT_OPSET = 13
_LOOP_CONTROL_INPUT_COUNT = 2
"""A Loop and its body take a counter and a condition before the carried values."""


def find_control_flow(model: ir.Model, node: ir.Node) -> ControlFlow | None:
    """How `node` runs its bodies. None if it has none, or if it must run as one op."""
    function = model.functions.get(node.op_identifier()) if model.functions else None
    subgraphs = get_subgraphs(node)
    if function is None and (node.domain or not subgraphs):
        return None
    if in_place.may_update_inputs(model, node):
        return None
    if function is None and node.op_type == "If":
        return _describe_if(node, subgraphs)
    if single_op.is_random(model, node):  # a pure kernel would repeat its draws in each frame
        return None
    if function is not None:
        return _describe_function_call(model, node, function)
    if "body" not in subgraphs:
        return None
    opset = model.opset_imports.get("", _AXES_INPUT_OPSET)
    if node.op_type == "Loop":
        return _describe_loop(node, subgraphs["body"], opset)
    if node.op_type == "Scan" and opset >= _FIRST_UNBATCHED_SCAN_OPSET:
        return _describe_scan(node, subgraphs["body"], opset)
    return None


# An op that does not fit its bodies gets no description, so that its kernel reports the error.


def _describe_if(node: ir.Node, subgraphs: dict[str, ir.Graph]) -> ControlFlow | None:
    if subgraphs.keys() != {"then_branch", "else_branch"} or not any(node.inputs[:1]):
        return None
    for body in subgraphs.values():
        if body.inputs or len(body.outputs) != len(node.outputs):
            return None
    return create_branch(subgraphs["then_branch"], subgraphs["else_branch"])


def _describe_loop(node: ir.Node, body: ir.Graph, opset: int) -> ControlFlow | None:
    carried_count = len(node.inputs) - _LOOP_CONTROL_INPUT_COUNT
    if carried_count < 0 or len(body.inputs) != len(node.inputs):
        return None
    if len(body.outputs) != len(node.outputs) + 1 or len(node.outputs) < carried_count:
        return None
    if any(isinstance(value.type, ir.OptionalType) for value in body.inputs):
        return None  # the Loop itself wraps a carried value in an optional
    return ControlFlow([body], functools.partial(_drive_loop, node, body, opset))


def _describe_scan(node: ir.Node, body: ir.Graph, opset: int) -> ControlFlow | None:
    scanned_count = get_attributes(node).get("num_scan_inputs")
    if not isinstance(scanned_count, int) or not 0 < scanned_count <= len(node.inputs):
        return None
    if len(body.inputs) != len(node.inputs) or len(body.outputs) != len(node.outputs):
        return None
    return ControlFlow([body], functools.partial(_drive_scan, node, body, opset))


def _describe_function_call(
    model: ir.Model, node: ir.Node, function: ir.Function
) -> ControlFlow | None:
    if len(node.inputs) > len(function.inputs) or len(node.outputs) > len(function.outputs):
        return None
    if _is_recursive(model, function):
        return None
    body = _instantiate_function(node, function)

    def drive_call(operations: TensorOperations, inputs: list[Tensor]) -> BodyCalls:
        pairs = zip(node.inputs, inputs, strict=True)
        outputs = yield BodyCall(body, [tensor for value, tensor in pairs if value is not None])
        return outputs

    return ControlFlow([body], drive_call, is_function_call=True)


def _is_recursive(model: ir.Model, function: ir.Function) -> bool:
    return any(function in single_op.find_called_functions(model, node) for node in function)


def _instantiate_function(call: ir.Node, function: ir.Function) -> ir.Graph:
    """A copy of the body of `function`, with the attributes of `call` and only its inputs."""
    body = function.graph.clone()
    provided_attributes = {**function.attributes, **call.attributes}
    for node in walk_nodes(body):
        for name, attribute in list(node.attributes.items()):
            if not attribute.is_ref():
                continue
            provided = provided_attributes.get(str(attribute.ref_attr_name))
            if provided is None or provided.value is None:
                del node.attributes[name]
            else:
                node.attributes[name] = ir.Attr(name, provided.type, provided.value)
    for parameter, argument in itertools.zip_longest(list(body.inputs), call.inputs):
        if argument is not None:
            continue
        for consumer, index in parameter.uses():
            consumer.replace_input_with(index, None)
        body.inputs.remove(parameter)
    return body


def _drive_loop(
    node: ir.Node, body: ir.Graph, opset: int, operations: TensorOperations, inputs: list[Tensor]
) -> BodyCalls:
    trip_count, condition, *carried_values = inputs
    counter_input, condition_input = body.inputs[:_LOOP_CONTROL_INPUT_COUNT]
    iterations: Iterable[int] = itertools.count()
    if node.inputs[0] is not None:
        iterations = range(operations.read_scalar(trip_count))
    if node.inputs[1] is not None and not operations.read_scalar(condition):
        return None
    condition = operations.create_constant(_create_scalar(np.True_, condition_input))
    scan_rows = []
    for iteration in iterations:
        counter = operations.create_constant(_create_scalar(np.int64(iteration), counter_input))
        condition, *outputs = yield BodyCall(body, [counter, condition, *carried_values], iteration)
        scan_rows.append(outputs[len(carried_values) :])
        carried_values = outputs[: len(carried_values)]
        if not operations.read_scalar(condition):
            break
    if not scan_rows:
        return None
    columns = zip(*scan_rows, strict=True)
    return [*carried_values, *(_stack_tensors(operations, items, 0, opset) for items in columns)]


def _create_scalar(number: np.generic, body_input: ir.Value) -> np.ndarray:
    """ONNX Runtime gives a counter or a condition one axis if the body declares any."""
    has_axes = body_input.shape is not None and len(body_input.shape) > 0
    return np.array([number] if has_axes else number)


def _drive_scan(
    node: ir.Node, body: ir.Graph, opset: int, operations: TensorOperations, inputs: list[Tensor]
) -> BodyCalls:
    attributes = get_attributes(node)
    state_count = len(inputs) - attributes["num_scan_inputs"]
    states = inputs[:state_count]
    sequences = inputs[state_count:]
    input_axes = attributes.get("scan_input_axes", [0] * len(sequences))
    input_directions = attributes.get("scan_input_directions", [0] * len(sequences))
    length = operations.get_shape(sequences[0])[input_axes[0]]
    if not length:
        return None
    scan_rows = []
    for iteration in range(length):
        items = []
        for sequence, axis, is_reversed in zip(
            sequences, input_axes, input_directions, strict=True
        ):
            index = np.array(length - 1 - iteration if is_reversed else iteration, np.int64)
            gather_inputs = [sequence, operations.create_constant(index)]
            items.append(operations.apply_op("Gather", gather_inputs, axis=axis))
        outputs = yield BodyCall(body, [*states, *items], iteration)
        states = outputs[:state_count]
        scan_rows.append(outputs[state_count:])

    columns = list(zip(*scan_rows, strict=True))
    output_axes = attributes.get("scan_output_axes", [0] * len(columns))
    output_directions = attributes.get("scan_output_directions", [0] * len(columns))
    scan_outputs = []
    for column, axis, is_reversed in zip(columns, output_axes, output_directions, strict=True):
        ordered_items = column[::-1] if is_reversed else column
        scan_outputs.append(_stack_tensors(operations, ordered_items, axis, opset))
    return [*states, *scan_outputs]


def _stack_tensors(
    operations: TensorOperations, items: Sequence[Tensor], axis: int, opset: int
) -> Tensor:
    if opset < _AXES_INPUT_OPSET:
        rows = [operations.apply_op("Unsqueeze", [item], axes=(axis,)) for item in items]
    else:
        axes = operations.create_constant(np.array([axis], np.int64))
        rows = [operations.apply_op("Unsqueeze", [item, axes]) for item in items]
    return operations.apply_op("Concat", rows, axis=axis)
