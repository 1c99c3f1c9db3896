"""Which files on disk hold the external data of which ONNX models."""

import re
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message

from graphlab.formats.onnx import wire_format


def choose_data_path(path: Path) -> Path:
    """An unused path for the data of the model at `path`.

    The previous model file and its data thus stay valid until the model file is replaced.
    """
    data_path = path.with_name(f"{path.name}.data")
    index = 0
    while data_path.exists(follow_symlinks=False):
        index += 1
        data_path = path.with_name(f"{path.name}.{index}.data")
    return data_path


def find_own_data_files(path: Path) -> list[Path]:
    """The data files that are named after the model at `path`, and that it alone uses."""
    pattern = re.compile(re.escape(path.name) + r"(\.\d+)?\.data")
    data_paths = []
    for sibling in _list_directory(path.parent):
        if not pattern.fullmatch(sibling.name) or not _uses_data_file(path, sibling):
            continue
        if not is_external_data(sibling, excluded_model=path):
            data_paths.append(sibling)
    return data_paths


def is_external_data(data_path: Path, excluded_model: Path | None = None) -> bool:
    """Whether an .onnx file in its directory, other than `excluded_model`, uses `data_path`."""
    for sibling in _list_directory(data_path.parent):
        if sibling.suffix.lower() != ".onnx" or sibling == excluded_model:
            continue
        # A link such as latest.onnx follows the model when that is replaced.
        if excluded_model is not None and _is_link_to(sibling, excluded_model):
            continue
        if _uses_data_file(sibling, data_path):
            return True
    return False


def _is_link_to(link: Path, path: Path) -> bool:
    return link.is_symlink() and link.resolve() == path.parent.resolve() / path.name


def _list_directory(directory: Path) -> list[Path]:
    try:
        return list(directory.iterdir())
    except PermissionError:  # a directory can be writable and not readable
        return []


def list_data_locations(model_path: Path) -> list[str]:
    """The external data files that a model names. Empty if the model cannot be parsed."""
    try:
        with model_path.open("rb") as file:
            serialized = wire_format.read_without_weights(file, model_path.stat().st_size)
        proto = onnx.ModelProto.FromString(serialized)
    except wire_format.WireFormatError, DecodeError:
        return []
    return list(dict.fromkeys(_iterate_locations(proto)))


def _uses_data_file(model_path: Path, data_path: Path) -> bool:
    if not model_path.is_file():
        return False
    try:
        with model_path.open("rb") as file:
            serialized = wire_format.read_without_weights(file, model_path.stat().st_size)
        if data_path.name.encode(errors="replace") not in serialized:
            return False
        proto = onnx.ModelProto.FromString(serialized)
    except OSError, wire_format.WireFormatError, DecodeError:
        return False
    return any(Path(location) == Path(data_path.name) for location in _iterate_locations(proto))


def _iterate_locations(proto: onnx.ModelProto) -> Iterator[str]:
    """The external data location of each tensor, at any depth."""
    pending_messages: list[Message] = [proto]
    while pending_messages:
        message = pending_messages.pop()
        if isinstance(message, onnx.TensorProto):
            for entry in message.external_data:
                if entry.key == "location":
                    yield str(entry.value)
            continue
        for field, value in message.ListFields():
            if field.message_type is not None:
                pending_messages += [value] if isinstance(value, Message) else value
