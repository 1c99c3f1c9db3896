"""Arrays whose elements stay in an accelerator's memory, so that one analysis serves any device."""

from abc import ABC, abstractmethod
from typing import Any, Protocol, TypeGuard, runtime_checkable

import numpy as np
import onnx_ir as ir
from numpy.lib.mixins import NDArrayOperatorsMixin

_DEVICE_CHUNK_SIZE = 2**24
"""On a GPU each chunk costs several synchronizations, and 128 MiB for each float64 copy."""


class DeviceArray(NDArrayOperatorsMixin, ABC):
    """An immutable array that takes the place of an `np.ndarray`, through NumPy's protocols.

    NumPy's common functions run on the device, and a small result is an ordinary array. Any other
    function runs on a host copy, as `np.asarray` makes. `np.asarray(data, like=array)` puts `data`
    on the device of `array`.
    """

    @abstractmethod
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Copy the elements to the host."""


@runtime_checkable
class DeviceTensor(Protocol):
    """A graph's stored tensor whose data is on a device."""

    def get_array(self) -> Any:
        """Return the data as `OpRuntime.to_array` would."""


def read_stored_array(tensor: ir.TensorProtocol) -> np.ndarray:
    """Like `tensor.numpy()`, but a large tensor stays on its device."""
    return tensor.get_array() if isinstance(tensor, DeviceTensor) else tensor.numpy()


def choose_chunk_size(array: np.ndarray, host_chunk_size: int) -> int:
    """Return the number of elements of `array` to process at once."""
    return _DEVICE_CHUNK_SIZE if isinstance(array, DeviceArray) else host_chunk_size


def is_array(data: object) -> TypeGuard[np.ndarray]:
    """Return whether `data` is an array, on the host or on a device."""
    return isinstance(data, np.ndarray | DeviceArray)


def to_host(data: Any) -> Any:
    """Return a host copy of a `DeviceArray`, and any other `data` unchanged."""
    return np.asarray(data) if isinstance(data, DeviceArray) else data


def to_common_device(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return both arrays on a device if either is on one, so that no later operation copies."""
    if isinstance(first, DeviceArray):
        return first, np.asarray(second, like=first)
    if isinstance(second, DeviceArray):
        return np.asarray(first, like=second), second
    return first, second


def cast_array(data: Any, dtype: np.dtype[Any]) -> np.ndarray:
    """Return an array or a NumPy scalar as a C-contiguous array of `dtype`, on its own device."""
    device_array: Any = data if isinstance(data, DeviceArray) else None
    return np.asarray(data, dtype, order="C", like=device_array)
