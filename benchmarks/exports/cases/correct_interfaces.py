"""Correct exports whose inputs, outputs or shapes can cause a false positive."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.nn import functional

from exports.case import Case, register_correct
from exports.converters import make_zipmap_appender, simplify_model
from exports.exporters import Dynamo, Pnnx, TorchExport, Tracer
from exports.networks import (
    BATCH,
    BATCH_AND_LENGTH,
    HEIGHT_AND_WIDTH,
    LENGTH,
    apply_attention,
    compute_scores,
    make_cnn,
    make_image,
    make_mask,
    make_mlp,
    make_module,
    make_sequential,
)


@dataclass
class ClassifierOutput:
    logits: Tensor
    features: Tensor


torch.export.register_dataclass(ClassifierOutput, serialized_type_name="exports.ClassifierOutput")


@register_correct
def build_dict_output() -> Case:
    """The keys are not in sorted order, and the tensors have the same shape."""
    module = make_module(
        lambda self, x: {"start": self.a(x), "end": self.b(x)}, a=nn.Linear(8, 4), b=nn.Linear(8, 4)
    )
    return Case(module, Dynamo(), (torch.randn(2, 8),))


@register_correct
def build_nested_output() -> Case:
    module = make_module(lambda self, x: (x.sin(), [x.cos(), {"tail": (x.tanh(),)}]))
    return Case(module, TorchExport(), (torch.randn(2, 8),))


@register_correct
def build_dataclass_output() -> Case:
    module = make_module(lambda self, x: ClassifierOutput(self.mlp(x), x.relu()), mlp=make_mlp())
    return Case(module, Dynamo(), (torch.randn(2, 16),))


@register_correct
def build_none_output() -> Case:
    module = make_module(lambda self, x: (self.mlp(x), None, x.relu()), mlp=make_mlp())
    return Case(module, Dynamo(), (torch.randn(2, 16),))


@register_correct
def build_scalar_outputs() -> Case:
    module = make_module(lambda self, x: (x.square().mean(), (x > 0).sum(), (x > 0).any()))
    return Case(module, Tracer(), (torch.randn(4, 8),))


@register_correct
def build_repeated_and_passthrough_outputs() -> Case:
    def forward(self: nn.Module, x: Tensor) -> tuple[Tensor, ...]:
        y = self.mlp(x)
        return y, y, x

    # The exporter gives the passed-through output the parameter's name, so the input needs another.
    return Case(
        make_module(forward, mlp=make_mlp()),
        Dynamo(input_names=["features"]),
        (torch.randn(2, 16),),
    )


@register_correct
def build_constant_output() -> Case:
    module = make_module(
        lambda self, x: (self.mlp(x), self.anchors * 2), mlp=make_mlp(), anchors=torch.rand(6, 2)
    )
    return Case(module, Tracer(), (torch.randn(2, 16),))


@register_correct
def build_zipmap() -> Case:
    append_zipmap = make_zipmap_appender(["cat", "dog", "bird"])
    return Case(
        make_sequential(nn.Linear(4, 3), nn.Softmax(-1)),
        Tracer({"x": BATCH}),
        (torch.randn(2, 4),),
        [(torch.randn(5, 4),)],
        converters=[append_zipmap, simplify_model],
        reference_converters=[append_zipmap],
    )


@register_correct
def build_nonzero_shape() -> Case:
    """The outputs are empty for negative inputs."""
    module = make_module(lambda self, x: ((x > 0.5).nonzero(), x[x > 0.5]))
    return Case(module, Tracer(), (torch.randn(4, 8),), [(torch.randn(4, 8),)])


@register_correct
def build_non_maximum_suppression() -> Case:
    """Matrix NMS: a box is dropped if it overlaps any box with a higher score."""

    def forward(self: nn.Module, centers: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        overlaps = (1 - (centers[:, None] - centers[None]).abs()).clamp(min=0).prod(-1)
        is_suppressed = ((overlaps > 0.3) & (scores[None] > scores[:, None])).any(-1)
        is_kept = ~is_suppressed & (scores > 0.1)
        return centers[is_kept], scores[is_kept]

    exporter = Tracer({"centers": {0: "boxes"}, "scores": {0: "boxes"}})
    probes = [(torch.randn(count, 2), torch.rand(count)) for count in (1, 33)]
    probes.append((torch.randn(1, 2), torch.zeros(1)))
    return Case(make_module(forward), exporter, (torch.randn(20, 2), torch.rand(20)), probes)


@register_correct
def build_divisible_image_size() -> Case:
    """The skip connection needs sizes that divide by 4, in both models."""
    module = make_module(
        lambda self, x: x + self.up(self.down(x)),
        down=nn.Conv2d(3, 4, 4, 4),
        up=nn.ConvTranspose2d(4, 3, 4, 4),
    )
    return Case(module, Tracer({"x": HEIGHT_AND_WIDTH}), (make_image(),), [(make_image(12, 20),)])


@register_correct
def build_derived_dimension() -> Case:
    """The archive declares a length that divides by 3. The module also accepts other lengths."""
    module = make_module(lambda self, x: functional.avg_pool1d(x, 3))
    exporter = TorchExport({"x": {1: 3 * Dim("frames", min=2, max=64)}})
    return Case(module, exporter, (torch.randn(2, 12),), [(torch.randn(2, 21),)])


@register_correct
def build_bounded_dimension() -> Case:
    """The archive declares a batch of 2 to 4. The module accepts any batch."""
    exporter = TorchExport({"x": {0: Dim("batch", min=2, max=4)}})
    return Case(make_mlp(), exporter, (torch.randn(4, 16),), [(torch.randn(2, 16),)])


@register_correct
def build_equal_dimensions_named_differently() -> Case:
    module = make_module(lambda self, x, y: torch.cat([x, y], -1).tanh())
    exporter = Tracer({"x": {1: "x_length"}, "y": {1: "y_length"}})
    probes = [(torch.randn(1, 9, 4), torch.randn(1, 9, 2))]
    return Case(module, exporter, (torch.randn(1, 5, 4), torch.randn(1, 5, 2)), probes)


@register_correct
def build_length_limited_by_table() -> Case:
    """Neither model accepts more than 12 positions, which is below the default generated length."""

    def forward(self: nn.Module, input_ids: Tensor) -> Tensor:
        return self.tokens(input_ids) + self.positions(torch.arange(input_ids.shape[1]))

    module = make_module(forward, tokens=nn.Embedding(7, 4), positions=nn.Embedding(12, 4))
    probes = [(torch.randint(7, shape),) for shape in ((1, 1), (3, 12))]
    return Case(
        module, Tracer({"input_ids": BATCH_AND_LENGTH}), (torch.randint(7, (1, 10)),), probes
    )


@register_correct
def build_minimum_image_size() -> Case:
    module = make_sequential(nn.Conv2d(3, 2, 7), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1))
    return Case(
        module, Tracer({"x": HEIGHT_AND_WIDTH}), (make_image(10, 10),), [(make_image(8, 31),)]
    )


@register_correct
def build_static_export_of_flexible_module() -> Case:
    module = make_module(lambda self, x: self.mlp(x).sum(1) / int(x.shape[1]), mlp=make_mlp())
    return Case(module, Tracer(), (torch.randn(2, 5, 16),))


@register_correct
def build_dynamic_resize() -> Case:
    def forward(self: nn.Module, x: Tensor) -> Tensor:
        return functional.interpolate(self.conv(x), size=x.shape[2:], mode="bilinear")

    module = make_module(forward, conv=nn.Conv2d(3, 2, 3, stride=2, padding=1))
    probes = [(make_image(7, 13),), (make_image(1, 1),), (make_image(225, 223),)]
    return Case(
        module, Tracer({"x": HEIGHT_AND_WIDTH}), (make_image(),), probes, absolute_tolerance=1e-4
    )


@register_correct
def build_bidirectional_lstm() -> Case:
    module = make_module(
        lambda self, x: self.lstm(x), lstm=nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True)
    )
    probes = [(torch.randn(3, 9, 4),), (torch.randn(1, 1, 4),)]
    return Case(module, Tracer({"x": BATCH_AND_LENGTH}), (torch.randn(1, 5, 4),), probes)


@register_correct
def build_gru_with_state() -> Case:
    module = make_module(lambda self, x, state: self.gru(x, state), gru=nn.GRU(4, 6))
    probes = [(torch.randn(40, 2, 4), torch.randn(1, 2, 6))]
    return Case(
        module, Tracer({"x": {0: "length"}}), (torch.randn(5, 2, 4), torch.zeros(1, 2, 6)), probes
    )


@register_correct
def build_masked_attention() -> Case:
    def forward(self: nn.Module, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        heads = self.tokens(input_ids).unflatten(-1, (2, 4)).transpose(1, 2)
        bias = (1 - attention_mask[:, None, None, :].float()) * torch.finfo(torch.float32).min
        return functional.scaled_dot_product_attention(heads, heads, heads, bias)

    module = make_module(forward, tokens=nn.Embedding(20, 8))
    exporter = Dynamo({"input_ids": BATCH_AND_LENGTH, "attention_mask": BATCH_AND_LENGTH})
    example = (torch.randint(20, (2, 6)), make_mask("111111", "111111"))
    probes = [
        (torch.randint(20, (3, 4)), make_mask("1100", "0011", "0000")),
        (torch.randint(20, (1, 1)), make_mask("1")),
    ]
    return Case(module, exporter, example, probes)


@register_correct
def build_key_value_cache() -> Case:
    """The mask's length must be the sum of two other dynamic dimensions."""

    def forward(
        self: nn.Module, x: Tensor, attention_mask: Tensor, past_key: Tensor, past_value: Tensor
    ) -> tuple[Tensor, ...]:
        key = torch.cat([past_key, self.key(x)], 1)
        value = torch.cat([past_value, self.value(x)], 1)
        scores = compute_scores(x, key).masked_fill(attention_mask[:, None] == 0, -1e4)
        return scores.softmax(-1) @ value, key, value

    def make_inputs(length: int, mask: str) -> tuple[Tensor, ...]:
        cache_shape = (1, len(mask) - length, 4)
        return (
            torch.randn(1, length, 4),
            make_mask(mask),
            torch.randn(cache_shape),
            torch.randn(cache_shape),
        )

    module = make_module(forward, key=nn.Linear(4, 4), value=nn.Linear(4, 4))
    past = {1: "past_length"}
    exporter = Tracer(
        {"x": LENGTH, "attention_mask": {1: "total_length"}, "past_key": past, "past_value": past}
    )
    probes = [make_inputs(3, "111"), make_inputs(1, "0011111")]
    return Case(module, exporter, make_inputs(2, "11111"), probes, absolute_tolerance=1e-4)


@register_correct
def build_boolean_mask_input() -> Case:
    module = make_module(lambda self, x, mask: apply_attention(x, mask))
    x = torch.randn(1, 6, 4)
    probes = [(x, make_mask(row, dtype=torch.bool)) for row in ("001111", "000000")]
    return Case(
        module,
        Tracer(),
        (x, make_mask("111111", dtype=torch.bool)),
        probes,
        absolute_tolerance=1e-4,
    )


@register_correct
def build_lengths_input() -> Case:
    """A length must lie within its tensor."""

    def forward(self: nn.Module, x: Tensor, lengths: Tensor) -> Tensor:
        return x.cumsum(1)[torch.arange(2), lengths - 1] / lengths[:, None]

    x = torch.randn(2, 5, 4)
    return Case(
        make_module(forward), Tracer(), (x, torch.tensor([5, 5])), [(x, torch.tensor([1, 3]))]
    )


@register_correct
def build_uint8_image_input() -> Case:
    module = make_module(
        lambda self, image: self.cnn(image.permute(0, 3, 1, 2).float() / 255), cnn=make_cnn()
    )
    image = torch.randint(256, (1, 8, 8, 3), dtype=torch.uint8)
    return Case(module, Tracer(), (image,), [(torch.full_like(image, 255),)])


@register_correct
def build_scalar_input() -> Case:
    module = make_module(lambda self, x, temperature: (x / temperature).softmax(-1))
    x = torch.randn(2, 8)
    return Case(module, Tracer(), (x, torch.tensor(1.0)), [(x, torch.tensor(0.3))])


@register_correct
def build_exported_cond() -> Case:
    module = make_module(lambda self, x, flag: torch.cond(flag, torch.sin, torch.cos, (x,)))
    x = torch.randn(2, 8)
    return Case(module, Dynamo(), (x, torch.tensor(True)), [(x, torch.tensor(False))])


@register_correct
def build_pruned_input() -> Case:
    """The tracer removes the unused second of three inputs."""
    module = make_module(lambda self, x, unused=None, bias=None: self.mlp(x - bias), mlp=make_mlp())
    return Case(module, Tracer(), (torch.randn(2, 16), torch.randn(2, 16), torch.randn(2, 16)))


@register_correct
def build_renamed_inputs() -> Case:
    """The inputs have the same shape, and their new names sort in the opposite order."""
    module = make_module(lambda self, left, right: self.mlp(left - 2 * right), mlp=make_mlp())
    return Case(
        module,
        Tracer(input_names=["source", "candidate"]),
        (torch.randn(2, 16), torch.randn(2, 16)),
    )


@register_correct
def build_input_updated_in_place() -> Case:
    module = make_module(lambda self, x: self.mlp(x.mul_(2).relu_()), mlp=make_mlp())
    return Case(module, TorchExport(), (torch.randn(2, 16),))


@register_correct
def build_preserved_buffer_update() -> Case:
    """The archive updates its buffer as the module does."""

    def forward(self: nn.Module, x: Tensor) -> Tensor:
        self.average.mul_(0.5).add_(x.mean(0) * 0.5)
        return x - self.average

    x = torch.randn(4, 8)
    return Case(make_module(forward, average=torch.zeros(8)), TorchExport(), (x,), [(x,)])


@register_correct
def build_ncnn_two_inputs_and_outputs() -> Case:
    module = make_module(
        lambda self, x, y: (self.a(x) - self.b(y), self.b(y).sigmoid()), a=make_cnn(), b=make_cnn()
    )
    return Case(
        module, Pnnx(), (make_image(), make_image()), [(make_image(13, 7), make_image(13, 7))]
    )
