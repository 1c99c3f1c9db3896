"""`gl.tune_quantization`."""

import contextlib
import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from graphlab.comparison.feeds import is_module
from graphlab.comparison.labels import pair_samples
from graphlab.comparison.scoring import DEFAULT_MAX_DROP, Metric
from graphlab.deployment.quantization import passes
from graphlab.deployment.quantization.model_quantizer import ModelQuantizer
from graphlab.deployment.quantization.recipe import FORMS, check_choice
from graphlab.deployment.tuning.evaluation import Evaluator, measure_saved_size
from graphlab.deployment.tuning.recipe_order import list_recipes
from graphlab.deployment.tuning.result import TuningResult
from graphlab.deployment.tuning.search import Search
from graphlab.display import format_count, iterate_with_progress
from graphlab.errors import GraphlabError
from graphlab.execution.inputs import Feeds
from graphlab.formats.onnx.format import ONNX
from graphlab.model import Model
from graphlab.model.sources import Inputs, ModelSource
from graphlab.rewriting.conversion import convert
from graphlab.rewriting.history import History
from graphlab.rewriting.op_selection import OpSelection

_DEFAULT_FORMS = ("qdq", "dynamic", "weights")
_SPLIT_SEED = 0
_MAX_CALIBRATION_SAMPLES = 64


def tune_quantization(
    model: ModelSource,
    samples: Iterable[Inputs],
    labels: Iterable[Any] | None = None,
    metric: Metric | None = None,
    max_drop: float = DEFAULT_MAX_DROP,
    *,
    forms: Iterable[str] = _DEFAULT_FORMS,
    keep: Iterable[str] = (),
    exhaustive: bool = False,
) -> TuningResult:
    """Find the smallest quantized ONNX model whose score is within `max_drop` of the float one's.

    Half of the samples serve calibration and the search, and the other half confirm the result.
    An interrupt ends the search, and the best model so far is confirmed and returned.

    Args:
        model: Anything that `gl.load` opens. Another format is first converted to ONNX.
        samples: Real inputs, a few hundred if possible. Their shapes may differ.
        labels: One for each sample. By default, the float model's outputs are the labels.
        metric: `metric(outputs, label)` scores one sample, and higher is better. By default, it is
            top-1 accuracy for a classifier, and otherwise cosine similarity.
        max_drop: How far the mean score may fall. 0.01 is one point of accuracy.
        forms: The forms of `gl.passes.quantize` that the result may have.
        keep: The ops that stay in float: names, op types, or scope patterns such as "*/ffn/lin2".
        exhaustive: Whether to score every recipe on all search samples, for a full Pareto plot.

    Returns:
        The model, its drop on the held-out samples, and all trials. `ok` says whether the budget
        is met.

    Raises:
        GraphlabError: An argument is invalid, or no recipe gives a model that runs.
    """
    form_list = _check_options(max_drop, forms)
    kept_selectors = OpSelection(keep).selectors
    pairs = list(pair_samples(passes.list_samples(samples), labels))
    if len(pairs) < 2:
        raise GraphlabError(
            f"samples= has {format_count(len(pairs), 'item')}, and half of them are held out. "
            "Pass a list of inputs, a few hundred if possible; split a large batch into rows."
        )
    conversion = convert(model, ONNX.key, inputs=pairs[0][0] if is_module(model) else None)
    float_model = conversion.model
    prepared = History(conversion.original, conversion.stages, verify=False)
    prepared.apply(passes.make_preparation_passes())
    recipes = list_recipes(prepared.model, form_list, kept_selectors)
    labelled_feeds = _bind_samples(float_model, pairs)
    search_indices, held_out_indices = _split_indices(len(pairs))
    calibration_indices = search_indices[:_MAX_CALIBRATION_SAMPLES]
    quantizer = ModelQuantizer(prepared.model, [labelled_feeds[i][0] for i in calibration_indices])
    quantizer.select_kept_ops(kept_selectors)  # raises for a misspelled name before any long run
    evaluator = Evaluator(float_model, labelled_feeds, metric)
    search_samples = [evaluator.samples[index] for index in search_indices]
    held_out_samples = [evaluator.samples[index] for index in held_out_indices]
    float_size_bytes = measure_saved_size(float_model)
    search = Search(prepared, quantizer, evaluator, search_samples, held_out_samples, max_drop)

    is_interrupted = False
    try:
        search.find_model(recipes, exhaustive)
    except KeyboardInterrupt:
        if search.select_trial() is None:
            raise
        is_interrupted = True
    trial = search.select_trial()
    if trial is None or trial.history is None:
        raise GraphlabError(
            f"No recipe gives a model that runs. {search.trials[0].failure_message}"
        )
    with contextlib.suppress(KeyboardInterrupt):
        search.confirm_trial(trial)
    return TuningResult(
        History(conversion.original, trial.history.stages),
        evaluator.scorer.name,
        max_drop,
        sorted(held_out_indices),
        is_interrupted or trial.held_out_evaluation is None,
        trial,
        search.release_trials(),
        search_samples,
        float_size_bytes,
    )


def _check_options(max_drop: float, forms: Iterable[str]) -> list[str]:
    """Returns `forms` as a list."""
    if not isinstance(max_drop, numbers.Real) or not 0 <= max_drop < math.inf:
        raise GraphlabError(
            f"max_drop={max_drop!r} must be a number from 0 up. Use 0.01 for one point of accuracy."
        )
    form_list = [forms] if isinstance(forms, str) else list(forms)
    for form in form_list or [""]:
        check_choice("forms", form, FORMS)
    return form_list


def _bind_samples(model: Model, pairs: list[tuple[Any, Any]]) -> list[tuple[Feeds, Any]]:
    labelled_feeds = []
    for index, (sample, label) in enumerate(iterate_with_progress(pairs, "Reading samples")):
        try:
            labelled_feeds.append((passes.bind_sample(model, sample), label))
        except GraphlabError as error:
            raise GraphlabError(f"Sample {index} does not fit. {error}") from None
    return labelled_feeds


def _split_indices(sample_count: int) -> tuple[list[int], list[int]]:
    """The search half and the held-out half. They are shuffled, as samples often come by class."""
    indices = np.random.default_rng(_SPLIT_SEED).permutation(sample_count).tolist()
    held_out_count = sample_count // 2
    return indices[held_out_count:], indices[:held_out_count]
