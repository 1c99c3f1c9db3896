"""A transformers `Cache` as a dict of tensors, which can be traced, compared and fed back.

A key is the layer index and the tensor: '0.key', '0.encoder.value' or '0.conv_states.0'.
Importing this module imports neither transformers nor torch.
"""

import copy
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from graphlab.errors import GraphlabError
from graphlab.model.cache_names import CACHE_INPUT_PREFIX, CACHE_OUTPUT_PREFIX, parse_cache_name

CACHE_NAMES = ("cache", CACHE_INPUT_PREFIX, "cache_params")
"""What releases of transformers call the cache, as a parameter and as a result."""

_KEYS_BY_ATTRIBUTE = {"keys": "key", "values": "value"}
_POSITION_ATTRIBUTE = "cumulative_length"
"""A sliding-window layer counts its positions in this int, which a trace holds as a constant."""


def may_have_caches() -> bool:
    """False if no `Cache` can exist, since transformers has not defined the class."""
    return "transformers.cache_utils" in sys.modules


def is_cache(item: object) -> bool:
    return may_have_caches() and isinstance(item, sys.modules["transformers.cache_utils"].Cache)


def find_cache_tensors(cache: Any) -> dict[str, Any]:
    """The tensors of `cache` by key, layer by layer."""
    return {key: item for key, item in _iterate_entries(cache) if _is_state_tensor(key, item)}


def convert_cache_to_dict(cache: Any) -> dict[str, Any]:
    """The tensors of `cache`, and the Python numbers on which a trace of it depends."""
    positions = {
        key: item
        for key, item in _iterate_entries(cache)
        if key.endswith(_POSITION_ATTRIBUTE) and isinstance(item, int)
    }
    return find_cache_tensors(cache) | positions


def replace_cache_tensors(cache: Any, tensors: Mapping[str, Any]) -> Any:
    """A copy of `cache` that holds `tensors`. A call may update it without changing `cache`."""
    memo = {}
    for key, item in _iterate_entries(cache):
        if _is_tensor(item):
            memo[id(item)] = tensors.get(key, item)
    return copy.deepcopy(cache, memo)


def map_caches(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to each cache in `tree`. A container without a cache is not rebuilt."""
    if is_cache(tree):
        return function(tree)
    if not has_cache(tree):
        return tree
    if isinstance(tree, Mapping):
        return {key: map_caches(function, item) for key, item in tree.items()}
    items = [map_caches(function, item) for item in tree]
    if hasattr(tree, "_make"):
        return tree._make(items)
    return items if isinstance(tree, list) else tuple(items)


def has_cache(tree: Any) -> bool:
    if not may_have_caches():
        return False
    if isinstance(tree, Mapping):
        return any(map(has_cache, tree.values()))
    return any(map(has_cache, tree)) if isinstance(tree, list | tuple) else is_cache(tree)


def expand_output_caches(result: Any) -> Any:
    """`result` with a dict in place of each cache, under the name that exporters use."""
    if not has_cache(result):
        return result
    expanded = map_caches(find_cache_tensors, result)
    if not isinstance(result, Mapping) or CACHE_OUTPUT_PREFIX in expanded:
        return expanded
    cache_key = find_cache_name([key for key, item in result.items() if is_cache(item)])
    return {CACHE_OUTPUT_PREFIX if key == cache_key else key: expanded[key] for key in expanded}


def find_cache_name(names: Collection[str]) -> str | None:
    """The one of `names` that is a conventional name of the cache."""
    return next((name for name in CACHE_NAMES if name in names), None)


def get_tensor_input_name(parameter_name: str, key: str) -> str:
    """The name of a graph input for the tensor `key` of the cache `parameter_name`."""
    prefix = CACHE_INPUT_PREFIX if parameter_name in CACHE_NAMES else parameter_name
    return f"{prefix}.{key}"


def flatten_cache_arguments(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """`arguments` with entries such as 'past_key_values.0.key' in place of each cache."""
    if not any(map(is_cache, arguments.values())):
        return arguments
    flat_arguments = {}
    for name, item in arguments.items():
        if not is_cache(item):
            flat_arguments[name] = item
            continue
        for key, tensor in find_cache_tensors(item).items():
            flat_arguments[get_tensor_input_name(name, key)] = tensor
    return flat_arguments


def assemble_cache_arguments(arguments: Mapping[str, Any], parameter_name: str) -> dict[str, Any]:
    """The inverse of `flatten_cache_arguments`, for key and value tensors."""
    tensors = {}
    other_arguments = {}
    for name, item in arguments.items():
        cache_name = parse_cache_name(str(name))
        if cache_name is not None and cache_name.is_input:
            tensors[cache_name.key] = item
        else:
            other_arguments[name] = item
    if not tensors:
        return other_arguments
    return other_arguments | {parameter_name: _build_cache(tensors)}


def _build_cache(tensors: dict[str, Any]) -> Any:
    """Like an export's, this cache keeps every position, even beyond a sliding window."""
    from transformers import DynamicCache, EncoderDecoderCache

    def pop_layers(infix: str) -> Any:
        cache = DynamicCache()
        index = 0
        while {f"{index}.{infix}key", f"{index}.{infix}value"} <= tensors.keys():
            keys = tensors.pop(f"{index}.{infix}key")
            cache.update(keys, tensors.pop(f"{index}.{infix}value"), index)
            index += 1
        return cache

    if "0.decoder.key" in tensors:
        cache = EncoderDecoderCache(pop_layers("decoder."), pop_layers("encoder."))
    else:
        cache = pop_layers("")
    if tensors:
        raise GraphlabError(
            f"Input '{CACHE_INPUT_PREFIX}.{next(iter(tensors))}' does not fit a cache with a key "
            f"and a value for each layer from 0. Pass the Cache object itself."
        )
    return cache


def _iterate_entries(cache: Any) -> Iterator[tuple[str, Any]]:
    """The key and the value of each attribute of each layer."""
    if hasattr(cache, "self_attention_cache"):
        parts = {"decoder.": cache.self_attention_cache, "encoder.": cache.cross_attention_cache}
    else:
        parts = {"": cache}
    layers_by_infix = {infix: getattr(part, "layers", []) for infix, part in parts.items()}
    for index in range(max(map(len, layers_by_infix.values()))):
        for infix, layers in layers_by_infix.items():
            if index < len(layers):
                yield from _iterate_attributes(f"{index}.{infix}", layers[index])
    yield from _iterate_attributes("", cache)  # a model's own subclass may hold further state


def _iterate_attributes(prefix: str, owner: Any) -> Iterator[tuple[str, Any]]:
    for attribute, value in getattr(owner, "__dict__", {}).items():
        key = prefix + _KEYS_BY_ATTRIBUTE.get(attribute, attribute)
        if isinstance(value, dict | list):
            entries = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{key}.{index}", item) for index, item in entries)
        else:
            yield key, value


def _is_tensor(item: object) -> bool:
    """A comparison puts its feeds into a cache as arrays."""
    return isinstance(item, sys.modules["torch"].Tensor | np.ndarray)


def _is_state_tensor(key: str, item: object) -> bool:
    """A private tensor, such as the size of a window, is a setting."""
    return _is_tensor(item) and not any(part.startswith("_") for part in key.split("."))
