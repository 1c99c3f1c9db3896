"""The ZIP container of PyTorch's files, whose entries are all under one root directory."""

import zipfile
import zlib
from typing import IO

import numpy as np
from numpy.typing import NDArray

from graphlab.errors import GraphlabError
from graphlab.system.source_files import Extent, SourceFile, get_zip_data_offset

MAX_TEXT_BYTES = 2**30
"""Text entries are decompressed into memory, so a small file must not claim an unbounded size."""

_ROOT_ENTRY_NAMES = ("archive_format", "data.pkl")
"""One of these is directly in the root directory, whose own name varies."""
_RAW_DEFLATE_WINDOW_BITS = -zlib.MAX_WBITS
"""The negative sign selects a stream without a zlib header, as ZIP stores it."""


class EntryExtent(Extent):
    """The bytes of one entry. They are read on first use, and checked against the entry's CRC."""

    def __init__(self, source: SourceFile, offset: int, info: zipfile.ZipInfo) -> None:
        super().__init__(source, offset, info.compress_size)
        self._info = info

    def load_bytes(self) -> NDArray[np.uint8]:
        data = super().load_bytes()
        info = self._info
        if info.compress_type == zipfile.ZIP_DEFLATED:
            data = self._decompress_bytes(data)
        if len(data) != info.file_size or zlib.crc32(data.data) != info.CRC:
            raise self._make_checksum_error()
        return data

    def _decompress_bytes(self, compressed: NDArray[np.uint8]) -> NDArray[np.uint8]:
        max_length = max(self._info.file_size, 1)  # to zlib, 0 means no limit
        decompressor = zlib.decompressobj(_RAW_DEFLATE_WINDOW_BITS)
        try:
            return np.frombuffer(decompressor.decompress(compressed.data, max_length), np.uint8)
        except zlib.error:
            raise self._make_checksum_error() from None

    def _make_checksum_error(self) -> GraphlabError:
        return GraphlabError(
            f"{self.source.name}: zip entry {self._info.filename!r} is damaged (bad checksum). "
            "Copy it again."
        )


class ZipArchive:
    """An open archive. Each `entry_name` is relative to the root directory."""

    def __init__(self, zip_file: zipfile.ZipFile, source: SourceFile) -> None:
        self._zip_file = zip_file
        self._source = source
        self._extents: dict[str, EntryExtent] = {}
        self.name = source.name
        self.entries: dict[str, zipfile.ZipInfo] = {}
        root_prefix = _find_root_prefix(zip_file)
        for info in zip_file.infolist():
            if info.filename.startswith(root_prefix):
                self.entries[info.filename.removeprefix(root_prefix)] = info

    def list_entries(self, directory: str) -> list[str]:
        """The names of the entries under `directory`, which ends with a slash."""
        return [name for name in self.entries if name.startswith(directory)]

    def read_entry(self, entry_name: str) -> bytes:
        """The contents of a text entry. Raises ValueError if it exceeds `MAX_TEXT_BYTES`."""
        info = self.entries[entry_name]
        if info.file_size > MAX_TEXT_BYTES:
            raise ValueError(f"its {entry_name} is larger than {MAX_TEXT_BYTES:,} bytes")
        return self._zip_file.read(info)

    def open_entry(self, entry_name: str) -> IO[bytes]:
        return self._zip_file.open(self.entries[entry_name])

    def get_extent(self, entry_name: str) -> EntryExtent:
        """The lazily read bytes of an entry. All tensors in one entry share its extent."""
        if entry_name not in self._extents:
            info = self.entries[entry_name]
            assert self._zip_file.fp is not None
            offset = get_zip_data_offset(self._zip_file.fp, info)
            if offset + info.compress_size > self._source.size:
                raise zipfile.BadZipFile(f"entry {entry_name!r} runs past the end")
            self._extents[entry_name] = EntryExtent(self._source, offset, info)
        return self._extents[entry_name]


def _find_root_prefix(zip_file: zipfile.ZipFile) -> str:
    """The root directory with its trailing slash, or "" if the entries are at the top level."""
    candidates = [
        name for name in zip_file.namelist() if name.rpartition("/")[2] in _ROOT_ENTRY_NAMES
    ]
    root_directory = min(candidates, key=len, default="").rpartition("/")[0]
    return f"{root_directory}/" if root_directory else ""
