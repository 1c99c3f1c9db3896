"""Run layers in ncnn. That happens in a worker process, because ncnn can crash."""

import functools
import importlib.util
import itertools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.display import iterate_with_progress
from graphlab.errors import GraphlabError, import_optional_dependency
from graphlab.formats.ncnn import layers, param_file, writer
from graphlab.formats.ncnn.bin_file import encode_buffer
from graphlab.formats.ncnn.buffers import get_layer_buffers
from graphlab.formats.ncnn.shapes.blob_shape import MAX_RANK
from graphlab.formats.ncnn.shapes.inference import infer_output_shapes
from graphlab.model import Kernel, KernelTiming, Model, Recording, Timings
from graphlab.model.runtime import (
    FullGraphRecording,
    FunctionSession,
    GraphRuntime,
    GraphSession,
    OpRuntime,
    validate_thread_count,
)
from graphlab.model.types import MACHINE_EPSILONS
from graphlab.system.worker_process import WorkerProcess

_NetOptions = Mapping[str, int]
"""The fields of `ncnn.Option` to set, by name."""
_NetFiles = tuple[str, bytes]
"""The contents of a .param file and a .bin file."""

_BLOB_DTYPES = ("float32", "int32", "int8")
_WINOGRAD_EPSILON = 2.0**-17
"""Winograd's transforms amplify float32's rounding error to about this much."""

_WORKER = WorkerProcess(Path(__file__).with_name("worker.py"), "ncnn")
_NET_IDS = itertools.count()
_RELEASED_NET_IDS: list[int] = []
"""The nets that the worker frees when it next loads one."""


def is_installed() -> bool:
    return importlib.util.find_spec("ncnn") is not None


class NcnnRuntime(OpRuntime, GraphRuntime):
    """Runs the full graph as one net, or each layer as a net of its own.

    Args:
        model: A graph of ncnn layers.
        fp16: Whether to store and compute in float16, where the processor supports it.
        bf16: Whether to store blobs in bfloat16.
        packing: Whether to interleave channels for vector instructions.
        winograd: Whether to allow Winograd convolutions.
        threads: The number of threads, or 0 for one per core.

    Raises:
        GraphlabError: If `threads` is not an integer from 0 to 1024.
    """

    name = "ncnn"

    def __init__(
        self,
        model: ir.Model,
        *,
        fp16: bool = False,
        bf16: bool = False,
        packing: bool = False,
        winograd: bool = False,
        threads: int = 0,
    ) -> None:
        super().__init__(model)
        validate_thread_count(threads)
        self.options: dict[str, int] = {
            "use_fp16_packed": bool(fp16),
            "use_fp16_storage": bool(fp16),
            "use_fp16_arithmetic": bool(fp16),
            "use_bf16_packed": bool(bf16),
            "use_bf16_storage": bool(bf16),
            "use_packing_layout": bool(packing),
            "use_winograd_convolution": bool(winograd),
            "lightmode": False,  # it would free intermediate blobs
            "openmp_blocktime": 0,  # spinning threads would take cores from the notebook's process
        }
        if threads:
            self.options["num_threads"] = threads

        if bf16:
            self.machine_epsilon = MACHINE_EPSILONS["bfloat16"]
        elif fp16:
            self.machine_epsilon = MACHINE_EPSILONS["float16"]
        elif winograd:
            self.machine_epsilon = _WINOGRAD_EPSILON

    def create_kernel(self, node: ir.Node) -> Kernel:
        return _LayerKernel(node, self.options)

    def start_recording(self, feeds: Mapping[str, Any]) -> Recording | None:
        # A replay would skip the range check on an Embed layer's indices.
        has_embedding = any(node.op_type == "Embed" for node in self.ir.graph)
        if self.machine_epsilon or has_embedding:
            return None
        return FullGraphRecording(self.ir.graph, self.run_full_graph)

    def open_session(self, model: Model) -> GraphSession:
        return FunctionSession(model.name, self.run_full_graph)

    def run_full_graph(self, feeds: Mapping[str, Any]) -> list[Any]:
        """The outputs for `feeds` in graph order, from one run of the whole net."""
        output_names = [value.name for value in self.ir.graph.outputs]
        return self._full_graph_net.call_function("run_net", dict(feeds), output_names)

    @functools.cached_property
    def _full_graph_net(self) -> _RemoteNet:
        return _create_graph_net(self.ir.graph, self.options | {"lightmode": True})

    def profile_model(
        self, model: Model, feeds: Mapping[str, Any], warmup: int, runs: int
    ) -> Timings:
        net = _create_graph_net(model.graph, self.options)
        nodes = [node for node in model.graph if node.outputs]
        blob_names = [node.outputs[0].name for node in nodes]
        durations_by_run = []
        for _ in iterate_with_progress(range(warmup + runs), "Profiling"):
            durations_by_run.append(net.call_function("time_layers", dict(feeds), blob_names))

        durations_by_node = np.array(durations_by_run)[warmup:].T
        kernels = []
        for node, durations_ms in zip(nodes, durations_by_node.tolist(), strict=True):
            kernels.append(KernelTiming(str(node.name), node.op_type, [node], node, durations_ms))
        return Timings("a clock around each layer of the whole net, inside ncnn's process", kernels)


class _RemoteNet:
    """A net in the worker process. It is loaded on demand, and freed after this object is."""

    def __init__(self, serialize_net: Callable[[], _NetFiles], options: _NetOptions) -> None:
        if not is_installed():
            import_optional_dependency("ncnn", extra="ncnn")
        self._serialize_net = serialize_net
        self._options = options
        self._id = next(_NET_IDS)
        weakref.finalize(self, _RELEASED_NET_IDS.append, self._id)

    def call_function(self, function_name: str, *arguments: object) -> Any:
        """Call a function of the worker, which returns None if it has not loaded this net."""
        while True:
            result = _WORKER.call_function(function_name, self._id, *arguments)
            if result is not None:
                return result
            self._load_net()

    def _load_net(self) -> None:
        # A finalizer may append at any time, so the list is not copied and then cleared.
        released_ids = [_RELEASED_NET_IDS.pop() for _ in range(len(_RELEASED_NET_IDS))]
        param_text, weights = self._serialize_net()
        _WORKER.call_function(
            "load_net", self._id, param_text, weights, self._options, released_ids
        )


def _create_graph_net(graph: ir.Graph, options: _NetOptions) -> _RemoteNet:
    def serialize_graph() -> _NetFiles:
        return writer.format_graph(graph), b"".join(writer.encode_weights(graph))

    return _RemoteNet(serialize_graph, options)


class _LayerKernel:
    """Runs one layer as a net of its own, which is loaded again if a weight is replaced."""

    def __init__(self, node: ir.Node, options: _NetOptions) -> None:
        self._node = node
        self._options = options
        self._cache: tuple[Sequence[np.ndarray], _RemoteNet] | None = None
        """The weights of the last call, and the net that holds them."""

    def __call__(self, *arrays: np.ndarray) -> Sequence[np.ndarray]:
        node = self._node
        if not layers.is_built_in(node.op_type):
            raise GraphlabError(
                f"{node.op_type} is a custom layer, whose code is in the app that registers it. "
                "Step only as far as this layer, or cut the rest out with model.extract."
            )
        blob_count = len(arrays) - len(get_layer_buffers(node))
        blobs = arrays[:blob_count]
        weights = arrays[blob_count:]
        _check_input_blobs(node, blobs)
        if node.op_type == "Split":
            return [blobs[0]] * len(node.outputs)

        feeds = {f"in{index}": blob for index, blob in enumerate(blobs)}
        output_names = [f"out{index}" for index in range(len(node.outputs))]
        net = self._get_net(list(feeds), output_names, weights)
        return net.call_function("run_net", feeds, output_names)

    def _get_net(
        self, input_names: list[str], output_names: list[str], weights: Sequence[np.ndarray]
    ) -> _RemoteNet:
        if self._cache is not None:
            cached_weights, net = self._cache
            if all(map(operator.is_, weights, cached_weights, strict=False)):
                return net
        serialize_net = functools.partial(
            _serialize_single_layer, self._node, input_names, output_names, weights
        )
        net = _RemoteNet(serialize_net, self._options)
        self._cache = (weights, net)
        return net


def _check_input_blobs(node: ir.Node, blobs: Sequence[np.ndarray]) -> None:
    """Raise ValueError for inputs on which ncnn would crash, or silently give wrong results."""
    for blob in blobs:
        if blob.dtype.name not in _BLOB_DTYPES or blob.ndim > MAX_RANK:
            raise ValueError("ncnn takes blobs of float32, with at most four axes")
    infer_output_shapes(node, [blob.shape or (1,) for blob in blobs])
    if node.op_type == "Embed":
        indices = blobs[0]
        row_count = layers.LayerParams(node).input_dim
        if not 0 <= indices.min() <= indices.max() < row_count:
            raise ValueError(f"An index is outside its table of {row_count} rows")


def _serialize_single_layer(
    node: ir.Node, input_names: list[str], output_names: list[str], weights: Sequence[np.ndarray]
) -> _NetFiles:
    lines = [f"Input {name} 0 1 {name}" for name in input_names]
    lines.append(writer.format_layer_line(node, "layer", input_names, output_names))
    param_text = param_file.format_param_file(lines, len(input_names) + len(output_names))
    encoded_buffers = map(encode_buffer, get_layer_buffers(node), weights, strict=False)
    return param_text, b"".join(encoded_buffers)
