"""Everything that a workspace computes about one model. Each result is computed on first use."""

import contextlib
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from graphlab.comparison import Diff
from graphlab.comparison.comparison import Comparison, ComparisonOptions
from graphlab.comparison.fault import Fault
from graphlab.comparison.result import TensorRow
from graphlab.comparison.tensor_matcher import TensorMatcher
from graphlab.errors import GraphlabError, format_name_suggestion
from graphlab.execution import Profile, Stepper, prepare_model_and_feeds, profile
from graphlab.execution.decode_run import DecodeRun
from graphlab.execution.decoding import DecodeOptions
from graphlab.execution.loading import attach_example_inputs
from graphlab.execution.profiler import profile_decode_run
from graphlab.model import Model, OpRuntime
from graphlab.model.arrays import is_array
from graphlab.model.sources import ModelSource
from graphlab.rewriting.history import History
from graphlab.ui import diff_panel, fix_view, matching, overlays, snapshot
from graphlab.ui.frame_navigation import format_row_key
from graphlab.ui.graph_view import GraphView
from graphlab.ui.graph_view_builder import ModelView, build_graph_views
from graphlab.ui.matching import OpMatching
from graphlab.ui.overlays import DEFAULT_OVERLAY, Overlay, ValuesByOp
from graphlab.ui.rewriting import RewriteViewModel
from graphlab.ui.sample_view import SampleView
from graphlab.ui.script import Script

_MAX_EAGERLY_INFERRED_OPS = 200
"""A larger model is drawn first, and gets its shapes afterwards."""

type ReferenceSource = ModelSource | Mapping[str, ArrayLike]
"""A model, or tensors that were dumped from one."""


class SideBySide(NamedTuple):
    """The model that is drawn beside the current one."""

    model: Model
    views: list[GraphView]
    matching: OpMatching


class Analysis:
    """The results for the model at the end of `history`.

    Args:
        history: The steps that led to the model.
        script: The Python that leads to it.
        reference: What the diff compares with. By default, `previous_model`.
        previous_model: The model before the last rewrite.
        decoding: The decode steps that the stepper, the profile and the diff run.
    """

    def __init__(
        self,
        history: History,
        script: Script,
        reference: ReferenceSource | None = None,
        previous_model: Model | None = None,
        decoding: DecodeOptions | None = None,
    ) -> None:
        self.decoding = decoding
        self.history = history
        self.model = history.model
        self.script = script
        self.reference = reference
        self.previous_model = previous_model
        self.sample_view: SampleView | None = None
        """The diff that this analysis shows one sample of."""
        self.fix_summary: dict[str, Any] | None = None
        """Describes the fixes that led to this model, if any did."""
        self.rewrite_view_model = RewriteViewModel(history)
        self.overlays: dict[str, Overlay] = {}
        """The overlays that have been built or added."""
        self._custom_series: dict[str, dict[Any, Any]] = {}
        self._baseline = previous_model if reference is None else reference
        self._overlay_builders: dict[str, Callable[[], Overlay]] = {
            "latency": lambda: overlays.build_latency_overlay(self.profile),
            "flops": lambda: overlays.build_flops_overlay(self._model_with_inputs),
            "parameters": lambda: overlays.build_parameters_overlay(self.model),
            "memory": lambda: overlays.build_memory_overlay(self._model_with_inputs),
            "live memory": lambda: overlays.build_live_memory_overlay(self._model_with_inputs),
        }
        if self.can_compare:
            self._overlay_builders["error"] = self._build_error_overlay

    def derive_analysis(
        self,
        history: History,
        script: Script,
        reference: ReferenceSource | None,
        previous_model: Model | None,
    ) -> Analysis:
        """The analysis of a later state, with each custom overlay that names one of its ops."""
        analysis = Analysis(history, script, reference, previous_model, self.decoding)
        for name, series in self._custom_series.items():
            with contextlib.suppress(GraphlabError):
                analysis.add_overlay(name, series)
        return analysis

    def count_previous_steps(self) -> int:
        """The number of steps of `history` that lead to `previous_model`."""
        step_count = 0
        for stage in self.history.stages:
            if self.previous_model is None or stage.start.ir is self.previous_model.ir:
                break
            step_count += len(stage.steps)
        return step_count

    @cached_property
    def snapshot_fields(self) -> dict[str, msgspec.Raw]:
        return snapshot.encode_model_fields(self.model)

    @cached_property
    def model_view(self) -> ModelView:
        model_view = ModelView(self.model)
        if len(self.model.graph) <= _MAX_EAGERLY_INFERRED_OPS:
            model_view.infer_labels()
        return model_view

    @property
    def graph_views(self) -> list[GraphView]:
        """They may lack their shapes until `model_view.infer_labels` is called."""
        return self.model_view.views

    def format_measured_shapes(self) -> dict[int, str]:
        """The real dimensions of the dynamic tensors that a step, a profile or a diff has run."""
        shapes = {}
        if self.has_diff or "profile" in vars(self):
            types = self._model_with_inputs.types
            shapes = self.model_view.format_measured_shapes(lambda value: types[value].shape)
        if self.has_stepper:
            shapes |= self.model_view.format_measured_shapes(self.stepper.get_observed_shape)
        return shapes

    # Execution

    @property
    def feeds(self) -> Mapping[str, Any]:
        return self._model_with_inputs.example_inputs or {}

    @cached_property
    def stepper(self) -> Stepper:
        if self.decoding is None:
            return Stepper(self.model, self.feeds)
        return Stepper(self.model, self.feeds, decode_run=self._create_decode_run(self.decoding))

    @property
    def has_stepper(self) -> bool:
        """Whether `stepper` has been created, which fails for a model that cannot run."""
        return "stepper" in vars(self)

    @cached_property
    def profile(self) -> Profile:
        if self.decoding is None:
            return profile(self._model_with_inputs)
        return profile_decode_run(self._create_decode_run(self.decoding))

    @property
    def decode_arguments(self) -> dict[str, object]:
        """The keywords with which a public call runs the same decode steps."""
        if self.decoding is None:
            return {}
        return {
            "decode_steps": self.decoding.step_count,
            "state_bindings": self.decoding.state_bindings,
        }

    def _create_decode_run(self, decoding: DecodeOptions) -> DecodeRun:
        return DecodeRun.from_source(self._model_with_inputs, None, None, decoding)

    @cached_property
    def _model_with_inputs(self) -> Model:
        """With a reference, the inputs are those of the diff, so that its tensors apply."""
        if self.model.example_inputs is not None:
            return self.model
        if self.can_compare:
            return attach_example_inputs(self.model, self._comparison.model_feeds)
        _, feeds = prepare_model_and_feeds(self.model)
        return attach_example_inputs(self.model, feeds)

    # Overlays

    @property
    def overlay_names(self) -> list[str]:
        return list(dict.fromkeys([DEFAULT_OVERLAY, *self._overlay_builders, *self.overlays]))

    def get_overlay(self, name: str) -> Overlay | None:
        """Build the overlay `name` on first use. The default overlay has no data."""
        if name in self._overlay_builders and name not in self.overlays:
            self.overlays[name] = self._overlay_builders[name]()
        if name in self.overlay_names:
            return self.overlays.get(name)
        if name == "error":
            raise GraphlabError("There is no overlay 'error'. It needs reference=.")
        suggestion = format_name_suggestion(name, self.overlay_names)
        raise GraphlabError(f"There is no overlay {name!r}. {suggestion}")

    def add_overlay(self, name: str, series: ValuesByOp) -> None:
        self.overlays[name] = overlays.build_custom_overlay(self.model, name, series)
        self._custom_series[name] = dict(series.items())

    def _build_error_overlay(self) -> Overlay:
        return overlays.build_error_overlay(self.model, self.diff)

    # Comparison

    @property
    def can_compare(self) -> bool:
        return self._baseline is not None

    @cached_property
    def diff(self) -> Diff:
        return self._comparison.run_cases()

    @property
    def has_diff(self) -> bool:
        """Whether `diff` has been computed."""
        return "diff" in vars(self)

    @cached_property
    def diff_summary(self) -> dict[str, Any]:
        is_editable = self._comparison.binding.model.is_editable
        summary = diff_panel.summarize_diff(self.diff, self.model, is_editable)
        return summary | {"fix": self.fix_summary}

    def fix_findings(self, finding_index: int | None, script: Script) -> Analysis:
        """The analysis after fixing one finding of `diff`, or with None every fault."""
        fixed = fix_view.fix_findings(self.model, self.diff, finding_index, self._create_comparison)
        analysis = self.derive_analysis(fixed.history, script, self._baseline, self.model)
        analysis.fix_summary = fixed.summary
        if fixed.comparison is not None and fixed.diff is not None:
            analysis._comparison = fixed.comparison
            analysis.diff = fixed.diff
        return analysis

    def format_baseline(self) -> str:
        """The script's expression for what the diff compares with."""
        if self.reference is not None:
            return "reference"
        return f"history.after({self.count_previous_steps()})"

    @cached_property
    def layer_ranking(self) -> dict[str, Any]:
        return diff_panel.rank_layers(self.diff, self._model_with_inputs, self._baseline)

    def build_side_by_side(self) -> SideBySide:
        """The reference, or else the model before the last rewrite, and how the ops correspond."""
        model, op_matching = self._match_side_by_side_model()
        views = build_graph_views(model)
        main_view = views[0]
        role = "before" if self.reference is None else "reference"
        main_view.label[main_view.root] = f"{role}: {main_view.title}"
        return SideBySide(model, views, op_matching)

    def find_runtime_fault(self, name: str) -> Fault | None:
        """The fault in the tensor `name`, if the model cannot step but the diff has its values."""
        if not self.has_diff or isinstance(self.model.runtime, OpRuntime):
            return None
        faults = (fault for fault in self.diff.faults if fault.actual.size)
        return next((fault for fault in faults if fault.tensor == name), None)

    def get_reference_tensor(self, name: str, shape: tuple[int, ...]) -> np.ndarray | None:
        """The match of the tensor `name` in the model's layout, if the diff has been computed."""
        if fault := self.find_runtime_fault(name):
            return fault.expected if fault.expected.shape == shape else None
        if not self.has_diff or not self._has_reference_tokens:
            return None
        step, flat_name, _ = self._format_row_key(name)
        comparison = self._comparison
        tensor_matching = comparison.step_matchings.get(step) if step else comparison.first_matching
        if tensor_matching is None or tensor_matching.matcher is None or not tensor_matching.run:
            return None
        matcher = tensor_matching.matcher
        value = tensor_matching.run.find_value(flat_name)
        if value is None or value not in matcher.matches:
            return None
        match = matcher.matches[value]
        expected = match.layout.to_model_layout(match.reference_tensor.load_array(), shape)
        if is_array(expected) and expected.shape == shape:
            return expected
        return None

    def get_tensor_row(self, name: str) -> TensorRow | None:
        """The row of the tensor `name` in the stepper's frame, if the diff has been computed."""
        _, _, row_key = self._format_row_key(name)
        return self.diff.rows.get(row_key) if self.has_diff else None

    def _format_row_key(self, name: str) -> tuple[int, str, str]:
        return format_row_key(self.stepper, name) if self.has_stepper else (0, name, name)

    @property
    def _has_reference_tokens(self) -> bool:
        """The stepper continues from the model's own tokens, and the diff from the reference's."""
        mismatch_index = self.diff.first_token_mismatch_index
        step = self.stepper.decode_step if self.has_stepper else None
        return mismatch_index is None or step is None or step <= mismatch_index

    @cached_property
    def _comparison(self) -> Comparison:
        return self._create_comparison(self.model)

    def _create_comparison(self, model: Model) -> Comparison:
        if self._baseline is None:
            raise GraphlabError(
                "There is nothing to compare with. Choose a reference in the Diff tab, "
                "or call gl.explore(model, reference=other)."
            )
        options = ComparisonOptions(decoding=self.decoding)
        return Comparison.from_sources(model, self._baseline, None, None, options)

    def _match_side_by_side_model(self) -> tuple[Model, OpMatching]:
        """A rewrite is shown by its edits, and a reference by the faults that the diff finds."""
        reference_model = self.previous_model if self.reference is None else None
        if reference_model is None:
            reference_model = getattr(self._comparison.binding.reference, "model", None)
        if reference_model is not None and matching.has_shared_names(self.model, reference_model):
            op_matching = matching.match_by_name(self.model, reference_model)
            if self.reference is not None:
                with contextlib.suppress(GraphlabError):  # one of the models cannot run
                    op_matching = op_matching.apply_diff_status(self.diff)
            return reference_model, op_matching
        diff = self.diff  # this runs the tensor matching
        reference_model = self._require_tensor_matcher().reference.model
        if reference_model is None:
            raise GraphlabError(
                "Dumped tensors have no graph to show. Use the Diff and Tensor tabs."
            )
        return reference_model, matching.match_by_value(self.model, reference_model, diff)

    def _require_tensor_matcher(self) -> TensorMatcher:
        tensor_matching = self._comparison.first_matching
        message = "The tensors could not be matched op by op."
        if tensor_matching is None:
            raise GraphlabError(message)
        if tensor_matching.matcher is None:
            raise GraphlabError(f"{message} {tensor_matching.error}")
        return tensor_matching.matcher
