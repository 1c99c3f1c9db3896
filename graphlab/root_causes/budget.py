"""The limit on the work of one search. It counts estimates, so no result depends on a timer."""

import math
from collections.abc import Sequence
from typing import Any

from graphlab.model.traits import Category, OpTraits

# The costs are seconds on one core of a laptop.
KERNEL_CREATION_COST = 1e-3
TRIAL_COST = 3e-4
_CALL_COST = 1e-4
_ELEMENT_COST = 1e-9
_MULTIPLY_ADD_COST = 4e-11

_MIN_TOTAL_COST = 2.0
_MAX_TOTAL_COST = 20.0
_MIN_RUN_COUNT = 100
"""Of the whole slice, as long as that is within `_MAX_TOTAL_COST`."""
_FAMILY_SHARE = 0.2
"""Of the total, so that one family of edits cannot leave nothing for the later ones."""


class BudgetExhaustedError(Exception):
    """The current family of edits has used its share."""


class Budget:
    def __init__(self, slice_cost: float) -> None:
        self._total = min(max(_MIN_TOTAL_COST, _MIN_RUN_COUNT * slice_cost), _MAX_TOTAL_COST)
        self._spent = 0.0
        self._family_limit = math.inf

    def renew(self) -> None:
        self._spent = 0.0

    def start_family(self) -> None:
        self._family_limit = min(self._spent + _FAMILY_SHARE * self._total, self._total)

    def add_cost(self, cost: float) -> None:
        self._spent += cost

    def require_remaining(self) -> None:
        if self._spent >= self._family_limit:
            raise BudgetExhaustedError


def estimate_op_cost(traits: OpTraits, inputs: Sequence[Any], outputs: Sequence[Any]) -> float:
    """Return the approximate seconds in which an op computes the tensors `outputs`."""
    input_shapes = [tuple(getattr(data, "shape", ())) for data in inputs]
    output_size = sum(math.prod(getattr(data, "shape", ())) for data in outputs)
    cost = _CALL_COST + _ELEMENT_COST * output_size
    if traits.category is not Category.LOOKUP:
        cost += _ELEMENT_COST * sum(map(math.prod, input_shapes))
    if len(input_shapes) < 2 or not input_shapes[0]:
        return cost
    if traits.category is Category.CONVOLUTION:
        cost += _MULTIPLY_ADD_COST * output_size * math.prod(input_shapes[1][1:])
    elif traits.category is Category.RECURRENT:
        step_count = math.prod(input_shapes[0][:-1])
        cost += _MULTIPLY_ADD_COST * step_count * sum(map(math.prod, input_shapes[1:]))
    elif traits.category is Category.MATRIX_PRODUCT:
        cost += _MULTIPLY_ADD_COST * output_size * input_shapes[0][-1]
    elif traits.category is Category.ATTENTION:
        cost += _MULTIPLY_ADD_COST * output_size * 2 * math.prod(input_shapes[1][-2:-1])
    return cost
