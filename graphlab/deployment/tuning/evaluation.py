"""Score models on samples in a default ONNX Runtime session, against the float model."""

import contextlib
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphlab.comparison import scoring
from graphlab.comparison.confidence_intervals import Estimate, estimate_mean
from graphlab.comparison.output_pairing import Outputs
from graphlab.comparison.scoring import Metric, SampleScore
from graphlab.display import iterate_with_progress
from graphlab.execution.inputs import Feeds
from graphlab.formats.onnx.format import ONNX
from graphlab.formats.onnx.runtime import OnnxRuntime
from graphlab.model import LoadRequest, Model
from graphlab.model.types import is_float
from graphlab.system.atomic_files import report_write_errors

PROBE_SAMPLE_COUNT = 16
"""Every evaluation runs this many samples at least. Errors and latencies are measured on them."""


class Sample(NamedTuple):
    feeds: Feeds
    label: Any
    reference_outputs: dict[str, Any]
    reference_score: SampleScore
    reference_ms: float


@dataclass
class Evaluation:
    """The results of one saved model on the first of `samples`."""

    samples: Sequence[Sample]
    size_bytes: int
    scores: list[SampleScore] = field(default_factory=list)
    squared_norms: dict[str, np.ndarray] = field(default_factory=dict)
    """For each output, the sums of squares of its error and of its expected values."""
    latencies_ms: list[float] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        return len(self.scores) == len(self.samples)

    @property
    def score(self) -> Estimate:
        return scoring.estimate_score(self.scores)

    @property
    def drop(self) -> Estimate:
        return scoring.estimate_drop(self._get_reference_scores(), self.scores)

    @property
    def error(self) -> float:
        """The RMS relative L2 error of the outputs, which is far less noisy than an accuracy.

        The samples are pooled, since one whose logits are near 0 would otherwise dominate.
        """
        ratios = [error / (expected or 1) for error, expected in self.squared_norms.values()]
        error = math.sqrt(statistics.fmean(ratios or [0]))
        return math.inf if math.isnan(error) else error

    @property
    def median_ms(self) -> float:
        return statistics.median(self.latencies_ms)

    def add_errors(self, outputs: dict[str, Any], expected_outputs: dict[str, Any]) -> None:
        arrays = _flatten_float_outputs(outputs)
        for name, expected in _flatten_float_outputs(expected_outputs).items():
            actual = arrays.get(name)
            if actual is None or actual.shape != expected.shape:
                actual = np.zeros_like(expected)
            is_finite = np.isfinite(expected)
            errors = actual[is_finite] - expected[is_finite]
            norms = np.array([np.square(errors).sum(), np.square(expected[is_finite]).sum()])
            self.squared_norms[name] = norms + self.squared_norms.get(name, 0)

    def is_within_budget(self, max_drop: float) -> bool:
        return self.is_complete and scoring.is_within_budget(self.drop.value, max_drop)

    def is_over_budget(self, max_drop: float) -> bool:
        """Whether the samples so far show, with 95% confidence, that the drop is too large."""
        return self.drop.low > max_drop or math.isnan(self.drop.value)

    def has_margin(self, max_drop: float) -> bool:
        """Whether the losses alone, plus their standard error, are within the budget.

        A sample that rounding happens to improve offsets no loss: on other samples it would not.
        """
        losses = self._compute_losses()
        upper_bound = losses.mean() + losses.std() / math.sqrt(len(losses))
        return self.is_complete and scoring.is_within_budget(upper_bound, max_drop)

    def lacks_margin(self, max_drop: float) -> bool:
        """Whether the samples so far rule out `has_margin`."""
        losses = self._compute_losses()
        best_final_loss = losses.mean() * len(self.scores) / len(self.samples)
        return not best_final_loss <= max_drop or estimate_mean(losses).low > max_drop

    def _get_reference_scores(self) -> list[SampleScore]:
        return [sample.reference_score for sample in self.samples[: len(self.scores)]]

    def _compute_losses(self) -> np.ndarray:
        """By how much each row of each sample scores below the reference, or 0."""
        drops: list[float] = []
        for expected, actual in zip(self._get_reference_scores(), self.scores, strict=True):
            row_pairs = zip(expected.row_scores, actual.row_scores, strict=False)
            drops += [float(before) - float(after) for before, after in row_pairs]
        return np.maximum(drops or [0.0], 0)


type StopCondition = Callable[[Evaluation], bool]


class Evaluator:
    """Runs the float `model` once on all samples, and then scores other models against that."""

    def __init__(
        self, model: Model, labelled_feeds: Sequence[tuple[Feeds, Any]], metric: Metric | None
    ) -> None:
        self.samples: list[Sample] = []
        runs = _run_model(model, [feeds for feeds, _ in labelled_feeds], "Running the float model")
        for (outputs, latency_ms), (feeds, label) in zip(runs, labelled_feeds, strict=True):
            if not self.samples:
                self.scorer = scoring.create_scorer(outputs, label, metric, model)
            score = self.scorer.score_sample(outputs, outputs, label)
            self.samples.append(Sample(feeds, label, outputs, score, latency_ms))

    def evaluate_model(
        self,
        model: Model,
        samples: Sequence[Sample],
        description: str,
        should_stop: StopCondition | None = None,
    ) -> Evaluation:
        """Save `model`, and score the file. `should_stop` may end that before the last sample."""
        with _save_temporarily(model) as path:
            evaluation = Evaluation(samples, _count_directory_bytes(path.parent))
            saved_model = model.replace_graph(ONNX.read_file(path, LoadRequest()).ir)
            self._add_results(evaluation, saved_model, description, should_stop)
        return evaluation

    def measure_error(self, model: Model, samples: Sequence[Sample]) -> float:
        """`Evaluation.error`, without saving `model` or running more samples than that needs."""
        evaluation = Evaluation(samples[:PROBE_SAMPLE_COUNT], size_bytes=0)
        self._add_results(evaluation, model, "Measuring the error", None)
        return evaluation.error

    def _add_results(
        self,
        evaluation: Evaluation,
        model: Model,
        description: str,
        should_stop: StopCondition | None,
    ) -> None:
        runs = _run_model(model, [sample.feeds for sample in evaluation.samples], description)
        next_check_count = PROBE_SAMPLE_COUNT
        for (outputs, latency_ms), sample in zip(runs, evaluation.samples, strict=True):
            expected = sample.reference_outputs
            evaluation.scores.append(self.scorer.score_sample(outputs, expected, sample.label))
            sample_count = len(evaluation.scores)
            if sample_count <= PROBE_SAMPLE_COUNT:
                evaluation.add_errors(outputs, expected)
                evaluation.latencies_ms.append(latency_ms)
            if should_stop and sample_count == next_check_count:
                if should_stop(evaluation):
                    break
                next_check_count += sample_count // 4  # a check takes time linear in the count


def measure_saved_size(model: Model) -> int:
    with _save_temporarily(model) as path:
        return _count_directory_bytes(path.parent)


@contextlib.contextmanager
def _save_temporarily(model: Model) -> Iterator[Path]:
    with report_write_errors(Path(tempfile.gettempdir())):
        directory = tempfile.TemporaryDirectory(prefix="graphlab-", ignore_cleanup_errors=True)
    with directory:
        path = Path(directory.name, "model.onnx")
        model.save(path)
        yield path


def _count_directory_bytes(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.iterdir())


def _run_model(
    model: Model, feeds_list: Sequence[Feeds], description: str
) -> Iterator[tuple[dict[str, Any], float]]:
    """Yield the outputs by name, and the milliseconds, of each run of the full graph."""
    options = model.runtime_options if model.runtime_name == OnnxRuntime.name else {}
    output_names = [str(value.name) for value in model.graph.outputs]
    with OnnxRuntime(model.ir, **options).open_session(model) as session:
        for feeds in iterate_with_progress(feeds_list, description):
            start_time = time.perf_counter()
            outputs = session.run_graph(feeds)
            latency_ms = (time.perf_counter() - start_time) * 1000
            yield dict(zip(output_names, outputs, strict=True)), latency_ms


def _flatten_float_outputs(outputs: dict[str, Any]) -> dict[str, np.ndarray]:
    """The float arrays among `outputs`, or else the other numeric ones, as float64."""
    arrays = Outputs.from_results(outputs).arrays
    names = [name for name, array in arrays.items() if is_float(array.dtype)]
    names = names or [name for name, array in arrays.items() if array.dtype.kind in "biu"]
    return {name: arrays[name].astype(np.float64) for name in names}
