"""Format constants and nested containers as Python expressions."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from graphlab.formats.torch import ops
from graphlab.formats.torch.calls import DEVICE, TorchConstant


def format_tree(tree: Any, format_leaf: Callable[[Any], str]) -> str:
    """Format nested dicts, lists and tuples, with `format_leaf` for everything else."""
    if isinstance(tree, dict):
        entries = [f"{key!r}: {format_tree(item, format_leaf)}" for key, item in tree.items()]
        return format_dict_entries(entries)
    if not isinstance(tree, list | tuple):
        return format_leaf(tree)
    items = ", ".join(format_tree(item, format_leaf) for item in tree)
    if isinstance(tree, list):
        return f"[{items}]"
    return f"({items},)" if len(tree) == 1 else f"({items})"


def format_dict_entries(entries: Iterable[str]) -> str:
    return "{" + ", ".join(entries) + "}"


def format_constant(constant: Any) -> str:
    """A scalar, a string or a `TorchConstant` as an expression. Any other object gives "None"."""
    if isinstance(constant, TorchConstant):
        if constant == DEVICE:
            return "device"
        return repr(ops.resolve_torch_constant(constant.name))
    if isinstance(constant, complex):
        return f"complex({format_constant(constant.real)}, {format_constant(constant.imag)})"
    if isinstance(constant, float) and not math.isfinite(constant):
        return f"float('{constant}')"
    return repr(constant) if isinstance(constant, int | float | str) else "None"
