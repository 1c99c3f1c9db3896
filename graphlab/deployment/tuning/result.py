"""What `gl.tune_quantization` returns."""

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from graphlab import plots
from graphlab.comparison import scoring
from graphlab.comparison.confidence_intervals import Estimate
from graphlab.deployment.tuning.evaluation import PROBE_SAMPLE_COUNT, Sample
from graphlab.deployment.tuning.trial import Trial
from graphlab.display import format_count, render_html_summary
from graphlab.model import Model
from graphlab.rewriting.history import History

if TYPE_CHECKING:
    import pandas as pd
    from plotly.graph_objects import Figure

_BYTES_PER_MEGABYTE = 1e6
_COLUMNS = "recipe status score drop error size_mb median_ms samples held_out_drop reason".split()


@dataclass(eq=False, repr=False)
class TuningResult:
    """The selected model, the evidence that it meets the budget or not, and all trials."""

    history: History
    """From the original to `model`."""
    metric_name: str
    max_drop: float
    held_out_indices: list[int]
    """The samples that calibration and the search never saw."""
    is_interrupted: bool
    _selected_trial: Trial
    _trials: Sequence[Trial]
    _search_samples: Sequence[Sample]
    _float_size_bytes: int

    @property
    def model(self) -> Model:
        """The smallest model within the budget, or else the most accurate that was tried."""
        return self.history.model

    @property
    def status(self) -> str:
        """One of "met", "not met", and "unconfirmed" if an interrupt ended the held-out run."""
        if not self._selected_trial.is_within_budget(self.max_drop):
            return "not met"
        return "met" if self._selected_trial.held_out_evaluation else "unconfirmed"

    @property
    def ok(self) -> bool:
        """Whether the saved model's drop is within the budget, on search and held-out samples."""
        return self.status == "met"

    @property
    def score(self) -> Estimate | None:
        """The model's score on the held-out samples, with its 95% interval."""
        evaluation = self._selected_trial.held_out_evaluation
        return evaluation.score if evaluation else None

    @property
    def drop(self) -> Estimate | None:
        """The float model's score minus the model's on the held-out samples, with its interval."""
        evaluation = self._selected_trial.held_out_evaluation
        return evaluation.drop if evaluation else None

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of `gl.passes.quantize` for the model's recipe."""
        return self._selected_trial.recipe.get_options()

    @property
    def float_tensors(self) -> list[str]:
        """The quantizers that were then removed, as `gl.passes.keep_float` takes them."""
        return list(self._selected_trial.float_tensors)

    @functools.cached_property
    def trials(self) -> "pd.DataFrame":
        """A row for the float model, and one for each candidate, on the search samples."""
        import pandas as pd

        return pd.DataFrame(self.list_rows(), columns=_COLUMNS).rename_axis("trial")

    def list_rows(self) -> list[dict[str, Any]]:
        """The rows of `trials`, without the cells that have no value."""
        reference_score = self._compute_reference_score()
        probe_samples = self._search_samples[:PROBE_SAMPLE_COUNT]
        reference_row = {
            "recipe": "float",
            "status": "reference",
            "score": reference_score,
            "drop": 0.0,
            "error": 0.0,
            "size_mb": self._float_size_bytes / _BYTES_PER_MEGABYTE,
            "median_ms": statistics.median(sample.reference_ms for sample in probe_samples),
            "samples": len(self._search_samples),
            "reason": "",
        }
        return [reference_row, *(self._build_row(trial, reference_score) for trial in self._trials)]

    def plot(self) -> "Figure":
        """Plot each trial's score against its size and its latency, with the Pareto fronts."""
        title = f"{self.model.name}: trials on {len(self._search_samples):,} search samples"
        min_score = self._compute_reference_score() - self.max_drop
        return plots.plot_pareto_front(self.trials, title, self.metric_name, min_score)

    def describe_model(self) -> str:
        """The sizes before and after, and the recipe."""
        trial = self._selected_trial
        sizes = " → ".join(map(_format_size, (self._float_size_bytes, trial.size_bytes)))
        return f"{sizes} · {trial.description}"

    def describe_result(self) -> list[str]:
        """The title, and then the evidence for it."""
        lines = [f"{self.model.name}: budget {self.status} · {self.describe_model()}"]
        lines += self._describe_held_out_run()
        if self.is_interrupted:
            lines.append(
                f"The search was interrupted after {format_count(len(self._trials), 'trial')}."
            )
        elif not self.ok:
            lines.append(
                f"No quantised model stayed within max_drop={self.max_drop:g}; this is the most "
                "accurate one that was tried. Raise max_drop, or give more samples."
            )
        return [
            *lines,
            *(note for note in self.model.notes if note not in self.history.original.notes),
        ]

    def _describe_held_out_run(self) -> list[str]:
        score, drop = self.score, self.drop
        if score is None or drop is None:
            return ["It has not been scored on the held-out samples."]
        samples = format_count(len(self.held_out_indices), "held-out sample")
        lines = [
            f"On {samples}, {self.metric_name} is {score.value:.4g} against "
            f"{score.value + drop.value:.4g} in float: a drop of {drop.value:.2g} "
            f"(95% interval {drop.low:.2g} to {drop.high:.2g}), with max_drop={self.max_drop:g}."
        ]
        if self.ok and not drop.high <= self.max_drop:
            limit = f"a drop of {drop.high:.2g}" if math.isfinite(drop.high) else "any drop"
            lines.append(f"So few samples cannot rule out {limit} on other inputs.")
        use_count = sum(trial.held_out_evaluation is not None for trial in self._trials)
        if self.ok and use_count > 1:
            lines.append(
                f"Those samples first rejected {format_count(use_count - 1, 'candidate')}, "
                "so the interval is somewhat optimistic."
            )
        return lines

    def _compute_reference_score(self) -> float:
        scores = [sample.reference_score for sample in self._search_samples]
        return scoring.estimate_score(scores).value

    def _build_row(self, trial: Trial, reference_score: float) -> dict[str, Any]:
        status = trial.get_status(self.max_drop)
        if trial is self._selected_trial and status == "within budget":
            status = "selected"
        row: dict[str, Any] = {"recipe": trial.description, "status": status, "samples": 0}
        row["reason"] = trial.failure_message
        if evaluation := trial.evaluation:
            row |= {
                # A trial that stopped early saw other samples, so only its drop is comparable.
                "score": reference_score - evaluation.drop.value,
                "drop": evaluation.drop.value,
                "error": evaluation.error,
                "size_mb": evaluation.size_bytes / _BYTES_PER_MEGABYTE,
                "median_ms": evaluation.median_ms,
                "samples": len(evaluation.scores),
            }
        if trial.held_out_evaluation:
            row["held_out_drop"] = trial.held_out_evaluation.drop.value
        return row

    def __repr__(self) -> str:
        return "\n".join(self.describe_result())

    def _repr_html_(self) -> str:
        title, *lines = self.describe_result()
        return render_html_summary(title, lines, self.trials.drop(columns="reason"))


def _format_size(size_bytes: float) -> str:
    return f"{size_bytes / _BYTES_PER_MEGABYTE:.3g} MB"
