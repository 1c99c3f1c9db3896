"""Choose the runs whose outputs decide one test case.

That is normally the deployed run. An op-by-op run replaces it where an optimizer hides a fault or
amplifies rounding, and where random ops must share their values. It never yields a match for a
runtime that runs only full graphs, since another runtime then runs the ops.
"""

import math

from graphlab.comparison import random_ops, tolerances
from graphlab.comparison.cases import CaseState
from graphlab.comparison.matched_outputs import describe_later_dump
from graphlab.comparison.output_comparison import OutputComparison, OutputMetrics
from graphlab.comparison.output_pairing import Outputs
from graphlab.comparison.reference import DumpReference
from graphlab.comparison.subjects import DeploymentError, GraphSubject, Subject
from graphlab.comparison.tolerances import INCONCLUSIVE, MATCH, MISMATCH
from graphlab.errors import GraphlabError


def run_model(state: CaseState) -> Outputs:
    """Return the model's outputs. Raises GraphlabError if it fails on the feeds."""
    case = state.case
    if state.context.is_unstable:
        return state.model.run_eagerly(case.feeds)
    try:
        return state.model.compute_outputs(case.feeds, case.timeout_seconds)
    except DeploymentError as error:
        if state.model.is_full_graph_only:
            raise
        state.set_status(INCONCLUSIVE, f"it runs only op by op. {error}".rstrip("."))
        return state.model.run_eagerly(case.feeds)


def compare_outputs(state: CaseState, actual: Outputs) -> OutputComparison:
    """Return the comparison that decides the test case. `actual` is from `run_model`."""
    if state.case.expected is None:
        comparison = _compare_with_dumps(state, actual)
    else:
        comparison = _compare_with_reference(state, actual)
    if comparison.status == MATCH and _may_hide_fault(state):
        return _find_hidden_mismatch(state) or comparison
    return comparison


def resolve_extra_outputs(state: CaseState, rows: list[OutputMetrics]) -> list[OutputMetrics]:
    """Return `rows`, with each output that the reference lacks dropped or matched if possible."""
    resolved_rows = []
    for row in rows:
        is_extra = row.reference_output is None
        if is_extra and state.context.ignores_extra_outputs:
            continue
        if not is_extra or row.status != INCONCLUSIVE:
            resolved_rows.append(row)
        elif not state.case.is_variant:
            resolved_rows.append(_match_inner_tensor(state, row))
    return resolved_rows


def _match_inner_tensor(state: CaseState, row: OutputMetrics) -> OutputMetrics:
    """Return a matching row if the extra output equals an inner tensor of the reference."""
    tensor_row = state.match_tensors().rows.get(str(row.output))
    if tensor_row is None or tensor_row.status != "ok" or state.model.is_full_graph_only:
        return row
    if tensor_row.total_rel_l2 <= tolerances.MAX_INNER_TENSOR_ERROR:
        return row._replace(
            reference_output=tensor_row.reference,
            rel_l2=tensor_row.total_rel_l2,
            max_abs=tensor_row.max_abs,
            cosine=tensor_row.cosine,
            max_slice_rel_l2=math.nan,
            status=MATCH,
            reason=None,
        )
    return row


def _compare_with_reference(state: CaseState, actual: Outputs) -> OutputComparison:
    comparison = state.context.compare_outputs(state.case, actual)
    comparison.has_faulty_op = bool(state.matching and state.matching.faults)
    if state.context.has_random_ops and not comparison.is_within_base_tolerance:
        return _compare_with_shared_randomness(state) or comparison
    is_too_noisy = comparison.status == INCONCLUSIVE and comparison.is_unstable
    if is_too_noisy and not state.model.is_eager and not state.model.is_full_graph_only:
        return _compare_without_optimizer(state) or comparison
    return comparison


def _compare_without_optimizer(state: CaseState) -> OutputComparison | None:
    """The deployed run is within a noise that is too wide. Equal op-by-op outputs are a match."""
    comparison = state.compare_eager_outputs()
    if not comparison.is_within_base_tolerance:
        return None
    state.context.is_unstable = True
    state.notes.append(
        f"Rounding alone moves an output by over {tolerances.MAX_NOISE_ERROR:.0%}, "
        "so the errors are those of a run op by op"
    )
    return comparison


def _compare_with_shared_randomness(state: CaseState) -> OutputComparison | None:
    """Compare op-by-op runs in which the model gets the reference's random values.

    Returns None if a random op is itself a mismatch.
    """
    assert isinstance(state.reference, Subject)
    case = state.case
    model, model_feeds = state.model.trace_graph(case.feeds)
    reference, reference_feeds = state.reference.trace_graph(case.feeds)
    run = random_ops.run_with_shared_randomness(model, model_feeds, reference, reference_feeds)
    if run.mismatch_reason:
        state.set_status(MISMATCH, run.mismatch_reason)
        return None
    _reject_full_graph_randomness(state)
    if run.inconclusive_reason:
        state.set_status(INCONCLUSIVE, run.inconclusive_reason)
    state.notes.append("The model ran op by op, on the reference's random draws")
    reference_subject = GraphSubject(reference, is_deployed=False)
    return OutputComparison(
        state.context.comparator,
        case.name,
        reference_feeds,
        actual=GraphSubject(model, is_deployed=False).collect_outputs(run.model_results),
        expected=reference_subject.collect_outputs(run.reference_results),
        run_reference=reference_subject.run_eagerly,
        is_variant=case.is_variant,
        is_baseline=True,
    )


def _reject_full_graph_randomness(state: CaseState) -> None:
    """Make the test case inconclusive if a side's own runtime cannot share random values."""
    for subject in state.context.binding.subjects:
        if subject.is_full_graph_only:
            state.set_status(
                INCONCLUSIVE,
                f"{subject.name} runs only as a full graph, "
                "so its random ops cannot get the same values as the other side's",
            )


def _compare_with_dumps(state: CaseState, actual: Outputs) -> OutputComparison:
    """Set `case.expected` to the dumped tensors that match the outputs, and compare with those."""
    matching = state.match_tensors()
    if matching.error is not None:
        raise matching.error
    matcher = matching.matcher
    assert matcher is not None
    if matcher.random_values:
        _reject_full_graph_randomness(state)
    expected = Outputs({})
    for name, value in matcher.program.outputs.items():
        is_matched = value in matcher.matches and name not in matcher.uncompared_outputs
        if not is_matched or name not in actual.arrays:
            continue
        tensor_match = matcher.matches[value]
        dumped_array = tensor_match.reference_tensor.load_array()
        expected_array = tensor_match.layout.to_model_layout(dumped_array, matcher.shapes[value])
        expected.arrays |= Outputs.from_results({name: expected_array}).arrays
        if matcher.random_values:  # only the matcher's run had the dumped random values
            end_to_end_array = matcher.get_end_to_end_array(value)
            actual.arrays |= Outputs.from_results({name: end_to_end_array}).arrays
    state.case.expected = expected
    state.inconclusive_reason = describe_later_dump(matcher)
    return state.context.compare_outputs(state.case, actual)


def _may_hide_fault(state: CaseState) -> bool:
    """A fusion may ignore a wrong attribute. The file is then wrong on runtimes without it."""
    model = state.model
    if state.case.is_variant or not model.format.optimizer_name:
        return False
    if model.is_eager or model.is_full_graph_only:
        return False
    if _has_same_optimizer(model, state.reference):
        return False
    if state.matching is not None and not state.matching.faults:
        return False
    graph, _ = model.trace_graph(state.case.feeds)
    return not random_ops.find_random_nodes(graph)  # another run would get other random values


def _has_same_optimizer(model: Subject, reference: Subject | DumpReference) -> bool:
    if isinstance(reference, DumpReference) or reference.format.key != model.format.key:
        return False
    return not reference.is_eager and not reference.is_full_graph_only


def _find_hidden_mismatch(state: CaseState) -> OutputComparison | None:
    try:
        comparison = state.compare_eager_outputs()
    except GraphlabError:  # an op may have a kernel only in its fused form
        return None
    if comparison.status != MISMATCH:
        return None
    state.notes.append(
        f"{state.model.format.optimizer_name}'s optimiser hides this fault, "
        "so the errors are those of a run op by op"
    )
    return comparison
