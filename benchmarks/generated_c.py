"""Generated C compared with fully optimised ONNX Runtime, on one thread.

The table has the error, the cold start, the steady-state latency, the memory and the code size.
"""

import subprocess
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import zoo
from measurement import Row
from torch import nn

import graphlab as gl

TRIAL_COUNT = 3
# The expansion factor, output channels, block count and first stride of each stage.
MOBILENET_STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


def make_conv_block(
    in_channels: int,
    out_channels: int,
    kernel_size: int = 1,
    stride: int = 1,
    groups: int = 1,
    activation: type[nn.Module] = nn.ReLU6,
) -> nn.Sequential:
    padding = kernel_size // 2
    conv = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, padding, groups=groups, bias=False
    )
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), activation())


class Bottleneck(nn.Sequential):
    def __init__(self, in_channels: int, out_channels: int, stride: int, expansion: int) -> None:
        width = in_channels * expansion
        # Created even if it is unused, because the seeded weights of later layers depend on it.
        expansion_block = make_conv_block(in_channels, width)
        depthwise = make_conv_block(width, width, 3, stride, groups=width)
        projection = make_conv_block(width, out_channels, activation=nn.Identity)
        if expansion == 1:
            super().__init__(depthwise, projection)
        else:
            super().__init__(expansion_block, depthwise, projection)
        self.has_residual = in_channels == out_channels and stride == 1

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = super().forward(x)
        return y + x if self.has_residual else y


def build_mobilenet() -> nn.Module:
    """Return MobileNetV2 with a width multiplier of 1."""
    in_channels = 32
    layers = [make_conv_block(3, in_channels, kernel_size=3, stride=2)]
    for expansion, out_channels, block_count, first_stride in MOBILENET_STAGES:
        for index in range(block_count):
            stride = first_stride if index == 0 else 1
            layers.append(Bottleneck(in_channels, out_channels, stride, expansion))
            in_channels = out_channels
    layers.append(make_conv_block(in_channels, 1280))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000))


def make_double_conv(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(
        make_conv_block(in_channels, out_channels, 3, activation=nn.ReLU),
        make_conv_block(out_channels, out_channels, 3, activation=nn.ReLU),
    )


class UNet(nn.Module):
    """Three levels of 16, 32 and 64 channels."""

    def __init__(self) -> None:
        super().__init__()
        self.encoders = nn.ModuleList([make_double_conv(3, 16), make_double_conv(16, 32)])
        self.bottleneck = make_double_conv(32, 64)
        self.decoders = nn.ModuleList([make_double_conv(64, 32), make_double_conv(32, 16)])
        self.upsamplers = nn.ModuleList(
            [nn.ConvTranspose2d(64, 32, 2, 2), nn.ConvTranspose2d(32, 16, 2, 2)]
        )
        self.head = nn.Conv2d(16, 2, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skip_connections = []
        for encoder in self.encoders:
            x = encoder(x)
            skip_connections.append(x)
            x = torch.max_pool2d(x, 2)
        x = self.bottleneck(x)
        for upsampler, decoder in zip(self.upsamplers, self.decoders, strict=True):
            x = decoder(torch.cat([upsampler(x), skip_connections.pop()], 1))
        return self.head(x)


def generate_cases(directory: Path) -> Iterator[tuple[str, Path, np.ndarray]]:
    """Yield the name, the ONNX file and an input of each model."""
    yield "PP-OCR classifier", zoo.MODELS["ocr-cls"](), zoo.generate_feeds("ocr-cls")["x"]
    torch.manual_seed(0)
    mlp = nn.Sequential(
        nn.Linear(784, 256),
        nn.ReLU(),
        nn.Linear(256, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
        nn.Softmax(1),
    )
    networks = [
        ("MobileNetV2", build_mobilenet(), (1, 3, 224, 224)),
        ("U-Net", UNet(), (1, 3, 64, 64)),
        ("MLP", mlp, (1, 784)),
    ]
    for name, module, shape in networks:
        path = directory / f"{name}.onnx"
        x = torch.randn(shape)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module.eval(), (x,), path, verbose=False)
        yield name, path, x.numpy()


def measure_code_bytes(model: gl.Model, directory: Path) -> tuple[int, int]:
    """Return the sizes of the source and of the object code, both without the weights."""
    model.save(directory / "net.c", side_file=True)
    subprocess.run(["cc", "-O3", "-march=native", "-c", "net.c"], cwd=directory, check=True)
    source_bytes = (directory / "net.c").stat().st_size
    object_bytes = (directory / "net.o").stat().st_size
    weight_bytes = (directory / "net.c.weights").stat().st_size
    return source_bytes, object_bytes - weight_bytes


def measure_model(path: Path, x: np.ndarray, directory: Path) -> Row:
    tables = [gl.weigh(path, x).table for _ in range(TRIAL_COUNT)]
    medians = pd.concat(tables).groupby("route").median()
    cold_start_ms = medians["load_ms"] + medians["first_run_ms"]
    steady_ms = medians["median_ms"]
    c_model = gl.convert(path, "c", inputs=x, verify=False).model
    memory_plan = gl.plan_memory(c_model)
    source_bytes, object_bytes = measure_code_bytes(c_model, directory)
    baseline = "onnxruntime all"
    return {
        "error": medians.loc["c", "error"],
        "first result ms": cold_start_ms["c"],
        "ORT ms": cold_start_ms[baseline],
        "sooner": cold_start_ms[baseline] / cold_start_ms["c"],
        "steady ms": steady_ms["c"],
        "ORT steady ms": steady_ms[baseline],
        "ratio": steady_ms["c"] / steady_ms[baseline],
        "ncnn steady ms": steady_ms["ncnn"],
        "arena / bound": memory_plan.arena_bytes / memory_plan.lower_bound,
        "source KB": source_bytes / 1000,
        "object KB": object_bytes / 1000,
    }


def generate_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        for name, path, x in generate_cases(Path(directory)):
            yield {"model": name} | measure_model(path, x, Path(directory))
