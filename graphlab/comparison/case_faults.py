"""Find the faults of one test case, and decide whether a differing op makes it a mismatch."""

import contextlib
import dataclasses
import math

from graphlab.comparison import diagnosis, localization, metrics, tolerances
from graphlab.comparison.cases import CaseState, ComparisonCase
from graphlab.comparison.fault import Fault
from graphlab.comparison.output_comparison import OutputComparison, OutputMetrics
from graphlab.comparison.output_pairing import OutputPair, Outputs
from graphlab.comparison.reference import DumpReference
from graphlab.comparison.subjects import GraphSubject, Subject
from graphlab.comparison.tolerances import INCONCLUSIVE, LOSSY, MATCH, MISMATCH
from graphlab.errors import FailureCause, GraphlabError, TimeLimitError, format_names
from graphlab.execution.input_roles import infer_roles
from graphlab.execution.inputs import Feeds
from graphlab.execution.resizing import InputResizer
from graphlab.model.types import is_float

_MAX_LISTED_OPS = 2
_MAX_TRIAL_ERROR = 1e-3
"""At the size that a frozen dimension has, the outputs have at most this relative L2 error."""


def should_search_faults(state: CaseState) -> bool:
    """Return whether the outputs differ by enough to justify matching every tensor."""
    if not state.case.should_localize:
        return False
    max_loss = 0.0
    if state.case.is_variant:
        max_loss = max(
            tolerances.MAX_LOSS_GROWTH * state.context.explained_loss,
            tolerances.MIN_SUSPICIOUS_LOSS,
        )
    return state.is_mismatch or state.loss > max_loss


def find_faults(state: CaseState, comparison: OutputComparison) -> None:
    """Set `state.faults`. A fault that shows in the outputs makes the test case a mismatch."""
    context = state.context
    matching = state.match_tensors()
    if matching.error:
        note = f"The tensors could not be matched op by op. {matching.error}"
        state.notes.append(note.rstrip("."))
    state.faults = matching.faults
    has_generated_inputs = state.case.is_variant or context.binding.is_generated
    if context.comparator.precision.is_calibrated and has_generated_inputs:
        _discard_clipping_faults(state)
    if state.is_mismatch:
        with contextlib.suppress(GraphlabError):  # an untraceable module has no op to name
            _explain_mismatch(state, comparison)
    elif state.faults:
        _evaluate_faults(state, comparison)
    elif matching.error is None:
        context.explained_loss = max(context.explained_loss, state.loss)


def record_model_failure(state: CaseState, error: GraphlabError) -> None:
    """Record that the model raised `error` on inputs that the reference accepts.

    Raises GraphlabError if the failure shows no fault of the model.
    """
    model = state.model
    case = state.case
    state.set_status(MISMATCH, "the model fails on inputs that the reference takes")
    expected = case.expected or Outputs({})
    if isinstance(model, GraphSubject):
        output_names = [str(value.name) for value in model.model.graph.outputs]
    elif case.is_variant:
        output_names = list(expected.arrays)
    else:
        raise error
    can_run_ops = isinstance(model, GraphSubject) and model.can_run_ops
    if not can_run_ops or isinstance(error, TimeLimitError):
        interface_model = state.context.binding.interface_model
        state.faults = [diagnosis.make_fault(interface_model, [], str(error).rstrip("."))]
    elif case.should_localize:
        _localize_failure(state, error)
    for name, reference_name in zip(output_names, expected.arrays, strict=False):
        row = OutputMetrics(
            name,
            expected.get_key(reference_name),
            rel_l2=math.inf,
            max_abs=math.inf,
            cosine=math.nan,
            max_slice_rel_l2=math.inf,
            status=MISMATCH,
            test_case=case.name,
            reason=state.reason,
        )
        state.rows.append(row)


def attribute_output_error(state: CaseState) -> None:
    """Give a single fault all of the outputs' error, unless lower precision adds to that."""
    if len(state.faults) == 1 and not state.context.comparator.precision.is_lossy:
        errors = [row.rel_l2 for row in state.rows if not math.isnan(row.rel_l2)]
        if errors:
            state.faults[0].output_error = max(errors)


def _discard_clipping_faults(state: CaseState) -> None:
    """The ranges of a calibrated model need not hold for inputs that graphlab generated."""
    state.faults = [fault for fault in state.faults if not fault.is_clipping]
    is_too_lossy = state.loss > state.context.comparator.output_tolerance
    if is_too_lossy and not state.faults and not state.case.is_variant:
        state.set_status(
            INCONCLUSIVE,
            "the inputs are random, and the model's ranges were calibrated for others. "
            "Pass real ones",
        )


def _explain_mismatch(state: CaseState, comparison: OutputComparison) -> None:
    matcher = state.match_tensors().matcher
    if not state.faults and comparison.status == MISMATCH:
        state.faults = _explain_output_mismatch(state, comparison)
    if matcher is not None:
        localization.annotate_active_dropouts(matcher, state.faults)
    if state.faults:
        _annotate_frozen_dimension(state, state.faults[0])


def _explain_output_mismatch(state: CaseState, comparison: OutputComparison) -> list[Fault]:
    """Return the faults of a mismatch in which every op agrees with the reference."""
    model = state.model
    reference = state.reference
    graph, _ = model.trace_graph(comparison.feeds)
    output_faults = localization.build_output_faults(graph, comparison)
    if not model.is_eager and _has_eager_agreement(state):
        return localization.explain_deployment_mismatch(model, comparison.feeds, output_faults[0])
    if isinstance(reference, GraphSubject) and reference.is_full_graph_only:
        if _has_eager_agreement(state, eager_reference=reference):
            return [localization.explain_reference_mismatch(reference, output_faults[0])]
    matcher = state.match_tensors().matcher
    return localization.explain_error_growth(comparison, matcher, output_faults)


def _has_eager_agreement(state: CaseState, eager_reference: Subject | None = None) -> bool:
    """Return whether the model's op-by-op outputs agree with the expected ones.

    If `eager_reference` is provided, its op-by-op outputs are the expected ones.
    """
    case = state.case
    try:
        if eager_reference is not None:
            case = dataclasses.replace(case, expected=eager_reference.run_eagerly(case.feeds))
        actual = state.model.run_eagerly(case.feeds)
        return state.context.compare_outputs(case, actual).status in (MATCH, LOSSY)
    except GraphlabError:
        return False


def _evaluate_faults(state: CaseState, comparison: OutputComparison) -> None:
    """An op differs, but no output is a mismatch. Keep the faults only if the outputs show them."""
    float_faults = [
        fault for fault in state.faults if is_float(fault.actual.dtype) and fault.expected.size
    ]
    if _is_fault_decisive(state, has_float_faults=bool(float_faults)):
        _mark_mismatch(state, [row.output for row in state.rows if row.status == LOSSY])
        return
    if not float_faults:
        state.faults = []
        return
    if noisy_indices := comparison.find_outputs_above_noise():
        _mark_mismatch(state, [comparison.pairs[index].name for index in noisy_indices])
        return
    first_fault = float_faults[0]
    is_significant = first_fault.errors.rel_l2 > tolerances.MIN_HIDDEN_FAULT_ERROR
    if is_significant and comparison.has_discrete_or_undefined_output:
        state.faults = float_faults
        state.inconclusive_reason = (
            "an op differs, but the outputs are discrete or empty, "
            "and do not show it on these inputs"
        )
        return
    if is_significant and _is_hidden_by_rounding(state, first_fault):
        state.faults = float_faults
        state.inconclusive_reason = (
            "an op differs, but the rounding of a narrow type hides its effect on these outputs. "
            "Compare both sides in float32"
        )
        return
    state.faults = []
    state.notes.append(f"An op differs, with no effect on any output: {first_fault!r}")


def _is_hidden_by_rounding(state: CaseState, fault: Fault) -> bool:
    """A mask with another fill value has no effect, but other differing values may have one."""
    is_narrow = state.context.comparator.precision.epsilon > tolerances.FLOAT32_EPSILON
    has_output_error = any(row.rel_l2 > 0 for row in state.rows)
    is_mask = fault.expected.min() <= metrics.MASK_FILL_THRESHOLD
    return is_narrow and has_output_error and not is_mask and metrics.is_informative(fault.expected)


def _is_fault_decisive(state: CaseState, *, has_float_faults: bool) -> bool:
    """Return whether `state.faults` make a mismatch, whatever the noise of the outputs is."""
    if state.context.tolerance is not None:
        return True  # the user set a limit for each op
    has_uncompared_output = any(row.status == INCONCLUSIVE for row in state.rows)
    if isinstance(state.reference, DumpReference) and has_uncompared_output:
        return True  # the dumps lack an output, so only the inner tensors can decide
    if not state.loss:
        return False
    errors = (fault.errors.rel_l2 for fault in state.faults)
    return has_float_faults or any(error > tolerances.MIN_DISCRETE_FAULT_ERROR for error in errors)


def _mark_mismatch(state: CaseState, output_names: list[str | None]) -> None:
    """Make the test case and the outputs `output_names` a mismatch, due to the first fault."""
    op_names = format_names(state.faults[0].ops, _MAX_LISTED_OPS)
    state.set_status(MISMATCH, f"{op_names} differs by more than rounding")
    for index, row in enumerate(state.rows):
        if row.output in output_names:
            state.rows[index] = row._replace(status=MISMATCH, reason=state.reason)


def _localize_failure(state: CaseState, error: GraphlabError) -> None:
    case = state.case
    graph, graph_feeds = state.model.trace_graph(case.feeds)
    failure = diagnosis.find_failing_op(graph, graph_feeds)
    state.faults = state.match_tensors().faults
    if not state.faults:
        # A missing kernel is no fault of the model, and dumps do not show that inputs are valid.
        is_unsupported = failure is not None and failure.error.cause is not FailureCause.INPUTS
        if not case.is_variant and (is_unsupported or case.expected is None):
            raise failure.error if failure else error
        state.faults = [localization.explain_failure(graph, failure, error)]
    _annotate_frozen_dimension(state, state.faults[0])


def _annotate_frozen_dimension(state: CaseState, fault: Fault) -> None:
    """Change `fault` to name a constant that replaces a dynamic dimension, if there is one."""
    reference = state.reference
    if not isinstance(state.model, GraphSubject) or not isinstance(reference, Subject):
        return
    binding = state.context.binding
    case = state.case
    declared_shapes = binding.find_declared_shapes(case.feeds)
    roles = infer_roles(binding.interface_model, case.feeds)
    resizer = InputResizer(case.feeds, declared_shapes, roles)
    dimensions = resizer.dimensions
    if case.is_variant:
        dimensions = [item for item in dimensions if item.name in case.varied_dimensions]
    sizes = {dimension.name: dimension.size for dimension in dimensions}
    if not sizes:
        return

    def is_match_at_size(name: str, size: int) -> bool:
        # Dimensions of equal size may be one dimension under several names.
        tied_dimensions = [dimension for dimension in dimensions if dimension.size == sizes[name]]
        resized_feeds = resizer.resize_inputs(dict.fromkeys(tied_dimensions, size))
        return _is_match_on_feeds(state, reference, name, resized_feeds)

    matching = state.match_tensors()
    matcher = matching.matcher or matching.unfinished_matcher
    graph, _ = state.model.trace_graph(case.feeds)
    localization.annotate_frozen_dimension(graph, fault, matcher, sizes, is_match_at_size)


def _is_match_on_feeds(state: CaseState, reference: Subject, name: str, feeds: Feeds) -> bool:
    try:
        case = ComparisonCase(name, feeds, reference.compute_outputs(feeds), is_variant=True)
        actual = state.model.compute_outputs(feeds)
        comparison = state.context.compare_outputs(case, actual)
        # The status of a wrong output costs several more runs, which measure the noise.
        return all(map(_is_near_match, comparison.pairs)) and comparison.status == MATCH
    except GraphlabError:
        return False


def _is_near_match(pair: OutputPair) -> bool:
    if pair.mismatch_message is not None or not is_float(pair.actual.dtype):
        return True  # the status needs no noise
    return metrics.measure_errors(pair.actual, pair.expected).rel_l2 <= _MAX_TRIAL_ERROR
