"""The PyTorch function behind each pnnx op type. A name is looked up, and never evaluated."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from graphlab.errors import GraphlabError
from graphlab.formats.pnnx.adapters import ADAPTED_FUNCTIONS
from graphlab.formats.torch import ops

_NAMESPACES = {
    "F": torch.nn.functional,
    "torch": torch,
    "Tensor": torch.Tensor,
    "torch.fft": torch.fft,
    "torch.linalg": torch.linalg,
    "torch.special": torch.special,
}


def find_function(op_type: str) -> Callable[..., Any]:
    """Only functions on tensors: those of torch.nn.functional, and those with an aten op."""
    if op_type in ADAPTED_FUNCTIONS:
        return ADAPTED_FUNCTIONS[op_type]
    namespace, _, name = op_type.rpartition(".")
    if namespace in _NAMESPACES and _is_public_name(name):
        function = getattr(_NAMESPACES[namespace], name, None)
        if inspect.isroutine(function) and (namespace == "F" or _has_aten_op(namespace, name)):
            return function
    raise GraphlabError(
        f"{op_type} is a custom op or not a function on tensors, so it is shown but not run."
    )


def _is_public_name(name: str) -> bool:
    """Not private, not in place, and not the dispatcher, which would call any function."""
    return not name.startswith("_") and not name.endswith("_") and name != "handle_torch_function"


def _has_aten_op(namespace: str, name: str) -> bool:
    """torch.fft.rfft is aten's fft_rfft."""
    submodule = namespace.partition(".")[2]
    return ops.is_tensor_op(f"{submodule}_{name}" if submodule else name)
