"""Score the test case of each sample, from the outputs that decided its status."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphlab.comparison.cases import CaseState
from graphlab.comparison.digests import digest_metric
from graphlab.comparison.result import Diff
from graphlab.comparison.sample_results import SampleResult, Score
from graphlab.comparison.scoring import (
    Metric,
    NoDefaultMetricError,
    SampleScore,
    Scorer,
    create_scorer,
    estimate_drop,
    estimate_score,
)
from graphlab.errors import GraphlabError
from graphlab.model import Model
from graphlab.model.arrays import to_host

_MAX_KEPT_ELEMENTS = 1024
"""Larger labels and predictions, such as the masks of images, would fill the memory."""
_NO_SCORE = SampleScore(())

type _Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class ScoringOptions:
    metric: Metric | None = None
    max_drop: float | None = None
    """None if the score is only reported."""
    checks_output_error: bool = True
    """Whether `output_tolerance` applies beside `max_drop`."""


class SampleScorer:
    """Both sides' outputs have the model's names, so that one metric serves both."""

    def __init__(self, options: ScoringOptions, graphs: Sequence[Model]) -> None:
        """`graphs` has the model's graph and then the reference's, as far as they exist."""
        self._options = options
        self._graphs = graphs
        self._scorer: Scorer | None = None
        self._has_labels = False

    def score_case(
        self, state: CaseState, diff: Diff, position: int, description: str | None, label: Any
    ) -> SampleResult:
        """Return the result of the finished test case `state`, whose own diff is `diff`."""
        try:
            score, reference_score = self._score_sides(state, label)
        except GraphlabError as error:
            raise GraphlabError(f"Sample {position} cannot be scored. {error}") from error
        return SampleResult(
            position,
            description,
            _shrink_value(label),
            diff.status,
            diff.output_error,
            score._replace(prediction=_shrink_value(score.prediction)),
            reference_score._replace(prediction=_shrink_value(reference_score.prediction)),
            is_flipped=not np.array_equal(score.prediction, reference_score.prediction),
        )

    def add_score(self, diff: Diff) -> None:
        """Set `diff.score` from `diff.sample_results`, if any of those has a score."""
        results = [result for result in diff.sample_results if result.score.row_scores]
        if self._scorer is None or not results:
            return
        scores = [result.score for result in results]
        reference_scores = [result.reference_score for result in results]
        reference_estimate = estimate_score(reference_scores)
        max_drop = self._options.max_drop
        is_accuracy = self._scorer.is_accuracy
        if is_accuracy and max_drop is not None and reference_estimate.value <= max_drop < 1:
            max_drop = None  # no model could exceed it
            diff.notes.append(
                "The reference gets hardly any label right, so output_tolerance decides. "
                "Check that labels= counts the classes as the model does"
            )
        metric = self._options.metric
        diff.score = Score(
            self._scorer.name,
            estimate_score(scores),
            reference_estimate,
            estimate_drop(reference_scores, scores),
            sample_count=len(results),
            flipped_count=sum(result.is_flipped for result in results),
            has_labels=self._has_labels,
            max_drop=max_drop,
            is_percentage=is_accuracy,
            metric_digest=None if metric is None else digest_metric(metric),
        )
        diff.checks_output_error = max_drop is None or self._options.checks_output_error

    def _score_sides(self, state: CaseState, label: Any) -> tuple[SampleScore, SampleScore]:
        outputs, reference_outputs = _collect_paired_outputs(state)
        if outputs and self._scorer is None:
            self._scorer = self._create_scorer(reference_outputs, label)
            self._has_labels = label is not None
        if not outputs or self._scorer is None:
            return _NO_SCORE, _NO_SCORE
        return (
            self._scorer.score_sample(outputs, reference_outputs, label),
            self._scorer.score_sample(reference_outputs, reference_outputs, label),
        )

    def _create_scorer(self, reference_outputs: _Arrays, label: Any) -> Scorer | None:
        # The reference's graph is preferred, since quantization obscures the last layer.
        graphs = [
            graph for graph in self._graphs if reference_outputs.keys() <= graph.values.keys()
        ]
        graph = graphs[-1] if graphs else None
        try:
            return create_scorer(reference_outputs, label, self._options.metric, graph)
        except NoDefaultMetricError:
            if self._options.max_drop is not None:
                raise
            return None


def _collect_paired_outputs(state: CaseState) -> tuple[_Arrays, _Arrays]:
    """Return nothing if the model failed, lacks an output or has one of another shape."""
    outputs = {}
    reference_outputs = {}
    for pair in state.comparison.pairs if state.comparison else ():
        if pair.reference_name is None:
            continue
        if pair.mismatch_message:
            return {}, {}
        outputs[str(pair.name)] = to_host(pair.actual)
        reference_outputs[str(pair.name)] = to_host(pair.expected)
    return outputs, reference_outputs


def _shrink_value(value: Any) -> Any:
    """Return a label or a prediction for the table: a scalar if it has one element."""
    if not hasattr(value, "shape"):
        return value
    array = np.asarray(value)
    if array.size == 1:
        return array.item()
    return array if array.size <= _MAX_KEPT_ELEMENTS else None
