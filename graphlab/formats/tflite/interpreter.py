"""LiteRT's interpreter. It runs in a worker process, since a corrupt file can crash it."""

import itertools
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphlab.errors import FailureCause, RunError
from graphlab.formats.tflite.custom_ops import describe_missing_kernels
from graphlab.formats.tflite.variables import has_state
from graphlab.formats.tflite.writer import Subgraph, serialize_subgraph
from graphlab.system.worker_process import WorkerProcess

RESOLVER_BY_KERNELS = {
    "xnnpack": "AUTO",
    "builtin": "BUILTIN_WITHOUT_DEFAULT_DELEGATES",
    "reference": "BUILTIN_REF",
}
"""The `OpResolverType` for each value of the option `kernels`."""

_MISSING_KERNEL_MESSAGES = ("Didn't find op for builtin", "Op builtin_code out of range")

_WORKER = WorkerProcess(Path(__file__).with_name("worker.py"), "LiteRT")
_FILE_IDS = itertools.count()
_RELEASED_FILE_IDS: list[int] = []
"""The files that the worker unloads when it next loads one."""


class InterpreterSettings(NamedTuple):
    kernels: str = "xnnpack"
    threads: int = 1


class RemoteInterpreter:
    """An interpreter for some ops of `graph`. It loads on demand, and is freed with this object.

    Its methods raise RuntimeError for LiteRT's errors, and GraphlabError for all others.
    """

    def __init__(self, subgraph: Subgraph, graph: ir.Graph, settings: InterpreterSettings) -> None:
        # LiteRT would search the working directory for a library that implements a Flex op.
        if message := describe_missing_kernels(subgraph.nodes, settings.kernels == "xnnpack"):
            raise RunError(message, FailureCause.MISSING_KERNEL)
        self._subgraph = subgraph
        self._graph = graph
        self._settings = settings
        self._has_state = has_state(subgraph.nodes)
        self._id = next(_FILE_IDS)
        weakref.finalize(self, _RELEASED_FILE_IDS.append, self._id)

    def run_calls(
        self, calls: Sequence[Sequence[np.ndarray]], timeout_seconds: float | None = None
    ) -> list[np.ndarray]:
        """The outputs of the last of `calls`. The first starts from the initial state."""
        return self._call_worker(
            "run_calls", calls, self._has_state, timeout_seconds=timeout_seconds
        )

    def time_calls(self, inputs: Sequence[np.ndarray], call_count: int) -> list[float]:
        return self._call_worker("time_calls", inputs, call_count)

    def infer_output_shapes(self) -> list[list[int]]:
        """For the declared input shapes. A shape that depends on data stays as it is declared."""
        return self._call_worker("infer_output_shapes")

    def _call_worker(
        self, function_name: str, *arguments: object, timeout_seconds: float | None = None
    ) -> Any:
        while True:
            result = _WORKER.call_function(
                function_name, self._id, *arguments, timeout_seconds=timeout_seconds
            )
            if result is not None:
                return result
            self._load_file()

    def _load_file(self) -> None:
        contents = serialize_subgraph(self._subgraph, self._graph)
        # A finalizer may append at any time, so the list is not copied and then cleared.
        released_ids = [_RELEASED_FILE_IDS.pop() for _ in range(len(_RELEASED_FILE_IDS))]
        resolver_name = RESOLVER_BY_KERNELS[self._settings.kernels]
        try:
            _WORKER.call_function(
                "load_file", self._id, contents, resolver_name, self._settings.threads, released_ids
            )
        except RuntimeError as error:
            if any(message in str(error) for message in _MISSING_KERNEL_MESSAGES):
                message = f"LiteRT has no kernel for an op, or for its version: {error}"
                raise RunError(message, FailureCause.MISSING_KERNEL) from None
            raise
