"""Read the samples and the labels that `--samples` and `--labels` name."""

import csv
import io
import json
import pkgutil
import re
import runpy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from graphlab.errors import GraphlabError, format_name_suggestion, format_names
from graphlab.execution.inputs import read_arrays
from graphlab.execution.raw_inputs import is_input_file

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
_LABEL_SUFFIXES = (*_TABLE_SUFFIXES, ".json", ".txt", ".npy")
_LABEL_FILE_STEMS = ("labels", "metadata")
_TEXT_COLUMNS = ("text", "sentence")
_FILE_COLUMNS = ("file_name", "filename", "file", "path", "image")
_LABEL_COLUMNS = ("label", "labels", "class", "target")

type _Row = dict[str, Any]
type _Labels = list[Any] | dict[str, Any]
"""In the order of the samples, or by file name."""


def read_samples(
    path: Path, labels_path: Path | None, model_path: Path | None = None
) -> tuple[list[Any], list[Any] | None]:
    """Return the samples at `path`, and their labels if there are any.

    The config.json in or beside `model_path` gives the index of each class name.
    """
    labels: list[Any] | None = None
    if path.is_dir():
        labels_path = labels_path or _find_labels_file(path)
        samples: list[Any] = _list_input_files(path, labels_path)
        labels = _get_directory_labels(samples, path)
    elif path.suffix.lower() in _TABLE_SUFFIXES:
        samples, labels = _read_sample_table(path)
    elif path.suffix.lower() == ".txt":
        samples = _read_lines(path)
    else:
        raise GraphlabError(
            f"--samples {path} is neither a directory nor a .csv, .tsv, .jsonl or .txt file."
        )
    if not samples:
        raise GraphlabError(
            f"{path} has no samples: no text, and no .npy, .npz, .txt, image or WAV file."
        )
    if labels_path is not None:
        labels = _order_labels(_read_labels(labels_path), samples, path, labels_path)
    return samples, None if labels is None else _convert_labels(labels, model_path)


def load_metric(reference: str) -> Any:
    """Return the user's function that "metrics.py:function" or "module:function" names."""
    source, _, function_name = reference.rpartition(":")
    try:
        if source.endswith(".py"):
            return runpy.run_path(source)[function_name]
        return pkgutil.resolve_name(reference)
    except Exception as error:  # the user's code can raise anything
        raise GraphlabError(
            f"Cannot load the metric {reference}: {error!r}. "
            "Give it as metrics.py:function or package.module:function."
        ) from error


def _find_labels_file(directory: Path) -> Path | None:
    paths = [
        directory / (stem + suffix) for stem in _LABEL_FILE_STEMS for suffix in _LABEL_SUFFIXES
    ]
    return next(filter(Path.is_file, paths), None)


def _list_input_files(directory: Path, labels_path: Path | None) -> list[Path]:
    """In natural order, so that "10.npy" follows "9.npy". Hidden files are no samples."""
    paths = []
    for path in [*directory.glob("*"), *directory.glob("*/*")]:
        is_hidden = any(part.startswith(".") for part in path.relative_to(directory).parts)
        is_labels_file = labels_path is not None and path.resolve() == labels_path.resolve()
        if path.is_file() and not is_hidden and not is_labels_file and is_input_file(str(path)):
            paths.append(path)
    return sorted(paths, key=lambda path: _split_numbers(path.as_posix()))


def _split_numbers(text: str) -> list[str | int]:
    parts = re.split(r"(\d+)", text)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _get_directory_labels(paths: list[Path], directory: Path) -> list[str] | None:
    """With a subdirectory for each class, its name is the label."""
    parents = {path.parent for path in paths}
    if directory in parents or len(parents) < 2:
        return None
    return [path.parent.name for path in paths]


def _read_sample_table(path: Path) -> tuple[list[Any], list[Any] | None]:
    rows = _read_table(path)
    samples: list[Any] | None = _select_column(rows, _TEXT_COLUMNS, path)
    if samples is None and (file_names := _select_column(rows, _FILE_COLUMNS, path)):
        samples = [path.parent / str(name) for name in file_names]
    if samples is None:
        names = format_names((*_TEXT_COLUMNS, *_FILE_COLUMNS))
        raise GraphlabError(f"{path} needs a header row, and one of the columns {names}.")
    return samples, _select_column(rows, _LABEL_COLUMNS, path)


def _read_labels(path: Path) -> _Labels:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return list(np.atleast_1d(read_arrays(path)))
    if suffix == ".txt":
        return _read_label_lines(path)
    if suffix == ".json":
        labels = _parse_json(_read_text(path), path)
        if isinstance(labels, list | dict):
            return labels
    elif suffix in _TABLE_SUFFIXES:
        rows = _read_table(path)
        labels = _select_column(rows, _LABEL_COLUMNS, path)
        file_names = _select_column(rows, _FILE_COLUMNS, path)
        if labels is not None and file_names is not None:
            return dict(zip(map(str, file_names), labels, strict=True))
        if labels is not None:
            return labels
    raise GraphlabError(
        f"{path} holds no labels. Use a table whose header row names the columns file and label, "
        "JSON with a list or with a label for each file name, a .npy file, or a .txt file with a "
        "label on each line."
    )


def _read_label_lines(path: Path) -> _Labels:
    """Each line is a label, or a file name and its label, as in ImageNet's lists."""
    lines = _read_lines(path)
    rows = [line.rsplit(maxsplit=1) for line in lines]
    if all(len(row) == 2 and Path(row[0]).suffix for row in rows):
        return {row[0]: row[1] for row in rows}
    return lines


def _order_labels(labels: _Labels, samples: list[Any], path: Path, labels_path: Path) -> list[Any]:
    if isinstance(labels, list):
        if len(labels) != len(samples):
            raise GraphlabError(
                f"{labels_path} has {len(labels):,} labels, and {path} has {len(samples):,} "
                "samples. Give one label for each sample."
            )
        return labels
    directory = path if path.is_dir() else path.parent
    ordered_labels = []
    for sample in samples:
        keys = [str(sample)]
        if isinstance(sample, Path) and sample.is_relative_to(directory):
            keys = [sample.relative_to(directory).as_posix(), sample.name, sample.stem]
        key = next(filter(labels.__contains__, keys), None)
        if key is None:
            raise GraphlabError(f"{labels_path} has no label for {keys[0]!r}. Label every sample.")
        ordered_labels.append(labels[key])
    return ordered_labels


def _convert_labels(labels: list[Any], model_path: Path | None) -> list[Any]:
    """Convert text to numbers, and the names of classes to indices if the model lists them."""
    if not all(isinstance(label, str) for label in labels):
        return labels
    for number_type in (int, float):
        try:
            return [number_type(label) for label in labels]
        except ValueError:
            continue
    index_by_name = _read_class_indices(model_path)
    if not index_by_name:
        return labels
    for label in labels:
        if label.casefold() not in index_by_name:
            suggestion = format_name_suggestion(label.casefold(), index_by_name)
            raise GraphlabError(f"The model's config.json has no class {label!r}. {suggestion}")
    return [index_by_name[label.casefold()] for label in labels]


def _read_class_indices(model_path: Path | None) -> dict[str, int]:
    if model_path is None:
        return {}
    path = (model_path if model_path.is_dir() else model_path.parent) / "config.json"
    if not path.is_file():
        return {}
    try:
        names_by_index = _parse_json(_read_text(path), path)["id2label"]
        return {name.casefold(): int(index) for index, name in names_by_index.items()}
    except KeyError, TypeError, ValueError, AttributeError:
        return {}


def _select_column(rows: list[_Row], names: Iterable[str], path: Path) -> list[Any] | None:
    """Return the first column that has one of `names`, in any case."""
    keys_by_name = {str(key).strip().lower(): key for key in (rows[0] if rows else ())}
    key = next((keys_by_name[name] for name in names if name in keys_by_name), None)
    if key is None:
        return None
    for number, row in enumerate(rows, start=1):
        if row.get(key) in (None, ""):
            raise GraphlabError(f"Row {number} of {path} has no {key!r}. Fill in every row.")
    return [row[key] for row in rows]


def _read_table(path: Path) -> list[_Row]:
    suffix = path.suffix.lower()
    if suffix == ".jsonl":
        rows = [_parse_json(line, path) for line in _read_lines(path)]
        if not all(isinstance(row, dict) for row in rows):
            raise GraphlabError(f"Each line of {path} must be a JSON object.")
        return rows
    file = io.StringIO(_read_text(path))
    reader = csv.DictReader(file)
    if suffix == ".tsv":  # a sentence may start with a quotation mark
        reader = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
    try:
        return list(reader)
    except csv.Error as error:
        raise GraphlabError(f"{path} is not a valid table: {error}.") from None


def _parse_json(text: str, path: Path) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise GraphlabError(f"{path} is not valid JSON: {error}.") from None


def _read_lines(path: Path) -> list[str]:
    return [line.strip() for line in _read_text(path).split("\n") if line.strip()]


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise GraphlabError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise GraphlabError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
