"""Call a file's functions in a worker process, so that a crash or a hang spares the caller."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from typing import Any

from graphlab.errors import GraphlabError, TimeLimitError, WorkerCrashError
from graphlab.system import worker_main
from graphlab.system.worker_timeouts import (
    TIMEOUT_VARIABLE,
    call_on_timeout,
    get_default_timeout,
    kill_process_tree,
    wait_until_readable,
)

_EXIT_TIMEOUT_SECONDS = 5
_STARTUP_TIMEOUT_SECONDS = 120
_MAX_STARTUP_LINES = 1000
_MAX_STARTUP_LINE_BYTES = 1000
_MIN_WINDOWS_EXCEPTION_CODE = 0xC0000000


class WorkerProcess:
    """A process that starts on the first call and after each failure, and exits with its parent.

    By default it runs this interpreter, with this `sys.path`. With `python_executable` it runs in
    that interpreter's own environment. Arguments and results must then be built-in types, as
    library versions may differ.
    """

    def __init__(self, worker_path: Path, label: str, python_executable: str | None = None) -> None:
        self._worker_path = worker_path
        self._label = label
        self._python_executable = python_executable
        self._process: Any = None
        self._finalizer: weakref.finalize | None = None
        self._lock = threading.Lock()
        _WORKERS.add(self)

    def call_function(
        self, function: str, *arguments: Any, timeout_seconds: float | None = None
    ) -> Any:
        """Return the result of the worker file's `function`.

        Raises:
            RuntimeError: The function raised an exception.
            WorkerCrashError: The process ended.
            TimeLimitError: The call exceeded `timeout_seconds`, or else the default timeout.
        """
        timeout_seconds = timeout_seconds or get_default_timeout()
        with self._lock:
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start_process()
                error_message, result = self._send_request((function, arguments), timeout_seconds)
            except BaseException:
                # Kill the worker, or the next call would read the response to this request.
                if self._process is not None and self._process.poll() is None:
                    kill_process_tree(self._process.pid)
                self._stop_process()
                raise
        if error_message is not None:
            raise RuntimeError(error_message)
        return result

    def close(self) -> None:
        """Stop the worker process. A later call starts a new one."""
        with self._lock:
            self._stop_process()

    def _send_request(
        self, request: worker_main.Request, timeout_seconds: float
    ) -> tuple[str | None, Any]:
        try:
            pickle.dump(request, self._process.stdin, worker_main.PICKLE_PROTOCOL)
            self._process.stdin.flush()
            if not wait_until_readable(self._process, timeout_seconds):
                raise self._make_timeout_error(timeout_seconds)
            return pickle.load(self._process.stdout)
        except EOFError, OSError, pickle.UnpicklingError:  # on Windows, a broken pipe is an OSError
            reason = describe_exit_code(_wait_for_exit(self._process))
            message = f"{self._label} crashed ({reason}). Check this op's inputs and parameters."
            raise WorkerCrashError(message, reason) from None

    def _make_timeout_error(self, timeout_seconds: float) -> TimeLimitError:
        return TimeLimitError(
            f"{self._label} did not finish in {timeout_seconds:g} seconds, and was stopped. "
            f"If it needs longer, set the environment variable {TIMEOUT_VARIABLE}."
        )

    def _start_process(self) -> None:
        self._stop_process()
        environment = dict(os.environ)
        if self._python_executable is None:
            command = [sys.executable, "-P"]
            environment["PYTHONPATH"] = os.pathsep.join(str(entry) for entry in sys.path if entry)
        else:
            command = [self._python_executable, "-E"]  # -E ignores PYTHONPATH and PYTHONHOME.
        # Both run by path: another environment has no graphlab, and importing it takes a second.
        command += [worker_main.__file__, str(self._worker_path)]
        try:
            process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except OSError as error:
            raise self._make_startup_error(error.strerror or str(error)) from None
        self._finalizer = weakref.finalize(self, _kill_process, process)
        self._process = process
        with call_on_timeout(_STARTUP_TIMEOUT_SECONDS, lambda: kill_process_tree(process.pid)):
            self._wait_until_ready()

    def _wait_until_ready(self) -> None:
        """Skip the interpreter's startup output. If it fails, the last line gives the reason."""
        last_line = "no output"
        for _ in range(_MAX_STARTUP_LINES):
            line = self._process.stdout.readline(_MAX_STARTUP_LINE_BYTES)
            if line.endswith(worker_main.READY_LINE):
                return
            if not line:
                break
            last_line = line.decode(errors="replace").strip() or last_line
        reason = describe_exit_code(_wait_for_exit(self._process))
        raise self._make_startup_error(f"{reason}; {last_line}")

    def _make_startup_error(self, reason: str) -> GraphlabError:
        if self._python_executable is None:
            return GraphlabError(
                f"{self._label} cannot start in a worker process of {sys.executable} ({reason})."
            )
        return GraphlabError(
            f"{self._label} cannot start in a worker process of {self._python_executable} "
            f"({reason}). The executable must be Python 3.10 or later."
        )

    def _stop_process(self) -> None:
        self._process = None
        if self._finalizer is not None:
            self._finalizer()  # It runs at most once.

    def _reset_after_fork(self) -> None:
        """Leave the worker to the parent process, which may be in a call and hold the lock."""
        self._lock = threading.Lock()
        if self._finalizer is not None:
            self._finalizer.detach()
        if self._process is not None:
            # Closing the raw files discards a buffered request instead of sending it twice.
            self._process.stdin.raw.close()
            self._process.stdout.raw.close()
            self._process.returncode = 0  # Popen warns if it is deleted while its process runs.
            self._process = None


def is_crash(exit_code: int) -> bool:
    """Return whether a signal or a Windows exception gave the `Popen.returncode` `exit_code`."""
    return exit_code < 0 or exit_code >= _MIN_WINDOWS_EXCEPTION_CODE


def describe_exit_code(exit_code: int) -> str:
    """Describe a `Popen.returncode`, as in "signal SIGSEGV" or "exit code 1"."""
    if exit_code >= _MIN_WINDOWS_EXCEPTION_CODE:
        return f"exception 0x{exit_code:08X}"
    if exit_code >= 0:
        return f"exit code {exit_code}"
    try:
        signal_name = signal.Signals(-exit_code).name
    except ValueError:
        return f"signal {-exit_code}"
    if signal_name == "SIGKILL":
        return "signal SIGKILL, which the system sends when it is out of memory"
    return f"signal {signal_name}"


def _wait_for_exit(process: subprocess.Popen[bytes]) -> int:
    """The exit code of a process that has closed its pipes. Killing it could replace that code."""
    try:
        return process.wait(_EXIT_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        return process.wait()


def _kill_process(process: Any) -> None:
    process.kill()
    with contextlib.suppress(OSError):  # Closing flushes the rest of a request into a broken pipe.
        process.stdin.close()
    process.stdout.close()
    process.wait()


def _reset_workers_after_fork() -> None:
    for worker in _WORKERS:
        worker._reset_after_fork()


_WORKERS: weakref.WeakSet[WorkerProcess] = weakref.WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_workers_after_fork)
