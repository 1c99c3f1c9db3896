"""A weight has wrong values."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics
from graphlab.comparison.causes import CauseKind
from graphlab.model.traits import Category
from graphlab.root_causes.distances import estimate_distance
from graphlab.root_causes.edits import Hypothesis, OpEdit
from graphlab.root_causes.parameter_values import is_small_constant
from graphlab.root_causes.permutations import generate_pair_orders, solve_channel_order
from graphlab.root_causes.problem import Problem, is_equal_weight
from graphlab.root_causes.relations import generate_misread_arrays
from graphlab.root_causes.sides import Side
from graphlab.root_causes.solver import solve_channel_vectors, solve_parameters
from graphlab.root_causes.statements import Statement, format_value, join_statements
from graphlab.root_causes.symptoms import describe_difference

type Replacements = Mapping[ir.Value, np.ndarray]

_MAX_COUNTERPARTS = 4
_SOLVED_WEIGHT_TOLERANCE = 1e-4
"""A weight that is solved for carries the rounding errors of the ops that it was solved through."""
_MAX_SUBSET_WEIGHTS = 6
_MAX_FUSED_BLOCKS = 4
"""One matrix may hold the projections of queries, keys and values, or the gates of an LSTM."""


def propose_reference_weights(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """The reference's weights in place of those that it lacks: one, or else several."""
    weights = [value for value in list_weights(side) if not _has_equal_counterpart(problem, value)]
    counterparts = {value: _list_counterparts(problem, side[value]) for value in weights}
    for value, arrays in counterparts.items():
        yield from try_weights(problem, side, ({value: array} for array in arrays))
    weights = [value for value in weights if counterparts[value]][:_MAX_SUBSET_WEIGHTS]
    for count in range(2, len(weights) + 1):
        for subset in itertools.combinations(weights, count):
            choices = itertools.product(*(counterparts[value][:2] for value in subset))
            replacements = (dict(zip(subset, arrays, strict=True)) for arrays in choices)
            yield from try_weights(problem, side, replacements)


def propose_folded_weights(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """The reference's weight with a factor for each channel, as after folding a batch norm."""
    if problem.reference_functions.isdisjoint({"batch_norm", "mul", "div"}):
        return
    for value in _list_matrices(problem, side):
        for array in _list_counterparts(problem, side[value]):
            yield from _solve_channels(problem, side, {value: array})


def propose_rearranged_weights(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """The weight's own values in another order."""
    weights = sorted(list_weights(side), key=lambda value: -side[value].size)
    yield from try_weights(problem, side, _generate_solved_orders(side, weights))
    for generate_arrays in (_generate_mirrored_arrays, _generate_reordered_arrays):
        for value in weights:
            arrays = generate_arrays(side[value])
            yield from try_weights(problem, side, ({value: array} for array in arrays))


def propose_scaled_weights(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """One factor or one offset for a whole weight."""
    weights = _list_unvalidated_weights(problem, side)
    for operation, start in ((np.multiply, 1.0), (np.add, 0.0)):
        for value in weights:
            build_edits = functools.partial(_build_uniform_edits, side, value, operation)
            solution = solve_parameters(side, build_edits, [start])
            if solution is not None:
                array = operation(side[value], solution.astype(side[value].dtype))
                yield make_weight_hypothesis(problem, side, {value: array}, 1)


def propose_solved_channels(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """Any other vector, such as a bias, or a factor for each output channel of a matrix."""
    weights = _list_unvalidated_weights(problem, side)
    vectors = [value for value in weights if side[value].squeeze().ndim == 1]
    hypotheses: list[Hypothesis] = []
    for value in vectors:
        hypotheses += _solve_channels(problem, side, {value: side[value]})
    # The bias and the mean of a batch norm can stand in for each other, so neither is proven.
    if len(hypotheses) == 1:
        yield hypotheses[0]
    if hypotheses:
        return
    for value in _list_matrices(problem, side):
        yield from _solve_channels(problem, side, {value: side[value]})
        for vector in vectors:
            yield from _solve_channels(
                problem, side, {item: side[item] for item in (value, vector)}
            )


def list_weights(side: Side) -> list[ir.Value]:
    return [value for value in side.constants if not is_small_constant(side, value)]


def try_weights(
    problem: Problem, side: Side, candidates: Iterable[Replacements]
) -> Iterator[Hypothesis]:
    for replacements in candidates:
        if side.is_solution(build_weight_edits(side, replacements)):
            yield make_weight_hypothesis(problem, side, replacements)


def build_weight_edits(side: Side, replacements: Replacements) -> list[OpEdit]:
    return [edit for item in replacements.items() for edit in side.replace_constant(*item)]


def make_weight_hypothesis(
    problem: Problem, side: Side, replacements: Replacements, free_parameter_count: int = 0
) -> Hypothesis:
    tolerance = max(side.max_error, _SOLVED_WEIGHT_TOLERANCE) if free_parameter_count else 0
    statements = []
    kinds = []
    for value, array in replacements.items():
        predicate, kind = _describe_weight(problem, side[value], array, tolerance)
        statements.append(t"weight {value.name!r} {predicate}")
        kinds.append(kind)
    names = join_statements([t"{value.name!r}" for value in replacements], " and ")
    return Hypothesis(
        build_weight_edits(side, replacements),
        join_statements(statements, "; "),
        t"correct weight {names} where it is loaded or converted",
        kinds[0],
        free_parameter_count,
    )


def _describe_weight(
    problem: Problem, actual: np.ndarray, expected: np.ndarray, tolerance: float
) -> tuple[Statement, CauseKind]:
    predicate, kind = describe_difference(actual, expected, tolerance)
    if predicate:
        return predicate, kind
    if not metrics.is_informative(expected):
        count = np.count_nonzero(actual != expected)
        return f"is a mask or a table that differs in {count:,} of {actual.size:,} elements", kind
    for array in (actual, actual.T):
        for candidate in problem.matcher.reference.find_nearest_tensors(array, max_distance=0):
            return t"has the values of the reference's {candidate.reference_tensor.name!r}", kind
    if actual.size <= _MAX_COUNTERPARTS:
        return f"is {format_value(actual)}, where the reference has {format_value(expected)}", kind
    error = metrics.measure_errors(actual, expected).rel_l2
    return f"differs from the reference's by {error:.0%}" if error > 0.01 else "differs", kind


def _list_unvalidated_weights(problem: Problem, side: Side) -> list[ir.Value]:
    weights = (value for value in list_weights(side) if metrics.is_float_array(side[value]))
    return [value for value in weights if not problem.is_validated_weight(value)]


def _list_matrices(problem: Problem, side: Side) -> list[ir.Value]:
    matrices = []
    for value in _list_unvalidated_weights(problem, side):
        category = side.get_traits(side.get_consumers(value)[0]).category
        is_product = category in (Category.CONVOLUTION, Category.MATRIX_PRODUCT)
        if is_product and side[value].ndim > 1:
            matrices.append(value)
    return matrices


def _has_equal_counterpart(problem: Problem, value: ir.Value) -> bool:
    weight = problem.model[value]
    arrays = problem.reference_constants.values()
    return any(array.size == weight.size and is_equal_weight(weight, array) for array in arrays)


def _list_counterparts(problem: Problem, weight: np.ndarray) -> list[np.ndarray]:
    """Return the reference's tensors in the shape of `weight`, the most similar first."""
    arrays: list[np.ndarray] = []
    for array in problem.reference_tensors.values():
        if array.size == weight.size:
            arrays += _generate_orientations(array, weight.shape)
        elif array.ndim and array.size % weight.size == 0:
            block_count = array.size // weight.size
            if block_count <= _MAX_FUSED_BLOCKS and len(array) % block_count == 0:
                for block in np.split(array, block_count):
                    arrays += _generate_orientations(block, weight.shape)
    arrays = [array for array in arrays if not is_equal_weight(weight, array)]
    arrays.sort(key=functools.partial(estimate_distance, weight))
    return arrays[: 2 * _MAX_COUNTERPARTS]


def _generate_orientations(array: np.ndarray, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Formats disagree on the orientation of a matrix, and on where a filter has its channels."""
    if array.squeeze().shape == np.empty(shape, bool).squeeze().shape or array.ndim != 2:
        yield array.reshape(shape)
    if array.ndim == 2 and array.T.size == array.size and array.T.shape == shape[-2:]:
        yield array.T.reshape(shape)
    if array.ndim > 2:
        for channel_axis in (1, 0):  # a depthwise filter has its channels on axis 0
            for source, destination in ((channel_axis, -1), (-1, channel_axis)):
                moved_array = np.moveaxis(array, source, destination)
                if moved_array.shape == shape:
                    yield moved_array


def _generate_mirrored_arrays(array: np.ndarray) -> Iterator[np.ndarray]:
    axes = [axis for axis, size in enumerate(array.shape) if size > 1]
    for first_axis, second_axis in itertools.combinations(axes, 2):
        if array.shape[first_axis] == array.shape[second_axis]:
            yield array.swapaxes(first_axis, second_axis)
    if array.ndim > 3:
        yield np.flip(array, (-2, -1))
    yield from (np.flip(array, axis) for axis in axes)


def _generate_reordered_arrays(array: np.ndarray) -> Iterator[np.ndarray]:
    yield from (misread_array for _, misread_array in generate_misread_arrays(array))
    for axis, size in enumerate(array.shape):
        if size % 2 == 0:
            yield np.roll(array, size // 2, axis)
        if array.ndim <= 2:
            yield from (array.take(order, axis) for _, order in generate_pair_orders(size))


def _generate_solved_orders(side: Side, weights: Sequence[ir.Value]) -> Iterator[Replacements]:
    """If the result has the right channels in another order, the weights may have them so."""
    if side.actual.shape != side.target.array.shape or not metrics.is_float_array(side.actual):
        return
    for axis in _list_channel_axes(side.actual):
        other_axes = tuple(item for item in range(side.actual.ndim) if item != axis)
        actual, expected = side.actual, side.target.array
        if side.actual.size > side.actual.shape[axis]:  # a bias may have kept its order
            actual = actual - actual.mean(other_axes, keepdims=True)
            expected = expected - expected.mean(other_axes, keepdims=True)
        sources = solve_channel_order(actual, expected, axis)
        if sources is None or len(set(sources)) != len(sources):
            continue
        options = [
            (value, side[value].take(sources, weight_axis))
            for value in weights
            for weight_axis, size in enumerate(side[value].shape)
            if size == len(sources)
        ]
        yield from (dict([option]) for option in options)
        if len(dict(options)) > 1:
            yield dict(options)
            yield dict(reversed(options))


def _list_channel_axes(array: np.ndarray) -> list[int]:
    """The last axis, or the second, or without a batch axis the first."""
    axes = dict.fromkeys(axis for axis in (array.ndim - 1, 1, 0) if 0 <= axis < array.ndim)
    return [axis for axis in axes if array.shape[axis] > 1]


def _build_uniform_edits(
    side: Side, value: ir.Value, operation: np.ufunc, numbers: np.ndarray
) -> list[OpEdit]:
    return side.replace_constant(value, operation(side[value], numbers.astype(side[value].dtype)))


def _solve_channels(problem: Problem, side: Side, bases: Replacements) -> Iterator[Hypothesis]:
    """Solve for a factor per channel of the matrix in `bases`, and for each vector itself."""
    if side.actual.shape != side.target.array.shape:
        return
    for axis in _list_channel_axes(side.actual):
        channel_count = side.actual.shape[axis]
        for weight_axis in _list_weight_axes(list(bases.values()), channel_count):
            start = [_get_start_row(base, channel_count) for base in bases.values()]
            build_edits = functools.partial(_build_channel_edits, side, bases, weight_axis)
            solution = solve_channel_vectors(side, build_edits, np.array(start), axis)
            if solution is not None:
                replacements = _build_channel_weights(bases, weight_axis, solution)
                yield make_weight_hypothesis(problem, side, replacements, solution.size)


def _list_weight_axes(bases: list[np.ndarray], channel_count: int) -> list[int]:
    """Return the axes of the first weight that may have the channels. The others are vectors."""
    first_base, *vectors = bases
    if any(vector.size != channel_count for vector in vectors):
        return []
    if first_base.size == channel_count:
        return [0]
    axes = dict.fromkeys([0, first_base.ndim - 1])
    return [axis for axis in axes if first_base.shape[axis] == channel_count]


def _get_start_row(base: np.ndarray, channel_count: int) -> np.ndarray:
    return base.ravel() if base.size == channel_count else np.ones(channel_count)


def _build_channel_edits(
    side: Side, bases: Replacements, axis: int, rows: np.ndarray
) -> list[OpEdit]:
    return build_weight_edits(side, _build_channel_weights(bases, axis, rows))


def _build_channel_weights(bases: Replacements, axis: int, rows: np.ndarray) -> Replacements:
    replacements = {}
    for (value, base), row in zip(bases.items(), rows.astype(np.float32), strict=True):
        if base.size == row.size:
            replacements[value] = row.reshape(base.shape)
        else:
            replacements[value] = base * row.reshape(-1, *(1,) * (base.ndim - 1 - axis))
    return replacements
