"""`gl.rewrite`, and the history of steps that a rewrite or a conversion returns."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakKeyDictionary

import onnx_ir as ir

from graphlab.comparison.feeds import adapt_feeds
from graphlab.display import format_count, render_html_summary
from graphlab.errors import GraphlabError
from graphlab.execution import load
from graphlab.execution.loading import attach_example_inputs, bind_example_inputs, resolve_feeds
from graphlab.model import Model
from graphlab.model.sources import Dims, FilePath, Inputs, ModelSource
from graphlab.rewriting.catalog import resolve_passes, resolve_single_rule
from graphlab.rewriting.driver import RewriteDriver
from graphlab.rewriting.history_verification import (
    find_skip_reason,
    raise_if_wrong,
    verify_new_stages,
    verify_result,
)
from graphlab.rewriting.inspection import StepInspector, measure_model_cost
from graphlab.rewriting.lowerings import lower_model
from graphlab.rewriting.pass_types import PassSelection, Rule, Step
from graphlab.rewriting.read_back import save_and_read_back
from graphlab.rewriting.skipped_functions import describe_skipped_functions
from graphlab.rewriting.stage import Stage, run_passes, select_first_steps
from graphlab.rewriting.verification import Verification
from graphlab.system.paths import expand_path

if TYPE_CHECKING:
    import pandas as pd

_MAX_LISTED_RULES = 6
_VERIFICATION_DISABLED = "verify=False"


def rewrite(
    model: ModelSource,
    passes: PassSelection = "simplify",
    verify: bool = True,
    *,
    inputs: Inputs | None = None,
) -> History:
    """Apply passes to a copy of a model.

    Args:
        model: Anything that `gl.load` opens.
        passes: The name of a pass, a pass, or a list of those.
        verify: Whether to run the result and compare its outputs with the original's.
        inputs: Example inputs for verification. By default they are generated.

    Returns:
        A history whose `model` is the result.

    Raises:
        GraphlabError: A pass is unknown or does not apply, or a step changes the outputs.
    """
    return History(load(model, inputs), verify=verify).apply(passes)


class History:
    """The steps from an original model to the current one.

    `apply`, `convert`, `undo` and `redo` mutate the history, never a model. They return the
    history, so that a notebook cell displays it.
    """

    def __init__(self, original: Model, stages: Iterable[Stage] = (), verify: bool = True) -> None:
        self.original = original
        self.stages = list(stages)
        self.skipped: list[str] = []
        """What the passes did not reach, as sentences."""
        self._should_verify = verify
        self._redo_stages = self.stages
        """`stages` as they were before the first `undo`."""
        self._verifications: WeakKeyDictionary[ir.Model, Verification] = WeakKeyDictionary()
        self._get_inspector = functools.lru_cache(maxsize=1)(StepInspector)

    @property
    def model(self) -> Model:
        """The model after the last step."""
        return self.stages[-1].end if self.stages else self.original

    @property
    def steps(self) -> list[Step]:
        """The steps of all stages, without those that were undone."""
        steps = []
        for stage in self.stages:
            steps += stage.steps
        return steps

    @property
    def verification(self) -> Verification:
        """The record of the run that compared the current model with the original."""
        model = self.model
        if not self._should_verify:
            return Verification(self.original.name, "nothing", skip_reason=_VERIFICATION_DISABLED)
        if model.ir not in self._verifications:
            self._verifications[model.ir] = self._verify_model(model)
        return self._verifications[model.ir]

    def _verify_model(self, model: Model) -> Verification:
        """Verify the current model, or the copy of it that a file holds."""
        return verify_result(self.original, self.stages, model)

    @property
    def unverified(self) -> str | None:
        """Why the current model is not verified, or None if it is."""
        return self.verification.reason

    @property
    def verified(self) -> bool:
        """Whether a run showed that the current model's outputs match the original's."""
        return self.verification.verified

    def apply(self, passes: PassSelection = "simplify", at: str | None = None) -> Self:
        """Apply more passes to the current model.

        Args:
            passes: The name of a pass, a pass, or a list of those.
            at: The name of an op. If set, `passes` is one rule, which is applied once to that op.

        Raises:
            GraphlabError: As in `gl.rewrite`. The history is then unchanged.
        """
        if at is None:
            resolved_passes = list(resolve_passes(passes))
        else:
            resolved_passes = [dataclasses.replace(resolve_single_rule(passes), target_op_name=at)]
        self.append_stages(run_passes(self.model, resolved_passes))
        skipped = describe_skipped_functions(self.model, resolved_passes)
        if skipped and skipped not in self.skipped:
            self.skipped.append(skipped)
        return self

    def convert(self, to: str) -> Self:
        """Convert the current model to the format `to`. It raises the errors of `gl.convert`."""
        return self.append_stages(lower_model(self.model, to))

    def append_stages(
        self,
        new_stages: list[Stage],
        module: ModelSource | None = None,
        inputs: Inputs | None = None,
    ) -> Self:
        """Verify and add stages that start at the current model.

        Args:
            new_stages: The stages to add.
            module: A live module that replaces the original in this verification.
            inputs: The inputs of `module`.
        """
        if not new_stages:
            return self
        stages = self.stages + new_stages
        if self._should_verify:
            if module is None:
                verification = verify_new_stages(self.original, stages, len(self.stages))
            else:
                verification = verify_result(module, stages, stages[-1].end, inputs)
                raise_if_wrong(verification, stages)
            self._verifications[stages[-1].end.ir] = verification
        self.stages = stages
        self._redo_stages = stages
        return self

    def save(self, path: FilePath, *, verify: bool | None = None, **options: Any) -> Verification:
        """Save the current model, and verify the file by reading it back.

        Args:
            path: The file to write.
            verify: Whether to verify the file. By default, as the history does.
            **options: The options of `Model.save`.

        Returns:
            The verification of the saved file.

        Raises:
            GraphlabError: The write fails, or the file would be wrong. It is then not saved.
        """
        file_path = expand_path(path)
        if verify is None:
            verify = self._should_verify
        skip_reason = find_skip_reason(self.stages) if verify else _VERIFICATION_DISABLED
        if skip_reason:
            if verify and not self._should_verify:  # the model must at least run
                verify_new_stages(self.original, self.stages, old_stage_count=0)
            self.model.save(file_path, **options)
            return Verification(self.original.name, str(file_path), skip_reason=skip_reason)

        def verify_saved_model(saved_model: Model) -> Verification:
            verification = verify_result(self.original, self.stages, saved_model)
            if not verification.is_wrong:
                return verification
            if not verify_result(self.original, self.stages, self.model).is_wrong:
                raise GraphlabError(
                    f"{file_path.name} would be wrong once saved with {options}: "
                    f"{verification.reason}."
                )
            raise_if_wrong(verification, self.stages)
            return verification

        verification = save_and_read_back(self.model, file_path, options, verify_saved_model)
        return dataclasses.replace(verification, artifact=str(file_path))

    def matches(self, rule: str | Rule) -> list[str]:
        """The names of the current model's ops that `rule`, or the rule of that name, matches."""
        resolved_rule = resolve_single_rule(rule)
        return RewriteDriver(self.model).find_matching_ops(resolved_rule)

    def why_not(self, rule: str | Rule, op: str) -> str | None:
        """Why `rule` declines the op named `op`, or None if it matches.

        Raises:
            GraphlabError: There is no such rule or op.
        """
        self.model.get_node(op)
        resolved_rule = resolve_single_rule(rule)
        return RewriteDriver(self.model).get_match_failure_reason(resolved_rule, op)

    def undo(self, steps: int = 1) -> Self:
        """Undo the last `steps` steps. An atomic stage, such as a lowering, is undone entirely."""
        step_count = max(len(self.steps) - steps, 0)
        self.stages = select_first_steps(self._redo_stages, step_count, round_up=False)
        return self

    def redo(self, steps: int = 1) -> Self:
        """Redo `steps` steps that were undone. An atomic stage is redone entirely."""
        step_count = len(self.steps) + steps
        self.stages = select_first_steps(self._redo_stages, step_count, round_up=True)
        return self

    def locate_step(self, step: int) -> tuple[Stage, int]:
        """The stage of the step with index `step`, and its index there. Raises GraphlabError."""
        index = step
        for stage in self.stages:
            if 0 <= index < len(stage.steps):
                return stage, index
            index -= len(stage.steps)
        step_count = format_count(len(self.steps), "step")
        raise GraphlabError(f"There is no step {step}. The history has {step_count}, from 0 on.")

    def after(self, steps: int) -> Model:
        """The model after the first `steps` steps, which are replayed on demand.

        Raises:
            GraphlabError: `steps` is out of range, or inside an atomic stage.
        """
        if steps == len(self.steps):
            return self.model
        stage, index = self.locate_step(steps)
        if index > 0 and stage.is_atomic:
            start = steps - index
            stop = start + len(stage.steps)
            raise GraphlabError(
                f"steps={steps} is inside an atomic stage (steps {start} to {stop - 1}), which has "
                f"no intermediate models. Use steps={start} or steps={stop}."
            )
        return stage.replay_steps(index)

    def around(self, step: int) -> tuple[Model | None, Model | None]:
        """The ops of the step with index `step`, and their neighbors, as two small models.

        Returns:
            The models before and after the step. Either is None if it would have no op.
        """
        stage, index = self.locate_step(step)
        return self._get_inspector(stage).extract_step_models(index)

    def effect(self, step: int | None = None) -> "pd.DataFrame":
        """Measure the op count, memory traffic and latency, before and after.

        Args:
            step: The index of the step whose ops are measured. By default, the entire model is.

        Returns:
            A table with the rows "before" and "after".
        """
        import pandas as pd

        if step is None:
            costs = (measure_model_cost(self.original), measure_model_cost(self.model))
        else:
            stage, index = self.locate_step(step)
            costs = self._get_inspector(stage).measure_step_cost(index)
        return pd.DataFrame(costs, index=["before", "after"])

    def copy(self, inputs: Inputs | None = None, dims: Dims | None = None) -> History:
        """An independent history with the same steps.

        Args:
            inputs: New example inputs for its models, on which it is verified again.
            dims: Sizes for generated example inputs, instead of `inputs`.
        """
        if inputs is None and not dims:
            history = History(self.original, self.stages, self._should_verify)
            history._verifications = self._verifications
            return history
        feeds = resolve_feeds(bind_example_inputs(self.model, inputs, dims))

        @functools.cache  # the end of one stage is the start of the next
        def attach_feeds(model: Model) -> Model:
            return attach_example_inputs(model, adapt_feeds(feeds, model))

        stages = [
            dataclasses.replace(stage, start=attach_feeds(stage.start), end=attach_feeds(stage.end))
            for stage in self.stages
        ]
        return History(attach_feeds(self.original), stages, self._should_verify)

    @property
    def table(self) -> "pd.DataFrame":
        """A row per step."""
        import pandas as pd

        rows = [(step.rule, step.removed, step.added, step.tensors) for step in self.steps]
        table = pd.DataFrame(rows, columns=["rule", "removed", "added", "tensors"])
        return table.rename_axis("step")

    def describe_steps(self) -> list[str]:
        """The lines of the summary, without the verification."""
        steps = self.steps
        op_counts = f"{len(self.original.graph):,} → {format_count(len(self.model.graph), 'op')}"
        title = f"{self.original.name}: {op_counts} in {format_count(len(steps), 'step')}"
        if not steps:
            return [title, *self.skipped]
        rule_counts = Counter(step.rule for step in steps).most_common(_MAX_LISTED_RULES)
        rule_summary = ", ".join(f"{rule} ×{count:,}" for rule, count in rule_counts)
        new_notes = [note for note in self.model.notes if note not in self.original.notes]
        return [title, rule_summary, *new_notes, *self.skipped]

    def _format_summary(self) -> list[str]:
        lines = self.describe_steps()
        if self.stages:
            lines.append(repr(self.verification))
        return lines

    def __repr__(self) -> str:
        return "\n".join(self._format_summary())

    def _repr_html_(self) -> str:
        title, *lines = self._format_summary()
        return render_html_summary(title, lines, self.table.drop(columns="tensors"))
