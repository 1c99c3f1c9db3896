"""`gl.diff`."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from typing import Any

from numpy.typing import ArrayLike

from graphlab.comparison.comparison import Comparison, ComparisonOptions
from graphlab.comparison.diff_sources import DiffSources
from graphlab.comparison.digests import combine_digests, digest_sample
from graphlab.comparison.opening import resolve_reference
from graphlab.comparison.result import Diff
from graphlab.comparison.sample_scorer import ScoringOptions
from graphlab.comparison.sample_set import SampleSet
from graphlab.comparison.scoring import DEFAULT_MAX_DROP, Metric
from graphlab.comparison.split_exports import (
    Part,
    choose_shared_inputs,
    merge_part_diffs,
    pair_parts,
)
from graphlab.comparison.subjects import GraphSubject
from graphlab.comparison.tolerances import DEFAULT_OUTPUT_TOLERANCE
from graphlab.errors import GraphlabError, format_names
from graphlab.execution.decoding import parse_decode_options
from graphlab.model import Model
from graphlab.model.repository import resolve_source
from graphlab.model.sources import Dims, Inputs, ModelSource


def diff(
    model: ModelSource,
    reference: ModelSource | Mapping[str, ArrayLike] | Callable[..., object],
    inputs: Inputs | None = None,
    *,
    dims: Dims | None = None,
    tolerance: float | None = None,
    output_tolerance: float | None = None,
    vary_inputs: bool = True,
    samples: Iterable[Inputs] | None = None,
    labels: Iterable[Any] | None = None,
    metric: Metric | None = None,
    max_drop: float | None = None,
    executor: Executor | None = None,
    decode_steps: int | None = None,
    state_bindings: Mapping[str, str] | None = None,
) -> Diff:
    """Compare a model with a reference.

    The outputs of the model, run as it will be deployed, decide `status`. Every tensor is then
    matched with the reference's to find the faulty ops.

    Args:
        model: Anything that `gl.load` opens. A split export is compared part by part.
        reference: The same, or dumped tensors: a dict, a .npz file or a directory of .npy files.
            Or a function of the model's inputs, of which only the outputs are compared.
        inputs: The inputs, in the form of either side, or text, an image or a WAV file. By
            default, those that a side was loaded with, or else generated ones.
        dims: The sizes of the dynamic dimensions in generated inputs.
        tolerance: The relative L2 error that one op may add. By default it is measured.
        output_tolerance: The relative L2 error up to which a lossy result is ok, by default 0.1.
        vary_inputs: Whether to try other sizes, masks, flags and values too.
        samples: Any number of inputs, in place of `inputs`. Both sides are scored on them.
        labels: One for each sample. By default, the reference's outputs.
        metric: A function `metric(outputs, label)` that scores one sample, higher being better.
            By default, top-1 accuracy for a classifier, and otherwise cosine similarity.
        max_drop: How far the score may fall below the reference's, by default 0.01. With this,
            `labels` or `metric`, the score decides whether a lossy result is ok, and
            `output_tolerance` applies only if it is given.
        executor: A `concurrent.futures` executor that runs batches of `samples`.
        decode_steps: Run both sides this many times, each on its own cache, and both on the
            reference's greedy tokens. `inputs` may then be a list with a dict for each step.
        state_bindings: The input that takes each output in the next step, where the names are not
            conventional.

    Returns:
        The status, the errors of the outputs and tensors, and the faults.

    Raises:
        GraphlabError: An argument is invalid, a side cannot be opened, or the reference fails on
            the inputs.
    """
    _check_tolerance("tolerance", tolerance)
    _check_tolerance("output_tolerance", output_tolerance)
    _check_tolerance("max_drop", max_drop, "a drop of the score")
    if max_drop is None and (labels is not None or metric is not None):
        max_drop = DEFAULT_MAX_DROP
    if samples is None and max_drop is not None:
        raise GraphlabError("labels=, metric= and max_drop= need samples=. Pass a list of inputs.")
    scoring = ScoringOptions(metric, max_drop, checks_output_error=output_tolerance is not None)
    sample_set = None
    if samples is not None:
        if inputs is not None:
            raise GraphlabError(
                "samples= takes an iterable of inputs, and replaces inputs. Pass one of the two."
            )
        sample_set = SampleSet(samples, labels)
        inputs = sample_set.first_sample.inputs
    if output_tolerance is None:
        output_tolerance = DEFAULT_OUTPUT_TOLERANCE
    inputs, decoding = parse_decode_options(inputs, decode_steps, state_bindings)
    if samples is not None and decoding is not None and decoding.later_inputs:
        raise GraphlabError(
            "samples= cannot hold a list of steps. Compare each stream in a call of its own."
        )
    options = ComparisonOptions(
        tolerance, output_tolerance, vary_inputs, decoding=decoding, scoring=scoring
    )
    resolved_reference = resolve_reference(reference)
    resolved_model = resolve_source(model)
    parts = pair_parts(resolved_model, resolved_reference)
    if not parts:
        sides = Part("", resolved_model, resolved_reference)
        return _compare_sides(sides, inputs, dims, options, sample_set, executor)
    return _compare_parts(parts, inputs, dims, options, sample_set, executor)


def _compare_sides(
    sides: Part,
    inputs: Any,
    dims: Dims | None,
    options: ComparisonOptions,
    samples: SampleSet | None,
    executor: Executor | None,
) -> Diff:
    comparison = Comparison.from_sources(sides.model, sides.reference, inputs, dims, options)
    result = comparison.run_cases(samples, executor)
    binding = comparison.binding
    if samples is None and not binding.is_generated:
        result.input_digest = combine_digests([digest_sample(inputs, comparison.feeds)])

    def compare_model(model: Model) -> Diff:
        kept_samples = None if samples is None else SampleSet(samples.list_kept_inputs())
        unscored_options = dataclasses.replace(options, scoring=ScoringOptions())
        if isinstance(binding.model, GraphSubject):
            model = binding.model.restore_runtime(model)
        other_sides = Part(sides.file_name, resolve_source(model), sides.reference)
        return _compare_sides(other_sides, inputs, dims, unscored_options, kept_samples, None)

    result.sources = DiffSources(
        sides.model,
        sides.reference,
        inputs,
        binding,
        comparison.feeds,
        samples,
        options.decoding,
        compare_model,
    )
    return result


def _compare_parts(
    parts: list[Part],
    inputs: Any,
    dims: Dims | None,
    options: ComparisonOptions,
    samples: SampleSet | None,
    executor: Executor | None,
) -> Diff:
    if len(parts) == 1:
        return _compare_sides(
            parts[0], inputs, dims, _adapt_options(options, parts[0]), samples, executor
        )
    if options.scoring.max_drop is not None:
        raise GraphlabError(
            f"The export is split into {format_names(part.file_name for part in parts)}, and "
            "labels=, metric= and max_drop= score one graph. Pass the path of one part."
        )
    inputs = choose_shared_inputs(parts, inputs, dims)
    sample_list = []
    if samples is not None:
        sample_list = [inputs, *(sample.inputs for sample in samples.iterate_remaining())]
    diffs = {}
    for part in parts:
        part_samples = SampleSet(sample_list) if sample_list else None
        part_options = _adapt_options(options, part)
        diffs[part.file_name] = _compare_sides(
            part, inputs, dims, part_options, part_samples, executor
        )
    total = merge_part_diffs(diffs)
    part_diffs = list(diffs.values())
    total.range_faults = [fault for item in part_diffs for fault in item.range_faults]
    # A report draws one graph: the first that is not ok, or else the one with the predictions.
    shown_diff = next((item for item in part_diffs if not item.ok), part_diffs[-1])
    total.sources = shown_diff.sources
    total.input_digest = part_diffs[0].input_digest
    return total


def _adapt_options(options: ComparisonOptions, part: Part) -> ComparisonOptions:
    return options if part.is_decoder else dataclasses.replace(options, decoding=None)


def _check_tolerance(
    parameter_name: str, value: float | None, meaning: str = "a relative error"
) -> None:
    if value is None:
        return
    is_valid = hasattr(value, "__float__") and value >= 0
    if not is_valid:
        raise GraphlabError(
            f"{parameter_name}={value!r} is not {meaning}. Use a number of 0 or more, such as 0.01."
        )
