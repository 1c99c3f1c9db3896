"""The workspace and its analyses, without a widget."""

import subprocess
import sys

import numpy as np

import graphlab as gl
from graphlab.ui.workspace import Change, Workspace
from tests.support.builders import expect_graphlab_error, make_dense_model, make_random_array


def record_changes(workspace):
    changes = []
    workspace.on_change = changes.append
    return changes


def test_importing_the_workspace_imports_no_widget_library():
    code = "import sys, graphlab.ui.workspace; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"anywidget", "ipywidgets", "traitlets"}.isdisjoint(module_names)


def test_the_stepper_runs_on_the_inputs_and_reports_its_moves():
    array = make_random_array(2, 64)
    workspace = Workspace(make_dense_model(), array)
    changes = record_changes(workspace)
    assert workspace.seek_position(0) == 0
    assert not workspace.analysis.has_stepper
    assert workspace.seek_position(99) == 5
    workspace.stepper.back()
    assert changes == [Change.STEPPER, Change.STEPPER]
    np.testing.assert_array_equal(*workspace.inputs.values(), array)


def test_undo_and_redo_restore_the_models():
    workspace = Workspace(gl.samples.cnn())
    changes = record_changes(workspace)
    original = workspace.model
    workspace.apply_passes("fold_batch_norm")
    rewritten = workspace.model
    assert len(workspace.history.steps) == 7
    workspace.undo_change()
    assert workspace.model is original
    assert (workspace.can_undo, workspace.can_redo) == (False, True)
    workspace.undo_change()
    workspace.redo_change()
    assert workspace.model is rewritten
    assert changes == [Change.MODEL] * 3


def test_a_new_pass_clears_the_redo_stack_unless_it_changes_nothing():
    workspace = Workspace(gl.samples.cnn())
    workspace.apply_passes("fold_batch_norm")
    workspace.undo_change()
    workspace.apply_passes("unroll_loop")
    assert workspace.can_redo
    workspace.apply_passes("remove_identity")
    assert not workspace.can_redo


def test_the_diff_uses_the_reference_or_else_the_previous_model():
    assert not Workspace(gl.samples.cnn(True), reference=gl.samples.cnn()).diff.ok
    workspace = Workspace(gl.samples.cnn())
    with expect_graphlab_error("nothing to compare with"):
        _ = workspace.diff
    workspace.apply_passes("fold_batch_norm")
    assert workspace.diff.ok


def test_overlays_count_parameters_and_memory():
    analysis = Workspace(make_dense_model(), make_random_array(2, 64)).analysis
    assert analysis.get_overlay("parameters").values == [4096, 0, 4096, 0, 4096]
    assert analysis.get_overlay("memory").values == [512] * 5
    assert analysis.get_overlay("live memory").values == [1024] * 5


def test_the_script_reproduces_the_state_and_follows_undo(tmp_path):
    path = tmp_path / "it's a\nmodel.onnx"
    gl.load(gl.samples.cnn()).save(path)
    workspace = Workspace(path)
    workspace.apply_passes("remove_identity", "/head/Identity")
    workspace.set_inputs(dims={"batch": 2})
    workspace.apply_fix("c", 0)
    workspace.apply_passes("simplify")
    workspace.undo_change()
    variables = {}
    exec(str(workspace.analysis.script), variables)
    assert variables["model"].inputs["image"].shape == (2, 3, 64, 64)
    assert variables["history"].table.equals(workspace.history.table)


def test_a_bad_source_leaves_the_workspace_unchanged(tmp_path):
    workspace = Workspace(gl.samples.cnn())
    workspace.apply_passes("remove_identity")
    analysis = workspace.analysis
    for change in (workspace.open_model, workspace.set_reference, workspace.set_inputs):
        with expect_graphlab_error("absent"):
            change(str(tmp_path / "absent.npz"))
    assert workspace.analysis is analysis
    assert workspace.can_undo
