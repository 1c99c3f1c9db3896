"""Solve for the numbers in an edit, by Gauss-Newton steps on a sample of the result."""

from collections.abc import Callable, Sequence

import numpy as np

from graphlab.comparison import metrics
from graphlab.root_causes.edits import OpEdit
from graphlab.root_causes.sides import Side

type EditBuilder = Callable[[np.ndarray], Sequence[OpEdit]]

_MAX_ITERATIONS = 12
_MAX_STEP_HALVINGS = 4
_RELATIVE_STEP = 0.02
"""Of a finite difference: far above float32's rounding, and small enough to be nearly linear."""
_FALLBACK_STEPS = (1e-6, 1e-3)
"""For a parameter such as an epsilon of 1e-12, whose relative step changes nothing."""
_MIN_RESPONSE = 1e-3
"""The fraction of the residual that a finite difference must move to be more than noise."""
_MAX_UNEXPLAINED = 0.95
"""If the linear model leaves this fraction of the residual, these are the wrong parameters."""
_MIN_PROGRESS = 0.8
"""A step that leaves a larger fraction of the residual has ended at a minimum."""
_MAX_DIGITS = 7
_ROUNDING_MARGIN = 2
_MIN_ROUNDING_ERROR = 3e-7


def solve_parameters(
    side: Side, build_edits: EditBuilder, start: Sequence[float]
) -> np.ndarray | None:
    """Return the parameters for which the edits are a solution, with as few digits as possible."""
    parameters = np.array(start, float)
    residual = _compute_residual(side, build_edits(parameters))
    for _ in range(_MAX_ITERATIONS):
        if residual is None:
            return None
        step = _compute_step(side, build_edits, parameters, residual)
        if step is None:
            break
        old_norm = np.linalg.norm(residual)
        for _ in range(_MAX_STEP_HALVINGS):
            new_residual = _compute_residual(side, build_edits(parameters + step))
            if new_residual is not None and np.linalg.norm(new_residual) < old_norm:
                parameters, residual = parameters + step, new_residual
                break
            step /= 2
        if np.linalg.norm(residual) > _MIN_PROGRESS * old_norm:
            break
        if np.linalg.norm(residual) <= _MIN_ROUNDING_ERROR * np.linalg.norm(side.target.sample):
            break
    if np.array_equal(parameters, start):
        return None
    return _round_parameters(side, build_edits, parameters)


def solve_channel_vectors(
    side: Side, build_edits: EditBuilder, start: np.ndarray, axis: int
) -> np.ndarray | None:
    """As `solve_parameters`, for rows of parameters whose element i affects only channel i.

    So one run gives the derivatives for a whole row. `axis` has the channels of the result.
    """
    expected = _to_channel_rows(side.target.array, axis)
    parameters = np.array(start, float)
    old_error = np.inf
    for _ in range(_MAX_ITERATIONS):
        result = side.run_edits(build_edits(parameters))
        error = side.target.measure_error(result, side.max_error)
        if error <= side.max_error:
            return parameters
        if result is None or result.shape != side.actual.shape or not error < old_error / 2:
            return None
        old_error = error
        rows = _to_channel_rows(result, axis)
        derivatives = []
        for index, vector in enumerate(parameters):
            step = _RELATIVE_STEP * np.maximum(np.abs(vector), np.abs(vector).mean() or 1)
            moved_parameters = parameters.copy()
            moved_parameters[index] += step
            moved_result = side.run_edits(build_edits(moved_parameters))
            if moved_result is None or moved_result.shape != result.shape:
                return None
            derivatives.append((_to_channel_rows(moved_result, axis) - rows) / step[:, np.newaxis])
        jacobians = np.stack(derivatives, axis=-1)  # [channel, element, parameter]
        if not np.isfinite(jacobians).all():
            return None
        residuals = (expected - rows)[..., np.newaxis]
        parameters = parameters + (np.linalg.pinv(jacobians) @ residuals)[..., 0].T
    return None


def _to_channel_rows(array: np.ndarray, axis: int) -> np.ndarray:
    """Return some elements of each channel, as one float64 row for each."""
    max_row_length = 256
    rows = np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)
    stride = -(-rows.shape[1] // max_row_length)
    return rows[:, ::stride].astype(float)


def _compute_residual(side: Side, edits: Sequence[OpEdit]) -> np.ndarray | None:
    result = side.run_edits(edits)
    if result is None or result.size != side.target.array.size:
        return None
    actual, expected = metrics.zero_matching_extremes(
        metrics.to_flat_float64(result.flat[side.target.sample_indices]),
        metrics.to_flat_float64(side.target.sample),
    )
    residual = expected - actual
    return residual if np.isfinite(residual).all() else None


def _compute_step(
    side: Side, build_edits: EditBuilder, parameters: np.ndarray, residual: np.ndarray
) -> np.ndarray | None:
    columns = []
    for index in range(len(parameters)):
        column = _compute_derivative(side, build_edits, parameters, index, residual)
        if column is None:
            return None
        columns.append(column)
    jacobian = np.stack(columns, axis=1)
    step, *_ = np.linalg.lstsq(jacobian, residual)
    unexplained_norm = np.linalg.norm(residual - jacobian @ step)
    return step if unexplained_norm < _MAX_UNEXPLAINED * np.linalg.norm(residual) else None


def _compute_derivative(
    side: Side, build_edits: EditBuilder, parameters: np.ndarray, index: int, residual: np.ndarray
) -> np.ndarray | None:
    """Return the derivative of the result by one parameter, or None if that has no effect."""
    relative_step = _RELATIVE_STEP * abs(parameters[index])
    larger_steps = [step for step in _FALLBACK_STEPS if step > relative_step]
    derivative = None
    for step in filter(None, [relative_step, *larger_steps]):
        moved_parameters = parameters.copy()
        moved_parameters[index] += step
        moved_residual = _compute_residual(side, build_edits(moved_parameters))
        if moved_residual is None:
            break
        change = residual - moved_residual
        if change.any():
            derivative = change / step
        if np.linalg.norm(change) >= _MIN_RESPONSE * np.linalg.norm(residual):
            break
    return derivative


def _round_parameters(
    side: Side, build_edits: EditBuilder, parameters: np.ndarray
) -> np.ndarray | None:
    error = side.measure_error(build_edits(parameters))
    if error > side.max_error:
        return None
    max_error = min(max(_ROUNDING_MARGIN * error, _MIN_ROUNDING_ERROR), side.max_error)
    for digit_count in range(1, _MAX_DIGITS):
        rounded = np.array([float(f"{number:.{digit_count}g}") for number in parameters])
        if side.measure_error(build_edits(rounded)) <= max_error:
            return rounded
    return parameters
