"""Find the tensors that a module or an argument holds, and what a deep copy of it must share."""

import collections
import copy
import ctypes
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from graphlab.formats.torch import torchscript
from graphlab.formats.torch.module_state import is_dense_tensor

_SEQUENCE_TYPES = (list, tuple, set, collections.deque)
_CONTAINER_TYPES = (*_SEQUENCE_TYPES, dict, types.MethodType, functools.partial, torch.nn.Module)
"""An object of one of these types is copied, even if some of its members must be shared."""
_LEAF_TYPES = (type(None), str, int, float, type, types.FunctionType, np.ndarray, torch.Tensor)
_MIN_ADDRESS = 2**24
"""A smaller integer is a size, and no pointer."""


class ObjectGraph(NamedTuple):
    """What is reachable from one object, in a reproducible order."""

    tensors: list[torch.Tensor]
    """Without those in `shared_objects`."""
    shared_objects: list[Any]
    """Those that cannot be copied, as a lock or a ctypes function, and tensors that must not be."""

    def create_memo(self) -> dict[int, Any]:
        """A memo with which `copy.deepcopy` shares `shared_objects`."""
        return {id(item): item for item in self.shared_objects}


def explore_objects(root: Any) -> ObjectGraph:
    """Find the tensors and the shared objects that `root` refers to, at any depth."""
    members = list(_walk_objects(root, lambda item: isinstance(item, _CONTAINER_TYPES)))
    # A helper may refer back to its module, whose weights a trial copy must not duplicate.
    trial_memo = {id(item): item for item in members if _needs_no_trial(item)}
    shared_objects = [
        item for item in members if id(item) not in trial_memo and not _can_copy(item, trial_memo)
    ]
    shared_ids = set(map(id, shared_objects))
    objects = list(_walk_objects(root, lambda item: id(item) not in shared_ids))
    for module in objects:
        if isinstance(module, torch.nn.Module):
            shared_objects += find_pinned_objects(module)
    shared_ids.update(map(id, shared_objects))
    tensors = [item for item in objects if torch.is_tensor(item) and id(item) not in shared_ids]
    return ObjectGraph(tensors, shared_objects)


def find_pinned_objects(module: torch.nn.Module) -> list[Any]:
    """The attributes of `module` that hold a tensor's address, and the tensors that they refer to.

    Such an attribute is a pointer, a NumPy view or a CUDA graph. Its copy would not refer to the
    copy of the tensor.
    """
    attributes = list(vars(module).values())
    holders = [item for item in attributes if _may_hold_address(item)]
    if not holders:
        return []
    members = _walk_objects(module, lambda item: isinstance(item, _CONTAINER_TYPES))
    tensors = [item for item in members if torch.is_tensor(item) and is_dense_tensor(item)]
    if any(isinstance(holder, torch.cuda.CUDAGraph) for holder in holders):
        return [*holders, *tensors]
    addresses = set(map(_read_address, holders))
    pinned_tensors = [tensor for tensor in tensors if tensor.data_ptr() in addresses]
    return [*holders, *pinned_tensors] if pinned_tensors else []


def _may_hold_address(item: Any) -> bool:
    if isinstance(item, np.ndarray):
        return torch.is_tensor(item.base) and item.size > 0
    if isinstance(item, int):
        return item >= _MIN_ADDRESS
    return isinstance(item, ctypes.c_void_p | torch.cuda.CUDAGraph)


def _read_address(holder: Any) -> int | None:
    if isinstance(holder, np.ndarray):
        return holder.ctypes.data
    return holder if isinstance(holder, int) else holder.value


def _walk_objects(root: Any, should_enter: Callable[[Any], bool]) -> Iterator[Any]:
    """Yield each object once, and then its members if `should_enter` accepts it."""
    visited_ids = set()
    pending_objects = [root]
    while pending_objects:
        item = pending_objects.pop()
        if id(item) in visited_ids:
            continue
        visited_ids.add(id(item))
        yield item
        if not isinstance(item, _LEAF_TYPES) and should_enter(item):
            pending_objects += reversed(_get_members(item))


def _get_members(item: Any) -> list[Any]:
    if isinstance(item, types.MethodType):
        return [item.__self__]
    if isinstance(item, functools.partial):
        return [item.func, *item.args, *item.keywords.values()]
    if torchscript.is_script_module(item):  # its state is in C++, and it copies that itself
        return []
    members = list(getattr(item, "__dict__", {}).values())
    if isinstance(item, dict):
        members += dict.values(item)
    elif isinstance(item, _SEQUENCE_TYPES):
        members += item
    return members


def _needs_no_trial(item: Any) -> bool:
    return isinstance(item, _LEAF_TYPES + _CONTAINER_TYPES)


def _can_copy(item: Any, trial_memo: dict[int, Any]) -> bool:
    if hasattr(type(item), "__del__"):  # a copy would release the original's resource
        return False
    memo: Any = collections.ChainMap({}, trial_memo)
    try:
        copy.deepcopy(item, memo)
    except Exception:  # its own __deepcopy__ or __reduce__ can raise anything
        return False
    return True
