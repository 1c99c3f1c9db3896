"""Convert a finished matcher's results to the rows of `Diff.table`."""

import math
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from graphlab.comparison import metrics
from graphlab.comparison.backward_slices import get_dtype_name, get_observed_dtype
from graphlab.comparison.fault import Fault
from graphlab.comparison.reference import Reference
from graphlab.comparison.result import TensorRow
from graphlab.comparison.tensor_comparator import EPSILON_MARGIN, TensorMatch
from graphlab.comparison.tensor_matcher import TensorMatcher
from graphlab.model.graph import get_output_values, get_stored_tensor
from graphlab.model.types import MACHINE_EPSILONS

_UNMEASURED_ERRORS = metrics.ErrorMetrics(
    max_abs=math.nan,
    mean_abs=math.nan,
    rel_l2=math.nan,
    cosine=math.nan,
    sqnr_db=math.nan,
    worst_index=None,
    rms=math.nan,
)


def build_tensor_rows(matcher: TensorMatcher, faults: list[Fault]) -> list[TensorRow]:
    """Return one row for each computed tensor, in execution order."""
    faulty_op_names: set[str] = set()
    for fault in faults:
        faulty_op_names.update(fault.ops)
    rows = []
    for instruction in matcher.program.compute_instructions:
        node = instruction.node
        is_faulty_op = str(node.name) in faulty_op_names
        rows += [
            _build_row(matcher, node, value, is_faulty_op) for value in get_output_values(node)
        ]
    return rows


def _build_row(
    matcher: TensorMatcher, node: ir.Node, value: ir.Value, is_faulty_op: bool
) -> TensorRow:
    tensor_match = matcher.matches.get(value)
    errors = _UNMEASURED_ERRORS
    tolerance = math.nan
    total_error = math.nan
    if tensor_match and value not in matcher.random_values:
        errors = tensor_match.errors
        tolerance = tensor_match.tolerance
        total_error = matcher.total_errors.get(value, math.nan)
    return TensorRow(
        tensor=str(value.name),
        op=str(node.name),
        op_type=node.op_type,
        status=_get_status(matcher, value, is_faulty_op),
        reference=tensor_match.reference_tensor.name if tensor_match else None,
        evidence=_describe_evidence(matcher, value, tensor_match) if tensor_match else None,
        tolerance=tolerance,
        total_rel_l2=total_error,
        **errors.to_table_columns(),
        **_compute_precision_columns(matcher, value),
    )


def _get_status(matcher: TensorMatcher, value: ir.Value, is_faulty_op: bool) -> str:
    if value in matcher.random_values:
        return "random"
    if is_faulty_op or value in matcher.faulty_arrays:
        return "fault"
    return "ok" if value in matcher.matches else "no counterpart"


def _describe_evidence(matcher: TensorMatcher, value: ir.Value, tensor_match: TensorMatch) -> str:
    """Describe why `value` corresponds to the reference tensor of `tensor_match`."""
    if value in matcher.random_values:
        return "both are random draws of one size"
    if value in matcher.faulty_arrays:
        reasons = ["both are outputs" if value.is_graph_output() else "same place in both graphs"]
    elif tensor_match.errors is metrics.EXACT_METRICS:
        reasons = ["equal values"]
    else:
        reasons = ["equal within rounding"]
    reference_tensor = tensor_match.reference_tensor
    if matcher.reference.find_by_name(value.name) is reference_tensor:
        reasons.append("same name")
    if tensor_match.layout.axes:
        reasons.append(f"in another layout, {list(reference_tensor.shape)}")
    elif reference_tensor.shape != matcher.shapes.get(value):
        reasons.append(f"reshaped to {list(reference_tensor.shape)}")
    return ", ".join(reasons)


def _compute_precision_columns(matcher: TensorMatcher, value: ir.Value) -> dict[str, Any]:
    """Return the quantization columns of `value`. A 16-bit float has them too."""
    dtype_name = get_dtype_name(get_observed_dtype(matcher.cache, value))
    tensor_match = matcher.matches.get(value)
    is_empty = tensor_match is not None and 0 in tensor_match.reference_tensor.shape
    if dtype_name not in MACHINE_EPSILONS or tensor_match is None or is_empty:
        return matcher.extra_columns.get(value, {})
    magnitudes = np.abs(tensor_match.reference_tensor.load_array().astype(np.float32))
    max_representable = float(ml_dtypes.finfo(dtype_name).max)
    columns = {
        "clipped": float(np.mean(magnitudes > max_representable)),
        "range_used": min(float(magnitudes.max()) / max_representable, 1),
    }
    max_weight_distance = EPSILON_MARGIN * MACHINE_EPSILONS[dtype_name]
    for input_value in matcher.program.producer[value].inputs:
        if get_stored_tensor(input_value) is None:
            continue
        weight = matcher.cache.get_array(input_value)
        sqnr_db = _measure_weight_sqnr(matcher.reference, weight, max_weight_distance)
        if sqnr_db is not None:
            columns["weight_sqnr_db"] = sqnr_db
    return columns


def _measure_weight_sqnr(
    reference: Reference, weight: np.ndarray, max_distance: float
) -> float | None:
    """Return the SQNR against the reference's weight, or None for a bias or if there is none."""
    if np.ndim(weight) <= 1:
        return None
    orientations = [weight.T, weight] if weight.ndim == 2 else [weight]
    for array in orientations:
        candidates = reference.find_nearest_tensors(array, max_distance)
        distance = min((candidate.distance for candidate in candidates), default=None)
        if distance is not None:
            return -20 * math.log10(distance) if distance else math.inf
    return None
