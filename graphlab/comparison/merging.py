"""Merge the result of a test case into a `Diff`, keeping the worst of each output and tensor."""

import math
from typing import NamedTuple

import numpy as np

from graphlab.comparison import fault_report
from graphlab.comparison.fault import Fault
from graphlab.comparison.output_comparison import OutputComparison, OutputMetrics
from graphlab.comparison.predictions import predict_classes
from graphlab.comparison.result import Diff, TensorRow
from graphlab.comparison.tolerances import SEVERITY
from graphlab.model.types import is_float


class PredictionCounts(NamedTuple):
    total: int
    matching: int


def merge_diff_into(total: Diff, addition: Diff) -> None:
    """Add the test cases of `addition` to `total`."""
    is_variant = all(case.is_variant for case in addition.cases)
    if not is_variant:
        for fault in addition.faults:
            fault.sample += total.samples
    faults = fault_report.merge_faults(total.faults + addition.faults)
    total.faults = _sort_faults(faults, total.rows or addition.rows)
    total.cases += addition.cases
    total.notes += [note for note in addition.notes if note not in total.notes]
    total.inconclusive_reason = total.inconclusive_reason or addition.inconclusive_reason
    total.samples += addition.samples
    total.prediction_count += addition.prediction_count
    total.matching_prediction_count += addition.matching_prediction_count
    for key, result in addition.outputs.items():
        previous_result = total.outputs.get(key, result)
        total.outputs[key] = max(previous_result, result, key=_rank_output_result)
    for name, row in addition.rows.items():
        if not is_variant:
            total.rows[name] = _merge_tensor_rows(total.rows.get(name, row), row)
        elif _is_new_fault(total.rows.get(name), row):
            total.rows[name] = row


def rank_output(row: OutputMetrics) -> tuple[int, float]:
    """Return a key by which the worst output is the largest."""
    return SEVERITY[row.status], _rank_error(row.rel_l2)


def count_predictions(comparison: OutputComparison) -> PredictionCounts:
    """Count the decisions in the first paired output, and those on which both sides agree."""
    complete_pairs = [pair for pair in comparison.pairs if pair.name and pair.reference_name]
    if not complete_pairs:
        return PredictionCounts(total=0, matching=0)
    pair = complete_pairs[0]
    if pair.mismatch_message:
        return PredictionCounts(total=1, matching=0)
    actual = pair.actual
    expected = pair.expected
    if is_float(actual.dtype):
        # Beside float scores, integers are scores too, and not classes.
        expected_scores = expected if is_float(expected.dtype) else expected.astype(float)
        actual = predict_classes(actual)
        expected = predict_classes(expected_scores)
    return PredictionCounts(int(np.size(actual)), int(np.count_nonzero(actual == expected)))


def _sort_faults(faults: list[Fault], rows: dict[str, TensorRow]) -> list[Fault]:
    """Sort `faults` by the position of their last op in `rows`, which are in execution order."""
    index_by_op = {row.op: index for index, row in enumerate(rows.values())}

    def get_op_index(fault: Fault) -> int:
        return index_by_op.get(fault.ops[-1], 0) if fault.ops else 0

    return sorted(faults, key=get_op_index)


def _rank_error(error: float) -> float:
    """Rank NaN, which means that nothing was compared, below every error."""
    return -1 if math.isnan(error) else error


def _rank_output_result(result: tuple[OutputMetrics, bool]) -> tuple[int, bool, float]:
    """Within a status, prefer the user's inputs. A variant's expected output may be near zero."""
    row, is_variant = result
    severity, error = rank_output(row)
    return severity, not is_variant, error


def _rank_tensor_row(row: TensorRow) -> tuple[bool, float]:
    return row.status == "fault", _rank_error(row.rel_l2)


def _is_new_fault(previous_row: TensorRow | None, row: TensorRow) -> bool:
    return previous_row is not None and previous_row.status != "fault" and row.status == "fault"


def _merge_tensor_rows(previous_row: TensorRow, row: TensorRow) -> TensorRow:
    """Return the worse row, with the maximum of each column that does not follow its status."""
    worst_row = max(previous_row, row, key=_rank_tensor_row)
    return worst_row._replace(
        total_rel_l2=float(np.fmax(previous_row.total_rel_l2, row.total_rel_l2)),
        clipped=float(np.fmax(previous_row.clipped, row.clipped)),
        range_used=float(np.fmax(previous_row.range_used, row.range_used)),
    )
