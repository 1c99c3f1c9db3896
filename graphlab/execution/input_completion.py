"""Add the inputs that accompany the data: masks, positions, lengths and an empty cache."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.errors import GraphlabError, format_names
from graphlab.execution.default_preprocessing import DEFAULT_SAMPLE_RATE
from graphlab.execution.dimensions import resolve_dims
from graphlab.execution.input_generation import generate_inputs
from graphlab.execution.input_roles import LENGTH_NAME_PATTERN, MASK_NAME_PATTERN
from graphlab.execution.input_specs import (
    SAMPLE_RATE_NAME_PATTERN,
    STATE_NAME_PATTERN,
    TOKEN_TYPE_NAME_PATTERN,
    InputSignature,
    InputSpec,
)
from graphlab.model import Model, TensorType
from graphlab.model.cache_names import parse_cache_name
from graphlab.model.preprocessing import TOKEN_IDS_NAME

_CACHE_RANK = 4
"""Batch, heads, positions and head size."""
_CACHE_LENGTH_AXIS = 2


def create_empty_cache(model: Model, value: ir.Value, batch_size: int) -> np.ndarray | None:
    """An array of no positions for the cache input `value`. None if its shape allows none."""
    shape = TensorType.from_input(value).shape
    if not value.dtype or shape is None or len(shape) != _CACHE_RANK:
        return None
    _, head_count, length, head_size = shape
    if isinstance(length, int) and length > 0:
        return None
    static_sizes = []
    for dim in (head_count, head_size):
        size = dim if isinstance(dim, int) else _find_configured_size(model, dim)
        if size is None:
            return None
        static_sizes.append(size)
    return np.zeros((batch_size, static_sizes[0], 0, static_sizes[1]), value.dtype.numpy())


def create_missing_caches(model: Model, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """An empty array for each cache input of `model`, unless `feeds` has a part of the cache."""
    batch_sizes = [len(data) for data in feeds.values() if getattr(data, "ndim", 0) > 1]
    if not batch_sizes or any(map(parse_cache_name, feeds)):
        return {}
    caches = {}
    for value in model.graph.inputs:
        if parse_cache_name(str(value.name)):
            cache = create_empty_cache(model, value, batch_sizes[0])
            if cache is not None:
                caches[str(value.name)] = cache
    return caches


def complete_feeds(signature: InputSignature, feeds: dict[str, Any]) -> list[str]:
    """Add each required input of a graph that `feeds` lacks. Returns the assumptions, as notes."""
    model = signature.model
    if model is None:
        return []
    feeds.update(create_missing_caches(model, feeds))
    missing_names = [name for name in signature.required_names if name not in feeds]
    if not missing_names:
        return []
    generated_feeds = generate_inputs(model, _infer_dims(model, signature, feeds))
    zeroed_names = []
    generated_names = []
    for name in missing_names:
        template = generated_feeds[name]
        data = _derive_input(signature.specs[name], template, feeds)
        if data is not None:
            feeds[name] = np.asarray(data).astype(template.dtype)
        elif STATE_NAME_PATTERN.search(name.lower()):
            feeds[name] = np.zeros_like(template)
            zeroed_names.append(name)
        else:
            feeds[name] = template
            generated_names.append(name)
    notes = []
    if zeroed_names:
        notes.append(f"The state {format_names(zeroed_names)} is assumed to be zero.")
    if generated_names:
        notes.append(
            f"The values of {format_names(generated_names)} were generated. "
            "To set them, pass inputs as a dict by name."
        )
    return notes


def _find_configured_size(model: Model, dimension_name: str) -> int | None:
    return model.preprocessor.find_dimension_size(dimension_name) if model.preprocessor else None


def _infer_dims(
    model: Model, signature: InputSignature, feeds: Mapping[str, Any]
) -> dict[str, int]:
    """The size that `feeds` gives to each dynamic dimension."""
    known_names = resolve_dims(model)
    dims = {}
    for name, spec in signature.specs.items():
        with contextlib.suppress(ValueError):  # binding reports a wrong rank
            for dim, size in zip(
                spec.shape or (), getattr(feeds.get(name), "shape", ()), strict=True
            ):
                if isinstance(dim, str) and dim in known_names:
                    dims[dim] = size
    return dims


def _derive_input(spec: InputSpec, template: Any, feeds: Mapping[str, Any]) -> Any:
    """The conventional value of the input `spec`, in the rank of `template`, or else None."""
    name = spec.name.lower()
    if not isinstance(template, np.ndarray):
        return None
    data = feeds.get(TOKEN_IDS_NAME, next(iter(feeds.values())))
    if not getattr(data, "ndim", 0):
        raise GraphlabError(f"Cannot derive input {name!r} from a scalar. Pass it by name.")
    past_length = _find_past_length(feeds)
    is_like_data = template.ndim == data.ndim
    if name == "use_cache_branch":
        return np.full(template.shape, past_length > 0)
    if name == "cache_position":
        return past_length + np.arange(data.shape[-1])
    if "position" in name and is_like_data:
        return _compute_positions(data, feeds.get("attention_mask"), past_length)
    if TOKEN_TYPE_NAME_PATTERN.search(name) and is_like_data:
        return np.zeros(data.shape)
    if MASK_NAME_PATTERN.search(name):
        # Its dimensions may have other names than the data's, and so the default size.
        if is_like_data and data.ndim == 2 and "encoder" not in name:
            length = spec.get_static_size(-1) or past_length + data.shape[-1]
            return np.full((len(data), length), template.flat[0])
        return template
    if SAMPLE_RATE_NAME_PATTERN.search(name):
        return np.full(template.shape, DEFAULT_SAMPLE_RATE)
    if LENGTH_NAME_PATTERN.search(name) and template.ndim <= 1:
        return np.full(template.shape, data.shape[-1])
    return None


def _find_past_length(feeds: Mapping[str, Any]) -> int:
    for name, data in feeds.items():
        cache_name = parse_cache_name(name)
        if cache_name and not cache_name.is_cross_attention and np.ndim(data) == _CACHE_RANK:
            return int(data.shape[_CACHE_LENGTH_AXIS])
    return 0


def _compute_positions(token_ids: np.ndarray, mask: Any, past_length: int) -> np.ndarray:
    """As in transformers' `generate`, padding takes no position."""
    length = token_ids.shape[-1]
    if np.shape(mask) == (*token_ids.shape[:-1], past_length + length):
        return np.maximum(np.cumsum(np.asarray(mask), axis=-1) - 1, 0)[..., past_length:]
    return np.broadcast_to(past_length + np.arange(length), token_ids.shape)
