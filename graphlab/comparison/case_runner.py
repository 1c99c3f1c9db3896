"""Run one test case: the outputs decide its status, and then the faults are searched for."""

import copy

from graphlab.comparison import case_faults, case_outputs, merging
from graphlab.comparison.black_box import diff_stages
from graphlab.comparison.cases import CaseState
from graphlab.comparison.result import Diff, TensorRow
from graphlab.errors import GraphlabError
from graphlab.system.atomic_files import WriteError


def run_case(state: CaseState) -> Diff:
    """Run `state.case`, and return its result."""
    case = state.case
    if case.should_match_tensors or case.expected is None:
        state.match_tensors()  # first, while the model's session is still loading
    try:
        actual = case_outputs.run_model(state)
    except WriteError:
        raise
    except GraphlabError as error:
        diff_stages.explain_failure(state, error)
        return _build_diff(state)
    comparison = case_outputs.compare_outputs(state, actual)
    state.rows = case_outputs.resolve_extra_outputs(state, comparison.rows)
    if diff_stages.find_black_boxes(state.context.binding):
        comparison = diff_stages.explain_outputs(state, actual, comparison)
    elif state.matching is not None or case_faults.should_search_faults(state):
        case_faults.find_faults(state, comparison)
    state.comparison = comparison
    diff = _build_diff(state)
    if not case.is_variant:
        counts = merging.count_predictions(comparison)
        diff.prediction_count = counts.total
        diff.matching_prediction_count = counts.matching
    return diff


def _build_diff(state: CaseState) -> Diff:
    case = state.case
    diff = state.context.make_diff(case, state.rows, state.status, state.reason)
    diff.faults = state.faults
    diff.notes = state.notes
    diff.inconclusive_reason = state.inconclusive_reason
    diff.samples = 0 if case.is_variant else 1
    diff.rows = _build_tensor_rows(state)
    if state.faults:
        inputs = copy.deepcopy(state.model.bind_feeds(case.feeds))
        for fault in state.faults:
            fault.test_case = case.name
            fault.inputs = inputs
        case_faults.attribute_output_error(state)
    return diff


def _build_tensor_rows(state: CaseState) -> dict[str, TensorRow]:
    """Return the rows of tensor matching, with "fault" only for the faults that were kept."""
    if state.matching is None:
        return {}
    faulty_ops = set()
    for fault in state.faults:
        faulty_ops.update(fault.ops)
    rows = {}
    for name, row in state.matching.rows.items():
        if row.op in faulty_ops:
            rows[name] = row._replace(status="fault")
        elif row.status == "fault":
            rows[name] = row._replace(status="differs")
        else:
            rows[name] = row
    return rows
