"""Read PyTorch's ZIP files. A .pt2 is read without importing torch and without unpickling."""

import contextlib
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import msgspec

from graphlab.errors import GraphlabError, format_names, import_optional_dependency
from graphlab.formats.torch import schema
from graphlab.formats.torch.archive_weights import WeightReader
from graphlab.formats.torch.program import deserialize_program
from graphlab.formats.torch.subclasses import OpaqueSubclassError
from graphlab.formats.torch.zip_archive import MAX_TEXT_BYTES, ZipArchive
from graphlab.model import Model
from graphlab.model.format import FORMATS, LoadRequest
from graphlab.model.graph import pause_gc
from graphlab.system.source_files import SourceFile

_PROGRAM_DIRECTORY = "models/"
_EXTRA_DIRECTORY = "extra/"
_DEFAULT_PROGRAM_NAME = "model"
_MAX_LISTED_ENTRIES = 3

_CORRUPT_ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    NotImplementedError,  # an unknown compression method
    OSError,
    OverflowError,
    UnicodeDecodeError,
)
_MALFORMED_PROGRAM_ERRORS = (
    msgspec.MsgspecError,
    LookupError,
    RuntimeError,  # an encrypted entry, or JSON that is nested too deeply
    StopIteration,  # a call signature with more leaves than the graph has
    TypeError,
    ValueError,
)


def read_file(path: Path, request: LoadRequest) -> Model:
    """Open an exported program or TorchScript. Raises GraphlabError for any other ZIP file."""
    source = SourceFile(path)
    with _report_corrupt_archive(path.name), zipfile.ZipFile(path) as zip_file:
        archive = ZipArchive(zip_file, source)
        program_name = _find_program_name(archive)
        if program_name is not None:
            return _read_program(archive, program_name, request)
        if not _is_torchscript(archive):
            _raise_unsupported_archive_error(archive)
    # This calls PyTorch, whose errors are no evidence that the archive is corrupt.
    return _read_torchscript(source, request)


@contextlib.contextmanager
def _report_corrupt_archive(file_name: str) -> Iterator[None]:
    """Convert the errors that an archive's contents can cause to GraphlabError."""
    try:
        yield
    except _CORRUPT_ZIP_ERRORS as error:
        raise GraphlabError(
            f"{file_name} is a truncated or damaged zip archive ({error}). Copy it again."
        ) from None
    except OpaqueSubclassError as error:
        raise GraphlabError(
            f"{file_name} cannot be read: {error}, and its code is not in the file. "
            "Save program.run_decompositions({}) instead, or pass the module to gl.load."
        ) from None
    except _MALFORMED_PROGRAM_ERRORS as error:
        cause = f"it refers to {error}, which it lacks" if isinstance(error, KeyError) else error
        raise GraphlabError(
            f"{file_name} is damaged or unsupported: {cause}. Export it again."
        ) from None


def _find_program_name(archive: ZipArchive) -> str | None:
    """The name of the exported program to read, or None if `archive` holds none."""
    entry_names = [
        name for name in archive.list_entries(_PROGRAM_DIRECTORY) if name.endswith(".json")
    ]
    if "archive_format" not in archive.entries or not entry_names:
        return None
    if len(entry_names) == 1:
        return entry_names[0].removeprefix(_PROGRAM_DIRECTORY).removesuffix(".json")
    if f"{_PROGRAM_DIRECTORY}{_DEFAULT_PROGRAM_NAME}.json" in entry_names:
        return _DEFAULT_PROGRAM_NAME
    raise GraphlabError(
        f"{archive.name} holds several programs: {format_names(entry_names)}. Save one on its own."
    )


def _is_aot_inductor_package(archive: ZipArchive) -> bool:
    return bool(archive.list_entries("data/aotinductor/"))


def _is_torchscript(archive: ZipArchive) -> bool:
    if _is_aot_inductor_package(archive):
        return False
    return "data.pkl" in archive.entries and bool(archive.list_entries("code/"))


def _raise_unsupported_archive_error(archive: ZipArchive) -> NoReturn:
    if _is_aot_inductor_package(archive):
        raise GraphlabError(
            f"{archive.name} is an AOTInductor package: compiled code with no graph. "
            "Save the exported program itself with torch.export.save."
        )
    if "data.pkl" in archive.entries:
        raise GraphlabError(
            f"{archive.name} is a PyTorch checkpoint, such as a state dict: pickled weights with "
            "no graph. Build the module, and call "
            "gl.load(module, inputs, weights=path, trusted=True)."
        )
    if "serialized_exported_program.json" in archive.entries:
        raise GraphlabError(
            f"{archive.name} is a .pt2 from before PyTorch 2.8, with pickled weights. "
            "Export it again."
        )
    entry_names = format_names(archive.entries, _MAX_LISTED_ENTRIES)
    raise GraphlabError(
        f"{archive.name} is a zip archive of {entry_names}, not a model. Unpack it first."
    )


def _read_torchscript(source: SourceFile, request: LoadRequest) -> Model:
    if not request.trusted:
        raise GraphlabError(
            f"{source.name} is TorchScript, and loading TorchScript can run code from the file. "
            "If you trust where it came from, call gl.load(path, inputs, trusted=True)."
        )
    import_optional_dependency("torch", extra="torch")
    from graphlab.formats.torch.in_memory import read_torchscript

    return read_torchscript(source, request)


def _read_program(archive: ZipArchive, program_name: str, request: LoadRequest) -> Model:
    request.reject_weights(archive.name)
    program_json = archive.read_entry(f"{_PROGRAM_DIRECTORY}{program_name}.json")
    _check_schema_version(archive.name, program_json)
    weight_reader = WeightReader(archive, program_name)
    with pause_gc():
        program = msgspec.json.decode(program_json, type=schema.Program)
        ir_model = deserialize_program(program, weight_reader.read_weight)
    ir_model.graph.meta["trusted"] = request.trusted
    ir_model.graph.meta["extra_files"] = _read_extra_files(archive)
    return Model(ir_model, FORMATS.load("torch"), archive.name)


def _check_schema_version(file_name: str, program_json: bytes) -> None:
    version = msgspec.json.decode(program_json, type=schema.VersionedProgram).schema_version
    if version.major != schema.MAJOR_VERSION:
        raise GraphlabError(
            f"{file_name} has export schema version {version.major}.{version.minor}, "
            f"and graphlab reads major version {schema.MAJOR_VERSION}. "
            "Export it with a matching PyTorch, or upgrade graphlab."
        )


def _read_extra_files(archive: ZipArchive) -> dict[str, str]:
    """The text that `torch.export.save` stored for `extra_files=`."""
    entry_names = [
        name for name in archive.list_entries(_EXTRA_DIRECTORY) if not name.endswith("/")
    ]
    if sum(archive.entries[name].file_size for name in entry_names) > MAX_TEXT_BYTES:
        raise ValueError(f"its extra files are larger than {MAX_TEXT_BYTES:,} bytes")
    return {
        name.removeprefix(_EXTRA_DIRECTORY): archive.read_entry(name).decode(errors="replace")
        for name in entry_names
    }
