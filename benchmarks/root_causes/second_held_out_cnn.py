"""Held-out faults in a keypoint detector with a space-to-depth stem."""

import torch
import torch.nn.functional as F
from torch import nn

from root_causes.harness import FaultClass, set_attributes

WIDTH = 8
GRID_SIZE = 7


class KeypointDetector(nn.Module):
    def __init__(self, mistake: str) -> None:
        super().__init__()
        self.mistake = mistake
        self.stem = nn.Conv2d(12, WIDTH, 3, padding=1)
        self.activation = nn.PReLU(WIDTH)
        self.norm = nn.BatchNorm2d(WIDTH)
        self.residual = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
        self.reduction = nn.Conv2d(WIDTH, WIDTH, 3, stride=2)
        self.head = nn.Conv2d(WIDTH, 2, 1)
        indices = torch.arange(GRID_SIZE).float()
        indexing = "ij" if mistake == "grid coordinates swapped" else "xy"
        grid = torch.stack(torch.meshgrid(indices, indices, indexing=indexing))
        self.register_buffer("grid", grid, persistent=False)

    def edit_weights(self) -> None:
        self.head.weight *= 8  # so that the offsets are not constant
        self.norm.running_var *= 0.3
        self.norm.bias -= 1.5  # so that some pooling windows have a negative maximum
        self.activation.weight.copy_(torch.linspace(-0.5, 0.9, WIDTH))
        if self.mistake == "standard deviation for the variance":
            self.norm.running_var.sqrt_()
        if self.mistake == "shared PReLU slope":
            self.activation.weight.fill_(self.activation.weight[0].item())

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        mistake = self.mistake
        offsets = [(0, 0), (1, 0), (0, 1), (1, 1)]
        if mistake == "space-to-depth order":
            offsets = sorted(offsets)
        x = torch.cat([image[:, :, row::2, column::2] for row, column in offsets], 1)
        x = self.norm(self.activation(self.stem(x)))
        if mistake == "zero padding in max pooling":
            x = F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 3, 1)
        else:
            x = F.max_pool2d(x, 3, 1, 1)
        if mistake == "activation before the addition":
            x = x + F.relu(self.residual(x))
        else:
            x = F.relu(x + self.residual(x))
        context = F.max_pool2d(x, 3, 2, ceil_mode=mistake != "pooling ceil mode")
        x = self.reduction(x) + context.mean((2, 3), keepdim=True)
        x = F.interpolate(x, size=(GRID_SIZE, GRID_SIZE), mode="nearest")
        x = F.normalize(x, p=1 if mistake == "L1 norm for L2" else 2, dim=1)
        return self.head(x).sigmoid() + self.grid


def create_image() -> tuple[torch.Tensor]:
    return (torch.randn(1, 3, 20, 20),)


_MODULE_FAULTS = {
    "space-to-depth order": "(?i)swap|order|permut|start|it reads|space.?to.?depth",
    "shared PReLU slope": r"(?i)slope|prelu|shared|weight '\w+' differs",
    "standard deviation for the variance": r"(?i)varian|_var|square root|sqrt|weight '\w+' differs",
    "zero padding in max pooling": "(?i)pad|mode is constant.*(reflect|edge)",
    "activation before the addition": "(?i)relu",
    "pooling ceil mode": "(?i)ceil",
    "L1 norm for L2": r"(?i)l1|l2|\bp is|norm.*\b1\b.*\b2\b",
    "grid coordinates swapped": "(?i)transpos|swap|flip|revers|permut|order",
}
FAULT_CLASSES = [
    *(
        FaultClass(name, KeypointDetector, create_image, cause)
        for name, cause in _MODULE_FAULTS.items()
    ),
    FaultClass(
        "nearest rounding mode",
        KeypointDetector,
        create_image,
        "(?i)nearest.?mode|round.*floor",
        set_attributes("Resize", nearest_mode="round_prefer_floor"),
    ),
]
