"""PyTorch's settings that make float32 ops compute more coarsely: TF32 and autocast."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from graphlab.formats.torch.calls import TorchConstant
from graphlab.model.types import MACHINE_EPSILONS

PRECISION_EPSILONS = {
    "ieee": 0.0,
    "tf32": MACHINE_EPSILONS["float16"],  # both have 11 significant bits
    "bf16": MACHINE_EPSILONS["bfloat16"],
}
"""The relative spacing of the operands under each value of `fp32_precision`."""

_OP_TYPE_PATTERNS = {
    "matmul": re.compile("mm$|matmul|linear|attention|einsum|tensordot|_cell$"),
    "conv": re.compile("conv"),
    "rnn": re.compile("lstm|gru|rnn"),
}
"""The aten ops that each setting affects, including rare ones that have no declared traits."""
_FIRST_TF32_CAPABILITY = (8, 0)
_PROBE_SIZE = 128
"""The size of the product that tests a CPU. A smaller one may ignore the setting."""
_PROBE_VALUE = 1 + 2.0**-14
"""Only float32 itself can tell this number from 1."""


class Float32Precision(NamedTuple):
    """The `fp32_precision` of each class of ops on one device: a key of `PRECISION_EPSILONS`."""

    matmul: str = "ieee"
    conv: str = "ieee"
    rnn: str = "ieee"

    def get_epsilon(self, op_type: str) -> float:
        """The relative spacing of the operands of the aten op `op_type`, or 0 for float32's."""
        op_class = find_op_class(op_type)
        return 0.0 if op_class is None else PRECISION_EPSILONS[getattr(self, op_class)]


FULL_PRECISION = Float32Precision()
TF32_PRECISION = Float32Precision("tf32", "tf32", "tf32")


@functools.lru_cache(maxsize=4096)
def find_op_class(op_type: str) -> str | None:
    """The field of `Float32Precision` that applies to the aten op `op_type`, if any."""
    for op_class, pattern in _OP_TYPE_PATTERNS.items():
        if pattern.search(op_type):
            return op_class
    return None


def read_float32_precision(device: torch.device) -> Float32Precision:
    """What the process has set for `device`, as far as that has an effect there."""
    precision = Float32Precision(*map(_read_setting, _get_op_settings(device)))
    return remove_unsupported_settings(device, precision)


def remove_unsupported_settings(
    device: torch.device, precision: Float32Precision
) -> Float32Precision:
    """`precision`, with "ieee" for each setting that `device` ignores."""
    return Float32Precision(*(name if is_supported(device, name) else "ieee" for name in precision))


@functools.cache
def is_supported(device: torch.device, precision_name: str) -> bool:
    """Whether `device` has the hardware for `precision_name`."""
    if precision_name == "ieee":
        return True
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= _FIRST_TF32_CAPABILITY
    precision = Float32Precision(matmul=precision_name)
    matrix = torch.full((_PROBE_SIZE, _PROBE_SIZE), _PROBE_VALUE, dtype=torch.float32).to(device)
    with use_float32_precision(device, precision), use_autocast(device, None):
        return bool((matrix @ matrix).max() == _PROBE_SIZE)


@contextlib.contextmanager
def use_float32_precision(device: torch.device, precision: Float32Precision) -> Iterator[None]:
    """Multiply float32 matrices on `device` at `precision`, whatever the process has set."""
    previous_names = []
    try:
        for settings, name in zip(_get_op_settings(device), precision, strict=True):
            if _read_setting(settings) != name:
                previous_names.append((settings, settings.fp32_precision))
                settings.fp32_precision = name
        yield
    finally:
        for settings, previous_name in previous_names:
            settings.fp32_precision = previous_name


def _get_op_settings(device: torch.device) -> list[Any]:
    """The object that holds each field of `Float32Precision`."""
    backends = torch.backends
    if device.type == "cuda":
        return [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    return [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]


def _read_setting(settings: Any) -> str:
    name = settings.fp32_precision
    return name if name in PRECISION_EPSILONS else "ieee"


def read_autocast_dtype(device: torch.device) -> TorchConstant | None:
    """The dtype of the autocast region that this thread is in, for `Call.autocast_dtype`."""
    dtype = _get_autocast_dtype(device)
    return None if dtype is None else TorchConstant(str(dtype).removeprefix("torch."))


def use_autocast(
    device: torch.device, dtype: torch.dtype | None
) -> contextlib.AbstractContextManager[Any]:
    """Autocast to `dtype` on `device`, or with None not at all, whatever the caller has set."""
    if _get_autocast_dtype(device) == dtype:
        return contextlib.nullcontext()
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def _get_autocast_dtype(device: torch.device) -> torch.dtype | None:
    if device.type == "meta" or not torch.is_autocast_enabled(device.type):
        return None
    return torch.get_autocast_dtype(device.type)
