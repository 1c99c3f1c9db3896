"""Held-out faults in a hand port of a post-norm sentence encoder."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from root_causes.harness import FaultClass

VOCABULARY_SIZE = 40
BATCH_SIZE = 2
LENGTH = 7
WIDTH = 24
HEAD_COUNT = 4
HEAD_SIZE = WIDTH // HEAD_COUNT
POSITION_OFFSET = 2
SCORE_CAP = 5.0


class UnbiasedLayerNorm(nn.LayerNorm):
    """Uses the default of `Tensor.var`, which divides by N - 1."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        centered = x - x.mean(-1, keepdim=True)
        return centered / (x.var(-1, keepdim=True) + self.eps).sqrt() * self.weight + self.bias


class EncoderLayer(nn.Module):
    def __init__(self, mistake: str) -> None:
        super().__init__()
        self.mistake = mistake
        self.projection = nn.Linear(WIDTH, 3 * WIDTH)
        self.output = nn.Linear(WIDTH, WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)
        norm_class = UnbiasedLayerNorm if mistake == "unbiased variance" else nn.LayerNorm
        self.attention_norm = norm_class(WIDTH)
        self.mlp_norm = norm_class(WIDTH)

    def compute_attention(self, x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        x = self.projection(x)
        if self.mistake == "fused QKV layout":
            x = x.view(BATCH_SIZE, LENGTH, HEAD_COUNT, 3, HEAD_SIZE).permute(3, 0, 2, 1, 4)
        else:
            x = x.view(BATCH_SIZE, LENGTH, 3, HEAD_COUNT, HEAD_SIZE).permute(2, 0, 3, 1, 4)
        query, key, value = x[0], x[1], x[2]
        scores = query @ key.transpose(2, 3) / math.sqrt(HEAD_SIZE)
        if self.mistake != "missing soft cap":
            scores = torch.tanh(scores / SCORE_CAP) * SCORE_CAP
        x = (scores + bias).softmax(-1) @ value
        if self.mistake != "heads merged without a transpose":
            x = x.transpose(1, 2)
        return self.output(x.reshape(BATCH_SIZE, LENGTH, WIDTH))

    def compute_mlp(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(F.relu(self.up(x)))

    def forward(self, x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        if self.mistake == "pre-norm for post-norm":
            x = x + self.compute_attention(self.attention_norm(x), bias)
            return x + self.compute_mlp(self.mlp_norm(x))
        x = self.attention_norm(x + self.compute_attention(x, bias))
        return self.mlp_norm(x + self.compute_mlp(x))


class SentenceEncoder(nn.Module):
    def __init__(self, mistake: str) -> None:
        super().__init__()
        self.mistake = mistake
        self.token_embedding = nn.Embedding(VOCABULARY_SIZE, WIDTH)
        self.position_embedding = nn.Embedding(LENGTH + POSITION_OFFSET, WIDTH)
        self.layers = nn.ModuleList(EncoderLayer(mistake) for _ in range(2))
        indices = torch.arange(LENGTH)
        offset = 0 if mistake == "position offset" else POSITION_OFFSET
        self.register_buffer("positions", indices + offset, persistent=False)
        exponents = torch.arange(HEAD_COUNT) + (0 if mistake == "ALiBi slopes" else 1)
        slopes = 2 ** (-8 * exponents / HEAD_COUNT)
        distances = (indices[:, None] - indices).abs()
        self.register_buffer("alibi", -slopes[:, None, None] * distances, persistent=False)

    def edit_weights(self) -> None:
        self.token_embedding.weight /= math.sqrt(WIDTH)
        for layer in self.layers:
            layer.projection.weight *= 2  # so that attention is far from uniform

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        x = self.token_embedding(tokens)
        if self.mistake != "missing embedding scale":
            x = x * math.sqrt(WIDTH)
        x = x + self.position_embedding(self.positions)
        mask = mask.float()
        is_masked = mask if self.mistake == "inverted padding mask" else 1 - mask
        bias = is_masked.view(BATCH_SIZE, 1, 1, LENGTH) * -10_000 + self.alibi
        for layer in self.layers:
            x = layer(x, bias)
        if self.mistake == "padding in the mean pooling":
            return x.mean(1)
        return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def create_tokens() -> tuple[torch.Tensor, torch.Tensor]:
    mask = torch.ones(BATCH_SIZE, LENGTH, dtype=torch.int64)
    mask[1, 4:] = 0
    return torch.randint(VOCABULARY_SIZE, (BATCH_SIZE, LENGTH)), mask


_FAULTS = {
    "position offset": r"(?i)position|offset by -?2\b|shift|indices|\brows\b",
    "missing embedding scale": r"(?i)4\.89|4\.9\b|0\.204|embedding scale|sqrt|applies mul",
    "ALiBi slopes": r"(?i)alibi|slope|(scal|multipl|factor|times).*\b(4|0\.25)\b",
    "inverted padding mask": r"(?i)invert|negat|complement|1 ?- ?|\bsub|rsub",
    "fused QKV layout": "(?i)qkv|interleav|permut|layout|order|reshape|per.head",
    "missing soft cap": r"(?i)tanh|\bcap|softcap",
    "heads merged without a transpose": "(?i)transpos|permut",
    "unbiased variance": r"(?i)unbiased|bessel|n ?- ?1|correction|\b23\b|1\.043|0\.97[89]|1\.021",
    "pre-norm for post-norm": "(?i)(pre|post).?norm|layer.?norm",
    "padding in the mean pooling": "(?i)mask|padd|weighted",
}
FAULT_CLASSES = [
    FaultClass(name, SentenceEncoder, create_tokens, cause) for name, cause in _FAULTS.items()
]
