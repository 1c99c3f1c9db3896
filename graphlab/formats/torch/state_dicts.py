"""Load the file that `weights=` names into a module."""

import functools
import io
import json
import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from graphlab.errors import GraphlabError, format_names
from graphlab.formats.torch import tensors
from graphlab.formats.torch.diagnostics import (
    raise_if_internal_error,
    summarize_error,
    suppress_diagnostics,
)
from graphlab.system.source_files import CORRUPT_NUMPY_FILE_ERRORS

_MAX_LISTED_NAMES = 3
_HEADER_LENGTH_BYTES = 8
"""A safetensors file starts with the length of its JSON header, as a 64-bit integer."""
_MAX_HEADER_BYTES = 100_000_000
"""The limit of the safetensors library."""
_SAFETENSORS_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_PICKLE_MAGIC = b"\x80"
_ZIP_MAGIC = b"PK"
_CORRUPT_FILE_ERRORS = (*CORRUPT_NUMPY_FILE_ERRORS, LookupError, TypeError)
_OPTIONAL_BUFFER_SUFFIX = "num_batches_tracked"
"""Older checkpoints lack this counter of batch normalization, which inference does not read."""


def load_weights(module: torch.nn.Module, module_name: str, path: Path, trusted: bool) -> None:
    """Load the state dict in `path` into `module`.

    Raises:
        GraphlabError: The file is corrupt, or is a pickle and `trusted` is false. Or it lacks a
            weight of `module` or has another one. Of tied weights, one is sufficient.
    """

    def raise_mismatch_error(cause: str) -> NoReturn:
        raise GraphlabError(
            f"{path.name} does not hold the weights of {module_name}: {cause}. "
            "Pass the state dict of this module."
        ) from None

    state = dict(_read_state_dict(path, trusted))
    expected_state = module.state_dict(keep_vars=True)
    _load_non_persistent_buffers(module, state, expected_state)

    if missing_names := _find_missing_names(state, expected_state):
        raise_mismatch_error(
            f"it lacks {format_names(missing_names, _MAX_LISTED_NAMES)}, "
            f"and has {format_names(state, _MAX_LISTED_NAMES)}"
        )
    if unexpected_names := [name for name in state if name not in expected_state]:
        raise_mismatch_error(
            f"the module has no {format_names(unexpected_names, _MAX_LISTED_NAMES)}"
        )

    # A module on the meta device has no memory to copy into, so each weight is assigned.
    is_meta = any(torch.is_tensor(tensor) and tensor.is_meta for tensor in expected_state.values())
    if is_meta:
        state = _add_tied_weights(state, expected_state)
    try:
        module.load_state_dict(state, strict=False, assign=is_meta)
    except RuntimeError as error:
        last_line = str(error).strip().splitlines()[-1]
        raise_mismatch_error(last_line.strip().rstrip("."))


def _find_missing_names(state: Mapping[str, Any], expected_state: Mapping[str, Any]) -> list[str]:
    """The weights that `state` has neither under their own name nor under a tied weight's."""
    provided_ids = {id(expected_state[name]) for name in state if name in expected_state}
    return [
        name
        for name, tensor in expected_state.items()
        if id(tensor) not in provided_ids and not name.endswith(_OPTIONAL_BUFFER_SUFFIX)
    ]


def _add_tied_weights(
    state: Mapping[str, Any], expected_state: Mapping[str, Any]
) -> dict[str, Any]:
    """`state` with each tensor under all the names that are tied to it in `expected_state`."""
    tensors_by_id = {id(expected_state[name]): tensor for name, tensor in state.items()}
    return {
        name: tensors_by_id[id(expected_tensor)]
        for name, expected_tensor in expected_state.items()
        if id(expected_tensor) in tensors_by_id
    }


def _load_non_persistent_buffers(
    module: torch.nn.Module, state: dict[str, Any], expected_state: Mapping[str, Any]
) -> None:
    """Move them from `state` into `module`. Older checkpoints have some, such as position_ids."""
    for name, buffer in list(module.named_buffers(remove_duplicate=False)):
        tensor: Any = state.get(name)
        if name in expected_state or not torch.is_tensor(tensor) or tensor.shape != buffer.shape:
            continue
        *submodule_names, attribute = name.split(".")
        submodule = functools.reduce(getattr, submodule_names, module)
        device = "cpu" if buffer.is_meta else buffer.device
        setattr(submodule, attribute, state.pop(name).to(device, buffer.dtype))


def _read_state_dict(path: Path, trusted: bool) -> Mapping[str, Any]:
    try:
        with path.open("rb") as file:
            prefix = file.read(_HEADER_LENGTH_BYTES + 1)
        if prefix[_HEADER_LENGTH_BYTES:] == b"{":
            return _read_safetensors(path)
        if prefix.startswith(_ZIP_MAGIC) and _is_npz(path):
            return _read_npz(path)
    except OSError as error:
        raise GraphlabError(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from None
    except _CORRUPT_FILE_ERRORS as error:
        raise GraphlabError(
            f"{path.name} is damaged or truncated: {summarize_error(error)}. Save it again."
        ) from None
    if prefix.startswith((_ZIP_MAGIC, _PICKLE_MAGIC)):
        return _read_checkpoint(path, trusted)
    raise GraphlabError(
        f"{path.name} is not a state dict. "
        "Pass a .safetensors or .npz file, or a PyTorch checkpoint."
    )


def _is_npz(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return all(name.endswith(".npy") for name in archive.namelist())


def _read_npz(path: Path) -> dict[str, torch.Tensor]:
    state = {}
    with np.load(path) as archive:
        for name, array in archive.items():
            # NumPy returns the bytes of an entry that has no valid header.
            if not isinstance(array, np.ndarray):
                raise ValueError(f"its entry {name!r} is not an array")
            state[name] = tensors.from_numpy(array)
    return state


def _read_safetensors(path: Path) -> dict[str, torch.Tensor]:
    """The file has the length of a JSON header, that header, and then the bytes of the tensors."""
    with path.open("rb") as file:
        header_length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
        if header_length > _MAX_HEADER_BYTES:
            raise ValueError(f"its header has {header_length:,} bytes")
        header = json.loads(file.read(header_length))
        header.pop("__metadata__", None)
        data_range = range(file.tell(), path.stat().st_size)
        return {
            name: _read_safetensors_entry(file, data_range, name, entry)
            for name, entry in header.items()
        }


def _read_safetensors_entry(
    file: io.BufferedReader, data_range: range, name: str, entry: Mapping[str, Any]
) -> torch.Tensor:
    """`data_range` is the part of `file` after the header, to which `entry`'s offsets refer."""
    dtype = _SAFETENSORS_DTYPES[entry["dtype"]]
    shape = entry["shape"]
    start, stop = entry["data_offsets"]
    is_in_bounds = 0 <= start <= stop <= len(data_range)
    if not is_in_bounds or stop - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(
            f"tensor {name!r} of shape {shape} does not fit bytes {start:,} to {stop:,}"
        )
    data = torch.empty(stop - start, dtype=torch.uint8)
    file.seek(data_range.start + start)
    file.readinto(data.numpy())
    return data.view(dtype).reshape(shape)


def _read_checkpoint(path: Path, trusted: bool) -> Mapping[str, Any]:
    if not trusted:
        raise GraphlabError(
            f"{path.name} is a pickled checkpoint, and loading one can run code from the file. "
            "Pass a .safetensors file, or if you trust where it came from, add trusted=True."
        )
    try:
        with suppress_diagnostics():
            state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler's errors share no base class
        raise_if_internal_error(error)
        raise GraphlabError(
            f"PyTorch cannot load {path.name} as plain weights: {summarize_error(error)}. "
            "Load it into the module yourself."
        ) from None
    if not isinstance(state, Mapping):
        raise GraphlabError(
            f"{path.name} holds a {type(state).__name__}, not a state dict. "
            "Save module.state_dict()."
        )
    return state
