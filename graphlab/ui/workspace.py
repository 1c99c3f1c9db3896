"""The state of one exploration, independent of any widget."""

import dataclasses
import enum
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from graphlab.comparison import Diff
from graphlab.errors import GraphlabError
from graphlab.execution import Profile, Stepper, load
from graphlab.execution.breakpoints import NAN_BREAKPOINT_NAME
from graphlab.execution.decoding import DecodeOptions, parse_decode_options
from graphlab.model import Model
from graphlab.model.sources import Dims, Inputs, ModelSource
from graphlab.rewriting.context import get_default_format
from graphlab.rewriting.history import History
from graphlab.rewriting.pass_types import PassSelection
from graphlab.ui import sources
from graphlab.ui.analysis import Analysis, ReferenceSource
from graphlab.ui.sample_view import SampleView
from graphlab.ui.script import format_argument, format_call
from graphlab.ui.tuning_view import TuningRequest, describe_tuning


class Change(enum.Enum):
    """What has changed in a workspace."""

    MODEL = enum.auto()
    """The model, its inputs or its reference have been replaced."""
    STEPPER = enum.auto()
    """The stepper has moved, or one of its tensors was set."""


class Workspace:
    """A model with its inputs, reference, stepper, diff and undoable rewrite history.

    Args:
        source: Anything that `gl.load` opens, or the history of a rewrite or a conversion. With
            None, the workspace is empty until `open_model`.
        inputs: The inputs to run the model on. By default, its own examples or generated ones.
        reference: The model or the dumped tensors to compare with.
        dims: The sizes of dynamic dimensions, for generated inputs.
        decode_steps: The number of times that the model runs, on its own tokens and cache.
        state_bindings: The input that takes each output in the next decode step.

    Raises:
        GraphlabError: `source` cannot be loaded, or `inputs` do not fit it.
    """

    def __init__(
        self,
        source: ModelSource | History | None = None,
        inputs: Inputs | None = None,
        reference: ReferenceSource | None = None,
        *,
        dims: Dims | None = None,
        decode_steps: int | None = None,
        state_bindings: Mapping[str, str] | None = None,
    ) -> None:
        self.lock = threading.RLock()
        """Hold it to use the workspace while another thread may do so."""
        self.on_change: Callable[[Change], None] | None = None
        """Called after each change, on the thread that made it."""
        self._analysis: Analysis | None = None
        self._undo_stack: list[Analysis] = []
        self._redo_stack: list[Analysis] = []
        self._stops_at_nan = False
        self._model_path: Path | None = None
        if source is not None:
            inputs, decoding = parse_decode_options(inputs, decode_steps, state_bindings)
            self.open_model(source, inputs, reference, dims=dims, decoding=decoding)
        elif inputs is not None or reference is not None or dims:
            raise GraphlabError("inputs, reference and dims need a model. Pass one as well.")

    @property
    def has_model(self) -> bool:
        return self._analysis is not None

    @property
    def analysis(self) -> Analysis:
        """The results for the current model. Raises GraphlabError if there is none."""
        if self._analysis is None:
            raise GraphlabError("No model is open. Choose one in the Explorer first.")
        return self._analysis

    @property
    def model(self) -> Model:
        """The current model, after any passes applied to it."""
        return self.analysis.model

    @property
    def reference(self) -> ReferenceSource | None:
        return self.analysis.reference

    @property
    def inputs(self) -> Mapping[str, Any]:
        """The arrays that the stepper and the profiler run on, by input name."""
        return self.analysis.feeds

    @property
    def history(self) -> History:
        """A copy of the steps that led to the current model."""
        return self.analysis.history.copy()

    @property
    def stepper(self) -> Stepper:
        """The stepper of the current model, whose moves are reported to `on_change`."""
        is_new = not self.analysis.has_stepper
        stepper = self.analysis.stepper
        stepper.on_change = lambda: self._notify_observer(Change.STEPPER)
        if is_new or self._stops_at_nan:
            self._update_nan_breakpoint(stepper)
        return stepper

    @property
    def profile(self) -> Profile:
        return self.analysis.profile

    @property
    def diff(self) -> Diff:
        """The diff against the reference, or else against the model before the last rewrite."""
        return self.analysis.diff

    @property
    def can_undo(self) -> bool:
        return bool(self._undo_stack)

    @property
    def can_redo(self) -> bool:
        return bool(self._redo_stack)

    # Sources

    def open_model(
        self,
        source: ModelSource | History,
        inputs: Inputs | None = None,
        reference: ReferenceSource | None = None,
        *,
        dims: Dims | None = None,
        trusted: bool = False,
        decoding: DecodeOptions | None = None,
    ) -> None:
        """Start again with another model. One undo returns to the last state of the old one."""
        with self.lock:
            script = sources.write_load_script(source, inputs, reference, dims, trusted)
            self._model_path = Path(source) if isinstance(source, str | Path) else None
            if decoding is not None and not trusted:
                source, inputs = sources.open_decoder(source, inputs, decoding)
            if trusted and not isinstance(source, History):
                source = load(source, inputs, trusted=True)
                reference = sources.open_reference(reference, trusted)
            history = sources.load_history(source, inputs, reference, dims)
            previous_model = history.original if history.steps else None
            self._undo_stack.clear()  # so that the models opened earlier are freed
            self._push_analysis(Analysis(history, script, reference, previous_model, decoding))

    def open_diff(self, diff: Diff, sample: int | None = None) -> None:
        """Start again with the two sides of `diff`, on its first inputs or on `sample`."""
        with self.lock:
            view = SampleView.from_diff(diff, sample)
            inputs = view.load_inputs()
            script = sources.write_load_script(view.model, inputs, view.reference, None, False)
            history = sources.load_history(view.model, inputs, view.reference, None)
            analysis = Analysis(history, script, view.reference, decoding=view.sources.decoding)
            analysis.sample_view = view
            self._undo_stack.clear()
            self._push_analysis(analysis)

    def set_reference(self, reference: ReferenceSource | None, trusted: bool = False) -> None:
        """Compare with `reference` from now on. None removes the reference."""
        with self.lock:
            current = self.analysis
            script = current.script.add_change(sources.format_reference(reference, trusted))
            reference = sources.open_reference(reference, trusted)
            self._push_analysis(
                current.derive_analysis(current.history, script, reference, current.previous_model)
            )

    def set_inputs(self, inputs: Inputs | None = None, dims: Dims | None = None) -> None:
        """Run on `inputs`, or on inputs generated for `dims`, from now on."""
        with self.lock:
            current = self.analysis
            source = current.history if current.script.has_history else current.model
            history = sources.load_history(source, inputs, current.reference, dims)
            script = sources.add_load(current.script, "model", inputs, current.reference, dims)
            self._push_analysis(
                current.derive_analysis(history, script, current.reference, current.previous_model)
            )

    def set_decode_steps(self, count: int | None) -> None:
        """Run `count` decode steps from now on. With None, the model runs once."""
        with self.lock:
            current = self.analysis
            _, decoding = parse_decode_options(None, count, None)
            if decoding is not None and current.decoding is not None:
                decoding = dataclasses.replace(current.decoding, step_count=decoding.step_count)
            analysis = current.derive_analysis(
                current.history, current.script, current.reference, current.previous_model
            )
            analysis.decoding = decoding
            self._push_analysis(analysis)

    # Stepping

    def seek_position(self, position: int) -> int:
        """Move the stepper until `position` ops have run, and return the position it reached."""
        if position == 0 and not (self.has_model and self.analysis.has_stepper):
            return 0  # the model may be unable to run
        with self.lock:
            stepper = self.stepper
            if position != stepper.position:
                stepper.seek_position(position)
            return stepper.position

    def set_nan_breakpoint(self, is_enabled: bool) -> None:
        """Whether runs stop after an op that introduces NaN or Inf, in this and later models."""
        self._stops_at_nan = is_enabled
        for analysis in (self._analysis, *self._undo_stack, *self._redo_stack):
            if analysis is not None and analysis.has_stepper:
                self._update_nan_breakpoint(analysis.stepper)

    def _update_nan_breakpoint(self, stepper: Stepper) -> None:
        if self._stops_at_nan:
            stepper.break_on(nan=True)
        else:
            stepper.clear_breakpoints(NAN_BREAKPOINT_NAME)

    # Rewriting

    def apply_passes(self, passes: PassSelection, op_name: str | None = None) -> None:
        """Convert the model to the format of the built-in rules, and then apply `passes`.

        With `op_name`, `passes` is one rule, which is applied to that op only.
        """
        call = format_call(".apply", format_argument(passes, "passes"), at=op_name)
        self._rewrite_model(passes, op_name, call)

    def apply_fix(self, target: str | None, finding_index: int) -> None:
        """Apply the fix of one finding of `gl.check(model, target)`."""
        with self.lock:
            finding = self.analysis.rewrite_view_model.get_report(target).findings[finding_index]
            if finding.fix is None:
                raise GraphlabError(f"The finding {finding.code!r} has no fix.")
            check_call = format_call("gl.check", "model", format_argument(target, "target"))
            call = f".apply({check_call}.findings[{finding_index}].fix)"
            self._rewrite_model(list(finding.fix), None, call)

    def fix_faults(self, finding_index: int | None = None) -> None:
        """Apply the fixes of `diff.findings[finding_index]`, or with None those of every fault.

        Raises:
            GraphlabError: There is nothing to compare with, or no fix changes the model.
        """
        with self.lock:
            current = self.analysis
            script = current.script
            if current.reference is None:  # the fixed model is compared with the same one
                script = script.add_change(f"reference = {current.format_baseline()}")
            diff_call = format_call("gl.diff", "model", "reference", **current.decode_arguments)
            if current.reference is None or not script.has_query("diff"):
                script = script.add_change(f"diff = {diff_call}")
            faults = None if finding_index is None else f"diff.findings[{finding_index}].faults"
            script = script.add_change(f"history = {format_call('diff.apply_fixes', faults)}")
            script = script.add_change("model = history.model")
            script.has_history = True
            self._push_analysis(current.fix_findings(finding_index, script))

    def tune_quantization(self, request: TuningRequest) -> None:
        """Continue with the model that `gl.tune_quantization` selects."""
        with self.lock:
            current = self.analysis
            result = request.tune_model(current.model, self._model_path)
            stages = [*current.history.stages, *result.history.stages]
            history = History(current.history.original, stages)
            script = current.script.add_change(request.format_statement())
            script = script.add_change("history, model = result.history, result.model")
            script.has_history = True
            analysis = current.derive_analysis(history, script, current.reference, current.model)
            analysis.rewrite_view_model.tuning_summary = describe_tuning(result)
            self._push_analysis(analysis)

    def convert_model(self, format_key: str) -> None:
        with self.lock:
            self._push_history(self.history.convert(format_key), f".convert({format_key!r})")

    def undo_change(self) -> None:
        """Revert the last change of the model, its inputs or its reference, if there is one."""
        with self.lock:
            if self._undo_stack:
                self._redo_stack.append(self.analysis)
                self._set_analysis(self._undo_stack.pop())

    def redo_change(self) -> None:
        """Revert the last `undo_change`, if there is one."""
        with self.lock:
            if self._redo_stack:
                self._undo_stack.append(self.analysis)
                self._set_analysis(self._redo_stack.pop())

    def _rewrite_model(self, passes: PassSelection, op_name: str | None, call: str) -> None:
        with self.lock:
            format_key = get_default_format().key
            if self.model.format.key != format_key:
                call = f".convert({format_key!r}){call}"
            self._push_history(self.history.convert(format_key).apply(passes, op_name), call)

    def _push_history(self, history: History, calls: str) -> None:
        current = self.analysis
        if history.model is current.model:  # no pass changed anything
            return
        script = current.script.add_rewrite(calls)
        self._push_analysis(
            current.derive_analysis(history, script, current.reference, current.model)
        )

    def _push_analysis(self, analysis: Analysis) -> None:
        self._redo_stack.clear()
        if self._analysis is not None:
            self._undo_stack.append(self._analysis)
        self._set_analysis(analysis)

    def _set_analysis(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._notify_observer(Change.MODEL)

    def _notify_observer(self, change: Change) -> None:
        if self.on_change is not None:
            self.on_change(change)
