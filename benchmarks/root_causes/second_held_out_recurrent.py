"""Held-out faults in a keyword spotter: a ReLU RNN, a bidirectional GRU and an LSTM."""

import numpy as np
import torch
from torch import nn

from root_causes.harness import FaultClass, set_attributes, transform_weights

INPUT_SIZE = 4
HIDDEN_SIZE = 6
BATCH_SIZE = 3


class KeywordSpotter(nn.Module):
    def __init__(self, mistake: str) -> None:
        super().__init__()
        self.mistake = mistake
        nonlinearity = "tanh" if mistake == "RNN nonlinearity" else "relu"
        is_batch_first = mistake != "batch_first ignored"
        self.rnn = nn.RNN(
            INPUT_SIZE, HIDDEN_SIZE, nonlinearity=nonlinearity, batch_first=is_batch_first
        )
        self.gru = nn.GRU(HIDDEN_SIZE, HIDDEN_SIZE, bidirectional=True)
        self.lstm = nn.LSTM(HIDDEN_SIZE, HIDDEN_SIZE)
        self.initial_state = nn.Parameter(torch.randn(2, BATCH_SIZE, HIDDEN_SIZE))
        self.head = nn.Linear(HIDDEN_SIZE, 3)

    def edit_weights(self) -> None:
        self.lstm.weight_ih_l0 *= 6  # so that gate inputs exceed the clip threshold

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        x = self.rnn(frames)[0].transpose(0, 1)
        state = None if self.mistake == "learned initial state dropped" else self.initial_state
        x, _ = self.gru(x, state)
        x = x[..., :HIDDEN_SIZE] + x[..., HIDDEN_SIZE:]
        if self.mistake == "directions averaged for summed":
            x = x / 2
        return self.head(self.lstm(x)[0])


def create_frames() -> tuple[torch.Tensor]:
    return (torch.randn(BATCH_SIZE, 5, INPUT_SIZE),)


def transpose_gate_blocks(weight: np.ndarray) -> np.ndarray:
    """Keep each square block in the (input, output) layout of Keras."""
    return weight.reshape(-1, HIDDEN_SIZE, HIDDEN_SIZE).swapaxes(1, 2).reshape(weight.shape)


_MODULE_FAULTS = {
    "RNN nonlinearity": "(?i)tanh.*relu|relu.*tanh",
    "batch_first ignored": "(?i)batch|layout|transpos|axes",
    "learned initial state dropped": "(?i)initial|state|zeros",
    "directions averaged for summed": r"(?i)applies div|averag|mean|0\.5|(by|with) 2\b",
}
_FILE_FAULTS = {
    "LSTM clip threshold": ("(?i)clip", set_attributes("LSTM", clip=3.0)),
    "recurrent blocks transposed": (
        r"(?i)transpos|permut|weight '\w+' differs",
        transform_weights("GRU", 0, {2: transpose_gate_blocks}),
    ),
}
FAULT_CLASSES = [
    *(
        FaultClass(name, KeywordSpotter, create_frames, cause)
        for name, cause in _MODULE_FAULTS.items()
    ),
    *(
        FaultClass(name, KeywordSpotter, create_frames, *item)
        for name, item in _FILE_FAULTS.items()
    ),
]
