"""The functions that `interpreter` calls in the worker process."""

import sys
import time
from collections import OrderedDict
from typing import Any

import numpy as np

# LiteRT imports this SDK for an NPU if it is installed, and that may load OpenVINO's telemetry.
sys.modules["ai_edge_litert_sdk_intel"] = None  # type: ignore[assignment]

from ai_edge_litert.interpreter import Interpreter, OpResolverType  # noqa: E402

_MAX_CACHE_BYTES = 2**28
"""The size of the files, inputs and outputs of all loaded interpreters, except the last."""
_MILLISECONDS_PER_SECOND = 1000


class _LoadedFile:
    def __init__(self, contents: bytes, resolver_name: str, thread_count: int) -> None:
        self.interpreter = Interpreter(
            model_content=contents,
            num_threads=thread_count,
            experimental_op_resolver_type=OpResolverType[resolver_name],
        )
        self.input_indices = [item["index"] for item in self.interpreter.get_input_details()]
        self.output_indices = [item["index"] for item in self.interpreter.get_output_details()]
        self.file_size = len(contents)
        self.tensor_size = 0
        self._input_shapes: list[tuple[int, ...]] | None = None

    def set_inputs(self, inputs: list[np.ndarray]) -> None:
        shapes = [array.shape for array in inputs]
        if shapes != self._input_shapes:
            self._input_shapes = None  # in case the allocation fails
            for index, shape in zip(self.input_indices, shapes, strict=True):
                self.interpreter.resize_tensor_input(index, shape)
            self.interpreter.allocate_tensors()
            self._input_shapes = shapes
        for index, array in zip(self.input_indices, inputs, strict=True):
            if array.size:  # an empty tensor has no memory to copy to
                self.interpreter.set_tensor(index, _encode_strings(array))

    def run_call(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        self.set_inputs(inputs)
        self.interpreter.invoke()
        outputs = list(map(self._read_output, self.output_indices))
        self.tensor_size = sum(array.nbytes for array in (*inputs, *outputs))
        return outputs

    def _read_output(self, index: int) -> np.ndarray:
        try:
            return _decode_strings(np.asarray(self.interpreter.get_tensor(index)))
        except ValueError:
            details = self.interpreter.get_output_details()[self.output_indices.index(index)]
            if 0 not in details["shape"]:
                raise
            return np.zeros(details["shape"], details["dtype"])


_FILES_BY_ID: OrderedDict[int, _LoadedFile] = OrderedDict()
"""The least recently used is first."""


def load_file(
    file_id: int, contents: bytes, resolver_name: str, thread_count: int, released_ids: list[int]
) -> None:
    for released_id in released_ids:
        _FILES_BY_ID.pop(released_id, None)
    cached_size = sum(file.file_size + file.tensor_size for file in _FILES_BY_ID.values())
    while cached_size > _MAX_CACHE_BYTES:
        _, evicted_file = _FILES_BY_ID.popitem(last=False)
        cached_size -= evicted_file.file_size + evicted_file.tensor_size
    _FILES_BY_ID[file_id] = _LoadedFile(contents, resolver_name, thread_count)


# Each function below returns None if the file is not loaded, as after an eviction or a crash.


def run_calls(file_id: int, calls: list[list[np.ndarray]], has_state: bool) -> Any:
    """The outputs of the last of `calls`. After an error, or with state, the file is unloaded."""
    file = _FILES_BY_ID.pop(file_id, None)
    if file is None:
        return None
    for inputs in calls:
        outputs = file.run_call(inputs)
    if not has_state:
        _FILES_BY_ID[file_id] = file
    return outputs


def time_calls(file_id: int, inputs: list[np.ndarray], call_count: int) -> list[float] | None:
    """The milliseconds of each call, without the copies of the inputs and outputs."""
    file = _FILES_BY_ID.pop(file_id, None)
    if file is None:
        return None
    durations_ms = []
    for _ in range(call_count):
        file.set_inputs(inputs)
        start = time.perf_counter()
        file.interpreter.invoke()
        durations_ms.append((time.perf_counter() - start) * _MILLISECONDS_PER_SECOND)
    return durations_ms


def infer_output_shapes(file_id: int) -> list[list[int]] | None:
    file = _FILES_BY_ID.pop(file_id, None)
    if file is None:
        return None
    file.interpreter.allocate_tensors()
    return [item["shape"].tolist() for item in file.interpreter.get_output_details()]


def _encode_strings(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind != "O":
        return array
    texts = [
        text if isinstance(text, bytes) else text.encode(errors="surrogateescape")
        for text in array.flat
    ]
    return np.array(texts, object).reshape(array.shape)


def _decode_strings(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "OS":
        return array
    texts = [text.decode(errors="surrogateescape") for text in array.flat]
    return np.array(texts, object).reshape(array.shape)
