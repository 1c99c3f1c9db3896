"""The rule for recurrent layers."""

import numpy as np
import onnx_ir as ir

from graphlab.formats.ncnn.layers import Direction
from graphlab.formats.ncnn.lowering.net import NetBuilder
from graphlab.formats.ncnn.lowering.views import MATRIX_VIEW, multiply_dims, require_single_sample
from graphlab.formats.onnx.lowering import op_params
from graphlab.formats.onnx.lowering.lowerer import Blob
from graphlab.formats.onnx.lowering.op_params import RecurrentInput
from graphlab.model.graph import is_unused
from graphlab.rewriting.context import get_optional_input
from graphlab.rewriting.pass_types import require, rule

_GATE_ORDERS = {
    "LSTM": [0, 2, 1, 3],  # from input, output, forget, cell to input, forget, output, cell
    "GRU": [1, 0, 2],  # from update, reset, new to reset, update, new
    "RNN": [0],
}
"""For each of ncnn's gates, its index in ONNX's weights."""
_DIRECTIONS = {
    "forward": Direction.FORWARD,
    "reverse": Direction.REVERSE,
    "bidirectional": Direction.BIDIRECTIONAL,
}


@rule(*_GATE_ORDERS)
def lower_recurrent(node: ir.Node, net: NetBuilder) -> list[Blob]:
    """The gates are put in ncnn's order, and ONNX's two biases are summed.

    The outputs of both directions are concatenated along the last axis.
    """
    _require_supported_options(node)
    x, input_weight_value, hidden_weight_value = node.inputs[:3]
    batch_axis = 0 if node.attributes.get_int("layout", 0) else 1
    require_single_sample(net.shape(x)[batch_axis])

    direction_count, _, hidden_size = net.get_static_shape(hidden_weight_value)
    gate_order = _GATE_ORDERS[node.op_type]
    gated_shape = (direction_count, len(gate_order), hidden_size, -1)
    input_weight = net.array(input_weight_value).reshape(gated_shape)[:, gate_order]
    hidden_weight = net.array(hidden_weight_value).reshape(gated_shape)[:, gate_order]
    bias = _convert_bias(node, direction_count, hidden_size, net)

    states = [get_optional_input(node, RecurrentInput.HIDDEN_STATE)]
    if node.op_type == "LSTM":
        states.append(get_optional_input(node, RecurrentInput.CELL_STATE))
    state_shape = (direction_count, hidden_size)
    blobs = [net.materialize_view(x, MATRIX_VIEW)]
    if not all(state is None or net.is_filled_with(state, 0) for state in states):
        for state in states:
            if state is None:
                blobs.append(net.emit_constant(np.zeros(state_shape), state_shape))
            else:
                blobs.append(net.materialize_shape(state, state_shape))

    step_count = multiply_dims(net.shape(x)[:-1])
    output_shapes = [(step_count, direction_count * hidden_size)]
    if not all(map(is_unused, node.outputs[1:])):
        output_shapes += [state_shape] * len(states)
    outputs = net.emit_multi_output_layer(
        node.op_type,
        blobs,
        len(output_shapes),
        weights=[input_weight, bias, hidden_weight],
        num_output=hidden_size,
        weight_data_size=input_weight.size,
        direction=_DIRECTIONS[node.attributes.get_string("direction", "forward")],
    )
    return list(map(Blob, outputs, output_shapes, strict=True))


def _require_supported_options(node: ir.Node) -> None:
    activations = list(node.attributes.get_strings("activations") or ())
    defaults = op_params.RECURRENT_ACTIVATIONS[node.op_type]
    bidirectional_defaults = defaults + defaults
    require(
        activations in ([], defaults, bidirectional_defaults), "only with the default activations"
    )
    has_unsupported_option = (
        get_optional_input(node, RecurrentInput.SEQUENCE_LENGTHS) is not None
        or get_optional_input(node, RecurrentInput.PEEPHOLE) is not None
        or node.attributes.get_int("input_forget")
        or "clip" in node.attributes
    )
    require(not has_unsupported_option, "not with sequence_lens, peepholes, input_forget or clip")
    if node.op_type == "GRU":
        require(
            node.attributes.get_int("linear_before_reset"),
            "it resets after the linear layer, as PyTorch's does",
        )


def _convert_bias(
    node: ir.Node, direction_count: int, hidden_size: int, net: NetBuilder
) -> np.ndarray:
    """ncnn's bias of [directions, gates, hidden], from ONNX's input and hidden biases."""
    gate_order = _GATE_ORDERS[node.op_type]
    shape = (direction_count, 2, len(gate_order), hidden_size)
    onnx_bias = op_params.get_optional_constant(node, RecurrentInput.BIAS, net)
    biases = np.zeros(shape) if onnx_bias is None else onnx_bias.reshape(shape)
    input_bias, hidden_bias = biases[:, :, gate_order].swapaxes(0, 1)
    summed_bias = input_bias + hidden_bias
    if node.op_type != "GRU":
        return summed_bias
    # The reset gate scales only the hidden bias of the last gate, so that gate keeps both biases.
    return np.hstack([summed_bias[:, :-1], input_bias[:, -1:], hidden_bias[:, -1:]])
