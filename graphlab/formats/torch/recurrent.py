"""Trace recurrent ops without unrolling them, which is slow and makes the length static."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from graphlab.formats.torch import private_api

type States = Tensor | Sequence[Tensor]
"""The hidden state, or for an LSTM the hidden state and the cell state."""

_aten = torch.ops.aten

RECURRENT_OPS = (_aten.lstm, _aten.gru, _aten.rnn_tanh, _aten.rnn_relu)
"""The overload `input` of each takes a padded batch, and `data` a packed one."""


@contextlib.contextmanager
def keep_sequence_lengths_dynamic() -> Iterator[None]:
    """A context for `torch.export.export`. The caller must hold `TRACING_LOCK`."""
    with contextlib.ExitStack() as stack:
        for op in RECURRENT_OPS:
            stack.enter_context(private_api.override_shape_inference(op.input, _infer_outputs))
        yield


def list_states(states: States) -> list[Tensor]:
    return [states] if isinstance(states, Tensor) else list(states)


def create_empty_outputs(x: Tensor, states: States, is_bidirectional: bool) -> list[Tensor]:
    """Tensors with the shapes of a recurrent op's output sequence and final states."""
    initial_states = list_states(states)
    width = initial_states[0].shape[-1] * (2 if is_bidirectional else 1)
    final_states = [state.new_empty(state.shape) for state in initial_states]
    return [x.new_empty(*x.shape[:-1], width), *final_states]


def _infer_outputs(x: Tensor, states: States, *options: Any) -> tuple[Tensor, ...]:
    *_, is_bidirectional, is_batch_first = options
    if not is_batch_first:
        return tuple(create_empty_outputs(x, states, is_bidirectional))
    # The strides must be the kernel's, or the tracer would omit a call of `contiguous`.
    output, *final_states = create_empty_outputs(x.transpose(0, 1), states, is_bidirectional)
    return output.transpose(0, 1), *final_states
