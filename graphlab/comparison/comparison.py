"""Run the test cases of one comparison: the first inputs, more samples, later calls, variants."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from graphlab.comparison import random_ops, state, tolerances
from graphlab.comparison.binding import InputBinding
from graphlab.comparison.black_box.diff_stages import keep_partial_result
from graphlab.comparison.case_runner import run_case
from graphlab.comparison.cases import CaseContext, CaseState, ComparisonCase
from graphlab.comparison.comparator_setup import create_output_comparator
from graphlab.comparison.decode_runner import DecodeRunner
from graphlab.comparison.finalization import finalize_diff
from graphlab.comparison.localization import TensorMatching
from graphlab.comparison.loss_explanation import explain_loss
from graphlab.comparison.merging import merge_diff_into
from graphlab.comparison.module_subject import ModuleSubject
from graphlab.comparison.opening import bind_sources
from graphlab.comparison.output_pairing import Outputs
from graphlab.comparison.result import Diff
from graphlab.comparison.sample_results import SampleResult
from graphlab.comparison.sample_runner import SampleRunner
from graphlab.comparison.sample_scorer import SampleScorer, ScoringOptions
from graphlab.comparison.sample_set import SampleSet
from graphlab.comparison.subjects import GraphSubject, Subject
from graphlab.comparison.tolerances import INCONCLUSIVE, MISMATCH
from graphlab.comparison.variant_runner import VariantRunner
from graphlab.errors import GraphlabError
from graphlab.execution.decode_run import open_with_initial_state
from graphlab.execution.decoding import DecodeOptions
from graphlab.execution.input_search import run_on_generated_inputs
from graphlab.execution.inputs import Feeds
from graphlab.model import Model
from graphlab.model.sources import Dims, Inputs

TIMEOUT_FACTOR = 30
"""A variant is skipped if the reference takes this many times as long as on the first inputs."""
MIN_TIMEOUT_SECONDS = 10
"""A first run of microseconds must not turn a pause of the machine into a timeout."""


@dataclass(frozen=True)
class ComparisonOptions:
    tolerance: float | None = None
    output_tolerance: float = tolerances.DEFAULT_OUTPUT_TOLERANCE
    vary_inputs: bool = True
    should_match_tensors: bool = True
    """If False, tensors are matched only where the outputs differ."""
    ignores_extra_outputs: bool = False
    decoding: DecodeOptions | None = None
    scoring: ScoringOptions = dataclasses.field(default_factory=ScoringOptions)


class Comparison:
    def __init__(self, binding: InputBinding, options: ComparisonOptions) -> None:
        self.binding = binding
        self.options = options
        self.first_matching: TensorMatching | None = None
        self.step_matchings: dict[int, TensorMatching] = {}
        """For each later decode step of the first inputs whose tensors were matched."""
        self.has_deployment_fault = False
        """Whether a fault showed only in the run of the full graph."""
        self._first_run_seconds = 0.0
        if options.decoding is not None and isinstance(binding.reference, ModuleSubject):
            binding.reference.prefers_recording = True

    @classmethod
    def from_sources(
        cls,
        model: Any,
        reference: Any,
        inputs: Inputs | None,
        dims: Dims | None,
        options: ComparisonOptions,
    ) -> Comparison:
        """Open both sides and read `inputs`. No later step of a comparison opens a source."""
        if options.decoding is not None:
            model, inputs = open_with_initial_state(model, inputs, options.decoding)
        return cls(bind_sources(model, reference, inputs, dims), options)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"first_matching": None, "step_matchings": {}}

    @property
    def feeds(self) -> Feeds:
        """The first inputs."""
        return self._first_case.feeds

    @property
    def has_first_inputs(self) -> bool:
        """False until the reference has run on inputs that the model's interface accepts."""
        return "_first_case" in vars(self)

    @property
    def model_feeds(self) -> Feeds:
        """The first inputs, in the model's own form."""
        return self.binding.model.bind_feeds(self.feeds)

    def run_cases(self, samples: SampleSet | None = None, executor: Executor | None = None) -> Diff:
        """Run every test case. The first inputs are the first of `samples`, if there are any."""
        with self._open_sessions():
            first_state = CaseState(self._context, self._first_case)
            diff = run_case(first_state)
            self.first_matching = first_state.matching
            if not diff.ok:
                if eval_mode_diff := self._compare_in_eval_mode():
                    return eval_mode_diff
            with keep_partial_result(self.binding, diff):
                self.step_matchings = self._run_decode_steps(self._first_case, diff)
                if samples is not None:
                    self._run_samples(samples, first_state, diff, executor)
                if self._should_continue(diff) and self.options.decoding is None:
                    if later_call_diff := state.compare_later_calls(self._context, self.feeds):
                        merge_diff_into(diff, later_call_diff)
                if self._should_continue(diff) and self.options.vary_inputs:
                    self._run_variants(diff)
        finalize_diff(diff, self._graphs_by_role)
        if self.options.should_match_tensors:
            explain_loss(diff, self._choose_loss_case(diff, first_state, samples))
        diff.notes += [note for note in self.binding.notes if note not in diff.notes]
        self.has_deployment_fault = any(fault.is_deployment_only for fault in diff.faults)
        for fault in diff.faults:
            if not self.binding.model.is_editable:
                fault.fix = None
            with contextlib.suppress(GraphlabError):
                fault.model, _ = self.binding.model.trace_graph(self.feeds)
        return diff

    def _run_decode_steps(self, case: ComparisonCase, diff: Diff) -> dict[int, TensorMatching]:
        """Add the steps after `case` to its `diff`, and return their tensor matchings."""
        if self.options.decoding is None:
            return {}
        runner = DecodeRunner(self._context, self.options.decoding, case, diff)
        runner.run_steps()
        return runner.matchings

    def _should_continue(self, diff: Diff) -> bool:
        """Other inputs cannot undo a mismatch, nor decide an inconclusive first test case."""
        if diff.status == MISMATCH or not isinstance(self.binding.reference, Subject):
            return False
        return diff.cases[0].status != INCONCLUSIVE or bool(diff.uncompared)

    @contextlib.contextmanager
    def _open_sessions(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for subject in self.binding.subjects:
                if not isinstance(subject, GraphSubject):
                    continue
                if subject.is_deployed and not subject.has_session:
                    subject.start_session()
                    stack.callback(subject.close)
            yield

    @functools.cached_property
    def _first_case(self) -> ComparisonCase:
        interface_model = self.binding.interface_model
        if interface_model.example_inputs is None:
            feeds, expected = run_on_generated_inputs(interface_model, self._time_reference_run)
        else:
            feeds = dict(interface_model.example_inputs)
            expected = self._time_reference_run(feeds)
        name = "generated inputs" if self.binding.is_generated else "given inputs"
        return ComparisonCase(
            name, feeds, expected, should_match_tensors=self.options.should_match_tensors
        )

    def _time_reference_run(self, feeds: Feeds) -> Outputs | None:
        """Return the expected outputs for `feeds`, and set `_first_run_seconds`."""
        start_time = time.monotonic()
        expected = self.binding.compute_expected_outputs(feeds)
        self._first_run_seconds = time.monotonic() - start_time
        return expected

    @functools.cached_property
    def _graphs_by_role(self) -> dict[str, Model]:
        """The graph of each side that has one. An untraceable module can still be called."""
        graphs = {}
        sides = {"model": self.binding.model, "reference": self.binding.reference}
        for role, side in sides.items():
            if isinstance(side, GraphSubject):
                graphs[role] = side.model
            elif isinstance(side, Subject):
                with contextlib.suppress(GraphlabError):
                    graphs[role], _ = side.trace_graph(self.feeds)
        return graphs

    @property
    def _graphs(self) -> list[Model]:
        return list(self._graphs_by_role.values())

    @functools.cached_property
    def _context(self) -> CaseContext:
        graphs = self._graphs
        comparator = create_output_comparator(
            self.binding,
            graphs,
            self._first_case,
            output_tolerance=self.options.output_tolerance,
            allows_loss=bool(self.options.tolerance),
        )
        # The later decode steps check a state that the reference does not return.
        expected = self._first_case.expected
        is_state_extra = bool(self.options.decoding and expected and len(expected.arrays) == 1)
        return CaseContext(
            self.binding,
            comparator,
            self.options.tolerance,
            has_random_ops=len(graphs) == 2 and all(map(random_ops.find_random_nodes, graphs)),
            ignores_extra_outputs=self.options.ignores_extra_outputs or is_state_extra,
            tolerates_clipping=self.options.scoring.max_drop is not None,
        )

    def _compare_in_eval_mode(self) -> Diff | None:
        """If training mode changes a module's outputs, return the diff of its copy in eval mode."""
        sides_by_role = {"model": self.binding.model, "reference": self.binding.reference}
        copies_by_role: dict[str, Any] = {}
        for role, side in sides_by_role.items():
            if isinstance(side, ModuleSubject):
                if eval_mode_copy := side.copy_if_mode_dependent(self.feeds):
                    copies_by_role[role] = eval_mode_copy
        if not copies_by_role:
            return None
        comparison = Comparison(dataclasses.replace(self.binding, **copies_by_role), self.options)
        diff = comparison.run_cases()
        self.first_matching = comparison.first_matching
        _report_training_mode(diff, list(copies_by_role))
        return diff

    def _run_variants(self, diff: Diff) -> None:
        timeout_seconds = max(MIN_TIMEOUT_SECONDS, TIMEOUT_FACTOR * self._first_run_seconds)
        runner = VariantRunner(self._context, diff, timeout_seconds)
        runner.run_variants(self.feeds, self._graphs)

    def _run_samples(
        self, samples: SampleSet, first_state: CaseState, diff: Diff, executor: Executor | None
    ) -> None:
        runner = SampleRunner(
            self._context,
            SampleScorer(self.options.scoring, self._graphs),
            op_count=max((len(graph.nodes) for graph in self._graphs), default=0),
            decoding=self.options.decoding,
            open_sessions=self._open_sessions,
            run_decode_steps=self._run_decode_steps,
        )
        runner.run_samples(samples, first_state, diff, executor)

    def _choose_loss_case(
        self, diff: Diff, first_state: CaseState, samples: SampleSet | None
    ) -> CaseState:
        """Return the test case on which a loss is explained: the worst, if it is too large."""
        if samples is None or diff.ok or not self._context.comparator.precision.is_calibrated:
            return first_state
        position = max(diff.sample_results, key=SampleResult.compute_change).sample
        if position == 0:
            return first_state
        feeds = self.binding.bind_sample(samples.get_inputs(position), self.options.decoding)
        return CaseState(self._context, ComparisonCase.from_sample(position, feeds, None))


def _report_training_mode(diff: Diff, roles: list[str]) -> None:
    """Add to the `diff` of eval-mode copies that the sides in `roles` are in training mode."""
    sides = "both modules are" if len(roles) > 1 else f"the {roles[0]} is a module"
    message = f"{sides} in training mode, which changes the outputs. Call .eval()"
    if diff.ok:
        diff.inconclusive_reason = f"{message}: the outputs then match"
    else:
        sentence = message[0].upper() + message[1:]
        diff.notes.append(f"{sentence}. These results are those of a copy in eval mode")
