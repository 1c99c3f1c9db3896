"""The conventions of a resize, also for an op that has no attribute to choose them."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from graphlab.comparison import metrics
from graphlab.root_causes.edits import Hypothesis
from graphlab.root_causes.expressions import Expression
from graphlab.root_causes.primitives import apply_formula
from graphlab.root_causes.problem import FLOAT32_NOISE, Problem
from graphlab.root_causes.regions import Region
from graphlab.root_causes.sides import Side

_COORDINATES: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "asymmetric": lambda indices, size: indices * size / len(indices),
    "half_pixel": lambda indices, size: (indices + 0.5) * size / len(indices) - 0.5,
    "align_corners": lambda indices, size: indices * (size - 1) / max(len(indices) - 1, 1),
}
"""For the indices of the output, their positions in an input of `size`."""


def _compute_cubic_weights(distances: np.ndarray, a: float) -> np.ndarray:
    d = np.abs(distances)
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))


class _Kernel(NamedTuple):
    offsets: tuple[int, ...]
    """The pixels that it reads, from the one at or before the position."""
    compute_weights: Callable[[np.ndarray], np.ndarray]
    """From the position's distance after each pixel."""


_KERNELS = {
    "nearest interpolation, rounded down,": _Kernel((0,), np.ones_like),
    "nearest interpolation": _Kernel((0, 1), lambda d: (d >= -0.5) & (d < 0.5)),
    "linear interpolation": _Kernel((0, 1), lambda d: 1 - np.abs(d)),
    "cubic interpolation": _Kernel((-1, 0, 1, 2), lambda d: _compute_cubic_weights(d, -0.75)),
    "cubic interpolation (a=-0.5)": _Kernel(
        (-1, 0, 1, 2), lambda d: _compute_cubic_weights(d, -0.5)
    ),
}


class _Resize(NamedTuple):
    kernel_name: str
    coordinate_name: str
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.kernel_name} with {self.coordinate_name} coordinates"

    def apply(self, x: Expression) -> Expression:
        kernel = _KERNELS[self.kernel_name]
        rank = len(self.input_shape)
        for axis, (size, new_size) in enumerate(
            zip(self.input_shape, self.output_shape, strict=True)
        ):
            if size == new_size:
                continue
            positions = _COORDINATES[self.coordinate_name](np.arange(new_size), size)
            terms = []
            for offset in kernel.offsets:
                pixels = np.floor(positions).astype(int) + offset
                weights = kernel.compute_weights(positions - pixels)
                column = weights.reshape(-1, *(1,) * (rank - 1 - axis))
                terms.append(x.gather(pixels.clip(0, size - 1), axis) * column)
            x = sum(terms[1:], terms[0])
        return x


def propose_resize_conventions(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    for node in side.nodes:
        output = side.get_output(node)
        if side.get_traits(node).function != "resize" or output is None:
            continue
        region = Region(side.get_inputs(node)[0], output, [node])
        x, y = side[region.source], side[output]
        if x.ndim != y.ndim or not metrics.is_float_array(x):
            continue
        resizes = [
            _Resize(*names, x.shape, y.shape) for names in itertools.product(_KERNELS, _COORDINATES)
        ]
        own_resize = next(_select_resizes(resizes, x, y), "another convention")
        if output is side.result and y.shape == side.target.array.shape:
            resizes = list(_select_resizes(resizes, x, side.target.array))
        for resize in resizes:
            edits = region.replace_with(side, resize.apply)
            if side.is_solution(edits):
                statement = f"{node.op_type} uses {own_resize}, where the reference uses {resize}"
                # The edit lists the pixels of these sizes.
                fix_edits = edits if _has_fixed_image_size(side) else ()
                yield Hypothesis(edits, statement, f"use {resize}", fix_edits=fix_edits)


def _select_resizes(resizes: list[_Resize], x: np.ndarray, y: np.ndarray) -> Iterator[_Resize]:
    """Yield those that give `y` in its first channel."""
    sizes = zip(x.shape, y.shape, strict=True)
    first_channel = tuple(slice(1 if old == new else None) for old, new in sizes)
    for resize in resizes:
        result = apply_formula(resize.apply, x[first_channel])
        if metrics.measure_errors(result, y[first_channel]).rel_l2 <= FLOAT32_NOISE:
            yield resize


def _has_fixed_image_size(side: Side) -> bool:
    shapes = [value.shape for value in side.model.graph.inputs]
    return all(shape and all(isinstance(size, int) for size in shape[1:]) for shape in shapes)
