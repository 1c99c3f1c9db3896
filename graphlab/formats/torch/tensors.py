"""Convert between torch tensors and NumPy arrays, including the dtypes that NumPy lacks."""

from typing import Any

import numpy as np
import torch

from graphlab.errors import GraphlabError
from graphlab.formats.torch.diagnostics import suppress_warnings
from graphlab.model.types import ELEMENT_TYPES, get_dtype_name

_QUANTIZED_DTYPE_NAMES = {torch.quint8: "uint8", torch.qint8: "int8", torch.qint32: "int32"}
_INTEGER_DTYPES_BY_ITEM_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def get_element_type_name(dtype: torch.dtype) -> str:
    """A name such as "float32". A quantized `dtype` has the name of its integers' type."""
    return _QUANTIZED_DTYPE_NAMES.get(dtype) or str(dtype).removeprefix("torch.")


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """`tensor` as an array, which shares its memory where that is possible."""
    type_name = get_element_type_name(tensor.dtype)
    if type_name not in ELEMENT_TYPES or tensor.layout != torch.strided or tensor.is_meta:
        raise GraphlabError(
            f"A {type_name} tensor ({tensor.layout}, on {tensor.device}) "
            "has no values that NumPy can hold."
        )
    if tensor.is_quantized:
        return tensor.int_repr().numpy()
    dtype = ELEMENT_TYPES[type_name].numpy()
    if _is_extension_dtype(dtype):
        bits = tensor.detach().cpu().view(_INTEGER_DTYPES_BY_ITEM_SIZE[dtype.itemsize])
        return bits.numpy().view(dtype)
    return tensor.numpy(force=True)


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """A tensor on the memory of `array`, which may be read-only: no kernel writes to an input."""
    type_name = get_dtype_name(array.dtype)
    dtype = getattr(torch, type_name, None)
    if not isinstance(dtype, torch.dtype):
        raise GraphlabError(f"PyTorch has no tensors of type {type_name}. Convert the array.")
    if _is_extension_dtype(array.dtype):
        array = array.view(f"i{array.itemsize}")
    if array.flags.writeable:
        return torch.from_numpy(array).view(dtype)
    with suppress_warnings():
        return torch.from_numpy(array).view(dtype)


def _is_extension_dtype(dtype: np.dtype[Any]) -> bool:
    """Whether `dtype` is one such as bfloat16, which is converted through integers of its width."""
    return dtype.type.__module__ == "ml_dtypes"
