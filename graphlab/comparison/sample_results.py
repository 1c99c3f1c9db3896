"""The result of each sample of a diff, and the score of all of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from graphlab.comparison.confidence_intervals import CONFIDENCE_LEVEL, Estimate
from graphlab.comparison.scoring import SampleScore, is_within_budget
from graphlab.display import format_count

if TYPE_CHECKING:
    import pandas as pd

_OPTIONAL_COLUMNS = ["input", "label", "prediction", "reference_prediction"]


class SampleResult(NamedTuple):
    """A row of `Diff.sample_metrics`."""

    sample: int
    input: str | None
    """The start of a text, or the name of a file."""
    label: Any
    status: str
    rel_l2: float
    score: SampleScore
    """It has no rows if the outputs could not be scored."""
    reference_score: SampleScore
    is_flipped: bool
    """Whether the two sides predict different classes."""

    def compute_change(self) -> tuple[bool, float]:
        """Return a key by which flipped samples are the largest, and then large errors."""
        return self.is_flipped, 0 if math.isnan(self.rel_l2) else self.rel_l2


@dataclass(frozen=True)
class Score:
    """The mean score of both sides. Each estimate has `value`, and `low` and `high` at 95%."""

    metric: str
    model: Estimate
    reference: Estimate
    drop: Estimate
    """The reference's score minus the model's, paired by sample."""
    sample_count: int
    flipped_count: int
    has_labels: bool
    max_drop: float | None
    """None if the score does not decide `Diff.ok`."""
    is_percentage: bool = False
    metric_digest: str | None = None
    """None for a default metric."""

    @property
    def is_within_budget(self) -> bool:
        return self.max_drop is None or is_within_budget(self.drop.value, self.max_drop)

    @property
    def is_drop_insignificant(self) -> bool:
        """Whether there is a drop or a gain, but its confidence interval includes 0."""
        return self.has_labels and self.drop.value != 0 and self.drop.low <= 0 <= self.drop.high

    def format_value(self, value: float) -> str:
        """Format a score as "79.0%" or "0.99812"."""
        return f"{value:.1%}" if self.is_percentage else f"{value:.5g}"

    def format_drop(self, drop: float) -> str:
        """Format a difference of scores as "1.0 points" or "0.0019"."""
        return f"{100 * drop:.1f} points" if self.is_percentage else f"{drop:.2g}"

    def format_interval(self, estimate: Estimate) -> str:
        """Format the bounds of one of this score's estimates. Empty if they are unknown."""
        if not math.isfinite(estimate.high - estimate.low):
            return ""
        format_bound = self.format_drop if estimate is self.drop else self.format_value
        low = format_bound(estimate.low).removesuffix(" points")
        return f"{low} to {format_bound(estimate.high)}"

    def to_dict(self) -> dict[str, Any]:
        """Return the part of `Diff.to_dict`."""
        return {
            "metric": self.metric,
            "model": self.model._asdict(),
            "reference": self.reference._asdict(),
            "drop": self.drop._asdict(),
            "max_drop": self.max_drop,
            "sample_count": self.sample_count,
            "flipped_count": self.flipped_count,
        }

    def describe_values(self) -> str:
        """Return text such as "top-1 accuracy 78.0%, reference 79.0%"."""
        text = f"{self.metric} {self.format_value(self.model.value)}"
        if not self.has_labels:
            return text
        return f"{text}, reference {self.format_value(self.reference.value)}"

    def describe_samples(self) -> str:
        """Return text such as "100 samples, 3 flipped"."""
        text = format_count(self.sample_count, "sample")
        if self.flipped_count:
            text += f", {self.flipped_count:,} flipped"
        return text if self.has_labels else f"{text}, with the reference's outputs as labels"

    def describe_lines(self) -> list[str]:
        """Return the lines of a summary: the score, and what its drop means."""
        value = self.format_value(self.model.value) + self._describe_interval(self.model)
        line = f"Score: {self.metric} {value} on {self.describe_samples()}"
        return [line, self._describe_drop()] if self.has_labels else [line]

    def _describe_drop(self) -> str:
        line = f"The reference scores {self.format_value(self.reference.value)}: a drop of "
        line += self.format_drop(self.drop.value) + self._describe_interval(self.drop)
        if self.is_drop_insignificant:
            line += ", which is not statistically significant"
        return line

    def _describe_interval(self, estimate: Estimate) -> str:
        interval = self.format_interval(estimate)
        return f" ({CONFIDENCE_LEVEL:.0%} interval {interval})" if interval else ""

    def __repr__(self) -> str:
        return "\n".join(self.describe_lines())


def build_sample_table(results: Sequence[SampleResult]) -> "pd.DataFrame":
    """Return `Diff.sample_metrics`."""
    import pandas as pd

    columns: dict[str, list[Any]] = {
        "sample": [result.sample for result in results],
        "input": [result.input for result in results],
        "label": [result.label for result in results],
        "prediction": [result.score.prediction for result in results],
        "reference_prediction": [result.reference_score.prediction for result in results],
        "flipped": [result.is_flipped for result in results],
        "score": [result.score.score for result in results],
        "reference_score": [result.reference_score.score for result in results],
        "rel_l2": [result.rel_l2 for result in results],
        "status": [result.status for result in results],
    }
    for name in _OPTIONAL_COLUMNS:
        if all(item is None for item in columns[name]):
            del columns[name]
    return pd.DataFrame(columns).astype({"flipped": bool}).set_index("sample")
