"""Recurrent layers as ONNX's LSTM, GRU and RNN, on padded batches and on packed sequences.

A packed sequence holds the valid tokens of a padded [time, batch] tensor in row-major order.
`batch_sizes[t]` counts those of step t, and the batch is sorted by decreasing length.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphlab.formats.torch import private_api
from graphlab.formats.torch.decompositions.table import align_with_axis, aten, decomposes_each
from graphlab.formats.torch.packed_sequences import find_batch_size, set_batch_size
from graphlab.formats.torch.recurrent import RECURRENT_OPS, States, list_states


class _Cell(NamedTuple):
    op_type: str
    gate_order: tuple[int, ...]
    """For each of ONNX's gates, its index among PyTorch's."""
    activation: str | None = None


_CELLS = {
    aten.lstm: _Cell("LSTM", (0, 3, 1, 2)),
    aten.gru: _Cell("GRU", (1, 0, 2)),
    aten.rnn_tanh: _Cell("RNN", (0,), "Tanh"),
    aten.rnn_relu: _Cell("RNN", (0,), "Relu"),
}


@decomposes_each(aten.rnn_tanh.input, aten.rnn_relu.input)
def run_padded_layers(op: Any, x: Tensor, states: States, *options: Any) -> Any:
    """The exporter unrolls these, which makes the length static."""
    parameters, _, layer_count, _, _, _, is_batch_first = options
    x = x.transpose(0, 1) if is_batch_first else x
    cell = _CELLS[op.overloadpacket]
    y, *final_states = _run_layers(cell, x, None, list_states(states), parameters, layer_count)
    return y.transpose(0, 1) if is_batch_first else y, *final_states


@decomposes_each(aten.lstm.input)
def unroll_projected_lstm(op: Any, x: Tensor, states: Sequence[Tensor], *options: Any) -> Any:
    """ONNX's LSTM has no projection."""
    if not _has_projection(states):
        return NotImplemented
    return private_api.run_composite_kernel(op, x, states, *options)


def _has_projection(states: Sequence[Tensor]) -> bool:
    return states[0].shape[-1] != states[-1].shape[-1]


def _run_layers(
    cell: _Cell,
    x: Tensor,
    lengths: Tensor | None,
    states: list[Tensor],
    parameters: Sequence[Tensor],
    layer_count: int,
) -> list[Tensor]:
    """The last layer's output for `x` of shape [time, batch, features], and the final states."""
    direction_count = states[0].shape[0] // layer_count
    parameters_per_cell = len(parameters) // states[0].shape[0]
    cell_parameters = list(itertools.batched(parameters, parameters_per_cell, strict=True))
    final_states = []
    for layer in range(layer_count):
        rows = slice(layer * direction_count, (layer + 1) * direction_count)
        initial_states = [state[rows] for state in states]
        x, *layer_states = _run_layer(cell, x, lengths, initial_states, cell_parameters[rows])
        final_states.append(layer_states)
    return [x, *(torch.cat(parts) for parts in zip(*final_states, strict=True))]


def _run_layer(
    cell: _Cell,
    x: Tensor,
    lengths: Tensor | None,
    states: list[Tensor],
    parameters_by_direction: Sequence[Sequence[Tensor]],
) -> list[Tensor]:
    input_weights, hidden_weights, *biases = (
        _stack_directions(parameters, cell.gate_order)
        for parameters in zip(*parameters_by_direction, strict=True)
    )
    direction_count, _, hidden_size = states[0].shape
    attributes: dict[str, Any] = {
        "hidden_size": hidden_size,
        "direction": "bidirectional" if direction_count == 2 else "forward",
    }
    if cell.activation:
        attributes["activations"] = [cell.activation] * direction_count
    if cell.op_type == "GRU":
        attributes["linear_before_reset"] = 1
    bias = torch.cat(biases, 1) if biases else None
    y, *final_states = torch.onnx.ops.symbolic_multi_out(
        cell.op_type,
        [x, input_weights, hidden_weights, bias, lengths, *states],
        attributes,
        dtypes=[x.dtype] * (1 + len(states)),
        shapes=[(x.shape[0], *states[0].shape), *(state.shape for state in states)],
    )
    return [y.transpose(1, 2).flatten(2), *final_states]


def _stack_directions(parameters: Sequence[Tensor], gate_order: Sequence[int]) -> Tensor:
    gates = torch.stack(list(parameters)).chunk(len(gate_order), 1)
    return torch.cat([gates[index] for index in gate_order], 1)


# Packed sequences


def _make_token_mask(lengths: Tensor, step_count: int) -> Tensor:
    return torch.arange(step_count)[:, None] < lengths


def _compute_lengths(batch_sizes: Tensor, batch_size: int) -> Tensor:
    return (torch.arange(batch_size) < batch_sizes[:, None]).sum(0)


def _select_rows(x: Tensor, mask: Tensor) -> Tensor:
    rows = mask.flatten().nonzero()[:, 0]
    private_api.assert_size(rows.shape[0] >= 1)
    return x.flatten(0, mask.dim() - 1).index_select(0, rows)


def _spread_tokens(data: Tensor, mask: Tensor, padding_value: float) -> Tensor:
    """The inverse of `_select_rows`."""
    rows = mask.flatten().long().cumsum(0) - 1
    is_token = align_with_axis(mask.flatten(), 0, data.dim())
    tokens = data.index_select(0, rows).masked_fill(~is_token, padding_value)
    return tokens.unflatten(0, mask.shape)


def _pack_sequence(x: Tensor, lengths: Tensor, is_batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if is_batch_first else x
    mask = _make_token_mask(lengths, x.shape[0])
    token_counts = mask.sum(1)
    batch_sizes = _select_rows(token_counts, token_counts > 0)
    set_batch_size(batch_sizes, lengths.shape[0])
    return _select_rows(x, mask), batch_sizes


def _pad_sequence(
    data: Tensor, batch_sizes: Tensor, is_batch_first: bool, padding_value: float, length: int
) -> tuple[Tensor, Tensor]:
    batch_size = find_batch_size(batch_sizes)
    if batch_size is None:
        batch_size = torch.sym_int(batch_sizes[0].item())
    lengths = _compute_lengths(batch_sizes, batch_size)
    padded = _spread_tokens(data, _make_token_mask(lengths, length), padding_value)
    return padded.transpose(0, 1) if is_batch_first else padded, lengths


def _run_packed_layers(
    cell: _Cell, data: Tensor, batch_sizes: Tensor, states: States, *options: Any
) -> tuple[Tensor, ...]:
    parameters, _, layer_count, *_ = options
    initial_states = list_states(states)
    if _has_projection(initial_states):
        raise NotImplementedError("ONNX has no LSTM with proj_size for a packed sequence")
    lengths = _compute_lengths(batch_sizes, initial_states[0].shape[1])
    mask = _make_token_mask(lengths, batch_sizes.shape[0])
    x = _spread_tokens(data, mask, 0)
    y, *final_states = _run_layers(cell, x, lengths.int(), initial_states, parameters, layer_count)
    tokens = _select_rows(y, mask)
    private_api.assert_size(tokens.shape[0] == data.shape[0])
    return tokens, *final_states


PACKED_SEQUENCE_SUBSTITUTES: dict[str, Callable[..., Any]] = {
    str(private_api.PACK_OP): _pack_sequence,
    str(private_api.UNPACK_OP): _pad_sequence,
    **{str(op.data): functools.partial(_run_packed_layers, _CELLS[op]) for op in RECURRENT_OPS},
}
"""For a `SubstitutionMode`: `torch.export` fails on these ops before any table applies."""
