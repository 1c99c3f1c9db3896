"""Faults in a bidirectional LSTM that a GRU follows."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from root_causes.harness import FaultClass, set_attributes, transform_weights

HIDDEN_SIZE = 6


class Tagger(nn.Module):
    def __init__(self, mistake: str) -> None:
        super().__init__()
        self.mistake = mistake
        self.lstm = nn.LSTM(5, HIDDEN_SIZE, bidirectional=True)
        self.gru = nn.GRU(2 * HIDDEN_SIZE, HIDDEN_SIZE)
        self.head = nn.Linear(HIDDEN_SIZE, 4)

    def edit_weights(self) -> None:
        if self.mistake == "forget bias":
            for bias in (self.lstm.bias_ih_l0, self.lstm.bias_ih_l0_reverse):
                bias[HIDDEN_SIZE : 2 * HIDDEN_SIZE] += 1
        if self.mistake == "missing recurrent bias":
            self.gru.bias_hh_l0.zero_()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x, _ = self.gru(self.lstm(x)[0])
        return self.head(x[0 if self.mistake == "first step for the last" else -1])


def create_sequence() -> tuple[torch.Tensor]:
    return (torch.randn(7, 2, 5),)


def reorder_gates(order: list[int]) -> dict[int, Callable[[np.ndarray], np.ndarray]]:
    def reorder_blocks(weight: np.ndarray) -> np.ndarray:
        block_size = HIDDEN_SIZE * (weight.shape[2] if weight.ndim == 3 else 1)
        return weight.reshape(-1, len(order), block_size)[:, order].reshape(weight.shape)

    return dict.fromkeys((1, 2, 3), reorder_blocks)


_MODULE_FAULTS = {
    "forget bias": "forget gate's bias",
    "missing recurrent bias": r"weight '\w+' (differs|is all zeros)",
    "first step for the last": r"is 0.*(-1|6)",
}
_FILE_FAULTS = {
    "LSTM gate order": (
        "gate order is input, forget, cell, output",
        transform_weights("LSTM", 0, reorder_gates([0, 2, 3, 1])),
    ),
    "GRU gate order": (
        "gate order is reset, update, new",
        transform_weights("GRU", 0, reorder_gates([1, 0, 2])),
    ),
    "swapped directions": (
        "direction",
        transform_weights("LSTM", 0, dict.fromkeys((1, 2, 3), lambda weight: weight[::-1])),
    ),
    "reset before the product": (
        "linear_before_reset",
        set_attributes("GRU", linear_before_reset=0),
    ),
    "reversed GRU": ("direction is reverse", set_attributes("GRU", direction="reverse")),
}
FAULT_CLASSES = [
    *(FaultClass(name, Tagger, create_sequence, cause) for name, cause in _MODULE_FAULTS.items()),
    *(FaultClass(name, Tagger, create_sequence, *item) for name, item in _FILE_FAULTS.items()),
]
