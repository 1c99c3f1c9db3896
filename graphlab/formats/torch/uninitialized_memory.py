"""Fill the tensors that `torch.empty` allocates, so that a kernel cannot return stale memory.

The allocator reuses blocks, so an element that a kernel fails to write may otherwise hold the
correct value from an earlier run.
"""

from typing import Any

import torch

from graphlab.formats.torch import private_api
from graphlab.formats.torch.module_state import is_dense_tensor

_ALLOCATING_OP_TYPES = frozenset(
    "empty empty_like empty_permuted empty_strided new_empty new_empty_strided".split()
)
_POISON_BYTE = 0xFF
"""In every byte, it gives NaN for each float dtype and -1 for each signed integer."""


def is_allocating_op(op_type: str) -> bool:
    """Whether the aten op `op_type` returns a tensor with undefined elements."""
    return op_type in _ALLOCATING_OP_TYPES


def poison_storage(tensor: torch.Tensor) -> torch.Tensor:
    """Overwrite the whole storage of `tensor`, and return `tensor`."""
    if is_dense_tensor(tensor) and not tensor.is_quantized and not tensor.is_meta:
        tensor.untyped_storage().fill_(1 if tensor.dtype == torch.bool else _POISON_BYTE)
    return tensor


def call_with_poisoning(function: Any, args: Any, kwargs: Any) -> Any:
    """Call an op, and poison its result if that is uninitialized."""
    result = function(*args, **kwargs)
    op_type, _, _ = function.__name__.partition(".")
    # With `out=`, the storage is the caller's.
    if is_allocating_op(op_type) and "out" not in kwargs:
        poison_storage(result)
    return result


class PoisonMode(private_api.TorchDispatchMode):
    """Poisons each new uninitialized tensor, also one that C++ code allocates through PyTorch."""

    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return call_with_poisoning(function, args, kwargs or {})
