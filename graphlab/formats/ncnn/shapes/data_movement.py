"""Shape rules for the layers that only move data."""

import itertools
import math
from collections.abc import Sequence

from graphlab.formats.ncnn.buffers import get_layer_buffers
from graphlab.formats.ncnn.layers import NO_BATCH_AXIS, UNSET, LayerParams
from graphlab.formats.ncnn.shapes.blob_shape import (
    AXIS_NAMES_BY_RANK,
    UNKNOWN_SIZE,
    BlobShape,
    ShapeMismatchError,
    ShapeRule,
    Size,
    check_equal_shapes,
    format_shape,
    get_sizes_by_axis_name,
    is_known_unequal,
    list_axis_orders,
    replace_size,
)
from graphlab.formats.ncnn.shapes.size_expressions import evaluate_size_expressions

COPIED_SIZE = 0
"""In a Reshape, this size is that of the input's axis of the same name."""
INFERRED_SIZE = -1
"""In a Reshape, this size is inferred from the element count."""


def _infer_concat_shape(params: LayerParams, *shapes: BlobShape) -> BlobShape:
    check_equal_shapes(*(replace_size(shape, params.axis, 1) for shape in shapes))
    total_size = sum(shape[params.axis] for shape in shapes)
    return replace_size(shapes[0], params.axis, total_size)


def _infer_slice_shapes(params: LayerParams, shape: BlobShape) -> list[BlobShape]:
    """The layer has either the `indices` of the boundaries, or the sizes of the `slices`."""
    axis_size = shape[params.axis]
    output_count = len(params.node.outputs)
    if params.indices:
        sizes = _compute_sizes_between(params.indices, axis_size)
    else:
        sizes = _resolve_slice_sizes(params.slices, axis_size, output_count)
    if sum(sizes) > axis_size:
        raise ShapeMismatchError(f"it cuts {sum(sizes)} elements from an axis of {axis_size}")
    return [replace_size(shape, params.axis, size) for size in sizes[:output_count]]


def _compute_sizes_between(indices: Sequence[int], axis_size: Size) -> list[Size]:
    if math.isnan(axis_size):
        return [UNKNOWN_SIZE] * (len(indices) + 1)
    boundaries = [index + axis_size if index < 0 else index for index in indices]
    return [end - start for start, end in itertools.pairwise([0, *boundaries, axis_size])]


def _resolve_slice_sizes(slices: Sequence[int], axis_size: Size, output_count: int) -> list[Size]:
    """An unset size is an equal share of the elements that remain."""
    sizes: list[Size] = []
    for index in range(output_count):
        if slices[index] == UNSET:
            sizes.append((axis_size - sum(sizes)) // (output_count - index))
        else:
            sizes.append(slices[index])
    return sizes


def _infer_crop_shape(
    params: LayerParams, shape: BlobShape, *other_shapes: BlobShape
) -> BlobShape | None:
    """The region is given by starts and ends, by a second blob, or by offsets and sizes."""
    input_shapes = (shape, *other_shapes)
    starts = _evaluate_crop_parameter(params, "starts", input_shapes)
    ends = _evaluate_crop_parameter(params, "ends", input_shapes)
    axes = _evaluate_crop_parameter(params, "axes", input_shapes)
    if starts and ends:
        for axis, start, end in zip(axes or range(len(shape)), starts, ends, strict=True):
            shape = _crop_axis(shape, axis, start, end)
        return shape
    if other_shapes:
        return None
    return _crop_by_offsets(params, shape)


def _evaluate_crop_parameter(
    params: LayerParams, name: str, input_shapes: Sequence[BlobShape]
) -> Sequence[int]:
    expression = params[f"{name}_expr"]
    if expression:
        return evaluate_size_expressions(expression, input_shapes)
    return params[name]


def _crop_axis(shape: BlobShape, axis: int, start: Size, end: Size) -> BlobShape:
    size = shape[axis]
    if start == UNSET:
        start = 0
    elif start < 0:
        start += size
    if start < 0:
        raise ShapeMismatchError(f"it starts before the beginning of {format_shape(shape)}")

    if end == UNSET or end > size:
        end = size
    elif end <= 0:  # an end of 0 is the end of the axis
        end += size
    return replace_size(shape, axis, end - start)


def _crop_by_offsets(params: LayerParams, shape: BlobShape) -> BlobShape:
    sizes = []
    for axis_name, size in get_sizes_by_axis_name(shape).items():
        remaining_size = size - params[f"{axis_name}offset"] - params[f"{axis_name}offset2"]
        max_size = params[f"out{axis_name}"]
        sizes.append(remaining_size if max_size == UNSET else min(remaining_size, max_size))
    return tuple(sizes)


def _infer_flatten_shape(params: LayerParams, shape: BlobShape, *_: BlobShape) -> BlobShape:
    return (math.prod(shape),)


def _infer_reshape_shape(
    params: LayerParams, shape: BlobShape, *other_shapes: BlobShape
) -> BlobShape | None:
    if params.shape_expr:  # it lists the innermost axis first
        requested_sizes = evaluate_size_expressions(params.shape_expr, (shape, *other_shapes))[::-1]
    else:
        requested_sizes = [params[axis] for axis in "cdhw" if params[axis] != UNSET]
    if params.output_batch_axis != NO_BATCH_AXIS:
        batch_size = requested_sizes.pop(params.output_batch_axis)
        if batch_size not in (1, INFERRED_SIZE, COPIED_SIZE) or COPIED_SIZE in requested_sizes:
            return None  # the shape rules do not model blobs that have a batch

    output_shape = _resolve_reshape_sizes(requested_sizes, shape)
    if is_known_unequal(math.prod(output_shape), math.prod(shape)):
        raise ShapeMismatchError(
            f"it cannot reshape {format_shape(shape)} to {format_shape(requested_sizes)}"
        )
    return output_shape


def _resolve_reshape_sizes(requested_sizes: Sequence[Size], input_shape: BlobShape) -> BlobShape:
    """Replace each `COPIED_SIZE` and `INFERRED_SIZE`."""
    input_sizes = get_sizes_by_axis_name(input_shape)
    sizes = []
    for axis_name, size in get_sizes_by_axis_name(requested_sizes).items():
        sizes.append(input_sizes.get(axis_name, 1) if size == COPIED_SIZE else size)
    if INFERRED_SIZE not in sizes:
        return tuple(sizes)
    other_element_count = -math.prod(sizes)  # the sign cancels the -1 among the sizes
    inferred_size = math.prod(input_shape) // other_element_count
    return tuple(inferred_size if size == INFERRED_SIZE else size for size in sizes)


def _infer_squeeze_shape(params: LayerParams, shape: BlobShape) -> BlobShape:
    """A selected axis stays if its size is greater than 1."""
    if params.axes:
        selected_axes = [axis % len(shape) for axis in params.axes]
    else:
        axis_names = AXIS_NAMES_BY_RANK[len(shape)]
        selected_axes = [axis for axis, name in enumerate(axis_names) if params[f"squeeze_{name}"]]
    sizes = []
    for axis, size in enumerate(shape):
        if axis not in selected_axes or size > 1:
            sizes.append(size)
    return tuple(sizes) or (1,)


def _infer_expand_dims_shape(params: LayerParams, shape: BlobShape) -> BlobShape:
    output_rank = len(shape) + len(params.axes)
    sizes = list(shape)
    for axis in sorted(axis % output_rank for axis in params.axes):
        sizes.insert(axis, 1)
    return tuple(sizes)


def _infer_permute_shape(params: LayerParams, shape: BlobShape) -> BlobShape:
    if len(shape) == 1:
        return shape
    axis_order = list_axis_orders(len(shape))[params.order_type]
    return tuple(shape[axis] for axis in axis_order)


def _infer_tile_shape(params: LayerParams, shape: BlobShape) -> BlobShape:
    """`repeats` aligns with the innermost axes. Without it, one `axis` is tiled."""
    if not params.repeats:
        return replace_size(shape, params.axis, shape[params.axis] * params.tiles)
    pairs = itertools.zip_longest(shape[::-1], params.repeats[::-1], fillvalue=1)
    reversed_sizes = [size * repeat_count for size, repeat_count in pairs]
    return tuple(reversed(reversed_sizes))


def _infer_padding_shape(params: LayerParams, shape: BlobShape) -> BlobShape:
    pads = [
        (0, 0),  # the first of four axes cannot be padded
        (params.front, params.behind),
        (params.top, params.bottom),
        (params.left, params.right),
    ]
    if any(min(pair) < 0 for pair in pads):
        raise ShapeMismatchError("its padding is negative")
    pads = pads[-len(shape) :]
    return tuple(size + sum(pair) for size, pair in zip(shape, pads, strict=True))


def _infer_memory_data_shape(params: LayerParams) -> BlobShape:
    buffers = get_layer_buffers(params.node)
    return buffers[0].shape if buffers else (1,)


SHAPE_RULES: dict[str, ShapeRule] = {
    "Concat": _infer_concat_shape,
    "Crop": _infer_crop_shape,
    "ExpandDims": _infer_expand_dims_shape,
    "Flatten": _infer_flatten_shape,
    "MemoryData": _infer_memory_data_shape,
    "Padding": _infer_padding_shape,
    "Permute": _infer_permute_shape,
    "Reshape": _infer_reshape_shape,
    "Slice": _infer_slice_shapes,
    "Squeeze": _infer_squeeze_shape,
    "Tile": _infer_tile_shape,
}
