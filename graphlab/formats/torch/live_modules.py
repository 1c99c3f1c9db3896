"""Copy a live `torch.nn.Module`, and convert the user's inputs to the arguments of its forward."""

import copy
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from graphlab.errors import GraphlabError
from graphlab.execution.input_preparation import prepare_inputs
from graphlab.formats.torch import caches, private_api, tensors, torchscript
from graphlab.formats.torch.device import find_tensor_device
from graphlab.formats.torch.diagnostics import (
    raise_if_internal_error,
    summarize_error,
    suppress_diagnostics,
)
from graphlab.formats.torch.module_state import is_constant_weight
from graphlab.formats.torch.object_graphs import explore_objects
from graphlab.formats.torch.signatures import get_signature
from graphlab.formats.torch.tracing import TRACING_LOCK
from graphlab.model.cache_names import parse_cache_name
from graphlab.model.preprocessing import PreparedFeeds

_VARIADIC_KINDS = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_EXPORT_ONLY_INPUTS = ("use_cache_branch", "cache_position")
"""A module derives these from its cache."""


def get_parameter_names(module: torch.nn.Module) -> list[str]:
    """The parameters of `module.forward`, without `self`, `*args` and `**kwargs`."""
    if torchscript.is_script_method(module.forward):
        return [argument.name for argument in module.forward.schema.arguments[1:]]
    parameters = get_signature(module.forward).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind not in _VARIADIC_KINDS]


def get_optional_parameter_names(module: torch.nn.Module) -> set[str]:
    """The parameters of `module.forward` that have a default."""
    if torchscript.is_script_method(module.forward):
        arguments = module.forward.schema.arguments
        return {argument.name for argument in arguments if argument.has_default_value()}
    parameters = get_signature(module.forward).parameters.values()
    return {parameter.name for parameter in parameters if parameter.default is not parameter.empty}


def build_example_inputs(
    module: torch.nn.Module, feeds: Mapping[str, Any]
) -> dict[str, Any] | tuple[Any, ...]:
    """Another model's `feeds` as inputs of `module`: by name if it has the names, else in order."""
    float_dtype = _find_float_dtype(module)
    arguments = {}
    for name, data in feeds.items():
        if isinstance(data, np.ndarray):
            data = tensors.from_numpy(data)
        if float_dtype and torch.is_tensor(data) and data.is_floating_point():
            data = data.to(float_dtype)
        arguments[name] = data
    parameter_names = set(get_parameter_names(module))
    if arguments.keys() <= parameter_names:
        return arguments
    if caches.find_cache_name(parameter_names):
        decoder_arguments = _select_decoder_arguments(arguments, parameter_names)
        if decoder_arguments is not None:
            return decoder_arguments
    return tuple(arguments.values())


def _select_decoder_arguments(
    arguments: dict[str, Any], parameter_names: set[str]
) -> dict[str, Any] | None:
    """The keywords for the inputs of an exported decoder, or None if a name is unknown."""
    is_cache_ignored = not arguments.get("use_cache_branch", True)
    selected_arguments = {}
    for name, data in arguments.items():
        if parse_cache_name(name):
            if not is_cache_ignored:
                selected_arguments[name] = data
        elif name in parameter_names:
            selected_arguments[name] = data
        elif name not in _EXPORT_ONLY_INPUTS:
            return None
    if "use_cache" in parameter_names and any(map(parse_cache_name, arguments)):
        selected_arguments["use_cache"] = True
    return selected_arguments


def _find_float_dtype(module: torch.nn.Module) -> torch.dtype | None:
    for parameter in module.parameters():
        if parameter.is_floating_point():
            return parameter.dtype
    return None


def build_call_arguments(
    module: torch.nn.Module, inputs: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The `args` and `kwargs` for `inputs`, with each tensor copied to the module's device."""
    weights = itertools.chain(module.parameters(), module.buffers())
    device = next((weight.device for weight in weights), None)

    def copy_to_device(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            item = tensors.from_numpy(np.array(item, order="C"))
        if isinstance(item, torch.Tensor):
            return item.detach().to(device, copy=True)
        return item

    parameter_names = get_parameter_names(module)
    if isinstance(inputs, PreparedFeeds) and not parameter_names:
        inputs = tuple(inputs.values())
    if isinstance(inputs, Mapping) and not _is_dict_argument(module, parameter_names, inputs):
        kwargs = map_arguments(copy_to_device, dict(inputs))
        if cache_name := caches.find_cache_name(parameter_names):
            kwargs = caches.assemble_cache_arguments(kwargs, cache_name)
        return (), kwargs
    is_argument_list = isinstance(inputs, list) and len(parameter_names) != 1
    args = tuple(inputs) if isinstance(inputs, tuple) or is_argument_list else (inputs,)
    return map_arguments(copy_to_device, args), {}


def map_arguments(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to each leaf of `tree` in order, and to the tensors of a copy of a cache."""
    if not caches.has_cache(tree):
        return private_api.map_tree(function, tree)
    expanded_tree, restore_caches = _expand_caches(tree, caches.find_cache_tensors)
    return restore_caches(private_api.map_tree(function, expanded_tree))


def prepare_traced_call(
    module: torch.nn.Module, inputs: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Like `build_call_arguments`, with dicts in place of caches, which no tracer accepts.

    This adds hooks that convert between the two to `module`, which must be a copy.
    """
    # Inputs are still raw only for TorchScript, whose module did not exist before it was read.
    call = build_call_arguments(module, prepare_inputs(module, inputs, preprocessors=[]))
    if not caches.may_have_caches() or torchscript.is_script_module(module):
        return call
    module.register_forward_hook(lambda _, __, result: caches.expand_output_caches(result))
    if not caches.has_cache(call):
        return call
    expanded_call, restore_caches = _expand_caches(call, caches.convert_cache_to_dict)
    module.register_forward_pre_hook(
        lambda _, args, kwargs: restore_caches((args, kwargs)), prepend=True, with_kwargs=True
    )
    return expanded_call


def _expand_caches(
    tree: Any, convert_cache: Callable[[Any], dict[str, Any]]
) -> tuple[Any, Callable[[Any], Any]]:
    """`tree` with each cache converted, and the function that converts a tree like it back."""

    def restore_caches(expanded: Any, original: Any = tree) -> Any:
        if caches.is_cache(original):
            return caches.replace_cache_tensors(original, expanded)
        if not caches.has_cache(original):
            return expanded
        if isinstance(original, Mapping):
            return {key: restore_caches(item, original[key]) for key, item in expanded.items()}
        items = list(map(restore_caches, expanded, original, strict=True))
        return items if isinstance(original, list) else tuple(items)

    return caches.map_caches(convert_cache, tree), restore_caches


def _is_dict_argument(
    module: torch.nn.Module, parameter_names: list[str], inputs: Mapping[str, Any]
) -> bool:
    """Whether `inputs` must be the only argument of `forward`, as it cannot be its keywords."""
    if len(parameter_names) != 1 or len(inputs) == 0 or parameter_names[0] in inputs:
        return False
    return not _has_variadic_keywords(module)


def _has_variadic_keywords(module: torch.nn.Module) -> bool:
    if torchscript.is_script_method(module.forward):
        return False
    parameters = get_signature(module.forward).parameters.values()
    return any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)


def copy_module(module: torch.nn.Module) -> torch.nn.Module:
    """A deep copy to trace, since tracing runs code that may mutate a module."""
    try:
        with TRACING_LOCK, suppress_diagnostics():
            module_copy = copy.deepcopy(module, _build_deepcopy_memo(module))
    except Exception as error:  # an attribute's own __deepcopy__ or __reduce__ can raise anything
        raise_if_internal_error(error)
        raise GraphlabError(
            f"The module cannot be copied ({summarize_error(error)}). "
            "Pass torch.export.export(module, inputs)."
        ) from None
    for submodule in module_copy.modules():
        if hasattr(type(submodule), "__del__"):
            submodule.__class__ = _derive_class_without_finalizer(type(submodule))
    return module_copy


def _derive_class_without_finalizer(module_class: type) -> type:
    """The finalizer of a copy would release a native handle that the original still uses."""
    namespace = {"__del__": lambda self: None, "__module__": module_class.__module__}
    return type(module_class.__name__, (module_class,), namespace)


def _build_deepcopy_memo(module: torch.nn.Module) -> dict[int, Any]:
    """By `id`, a substitute for each object that `copy.deepcopy` must not or cannot copy."""
    objects = explore_objects(module)
    memo = objects.create_memo()
    for tensor in objects.tensors:
        if is_constant_weight(tensor):  # sharing halves the memory for a large model
            memo[id(tensor)] = tensor
        elif not tensor.is_leaf:  # weight_norm stores such tensors
            memo[id(tensor)] = tensor.detach().clone()
        elif type(tensor) is torch.nn.Parameter and vars(tensor):
            # Its copy would lack these attributes, such as a scale that a kernel reads.
            vars(copy.deepcopy(tensor, memo)).update(vars(tensor))
    return memo


def find_call_device(module: torch.nn.Module, arguments: Any) -> torch.device:
    """The device of the weights of `module`, or if it has none there, that of `arguments`."""
    argument_tensors = private_api.find_tree_tensors(arguments)
    return find_tensor_device([*module.parameters(), *module.buffers(), *argument_tensors])
