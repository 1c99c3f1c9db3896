"""A stage: a group of passes that is applied and replayed as one."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from graphlab.display import iterate_with_progress
from graphlab.model import Model
from graphlab.model.annotations import restore_annotations
from graphlab.model.graph import pause_gc
from graphlab.rewriting.driver import RewriteDriver, require_format
from graphlab.rewriting.pass_types import FunctionalPass, Pass, Step
from graphlab.rewriting.provenance import record_provenance


@dataclass(frozen=True, eq=False)
class Stage:
    start: Model
    end: Model
    steps: list[Step]
    passes: Sequence[Pass] = ()
    """The passes to replay. Without them the stage is atomic: it has no intermediate models."""
    skip_reason: str | None = None
    """Why `end` cannot run on this machine."""
    is_partial: bool = False
    """Whether `end` may need the next stage before it runs, as within a lowering pipeline."""

    @property
    def changes_results(self) -> bool:
        return any(step.source_pass and step.source_pass.changes_results for step in self.steps)

    @property
    def changes_format(self) -> bool:
        return self.start.format is not self.end.format

    @property
    def is_atomic(self) -> bool:
        return not self.passes

    def replay_steps(self, step_count: int) -> Model:
        """The model after the first `step_count` steps."""
        if step_count == 0:
            return self.start
        if step_count == len(self.steps):
            return self.end
        with pause_gc():
            driver = RewriteDriver(self.start)
            first_steps = itertools.islice(driver.apply_passes(self.passes), step_count)
            steps = list(iterate_with_progress(first_steps, "Replaying", step_count))
        model = self.start.replace_graph(driver.ir)
        _annotate_result(self.start, model, steps)
        return model

    def truncate_steps(self, step_count: int) -> Stage:
        """This stage with only its first `step_count` steps."""
        end = self.replay_steps(step_count)
        return dataclasses.replace(self, end=end, steps=self.steps[:step_count])


def select_first_steps(stages: Sequence[Stage], step_count: int, round_up: bool) -> list[Stage]:
    """The stages of the first `step_count` steps. `round_up` keeps a partly covered atomic one."""
    selected_stages = []
    for stage in stages:
        if step_count >= len(stage.steps):
            selected_stages.append(stage)
        elif step_count > 0 and not stage.is_atomic:
            selected_stages.append(stage.truncate_steps(step_count))
        elif step_count > 0 and round_up:
            selected_stages.append(stage)
        step_count -= len(stage.steps)
    return selected_stages


def run_passes(model: Model, passes: Sequence[Pass]) -> list[Stage]:
    """A stage for each group of `passes` that changes `model`."""
    stages: list[Stage] = []
    for group in _group_passes(passes):
        stage = run_stage(model, group)
        if stage.steps:
            stages.append(stage)
            model = stage.end
    return stages


def _group_passes(passes: Sequence[Pass]) -> Iterator[list[Pass]]:
    """A `FunctionalPass` is a group by itself. The others are grouped by `changes_results`."""

    def get_group_key(graph_pass: Pass) -> object:
        return object() if isinstance(graph_pass, FunctionalPass) else graph_pass.changes_results

    for _, group in itertools.groupby(passes, get_group_key):
        yield list(group)


def run_stage(start: Model, passes: Sequence[Pass]) -> Stage:
    """Apply one `FunctionalPass`, or any number of rules and in-place passes."""
    require_format(start, passes)
    if isinstance(passes[0], FunctionalPass):
        return _run_functional_pass(start, passes[0])
    with pause_gc():
        driver = RewriteDriver(start)
        steps = list(iterate_with_progress(driver.apply_passes(passes), "Rewriting"))
    end = start.replace_graph(driver.ir)
    if steps:
        _annotate_result(start, end, steps)
    return Stage(start, end, steps, passes)


def _run_functional_pass(start: Model, functional_pass: FunctionalPass) -> Stage:
    start.require_valid()
    end, steps = functional_pass.function(start)
    if end.ir is not start.ir:
        _annotate_result(start, end, steps)
    steps = [
        dataclasses.replace(step, source_pass=step.source_pass or functional_pass) for step in steps
    ]
    return Stage(start, end, steps)


def _annotate_result(start: Model, end: Model, steps: Sequence[Step]) -> None:
    with pause_gc():
        restore_annotations(start.ir, end.ir)
        record_provenance(start, end, steps)
