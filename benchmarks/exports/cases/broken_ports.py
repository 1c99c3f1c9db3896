"""Exact exports of a module with a typical porting error. The reference is the original module."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from exports.case import Case, register_broken
from exports.converters import make_zipmap_appender
from exports.exporters import Dynamo, Pnnx, TorchExport, Tracer
from exports.networks import (
    BATCH,
    HEIGHT_AND_WIDTH,
    apply_attention,
    compute_scores,
    make_cnn,
    make_image,
    make_mask,
    make_mlp,
    make_module,
    make_port,
    make_sequential,
)


@register_broken
def build_mask_ignored() -> Case:
    module = make_module(lambda self, x, attention_mask: apply_attention(x, attention_mask))
    port = make_module(lambda self, x, attention_mask: compute_scores(x, x).softmax(-1) @ x)
    x = torch.randn(1, 6, 4)
    return Case(module, Dynamo(), (x, make_mask("111111")), [(x, make_mask("111100"))], port)


@register_broken
def build_positions_ignore_left_padding() -> Case:
    """Correct with right padding."""

    def forward(self: nn.Module, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        positions = (attention_mask.cumsum(-1) - 1).clamp(min=0)
        return (self.tokens(input_ids) + self.positions(positions)) * attention_mask[..., None]

    def forward_port(self: nn.Module, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return (self.tokens(input_ids) + self.positions(torch.arange(6))) * attention_mask[
            ..., None
        ]

    module = make_module(forward, tokens=nn.Embedding(20, 4), positions=nn.Embedding(6, 4))
    ids = torch.randint(20, (1, 6))
    probes = [(ids, make_mask("001111"))]
    return Case(
        module, Tracer(), (ids, make_mask("111111")), probes, make_port(module, forward_port)
    )


@register_broken
def build_last_token_ignores_right_padding() -> Case:
    """Correct with left padding."""

    def forward(self: nn.Module, x: Tensor, attention_mask: Tensor) -> Tensor:
        last_index = (attention_mask * torch.arange(6)).argmax(-1)
        return x[torch.arange(2), last_index]

    port = make_module(
        lambda self, x, attention_mask: x[:, -1] * attention_mask.amax(-1, keepdim=True)
    )
    x = torch.randn(2, 6, 4)
    example = (x, make_mask("111111", "111111"))
    return Case(make_module(forward), Tracer(), example, [(x, make_mask("111111", "111100"))], port)


@register_broken
def build_mask_of_first_row() -> Case:
    """Wrong only for a batch whose rows have different masks."""
    module = make_module(lambda self, x, attention_mask: apply_attention(x, attention_mask))
    port = make_module(lambda self, x, attention_mask: apply_attention(x, attention_mask[:1]))
    exporter = Tracer({"x": BATCH, "attention_mask": BATCH})
    probes = [(torch.randn(2, 6, 4), make_mask("111111", "111000"))]
    return Case(module, exporter, (torch.randn(1, 6, 4), make_mask("111111")), probes, port)


@register_broken
def build_reduction_across_batch() -> Case:
    """Wrong only for a batch of different rows."""
    module = make_module(lambda self, x: self.mlp(x - x.mean(1, keepdim=True)), mlp=make_mlp())
    port = make_port(module, lambda self, x: self.mlp(x - x.mean()))
    return Case(module, Tracer({"x": BATCH}), (torch.randn(1, 16),), [(torch.randn(3, 16),)], port)


@register_broken
def build_truncating_integer_division() -> Case:
    module = make_module(lambda self, offsets: torch.div(offsets, 4, rounding_mode="floor"))
    port = make_module(lambda self, offsets: torch.div(offsets, 4, rounding_mode="trunc"))
    return Case(module, Tracer(), (torch.arange(8),), [(torch.arange(8) - 6,)], port)


@register_broken
def build_modulo_sign() -> Case:
    module = make_module(lambda self, phase: torch.remainder(phase, 6.25))
    port = make_module(lambda self, phase: torch.fmod(phase, 6.25))
    return Case(module, Tracer(), (torch.rand(2, 8) * 20,), [(-torch.rand(2, 8),)], port)


@register_broken
def build_scatter_overwrites_duplicates() -> Case:
    module = make_module(lambda self, x, indices: torch.zeros(1000).scatter_add(0, indices, x))
    port = make_module(lambda self, x, indices: torch.zeros(1000).scatter(0, indices, x))
    x = torch.randn(4)
    return Case(
        module, TorchExport(), (x, torch.arange(4)), [(x, torch.tensor([3, 3, 0, 1]))], port
    )


@register_broken
def build_swapped_outputs() -> Case:
    module = make_module(
        lambda self, x: (self.start(x), self.end(x)), start=nn.Linear(8, 4), end=nn.Linear(8, 4)
    )
    port = make_port(module, lambda self, x: (self.end(x), self.start(x)))
    return Case(module, Tracer(), (torch.randn(2, 8),), port=port)


@register_broken
def build_duplicated_output() -> Case:
    module = make_module(
        lambda self, x: (self.start(x), self.end(x)), start=nn.Linear(8, 4), end=nn.Linear(8, 4)
    )
    port = make_port(module, lambda self, x: (self.start(x), self.start(x)))
    return Case(module, Tracer(), (torch.randn(2, 8),), port=port)


@register_broken
def build_missing_output() -> Case:
    module = make_module(
        lambda self, x: (self.boxes(x), self.masks(x)), boxes=nn.Linear(8, 4), masks=nn.Linear(8, 6)
    )
    return Case(
        module,
        Tracer(),
        (torch.randn(2, 8),),
        port=make_port(module, lambda self, x: self.boxes(x)),
    )


@register_broken
def build_missing_final_softmax() -> Case:
    """The file's output equals an intermediate tensor of the reference."""
    module = make_module(lambda self, x: self.mlp(x).softmax(-1), mlp=make_mlp())
    return Case(
        module, Tracer(), (torch.randn(2, 16),), port=make_port(module, lambda self, x: self.mlp(x))
    )


@register_broken
def build_transposed_output() -> Case:
    module = make_cnn()
    port = make_port(module, lambda self, x: self.layers(x).permute(0, 2, 3, 1))
    return Case(module, Tracer(), (make_image(4, 4),), port=port)


@register_broken
def build_zipmap_label_order() -> Case:
    return Case(
        make_sequential(nn.Linear(4, 3), nn.Softmax(-1)),
        Tracer({"x": BATCH}),
        (torch.randn(2, 4),),
        converters=[make_zipmap_appender(["bird", "cat", "dog"])],
        reference_converters=[make_zipmap_appender(["cat", "dog", "bird"])],
    )


@register_broken
def build_huge_channel_hides_error() -> Case:
    offset = torch.tensor([3e7, 0, 0, 0]).reshape(1, 4, 1, 1)
    module = make_module(lambda self, x: self.cnn(x) + self.offset, cnn=make_cnn(), offset=offset)
    port = make_port(module, lambda self, x: self.cnn(x) * 1.05 + self.offset)
    return Case(module, Tracer(), (make_image(),), port=port)


@register_broken
def build_box_coordinates_hide_scores() -> Case:
    """The port approximates the sigmoid of one score, beside four coordinates in pixels."""

    def forward(self: nn.Module, x: Tensor) -> Tensor:
        return torch.cat([self.boxes(x).sigmoid() * 4096, self.score(x).sigmoid()], -1)

    def forward_port(self: nn.Module, x: Tensor) -> Tensor:
        return torch.cat(
            [self.boxes(x).sigmoid() * 4096, functional.hardsigmoid(self.score(x))], -1
        )

    module = make_module(forward, boxes=nn.Linear(8, 4), score=nn.Linear(8, 1))
    return Case(module, Tracer(), (torch.randn(1, 50, 8),), port=make_port(module, forward_port))


@register_broken
def build_stale_checkpoint() -> Case:
    """The file lacks the last optimiser step."""
    module = make_mlp()
    port = copy.deepcopy(module)
    for parameter in module.parameters():
        parameter.data += 1e-3 * torch.randn_like(parameter).sign()
    return Case(module, TorchExport(), (torch.randn(4, 16),), port=port)


@register_broken
def build_stale_embedding_rows() -> Case:
    """The last quarter of the vocabulary was added after the checkpoint."""
    module = make_module(lambda self, input_ids: self.tokens(input_ids), tokens=nn.Embedding(64, 8))
    port = copy.deepcopy(module)
    port.tokens.weight.data[48:].normal_()
    return Case(module, Tracer(), (torch.arange(6)[None],), [(torch.arange(58, 64)[None],)], port)


@register_broken
def build_layer_norm_epsilon() -> Case:
    """Visible only on inputs of small variance."""
    module = make_sequential(nn.LayerNorm(16, eps=1e-6))
    port = make_sequential(nn.LayerNorm(16, eps=1e-5))
    return Case(module, Tracer(), (torch.randn(4, 16),), [(torch.randn(4, 16) * 1e-2,)], port)


@register_broken
def build_batch_norm_epsilon() -> Case:
    """The exporter folds the wrong epsilon into the convolution."""
    module = make_cnn()
    port = copy.deepcopy(module)
    module.layers[1].eps = 1e-3
    return Case(module, Tracer(), (make_image(),), port=port)


@register_broken
def build_gelu_approximation() -> Case:
    port = make_sequential(nn.GELU("tanh"))
    return Case(make_sequential(nn.GELU()), Tracer(), (torch.randn(8, 32),), port=port)


@register_broken
def build_unbiased_variance() -> Case:
    module = make_module(lambda self, x: x / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt())
    port = make_module(lambda self, x: x / (x.var(-1, correction=1, keepdim=True) + 1e-5).sqrt())
    return Case(module, Tracer(), (torch.randn(2, 256),), port=port)


@register_broken
def build_resize_align_corners() -> Case:
    module = make_sequential(nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True))
    port = make_sequential(nn.Upsample(scale_factor=2, mode="bilinear"))
    return Case(module, Tracer(), (make_image(),), port=port)


@register_broken
def build_pool_ceil_mode() -> Case:
    """Wrong only at odd sizes."""
    module = make_sequential(nn.MaxPool2d(2, ceil_mode=True), nn.AdaptiveAvgPool2d(1))
    port = make_sequential(nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1))
    return Case(
        module, Tracer({"x": HEIGHT_AND_WIDTH}), (make_image(),), [(make_image(9, 7),)], port
    )


@register_broken
def build_max_pool_zero_padding() -> Case:
    """Wrong only where a border window is all negative."""
    module = make_sequential(nn.MaxPool2d(3, stride=2, padding=1))
    port = make_sequential(nn.ZeroPad2d(1), nn.MaxPool2d(3, stride=2))
    return Case(module, Tracer(), (torch.rand(1, 3, 8, 8),), [(-torch.rand(1, 3, 8, 8),)], port)


@register_broken
def build_relu_for_relu6() -> Case:
    """Wrong only for activations above 6."""
    module = make_sequential(nn.Conv2d(3, 4, 3), nn.ReLU6())
    port = copy.deepcopy(module)
    port.layers[1] = nn.ReLU()
    return Case(module, Pnnx(), (make_image(),), [(make_image() * 10,)], port)


@register_broken
def build_swapped_color_channels() -> Case:
    module = make_cnn()
    port = copy.deepcopy(module)
    port.layers[0].weight.data = port.layers[0].weight.data.flip(1)
    gray_image = torch.randn(1, 1, 8, 8).repeat(1, 3, 1, 1)
    return Case(module, Pnnx(), (gray_image,), [(make_image(),)], port)


@register_broken
def build_unstable_softmax() -> Case:
    """The exponential overflows for logits above 88."""
    module = make_module(lambda self, x: (x * 10).softmax(-1))
    port = make_module(lambda self, x: (x * 10).exp() / (x * 10).exp().sum(-1, keepdim=True))
    return Case(module, Tracer(), (torch.randn(4, 8),), [(torch.randn(4, 8) * 10,)], port)


@register_broken
def build_untaken_cond_branch() -> Case:
    """Both branches are in the file, and the one that the example does not take is wrong."""
    module = make_module(lambda self, x, flag: torch.cond(flag, torch.sin, torch.cos, (x,)))
    port = make_module(lambda self, x, flag: torch.cond(flag, torch.sin, torch.tanh, (x,)))
    x = torch.randn(2, 8)
    return Case(module, Dynamo(), (x, torch.tensor(True)), [(x, torch.tensor(False))], port)


@register_broken
def build_cache_position_offset() -> Case:
    """Correct while the cache is empty."""

    def forward(self: nn.Module, x: Tensor, past_key: Tensor) -> Tensor:
        return torch.cat([past_key, x * torch.cos(torch.arange(2) + past_key.shape[1])[:, None]], 1)

    def forward_port(self: nn.Module, x: Tensor, past_key: Tensor) -> Tensor:
        return torch.cat([past_key, x * torch.cos(torch.arange(2))[:, None]], 1)

    x = torch.randn(1, 2, 4)
    exporter = Tracer({"past_key": {1: "past_length"}})
    probes = [(x, torch.randn(1, 3, 4))]
    return Case(
        make_module(forward), exporter, (x, torch.zeros(1, 0, 4)), probes, make_module(forward_port)
    )


@register_broken
def build_swapped_initial_states() -> Case:
    """Correct for initial states of zero."""
    module = make_module(lambda self, x, h0, c0: self.lstm(x, (h0, c0))[0], lstm=nn.LSTM(4, 6))
    port = make_port(module, lambda self, x, h0, c0: self.lstm(x, (c0, h0))[0])
    x = torch.randn(5, 1, 4)
    example = (x, torch.zeros(1, 1, 6), torch.zeros(1, 1, 6))
    return Case(module, Tracer(), example, [(x, torch.randn(1, 1, 6), torch.randn(1, 1, 6))], port)


@register_broken
def build_segment_ids_ignored() -> Case:
    """Correct for segment ids of zero."""

    def forward(self: nn.Module, input_ids: Tensor, token_type_ids: Tensor) -> Tensor:
        return self.tokens(input_ids) + self.segments(token_type_ids)

    def forward_port(self: nn.Module, input_ids: Tensor, token_type_ids: Tensor) -> Tensor:
        return self.tokens(input_ids) + self.segments(token_type_ids * 0)

    module = make_module(forward, tokens=nn.Embedding(20, 4), segments=nn.Embedding(2, 4))
    ids = torch.randint(20, (1, 6))
    probes = [(ids, make_mask("000111"))]
    return Case(
        module, Tracer(), (ids, make_mask("000000")), probes, make_port(module, forward_port)
    )
