"""Find the error message in what a failed process has printed."""

import re
from pathlib import Path

_MAX_READ_BYTES = 2**16
_MAX_ERROR_LENGTH = 400
_ERROR_LINE = re.compile(r"^(?![ \t>]).*(error|exception|assert|panic|fatal)", re.I | re.M)
"""The frames of a stack trace are indented, and their function names may have these words."""
_STACK_TRACE = re.compile(r"^(stack backtrace|stack trace|backtrace)", re.I | re.M)


def read_error_text(log_path: Path) -> str:
    """Return the log from its last line about an error, or else its end, as one short line."""
    try:
        with log_path.open("rb") as log_file:
            log_file.seek(max(0, log_path.stat().st_size - _MAX_READ_BYTES))
            text = log_file.read(_MAX_READ_BYTES).decode(errors="replace")
    except OSError:
        return ""
    error_lines = list(_ERROR_LINE.finditer(text))
    start_index = error_lines[-1].start() if error_lines else -_MAX_ERROR_LENGTH
    return shorten_error_text(text[start_index:])


def shorten_error_text(text: str) -> str:
    """Return `text` without a native stack trace and control characters, in one line."""
    text = _STACK_TRACE.split(text, maxsplit=1)[0]
    printable_text = "".join(char if char.isprintable() else " " for char in text)
    return " ".join(printable_text.split())[:_MAX_ERROR_LENGTH]
