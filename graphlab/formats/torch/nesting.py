"""The nested lists, tuples and dicts in which a module takes its arguments and returns results."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from graphlab.formats.torch import schema


def is_key_list(keys: object, child_count: int) -> bool:
    """Whether the context of a pytree node is a list with one dict key for each child."""
    if not isinstance(keys, list) or len(keys) != child_count:
        return False
    return all(isinstance(key, str | int) for key in keys)


def is_dataclass_like(item: object) -> bool:
    """Whether `item` is a dataclass or an instance of one."""
    return hasattr(item, "__dataclass_fields__")


def name_positional_arguments(
    parameter_names: Sequence[str], args: Sequence[Any]
) -> dict[str, Any]:
    """`args` by parameter name. Those that `*args` takes are named by their index."""
    names = list(parameter_names[: len(args)])
    names += [f"argument_{index}" for index in range(len(names), len(args))]
    return dict(zip(names, args, strict=True))


def unflatten_spec(spec: schema.TreeSpec, leaves: Iterator[Any]) -> Any:
    """Fill `spec` with `leaves`. A class becomes a dict if its fields have names, else a tuple."""
    if spec.type is None:
        return next(leaves)
    children = [unflatten_spec(child, leaves) for child in spec.children_spec]
    if spec.type == "builtins.list":
        return children
    keys = spec.context
    with contextlib.suppress(ValueError, TypeError):
        keys = json.loads(keys)
    if isinstance(keys, list) and len(keys) == 2 and isinstance(keys[0], list):
        keys = keys[0]  # a dataclass lists its fields, and then those that were None
    if is_key_list(keys, len(children)):
        return dict(zip(keys, children, strict=True))
    return tuple(children)


def flatten_outputs(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf of a nested result, named by its keys, as in 'logits', 'hidden.0' or 'output_1'."""
    if is_dataclass_like(tree) and not isinstance(tree, Mapping):
        tree = vars(tree)
    elif hasattr(tree, "_asdict"):
        tree = tree._asdict()
    if isinstance(tree, Mapping):
        for key, item in tree.items():
            yield from flatten_outputs(item, f"{path}.{key}" if path else str(key))
    elif isinstance(tree, list | tuple):
        for index, item in enumerate(tree):
            yield from flatten_outputs(item, f"{path}.{index}" if path else f"output_{index}")
    elif tree is not None:
        yield path or "output", tree
