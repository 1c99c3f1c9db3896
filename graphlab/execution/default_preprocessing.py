"""Prepare text, images and audio for a model that ships no tokenizer or processor.

Each function returns the arrays that a `Preprocessor` would, with a note of what it assumed.
"""

from typing import TYPE_CHECKING

import numpy as np

from graphlab.execution.dimensions import DEFAULT_IMAGE_SIZE
from graphlab.execution.input_specs import InputSignature, InputSpec
from graphlab.execution.input_uses import find_index_limit
from graphlab.model.preprocessing import IMAGE_NAME, TOKEN_IDS_NAME, Audio, PreparedFeeds

if TYPE_CHECKING:
    from PIL.Image import Image

AUDIO_NAME = "input_values"
DEFAULT_SAMPLE_RATE = 16000
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

_CHANNEL_COUNTS = (1, 3)
_BYTE_VALUE_COUNT = 256
_SIZE_MULTIPLE = 8
"""A side that follows the aspect ratio is rounded to this, as strided models need."""


def encode_texts(texts: list[str], signature: InputSignature, spec: InputSpec) -> PreparedFeeds:
    """A token for each UTF-8 byte."""
    rows = [np.frombuffer(text.encode(errors="replace"), np.uint8) for text in texts]
    token_ids = _stack_padded(rows).astype(np.int64)
    mask = _stack_padded([np.ones(len(row), np.int64) for row in rows])
    note = "No tokenizer was found, so each UTF-8 byte of the text is assumed to be a token id"
    if model := signature.model:
        row_count = find_index_limit(model.dialect, model.get_value(spec.name), {})
        if row_count and row_count < _BYTE_VALUE_COUNT:
            token_ids %= row_count
            note += f", modulo {row_count}"
    feeds = PreparedFeeds({TOKEN_IDS_NAME: token_ids, "attention_mask": mask}, [f"{note}."])
    for row in rows:
        feeds.tokens.append([chr(byte) if byte < 128 else f"{byte:#x}" for byte in row.tolist()])
    return feeds


def encode_images(images: list[Image], signature: InputSignature, spec: InputSpec) -> PreparedFeeds:
    """Resize to the declared size, and normalize as for ImageNet."""
    from PIL.Image import Resampling

    channel_count, height, width = _find_image_sizes(spec)
    is_gray = (channel_count or signature.channel_count) == 1
    height, width = _complete_image_size(height, width, images[0])
    arrays = []
    for image in images:
        resized = image.convert("L" if is_gray else "RGB").resize(
            (width, height), Resampling.BILINEAR
        )
        arrays.append(np.atleast_3d(np.asarray(resized)))
    pixels = np.stack(arrays)
    if spec.dtype is not None and spec.dtype.kind in "iu":
        scaling = "with values of 0 to 255"
        if spec.dtype == np.int8:
            pixels = pixels.astype(np.int16) - 128
            scaling = "with values of -128 to 127"
    elif is_gray:
        pixels = (pixels / 255).astype(np.float32)
        scaling = "scaled to [0, 1]"
    else:
        pixels = ((pixels / 255 - IMAGENET_MEAN) / IMAGENET_STD).astype(np.float32)
        scaling = (
            f"scaled to [0, 1] and normalised with ImageNet's mean {IMAGENET_MEAN} "
            f"and standard deviation {IMAGENET_STD}"
        )
    note = (
        f"No image processor was found, so the model is assumed to take "
        f"{'greyscale' if is_gray else 'RGB'}, resized to {width}×{height} (bilinear), {scaling}."
    )
    return PreparedFeeds({IMAGE_NAME: pixels.transpose(0, 3, 1, 2)}, [note])


def encode_audios(audios: list[Audio], signature: InputSignature, spec: InputSpec) -> PreparedFeeds:
    """The waveform itself."""
    waveforms = [audio.resample(DEFAULT_SAMPLE_RATE) for audio in audios]
    note = (
        "No feature extractor was found, so the model is assumed to take a mono waveform "
        f"in [-1, 1] at {DEFAULT_SAMPLE_RATE} Hz."
    )
    return PreparedFeeds({AUDIO_NAME: _stack_padded(waveforms)}, [note])


def is_channels_last(spec: InputSpec) -> bool:
    """Whether the image input `spec`, of rank 3 or more, is declared as HWC."""
    has_last_channels = spec.get_static_size(-1) in _CHANNEL_COUNTS
    return has_last_channels and spec.get_static_size(-3) not in _CHANNEL_COUNTS


def _find_image_sizes(spec: InputSpec) -> tuple[int | None, ...]:
    """The declared channel count, height and width."""
    if spec.shape is None:
        return None, None, None
    axes = (-1, -3, -2) if is_channels_last(spec) else (-3, -2, -1)
    return tuple(spec.get_static_size(axis) for axis in axes)


def _complete_image_size(height: int | None, width: int | None, image: Image) -> tuple[int, int]:
    """One static side, as in a text recognizer, keeps the aspect ratio of `image`."""
    if height and width:
        return height, width
    if height:
        return height, _round_size(height * image.width / image.height)
    if width:
        return _round_size(width * image.height / image.width), width
    return DEFAULT_IMAGE_SIZE, DEFAULT_IMAGE_SIZE


def _round_size(size: float) -> int:
    return max(round(size / _SIZE_MULTIPLE), 1) * _SIZE_MULTIPLE


def _stack_padded(rows: list[np.ndarray]) -> np.ndarray:
    length = max(map(len, rows))
    return np.stack([np.pad(row, (0, length - len(row))) for row in rows])
