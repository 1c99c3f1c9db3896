"""Recognize text, images and WAV files among a call's inputs, and decode the files."""

import enum
import os
import struct
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphlab.errors import GraphlabError
from graphlab.model.preprocessing import Audio, RawInputs
from graphlab.system.paths import expand_path

if TYPE_CHECKING:
    from PIL.Image import Image


class Modality(enum.Enum):
    TEXT = enum.auto()
    IMAGE = enum.auto()
    AUDIO = enum.auto()
    ARRAYS = enum.auto()
    """A NumPy file, which needs no preparation."""


_SUFFIXES_BY_MODALITY = {
    Modality.ARRAYS: ".npy .npz",
    Modality.TEXT: ".txt",
    Modality.IMAGE: ".jpg .jpeg .png .bmp .gif .tif .tiff .webp .avif .ppm .pgm",
    # Only WAV is decoded. The others are listed so that their names are not taken for text.
    Modality.AUDIO: ".wav .wave .mp3 .flac .ogg .opus .m4a",
}
_MODALITY_BY_SUFFIX = {
    suffix: modality
    for modality, suffixes in _SUFFIXES_BY_MODALITY.items()
    for suffix in suffixes.split()
}
_HEADER_BYTES = 12
_IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
"""Pillow's decoders of other formats, such as EPS, may start another program."""
_SIXTEEN_BIT_PEAK = 2**16 - 1
_SAMPLE_RATE_RANGE = range(1000, 768_001)
"""Any other rate comes from a corrupt header, and resampling from it could exhaust the memory."""


def detect_modality(item: object) -> Modality | None:
    """What `item` is, or None unless it is a str, a path, a PIL image or `Audio`.

    A str is a path if it names an existing input file, or is one word with such a file's suffix.
    """
    if isinstance(item, Audio):
        return Modality.AUDIO
    if _is_pil_image(item):
        return Modality.IMAGE
    if isinstance(item, os.PathLike):
        return _detect_file_modality(os.fspath(item)) or Modality.ARRAYS
    if not isinstance(item, str):
        return None
    return _detect_file_modality(item) or Modality.TEXT


def is_input_file(item: object) -> bool:
    """Whether `item` is read from disk, unlike literal text."""
    if isinstance(item, str):
        return _detect_file_modality(item) is not None
    return isinstance(item, os.PathLike)


def decode_raw_inputs(items: Iterable[Any]) -> RawInputs:
    """Read `items`, each of which is text, an image or audio by `detect_modality`."""
    raw = RawInputs()
    for item in items:
        modality = detect_modality(item)
        try:
            if modality is Modality.IMAGE:
                raw.images.append(_read_image(item))
            elif modality is Modality.AUDIO:
                raw.audios.append(item if isinstance(item, Audio) else _read_wav(expand_path(item)))
            else:
                raw.texts.append(_read_text(expand_path(item)) if is_input_file(item) else item)
        except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
            raise GraphlabError(
                f"Cannot read the input {item}: {error.strerror}. "
                f"Check the path; the working directory is {Path.cwd()}."
            ) from None
    return raw


def _is_pil_image(item: object) -> bool:
    module = sys.modules.get("PIL.Image")  # a caller that holds an image has imported it
    return module is not None and isinstance(item, module.Image)


def _detect_file_modality(name: str) -> Modality | None:
    modality = _MODALITY_BY_SUFFIX.get(os.path.splitext(name)[1].lower())
    if "\0" in name:
        return None
    if os.path.isfile(os.path.expanduser(name)):
        return modality or _detect_modality_by_header(expand_path(name))
    # A mistyped path must be an error, and a sentence may end in a file name.
    first_word, *other_words = name.split() or [""]
    is_path = not other_words or "/" in first_word or os.sep in first_word
    return modality if is_path else None


def _detect_modality_by_header(path: Path) -> Modality | None:
    try:
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
    except OSError:
        return None
    if header.startswith((b"\x93NUMPY", b"PK\x03\x04")):
        return Modality.ARRAYS
    if header.startswith((b"\xff\xd8\xff", b"\x89PNG")):
        return Modality.IMAGE
    return Modality.AUDIO if header.endswith(b"WAVE") else None


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise GraphlabError(f"{path.name} is not UTF-8 text. Save it as UTF-8.") from None


def _read_image(item: Any) -> Image:
    """An RGB image, rotated as its EXIF orientation says."""
    from PIL import Image, ImageOps

    if _is_pil_image(item):
        return _convert_to_rgb(ImageOps.exif_transpose(item))
    path = expand_path(item)
    with path.open("rb") as file:
        try:
            with Image.open(file, formats=_IMAGE_FORMATS) as image:
                return _convert_to_rgb(ImageOps.exif_transpose(image))
        except Image.UnidentifiedImageError:
            cause = f"it is none of {', '.join(_IMAGE_FORMATS)}"
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            cause = str(error).rstrip(".")
    raise GraphlabError(f"Cannot decode the image {path.name}: {cause}. Save it as PNG or JPEG.")


def _convert_to_rgb(image: Image) -> Image:
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips 16-bit values at 255
        from PIL.Image import fromarray

        pixels = np.asarray(image) * (255 / _SIXTEEN_BIT_PEAK)
        image = fromarray(pixels.round().astype(np.uint8))
    return image.convert("RGB")


def _read_wav(path: Path) -> Audio:
    """The mean of the file's channels."""
    from scipy.io import wavfile

    with path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", wavfile.WavFileWarning)  # about metadata chunks
        try:
            sample_rate, data = wavfile.read(file)
        # SciPy raises the last three for a header with missing chunks or fields of zero.
        except (ValueError, struct.error, TypeError, NameError, ZeroDivisionError) as error:
            raise GraphlabError(
                f"Cannot decode {path.name} as a WAV file: {str(error).rstrip('.')}. "
                "Convert it to PCM or float WAV, as with `ffmpeg -i INPUT output.wav`."
            ) from None
    if not data.size or sample_rate not in _SAMPLE_RATE_RANGE:
        raise GraphlabError(
            f"{path.name} has {len(data)} samples at {sample_rate} Hz. Pass another recording."
        )
    samples = data.astype(np.float32)
    if data.dtype.kind in "iu":
        peak = 2 ** (8 * data.dtype.itemsize - 1)
        offset = peak if data.dtype.kind == "u" else 0
        samples = (samples - offset) / peak
    return Audio(samples.mean(axis=1) if samples.ndim > 1 else samples, int(sample_rate))
