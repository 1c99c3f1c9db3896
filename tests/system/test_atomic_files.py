"""Atomic saves: a save replaces the old files whole, or not at all."""

import os

import onnx
import pytest

import graphlab as gl
from graphlab.formats.onnx import writer
from tests.support.builders import (
    assert_outputs_close,
    expect_graphlab_error,
    make_dense_model,
    make_random_array,
    run_onnxruntime,
)

X = make_random_array(2, 64)
EXPECTED = run_onnxruntime(make_dense_model(), {"x": X})


@pytest.fixture
def path(tmp_path):
    onnx.save(make_dense_model(), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_saving_over_the_source_keeps_open_models_working(path):
    open_model = gl.load(path)
    path.chmod(0o600)
    gl.load(path).save(path)
    assert_outputs_close(gl.run(path, X), EXPECTED)
    gl.load(make_dense_model(seed=1)).save(path)
    assert_outputs_close(gl.run(open_model, X), EXPECTED)
    assert (path.stat().st_mode & 0o777, os.listdir(path.parent)) == (0o600, ["m.onnx"])


def test_large_models_save_with_a_data_file_even_over_themselves(path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_EMBEDDED_BYTES", 1000)
    for _ in range(3):
        model = gl.load(path)
        model.save(path)
        assert len(os.listdir(path.parent)) == 2
        assert_outputs_close(run_onnxruntime(path, {"x": X}), EXPECTED)
        assert_outputs_close(gl.run(model, X), EXPECTED)


def test_a_failed_save_leaves_the_old_file(path, tmp_path):
    other_path = tmp_path / "other/m.onnx"
    other_path.parent.mkdir()
    onnx.save(make_dense_model(), other_path, save_as_external_data=True, location="m.data")
    unreadable_model = gl.load(other_path)
    (tmp_path / "other/m.data").unlink()
    original_bytes = path.read_bytes()
    with expect_graphlab_error("m.data"):
        unreadable_model.save(path)
    assert (path.read_bytes(), sorted(os.listdir(tmp_path))) == (
        original_bytes,
        ["m.onnx", "other"],
    )
    with expect_graphlab_error("Cannot write"):
        gl.load(path).save(tmp_path / "absent/m.onnx")
    with expect_graphlab_error("suffix .onnx"):
        gl.load(path).save(tmp_path / "m.txt")
