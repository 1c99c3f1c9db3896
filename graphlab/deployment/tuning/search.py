"""The search: first over recipes, and then over the tensors to keep in float."""

import bisect
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from graphlab.deployment.mixed_precision.float_source import FloatSource
from graphlab.deployment.mixed_precision.passes import make_keep_float_pass
from graphlab.deployment.mixed_precision.quantized_graph import QuantizedGraph
from graphlab.deployment.mixed_precision.quantizer_removal import remove_quantizers
from graphlab.deployment.quantization.model_quantizer import ModelQuantizer
from graphlab.deployment.quantization.passes import make_quantize_pass
from graphlab.deployment.quantization.recipe import Recipe
from graphlab.deployment.tuning.evaluation import Evaluation, Evaluator, Sample, StopCondition
from graphlab.deployment.tuning.recipe_order import (
    FLOAT32_BYTES,
    NEAR_MIN_SIZE_RATIO,
    count_weight_bytes,
    is_hopeless,
)
from graphlab.deployment.tuning.trial import Trial
from graphlab.display import iterate_with_progress
from graphlab.errors import GraphlabError
from graphlab.formats.onnx.full_graph import SessionError
from graphlab.model.costs import count_stored_elements
from graphlab.model.graph import get_stored_tensor
from graphlab.rewriting.history import History
from graphlab.system.atomic_files import WriteError

MAX_CONFIRMATION_COUNT = 3
"""Each use of the held-out samples makes them less independent of the choice."""
_MAX_RETRY_ERROR_RATIO = 0.7
"""After a candidate fails when held out, the next must be more accurate, and not just luckier."""
_EQUAL_SIZE_RATIO = 1.02
"""Within this ratio the earlier recipe is preferred, which is the faster one."""
_MAX_PRUNING_TRIALS = 8
_ACTIVATION_COST_SHARE = 1e-3
"""A float activation costs time but no bytes. It counts as this share of the file."""


class Search:
    """`prepared` is the history up to the simplified float model. Nothing is evaluated twice."""

    def __init__(
        self,
        prepared: History,
        quantizer: ModelQuantizer,
        evaluator: Evaluator,
        samples: Sequence[Sample],
        held_out_samples: Sequence[Sample],
        max_drop: float,
    ) -> None:
        self.trials: list[Trial] = []
        self._prepared = prepared
        self._evaluator = evaluator
        self._samples = samples
        self._held_out_samples = held_out_samples
        self._max_drop = max_drop
        self._max_error = math.inf
        self._quantizer = quantizer
        self._recipe_trials: dict[Recipe, Trial] = {}
        self._mixed_trials: dict[tuple[str, ...], Trial] = {}

    def find_model(self, recipes: Sequence[Recipe], is_exhaustive: bool) -> None:
        """Add trials until `select_trial` meets the budget when held out, or none is left."""
        for _ in range(MAX_CONFIRMATION_COUNT):
            self._try_recipes(recipes, is_exhaustive)
            if not any(map(self._is_acceptable, self.trials)):
                self._try_float_tensors()
            trial = self.select_trial()
            if trial is None or not self._is_acceptable(trial):
                return
            self.confirm_trial(trial)
            if trial.is_within_budget(self._max_drop):
                return
            self._max_error = _MAX_RETRY_ERROR_RATIO * trial.error

    def select_trial(self) -> Trial | None:
        """The smallest trial within the budget, or else the most accurate. None if none has run."""
        trials = [trial for trial in self.trials if trial.history and trial.evaluation]
        acceptable_trials = list(filter(self._is_acceptable, trials))
        if not acceptable_trials:
            return min(trials, key=lambda trial: trial.error, default=None)
        max_size = _EQUAL_SIZE_RATIO * min(trial.size_bytes for trial in acceptable_trials)
        smallest_trials = [trial for trial in acceptable_trials if trial.size_bytes <= max_size]
        most_accurate = min(smallest_trials, key=lambda trial: trial.error)
        return next(filter(self._has_margin, smallest_trials), most_accurate)

    def confirm_trial(self, trial: Trial) -> None:
        assert trial.history is not None
        if trial.held_out_evaluation is None:
            trial.held_out_evaluation = self._evaluator.evaluate_model(
                trial.history.model, self._held_out_samples, "Confirming on held-out samples"
            )

    def release_trials(self) -> list[Trial]:
        """All trials, without their models."""
        for trial in self.trials:
            trial.history = None
        return self.trials

    def _is_acceptable(self, trial: Trial) -> bool:
        return trial.error <= self._max_error and trial.is_within_budget(self._max_drop)

    def _has_margin(self, trial: Trial) -> bool:
        evaluation = trial.evaluation
        if evaluation is None or not self._is_acceptable(trial):
            return False
        return evaluation.has_margin(self._max_drop)

    def _is_over_budget(self, evaluation: Evaluation) -> bool:
        return evaluation.error > self._max_error or evaluation.is_over_budget(self._max_drop)

    def _lacks_margin(self, evaluation: Evaluation) -> bool:
        return evaluation.error > self._max_error or evaluation.lacks_margin(self._max_drop)

    # Recipes

    def _try_recipes(self, recipes: Sequence[Recipe], is_exhaustive: bool) -> None:
        for recipe in iterate_with_progress(recipes, "Trying recipes"):
            if recipe in self._recipe_trials:
                continue
            should_stop: StopCondition | None = None
            if not is_exhaustive:
                if self._is_superfluous(recipe) or is_hopeless(recipe, self._recipe_trials):
                    continue
                is_fallback = recipe.form == "weights" or recipe is recipes[-1]
                should_stop = self._is_over_budget if is_fallback else self._lacks_margin
            self._recipe_trials[recipe] = self._run_recipe(recipe, should_stop)
        # Without a recipe that has a margin, one that was stopped may still be within the budget.
        trial = self.select_trial()
        if trial and trial.history and trial.evaluation and not trial.evaluation.is_complete:
            if not self._is_over_budget(trial.evaluation):
                trial.evaluation = self._evaluate_trial(trial, trial.history, self._is_over_budget)

    def _is_superfluous(self, recipe: Recipe) -> bool:
        """Whether a trial has a margin, and `recipe` cannot be much smaller."""
        for trial in filter(self._has_margin, self.trials):
            if trial.recipe.form in (recipe.form, "weights"):
                return True
            if trial.size_bytes <= self._near_min_size_bytes:
                return True
        return False

    @cached_property
    def _near_min_size_bytes(self) -> float:
        model = self._prepared.model
        weight_bytes = count_weight_bytes(model)
        other_bytes = max(FLOAT32_BYTES * count_stored_elements(model) - weight_bytes, 0)
        return NEAR_MIN_SIZE_RATIO * (weight_bytes / FLOAT32_BYTES + other_bytes)

    def _run_recipe(self, recipe: Recipe, should_stop: StopCondition | None) -> Trial:
        quantize = make_quantize_pass(lambda _: self._quantizer.quantize_model(recipe))
        return self._run_trial(
            Trial(recipe), lambda: self._prepared.copy().apply(quantize), should_stop
        )

    def _run_trial(
        self, trial: Trial, build_history: Callable[[], History], should_stop: StopCondition | None
    ) -> Trial:
        """A candidate that cannot be built or run is a failed trial. A metric's error is raised."""
        try:
            history = build_history()
        except WriteError:
            raise
        except GraphlabError as error:
            trial.failure_message = str(error)
        else:
            try:
                trial.evaluation = self._evaluate_trial(trial, history, should_stop)
                trial.history = history
            except SessionError as error:
                trial.failure_message = str(error)
        self.trials.append(trial)
        return trial

    def _evaluate_trial(
        self, trial: Trial, history: History, should_stop: StopCondition | None
    ) -> Evaluation:
        description = f"Scoring {trial.description}"
        return self._evaluator.evaluate_model(
            history.model, self._samples, description, should_stop
        )

    # Tensors in float

    @cached_property
    def _base_trial(self) -> Trial:
        """The most accurate recipe among the smallest, from which quantizers are removed."""
        trials = self._recipe_trials.values()
        max_size = NEAR_MIN_SIZE_RATIO * min(trial.size_bytes for trial in trials)
        smallest_trials = [trial for trial in trials if trial.size_bytes <= max_size]
        return min(smallest_trials, key=lambda trial: trial.error)

    @cached_property
    def _base_history(self) -> History:
        assert self._base_trial.history is not None
        return self._base_trial.history

    @cached_property
    def _float_source(self) -> FloatSource:
        return FloatSource(self._quantizer.model, self._base_history.model)

    def _try_float_tensors(self) -> None:
        """Find the shortest acceptable start of the ranking, and then what it can do without."""
        if self.select_trial() is None:
            return
        # With all of them in float, the model would not be quantized.
        ranking = list(self._ranked_costs)[:-1]
        lower_count = 0
        count = min(1, len(ranking))
        while count > lower_count and not self._try_names(ranking[:count]):
            lower_count = count
            count = min(2 * count, len(ranking))
        if count == lower_count:
            return
        count = bisect.bisect_left(
            range(count), True, lo=lower_count + 1, key=lambda n: self._try_names(ranking[:n])
        )
        names = ranking[:count]
        costliest_names = sorted(names[:-1], key=self._ranked_costs.__getitem__, reverse=True)
        for name in costliest_names[:_MAX_PRUNING_TRIALS]:
            remaining_names = [other for other in names if other != name]
            if self._try_names(remaining_names):
                names = remaining_names

    @cached_property
    def _ranked_costs(self) -> dict[str, float]:
        """The bytes that each quantizer saves, by decreasing squared error per byte."""
        model = self._base_history.model
        graph = QuantizedGraph(model.graph)
        costs = {}
        gains = {}
        quantizers = graph.find_quantizers().values()
        for name, kind, node in iterate_with_progress(quantizers, "Ranking quantisers"):
            costs[name] = _ACTIVATION_COST_SHARE * self._base_trial.size_bytes
            if kind == "weight":
                for tensor in map(get_stored_tensor, graph.find_weights(node)):
                    costs[name] += 0 if tensor is None else (FLOAT32_BYTES - 1) * tensor.size
            restored_model = remove_quantizers(model, [name], self._float_source)
            error = self._evaluator.measure_error(restored_model, self._samples)
            gains[name] = self._base_trial.error**2 - error**2
        names = sorted(costs, key=lambda name: gains[name] / costs[name], reverse=True)
        return {name: costs[name] for name in names}

    def _try_names(self, names: Iterable[str]) -> bool:
        """Whether the base trial is acceptable without the quantizers `names`."""
        key = tuple(names)
        if key not in self._mixed_trials:
            keep_float = make_keep_float_pass(key, lambda _: self._float_source)
            self._mixed_trials[key] = self._run_trial(
                Trial(self._base_trial.recipe, key),
                lambda: self._base_history.copy().apply(keep_float),
                self._is_over_budget,
            )
            self._release_mixed_models()
        return self._is_acceptable(self._mixed_trials[key])

    def _release_mixed_models(self) -> None:
        """Free the weights of each trial that can no longer be selected."""
        selected_trial = self.select_trial()
        for trial in self._mixed_trials.values():
            if trial is not selected_trial and not self._is_acceptable(trial):
                trial.history = None
