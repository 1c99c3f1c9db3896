"""Find the op behind an output mismatch where tensor matching finds no fault or cannot finish."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.comparison import fault_report, metrics
from graphlab.comparison.fault import Fault
from graphlab.comparison.output_error import OutputError
from graphlab.comparison.reference import ModelReference
from graphlab.comparison.tensor_comparator import TensorComparator
from graphlab.comparison.tensor_matcher import TensorMatcher
from graphlab.comparison.tolerances import FLOAT32_EPSILON
from graphlab.errors import GraphlabError
from graphlab.execution.inputs import Feeds
from graphlab.execution.program import OpExecutionError, Program, ValueStore
from graphlab.model import Model
from graphlab.model.arrays import to_host
from graphlab.model.runtime import Fusions

DEPLOYMENT_CAUSE = "only the optimised run is wrong"
DEPLOYMENT_REMEDY = "lower the runtime's optimisation level, and report the fusion to its vendor"
_MAX_RELATIVE_ERROR = 1e6
"""Stands for any larger error, NaN included, so that the ratio of two errors is finite."""


class OpFailure(NamedTuple):
    node: ir.Node
    error: OpExecutionError


class LossGrowth(NamedTuple):
    """The end-to-end errors before and after one op. Records are ordered by `increase`."""

    increase: float
    input_error: float
    output_error: float
    op_name: str


class _ErrorGrowth(NamedTuple):
    value: ir.Value
    origin: ir.Value
    """The first tensor with an error on the path of largest errors to `value`."""
    input_error: float
    output_error: float


def make_fault(model: Model, nodes: Iterable[ir.Node], cause: str, tensor: str = "") -> Fault:
    """Return a fault of `nodes` that has no arrays. `tensor` defaults to their last output."""
    nodes = list(nodes)
    if not tensor and nodes and nodes[-1].outputs:
        tensor = str(nodes[-1].outputs[0].name)
    return Fault(
        ops=[str(node.name) for node in nodes],
        cause=cause,
        tensor=tensor,
        reference="",
        errors=metrics.INCOMPARABLE_METRICS,
        source=find_source_line(model, nodes),
        actual=np.zeros(0),
        expected=np.zeros(0),
    )


def find_source_line(model: Model, nodes: Sequence[ir.Node]) -> str | None:
    """Return the line of user code of the last of `nodes` that has one."""
    for node in reversed(nodes):
        if source_line := model.format.get_source_line(node):
            return source_line
    return None


def find_error_growth(matcher: TensorMatcher) -> Fault | None:
    """Return a fault at the op whose end-to-end error is the largest multiple of its inputs'."""
    growth = _find_largest_growth(matcher)
    if growth is None:
        return None
    value = growth.value
    cause = _describe_growth(matcher, growth)
    if growth.origin is not value:
        reference_name = matcher.matches[growth.origin].reference_tensor.name
        cause += (
            f". It starts within rounding at {growth.origin.name!r}, "
            f"against the reference's {reference_name!r}"
        )
    fault = make_fault(matcher.model, matcher.build_slice(value).nodes, cause, str(value.name))
    actual = matcher.get_end_to_end_array(value)
    assert actual is not None
    fault.actual = to_host(actual)
    fault.expected = to_host(_load_expected_array(matcher, value, actual.shape))
    fault.reference = matcher.matches[value].reference_tensor.name
    fault.errors = metrics.measure_errors(fault.actual, fault.expected)
    return fault


def find_loss_growth(matcher: TensorMatcher) -> LossGrowth | None:
    """Return the op that adds most to the end-to-end error of a lossy model."""
    total_errors = matcher.total_errors
    growths = []
    for value, error in total_errors.items():
        input_values = matcher.build_slice(value).input_values
        producer = value.producer()
        if math.isfinite(error) and producer:
            input_error = max((total_errors.get(source, 0) for source in input_values), default=0)
            growths.append(LossGrowth(error - input_error, input_error, error, str(producer.name)))
    return max(growths, default=None)


def find_fusion_faults(fusions: Fusions, model: Model, feeds: Feeds) -> list[Fault]:
    """Match the graph in `fusions`, which an optimizer made from `model`, with `model` itself."""
    reference = ModelReference(model, feeds)
    matcher = TensorMatcher(fusions.model, feeds, reference, TensorComparator(reference, None))
    matcher.match_tensors()
    kernel_faults = fault_report.localize_faults(matcher)
    if not kernel_faults:
        growth_fault = find_error_growth(matcher)
        kernel_faults = [growth_fault] if growth_fault else []
    return [_map_kernel_fault(fusions, model, fault) for fault in kernel_faults]


def find_failing_op(model: Model, feeds: Feeds) -> OpFailure | None:
    """Run `model` op by op, and return the first op that fails."""
    program = Program.from_model(model)
    values = ValueStore(program, feeds)
    for instruction in program.compute_instructions:
        try:
            for _ in program.execute_instructions(values, [instruction], free=True):
                pass
        except OpExecutionError as error:
            return OpFailure(instruction.node, error)
    return None


def _find_largest_growth(matcher: TensorMatcher) -> _ErrorGrowth | None:
    errors: dict[ir.Value, float] = {}
    origins: dict[ir.Value, ir.Value] = {}
    largest_ratio = 0.0
    largest_growth = None
    for instruction in matcher.program.compute_instructions:
        worst_input = max(instruction.inputs, key=lambda value: errors.get(value, 0), default=None)
        input_error = 0.0 if worst_input is None else errors.get(worst_input, 0.0)
        for value in instruction.outputs:
            error = _measure_end_to_end_error(matcher, value)
            errors[value] = input_error if error is None else error
            if worst_input is not None and input_error:
                origins[value] = origins[worst_input]
            else:
                origins[value] = value
            ratio = errors[value] / max(input_error, FLOAT32_EPSILON)
            if error and ratio > largest_ratio:
                largest_ratio = ratio
                largest_growth = _ErrorGrowth(value, origins[value], input_error, error)
    return largest_growth


def _describe_growth(matcher: TensorMatcher, growth: _ErrorGrowth) -> str:
    if growth.output_error < _MAX_RELATIVE_ERROR:
        return (
            f"the error grows here from {growth.input_error:.2g} to {growth.output_error:.2g}, "
            "in the worst slice"
        )
    instruction = matcher.program.producer[growth.value]
    if matcher.model.dialect.get_traits(instruction.node).function == "div":
        divisor = matcher.get_end_to_end_array(instruction.inputs[-1])
        if divisor is None or not np.all(divisor):
            return "the error grows here to NaN or Inf, through a division by zero"
    return "the error grows here without bound"


def _measure_end_to_end_error(matcher: TensorMatcher, value: ir.Value) -> float | None:
    """Return the relative error of the worst slice, or None if the reference lacks `value`."""
    if value not in matcher.matches or value in matcher.random_values:
        return None
    try:
        actual = matcher.get_end_to_end_array(value)
        if actual is None:
            return _MAX_RELATIVE_ERROR
        expected = _load_expected_array(matcher, value, actual.shape)
        if expected.shape != actual.shape:
            return _MAX_RELATIVE_ERROR
        error = OutputError(metrics.to_real_pairs(actual), metrics.to_real_pairs(expected))
    except GraphlabError, ValueError:  # the end-to-end run fails, or gives another shape
        return _MAX_RELATIVE_ERROR
    return min(error.max_slice_rel_l2, _MAX_RELATIVE_ERROR)


def _load_expected_array(
    matcher: TensorMatcher, value: ir.Value, shape: tuple[int, ...]
) -> np.ndarray:
    """Return the reference's tensor for `value`, in the model's layout."""
    tensor_match = matcher.matches[value]
    return tensor_match.layout.to_model_layout(tensor_match.reference_tensor.load_array(), shape)


def _map_kernel_fault(fusions: Fusions, model: Model, kernel_fault: Fault) -> Fault:
    """Convert a fault of fused kernels to a fault of the ops of `model` that they cover."""
    op_names: list[str] = []
    kernel_types = []
    for kernel_name in kernel_fault.ops:
        op_names += fusions.covered_ops.get(kernel_name, ())
        kernel_types.append(fusions.model.get_node(kernel_name).op_type)
    kernel_list = ", ".join(dict.fromkeys(kernel_types))
    cause = f"{DEPLOYMENT_CAUSE}: the runtime fuses these ops into {kernel_list}"
    fault = make_fault(model, map(model.get_node, dict.fromkeys(op_names)), cause)
    fault.errors = kernel_fault.errors
    fault.actual = kernel_fault.actual
    fault.expected = kernel_fault.expected
    fault.is_deployment_only = True
    fault.remedy = DEPLOYMENT_REMEDY
    return fault
