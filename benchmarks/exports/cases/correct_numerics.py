"""Correct exports whose values can cause a false positive.

The values include ties, saturation, cancellation and non-finite results.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from exports.case import Case, Outputs, register_correct
from exports.converters import simplify_model
from exports.exporters import Dynamo, Inputs, Pnnx, Tracer
from exports.networks import (
    BATCH,
    apply_attention,
    make_batch_norm,
    make_cnn,
    make_image,
    make_mask,
    make_mlp,
    make_module,
    make_sequential,
)


def gather_selected_scores(inputs: Inputs, outputs: Outputs) -> Outputs:
    """Replace the last output, indices into the rounded input, by the scores that they select."""
    scores = inputs[0].round().numpy()
    return [*outputs[:-1], np.take_along_axis(scores, outputs[-1], -1)]


@register_correct
def build_top_k_ties() -> Case:
    module = make_module(lambda self, x: tuple(x.round().topk(5)))
    return Case(
        module, Tracer(), (torch.randn(4, 40),), canonicalize_outputs=gather_selected_scores
    )


@register_correct
def build_sort_ties() -> Case:
    module = make_module(lambda self, x: x.round().argsort(-1, descending=True))
    return Case(
        module, Dynamo(), (torch.randn(4, 40),), canonicalize_outputs=gather_selected_scores
    )


@register_correct
def build_argmax_ties() -> Case:
    module = make_module(lambda self, x: self.mlp(x).clamp(max=0.1).argmax(-1), mlp=make_mlp())
    return Case(module, Tracer(), (torch.randn(8, 16),))


@register_correct
def build_saturated_sigmoid() -> Case:
    """The outputs are near 1e-9, where ONNX Runtime's sigmoid has no relative accuracy."""
    module = make_module(lambda self, x: (self.cnn(x) - 20).sigmoid(), cnn=make_cnn())
    return Case(module, Tracer(), (make_image(),))


@register_correct
def build_saturated_tanh_complement() -> Case:
    module = make_module(lambda self, x: 1 - torch.tanh(self.mlp(x) + 8), mlp=make_mlp())
    return Case(module, Tracer(), (torch.randn(4, 16),))


@register_correct
def build_peaked_softmax() -> Case:
    module = make_module(lambda self, x: (self.mlp(x) * 100).softmax(-1), mlp=make_mlp())
    return Case(module, Tracer(), (torch.randn(8, 16),), absolute_tolerance=1e-4)


@register_correct
def build_variance_cancellation() -> Case:
    def forward(self: nn.Module, x: Tensor) -> Tensor:
        shifted = x + 100
        return shifted.square().mean(-1) - shifted.mean(-1).square()

    return Case(make_module(forward), Tracer(), (torch.randn(4, 256),), absolute_tolerance=2e-2)


@register_correct
def build_pairwise_distance_cancellation() -> Case:
    """The diagonal is zero up to rounding."""

    def forward(self: nn.Module, x: Tensor) -> Tensor:
        squared_norms = x.square().sum(-1, keepdim=True)
        return squared_norms + squared_norms.T - 2 * x @ x.T

    return Case(make_module(forward), Tracer(), (torch.randn(6, 64),), absolute_tolerance=1e-2)


@register_correct
def build_output_zero_up_to_rounding() -> Case:
    module = make_module(lambda self, x: self.norm(x).mean(-1), norm=nn.LayerNorm(64))
    return Case(module, Tracer(), (torch.randn(4, 64),))


@register_correct
def build_dead_channels() -> Case:
    module = make_sequential(nn.Conv2d(3, 8, 3), make_batch_norm(8), nn.ReLU())
    module.layers[1].bias.data = torch.tensor([0, -1, -1.5, -2, -3, -100, -100, 0])
    return Case(module, Dynamo(), (make_image(16, 16),))


@register_correct
def build_mixed_channel_scales() -> Case:
    scales = torch.tensor([3e7, 1, 1e-6, 1]).reshape(1, 4, 1, 1)
    module = make_module(
        lambda self, x: (self.cnn(x).abs() + 1) * self.scales, cnn=make_cnn(), scales=scales
    )
    return Case(module, Tracer(), (make_image(),))


@register_correct
def build_nan_on_both_sides() -> Case:
    return Case(make_module(lambda self, x: x.sqrt() + x.log()), Tracer(), (torch.randn(4, 8),))


@register_correct
def build_negative_infinity_logits() -> Case:
    def forward(self: nn.Module, x: Tensor) -> Tensor:
        return self.mlp(x).masked_fill(self.is_suppressed, -torch.inf)

    module = make_module(forward, mlp=make_mlp(), is_suppressed=torch.arange(8) % 3 == 0)
    return Case(module, Tracer(), (torch.randn(4, 16),))


@register_correct
def build_fully_masked_row() -> Case:
    """Both models give NaN for the second row."""
    module = make_module(
        lambda self, x, attention_mask: apply_attention(x, attention_mask, -torch.inf)
    )
    return Case(
        module,
        Tracer(),
        (torch.randn(2, 6, 4), make_mask("111100", "000000")),
        absolute_tolerance=1e-4,
    )


@register_correct
def build_long_reduction() -> Case:
    module = make_module(lambda self, x: (x.sum(-1), x.square().mean(-1)))
    return Case(module, Tracer(), (torch.randn(2, 200_000),), absolute_tolerance=5e-2)


@register_correct
def build_long_cumulative_sum() -> Case:
    return Case(
        make_module(lambda self, x: x.cumsum(-1)),
        Tracer(),
        (torch.randn(1, 20_000),),
        absolute_tolerance=2e-2,
    )


@register_correct
def build_large_angle_sine() -> Case:
    """The sine turns the rounding error of an angle near 1000 into an absolute error."""
    module = make_module(lambda self, x: torch.sin(self.linear(x) * 1000), linear=nn.Linear(64, 16))
    return Case(module, Tracer(), (torch.randn(4, 64),), absolute_tolerance=1e-2)


@register_correct
def build_deep_residual_network() -> Case:
    def forward(self: nn.Module, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = x + block(x)
        return x

    blocks = nn.ModuleList(
        nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU()) for _ in range(32)
    )
    return Case(
        make_module(forward, blocks=blocks),
        Tracer(),
        (torch.randn(2, 16),),
        absolute_tolerance=1e-4,
    )


@register_correct
def build_decomposed_group_norm() -> Case:
    module = make_sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU())
    return Case(module, Tracer(), (make_image(),), absolute_tolerance=1e-4)


@register_correct
def build_float64_network() -> Case:
    return Case(make_mlp().double(), Tracer(), (torch.randn(4, 16, dtype=torch.float64),))


@register_correct
def build_complex_output() -> Case:
    module = make_module(lambda self, x: torch.fft.rfft(x))
    return Case(module, Dynamo(), (torch.randn(2, 16),), absolute_tolerance=1e-4)


@register_correct
def build_preserved_epsilon() -> Case:
    module = make_module(lambda self, x: functional.normalize(x) + x / (x.abs() + 1e-4))
    return Case(module, Dynamo(), (torch.randn(4, 8),))


@register_correct
def build_negative_integer_arithmetic() -> Case:
    module = make_module(lambda self, offsets: (offsets // 4, offsets % 4))
    return Case(module, Dynamo(), (torch.arange(8),), [(torch.arange(8) - 9,)])


@register_correct
def build_scatter_add_duplicates() -> Case:
    module = make_module(lambda self, x, indices: torch.zeros(5).scatter_add(0, indices, x))
    x = torch.randn(12)
    return Case(
        module, Tracer(), (x, torch.randint(5, (12,))), [(x, torch.zeros(12, dtype=torch.int64))]
    )


@register_correct
def build_dropout_in_eval_mode() -> Case:
    module = make_sequential(nn.Linear(16, 32), nn.Dropout(0.5), nn.Linear(32, 8))
    return Case(module, Dynamo(), (torch.randn(4, 16),))


@register_correct
def build_simplified_cnn() -> Case:
    probes = [(make_image(batch_size=3),)]
    return Case(
        make_cnn(), Tracer({"x": BATCH}), (make_image(),), probes, converters=[simplify_model]
    )


@register_correct
def build_ncnn_winograd_convolution() -> Case:
    module = make_sequential(
        nn.Conv2d(3, 32, 3), make_batch_norm(32), nn.Hardswish(), nn.Conv2d(32, 32, 3)
    )
    return Case(
        module, Pnnx(), (make_image(16, 16),), [(make_image(9, 31),)], absolute_tolerance=5e-4
    )


@register_correct
def build_ncnn_classifier() -> Case:
    module = make_sequential(
        make_cnn(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5), nn.Softmax(1)
    )
    return Case(module, Pnnx(), (make_image(),), [(make_image(13, 7),)])


@register_correct
def build_antialiased_resize() -> Case:
    module = make_module(
        lambda self, x: functional.interpolate(x, size=(5, 5), mode="bicubic", antialias=True)
    )
    return Case(module, Dynamo(), (make_image(16, 16),))


@register_correct
def build_ncnn_fractional_scale_resize() -> Case:
    module = make_sequential(nn.Conv2d(3, 4, 1), nn.Upsample(scale_factor=1.5, mode="bilinear"))
    probes = [(make_image(10, 13),), (make_image(224, 224),)]
    return Case(module, Pnnx(), (make_image(7, 7),), probes, absolute_tolerance=1e-4)
