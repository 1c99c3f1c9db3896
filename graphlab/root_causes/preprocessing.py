"""The steps between a raw input and a model's: channel order, range, mean, deviation and layout."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from graphlab.comparison.causes import CauseKind
from graphlab.model.types import is_float
from graphlab.root_causes.expressions import Expression
from graphlab.root_causes.primitives import apply_formula
from graphlab.root_causes.relations import TensorPair
from graphlab.root_causes.statements import format_value

_MAX_IMAGE_CHANNELS = 4
_PIXEL_RANGE = 255.0
_TOLERANCE = 1e-5
_SAMPLED_PIXEL_COUNT = 1024
_MIN_PIXEL_COUNT = 8
"""A mean and a standard deviation would fit almost any fewer."""
_NORMALIZATIONS = (
    ((0.0,), (_PIXEL_RANGE,)),
    ((0.5,), (0.5,)),
    ((127.5,), (127.5,)),
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    ((103.939, 116.779, 123.68), (1.0, 1.0, 1.0)),
)
"""Usual means and standard deviations: to 0..1, to -1..1, and ImageNet's, CLIP's and Caffe's."""


class Preprocessing(NamedTuple):
    """`(x - mean) / std`, after an optional reversal of the channels."""

    shape: tuple[int, ...]
    reverses_channels: bool
    mean: np.ndarray
    std: np.ndarray

    def apply(self, x: Expression) -> Expression:
        axis = find_channel_axis(self.shape)
        unit_axes = () if axis is None else (1,) * (len(self.shape) - 1 - axis)
        if self.reverses_channels and axis is not None:
            x = x.gather(np.arange(self.shape[axis])[::-1], axis)
        if self.mean.any():
            x = x - self.mean.reshape(-1, *unit_axes)
        return x if np.all(self.std == 1) else x / self.std.reshape(-1, *unit_axes)

    @property
    def kind(self) -> CauseKind:
        return CauseKind.LAYOUT if self.reverses_channels else CauseKind.LOGIC

    @property
    def description(self) -> str:
        """What is done to the input, as in "scaling it by 2". Empty if nothing is."""
        phrases = []
        if self.reverses_channels:
            phrases.append("reversing its channel order (RGB against BGR)")
        if self.mean.any():
            mean, std = format_value(self.mean), format_value(self.std)
            phrases.append(f"normalising it with mean {mean} and standard deviation {std}")
        elif np.allclose(self.std, _PIXEL_RANGE):
            phrases.append("scaling it from the range 0..255 to 0..1")
        elif np.allclose(self.std, 1 / _PIXEL_RANGE, rtol=1e-3):
            phrases.append("scaling it from the range 0..1 to 0..255")
        elif np.any(self.std != 1):
            phrases.append(f"scaling it by {format_value(1 / self.std)}")
        return " and ".join(phrases)


def find_channel_axis(shape: tuple[int, ...]) -> int | None:
    """Return the axis of an image's colours, which is before or after its two spatial axes."""
    for axis in (len(shape) - 3, len(shape) - 1):
        if len(shape) >= 3 and 1 < shape[axis] <= _MAX_IMAGE_CHANNELS:
            return axis
    return None


def generate_usual_preprocessings(shape: tuple[int, ...]) -> Iterator[Preprocessing]:
    """Yield each usual step and its inverse, first without a reversal of the channels."""
    axis = find_channel_axis(shape)
    for reverses_channels in (False,) if axis is None else (False, True):
        if axis is not None and not reverses_channels:
            yield Preprocessing(shape, True, np.zeros(1), np.ones(1))
        for means, stds in _NORMALIZATIONS:
            mean, std = np.array(means), np.array(stds)
            if mean.size == 1 or (axis is not None and mean.size == shape[axis]):
                yield Preprocessing(shape, reverses_channels, mean, std)
                yield Preprocessing(shape, reverses_channels, -mean / std + 0, 1 / std)


def find_preprocessing(x: np.ndarray, y: np.ndarray) -> Preprocessing | None:
    """Return the preprocessing that gives `y` from `x`, if there is one."""
    if x.shape != y.shape or not is_float(x.dtype) or x.ndim == 0:
        return None
    pair = TensorPair(x, y, _TOLERANCE)
    axis = find_channel_axis(x.shape)
    x_rows, y_rows = (_sample_channels(array, axis) for array in (x, y))
    if x_rows.shape[1] < _MIN_PIXEL_COUNT:
        return None
    for reverses_channels in (False,) if axis is None else (False, True):
        rows = x_rows[::-1] if reverses_channels else x_rows
        std = rows.std(axis=1) / y_rows.std(axis=1)
        mean = rows.mean(axis=1) - std * y_rows.mean(axis=1)
        mean = np.where(np.abs(mean) < _TOLERANCE * np.abs(rows).max(), 0, mean)
        step = Preprocessing(
            x.shape, reverses_channels, _simplify_numbers(mean), _simplify_numbers(std)
        )
        if step.description and pair.is_close(
            apply_formula(step.apply, pair.actual), pair.expected
        ):
            return step
    return None


def _sample_channels(array: np.ndarray, axis: int | None) -> np.ndarray:
    rows = array[np.newaxis] if axis is None else np.moveaxis(array, axis, 0)
    rows = rows.reshape(len(rows), -1)
    return rows[:, :: max(rows.shape[1] // _SAMPLED_PIXEL_COUNT, 1)].astype(float)


def _simplify_numbers(numbers: np.ndarray) -> np.ndarray:
    """Round to six digits, and keep one number if all are equal."""
    rounded = np.array([float(f"{number:.6g}") for number in numbers])
    return rounded[:1] if np.allclose(rounded, rounded[0], rtol=_TOLERANCE, atol=0) else rounded
