"""Compare the two sides on variants of the first inputs: other sizes, masks, flags and values."""

from collections.abc import Iterable, Iterator

from graphlab.comparison.black_box.diff_stages import has_runtime_fault
from graphlab.comparison.case_runner import run_case
from graphlab.comparison.cases import CaseContext, CaseState, ComparisonCase
from graphlab.comparison.merging import merge_diff_into
from graphlab.comparison.module_subject import TEMPLATE_KEY, ModuleSubject
from graphlab.comparison.result import Diff
from graphlab.comparison.subjects import GraphSubject
from graphlab.comparison.tolerances import LOSSY, MATCH, MISMATCH
from graphlab.display import track_progress
from graphlab.errors import GraphlabError
from graphlab.execution.decoder_variants import create_next_step_feeds, has_cache_inputs
from graphlab.execution.inputs import Feeds
from graphlab.execution.variants import InputVariant, InputVariantGenerator
from graphlab.model import Model

MAX_LOCALIZED_VARIANTS = 2
"""Tensor matching is slow, and further mismatches mostly show the same faults."""
MODEL_TIMEOUT_FACTOR = 6
"""The model's timeout over the reference's. It is longer, since exceeding it is a mismatch."""


class VariantRunner:
    """Merges the result of each variant into `diff`. `timeout_seconds` limits the reference."""

    def __init__(self, context: CaseContext, diff: Diff, timeout_seconds: float) -> None:
        self._context = context
        self._binding = context.binding
        self._diff = diff
        self._timeout_seconds = timeout_seconds

    def run_variants(self, feeds: Feeds, models: list[Model]) -> None:
        """Vary `feeds` by the roles that they have in the interface and in `models`."""
        models_by_graph = {model.graph: model for model in (self._binding.interface_model, *models)}
        generator = InputVariantGenerator(
            feeds,
            list(models_by_graph.values()),
            self._binding.find_declared_shapes(feeds),
            self._context.comparator.precision.value_range,
        )
        with track_progress("Trying other inputs") as advance_progress:

            def try_alternatives(alternatives: Iterable[InputVariant]) -> InputVariant | None:
                if has_runtime_fault(self._binding):  # each further call may take minutes
                    return None
                advance_progress()
                return self._run_first_accepted(alternatives)

            generator.try_variants(try_alternatives)
            for variant in self._vary_python_arguments(feeds):
                try_alternatives([variant])
            for variant in self._advance_decoder(feeds):
                try_alternatives([variant])
        for name in generator.find_length_masks():
            self._diff.notes.append(
                f"Padding was not tried: the decoder reads only the sum of {name!r}, "
                "so its results at padded positions are undefined"
            )

    def _advance_decoder(self, feeds: Feeds) -> Iterator[InputVariant]:
        """The first step leaves all that reads the cache untested."""
        if not has_cache_inputs(feeds):
            return
        expected = self._binding.compute_expected_outputs(feeds)
        assert expected is not None
        outputs = {expected.get_key(name): array for name, array in expected.copy_to_host().items()}
        if next_feeds := create_next_step_feeds(self._binding.interface_model, feeds, outputs):
            yield InputVariant("the next token and the reference's cache", next_feeds)

    def _vary_python_arguments(self, feeds: Feeds) -> Iterator[InputVariant]:
        """Vary numbers and flags, if both sides are modules. A graph has them as constants."""
        model = self._binding.model
        if isinstance(model, ModuleSubject) and self._binding.has_two_modules:
            for name, arguments in model.vary_python_scalars():
                yield InputVariant(name, feeds | {TEMPLATE_KEY: arguments})

    def _run_first_accepted(self, alternatives: Iterable[InputVariant]) -> InputVariant | None:
        """Compare on the first alternative that no side rejects, and return it if they agree.

        If all are rejected, the first is recorded as skipped.
        """
        skipped_diff = None
        for variant in alternatives:
            case = self._create_case(variant)
            try:
                case.expected = self._binding.compute_expected_outputs(
                    variant.feeds, self._timeout_seconds
                )
                if self._may_reject_variant(variant):
                    self._binding.model.compute_outputs(variant.feeds, self._timeout_seconds)
            except GraphlabError as error:
                if skipped_diff is None:
                    skipped_diff = self._context.make_skipped_diff(case, error)
                continue
            variant_diff = run_case(CaseState(self._context, case))
            merge_diff_into(self._diff, variant_diff)
            return variant if variant_diff.status in (MATCH, LOSSY) else None
        if skipped_diff is not None:
            merge_diff_into(self._diff, skipped_diff)
        return None

    def _create_case(self, variant: InputVariant) -> ComparisonCase:
        mismatch_count = sum(case.status == MISMATCH for case in self._diff.cases)
        return ComparisonCase(
            variant.name,
            variant.feeds,
            expected=None,
            is_variant=True,
            varied_dimensions=[dimension.name for dimension in variant.sizes],
            timeout_seconds=MODEL_TIMEOUT_FACTOR * self._timeout_seconds,
            should_localize=mismatch_count < MAX_LOCALIZED_VARIANTS,
        )

    def _may_reject_variant(self, variant: InputVariant) -> bool:
        """A module claims no dynamic sizes, and a recorded path claims no other values."""
        model = self._binding.model
        if isinstance(model, GraphSubject):
            return model.format.is_recorded_path(model.model)
        return bool(variant.sizes)
