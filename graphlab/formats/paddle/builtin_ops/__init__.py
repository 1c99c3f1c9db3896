"""Paddle's ops as PyTorch functions, each with the op's name, inputs and attributes.

Importing this package registers them.
"""

from graphlab.formats.paddle.builtin_ops import (
    boxes,
    elementwise,
    indexing,
    interpolation,
    layers,
    recurrent,
    reductions,
    suppression,
    tensor_arrays,
    tensor_ops,
    windows,
)

__all__ = [
    "boxes",
    "elementwise",
    "indexing",
    "interpolation",
    "layers",
    "recurrent",
    "reductions",
    "suppression",
    "tensor_arrays",
    "tensor_ops",
    "windows",
]
