"""The main program of a `WorkerProcess`: it calls the functions of a worker file on request.

It may run in another environment, so it uses only the standard library of Python 3.10. Requests
and responses are pickles: `(function name, arguments)` on standard input, and
`(error message or None, result)` on standard output.
"""

import functools
import os
import pickle
import queue
import runpy
import signal
import sys
import threading
from typing import Any, BinaryIO

PICKLE_PROTOCOL = 5
READY_LINE = b"graphlab worker ready\n"
MAX_ERROR_LENGTH = 600

Request = tuple[str, tuple[Any, ...]]


def detach_standard_streams() -> tuple[BinaryIO, BinaryIO]:
    """Return the two pipes, and redirect the standard streams so that no library writes to them."""
    sys.stdout.flush()
    request_pipe = os.fdopen(os.dup(0), "rb")
    response_pipe = os.fdopen(os.dup(1), "wb")
    null_descriptor = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(null_descriptor, descriptor)
    os.close(null_descriptor)
    return request_pipe, response_pipe


def read_requests(request_pipe: BinaryIO, requests: queue.SimpleQueue[Request]) -> None:
    """Queue each request, and end the process when the pipe closes.

    The pipe closes however the parent ends. A separate thread detects that during a long call.
    """
    try:
        while True:
            requests.put(pickle.load(request_pipe))
    except EOFError:
        os._exit(0)
    finally:
        os._exit(1)


@functools.cache
def load_functions(worker_path: str) -> dict[str, Any]:
    return runpy.run_path(worker_path)


def handle_request(worker_path: str, request: Request, response_pipe: BinaryIO) -> None:
    function_name, arguments = request
    error_message = None
    result = None
    try:
        result = load_functions(worker_path)[function_name](*arguments)
    except Exception as error:  # the parent reports whatever the runtime raises
        error_message = " ".join(str(error).split())[:MAX_ERROR_LENGTH] or type(error).__name__
    pickle.dump((error_message, result), response_pipe, PICKLE_PROTOCOL)
    response_pipe.flush()


def serve_requests(worker_path: str) -> None:
    # The modules in this file's directory must not shadow a worker's imports.
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]
    # Ctrl-C reaches the whole process group. The parent kills this process if it must.
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    request_pipe, response_pipe = detach_standard_streams()
    requests: queue.SimpleQueue[Request] = queue.SimpleQueue()
    threading.Thread(target=read_requests, args=(request_pipe, requests), daemon=True).start()
    response_pipe.write(READY_LINE)
    response_pipe.flush()
    try:
        while True:
            handle_request(worker_path, requests.get(), response_pipe)
    except SystemExit as error:
        os._exit(error.code if isinstance(error.code, int) else 1)
    finally:
        # A normal shutdown would abort on `request_pipe`'s lock, which the reader thread holds.
        os._exit(1)


if __name__ == "__main__":
    serve_requests(sys.argv[1])
