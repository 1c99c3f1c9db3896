"""Float16 conversions and quantisations whose outputs are at least 20% off, or not finite.

A calibration fault shows on the example itself, because any calibrated model is wrong outside its
range.
"""

import torch
from torch import Tensor, nn

from exports.case import Case, register_broken
from exports.converters import (
    convert_to_float16,
    convert_to_float16_with_interface,
    make_static_quantizer,
    quantize_dynamically,
)
from exports.exporters import Tracer
from exports.networks import make_cnn, make_image, make_mlp, make_module, make_sequential


@register_broken
def build_float16_output_overflow() -> Case:
    module = make_module(lambda self, x: (x * 400).square().sum(-1))
    converters = [convert_to_float16_with_interface]
    return Case(module, Tracer(), (torch.randn(4, 16),), converters=converters, is_lossy=True)


@register_broken
def build_float16_clamped_weight() -> Case:
    """The converter clamps constants to the range of float16."""
    module = make_module(lambda self, x: self.mlp(x * 1e-3 * 1e6 * 1e-3), mlp=make_mlp())
    return Case(
        module, Tracer(), (torch.randn(4, 16),), converters=[convert_to_float16], is_lossy=True
    )


@register_broken
def build_float16_positions() -> Case:
    """Float16 cannot represent odd positions above 2048."""
    module = make_module(
        lambda self, x: x * torch.sin(self.positions + x), positions=torch.arange(4096.0, 4160.0)
    )
    return Case(
        module, Tracer(), (torch.randn(2, 64),), converters=[convert_to_float16], is_lossy=True
    )


@register_broken
def build_calibration_range_too_narrow() -> Case:
    quantizer = make_static_quantizer([make_image() * 0.1 for _ in range(16)])
    return Case(make_cnn(), Tracer(), (make_image(),), converters=[quantizer], is_lossy=True)


@register_broken
def build_calibration_range_too_wide() -> Case:
    """Calibrated on values up to 255, and run on normalised images."""
    quantizer = make_static_quantizer([torch.rand(1, 3, 8, 8) * 510 - 255 for _ in range(16)])
    return Case(
        make_cnn(),
        Tracer(),
        (make_image(),),
        converters=[quantizer],
        reference_converters=[],
        is_lossy=True,
    )


@register_broken
def build_calibration_without_negatives() -> Case:
    quantizer = make_static_quantizer([torch.randn(4, 16).abs() for _ in range(32)])
    return Case(make_mlp(), Tracer(), (torch.randn(4, 16),), converters=[quantizer], is_lossy=True)


@register_broken
def build_per_tensor_weight_outlier() -> Case:
    """One large weight, in an unused channel, sets the scale, so the others round to zero."""
    module = make_mlp()
    module.layers[0].weight.data[0, 0] = 60
    module.layers[2].weight.data[:, 0] = 0
    return Case(
        module, Tracer(), (torch.randn(2, 4, 16),), converters=[quantize_dynamically], is_lossy=True
    )


@register_broken
def build_accumulated_quantization_error() -> Case:
    """Each op adds about 1% of error, and the layers amplify it."""
    layers = []
    for _ in range(20):
        linear = nn.Linear(32, 32, bias=False)
        nn.init.orthogonal_(linear.weight, gain=2.5)
        layers += [linear, nn.Tanh()]
    quantizer = make_static_quantizer([torch.randn(8, 32) for _ in range(16)])
    example = (torch.randn(8, 32),)
    module = make_sequential(*layers)
    return Case(
        module, Tracer(), example, converters=[quantizer], reference_converters=[], is_lossy=True
    )


@register_broken
def build_quantized_scores_share_box_scale() -> Case:
    """Concat gives scores the scale of pixel coordinates, so they round to zero.

    The relative L2 error remains below 1%.
    """

    def forward(self: nn.Module, x: Tensor) -> Tensor:
        return torch.cat([self.boxes(x).sigmoid() * 640, self.scores(x).sigmoid()], -1)

    module = make_module(forward, boxes=nn.Linear(8, 4), scores=nn.Linear(8, 2))
    return Case(
        module,
        Tracer(),
        (torch.randn(50, 8),),
        converters=[make_static_quantizer([torch.randn(50, 8) for _ in range(16)])],
        is_lossy=True,
        canonicalize_outputs=lambda inputs, outputs: [outputs[0][:, :4], outputs[0][:, 4:]],
    )
