"""95% confidence intervals of a mean score, and of the drop between two paired scores."""

import math
from typing import NamedTuple

import numpy as np

CONFIDENCE_LEVEL = 0.95
_NORMAL_QUANTILE = 1.959963984540054
"""The standard normal distribution has `CONFIDENCE_LEVEL` within this distance of its mean."""


class Estimate(NamedTuple):
    """A mean, and its 95% confidence interval. One observation may leave the bounds infinite."""

    value: float
    low: float
    high: float


def estimate_mean(values: np.ndarray) -> Estimate:
    """Use Wilson's interval if `values` are Boolean, and otherwise Student's."""
    if values.dtype != bool:
        return _compute_student_interval(values)
    count = len(values)
    proportion = float(values.mean())
    weight = _NORMAL_QUANTILE**2 / count
    center = (proportion + weight / 2) / (1 + weight)
    radius = math.sqrt(weight * proportion * (1 - proportion) + weight**2 / 4) / (1 + weight)
    return Estimate(proportion, max(center - radius, 0), min(center + radius, 1))


def estimate_mean_drop(before: np.ndarray, after: np.ndarray) -> Estimate:
    """Estimate the mean of `before - after`, in which equal indices belong to one sample.

    Boolean values get the interval of Bonett and Price. It adds one flip in each direction, so
    that a set without flips does not claim a drop of exactly 0.
    """
    if before.dtype != bool or after.dtype != bool:
        return _compute_student_interval(before.astype(float) - after)
    count = len(before)
    loss_count = int(np.count_nonzero(before & ~after))
    gain_count = int(np.count_nonzero(after & ~before))
    loss_rate = (loss_count + 1) / (count + 2)
    gain_rate = (gain_count + 1) / (count + 2)
    center = loss_rate - gain_rate
    radius = _NORMAL_QUANTILE * math.sqrt((loss_rate + gain_rate - center**2) / (count + 2))
    drop = (loss_count - gain_count) / count
    return Estimate(drop, max(center - radius, -1), min(center + radius, 1))


def _compute_student_interval(values: np.ndarray) -> Estimate:
    from scipy.special import stdtrit

    count = len(values)
    mean = float(values.mean())
    if count < 2 or not math.isfinite(mean):
        return Estimate(mean, -math.inf, math.inf)
    quantile = float(stdtrit(count - 1, (1 + CONFIDENCE_LEVEL) / 2))
    radius = quantile * float(values.std(ddof=1)) / math.sqrt(count)
    return Estimate(mean, mean - radius, mean + radius)
