"""`Diff.save_baseline` and `Diff.assert_ok(baseline=)`."""

import json
from pathlib import Path

import numpy as np
import pytest

import graphlab as gl
from tests.support.builders import make_random_array, parse_model
from tests.support.classifiers import LABELS, REFERENCE, SAMPLES, make_rounding_classifier

STORED_BASELINE_PATH = Path(__file__).with_name("samples") / "baseline-v1.json"
CHAIN_SAMPLES = [np.linspace(-3, end, 64, dtype="f").reshape(4, 16) for end in (1, 2)]


def make_chain(first_alpha=0.1, second_alpha=0.1, names="abc", first_op="LeakyRelu"):
    first, middle, last = names
    return parse_model(f"""(float[4, 16] x) => (float[4, 16] y) {{
        {first} = {first_op}<alpha={first_alpha}>(x)  {middle} = Sin({first})
        {last} = LeakyRelu<alpha={second_alpha}>({middle})  y = Exp({last}) }}""")


def diff_chain(names="abc", **options):
    model = make_chain(names=names, **options)
    return gl.diff(model, make_chain(names=names), samples=CHAIN_SAMPLES)


def diff_classifier(step=1.5, **options):
    options = {"samples": SAMPLES[:12], "labels": LABELS[:12]} | options
    return gl.diff(make_rounding_classifier(step), REFERENCE, vary_inputs=False, **options)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "baseline.json"


def test_stored_version_1_still_applies_and_is_what_is_written(path):
    diff = diff_chain(first_alpha=0.2)
    assert not diff.ok
    diff.assert_ok(baseline=STORED_BASELINE_PATH)
    diff.save_baseline(path)
    written, stored = (json.loads(item.read_text()) for item in (path, STORED_BASELINE_PATH))
    assert written.keys() >= stored.keys()
    assert written["version"] == stored["version"] == 1


@pytest.mark.parametrize("options", [{"first_alpha": 0.2, "names": "cba"}, {}])
def test_renamed_or_fixed_fault_passes(options):
    diff_chain(**options).assert_ok(baseline=STORED_BASELINE_PATH)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"first_alpha": 0.2, "second_alpha": 0.101}, "New fault: 'c_op'"),
        ({"first_alpha": 0.2, "second_alpha": 0.101, "names": "cba"}, "New fault: 'a_op'"),
        ({"second_alpha": 0.101}, "New fault: 'c_op'"),
        ({"first_op": "Elu", "first_alpha": 0.2}, "New fault: 'a_op'"),
        ({"first_alpha": 0.6}, "error of output 'y' rose"),
    ],
)
def test_new_or_larger_fault_fails(options, message):
    with pytest.raises(AssertionError, match=message):
        diff_chain(**options).assert_ok(baseline=STORED_BASELINE_PATH)


def test_only_a_worse_score_fails(path):
    diff_classifier().save_baseline(path)
    diff_classifier(samples=SAMPLES[11::-1], labels=np.int32(LABELS[11::-1])).assert_ok(path)
    diff_classifier(step=0.1).assert_ok(path)
    with pytest.raises(AssertionError, match="fell from"):
        diff_classifier(step=6).assert_ok(path)


def test_without_samples_the_output_error_is_the_score(path):
    def diff_one_input(step):
        return gl.diff(make_rounding_classifier(step), REFERENCE, SAMPLES[0], vary_inputs=False)

    diff_one_input(0.01).save_baseline(path)
    diff_one_input(0.001).assert_ok(path)
    with pytest.raises(AssertionError, match="rose from"):
        diff_one_input(0.1).assert_ok(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": SAMPLES[:3], "labels": LABELS[:3]}, "for 12 samples"),
        ({"samples": [make_random_array(1, 16, seed=99), *SAMPLES[1:12]]}, "other inputs"),
        ({"labels": LABELS[1:13]}, "other inputs or labels"),
        ({"metric": None}, "this diff's is top-1 accuracy"),
        ({"metric": lambda outputs, label: outputs["y"].max()}, "another function"),
        ({"metric": lambda outputs, label: 2 * outputs["y"].min()}, "the metric has changed"),
    ],
)
def test_other_samples_or_another_metric_never_pass(path, options, message):
    metric_option = {"metric": lambda outputs, label: outputs["y"].min()}
    diff_classifier(**metric_option).save_baseline(path)
    with pytest.raises(AssertionError, match=message):
        diff_classifier(**metric_option | options).assert_ok(path)


def test_inconclusive_result_is_never_accepted(path):
    model = parse_model("(float[4] x) => (y, z) { y = Neg(x)  z = Exp(x) }")
    reference = parse_model("(float[4] x) => (y) { y = Neg(x) }")
    gl.diff(reference, reference).save_baseline(path)
    diff = gl.diff(model, reference)
    with pytest.raises(AssertionError, match="inconclusive"):
        diff.assert_ok(path)
    with pytest.raises(gl.GraphlabError, match="inconclusive"):
        diff.save_baseline(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        (b"\xff", "not a valid baseline"),
        (b"[]", "not a valid baseline"),
        (b'{"format": "graphlab-baseline", "version": 1}', "missing required field"),
        (b'{"format": "graphlab-baseline", "version": 2}', "Update graphlab"),
    ],
)
def test_unreadable_baseline_is_an_error(path, content, message):
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(gl.GraphlabError, match=message):
        gl.diff(REFERENCE, REFERENCE, vary_inputs=False).assert_ok(path)
