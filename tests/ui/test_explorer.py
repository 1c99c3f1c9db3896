"""The widget's traits and exports. The front end is tested in test_browser.py."""

import inspect
import json
import xml.etree.ElementTree

import numpy as np
import pandas as pd

import graphlab as gl
from graphlab.ui.snapshot import MIME_TYPE
from tests.support.browser import unpack_snapshot
from tests.support.builders import expect_graphlab_error, make_dense_model, parse_model


def test_the_position_trait_moves_the_stepper_and_follows_it():
    explorer = gl.explore(make_dense_model())
    explorer.position = 2
    assert explorer.stepper.op == "b_op"
    explorer.stepper.step()
    assert explorer.position == 3
    explorer.position = 99
    assert explorer.position == 5


def test_an_invalid_trait_value_raises_an_error():
    explorer = gl.explore(make_dense_model())
    with expect_graphlab_error("Did you mean 'a_op'"):
        explorer.selection = "a_opp"
    with expect_graphlab_error("needs reference="):
        explorer.overlay = "error"


def test_a_pass_keeps_the_selection_and_the_overlay_and_can_be_undone():
    model = gl.load(gl.samples.cnn())
    explorer = gl.explore(model, overlay="parameters")
    explorer.selection = "/stem/Conv"
    explorer.apply("fold_batch_norm")
    assert len(explorer.model.ops) == 25
    assert (explorer.selection, explorer.overlay) == ("/stem/Conv", "parameters")
    explorer.side_by_side = True
    matching = json.loads(explorer._side_by_side)["matching"]
    assert [len(matching[key]) for key in ("added", "removed", "changed")] == [0, 7, 7]
    explorer.undo()
    assert explorer.model is model


def test_a_series_becomes_an_overlay():
    series = pd.Series({"b_op": 2.5, "c_op": np.nan}, name="custom metric")
    explorer = gl.explore(make_dense_model(), overlay=series)
    assert explorer.overlay == "custom metric"
    assert json.loads(explorer._overlay_data)["values"] == [None, 2.5, None, None, None]
    with expect_graphlab_error("op names"):
        explorer.add_overlay({"a": 1})


def test_the_capabilities_list_the_conversions_passes_and_verification():
    explorer = gl.explore(gl.samples.cnn())
    history = explorer._capabilities["history"]
    assert history["conversions"] == {"ncnn": "ncnn", "c": "C"}
    assert "simplify" in history["presets"]
    assert "fold_batch_norm" in history["rules"]
    assert history["summary"] is None
    explorer.apply("fold_batch_norm")
    assert explorer._capabilities["history"]["summary"]["is_verified"]
    unverified_history = gl.rewrite(gl.samples.cnn(), "fold_batch_norm", verify=False)
    assert not gl.explore(unverified_history)._capabilities["history"]["summary"]["is_verified"]


def test_exports_hold_no_weights_no_paths_and_no_markup(tmp_path):
    proto = parse_model("(float[2] x) => (y) { y = Mul(x, w) }", w=np.float32(0.73519))
    proto.graph.node[0].op_type = "</script><b>\x01"
    gl.load(proto).save(tmp_path / "m.onnx")
    explorer = gl.explore(tmp_path / "m.onnx")
    assert "0.7352" in explorer.graph_views[0].caption[0]
    data, _ = explorer._repr_mimebundle_()
    stored_text = f"{data} {unpack_snapshot(data[MIME_TYPE])}"
    assert not any(text in stored_text for text in ("0.7352", str(tmp_path)))
    page = explorer.to_html()
    assert not any(text in page for text in (str(tmp_path), "<b>"))
    assert explorer.build_notebook_snapshot()["content"] in page
    svg = xml.etree.ElementTree.fromstring(data["image/svg+xml"])
    assert "</script><b> " in svg.itertext()


def test_a_snapshot_omits_weights_that_are_attributes():
    coefficients = ", ".join(["0.73519"] * 2)
    text = f"""(float[1, 2] x) => (y, z) {{
        y = ai.onnx.ml.LinearRegressor <coefficients = [{coefficients}]> (x)
        s = Shape(x)  z = ConstantOfShape <value = float[1] {{0.73519}}> (s) }}"""
    explorer = gl.explore(parse_model(text))
    assert "0.735" not in str(unpack_snapshot(explorer.build_notebook_snapshot()))


def test_an_explorer_without_a_model_asks_for_one():
    explorer = gl.explore()
    assert explorer._repr_mimebundle_()[0][MIME_TYPE] == {"version": 1}
    with expect_graphlab_error("No model is open"):
        explorer.apply()
    with expect_graphlab_error("need a model"):
        gl.explore(reference=gl.samples.cnn())


def test_a_pass_keeps_the_reference_and_a_custom_overlay():
    explorer = gl.explore(gl.samples.cnn(True), reference=gl.samples.cnn(), side_by_side=True)
    reference = explorer.side_by_side_model
    explorer.add_overlay({"/stem/Relu": 1.0}, "score")
    explorer.apply("remove_identity")
    assert explorer.overlay == "score"
    assert explorer.side_by_side_model.ops.equals(reference.ops)
    assert json.loads(explorer._side_by_side)["views"][0]["label"][-1].startswith("reference")


def test_the_signatures_of_the_public_calls_can_be_inspected():
    for function in (gl.explore, gl.Explorer.add_overlay, gl.check, gl.Report, gl.Target):
        assert inspect.signature(function).parameters
