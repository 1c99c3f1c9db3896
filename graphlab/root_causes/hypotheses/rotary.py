"""The conventions of rotary position embeddings: the base, and which elements form a pair."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics
from graphlab.comparison.causes import CauseKind
from graphlab.model.graph import find_ancestors
from graphlab.root_causes.edits import Hypothesis, OpEdit
from graphlab.root_causes.expressions import Expression, OpOutput
from graphlab.root_causes.functions import sample_lines
from graphlab.root_causes.hypotheses.weights import build_weight_edits, list_weights
from graphlab.root_causes.permutations import interleave_groups
from graphlab.root_causes.problem import Problem
from graphlab.root_causes.sides import Side
from graphlab.root_causes.solver import solve_parameters

_COMMON_BASES = (1e4, 5e5, 1e6, 1e5, 1e3, 5e4, 1e2, 2e4, 1.6e5, 5e6, 1e7)
_MIN_WIDTH = 2
_MIN_HEAD_RANK = 3
_CHECKED_POSITION_COUNT = 16
_TABLE_TOLERANCE = 1e-3
"""A table may be stored in 16 bits."""
_NORM_TOLERANCE = 1e-3
_HALVES = "the two halves of each head"
_PAIRS = "interleaved pairs"


class _Table(NamedTuple):
    """A constant that holds the frequencies, or a function of each position times each one."""

    function: np.ufunc | None
    """None for the frequencies themselves."""
    frequency_indices: np.ndarray
    """For each index of the last axis."""
    base: float

    def compute_rows(self, row_count: int, base: float) -> np.ndarray:
        exponents = self.frequency_indices / (self.frequency_indices.max() + 1)
        frequencies = 1 / np.float32(base) ** exponents.astype(np.float32)
        if self.function is None:
            return np.tile(frequencies, (row_count, 1))
        return self.function(np.outer(np.arange(row_count, dtype=np.float32), frequencies))


def propose_rotary_bases(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """Compute all tables of the slice again, from another base."""
    tables = {value: _recognize_table(side[value]) for value in list_weights(side)}
    known_tables = {value: table for value, table in tables.items() if table is not None}
    if not known_tables:
        return
    own_base = next(iter(known_tables.values())).base

    def build_edits(base: float) -> list[OpEdit]:
        replacements = {}
        for value, table in known_tables.items():
            rows = _to_rows(side[value])
            replacements[value] = table.compute_rows(len(rows), base).reshape(side[value].shape)
        return build_weight_edits(side, replacements)

    reference_tables = filter(None, map(_recognize_table, problem.reference_tensors.values()))
    bases = dict.fromkeys([*(table.base for table in reference_tables), *_COMMON_BASES])
    errors = {}
    for base in bases:
        errors[base] = side.measure_error(build_edits(base))
        if errors[base] <= side.max_error:
            break
    base = min(errors, key=errors.__getitem__)
    if errors[base] > side.max_error:
        solution = solve_parameters(side, lambda numbers: build_edits(numbers.item()), [base])
        if solution is None:
            return
        base = solution.item()
    name = next(iter(known_tables)).name
    statement = t"the rotary base is {own_base:.7g} in {name!r}, where the reference has {base:.7g}"
    yield Hypothesis(build_edits(base), statement, f"set the rotary base to {base:.7g}")


def propose_rotary_pairings(problem: Problem, side: Side) -> Iterator[Hypothesis]:
    """Each side rotates pairs of elements, but not the same pairs."""
    rotations = list(_find_rotations(side))
    if not rotations:
        return
    edits = []
    for x, y, pairing in rotations:
        to_pairs = interleave_groups(side[x].shape[-1], 2)
        to_halves = np.argsort(to_pairs)
        # Reorder the input to the model's convention, and the result back.
        before, after = (to_halves, to_pairs) if pairing == _HALVES else (to_pairs, to_halves)
        edits += side.transform_tensor(x, functools.partial(_reorder_elements, before))
        edits.append(side.replace_output(y, _reorder_elements(after, OpOutput(side[y].dtype))))
    if side.is_solution(edits):
        other = _PAIRS if pairing == _HALVES else _HALVES
        statement = f"the rotary embedding rotates {pairing}, where the reference rotates {other}"
        yield Hypothesis(edits, statement, f"rotate {other}", CauseKind.LAYOUT)


def _find_rotations(side: Side) -> Iterator[tuple[ir.Value, ir.Value, str]]:
    """Yield the input, the output and the pairing of each rotary embedding of the slice."""
    if side.functions.isdisjoint({"mul", "rotary_embedding"}):
        return
    covered_nodes: set[ir.Node] = set()
    for node in side.nodes:
        y = side.get_output(node)
        if y is None or node in covered_nodes or not metrics.is_informative(side[y]):
            continue
        if side[y].ndim < _MIN_HEAD_RANK or side[y].shape[-1] % 2:
            continue
        for x in reversed(side.activations):
            if side[x].shape != side[y].shape or not side.may_read(node, x):
                continue
            if pairing := _find_pairing(side[x], side[y]):
                covered_nodes |= find_ancestors([y], functools.partial(operator.is_, x))
                yield x, y, pairing
                break


def _reorder_elements(indices: np.ndarray, x: Expression) -> Expression:
    return x.gather(indices, -1)


def _find_pairing(x: np.ndarray, y: np.ndarray) -> str | None:
    """A rotation keeps the length of each pair. If both pairings do that, it is no rotation."""
    samples = [sample_lines(array, -1).reshape(-1, x.shape[-1]) for array in (x, y)]
    pairings = []
    for pairing, shape, axis in ((_HALVES, (2, -1), 1), (_PAIRS, (-1, 2), 2)):
        norms = [np.linalg.norm(item.reshape(len(item), *shape), axis=axis) for item in samples]
        if metrics.measure_errors(*norms).rel_l2 <= _NORM_TOLERANCE:
            pairings.append(pairing)
    return pairings[0] if len(pairings) == 1 else None


def _to_rows(array: np.ndarray) -> np.ndarray:
    squeezed_array = np.atleast_1d(array.squeeze())
    return squeezed_array.reshape(-1, squeezed_array.shape[-1])


def _recognize_table(array: np.ndarray) -> _Table | None:
    """The second frequency gives the base, which must then give the first rows."""
    if not metrics.is_float_array(array) or array.squeeze().ndim not in (1, 2):
        return None
    rows = _to_rows(array)[:_CHECKED_POSITION_COUNT].astype(float)
    width = rows.shape[1]
    if width < _MIN_WIDTH or rows[0, 0] not in (0, 1):
        return None
    half = np.arange(width // 2)
    layouts = [np.arange(width), np.tile(half, 2), np.repeat(half, 2)]
    functions: dict[np.ufunc | None, np.ufunc] = {None: np.positive}
    if len(rows) > 1:
        functions = {np.cos: np.arccos, np.sin: np.arcsin, np.positive: np.positive}
    for indices, (function, invert) in itertools.product(layouts, functions.items()):
        if len(indices) != width or not indices.max():
            continue
        frequency = invert(rows[min(1, len(rows) - 1), np.argmax(indices == 1)])
        if not 0 < frequency < 1:
            continue
        base = float(f"{math.pow(frequency, -float(indices.max() + 1)):.3g}")
        table = _Table(function, indices, base)
        if np.allclose(table.compute_rows(len(rows), base), rows, atol=_TABLE_TOLERANCE):
            return table
    return None
