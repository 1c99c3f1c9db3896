"""Adapt feeds to an ncnn model, whose blobs have no batch axis and no int64."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.errors import FailureCause, GraphlabError, RunError
from graphlab.formats.ncnn.input_shapes import IMAGE_RANK, get_required_shape, get_shape_hint
from graphlab.formats.ncnn.shapes.blob_shape import (
    MAX_RANK,
    BlobShape,
    ShapeMismatchError,
    format_shape,
    is_known_unequal,
)
from graphlab.formats.ncnn.shapes.inference import propagate_shapes
from graphlab.model import Model

_MAX_SHAPE_COMBINATIONS = 64
"""Their number is exponential in the number of inputs, and each costs a pass over the graph."""
_MAX_LISTED_INPUTS = 4


def adapt_feeds(model: Model, feeds: dict[str, Any]) -> dict[str, Any]:
    """`feeds` in the first shapes that every layer accepts, with or without a batch axis of size 1.

    Raises GraphlabError if there are no such shapes.
    """
    feed_shapes: dict[ir.Value, BlobShape] = {}
    for value in model.graph.inputs:
        data = feeds.get(str(value.name))
        if data is not None and hasattr(data, "reshape"):
            feed_shapes[value] = tuple(data.shape)
    names = [str(value.name) for value in feed_shapes]
    candidates = [_list_candidate_shapes(model, *item) for item in feed_shapes.items()]

    mismatch_messages = []
    for shapes in itertools.islice(itertools.product(*candidates), _MAX_SHAPE_COMBINATIONS):
        try:
            list(propagate_shapes(model.graph, dict(zip(names, shapes, strict=True))))
        except ShapeMismatchError as error:
            mismatch_messages.append(str(error))
            continue
        adapted_feeds = dict(feeds)
        for value, name, shape in zip(feed_shapes, names, shapes, strict=True):
            adapted_feeds[name] = _convert_integers(feeds[name].reshape(shape), value)
        return adapted_feeds

    cause = mismatch_messages[0] if mismatch_messages else "it has too many axes"
    raise _make_mismatch_error(model, feed_shapes, cause)


def _list_candidate_shapes(model: Model, value: ir.Value, shape: BlobShape) -> list[BlobShape]:
    """The blob shapes that a feed of `shape` may stand for, the most likely first."""
    required_shape = get_required_shape(value)
    if required_shape is None:
        return _list_unbatched_shapes(shape, get_shape_hint(value))
    candidates = list(_iterate_squeezed_shapes(shape or (1,), len(required_shape)))
    if len(shape) > len(required_shape) == MAX_RANK and not math.isnan(required_shape[0]):
        merged_count = len(shape) - MAX_RANK + 1
        candidates.insert(0, (math.prod(shape[:merged_count]), *shape[merged_count:]))
    for candidate in candidates:
        if not any(map(is_known_unequal, candidate, required_shape, strict=True)):
            return [candidate]
    raise GraphlabError(
        f"{model.name} does not take input {value.name!r} of shape {list(shape)}: it was converted "
        f"for {format_shape(required_shape)}. {_suggest_fix(shape, required_shape)} "
        "For other sizes, convert the original for those."
    )


def _iterate_squeezed_shapes(shape: BlobShape, rank: int) -> Iterator[BlobShape]:
    """Each shape of `rank` that results from removing axes of size 1, the outermost first."""
    if len(shape) < rank:
        return
    unit_axes = [axis for axis, size in enumerate(shape) if size == 1]
    for removed_axes in itertools.combinations(unit_axes, len(shape) - rank):
        yield tuple(size for axis, size in enumerate(shape) if axis not in removed_axes)


def _list_unbatched_shapes(shape: BlobShape, hint: BlobShape | None) -> list[BlobShape]:
    """The batch axis may be the first, be absent, or be the second, as in a time-major sequence."""
    candidates = []
    if len(shape) > 1 and shape[0] == 1:
        candidates.append(shape[1:])
    candidates.append(shape or (1,))
    if len(shape) > 1 and shape[0] != 1 and shape[1] == 1:
        candidates.append(shape[:1] + shape[2:])

    if hint:
        same_rank_candidates = [item for item in candidates if len(item) == len(hint)]
        if same_rank_candidates:
            return same_rank_candidates
    return [item for item in candidates if len(item) <= MAX_RANK]


def _convert_integers(data: Any, value: ir.Value) -> Any:
    """Indices become int32, and a mask becomes float32. `data` may be any framework's tensor."""
    if value.dtype == ir.DataType.FLOAT and re.search("bool|int32|int64", str(data.dtype)):
        return np.asarray(data).astype(np.float32)
    if value.dtype != ir.DataType.INT32 or "int64" not in str(data.dtype):
        return data
    limits = np.iinfo(np.int32)
    return np.asarray(data).clip(limits.min, limits.max).astype(np.int32)


def _make_mismatch_error(
    model: Model, feed_shapes: Mapping[ir.Value, BlobShape], cause: str
) -> GraphlabError:
    descriptions = []
    suggestions = []
    for value, shape in feed_shapes.items():
        descriptions.append(f"{str(value.name)!r} of shape {list(shape)}")
        if hint := get_shape_hint(value):
            suggestions.append(_suggest_fix(shape, hint))
    suggestions.append("Give inputs of the sizes that the model was converted for.")
    inputs_text = "; ".join(descriptions[:_MAX_LISTED_INPUTS])
    message = f"{model.name} does not take input {inputs_text}: {cause}. {suggestions[0]}"
    return RunError(message, FailureCause.INPUTS)


def _suggest_fix(shape: BlobShape, hint: BlobShape) -> str:
    is_image = len(hint) == IMAGE_RANK and len(shape) in (IMAGE_RANK, IMAGE_RANK + 1)
    if is_image and shape[-1] == hint[0] and shape[-IMAGE_RANK] != hint[0]:
        return "Its layout has the channels last: use np.moveaxis(x, -1, -3)."
    if len(shape) == len(hint) + 1 and shape[0] > 1 and not math.isnan(hint[0]):
        return "ncnn has no batch axis: pass one sample at a time."
    return f"The model expects {format_shape(hint)}, with or without a batch axis of size 1."
