"""Call a user's function in a child process, where it may crash or hang."""

import os
import pickle
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from graphlab.errors import GraphlabError, TimeLimitError, WorkerCrashError
from graphlab.system import worker_callable
from graphlab.system.error_logs import shorten_error_text
from graphlab.system.worker_process import WorkerProcess, describe_exit_code
from graphlab.system.worker_timeouts import call_on_timeout, kill_process_tree


class InterfaceError(GraphlabError):
    """A user's function or command cannot be called, or returns no outputs. No op is at fault."""


class IsolatedFunction:
    """Sends `function` to a worker process with cloudpickle, which also takes a notebook's code.

    A function that refers to an unpicklable object, such as a runtime's global handle, runs in a
    forked copy of this process instead. That is the second choice, since a fork breaks the thread
    pools and device contexts that exist.
    """

    def __init__(self, function: Callable[..., Any], label: str) -> None:
        self._function = function
        self._label = label
        self._worker = WorkerProcess(Path(worker_callable.__file__), label)
        self._is_loaded = False
        self._lock = threading.Lock()
        self.fork_reason: str | None = None
        """Why the worker process cannot get the function, if it cannot."""

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        return _unpickle_function, (cloudpickle.dumps(self._function), self._label)

    def call_function(
        self, arguments: tuple[Any, ...], log_path: Path, timeout_seconds: float
    ) -> Any:
        """Return the function's result as arrays, lists and dicts. Its output goes to `log_path`.

        Raises:
            RuntimeError: The function raised an exception.
            WorkerCrashError: The process ended.
            TimeLimitError: The call exceeded `timeout_seconds`.
        """
        with self._lock:
            try:
                if not self._is_loaded:
                    self._load_function(timeout_seconds)
                if self.fork_reason:
                    error_message, result = self._call_in_fork(arguments, log_path, timeout_seconds)
                else:
                    error_message, result = self._worker.call_function(
                        "call_loaded_function",
                        arguments,
                        str(log_path),
                        timeout_seconds=timeout_seconds,
                    )
                if error_message is not None:
                    raise RuntimeError(shorten_error_text(error_message))
            except BaseException:
                self.close()  # After an error, a device may reject every call of its process.
                raise
        return result

    def close(self) -> None:
        """Stop the process. The next call sends the function again, with its current globals."""
        self._is_loaded = False
        self._worker.close()

    def _load_function(self, timeout_seconds: float) -> None:
        import cloudpickle

        # In a notebook, an empty entry of sys.path stands for the working directory.
        import_directories = [os.getcwd()] if "" in sys.path else []
        self.fork_reason = None
        try:
            pickled_function = cloudpickle.dumps(self._function)
            self._worker.call_function(
                "load_function",
                pickled_function,
                import_directories,
                timeout_seconds=timeout_seconds,
            )
        except GraphlabError:
            raise
        except Exception as error:  # an object's own pickling code can raise anything
            self._worker.close()
            self.fork_reason = str(error)
        self._is_loaded = True

    def _call_in_fork(
        self, arguments: tuple[Any, ...], log_path: Path, timeout_seconds: float
    ) -> worker_callable.Response:
        if sys.platform == "win32":
            raise InterfaceError(
                f"{self._label} cannot be sent to a worker process ({self.fork_reason}). "
                "Create that object inside the function."
            )
        response_path = log_path.with_name("response.pickle")
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # on threads
            process_id = os.fork()
        if process_id == 0:
            self._serve_forked_call(arguments, log_path, response_path)
        try:
            with call_on_timeout(
                timeout_seconds, lambda: kill_process_tree(process_id)
            ) as has_expired:
                _, wait_status = os.waitpid(process_id, 0)
        except KeyboardInterrupt:
            kill_process_tree(process_id)
            os.waitpid(process_id, 0)
            raise
        if has_expired.is_set():
            raise TimeLimitError(f"{self._label} did not finish in {timeout_seconds:g} seconds.")
        exit_code = os.waitstatus_to_exitcode(wait_status)
        if exit_code or not response_path.exists():
            reason = describe_exit_code(exit_code)
            raise WorkerCrashError(f"{self._label} crashed ({reason}).", reason)
        with response_path.open("rb") as response_file:
            return pickle.load(response_file)

    def _serve_forked_call(
        self, arguments: tuple[Any, ...], log_path: Path, response_path: Path
    ) -> None:
        """Run in the forked process, and end it without running the parent's cleanup."""
        try:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            response = worker_callable.call_with_log(self._function, arguments, str(log_path))
            with response_path.open("wb") as response_file:
                pickle.dump(response, response_file)
            os._exit(0)
        finally:
            os._exit(1)


def _unpickle_function(pickled_function: bytes, label: str) -> IsolatedFunction:
    return IsolatedFunction(pickle.loads(pickled_function), label)
