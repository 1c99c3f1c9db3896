"""A session of a full graph. It runs in a worker process, because the optimizer can crash."""

import itertools
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphlab.errors import FailureCause, RunError, TimeLimitError, WorkerCrashError
from graphlab.formats.onnx import sessions
from graphlab.formats.onnx.runtime_opsets import downgrade_for_runtime
from graphlab.formats.onnx.writer import write_for_runtime
from graphlab.model import Model
from graphlab.model.runtime import GraphSession
from graphlab.system.atomic_files import report_write_errors
from graphlab.system.worker_process import WorkerProcess

_WORKER = WorkerProcess(Path(__file__).with_name("session_worker.py"), "ONNX Runtime")
_SESSION_KEYS = itertools.count()
_PROBE_BYTES = 2**20
"""A write of this size fails on a disk that had no space for ONNX Runtime's own file."""


class SessionError(RunError):
    """ONNX Runtime failed to load or to run a full graph."""

    def __init__(
        self, message: str, cause: FailureCause = FailureCause.OTHER, description: str = ""
    ) -> None:
        super().__init__(message, cause)
        self.description = description
        """ONNX Runtime's own part of `message`."""


class OnnxSession(GraphSession):
    """Loads a copy of `model` from a temporary directory.

    With `saves_optimized`, ONNX Runtime writes its optimized graph to `optimized_path`. With
    `records_profile`, `end_profiling` returns the path of its profile.
    """

    def __init__(
        self,
        model: Model,
        settings: sessions.SessionSettings,
        *,
        saves_optimized: bool = False,
        records_profile: bool = False,
    ) -> None:
        self._model_name = model.name
        self._settings = settings
        self._key = next(_SESSION_KEYS)
        self._is_open = False
        with report_write_errors(Path(tempfile.gettempdir())):
            self._temporary_directory = tempfile.TemporaryDirectory(
                prefix="graphlab-", ignore_cleanup_errors=True
            )
        self.directory = Path(self._temporary_directory.name)
        self.optimized_path = self.directory / "optimized.onnx"
        self._output_paths = (
            self.optimized_path if saves_optimized else None,
            self.directory / "profile" if records_profile else None,
        )
        try:
            with report_write_errors(self.directory):
                self._model_path = write_for_runtime(
                    downgrade_for_runtime(model.ir), self.directory
                )
            self._open_in_worker()
        except BaseException:
            self.close()
            raise

    def run_graph(
        self, feeds: Mapping[str, Any], timeout_seconds: float | None = None
    ) -> list[Any]:
        arguments = (dict(feeds), timeout_seconds)
        outputs = self._call_worker("run", "run_session", *arguments)
        while outputs is None:  # the worker has restarted since the session was opened
            self._open_in_worker()
            outputs = self._call_worker("run", "run_session", *arguments)
        if outputs is TimeoutError:
            raise TimeLimitError(
                f"{self._model_name} did not finish in {timeout_seconds:.0f} seconds."
            )
        return outputs

    def end_profiling(self) -> Path:
        return Path(self._call_worker("profile", "end_profiling"))

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            _WORKER.call_function("close_session", self._key)
        self._temporary_directory.cleanup()

    def check_free_space(self) -> None:
        """Raise GraphlabError if the disk is full. ONNX Runtime only truncates its files then."""
        largest_size = max(path.stat().st_size for path in self.directory.iterdir())
        with report_write_errors(self.directory), (self.directory / "probe").open("wb") as file:
            file.seek(largest_size)
            file.write(bytes(_PROBE_BYTES))

    def _open_in_worker(self) -> None:
        self._call_worker(
            "load", "open_session", self._model_path, self._settings, *self._output_paths
        )
        self._is_open = True

    def _call_worker(self, action: str, function_name: str, *arguments: Any) -> Any:
        subject = f"{self._model_name}: ONNX Runtime (optimization={self._settings.optimization})"
        default_cause = FailureCause.INPUTS if action == "run" else FailureCause.OTHER
        try:
            return _WORKER.call_function(function_name, self._key, *arguments)
        except WorkerCrashError as error:
            raise SessionError(
                f"{subject} cannot {action} the full graph: it crashed ({error.reason}). "
                "Use gl.step to find the op.",
                default_cause,
                f"it crashed ({error.reason})",
            ) from None
        except RuntimeError as error:
            if any(self._output_paths):
                self.check_free_space()
            description = sessions.summarize_error(error).rstrip(".")
            raise SessionError(
                f"{subject} cannot {action} the full graph: {description}. "
                "Use gl.step to run it op by op.",
                sessions.classify_error(error, default_cause),
                description,
            ) from None
