"""Building blocks that several cases share."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

BATCH = {0: "batch"}
LENGTH = {1: "length"}
BATCH_AND_LENGTH = {0: "batch", 1: "length"}
HEIGHT_AND_WIDTH = {2: "height", 3: "width"}


def make_module(forward: Callable[..., Any], **members: Any) -> nn.Module:
    """Return a module in eval mode that calls `forward`. Tensors in `members` become buffers."""
    module = type("Model", (nn.Module,), {"forward": forward})()
    for name, member in members.items():
        if isinstance(member, Tensor):
            module.register_buffer(name, member)
        else:
            setattr(module, name, member)
    return module.eval()


def make_port(module: nn.Module, forward: Callable[..., Any]) -> nn.Module:
    """Return a module with copies of the children and buffers of `module`, and a new `forward`."""
    members = dict(module.named_children()) | dict(module.named_buffers(recurse=False))
    return make_module(forward, **copy.deepcopy(members))


def make_sequential(*layers: nn.Module) -> nn.Module:
    return make_module(lambda self, x: self.layers(x), layers=nn.Sequential(*layers))


def make_mlp(width: int = 16, output_count: int = 8) -> nn.Module:
    return make_sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, output_count))


def make_batch_norm(channel_count: int) -> nn.BatchNorm2d:
    """Return a batch norm whose statistics are not the identity, as after training."""
    norm = nn.BatchNorm2d(channel_count)
    norm.running_mean.normal_(0, 0.3)
    norm.running_var.uniform_(0.3, 1.5)
    return norm


def make_cnn() -> nn.Module:
    return make_sequential(
        nn.Conv2d(3, 8, 3, padding=1), make_batch_norm(8), nn.ReLU(), nn.Conv2d(8, 4, 3, padding=1)
    )


def make_image(height: int = 8, width: int = 8, batch_size: int = 1) -> Tensor:
    return torch.randn(batch_size, 3, height, width)


def make_mask(*rows: str, dtype: torch.dtype = torch.int64) -> Tensor:
    """Return a mask from rows of digits, such as "1110"."""
    digits = [list(map(int, row)) for row in rows]
    return torch.tensor(digits).to(dtype)


def compute_scores(query: Tensor, key: Tensor) -> Tensor:
    return query @ key.transpose(-1, -2) * 0.35


def apply_attention(x: Tensor, mask: Tensor, fill_value: float = -1e4) -> Tensor:
    """Apply self-attention to `x`, excluding the keys at which `mask` is zero.

    `x` has shape [batch, length, width], and `mask` has shape [batch, length].
    """
    scores = compute_scores(x, x).masked_fill(mask[:, None, :] == 0, fill_value)
    return scores.softmax(-1) @ x
