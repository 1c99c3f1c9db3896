"""Rules for the ops that take or compute indices. An index is checked each time that it is used."""

import math

import numpy as np
import onnx_ir as ir

from graphlab.formats.c.lowering.lowerer import MAX_EXACT_INTEGER, CLowerer
from graphlab.formats.c.lowering.strides import get_natural_order, split_at_axes
from graphlab.formats.onnx.lowering.lowerer import Blob
from graphlab.rewriting.pass_types import require, rule


def _split_at_axis(shape: tuple[int, ...], axis: int) -> dict[str, int]:
    sizes = split_at_axes(shape, get_natural_order(len(shape)), axis % len(shape))
    require(sizes["size"] <= MAX_EXACT_INTEGER, "its axis has fewer than 2²⁴ elements")
    return sizes


def _emit_natural_result(
    kernel: str, node: ir.Node, lowerer: CLowerer, *inputs: ir.Value, **fields: int
) -> Blob:
    order = get_natural_order(lowerer.rank(node.outputs[0]))
    return lowerer.emit_result(kernel, node, order, *inputs, **fields)


@rule("Gather")
def lower_lookup(node: ir.Node, lowerer: CLowerer) -> Blob:
    """Indices that are known only at run time, as in an embedding. Each copies one row."""
    x, indices = node.inputs
    sizes = _split_at_axis(lowerer.get_dims(x), node.attributes.get_int("axis", 0))
    count = math.prod(lowerer.get_dims(indices))
    inputs = lowerer.arrange_value(x), lowerer.arrange_value(indices)
    return _emit_natural_result("gather", node, lowerer, *inputs, count=count, **sizes)


@rule("GatherElements")
def lower_element_lookup(node: ir.Node, lowerer: CLowerer) -> Blob:
    """The data is first cropped to the indices' shape, along every other axis."""
    x, indices = node.inputs
    shape = list(lowerer.get_dims(indices))
    axis = node.attributes.get_int("axis", 0)
    count = shape[axis]
    shape[axis] = lowerer.get_dims(x)[axis]
    if tuple(shape) == lowerer.get_dims(x):
        source = lowerer.arrange_value(x)
    else:
        fits = all(np.less_equal(shape, lowerer.get_dims(x)))
        require(fits, "its indices must not be larger than its data")
        source = lowerer.emit_copy(lowerer.get_blob(x).value, shape, lowerer.get_strides(x))
    sizes = _split_at_axis(tuple(shape), axis)
    inputs = source, lowerer.arrange_value(indices)
    return _emit_natural_result("gather_elements", node, lowerer, *inputs, count=count, **sizes)


def _emit_row_lookup(
    node: ir.Node, source: ir.Value, row_count: int, rows: np.ndarray, lowerer: CLowerer
) -> Blob:
    """The output of `node` is the `rows` of `source`, which is viewed as [row_count, the rest]."""
    row_size = math.prod(lowerer.get_dims(node.outputs[0])) // rows.size
    sizes = _split_at_axis((row_count, row_size), 0)
    table = lowerer.create_layer_weight("indices", rows)
    return _emit_natural_result("gather", node, lowerer, source, table, count=rows.size, **sizes)


def _flatten_coordinates(coordinates: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The last axis of `coordinates` indexes the axes of `shape`."""
    is_in_range = (coordinates >= np.negative(shape)) & (coordinates < shape)
    require(bool(is_in_range.all()), "its indices must be in range")
    return np.ravel_multi_index(tuple(np.moveaxis(coordinates, -1, 0)), shape, mode="wrap")


@rule("GatherND")
def lower_coordinate_lookup(node: ir.Node, lowerer: CLowerer) -> Blob:
    """Constant coordinates become the indices of rows."""
    x, indices = node.inputs
    coordinates = lowerer.array(indices)
    batch_rank = node.attributes.get_int("batch_dims", 0)
    shape = lowerer.get_dims(x)
    indexed_shape = shape[batch_rank : batch_rank + coordinates.shape[-1]]
    batch_size = math.prod(shape[:batch_rank])
    rows_per_item = math.prod(indexed_shape)
    rows = _flatten_coordinates(coordinates, indexed_shape).reshape(batch_size, -1)
    rows += np.arange(batch_size)[:, None] * rows_per_item
    source = lowerer.arrange_value(x)
    return _emit_row_lookup(node, source, batch_size * rows_per_item, rows, lowerer)


@rule("ScatterND", "ScatterElements")
def lower_scatter(node: ir.Node, lowerer: CLowerer) -> Blob:
    """The updates are appended to the data, and each row of the result is looked up in both."""
    x, indices, updates = node.inputs
    overwrites = node.attributes.get_string("reduction", "none") == "none"
    require(overwrites, "it only overwrites")
    shape = lowerer.get_dims(x)
    coordinates = lowerer.array(indices)
    if node.op_type == "ScatterElements":
        axis_indices = coordinates
        coordinates = np.moveaxis(np.indices(axis_indices.shape), 0, -1)
        coordinates[..., node.attributes.get_int("axis", 0)] = axis_indices
    indexed_shape = shape[: coordinates.shape[-1]]
    updated_rows = _flatten_coordinates(coordinates, indexed_shape).ravel()
    rows = np.arange(math.prod(indexed_shape))
    rows[updated_rows] = rows.size + np.arange(updated_rows.size)
    widths = [math.prod(shape), math.prod(lowerer.get_dims(updates))]
    parts = lowerer.arrange_value(x), lowerer.arrange_value(updates)
    source = lowerer.emit_layer(
        "concat", *parts, shape=[sum(widths)], outer=1, count=2, widths=widths
    )
    return _emit_row_lookup(node, source, rows.size + updated_rows.size, rows, lowerer)


@rule("ArgMax", "ArgMin")
def lower_extremum_index(node: ir.Node, lowerer: CLowerer) -> Blob:
    """To select the last of equal elements, the axis is visited from its end."""
    x = node.inputs[0]
    sizes = _split_at_axis(lowerer.get_dims(x), node.attributes.get_int("axis", 0))
    is_reversed = node.attributes.get_int("select_last_index", 0)
    source = lowerer.arrange_value(x)
    kernel = node.op_type.lower()
    return _emit_natural_result(kernel, node, lowerer, source, is_reversed=is_reversed, **sizes)


@rule("TopK")
def lower_top_k(node: ir.Node, lowerer: CLowerer) -> list[Blob]:
    """One call finds the indices, and a second one looks their values up."""
    x = node.inputs[0]
    axis = node.attributes.get_int("axis", -1)
    shape = lowerer.get_dims(node.outputs[0])
    fields = {"count": shape[axis], **_split_at_axis(lowerer.get_dims(x), axis)}
    is_reversed = int(not node.attributes.get_int("largest", 1))
    source = lowerer.arrange_value(x)
    indices = _emit_natural_result(
        "top_indices", node, lowerer, source, is_reversed=is_reversed, **fields
    )
    values = _emit_natural_result("gather_elements", node, lowerer, source, indices.value, **fields)
    return [values, indices]


@rule("CumSum")
def lower_cumulative_sum(node: ir.Node, lowerer: CLowerer) -> Blob:
    """A running sum along one axis, as for the positions of the tokens under a mask."""
    x, axis = node.inputs
    y = _emit_natural_result(
        "cumsum",
        node,
        lowerer,
        lowerer.arrange_value(x),
        is_reversed=node.attributes.get_int("reverse", 0),
        is_exclusive=node.attributes.get_int("exclusive", 0),
        **_split_at_axis(lowerer.get_dims(x), lowerer.array(axis).item()),
    )
    return lowerer.check_integer_range(y, node.outputs[0])


RULES = [
    lower_lookup,
    lower_element_lookup,
    lower_coordinate_lookup,
    lower_scatter,
    lower_extremum_index,
    lower_top_k,
    lower_cumulative_sum,
]
