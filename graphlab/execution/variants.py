"""Input variants. A batch of one, a mask of ones and a scalar of 1.0 each hide some faults."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from graphlab.execution.container_inputs import vary_containers
from graphlab.execution.decoder_variants import is_length_mask
from graphlab.execution.input_roles import SCALAR_NAME_PATTERN, InputRole, infer_roles
from graphlab.execution.input_uses import find_branch_thresholds, find_index_limit, find_thresholds
from graphlab.execution.inputs import Feeds
from graphlab.execution.resizing import Dimension, InputResizer
from graphlab.execution.size_variants import (
    LARGE_ELEMENT_COUNT,
    STRIDE,
    count_elements,
    propose_size_assignments,
    propose_sizes,
)
from graphlab.model import Model
from graphlab.model.types import Shape, is_float

MIN_SHRUNK_SIZE = 256
"""Below this, a detector's coarsest feature map is too small to expose a fault."""
_SHRINK_FACTOR = 4
# Each variant costs a run of both sides, so these bound the time of a diff.
MAX_VARIED_INPUTS = 8
MAX_BRANCH_THRESHOLDS = 3

POSITION_OFFSET = 3
LARGE_FACTOR = 8
"""Takes normalized data past the bounds of the usual clipping activations, such as ReLU6."""
SMALL_FACTOR = 1e-3
"""Brings a variance near the usual epsilon of a normalization."""
MAX_NORMALIZED_PEAK = 16
"""Data with larger values, such as raw pixels, is not scaled up further."""
ADDITIVE_MASK_FILL = -10_000
"""As in BERT. It is finite in float16."""
_MAX_SCALAR_CAST_ERROR = 0.01
"""A proposed scalar that its input's type changes by more than this is not tried."""


class ValueRange(IntEnum):
    """How far the values of float data may move from those of the example."""

    CALIBRATED = 0
    """Not at all: the ranges of a quantized model were calibrated on such data."""
    SAME_MAGNITUDE = 1
    ANY = 2


class InputVariant(NamedTuple):
    name: str
    feeds: Feeds
    sizes: Mapping[Dimension, int] = {}


type TryAlternatives = Callable[[Iterable[InputVariant]], InputVariant | None]
"""Tests the first alternative that the reference accepts, and returns it if the outputs agree."""


@dataclass
class InputVariantGenerator:
    feeds: Feeds
    models: list[Model]
    """The first has the inputs that `feeds` names. The others may hold further thresholds."""
    declared_shapes: Mapping[str, Shape]
    value_range: ValueRange

    def __post_init__(self) -> None:
        self._roles = infer_roles(self.models[0], self.feeds)
        thresholds = []
        for model in self.models:
            thresholds += find_branch_thresholds(model)
        self._branch_thresholds = list(dict.fromkeys(thresholds))[:MAX_BRANCH_THRESHOLDS]

    def try_variants(self, try_alternatives: TryAlternatives) -> None:
        feeds = self._try_large_sizes(try_alternatives)
        batched_feeds = self._try_sizes(feeds, try_alternatives)
        # Rows with different padding expose more faults than one padded row.
        for variant in (*self._pad_masks(batched_feeds), *self._shorten_lengths(batched_feeds)):
            try_alternatives([variant])
        for vary_inputs in (self._vary_scalars, self._vary_integers, self._vary_data):
            for variant in vary_inputs(feeds):
                if not _are_feeds_equal(variant.feeds, feeds):
                    try_alternatives([variant])
        if self.value_range >= ValueRange.SAME_MAGNITUDE:
            for name, container_feeds in vary_containers(feeds):
                try_alternatives([InputVariant(name, container_feeds)])

    def find_length_masks(self) -> list[str]:
        """The masks that are not padded, since a model reads only their sums."""
        names = self._select_inputs(InputRole.MASK)
        return [name for name in names if any(is_length_mask(model, name) for model in self.models)]

    def _select_inputs(self, *roles: InputRole) -> list[str]:
        """The names of the non-empty inputs that have one of `roles`."""
        names = [name for name, role in self._roles.items() if role in roles]
        return [name for name in names if self.feeds[name].size]

    def _try_large_sizes(self, try_alternatives: TryAlternatives) -> Feeds:
        """Returns the feeds from which all other variants start, shrunk if they are large."""
        resizer = InputResizer(self.feeds, self.declared_shapes, self._roles)
        large_dims = [dim for dim in resizer.dimensions if dim.size > MIN_SHRUNK_SIZE]
        if count_elements(self.feeds) <= LARGE_ELEMENT_COUNT or not large_dims:
            return self.feeds
        grown_sizes = {dim: dim.size + STRIDE for dim in large_dims}
        try_alternatives([_make_sized_variant(resizer, grown_sizes)])
        shrunk_sizes = {dim: _shrink_size(dim.size) for dim in large_dims}
        shrunk_variant = try_alternatives([_make_sized_variant(resizer, shrunk_sizes)])
        return shrunk_variant.feeds if shrunk_variant else self.feeds

    def _try_sizes(self, feeds: Feeds, try_alternatives: TryAlternatives) -> Feeds:
        """Returns feeds with a batch of several rows if both sides accept one, or else `feeds`."""
        resizer = InputResizer(feeds, self.declared_shapes, self._roles)
        batched_feeds = feeds
        for dimension in resizer.dimensions:
            is_unit_batch = dimension.is_batch and dimension.size == 1
            for sizes in propose_sizes(dimension, feeds, self._branch_thresholds):
                assignments = propose_size_assignments(resizer, dimension, sizes)
                variant = try_alternatives(
                    _make_sized_variant(resizer, assignment) for assignment in assignments
                )
                if variant and is_unit_batch and batched_feeds is feeds:
                    batched_feeds = variant.feeds
        return batched_feeds

    def _pad_masks(self, feeds: Feeds) -> Iterator[InputVariant]:
        for name in self._select_inputs(InputRole.MASK)[:MAX_VARIED_INPUTS]:
            if name in self.find_length_masks():
                continue
            mask = feeds[name]
            if mask.ndim and mask.shape[-1] > 1:
                for side in ("right", "left"):
                    padded_mask = _pad_mask(mask, is_left=side == "left")
                    yield InputVariant(f"{side} padding in {name!r}", feeds | {name: padded_mask})
            elif mask.size:
                inverted_mask = np.asarray(mask == 0, mask.dtype)
                yield InputVariant(f"{name!r} inverted", feeds | {name: inverted_mask})

    def _shorten_lengths(self, feeds: Feeds) -> Iterator[InputVariant]:
        for name in self._select_inputs(InputRole.LENGTHS)[:MAX_VARIED_INPUTS]:
            lengths = feeds[name]
            # A packed batch needs one row of the full length.
            fractions = np.linspace(1, 0.5, lengths.size) if lengths.size > 1 else np.array(0.6)
            shorter_lengths = np.ceil(lengths * fractions.reshape(lengths.shape))
            shorter_lengths = np.asarray(shorter_lengths, lengths.dtype)
            yield InputVariant(f"shorter {name!r}", feeds | {name: shorter_lengths})

    def _vary_scalars(self, feeds: Feeds) -> Iterator[InputVariant]:
        names = self._select_inputs(InputRole.SCALAR)[:MAX_VARIED_INPUTS]
        flag_names = [name for name in names if feeds[name].dtype.kind == "b"]
        if len(flag_names) > 1:
            yield _map_inputs("all flags inverted", feeds, flag_names, np.invert)
        for name in names:
            proposals = _propose_scalars(name, feeds[name], self._find_scalar_thresholds(name))
            for scalar in _cast_distinct_scalars(proposals, feeds[name]):
                text = np.array2string(scalar.squeeze(), precision=3, separator=", ")
                yield InputVariant(f"{name}={text}", feeds | {name: scalar})

    def _find_scalar_thresholds(self, name: str) -> list[float]:
        thresholds = []
        for model in self.models:
            for value in model.graph.inputs:
                if value.name == name:
                    thresholds += find_thresholds(model.dialect, value)
        return thresholds

    def _vary_integers(self, feeds: Feeds) -> Iterator[InputVariant]:
        names = self._select_inputs(InputRole.TOKENS, InputRole.INTEGERS)
        yield InputVariant("indices across the whole table", feeds | self._spread_tokens(feeds))
        yield _map_inputs("duplicate indices", feeds, names, _duplicate_elements)
        yield _map_inputs("duplicate rows of indices", feeds, names, _duplicate_rows)
        yield _map_inputs(
            f"positions from {POSITION_OFFSET} on",
            feeds,
            # cache_position must agree with the length of the cache.
            [name for name in self._select_inputs(InputRole.POSITIONS) if name != "cache_position"],
            lambda positions: positions + POSITION_OFFSET,
        )
        yield _map_inputs("zeros among the integers", feeds, names, _zero_last_half)
        # One input at a time: two negative operands hide the rounding direction of a division.
        for name in self._select_inputs(InputRole.INTEGERS)[:MAX_VARIED_INPUTS]:
            if feeds[name].dtype.kind == "i":
                yield _map_inputs(f"negative {name!r}", feeds, [name], _make_negative)

    def _spread_tokens(self, feeds: Feeds) -> Feeds:
        """The last rows of a table are those that a larger vocabulary adds."""
        model = self.models[0]
        spread_feeds = {}
        for value in model.graph.inputs:
            name = str(value.name)
            if self._roles.get(name) is not InputRole.TOKENS:
                continue
            if row_count := find_index_limit(model.dialect, value, {}):
                tokens = feeds[name]
                last_row = min(row_count - 1, np.iinfo(tokens.dtype).max)
                indices = np.linspace(last_row, 0, tokens.size).round()
                spread_feeds[name] = indices.astype(tokens.dtype).reshape(tokens.shape)
        return spread_feeds

    def _vary_data(self, feeds: Feeds) -> Iterator[InputVariant]:
        names = self._select_inputs(InputRole.DATA)
        if self.value_range >= ValueRange.SAME_MAGNITUDE:
            yield _map_inputs("all-zero inputs", feeds, names, np.zeros_like)
            yield _map_inputs("all-negative inputs", feeds, names, _make_negative)
            yield _map_inputs("all-positive inputs", feeds, names, np.abs)
            rng = np.random.default_rng(1)
            random_variant = _map_inputs(
                "other random inputs", feeds, names, lambda array: _sample_like(array, rng)
            )
            yield random_variant
        if self.value_range >= ValueRange.ANY:
            if any(np.all(feeds[name] == feeds[name].flat[0]) for name in names):
                feeds = random_variant.feeds  # scaling a constant input shows little
            yield from self._vary_magnitudes(feeds, names)
        if len(names) > 1:
            yield from self._pad_unnamed_masks(feeds, names)

    def _vary_magnitudes(self, feeds: Feeds, names: list[str]) -> Iterator[InputVariant]:
        yield _map_inputs("small inputs", feeds, names, lambda array: array * SMALL_FACTOR)
        if all(np.abs(feeds[name]).max() <= MAX_NORMALIZED_PEAK for name in names):
            yield _map_inputs("large inputs", feeds, names, lambda array: array * LARGE_FACTOR)
        for threshold in self._branch_thresholds:
            shifted_feeds = {name: np.abs(feeds[name]) + threshold for name in names}
            yield _replace_inputs(f"inputs beyond {threshold:g}", feeds, shifted_feeds)

    def _pad_unnamed_masks(self, feeds: Feeds, names: list[str]) -> Iterator[InputVariant]:
        """A float input of ones may be a mask whose name does not say so."""
        for name in names[:MAX_VARIED_INPUTS]:
            if np.all(self.feeds[name] == 1) and feeds[name].ndim:
                padded_mask = _pad_mask(np.ones_like(feeds[name]), is_left=False)
                yield InputVariant(f"right padding in {name!r}", feeds | {name: padded_mask})


def _map_inputs(
    variant_name: str, feeds: Feeds, names: list[str], function: Callable[..., np.ndarray]
) -> InputVariant:
    """The variant in which `function` is applied to each of the inputs `names`."""
    return _replace_inputs(variant_name, feeds, {name: function(feeds[name]) for name in names})


def _replace_inputs(variant_name: str, feeds: Feeds, replacements: Feeds) -> InputVariant:
    """Each replacement is cast to the type of the input that it replaces."""
    arrays = {name: np.asarray(data, feeds[name].dtype) for name, data in replacements.items()}
    return InputVariant(variant_name, feeds | arrays)


def _make_sized_variant(resizer: InputResizer, sizes: Mapping[Dimension, int]) -> InputVariant:
    name = ", ".join(f"{dimension.name}={size}" for dimension, size in sizes.items())
    return InputVariant(name, resizer.resize_inputs(sizes), sizes)


def _shrink_size(size: int) -> int:
    stride_count = size // (_SHRINK_FACTOR * STRIDE)
    return max(stride_count * STRIDE, MIN_SHRUNK_SIZE)


def _are_feeds_equal(feeds: Feeds, other_feeds: Feeds) -> bool:
    for name, data in feeds.items():
        if data is not other_feeds[name] and not np.array_equal(data, other_feeds[name]):
            return False
    return True


def _pad_mask(mask: np.ndarray, is_left: bool) -> np.ndarray:
    """Mask a quarter of each even row and half of each odd row, and at least one position."""
    fill: float = not mask.flat[0]
    is_additive = is_float(mask.dtype) and mask.max() <= 0
    if is_additive:
        fill = mask.min() if mask.min() < 0 else ADDITIVE_MASK_FILL
    length = mask.shape[-1]
    padded_mask = mask.copy()
    for index, row in enumerate(np.atleast_2d(padded_mask)):
        count = max(1, length // 2 if index % 2 else length // 4)
        if is_left:
            row[..., :count] = fill
        else:
            row[..., length - count :] = fill
    return padded_mask


def _propose_scalars(
    name: str, scalar: np.ndarray, thresholds: list[float]
) -> Iterator[np.ndarray | float]:
    if scalar.dtype.kind == "b":
        yield ~scalar
        return
    value = scalar.real.astype(np.float64)
    if is_float(scalar.dtype):  # one smaller and one larger value, and neither a power of two
        yield np.where(value == 0, 0.5, 0.6 * value)
        yield np.where(value == 0, 1.5, 1.7 * value)
    else:
        yield from (value + 1, value + 2, value - 1)
    # A speed or a scale of zero may request an output of unbounded length.
    if not SCALAR_NAME_PATTERN.search(name.lower()):
        yield from (0, -value)
    for threshold in thresholds:
        yield from (threshold, threshold + 1, threshold - 1)


def _cast_distinct_scalars(
    proposals: Iterable[np.ndarray | float], original: np.ndarray
) -> Iterator[np.ndarray]:
    """The `proposals` that the type of `original` can hold, without repeats or `original`."""
    used_scalars = [original]
    for proposal in proposals:
        with np.errstate(all="ignore"):
            scalar = np.broadcast_to(proposal, original.shape).astype(original.dtype)
        if not np.allclose(scalar, proposal, rtol=_MAX_SCALAR_CAST_ERROR):
            continue
        if not any(np.array_equal(scalar, used_scalar) for used_scalar in used_scalars):
            used_scalars.append(scalar)
            yield scalar


def _make_negative(array: np.ndarray) -> np.ndarray:
    return -np.abs(array)


def _duplicate_elements(array: np.ndarray, axis: int = -1) -> np.ndarray:
    """The second half along a negative `axis` repeats the first."""
    if array.ndim < -axis:
        return array
    length = array.shape[axis]
    return array.take(np.arange(length) % max(length // 2, 1), axis)


def _duplicate_rows(array: np.ndarray) -> np.ndarray:
    return _duplicate_elements(array, axis=-2)


def _zero_last_half(array: np.ndarray) -> np.ndarray:
    """Zero is also the usual padding token."""
    result = np.atleast_1d(array).copy()
    result[..., result.shape[-1] // 2 :] = 0
    return result.reshape(array.shape)


def _sample_like(array: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Normally distributed values with the root mean square of `array`."""
    magnitudes = np.abs(array[np.isfinite(array)]).astype(np.float64)
    rms = np.sqrt(np.mean(np.square(magnitudes))) if magnitudes.any() else 1
    return rms * rng.standard_normal(array.shape)
