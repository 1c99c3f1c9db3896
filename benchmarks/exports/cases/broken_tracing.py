"""Unedited exports whose trace has a property of the example or of module state as a constant."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from exports.case import Case, register_broken
from exports.exporters import Dynamo, Pnnx, TorchExport, Tracer
from exports.networks import (
    BATCH,
    HEIGHT_AND_WIDTH,
    LENGTH,
    apply_attention,
    make_cnn,
    make_image,
    make_mask,
    make_mlp,
    make_module,
    make_sequential,
)


@register_broken
def build_traced_sign_branch() -> Case:
    module = make_module(
        lambda self, x: self.mlp(x) if x.sum() > 0 else -self.mlp(x), mlp=make_mlp()
    )
    return Case(module, Tracer(), (torch.rand(2, 16),), [(-torch.rand(2, 16),)])


@register_broken
def build_traced_magnitude_guard() -> Case:
    """The rescaling of large inputs is not in the trace."""

    def forward(self: nn.Module, x: Tensor) -> Tensor:
        if x.abs().max() > 10:
            x = x / x.abs().max()
        return self.mlp(x)

    return Case(
        make_module(forward, mlp=make_mlp()),
        Tracer(),
        (torch.randn(2, 16),),
        [(torch.randn(2, 16) * 50,)],
    )


@register_broken
def build_traced_flag() -> Case:
    """The flag remains an input because it selects the bias, but its branch is constant."""

    def forward(self: nn.Module, x: Tensor, normalize: Tensor) -> Tensor:
        y = self.mlp(x) + torch.where(normalize, 0.0, 0.5)
        return functional.normalize(y) if normalize else y

    x = torch.randn(2, 16)
    return Case(
        make_module(forward, mlp=make_mlp()),
        Tracer(),
        (x, torch.tensor(True)),
        [(x, torch.tensor(False))],
    )


@register_broken
def build_traced_loop_over_length() -> Case:
    def forward(self: nn.Module, x: Tensor) -> Tensor:
        state = torch.zeros(1, 8)
        for index in range(x.shape[1]):
            state = torch.tanh(self.linear(state) + x[:, index])
        return state

    module = make_module(forward, linear=nn.Linear(8, 8))
    return Case(module, Tracer({"x": LENGTH}), (torch.randn(1, 16, 8),), [(torch.randn(1, 19, 8),)])


@register_broken
def build_traced_step_count() -> Case:
    def forward(self: nn.Module, x: Tensor, steps: Tensor) -> Tensor:
        for _ in range(int(steps)):
            x = x + torch.tanh(self.linear(x)) / steps
        return x

    x = torch.randn(2, 8)
    return Case(
        make_module(forward, linear=nn.Linear(8, 8)),
        Tracer(),
        (x, torch.tensor(1)),
        [(x, torch.tensor(3))],
    )


@register_broken
def build_traced_convergence_loop() -> Case:
    def forward(self: nn.Module, x: Tensor) -> Tensor:
        while x.norm() > 1:
            x = x / 2
        return self.mlp(x)

    x = torch.randn(1, 16)
    return Case(make_module(forward, mlp=make_mlp()), Tracer(), (x,), [(x * 4,)])


@register_broken
def build_traced_batch_in_view() -> Case:
    """len() returns a Python integer, so a larger batch is folded into one row."""
    module = make_module(
        lambda self, x: self.conv(x).reshape(len(x), -1).softmax(-1), conv=nn.Conv2d(3, 2, 3)
    )
    return Case(module, Tracer({"x": BATCH}), (make_image(),), [(make_image(batch_size=3),)])


@register_broken
def build_traced_loop_over_batch() -> Case:
    module = make_module(
        lambda self, x: torch.stack([self.mlp(x[index]) for index in range(len(x))]), mlp=make_mlp()
    )
    return Case(module, Tracer({"x": BATCH}), (torch.randn(1, 16),), [(torch.randn(3, 16),)])


@register_broken
def build_traced_length_divisor() -> Case:
    module = make_module(lambda self, x: self.mlp(x).sum(1) / int(x.shape[1]), mlp=make_mlp())
    return Case(
        module, Tracer({"x": LENGTH}), (torch.randn(1, 16, 16),), [(torch.randn(1, 5, 16),)]
    )


@register_broken
def build_traced_causal_mask_size() -> Case:
    """The file raises at any other length."""

    def forward(self: nn.Module, x: Tensor) -> Tensor:
        length = int(x.shape[1])
        scores = x @ x.transpose(1, 2) + torch.full((length, length), -1e4).triu(1)
        return scores.softmax(-1) @ x

    return Case(
        make_module(forward),
        Tracer({"x": LENGTH}),
        (torch.randn(1, 16, 4),),
        [(torch.randn(1, 7, 4),)],
    )


@register_broken
def build_traced_resize_target() -> Case:
    def forward(self: nn.Module, x: Tensor) -> Tensor:
        size = [int(x.shape[2]), int(x.shape[3])]
        return functional.interpolate(self.conv(x), size=size, mode="bilinear")

    module = make_module(forward, conv=nn.Conv2d(3, 2, 3, stride=2, padding=1))
    return Case(
        module, Tracer({"x": HEIGHT_AND_WIDTH}), (make_image(224, 224),), [(make_image(32, 48),)]
    )


@register_broken
def build_traced_odd_size_padding() -> Case:
    """Correct at every even length."""

    def forward(self: nn.Module, x: Tensor) -> Tensor:
        if x.shape[1] % 2 == 1:
            x = torch.cat([x, x[:, -1:]], 1)
        return functional.avg_pool1d(self.mlp(x).transpose(1, 2), 2)

    module = make_module(forward, mlp=make_mlp())
    return Case(module, Tracer({"x": LENGTH}), (torch.randn(1, 8, 16),), [(torch.randn(1, 9, 16),)])


@register_broken
def build_traced_single_token_branch() -> Case:
    """A decoder that is traced on one token skips its causal mask."""

    def forward(self: nn.Module, x: Tensor) -> Tensor:
        scores = x @ x.transpose(1, 2)
        if x.shape[1] > 1:
            scores = scores + torch.full_like(scores, -1e4).triu(1)
        return scores.softmax(-1) @ x

    return Case(
        make_module(forward),
        Tracer({"x": LENGTH}),
        (torch.randn(1, 1, 4),),
        [(torch.randn(1, 5, 4),)],
    )


@register_broken
def build_traced_sliding_window() -> Case:
    """Correct up to the window length of 24."""

    def forward(self: nn.Module, x: Tensor) -> Tensor:
        if x.shape[1] > 24:
            x = x[:, -24:]
        return self.mlp(x).mean(1)

    module = make_module(forward, mlp=make_mlp())
    return Case(
        module, Tracer({"x": LENGTH}), (torch.randn(1, 16, 16),), [(torch.randn(1, 32, 16),)]
    )


@register_broken
def build_traced_scalar_item() -> Case:
    def forward(self: nn.Module, x: Tensor, temperature: Tensor) -> Tensor:
        return (self.mlp(x) / float(temperature)).softmax(-1) * temperature

    x = torch.randn(2, 16)
    return Case(
        make_module(forward, mlp=make_mlp()),
        Tracer(),
        (x, torch.tensor(1.0)),
        [(x, torch.tensor(0.5))],
    )


@register_broken
def build_traced_numpy_statistic() -> Case:
    module = make_module(
        lambda self, x: self.mlp(x - float(x.detach().numpy().mean())), mlp=make_mlp()
    )
    return Case(module, Tracer(), (torch.randn(2, 16),), [(torch.randn(2, 16) + 1,)])


@register_broken
def build_traced_full_mask_shortcut() -> Case:
    """Attention skips a mask of ones. The final multiplication keeps the mask among the inputs."""

    def forward(self: nn.Module, x: Tensor, attention_mask: Tensor) -> Tensor:
        key_mask = torch.ones(1, 6) if attention_mask.all() else attention_mask
        return apply_attention(x, key_mask) * attention_mask[..., None]

    x = torch.randn(1, 6, 4)
    return Case(
        make_module(forward), Tracer(), (x, make_mask("111111")), [(x, make_mask("111100"))]
    )


@register_broken
def build_traced_detection_count() -> Case:
    def forward(self: nn.Module, scores: Tensor) -> Tensor:
        return scores.topk(int((scores > 0).sum())).values

    scores = torch.linspace(-1, 2, 12)
    return Case(make_module(forward), Tracer(), (scores,), [(-scores,)])


@register_broken
def build_traced_branch_in_ncnn() -> Case:
    module = make_module(
        lambda self, x: self.cnn(x) if x.mean() > -0.5 else self.cnn(-x), cnn=make_cnn()
    )
    return Case(module, Pnnx(), (make_image(),), [(-make_image().abs(),)])


@register_broken
def build_dropped_buffer_update() -> Case:
    """Correct on the first call."""

    def forward(self: nn.Module, x: Tensor) -> Tensor:
        self.average.mul_(0.5).add_(x.mean(0) * 0.5)
        return x - self.average

    x = torch.randn(4, 8)
    return Case(make_module(forward, average=torch.zeros(8)), Dynamo(), (x,), [(x,)])


@register_broken
def build_dropped_python_counter() -> Case:
    """Correct on the first call. The position is a Python integer, not a buffer."""

    def forward(self: nn.Module, x: Tensor) -> Tensor:
        y = x + self.table[self.position % 32]
        self.position += 1
        return y

    x = torch.randn(2, 8)
    return Case(
        make_module(forward, table=torch.randn(32, 8), position=0), TorchExport(), (x,), [(x,)]
    )


@register_broken
def build_training_mode_batch_norm() -> Case:
    module = make_cnn()
    port = copy.deepcopy(module).train()
    return Case(
        module, Tracer(preserves_training_mode=True), (make_image(batch_size=2),), port=port
    )


@register_broken
def build_training_mode_dropout() -> Case:
    module = make_sequential(nn.Linear(16, 32), nn.Dropout(0.1), nn.Linear(32, 8))
    return Case(module, TorchExport(), (torch.randn(4, 16),), port=copy.deepcopy(module).train())
