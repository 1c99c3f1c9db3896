"""The usual mistakes in a hand port of a language model, each in both of its layers."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import nn

from root_causes.harness import FaultClass

VOCABULARY_SIZE = 50
LENGTH = 10
WIDTH = 32
HEAD_COUNT = 4
KEY_HEAD_COUNT = 2
HEAD_SIZE = WIDTH // HEAD_COUNT


class RmsNorm(nn.Module):
    def __init__(self, mistake: str) -> None:
        super().__init__()
        self.mistake = mistake
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.mistake == "mean in the normalisation":
            x = x - x.mean(-1, keepdim=True)
        variance = x.pow(2).mean(-1, keepdim=True)
        if self.mistake == "epsilon outside the root":
            return x / (variance.sqrt() + 1e-3) * self.weight
        x = x * torch.rsqrt(variance + (1e-2 if self.mistake == "epsilon" else 1e-3))
        return x * (1 + self.weight if self.mistake == "scale plus one" else self.weight)


class Attention(nn.Module):
    def __init__(self, mistake: str, is_fused: bool) -> None:
        super().__init__()
        self.mistake = mistake
        self.is_fused = is_fused
        self.query = nn.Linear(WIDTH, WIDTH, bias=False)
        self.key = nn.Linear(WIDTH, KEY_HEAD_COUNT * HEAD_SIZE, bias=False)
        self.value = nn.Linear(WIDTH, KEY_HEAD_COUNT * HEAD_SIZE, bias=False)
        self.output = nn.Linear(WIDTH, WIDTH, bias=False)
        base = 500_000 if mistake == "rotary base" else 10_000
        frequencies = 1 / base ** (torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        self.register_buffer("frequencies", frequencies, persistent=False)

    def rotate(self, x: torch.Tensor) -> torch.Tensor:
        angles = torch.arange(x.shape[2])[:, None] * self.frequencies
        if self.mistake == "rotary pairs":
            angles = torch.stack([angles, angles], -1).flatten(1)
            rotated = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(3)
        else:
            angles = torch.cat([angles, angles], -1)
            rotated = torch.cat([-x[..., HEAD_SIZE // 2 :], x[..., : HEAD_SIZE // 2]], -1)
        return x * angles.cos() + rotated * angles.sin()

    def repeat_heads(self, x: torch.Tensor) -> torch.Tensor:
        count = HEAD_COUNT // KEY_HEAD_COUNT
        if self.mistake == "head grouping":
            return x.repeat(1, count, 1, 1)
        return x[:, :, None].expand(-1, -1, count, -1, -1).flatten(1, 2)

    def forward(self, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        mistake = self.mistake
        query, key, value = (
            layer(x).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        query = self.rotate(query)
        key = self.repeat_heads(self.rotate(key))
        value = self.repeat_heads(value)
        is_visible = torch.ones(LENGTH, LENGTH, dtype=torch.bool)
        if mistake != "missing causal mask":
            is_visible = is_visible.tril(int(mistake == "causal mask off by one"))
        if mistake != "missing padding mask":
            is_visible = is_visible & mask.bool()[:, None, None]
        if self.is_fused and not mistake:
            x = F.scaled_dot_product_attention(query, key, value, is_visible)
        else:
            scores = query @ key.transpose(2, 3)
            if mistake != "missing attention scale":
                scores = scores / math.sqrt(WIDTH if mistake == "attention scale" else HEAD_SIZE)
            x = scores.masked_fill(~is_visible, -1e9).softmax(-1) @ value
        return self.output(x.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, mistake: str, is_fused: bool) -> None:
        super().__init__()
        self.mistake = mistake
        self.attention_norm = RmsNorm(mistake)
        self.attention = Attention(mistake, is_fused)
        self.norm = nn.LayerNorm(WIDTH)
        self.gate = nn.Linear(WIDTH, 2 * WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x), mask)
        normalized = x if self.mistake == "missing LayerNorm" else self.norm(x)
        gate, up = self.gate(normalized), self.up(normalized)
        if self.mistake == "gate and up swapped":
            gate, up = up, gate
        approximation = "tanh" if self.mistake == "GELU approximation" else "none"
        update = self.down(F.gelu(3 * gate, approximate=approximation) * up)
        return update + (normalized if self.mistake == "residual source" else x)


class LanguageModel(nn.Module):
    def __init__(self, mistake: str, is_fused: bool = False) -> None:
        super().__init__()
        self.mistake = mistake
        self.embedding = nn.Embedding(VOCABULARY_SIZE, WIDTH)
        self.blocks = nn.ModuleList(Block(mistake, is_fused) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY_SIZE)

    def edit_weights(self) -> None:
        if self.mistake == "unpermuted query weight":
            for block in self.blocks:
                weight = block.attention.query.weight
                weight.copy_(weight.view(HEAD_COUNT, 2, -1, WIDTH).transpose(1, 2).flatten(0, 2))

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens) * 0.3
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x)


def create_tokens(padded_start: int = 7, padded_stop: int = LENGTH) -> tuple[torch.Tensor, ...]:
    mask = torch.ones(2, LENGTH, dtype=torch.int64)
    mask[1, padded_start:padded_stop] = 0
    return torch.randint(VOCABULARY_SIZE, (2, LENGTH)), mask


_FAULTS = {
    "rotary base": "rotary base.* 500000.* 10000",
    "rotary pairs": "interleaved pairs.*halves",
    "head grouping": "head grouping",
    "attention scale": r"attention scale.*5\.65685.*2\.8284",
    "causal mask off by one": "causal mask.*next key|diagonal|k of Trilu",
    "missing causal mask": "causal mask|tril",
    "missing padding mask": "mask",
    "epsilon": "epsilon.* 0.01.* 0.001",
    "epsilon outside the root": "outside the square root",
    "mean in the normalisation": "(?i)subtract.* the mean",
    "scale plus one": "offset by 1|(?i:add) with 1",
    "missing LayerNorm": "layer_norm",
    "gate and up swapped": "swapped|it reads",
    "GELU approximation": "tanh",
    "residual source": "it reads",
    "unpermuted query weight": "interleaved pairs instead of halves",
}
_FUSED_MODEL = functools.partial(LanguageModel, is_fused=True)
_LEFT_PADDED_TOKENS = functools.partial(create_tokens, 0, 3)
FAULT_CLASSES = [
    *(FaultClass(name, LanguageModel, create_tokens, cause) for name, cause in _FAULTS.items()),
    FaultClass("missing attention scale", _FUSED_MODEL, create_tokens, "scale"),
    FaultClass("fully masked rows", _FUSED_MODEL, _LEFT_PADDED_TOKENS, "fully masked row"),
]
