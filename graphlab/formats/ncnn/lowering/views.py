"""Views: which axes of an ONNX tensor its blob has. A blob has no batch, and at most four axes.

Removing an axis of size 1, or merging adjacent axes, does not reorder the elements.
"""

import math
from collections.abc import Collection, Sequence

from graphlab.formats.ncnn.shapes.blob_shape import MAX_RANK
from graphlab.formats.onnx.shape_inference.value_info import SymbolicDim, is_static
from graphlab.rewriting.pass_types import MatchFailure, require

Shape = tuple[SymbolicDim, ...]
View = Sequence[int | slice]
"""For each axis of a blob, the tensor's axis as a negative index, or a slice of merged axes."""

MATRIX_VIEW: View = (slice(-1), -1)
"""The last axis as columns, and all others merged as rows."""

PRODUCT_SIGN = "*"

_SEQUENCE_RANK = 3
_MERGED_OUTER_VIEW: View = (slice(-3), -3, -2, -1)


def compute_view_shape(shape: Shape, view: View) -> Shape:
    """The shape of the blob. An axis that the tensor lacks has size 1, as in broadcasting."""
    sizes = []
    for item in view:
        if isinstance(item, slice):
            sizes.append(multiply_dims(shape[item]))
        elif item >= -len(shape):
            sizes.append(shape[item])
        else:
            sizes.append(1)
    return tuple(sizes) or (1,)


def multiply_dims(dims: Sequence[SymbolicDim]) -> SymbolicDim:
    """The product of `dims`, as a symbol such as "h*w" if one of them is dynamic."""
    factors = [size for size in dims if size != 1]
    if is_static(factors):
        return math.prod(map(int, factors))
    # The factors are sorted, so that equal products have the same symbol.
    return PRODUCT_SIGN.join(sorted(PRODUCT_SIGN.join(map(str, factors)).split(PRODUCT_SIGN)))


def list_non_unit_axes(shape: Shape) -> list[int]:
    """The axes whose size is not 1, as negative indices."""
    return [axis for axis in range(-len(shape), 0) if shape[axis] != 1]


def get_input_view(shape: Shape) -> View:
    """The view of a graph input. The shape of an array must determine that of its blob."""
    if len(shape) <= MAX_RANK or is_static(shape):
        return get_output_view(shape)
    # Removing an inner axis of size 1 would be ambiguous where a dynamic size is 1 too.
    is_unambiguous = is_static(shape[:-3]) or set(shape[:-MAX_RANK]) == {1}
    require(is_unambiguous, f"a blob has at most {MAX_RANK} axes")
    return _MERGED_OUTER_VIEW


def get_output_view(shape: Shape) -> View:
    """The view of a graph output. With too many axes, the outer ones are merged."""
    if len(list_non_unit_axes(shape)) > MAX_RANK:
        return _MERGED_OUTER_VIEW
    return get_default_axes(shape)


def merge_axes_around(axis: int, rank: int) -> View:
    """The view [all outer axes, `axis`, all inner axes]. `axis` counts from the front."""
    return [slice(axis), axis - rank, slice(axis + 1, None)]


def get_default_axes(shape: Shape) -> list[int]:
    """All axes but the batch, which is the first, or the second of a time-major sequence."""
    axes = list(range(-len(shape), 0))
    if len(shape) > 1 and shape[0] == 1:
        del axes[0]
    elif len(shape) == _SEQUENCE_RANK and shape[1] == 1:
        del axes[1]
    return limit_rank(axes, shape)


def limit_rank(axes: list[int], shape: Shape, required_axes: Collection[int] = ()) -> list[int]:
    """`axes` without as many outer axes of size 1 as exceed a blob's maximum rank."""
    excess_count = max(len(axes) - MAX_RANK, 0)
    removable_axes = [axis for axis in axes if axis not in required_axes and shape[axis] == 1]
    removed_axes = removable_axes[:excess_count]
    remaining_axes = [axis for axis in axes if axis not in removed_axes]
    require_blob_rank(remaining_axes)
    return remaining_axes


def match_blob_axes(blob_shape: Shape, shape: Shape) -> list[int] | None:
    """The axes of `shape` that give `blob_shape`, if all its other axes have size 1."""
    unmatched_sizes = list(blob_shape)
    axes: list[int] = []
    for axis in reversed(range(-len(shape), 0)):
        if unmatched_sizes and unmatched_sizes[-1] == shape[axis]:
            unmatched_sizes.pop()
            axes.insert(0, axis)
        elif shape[axis] != 1:
            return None
    return None if unmatched_sizes else axes


def require_blob_rank(view: View) -> None:
    require(len(view) <= MAX_RANK, f"a blob has at most {MAX_RANK} axes")


def require_single_sample(batch_size: SymbolicDim) -> None:
    if isinstance(batch_size, str):
        raise MatchFailure(
            "it runs one sample at a time, and this dynamic axis is not a batch of independent "
            "samples"
        )
    require(batch_size == 1, "it runs one sample at a time, so the batch must be 1 or dynamic")
