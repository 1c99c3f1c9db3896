"""Unedited exports that the exporter or its optimiser translates wrongly.

A release that fixes one of these makes the oracle raise LabelError. The case is then a correct one.
"""

import torch
from torch import Tensor, nn

from exports.case import Case, register_broken
from exports.exporters import Dynamo, Pnnx, Tracer
from exports.networks import make_image, make_module, make_sequential


@register_broken
def build_optimizer_drops_divisor_epsilon() -> Case:
    module = make_module(lambda self, x: torch.tanh(x / (x.abs() + 1e-8)))
    return Case(module, Dynamo(), (torch.randn(2, 8),), [(torch.zeros(2, 8),)])


@register_broken
def build_optimizer_drops_log_epsilon() -> Case:
    module = make_module(lambda self, x: torch.log(x.square().mean(-1) + 1e-9))
    return Case(module, Dynamo(), (torch.randn(4, 16),), [(torch.zeros(4, 16),)])


@register_broken
def build_optimizer_merges_disjoint_clips() -> Case:
    module = make_module(lambda self, x: x + x.clamp(-1.0, 0.0).clamp(0.5, 1.0))
    return Case(module, Dynamo(), (torch.randn(2, 8),))


@register_broken
def build_index_add_duplicates() -> Case:
    module = make_module(lambda self, x, indices: torch.zeros(16, 4).index_add(0, indices, x))
    x = torch.randn(4, 4)
    return Case(
        module, Tracer(opset_version=13), (x, torch.arange(4)), [(x, torch.tensor([1, 1, 2, 1]))]
    )


@register_broken
def build_index_put_accumulate_duplicates() -> Case:
    def forward(self: nn.Module, x: Tensor, indices: Tensor) -> Tensor:
        return torch.zeros(16, 4).index_put((indices,), x, accumulate=True)

    x = torch.randn(4, 4)
    return Case(
        make_module(forward), Tracer(), (x, torch.arange(4)), [(x, torch.tensor([1, 1, 2, 1]))]
    )


@register_broken
def build_scatter_mean_duplicates() -> Case:
    def forward(self: nn.Module, x: Tensor, indices: Tensor) -> Tensor:
        return torch.zeros(16).scatter_reduce(0, indices, x, "mean", include_self=False)

    x = torch.randn(4)
    return Case(
        make_module(forward), Dynamo(), (x, torch.arange(4)), [(x, torch.tensor([1, 1, 2, 1]))]
    )


@register_broken
def build_average_pool_divisor() -> Case:
    return Case(make_sequential(nn.AvgPool2d(2, divisor_override=3)), Dynamo(), (make_image(),))


@register_broken
def build_ncnn_average_pool_ceil_mode() -> Case:
    module = make_sequential(
        nn.Conv2d(3, 4, 1), nn.AvgPool2d(3, stride=2, padding=1, ceil_mode=True)
    )
    return Case(module, Pnnx(), (make_image(),))


@register_broken
def build_traced_in_place_view_update() -> Case:
    """The tracer loses an update that is made through a view."""

    def forward(self: nn.Module, x: Tensor) -> Tensor:
        y = self.linear(x)
        y.view(-1).clamp_(max=3)
        return y

    x = torch.randn(4, 8)
    return Case(make_module(forward, linear=nn.Linear(8, 8)), Tracer(), (x,), [(x * 10,)])
