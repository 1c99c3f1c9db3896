"""The runtime behind `model.on(run_model)`: any code that takes a model file and its inputs."""

import annotationlib
import inspect
import os
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from graphlab.errors import (
    GraphlabError,
    RunError,
    TimeLimitError,
    WorkerCrashError,
    format_name_suggestion,
    format_names,
)
from graphlab.model.maps import get_map_type
from graphlab.model.runtime import GraphRuntime, GraphSession
from graphlab.model.types import MACHINE_EPSILONS
from graphlab.system.atomic_files import report_write_errors
from graphlab.system.error_logs import read_error_text
from graphlab.system.isolated_function import InterfaceError, IsolatedFunction
from graphlab.system.worker_timeouts import get_default_timeout, parse_timeout

if TYPE_CHECKING:
    from graphlab.model.model import Model

INT8_EPSILON = 2.0**-6
"""The relative spacing of an 8-bit value that uses a quarter of its range."""
_EPSILONS_BY_PRECISION = {
    "float32": 0.0,
    "tf32": MACHINE_EPSILONS["float16"],
    **MACHINE_EPSILONS,
    "int8": INT8_EPSILON,
}
_TIMEOUT_FACTOR = 10
"""A call that takes this many times as long as the earlier ones predict has hung."""
LOG_NAME = "output.log"
RUNNER_OPTION = "runner"
"""The key of the `Runner` in `Model.runtime_options`."""


class MissingOutputsError(RunError):
    """A call returned only some of the graph's outputs."""

    def __init__(self, message: str, outputs: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        self.outputs = dict(outputs or {})
        """Those that it returned, by name."""


class Runner(ABC):
    """Calls the user's code. A model and all subgraphs of it share one runner."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.session_count = 0
        self._max_call_seconds = 0.0
        self._max_op_count = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"session_count": 0}

    @abstractmethod
    def run_file(
        self, model_path: Path, feeds: dict[str, Any], directory: Path, timeout_seconds: float
    ) -> Any:
        """Return the outputs. `directory` is empty, and takes this call's files and `LOG_NAME`.

        Raises:
            RuntimeError: The code failed. The message is a predicate, as in "raised ValueError".
            WorkerCrashError: Its process was ended by a signal or an exception.
            TimeLimitError: It exceeded `timeout_seconds`.
        """

    def close(self) -> None:  # noqa: B027
        """Release what the calls share."""

    def record_duration(self, op_count: int, seconds: float) -> None:
        self._max_call_seconds = max(self._max_call_seconds, seconds)
        self._max_op_count = max(self._max_op_count, op_count)

    def estimate_max_duration(self, op_count: int) -> float:
        """Return the seconds after which a call on `op_count` ops has hung. It may be infinite."""
        if not self._max_op_count:
            return float("inf")
        size_ratio = max(1, op_count / self._max_op_count)
        return _TIMEOUT_FACTOR * self._max_call_seconds * size_ratio


class FunctionRunner(Runner):
    """Calls `run_model(model_path, inputs)` in a child process."""

    def __init__(self, run_model: Callable[..., Any]) -> None:
        super().__init__(getattr(run_model, "__name__", type(run_model).__name__))
        _check_signature(run_model, self.label)
        self._function = IsolatedFunction(run_model, self.label)

    def run_file(
        self, model_path: Path, feeds: dict[str, Any], directory: Path, timeout_seconds: float
    ) -> Any:
        arguments = (str(model_path), feeds)
        try:
            return self._function.call_function(arguments, directory / LOG_NAME, timeout_seconds)
        except RuntimeError as error:
            (directory / LOG_NAME).unlink(missing_ok=True)  # the exception says more
            raise RuntimeError(f"raised {error}") from None

    def close(self) -> None:
        self._function.close()


class BlackBoxRuntime(GraphRuntime):
    """Saves the model in its own format, and passes the file to `runner`.

    Args:
        model: The graph to run.
        runner: What calls the user's code.
        timeout_seconds: The limit for one call. By default, that of every worker process.
        precision: "float32", "tf32", "float16", "bfloat16" or "int8": the narrowest type in which
            the runtime computes. By default, a diff infers it from the runtime's tensors.

    Raises:
        GraphlabError: An option has an invalid value.
    """

    name = "black box"

    def __init__(
        self,
        model: ir.Model,
        *,
        runner: Runner,
        timeout_seconds: float | None = None,
        precision: str | None = None,
    ) -> None:
        super().__init__(model)
        self._runner = runner
        self._timeout_seconds = None
        if timeout_seconds is not None:
            self._timeout_seconds = parse_timeout("timeout_seconds", timeout_seconds)
        self.has_declared_precision = precision is not None
        if precision is not None:
            if not isinstance(precision, str) or precision not in _EPSILONS_BY_PRECISION:
                suggestion = format_name_suggestion(precision, _EPSILONS_BY_PRECISION)
                raise GraphlabError(f"Unknown precision {precision!r}. {suggestion}")
            self.machine_epsilon = _EPSILONS_BY_PRECISION[precision]

    def open_session(self, model: Model) -> GraphSession:
        return _BlackBoxSession(model, self._runner, self._timeout_seconds)


class _BlackBoxSession(GraphSession):
    """Holds the saved model. The runner's process ends with the last open session."""

    def __init__(self, model: Model, runner: Runner, timeout_seconds: float | None) -> None:
        self._model = model
        self._runner = runner
        self._user_timeout_seconds = timeout_seconds
        with report_write_errors(tempfile.gettempdir()):
            self._directory = tempfile.TemporaryDirectory(
                prefix="graphlab-", ignore_cleanup_errors=True
            )
        self._model_path = Path(self._directory.name, f"model{model.format.suffix}")
        runner.session_count += 1
        try:
            model.save(self._model_path)
        except BaseException:
            self.close()
            raise

    def run_graph(
        self, feeds: Mapping[str, Any], timeout_seconds: float | None = None
    ) -> list[Any]:
        with report_write_errors(self._directory.name):
            directory = tempfile.TemporaryDirectory(
                dir=self._directory.name, ignore_cleanup_errors=True
            )
        with directory:
            start_time = time.monotonic()
            result = self._call_runner(
                dict(feeds), Path(directory.name), self._choose_timeout(timeout_seconds)
            )
            self._runner.record_duration(len(self._model.graph), time.monotonic() - start_time)
        return self._collect_outputs(result)

    def close(self) -> None:
        self._runner.session_count -= 1
        if not self._runner.session_count:
            self._runner.close()
        self._directory.cleanup()

    @property
    def _subject(self) -> str:
        return f"{self._model.name}: {self._runner.label}"

    def _choose_timeout(self, requested_seconds: float | None) -> float:
        """The caller's limit allows for a run, but each call may also compile the model."""
        if self._user_timeout_seconds is not None:
            return self._user_timeout_seconds
        if requested_seconds is None:
            return get_default_timeout()
        max_duration = self._runner.estimate_max_duration(len(self._model.graph))
        return min(get_default_timeout(), max(requested_seconds, max_duration))

    def _call_runner(self, feeds: dict[str, Any], directory: Path, timeout_seconds: float) -> Any:
        try:
            return self._runner.run_file(self._model_path, feeds, directory, timeout_seconds)
        except TimeLimitError:
            raise TimeLimitError(
                f"{self._subject} did not finish in {timeout_seconds:.3g} seconds."
            ) from None
        except WorkerCrashError as error:
            message = self._format_failure(f"crashed ({error.reason})", directory)
            raise WorkerCrashError(message, error.reason) from None
        except RuntimeError as error:
            raise RunError(self._format_failure(str(error), directory)) from None

    def _format_failure(self, predicate: str, directory: Path) -> str:
        message = f"{self._subject} {predicate}"
        if log_text := read_error_text(directory / LOG_NAME):
            message += f": {log_text}"
        # The temporary directories are gone when the user reads the message.
        for path in (directory, self._model_path.parent):
            message = message.replace(f"{path}{os.sep}", "")
        return f"{message.rstrip('.')}."

    def _collect_outputs(self, result: Any) -> list[Any]:
        """Return the outputs in graph order, from a dict by name or a list in that order."""
        values = list(self._model.graph.outputs)
        names = [str(value.name) for value in values]
        if isinstance(result, np.ndarray):
            result = [result]
        if isinstance(result, list | tuple) and len(result) == len(names):
            result = dict(zip(names, result, strict=True))
        if not isinstance(result, Mapping):
            raise InterfaceError(
                f"{self._subject} returned {_describe_result(result)}. "
                f"It must return a dict with an array for each output: {format_names(names)}."
            )
        outputs = {
            name: self._convert_output(value, result[name])
            for name, value in zip(names, values, strict=True)
            if result.get(name) is not None
        }
        if not outputs:
            raise InterfaceError(
                f"{self._subject} returned none of the outputs {format_names(names)}. "
                f"The keys of its result are {format_names(result)}."
            )
        if missing_names := [name for name in names if name not in outputs]:
            message = f"{self._subject} returned no output {format_names(missing_names)}."
            raise MissingOutputsError(message, outputs)
        return [outputs[name] for name in names]

    def _convert_output(self, value: ir.Value, data: Any) -> Any:
        if get_map_type(value) or not isinstance(value.type, ir.TensorType | None):
            return data
        try:
            array = np.asarray(data)
        except ValueError:  # a ragged list
            array = np.asarray(None)
        if array.dtype.kind == "O" and not isinstance(data, np.ndarray):
            raise InterfaceError(
                f"{self._subject} returned {_describe_result(data)} for output {value.name!r}. "
                "It must return an array."
            )
        if array.dtype.kind == "V" and value.dtype and value.dtype.itemsize == array.itemsize:
            return array.view(value.dtype.numpy())  # an .npz file has no name for bfloat16
        return array


def create_runner(run_model: Callable[..., Any] | Runner) -> Runner:
    return run_model if isinstance(run_model, Runner) else FunctionRunner(run_model)


def _check_signature(run_model: Callable[..., Any], label: str) -> None:
    if not callable(run_model):
        raise GraphlabError(
            f"model.on takes the name of a runtime or a function, not a {label}. "
            "Pass a function run_model(model_path, inputs)."
        )
    try:
        signature = inspect.signature(run_model, annotation_format=annotationlib.Format.STRING)
    except ValueError:  # a native function may have none
        return
    try:
        signature.bind("model_path", "inputs")
    except TypeError as error:
        raise GraphlabError(
            f"{label} cannot be called as {label}(model_path, inputs): {error}. "
            "It must take those two arguments, and return a dict of arrays."
        ) from None


def _describe_result(result: object) -> str:
    if result is None:
        return "None"
    if isinstance(result, list | tuple):
        return f"a list of length {len(result)}"
    return f"a {type(result).__name__}"
