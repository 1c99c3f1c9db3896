"""LiteRT as a `Runtime`."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from graphlab.display import iterate_with_progress
from graphlab.errors import (
    FailureCause,
    GraphlabError,
    RunError,
    WorkerCrashError,
    format_name_suggestion,
)
from graphlab.execution.program import Program, ValueStore
from graphlab.formats.tflite import buffers, control_flow, kernels, variables
from graphlab.formats.tflite.interpreter import (
    RESOLVER_BY_KERNELS,
    InterpreterSettings,
    RemoteInterpreter,
)
from graphlab.formats.tflite.records import is_built_in_op
from graphlab.formats.tflite.writer import Subgraph
from graphlab.model import Kernel, KernelTiming, Model, Recording, Timings
from graphlab.model.control_flow import ControlFlow
from graphlab.model.graph import get_input_values, walk_nodes
from graphlab.model.runtime import (
    FullGraphRecording,
    GraphRuntime,
    GraphSession,
    OpRuntime,
    validate_thread_count,
)


class LiteRtGraphRuntime(GraphRuntime):
    """Runs the full graph in one interpreter, from its initial state.

    Args:
        model: A graph of TFLite ops.
        kernels: "xnnpack" for the default delegate, "builtin" for the interpreter's own optimized
            kernels, or "reference" for its plain ones.
        threads: The thread count. LiteRT's default is 1, and 0 means one per core.

    Raises:
        GraphlabError: An option has an invalid value.
    """

    name = "litert-graph"

    def __init__(self, model: ir.Model, *, kernels: str = "xnnpack", threads: int = 1) -> None:
        super().__init__(model)
        if kernels not in list(RESOLVER_BY_KERNELS):
            suggestion = format_name_suggestion(kernels, RESOLVER_BY_KERNELS)
            raise GraphlabError(f"Unknown kernels={kernels!r}. {suggestion}")
        validate_thread_count(threads)
        self.settings = InterpreterSettings(kernels, threads or os.process_cpu_count() or 1)

    def open_session(self, model: Model) -> GraphSession:
        return _Session(model.name, model.graph, self.settings)

    def find_state(self) -> list[str]:
        return variables.list_state_names(self.ir.graph)

    def run_calls(self, calls: Sequence[Mapping[str, Any]]) -> list[Any] | None:
        if not self.find_state():
            return None
        return _Session("The model", self.ir.graph, self.settings).run_calls(calls)


class LiteRtRuntime(LiteRtGraphRuntime, OpRuntime):
    """Also runs each op in an interpreter of its own. The options are the same."""

    name = "litert"

    def create_kernel(self, node: ir.Node) -> Kernel:
        if node is self._indivisible_op:
            return _raise_indivisible_error
        return kernels.create_kernel(node, self.ir.graph, self.settings)

    @functools.cached_property
    def _indivisible_op(self) -> ir.Node | None:
        """The op of the main graph at which an op-by-op run must stop."""
        inner_node = variables.find_indivisible_op(self.ir.graph)
        if inner_node is None:
            return None
        return next(node for node in self.ir.graph if inner_node in walk_nodes([node]))

    def find_control_flow(self, node: ir.Node) -> ControlFlow | None:
        return None if node is self._indivisible_op else control_flow.find_control_flow(node)

    def is_random(self, node: ir.Node) -> bool:
        return is_built_in_op(node, *variables.RANDOM_OP_TYPES)

    def load_weight(self, tensor: ir.TensorProtocol) -> Any:
        return buffers.load_array(tensor)

    def get_mutated_values(self, node: ir.Node) -> list[ir.Value]:
        return get_input_values(node)[:1] if is_built_in_op(node, "ASSIGN_VARIABLE") else []

    def start_recording(self, feeds: Mapping[str, Any]) -> Recording | None:
        if any(map(self.is_random, walk_nodes(self.ir.graph))):
            return None
        session = _Session("The model", self.ir.graph, self.settings)
        return FullGraphRecording(self.ir.graph, session.run_graph)

    def profile_model(
        self, model: Model, feeds: Mapping[str, Any], warmup: int, runs: int
    ) -> Timings:
        program = Program.from_model(model)
        values = ValueStore(program, feeds)
        instructions = iterate_with_progress(program.compute_instructions, "Profiling")
        timings = []
        for instruction in program.execute_instructions(values, instructions, free=True):
            node, kernel = instruction.node, instruction.kernel
            durations_ms = [0.0] * runs
            if isinstance(kernel, kernels.OpKernel) and not kernel.is_weight_decoder:
                arrays = [values[value] for value in instruction.inputs]
                durations_ms = kernel.time_calls(arrays, warmup + runs)[warmup:]
            timings.append(KernelTiming(str(node.name), node.op_type, [node], node, durations_ms))
        method = f"a clock around each op alone, inside LiteRT's process ({self.settings.kernels})"
        return Timings(method, timings)


class _Session(GraphSession):
    def __init__(self, model_name: str, graph: ir.Graph, settings: InterpreterSettings) -> None:
        self._model_name = model_name
        self._input_names = [str(value.name) for value in graph.inputs]
        try:
            self._interpreter = RemoteInterpreter(Subgraph.from_graph(graph), graph, settings)
        except RunError as error:
            raise RunError(f"{model_name}: {error}", error.cause) from None

    def run_graph(
        self, feeds: Mapping[str, Any], timeout_seconds: float | None = None
    ) -> list[Any]:
        return self.run_calls([feeds], timeout_seconds)

    def run_calls(
        self, calls: Sequence[Mapping[str, Any]], timeout_seconds: float | None = None
    ) -> list[Any]:
        inputs = [[feeds[name] for name in self._input_names] for feeds in calls]
        cause = FailureCause.INPUTS
        try:
            return self._interpreter.run_calls(inputs, timeout_seconds)
        except WorkerCrashError as error:
            description = f"it crashed ({error.reason})"
        except RunError as error:
            description, cause = str(error), error.cause
        except RuntimeError as error:
            description = str(error)
        raise RunError(
            f"{self._model_name}: LiteRT cannot run the full graph: {description.rstrip('.')}. "
            "Use gl.step to find the op.",
            cause,
        )


def _raise_indivisible_error(*arrays: Any) -> Sequence[Any]:
    raise RunError(
        "It shares state or a tensor list with other ops, so it cannot run alone. "
        f'Use model.on("{LiteRtGraphRuntime.name}"), which runs the full graph.',
        FailureCause.MISSING_KERNEL,
    )
