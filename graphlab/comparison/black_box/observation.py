"""Make a runtime return its inner tensors, by marking them as outputs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from graphlab.comparison import metrics
from graphlab.comparison.black_box.narrow_types import PRODUCT_CATEGORIES, infer_narrow_type
from graphlab.comparison.black_box.probes import Probe, Prober
from graphlab.comparison.black_box.subgraphs import ReferenceRun
from graphlab.comparison.black_box.tensor_checks import TensorCheck, TensorChecker, conform_array
from graphlab.model.constants import find_constant_values
from graphlab.model.graph import get_input_values, get_output_values

MAX_OBSERVED_BYTES = 2**29
"""For the outputs of one call. A graph with more is observed in several parts."""
_MIN_MAJOR_ERROR = 1e-3
_MAX_MINOR_ERROR = 1e-4
"""Beside a major error, a smaller one than this is an approximation, and not the fault."""


class ObservedTensor(NamedTuple):
    errors: metrics.ErrorMetrics
    tolerance: float
    total_rel_l2: float
    is_wrong: bool


@dataclass
class Observer:
    run: ReferenceRun
    prober: Prober
    checker: TensorChecker
    should_infer_precision: bool
    tensors: dict[ir.Value, ObservedTensor] = field(default_factory=dict)
    """The first result for each tensor that `observe_all_tensors` could check."""

    def observe_all_tensors(self, nodes: Sequence[ir.Node]) -> list[TensorCheck] | None:
        """Return the wrong tensors of `nodes`, or None if the runtime returns no inner ones."""
        constant_values = find_constant_values(self.run.op_model, include_generated=True)
        values = [value for value in _list_outputs(nodes) if value not in constant_values]
        wrong_checks = self._observe_tensors(nodes, values, should_record=True)
        # Many runtimes return only floats, and no tensor that they compute when they compile.
        float_values = list(filter(self._is_float_data, values))
        if wrong_checks is None and len(float_values) < len(values):
            wrong_checks = self._observe_tensors(nodes, float_values, should_record=True)
        return wrong_checks

    def observe_layer_inputs(self, nodes: Sequence[ir.Node]) -> list[TensorCheck] | None:
        """Like `observe_all_tensors`, for the inputs of products, which few fusions remove."""
        values: set[ir.Value] = set()
        for node in nodes:
            if self.run.get_traits(node).category in PRODUCT_CATEGORIES:
                values.update(filter(self._is_float_data, get_input_values(node)))
        inner_values = [value for value in _list_outputs(nodes) if value in values]
        return self._observe_tensors(nodes, inner_values) if inner_values else None

    def infer_precision(self, probe: Probe) -> None:
        """Give `checker` the narrow type that the results of `probe` prove, if it has none."""
        if not self.should_infer_precision or self.checker.narrow_type is not None:
            return
        results = {}
        for value, array in probe.results.items():
            expected = self.run.cache[value]
            array = conform_array(array, expected.dtype, expected.shape)
            if array.shape == expected.shape:
                results[value] = array
        self.checker.narrow_type = infer_narrow_type(self.run, probe.subgraph.inputs, results)

    def _observe_tensors(
        self, nodes: Sequence[ir.Node], values: Sequence[ir.Value], *, should_record: bool = False
    ) -> list[TensorCheck] | None:
        value_set = set(values)
        wrong_checks = []
        for part in self._split_by_size(nodes, value_set):
            probe = self.prober.run_subgraph(self.run.select_subgraph(part, value_set))
            if probe.error is not None:
                return None
            self.infer_precision(probe)
            for check in self.checker.check_tensors(probe.subgraph, probe.results):
                if should_record and check.value not in self.tensors:
                    self._record_check(check)
                if check.is_wrong:
                    wrong_checks.append(check)
        if any(check.errors.rel_l2 >= _MIN_MAJOR_ERROR for check in wrong_checks):
            return [check for check in wrong_checks if check.errors.rel_l2 > _MAX_MINOR_ERROR]
        return wrong_checks

    def _record_check(self, check: TensorCheck) -> None:
        total_errors = metrics.measure_errors(check.actual, self.run.cache[check.value])
        self.tensors[check.value] = ObservedTensor(
            check.errors, check.tolerance, total_errors.rel_l2, check.is_wrong
        )

    def _split_by_size(
        self, nodes: Sequence[ir.Node], values: set[ir.Value]
    ) -> Iterator[list[ir.Node]]:
        """Yield consecutive parts of `nodes` with about equal sizes of `values` in them."""
        sizes = [
            sum(self.run.types[value].nbytes or 0 for value in values.intersection(node.outputs))
            for node in nodes
        ]
        total_bytes = sum(sizes)
        part_count = max(1, math.ceil(total_bytes / MAX_OBSERVED_BYTES))
        part: list[ir.Node] = []
        part_bytes = 0
        for node, size in zip(nodes, sizes, strict=True):
            if part_bytes * part_count > total_bytes:
                yield part
                part = []
                part_bytes = 0
            part.append(node)
            part_bytes += size
        yield part

    def _is_float_data(self, value: ir.Value) -> bool:
        return value in self.run.data_values and "float" in str(self.run.types[value].dtype)


def _list_outputs(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    return [value for node in nodes for value in get_output_values(node)]
