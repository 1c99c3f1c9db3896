"""The other windows that a convolution or a pooling is likely to be meant to have."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.root_causes.parameter_values import (
    DILATION_NAMES,
    KERNEL_NAMES,
    PADDING_NAMES,
    STRIDE_NAMES,
    WINDOW_NAMES,
    Parameter,
)
from graphlab.root_causes.sides import Side

type Changes = dict[Parameter, Any]

_WIDTH_AND_HEIGHT_NAMES = (
    ("filter_width", "filter_height"),
    ("stride_w", "stride_h"),
    ("dilation_w_factor", "dilation_h_factor"),
)
"""Some dialects have an attribute for each axis of a window."""
_WINDOW_SIZES = (1, 2, 3, 4, 5, 7)
_PADDING_SIZES = range(4)


def generate_window_changes(
    side: Side, node: ir.Node, parameters: Sequence[Parameter]
) -> Iterator[Changes]:
    """Yield other paddings, and other kernels, strides and dilations with their padding."""
    by_name = {parameter.name: parameter for parameter in parameters}
    for names in _WIDTH_AND_HEIGHT_NAMES:
        if by_name.keys() >= set(names):
            yield from ({by_name[name]: size for name in names} for size in _WINDOW_SIZES)
    padding = next((by_name[name] for name in PADDING_NAMES & by_name.keys()), None)
    windows = [item for item in parameters if item.name in WINDOW_NAMES and item.value]
    if padding is None or not windows:
        return
    explicit_padding = {by_name["auto_pad"]: "NOTSET"} if "auto_pad" in by_name else {}
    for changes in _generate_changes(padding, windows, side.get_traits(node).function == "conv"):
        if _may_give_size(side, node, padding, windows, changes):
            yield explicit_padding | changes if padding in changes else changes


def _generate_changes(
    padding: Parameter, windows: list[Parameter], has_fixed_kernel: bool
) -> Iterator[Changes]:
    has_two_sides = np.size(padding.value) == 2 * np.size(windows[0].value)
    for before, after in itertools.product(_PADDING_SIZES, repeat=2):
        if has_two_sides or before == after:
            yield {padding: _fill_like(padding.value, before, after)}
    windows = [item for item in windows if not (has_fixed_kernel and item.name in KERNEL_NAMES)]
    for window in windows:
        if isinstance(window.value, list):
            yield {window: window.value[::-1]}
        yield from ({window: _fill_like(window.value, size, size)} for size in _WINDOW_SIZES)
    for window, size, pad in itertools.product(windows, _WINDOW_SIZES, _PADDING_SIZES):
        if pad <= size and window.name not in STRIDE_NAMES:
            new_padding = _fill_like(padding.value, pad, pad)
            yield {window: _fill_like(window.value, size, size), padding: new_padding}


def _fill_like(value: Any, first: int, second: int) -> Any:
    """Return a value of the form of `value`, with `first` and `second` in its two halves."""
    if not isinstance(value, list):
        return first
    half = len(value) // 2
    return [first] * (len(value) - half) + [second] * half


def _may_give_size(
    side: Side, node: ir.Node, padding: Parameter, windows: list[Parameter], changes: Changes
) -> bool:
    """Rule out by arithmetic the changes that give the result another width than it should have."""
    inputs = list(side.get_inputs(node).values())
    function = side.get_traits(node).function
    is_last = side.get_output(node) is side.result
    if not is_last or function == "conv_transpose" or not isinstance(padding.value, list):
        return True

    def get_setting(names: frozenset[str], default: int) -> int:
        values = (changes.get(window, window.value) for window in windows if window.name in names)
        return int(np.ravel(next(values, default))[-1])

    kernel_size = get_setting(KERNEL_NAMES, side[inputs[-1 if len(inputs) == 1 else 1]].shape[-1])
    span = get_setting(DILATION_NAMES, 1) * (kernel_size - 1) + 1
    pads = changes.get(padding, padding.value)
    has_two_sides = len(pads) == 2 * np.size(windows[0].value)
    padded_size = (
        side[inputs[0]].shape[-1] + pads[-1] + pads[len(pads) // 2 - 1 if has_two_sides else -1]
    )
    step_count = (padded_size - span) / get_setting(STRIDE_NAMES, 1)
    return side.target.array.shape[-1] - 1 in (math.floor(step_count), math.ceil(step_count))
