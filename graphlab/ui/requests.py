"""The requests that the front end can send. Each public method is one, with its parameters."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from graphlab.errors import GraphlabError
from graphlab.execution import Stepper
from graphlab.execution.decoding import parse_decode_options
from graphlab.system.paths import expand_path
from graphlab.ui import details, files, frame_navigation, overview, tensor_panel
from graphlab.ui.request_server import BinaryResponse
from graphlab.ui.rewriting import RewriteViewModel
from graphlab.ui.script import format_argument, format_call
from graphlab.ui.tensor_view import SliceSelection
from graphlab.ui.tuning_view import TuningRequest

if TYPE_CHECKING:
    from graphlab.ui.explorer import Explorer

_SLOW_TRAITS = ("overlay", "side_by_side")


class RequestHandler:
    def __init__(self, explorer: Explorer) -> None:
        self._explorer = explorer
        self._workspace = explorer.workspace

    @property
    def _rewrite_view_model(self) -> RewriteViewModel:
        return self._workspace.analysis.rewrite_view_model

    # Sources

    def list_directory(self, path: str) -> dict[str, Any]:
        return files.list_directory(path)

    def upload_chunk(self, chunk: memoryview, batch_name: str, file_name: str) -> str:
        return files.append_upload_chunk(batch_name, file_name, chunk)

    def open_model(
        self,
        path: str,
        inputs: str | None = None,
        reference: str | None = None,
        trusted: bool = False,
        decode_steps: int | None = None,
        state_bindings: dict[str, str] | None = None,
    ) -> None:
        _, decoding = parse_decode_options(None, decode_steps, state_bindings)
        self._workspace.open_model(path, inputs, reference, trusted=trusted, decoding=decoding)

    def set_reference(self, path: str | None, trusted: bool = False) -> None:
        self._workspace.set_reference(path, trusted)

    def set_inputs(self, inputs: str | None = None, dims: dict[str, int] | None = None) -> None:
        self._workspace.set_inputs(inputs, dims)

    def open_sample(self, index: int) -> None:
        if sample_view := self._workspace.analysis.sample_view:
            self._workspace.open_diff(sample_view.diff, index)

    def get_dynamic_dims(self) -> dict[str, int]:
        return overview.get_dynamic_dims(self._workspace.model)

    # The graph

    def get_overview(self) -> dict[str, Any]:
        description = overview.describe_model(self._workspace.model, self._explorer.graph_views[0])
        return description | {
            "is_check_quick": self._rewrite_view_model.is_check_quick(),
            "input_notes": self._workspace.model.input_notes,
        }

    def send_labels(self) -> None:
        self._explorer.send_labels()

    def get_measured_shapes(self) -> dict[int, str]:
        return self._workspace.analysis.format_measured_shapes()

    def get_op_details(self, op_name: str, is_reference: bool = False) -> dict[str, Any]:
        model = self._workspace.model
        if is_reference and self._explorer.side_by_side_model is not None:
            model = self._explorer.side_by_side_model
        return details.get_op_details(model, model.get_node(op_name))

    def set_trait(self, trait: str, value: object) -> None:
        """Set a trait whose validator is slow, so that it runs on the worker thread."""
        if trait in _SLOW_TRAITS:
            setattr(self._explorer, trait, value)
        if (trait, value) == ("overlay", "latency"):
            self._explorer.record_query("profile", f"profile = {self._format_run('gl.profile')}")

    # Execution

    def move_stepper(self, position: int, step_count: int = 0) -> str | None:
        """Move to `position`, and then by `step_count` drawn ops. Returns the breakpoint hit."""
        views = self._workspace.analysis.graph_views

        def move(stepper: Stepper) -> None:
            if step_count and (stepper.call_stack or stepper.decode_step is not None):
                frame_navigation.step_drawn_ops(stepper, views, step_count)
            else:
                target_position = views[0].offset_position(position, step_count)
                stepper.seek_position(target_position, breakpoints=step_count == 0)

        return self._apply_move(move)

    def run_to_op(self, op_name: str, iteration: list[int] | None = None) -> str | None:
        indices = tuple(iteration or ())
        return self._apply_move(lambda stepper: stepper.run_to(op_name, indices))

    def step_into(self) -> str | None:
        selection = self._explorer.selection
        return self._apply_move(lambda stepper: frame_navigation.step_into_body(stepper, selection))

    def step_out(self) -> str | None:
        return self._apply_move(Stepper.step_out)

    def seek_iteration(self, depth: int, index: int) -> str | None:
        """`depth` counts the decode step and the enclosing loops, from the outermost."""
        return self._apply_move(
            lambda stepper: frame_navigation.seek_iteration(stepper, depth, index)
        )

    def set_decode_steps(self, count: int | None) -> None:
        self._workspace.set_decode_steps(count)

    def _apply_move(self, move: Callable[[Stepper], object]) -> str | None:
        """Select the op at which `move` ends. Returns the breakpoint hit."""
        explorer = self._explorer
        stepper = self._workspace.stepper
        with explorer.hold_sync():
            try:
                move(stepper)
            except GraphlabError:
                explorer.selection = stepper.next_op
                raise
            # At the start of a body, selecting its first op makes the front end show it.
            explorer.selection = stepper.op or (stepper.next_op if stepper.call_stack else None)
            calls = frame_navigation.format_stepper_calls(stepper)
            explorer.record_query("step", f"stepper = {self._format_run('gl.step')}{calls}")
        return stepper.stopped_by

    def _format_run(self, function_name: str, *arguments: str) -> str:
        """A call on the model, with the current decode steps."""
        options = self._workspace.analysis.decode_arguments
        return format_call(function_name, "model", *arguments, **options)

    def get_tensor_summary(
        self,
        name: str | None,
        shape: list[int] | None,
        slice_selection: dict[str, Any] | None,
        as_integers: bool = False,
    ) -> BinaryResponse:
        """`slice_selection` was chosen for a tensor of `shape`, and applies only to that shape."""
        selections_by_shape = {}
        if slice_selection and shape is not None:
            selections_by_shape[tuple(shape)] = SliceSelection(**slice_selection)
        analysis = self._workspace.analysis
        return tensor_panel.summarize_tensor(analysis, name, selections_by_shape, as_integers)

    def get_slice(
        self, name: str, slice_selection: dict[str, Any], as_integers: bool = False
    ) -> BinaryResponse:
        selection = SliceSelection(**slice_selection)
        analysis = self._workspace.analysis
        return tensor_panel.render_tensor_slice(analysis, name, selection, as_integers)

    def get_diff(self) -> dict[str, Any]:
        analysis = self._workspace.analysis
        summary = analysis.diff_summary
        call = self._format_run("gl.diff", analysis.format_baseline())
        self._explorer.record_query("diff", f"diff = {call}")
        return summary

    def fix_faults(self, finding_index: int | None) -> None:
        self._workspace.fix_faults(finding_index)

    def rank_layers(self) -> dict[str, Any]:
        return self._workspace.analysis.layer_ranking

    # Rewriting

    def apply_pass(self, pass_name: str, op_name: str | None = None) -> bool:
        """Returns whether the model changed."""
        previous_model = self._workspace.model
        self._workspace.apply_passes(pass_name, op_name)
        return self._workspace.model is not previous_model

    def tune_quantization(self, **fields: Any) -> None:
        self._workspace.tune_quantization(TuningRequest(**fields))

    def convert_model(self, format_key: str) -> None:
        self._workspace.convert_model(format_key)

    def undo_change(self) -> None:
        self._workspace.undo_change()

    def redo_change(self) -> None:
        self._workspace.redo_change()

    def find_matches(self, rule_name: str) -> list[str]:
        return self._rewrite_view_model.find_matches(rule_name)

    def get_match_failures(self, op_name: str) -> dict[str, str | None]:
        return self._rewrite_view_model.get_match_failures(op_name)

    def describe_step(self, step_index: int) -> dict[str, Any]:
        return self._rewrite_view_model.describe_step(step_index)

    def measure_step(self, step_index: int | None) -> object:
        """A `step_index` of None measures the entire history."""
        return self._workspace.analysis.history.effect(step_index).to_dict("list")

    def check_model(self, target: str | None) -> dict[str, Any]:
        findings = self._rewrite_view_model.get_findings(target)
        call = format_call("gl.check", "model", format_argument(target, "target"))
        self._explorer.record_query("check", f"report = {call}")
        return findings

    def summarize_findings(self) -> dict[str, Any]:
        return self._rewrite_view_model.get_findings(None)

    def apply_fix(self, target: str | None, finding_index: int) -> None:
        self._workspace.apply_fix(target, finding_index)

    # Saving

    def save_model(self, path: str, op_names: list[str] | None = None) -> str:
        """Save the model, or only `op_names`. Returns the absolute path and any verification."""
        output_path = expand_path(path).absolute()
        if output_path.exists():
            raise GraphlabError(
                f"{output_path} exists. "
                "Choose another name, or replace it from Python with .save()."
            )
        history = self._workspace.analysis.history
        if history.stages and not op_names:
            verification = history.save(output_path)
            self._explorer.record_query(f"save {path}", f"history.save({path!r})")
            return f"{output_path}. {verification!r}"
        model = history.model.extract(op_names) if op_names else history.model
        model.save(output_path)
        model_code = f"model.extract({op_names!r})" if op_names else "model"
        self._explorer.record_query(f"save {path}", f"{model_code}.save({path!r})")
        return str(output_path)

    def get_snapshot(self) -> dict[str, Any]:
        return self._explorer.build_notebook_snapshot()

    def export_html(self) -> str:
        return self._explorer.to_html()
