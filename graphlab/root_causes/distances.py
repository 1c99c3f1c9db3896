"""Fast tests of whether two large tensors are equal within a tolerance."""

import math

import numpy as np

from graphlab.comparison import metrics

_PROBE_SIZE = 257
"""Most unequal tensors are told apart on so many elements. It is prime, to align with no axis."""
_PROBE_MARGIN = 30
"""The error of the probe may exceed that of the whole tensor by this factor."""


def measure_distance(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the relative L2 error. For ordinary float32 tensors, it takes one pass of BLAS."""
    is_float32 = actual.dtype == expected.dtype == np.float32
    if is_float32 and actual.shape == expected.shape and expected.size:
        if expected.min() > metrics.MASK_FILL_THRESHOLD:
            distance = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
            if 0 < distance < math.inf:
                return float(distance)
    return metrics.measure_errors(actual, expected).rel_l2


def estimate_distance(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the relative L2 error of a few elements of two tensors of one size."""
    indices = np.linspace(0, actual.size - 1, _PROBE_SIZE).astype(int)
    return metrics.measure_errors(actual.flat[indices], expected.flat[indices]).rel_l2


def is_within_distance(actual: np.ndarray, expected: np.ndarray, max_distance: float) -> bool:
    if actual.size != expected.size:
        return False
    if estimate_distance(actual, expected) > _PROBE_MARGIN * max_distance:
        return False
    return measure_distance(actual, expected) <= max_distance
