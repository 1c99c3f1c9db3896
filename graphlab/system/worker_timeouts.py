"""End a worker process that exceeds its timeout, with the processes that it started."""

import contextlib
import math
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from graphlab.errors import GraphlabError

TIMEOUT_VARIABLE = "GRAPHLAB_WORKER_TIMEOUT_SECONDS"
DEFAULT_TIMEOUT_SECONDS = 600.0
"""Far above one run of a large model on a CPU, so that it ends only a call that hangs."""
_POLL_INTERVAL_MS = 200
"""Between two polls, this thread handles an exception that another one has raised in it."""


def get_default_timeout() -> float:
    """Return the timeout of one call in seconds, from `TIMEOUT_VARIABLE` if that is set."""
    text = os.environ.get(TIMEOUT_VARIABLE)
    if not text:
        return DEFAULT_TIMEOUT_SECONDS
    return parse_timeout(TIMEOUT_VARIABLE, text)


def parse_timeout(setting_name: str, value: float | str) -> float:
    """Return `value` as seconds. Raises GraphlabError unless it is a positive number."""
    try:
        seconds = float(value)
    except TypeError, ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise GraphlabError(
            f"{setting_name}={value!r} is not a timeout. Use a positive number of seconds."
        )
    return min(seconds, threading.TIMEOUT_MAX)


@contextlib.contextmanager
def call_on_timeout(
    timeout_seconds: float, callback: Callable[[], object]
) -> Iterator[threading.Event]:
    """Call `callback` in a thread if the block outlasts `timeout_seconds`, and set the event."""
    has_expired = threading.Event()

    def handle_timeout() -> None:
        has_expired.set()
        callback()

    timer = threading.Timer(timeout_seconds, handle_timeout)
    timer.daemon = True
    timer.start()
    try:
        yield has_expired
    finally:
        timer.cancel()
        timer.join()


def wait_until_readable(process: Any, timeout_seconds: float) -> bool:
    """Return whether `process` writes to its standard output, or ends, in `timeout_seconds`."""
    if sys.platform == "win32":  # it cannot poll a pipe
        with call_on_timeout(timeout_seconds, lambda: kill_process_tree(process.pid)) as expiry:
            process.stdout.peek(1)
        return not expiry.is_set()
    # A timer's thread would cost several times as much as the call of a small op.
    poller = select.poll()
    poller.register(process.stdout, select.POLLIN)
    deadline = time.monotonic() + timeout_seconds
    while not poller.poll(_POLL_INTERVAL_MS):
        if time.monotonic() >= deadline:
            return False
    return True


def kill_process_tree(process_id: int) -> None:
    """Kill a child process that has not been waited for, and its descendants."""
    import psutil  # here, since most calls neither time out nor are interrupted

    with contextlib.suppress(psutil.Error):
        root = psutil.Process(process_id)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()
