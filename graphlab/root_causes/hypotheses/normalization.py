"""The variants of a normalization over the last axis."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from graphlab.comparison import metrics
from graphlab.root_causes.edits import Hypothesis
from graphlab.root_causes.expressions import Expression, call
from graphlab.root_causes.functions import sample_lines
from graphlab.root_causes.parameter_values import list_parameters
from graphlab.root_causes.primitives import apply_formula
from graphlab.root_causes.problem import Problem
from graphlab.root_causes.regions import list_regions
from graphlab.root_causes.sides import Side

_NORMALIZING_FUNCTIONS = frozenset("layer_norm rms_norm sqrt rsqrt std".split())
_COMMON_EPSILONS = (1e-5, 1e-6)
_MAX_EPSILON = 0.1
_MAX_WEIGHTS = 2


class _Variant(NamedTuple):
    is_centered: bool
    is_unbiased: bool
    is_epsilon_outside: bool
    epsilon: float

    def normalize(self, width: int, x: Expression) -> Expression:
        if self.is_centered:
            x = x - call("reduce_mean", x, axis=-1)
        variance = call("reduce_mean", x * x, axis=-1)
        if self.is_unbiased:
            variance = variance * (width / (width - 1))
        if self.is_epsilon_outside:
            return x / (call("sqrt", variance) + self.epsilon)
        return x / call("sqrt", variance + self.epsilon)

    def describe_traits(self) -> list[str]:
        return [
            "subtracts the mean (LayerNorm)" if self.is_centered else "keeps the mean (RMSNorm)",
            "divides the variance by n - 1" if self.is_unbiased else "divides the variance by n",
            f"adds epsilon {'outside' if self.is_epsilon_outside else 'inside'} the square root",
            f"has epsilon {self.epsilon:.6g}",
        ]


class _Normalization(NamedTuple):
    variant: _Variant
    width: int
    scale: np.ndarray | None
    bias: np.ndarray | None

    def apply(self, x: Expression) -> Expression:
        y = self.variant.normalize(self.width, x)
        y = y if self.scale is None else y * self.scale
        return y if self.bias is None else y + self.bias


def propose_normalizations(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """Identify the variant of each side, from the input and the result of a normalization."""
    if side.functions.isdisjoint(_NORMALIZING_FUNCTIONS):
        return
    for region in list_regions(side):
        x = side[region.source]
        if region.output is not side.result or not x.ndim or x.shape[-1] < 2:
            continue
        if x.shape != side.target.array.shape or not metrics.is_float_array(x):
            continue
        identify = functools.partial(_identify_normalization, problem, x)
        own = identify(side.actual, None)
        other = own and identify(side.target.array, own.variant)
        if own is None or other is None or own.variant[:-1] == other.variant[:-1]:
            continue
        edits = region.replace_with(side, other.apply)
        if side.is_solution(edits):
            pairs = zip(own.variant.describe_traits(), other.variant.describe_traits(), strict=True)
            differences = [pair for pair in pairs if pair[0] != pair[1]]
            own_text, text = map(" and ".join, zip(*differences, strict=True))
            statement = f"the normalisation {own_text}, where the reference's {text}"
            remedy = f"use a normalisation that {text}"
            yield Hypothesis(edits, statement, remedy, faulty_nodes=region.nodes)


def _identify_normalization(
    problem: Problem, x: np.ndarray, y: np.ndarray, preferred_variant: _Variant | None
) -> _Normalization | None:
    """Return the variant that is nearest to `y`. Of equally near ones, the preferred or first."""
    width = x.shape[-1]
    x_sample, y_sample = sample_lines(x, -1), sample_lines(y, -1)
    affine_pairs = _list_affine_pairs(problem, width)
    flags = (False, True)
    variants = list(
        map(_Variant._make, itertools.product(flags, flags, flags, _list_epsilons(problem)))
    )
    if preferred_variant is not None:
        variants.sort(key=lambda variant: np.not_equal(variant, preferred_variant).sum())
    errors = []
    for variant in variants:
        normalized = apply_formula(functools.partial(variant.normalize, width), x_sample)
        for scale, bias in affine_pairs:
            result = normalized * (1 if scale is None else scale) + (0 if bias is None else bias)
            error = np.linalg.norm(result - y_sample) / np.linalg.norm(y_sample)
            errors.append((error, _Normalization(variant, width, scale, bias)))
    min_error = min(error for error, _ in errors)
    if not min_error <= problem.max_error:
        return None
    return next(normalization for error, normalization in errors if error <= 2 * min_error)


def _list_epsilons(problem: Problem) -> list[float]:
    epsilons: list[float] = []
    for side in filter(None, (problem.model, problem.reference)):
        numbers = (item.value for item in list_parameters(side) if item.is_number and item.is_real)
        epsilons += (float(f"{item:.6g}") for item in numbers if 0 < item <= _MAX_EPSILON)
    return list(dict.fromkeys([*epsilons, *_COMMON_EPSILONS]))


def _list_affine_pairs(
    problem: Problem, width: int
) -> list[tuple[np.ndarray | None, np.ndarray | None]]:
    """Return each choice of a scale and a bias among the weights of both sides."""
    vectors: list[np.ndarray | None] = [None]
    own_arrays = [problem.model[value] for value in problem.model.constants]
    for arrays in (own_arrays, problem.reference_constants.values()):
        fitting_arrays = [array.ravel() for array in arrays if array.size == width]
        vectors += fitting_arrays[:_MAX_WEIGHTS]
    return list(itertools.product(vectors, vectors))
