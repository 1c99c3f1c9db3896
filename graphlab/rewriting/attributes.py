"""Validate and convert the attribute values that a user sets by hand."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.errors import format_name_suggestion
from graphlab.rewriting.pass_types import MatchFailure, require


class _AttributeFormat(NamedTuple):
    dtype_kinds: str
    """The accepted values of `numpy.dtype.kind`."""
    element_class: type
    rank: int


_FORMATS = {
    ir.AttributeType.INT: _AttributeFormat("biu", int, rank=0),
    ir.AttributeType.INTS: _AttributeFormat("biu", int, rank=1),
    ir.AttributeType.FLOAT: _AttributeFormat("iuf", float, rank=0),
    ir.AttributeType.FLOATS: _AttributeFormat("iuf", float, rank=1),
    ir.AttributeType.STRING: _AttributeFormat("U", str, rank=0),
    ir.AttributeType.STRINGS: _AttributeFormat("U", str, rank=1),
}

_REPLACEMENT_DTYPE_KINDS = {"b": "b", "i": "iuf", "f": "iuf", "U": "U"}
"""By the `numpy.dtype.kind` of an untyped attribute, those of the values that may replace it."""


def require_known_attribute(node: ir.Node, name: str, known_names: Collection[str]) -> None:
    """Decline `node` unless `name` is in `known_names`."""
    if name not in known_names:
        # The driver adds the final punctuation.
        suggestion = format_name_suggestion(name, known_names).rstrip(".?")
        raise MatchFailure(f"{node.op_type} has no attribute {name!r}. {suggestion}")


def create_attribute(name: str, value: object, attribute_type: ir.AttributeType) -> ir.Attr:
    """An attribute of `attribute_type`. Declines if `value` is not of that type."""
    array = np.asarray(value)
    if attribute_type not in _FORMATS:
        return ir.convenience.convert_attribute(name, ir.tensor(array), attribute_type)
    dtype_kinds, element_class, rank = _FORMATS[attribute_type]
    require(
        array.dtype.kind in dtype_kinds and array.ndim == rank,
        f"{name} takes {attribute_type.name.lower()}, not {value!r}",
    )
    return ir.Attr(name, attribute_type, array.astype(element_class).tolist())


def infer_attribute_type(attribute: ir.Attr) -> ir.AttributeType:
    """The declared type of `attribute`, or else the type of its value."""
    if attribute.type is not ir.AttributeType.UNDEFINED:
        return attribute.type
    array = np.asarray(attribute.value)
    for attribute_type, (dtype_kinds, _, rank) in _FORMATS.items():
        if array.dtype.kind in dtype_kinds and array.ndim == rank:
            return attribute_type
    raise MatchFailure(f"the type of its attribute {attribute.name!r} is not known")


def create_untyped_attribute(original: ir.Attr, value: object) -> ir.Attr:
    """A copy of `original` that holds `value`. A number may replace a number, and so on."""
    original_array = np.asarray(original.value)
    array = np.asarray(value)
    accepted_kinds = _REPLACEMENT_DTYPE_KINDS.get(original_array.dtype.kind, "")
    require(
        array.dtype.kind in accepted_kinds and array.ndim == original_array.ndim,
        f"{original.name} is {original.value!r}, which {value!r} cannot replace",
    )
    if original_array.dtype.kind == "f":
        array = array.astype(float)
    return ir.Attr(original.name, ir.AttributeType.UNDEFINED, array.tolist())


def find_changed_attributes(
    copy: ir.Node, original: ir.Node, *, allows_additions: bool = False
) -> dict[str, Any]:
    """The new values in `copy`. Declines if it has removed an attribute."""
    names = copy.attributes.keys()
    require(names >= original.attributes.keys(), "an attribute can be changed, but not removed")
    if not allows_additions:
        require(names == original.attributes.keys(), "an attribute can be changed, but not added")
    changed_values = {}
    for name, attribute in copy.attributes.items():
        if attribute is not original.attributes.get(name):
            is_sequence = isinstance(attribute.value, tuple)
            changed_values[name] = list(attribute.value) if is_sequence else attribute.value
    return changed_values
