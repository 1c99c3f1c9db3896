"""Test a hypothesis on data that it was not fitted to."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics
from graphlab.comparison.reference import MAX_CACHE_BYTES
from graphlab.errors import GraphlabError
from graphlab.execution.activation_cache import ActivationCache
from graphlab.execution.input_roles import InputRole, infer_roles
from graphlab.execution.resizing import make_perturbed_copy
from graphlab.model.types import is_float
from graphlab.root_causes.edits import Hypothesis
from graphlab.root_causes.problem import Problem
from graphlab.root_causes.sides import Side
from graphlab.root_causes.trials import LazyValues, SliceRunner

if TYPE_CHECKING:
    from graphlab.comparison.tensor_matcher import TensorMatcher

_ERROR_MARGIN = 3
"""The limit on the error was derived for the first input."""
_ELEMENTS_PER_PARAMETER = 2
_MIN_FLOAT_ELEMENTS = 2
_MIN_DISCRETE_ELEMENTS = 8
"""Without a second input, so many elements must be right beyond those that a fit accounts for."""


class SecondRun:
    """The reference's tensors for other values of its inputs. They are computed on demand."""

    def __init__(self, matcher: TensorMatcher) -> None:
        reference = matcher.reference
        assert reference.cache is not None and reference.model is not None
        self._matcher = matcher
        feeds = {
            str(value.name): reference.cache[value]
            for value in reference.model.graph.inputs
            if value.const_value is None
        }
        roles = infer_roles(reference.model, feeds)
        other_feeds = {name: _vary_input(data, roles[name]) for name, data in feeds.items()}
        self.cache = ActivationCache(reference.cache.program, other_feeds, MAX_CACHE_BYTES)

    def load_expected_array(self, value: ir.Value, shape: tuple[int, ...]) -> np.ndarray:
        """Return the reference's tensor for the matched `value`, in the model's layout."""
        tensor_match = self._matcher.matches[value]
        reference_value = tensor_match.reference_tensor.value
        assert reference_value is not None
        self.cache.seek_to_producer(reference_value)
        array = metrics.to_array(self.cache.get_dequantized(reference_value))
        assert array is not None
        if not self._matcher.model.format.has_complex_tensors:
            array = metrics.to_real_pairs(array)
        return tensor_match.layout.to_model_layout(array, shape)

    def create_sides(self, problem: Problem) -> tuple[Side, Side | None]:
        """Return the sides of `problem` on this run. Raises GraphlabError if an op fails."""
        matcher = self._matcher
        program = matcher.program

        def load_value(value: ir.Value) -> Any:
            instruction = program.producer.get(value)
            is_constant = problem.model.is_constant(value)
            if value in matcher.matches and not is_constant and matcher.is_replaceable(value):
                first_data = matcher.cache[value]
                array = self.load_expected_array(value, first_data.shape)
                if qparams := matcher.cache.get_qparams(value):
                    array = qparams.quantize_array(array, first_data.dtype)
                array = np.asarray(array, first_data.dtype, order="C")
                return program.runtime.from_numpy(array, value)
            if instruction is None or is_constant:
                return matcher.cache.get_native_tensor(value)
            next(program.execute_instructions(values, [instruction], free=False))
            return values[value]

        values = LazyValues(load_value)
        runner = SliceRunner(problem.model.slice, problem.facts.catalog, values.__getitem__)
        actual = runner.run_edits([], problem.budget)
        if actual is None:
            raise GraphlabError(f"{problem.model.result.name!r} is no tensor.")
        expected = self.load_expected_array(problem.model.result, actual.shape)
        model_side = problem.create_model_side(runner, actual, expected)
        if problem.reference is None:
            return model_side, None
        load_reference_value = self.cache.get_native_tensor
        reference_slice = problem.reference.slice
        return model_side, problem.create_reference_side(
            reference_slice, load_reference_value, actual
        )


class Confirmation:
    """Confirms the hypotheses of one problem. `second_run` is None for dumped tensors."""

    def __init__(self, problem: Problem, second_run: SecondRun | None) -> None:
        self._problem = problem
        self._second_run = second_run

    @functools.cached_property
    def _second_sides(self) -> tuple[Side, Side | None] | None:
        if self._second_run is None:
            return None
        try:
            return self._second_run.create_sides(self._problem)
        except GraphlabError, ValueError, RecursionError:  # other values give other shapes
            return None

    def is_confirmed(self, side: Side, hypothesis: Hypothesis) -> bool:
        """Whether `hypothesis`, which holds on `side`, holds on a second input too."""
        if self._second_sides is None:
            return _is_overdetermined(hypothesis, [side])
        model_side, reference_side = self._second_sides
        second_side = model_side if side is self._problem.model else reference_side
        assert second_side is not None
        result = second_side.runner.run_edits(hypothesis.edits, side.budget)
        if second_side.target.measure_error(result) > _ERROR_MARGIN * side.max_error:
            return False
        if not hypothesis.free_parameter_count:
            return True
        # A flag or a scalar input is not varied, so the second input may be no new evidence.
        is_new = not np.array_equal(second_side.target.array, side.target.array)
        return _is_overdetermined(hypothesis, [side, second_side] if is_new else [side])


def _is_overdetermined(hypothesis: Hypothesis, sides: list[Side]) -> bool:
    """Whether the edits correct more elements than chance or their free parameters could."""
    is_informative = metrics.is_informative(sides[0].target.array)
    min_count = _MIN_FLOAT_ELEMENTS if is_informative else _MIN_DISCRETE_ELEMENTS
    min_count += _ELEMENTS_PER_PARAMETER * hypothesis.free_parameter_count
    return sum(side.target.wrong_element_count for side in sides) >= min_count


def _vary_input(data: Any, role: InputRole) -> Any:
    """Other values within the range of `data`, so that the model still accepts them."""
    if not isinstance(data, np.ndarray) or not data.size:
        return data
    if role is InputRole.INTEGERS and not is_float(data.dtype):
        rng = np.random.default_rng(0)
        return rng.integers(data.min(), data.max(), data.shape, data.dtype, endpoint=True)
    return make_perturbed_copy(data, role, index=1)
