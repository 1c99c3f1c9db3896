"""Input variants for a decoder, whose cache, mask and tokens are valid only together.

A random cache or a mask of another length is an input that no generation loop produces. So the
cache keeps its size in all variants but one, which is the next decode step.
"""

from collections.abc import Mapping
from typing import Any

from graphlab.errors import GraphlabError
from graphlab.execution.decoding import DecodeLoop, DecodeOptions
from graphlab.execution.input_uses import find_uses
from graphlab.execution.inputs import Feeds
from graphlab.model import Model
from graphlab.model.cache_names import parse_cache_name
from graphlab.model.preprocessing import TOKEN_IDS_NAME
from graphlab.model.types import Shape

_MASK_NAME = "attention_mask"
_COUNTING_FUNCTIONS = {"reduce_sum", "shape"}


def has_cache_inputs(feeds: Feeds) -> bool:
    return TOKEN_IDS_NAME in feeds and any(map(parse_cache_name, feeds))


def constrain_decoder_shapes(feeds: Feeds, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """`shapes`, with only those dynamic dimensions that can change while the cache stays valid."""
    constrained_shapes = dict(shapes)
    if not has_cache_inputs(feeds) or TOKEN_IDS_NAME not in shapes:
        return constrained_shapes
    cache_names = list(filter(parse_cache_name, shapes))
    has_past = any(feeds[name].size for name in cache_names)
    batch_dim = shapes[TOKEN_IDS_NAME][0]
    for name in shapes if has_past else cache_names:
        sizes = feeds[name].shape
        constrained_shapes[name] = (batch_dim, *sizes[1:]) if len(sizes) > 1 else sizes
    mask_shape = getattr(feeds.get(_MASK_NAME), "shape", None)
    if not has_past and mask_shape == feeds[TOKEN_IDS_NAME].shape:
        constrained_shapes[_MASK_NAME] = shapes[TOKEN_IDS_NAME]
    return constrained_shapes


def create_next_step_feeds(model: Model, feeds: Feeds, outputs: Mapping[str, Any]) -> Feeds | None:
    """The feeds of the decode step after the one that gave `outputs`. None for other models."""
    if not has_cache_inputs(feeds):
        return None
    try:
        loop = DecodeLoop(model, DecodeOptions(step_count=2))
        if not loop.state_bindings:
            return None
        tokens = loop.choose_tokens(outputs)
        return None if tokens is None else loop.advance_feeds(feeds, outputs, tokens, next_step=1)
    except GraphlabError, KeyError:  # the reference returns no cache, or a static mask is full
        return None


def is_length_mask(model: Model, name: str) -> bool:
    """Whether the decoder `model` only counts the ones in input `name`, and so takes no padding.

    GroupQueryAttention takes sequence lengths, which onnxruntime-genai derives in this way.
    """
    values = {str(value.name): value for value in model.graph.inputs}
    if name not in values or not any(map(parse_cache_name, values)):
        return False
    functions = {use.traits.function for use in find_uses(model.dialect, values[name])}
    return "reduce_sum" in functions and functions <= _COUNTING_FUNCTIONS
