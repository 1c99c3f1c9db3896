"""The model lacks a step, which is inserted before an op or after the last one."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics
from graphlab.comparison.causes import CauseKind
from graphlab.model.traits import Category
from graphlab.root_causes.edits import Hypothesis, OpEdit
from graphlab.root_causes.expressions import Expression, call, make_constant
from graphlab.root_causes.functions import IDENTITY, identify_functions, list_unary_functions
from graphlab.root_causes.hypotheses.wiring import describe_tensor, list_other_tensors
from graphlab.root_causes.preprocessing import find_channel_axis, find_preprocessing
from graphlab.root_causes.problem import Problem
from graphlab.root_causes.relations import TensorPair
from graphlab.root_causes.roles import precedes_softmax
from graphlab.root_causes.sides import Formula, Side
from graphlab.root_causes.solver import solve_parameters
from graphlab.root_causes.statements import Statement

_COMMON_FUNCTIONS = frozenset("relu sigmoid tanh gelu silu softmax logical_not".split())
"""What is tried before each op if there is no reference graph to name the functions."""


class _Step(NamedTuple):
    formula: Formula
    predicate: Statement
    """Says what is wrong with the tensor that needs the step."""
    kind: CauseKind = CauseKind.LOGIC
    free_parameter_count: int = 0


def propose_final_steps(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """A step from the result to the reference's tensor."""
    if side.actual.size == side.target.array.size and side.is_tensor(side.result):
        expected = side.target.array.reshape(side.actual.shape)
        for step in _generate_steps(problem, side.actual, expected):
            yield from _try_step(side, side.result, step)


def propose_reference_steps(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """A step from a tensor that an op reads to a tensor that only the reference has."""
    if problem.reference is None:
        return
    inner_values = [
        item for item in problem.reference.activations if problem.reference.get_producer(item)
    ]
    for value, array in itertools.product(
        side.activations, problem.list_reference_arrays(inner_values).values()
    ):
        if array.size != side[value].size or side.get_producer(value) is not None:
            continue
        expected = problem.get_layout(value).to_model_layout(array, side[value].shape)
        constant = make_constant(np.asarray(expected, side[value].dtype))
        if side.is_solution(side.replace_operand(value, constant)):
            for step in _generate_steps(problem, side[value], constant.array):
                yield from _try_step(side, value, step)


def propose_inner_steps(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """A factor, an epsilon, a function or a residual, before any op."""
    values = [value for value in side.activations if metrics.is_float_array(side[value])]
    for value in values:
        consumer = side.get_consumers(value)[0]
        function = side.get_traits(consumer).function
        if function in ("sqrt", "rsqrt", "div", "log"):
            yield from _solve_scalar_step(side, value, "add", "an epsilon")
        if function == "softmax" or precedes_softmax(side, consumer):
            yield from _solve_scalar_step(side, value, "mul", "an attention scale")
    names = problem.reference_functions if problem.has_reference_graph else _COMMON_FUNCTIONS
    for value in side.activations:
        for unary in list_unary_functions(side[value]):
            if unary is not IDENTITY and (unary.name in names or side[value].dtype == bool):
                yield from _try_step(side, value, _Step(unary.formula, f"lacks {unary.title}"))
    for value in values:
        category = side.get_traits(side.get_consumers(value)[0]).category
        if category not in (Category.VIEW, Category.COPY):
            yield from _solve_scalar_step(side, value, "mul", "a factor")
    for value, other_value in itertools.product(values, list_other_tensors(problem)):
        is_available = side.may_read(side.get_consumers(value)[0], other_value)
        if is_available and side[other_value].shape == side[value].shape:
            yield from _try_step(side, value, _make_binary_step(side, "add", other_value))


def _generate_steps(problem: Problem, x: np.ndarray, y: np.ndarray) -> Iterator[_Step]:
    """Yield the steps that may give `y` from `x`."""
    side = problem.model
    for function in identify_functions(list_unary_functions(x, y), [x], y, side.max_error):
        if function is not IDENTITY:
            predicate: Statement = f"lacks {function.title}, which the reference applies"
            yield _Step(function.formula, predicate, CauseKind.LOGIC, function.free_parameter_count)
    if relation := TensorPair(x, y, side.max_error).find_relation():
        if relation.correction is not None:
            count = relation.free_parameter_count
            yield _Step(relation.correction, relation.predicate, relation.kind, count)
    if find_channel_axis(x.shape) and (step := find_preprocessing(x, y)):
        predicate = f"lacks a step of the reference: {step.description}"
        yield _Step(step.apply, predicate, step.kind, step.mean.size + step.std.size)
    for value in list_other_tensors(problem):
        is_available = side.may_read(side.nodes[0], value)
        if is_available and side[value].dtype == x.dtype and side[value].ndim == x.ndim:
            yield from (_make_binary_step(side, name, value) for name in ("add", "mul"))
    for value, array in problem.reference_constants.items():
        if array.dtype == x.dtype and 1 < array.size <= x.size:
            predicate = t"lacks the addition of the reference's weight {value.name!r}"
            yield _Step(functools.partial(_apply_binary, "add", make_constant(array)), predicate)


def _apply_binary(function: str, operand: Expression | float, x: Expression) -> Expression:
    return call(function, x, operand)


def _make_binary_step(side: Side, function: str, operand: ir.Value) -> _Step:
    noun = "addition of" if function == "add" else "multiplication by"
    formula = functools.partial(_apply_binary, function, side.refer_to(operand))
    return _Step(formula, t"lacks the {noun} {describe_tensor(side, operand)}")


def _solve_scalar_step(
    side: Side, value: ir.Value, function: str, noun: str
) -> Iterator[Hypothesis]:
    def build_edits(numbers: np.ndarray) -> list[OpEdit]:
        formula = functools.partial(_apply_binary, function, numbers.item())
        return side.transform_tensor(value, formula)

    solution = solve_parameters(side, build_edits, [1.0 if function == "mul" else 0.0])
    if solution is not None:
        formula = functools.partial(_apply_binary, function, solution.item())
        predicate = f"lacks {noun} of {solution.item():.6g}"
        yield from _try_step(side, value, _Step(formula, predicate, free_parameter_count=1))


def _try_step(side: Side, value: ir.Value, step: _Step) -> Iterator[Hypothesis]:
    edits = side.transform_tensor(value, step.formula)
    if side.is_solution(edits):
        subject = "the result" if value is side.result else describe_tensor(side, value)
        statement = t"{subject} {step.predicate}"
        remedy = t"correct {subject}, which {step.predicate}"
        yield Hypothesis(edits, statement, remedy, step.kind, step.free_parameter_count)
