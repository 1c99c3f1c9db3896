"""The types of maps and of sequences of maps, which `onnx_ir` cannot represent."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

MAP_TYPE_KEY = "map type"
"""The key in `Value.meta` under which a format stores a `MapType`."""


class MapType(NamedTuple):
    """A map from integers or strings to scalars. Its data is a dict."""

    key_dtype: ir.DataType
    value_dtype: ir.DataType
    is_sequence: bool = False
    """Whether the data is a list of such dicts."""
    known_keys: Sequence[int | str] = ()
    """The keys that the model reads, if its ops state them."""


def get_map_type(value: ir.Value) -> MapType | None:
    """The declared type of `value`, if it is a map or a sequence of maps."""
    return value.meta.get(MAP_TYPE_KEY) if value.type is None else None
