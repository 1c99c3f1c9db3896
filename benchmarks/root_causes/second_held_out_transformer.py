"""Held-out faults in a hand port of a spectrogram transformer with local attention."""

import torch
import torch.nn.functional as F
from torch import nn

from root_causes.harness import FaultClass

FEATURE_COUNT = 6
LENGTH = 9
"""The number of tokens, including the class token."""
WIDTH = 16
HEAD_COUNT = 4
WINDOW_RADIUS = 3


class LocalAttentionBlock(nn.Module):
    def __init__(self, mistake: str) -> None:
        super().__init__()
        self.mistake = mistake
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.output = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.position_bias = nn.Parameter(torch.randn(LENGTH, LENGTH))
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)
        self.layer_scale = nn.Parameter(torch.full((WIDTH,), 0.3))
        indices = torch.arange(LENGTH)
        radius = WINDOW_RADIUS - (mistake == "sliding window off by one")
        self.register_buffer("is_masked", (indices[:, None] - indices).abs() > radius)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mistake = self.mistake
        normalized = self.attention_norm(x)
        query, key, value = (
            layer(normalized).view(1, LENGTH, HEAD_COUNT, -1).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        scores = query @ key.transpose(2, 3) * (WIDTH // HEAD_COUNT) ** -0.5 + self.position_bias
        if mistake == "mask applied after softmax":
            probabilities = scores.softmax(-1).masked_fill(self.is_masked, 0)
        else:
            probabilities = scores.masked_fill(self.is_masked, -1e4).softmax(-1)
        x = x + self.output((probabilities @ value).transpose(1, 2).reshape(1, LENGTH, WIDTH))
        hidden = self.up(self.mlp_norm(x))
        is_exact = mistake == "GELU for QuickGELU"
        update = self.down(F.gelu(hidden) if is_exact else hidden * (1.702 * hidden).sigmoid())
        return x + (update if mistake == "missing layer scale" else update * self.layer_scale)


class SpectrogramTransformer(nn.Module):
    def __init__(self, mistake: str) -> None:
        super().__init__()
        self.mistake = mistake
        self.embedding = nn.Linear(FEATURE_COUNT, WIDTH)
        self.class_token = nn.Parameter(torch.randn(1, 1, WIDTH))
        self.blocks = nn.ModuleList(LocalAttentionBlock(mistake) for _ in range(2))
        self.head = nn.Linear(WIDTH, 5)
        angles = torch.arange(LENGTH)[:, None] / 10_000 ** (torch.arange(0, WIDTH, 2) / WIDTH)
        axis = 2 if mistake == "sinusoid layout" else 1
        positions = torch.stack([angles.sin(), angles.cos()], axis).flatten(1)
        self.register_buffer("positions", positions, persistent=False)

    def edit_weights(self) -> None:
        if self.mistake == "weight from the previous layer":
            self.blocks[1].up.weight.copy_(self.blocks[0].up.weight)
        for block in self.blocks:
            if self.mistake == "key and value weights swapped":
                block.key, block.value = block.value, block.key
            if self.mistake == "position bias transposed":
                block.position_bias.copy_(block.position_bias.T.clone())

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        tokens = [self.class_token, self.embedding(frames)]
        if self.mistake == "mean pooling for the class token":
            return self.head(self.encode_tokens(tokens).mean(1))
        return self.head(self.encode_tokens(tokens)[:, 0])

    def encode_tokens(self, tokens: list[torch.Tensor]) -> torch.Tensor:
        x = torch.cat(tokens, 1) + self.positions
        for block in self.blocks:
            x = block(x)
        return x


def create_frames() -> tuple[torch.Tensor]:
    return (torch.randn(1, LENGTH - 1, FEATURE_COUNT),)


_FAULTS = {
    "sinusoid layout": "(?i)interleav|halves|permut|order|layout",
    "sliding window off by one": r"(?i)mask|window|diagonal|weight '\w+' differs.* 63%",
    "mask applied after softmax": "(?i)mask|where",
    "position bias transposed": "(?i)transpos",
    "key and value weights swapped": r"(?i)swap|exchang|it reads|key.*value|weight '\w+' differs",
    "weight from the previous layer": r"(?i)layer|blocks\.|shared|it reads|weight '\w+' differs",
    "GELU for QuickGELU": r"(?i)quick|1\.702|gelu.*sigmoid|sigmoid.*gelu",
    "missing layer scale": "(?i)scale|mul",
    "mean pooling for the class token": "(?i)mean|average",
}
FAULT_CLASSES = [
    FaultClass(name, SpectrogramTransformer, create_frames, cause)
    for name, cause in _FAULTS.items()
]
