"""Restore the tensors and attributes that a module's `forward` updates, and report their names."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from graphlab.formats.torch import private_api

_CONSTANT_WEIGHTS = WeakIdKeyDictionary()
"""The set of parameters that neither the user nor a `forward` can update."""
_OPAQUE_MODULES = WeakIdKeyDictionary()
"""The set of the user's modules that call a kernel which cannot be traced."""


def mark_weights_constant(module: torch.nn.Module) -> None:
    """Declare that nothing updates the parameters of `module`, so that they are never copied."""
    for parameter in module.parameters():
        _CONSTANT_WEIGHTS[parameter] = None


def mark_opaque_module(module: torch.nn.Module) -> None:
    """Declare that the graph of `module` has an opaque op."""
    _OPAQUE_MODULES[module] = None


def has_opaque_op(module: torch.nn.Module) -> bool:
    return module in _OPAQUE_MODULES


def is_constant_weight(parameter: torch.Tensor) -> bool:
    return parameter in _CONSTANT_WEIGHTS


class _SavedAttribute(NamedTuple):
    value: Any
    contents: list[Any] | dict[Any, Any] | None
    """A shallow copy of `value`, if it is a container that a call may change in place."""


class StateGuard:
    """Undoes the changes that calls make to one module."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._updated_parameters: list[torch.Tensor] | None = None
        """Those that the first call updated. Later calls copy only these, which are mostly none."""

    @contextlib.contextmanager
    def preserve_state(self) -> Iterator[list[str]]:
        """Restore the module on exit. The yielded list then has the names of what had changed."""
        submodules = dict(self._module.named_modules())
        saved_attributes = {path: _save_attributes(module) for path, module in submodules.items()}
        parameters = dict(self._module.named_parameters())
        watched_tensors = _find_state_tensors(submodules)
        for name, parameter in parameters.items():
            if self._may_be_updated(parameter):
                watched_tensors[name] = parameter
        saved_tensors = {
            name: tensor.detach().clone()
            for name, tensor in watched_tensors.items()
            if is_dense_tensor(tensor)
        }
        updated_names: list[str] = []
        try:
            yield updated_names
        finally:
            for path, submodule in submodules.items():
                for name in _restore_attributes(submodule, saved_attributes[path]):
                    if "hooks" not in name:  # transformers installs its hooks in the first call
                        updated_names.append(_qualify_name(path, name))
            for name, saved_tensor in saved_tensors.items():
                if _restore_tensor(watched_tensors[name], saved_tensor):
                    updated_names.append(name)
        if self._updated_parameters is None:
            self._updated_parameters = [
                parameters[name] for name in updated_names if name in parameters
            ]

    def _may_be_updated(self, parameter: torch.Tensor) -> bool:
        if self._updated_parameters is None:
            return not is_constant_weight(parameter)
        return any(parameter is updated for updated in self._updated_parameters)


def is_dense_tensor(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is neither sparse nor of a subclass with its own storage."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided


def _qualify_name(module_path: str, name: str) -> str:
    return f"{module_path}.{name}".lstrip(".")


def _find_state_tensors(submodules: Mapping[str, torch.nn.Module]) -> dict[str, torch.Tensor]:
    """Return the buffers, and the tensors that are ordinary attributes, by qualified name."""
    state_tensors = {}
    for path, submodule in submodules.items():
        for name, value in (*submodule.named_buffers(recurse=False), *vars(submodule).items()):
            if isinstance(value, torch.Tensor):
                state_tensors[_qualify_name(path, name)] = value
    return state_tensors


def _save_attributes(module: torch.nn.Module) -> dict[str, _SavedAttribute]:
    saved_attributes = {}
    for name, value in vars(module).items():
        contents = copy.copy(value) if isinstance(value, list | dict) else None
        saved_attributes[name] = _SavedAttribute(value, contents)
    return saved_attributes


def _restore_attributes(
    module: torch.nn.Module, saved_attributes: Mapping[str, _SavedAttribute]
) -> list[str]:
    """Restore the attributes of `module`, and return the names of those that had changed."""
    attributes = vars(module)
    updated_names = [name for name in attributes if name not in saved_attributes]
    for name in updated_names:
        del attributes[name]
    for name, (value, contents) in saved_attributes.items():
        if attributes.get(name) is not value:
            attributes[name] = value
            updated_names.append(name)
        if isinstance(contents, list) and _restore_list(value, contents):
            updated_names.append(name)
        elif isinstance(contents, dict):
            updated_keys = _restore_dict(value, contents)
            if name in private_api.MODULE_TENSOR_DICT_NAMES:
                updated_names += updated_keys
            elif updated_keys:
                updated_names.append(name)
    return updated_names


def _restore_list(items: list[Any], saved_items: list[Any]) -> bool:
    """Restore `items` in place, and return whether it had changed."""
    if list(map(id, items)) == list(map(id, saved_items)):
        return False
    items[:] = saved_items
    return True


def _restore_dict(items: dict[Any, Any], saved_items: dict[Any, Any]) -> list[Any]:
    """Restore `items` in place, and return the keys that had changed."""
    updated_keys = []
    for key in items | saved_items:
        if key not in saved_items or items.get(key) is not saved_items[key]:
            updated_keys.append(key)
    if updated_keys:
        items.clear()
        items.update(saved_items)
    return updated_keys


def _restore_tensor(tensor: torch.Tensor, saved_tensor: torch.Tensor) -> bool:
    """Restore the data of `tensor` in place, and return whether it had changed."""
    current_tensor = tensor.detach().to(saved_tensor.device)
    if current_tensor.shape != saved_tensor.shape:
        tensor.data = saved_tensor.to(tensor.device)
        return True
    if has_equal_elements(current_tensor, saved_tensor):
        return False
    tensor.data.copy_(saved_tensor)
    return True


def has_equal_elements(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Return whether the tensors are equal, where NaN equals NaN."""
    if torch.equal(first, second):
        return True
    if first.shape != second.shape or not (first.is_floating_point() or first.is_complex()):
        return False
    return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
