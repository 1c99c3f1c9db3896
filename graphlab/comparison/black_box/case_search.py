"""Search for the runtime's faults in one test case of a diff."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from graphlab.comparison import tolerances
from graphlab.comparison.black_box.faults import FaultBuilder
from graphlab.comparison.black_box.narrow_types import NarrowType, get_narrow_type
from graphlab.comparison.black_box.observation import Observer
from graphlab.comparison.black_box.probes import Probe, Prober
from graphlab.comparison.black_box.search import FaultSearch
from graphlab.comparison.black_box.subgraphs import ReferenceRun
from graphlab.comparison.black_box.tensor_checks import TensorChecker
from graphlab.comparison.cases import CaseState
from graphlab.comparison.fault import Fault
from graphlab.comparison.output_pairing import Outputs
from graphlab.comparison.result import TensorRow
from graphlab.comparison.subjects import GraphSubject
from graphlab.display import track_progress
from graphlab.errors import GraphlabError


@dataclasses.dataclass
class SearchResult:
    faults: list[Fault] = dataclasses.field(default_factory=list)
    rows: dict[str, TensorRow] = dataclasses.field(default_factory=dict)
    """The tensors that the runtime returned."""
    narrow_type: NarrowType | None = None
    is_type_inferred: bool = False
    """Whether this search has found `narrow_type`, which nothing declared."""
    abort_reason: str | None = None


def search_runtime(
    state: CaseState, subject: GraphSubject, outcome: Outputs | GraphlabError
) -> SearchResult:
    """Explain `outcome`, the outputs or the error of the runtime of `subject` in this test case."""
    try:
        run = ReferenceRun(*subject.trace_graph(state.case.feeds))
    except GraphlabError:  # there are no correct tensors, so the model itself may be at fault
        return SearchResult()
    if not run.nodes or run.program.aliased_values:  # no op that mutates a view is extracted
        return SearchResult()
    with track_progress(f"Calls of {subject.runtime_name}") as report_progress:
        return _run_search(state, subject, run, outcome, report_progress)


def _run_search(
    state: CaseState,
    subject: GraphSubject,
    run: ReferenceRun,
    outcome: Outputs | GraphlabError,
    report_progress: Callable[[], object],
) -> SearchResult:
    runtime = subject.model.runtime
    known_type = get_narrow_type(max(runtime.machine_epsilon, subject.usage.inferred_epsilon))
    prober = Prober(subject.model, run, report_progress)
    checker = TensorChecker(run, state.context.tolerance, known_type)
    observer = Observer(run, prober, checker, not runtime.has_declared_precision)
    search = FaultSearch(observer)
    if isinstance(outcome, GraphlabError):
        full_probe = Probe(run.get_full_graph(), error=outcome)
    else:
        full_probe = prober.create_probe(run.get_full_graph(), _select_results(run, outcome))
    is_unchecked = len(full_probe.results) < len(subject.model.graph.outputs)
    is_undecided = full_probe.error is None and not state.is_mismatch
    try:
        search.find_faults(full_probe, is_suspect=is_undecided or is_unchecked)
    except KeyboardInterrupt:
        search.abort_reason = "it was interrupted"
        subject.usage.is_interrupted = True
    subject.usage.search_call_count += prober.call_count
    result = SearchResult(
        narrow_type=checker.narrow_type,
        is_type_inferred=checker.narrow_type is not known_type,
        abort_reason=search.abort_reason,
    )
    builder = FaultBuilder(subject.model, subject.runtime_name, run, prober, checker.narrow_type)
    if not (is_undecided and _is_worse_when_observed(state, observer)):
        sites = sorted(search.sites, key=lambda item: run.get_index(item.nodes[-1]))
        result.faults = [builder.build_fault(site) for site in sites]
    result.rows = _build_rows(observer, result.faults)
    return result


def _select_results(run: ReferenceRun, outputs: Outputs) -> Mapping[str, Any]:
    """Return the arrays of `outputs` that are the graph's own tensors, and not dequantized."""
    quantized_names = {value.name for value in run.op_model.quantization_table.qparams_by_value}
    return {name: array for name, array in outputs.arrays.items() if name not in quantized_names}


def _is_worse_when_observed(state: CaseState, observer: Observer) -> bool:
    """Extra outputs may select a wrong kernel that the deployed model does not use."""
    if state.context.has_random_ops:
        return False
    errors = [
        tensor.total_rel_l2 for value, tensor in observer.tensors.items() if value.is_graph_output()
    ]
    return any(error > tolerances.MAX_LOSS_GROWTH * state.loss for error in errors)


def _build_rows(observer: Observer, faults: list[Fault]) -> dict[str, TensorRow]:
    faulty_ops = {name for fault in faults for name in fault.ops}
    rows = {}
    for value, tensor in observer.tensors.items():
        node = observer.run.program.producer[value].node
        status = "differs" if tensor.is_wrong else "ok"
        rows[str(value.name)] = TensorRow(
            tensor=str(value.name),
            op=str(node.name),
            op_type=node.op_type,
            status="fault" if node.name in faulty_ops else status,
            reference=str(value.name),
            evidence="the runtime returned it as an extra output",
            tolerance=tensor.tolerance,
            total_rel_l2=tensor.total_rel_l2,
            **tensor.errors.to_table_columns(),
        )
    return rows
