"""Saving converted models as .param and .bin files."""

import numpy as np

import graphlab as gl
from graphlab.cli import main
from tests.formats.ncnn.assertions import assert_close, assert_matches_onnxruntime
from tests.support.builders import expect_graphlab_error, make_random_array, parse_model


def test_fp16_halves_the_bin_file_and_adds_only_rounding_error(tmp_path):
    model = gl.convert(gl.samples.cnn(), "ncnn").model
    model.save(tmp_path / "half.param", fp16=True)
    result = gl.diff(tmp_path / "half.param", gl.samples.cnn())
    assert result.ok
    assert 1e-5 < result.table["rel_l2"].max() < 1e-3
    assert (tmp_path / "half.bin").stat().st_size < 2.1 * model.parameters


def test_names_are_sanitized_and_an_output_with_a_consumer_stays_an_output(tmp_path):
    text = """(float[1, 4] "my x") => (float[1, 4] "a b", float[1, 4] c) {
        "a b" = Relu("my x")  c = Neg("a b") }"""
    gl.load(parse_model(text)).save(tmp_path / "模 型.onnx")
    assert main(["convert", str(tmp_path / "模 型.onnx"), "--to", "ncnn"]) == 0
    x = make_random_array(1, 4)
    outputs = gl.run(tmp_path / "模 型.ncnn.param", x)
    assert list(outputs) == ["a_b", "c"]
    assert_close(outputs["c"], -np.maximum(x, 0))


def test_static_input_sizes_are_enforced_after_a_round_trip(tmp_path):
    proto = parse_model("(float[1,3,8,w] x) => (float[] y) { y = Relu(x) }")
    converted_model = gl.convert(proto, "ncnn").model
    converted_model.save(tmp_path / "first.param")
    gl.load(tmp_path / "first.param").save(tmp_path / "second.param")
    x = make_random_array(1, 3, 8, 5)
    for model in (converted_model, gl.load(tmp_path / "second.param")):
        assert model.inputs["x"].shape[:2] == (3, 8)
        assert gl.run(model, x)["y"].shape == (3, 8, 5)
        for shape in [(1, 3, 4, 16), (3, 9, 8), (2, 3, 8, 8), (24, 8)]:
            with expect_graphlab_error(r"converted for \[3, 8, \?\]"):
                gl.run(model, make_random_array(*shape))
    assert_matches_onnxruntime(tmp_path / "second.param", proto, {"x": x})
