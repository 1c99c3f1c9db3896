"""Faults in integer arithmetic, as in the position buckets of a transformer."""

import torch
from torch import nn

from root_causes.harness import FaultClass


class Buckets(nn.Module):
    def __init__(self, mistake: str) -> None:
        super().__init__()
        self.mistake = mistake

    def forward(self, times: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        dtype = torch.int32 if self.mistake == "overflow" else torch.int64
        milliseconds = (times.to(dtype) * 1000).long()
        if self.mistake == "division through a float":
            minutes = (times.float() / 60).floor().long()
        else:
            minutes = times // 60
        rounding_mode = "trunc" if self.mistake == "rounding direction" else "floor"
        buckets = torch.div(offsets, 4, rounding_mode=rounding_mode)
        return torch.stack([milliseconds, minutes, buckets])


def create_times() -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randint(1_600_000_000, 1_800_000_000, (24,)), torch.randint(-50, 50, (24,))


_FAULTS = {
    "overflow": "int32 overflow",
    "division through a float": "precision is lost in float32",
    "rounding direction": "(trunc|toward zero).*floor|floor.*trunc",
}
FAULT_CLASSES = [FaultClass(name, Buckets, create_times, cause) for name, cause in _FAULTS.items()]
