"""Find where and why the outputs of one test case differ. Nothing here decides a status."""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from graphlab.comparison import (
    control_decisions,
    diagnosis,
    fault_effects,
    fault_report,
    frame_faults,
    metrics,
    random_ops,
    tensor_table,
)
from graphlab.comparison.causes import CauseKind
from graphlab.comparison.control_decisions import Corrections
from graphlab.comparison.fault import Fault
from graphlab.comparison.frozen_dimensions import SizeTest, find_frozen_dimension
from graphlab.comparison.output_comparison import OutputComparison
from graphlab.comparison.quantized_matcher import QuantizedTensorMatcher, has_different_quantization
from graphlab.comparison.reference import DumpReference, ModelReference, Reference
from graphlab.comparison.result import TensorRow
from graphlab.comparison.subjects import GraphSubject, Subject
from graphlab.comparison.tensor_comparator import TensorComparator
from graphlab.comparison.tensor_matcher import TensorMatcher
from graphlab.comparison.tolerances import MISMATCH
from graphlab.errors import GraphlabError
from graphlab.execution.inputs import Feeds
from graphlab.execution.unrolling import DEFAULT_MAX_LOOP_OPS, UnrolledRun, unroll_run
from graphlab.model import Model
from graphlab.model.arrays import to_host
from graphlab.model.cache_names import parse_cache_name
from graphlab.model.graph import find_ancestors, is_constant_op

MAX_CANDIDATE_COUNT = 32
"""The op that causes a wrong shape is searched for among this many before the op that shows it."""
MAX_LOOP_OPS = 50_000
"""A loop is unrolled this far if it is wrong, but not within `DEFAULT_MAX_LOOP_OPS`."""
_MAX_AFFORDABLE_TRIAL_SIZE = 128
"""Constants include the hidden size and the context length, at which a run takes gigabytes."""
_REFERENCE_LOOP_OP_RATIO = 3
MAX_CORRECTED_DECISIONS = 3
"""Each wrong condition costs another matching, on the path that the reference takes."""


@dataclass
class TensorMatching:
    """The result of matching every tensor, op by op."""

    matcher: TensorMatcher | None = None
    faults: list[Fault] = field(default_factory=list)
    rows: dict[str, TensorRow] = field(default_factory=dict)
    error: GraphlabError | None = None
    """Why the matching did not finish."""
    unfinished_matcher: TensorMatcher | None = None
    run: UnrolledRun | None = None
    """The flat graph that `matcher` ran."""
    reference_run: UnrolledRun | None = None


def match_tensors(
    model: Subject,
    reference: Subject | DumpReference,
    feeds: Feeds,
    tolerance: float | None,
    is_repeated: bool = False,
) -> TensorMatching:
    """Match the tensors of both sides on `feeds`. A GraphlabError is returned in the result.

    `is_repeated` omits the weight checks and the total errors, which an earlier matching has.
    """
    match_runs = functools.partial(_match_runs, model, reference, feeds, tolerance, is_repeated)
    max_loop_ops = DEFAULT_MAX_LOOP_OPS
    matching = match_runs(max_loop_ops, {})
    if matching.run and frame_faults.has_truncated_fault(matching.run, matching.faults):
        max_loop_ops = MAX_LOOP_OPS
        matching = match_runs(max_loop_ops, {})
    corrections: Corrections = {}
    while matching.faults and len(corrections) < MAX_CORRECTED_DECISIONS:
        assert matching.matcher is not None and matching.run is not None
        correction = control_decisions.find_correction(
            matching.matcher, matching.run, matching.reference_run, corrections
        )
        if correction is None:
            break
        corrected_matching = match_runs(max_loop_ops, corrections | correction)
        if corrected_matching.error is not None:
            break
        corrections |= correction
        matching = corrected_matching
    return matching


def explain_failure(
    graph: Model, failure: diagnosis.OpFailure | None, full_graph_error: GraphlabError
) -> Fault:
    """Return the fault of a model that fails on inputs that the reference accepts."""
    if failure is None:
        cause = f"only the run of the full graph fails: {full_graph_error}"
        return diagnosis.make_fault(graph, [], cause)
    error = failure.error
    node = graph.nodes.get(error.op_name, failure.node)
    fault = diagnosis.make_fault(graph, [node], f"it {error.detail.rstrip('.')}")
    fault.call_stack = error.call_stack
    fault.iteration = error.iteration
    return fault


def build_output_faults(graph: Model, comparison: OutputComparison) -> list[Fault]:
    """Return a fault at the producer of each mismatching output."""
    indices = _find_mismatch_indices(comparison)
    return [_build_output_fault(graph, comparison, index) for index in indices]


def explain_deployment_mismatch(model: Subject, feeds: Feeds, output_fault: Fault) -> list[Fault]:
    """Return the faults of a model that agrees with the reference op by op, but not as deployed."""
    if not isinstance(model, GraphSubject):
        return [_attribute_to_run(output_fault, "only the compiled run is wrong")]
    with contextlib.suppress(GraphlabError):
        if fusions := model.trace_fusions():
            if fusion_faults := diagnosis.find_fusion_faults(fusions, *model.trace_graph(feeds)):
                return fusion_faults
    if model.is_full_graph_only:
        cause = f"only the full-graph run on {model.model.runtime.name!r} is wrong"
    else:
        cause = diagnosis.DEPLOYMENT_CAUSE
    fault = _attribute_to_run(output_fault, cause)
    fault.is_deployment_only = True
    return [fault]


def explain_reference_mismatch(reference: GraphSubject, output_fault: Fault) -> Fault:
    """Return the fault of a reference that agrees with the model op by op, but not as deployed."""
    runtime_name = reference.model.runtime.name
    cause = f"only the reference's full-graph run on {runtime_name!r} is wrong"
    return _attribute_to_run(output_fault, cause)


def explain_error_growth(
    comparison: OutputComparison, matcher: TensorMatcher | None, output_faults: list[Fault]
) -> list[Fault]:
    """Return the fault of the op that amplifies the error most, or else `output_faults`."""
    is_structural = all(map(comparison.is_structural, _find_mismatch_indices(comparison)))
    if matcher is not None and not is_structural:
        if growth_fault := diagnosis.find_error_growth(matcher):
            return frame_faults.relocate_faults(matcher.model, [growth_fault])
    return fault_report.merge_faults(output_faults)


def annotate_frozen_dimension(
    graph: Model,
    fault: Fault,
    matcher: TensorMatcher | None,
    sizes: Mapping[str, int],
    is_match_at_size: SizeTest,
) -> None:
    """Move `fault` to an earlier op that has a constant in place of a dynamic dimension, if any."""
    is_decoder = any(parse_cache_name(str(value.name)) for value in graph.graph.inputs)
    has_right_shape = fault.actual.size > 0 and fault.actual.shape == fault.expected.shape
    # Each trial of a decoder takes seconds, and a fixed length shows there as a wrong shape.
    if fault.call_stack or (is_decoder and has_right_shape):
        return
    faulty_values: list[ir.Value] = []
    for op_name in fault.ops:
        if op_name in graph.nodes:
            faulty_values += graph.get_node(op_name).outputs
    ancestors = find_ancestors(faulty_values, lambda value: _is_validated(matcher, value))
    nodes = [node for node in graph.graph if node in ancestors and not is_constant_op(node)]

    def try_size(name: str, size: int) -> bool:
        is_large = size > max(_MAX_AFFORDABLE_TRIAL_SIZE, sizes[name])
        if is_large and (is_decoder or has_right_shape):
            return False
        return is_match_at_size(name, size)

    candidate_nodes = nodes[-MAX_CANDIDATE_COUNT:]
    frozen = find_frozen_dimension(graph, candidate_nodes, sizes, try_size, has_right_shape)
    if frozen is None:
        return
    fault.ops = [str(node.name) for node in frozen.nodes]
    fault.source = diagnosis.find_source_line(graph, frozen.nodes) or fault.source
    _replace_cause(
        fault,
        f"dimension {frozen.name!r} is dynamic in the input's shape, but constant "
        f"{frozen.constant.name!r} fixes it at {frozen.size}, "
        f"so the model is wrong at {frozen.name}={sizes[frozen.name]}",
    )


def annotate_active_dropouts(matcher: TensorMatcher, faults: list[Fault]) -> None:
    """Change the cause of each of `faults` that is due to a dropout in training mode."""
    dropout_names = set(random_ops.find_active_dropouts(matcher.model))
    reference_model = matcher.reference.model
    reference_dropout_names = []
    if reference_model:
        reference_dropout_names = random_ops.find_active_dropouts(reference_model)
    for fault in faults:
        if not dropout_names.isdisjoint(fault.ops):
            fault.ops = [name for name in fault.ops if name in dropout_names]
            _replace_cause(
                fault,
                "this Dropout is active, as in training mode, and the reference has no such draw",
            )
            continue
        reference_tensor = matcher.reference.find_by_name(fault.reference)
        node = reference_tensor.node if reference_tensor else None
        if node and node.name in reference_dropout_names:
            _replace_cause(
                fault,
                f"the reference has an active Dropout here, as in training mode: {node.name!r}",
            )


def _match_runs(
    model: Subject,
    reference: Subject | DumpReference,
    feeds: Feeds,
    tolerance: float | None,
    is_repeated: bool,
    max_loop_ops: int,
    corrections: Corrections,
) -> TensorMatching:
    """Unroll a run of each side, and match the two flat graphs."""
    matcher = None
    try:
        graph, graph_feeds = model.trace_graph(feeds)
        run = unroll_run(graph, graph_feeds, max_loop_ops, corrections)
        tensors, reference_run = _run_reference(reference, feeds, graph, max_loop_ops)
        matcher = _create_matcher(run.model, graph_feeds, tensors, tolerance)
        if isinstance(matcher, QuantizedTensorMatcher):
            # Another path through the bodies may read other weights.
            matcher.should_check_weights = not is_repeated or bool(run.calls)
        matcher.should_measure_total_errors = not is_repeated
        matcher.checkpoints = [*run.unread_values, *control_decisions.list_values(run, corrections)]
        matcher.match_tensors()
        faults = control_decisions.build_faults(matcher, run, reference_run, corrections)
        faults += fault_report.localize_faults(matcher)
        rows = tensor_table.build_tensor_rows(matcher, faults)
        faults = frame_faults.relocate_faults(run.model, faults)
        faults = frame_faults.drop_repeated_faults(run, faults)
        fault_effects.attach_output_errors(matcher, graph_feeds, faults)
    except GraphlabError as error:
        return TensorMatching(error=error, unfinished_matcher=matcher)
    return TensorMatching(
        matcher,
        faults,
        {row.tensor: row for row in frame_faults.relocate_rows(run, rows)},
        run=run,
        reference_run=reference_run,
    )


def _run_reference(
    reference: Subject | DumpReference, feeds: Feeds, graph: Model, max_loop_ops: int
) -> tuple[Reference, UnrolledRun | None]:
    """Return the tensors that `graph` is matched against. Dumps have no run."""
    if isinstance(reference, DumpReference):
        reference.reset_matches()
        return reference, None
    reference_graph, reference_feeds = reference.trace_graph(feeds)
    # The model's last unrolled iteration must have a counterpart, even if it has fewer ops.
    run = unroll_run(reference_graph, reference_feeds, _REFERENCE_LOOP_OP_RATIO * max_loop_ops)
    splits_complex = not graph.format.has_complex_tensors
    return ModelReference(run.model, reference_feeds, splits_complex), run


def _create_matcher(
    graph: Model, feeds: Feeds, reference: Reference, tolerance: float | None
) -> TensorMatcher:
    if has_different_quantization(graph, reference.model):
        return QuantizedTensorMatcher(graph, feeds, reference, tolerance)
    return TensorMatcher(graph, feeds, reference, TensorComparator(reference, tolerance))


def _is_validated(matcher: TensorMatcher | None, value: ir.Value) -> bool:
    """Return whether `value` has the reference's shape and data, and not by chance."""
    if matcher is None:
        return False
    value = matcher.model.values.get(str(value.name), value)  # the matcher may have run a copy
    if value not in matcher.matches:
        return False
    if value in matcher.faulty_arrays or value not in matcher.informative_values:
        return False
    return matcher.matches[value].reference_tensor.shape == matcher.shapes.get(value)


def _find_mismatch_indices(comparison: OutputComparison) -> list[int]:
    return [index for index, row in enumerate(comparison.rows) if row.status == MISMATCH]


def _build_output_fault(graph: Model, comparison: OutputComparison, index: int) -> Fault:
    pair = comparison.pairs[index]
    row = comparison.rows[index]
    value_name = comparison.actual.sources.get(str(pair.name), "")
    producer = graph.values[value_name].producer() if value_name in graph.values else None
    nodes = [producer] if producer else []
    tensor_name = value_name or str(pair.reference_name)
    fault = diagnosis.make_fault(graph, nodes, str(row.reason), tensor_name)
    fault.reference = str(row.reference_output)
    fault.actual = to_host(pair.actual)
    fault.expected = to_host(pair.expected)
    if comparison.is_swapped(index):
        fault.cause_kind = CauseKind.LAYOUT
    if pair.mismatch_message is None:
        fault.errors = metrics.measure_errors(pair.actual, pair.expected)
    return fault


def _attribute_to_run(output_fault: Fault, cause: str) -> Fault:
    """Change `output_fault` to a fault of a whole run, in which no op is at fault."""
    output_fault.ops = []
    _replace_cause(output_fault, f"{cause}: one op after the other, the outputs match")
    return output_fault


def _replace_cause(fault: Fault, cause: str) -> None:
    fault.cause = cause
    fault.cause_kind = CauseKind.LOGIC
    fault.is_clipping = False
    fault.is_deployment_only = False
    fault.fix = fault.remedy = fault.mistake = None
    fault.ruled_out = []
