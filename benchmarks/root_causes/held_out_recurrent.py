"""Held-out faults in a stateful LSTM, a backward RNN and an unrolled GRU decoder."""

import numpy as np
import torch
from torch import nn

from root_causes.harness import FaultClass, set_attributes, transform_weights

INPUT_SIZE = 4
HIDDEN_SIZE = 5
BATCH_SIZE = 3
DECODER_STEP_COUNT = 2


class GruCell(nn.Module):
    def __init__(self, mistake: str) -> None:
        super().__init__()
        self.mistake = mistake
        self.reset = nn.Linear(2 * HIDDEN_SIZE, HIDDEN_SIZE)
        self.update = nn.Linear(2 * HIDDEN_SIZE, HIDDEN_SIZE)
        self.candidate = nn.Linear(2 * HIDDEN_SIZE, HIDDEN_SIZE)

    def forward(self, x: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
        features = torch.cat([x, state], 1)
        reset = self.reset(features).sigmoid()
        update = self.update(features).sigmoid()
        candidate = self.candidate(torch.cat([x, reset * state], 1)).tanh()
        if self.mistake == "update gate convention":
            return (1 - update) * state + update * candidate
        return (1 - update) * candidate + update * state


class Forecaster(nn.Module):
    def __init__(self, mistake: str) -> None:
        super().__init__()
        self.mistake = mistake
        self.lstm = nn.LSTM(INPUT_SIZE, HIDDEN_SIZE)
        self.backward_rnn = nn.RNN(HIDDEN_SIZE, HIDDEN_SIZE)
        self.decoder = GruCell(mistake)
        self.head = nn.Linear(HIDDEN_SIZE, 2)

    def forward(self, x: torch.Tensor, hidden: torch.Tensor, cell: torch.Tensor) -> torch.Tensor:
        if self.mistake == "initial states swapped":
            hidden, cell = cell, hidden
        x, (hidden, cell) = self.lstm(x, (hidden, cell))
        x, _ = self.backward_rnn(x.flip(0))
        if self.mistake != "backward output not reversed":
            x = x.flip(0)
        state = (cell if self.mistake == "cell state for the hidden state" else hidden)[0]
        for step in range(DECODER_STEP_COUNT):
            state = self.decoder(x[step], state)
        return self.head(state)


def create_sequence_and_states() -> tuple[torch.Tensor, ...]:
    hidden, cell = (torch.randn(1, BATCH_SIZE, HIDDEN_SIZE) for _ in range(2))
    return torch.randn(4, BATCH_SIZE, INPUT_SIZE), hidden, cell


def duplicate_summed_bias(bias: np.ndarray) -> np.ndarray:
    """Write the sum of the input and recurrent biases to both halves of ONNX's `B`."""
    input_bias, recurrent_bias = np.split(bias, 2, axis=1)
    return np.tile(input_bias + recurrent_bias, 2)


_MODULE_FAULTS = {
    "initial states swapped": "(?i)swap|exchang|it reads|initial",
    "cell state for the hidden state": "(?i)cell|hidden|it reads|wrong tensor|instead of",
    "backward output not reversed": "(?i)flip|revers",
    "update gate convention": "(?i)swap|exchang|it reads|1 ?- ?|complement|negat|update gate",
}
_FILE_FAULTS = {
    "hard sigmoid gates": (
        "(?i)hard.?sigmoid|activations",
        set_attributes(
            "LSTM",
            activations=["HardSigmoid", "Tanh", "Tanh"],
            activation_alpha=[0.2],
            activation_beta=[0.5],
        ),
    ),
    "bias added twice": (
        r"(?i)bias|twice|doubl|scaled by 2|weight '\w+' differs",
        transform_weights("LSTM", 0, {3: duplicate_summed_bias}),
    ),
}
FAULT_CLASSES = [
    *(
        FaultClass(name, Forecaster, create_sequence_and_states, cause)
        for name, cause in _MODULE_FAULTS.items()
    ),
    *(
        FaultClass(name, Forecaster, create_sequence_and_states, *item)
        for name, item in _FILE_FAULTS.items()
    ),
]
