"""Reading model files: invalid content, external data, and files that change after loading."""

import os
import shutil
import types

import onnx
import pytest

import graphlab as gl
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


def save_with_external_data(directory, location="m.data"):
    directory.mkdir(parents=True, exist_ok=True)
    onnx.save(
        make_dense_model(), directory / "m.onnx", save_as_external_data=True, location="m.data"
    )
    proto = onnx.load(directory / "m.onnx", load_external_data=False)
    for tensor in proto.graph.initializer:
        tensor.external_data[0].value = location
    (directory / "m.onnx").write_bytes(proto.SerializeToString())
    return directory / "m.onnx"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (make_dense_model().SerializeToString()[:20000], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html><html>", "HTML"),
        (b"\x80\x04\x95pickled", "pickle"),
        (b"just some words", "not an ONNX model"),
        (b"\x08\x07", "no graph"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_non_model_file_is_reported_with_its_cause(content, cause, tmp_path):
    (tmp_path / "bad.onnx").write_bytes(content)
    with expect_graphlab_error(f"bad.onnx.*{cause}"):
        gl.load(tmp_path / "bad.onnx")


def test_missing_ambiguous_and_invalid_sources_are_rejected(path):
    with expect_graphlab_error("no file"):
        gl.load(path.with_name("other.onnx"))
    shutil.copy(path, path.with_name("other.onnx"))
    with expect_graphlab_error("several models"):
        gl.load(path.parent)
    with expect_graphlab_error("Cannot load a int"):
        gl.load(3)


def test_missing_or_truncated_external_data_is_reported(tmp_path):
    path = save_with_external_data(tmp_path)
    os.truncate(tmp_path / "m.data", 100)
    with expect_graphlab_error("m.data.*truncated"):
        gl.load(path)
    (tmp_path / "m.data").unlink()
    with expect_graphlab_error("m.data.*missing"):
        gl.load(path)
    viewable = gl.load(path, require_weights=False)
    assert viewable.outputs["y"].shape == ("n", 64)
    with expect_graphlab_error("missing"):
        gl.run(viewable)


@pytest.mark.parametrize("escape", ["parent", "absolute", "link"])
def test_external_data_outside_the_model_directory_is_rejected(escape, tmp_path):
    save_with_external_data(tmp_path)
    location = {"parent": "../m.data", "absolute": str(tmp_path / "m.data"), "link": "link"}[escape]
    path = save_with_external_data(tmp_path / "inner", location)
    (tmp_path / "inner/link").symlink_to(tmp_path / "m.data")
    with expect_graphlab_error("outside the model's directory"):
        gl.load(path)


def test_a_hugging_face_cache_opens(tmp_path):
    save_with_external_data(tmp_path / "blobs")
    snapshot = tmp_path / "snapshots/main/onnx"
    snapshot.mkdir(parents=True)
    for name, blob in (("m.onnx", "aaa"), ("m.data", "bbb")):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    assert_outputs_close(gl.run(snapshot / "m.onnx", X), EXPECTED)


@pytest.mark.parametrize("change", ["overwrite", "keep times", "truncate", "delete"])
def test_a_changed_source_is_reported_and_never_read(path, change):
    unread_model = gl.load(path)
    cached_model = gl.load(path)
    status = path.stat()
    gl.run(cached_model, X)
    path.write_bytes(b"" if change == "truncate" else make_dense_model(seed=1).SerializeToString())
    if change == "keep times":
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    if change == "delete":
        path.unlink()
    with expect_graphlab_error("Load the model again"):
        gl.run(unread_model, X)
    assert_outputs_close(gl.run(cached_model, X), EXPECTED)


def test_windows_timestamps_do_not_count_as_a_modification(path, monkeypatch):
    """On Windows, stat gives the creation time as st_ctime, and fstat the change time."""
    real_stat = os.stat

    def stat_with_creation_time(*args, **kwargs):
        status = real_stat(*args, **kwargs)
        fields = {name: getattr(status, name) for name in dir(status) if name.startswith("st_")}
        return types.SimpleNamespace(**fields | {"st_ctime": 0.0, "st_ctime_ns": 0})

    monkeypatch.setattr(os, "stat", stat_with_creation_time)
    assert_outputs_close(gl.run(path, X), EXPECTED)


def test_a_file_name_may_start_with_a_tilde(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    path.rename("~m.onnx")
    assert_outputs_close(gl.run("~m.onnx", X), EXPECTED)
