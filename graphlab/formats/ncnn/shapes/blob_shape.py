"""Blob shapes, and the arithmetic on them that the shape rules share.

An unknown size is NaN. It propagates through arithmetic, and every ordering comparison with it is
false. So each check tests for the failure, as in `if size < 1: raise`, and an unknown size passes.
"""

import itertools
import math
from collections.abc import Callable, Sequence

Size = float
"""An integer, or `UNKNOWN_SIZE`."""
BlobShape = tuple[Size, ...]
ShapeRule = Callable[..., BlobShape | list[BlobShape] | None]
"""Maps a layer's parameters and input shapes to its output shapes, or to None if it cannot."""

UNKNOWN_SIZE = math.nan
MAX_RANK = 4
AXIS_NAMES_BY_RANK = ["", "w", "hw", "chw", "cdhw"]
"""ncnn's names for the axes of a blob, outermost first."""


class ShapeMismatchError(ValueError):
    """A layer cannot take blobs of these shapes."""


def format_shape(shape: Sequence[Size]) -> str:
    sizes = ["?" if math.isnan(size) else str(int(size)) for size in shape]
    return f"[{', '.join(sizes)}]"


def to_blob_shape(dims: Sequence[object]) -> BlobShape:
    """`dims` with `UNKNOWN_SIZE` for each dynamic dimension."""
    return tuple(size if isinstance(size, int) else UNKNOWN_SIZE for size in dims)


def get_sizes_by_axis_name[T](shape: Sequence[T]) -> dict[str, T]:
    """For example {"h": 6, "w": 8} for the shape [6, 8]."""
    return dict(zip(AXIS_NAMES_BY_RANK[len(shape)], shape, strict=True))


def list_axis_orders(rank: int) -> list[tuple[int, ...]]:
    """The permutations of `rank` axes in lexicographic order. Permute's `order_type` indexes it."""
    return list(itertools.permutations(range(rank)))


def is_known_unequal(left: Size, right: Size) -> bool:
    """Like `left != right`, but false if either size is unknown."""
    return left < right or left > right


def check_size(actual: Size, expected: Size, unit: str) -> None:
    """Raise ShapeMismatchError if the sizes differ. `unit` names what they count."""
    if is_known_unequal(actual, expected):
        raise ShapeMismatchError(f"it takes {expected} {unit}, but gets {int(actual)}")


def check_equal_shapes(first_shape: BlobShape, *other_shapes: BlobShape) -> None:
    for shape in other_shapes:
        for expected, actual in zip(first_shape, shape, strict=True):
            check_size(actual, expected, "elements along an axis, as its first input has")


def replace_size(shape: BlobShape, axis: int, size: Size) -> BlobShape:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def broadcast_shapes(*shapes: BlobShape) -> BlobShape:
    """The common shape of blobs that have the same rank."""
    output_sizes = []
    for sizes in zip(*shapes, strict=True):
        known_sizes = {size for size in sizes if size != 1 and not math.isnan(size)}
        if len(known_sizes) > 1:
            shapes_text = " and ".join(map(format_shape, shapes))
            raise ShapeMismatchError(f"the shapes {shapes_text} do not match")
        if known_sizes:
            output_sizes.append(known_sizes.pop())
        elif any(map(math.isnan, sizes)):
            output_sizes.append(UNKNOWN_SIZE)
        else:
            output_sizes.append(1)
    return tuple(output_sizes)
