"""An attribute or a small constant has a wrong value."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from graphlab.root_causes.edits import Hypothesis, OpEdit
from graphlab.root_causes.parameter_values import (
    SCALAR_OPERAND_NAME,
    Parameter,
    generate_nearby_values,
    list_parameters,
)
from graphlab.root_causes.problem import Problem
from graphlab.root_causes.sides import Side
from graphlab.root_causes.solver import solve_parameters
from graphlab.root_causes.statements import Statement, format_value, join_statements
from graphlab.root_causes.windows import generate_window_changes

type Changes = Mapping[Parameter, Any]

_MAX_SOLVED_ELEMENTS = 4
_UNSTATED_START = 0.1
"""Where the solver starts if the default depends on the inputs, as an attention's scale does."""
_COMMON_NUMBERS = (0.0, 1.0, -math.inf, 6.0)
"""Bounds and neutral elements, which have no slope that would lead the solver to them."""
_MAX_PAIRED_VALUES = 12


def propose_choices(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """Each other value of a flag or an enumeration, and the default of a real attribute."""
    for parameter in list_parameters(side):
        changes = ({parameter: choice} for choice in parameter.domain.choices)
        yield from _try_changes(problem, side, changes)
        if parameter.is_real and not parameter.is_constant:  # an optional limit, such as a clip
            yield from _try_changes(problem, side, [{parameter: None}])


def propose_reference_values(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """The values that the reference has: for one parameter, and for all of one op."""
    if problem.reference is None:
        return
    parameters = list_parameters(side)
    reference_parameters = list_parameters(problem.reference)
    namesakes = [
        (parameter, other)
        for parameter, other in itertools.product(parameters, reference_parameters)
        if (parameter.node.op_type, parameter.name) == (other.node.op_type, other.name)
    ]
    singles = ({parameter: other.value} for parameter, other in namesakes)
    yield from _try_changes(problem, side, singles)
    changes_by_nodes: dict[object, dict[Parameter, Any]] = {}
    for parameter, other in namesakes:
        if parameter.value != other.value:
            changes_by_nodes.setdefault((parameter.node, other.node), {})[parameter] = other.value
    groups = (changes for changes in changes_by_nodes.values() if len(changes) > 1)
    yield from _try_changes(problem, side, groups)

    numbers = dict.fromkeys(item.value for item in reference_parameters if item.is_number)
    for parameter in parameters:
        if parameter.is_real and not isinstance(parameter.value, list):
            yield from _try_unrelated_numbers(problem, side, parameter, numbers)


def propose_nearby_values(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """Other axes, orders and counts, and other windows with the padding that keeps the shape."""
    parameters = list_parameters(side)
    for node in side.nodes:
        node_parameters = [parameter for parameter in parameters if parameter.node is node]
        yield from _try_changes(problem, side, generate_window_changes(side, node, node_parameters))
    for parameter in parameters:
        values = generate_nearby_values(problem, side, parameter)
        yield from _try_changes(problem, side, ({parameter: value} for value in values))


def propose_solved_numbers(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """Any other value of a real parameter."""
    parameters = [parameter for parameter in list_parameters(side) if parameter.is_real]
    for parameter in parameters:
        start = np.ravel(parameter.value or _UNSTATED_START)
        if len(start) > _MAX_SOLVED_ELEMENTS or not np.isfinite(start).all():
            continue
        build_edits = functools.partial(_build_solved_edits, parameter)
        solution = solve_parameters(side, build_edits, start.tolist())
        if solution is not None:
            changes = {parameter: _shape_like(parameter, solution)}
            yield _make_hypothesis(problem, side, changes, len(solution))
    for parameter in parameters:
        numbers = [*_COMMON_NUMBERS, *_list_result_bounds(side)]
        if not isinstance(parameter.value, list):
            yield from _try_changes(problem, side, ({parameter: item} for item in numbers))


def propose_pairs(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """Two parameters of one op, such as a mode and its coordinates, or a start and its end."""
    parameters = list_parameters(side)

    @functools.cache
    def list_values(parameter: Parameter) -> list[Any]:
        values = parameter.domain.choices or generate_nearby_values(problem, side, parameter)
        other_values = (value for value in values if value != parameter.value)
        return list(itertools.islice(other_values, _MAX_PAIRED_VALUES))

    pairs = [pair for pair in itertools.combinations(parameters, 2) if pair[0].node is pair[1].node]
    for pair in sorted(pairs, key=lambda pair: math.prod(len(list_values(item)) for item in pair)):
        combinations = itertools.product(*map(list_values, pair))
        changes = (dict(zip(pair, values, strict=True)) for values in combinations)
        yield from _try_changes(problem, side, changes)


def _try_unrelated_numbers(
    problem: Problem, side: Side, parameter: Parameter, numbers: Iterable[float]
) -> Iterator[Hypothesis]:
    """A tiny number fits wherever 0 is meant, so there it counts only if its double fails."""
    for number in map(float, numbers):
        for hypothesis in _try_changes(problem, side, [{parameter: number}]):
            may_be_zero = 0 < abs(number) < 1 and not parameter.is_epsilon
            if not (may_be_zero and side.is_solution(parameter.build_edits(2 * number))):
                yield hypothesis


def _list_result_bounds(side: Side) -> list[float]:
    """An op that clips leaves its bounds in its result."""
    if side.functions.isdisjoint({"clip", "hard_tanh", "maximum", "minimum"}):
        return []
    return [float(side.target.array.min()), float(side.target.array.max())]


def _build_solved_edits(parameter: Parameter, numbers: np.ndarray) -> list[OpEdit]:
    return parameter.build_edits(_shape_like(parameter, numbers))


def _shape_like(parameter: Parameter, numbers: np.ndarray) -> Any:
    return numbers.tolist() if isinstance(parameter.value, list) else numbers.item()


def _try_changes(
    problem: Problem, side: Side, candidates: Iterable[Changes]
) -> Iterator[Hypothesis]:
    for candidate in candidates:
        changes = {item: value for item, value in candidate.items() if value != item.value}
        if not changes or not all(item.accepts_value(value) for item, value in changes.items()):
            continue
        if side.is_solution(_build_edits(changes)):
            yield _make_hypothesis(problem, side, changes)


def _build_edits(changes: Changes) -> list[OpEdit]:
    return [edit for parameter, value in changes.items() for edit in parameter.build_edits(value)]


def _make_hypothesis(
    problem: Problem, side: Side, changes: Changes, free_parameter_count: int = 0
) -> Hypothesis:
    statements = [_describe_change(problem, side, *change) for change in changes.items()]
    remedies: list[Statement] = []
    for parameter, value in changes.items():
        if side is problem.model:
            remedies.append(t"set {parameter.subject} to {parameter.format_value(value)}")
        else:
            remedies.append(t"compute as with {parameter.name}={format_value(parameter.value)}")
    return Hypothesis(
        _build_edits(changes),
        join_statements(statements, "; "),
        join_statements(remedies, ", and "),
        free_parameter_count=free_parameter_count,
    )


def _describe_change(problem: Problem, side: Side, parameter: Parameter, value: Any) -> Statement:
    old_text = parameter.format_value(parameter.value)
    text = parameter.format_value(value)
    if side is not problem.model:
        subject = t"{parameter.subject} of the reference's {parameter.node.op_type}"
        return t"{subject} is {old_text}, and the model computes as if it were {text}"
    for other in list_parameters(problem.reference) if problem.reference else ():
        is_namesake = other.name == parameter.name
        is_unnamed = other.is_constant or other.name == SCALAR_OPERAND_NAME
        # An axis or a count that equals a real number does so by coincidence.
        is_comparable = is_namesake or (parameter.is_real and (other.is_real or is_unnamed))
        if is_comparable and format_value(other.value) == format_value(value):
            label = "" if is_namesake or is_unnamed else f" ({other.name})"
            return t"{parameter.subject} is {old_text}, where the reference has {text}{label}"
    return t"{parameter.subject} is {old_text}, and {text} gives the reference's values"
