"""The default metrics and their confidence intervals."""

import numpy as np
import pytest
from scipy import stats

import graphlab as gl
from graphlab.comparison.confidence_intervals import estimate_mean, estimate_mean_drop
from graphlab.comparison.scoring import create_scorer, estimate_drop, estimate_score
from tests.support.builders import make_random_array, parse_model

LOGITS = {"logits": np.float32([[0, 2, 1], [3, 0, 1]])}


def score_rows(outputs, reference_outputs, label=None, metric=None):
    scorer = create_scorer(reference_outputs, label, metric)
    return scorer.score_sample(outputs, reference_outputs, label).row_scores


@pytest.mark.parametrize(
    ("body", "expected_name"),
    [
        ("m = MatMul(x, w)  y = Add(b, m)", "top-1 agreement"),
        ("y = Softmax(x)", "top-1 agreement"),
        ("y = ArgMax<axis=1>(x)", "top-1 agreement"),
        ("m = MatMul(x, w)  y = Tanh(m)", "cosine similarity"),
        ("m = MatMul(x, w)  y = LpNormalization(m)", "cosine similarity"),
    ],
)
def test_default_metric_follows_the_last_ops(body, expected_name):
    weights = {"w": make_random_array(8, 8), "b": make_random_array(8)}
    model = gl.load(parse_model(f"(float[1, 8] x) => (y) {{ {body} }}", **weights))
    assert create_scorer(gl.run(model), model=model).name == expected_name


@pytest.mark.parametrize(
    "label", [[1, 2], np.float32([1, 2]), [[1], [2]], np.eye(3)[[1, 2]], [[0, 1, 0], [0, 0, 1]]]
)
def test_accuracy_scores_each_row_of_a_batch(label):
    assert score_rows(LOGITS, LOGITS, label) == (True, False)


def test_accuracy_of_tokens_ignores_padding():
    outputs = {"logits": LOGITS["logits"][None].repeat(2, axis=1)}
    assert score_rows(outputs, outputs, [[1, 0, -100, -100]]) == (0.5,)


def test_single_logit_has_the_threshold_zero():
    outputs = {"logits": np.float32([[0.2], [-0.2]])}
    assert score_rows(outputs, outputs, [1, 0]) == (True, True)


@pytest.mark.parametrize("name", ["logits", "embedding"])
@pytest.mark.parametrize("array", [np.full((2, 3), np.nan, "f"), np.ones((3, 3), "f")])
def test_undefined_or_misshapen_output_scores_zero(name, array):
    assert score_rows({name: array}, {name: LOGITS["logits"]}) == (0, 0)


def test_cosine_similarity_takes_the_worst_output_of_each_row():
    expected = {"a": np.float32([[2, 0], [2, 0]]), "b": np.float32([[3, 0], [3, 0]])}
    actual = {"a": np.float32([[2, 2], [5, 0]]), "b": np.float32([[3, 0], [0, 3]])}
    assert score_rows(actual, expected) == pytest.approx((0.5**0.5, 0))


def test_custom_metric_gets_the_reference_outputs_without_a_label():
    def negate_error(outputs, label):
        return -np.abs(outputs["logits"] - label["logits"]).max()

    assert score_rows({"logits": LOGITS["logits"] + 2}, LOGITS, metric=negate_error) == (-2,)


@pytest.mark.parametrize(
    ("label", "metric", "message"),
    [
        ([1, 3], None, "index from 0 to 2"),
        (["a", "b"], None, "an index from 0"),
        (1, None, "a class for each row"),
        (0.5, None, "neither a class nor"),
        (1, "accuracy", "not callable"),
        (1, lambda outputs, label: outputs["y"], "keys 'logits'"),
        (1, lambda outputs, label: outputs["logits"], "one number"),
        (1, lambda outputs, label: None, "one number"),
    ],
)
def test_invalid_label_or_metric_is_rejected(label, metric, message):
    with pytest.raises(gl.GraphlabError, match=message):
        score_rows(LOGITS, LOGITS, label, metric)


def test_scalar_regression_has_no_default_metric():
    with pytest.raises(gl.GraphlabError, match="Pass metric="):
        create_scorer({"price": np.float32([[3]])})


def test_intervals_equal_those_of_scipy():
    is_correct = np.arange(100) < 79
    wilson_interval = stats.binomtest(79, 100).proportion_ci(method="wilson")
    assert estimate_mean(is_correct) == pytest.approx((0.79, *wilson_interval))
    before, after = np.random.default_rng(0).normal(size=(2, 30))
    student_interval = stats.ttest_rel(before, after).confidence_interval()
    assert estimate_mean_drop(before, after)[1:] == pytest.approx(tuple(student_interval))


def test_interval_of_a_paired_drop_covers_the_true_drop():
    generator = np.random.default_rng(0)
    outcomes = generator.choice(4, size=(1000, 100), p=[0.74, 0.05, 0.02, 0.19])
    drops = [estimate_mean_drop(row < 2, row % 2 == 0) for row in outcomes]
    assert 0.94 < np.mean([drop.low <= 0.03 <= drop.high for drop in drops]) < 0.99


def test_one_flip_in_100_is_no_trend():
    reference_outputs = {"logits": np.float32([[0, 1]])}
    scorer = create_scorer(reference_outputs, 1)
    correct = scorer.score_sample(reference_outputs, reference_outputs, 1)
    flipped = scorer.score_sample({"logits": np.float32([[1, 0]])}, reference_outputs, 1)
    scores = [flipped] + [correct] * 99
    drop = estimate_drop([correct] * 100, scores)
    assert (estimate_score(scores).value, drop.value, flipped.prediction) == (0.99, 0.01, 0)
    assert drop.low < 0 < drop.high
