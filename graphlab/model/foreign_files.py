"""Name a file that is valid in a format which graphlab does not open, and say what to do."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class ForeignFormat(NamedTuple):
    description: str
    remedy: str
    signature: bytes | None = None
    """A regular expression for the start of the file."""
    suffixes: tuple[str, ...] = ()
    """For a format without a signature: how the name of its file or directory ends."""


_CHECKPOINT_REMEDY = (
    "Pass the directory that also holds its config.json, or build the module and call "
    "gl.load(module, inputs, weights=path)."
)
_SOURCE_REMEDY = "Pass the ONNX or PyTorch model that it was made from."
_TENSORFLOW_REMEDY = "Convert the model to ONNX with tf2onnx."

_FOREIGN_FORMATS = (
    ForeignFormat(
        "a safetensors file: weights with no graph", _CHECKPOINT_REMEDY, rb'....\x00{4}\{\s*["}]'
    ),
    ForeignFormat(
        "a GGUF file: weights for llama.cpp, with no graph",
        "Pass the model that it was converted from, as hf://org/name.",
        rb"GGUF",
    ),
    ForeignFormat(
        "a GGML file: weights for whisper.cpp or an old llama.cpp, with no graph",
        "Pass the model that it was converted from, as hf://org/name.",
        rb"lmgg|fmgg|tjgg",
    ),
    ForeignFormat(
        "in ONNX Runtime's ORT format", "Pass the .onnx file that it was made from.", rb"....ORTM"
    ),
    ForeignFormat(
        "an ExecuTorch program",
        "Save the exported program that it was lowered from with torch.export.save.",
        rb"....ET\d\d",
    ),
    ForeignFormat(
        "a TensorRT engine, compiled for one GPU",
        "Pass the ONNX model that it was built from, and the engine's outputs as a reference.",
        rb"[fp]trt",
        (".engine", ".plan", ".trt"),
    ),
    ForeignFormat(
        "a Keras model",
        'Export it with model.export(path, format="onnx").',
        suffixes=(".keras",),
    ),
    ForeignFormat(
        "an HDF5 file, such as a Keras model or its weights",
        'Load it in Keras, and export it with model.export(path, format="onnx").',
        rb"\x89HDF\r\n",
    ),
    ForeignFormat(
        "a Core ML model", _SOURCE_REMEDY, suffixes=(".mlmodel", ".mlpackage", ".mlmodelc")
    ),
    ForeignFormat("a TensorFlow SavedModel", _TENSORFLOW_REMEDY, suffixes=("saved_model.pb",)),
    ForeignFormat(
        "a part of a TensorFlow checkpoint, which holds weights",
        f"Restore the model. {_TENSORFLOW_REMEDY}",
        suffixes=(".index", ".ckpt.meta", ".data-00000-of-00001"),
    ),
    ForeignFormat("a Flax checkpoint: weights with no graph", _SOURCE_REMEDY, None, (".msgpack",)),
    ForeignFormat("an OpenVINO IR", _SOURCE_REMEDY, rb"(<\?xml[^>]*>)?\s*<net\s"),
    ForeignFormat("a Caffe model", "Convert it to ONNX.", None, (".caffemodel", ".prototxt")),
    ForeignFormat("an MNN model", _SOURCE_REMEDY, suffixes=(".mnn",)),
    ForeignFormat("an RKNN model", _SOURCE_REMEDY, rb"RKNN"),
    ForeignFormat("a NumPy array", "Pass it as inputs or as a reference.", rb"\x93NUMPY"),
    ForeignFormat(
        "an image or a recording", "Pass it as inputs.", rb"\xff\xd8\xff|\x89PNG|RIFF....WAVE"
    ),
)
SIGNED_FILE_SUFFIXES = (
    ".safetensors",
    ".gguf",
    ".ort",
    ".pte",
    ".h5",
    ".xml",
    ".rknn",
    ".pb",
)
"""The usual suffixes of the formats that have a signature."""
_GRAPH_DEF = ForeignFormat("a TensorFlow GraphDef", _TENSORFLOW_REMEDY)
_GRAPH_DEF_TAG = b"\n"
"""The protobuf tag of its first node. An ONNX model, which may also be a .pb, starts otherwise."""


def explain_foreign_file(path: Path, header: bytes) -> str | None:
    """An error message, if the signature or else the name of `path` is of a foreign format."""
    for foreign_format in _FOREIGN_FORMATS:
        if foreign_format.signature and re.match(foreign_format.signature, header, re.DOTALL):
            return _format_message(path, foreign_format)
    if path.suffix.lower() == ".pb" and header.startswith(_GRAPH_DEF_TAG):
        return _format_message(path, _GRAPH_DEF)
    return explain_foreign_name([path])


def explain_foreign_name(paths: Iterable[Path]) -> str | None:
    """An error message for the first of `paths` that is named as in a foreign format."""
    for path in paths:
        for foreign_format in _FOREIGN_FORMATS:
            if path.name.lower().endswith(foreign_format.suffixes):
                return _format_message(path, foreign_format)
    return None


def _format_message(path: Path, foreign_format: ForeignFormat) -> str:
    return (
        f"{path.name} is {foreign_format.description}. graphlab does not open it as a model. "
        f"{foreign_format.remedy}"
    )
