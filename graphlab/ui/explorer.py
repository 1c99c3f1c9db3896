"""`gl.explore`, and the widget that synchronises a `Workspace` with the front end."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

import anywidget
import msgspec
import traitlets
from IPython.display import display

from graphlab.comparison import Diff
from graphlab.errors import GraphlabError
from graphlab.execution import Profile, Stepper
from graphlab.model import Model
from graphlab.model.graph import pause_gc
from graphlab.model.sources import Dims, FilePath, Inputs, ModelSource
from graphlab.rewriting.history import History
from graphlab.rewriting.pass_types import PassSelection
from graphlab.system.atomic_files import write_atomically
from graphlab.system.paths import expand_path
from graphlab.ui import lifetime, snapshot, static_export
from graphlab.ui.analysis import ReferenceSource
from graphlab.ui.capabilities import describe_capabilities
from graphlab.ui.frame_navigation import describe_frame
from graphlab.ui.graph_view import GraphView
from graphlab.ui.overlays import DEFAULT_OVERLAY, ValuesByOp
from graphlab.ui.request_server import RequestServer
from graphlab.ui.requests import RequestHandler
from graphlab.ui.saved_diff import SavedDiff, convert_diff
from graphlab.ui.svg_overview import render_svg_overview
from graphlab.ui.workspace import Change, Workspace

_DEFAULT_HEIGHT = 620
_ALWAYS_EXPORTED_OVERLAYS = ("parameters", "flops", "memory", "live memory")
"""These need no timing and no reference."""


def explore(
    model: ModelSource | History | Diff | None = None,
    inputs: Inputs | None = None,
    reference: ReferenceSource | None = None,
    *,
    dims: Dims | None = None,
    sample: int | None = None,
    decode_steps: int | None = None,
    state_bindings: Mapping[str, str] | None = None,
    overlay: str | ValuesByOp = DEFAULT_OVERLAY,
    side_by_side: bool = False,
    height: int = _DEFAULT_HEIGHT,
) -> Explorer:
    """Show a model in a widget that steps, profiles, compares and rewrites it.

    Args:
        model: Anything that `gl.load` opens, the history of a rewrite or a conversion, or the
            result of `gl.diff`. Without one, the widget asks for a file.
        inputs: The inputs to run the model on. By default, its own examples or generated ones.
        reference: A model or dumped tensors. The widget shows where `model` differs from it.
        dims: The sizes of dynamic dimensions, for generated inputs.
        sample: For a diff, the row of `sample_metrics` to open. By default, the most changed.
        decode_steps: Step, profile and compare this many runs of a decoder, as `gl.diff` does.
        state_bindings: The input that takes each output in the next step, where the names are not
            conventional.
        overlay: The name of the metric that colours the ops, or a number for each op name.
        side_by_side: Whether to draw the reference beside the model.
        height: The widget's height in pixels.

    Returns:
        The widget, which a notebook cell displays.

    Raises:
        GraphlabError: `model` cannot be loaded, or `inputs` or `overlay` do not fit it.
    """
    options: dict[str, Any] = {
        "dims": dims,
        "decode_steps": decode_steps,
        "state_bindings": state_bindings,
    }
    if isinstance(model, Diff):
        if any(item is not None for item in (inputs, reference, *options.values())):
            raise GraphlabError("A diff has its own inputs and reference. Pass only sample=.")
        workspace = Workspace()
        workspace.open_diff(model, sample)
    elif sample is not None:
        raise GraphlabError("sample= needs a diff, as in gl.explore(diff, sample=3).")
    else:
        workspace = Workspace(model, inputs, reference, **options)
    with pause_gc():
        explorer = Explorer(workspace, height)
    if model is None:
        return explorer
    if isinstance(overlay, str):
        explorer.overlay = overlay
    else:
        explorer.add_overlay(overlay)
    explorer.side_by_side = side_by_side
    return explorer


class Explorer(anywidget.AnyWidget):
    """The result of `gl.explore`. Set its public traits from Python, or observe them."""

    selection = traitlets.Unicode(None, allow_none=True, help="The name of the selected op.").tag(
        sync=True
    )
    region = traitlets.List(
        traitlets.Unicode(), help="The ops of the selected groups and boxes."
    ).tag(sync=True)
    position = traitlets.Int(0, help="The number of ops that have run.").tag(sync=True)
    overlay = traitlets.Unicode(DEFAULT_OVERLAY, help="What the colours show.").tag(sync=True)
    side_by_side = traitlets.Bool(
        False, help="Whether the reference is drawn beside the model."
    ).tag(sync=True)
    history_step = traitlets.Int(
        None, allow_none=True, help="The index of the rewrite step that is shown."
    ).tag(sync=True)
    stop_at_nan = traitlets.Bool(
        False, help="Whether a run stops after an op that introduces NaN or Inf."
    ).tag(sync=True)
    height = traitlets.Int(_DEFAULT_HEIGHT).tag(sync=True)

    # widgets/src/protocol.ts describes these. ipywidgets sends JSON bytes without traversing them.
    _graph_views = traitlets.Bytes(b"[]").tag(sync=True)
    _graph_labels = traitlets.Bytes(b"[]").tag(sync=True)
    _side_by_side = traitlets.Bytes(b"null").tag(sync=True)
    _overlay_data = traitlets.Bytes(b"null").tag(sync=True)
    _capabilities = traitlets.Dict().tag(sync=True)
    _script = traitlets.Unicode().tag(sync=True)
    _frame = traitlets.Any(None).tag(sync=True)
    _analysis_count = traitlets.Int(0).tag(sync=True)
    _revision = traitlets.Int(0).tag(sync=True)

    def __init__(self, workspace: Workspace, height: int = _DEFAULT_HEIGHT) -> None:
        self._esm, self._css = static_export.read_bundle()
        self.workspace = workspace
        self.side_by_side_model: Model | None = None
        # The comm opens here, so the browser loads the front end while the views are built.
        super().__init__(height=height)
        if workspace.has_model:
            self._send_model()
        workspace.on_change = self._handle_workspace_change
        self._server = RequestServer(RequestHandler(self), workspace.lock, self.send)
        self.on_msg(self._receive_message)
        lifetime.hold_in_current_cell(self)

    @property
    def model(self) -> Model:
        """The displayed model, after any passes applied to it."""
        return self.workspace.model

    @property
    def history(self) -> History:
        """Every step that led to the displayed model."""
        return self.workspace.history

    @property
    def stepper(self) -> Stepper:
        """The stepper of the displayed model. The widget follows its moves."""
        return self.workspace.stepper

    @property
    def profile(self) -> Profile:
        """The latency of each op, which is measured on first use."""
        return self.workspace.profile

    @property
    def diff(self) -> Diff:
        """The diff against the reference, or else against the model before the last rewrite."""
        return self.workspace.diff

    @property
    def graph_views(self) -> list[GraphView]:
        """The main graph as it is drawn, followed by its subgraphs."""
        self.send_labels()
        return self.workspace.analysis.graph_views

    @property
    def script(self) -> str:
        """The Python that does what has been done in the widget."""
        return str(self.workspace.analysis.script)

    def add_overlay(self, series: ValuesByOp, name: str | None = None) -> None:
        """Colour the ops by a metric of your own.

        Args:
            series: A pandas Series or a dict with a number for each op name.
            name: The overlay's name in the menu. By default, the name of the Series.

        Raises:
            GraphlabError: `series` names none of the ops, or holds something other than numbers.
        """
        name = name or str(getattr(series, "name", None) or "custom")
        self.workspace.analysis.add_overlay(name, series)
        self._capabilities = describe_capabilities(self.workspace)
        self.overlay = name

    def apply(self, passes: PassSelection = "simplify", at: str | None = None) -> History:
        """Rewrite the displayed model, after converting it to the format of the built-in rules.

        Args:
            passes: The name of a pass, a rule, or a list of those.
            at: The name of the one op to apply a single rule to.

        Returns:
            Every step that led to the new model. `undo` restores the old one.

        Raises:
            GraphlabError: A pass is unknown or fails, or verification finds a mismatch.
        """
        with self.workspace.lock:
            self.workspace.apply_passes(passes, at)
            return self.history

    def convert(self, to: str) -> History:
        """Convert the displayed model, as `gl.convert` does.

        Args:
            to: The key of the target format.

        Returns:
            Every step that led to the new model. `undo` restores the old one.

        Raises:
            GraphlabError: The model cannot be converted, or verification finds a mismatch.
        """
        with self.workspace.lock:
            self.workspace.convert_model(to)
            return self.history

    def undo(self) -> None:
        """Revert the last change of the model, its inputs or its reference, if there is one."""
        self.workspace.undo_change()

    def redo(self) -> None:
        """Revert the last call of `undo`, if there is one."""
        self.workspace.redo_change()

    def to_html(self) -> str:
        """Return one page that works offline, with the diff, the overlays and no weights."""
        with self.workspace.lock:
            for name in _ALWAYS_EXPORTED_OVERLAYS:
                with contextlib.suppress(GraphlabError):  # no inputs can be generated
                    self.workspace.analysis.get_overlay(name)
            packed_snapshot = self._pack_snapshot(self._convert_diff())
            return static_export.render_html_page(self.model.name, packed_snapshot)

    def save(self, path: FilePath) -> None:
        """Write the page of `to_html`, or an overview of the graph as SVG.

        Args:
            path: A file whose suffix is .html or .svg.

        Raises:
            GraphlabError: `path` has another suffix, or cannot be written.
        """
        path = expand_path(path)
        match path.suffix.lower():
            case ".html":
                text = self.to_html()
            case ".svg":
                text = render_svg_overview(self.graph_views[0])
            case _:
                raise GraphlabError(
                    f"Cannot save an Explorer as {path.name!r}. "
                    "Use .html or .svg, or .model.save(path)."
                )
        with write_atomically(path) as file:
            file.write(text.encode())

    def close(self) -> None:
        """Stop the running request, and remove the widget from the notebook."""
        if hasattr(self, "_server"):  # the destructor calls this even if the constructor raised
            self._server.close()
            self.layout.close()
        super().close()

    # Snapshots

    def build_notebook_snapshot(self) -> dict[str, Any]:
        """What a saved notebook stores. It has no content if there is no model, or a huge one."""
        if self.workspace.has_model and len(self.model.nodes) <= snapshot.MAX_NOTEBOOK_OP_COUNT:
            return self._pack_snapshot()
        return {"version": snapshot.VERSION}

    def _convert_diff(self) -> SavedDiff | None:
        """Compare with the reference if there is one, and build the overlay that shows that."""
        analysis = self.workspace.analysis
        if analysis.reference is None and not analysis.has_diff:
            return None
        with contextlib.suppress(GraphlabError):  # a side cannot run, but its graph can be shown
            analysis.get_overlay("error")
            return convert_diff(
                analysis.sample_view.diff if analysis.sample_view else analysis.diff
            )
        return None

    def _pack_snapshot(self, diff: SavedDiff | None = None) -> dict[str, Any]:
        analysis = self.workspace.analysis
        settings = snapshot.ViewSettings(
            self.overlay, self.selection, self.height, analysis.format_measured_shapes()
        )
        with pause_gc():
            model_fields = analysis.snapshot_fields
        return snapshot.pack_snapshot(
            model_fields, list(analysis.overlays.values()), settings, diff
        )

    # From the workspace to the traits

    def record_query(self, topic: str, statement: str) -> None:
        """Add an action that leaves the model unchanged to `script`."""
        self.workspace.analysis.script.record_query(topic, statement)
        self._script = self.script

    def _handle_workspace_change(self, change: Change) -> None:
        if change is Change.MODEL:
            self._show_new_model()
            return
        with self.hold_sync():
            self.position = self.stepper.position
            self._frame = describe_frame(self.stepper)
            self._revision += 1

    def send_labels(self) -> None:
        """Send the shapes and the complete capabilities, if the graph was sent without them."""
        analysis = self.workspace.analysis
        labels = analysis.model_view.infer_labels()
        if self._graph_labels == b"null" and analysis is self.workspace.analysis:
            self._capabilities = describe_capabilities(self.workspace)
            self._graph_labels = msgspec.json.encode(labels)

    def _send_model(self) -> None:
        model_view = self.workspace.analysis.model_view
        with self.hold_sync():
            self._analysis_count += 1
            self._graph_views = msgspec.json.encode(model_view.views)
            self._graph_labels = b"[]" if model_view.has_inferred_labels else b"null"
            self._capabilities = describe_capabilities(self.workspace)
            self._script = self.script

    def _show_new_model(self) -> None:
        """Keep the settings that still apply. The slow ones follow in messages of their own."""
        analysis = self.workspace.analysis
        previous_overlay = self.overlay
        was_side_by_side = self.side_by_side
        previous_selection = self.selection
        with self.hold_sync():
            self.overlay = DEFAULT_OVERLAY
            self.side_by_side = False
            self.selection = None
            self.region = []
            self.history_step = None
            self._send_model()
            self.position = 0
            self._frame = None
            if previous_selection in self.model.nodes:
                self.selection = previous_selection
        if previous_overlay in analysis.overlay_names:
            self.overlay = previous_overlay
        self.side_by_side = was_side_by_side and analysis.can_compare

    # From the front end and the traits to the workspace

    def _receive_message(
        self, widget: object, request: dict[str, Any], buffers: list[memoryview]
    ) -> None:
        self._server.receive_request(request, buffers)

    @traitlets.observe("stop_at_nan")
    def _update_nan_breakpoint(self, change: traitlets.Bunch) -> None:
        self.workspace.set_nan_breakpoint(change.new)

    @traitlets.validate("selection")
    def _validate_selection(self, proposal: traitlets.Bunch) -> str | None:
        return self.model.get_node(proposal.value).name if proposal.value else None

    @traitlets.observe("selection")
    def _update_region(self, change: traitlets.Bunch) -> None:
        if change.new:
            self.region = [change.new]

    @traitlets.validate("history_step")
    def _validate_history_step(self, proposal: traitlets.Bunch) -> int | None:
        if proposal.value is not None:
            self.history.locate_step(proposal.value)
        return proposal.value

    @traitlets.validate("position")
    def _seek_position(self, proposal: traitlets.Bunch) -> int:
        return self.workspace.seek_position(proposal.value)

    @traitlets.validate("overlay")
    def _send_overlay(self, proposal: traitlets.Bunch) -> str:
        with self.workspace.lock:
            overlay = self.workspace.analysis.get_overlay(proposal.value)
            self._overlay_data = msgspec.json.encode(overlay)
        return proposal.value

    @traitlets.validate("side_by_side")
    def _send_side_by_side(self, proposal: traitlets.Bunch) -> bool:
        with self.workspace.lock:
            if proposal.value:
                model, views, matching = self.workspace.analysis.build_side_by_side()
                self.side_by_side_model = model
                self._side_by_side = msgspec.json.encode({"views": views, "matching": matching})
            else:
                self.side_by_side_model = None
                self._side_by_side = b"null"
        return proposal.value

    # Display

    def __repr__(self) -> str:
        if not self.workspace.has_model:
            return "Explorer: no model"
        title, *_warnings = repr(self.model).splitlines()  # a warning may hold a local path
        return f"Explorer: {title}"

    def _ipython_display_(self) -> None:
        """Show the widget first, so that the browser draws while the saved forms are built."""
        if self.comm is None:
            return
        lifetime.hold_in_current_cell(self)
        data, metadata = super()._repr_mimebundle_() or ({}, {})
        data[snapshot.MIME_TYPE] = {"version": snapshot.VERSION}
        handle = display(data, metadata=metadata, raw=True, display_id=True)
        # Wait until the kernel's I/O thread has sent it. The work below would starve that thread.
        sys.stdout.flush()
        if self.workspace.has_model:
            self.send_labels()
        data, metadata = self._repr_mimebundle_()
        handle.update(data, metadata=metadata, raw=True)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        """The snapshot replaces the widget once its kernel is gone, and the SVG does on GitHub."""
        data, metadata = super()._repr_mimebundle_(**options) or ({}, {})
        data[snapshot.MIME_TYPE] = self.build_notebook_snapshot()
        if self.workspace.has_model:
            data["image/svg+xml"] = render_svg_overview(self.graph_views[0])
        return data, metadata
