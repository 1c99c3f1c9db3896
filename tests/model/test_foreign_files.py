"""A valid file of another format is named for what it is, and is not called damaged."""

import io
import zipfile

import pytest

import graphlab as gl
from tests.support.builders import expect_graphlab_error

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
SAFETENSORS = (64).to_bytes(8, "little") + b'{"w":{}}'.ljust(64)


def make_keras_archive():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("config.json", "{}")
        archive.writestr("model.weights.h5", "")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("file_name", "contents", "expected"),
    [
        ("m.safetensors", SAFETENSORS, "a safetensors file"),
        ("renamed.onnx", SAFETENSORS, "a safetensors file"),
        ("m.gguf", b"GGUF\x03\0\0\0", "a GGUF file"),
        ("m.ort", b"\x14\0\0\0ORTM", "in ONNX Runtime's ORT format"),
        ("m.pte", b"\x1c\0\0\0ET12", "an ExecuTorch program"),
        ("m.mlmodel", b"\x08\x04\x12\x00", "a Core ML model"),
        ("m.keras", make_keras_archive(), "a Keras model"),
        ("m.h5", b"\x89HDF\r\n\x1a\n", "an HDF5 file"),
        ("m.engine", b"ftrt\0\0\0\0", "a TensorRT engine"),
        ("m.plan", b"\x01\x02\x03\x04", "a TensorRT engine"),
        ("frozen.pb", b"\n\x10\n\x01x", "a TensorFlow GraphDef"),
        ("saved_model.pb", b"\x08\x01\x12\x00", "a TensorFlow SavedModel"),
        ("m.xml", b'<?xml version="1.0"?>\n<net name="m">', "an OpenVINO IR"),
        ("m.safetensors", LFS_POINTER, "a Git LFS pointer"),
    ],
    ids=range(14),
)
def test_foreign_file_is_named(tmp_path, file_name, contents, expected):
    (tmp_path / file_name).write_bytes(contents)
    for source in (tmp_path / file_name, tmp_path):
        with expect_graphlab_error(f"{file_name} is {expected}"):
            gl.load(source)


def test_core_ml_package_is_named(tmp_path):
    (tmp_path / "m.mlpackage" / "Data").mkdir(parents=True)
    with expect_graphlab_error("m.mlpackage is a Core ML model"):
        gl.load(tmp_path / "m.mlpackage")
