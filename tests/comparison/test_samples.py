"""`gl.diff` with labels and a metric, and the files from which the command line reads them."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import graphlab as gl
from graphlab import cli
from graphlab.comparison import sample_runner, sample_set
from graphlab.comparison.sample_files import read_samples
from tests.support.classifiers import (
    LABELS,
    REFERENCE,
    SAMPLES,
    compute_accuracy,
    make_rounding_classifier,
)

COARSE_MODEL = make_rounding_classifier(1.5)


@pytest.fixture(autouse=True)
def match_few_samples(monkeypatch):
    monkeypatch.setattr(sample_runner, "MAX_MATCHED_OPS", 8)


def test_both_sides_get_the_accuracy_of_the_plain_runtime():
    diff = gl.diff(COARSE_MODEL, REFERENCE, samples=SAMPLES, labels=LABELS)
    score = diff.score
    assert score.metric == "top-1 accuracy"
    assert score.model.value == compute_accuracy(COARSE_MODEL)
    assert score.reference.value == compute_accuracy(REFERENCE)
    assert score.model.low < score.model.value < score.model.high
    table = diff.sample_metrics
    assert list(table["label"]) == LABELS
    assert table["score"].mean() == score.model.value
    assert list(table["flipped"]) == list(table["prediction"] != table["reference_prediction"])
    assert table["flipped"].sum() == diff.to_dict()["score"]["flipped_count"] > 0
    assert "95% interval" in repr(diff)
    assert pickle.loads(pickle.dumps(diff)).score == score


def test_score_decides_instead_of_the_output_error():
    accurate_model = make_rounding_classifier(0.3)
    assert compute_accuracy(accurate_model) >= compute_accuracy(REFERENCE)
    assert not gl.diff(accurate_model, REFERENCE, samples=SAMPLES).ok
    gl.diff(accurate_model, REFERENCE, samples=SAMPLES, labels=LABELS).assert_ok()
    options = {"samples": SAMPLES, "labels": LABELS}
    assert not gl.diff(accurate_model, REFERENCE, **options, output_tolerance=0.01).ok
    with pytest.raises(AssertionError, match=r"exceeds max_drop=0\.01"):
        gl.diff(COARSE_MODEL, REFERENCE, **options, output_tolerance=10).assert_ok()
    assert gl.diff(COARSE_MODEL, REFERENCE, **options, max_drop=0.5).ok


def test_score_never_excuses_a_mismatch():
    doubled_model = make_rounding_classifier(0.01, gain=2)
    diff = gl.diff(doubled_model, REFERENCE, samples=SAMPLES, labels=LABELS)
    assert (diff.score.drop.value, diff.status, diff.ok) == (0, "mismatch", False)


def test_labels_that_the_reference_never_predicts_do_not_pass_every_model():
    predictions = gl.diff(REFERENCE, REFERENCE, samples=SAMPLES).sample_metrics["prediction"]
    diff = gl.diff(COARSE_MODEL, REFERENCE, samples=SAMPLES, labels=(predictions + 1) % 4)
    assert not diff.ok
    assert "Check that labels=" in repr(diff)


def test_custom_metric_runs_on_an_executor():
    def get_label_logit(outputs, label):
        return outputs["y"][0, label]

    options = {"labels": LABELS, "metric": get_label_logit}
    expected = gl.diff(COARSE_MODEL, REFERENCE, samples=SAMPLES, **options)
    with ThreadPoolExecutor(1) as executor:
        diff = gl.diff(COARSE_MODEL, REFERENCE, samples=iter(SAMPLES), **options, executor=executor)
    assert diff.score.metric == "get_label_logit"
    assert diff.sample_metrics.equals(expected.sample_metrics)


def test_late_sample_with_a_mismatch_is_still_localized():
    samples = [*SAMPLES[:10], SAMPLES[0] + 100]
    diff = gl.diff(make_rounding_classifier(None, limit=50), REFERENCE, samples=samples)
    assert [(fault.ops, fault.sample) for fault in diff.faults] == [(["a_op"], 10)]


def test_iterator_keeps_only_the_samples_that_changed_most(monkeypatch):
    monkeypatch.setattr(sample_set, "MAX_KEPT_SAMPLES", 3)
    diff = gl.diff(COARSE_MODEL, REFERENCE, samples=iter(SAMPLES))
    kept_positions = list(filter(diff.sources.samples.has_inputs, range(1, len(SAMPLES))))
    assert len(kept_positions) == 3
    assert diff.sample_metrics["flipped"][kept_positions].all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": LABELS}, "need samples="),
        ({"samples": SAMPLES, "labels": LABELS[1:]}, "one label for each"),
        ({"samples": iter(SAMPLES[:2]), "labels": LABELS}, "samples= ends after 2"),
        ({"samples": SAMPLES[:2], "labels": [0, 9]}, "Sample 1 cannot be scored"),
        ({"samples": SAMPLES[:1], "labels": 1}, "Pass a list"),
        ({"samples": SAMPLES, "max_drop": -1}, "max_drop=-1"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(gl.GraphlabError, match=message):
        gl.diff(COARSE_MODEL, REFERENCE, **options)


def write_files(directory, texts_by_name):
    for name, text in texts_by_name.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text, "utf-8")


@pytest.mark.parametrize(
    "label_files",
    [
        {"labels.txt": "1\n0\n"},
        {"labels.txt": "10.png 0\n9.png 1\n"},
        {"labels.csv": "\ufeffFile,Label\n10.png,0\n9.png,1\n"},
        {"labels.json": '{"10": 0, "9": 1}'},
        {"labels.json": "[1, 0]"},
        {"metadata.jsonl": '{"file_name": "9.png", "label": 1}\n{"file_name": "10", "label": 0}'},
        {"labels.txt": "Cat\ndog", "config.json": '{"id2label": {"0": "DOG", "1": "CAT"}}'},
    ],
)
def test_labels_are_found_beside_the_samples(tmp_path, label_files):
    write_files(tmp_path, {"9.png": "", "10.png": "", ".hidden.png": ""} | label_files)
    samples, labels = read_samples(tmp_path, None, tmp_path / "model.onnx")
    assert ([path.name for path in samples], labels) == (["9.png", "10.png"], [1, 0])


def test_subdirectories_and_tables_hold_labels(tmp_path):
    write_files(tmp_path, {"3/a.png": "", "7/a.png": "", "t.tsv": 'text\tlabel\n"Hm", no\t0\n'})
    assert read_samples(tmp_path, None)[1] == [3, 7]
    assert read_samples(tmp_path / "t.tsv", None) == (['"Hm", no'], [0])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no samples"),
        ({"a.png": "", "labels.txt": "1\n2"}, "has 2 labels"),
        ({"a.png": "", "labels.json": '{"b.png": 1}'}, "no label for 'a.png'"),
        ({"a.png": "", "labels.json": "{"}, "not valid JSON"),
        ({"a.png": "", "labels.csv": "a.png,1"}, "header row"),
        ({"a.png": "", "labels.csv": "file,label\na.png"}, "Row 1"),
    ],
)
def test_invalid_sample_files_are_rejected(tmp_path, files, message):
    write_files(tmp_path, files)
    with pytest.raises(gl.GraphlabError, match=message):
        read_samples(tmp_path, None)


def test_command_holds_a_baseline(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(REFERENCE, "float.onnx")
    onnx.save(COARSE_MODEL, "coarse.onnx")
    onnx.save(make_rounding_classifier(6), "worse.onnx")
    write_files(
        tmp_path, {"metrics.py": "def get_first(outputs, label): return outputs['y'][0, 0]"}
    )
    (tmp_path / "samples").mkdir()
    np.save("samples/labels.npy", LABELS)
    for index, sample in enumerate(SAMPLES):
        np.save(f"samples/{index}.npy", sample)

    def run_diff(model_name, *options):
        capsys.readouterr()
        return cli.main(["diff", model_name, "float.onnx", "--samples", "samples", *options])

    assert run_diff("coarse.onnx", "--save-baseline", "accepted.json") == 0
    assert run_diff("coarse.onnx", "--baseline", "accepted.json") == 0
    assert run_diff("worse.onnx", "--baseline", "accepted.json", "--json") == 1
    assert "fell from" in json.loads(capsys.readouterr().out)["regressions"][0]
    metric_options = ["--metric", "metrics.py:get_first"]
    assert run_diff("coarse.onnx", "--baseline", "accepted.json", *metric_options) == 2
    gl.diff(COARSE_MODEL, REFERENCE, samples=SAMPLES, labels=LABELS).assert_ok("accepted.json")
