"""Fit a prepared array to the dtype, the layout and the static sizes that an input declares."""

import numpy as np

from graphlab.execution.default_preprocessing import AUDIO_NAME, is_channels_last
from graphlab.execution.input_specs import InputSignature, InputSpec
from graphlab.model.preprocessing import IMAGE_NAME, TOKEN_IDS_NAME
from graphlab.model.types import is_float

_SEQUENCE_UNITS = {TOKEN_IDS_NAME: "tokens", "decoder_input_ids": "tokens", AUDIO_NAME: "samples"}
"""The arrays whose last axis is a sequence, with what it counts."""
_COMPANION_NAMES = ("attention_mask", "token_type_ids")
"""They are resized like the sequence that they accompany."""
_IMAGE_RANK = 4
_WAVEFORM_RANK_WITH_CHANNEL = 3


def can_take_array(spec: InputSpec, array_name: str) -> bool:
    """Whether the dtype and the rank of `spec` suit a preprocessor's array `array_name`."""
    rank = None if spec.shape is None else len(spec.shape)
    if array_name == TOKEN_IDS_NAME:
        return rank in (None, 1, 2) and (spec.dtype is None or spec.dtype.kind in "iu")
    if array_name == IMAGE_NAME:
        return rank in (None, _IMAGE_RANK - 1, _IMAGE_RANK)
    if spec.dtype is not None and not is_float(spec.dtype):
        return False
    if array_name == AUDIO_NAME and rank == _WAVEFORM_RANK_WITH_CHANNEL:
        return spec.get_static_size(1) in (None, 1)
    return rank in (None, 1, 2, 3)


def fit_array(
    array_name: str, array: np.ndarray, spec: InputSpec, signature: InputSignature
) -> tuple[np.ndarray, str | None]:
    """`array` for the input `spec`, and a note if its length changed.

    An array that cannot fit is returned too: binding reports its shape or dtype.
    """
    array = _cast_array(array, spec, signature)
    if not spec.shape:
        return array, None
    if array_name == IMAGE_NAME and array.ndim == _IMAGE_RANK:
        if len(spec.shape) >= _IMAGE_RANK - 1 and is_channels_last(spec):
            array = np.moveaxis(array, 1, -1)
    elif array_name == AUDIO_NAME and len(spec.shape) == _WAVEFORM_RANK_WITH_CHANNEL:
        array = array[:, None]
    array = _fit_batch(array, spec)
    length = spec.get_static_size(-1)
    is_sequence = array_name in _SEQUENCE_UNITS or array_name in _COMPANION_NAMES
    if not is_sequence or length is None or length == array.shape[-1]:
        return array, None
    note = None
    if unit := _SEQUENCE_UNITS.get(array_name):
        action = "truncated" if length < array.shape[-1] else "padded with zeros"
        note = (
            f"Input {spec.name!r} is fixed at {length} {unit}, so {array.shape[-1]} were {action}."
        )
    padding = [(0, 0)] * (array.ndim - 1) + [(0, max(length - array.shape[-1], 0))]
    return np.pad(array[..., :length], padding), note


def _cast_array(array: np.ndarray, spec: InputSpec, signature: InputSignature) -> np.ndarray:
    if not is_float(array.dtype):
        return array.astype(spec.dtype or array.dtype, copy=False)
    dtype = spec.dtype or signature.float_dtype or np.dtype(np.float32)
    return array.astype(dtype, copy=False) if is_float(dtype) else array


def _fit_batch(array: np.ndarray, spec: InputSpec) -> np.ndarray:
    """Drop a batch of one if `spec` has no batch axis, or repeat it to a static batch size."""
    assert spec.shape is not None
    if array.shape[:1] != (1,):
        return array
    if array.ndim == len(spec.shape) + 1:
        return array[0]
    return np.repeat(array, spec.get_static_size(0) or 1, axis=0)
