"""Reading weights lazily from a file that may change."""

import contextlib
import os
import struct
import time
import tokenize
import weakref
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from graphlab.errors import GraphlabError

CORRUPT_NUMPY_FILE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,  # an array header that is not a Python literal
    EOFError,
    MemoryError,
    RuntimeError,  # an encrypted entry, or an unknown compression method
    ValueError,
)
"""What `np.load` and its lazy entries raise for a corrupt .npy or .npz file."""

_CLOCK_TICK_SECONDS = 0.02
"""File times advance with the scheduler's clock: 4 ms on Linux, and 16 ms on Windows."""
_ZIP_LENGTHS_OFFSET = 26
_ZIP_LOCAL_HEADER_BYTES = 30
"""A ZIP entry's local header ends with the lengths of its name and its extra field."""


class SourceFile:
    """A file as it was when a model was opened.

    It is never memory-mapped: an export to the same path would then crash this process.
    """

    def __init__(self, path: Path) -> None:
        self.name = path.name
        self.path = path.resolve()
        # fstat, as in `read_bytes`: on Windows, stat reports another st_ctime for the same file.
        with self.path.open("rb") as file:
            self._status = os.fstat(file.fileno())
        self.size = self._status.st_size
        self.extents: weakref.WeakSet[Extent] = weakref.WeakSet()
        _SOURCES.add(self)
        _wait_for_clock_tick(self._status)

    def read_bytes(self, offset: int, length: int) -> NDArray[np.uint8]:
        remedy = "so its weights can no longer be read. Load the model again."
        try:
            with self.path.open("rb") as file:
                # np.fromfile would turn a KeyboardInterrupt into a TypeError.
                data = np.empty(max(min(length, self.size - offset), 0), np.uint8)
                file.seek(offset)
                read_count = file.readinto(data.data)
                is_unchanged = _has_same_contents(self._status, os.fstat(file.fileno()))
        except OSError as error:
            raise GraphlabError(
                f"{self.name} was moved or deleted ({error.strerror}), {remedy}"
            ) from None
        if not is_unchanged or read_count != len(data):
            raise GraphlabError(f"{self.name} has changed on disk since it was opened, {remedy}")
        data.flags.writeable = False
        return data


class Extent:
    """A range of bytes in a source file, read on first use."""

    def __init__(self, source: SourceFile, offset: int, length: int) -> None:
        self.source = source
        self.offset = offset
        self.length = length
        self._data: NDArray[np.uint8] | None = None
        source.extents.add(self)

    def load_bytes(self) -> NDArray[np.uint8]:
        return self.source.read_bytes(self.offset, self.length)

    def read_prefix(self, count: int) -> bytes:
        if self._data is not None:
            return self._data[:count].tobytes()
        return self.source.read_bytes(self.offset, min(count, self.length)).tobytes()

    def read_bytes(self, keep: bool = True) -> NDArray[np.uint8]:
        data = self.load_bytes() if self._data is None else self._data
        if keep:
            self._data = data
        return data


_SOURCES: weakref.WeakSet[SourceFile] = weakref.WeakSet()


def find_sibling_file(path: Path, *suffixes: str) -> Path | None:
    """The file of the same name that has one of these suffixes, in lower or upper case."""
    for suffix in suffixes:
        for candidate in (path.with_suffix(suffix), path.with_suffix(suffix.upper())):
            if candidate.is_file():
                return candidate
    return None


def get_zip_data_offset(archive: IO[bytes], entry: zipfile.ZipInfo) -> int:
    """The offset at which the data of `entry` starts in `archive`."""
    archive.seek(entry.header_offset + _ZIP_LENGTHS_OFFSET)
    # The padding puts the data of a truncated header past the end of the file.
    name_length, extra_length = struct.unpack("<HH", archive.read(4).ljust(4, b"\xff"))
    return entry.header_offset + _ZIP_LOCAL_HEADER_BYTES + name_length + extra_length


def detach_source_file(path: Path) -> None:
    """Load what open models still need from `path`, which is about to be replaced or deleted."""
    if path.is_symlink():  # the file that it points to stays
        return
    for source in list(_SOURCES):
        # A model that lost its file earlier reports that when it is used.
        with contextlib.suppress(GraphlabError, OSError):
            if source.path.samefile(path):
                for extent in list(source.extents):
                    extent.read_bytes()


def _wait_for_clock_tick(status: os.stat_result) -> None:
    """Once the tick of the last write is over, any later write changes the file's times."""
    # On Windows, st_ctime can be the creation time.
    last_write_time = max(status.st_ctime, status.st_mtime)
    remaining_time = last_write_time + _CLOCK_TICK_SECONDS - time.time()
    if remaining_time > 0:
        time.sleep(min(remaining_time, _CLOCK_TICK_SECONDS))


def _has_same_contents(before: os.stat_result, now: os.stat_result) -> bool:
    """`cp -p` keeps the modification time but not the change time, which chmod also updates."""

    def are_fields_equal(*fields: str) -> bool:
        return all(getattr(before, field) == getattr(now, field) for field in fields)

    if not are_fields_equal("st_ino", "st_size", "st_mtime_ns"):
        return False
    return are_fields_equal("st_ctime_ns") or not are_fields_equal(
        "st_mode", "st_nlink", "st_uid", "st_gid"
    )
