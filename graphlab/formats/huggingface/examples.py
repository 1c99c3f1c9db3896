"""Raw inputs on which a pretrained module is traced if the user gives none."""

from typing import TYPE_CHECKING

import numpy as np

from graphlab.model.preprocessing import Audio

if TYPE_CHECKING:
    from PIL.Image import Image

TEXT = "The quick brown fox jumps over the lazy dog."
_IMAGE_SIZE = 256
_GRID_SIZE = 8
_SAMPLE_RATE = 16000


def create_image() -> Image:
    """Smooth random colours."""
    from PIL.Image import fromarray

    grid = np.random.default_rng(0).integers(0, 256, (_GRID_SIZE, _GRID_SIZE, 3), np.uint8)
    return fromarray(grid).resize((_IMAGE_SIZE, _IMAGE_SIZE))


def create_audio() -> Audio:
    """One second of a tone that rises from 200 Hz."""
    seconds = np.arange(_SAMPLE_RATE) / _SAMPLE_RATE
    samples = 0.5 * np.sin(2 * np.pi * (200 + 900 * seconds) * seconds)
    return Audio(samples.astype(np.float32), _SAMPLE_RATE)
