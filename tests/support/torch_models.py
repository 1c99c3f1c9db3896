"""Small PyTorch models, each with a feature that is difficult to run op by op.

A model whose source lines are tested must be defined here: graphlab takes a file under any
directory named "torch" for a part of PyTorch.
"""

import functools
import warnings
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.jit import _freeze, _script, _trace

if TYPE_CHECKING:
    from torch import Tensor


# PyTorch 2.16 has no public API to create TorchScript, but users have files from earlier versions.
def script_module(module):
    with warnings.catch_warnings(action="ignore"):
        return _script.script(module)


def trace_module(module, example):
    with warnings.catch_warnings(action="ignore"):
        return _trace.trace(module, example, check_trace=False)


def freeze_module(module):
    with warnings.catch_warnings(action="ignore"):
        return _freeze.freeze(module)


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
        )
        self.block = nn.Conv2d(8, 8, 3, padding=1)
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        x = self.stem(x)
        y = self.block(x)
        y += x
        return self.head(y.relu_().mean((2, 3)))


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(4))

    def forward(self, x):
        y = x * 2
        row = y[0]
        snapshot = y + 0
        y[:, 1] = 7
        row.mul_(3)
        self.calls.add_(1)
        x.add_(5)
        return y + self.calls, snapshot, row * 1, x * 1


class MultiOutputOps(nn.Module):
    def forward(self, x):
        (split,) = x.split(100)
        (chunk,) = x.chunk(1)
        (row,) = x[:1].unbind()
        values, indices = x.max(1)
        return (
            split + chunk + row,
            values,
            indices,
            x.masked_fill(x > 0, float("-inf")).topk(2).values,
        )


class Regions(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        with torch.no_grad():
            y = self.linear(x)
        with torch.autocast("cpu", torch.bfloat16):
            z = self.linear(y)
        return y, z.float()


class ControlFlow(nn.Module):
    def forward(self, x):
        y = torch.cond(x.sum() > 0, lambda tensor: tensor.cos(), lambda tensor: tensor.sin(), (x,))
        _, z = torch.while_loop(
            lambda count, tensor: count < 3,
            lambda count, tensor: (count + 1, tensor * 2),
            (torch.tensor(0), y),
        )
        return z


class Nested(nn.Module):
    def forward(self, x, extras, scale=1):
        total = (x + extras["bias"]) * extras["pair"][0] - extras["pair"][1]
        return {"total": total * scale, "rest": (total.sum(), total, None)}


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.positive_branch = nn.Linear(4, 4)
        self.negative_branch = nn.Linear(4, 4)

    def forward(self, x):
        if x.sum() > 0:
            return self.positive_branch(x)
        return self.negative_branch(x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        output, (hidden, _) = self.lstm(x)
        return output, hidden


class WeightNormed(nn.Module):
    def __init__(self):
        super().__init__()
        self.parametrized = nn.utils.parametrizations.weight_norm(nn.Linear(4, 6))
        with warnings.catch_warnings(action="ignore"):  # deprecated, but common in released models
            self.legacy = nn.utils.weight_norm(nn.Linear(6, 3))

    def forward(self, x):
        return self.legacy(self.parametrized(x).tanh())


class SignWithEpsilon(nn.Module):
    def forward(self, x):
        y = torch.relu(x)
        return y / (y.abs() + 1e-8)


def wrap_function(function):
    @functools.wraps(function)
    def call_function(*args, **kwargs):
        return function(*args, **kwargs)

    return call_function


class UnresolvedAnnotations(nn.Module):
    def forward(self, x: Tensor, scale: Tensor | None = None) -> Tensor:
        return x.relu()


class DecoratedUnresolvedAnnotations(nn.Module):
    @wrap_function
    @torch.no_grad()
    def forward(self, x: torch.NoSuchType) -> Tensor:
        return x.relu()
