"""A model that OpenVINO has compiled, in a worker process."""

import functools
import importlib.util
import itertools
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from graphlab.errors import (
    FailureCause,
    GraphlabError,
    RunError,
    WorkerCrashError,
    format_names,
    import_optional_dependency,
)
from graphlab.formats.onnx.writer import write_for_runtime
from graphlab.model.runtime import GraphSession
from graphlab.system.atomic_files import report_write_errors
from graphlab.system.worker_process import WorkerProcess

_WORKER = WorkerProcess(Path(__file__).with_name("worker.py"), "OpenVINO")
_SESSION_KEYS = itertools.count()
_BOILERPLATE = re.compile(
    r"Exception from \S+|Check '.*?' failed at \S+|FrontEnd API failed with \w+:"
    r"|Model wasn't fully converted\.|Failed operations detailed log:|Summary:|-- "
)
_MAX_DESCRIPTION_LENGTH = 500


class DeviceSettings(NamedTuple):
    device: str = "CPU"
    config: tuple[tuple[str, Any], ...] = ()
    """The properties to compile with."""


class CompiledKernel(NamedTuple):
    name: str
    kernel_type: str
    precision: str
    original_names: str
    """The names of the ops that it replaces, joined by commas."""
    source_names: list[str]
    """The kernels whose outputs it reads."""


class CompileError(RunError):
    """OpenVINO cannot read or compile a model."""

    def __init__(self, message: str, runtime_message: str = "") -> None:
        super().__init__(message)
        self.runtime_message = runtime_message
        """OpenVINO's own message in full."""


def require_installed() -> None:
    """Raise GraphlabError if OpenVINO is missing. An import here would send its telemetry."""
    if importlib.util.find_spec("openvino") is None:
        import_optional_dependency("openvino", extra="openvino")


@functools.cache
def resolve_precision(settings: DeviceSettings) -> str:
    """The float type in which the device computes, such as "bf16"."""
    try:
        return _WORKER.call_function("resolve_precision", settings.device, dict(settings.config))
    except RuntimeError as error:
        raise GraphlabError(
            f"OpenVINO cannot use device={settings.device!r} with {dict(settings.config)}: "
            f"{summarize_error(str(error))}. Check the options of model.on."
        ) from None


def summarize_error(message: str) -> str:
    """OpenVINO's `message` on one line, without the locations in its source code."""
    text = " ".join(_BOILERPLATE.sub("", message).split())
    return text[:_MAX_DESCRIPTION_LENGTH].rstrip(".")


class OpenVinoSession(GraphSession):
    """Compiles a copy of `model` from a temporary directory. Raises CompileError if that fails."""

    def __init__(self, model: ir.Model, model_name: str, settings: DeviceSettings) -> None:
        self.kernels: list[CompiledKernel] = []
        self._model_name = model_name
        self._settings = settings
        self._key = next(_SESSION_KEYS)
        self._is_compiled = False
        self._input_names: set[str] = set()
        self._used_input_names = {str(value.name) for value in model.graph.inputs if value.uses()}
        with report_write_errors(Path(tempfile.gettempdir())):
            self._directory = tempfile.TemporaryDirectory(
                prefix="graphlab-", ignore_cleanup_errors=True
            )
        try:
            self._path = write_for_runtime(model, Path(self._directory.name))
            self._compile_model()
        except BaseException:
            self.close()
            raise

    def run_graph(
        self, feeds: Mapping[str, Any], timeout_seconds: float | None = None
    ) -> list[Any]:
        return self._call_with_feeds("run_model", feeds, timeout_seconds)

    def time_kernels(self, feeds: Mapping[str, Any]) -> dict[str, float]:
        """Run once, and return each kernel's mean milliseconds so far. It needs PERF_COUNT."""
        return self._call_with_feeds("time_kernels", feeds)

    def close(self) -> None:
        if self._is_compiled:
            self._is_compiled = False
            _WORKER.call_function("release_model", self._key)
        self._directory.cleanup()

    def _compile_model(self) -> None:
        device, config = self._settings
        result = self._call_worker(
            "compile", "compile_model", str(self._path), device, dict(config)
        )
        if "error" in result:
            description = summarize_error(result["error"])
            message = f"{self._model_name}: OpenVINO cannot compile it: {description}."
            raise CompileError(message, result["error"])
        self._is_compiled = True
        self._input_names = set(result["input_names"])
        self.kernels = list(map(CompiledKernel._make, result["kernels"]))

    def _call_with_feeds(
        self, function_name: str, feeds: Mapping[str, Any], timeout_seconds: float | None = None
    ) -> Any:
        if ignored_names := (self._used_input_names - self._input_names) & feeds.keys():
            raise RunError(
                f"{self._model_name}: OpenVINO takes input {format_names(ignored_names)} for a "
                "constant, since the file has data for it. Leave it out of the inputs."
            )
        while True:
            result = self._call_worker(
                "run", function_name, dict(feeds), timeout_seconds=timeout_seconds
            )
            if result is not None:
                return result
            self._compile_model()  # the worker has restarted

    def _call_worker(
        self,
        action: str,
        function_name: str,
        *arguments: object,
        timeout_seconds: float | None = None,
    ) -> Any:
        subject = f"{self._model_name}: OpenVINO cannot {action} it"
        try:
            return _WORKER.call_function(
                function_name, self._key, *arguments, timeout_seconds=timeout_seconds
            )
        except WorkerCrashError as error:
            raise WorkerCrashError(
                f"{subject}: it crashed ({error.reason}).", error.reason
            ) from None
        except RuntimeError as error:
            cause = FailureCause.INPUTS if action == "run" else FailureCause.OTHER
            raise RunError(f"{subject}: {summarize_error(str(error))}.", cause) from None
