"""The two sides of a comparison. Each adapts the same feeds, and runs as its users would run it."""

import contextvars
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.comparison.feeds import adapt_feeds
from graphlab.comparison.output_pairing import Outputs
from graphlab.comparison.runtime_usage import RuntimeUsage
from graphlab.errors import GraphlabError, RunError, get_failure_cause
from graphlab.execution.hooked_run import run_with_hook
from graphlab.execution.inputs import Feeds
from graphlab.execution.running import compute_device_outputs
from graphlab.execution.timeouts import limit_time
from graphlab.model import Format, Model
from graphlab.model.arrays import to_host
from graphlab.model.op_hooks import OpHook
from graphlab.model.runtime import Fusions, GraphRuntime, GraphSession, OpRuntime
from graphlab.system.atomic_files import WriteError


class DeploymentError(RunError):
    """The runtime cannot load the full graph."""


class Subject(ABC):
    name: str
    format: Format

    @property
    @abstractmethod
    def is_eager(self) -> bool:
        """Whether `compute_outputs` is the same as `run_eagerly`."""

    @property
    def is_full_graph_only(self) -> bool:
        """Whether the runtime cannot run single ops, so `run_eagerly` proves nothing about it."""
        return False

    @property
    def is_editable(self) -> bool:
        """Whether the graph of `trace_graph` is the user's own, so that a fix of it applies."""
        return False

    @abstractmethod
    def bind_feeds(self, feeds: Feeds) -> Feeds:
        """Convert `feeds` to this side's form. Raises GraphlabError if they violate its types."""

    def build_arguments(self, feeds: Feeds) -> Any:
        """Return `feeds` as this side's users pass them: a dict by name, or else a tuple."""
        return self.bind_feeds(feeds)

    @abstractmethod
    def compute_outputs(self, feeds: Feeds, timeout_seconds: float | None = None) -> Outputs:
        """Run as deployed. Raises TimeLimitError after `timeout_seconds`."""

    @abstractmethod
    def run_eagerly(self, feeds: Feeds, hook: OpHook | None = None) -> Outputs:
        """Run op by op, with no optimizer or compiler."""

    @abstractmethod
    def find_state(self) -> list[str]:
        """Return the names of the tensors and attributes that a call updates."""

    @abstractmethod
    def run_calls(self, calls: Sequence[Feeds]) -> Outputs:
        """Return the outputs of the last of `calls`. Each sees the state that earlier ones left."""

    @abstractmethod
    def trace_graph(self, feeds: Feeds) -> tuple[Model, Feeds]:
        """Return the graph that computes the outputs for `feeds` op by op, and its own feeds."""

    def close(self) -> None:  # noqa: B027
        """Release the resources that `compute_outputs` holds."""


class GraphSubject(Subject):
    """A `Model`. If its runtime runs only full graphs, the format's own runtime runs single ops."""

    def __init__(self, model: Model, *, is_deployed: bool) -> None:
        """Unless `is_deployed`, the ops run one at a time, if the runtime can do that."""
        self.model = model
        self.format = model.format
        is_default_runtime = model.runtime_name in (None, model.format.get_runtimes()[0].name)
        self.name = model.name if is_default_runtime else f"{model.name} on {model.runtime_name}"
        self.is_deployed = is_deployed or self.is_full_graph_only
        self.feed_source: Model | None = None
        """The graph whose inputs the feeds are, which may be quantized."""
        self.usage = RuntimeUsage()
        self._session: Future[GraphSession | None] | None = None
        self._fallback_model: Model | None = None
        self._first_input_ranks: list[int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_session": None, "_fallback_model": None}

    @property
    def is_eager(self) -> bool:
        return not self.is_deployed

    @property
    def is_full_graph_only(self) -> bool:
        return not isinstance(self.model.runtime, OpRuntime)

    @property
    def runtime_name(self) -> str:
        return self.model.runtime_name or self.model.runtime.name

    @property
    def is_editable(self) -> bool:
        return self._get_op_model().ir is self.model.ir

    @property
    def can_run_ops(self) -> bool:
        """Whether the model's runtime, or else one of its format, can run single ops."""
        return not self.is_full_graph_only or _find_op_runtime(self.format) is not None

    @property
    def has_session(self) -> bool:
        return self._session is not None

    def start_session(self) -> Future[GraphSession | None]:
        """Load the full graph in a thread. That takes seconds, in which the other side can run."""
        if self._session is None:
            self.model.require_valid()
            pool = ThreadPoolExecutor(1)
            self._session = pool.submit(contextvars.copy_context().run, self._open_session)
            pool.shutdown(wait=False)
        return self._session

    def bind_feeds(self, feeds: Feeds) -> Feeds:
        model_feeds = adapt_feeds(feeds, self.model, self.feed_source)
        if not self.format.has_batch_axis:
            ranks = [np.ndim(data) for data in model_feeds.values()]
            if not self._first_input_ranks:
                self._first_input_ranks = ranks
            if ranks != self._first_input_ranks:
                raise GraphlabError(
                    f"{self.name} has no batch axis, and takes one sample at a time."
                )
        return model_feeds

    def compute_outputs(self, feeds: Feeds, timeout_seconds: float | None = None) -> Outputs:
        if self.is_deployed:
            model_feeds = self.bind_feeds(feeds)
            if self.usage.is_interrupted:  # a search caught the interrupt, to report its result
                raise KeyboardInterrupt
            self.usage.test_call_count += 1
            if session := self._wait_for_session():
                return self.collect_outputs(session.run_graph(model_feeds, timeout_seconds))
        with limit_time(timeout_seconds):
            return self.run_eagerly(feeds)

    def run_eagerly(self, feeds: Feeds, hook: OpHook | None = None) -> Outputs:
        op_model, model_feeds = self.trace_graph(feeds)
        if hook is None:
            results = compute_device_outputs(op_model, model_feeds)
        else:
            results = run_with_hook(op_model, model_feeds, hook)
        return self.collect_outputs([results[str(value.name)] for value in op_model.graph.outputs])

    def find_state(self) -> list[str]:
        return self.model.runtime.find_state()

    def run_calls(self, calls: Sequence[Feeds]) -> Outputs:
        results = self.model.runtime.run_calls([self.bind_feeds(feeds) for feeds in calls])
        if results is None:
            return self.compute_outputs(calls[-1])
        return self.collect_outputs(results)

    def trace_graph(self, feeds: Feeds) -> tuple[Model, Feeds]:
        return self._get_op_model(), self.bind_feeds(feeds)

    def restore_runtime(self, model: Model) -> Model:
        """Put `model`, an edited graph of `trace_graph`, on the runtime that is under test."""
        if not self.is_full_graph_only:
            return model
        return dataclasses.replace(
            model,
            runtime_name=self.model.runtime_name,
            runtime_options=self.model.runtime_options,
            cache={},
        )

    def trace_fusions(self) -> Fusions | None:
        """Return what the runtime's optimizer makes of the graph of `trace_graph`, if anything."""
        model = self.model if self.is_full_graph_only else self._get_op_model()
        runtime = model.runtime
        return runtime.trace_fusions(model) if isinstance(runtime, GraphRuntime) else None

    def close(self) -> None:
        future = self._session
        self._session = None
        if future is None or future.exception() is not None:
            return
        if session := future.result():
            session.close()

    def collect_outputs(self, results: list[Any]) -> Outputs:
        """Build `Outputs` from `results`, which has the data of each graph output in order."""
        results_by_name = {}
        for value, data in zip(self.model.graph.outputs, results, strict=True):
            name = str(value.name)
            while name in results_by_name:  # a graph may list one tensor twice
                name += "'"
            results_by_name[name] = self._decode_output(value, data)
        keys = self.format.get_output_keys(self.model)
        keys_by_name = dict(zip(results_by_name, keys, strict=True)) if keys else None
        outputs = Outputs.from_results(results_by_name, keys_by_name)
        ordered_names = self.format.order_outputs(list(outputs.arrays))
        if ordered_names is None:
            outputs.is_ordered = False
        else:
            outputs.arrays = {name: outputs.arrays[name] for name in ordered_names}
        return outputs

    def _decode_output(self, value: ir.Value, data: Any) -> Any:
        qparams = self.model.quantization_table.qparams_by_value.get(value)
        static_qparams = qparams.resolve_static_params() if qparams else None
        if static_qparams:
            return static_qparams.dequantize_array(to_host(data))
        return self.format.normalize_output(value, data)

    def _get_op_model(self) -> Model:
        """Return the model to run op by op. Unless `can_run_ops`, its `op_runtime` raises."""
        if not self.is_full_graph_only:
            return self.model.runtime.get_optimized_model(self.model)
        if self._fallback_model is None:
            runtime_class = _find_op_runtime(self.format)
            if runtime_class is None:
                return self.model
            self._fallback_model = self.model.on(runtime_class.name)
        return self._fallback_model

    def _open_session(self) -> GraphSession | None:
        runtime = self.model.runtime
        return runtime.open_session(self.model) if isinstance(runtime, GraphRuntime) else None

    def _wait_for_session(self) -> GraphSession | None:
        try:
            return self.start_session().result()
        except WriteError:
            raise
        except GraphlabError as error:
            raise DeploymentError(str(error), get_failure_cause(error)) from None


def _find_op_runtime(model_format: Format) -> type[OpRuntime] | None:
    """Return the first of the format's own runtimes that runs single ops."""
    for runtime_class in model_format.get_runtimes():
        if issubclass(runtime_class, OpRuntime):
            return runtime_class
    return None
