"""The module behind `torch_cnn`."""

import torch
from torch import nn


def make_conv_block(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    convolution = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False
    )
    nn.init.kaiming_normal_(convolution.weight)
    norm = nn.BatchNorm2d(out_channels)
    nn.init.normal_(norm.bias, 0, 0.2)
    return nn.Sequential(convolution, norm, nn.ReLU())


class MobileNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = make_conv_block(3, 16, 3, stride=2)
        self.block = nn.Sequential(
            make_conv_block(16, 48, 1), make_conv_block(48, 48, 3, groups=48), nn.Conv2d(48, 16, 1)
        )
        self.head = nn.Linear(16, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.stem(x)
        x = x + self.block(x)
        return self.head(nn.functional.silu(x).mean((2, 3)))
