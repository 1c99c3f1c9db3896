"""The values that a categorical input may take, as far as the model's own ops list them."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

CATEGORIES_KEY = "categories"
"""The key in `Value.meta` under which a format stores them."""

type Categories = Mapping[int | None, Sequence[int | str]]
"""The values for each index of the input's last axis. None stands for all other indices."""


def get_categories(value: ir.Value) -> Categories:
    return value.meta.get(CATEGORIES_KEY, {})
