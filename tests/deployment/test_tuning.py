"""`gl.tune_quantization`, judged by plain ONNX Runtime on the saved file."""

import functools
import json

import numpy as np
import onnx
import pytest

import graphlab as gl
from graphlab.cli import main
from tests.deployment.models import make_sentence, make_transformer, make_weight, open_saved_model
from tests.support.builders import expect_graphlab_error, make_random_array, parse_model

WIDTH = 64
SAMPLES = [make_random_array(1, WIDTH, seed=seed) for seed in range(24)]


def make_network(outlier_scale=1):
    """Four linear layers. An input that is always 0 lets the third have outliers in its weight."""
    text = f"""(float[n, {WIDTH}] x) => (float[n, {WIDTH}] y) {{
        a = MatMul(x, w1)  r = Tanh(a)  b = MatMul(r, w2)  s = Tanh(b)
        c = MatMul(s, w3)  t = Tanh(c)  d = MatMul(t, w4)  y = Tanh(d) }}"""
    weights = {f"w{index}": make_weight(WIDTH, WIDTH, seed=index) for index in range(1, 5)}
    weights["w2"][:, 0] = 0
    weights["w3"][0] = outlier_scale / 8
    return parse_model(text, **weights)


def compute_cosine_drop(model, original, feeds_list, directory):
    sessions = [open_saved_model(source, directory) for source in (model, original)]
    drops = []
    for feeds in feeds_list:
        actual, expected = (np.float64(item.run(None, feeds)[0]).ravel() for item in sessions)
        drops.append(1 - actual @ expected / np.linalg.norm(actual) / np.linalg.norm(expected))
    return np.mean(drops)


@functools.cache
def tune_outlier_network():
    return gl.tune_quantization(
        make_network(outlier_scale=200), SAMPLES, max_drop=1e-3, forms="weights"
    )


def test_reported_drop_and_size_are_those_of_the_saved_file_on_held_out_samples(tmp_path):
    samples = [make_sentence(length) for length in range(5, 25)]
    result = gl.tune_quantization(make_transformer(), samples)
    held_out_samples = [samples[index] for index in result.held_out_indices]
    drop = compute_cosine_drop(result.model, make_transformer(), held_out_samples, tmp_path)
    assert result.ok
    assert len(held_out_samples) == 10
    assert result.drop.value == pytest.approx(drop, abs=1e-6)
    assert result.drop.low < drop < result.drop.high < 0.01
    (size_mb,) = result.trials.query("status == 'selected'")["size_mb"]
    assert size_mb == (tmp_path / "saved.onnx").stat().st_size / 1e6
    assert size_mb <= 1.02 * result.trials.query("status == 'within budget'")["size_mb"].min()
    assert "On 10 held-out samples, cosine similarity" in repr(result)
    assert result.history.steps[-1].rule == "quantize"


def test_only_the_sensitive_layer_is_kept_in_float(tmp_path):
    result = tune_outlier_network()
    unseen_feeds = [{"x": make_random_array(1, WIDTH, seed=seed)} for seed in range(100, 130)]
    original = make_network(outlier_scale=200)
    assert result.ok
    assert result.float_tensors == ["c_op"]
    assert compute_cosine_drop(result.model, original, unseen_feeds, tmp_path) < 1e-3
    assert result.trials["status"].tolist() == ["reference", "over budget", "selected"]
    passes = [
        gl.passes.quantize(**result.options),
        gl.passes.keep_float(result.float_tensors, original),
    ]
    rebuilt = gl.rewrite(original, passes, verify=False).model
    assert compute_cosine_drop(rebuilt, result.model, unseen_feeds, tmp_path) < 1e-9


def test_plot_has_both_pareto_fronts():
    result = tune_outlier_network()
    fronts = [trace for trace in result.plot().data if trace.name == "Pareto front"]
    assert len(fronts) == 2
    assert list(fronts[0].x) == sorted(result.trials["size_mb"])
    assert "<table" in result._repr_html_()


def test_an_impossible_budget_is_reported():
    result = gl.tune_quantization(make_network(), SAMPLES, max_drop=0, forms=["weights"])
    assert (result.ok, result.status) == (False, "not met")
    assert "No quantised model stayed within max_drop=0" in repr(result)
    assert "selected" not in set(result.trials["status"])


def test_a_drop_on_held_out_samples_alone_fails_the_budget():
    held_out_indices = tune_outlier_network().held_out_indices
    session = open_saved_model(make_network(), None)
    labels = [(index, session.run(None, {"x": x})[0]) for index, x in enumerate(SAMPLES)]

    def is_exact_if_held_out(outputs, label):
        index, expected = label
        return index not in held_out_indices or np.allclose(outputs["y"], expected, atol=1e-5)

    result = gl.tune_quantization(
        make_network(), SAMPLES, labels, is_exact_if_held_out, forms="weights"
    )
    assert not result.ok
    assert result.drop.value == 1
    assert "over budget when held out" in set(result.trials["status"])


@pytest.mark.parametrize(
    ("interrupted_calls", "status"), [({40}, "met"), ({40, 44}, "unconfirmed")]
)
def test_an_interrupt_returns_the_best_trial_so_far(interrupted_calls, status):
    calls = []

    def score_sample(outputs, reference_outputs):
        calls.append(None)  # 24 calls score the float model, and 12 each trial
        if len(calls) in interrupted_calls:
            raise KeyboardInterrupt
        return -np.abs(outputs["y"] - reference_outputs["y"]).mean()

    result = gl.tune_quantization(make_network(), SAMPLES, None, score_sample, 0.5, exhaustive=True)
    assert (result.status, result.is_interrupted) == (status, True)
    assert result.trials["recipe"].tolist() == ["float", "dynamic"]
    assert "interrupted after 1 trial" in repr(result)


@pytest.mark.extended
def test_exhaustive_search_scores_every_recipe_of_a_classifier():
    images = gl.samples.images(8)
    labels = [gl.run(gl.samples.cnn(), image)["scores"].argmax() for image in images]
    result = gl.tune_quantization(gl.samples.cnn(), images, labels, max_drop=0.3, exhaustive=True)
    recipes = " ".join(result.trials["recipe"])
    assert all(word in recipes for word in ("static", "products", "entropy", "weights only"))
    assert result.metric_name == "top-1 accuracy"
    assert "cannot rule out a drop of" in repr(result)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"samples": SAMPLES[:1]}, "half of them are held out"),
        ({"samples": [*SAMPLES[:2], np.zeros((1, 3), "f")]}, "Sample 2 does not fit"),
        ({"labels": [0]}, "one label for each sample"),
        ({"max_drop": float("nan")}, "max_drop=nan must be"),
        ({"forms": ["static"]}, "forms='static' is not known"),
        ({"keep": "*/head"}, "no op whose name"),
        ({"keep": "MatMul", "forms": "dynamic"}, "No recipe gives a model that runs"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with expect_graphlab_error(message):
        gl.tune_quantization(make_network(), **{"samples": SAMPLES[:4]} | arguments)


def test_command_saves_the_model_and_reports_the_budget(tmp_path, capsys):
    onnx.save(make_network(), tmp_path / "net.onnx")
    (tmp_path / "samples").mkdir()
    for index, sample in enumerate(SAMPLES[:6]):
        np.save(tmp_path / "samples" / f"{index}.npy", sample)
    command = ["quantize", str(tmp_path / "net.onnx"), "--samples", str(tmp_path / "samples")]
    assert main([*command, "--forms", "dynamic", "--keep", "d_op", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    saved = onnx.load(tmp_path / "net.int8.onnx")
    assert (report["status"], report["options"]["keep"]) == ("met", ["d_op"])
    assert [node.op_type for node in saved.graph.node].count("MatMulInteger") == 3
    assert main([*command, "--forms", "weights", "--max-drop", "0"]) == 1
    assert "budget not met" in capsys.readouterr().out
    assert main([*command, "-o", str(tmp_path / "missing" / "net.onnx")]) == 2
