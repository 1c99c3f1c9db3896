"""Paths as users give them, and file names as text."""

import os
from pathlib import Path


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Expand a home directory. `Path.expanduser` would raise for a file named "~model.onnx"."""
    return Path(os.path.expanduser(path))


def replace_undecodable_bytes(file_name: str) -> str:
    """Return `file_name` as valid Unicode. Python keeps bytes that are not UTF-8 as surrogates."""
    return file_name.encode(errors="replace").decode()
