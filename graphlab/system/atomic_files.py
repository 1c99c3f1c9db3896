"""Writing files: a save replaces all of its files or none, and never a file that is not its own."""

import contextlib
import errno
import os
import secrets
import shutil
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from graphlab.errors import GraphlabError
from graphlab.system.interrupts import defer_interrupts
from graphlab.system.source_files import detach_source_file

CompanionFinder = Callable[[Path], Iterable[Path]]
"""Lists the files that were saved beside an existing file, and that no other model uses."""

_DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DISK_FULL_MESSAGES = (*map(os.strerror, _DISK_FULL_ERRORS), "File size limit exceeded")
_COMPARISON_CHUNK_BYTES = 2**20
# The staging directory keeps the new version of a private file private.
# On Windows, mode 0o700 would set an ACL that a file retains when it is moved out.
_STAGING_MODE = 0o700 if os.name == "posix" else 0o777
_NEW_FILES_NAME = "new"
_BACKUPS_NAME = "old"
_COMMIT_LOCK = threading.Lock()


class WriteError(GraphlabError):
    """A file cannot be written. The model is not at fault, so no caller reports it as such."""


@contextlib.contextmanager
def report_write_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Convert an OSError to a WriteError that names `path`, which the block writes."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or str(error)
        if _is_disk_full(error):
            raise _make_disk_full_error(path, cause) from None
        raise WriteError(
            f"Cannot write {path}: {cause}. "
            "Check that the directory exists, is writable and has free space."
        ) from None


def raise_if_disk_full(tool_output: str, path: str | os.PathLike[str]) -> None:
    """Raise WriteError if a compiler or a library reports a full disk in `tool_output`."""
    for cause in _DISK_FULL_MESSAGES:
        if cause in tool_output:
            raise _make_disk_full_error(path, cause) from None


def _make_disk_full_error(path: str | os.PathLike[str], cause: str) -> WriteError:
    return WriteError(
        f"Cannot write {path}: the disk is full, or a quota is used up ({cause}). "
        "Free some space, or use another disk. "
        "The TMPDIR variable sets the directory for temporary files."
    )


def _is_disk_full(error: OSError) -> bool:
    if error.errno is None:  # NumPy reports a short write as "8192 requested and 0 written"
        return "requested and" in str(error)
    return error.errno in _DISK_FULL_ERRORS


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` only once it is complete."""
    with write_file_set(path) as temporary_path, temporary_path.open("wb") as file:
        yield file


@contextlib.contextmanager
def write_file_set(path: Path, find_companions: CompanionFinder | None = None) -> Iterator[Path]:
    """Yield a temporary path for `path`. On exit, it and its siblings are moved as one set.

    `path` is the file that the user named. Any other existing file is replaced only if
    `find_companions` lists it, and a listed file is deleted if the new set has no such file.
    """
    staging_directory = path.parent / f".graphlab-{secrets.token_hex(8)}.tmp"
    temporary_directory = staging_directory / _NEW_FILES_NAME
    backup_directory = staging_directory / _BACKUPS_NAME
    with report_write_errors(path):
        if path.is_dir():
            raise GraphlabError(f"Cannot write {path}: it is a directory. Choose another name.")
        try:
            staging_directory.mkdir(_STAGING_MODE)
            temporary_directory.mkdir()
            yield temporary_directory / path.name
            temporary_paths = {
                path.with_name(new_path.name): new_path
                for new_path in sorted(temporary_directory.iterdir())
            }
            for new_path in temporary_paths.values():
                _flush_to_disk(new_path)
            with _COMMIT_LOCK:
                companions: set[Path] = set()
                if find_companions is not None and path.is_file():
                    companions.update(filter(os.path.lexists, find_companions(path)))
                _commit_files(path, temporary_paths, companions, backup_directory)
        finally:
            try:
                _remove_staging_directory(staging_directory)
            except KeyboardInterrupt:
                _remove_staging_directory(staging_directory)
                raise


def _remove_staging_directory(staging_directory: Path) -> None:
    shutil.rmtree(staging_directory / _NEW_FILES_NAME, ignore_errors=True)
    # rmdir spares backups that a failed rollback could not restore.
    for directory in (staging_directory / _BACKUPS_NAME, staging_directory):
        with contextlib.suppress(OSError):
            directory.rmdir()


def _flush_to_disk(path: Path) -> None:
    """Some file systems report a full disk only here."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _commit_files(
    path: Path, temporary_paths: dict[Path, Path], companions: set[Path], backup_directory: Path
) -> None:
    """`temporary_paths` has the new file for each destination, including `path`."""
    new_companions = _select_companions_to_write(path, temporary_paths, companions)
    replaced_files = [companion for companion in new_companions if companion in companions]
    stale_files = companions - temporary_paths.keys()
    for destination in (path, *replaced_files):
        if destination.is_file():
            shutil.copymode(destination, temporary_paths[destination])
    for old_file in (path, *replaced_files, *stale_files):
        detach_source_file(old_file)

    # `path` is moved out first and in last, so it is never beside the wrong companions.
    renames = []
    if replaced_files:
        backup_directory.mkdir()
        renames += [
            (old_file, backup_directory / old_file.name) for old_file in (path, *replaced_files)
        ]
    renames += [
        (temporary_paths[destination], destination) for destination in (*new_companions, path)
    ]
    with defer_interrupts():
        try:
            for source, destination in renames:
                os.replace(source, destination)
        finally:
            if temporary_paths[path].exists():
                _undo_renames(renames, path, backup_directory)
            else:
                shutil.rmtree(backup_directory, ignore_errors=True)
                _delete_stale_files(stale_files)


def _select_companions_to_write(
    path: Path, temporary_paths: dict[Path, Path], companions: set[Path]
) -> list[Path]:
    destinations = []
    for destination, new_path in temporary_paths.items():
        if destination == path:
            continue
        if destination in companions or not os.path.lexists(destination):
            destinations.append(destination)
        elif not _are_files_equal(new_path, destination):
            raise GraphlabError(
                f"Cannot save {path}: that would replace {destination.name}, which was not saved "
                f"with {path.name}, has changed since, or is used by another model. "
                f"Save under another name, or move {destination.name}."
            )
    return destinations


def _are_files_equal(new_path: Path, existing_path: Path) -> bool:
    if not existing_path.is_file() or existing_path.stat().st_size != new_path.stat().st_size:
        return False
    with new_path.open("rb") as new_file, existing_path.open("rb") as existing_file:
        while chunk := new_file.read(_COMPARISON_CHUNK_BYTES):
            if chunk != existing_file.read(len(chunk)):
                return False
    return True


def _undo_renames(renames: list[tuple[Path, Path]], path: Path, backup_directory: Path) -> None:
    """The file system shows which renames happened. A log could miss an interrupted one."""
    try:
        for source, destination in reversed(renames):
            if not os.path.lexists(source) and os.path.lexists(destination):
                os.replace(destination, source)
    except OSError as error:
        remedy = "Save again."
        if backup_directory.exists():
            remedy = f"Move the earlier files back from {backup_directory}."
        raise GraphlabError(
            f"Cannot write {path}, or undo the partial save: {error.strerror}. {remedy}"
        ) from None


def _delete_stale_files(stale_files: Iterable[Path]) -> None:
    for stale_file in stale_files:
        try:
            stale_file.unlink(missing_ok=True)
        except OSError as error:  # the save itself is complete
            warnings.warn(
                f"{stale_file} is no longer used, but cannot be deleted: {error.strerror}.",
                stacklevel=1,
            )
