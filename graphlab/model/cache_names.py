"""The names that exporters give to the tensors of a decoder's key-value cache.

`past_key_values.3.key` goes in, and `present.3.key` comes out. An encoder-decoder model has
`3.decoder.key` for its self-attention, and `3.encoder.key` for its cross-attention.
"""

import re
from typing import NamedTuple

CACHE_INPUT_PREFIX = "past_key_values"
CACHE_OUTPUT_PREFIX = "present"

_CACHE_NAME = re.compile(
    rf"(?P<prefix>{CACHE_INPUT_PREFIX}|{CACHE_OUTPUT_PREFIX})\.(?P<key>\d+\.[\w.]+)"
)


class CacheName(NamedTuple):
    is_input: bool
    key: str
    """The layer index and the tensor, as in '3.key' or '3.encoder.value'."""

    @property
    def is_cross_attention(self) -> bool:
        return ".encoder." in self.key


def parse_cache_name(name: str) -> CacheName | None:
    """The parts of `name`, or None if it is not the name of a cache tensor."""
    match = _CACHE_NAME.fullmatch(name)
    return CacheName(match["prefix"] == CACHE_INPUT_PREFIX, match["key"]) if match else None


def get_cache_input_name(output_name: str) -> str | None:
    """The input that takes the cache tensor `output_name` in the next decode step."""
    cache_name = parse_cache_name(output_name)
    if cache_name is None or cache_name.is_input:
        return None
    return f"{CACHE_INPUT_PREFIX}.{cache_name.key}"


def is_cross_attention_name(name: str) -> bool:
    cache_name = parse_cache_name(name)
    return cache_name is not None and cache_name.is_cross_attention
