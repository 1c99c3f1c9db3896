"""Held-out faults in a mobile image classifier with an upsampling stage."""

import torch
import torch.nn.functional as F
from torch import nn

from root_causes.harness import FaultClass, set_attributes

WIDTH = 12
IMAGE_SIZE = 12
POOLED_SIZE = 4


class MobileClassifier(nn.Module):
    def __init__(self, mistake: str) -> None:
        super().__init__()
        self.mistake = mistake
        padding_mode = "replicate" if mistake == "padding mode" else "reflect"
        self.stem = nn.Conv2d(3, WIDTH, 3, stride=2, padding=1, padding_mode=padding_mode)
        self.batch_norm = nn.BatchNorm2d(WIDTH)
        self.grouped = nn.Conv2d(WIDTH, WIDTH, 1, groups=3)
        self.depthwise = nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH)
        self.group_norm = nn.GroupNorm(3 if mistake == "group count" else 4, WIDTH)
        self.gate = nn.Conv2d(WIDTH, WIDTH, 1)
        self.expansion = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
        self.head = nn.Linear(WIDTH // 4 * POOLED_SIZE**2, 5)

    def edit_weights(self) -> None:
        self.stem.weight *= 10  # so that activations exceed the ReLU6 bound
        self.expansion.weight *= 3

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        mistake = self.mistake
        x = image / 255 if mistake == "input range" else image / 127.5 - 1
        x = self.stem(x)
        x = F.relu(x) if mistake == "unbounded ReLU6" else F.relu6(x)
        if mistake == "batch statistics":
            norm = self.batch_norm
            x = F.instance_norm(x, weight=norm.weight, bias=norm.bias)  # the batch size is 1
        else:
            x = self.batch_norm(x)
        x = self.grouped(x)
        if mistake != "missing channel shuffle":
            size = IMAGE_SIZE // 2
            x = x.view(1, 3, -1, size, size).transpose(1, 2).reshape(1, WIDTH, size, size)
        x = self.group_norm(self.depthwise(x))
        x = x * F.hardsigmoid(self.gate(F.adaptive_avg_pool2d(x, 1)))
        x = F.pixel_shuffle(self.expansion(x), 2)
        x = F.interpolate(x, size=(16, 16), mode="bicubic")
        x = F.max_pool2d(x, 16 // POOLED_SIZE)
        if mistake == "flatten order":
            x = x.permute(0, 2, 3, 1)
        return self.head(x.flatten(1))


def create_image() -> tuple[torch.Tensor]:
    return (torch.rand(1, 3, IMAGE_SIZE, IMAGE_SIZE) * 255,)


_MODULE_FAULTS = {
    "input range": r"(?i)range|127\.5|255|normali[sz]|scal.*(offset|shift|subtract)",
    "padding mode": "(?i)(edge|replicate).*reflect|reflect.*(edge|replicate)",
    "unbounded ReLU6": "(?i)relu6|clip|clamp|hardtanh",
    "batch statistics": "(?i)instance.?norm|statistics|running|training",
    "missing channel shuffle": "(?i)shuffle|permut|transpos|reorder|channel order|interleav",
    "group count": r"(?i)group|\b3\b.*\b4\b",
    "flatten order": "(?i)transpos|permut|nhwc|channels.last|layout|order",
}
_FILE_FAULTS = {
    "hard sigmoid slope": (r"(?i)(alpha|slope).*0\.2", set_attributes("HardSigmoid", alpha=0.2)),
    "pixel shuffle order": ("(?i)dcr|crd", set_attributes("DepthToSpace", mode="DCR")),
    "cubic coefficient": (
        r"(?i)cubic.?coeff|-0\.5.*-0\.75",
        set_attributes("Resize", cubic_coeff_a=-0.5),
    ),
}
FAULT_CLASSES = [
    *(
        FaultClass(name, MobileClassifier, create_image, cause)
        for name, cause in _MODULE_FAULTS.items()
    ),
    *(
        FaultClass(name, MobileClassifier, create_image, *item)
        for name, item in _FILE_FAULTS.items()
    ),
]
