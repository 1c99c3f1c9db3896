"""Nearest-neighbor resizing that selects the same pixels as ONNX Runtime.

ONNX Runtime divides an index by the scale, and ncnn multiplies it by the inverse. Where the exact
result is an integer, as in 11 * 26 / 22, the two may round to different sides of it, and select
neighboring pixels.
"""

import numpy as np
import onnx_ir as ir

from graphlab.formats.ncnn.lowering.net import NetBuilder
from graphlab.formats.onnx.lowering.resize_probe import AxisTarget, run_resize
from graphlab.formats.onnx.shape_inference.value_info import SymbolicDim
from graphlab.rewriting.pass_types import MatchFailure

_DYNAMIC_PROBE_SIZE = 8192
"""A dynamic axis is tested at this size, whose indices include those of every smaller one."""
_ULP_OFFSETS = (0, -1, 1, -2, 2, -3, 3)
"""The adjustments of a scale to try, the smallest first."""


def is_exact_by_size(node: ir.Node, input_size: int, output_size: int, net: NetBuilder) -> bool:
    """Whether an Interp to `output_size` selects the pixels that `node` does."""
    expected = _compute_expected_indices(node, input_size, output_size, net)
    step = np.float32(input_size) / np.float32(output_size)
    return np.array_equal(_compute_ncnn_indices(input_size, output_size, step), expected)


def find_matching_scale(
    node: ir.Node, input_size: SymbolicDim, target: int | float, net: NetBuilder
) -> float:
    """A scale with which Interp selects the pixels that `node` does.

    `target` is an output size if it is an int, and a scale if it is a float.
    """
    ulp_offsets: tuple[int, ...] = _ULP_OFFSETS
    if not isinstance(input_size, int):
        input_size = _DYNAMIC_PROBE_SIZE
        ulp_offsets = (0,)  # an adjusted scale could change the output size at another input size
    expected = _compute_expected_indices(node, input_size, target, net)
    nominal_scale = np.float32(target if isinstance(target, float) else target / input_size)
    for offset in ulp_offsets:
        scale = nominal_scale + np.float32(offset) * np.spacing(nominal_scale)
        output_size = int(np.float32(input_size) * scale)
        actual = _compute_ncnn_indices(input_size, output_size, np.float32(1) / scale)
        if np.array_equal(actual, expected):
            return float(scale)
    raise MatchFailure("at this scale it would round to other pixels than ONNX Runtime does")


def _compute_ncnn_indices(input_size: int, output_size: int, step: np.float32) -> np.ndarray:
    coordinates = np.arange(output_size, dtype=np.float32) * step
    return np.minimum(coordinates.astype(int), input_size - 1)


def _compute_expected_indices(
    node: ir.Node, input_size: int, target: int | float, net: NetBuilder
) -> np.ndarray:
    """Run a Resize with the attributes of `node` on a row that holds its own indices."""
    row = np.arange(input_size, dtype=np.float32).reshape(1, 1, 1, -1)
    height = AxisTarget(1, type(target)(1))
    return run_resize(node, row, height, AxisTarget(input_size, target), net).ravel()
