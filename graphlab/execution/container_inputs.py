"""Validate, generate and vary the inputs that are maps, sequences or categories."""

import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.model.categories import Categories
from graphlab.model.maps import MapType
from graphlab.model.types import ELEMENT_NAMES, is_float

_WORDS = ("a", "graph", "lab")
_MAX_GENERATED_INTEGER = 4


def validate_map_input(data: Any, map_type: MapType, subject: str) -> Any:
    """A copy of `data` with Python scalars of the types of `map_type`. Errors name `subject`."""
    if not map_type.is_sequence:
        return _validate_map(data, map_type, subject)
    if not isinstance(data, list | tuple):
        raise GraphlabError(
            f"{subject} is a sequence of maps, but got {type(data).__name__}. Pass a list of dicts."
        )
    return [_validate_map(item, map_type, subject) for item in data]


def _validate_map(data: Any, map_type: MapType, subject: str) -> dict[Any, Any]:
    if not isinstance(data, Mapping):
        raise GraphlabError(
            f"{subject} is a map, but got {type(data).__name__}. Pass a dict for it, inside the "
            "dict of inputs by name."
        )
    if not data:
        raise GraphlabError(
            f"{subject} is an empty map, which the runtime does not take. Give it one entry."
        )
    entries = {}
    for key, item in data.items():
        valid_key = _convert_scalar(key, map_type.key_dtype, f"{subject}: the key {key!r}")
        item_subject = f"{subject}: the value of {key!r}"
        entries[valid_key] = _convert_scalar(item, map_type.value_dtype, item_subject)
    return entries


def _convert_scalar(scalar: Any, dtype: ir.DataType, subject: str) -> str | float | int:
    if isinstance(scalar, np.ndarray) and scalar.size == 1:
        scalar = scalar.item()
    if dtype.is_string():
        if isinstance(scalar, str):
            return str(scalar)
    elif dtype.is_floating_point():
        if isinstance(scalar, numbers.Real):
            return float(scalar)
    elif isinstance(scalar, numbers.Integral):
        return int(scalar)
    raise GraphlabError(
        f"{subject} must have type {ELEMENT_NAMES[dtype]}, but has {type(scalar).__name__}. "
        "Convert it."
    )


def generate_map_input(map_type: MapType, rng: np.random.Generator) -> Any:
    """A map with a random value for each key that the model reads, or two for a sequence."""
    if map_type.is_sequence:
        return [generate_map_input(map_type._replace(is_sequence=False), rng) for _ in range(2)]
    keys = map_type.known_keys or (_WORDS if map_type.key_dtype.is_string() else range(len(_WORDS)))
    if map_type.value_dtype.is_string():
        values = rng.choice(_WORDS, len(keys))
    elif map_type.value_dtype.is_floating_point():
        values = rng.standard_normal(len(keys), np.float32)
    else:
        values = rng.integers(1, _MAX_GENERATED_INTEGER, len(keys))
    return dict(zip(keys, values.tolist(), strict=True))


def vary_containers(feeds: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and the feeds of each variant of the maps and the sequences among `feeds`."""
    rng = np.random.default_rng(1)
    for name, data in feeds.items():
        if not isinstance(data, dict | list) or not data:
            continue
        variants = {
            "negated values in": _map_floats(data, np.negative),
            "other random values in": _map_floats(data, lambda x: rng.standard_normal(x.shape)),
        }
        if isinstance(data, list):
            # The new item differs from the others, so that reading the wrong one shows.
            variants["one more item in"] = [*data, _map_floats(data[0], lambda x: x + 1)]
            if len(data) > 1:
                variants["one item fewer in"] = data[:-1]
        elif len(data) > 1:
            variants["half of the keys in"] = dict(list(data.items())[1::2])
        for description, variant in variants.items():
            yield f"{description} {name!r}", {**feeds, name: variant}


def _map_floats(data: Any, function: Callable[[np.ndarray], np.ndarray]) -> Any:
    """Apply `function` to each float scalar or array in `data`, which keeps its types."""
    if isinstance(data, dict):
        return {key: _map_floats(item, function) for key, item in data.items()}
    if isinstance(data, list):
        return [_map_floats(item, function) for item in data]
    if isinstance(data, float):
        return float(function(np.array(data)))
    if isinstance(data, np.ndarray) and is_float(data.dtype):
        return np.asarray(function(data), data.dtype)
    return data


def draw_categories(
    array: np.ndarray, categories: Categories, rng: np.random.Generator
) -> np.ndarray:
    """A copy of `array` with random members of `categories` in the columns that have some."""
    columns = np.array(array, ndmin=1)
    for index in range(columns.shape[-1]):
        if choices := categories.get(index) or categories.get(None):
            columns[..., index] = rng.choice(choices, columns.shape[:-1]).tolist()
    return columns.reshape(array.shape)
