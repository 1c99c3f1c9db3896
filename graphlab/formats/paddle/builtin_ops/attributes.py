"""The attributes that many ops share: `dtype`, scalars, `data_format` and padding."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from graphlab.formats.paddle.registry import require_attribute

type Pads = list[tuple[Any, Any]]
"""The amounts before and after, for each of the last axes. They may be symbolic."""

_DTYPE_NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()


def is_static_value(size: Any, expected: int) -> bool:
    """Comparing a symbolic size would add a guard to the exported program."""
    return isinstance(size, int) and size == expected


def convert_scalar(number: Any, dtype: torch.dtype | None) -> Any:
    """`number` for a tensor of `dtype`. As a float it would promote integers, and round them."""
    if dtype is None or dtype.is_floating_point or not isinstance(number, float):
        return number
    if dtype == torch.bool:
        return bool(number)
    limits = torch.iinfo(dtype)
    return int(min(max(number, limits.min), limits.max))


def parse_dtype(name: str) -> torch.dtype | None:
    """None where the op keeps the type of its input."""
    if name.startswith("Undefined"):
        return None
    require_attribute("dtype", name, *_DTYPE_NAMES)
    return getattr(torch, name)


def accept_data_format(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Let a function for channels-first data take Paddle's `data_format` attribute too."""

    @functools.wraps(function)
    def call_in_layout(x: Tensor, *inputs: Any, data_format: str, **attributes: Any) -> Tensor:
        if data_format.startswith("NC") or data_format == "AnyLayout":
            return function(x, *inputs, **attributes)
        require_attribute("data_format", data_format, "NHWC", "NLC", "NWC", "NDHWC")
        return function(x.movedim(-1, 1), *inputs, **attributes).movedim(1, -1)

    signature = inspect.signature(function)
    parameters = list(signature.parameters.values())
    parameters.append(inspect.Parameter("data_format", inspect.Parameter.KEYWORD_ONLY))
    vars(call_in_layout)["__signature__"] = signature.replace(parameters=parameters)
    return call_in_layout


def pair_pads(paddings: list[int]) -> Pads:
    """[top, bottom, left, right] as [(top, bottom), (left, right)]."""
    return list(zip(paddings[::2], paddings[1::2], strict=True))


def apply_pads(x: Tensor, pads: Pads, value: float = 0.0) -> Tensor:
    """A negative amount crops."""
    amounts: list[Any] = []
    for pair in reversed(pads):  # PyTorch lists the last axis first
        amounts += pair
    return F.pad(x, amounts, value=value)
