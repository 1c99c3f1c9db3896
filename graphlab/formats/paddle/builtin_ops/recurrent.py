"""The op `rnn`, which is all the layers of an LSTM, a GRU or a simple RNN."""

from collections.abc import Callable

import torch
from torch import Tensor

from graphlab.formats.paddle.registry import register_builtin_op, require_attribute

_FUNCTIONS: dict[str, Callable[..., tuple[Tensor, ...]]] = {
    "LSTM": torch.lstm,
    "GRU": torch.gru,
    "RNN_TANH": torch.rnn_tanh,
    "RNN_RELU": torch.rnn_relu,
}
_SATURATING_LOGIT = 1e4
"""Its sigmoid is exactly 1, and it fits in float16."""


@register_builtin_op
def rnn(
    x: Tensor,
    initial_states: list[Tensor],
    weights: list[Tensor],
    sequence_lengths: Tensor | None,
    dropout_state: Tensor | None,
    *,
    dropout_prob: float,
    is_bidirec: bool,
    input_size: int,
    hidden_size: int,
    num_layers: int,
    mode: str,
    seed: int,
    is_test: bool,
) -> tuple[Tensor, None, list[Tensor]]:
    """`x` is [time, batch, features]. The gates and their formulas are the same as PyTorch's."""
    require_attribute("mode", mode, *_FUNCTIONS)
    require_attribute("is_test", is_test or dropout_prob == 0 or num_layers == 1, True)
    cells = _group_weights_by_cell(weights)
    if sequence_lengths is None:
        output, *final_states = _run_cells(mode, x, initial_states, cells, is_bidirec)
        return output, None, final_states

    lengths = sequence_lengths.long()
    direction_count = 2 if is_bidirec else 1
    states_by_cell = []
    for layer in range(num_layers):
        outputs = []
        for direction in range(direction_count):
            index = layer * direction_count + direction
            states = [state[index : index + 1] for state in initial_states]
            sequences = _reverse_sequences(x, lengths) if direction else x
            output, states = _run_padded_cell(mode, sequences, states, cells[index], lengths)
            outputs.append(_reverse_sequences(output, lengths) if direction else output)
            states_by_cell.append(states)
        x = torch.cat(outputs, -1)
    return x, None, [torch.cat(states) for states in zip(*states_by_cell, strict=True)]


def _group_weights_by_cell(weights: list[Tensor]) -> list[list[Tensor]]:
    """Paddle lists both matrices of every cell, and then both biases of every cell."""
    first_bias = len(weights) // 2
    matrices, biases = weights[:first_bias], weights[first_bias:]
    return [
        matrices[start : start + 2] + biases[start : start + 2] for start in range(0, first_bias, 2)
    ]


def _run_cells(
    mode: str, x: Tensor, states: list[Tensor], cells: list[list[Tensor]], is_bidirectional: bool
) -> tuple[Tensor, ...]:
    """Returns the output, and then the final states."""
    # With a dynamic length, export loops over the steps, and the states' strides must not change.
    states = [state.clone(memory_format=torch.contiguous_format) for state in states]
    return _FUNCTIONS[mode](
        x,
        states if mode == "LSTM" else states[0],
        [weight for cell in cells for weight in cell],
        has_biases=True,
        num_layers=len(cells) // 2 if is_bidirectional else len(cells),
        dropout=0.0,
        train=False,
        bidirectional=is_bidirectional,
        batch_first=False,
    )


def _get_steps(x: Tensor) -> Tensor:
    """The index of each time step, as a column."""
    return torch.arange(x.shape[0], device=x.device).unsqueeze(1)


def _select_steps(x: Tensor, steps: Tensor) -> Tensor:
    """`steps` is [time, batch]: the time step to read for each position of the result."""
    return x.gather(0, steps.unsqueeze(-1).expand(-1, -1, x.shape[-1]))


def _reverse_sequences(x: Tensor, lengths: Tensor) -> Tensor:
    """Reverse each sequence within its length. The padding stays at the end."""
    steps = _get_steps(x)
    return _select_steps(x, torch.where(steps < lengths, lengths - 1 - steps, steps))


def _run_padded_cell(
    mode: str, x: Tensor, states: list[Tensor], cell: list[Tensor], lengths: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """The output is zero in the padding, and the states are those after each sequence's end."""
    is_padding = (_get_steps(x) >= lengths).unsqueeze(-1)
    x = x.masked_fill(is_padding, 0)
    if mode == "LSTM":
        # Only the last cell state is returned, so the padding must preserve it. One more input
        # feature, which is 1 in the padding, closes the input gate and opens the forget gate.
        x = torch.cat([x, is_padding.to(x.dtype)], -1)
        logit = x.new_full([states[0].shape[-1], 1], _SATURATING_LOGIT)
        gate_column = torch.cat([-logit, logit, torch.zeros_like(logit), torch.zeros_like(logit)])
        cell = [torch.cat([cell[0], gate_column], 1), *cell[1:]]
    output, _, *cell_states = _run_cells(mode, x, states, [cell], is_bidirectional=False)
    hidden_state = _select_steps(torch.cat([states[0], output]), lengths.unsqueeze(0))
    return output.masked_fill(is_padding, 0), [hidden_state, *cell_states]
