"""Call transformers, timm and sentence-transformers, which may raise anything on a bad file."""

import contextlib
import sys
from collections.abc import Iterator

from graphlab.errors import GraphlabError

_MAX_CAUSE_LENGTH = 300
TRUST_REMEDY = (
    "If you trust its authors, open it with gl.load(source, trusted=True), or with --trusted."
)


@contextlib.contextmanager
def guard_library_call(action: str, remedy: str) -> Iterator[None]:
    """Silence transformers' logs and bars, and report a failure as "Cannot `action`"."""
    try:
        with _silence_transformers():
            yield
    except GraphlabError:
        raise
    except Exception as error:
        message = " ".join(str(error).split()) or type(error).__name__
        if "trust_remote_code" in message:  # the libraries have no exception type for this
            raise GraphlabError(
                f"Cannot {action} without running code from its repository. {TRUST_REMEDY}"
            ) from None
        cause = message[:_MAX_CAUSE_LENGTH].rstrip(".")
        raise GraphlabError(f"Cannot {action}: {cause}. {remedy}") from error


@contextlib.contextmanager
def _silence_transformers() -> Iterator[None]:
    logging = sys.modules.get("transformers.utils.logging")
    if logging is None:
        yield
        return
    verbosity = logging.get_verbosity()
    has_progress_bar = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bar:
            logging.enable_progress_bar()
