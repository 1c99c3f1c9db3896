"""Quantization to an accuracy budget, from the Passes tab."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphlab.comparison.sample_files import load_metric, read_samples
from graphlab.model import Model
from graphlab.model.extensions import ExtensionPoint
from graphlab.rewriting.context import get_default_format
from graphlab.system.paths import expand_path
from graphlab.ui.script import format_call

QUANTIZATION_TUNERS = ExtensionPoint[Callable[..., Any]](
    "quantization_tuners", "quantisation tuner"
)
"""For a format's key, a function like `gl.tune_quantization`."""


@dataclass(frozen=True)
class TuningRequest:
    """The fields of the form, which are those of `graphlab quantize`."""

    samples_path: str
    max_drop: float
    labels_path: str = ""
    metric_reference: str = ""
    keep: list[str] = field(default_factory=list)
    exhaustive: bool = False

    def tune_model(self, model: Model, model_path: Path | None) -> Any:
        """Returns a `gl.TuningResult`. The config.json beside `model_path` names the classes."""
        labels_path = expand_path(self.labels_path) if self.labels_path else None
        samples_path = expand_path(self.samples_path)
        samples, labels = read_samples(samples_path, labels_path, model_path)
        metric = load_metric(self.metric_reference) if self.metric_reference else None
        tune = QUANTIZATION_TUNERS.load(get_default_format().key)
        return tune(
            model,
            samples,
            labels,
            metric,
            self.max_drop,
            keep=self.keep,
            exhaustive=self.exhaustive,
        )

    def format_statement(self) -> str:
        """The Python that does the same, once the variables that it names are set."""
        arguments = ["model", "samples", "labels"]
        if self.metric_reference:
            arguments.append("metric")
        arguments.append(f"max_drop={self.max_drop!r}")
        call = format_call(
            "gl.tune_quantization", *arguments, keep=self.keep, exhaustive=self.exhaustive
        )
        return f"result = {call}  # on the samples at {self.samples_path!r}"


def describe_tuning(result: Any) -> dict[str, Any]:
    """The `TuningSummary` of widgets/src/panels/tuning.ts."""
    _, *lines = result.describe_result()
    rows = result.list_rows()
    return {
        "ok": result.ok,
        "headline": f"Budget {result.status}",
        "subtitle": result.describe_model(),
        "lines": lines,
        "metric": result.metric_name,
        "minScore": rows[0]["score"] - result.max_drop,
        "trials": [_describe_trial(row) for row in rows],
    }


def _describe_trial(row: dict[str, Any]) -> dict[str, Any]:
    """A trial that failed has no numbers, and JSON has no NaN."""
    trial = {name: row[name] for name in ("recipe", "status", "reason")}
    numbers = {name: row.get(name, math.nan) for name in ("score", "size_mb", "median_ms")}
    if all(map(math.isfinite, numbers.values())):
        trial["measurements"] = numbers
    return trial
