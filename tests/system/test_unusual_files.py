"""File names and array files that other systems produce."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphlab as gl
from graphlab.execution.inputs import read_arrays
from tests.support.builders import make_random_array, parse_model

MODEL = parse_model("(float[1, 8] x) => (float[1, 8] y) { y = Relu(x) }")
INPUT = make_random_array(1, 8)


def test_name_that_starts_with_a_tilde_is_a_plain_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("~input.npy", INPUT)
    gl.load(MODEL).save("~model.onnx")
    diff = gl.diff("~model.onnx", MODEL, "~input.npy", vary_inputs=False)
    diff.save_baseline("~baseline.json")
    diff.assert_ok("~baseline.json")
    gl.explore("~model.onnx").save("~graph.svg")
    assert Path("~graph.svg").is_file()


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems require Unicode names")
def test_name_that_is_not_utf8_can_be_displayed(tmp_path):
    path = tmp_path / os.fsdecode(b"\xff.onnx")
    onnx.save(MODEL, path)
    assert "<title>?.onnx</title>" in gl.explore(path).to_html()


def test_big_endian_arrays_are_read_in_the_native_order(tmp_path):
    np.save(tmp_path / "x.npy", INPUT.astype(">f4"))
    np.savez(tmp_path / "x.npz", x=INPUT.astype(">f4"))
    for array in (read_arrays(tmp_path / "x.npy"), read_arrays(tmp_path / "x.npz")["x"]):
        np.testing.assert_array_equal(array, INPUT, strict=True)


def test_bytes_that_are_not_utf8_are_rejected():
    model = parse_model("(string[1] x) => (string[1] y) { y = Identity(x) }")
    with pytest.raises(gl.GraphlabError, match="not UTF-8"):
        gl.run(model, np.array(["café".encode("latin-1")]))
