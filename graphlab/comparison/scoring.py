"""Score the outputs of a model on samples, by the user's metric or by a default one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphlab.comparison import metrics, predictions
from graphlab.comparison.confidence_intervals import Estimate, estimate_mean, estimate_mean_drop
from graphlab.comparison.output_pairing import Outputs
from graphlab.errors import GraphlabError, format_names
from graphlab.model import Model
from graphlab.model.types import is_float

type Metric = Callable[[dict[str, Any], Any], float]
"""Takes the outputs by name and the label of one sample. Higher is better."""
type NamedOutputs = Mapping[str, Any]

DEFAULT_MAX_DROP = 0.01
IGNORED_LABEL = -100
"""As in PyTorch's losses, a position with this label is padding."""
_DROP_ROUNDING_ERROR = 1e-12
"""A drop of 0.79 - 0.78 must meet a `max_drop` of 0.01."""
_METRIC_REMEDY = "Pass metric=, a function of the outputs and the label."


class NoDefaultMetricError(GraphlabError):
    """Neither accuracy nor cosine similarity measures these outputs."""


class SampleScore(NamedTuple):
    """The result of one model on one sample."""

    row_scores: tuple[float, ...]
    """One for each row of a batch, or one in all. A bool where a row is only right or wrong."""
    prediction: Any = None
    """A classifier's class, or an array of several."""

    @property
    def score(self) -> float:
        return float(np.mean(self.row_scores)) if self.row_scores else math.nan


class Scorer(ABC):
    """A metric, bound to the outputs of one model."""

    name: str
    """Such as "top-1 accuracy"."""
    is_accuracy = False
    class_output: predictions.ClassOutput | None = None

    def score_sample(
        self, outputs: NamedOutputs, reference_outputs: NamedOutputs, label: Any = None
    ) -> SampleScore:
        """Score `outputs` against `label`, or against `reference_outputs` if `label` is None."""
        row_scores = self._score_rows(outputs, reference_outputs, label)
        if self.class_output is None:
            return SampleScore(tuple(row_scores))
        classes = self._predict_classes(outputs)
        prediction = classes.item() if classes.size == 1 else classes.squeeze()
        return SampleScore(tuple(row_scores), prediction)

    @abstractmethod
    def _score_rows(
        self, outputs: NamedOutputs, reference_outputs: NamedOutputs, label: Any
    ) -> list[float]: ...

    def _predict_classes(self, outputs: NamedOutputs) -> np.ndarray:
        assert self.class_output is not None
        array = _flatten_outputs(outputs)[self.class_output.name]
        return predictions.predict_classes(array, self.class_output.threshold)


def create_scorer(
    reference_outputs: NamedOutputs,
    label: Any = None,
    metric: Metric | None = None,
    model: Model | None = None,
) -> Scorer:
    """Bind `metric`, or choose top-1 accuracy for a classifier and otherwise cosine similarity.

    Args:
        reference_outputs: Those of the first sample, as `gl.run` returns them.
        label: That of the first sample, or None if there are no labels.
        metric: The user's metric.
        model: The graph with these outputs. Its last ops tell logits from an embedding.

    Raises:
        GraphlabError: `metric` is not callable, or is None although no default suits the outputs.
    """
    arrays = _flatten_outputs(reference_outputs)
    if metric is not None:
        class_output = predictions.find_class_output(arrays, model, has_class_labels=False)
        return _CustomScorer(metric, class_output)
    has_labels = label is not None
    has_class_labels = has_labels and _is_class_label(label, arrays)
    if has_class_labels or not has_labels:
        if class_output := predictions.find_class_output(
            arrays, model, has_class_labels=has_class_labels
        ):
            return _AccuracyScorer(class_output, has_labels)
    return _CosineScorer(arrays)


def estimate_score(scores: Sequence[SampleScore]) -> Estimate:
    """Return the mean of all rows of `scores`, with its 95% confidence interval."""
    return estimate_mean(_concatenate_rows(scores))


def estimate_drop(
    reference_scores: Sequence[SampleScore], scores: Sequence[SampleScore]
) -> Estimate:
    """Return the reference's score minus the model's on the same samples, with its interval."""
    return estimate_mean_drop(_concatenate_rows(reference_scores), _concatenate_rows(scores))


def is_within_budget(drop: float, max_drop: float) -> bool:
    """Return whether `drop` is at most `max_drop`, but for rounding. False for NaN."""
    return drop <= max_drop + _DROP_ROUNDING_ERROR


class _AccuracyScorer(Scorer):
    is_accuracy = True
    class_output: predictions.ClassOutput

    def __init__(self, class_output: predictions.ClassOutput, has_labels: bool) -> None:
        self.name = "top-1 accuracy" if has_labels else "top-1 agreement"
        self.class_output = class_output

    def _score_rows(
        self, outputs: NamedOutputs, reference_outputs: NamedOutputs, label: Any
    ) -> list[float]:
        reference_classes = self._predict_classes(reference_outputs)
        expected_classes = reference_classes
        if label is not None:
            reference_array = _flatten_outputs(reference_outputs)[self.class_output.name]
            expected_classes = self._read_label(label, reference_array, reference_classes.shape)
        classes = self._predict_classes(outputs)
        is_correct: np.ndarray = np.zeros(expected_classes.shape, bool)
        if classes.shape == expected_classes.shape:
            is_correct = classes == expected_classes
        is_scored: np.ndarray = expected_classes != IGNORED_LABEL
        row_count = len(expected_classes) if expected_classes.ndim else 1
        if expected_classes.size == row_count:
            return list(np.asarray(is_correct)[is_scored].tolist())
        rows = zip(is_correct, is_scored, strict=True)
        return [float(row[mask].mean()) for row, mask in rows if mask.any()]

    def _read_label(self, label: Any, scores: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Return `label` as classes of `shape`. `scores` is the reference's output."""
        name = self.class_output.name
        classes = np.asarray(label)
        if _is_one_hot(classes, scores):
            classes = predictions.predict_classes(classes.reshape(scores.shape).astype(float))
        if classes.size != math.prod(shape):
            raise GraphlabError(
                f"A label has the shape {list(classes.shape)}, and output {name!r} predicts "
                f"{list(shape)} classes. Give a class for each row of the sample. {_METRIC_REMEDY}"
            )
        if _is_text(classes) != _is_text(scores):
            raise GraphlabError(
                f"The label {label!r} cannot equal a class of output {name!r}, which has the "
                f"dtype {scores.dtype}. Give each class as the model does: an index from 0, "
                "unless the output holds strings."
            )
        if is_float(scores.dtype):
            class_count = max(predictions.count_classes(scores), 2)
            is_valid = np.isin(classes, [IGNORED_LABEL, *range(class_count)])
            if not is_valid.all():
                raise GraphlabError(
                    f"The label {classes[~is_valid].flat[0]} is not a class of output {name!r}. "
                    f"Use an index from 0 to {class_count - 1}. {_METRIC_REMEDY}"
                )
        return classes.reshape(shape)


class _CosineScorer(Scorer):
    """A row of a batch gets the similarity of its worst float output."""

    name = "cosine similarity"

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self._names = [
            name for name, array in arrays.items() if is_float(array.dtype) and array.size != 1
        ]
        if not self._names:
            raise NoDefaultMetricError(
                f"No default metric suits the outputs {format_names(arrays)}: they hold neither "
                f"classes nor a vector of floats. {_METRIC_REMEDY}"
            )

    def _score_rows(
        self, outputs: NamedOutputs, reference_outputs: NamedOutputs, label: Any
    ) -> list[float]:
        arrays = _flatten_outputs(outputs)
        expected_arrays = self._select_expected_arrays(_flatten_outputs(reference_outputs), label)
        row_count = _count_batch_rows(list(expected_arrays.values()))
        similarities = np.ones(row_count)
        for name, expected in expected_arrays.items():
            actual = arrays.get(name)
            if actual is None or actual.shape != expected.shape:
                return [0.0] * row_count
            rows = zip(np.split(actual, row_count), np.split(expected, row_count), strict=True)
            cosines = [metrics.measure_errors(*row).cosine for row in rows]
            similarities = np.minimum(similarities, np.nan_to_num(cosines))
        return list(similarities.tolist())

    def _select_expected_arrays(
        self, reference_arrays: dict[str, np.ndarray], label: Any
    ) -> dict[str, np.ndarray]:
        if label is None:
            return {
                name: reference_arrays[name] for name in self._names if name in reference_arrays
            }
        labels_by_name = label if isinstance(label, Mapping) else {self._names[0]: label}
        expected_arrays = {}
        for name, data in labels_by_name.items():
            array = np.asarray(data)
            reference_array = reference_arrays.get(name)
            if reference_array is None or reference_array.size != array.size:
                raise GraphlabError(
                    f"A label of the shape {list(array.shape)} is neither a class nor the "
                    f"expected value of output {name!r}. {_METRIC_REMEDY}"
                )
            expected_arrays[name] = np.atleast_1d(array.reshape(reference_array.shape))
        return expected_arrays


class _CustomScorer(Scorer):
    def __init__(self, metric: Metric, class_output: predictions.ClassOutput | None) -> None:
        if not callable(metric):
            raise GraphlabError(
                f"metric={metric!r} is not callable. Pass a function metric(outputs, label) that "
                "returns the score of one sample, or None for the default."
            )
        function = getattr(metric, "func", metric)  # of functools.partial
        self.name = getattr(function, "__name__", type(function).__name__)
        self.class_output = class_output
        self._metric = metric

    def _score_rows(
        self, outputs: NamedOutputs, reference_outputs: NamedOutputs, label: Any
    ) -> list[float]:
        try:
            result = self._metric(
                dict(outputs), dict(reference_outputs) if label is None else label
            )
        except Exception as error:
            label_hint = " Without labels=, so is the label." if label is None else ""
            raise GraphlabError(
                f"The metric {self.name} raised {error!r}. Its outputs argument is a dict with "
                f"the keys {format_names(outputs)}.{label_hint}"
            ) from error
        array = np.asarray(result)
        if array.size != 1 or not (array.dtype.kind in "biu" or is_float(array.dtype)):
            raise GraphlabError(
                f"The metric {self.name} returned a {type(result).__name__} of the shape "
                f"{list(array.shape)}. Return one number for each sample."
            )
        score = float(array.item())
        return [bool(score) if score in (0, 1) else score]


def _flatten_outputs(outputs: NamedOutputs) -> dict[str, np.ndarray]:
    return Outputs.from_results(outputs).arrays


def _concatenate_rows(scores: Sequence[SampleScore]) -> np.ndarray:
    rows = [row_score for score in scores for row_score in score.row_scores]
    return np.array(rows or [math.nan])


def _is_class_label(label: Any, arrays: dict[str, np.ndarray]) -> bool:
    """False for a label that is the expected value of a float output."""
    if isinstance(label, Mapping):
        return False
    array = np.asarray(label)
    if not is_float(array.dtype):
        return True
    if any(_is_one_hot(array, scores) for scores in arrays.values()):
        return True
    is_output_sized = any(array.size == output.size for output in arrays.values())
    return not is_output_sized and bool((array == np.round(array)).all())


def _is_one_hot(label: np.ndarray, scores: np.ndarray) -> bool:
    if label.size != scores.size or not is_float(scores.dtype) or _is_text(label):
        return False
    class_count = predictions.count_classes(scores)
    is_binary = bool(np.isin(label, (0, 1)).all())
    return class_count > 1 and is_binary and bool(label.sum() * class_count == label.size)


def _is_text(array: np.ndarray) -> bool:
    return array.dtype.kind in "OUST"


def _count_batch_rows(arrays: list[np.ndarray]) -> int:
    """Return the size of the first axis, if all `arrays` share it and have vectors along it."""
    if any(array.ndim < 2 or array.size <= len(array) for array in arrays):
        return 1
    sizes = {len(array) for array in arrays}
    return sizes.pop() if len(sizes) == 1 else 1
