"""Small PyTorch networks with typical mobile architectures, and inputs for them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

DYNAMIC_DIM = torch.export.Dim.AUTO
DYNAMIC_IMAGE_DIMS = {0: DYNAMIC_DIM, 2: DYNAMIC_DIM, 3: DYNAMIC_DIM}


class NetworkCase(NamedTuple):
    module: nn.Module
    example_input: torch.Tensor
    """The input to export the module with."""
    dynamic_dims: dict | None
    test_input: torch.Tensor
    """Another input, of another size if there are `dynamic_dims`."""


def make_conv_block(input_channels, output_channels, kernel_size=3, stride=1, activation=nn.SiLU):
    padding = kernel_size // 2
    convolution = nn.Conv2d(
        input_channels, output_channels, kernel_size, stride, padding, bias=False
    )
    norm = nn.BatchNorm2d(output_channels)
    norm.running_mean.normal_(0, 0.2)
    return nn.Sequential(convolution, norm, activation())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder1 = make_conv_block(3, 8, activation=nn.ReLU)
        self.encoder2 = make_conv_block(8, 16)
        self.bottleneck = make_conv_block(16, 16)
        self.upsample = nn.ConvTranspose2d(32, 8, 2, 2)
        self.norm = nn.GroupNorm(2, 8)
        self.head = nn.Conv2d(16, 2, 1)

    def forward(self, x):
        skip1 = self.encoder1(x)
        skip2 = self.encoder2(F.max_pool2d(skip1, 2))
        x = self.bottleneck(F.avg_pool2d(skip2, 2))
        x = F.interpolate(x, size=skip2.shape[2:], mode="bilinear")
        x = self.norm(self.upsample(torch.cat([skip2, x], 1)))
        return self.head(torch.cat([skip1, x], 1)).log_softmax(1)


class Detector(nn.Module):
    """YOLO's patterns: strided slices, chunks, a channel shuffle and distribution-based boxes."""

    def __init__(self):
        super().__init__()
        self.stem = make_conv_block(12, 16)
        self.branch = make_conv_block(8, 8)
        self.downsample = make_conv_block(16, 16, kernel_size=3, stride=2)
        self.head = make_conv_block(16, 19, kernel_size=1)

    def forward(self, x):
        offsets = [(0, 0), (0, 1), (1, 0), (1, 1)]
        x = self.stem(torch.cat([x[..., row::2, column::2] for row, column in offsets], 1))
        shortcut, branch_input = x.chunk(2, 1)
        x = torch.cat([shortcut, self.branch(branch_input)], 1)

        batch_size, channels, height, width = x.shape
        x = x.view(batch_size, 2, channels // 2, height, width).transpose(1, 2)
        x = x.reshape(batch_size, channels, height, width)

        coarse_map = self.downsample(x)
        fine_map = x + F.interpolate(coarse_map, scale_factor=2.0)
        feature_maps = [fine_map, F.max_pool2d(coarse_map, 5, 1, 2)]
        predictions = torch.cat([self.head(item).flatten(2) for item in feature_maps], 2)
        box_logits, scores = predictions.split([16, 3], 1)
        box_distributions = box_logits.view(batch_size, 4, 4, -1).softmax(2)
        boxes = (box_distributions * torch.arange(4.0).view(4, 1)).sum(2)
        return boxes, scores.sigmoid(), coarse_map


class TextRecognizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = make_conv_block(3, 12, kernel_size=3, stride=2, activation=nn.Hardswish)
        self.head = nn.Linear(10, 7)
        self.lstm = nn.LSTM(12, 6, 2, bidirectional=True)
        self.gru = nn.GRU(12, 5, bidirectional=True, batch_first=True)

    def forward(self, x):
        sequence = self.stem(x).mean(2).permute(2, 0, 1)
        sequence, _ = self.lstm(sequence)
        sequence, _ = self.gru(sequence.transpose(0, 1))
        return self.head(sequence).softmax(-1)


class SentimentClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 8)
        self.lstm = nn.LSTM(8, 6, batch_first=True)
        self.head = nn.Linear(6, 2)

    def forward(self, ids):
        _, (hidden_states, _) = self.lstm(self.embedding(ids))
        return self.head(hidden_states[-1])


class VisionTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch_embedding = nn.Conv2d(3, 16, 4, 4)
        self.layer = nn.TransformerEncoderLayer(
            16, 4, 32, activation="gelu", batch_first=True, norm_first=True
        )

    def forward(self, x):
        patches = self.patch_embedding(x)
        tokens = self.layer(patches.flatten(2).transpose(1, 2))
        return tokens.transpose(1, 2).reshape(patches.shape)


def make_random_image(height, width, batch_size=1):
    return torch.randn(batch_size, 3, height, width)


def make_network_cases():
    """A `NetworkCase` for each network, by name."""
    torch.manual_seed(0)
    return {
        "unet": NetworkCase(
            UNet().eval(),
            make_random_image(16, 24, batch_size=2),
            DYNAMIC_IMAGE_DIMS,
            make_random_image(32, 20),
        ),
        "detector": NetworkCase(
            Detector().eval(),
            make_random_image(32, 48, batch_size=2),
            DYNAMIC_IMAGE_DIMS,
            make_random_image(40, 24),
        ),
        "recognizer": NetworkCase(
            TextRecognizer().eval(), make_random_image(8, 20), None, make_random_image(8, 20)
        ),
        "sentiment": NetworkCase(
            SentimentClassifier().eval(), torch.randint(50, (1, 9)), None, torch.randint(50, (1, 9))
        ),
        "transformer": NetworkCase(
            VisionTransformer().eval(),
            make_random_image(16, 24, batch_size=2),
            DYNAMIC_IMAGE_DIMS,
            make_random_image(12, 20),
        ),
    }
