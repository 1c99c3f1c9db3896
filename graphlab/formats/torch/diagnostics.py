"""Summarize PyTorch's errors, and suppress its warnings, logs and stderr output per thread."""

import contextlib
import logging
import sys
import threading
import traceback
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from graphlab.errors import find_root_cause

_MAX_SUMMARY_LENGTH = 300
"""Enough for one sentence. PyTorch's messages may include a whole graph."""

_MISSING_NAME_ERRORS = (AttributeError, ImportError, NameError)
_DELEGATING_HOOKS = ("__getattr__", "__torch_function__", "__torch_dispatch__")
"""These act for their caller, so an error in their frame is attributed to the caller."""


def summarize_error(error: BaseException) -> str:
    """The one line of the root cause of `error` that says what failed."""
    message = str(find_root_cause(error))
    lines = [line for line in message.splitlines() if line.strip()]
    if not lines:
        return type(error).__name__
    # TorchScript puts its traceback before the message.
    line = lines[-1] if "TorchScript" in lines[0] else lines[0]
    return line.strip()[:_MAX_SUMMARY_LENGTH].rstrip(".")


def raise_if_internal_error(error: Exception) -> None:
    """Re-raise `error` if this package's own code used a name that does not exist.

    Call it first in each `except Exception`. A function that PyTorch has removed is then reported
    as such, and not as a fault of the user's file, module or inputs.
    """
    if not isinstance(error, _MISSING_NAME_ERRORS):
        return
    if _find_raising_module(error).startswith(f"{__package__}."):
        raise error


def _find_raising_module(error: Exception) -> str:
    """The name of the module whose attribute lookup or import statement raised `error`."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames):
        module_name = str(frame.f_globals.get("__name__", ""))
        is_hook = frame.f_code.co_name in _DELEGATING_HOOKS
        if not is_hook and not module_name.startswith("importlib"):
            return module_name
    return ""


@contextlib.contextmanager
def suppress_diagnostics() -> Iterator[None]:
    """Drop this thread's warnings, log records and stderr, to which export prints whole graphs."""
    was_suppressed = _thread_state.is_suppressed
    with _redirection.activate_hooks(), suppress_warnings():
        try:
            _thread_state.is_suppressed = True
            yield
        finally:
            _thread_state.is_suppressed = was_suppressed


@contextlib.contextmanager
def suppress_warnings() -> Iterator[None]:
    """Ignore this thread's warnings. `catch_warnings` swaps process-wide filters, and so races."""
    if sys.flags.context_aware_warnings:
        with warnings.catch_warnings(action="ignore"):
            yield
        return
    filters: Any = warnings.filters
    matcher = _ThreadMatcher()
    entry = ("ignore", matcher, Warning, None, 0)
    try:
        filters.insert(0, entry)
        yield
    finally:
        matcher.thread_id = None  # another thread's `catch_warnings` may have copied the entry
        filter_lists: list[Any] = [filters, warnings.filters]
        for current_filters in filter_lists:
            with contextlib.suppress(ValueError):
                current_filters.remove(entry)


class _ThreadMatcher:
    """Replaces the message pattern of a warning filter, and matches every warning of one thread."""

    pattern = "(?!)"
    """Matches nothing. Some libraries rebuild the filters from their patterns."""

    def __init__(self) -> None:
        self.thread_id: int | None = threading.get_ident()

    def match(self, message: str) -> bool:
        return threading.get_ident() == self.thread_id


class _ThreadState(threading.local):
    is_suppressed = False


class _FilteredStream:
    """A stream that drops what a thread writes inside `suppress_diagnostics`."""

    def __init__(self, stream: Any) -> None:
        self.wrapped_stream = stream

    def write(self, text: str) -> int:
        if _thread_state.is_suppressed or self.wrapped_stream is None:  # pythonw has no stderr
            return len(text)
        return self.wrapped_stream.write(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        if self.wrapped_stream is not None:
            self.wrapped_stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped_stream, name)


class _Redirection:
    """The hooks on stderr and logging, which stay installed while any thread uses them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._user_count = 0
        self._installed_hooks = contextlib.ExitStack()

    @contextlib.contextmanager
    def activate_hooks(self) -> Iterator[None]:
        with self._lock:
            if self._user_count == 0:
                self._installed_hooks.enter_context(_filter_stderr())
                self._installed_hooks.enter_context(_filter_log_records())
            self._user_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._user_count -= 1
                if self._user_count == 0:
                    self._installed_hooks.close()


@contextlib.contextmanager
def _filter_stderr() -> Iterator[None]:
    stream = _FilteredStream(sys.stderr)
    sys.stderr = stream
    try:
        yield
    finally:
        if sys.stderr is stream:  # else another thread has set its own since
            sys.stderr = stream.wrapped_stream


@contextlib.contextmanager
def _filter_log_records() -> Iterator[None]:
    previous_factory = logging.getLogRecordFactory()

    def create_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = previous_factory(*args, **kwargs)
        if _thread_state.is_suppressed:
            record.levelno = logging.NOTSET - 1  # below the level of every handler
        return record

    logging.setLogRecordFactory(create_record)
    try:
        yield
    finally:
        if logging.getLogRecordFactory() is create_record:
            logging.setLogRecordFactory(previous_factory)


_thread_state = _ThreadState()
_redirection = _Redirection()
