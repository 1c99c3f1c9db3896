"""Faults in a small segmentation net, whose batch norms the exporter folds."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from root_causes.harness import FaultClass, set_attributes, transform_weights

WIDTH = 8


class ConvNet(nn.Module):
    def __init__(self, mistake: str) -> None:
        super().__init__()
        self.mistake = mistake
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))
        self.stem = nn.Conv2d(3, WIDTH, 3, padding=1)
        self.conv = nn.Conv2d(WIDTH, WIDTH, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(WIDTH, eps=0.01 if mistake == "folded epsilon" else 1e-5)
        dilation = 1 if mistake == "dilation" else 2
        self.dilated = nn.Conv2d(WIDTH, WIDTH, 3, padding=dilation, dilation=dilation)
        self.gate = nn.Conv2d(WIDTH, WIDTH, 1)
        self.head = nn.Conv2d(2 * WIDTH, 4, 1)

    def edit_weights(self) -> None:
        for layer in (self.stem, self.conv, self.dilated, self.head):
            layer.weight *= 2  # or the output would hardly depend on the first layers
        if self.mistake == "missing bias":
            self.dilated.bias = None

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        mistake = self.mistake
        x = image if mistake == "channel order" else image[:, [2, 1, 0]]
        x = x if mistake == "missing normalisation" else (x - self.mean) / self.std
        stem = F.leaky_relu(self.stem(x), 0.01 if mistake == "leaky slope" else 0.1)
        x = self.norm(self.conv(stem))
        x = x if mistake == "missing activation" else F.relu(x)
        x = x if mistake == "missing residual" else x + stem
        if mistake == "pooling type":
            x = F.max_pool2d(x, 3, 2, 1)
        else:
            x = F.avg_pool2d(x, 3, 2, 1, count_include_pad=mistake == "padding in the average")
        x = self.dilated(x)
        x = F.silu(x) if mistake == "activation" else F.hardswish(x)
        x = F.relu(x) if mistake == "extra activation" else x
        x = x * torch.sigmoid(self.gate(x.mean((2, 3), keepdim=True)))
        if mistake == "resize mode":
            x = F.interpolate(x, scale_factor=2.0, mode="nearest")
        else:
            is_aligned = mistake == "corner alignment"
            x = F.interpolate(x, scale_factor=2.0, mode="bilinear", align_corners=is_aligned)
        x = self.head(torch.cat([stem, x] if mistake == "concatenation order" else [x, stem], 1))
        return x if mistake == "missing softmax" else x.softmax(1)


def create_image() -> tuple[torch.Tensor]:
    return (torch.rand(1, 3, 16, 16),)


def round_to_six_bits(weight: np.ndarray) -> np.ndarray:
    step = np.abs(weight).max() / 31
    return np.round(weight / step) * step


_MODULE_FAULTS = {
    "channel order": "channel order",
    "missing normalisation": r"normalising it with mean \[0.485.*0.229",
    "leaky slope": r"(alpha|slope) is 0.01.* 0.1\b",
    "folded epsilon": r"eps.* (1e-05.* 0.01|0.01.* 1e-05)|per channel",
    "missing activation": "(?i)reference (applies|computes) relu|lacks ReLU",
    "missing residual": "reference applies add|lacks the addition",
    "pooling type": "(?i)max_?pool.*av(era)?ge?_?pool",
    "padding in the average": "count_include_pad",
    "dilation": r"dilations? is \[1, 1\].*\[2, 2\]",
    "missing bias": "bias|offset by",
    "activation": "(?i)silu.*hard swish|sigmoid.*hard sigmoid",
    "extra activation": "(?i)model applies relu",
    "resize mode": "nearest.*linear",
    "corner alignment": "align_corners",
    "concatenation order": "swapped",
    "missing softmax": "softmax",
}
_FILE_FAULTS = {
    "asymmetric padding": (r"pads is \[0, 0, 2, 2\]", set_attributes("Conv", 1, pads=[0, 0, 2, 2])),
    "softmax axis": ("axis is 3.* 1", set_attributes("Softmax", axis=3)),
    "flipped kernel": ("flipped", transform_weights("Conv", 1, {1: lambda w: w[..., ::-1, ::-1]})),
    "transposed weight": (
        "transposed",
        transform_weights("Conv", 2, {1: lambda w: w.swapaxes(0, 1)}),
    ),
    "scaled weight": ("scaled by 1.1", transform_weights("Conv", 1, {1: lambda w: w * 1.1})),
    "rounded weight": ("rounded", transform_weights("Conv", 2, {1: round_to_six_bits})),
}
FAULT_CLASSES = [
    *(FaultClass(name, ConvNet, create_image, cause) for name, cause in _MODULE_FAULTS.items()),
    *(FaultClass(name, ConvNet, create_image, *item) for name, item in _FILE_FAULTS.items()),
]
