"""The steps that a diff takes for a side whose runtime runs only full graphs."""

import contextlib
import dataclasses
from collections.abc import Iterator

from graphlab.comparison import case_faults, case_outputs, tolerances
from graphlab.comparison.binding import InputBinding
from graphlab.comparison.black_box.case_search import SearchResult, search_runtime
from graphlab.comparison.black_box.narrow_types import NarrowType
from graphlab.comparison.cases import CaseState
from graphlab.comparison.output_comparison import OutputComparison
from graphlab.comparison.output_pairing import Outputs
from graphlab.comparison.precision_loss import describe_largest_losses
from graphlab.comparison.result import Diff
from graphlab.comparison.subjects import GraphSubject
from graphlab.comparison.tolerances import INCONCLUSIVE, LOSSY, MISMATCH
from graphlab.display import format_count
from graphlab.errors import GraphlabError, format_names
from graphlab.model.black_box import MissingOutputsError
from graphlab.system.isolated_function import InterfaceError

_MAX_LISTED_OPS = 2


def find_black_boxes(binding: InputBinding) -> list[GraphSubject]:
    """Return the sides whose runtime runs only full graphs, while another can run their ops."""
    return [
        subject
        for subject in binding.subjects
        if isinstance(subject, GraphSubject) and subject.is_full_graph_only and subject.can_run_ops
    ]


def has_runtime_fault(binding: InputBinding) -> bool:
    return any(subject.usage.has_fault for subject in find_black_boxes(binding))


def explain_failure(state: CaseState, error: GraphlabError) -> None:
    """Record that the model raised `error` on inputs that the reference accepts."""
    subject = state.model
    if subject not in find_black_boxes(state.context.binding):
        case_faults.record_model_failure(state, error)
        return
    assert isinstance(subject, GraphSubject)
    if isinstance(error, InterfaceError):
        raise error
    result = SearchResult()
    if not subject.usage.has_fault and not isinstance(error, MissingOutputsError):
        result = search_runtime(state, subject, error)
    is_explained = bool(result.faults) or subject.usage.has_fault
    if is_explained:
        state.case.should_localize = False
    case_faults.record_model_failure(state, error)
    if is_explained:
        state.faults = []
        state.set_status(MISMATCH, "the runtime fails on inputs that the reference takes")
    _record_search(state, subject, result)
    _replace_tensor_rows(state, subject, result)


def explain_outputs(
    state: CaseState, actual: Outputs, comparison: OutputComparison
) -> OutputComparison:
    """Find the faults of the runtimes and of the model, and return the final comparison."""
    results: dict[GraphSubject, SearchResult] = {}
    for subject in find_black_boxes(state.context.binding):
        outputs = actual if subject is state.model else state.case.expected
        if outputs is None or not _should_search(state, subject):
            results[subject] = SearchResult()
            continue
        result = results[subject] = search_runtime(state, subject, outputs)
        if result.narrow_type and not state.context.comparator.has_narrow_runtime:
            comparison = _compare_as_lossy(state, actual, result.narrow_type)
        if result.narrow_type and result.is_type_inferred:
            _record_inferred_type(state, subject, result, result.narrow_type)
        subject.usage.searched_loss = max(subject.usage.searched_loss or 0, state.loss)
    _find_model_faults(state, comparison, results)
    for subject, result in results.items():
        _record_search(state, subject, result)
        if subject is state.model:
            _replace_tensor_rows(state, subject, result)
    return comparison


@contextlib.contextmanager
def keep_partial_result(binding: InputBinding, diff: Diff) -> Iterator[None]:
    """End the block on an interrupt, if `diff` has cost calls of a black box, and count those."""
    subjects = find_black_boxes(binding)
    try:
        yield
        is_interrupted = any(subject.usage.is_interrupted for subject in subjects)
    except KeyboardInterrupt:
        if not subjects:
            raise
        is_interrupted = True
    if is_interrupted:
        test_cases = format_count(len(diff.cases), "test case")
        diff.inconclusive_reason = f"the diff was interrupted after {test_cases}"
    diff.notes += [_describe_calls(subject) for subject in subjects]


def _should_search(state: CaseState, subject: GraphSubject) -> bool:
    """Each search costs calls, so a later one needs a mismatch or a much larger loss."""
    usage = subject.usage
    if usage.has_fault or usage.is_interrupted:
        return False
    if state.context.has_random_ops and state.status == INCONCLUSIVE:
        return usage.searched_loss is None  # the inner tensors include the runtime's draws
    if not case_faults.should_search_faults(state):
        return False
    if state.is_mismatch or usage.searched_loss is None:
        return True
    max_loss = tolerances.MAX_LOSS_GROWTH * usage.searched_loss
    return state.loss > max(max_loss, tolerances.MIN_SUSPICIOUS_LOSS)


def _compare_as_lossy(
    state: CaseState, actual: Outputs, narrow_type: NarrowType
) -> OutputComparison:
    """Compare the outputs again. This and all later test cases allow for `narrow_type`."""
    comparator = state.context.comparator
    comparator.has_narrow_runtime = True
    comparator.precision = dataclasses.replace(
        comparator.precision,
        epsilons=(*comparator.precision.epsilons, narrow_type.epsilon),
        runtime_epsilon=narrow_type.epsilon,
    )
    comparison = case_outputs.compare_outputs(state, actual)
    state.rows = case_outputs.resolve_extra_outputs(state, comparison.rows)
    return comparison


def _record_inferred_type(
    state: CaseState, subject: GraphSubject, result: SearchResult, narrow_type: NarrowType
) -> None:
    subject.usage.inferred_epsilon = narrow_type.epsilon
    state.notes.append(f"{subject.runtime_name} computes in {narrow_type.name}, as its values show")
    if state.is_mismatch or result.faults:
        return
    narrow_model = dataclasses.replace(subject.model, cache={})
    narrow_model.runtime.machine_epsilon = narrow_type.epsilon
    op_model, _ = subject.trace_graph(state.case.feeds)
    state.notes += describe_largest_losses(narrow_model, op_model, result.rows.values())


def _find_model_faults(
    state: CaseState, comparison: OutputComparison, results: dict[GraphSubject, SearchResult]
) -> None:
    """Where a runtime explains the outputs, only an op that differs is a fault of the model."""
    if state.matching is None and not case_faults.should_search_faults(state):
        return
    is_explained = any(
        result.faults or subject.usage.has_fault or subject.usage.is_interrupted
        for subject, result in results.items()
    )
    if is_explained:
        state.faults = state.match_tensors().faults
    else:
        case_faults.find_faults(state, comparison)


def _record_search(state: CaseState, subject: GraphSubject, result: SearchResult) -> None:
    """Add the faults of `result` to `state`. One makes a lossy test case a mismatch."""
    if result.abort_reason:
        message = f"search for faults of {subject.runtime_name} ended, as {result.abort_reason}"
        state.notes.append(f"The {message}")
        if not result.faults and not state.is_mismatch:
            state.set_status(INCONCLUSIVE, f"the {message}")
    if not result.faults:
        return
    if not state.is_mismatch:
        op_names = format_names(result.faults[0].ops, _MAX_LISTED_OPS)
        state.set_status(MISMATCH, f"{op_names} differs by more than rounding")
        for index, row in enumerate(state.rows):
            if row.status == LOSSY:
                state.rows[index] = row._replace(status=MISMATCH, reason=state.reason)
    if subject is not state.model:
        _attribute_to_reference(state, subject, result)
    state.faults = [*state.faults, *result.faults]
    subject.usage.has_fault = True


def _attribute_to_reference(state: CaseState, subject: GraphSubject, result: SearchResult) -> None:
    """`Fault.ops` names ops of the model, which has those of the reference only in a copy."""
    model = state.model
    is_copy = (
        isinstance(model, GraphSubject) and model.model.nodes.keys() == subject.model.nodes.keys()
    )
    for fault in result.faults:
        location = "" if is_copy or not fault.ops else f" at {format_names(fault.ops)}"
        fault.cause = f"in the reference{location}, {fault.cause}"
        if not is_copy:
            fault.ops = []


def _replace_tensor_rows(state: CaseState, subject: GraphSubject, result: SearchResult) -> None:
    """Tensor matching ran on another runtime, so its rows must not pass for this one's."""
    matching = state.matching
    if matching is None:
        return
    has_other_graph = any(row.status != "ok" or row.rel_l2 > 0 for row in matching.rows.values())
    has_own_errors = bool(result.faults or result.narrow_type)
    if matching.faults or (has_other_graph and not has_own_errors):
        op_model, _ = subject.trace_graph(state.case.feeds)
        state.notes.append(
            f"The tensors were matched on {op_model.runtime.name}, "
            f"since {subject.runtime_name} runs only full graphs"
        )
    else:
        matching.rows = result.rows


def _describe_calls(subject: GraphSubject) -> str:
    usage = subject.usage
    call_count = usage.test_call_count + usage.search_call_count
    note = f"{format_count(call_count, 'call')} of {subject.runtime_name}"
    if usage.search_call_count:
        note += f": {usage.test_call_count:,} for test cases"
        note += f", {usage.search_call_count:,} to search its ops"
    return note
