"""A hand-written ncnn model of three layers, and its output computed without ncnn."""

import numpy as np
import torch

from tests.support.builders import make_random_array

PARAM_TEXT = """7767517
4 4
Input data 0 1 data 0=8 1=6 2=3
Convolution conv 1 1 data a 0=5 1=3 4=1 5=1 6=135 9=3 -23310=2,0.0,6.0
Pooling pool 1 1 a b 0=1 4=1
InnerProduct fc 1 1 b y 0=2 1=0 2=10
"""
KERNEL = make_random_array(5, 3, 3, 3)
BIAS = make_random_array(5)
MATRIX = make_random_array(2, 5)
IMAGE = make_random_array(3, 6, 8)

_FLOAT32_TAG = bytes(4)
_FLOAT32_KERNEL_BUFFER = _FLOAT32_TAG + KERNEL.tobytes()


def write_small_model(directory, param_text=PARAM_TEXT, kernel_buffer=_FLOAT32_KERNEL_BUFFER):
    """Write m.param and m.bin, and return the path of m.param."""
    padding = bytes(-len(kernel_buffer) % 4)
    weights = kernel_buffer + padding + BIAS.tobytes() + _FLOAT32_TAG + MATRIX.tobytes()
    (directory / "m.param").write_bytes(param_text.encode())
    (directory / "m.bin").write_bytes(weights)
    return directory / "m.param"


def assert_small_model_output(actual, kernel=KERNEL, image=IMAGE):
    feature_maps = torch.conv2d(
        torch.tensor(image), torch.tensor(np.float32(kernel)), torch.tensor(BIAS), padding=1
    )
    expected = MATRIX @ feature_maps.clamp(0, 6).mean((1, 2)).numpy()
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
