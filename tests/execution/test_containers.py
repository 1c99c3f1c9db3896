"""Maps, sequences and categories as the inputs and outputs of a model."""

import pickle

import numpy as np
import onnx
import pytest

import graphlab as gl
from graphlab.rewriting.verification import verify_model
from tests.support.builders import (
    expect_graphlab_error,
    make_random_array,
    parse_model,
    run_onnxruntime,
)

ROW = {"age": 3.0, "weight": 14.5}


def parse_classifier(vocabulary='"age", "height", "weight"', labels='"cat", "ant"'):
    """A model in the form that skl2onnx writes: from a map to a sequence of maps."""
    text = f"""(map(string, float) row) => (seq(map(string, float)) y) {{
        v = ai.onnx.ml.DictVectorizer<string_vocabulary = [{vocabulary}]>(row)
        m = MatMul(v, w)  s = Identity(m)
        y = ai.onnx.ml.ZipMap<classlabels_strings = [{labels}]>(s)
    }}"""
    return parse_model(text, w=make_random_array(3, 2))


def test_a_map_model_runs_steps_and_pickles():
    proto = parse_classifier()
    model = pickle.loads(pickle.dumps(gl.load(proto)))
    assert str(model.inputs["row"]) == "map<string, float32>"
    assert str(model.outputs["y"]) == "sequence<map<string, float32>>"
    assert gl.run(model, {"row": ROW}) == run_onnxruntime(proto, {"row": ROW})
    np.testing.assert_equal(gl.step(model, {"row": ROW}).finish()["v"], [[3, 0, 14.5]])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (np.ones(3), "is a map, but got ndarray"),
        ({1: 2.0}, "key 1 must have type string"),
        ({"age": "old"}, "value of 'age' must have type float32"),
        ({}, "empty map"),
    ],
)
def test_a_wrong_map_is_rejected(row, message):
    with expect_graphlab_error(message):
        gl.run(parse_classifier(), {"row": row})


@pytest.mark.parametrize(
    ("changes", "expected_status"),
    [
        ({}, "match"),
        ({"vocabulary": '"height", "age", "weight"'}, "mismatch"),
        ({"labels": '"ant", "cat"'}, "mismatch"),
        ({"labels": '"cat", "bee"'}, "mismatch"),
    ],
)
def test_diff_sees_the_keys_of_maps(changes, expected_status):
    assert gl.diff(parse_classifier(**changes), parse_classifier()).status == expected_status


def test_rewrites_keep_the_types_of_maps(tmp_path):
    proto = parse_classifier()
    history = gl.rewrite(proto, ["simplify", gl.passes.set_opset(20)])
    assert history.save(tmp_path / "saved.onnx").verified
    saved = onnx.load(tmp_path / "saved.onnx")
    assert run_onnxruntime(saved, {"row": ROW}) == run_onnxruntime(proto, {"row": ROW})


def test_remove_maps_leaves_tensors_in_the_order_of_the_keys(tmp_path):
    proto = parse_classifier()
    gl.rewrite(gl.load(proto, {"row": ROW}), "remove_maps").model.save(tmp_path / "saved.onnx")
    actual = run_onnxruntime(str(tmp_path / "saved.onnx"), {"row": np.float32([[3, 0, 14.5]])})["y"]
    (expected,) = run_onnxruntime(proto, {"row": ROW})["y"]
    np.testing.assert_allclose(actual, [[expected["cat"], expected["ant"]]])


def parse_repetition(count):
    op = f"SequenceConstruct({', '.join('x' * count)})" if count else "SequenceEmpty<dtype = 1>()"
    return gl.load(parse_model(f"(float[2] x) => (seq(float[2]) y) {{ y = {op} }}"))


@pytest.mark.parametrize(("count", "expected_count"), [(3, 2), (2, 3), (1, 0), (0, 1), (2, 2)])
def test_a_sequence_is_verified_only_with_the_right_length(count, expected_count):
    verification = verify_model(parse_repetition(count), parse_repetition(expected_count))
    assert verification.verified == (count == expected_count)


@pytest.mark.parametrize("index", [0, 1])
def test_diff_sees_which_item_of_a_sequence_is_read(index):
    """With two items, the index 1 differs from -1 only once the length varies."""
    text = "(seq(float[2]) items) => (float[2] y) { y = SequenceAt(items, i) }"
    diff = gl.diff(parse_model(text, i=np.int64(index)), parse_model(text, i=np.int64(-1)))
    assert diff.status == "mismatch"


def test_generated_strings_are_categories_of_their_column():
    text = """(string[n, 2] x) => (float[n, 2] y, float[n, 2] z) {
        a = Gather<axis = 1>(x, first)  b = Gather<axis = 1>(x, second)
        y = ai.onnx.ml.OneHotEncoder<cats_strings = ["red", "blue"], zeros = 0>(a)
        z = ai.onnx.ml.OneHotEncoder<cats_strings = ["small", "big"], zeros = 0>(b) }"""
    outputs = gl.run(parse_model(text, first=np.int64(0), second=np.int64(1)), dims={"n": 5})
    assert (outputs["y"].sum(), outputs["z"].sum()) == (5, 5)
