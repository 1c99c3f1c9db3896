"""A diff that is open in the Explorer: its two sides, and the sample that they run on."""

import operator
from dataclasses import dataclass
from typing import Any

from graphlab.comparison import Diff
from graphlab.comparison.diff_sources import DiffSources
from graphlab.comparison.sample_results import SampleResult
from graphlab.comparison.subjects import GraphSubject
from graphlab.errors import GraphlabError
from graphlab.ui import saved_diff


@dataclass(frozen=True)
class SampleView:
    diff: Diff
    sources: DiffSources
    sample: int | None
    """None if the diff has no samples."""

    @classmethod
    def from_diff(cls, diff: Diff, sample: int | None = None) -> SampleView:
        """By default, `sample` is the one that changed most."""
        if diff.sources is None:
            raise GraphlabError(
                "This diff does not hold its models: it was pickled, or is not from gl.diff. "
                "Use gl.explore(model, inputs, reference)."
            )
        sample_count = len(diff.sample_results)
        if sample is None:
            results = saved_diff.select_notable_samples(diff)
            return cls(diff, diff.sources, results[0].sample if results else None)
        if not hasattr(sample, "__index__") or not 0 <= sample < sample_count:
            raise GraphlabError(
                f"sample={sample!r} is not in the index of diff.sample_metrics, "
                f"which has {sample_count:,} rows."
            )
        return cls(diff, diff.sources, operator.index(sample))

    @property
    def model(self) -> Any:
        subject = self.sources.binding.model
        return subject.model if isinstance(subject, GraphSubject) else self.sources.model

    @property
    def reference(self) -> Any:
        subject = self.sources.binding.reference
        return subject.model if isinstance(subject, GraphSubject) else self.sources.reference

    def load_inputs(self) -> Any:
        """Return the inputs of `sample` in a form that the model takes."""
        sources = self.sources
        inputs = sources.inputs
        feeds = sources.feeds
        if sources.samples is not None and self.sample:
            inputs = sources.samples.get_inputs(self.sample)
            feeds = sources.binding.bind_sample(inputs, sources.decoding)
        subject = sources.binding.model
        return subject.bind_feeds(feeds) if isinstance(subject, GraphSubject) else inputs

    def describe_samples(self) -> dict[str, Any] | None:
        """The `SampleList` of widgets/src/panels/samples.ts, or None without samples."""
        diff = self.diff
        if self.sample is None:
            return None
        results = saved_diff.select_notable_samples(diff)
        return {
            "ok": diff.ok,
            "headline": diff.headline,
            "lines": diff.score.describe_lines() if diff.score else [],
            "title": saved_diff.describe_sample_selection(diff),
            "samples": [_describe_sample(result) for result in results],
            "current": _describe_sample(diff.sample_results[self.sample]),
        }


def _describe_sample(result: SampleResult) -> dict[str, Any]:
    details = []
    if result.is_flipped:
        before = saved_diff.format_class(result.reference_score.prediction)
        after = saved_diff.format_class(result.score.prediction)
        details.append(f"class {before} → {after}" if before else "flipped")
    if label := saved_diff.format_class(result.label):
        details.append(f"label {label}")
    details.append(f"error {saved_diff.format_number(result.rel_l2)}")
    return {"index": result.sample, "input": result.input, "details": " · ".join(details)}
