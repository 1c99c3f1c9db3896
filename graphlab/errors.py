"""The errors that a user's file or input can cause, and helpers for their messages."""

import enum
import importlib
from collections.abc import Iterable
from types import ModuleType

_MAX_LISTED_NAMES = 8
_MAX_SUGGESTIONS = 3
_MAX_FUZZY_CANDIDATES = 5000
"""Fuzzy matching takes about 20 µs per name, and a graph may have a million names."""


class GraphlabError(Exception):
    """A problem with a model, an input or a request. The message gives the cause and the remedy."""


class TimeLimitError(GraphlabError):
    """A run exceeded its timeout, as a loop may on inputs that it was not written for."""


class FailureCause(enum.Enum):
    """Why a model did not run. Callers branch on this, and never on an error's message."""

    INPUTS = enum.auto()
    """The model rejects these inputs, and may accept others."""
    MISSING_KERNEL = enum.auto()
    """An op is valid, but the runtime has no kernel for its types."""
    RECORDED_PATH = enum.auto()
    """The inputs take another path through Python code than the one that the graph recorded."""
    OTHER = enum.auto()


class RunError(GraphlabError):
    """A runtime failed to load or to run a model."""

    def __init__(self, message: str, cause: FailureCause = FailureCause.OTHER) -> None:
        super().__init__(message)
        self.cause = cause


class UnsupportedConversionError(GraphlabError):
    """The model is valid, but has ops that the target format does not support."""

    def __init__(self, message: str, op_names: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.op_names = list(op_names)
        """The unsupported ops, as far as they are known."""


class WorkerCrashError(GraphlabError):
    """A runtime's worker process exited during a call."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason
        """How the process ended, as in "signal SIGSEGV" or "exit code 1"."""


def format_names(names: Iterable[object], max_count: int = _MAX_LISTED_NAMES) -> str:
    """The first `max_count` of `names`, quoted, and the count of the rest."""
    names = list(names)
    text = ", ".join(repr(name) for name in names[:max_count]) or "none"
    if len(names) <= max_count:
        return text
    return f"{text} and {len(names) - max_count} more"


def format_name_suggestion(name: object, known_names: Iterable[str]) -> str:
    """A sentence that offers the `known_names` closest to the unknown `name`."""
    import difflib  # here, to keep `import graphlab` fast

    known_names = list(known_names)
    candidates = known_names[:_MAX_FUZZY_CANDIDATES]
    if close_names := difflib.get_close_matches(str(name), candidates, n=_MAX_SUGGESTIONS):
        return f"Did you mean {format_names(close_names)}?"
    return f"Choose from {format_names(known_names)}."


def get_failure_cause(error: BaseException | None) -> FailureCause:
    return error.cause if isinstance(error, RunError) else FailureCause.OTHER


def find_root_cause(error: BaseException) -> BaseException:
    while error.__cause__:
        error = error.__cause__
    return error


def import_optional_dependency(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise GraphlabError that names the `extra` which installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise GraphlabError(
            f"This needs {module}, which cannot be imported ({error}). "
            f'Install the extra: pip install "jupyter-graphlab[{extra}]"'
        ) from error
