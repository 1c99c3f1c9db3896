"""Interrupt a computation in this thread, such as a loop that does not terminate."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator

from graphlab.errors import TimeLimitError


class _Timeout(BaseException):
    """Not an Exception, so that the running code does not handle it as its own failure."""


@contextlib.contextmanager
def limit_time(timeout_seconds: float | None) -> Iterator[None]:
    """Raise TimeLimitError after `timeout_seconds`. Signals would work only in the main thread."""
    if timeout_seconds is None:
        yield
        return
    thread_id = ctypes.c_ulong(threading.get_ident())
    raise_in_thread = ctypes.pythonapi.PyThreadState_SetAsyncExc
    timer = threading.Timer(
        timeout_seconds, raise_in_thread, (thread_id, ctypes.py_object(_Timeout))
    )
    timer.daemon = True
    try:
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
    except _Timeout:
        raise TimeLimitError(f"It did not finish in {timeout_seconds:.0f} seconds.") from None
