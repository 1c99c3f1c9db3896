"""The functions that `runtime` calls in its worker process."""

import _ctypes
import ctypes
import sys
from typing import Any

import numpy as np

type ArrayType = tuple[str, tuple[int, ...]]
"""A dtype's name, and a shape."""

_ALIGNMENT_BYTES = 64
_MAX_LOADED_LIBRARIES = 2
"""Each has an arena. A diff alternates between a model and a changed copy of one layer."""
_STATUS_MESSAGES = {
    1: "an index or a sequence length is out of range",
    2: "an integer is beyond its type's range, or beyond ±16,777,215, the limit of generated C",
}
"""The flags in kernels/status.c."""

_libraries_by_path: dict[str, ctypes.CDLL] = {}
"""The least recently used comes first."""
_weights_by_model: dict[int, np.ndarray] = {}


def _load_library(path: str) -> ctypes.CDLL:
    library = _libraries_by_path.pop(path, None) or ctypes.CDLL(path)
    _libraries_by_path[path] = library
    if len(_libraries_by_path) > _MAX_LOADED_LIBRARIES:
        oldest_library = _libraries_by_path.pop(next(iter(_libraries_by_path)))
        # ctypes has no public way to unload a library.
        unload = getattr(_ctypes, "FreeLibrary" if sys.platform == "win32" else "dlclose")
        unload(oldest_library._handle)
    return library


def _check_status(status: int) -> None:
    if problems := [message for flag, message in _STATUS_MESSAGES.items() if status & flag]:
        raise ValueError(", and ".join(problems))


def _allocate_outputs(output_types: list[ArrayType]) -> list[np.ndarray]:
    return [np.zeros(shape, dtype) for dtype, shape in output_types]


def call_with_pointer_array(
    path: str,
    function: str,
    inputs: list[np.ndarray],
    output_types: list[ArrayType],
    model_id: int | None = None,
) -> list[np.ndarray] | None:
    """Call a function that takes an array of pointers: the outputs, and then the inputs.

    With `model_id`, that model's weights follow. Returns None if they are not stored.
    """
    if model_id is not None and model_id not in _weights_by_model:
        return None
    outputs = _allocate_outputs(output_types)
    arrays = outputs + list(map(np.ascontiguousarray, inputs))
    if model_id is not None:
        arrays.append(_weights_by_model[model_id])
    pointer_array_type = ctypes.c_void_p * len(arrays)
    pointers = pointer_array_type(*(array.ctypes.data for array in arrays))
    _check_status(getattr(_load_library(path), function)(pointers))
    return outputs


def call_network(
    path: str,
    function: str,
    inputs: list[np.ndarray],
    output_types: list[ArrayType],
    returns_status: bool,
) -> Any:
    """Call the function of a saved file, which takes each input and then each output."""
    outputs = _allocate_outputs(output_types)
    arrays = list(map(np.ascontiguousarray, inputs)) + outputs
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in arrays]
    status = getattr(_load_library(path), function)(*pointers)
    if returns_status:
        _check_status(status)
    return outputs


def store_weights(model_id: int, data: bytes) -> None:
    """Replace the stored weights. They are aligned to a cache line, as in a compiled program."""
    storage = np.zeros(len(data) + _ALIGNMENT_BYTES, np.uint8)
    start = -storage.ctypes.data % _ALIGNMENT_BYTES
    weights = storage[start : start + len(data)].view(np.float32)
    weights[:] = np.frombuffer(data, "<f4")
    _weights_by_model.clear()
    _weights_by_model[model_id] = weights
