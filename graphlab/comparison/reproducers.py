"""Save a model with its inputs and expected outputs in one directory, for `Fault.save`."""

import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphlab.errors import GraphlabError
from graphlab.model import Model
from graphlab.model.format import FORMATS, LoadRequest
from graphlab.model.reading import read_model
from graphlab.system.array_files import write_arrays
from graphlab.system.atomic_files import report_write_errors, write_file_set

_INPUTS_NAME = "inputs.npz"
_EXPECTED_NAME = "expected.npz"
_ACTUAL_NAME = "actual.npz"
_REPORT_NAME = "report.txt"
_MANIFEST_PREFIX = b"graphlab reproducer "
"""Starts the ZIP comment of expected.npz. The checksums of the other files follow, as JSON."""
_CHUNK_BYTES = 2**20
"""A checksum is computed in chunks, since a weight file may not fit in memory twice."""


def save_reproducer(
    model: Model,
    directory: Path,
    inputs: Mapping[str, Any],
    expected: Mapping[str, Any],
    source_model: Model,
    actual: Mapping[str, Any] | None = None,
    report: str = "",
) -> Path:
    """Write `model`, inputs.npz and expected.npz atomically, and return the model's path.

    The user names only `directory`, so no file in it is replaced but those of an earlier
    reproducer. `source_model` is the model that `model` was extracted from. A runtime's
    wrong outputs `actual` and a `report` on them are written too, if they are provided.
    """
    model_name = f"model{model.format.suffix}"
    expected_path = directory / _EXPECTED_NAME
    with report_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        earlier_files = _find_earlier_files(expected_path, source_model)
    with write_file_set(expected_path, lambda _: earlier_files - {expected_path}) as staged_path:
        staging_directory = staged_path.parent
        try:
            model.save(staging_directory / model_name)
        except GraphlabError as error:  # the message must name the user's directory
            message = str(error).replace(str(staging_directory), str(directory))
            raise type(error)(message) from None
        write_arrays(staging_directory / _INPUTS_NAME, inputs)
        if actual:
            write_arrays(staging_directory / _ACTUAL_NAME, actual)
        if report:
            (staging_directory / _REPORT_NAME).write_text(report, encoding="utf-8")
        staged_files = sorted(staging_directory.iterdir())
        checksums = {path.name: _compute_checksum(path) for path in staged_files}
        write_arrays(staged_path, expected, _MANIFEST_PREFIX + json.dumps(checksums).encode())
        for name in (*checksums, _EXPECTED_NAME):
            _check_replaceable(directory / name, earlier_files)
    return directory / model_name


def _check_replaceable(path: Path, earlier_files: set[Path]) -> None:
    if os.path.lexists(path) and path not in earlier_files:
        raise GraphlabError(
            f"Cannot save the fault in {path.parent}: that would replace {path.name}, which was "
            "not saved with a fault, or has changed since. Choose an empty directory."
        )


def _compute_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _find_earlier_files(expected_path: Path, source_model: Model) -> set[Path]:
    """Return the unchanged files of the reproducer that `expected_path` is a part of."""
    if not expected_path.is_file():
        return set()
    try:
        with zipfile.ZipFile(expected_path) as archive:
            comment = archive.comment
        if not comment.startswith(_MANIFEST_PREFIX):
            return _find_legacy_files(expected_path, source_model)
        checksums = dict(json.loads(comment.removeprefix(_MANIFEST_PREFIX)))
    except zipfile.BadZipFile, ValueError, TypeError, GraphlabError:
        return set()  # a corrupt archive, manifest or model is not from a reproducer
    earlier_files = {expected_path}
    for path in expected_path.parent.iterdir():
        if path.name not in checksums or not path.is_file():
            continue
        if _compute_checksum(path) == checksums[path.name]:
            earlier_files.add(path)
    return earlier_files


def _find_legacy_files(expected_path: Path, source_model: Model) -> set[Path]:
    """Return the files of a reproducer from a release that wrote no manifest."""
    inputs_path = expected_path.with_name(_INPUTS_NAME)
    if not inputs_path.is_file():
        return set()
    for model_format in FORMATS.load_all():
        model_paths = list(map(expected_path.with_name, model_format.legacy_reproducer_files))
        if not model_paths or not all(path.is_file() for path in model_paths):
            continue
        model = read_model(model_paths[0], LoadRequest())
        if _is_legacy_reproducer(model, source_model, inputs_path, expected_path):
            return {expected_path, inputs_path, *model_paths}
    return set()


def _is_legacy_reproducer(
    model: Model, source_model: Model, inputs_path: Path, expected_path: Path
) -> bool:
    """Such a model has no producer name, and exactly the tensors that the two archives name."""
    if model.ir.producer_name or model.nodes.keys() == source_model.nodes.keys():
        return False
    has_all_inputs = _list_array_names(inputs_path) >= model.inputs.keys()
    if not has_all_inputs or len(model.outputs) != 1:
        return False
    return _list_array_names(expected_path) == model.outputs.keys()


def _list_array_names(path: Path) -> set[str]:
    with zipfile.ZipFile(path) as archive:
        return {name.removesuffix(".npy") for name in archive.namelist()}
