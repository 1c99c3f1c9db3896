"""The rule for LSTM, GRU and RNN."""

import math
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.formats.c.calls import RECURRENT_PANEL_WIDTH
from graphlab.formats.c.lowering.layers import emit_linear
from graphlab.formats.c.lowering.lowerer import CLowerer
from graphlab.formats.c.lowering.strides import (
    AxisOrder,
    compute_strides,
    get_natural_order,
    permute_items,
)
from graphlab.formats.onnx.lowering import op_params
from graphlab.formats.onnx.lowering.lowerer import Blob
from graphlab.rewriting.context import get_optional_input
from graphlab.rewriting.pass_types import require, rule

_BIAS_INPUT = 3
_LENGTHS_INPUT = 4
_STATE_INPUTS = {"LSTM": (5, 6), "GRU": (5,), "RNN": (5,)}
_PEEPHOLES_INPUT = 7
_PEEPHOLE_COUNT = 3
_FINAL_STATE_COUNT = 2
_MAX_HIDDEN_SIZE = 8192
"""The kernel keeps four vectors of this size on the stack."""
_DEFAULT_ACTIVATIONS = {
    "LSTM": ["sigmoid", "tanh", "tanh"],
    "GRU": ["sigmoid", "tanh"],
    "RNN": ["tanh"],
}


class _Sizes(NamedTuple):
    steps: int
    batch: int
    hidden: int
    directions: int


@rule("LSTM", "GRU", "RNN")
def lower_recurrent(node: ir.Node, lowerer: CLowerer) -> list[Blob]:
    """W x + b does not depend on the state, so one linear layer computes it for all steps.

    The loop over the steps then multiplies only by R.
    """
    is_batch_first = node.attributes.get_int("layout", 0) == 1
    # The kernel has the batch as the second axis of its input and of its states.
    order = (1, 0, 2) if is_batch_first else (0, 1, 2)
    input_shape = lowerer.get_dims(node.inputs[0])
    direction_count, _, hidden_size = lowerer.get_dims(node.inputs[2])
    require(hidden_size <= _MAX_HIDDEN_SIZE, f"its hidden size is at most {_MAX_HIDDEN_SIZE:,}")
    sizes = _Sizes(input_shape[order[0]], input_shape[order[1]], hidden_size, direction_count)
    results = [
        _emit_direction(node, index, sizes, order, lowerer) for index in range(direction_count)
    ]

    # Joined, the results are [steps + 2, directions, batch, hidden].
    state_shape = (sizes.directions, sizes.batch, sizes.hidden)
    state_size = math.prod(state_shape)
    row_count = sizes.steps + _FINAL_STATE_COUNT
    joined = results[0]
    if len(results) > 1:
        widths = [sizes.batch * sizes.hidden] * len(results)
        joined = lowerer.emit_layer(
            "concat",
            *results,
            shape=[row_count, *state_shape],
            outer=row_count,
            count=2,
            widths=widths,
        )

    def emit_output(shape: tuple[int, ...], first_row: int, output_order: AxisOrder) -> Blob:
        strides = compute_strides(shape, get_natural_order(len(shape)))
        copy = lowerer.emit_copy(joined, shape, strides, first_row * state_size)
        return Blob(
            copy, tuple(shape[output_order.index(axis)] for axis in range(len(shape))), output_order
        )

    sequence_order = (1, 2, 0, 3) if is_batch_first else (0, 1, 2, 3)
    outputs = [emit_output((sizes.steps, *state_shape), 0, sequence_order)]
    for index in range(len(node.outputs) - 1):
        outputs.append(emit_output(state_shape, sizes.steps + index, order))
    return outputs


def _emit_direction(
    node: ir.Node, direction: int, sizes: _Sizes, order: AxisOrder, lowerer: CLowerer
) -> ir.Value:
    input_weight = lowerer.array(node.inputs[1])[direction]
    recurrent_weight = lowerer.array(node.inputs[2])[direction]
    bias, extra = _combine_biases(node, direction, sizes.hidden, lowerer)
    x = lowerer.arrange_value(node.inputs[0], order)
    gate_shape = [sizes.steps, sizes.batch, len(input_weight)]
    return lowerer.emit_layer(
        node.op_type.lower(),
        emit_linear(x, input_weight.T, bias, gate_shape, lowerer),
        lowerer.create_layer_weight("weight", _pack_recurrent_weight(recurrent_weight)),
        lowerer.create_layer_weight("extra", extra),
        _emit_initial_states(node, direction, sizes, order, lowerer),
        _get_lengths(node, sizes, lowerer),
        shape=[sizes.steps + _FINAL_STATE_COUNT, sizes.batch, sizes.hidden],
        steps=sizes.steps,
        batch=sizes.batch,
        hidden=sizes.hidden,
        **_parse_cell_options(node, direction),
    )


def _parse_cell_options(node: ir.Node, direction: int) -> dict[str, Any]:
    default_activations = _DEFAULT_ACTIVATIONS[node.op_type]
    count = len(default_activations)
    names = node.attributes.get_strings("activations") or []
    activations = [name.lower() for name in names[direction * count :][:count]]
    uses_relu = node.op_type == "RNN" and activations == ["relu"]
    is_supported = uses_relu or activations in ([], default_activations)
    require(is_supported, "only with its default activations, or an RNN's Relu")
    return {
        "is_reversed": int(direction == 1 or node.attributes.get_string("direction") == "reverse"),
        "couples_gates": node.attributes.get_int("input_forget", 0),
        "resets_after_product": int(node.attributes.get_int("linear_before_reset", 0) != 0),
        "uses_relu": int(uses_relu),
        "limit": node.attributes.get_float("clip", math.inf),
    }


def _combine_biases(
    node: ir.Node, direction: int, hidden_size: int, lowerer: CLowerer
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the bias of the linear layer, and the kernel's `extra` vector."""
    biases = op_params.get_optional_constant(node, _BIAS_INPUT, lowerer)
    if biases is None:
        input_bias = recurrent_bias = np.zeros(lowerer.get_dims(node.inputs[1])[1])
    else:
        input_bias, recurrent_bias = np.split(biases[direction], 2)
    bias = input_bias + recurrent_bias
    if node.op_type == "GRU":  # the reset gate may scale the recurrent bias of the last gate
        bias[-hidden_size:] = input_bias[-hidden_size:]
        return bias, recurrent_bias[-hidden_size:]
    peepholes = op_params.get_optional_constant(node, _PEEPHOLES_INPUT, lowerer)
    if peepholes is None:
        return bias, np.zeros(_PEEPHOLE_COUNT * hidden_size)
    return bias, peepholes[direction]


def _pack_recurrent_weight(weight: np.ndarray) -> np.ndarray:
    """[gates × hidden, hidden] as [gate, panel, hidden, outputs of the panel]."""
    hidden_size = weight.shape[1]
    gates = weight.reshape(-1, hidden_size, hidden_size)
    padded = np.pad(gates, [(0, 0), (0, -hidden_size % RECURRENT_PANEL_WIDTH), (0, 0)])
    return padded.reshape(len(gates), -1, RECURRENT_PANEL_WIDTH, hidden_size).swapaxes(2, 3)


def _emit_initial_states(
    node: ir.Node, direction: int, sizes: _Sizes, order: AxisOrder, lowerer: CLowerer
) -> ir.Value:
    """The direction's h, and after it an LSTM's c."""
    shape = [sizes.batch, sizes.hidden]
    state_size = math.prod(shape)
    states = []
    for index in _STATE_INPUTS[node.op_type]:
        value = get_optional_input(node, index)
        if value is None:
            states.append(lowerer.create_layer_weight("state", np.zeros(shape)))
            continue
        expected_shape = permute_items([sizes.directions, *shape], order)
        require(list(lowerer.get_dims(value)) == expected_shape, "its states must fit its input")
        all_directions = lowerer.arrange_value(value, order)
        states.append(
            lowerer.emit_copy(all_directions, shape, [sizes.hidden, 1], direction * state_size)
        )
    if len(states) == 1:
        return states[0]
    widths = [state_size] * len(states)
    return lowerer.emit_layer("concat", *states, shape=[2, *shape], outer=1, count=2, widths=widths)


def _get_lengths(node: ir.Node, sizes: _Sizes, lowerer: CLowerer) -> ir.Value:
    lengths = get_optional_input(node, _LENGTHS_INPUT)
    if lengths is None:
        return lowerer.create_layer_weight("lengths", np.full(sizes.batch, sizes.steps))
    require(lowerer.get_dims(lengths) == (sizes.batch,), "it needs a length for each sequence")
    return lowerer.arrange_value(lengths)


RULES = [lower_recurrent]
