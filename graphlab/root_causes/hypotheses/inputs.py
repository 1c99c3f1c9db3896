"""The ops are right, but the dumps come from a run on another form of the input."""

import functools
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics
from graphlab.comparison.causes import CauseKind
from graphlab.root_causes.edits import Hypothesis, OpEdit
from graphlab.root_causes.expressions import make_constant
from graphlab.root_causes.preprocessing import (
    Preprocessing,
    find_channel_axis,
    find_preprocessing,
    generate_usual_preprocessings,
)
from graphlab.root_causes.problem import Problem
from graphlab.root_causes.relations import generate_misread_arrays
from graphlab.root_causes.sides import Side
from graphlab.root_causes.solver import solve_parameters
from graphlab.root_causes.statements import Statement
from graphlab.root_causes.symptoms import describe_difference

_MAX_DUMPED_CANDIDATES = 3


def propose_dumped_inputs(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """The dumps have the input that they were made with."""
    reference = problem.matcher.reference
    for value in _list_unmatched_inputs(problem, side):
        array = side[value]
        tensors = [tensor for tensor in reference.find_weights(array.size) if not tensor.is_matched]
        tensors.sort(key=lambda tensor: tensor is not reference.find_by_name(value.name))
        for tensor in tensors[:_MAX_DUMPED_CANDIDATES]:
            for dumped_array in _list_layouts(np.asarray(tensor.load_array()), array.shape):
                edits = _replace_input(side, value, dumped_array)
                if not side.is_solution(edits):
                    continue
                if step := find_preprocessing(array, dumped_array):
                    yield _describe_preprocessing(problem, value, step, edits)
                    continue
                predicate, kind = describe_difference(array, dumped_array)
                detail = t"input {value.name!r} {predicate or 'differs'}"
                detail = t"{detail}, against the dumped {tensor.name!r}"
                yield _make_hypothesis(problem, edits, detail, kind)


def propose_preprocessing(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """The dumps lack the input, so each usual preprocessing is tried, and then any other."""
    for value in _list_unmatched_inputs(problem, side):
        array = side[value]
        if not metrics.is_float_array(array) or array.ndim == 0:
            continue
        for step in generate_usual_preprocessings(array.shape):
            edits = side.transform_tensor(value, step.apply)
            if side.is_solution(edits):
                yield _describe_preprocessing(problem, value, step, edits)
        axis = find_channel_axis(array.shape)
        for count in (1,) if axis is None else (1, array.shape[axis]):
            build_edits = functools.partial(_build_normalization_edits, side, value)
            solution = solve_parameters(side, build_edits, [0.0] * count + [1.0] * count)
            if solution is not None:
                step = Preprocessing(array.shape, False, *np.split(solution, 2))
                yield _describe_preprocessing(
                    problem, value, step, build_edits(solution), 2 * count
                )


def propose_input_layouts(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """The code behind the dumps reads the memory of a tensor with its axes in another order."""
    if problem.has_reference_graph:
        return
    for value in side.activations:
        if side.get_producer(value) is not None:
            continue
        for axes, array in generate_misread_arrays(side[value]):
            edits = _replace_input(side, value, array)
            if side.is_solution(edits):
                noun = "input" if value.is_graph_input() else "tensor"
                statement = t"the reference reads {noun} {value.name!r} in another layout"
                statement = t"{statement}, with its axes as {axes}"
                remedy = t"use one order of axes for {value.name!r} on both sides"
                yield Hypothesis(edits, statement, remedy, CauseKind.LAYOUT, fix_edits=())


def _list_unmatched_inputs(problem: Problem, side: Side) -> list[ir.Value]:
    if problem.has_reference_graph:
        return []
    inputs = (value for value in side.activations if value.is_graph_input())
    return [value for value in inputs if value not in problem.matcher.matches]


def _list_layouts(array: np.ndarray, shape: tuple[int, ...]) -> list[np.ndarray]:
    """Return `array` in `shape`, also with its channels moved if that gives the shape."""
    arrays = [array]
    if array.ndim >= 3:
        arrays += [np.moveaxis(array, -1, -3), np.moveaxis(array, -3, -1)]
    fitting_arrays = [item for item in arrays if item.shape == shape]
    return fitting_arrays or [array.reshape(shape)]


def _replace_input(side: Side, value: ir.Value, array: np.ndarray) -> list[OpEdit]:
    return side.replace_operand(value, make_constant(np.asarray(array, side[value].dtype)))


def _build_normalization_edits(side: Side, value: ir.Value, numbers: np.ndarray) -> list[OpEdit]:
    step = Preprocessing(side[value].shape, False, *np.split(numbers, 2))
    return side.transform_tensor(value, step.apply)


def _describe_preprocessing(
    problem: Problem,
    value: ir.Value,
    step: Preprocessing,
    edits: list[OpEdit],
    free_parameter_count: int = 0,
) -> Hypothesis:
    detail = t"only the reference preprocesses {value.name!r}, by {step.description}"
    return _make_hypothesis(problem, edits, detail, step.kind, free_parameter_count)


def _make_hypothesis(
    problem: Problem,
    edits: list[OpEdit],
    detail: Statement,
    kind: CauseKind,
    free_parameter_count: int = 0,
) -> Hypothesis:
    statement = t"{problem.input_verdict}: {detail}"
    remedy = "prepare the input as the reference does"
    return Hypothesis(edits, statement, remedy, kind, free_parameter_count, fix_edits=())
