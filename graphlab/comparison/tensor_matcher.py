"""Run a model op by op, and match its tensors to the reference's by their values.

After each match the run continues from the reference's data, so errors do not accumulate and each
op shows only its local error. An unmatched tensor is no fault if a matched one is computed from it:
it is an intermediate result of a decomposed op. Where matching stops for good, `resynchronization`
finds the fault, and the run restarts from there.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.comparison import layouts, matched_outputs, metrics, resynchronization
from graphlab.comparison.backward_slices import BackwardSlice
from graphlab.comparison.candidate_ranking import (
    has_identical_sample,
    may_hide_fault,
    rank_candidates,
)
from graphlab.comparison.causes import RootCause
from graphlab.comparison.layouts import IDENTITY_LAYOUT, Shape
from graphlab.comparison.matching_tolerances import NEAR_MATCH_DISTANCE
from graphlab.comparison.reference import (
    MAX_CACHE_BYTES,
    MatchCandidate,
    Reference,
    ReferenceTensor,
)
from graphlab.comparison.tensor_comparator import TensorComparator, TensorMatch
from graphlab.display import iterate_with_progress
from graphlab.errors import GraphlabError
from graphlab.execution.activation_cache import ActivationCache
from graphlab.execution.program import Instruction, Program
from graphlab.model import Model
from graphlab.model.arrays import cast_array, is_array, to_host
from graphlab.model.quantization_params import QuantizationParams

MAX_UNMATCHED_DEPTH = 96
"""A chain of this many unmatched ops starts resynchronization before the outputs are reached."""
MIN_FAULTS_FOR_EARLY_RECOVERY = 3
EARLY_RECOVERY_DEPTH = 24
"""Replaces `MAX_UNMATCHED_DEPTH` with that many faults found, since each repeats these ops."""
_RECOVERY_DEPTH_FACTORS = (1, 2, 4)
"""A failed resynchronization is repeated at these multiples of the depth."""
_MAX_SHAPE_TENSOR_SIZE = 64
"""An uninformative tensor of at most this size is shape arithmetic, which adds no depth."""

EXACT_MATCH_DISTANCE = 1e-5
"""A candidate this close in the search window makes a search of the whole reference needless."""
_FULL_SEARCH_DEPTHS = range(4, 8)
"""At these unmatched depths the window may be wrong. Searching all at each op is quadratic."""
_SEARCH_DISTANCE_MARGIN = 2
"""The distance of a sample may exceed the error of its tensor."""
_SAMPLE_TOLERANCE_MARGIN = 3
"""A candidate whose sample exceeds the base tolerance by more is not loaded and compared."""
_MAX_COMPARED_CANDIDATES = 3
"""Each comparison loads a reference tensor, which may have to be recomputed."""


class TensorMatcher:
    """Matches the tensors of one run of `model` on `feeds` to those of `reference`."""

    def __init__(
        self,
        model: Model,
        feeds: Mapping[str, Any],
        reference: Reference,
        comparator: TensorComparator,
    ) -> None:
        self.model = model
        self.reference = reference
        self.comparator = comparator
        self.program = Program.from_model(model)
        self.cache = ActivationCache(self.program, feeds, MAX_CACHE_BYTES)
        self.matches = comparator.matches
        self.faulty_arrays: dict[ir.Value, np.ndarray] = {}
        """The model's own data for each faulty tensor. `matches` has the expected data."""
        self.random_values: set[ir.Value] = set()
        """The outputs of random ops, whose data is taken from the reference unchecked."""
        self.duplicate_values: set[ir.Value] = set()
        """Tensors that match the same reference tensor as an earlier one, so validate no op."""
        self.informative_values: set[ir.Value] = set()
        """Tensors that cannot match by chance, as a shape or a mask can."""
        self.stale_values: set[ir.Value] = set()
        """Faulty tensors that equal an earlier tensor of the reference."""
        self.fingerprints: dict[ir.Value, int] = {}
        """A hash of each unmatched mask or index tensor."""
        self.shapes: dict[ir.Value, Shape] = {}
        self.total_errors: dict[ir.Value, float] = {}
        """The relative L2 error of each matched tensor in the end-to-end run."""
        self.extra_columns: defaultdict[ir.Value, dict[str, float]] = defaultdict(dict)
        """The quantization columns of `Diff.table`."""
        self.uncompared_outputs: list[str] = []
        self.excluded_values: set[ir.Value] = set()
        """Tensors that are never matched, so that their errors count against their consumers."""
        self.attempted_values: set[ir.Value] = set()
        """Tensors for which resynchronization has already tried substitutes."""
        self.should_measure_total_errors = True
        self.checkpoints: Sequence[ir.Value] = ()
        """Tensors that no output depends on, but that the reference should have too."""
        self._end_to_end_cache = ActivationCache(self.program, feeds, MAX_CACHE_BYTES)
        self._has_replaced_values = False
        """Until a value is replaced, `cache` is itself the end-to-end run."""
        self.last_matched_index = 0
        """The center of the search window among the reference's tensors."""
        self._unmatched_depths: dict[ir.Value, int] = {}
        """The length of the longest chain of unmatched ops that ends in each tensor."""
        self._first_matched_values: dict[ReferenceTensor, ir.Value] = {}

    # Running the model

    def match_tensors(self) -> None:
        """Run the model, and fill `matches` and `faulty_arrays`."""
        for value in self.model.graph.inputs:
            array = self.get_array(value)
            if array is None:
                continue
            if tensor_match := self.find_match(array, self.build_slice(value)):
                self._record_match(value, tensor_match)
        instruction_count = len(self.program.instructions)
        for _ in iterate_with_progress(self._run_instructions(), "Comparing", instruction_count):
            pass

    def _run_instructions(self) -> Iterator[None]:
        """Yield when an instruction has run for the first time. A fault rewinds the run."""
        max_position = 0
        while True:
            while self.cache.position < len(self.program.instructions):
                self._run_next_instruction()
                if self.cache.position > max_position:
                    max_position = self.cache.position
                    yield
            if not self._check_checkpoints() and not matched_outputs.check_outputs(self):
                return

    def _check_checkpoints(self) -> bool:
        """Search for a fault before the unmatched checkpoints. Returns whether that rewound."""
        values = [value for value in self.checkpoints if value not in self.matches]
        return bool(values) and resynchronization.resynchronize_matching(self, values, True)

    def _run_next_instruction(self) -> None:
        instruction = self.program.instructions[self.cache.position]
        try:
            # A lookahead may have cached the outputs before the inputs were replaced.
            self.cache.execute_next_instruction(reuse=False)
        except GraphlabError:
            # An earlier fault may have given an input the wrong shape.
            if resynchronization.resynchronize_matching(self, instruction.inputs, is_final=True):
                return
            raise
        for value in instruction.outputs:
            if self.cache.position <= instruction.index:  # a fault has rewound the run
                return
            if value in self.matches:
                continue
            array = self.get_array(value)
            if array is not None:
                self._match_value(value, array, instruction)
        has_many_faults = len(self.faulty_arrays) >= MIN_FAULTS_FOR_EARLY_RECOVERY
        max_depth = EARLY_RECOVERY_DEPTH if has_many_faults else MAX_UNMATCHED_DEPTH
        if self._get_unmatched_depth(instruction.outputs) / max_depth in _RECOVERY_DEPTH_FACTORS:
            resynchronization.resynchronize_matching(self, instruction.outputs, is_final=False)

    def _match_value(self, value: ir.Value, array: np.ndarray, instruction: Instruction) -> None:
        """Match `value`, an output of `instruction` with the data `array`, if that is possible."""
        if metrics.is_informative(array):
            self.informative_values.add(value)
        tensor_match = self.find_match(array, self.build_slice(value))
        if tensor_match and self._is_coincidence(value, array, tensor_match):
            tensor_match = None
        if tensor_match and tensor_match.is_within_tolerance:
            self.accept_match(value, tensor_match, array)
        elif self.is_random_op(instruction.node):
            self._match_random_value(value, array, instruction)
        elif not (tensor_match and resynchronization.try_near_match(self, value, tensor_match)):
            self._record_unmatched_value(value, array, instruction)

    def _is_coincidence(
        self, value: ir.Value, array: np.ndarray, tensor_match: TensorMatch
    ) -> bool:
        """Return whether `array`, such as zeros, repeats a tensor while its namesake differs."""
        if value in self.informative_values or not metrics.is_float_array(array):
            return False
        named_tensor = self.reference.find_by_name(value.name)
        if named_tensor is None or named_tensor.is_matched or named_tensor.shape != array.shape:
            return False
        return tensor_match.reference_tensor.is_matched

    def _match_random_value(
        self, value: ir.Value, array: np.ndarray, instruction: Instruction
    ) -> None:
        reference_tensor = self._find_random_tensor(value, array)
        if reference_tensor is None:
            self._record_unmatched_value(value, array, instruction)
            return
        if resynchronization.check_random_input(self, instruction, reference_tensor):
            return
        self.random_values.add(value)
        errors = metrics.INCOMPARABLE_METRICS
        tensor_match = TensorMatch(reference_tensor, IDENTITY_LAYOUT, errors, math.inf)
        self.accept_match(value, tensor_match, array)

    def _record_unmatched_value(
        self, value: ir.Value, array: np.ndarray, instruction: Instruction
    ) -> None:
        is_informative = value in self.informative_values
        if not is_informative and array.dtype.kind != "O":
            self.fingerprints[value] = hash((array.shape, array.tobytes()))
        depth = self._get_unmatched_depth(instruction.inputs)
        if is_informative or array.size > _MAX_SHAPE_TENSOR_SIZE:
            depth += 1
        self._unmatched_depths[value] = depth

    def _get_unmatched_depth(self, values: list[ir.Value]) -> int:
        return max((self._unmatched_depths.get(value, 0) for value in values), default=0)

    # Queries

    def get_array(self, value: ir.Value) -> np.ndarray | None:
        """Return the dequantized data of `value`, or None for an optional that has none."""
        return metrics.to_array(self.cache.get_dequantized(value))

    def get_end_to_end_array(self, value: ir.Value) -> np.ndarray | None:
        """Return the data of `value` in a run that takes only random values from the reference."""
        cache = self._end_to_end_cache if self._has_replaced_values else self.cache
        return metrics.to_array(cache.get_dequantized(value))

    def build_slice(self, value: ir.Value) -> BackwardSlice:
        """Return the ops that compute `value` from matched tensors."""
        return BackwardSlice(self.cache, value, self.matches.__contains__)

    def is_random_op(self, node: ir.Node) -> bool:
        return self.program.dialect.is_random(self.model.ir, node)

    def explain_fault(self, model_slice: BackwardSlice) -> RootCause | None:
        """Return the cause of the fault in `model_slice`, if a subclass has a test for it."""
        return None

    # Searching the reference

    def find_match(
        self, array: np.ndarray, model_slice: BackwardSlice, center_index: int | None = None
    ) -> TensorMatch | None:
        """Return a match within tolerance for `array`, or else the best near match, or None.

        With `center_index`, a large reference graph is searched only around that tensor.
        """
        value = model_slice.result
        named_tensor = self.reference.find_by_name(value.name)
        if named_tensor and has_identical_sample(named_tensor, array):  # none can be closer
            tensor_match = self.comparator.compare_tensors(
                array, model_slice, named_tensor, IDENTITY_LAYOUT
            )
            if tensor_match.is_within_tolerance:
                return tensor_match
        candidates = self._search_candidates(value, array, center_index)
        candidates = self._filter_candidates(value, candidates)
        candidates = rank_candidates(candidates, value, array.shape, named_tensor)
        near_match = None
        for candidate in candidates[:_MAX_COMPARED_CANDIDATES]:
            if not self._is_plausible_candidate(candidate, model_slice):
                continue
            tensor_match = self.comparator.compare_tensors(
                array, model_slice, candidate.reference_tensor, candidate.layout
            )
            if tensor_match.is_within_tolerance:
                return tensor_match
            near_match = near_match or tensor_match
        if near_match is None and named_tensor and may_hide_fault(array, named_tensor):
            return self.comparator.compare_tensors(
                array, model_slice, named_tensor, IDENTITY_LAYOUT
            )
        return near_match

    def _search_candidates(
        self, value: ir.Value, array: np.ndarray, center_index: int | None
    ) -> list[MatchCandidate]:
        max_error = max(self.comparator.max_tolerance, NEAR_MATCH_DISTANCE)
        search = functools.partial(
            self.reference.find_nearest_tensors, array, _SEARCH_DISTANCE_MARGIN * max_error
        )
        if not self.reference.is_windowed(array.size):
            return list(search())
        if center_index is not None and self.reference.model is not None:
            return list(search(center_index))
        candidates = list(search(self.last_matched_index))
        if any(candidate.distance <= EXACT_MATCH_DISTANCE for candidate in candidates):
            return candidates
        producer = self.program.producer.get(value)
        # The order of dumps may be arbitrary.
        if producer is None or self.reference.model is None:
            return list(search())
        if self._get_unmatched_depth(producer.inputs) in _FULL_SEARCH_DEPTHS:
            return list(search())
        return candidates

    def _filter_candidates(
        self, value: ir.Value, candidates: list[MatchCandidate]
    ) -> list[MatchCandidate]:
        """Subclasses drop the candidates that the graphs' structure rules out for `value`."""
        return candidates

    def _is_plausible_candidate(
        self, candidate: MatchCandidate, model_slice: BackwardSlice
    ) -> bool:
        if candidate.distance <= NEAR_MATCH_DISTANCE:
            return True
        if model_slice.result in self.program.quantization_table.qparams_by_value:
            return True
        tolerance = self.comparator.compute_base_tolerance(model_slice, candidate.reference_tensor)
        return candidate.distance <= _SAMPLE_TOLERANCE_MARGIN * tolerance

    def _find_random_tensor(self, value: ir.Value, array: np.ndarray) -> ReferenceTensor | None:
        """Return the first unmatched random tensor of the size of `array`, or a dump by name."""
        tensors = list(self.reference.random_tensors)
        if self.reference.model is None:
            tensors += filter(None, [self.reference.find_by_name(value.name)])
        for tensor in tensors:
            if not tensor.is_matched and math.prod(tensor.shape) == array.size:
                return tensor
        return None

    # Recording matches and faults

    def accept_match(
        self,
        value: ir.Value,
        tensor_match: TensorMatch,
        actual: np.ndarray,
        equivalent_value: ir.Value | None = None,
    ) -> None:
        """Record `tensor_match`, and continue the run from the reference's data.

        `equivalent_value` is an earlier tensor with the same real values, and so the same errors.
        """
        self._record_match(value, tensor_match)
        self.shapes[value] = actual.shape
        if equivalent_value is not None:
            self.total_errors[value] = self.total_errors.get(equivalent_value, math.nan)
        elif self._has_replaced_values:
            self.total_errors[value] = self._measure_total_error(value, tensor_match)
        else:
            self.total_errors[value] = tensor_match.errors.rel_l2
        if tensor_match.errors.max_abs and self.is_replaceable(value):
            self._replace_value(value, tensor_match, actual.shape)

    def record_fault(self, value: ir.Value, tensor_match: TensorMatch) -> None:
        """Record `value` as faulty unless it is within tolerance, and rewind the run to it."""
        actual = self.get_array(value)
        assert actual is not None
        if value in self.matches:
            self._reset_value(value)
            self.informative_values.add(value)
            if not value.is_graph_output():
                self.stale_values.add(value)
        if not tensor_match.is_within_tolerance:
            self.faulty_arrays[value] = actual
        self.accept_match(value, tensor_match, actual)
        self.attempted_values.clear()  # this fault may be why a parallel branch did not resume
        for dependent_value in self.cache.invalidate_dependents(value):
            self._reset_value(dependent_value)
        if value in self.program.producer:
            self.cache.position = min(self.cache.position, self.program.producer[value].index)

    def is_replaceable(self, value: ir.Value) -> bool:
        """Return whether `value` is a single tensor that shares no memory with another."""
        if value in self.program.aliased_values:
            return False
        return is_array(self.cache.get_array(value))

    @staticmethod
    def load_replacement(
        tensor_match: TensorMatch,
        shape: Shape,
        dtype: np.dtype[Any],
        qparams: QuantizationParams | None,
    ) -> np.ndarray:
        """Return the reference tensor in the layout, dtype and quantization of the model's."""
        expected = tensor_match.load_expected_array(shape)
        with np.errstate(all="ignore"):
            if qparams:
                return qparams.quantize_array(to_host(expected), dtype)
            return cast_array(expected, dtype)

    def _replace_value(self, value: ir.Value, tensor_match: TensorMatch, shape: Shape) -> None:
        dtype = self.cache.get_array(value).dtype
        qparams = self.cache.get_qparams(value)
        load_array = functools.partial(self.load_replacement, tensor_match, shape, dtype, qparams)
        self.cache.override_value(value, load_array)
        self._has_replaced_values = True
        if value in self.random_values:
            self._end_to_end_cache.override_value(value, load_array)

    def _record_match(self, value: ir.Value, tensor_match: TensorMatch) -> None:
        reference_tensor = tensor_match.reference_tensor
        self.matches[value] = tensor_match
        self._unmatched_depths.pop(value, None)
        if self._first_matched_values.setdefault(reference_tensor, value) is not value:
            self.duplicate_values.add(value)
        elif value in self.informative_values:
            self.last_matched_index = reference_tensor.index
        reference_tensor.is_matched = True

    def _reset_value(self, value: ir.Value) -> None:
        """Remove everything that is recorded about `value`, so that it is matched again."""
        if tensor_match := self.matches.pop(value, None):
            reference_tensor = tensor_match.reference_tensor
            if self._first_matched_values.get(reference_tensor) is value:
                del self._first_matched_values[reference_tensor]
                reference_tensor.is_matched = False
        self.cache.remove_override(value)
        self.faulty_arrays.pop(value, None)
        self.total_errors.pop(value, None)
        self.fingerprints.pop(value, None)
        self._unmatched_depths.pop(value, None)
        self.random_values.discard(value)
        self.duplicate_values.discard(value)
        self.informative_values.discard(value)
        self.stale_values.discard(value)

    def _measure_total_error(self, value: ir.Value, tensor_match: TensorMatch) -> float:
        """Return the relative L2 error of `value` in the end-to-end run, or NaN if it has none."""
        if not self.should_measure_total_errors:
            return math.nan
        try:
            self._end_to_end_cache.seek_to_producer(value)
            actual = metrics.to_array(self._end_to_end_cache.get_dequantized(value))
            if actual is None or value in self.random_values:
                return math.nan
            expected = tensor_match.reference_tensor.load_array()
        except GraphlabError:  # an earlier fault makes the end-to-end run fail
            return math.nan
        layout = tensor_match.layout
        if layout not in layouts.find_candidate_layouts(actual.shape, expected.shape):
            return math.inf
        return metrics.measure_errors(actual, layout.to_model_layout(expected, actual.shape)).rel_l2
