"""A faulty tensor as a search problem: both sides' slices, and how their tensors correspond."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics
from graphlab.comparison.backward_slices import BackwardSlice
from graphlab.comparison.causes import FaultSite
from graphlab.comparison.layouts import Layout, Shape
from graphlab.comparison.matching_tolerances import MIN_HYPOTHESIS_TOLERANCE
from graphlab.comparison.reference import ReferenceTensor
from graphlab.errors import GraphlabError
from graphlab.root_causes.budget import Budget
from graphlab.root_causes.distances import is_within_distance, measure_distance
from graphlab.root_causes.sides import GraphFacts, Side, Target
from graphlab.root_causes.trials import SliceRunner, ValueLoader

if TYPE_CHECKING:
    from graphlab.comparison.tensor_matcher import TensorMatcher

_TOLERANCE_MARGIN = 3
"""The tolerance was derived for the faulty ops, and the edited ones may round differently."""
_MAX_REMAINING_ERROR = 1 / 4
"""An edit that leaves a larger fraction of the error is not the main cause."""
FLOAT32_NOISE = 2e-5
"""Many float32 ops may add up to this error, which is not measured for a large fault."""
_NOISE_FRACTION = 1e-3
"""`FLOAT32_NOISE` applies as far as it is below this fraction of the fault's error."""
_EQUAL_WEIGHT_DISTANCE = 2e-7


class Problem:
    """Raises GraphlabError if the model's slice does not run."""

    def __init__(
        self,
        matcher: TensorMatcher,
        site: FaultSite,
        facts: GraphFacts,
        reference_facts: GraphFacts | None,
    ) -> None:
        self.matcher = matcher
        self.site = site
        self.facts = facts
        self.reference_facts = reference_facts
        self.reference_tensor = site.tensor_match.reference_tensor
        error = site.tensor_match.errors.rel_l2
        self.max_error = max(
            _TOLERANCE_MARGIN * site.tensor_match.tolerance,
            MIN_HYPOTHESIS_TOLERANCE,
            min(FLOAT32_NOISE, _NOISE_FRACTION * error),
        )
        self.max_error = min(self.max_error, _MAX_REMAINING_ERROR * error)
        if site.actual.dtype.kind in "iub":
            self.max_error = 0.0
        runner = SliceRunner(site.model_slice, facts.catalog, matcher.cache.get_native_tensor)
        self.budget = Budget(runner.cost)
        self.model = self.create_model_side(runner, site.actual, site.expected)

    @functools.cached_property
    def reference(self) -> Side | None:
        """None for dumped tensors, and for a tensor that the reference does not compute."""
        reference_slice = self.site.reference_slice
        if reference_slice is None or not reference_slice.nodes:
            return None
        try:
            return self.create_reference_side(
                reference_slice, reference_slice.cache.get_native_tensor, self.site.actual
            )
        except GraphlabError:
            return None

    def create_model_side(
        self, runner: SliceRunner, actual: np.ndarray, expected: np.ndarray
    ) -> Side:
        layout = self.site.tensor_match.layout
        reference_shape = self.reference_tensor.shape
        has_wrong_values = measure_distance(actual, expected) > FLOAT32_NOISE

        def is_valid_shape(shape: Shape) -> bool:
            if shape == actual.shape:
                return has_wrong_values or layout.is_shape_compatible(shape, reference_shape)
            return not layout.axes and layout.is_shape_compatible(shape, reference_shape)

        target = Target(actual, expected, is_valid_shape)
        nodes = self.site.suspect_nodes
        return Side(self.facts, runner, actual, target, self.max_error, self.budget, nodes)

    def create_reference_side(
        self, reference_slice: BackwardSlice, load_value: ValueLoader, actual: np.ndarray
    ) -> Side:
        """Return the side whose edits should give `actual`, the model's tensor."""
        assert self.reference_facts is not None
        runner = SliceRunner(reference_slice, self.reference_facts.catalog, load_value)
        own_result = runner.run_edits([], self.budget)
        if own_result is None or not isinstance(
            runner.get_array(reference_slice.result), np.ndarray
        ):
            raise GraphlabError(f"{reference_slice.result.name!r} of the reference is no tensor.")
        target_array = self.site.tensor_match.layout.to_reference_layout(actual)
        if target_array.size == own_result.size:
            target_array = target_array.reshape(own_result.shape)
        target = Target(own_result, np.asarray(target_array, order="C"), lambda shape: True)
        facts = self.reference_facts
        nodes = reference_slice.nodes
        return Side(facts, runner, own_result, target, self.max_error, self.budget, nodes)

    @property
    def has_reference_graph(self) -> bool:
        return self.reference_facts is not None

    @property
    def reference_functions(self) -> set[str]:
        return self.reference.functions if self.reference else set()

    def list_reference_arrays(self, values: Sequence[ir.Value]) -> dict[ir.Value, np.ndarray]:
        side = self.reference
        return {value: side[value] for value in values if side.is_tensor(value)} if side else {}

    @functools.cached_property
    def reference_constants(self) -> dict[ir.Value, np.ndarray]:
        if self.reference is not None:
            return self.list_reference_arrays(self.reference.constants)
        # An exporter may copy a weight with an op, so that the reference's tensor is itself one.
        value = self.reference_tensor.value
        is_weight = value in self.matcher.reference.constant_values
        return {value: self.site.expected} if value is not None and is_weight else {}

    @functools.cached_property
    def reference_tensors(self) -> dict[ir.Value, np.ndarray]:
        """The constants, and the activations that an exporter may have folded, such as a mask."""
        if self.reference is None:
            return self.reference_constants
        side = self.reference
        inner_values = (value for value in side.activations if side.get_producer(value))
        masks = [value for value in inner_values if not metrics.is_informative(side[value])]
        return self.reference_constants | self.list_reference_arrays(masks)

    @functools.cached_property
    def has_moved_ops(self) -> bool:
        """Whether the reference's slice reads a tensor that the model computes from the result.

        The sides then have their ops in different orders, and neither lacks one.
        """
        last_node = self.model.nodes[0]
        for value in self.reference.activations if self.reference else ():
            values = self.find_model_values(value)
            if values and not any(self.model.may_read(last_node, item) for item in values):
                return True
        return False

    @property
    def input_verdict(self) -> str:
        """What a cause in the input means for the model."""
        is_only_fault = len(self.matcher.faulty_arrays) == 1
        subject = "the model is" if is_only_fault else "these ops are"
        return f"{subject} correct, but the input differs"

    def find_model_values(self, reference_value: ir.Value) -> list[ir.Value]:
        """Return the model's tensors that equal `reference_value`, the latest first."""
        tensor = self.matcher.reference.tensors_by_value.get(reference_value)
        values = self._model_values_by_tensor.get(tensor, []) if tensor else []
        # A faulty tensor of the slice is matched only to what it should be.
        wrong_values = self.matcher.faulty_arrays.keys() & self.model.slice.output_values
        wrong_values.add(self.model.result)
        return [value for value in reversed(values) if value not in wrong_values]

    @functools.cached_property
    def _model_values_by_tensor(self) -> dict[ReferenceTensor, list[ir.Value]]:
        values_by_tensor: dict[ReferenceTensor, list[ir.Value]] = {}
        for value, tensor_match in self.matcher.matches.items():
            values_by_tensor.setdefault(tensor_match.reference_tensor, []).append(value)
        return values_by_tensor

    def get_layout(self, value: ir.Value) -> Layout:
        """Return the layout of a matched tensor of the model, and else that of the result."""
        return self.matcher.matches.get(value, self.site.tensor_match).layout

    def is_validated_weight(self, value: ir.Value) -> bool:
        """Whether the reference's slice has the same weight, as it is or transposed."""
        weight = self.model[value]
        for array in self.reference_constants.values():
            if array.size != weight.size:
                continue
            if is_equal_weight(weight, array) or is_equal_weight(weight.T, array):
                return True
        return False


def is_equal_weight(weight: np.ndarray, other: np.ndarray) -> bool:
    """Whether two stored tensors have the same elements, except for a conversion to float32."""
    return is_within_distance(weight, other, _EQUAL_WEIGHT_DISTANCE)
