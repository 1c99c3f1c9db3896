"""Compare and score the samples after the first."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, NamedTuple

from graphlab.comparison import digests, parallel, tolerances
from graphlab.comparison.case_runner import run_case
from graphlab.comparison.cases import CaseContext, CaseState, ComparisonCase
from graphlab.comparison.merging import merge_diff_into
from graphlab.comparison.result import Diff
from graphlab.comparison.sample_scorer import SampleScorer
from graphlab.comparison.sample_set import SampleSet
from graphlab.display import iterate_with_progress
from graphlab.execution.decoding import DecodeOptions
from graphlab.execution.inputs import Feeds

MAX_MATCHED_OPS = 2000
"""Tensor matching costs dozens of runs. Samples get it until this many ops have been matched."""
MAX_SUSPICIOUS_SAMPLES = 3
"""After that, this many more get it, if their outputs are a mismatch or unusually lossy."""
FAULT_COST_FACTOR = 10
"""Matching is about this much slower with a fault, which later samples mostly only repeat."""


class _BoundSample(NamedTuple):
    position: int
    description: str | None
    feeds: Feeds
    label: Any


@dataclass
class SampleRunner:
    """An executor gets a copy with each batch."""

    context: CaseContext
    scorer: SampleScorer
    op_count: int
    decoding: DecodeOptions | None
    open_sessions: Callable[[], contextlib.AbstractContextManager[None]]
    run_decode_steps: Callable[[ComparisonCase, Diff], object]
    _suspicious_count: int = 0
    _has_faults: bool = False

    def run_samples(
        self, samples: SampleSet, first_state: CaseState, diff: Diff, executor: Executor | None
    ) -> None:
        """Add all of `samples` and their score to `diff`, the result of the first of them."""
        self._has_faults = bool(diff.faults)
        first = samples.first_sample
        diff.sample_results = [
            self.scorer.score_case(first_state, diff, 0, first.describe_input(), first.label)
        ]
        sample_digests = [digests.digest_sample(first.inputs, first_state.case.feeds, first.label)]
        bound_samples = self._bind_samples(samples, sample_digests)
        if executor is None:
            batch_diffs: Iterator[Diff] = (self._run_batch([sample]) for sample in bound_samples)
        else:
            batch_diffs = parallel.map_batches(self._run_batch, bound_samples, executor)
        for batch_diff in batch_diffs:
            merge_diff_into(diff, batch_diff)
            diff.sample_results += batch_diff.sample_results
            for result in batch_diff.sample_results:
                samples.record_result(result)
        diff.input_digest = digests.combine_digests(sample_digests)
        self.scorer.add_score(diff)

    def _bind_samples(self, samples: SampleSet, digest_list: list[str]) -> Iterator[_BoundSample]:
        """Yield the remaining `samples`, and append the digest of each to `digest_list`."""
        remaining_samples = samples.iterate_remaining()
        for sample in iterate_with_progress(remaining_samples, "Samples", samples.later_count):
            feeds = self.context.binding.bind_sample(sample.inputs, self.decoding)
            digest_list.append(digests.digest_sample(sample.inputs, feeds, sample.label))
            yield _BoundSample(sample.position, sample.describe_input(), feeds, sample.label)

    def _run_batch(self, batch: list[_BoundSample]) -> Diff:
        batch_diff = Diff("", "")
        with self.open_sessions():
            for sample in batch:
                state, diff = self._run_sample(sample)
                self.run_decode_steps(state.case, diff)
                merge_diff_into(batch_diff, diff)
                batch_diff.sample_results.append(
                    self.scorer.score_case(
                        state, diff, sample.position, sample.description, sample.label
                    )
                )
        return batch_diff

    def _run_sample(self, sample: _BoundSample) -> tuple[CaseState, Diff]:
        expected = self.context.binding.compute_expected_outputs(sample.feeds)
        case = ComparisonCase.from_sample(sample.position, sample.feeds, expected)
        matching_cost = self.op_count * (FAULT_COST_FACTOR if self._has_faults else 1)
        case.should_match_tensors = sample.position * matching_cost < MAX_MATCHED_OPS
        case.should_localize = case.should_match_tensors
        state = CaseState(self.context, case)
        diff = run_case(state)
        if state.matching is None and self._is_suspicious(state):
            self._suspicious_count += 1
            case = dataclasses.replace(case, should_match_tensors=True, should_localize=True)
            state = CaseState(self.context, case)
            diff = run_case(state)
        self._has_faults = self._has_faults or bool(diff.faults)
        return state, diff

    def _is_suspicious(self, state: CaseState) -> bool:
        if self._has_faults or self._suspicious_count >= MAX_SUSPICIOUS_SAMPLES:
            return False
        max_loss = tolerances.MAX_LOSS_GROWTH * self.context.explained_loss
        return state.is_mismatch or state.loss > max(max_loss, tolerances.MIN_SUSPICIOUS_LOSS)
