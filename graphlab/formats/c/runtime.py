"""Compile the generated calls, and run them one by one or together in a worker process."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.display import iterate_with_progress
from graphlab.formats.c import calls, compiler
from graphlab.formats.c.source import SourceGenerator, generate_kernels, make_identifier
from graphlab.model import (
    GraphRuntime,
    GraphSession,
    Kernel,
    KernelTiming,
    Model,
    OpRuntime,
    Recording,
    Timings,
)
from graphlab.model.runtime import FullGraphRecording, FunctionSession
from graphlab.system.worker_process import WorkerProcess

_WORKER = WorkerProcess(Path(__file__).with_name("worker.py"), "The compiled code")
_MODEL_IDS = itertools.count()

_TIMER_SOURCE = """#include <time.h>
/* Milliseconds since the last call. */
static __attribute__((noinline)) float read_timer(void) {
    static struct timespec now;
    struct timespec previous = now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (now.tv_sec - previous.tv_sec) * 1e3 + (now.tv_nsec - previous.tv_nsec) * 1e-6;
}"""


class CRuntime(OpRuntime, GraphRuntime):
    name = "c"

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self._model_id = next(_MODEL_IDS)

    def create_kernel(self, node: ir.Node) -> Kernel:
        def run_layer(*arrays: np.ndarray) -> Sequence[np.ndarray]:
            _check_input_sizes(node, arrays)
            library_path, function_name = self._locate_layer_function(node)
            inputs = _convert_inputs(node.inputs, arrays)
            output_types = _get_array_types(node.outputs)
            return _WORKER.call_function(
                "call_with_pointer_array", library_path, function_name, inputs, output_types
            )

        return run_layer

    def start_recording(self, feeds: Mapping[str, Any]) -> Recording:
        return FullGraphRecording(self.ir.graph, self.run_full_graph)

    def open_session(self, model: Model) -> GraphSession:
        return FunctionSession(model.name, self.run_full_graph)

    def run_full_graph(self, feeds: Mapping[str, Any]) -> list[Any]:
        _, outputs = self._run_with_timer(feeds)
        return outputs

    def profile_model(
        self, model: Model, feeds: Mapping[str, Any], warmup: int, runs: int
    ) -> Timings:
        durations_ms = np.zeros((warmup + runs, len(model.graph)))
        for run_index in iterate_with_progress(range(warmup + runs), "Profiling"):
            durations_ms[run_index], _ = self._run_with_timer(feeds)
        kernels = [
            KernelTiming(str(node.name), node.op_type, [node], node, layer_durations.tolist())
            for node, layer_durations in zip(model.graph, durations_ms[warmup:].T, strict=True)
        ]
        return Timings("a clock between the calls of the compiled network", kernels)

    def _locate_layer_function(self, node: ir.Node) -> tuple[str, str]:
        if node in self._layer_indices:
            return self._library_path, f"layer_{self._layer_indices[node]}"
        # A diff tries changed copies of a layer, and each needs a library of its own.
        source = generate_kernels([node]) + _generate_layer_function(node, "layer")
        return str(compiler.get_or_build_library(source)), "layer"

    def _run_with_timer(self, feeds: Mapping[str, Any]) -> tuple[np.ndarray, list[Any]]:
        """Returns each layer's duration in milliseconds, and the outputs."""
        graph = self.ir.graph
        inputs = _convert_inputs(graph.inputs, [feeds[str(value.name)] for value in graph.inputs])
        output_types = [("float32", (len(graph),)), *_get_array_types(graph.outputs)]
        arguments = (self._library_path, "network", inputs, output_types, self._model_id)
        while (results := _WORKER.call_function("call_with_pointer_array", *arguments)) is None:
            weights = b"".join(self._generator.serialize_weights())
            _WORKER.call_function("store_weights", self._model_id, weights)
        durations_ms, *outputs = results
        return durations_ms, outputs

    @functools.cached_property
    def _layer_indices(self) -> dict[ir.Node, int]:
        return {node: index for index, node in enumerate(self.ir.graph)}

    @functools.cached_property
    def _generator(self) -> SourceGenerator:
        return SourceGenerator(self.ir.graph, "net", "")

    @functools.cached_property
    def _library_path(self) -> str:
        return str(compiler.get_or_build_library("\n".join(self._generate_library_source())))

    def _generate_library_source(self) -> Iterator[str]:
        """The calls and the arena of net.c. The weights are passed in, which compiles faster."""
        graph = self.ir.graph
        yield self._generator.generate_kernels()
        yield _TIMER_SOURCE
        yield self._generator.declare_arena()
        for node, index in self._layer_indices.items():
            yield _generate_layer_function(node, f"layer_{index}")
        output_names = [f"out{index}" for index in range(len(graph.outputs))]
        input_names = [f"in{index}" for index in range(len(graph.inputs))]
        yield "int network(void **arrays) {"
        for index, name in enumerate(["durations", *output_names, *input_names, "weights"]):
            pointee_type = "float" if name in ("durations", "weights") else "void"
            yield f"    {pointee_type} *{name} = arrays[{index}];"
        yield f"    memset(durations, 0, {len(graph)} * sizeof *durations);"
        yield "    read_timer();"
        yield from self._generator.generate_statements("durations[{}] += read_timer();")
        yield "}" if self._generator.returns_status else "    return 0;\n}"


class SavedFileRuntime(CRuntime):
    """Runs the full graph from a saved .c file, as the user's compiler builds it."""

    def __init__(self, model: ir.Model, path: Path) -> None:
        super().__init__(model)
        self._saved_library_path = str(compiler.build_saved_file(path))
        self._function_name = f"{make_identifier(path.stem)}_run"

    def run_full_graph(self, feeds: Mapping[str, Any]) -> list[Any]:
        graph = self.ir.graph
        return _WORKER.call_function(
            "call_network",
            self._saved_library_path,
            self._function_name,
            _convert_inputs(graph.inputs, [feeds[str(value.name)] for value in graph.inputs]),
            _get_array_types(graph.outputs),
            calls.uses_status(graph),
        )


def _get_array_types(values: Sequence[ir.Value]) -> list[tuple[str, tuple[int, ...]]]:
    return [(calls.get_dtype_name(value), calls.get_shape(value)) for value in values]


def _convert_inputs(values: Sequence[ir.Value | None], arrays: Sequence[Any]) -> list[np.ndarray]:
    """The compiled code reads each array as the type that it was generated for."""
    pairs = zip(filter(None, values), arrays, strict=True)
    return [np.asarray(array, calls.get_dtype_name(value)) for value, array in pairs]


def _check_input_sizes(node: ir.Node, arrays: Sequence[np.ndarray]) -> None:
    """The compiled code has its sizes built in, and would read past a shorter array."""
    for value, array in zip(node.inputs, arrays, strict=True):
        if value is None or not (value.producer() or value.shape):
            continue
        expected_size = calls.count_elements(value)
        if array.size != expected_size:
            raise ValueError(f"It was generated for {expected_size:,} numbers in {value.name!r}")


def _generate_layer_function(node: ir.Node, name: str) -> str:
    input_pointers = [f"arrays[{index + 1}]" for index in range(len(node.inputs))]
    call = calls.format_call(node, "arrays[0]", input_pointers)
    statement = f"{call.start} {call.struct_argument}"
    if calls.uses_status([node]):
        return f"int {name}(void **arrays) {{ status = 0; {statement} return status; }}"
    return f"int {name}(void **arrays) {{ {statement} return 0; }}"
