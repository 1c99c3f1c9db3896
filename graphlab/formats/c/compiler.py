"""Build C with the system's compiler, in a private directory and under generated file names."""

import atexit
import functools
import hashlib
import os
import platform
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from graphlab.errors import GraphlabError
from graphlab.system.atomic_files import raise_if_disk_full, report_write_errors

LIBRARY_SUFFIX = ".dll" if sys.platform == "win32" else ".so"

_DEFAULT_COMPILERS = ["cc", "gcc", "clang"]
_MAX_ERROR_LENGTH = 300
_LOCK = threading.Lock()


def find_compiler_command() -> list[str]:
    """The command in the CC variable, or else the first default compiler that is installed."""
    candidates = [[name] for name in _DEFAULT_COMPILERS]
    if setting := os.environ.get("CC", "").strip():
        candidates = [_split_command(setting)]
    for program, *options in candidates:
        if program_path := shutil.which(program):
            # The compiler runs in another directory, where a relative path would not resolve.
            return [os.path.abspath(program_path), *options]
    program_names = ", ".join(candidate[0] for candidate in candidates)
    raise GraphlabError(
        f"No C compiler was found (tried {program_names}). "
        "Install gcc or clang, or set the CC variable to the one that you have."
    )


def find_unavailable_reason() -> str | None:
    try:
        find_compiler_command()
    except GraphlabError as error:
        return str(error)
    return None


def build_library(source: Path, library: Path) -> Path:
    """Build a shared library for this processor. The compiler runs in the source's directory."""
    command = [*find_compiler_command(), "-O3", *_get_platform_options(), "-shared"]
    command += [os.path.join(os.curdir, source.name), "-o", str(library), "-lm"]
    try:
        completed = subprocess.run(
            command, cwd=source.parent, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise GraphlabError(
            f"{command[0]} cannot run ({error.strerror}). Set CC to a recent gcc or clang."
        ) from None
    if completed.returncode:
        raise_if_disk_full(completed.stderr, library)
        error_lines = [line for line in completed.stderr.splitlines() if "error" in line]
        cause = error_lines[0] if error_lines else completed.stderr
        raise GraphlabError(
            f"{command[0]} cannot build the generated code ({cause[:_MAX_ERROR_LENGTH].strip()}). "
            "Set CC to a recent gcc or clang."
        )
    return library


def get_or_build_library(text: str) -> Path:
    """Return the library for a source text. It is built once, and deleted when Python exits."""
    digest = hashlib.sha256(repr((find_compiler_command(), text)).encode()).hexdigest()[:24]
    with _LOCK, report_write_errors("the temporary files of the C compiler"):
        library = _get_existing_build_directory() / f"{digest}{LIBRARY_SUFFIX}"
        if not library.exists():
            source = library.with_suffix(".c")
            source.write_text(text, "utf-8")
            build_library(source, library.with_suffix(".draft")).replace(library)
    return library


def build_saved_file(source: Path) -> Path:
    """Return a new library for a saved source file. It is deleted when Python exits."""
    with _LOCK:
        return build_library(
            source, _get_existing_build_directory() / f"{secrets.token_hex(12)}{LIBRARY_SUFFIX}"
        )


def _split_command(setting: str) -> list[str]:
    if shutil.which(setting):  # The path of a program, which may contain spaces.
        return [setting]
    lexer = shlex.shlex(setting, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    if sys.platform == "win32":
        lexer.escape = ""  # A backslash separates directories.
    try:
        return list(lexer)
    except ValueError as error:
        raise GraphlabError(f"CC={setting!r} is not a valid command ({error}).") from None


def _get_platform_options() -> list[str]:
    is_arm = platform.machine().lower() in ("arm64", "aarch64")
    cpu_option = "-mcpu=native" if is_arm else "-march=native"
    if sys.platform == "win32":
        # Windows needs no -fPIC. ctypes does not search PATH for MinGW's DLLs, so they are linked.
        return [cpu_option, "-static"]
    return [cpu_option, "-fPIC"]


def _get_existing_build_directory() -> Path:
    if not _get_build_directory().is_dir():  # The system may delete old temporary files.
        _get_build_directory.cache_clear()
    return _get_build_directory()


@functools.cache
def _get_build_directory() -> Path:
    directory = tempfile.mkdtemp(prefix="graphlab-")
    atexit.register(_remove_build_directory, directory, os.getpid())
    return Path(directory)


def _remove_build_directory(directory: str, owner_process_id: int) -> None:
    if os.getpid() == owner_process_id:  # A forked process inherits the exit handler.
        # Windows cannot delete a library that is still loaded.
        shutil.rmtree(directory, ignore_errors=True)
