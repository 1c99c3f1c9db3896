"""`Diff.save_report`, a diff in an exported Explorer, and `gl.explore(diff)`."""

import json
import pickle
import re

import numpy as np
import pytest

import graphlab as gl
from tests.support.browser import unpack_snapshot
from tests.support.builders import parse_model
from tests.support.classifiers import LABELS, REFERENCE, SAMPLES, make_rounding_classifier

MARKUP = "</script><img src=x>"


@pytest.fixture(scope="module")
def scored_diff():
    model = gl.load(make_rounding_classifier(1.5))
    model.ir.metadata_props["graphlab.quantization"] = json.dumps({"description": MARKUP})
    return gl.diff(model, REFERENCE, samples=SAMPLES[:12], labels=LABELS[:12])


def read_snapshot(page):
    data = re.search(r'<script type="application/json" id="data">(.*?)</script>', page)
    return unpack_snapshot(json.loads(data[1])["snapshot"])


def render_report(diff, directory):
    diff.save_report(directory / "report.html")
    return (directory / "report.html").read_text("utf-8")


def test_report_has_scores_sizes_latencies_recipe_versions_and_graph(scored_diff, tmp_path):
    page = render_report(scored_diff, tmp_path)
    expected_texts = [
        "Not OK · lossy",
        f"<b>{scored_diff.score.model.value:.1%}</b>",
        "95% interval",
        "<td>256B</td>",
        " ms</td>",
        "Recipe:</b> &lt;/script&gt;",
        f"numpy {np.__version__}",
    ]
    assert [text for text in expected_texts if text not in page] == []
    assert read_snapshot(page)["overlay"] == "error"


def test_text_of_a_model_stays_text_in_a_report(tmp_path):
    model = parse_model("(float[4] x) => (y) { y = Elu<alpha=2.0>(x) }")
    model.graph.name = model.graph.node[0].name = MARKUP
    model.graph.node[0].output[0] = model.graph.output[0].name = MARKUP
    diff = gl.diff(model, parse_model("(float[4] x) => (y) { y = Elu(x) }"))
    page = render_report(diff, tmp_path)
    assert "<img" not in page
    assert "attribute alpha is 2" in page
    assert read_snapshot(page)["diff"]["faults"][0]["ops"] == [MARKUP]


@pytest.mark.parametrize("reference", [np.negative, {"x": np.ones(4, "f"), "y": -np.ones(4, "f")}])
def test_report_of_a_reference_without_a_graph(reference, tmp_path):
    diff = gl.diff(parse_model("(float[4] x) => (y) { y = Neg(x) }"), reference)
    assert "OK · match" in render_report(diff, tmp_path)


def test_pickled_diff_has_a_report_without_a_graph(scored_diff, tmp_path):
    copy = pickle.loads(pickle.dumps(scored_diff))
    assert "<script" not in render_report(copy, tmp_path)
    with pytest.raises(gl.GraphlabError, match="does not hold its models"):
        gl.explore(copy)
    with pytest.raises(gl.GraphlabError, match=r"suffix \.html"):
        copy.save_report(tmp_path / "model.onnx")


def test_exported_explorer_has_the_diff():
    explorer = gl.explore(gl.samples.cnn(broken=True), reference=gl.samples.cnn())
    snapshot = read_snapshot(explorer.to_html())
    assert "epsilon" in snapshot["diff"]["faults"][0]["cause"]
    assert "error" in [overlay["name"] for overlay in snapshot["overlays"]]


def test_explorer_opens_a_flipped_sample(scored_diff):
    table = scored_diff.sample_metrics
    worst_sample = table[table["flipped"]]["rel_l2"].idxmax()
    for sample, explorer in [
        (worst_sample, gl.explore(scored_diff)),
        (3, gl.explore(scored_diff, sample=3)),
    ]:
        np.testing.assert_array_equal(explorer.workspace.inputs["x"], SAMPLES[sample])
        assert explorer.diff.output_error == pytest.approx(table["rel_l2"][sample])
    with pytest.raises(gl.GraphlabError, match="12 rows"):
        gl.explore(scored_diff, sample=12)
