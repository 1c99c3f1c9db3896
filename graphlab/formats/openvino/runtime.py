"""OpenVINO as a `Runtime`."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from graphlab.errors import GraphlabError, format_name_suggestion
from graphlab.formats.openvino import profiling, session
from graphlab.formats.openvino.session import CompiledKernel, DeviceSettings, OpenVinoSession
from graphlab.model import Model, Timings
from graphlab.model.runtime import GraphRuntime, GraphSession, validate_thread_count
from graphlab.model.types import MACHINE_EPSILONS

_DTYPE_BY_PRECISION = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}
_INDEX_PRECISIONS = ("i32", "i64", "boolean")
_PRECISION_PROPERTY = "INFERENCE_PRECISION_HINT"


class OpenVinoRuntime(GraphRuntime):
    """Compiles and runs the full graph, in a worker process.

    Args:
        model: An ONNX graph.
        precision: "f32", "bf16" or "f16". By default OpenVINO chooses, as it does in an app:
            bfloat16 on a processor that has instructions for it.
        threads: The thread count on a CPU, or 0 for OpenVINO's default.
        device: The name of an OpenVINO device.
        config: Further properties for `compile_model`.

    Raises:
        GraphlabError: OpenVINO is not installed, or rejects an option.
    """

    name = "openvino"
    format_keys = ("onnx",)
    has_declared_precision = True

    def __init__(
        self,
        model: ir.Model,
        *,
        precision: str | None = None,
        threads: int = 0,
        device: str = "CPU",
        config: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(model)
        session.require_installed()
        validate_thread_count(threads)
        properties = _validate_config(config)
        if precision is not None:
            properties[_PRECISION_PROPERTY] = _parse_precision(precision)
        if threads:
            properties["INFERENCE_NUM_THREADS"] = threads
        self.settings = DeviceSettings(str(device), tuple(properties.items()))
        self.precision = session.resolve_precision(self.settings)
        """The float type that OpenVINO really uses, which may not be the requested one."""
        self.machine_epsilon = MACHINE_EPSILONS.get(_get_dtype_name(self.precision), 0.0)
        self._kernels: list[CompiledKernel] = []
        """Those of the latest session."""

    def open_session(self, model: Model) -> GraphSession:
        opened_session = OpenVinoSession(model.ir, model.name, self.settings)
        if model.ir is self.ir:
            self._kernels = opened_session.kernels
        return opened_session

    def profile_model(
        self, model: Model, feeds: Mapping[str, Any], warmup: int, runs: int
    ) -> Timings:
        timings, self._kernels = profiling.time_kernels(model, self.settings, feeds, warmup, runs)
        if not self._kernels and len(model.graph):
            raise GraphlabError(
                f"{model.name}: OpenVINO shows no kernels on device={self.settings.device!r}, so "
                "there is nothing to time. Profile it on another device or runtime."
            )
        return Timings(f"OpenVINO's performance counters. {self.describe_precision()}", timings)

    def describe_precision(self) -> str:
        kernel_counts = self._count_kernels_by_precision()
        is_used = self.precision in kernel_counts or not kernel_counts
        verb = "computed in" if is_used else "was set to"
        text = f"OpenVINO {verb} {_get_dtype_name(self.precision)} on the {self.settings.device}"
        if kernel_counts.keys() - {self.precision}:
            counts = [f"{count:,} {precision}" for precision, count in kernel_counts.most_common()]
            text += f" (kernels: {', '.join(counts)})"
        requested_precision = dict(self.settings.config).get(_PRECISION_PROPERTY)
        if requested_precision is None and self.machine_epsilon:
            text += ', which it chose by itself. For float32, pass precision="f32"'
        elif requested_precision not in (None, self.precision):
            text += f", which does not have the requested {_get_dtype_name(requested_precision)}"
        sources = (*self.ir.graph.inputs, *self.ir.graph.initializers.values())
        if any(value.dtype == ir.DataType.DOUBLE for value in sources):
            text += ". It narrows float64 too"
        return text

    def _count_kernels_by_precision(self) -> Counter[str]:
        """A kernel that replaces no op only converts a layout or a type, so it does not count."""
        precisions = (kernel.precision for kernel in self._kernels if kernel.original_names)
        return Counter(precision for precision in precisions if precision not in _INDEX_PRECISIONS)


def _get_dtype_name(precision: str) -> str:
    return _DTYPE_BY_PRECISION.get(precision, precision)


def _parse_precision(precision: str) -> str:
    """OpenVINO's name for `precision`, which may also be the name of a dtype."""
    for own_name, dtype_name in _DTYPE_BY_PRECISION.items():
        if precision in (own_name, dtype_name):
            return own_name
    suggestion = format_name_suggestion(precision, _DTYPE_BY_PRECISION)
    raise GraphlabError(f"Unknown precision={precision!r}. {suggestion}")


def _validate_config(config: object) -> dict[str, Any]:
    """An OpenVINO object could be neither sent to the worker nor created without telemetry."""
    if config is None:
        return {}
    if isinstance(config, Mapping):
        if all(isinstance(item, str | int | float) for item in (*config, *config.values())):
            return dict(config)
    raise GraphlabError(
        f"config={config!r} must map property names to strings or numbers, "
        'as in {"PERFORMANCE_HINT": "LATENCY"}.'
    )
