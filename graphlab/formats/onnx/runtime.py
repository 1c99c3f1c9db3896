"""ONNX Runtime as a `Runtime`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

from graphlab.errors import FailureCause, GraphlabError, format_name_suggestion
from graphlab.formats.onnx import control_flow, fusion, graph_optimization, sessions, single_op
from graphlab.formats.onnx.full_graph import OnnxSession
from graphlab.formats.onnx.kernels import KernelContext, OpKernel
from graphlab.formats.onnx.replay import BoundRecording, is_bindable
from graphlab.formats.onnx.weights import to_array
from graphlab.model import Kernel, Model, Recording, Timings
from graphlab.model.control_flow import ControlFlow
from graphlab.model.graph import get_output_values
from graphlab.model.runtime import (
    Fusions,
    GraphRuntime,
    GraphSession,
    OpRuntime,
    validate_thread_count,
)

_SATURATING_INPUTS = {
    "QLinearConv": (3, 5),
    "QLinearMatMul": (3, 5),
    "QGemm": (3, 5),
    "ConvInteger": (1, 3),
    "MatMulInteger": (1, 3),
}
"""For each op type, the indices of the weight and of its zero point."""
_RUNNING_MEAN_INPUT = 3


class OnnxRuntime(OpRuntime, GraphRuntime):
    """Runs single ops in this process, and full graphs in a worker process.

    Args:
        model: The graph to run.
        optimization: "none", "basic", "extended" or "all". By default, single ops run as the file
            has them, and a full graph runs with "all", as in a default session.
        threads: The thread count of one op, or 0 for one thread per core.
        provider: The execution provider, such as "CUDAExecutionProvider".

    Raises:
        GraphlabError: An option has an invalid value, or `provider` is not installed.
    """

    name = "onnxruntime"
    saturation_message = (
        "ONNX Runtime's sums of uint8 by int8 products saturate at 16 bits on this processor, "
        "which lacks VNNI. Quantise with int8 activations, or with 7-bit weights (reduce_range)"
    )

    def __init__(
        self,
        model: ir.Model,
        *,
        optimization: str | None = None,
        threads: int = 0,
        provider: str = sessions.CPU_PROVIDER,
    ) -> None:
        super().__init__(model)
        level = "none" if optimization in (None, "disable", "disabled") else optimization
        self.settings = sessions.SessionSettings(level, threads, provider)
        _validate_settings(self.settings)
        self._op_settings = dataclasses.replace(self.settings, optimization="none")
        self._full_graph_settings = self.settings
        if optimization is None:
            self._full_graph_settings = dataclasses.replace(self.settings, optimization="all")
        self._kernel_context = KernelContext(model, self._op_settings)
        self._optimized_model: Model | None = None

    def create_kernel(self, node: ir.Node) -> Kernel:
        return OpKernel(self._kernel_context, node)

    def find_control_flow(self, node: ir.Node) -> ControlFlow | None:
        return control_flow.find_control_flow(self.ir, node)

    def is_random(self, node: ir.Node) -> bool:
        return single_op.is_random(self.ir, node)

    def get_saturating_inputs(self, node: ir.Node) -> Sequence[int]:
        return _SATURATING_INPUTS.get(node.op_type, ())

    def load_weight(self, tensor: ir.TensorProtocol) -> Any:
        return to_array(tensor)

    def describe_error(self, error: Exception) -> str:
        return sessions.summarize_error(error)

    def classify_error(self, error: Exception) -> FailureCause:
        return sessions.classify_error(error, default=super().classify_error(error))

    def start_recording(self, feeds: Mapping[str, Any]) -> Recording | None:
        if self.settings.provider != sessions.CPU_PROVIDER:
            return None
        if not all(map(is_bindable, feeds.values())):
            return None
        return BoundRecording(self.ir, feeds)

    def open_session(self, model: Model) -> GraphSession:
        return OnnxSession(model, self._full_graph_settings)

    def trace_fusions(self, model: Model) -> Fusions | None:
        if self._full_graph_settings.optimization == "none":
            return None
        optimized_model = self._optimize_model(model, self._full_graph_settings)
        covered_ops = {}
        coverages = fusion.map_kernels_to_nodes(model.graph, optimized_model.graph)
        for kernel, ops, nearest_op in coverages:
            covered_ops[str(kernel.name)] = [str(op.name) for op in ops or [nearest_op]]
        return Fusions(optimized_model, covered_ops)

    def find_state(self) -> list[str]:
        """ONNX Runtime updates the statistics of a batch norm in training mode in place."""
        names = []
        for node in self.ir.graph:
            if node.op_type == "BatchNormalization" and len(get_output_values(node)) > 1:
                names += [str(value.name) for value in node.inputs[_RUNNING_MEAN_INPUT:] if value]
        return names

    def get_optimized_model(self, model: Model) -> Model:
        if self.settings.optimization == "none":
            return model
        if self._optimized_model is None:
            self._optimized_model = self._optimize_model(model, self.settings)
        return self._optimized_model

    def profile_model(
        self, model: Model, feeds: Mapping[str, Any], warmup: int, runs: int
    ) -> Timings:
        return graph_optimization.profile_model(model, self.settings, feeds, warmup, runs)

    def _optimize_model(self, model: Model, settings: sessions.SessionSettings) -> Model:
        """The optimized graph, on a runtime that does not optimize it again."""
        optimized_model = graph_optimization.optimize_model(model, settings)
        return optimized_model.on(self.name, **dataclasses.asdict(self._op_settings))


def _validate_settings(settings: sessions.SessionSettings) -> None:
    if settings.optimization not in sessions.OPTIMIZATION_LEVELS:
        suggestion = format_name_suggestion(settings.optimization, sessions.OPTIMIZATION_LEVELS)
        raise GraphlabError(f"Unknown optimization {settings.optimization!r}. {suggestion}")
    validate_thread_count(settings.threads)
    available_providers = ort.get_available_providers()
    if settings.provider not in available_providers:
        suggestion = format_name_suggestion(settings.provider, available_providers)
        raise GraphlabError(f"Provider {settings.provider!r} is not available. {suggestion}")
