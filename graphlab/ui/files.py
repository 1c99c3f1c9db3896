"""The files that the Explorer's dialog offers: those on the kernel's machine, and uploaded ones."""

import functools
import os
import tempfile
from pathlib import Path
from typing import Any

from graphlab.errors import GraphlabError
from graphlab.system.paths import expand_path


def list_directory(path: str) -> dict[str, Any]:
    """The `DirectoryListing` of widgets/src/dialogs/file-chooser.ts, without hidden files."""
    directory = expand_path(path).resolve()
    try:
        children = [child for child in directory.iterdir() if not child.name.startswith(".")]
    except OSError as error:
        raise GraphlabError(
            f"Cannot list {path!r}: {error.strerror}. Choose another directory."
        ) from None
    entries = [_describe_entry(child, child.name) for child in children if os.path.exists(child)]
    entries.sort(key=lambda entry: (not entry["is_directory"], entry["name"].casefold()))
    if directory.parent != directory:
        entries.insert(0, _describe_entry(directory.parent, ".."))
    return {"path": _shorten_path(directory), "entries": entries}


def _describe_entry(path: Path, name: str) -> dict[str, Any]:
    return {
        "name": _to_valid_text(name),
        "path": _shorten_path(path),
        "is_directory": path.is_dir(),
        "size": path.stat().st_size,
    }


def _shorten_path(path: Path) -> str:
    """Relative inside the working directory, so that the generated Python is portable."""
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return _to_valid_text(str(path))


def _to_valid_text(name: str) -> str:
    """JSON cannot hold a file name that is not UTF-8."""
    return name.encode(errors="replace").decode()


@functools.cache
def _get_upload_root() -> tempfile.TemporaryDirectory[str]:
    """Weights are read lazily, so the uploads last as long as the process."""
    return tempfile.TemporaryDirectory(prefix="graphlab-uploads-")


def append_upload_chunk(batch_name: str, file_name: str, chunk: memoryview) -> str:
    """Append `chunk` to an uploaded file, and return its path.

    The files of one batch share a directory, so that a model finds its weights beside it.
    """
    for name in (batch_name, file_name):
        if Path(name).name != name or name in ("", ".."):
            raise GraphlabError(f"Cannot upload {name!r}: it is not a file name. Rename the file.")
    path = Path(_get_upload_root().name, batch_name, file_name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(chunk)
    except OSError as error:
        raise GraphlabError(
            f"Cannot store the upload {file_name!r}: {error.strerror}. "
            "Put the file on the kernel's machine, and choose it there."
        ) from None
    return str(path)
