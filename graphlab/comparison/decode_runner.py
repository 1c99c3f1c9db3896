"""Compare two decoders step by step. Each carries its own state; both get the reference's tokens.

A step that differs is compared again with the reference's state on both sides. That separates a
fault of this step from an error that the state has accumulated, and gives tensor matching equal
inputs.
"""

import copy
import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from graphlab.comparison import diagnosis, metrics, tolerances
from graphlab.comparison.case_runner import run_case
from graphlab.comparison.cases import CaseContext, CaseState, ComparisonCase
from graphlab.comparison.decode_metrics import DecodeStepMetrics, add_token_metrics
from graphlab.comparison.fault import Fault
from graphlab.comparison.localization import TensorMatching
from graphlab.comparison.merging import merge_diff_into
from graphlab.comparison.module_subject import ModuleSubject
from graphlab.comparison.output_comparison import OutputComparison
from graphlab.comparison.output_pairing import OutputPair, Outputs
from graphlab.comparison.result import Diff
from graphlab.comparison.subjects import GraphSubject, Subject
from graphlab.comparison.tolerances import INCONCLUSIVE, LOSSY, MATCH, MISMATCH
from graphlab.display import iterate_with_progress
from graphlab.errors import GraphlabError, format_names
from graphlab.execution.decoding import DecodeLoop, DecodeOptions
from graphlab.execution.inputs import Feeds
from graphlab.model import Model
from graphlab.model.arrays import to_host
from graphlab.model.control_flow import prepend_iteration

_MAX_LISTED_NAMES = 3


@dataclass
class _Side:
    """The current step of one side. The names are those of the binding's interface."""

    loop: DecodeLoop
    feeds: Feeds
    outputs: dict[str, Any] = dataclasses.field(default_factory=dict)


class DecodeRunner:
    """Runs the steps after `first_case`, and merges their results into `diff`, which is its."""

    def __init__(
        self, context: CaseContext, options: DecodeOptions, first_case: ComparisonCase, diff: Diff
    ) -> None:
        binding = context.binding
        if not isinstance(binding.reference, Subject):
            raise GraphlabError(
                "decode_steps= needs a reference that runs, and dumped tensors hold one step. "
                "Compare each step with its own dumps and inputs."
            )
        self.matchings: dict[int, TensorMatching] = {}
        """For each later step whose tensors were matched."""
        self._context = context
        self._reference_subject = binding.reference
        self._first_case = first_case
        self._diff = diff
        interface_model = binding.interface_model
        graphs = [side.model for side in binding.subjects if isinstance(side, GraphSubject)]
        is_module = all(graph.graph is not interface_model.graph for graph in graphs)
        if isinstance(binding.model, GraphSubject):
            options = _translate_bindings(options, binding.model.model, interface_model)
            self._is_model_interface = binding.model.model.graph is interface_model.graph
        else:
            self._is_model_interface = is_module and isinstance(binding.model, ModuleSubject)
        loop = DecodeLoop(interface_model, options, is_module)
        self._model = _Side(loop, first_case.feeds)
        self._reference = _Side(loop, first_case.feeds)

    def run_steps(self) -> None:
        for fault in self._diff.faults:
            _assign_step(fault, 0)
        step_count = self._model.loop.options.step_count
        for step in iterate_with_progress(range(step_count), "Decoding"):
            should_continue = self._run_later_step(step) if step else self._run_first_step()
            if not should_continue:
                break

    def _run_first_step(self) -> bool:
        """The step is already compared, but its outputs are needed. Returns whether to continue."""
        try:
            actual = self._context.binding.model.compute_outputs(self._model.feeds)
        except GraphlabError as error:
            return self._stop_decoding(0, error)
        comparison = self._context.compare_outputs(self._first_case, actual)
        self._record_step(0, self._diff.cases[0].status, comparison)
        if not self._model.feeds.keys() >= set(self._model.loop.state_bindings.values()):
            self._call_modules_by_name()
        return self._choose_stateless_side()

    def _call_modules_by_name(self) -> None:
        """The first call had no cache, so a template of its arguments has no room for one."""
        binding = self._context.binding
        subjects: dict[str, Any] = {}
        for role, subject in (("model", binding.model), ("reference", binding.reference)):
            if isinstance(subject, ModuleSubject):
                subjects[role] = copy.copy(subject)
                subjects[role].template = None
                subjects[role].prefers_recording = True
        self._reference_subject = subjects.get("reference", self._reference_subject)
        binding = dataclasses.replace(binding, **subjects)
        self._context = dataclasses.replace(self._context, binding=binding)

    def _run_later_step(self, step: int) -> bool:
        try:
            case = self._advance_sides(step)
        except GraphlabError as error:
            return self._stop_decoding(step, error)
        try:
            actual = self._context.binding.model.compute_outputs(self._model.feeds)
        except GraphlabError as error:
            if self._diff.status != MISMATCH:
                self._merge_step(step, self._compare_on_reference_state(step, case))
            return self._stop_decoding(step, error)
        comparison = self._context.compare_outputs(case, self._align_outputs(actual, case))
        if self._diff.status == MISMATCH:  # measuring the noise could not change the result
            status = MATCH if comparison.is_within_base_tolerance else MISMATCH
        else:
            step_diff = self._evaluate_step(step, case, comparison)
            self._merge_step(step, step_diff)
            status = step_diff.status
        self._record_step(step, status, comparison, actual)
        return True

    def _advance_sides(self, step: int) -> ComparisonCase:
        """Give both sides the feeds of `step`, and run the reference."""
        tokens = self._reference.loop.choose_tokens(self._reference.outputs)
        for side in (self._model, self._reference):
            side.feeds = side.loop.advance_feeds(side.feeds, side.outputs, tokens, step)
        expected = self._reference_subject.compute_outputs(self._reference.feeds)
        name = f"decode step {step}"
        if self._first_case.name.startswith("sample"):
            name = f"{self._first_case.name}, {name}"
        return ComparisonCase(
            name, self._reference.feeds, expected, is_repeated_matching=bool(self._diff.rows)
        )

    def _evaluate_step(self, step: int, case: ComparisonCase, comparison: OutputComparison) -> Diff:
        """`comparison` is that of the model on its own state."""
        context = self._context
        local_diff = None
        if not context.comparator.precision.is_lossy and _has_gross_error(comparison):
            # This comes first, since it saves measuring the noise of a step that is faulty.
            local_diff = self._compare_on_reference_state(step, case)
            if local_diff.status == MISMATCH:
                return local_diff
        rows = [row for row in comparison.rows if row.reference_output is not None]
        step_diff = context.make_diff(case, rows)
        if step_diff.status == MATCH:
            return step_diff
        # The second step is the first that reads the state, so a loss may hide a new fault in it.
        max_usual_loss = tolerances.MAX_LOSS_GROWTH * context.explained_loss
        if step_diff.status == LOSSY and step > 1 and step_diff.output_error <= max_usual_loss:
            return step_diff
        local_diff = local_diff or self._compare_on_reference_state(step, case)
        if local_diff.status not in (MATCH, LOSSY):
            return local_diff
        if self._has_stateless_side and step_diff.status == MISMATCH:
            cause = "the state is wrong: the same tokens match when they are given as one prompt"
            fault = diagnosis.make_fault(context.binding.interface_model, [], cause)
            fault.test_case = case.name
            fault.inputs = context.binding.model.bind_feeds(self._model.feeds)
            step_diff.faults.append(fault)
            return step_diff
        if context.comparator.precision.is_lossy and math.isfinite(step_diff.output_error):
            context.explained_loss = max(context.explained_loss, step_diff.output_error)
            lossy_rows = [
                row if row.status == MATCH else row._replace(status=LOSSY, reason=None)
                for row in rows
            ]
            return context.make_diff(case, lossy_rows)
        return _report_accumulated_error(local_diff, step, step_diff.output_error)

    def _compare_on_reference_state(self, step: int, case: ComparisonCase) -> Diff:
        state = CaseState(self._context, case)
        step_diff = run_case(state)
        if state.matching is not None:
            self.matchings[step] = state.matching
        return step_diff

    def _merge_step(self, step: int, step_diff: Diff) -> None:
        for fault in step_diff.faults:
            _assign_step(fault, step)
        rows = [
            row._replace(tensor=prepend_iteration(row.tensor, step))
            for row in step_diff.rows.values()
        ]
        step_diff.rows = {row.tensor: row for row in rows}
        step_diff.samples = 0
        step_diff.prediction_count = step_diff.matching_prediction_count = 0
        merge_diff_into(self._diff, step_diff)
        for fault in step_diff.faults:
            fault.sample = 0

    def _stop_decoding(self, step: int, error: GraphlabError) -> bool:
        """Steps that did not run prove nothing. Returns False, for a caller that must stop."""
        reason = f"decoding stopped at step {step}. {error}".rstrip(".")
        if self._diff.status != MISMATCH:
            self._diff.inconclusive_reason = reason
        elif step:
            self._diff.notes.append(reason[0].upper() + reason[1:])
        return False

    @property
    def _has_stateless_side(self) -> bool:
        return self._model.loop is not self._reference.loop

    def _choose_stateless_side(self) -> bool:
        """Give a reference without a cache the whole sequence. Returns whether to continue."""
        loop = self._model.loop
        for side in (self._model, self._reference):
            required_names = [*loop.state_bindings, *filter(None, [loop.logits_output])]
            missing_names = [name for name in required_names if name not in side.outputs]
            if not missing_names:
                continue
            has_no_state = side.outputs.keys().isdisjoint(loop.state_bindings)
            if has_no_state and loop.logits_output in side.outputs and side is self._reference:
                side.loop = loop.copy_without_state()
                continue
            role = "model" if side is self._model else "reference"
            names = format_names(missing_names, _MAX_LISTED_NAMES)
            return self._stop_decoding(1, GraphlabError(f"The {role} has no output for {names}"))
        return True

    def _align_outputs(self, actual: Outputs, case: ComparisonCase) -> Outputs:
        """A reference without state has logits for earlier positions too. Those are copied."""
        if not self._has_stateless_side:
            return actual
        assert case.expected is not None
        name = str(self._model.loop.logits_output)
        logits = actual.arrays[name]
        aligned_logits = next(iter(case.expected.arrays.values())).copy()
        if aligned_logits.ndim > 2 and logits.shape[-1] == aligned_logits.shape[-1]:
            aligned_logits[..., -1, :] = logits[..., -1, :]
            logits = aligned_logits
        return dataclasses.replace(actual, arrays={name: logits})

    def _record_step(
        self, step: int, status: str, comparison: OutputComparison, actual: Outputs | None = None
    ) -> None:
        """Store each side's outputs, and add a row to the diff. `actual` has all of the model's."""
        pairs = {}
        for pair in comparison.pairs:
            name = pair.name if self._is_model_interface else pair.reference_name
            if name is not None and pair.name is not None and pair.reference_name is not None:
                pairs[name] = pair
        if self._is_model_interface:
            self._model.outputs = (actual or comparison.actual).copy_to_host()
        else:
            self._model.outputs = {name: to_host(pair.actual) for name, pair in pairs.items()}
        self._reference.outputs = {name: to_host(pair.expected) for name, pair in pairs.items()}

        loop = self._model.loop
        state_pairs = [pair for name, pair in pairs.items() if name in loop.state_bindings]
        other_pairs = [pair for name, pair in pairs.items() if name not in loop.state_bindings]
        row = DecodeStepMetrics(
            step, status, _measure_worst(other_pairs), _measure_worst(state_pairs)
        )
        if loop.logits_output in pairs:
            pair = pairs[str(loop.logits_output)]
            preprocessor = self._context.binding.interface_model.preprocessor
            decode_tokens = preprocessor.decode_tokens if preprocessor else None
            row = add_token_metrics(row, pair.actual, pair.expected, decode_tokens)
        self._diff.decode_steps.append(row)


def _assign_step(fault: Fault, step: int) -> None:
    fault.decode_step = step
    fault.iteration = (step, *fault.iteration)


def _measure_worst(pairs: list[OutputPair]) -> float:
    """Return the largest relative L2 error, or NaN if there is no pair."""
    errors = [
        math.inf
        if pair.mismatch_message
        else metrics.measure_errors(pair.actual, pair.expected).rel_l2
        for pair in pairs
    ]
    return max(errors, default=math.nan)


def _has_gross_error(comparison: OutputComparison) -> bool:
    pairs = [pair for pair in comparison.pairs if pair.reference_name is not None]
    return _measure_worst(pairs) > tolerances.MAX_NOISE_ERROR


def _report_accumulated_error(local_diff: Diff, step: int, error: float) -> Diff:
    """Return `local_diff`, a match on the reference's state, for a step that differs by `error`."""
    if error <= tolerances.MAX_NOISE_ERROR:
        local_diff.notes.append(
            "Rounding errors accumulate in the state, "
            "so some steps were compared on the reference's state"
        )
        return local_diff
    reason = (
        f"decode step {step} matches on the reference's state, "
        f"but on the model's own state the error grows to {error:.2g}"
    )
    local_diff.cases[0] = local_diff.cases[0]._replace(status=INCONCLUSIVE, reason=reason)
    return local_diff


def _translate_bindings(options: DecodeOptions, model: Model, interface: Model) -> DecodeOptions:
    """The user names the tensors of `model`. `interface` has them at the same indices."""
    input_names = _map_names(model.graph.inputs, interface.graph.inputs)
    output_names = _map_names(model.graph.outputs, interface.graph.outputs)
    bindings = {
        output_names.get(output_name, output_name): input_names.get(input_name, input_name)
        for output_name, input_name in options.state_bindings.items()
    }
    return dataclasses.replace(options, state_bindings=bindings)


def _map_names(values: Any, interface_values: Any) -> dict[str, str]:
    """Pair the names that only one of the two lists has, in order."""
    names = [str(value.name) for value in values]
    interface_names = [str(value.name) for value in interface_values]
    own_names = [name for name in names if name not in interface_names]
    return dict(
        zip(own_names, [name for name in interface_names if name not in names], strict=False)
    )
