"""How a graph uses an input: as indices into an axis, or as the operand of a comparison."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import onnx_ir as ir

from graphlab.model import Dialect, Model
from graphlab.model.graph import find_ancestors, get_stored_tensor
from graphlab.model.traits import Category, OpTraits

type InputShapes = Mapping[ir.Value, tuple[int, ...]]

_JOINING_FUNCTIONS = {"concat", "stack"}
_VALUE_PRESERVING_FUNCTIONS = {"cast", "copy", "slice", "transpose", "expand", "item"}
"""With the views, these pass on elements of their first input."""
_RETYPING_FUNCTIONS = {"dequantize", "cast", "identity"}
_COMPARISONS = {"equal", "less", "less_equal", "greater", "greater_equal"}
_LOGICAL_FUNCTIONS = {"logical_and", "logical_or", "logical_not", "cast", "squeeze", "identity"}
_TABLE_LOOKUPS = {"gather", "embedding"}
_ELEMENT_LOOKUPS = {"gather_elements", "scatter_elements"}
_ADVANCED_INDEXING = {"index", "index_put", "index_select", "index_update"}
_FIRST_AXIS_INDEX_INPUTS = {"gather_nd": 1, "scatter_nd": 1, "roi_align": 2}
"""For each function, the input that indexes the first axis of input 0."""


class Use(NamedTuple):
    node: ir.Node
    input_index: int
    traits: OpTraits


def find_uses(dialect: Dialect, value: ir.Value) -> Iterator[Use]:
    """The ops that compute with the elements of `value`, past views and casts."""
    pending_values = [value]
    visited_values = {value}
    while pending_values:
        for node, input_index in pending_values.pop().uses():
            use = Use(node, input_index, dialect.get_traits(node))
            if not _is_value_preserving(use):
                yield use
            elif node.outputs and node.outputs[0] not in visited_values:
                visited_values.add(node.outputs[0])
                pending_values.append(node.outputs[0])


def _is_value_preserving(use: Use) -> bool:
    traits = use.traits
    if traits.function in _JOINING_FUNCTIONS:
        return True
    if use.input_index != 0:
        return False
    return traits.category is Category.VIEW or traits.function in _VALUE_PRESERVING_FUNCTIONS


def find_thresholds(dialect: Dialect, value: ir.Value) -> list[float]:
    """The constants with which the graph compares the scalar `value`."""
    thresholds = []
    for node, input_index, traits in find_uses(dialect, value):
        if traits.function in _COMPARISONS and len(node.inputs) == 2:
            threshold = _read_scalar(node.inputs[1 - input_index])
            if threshold is not None and math.isfinite(threshold):
                thresholds.append(threshold)
    return list(dict.fromkeys(thresholds))


def find_branch_thresholds(model: Model) -> list[float]:
    """The magnitudes, above 1, of the constants in the comparisons that decide a branch."""
    thresholds = []
    for node in model.graph:
        if model.dialect.get_traits(node).function != "if":
            continue
        for condition_node in _find_condition_nodes(model.dialect, node):
            for scalar in map(_read_scalar, condition_node.inputs):
                if scalar is not None and 1 < abs(scalar) < math.inf:
                    thresholds.append(abs(scalar))
    return list(dict.fromkeys(thresholds))


def _find_condition_nodes(dialect: Dialect, branch_node: ir.Node) -> list[ir.Node]:
    def is_outside_condition(value: ir.Value) -> bool:
        producer = value.producer()
        if producer is None:
            return True
        return dialect.get_traits(producer).function not in _COMPARISONS | _LOGICAL_FUNCTIONS

    nodes = find_ancestors(filter(None, branch_node.inputs), is_outside_condition)
    return sorted(nodes, key=lambda node: str(node.name))


def _read_scalar(value: ir.Value | None) -> float | None:
    tensor = None if value is None else get_stored_tensor(value)
    if tensor is None or tensor.size != 1 or tensor.dtype.is_string():
        return None
    return float(tensor.numpy().item())


def find_index_limit(dialect: Dialect, value: ir.Value, input_shapes: InputShapes) -> int | None:
    """The size of the smallest axis that `value` indexes, or None if it is not an index."""
    limits = []
    for use in find_uses(dialect, value):
        for size in _get_indexed_dims(dialect, use, input_shapes):
            # Index 0 is valid for a dimension of unknown size.
            limits.append(size if isinstance(size, int) and size > 0 else 1)
    return min(limits, default=None)


def _get_indexed_dims(dialect: Dialect, use: Use, input_shapes: InputShapes) -> list[Any]:
    """The dimensions that `use` may index, with None for an unknown one."""
    node, input_index, traits = use
    function = traits.function

    def get_dim(data: ir.Value | None, axis: int) -> Any:
        shape = _get_shape(dialect, data, input_shapes)
        return shape[axis] if -len(shape) <= axis < len(shape) else None

    if (table := _get_lookup_table(use)) is not None:
        return [get_dim(table, node.attributes.get_int("axis", 0))]
    is_element_lookup = function in _ELEMENT_LOOKUPS
    if input_index > 0 and (
        function in _ADVANCED_INDEXING or (is_element_lookup and "dim" in node.attributes)
    ):
        return list(_get_shape(dialect, node.inputs[0], input_shapes)) or [None]
    if is_element_lookup and input_index == 1:
        return [get_dim(node.inputs[0], node.attributes.get_int("axis", 0))]
    if _FIRST_AXIS_INDEX_INPUTS.get(function) == input_index:
        return [get_dim(node.inputs[0], 0)]
    if function == "one_hot" and input_index == 0 and len(node.inputs) > 1 and node.inputs[1]:
        depth = _read_scalar(node.inputs[1])
        return [None if depth is None else int(depth)]
    return []


def _get_lookup_table(use: Use) -> ir.Value | None:
    """The table that `use` holds indices into, if its op is a table lookup."""
    if use.traits.function not in _TABLE_LOOKUPS or len(use.node.inputs) < 2:
        return None
    table_index = 1 if 1 in use.traits.weight_inputs else 0
    return use.node.inputs[table_index] if use.input_index == 1 - table_index else None


def is_stored_table_index(dialect: Dialect, value: ir.Value) -> bool:
    """Whether `value` holds indices into a weight, as token IDs do."""
    for use in find_uses(dialect, value):
        table = _skip_retyping_ops(dialect, _get_lookup_table(use))
        if table is not None and get_stored_tensor(table) is not None:
            return True
    return False


def _skip_retyping_ops(dialect: Dialect, value: ir.Value | None) -> ir.Value | None:
    """The tensor that `value` is computed from by changing only the element type."""
    while value is not None and get_stored_tensor(value) is None:
        producer = value.producer()
        if producer is None or not producer.inputs:
            break
        if dialect.get_traits(producer).function not in _RETYPING_FUNCTIONS:
            break
        value = producer.inputs[0]
    return value


def _get_shape(
    dialect: Dialect, value: ir.Value | None, input_shapes: InputShapes
) -> tuple[Any, ...]:
    source = _skip_retyping_ops(dialect, value)
    if source is None:
        return ()
    if source in input_shapes:
        return input_shapes[source]
    tensor = get_stored_tensor(source)
    if tensor is not None:
        return tuple(tensor.shape)
    return tuple(source.shape or ())
