"""Find the format of a path or an in-memory object, and call that format's reader."""

import contextlib
import dataclasses
import os
import zipfile
from pathlib import Path

from graphlab.errors import GraphlabError, format_names
from graphlab.model.foreign_files import (
    SIGNED_FILE_SUFFIXES,
    explain_foreign_file,
    explain_foreign_name,
)
from graphlab.model.format import FORMATS, HEADER_BYTES, FileMatch, Format, LoadRequest
from graphlab.model.model import Model
from graphlab.system.paths import expand_path, replace_undecodable_bytes

UTF8_BOM = b"\xef\xbb\xbf"
_DIRECTORY_PATTERNS = ("*", "*/*")
"""A directory is searched first by itself, and then one level down."""

_LFS_POINTER_PREFIX = b"version https://git-lfs"
_MAX_INSPECTED_FILES = 64
"""In a directory without a model, this many files are read to say what it holds instead."""

_EXPLANATION_BY_PREFIXES = {
    (b"<!doctype", b"<html", b"<head", b"<?xml", b"<!--", b"<body"): (
        "is a saved HTML page, not a model. "
        "Download the file itself, from the page's raw or download link."
    ),
    (b"\xff\xfe", b"\xfe\xff"): (
        "is text in UTF-16, which its own framework cannot read either. Save it as UTF-8."
    ),
    (b"\x1f\x8b",): "is compressed with gzip. Unpack it first.",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): (
        "is a Python pickle, such as an old PyTorch checkpoint, and loading it could run code. "
        "Build the module yourself and pass that to gl.load."
    ),
}
"""Files that users mistake for a model, by the lower-case prefix of their text."""


def read_model(source: object, request: LoadRequest) -> Model:
    """Open a path, a directory or an in-memory object. A `Model` is returned as it is."""
    if not isinstance(source, str | os.PathLike):
        request.reject_signature(f"A {type(source).__name__}")
    if isinstance(source, Model):
        request.reject_weights(f"The loaded model {source.name}")
        request.reject_dynamic_shapes(f"The loaded model {source.name}")
        return source
    if isinstance(source, str | os.PathLike):
        return _read_path(expand_path(source), request)
    accepted_sources = ["a path"]
    for model_format in FORMATS.load_all():
        if model_format.match_object(source):
            return model_format.read_object(source, request)
        if model_format.input_description:
            accepted_sources.append(model_format.input_description)
    raise GraphlabError(
        f"Cannot load a {type(source).__name__}. Pass {', '.join(accepted_sources)}."
    )


def find_module_format(source: object) -> Format | None:
    """The format that can trace `source`, if it is a live module and so has no graph yet."""
    if source is None or isinstance(source, Model | str | os.PathLike):
        return None
    for model_format in FORMATS.load_all():
        if model_format.match_object(source):
            return model_format if model_format.is_module(source) else None
    return None


def strip_text_header(header: bytes) -> bytes:
    """`header` without the byte order mark and the white space that an editor may have added."""
    return header.removeprefix(UTF8_BOM).lstrip()


def _read_path(path: Path, request: LoadRequest) -> Model:
    try:
        path = _resolve_graph_file(path)
        with path.open("rb") as file:
            header = file.read(HEADER_BYTES)
    except OSError as error:
        raise GraphlabError(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from None
    model_format = _detect_format(path, header)
    request.reject_dynamic_shapes(path.name)
    if not model_format.has_signatures:
        request.reject_signature(path.name)
    model = model_format.read_file(path, request)
    weights_path = request.weights_path
    if weights_path and not model.graph.initializers and not _is_empty_weight_file(weights_path):
        raise GraphlabError(
            f"{path.name} has no weights, so {weights_path.name} is not its own. "
            "Leave weights= out."
        )
    name = replace_undecodable_bytes(model.name)
    return model if name == model.name else dataclasses.replace(model, name=name)


def _resolve_graph_file(path: Path) -> Path:
    """The file that holds the graph, for a directory or for any file of a model."""
    if path.is_dir():
        path = _find_model_in_directory(path)
    if _is_model_file(path):
        return path
    for model_format in FORMATS.load_all():
        if graph_path := model_format.find_graph_file(path):
            return graph_path
    if not path.is_file():
        raise GraphlabError(
            f"There is no file {str(path)!r}. "
            f"Check the path; the working directory is {Path.cwd()}."
        )
    return path


def _detect_format(path: Path, header: bytes) -> Format:
    if not header:
        raise GraphlabError(f"{path.name} is empty. Download or export it again.")
    format_by_match: dict[FileMatch, Format] = {}
    for model_format in FORMATS.load_all():
        match = model_format.match_file(path, header)
        if match is FileMatch.SIGNATURE:
            return model_format
        format_by_match.setdefault(match, model_format)
    best_match = max(format_by_match)
    if best_match < FileMatch.CONTAINER:
        _reject_placeholder(path, header)
    # Keras uses the ZIP container too. A plugin's format may claim a foreign file by its suffix.
    if best_match is not FileMatch.SUFFIX and (message := explain_foreign_file(path, header)):
        raise GraphlabError(message)
    if best_match < FileMatch.CONTAINER:
        _reject_non_model_file(path, header)
    return format_by_match[best_match]


def reject_placeholder_file(path: Path) -> None:
    """Raise GraphlabError if `path` is a Git LFS pointer in place of the file itself."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        _reject_placeholder(path, file.read(HEADER_BYTES))


def _reject_placeholder(path: Path, header: bytes) -> None:
    if strip_text_header(header).startswith(_LFS_POINTER_PREFIX):
        raise GraphlabError(
            f"{path.name} is a Git LFS pointer, not the model itself. "
            "Fetch the model with `git lfs pull`."
        )


def _reject_non_model_file(path: Path, header: bytes) -> None:
    text = strip_text_header(header).lower()
    for prefixes, explanation in _EXPLANATION_BY_PREFIXES.items():
        if text.startswith(prefixes):
            raise GraphlabError(f"{path.name} {explanation}")


def _find_model_in_directory(directory: Path) -> Path:
    for pattern in _DIRECTORY_PATTERNS:
        model_paths = sorted(filter(_is_model_file, directory.glob(pattern)))
        if len(model_paths) == 1:
            return model_paths[0]
        if model_paths:
            names = format_names(str(path.relative_to(directory)) for path in model_paths)
            raise GraphlabError(
                f"The directory {directory} holds several models: {names}. Pass the path of one."
            )
    _reject_foreign_directory(directory)
    suffixes = filter(None, (model_format.input_suffix for model_format in FORMATS.load_all()))
    *first_suffixes, last_suffix = sorted(suffixes)
    raise GraphlabError(
        f"The directory {directory} holds no {', '.join(first_suffixes)} or {last_suffix} file. "
        "Pass a model."
    )


def _reject_foreign_directory(directory: Path) -> None:
    if message := explain_foreign_name([directory]):
        raise GraphlabError(message)
    paths = sorted(filter(Path.is_file, directory.iterdir()))
    for path in paths[:_MAX_INSPECTED_FILES]:
        if path.suffix.lower() in SIGNED_FILE_SUFFIXES or explain_foreign_name([path]):
            with path.open("rb") as file:
                header = file.read(HEADER_BYTES)
            _reject_placeholder(path, header)
            if message := explain_foreign_file(path, header):
                raise GraphlabError(message)


def _is_model_file(path: Path) -> bool:
    if not path.is_file():
        return False
    return any(model_format.is_model_file(path) for model_format in FORMATS.load_all())


def _is_empty_weight_file(path: Path) -> bool:
    """Converters write a file of no bytes, or an empty ZIP archive, for a model without weights."""
    try:
        with zipfile.ZipFile(path) as archive:
            return not archive.namelist()
    except zipfile.BadZipFile, OSError:
        return path.stat().st_size == 0
