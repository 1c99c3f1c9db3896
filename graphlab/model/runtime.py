"""The two runtime protocols: `OpRuntime` executes one op, and `GraphRuntime` a full graph.

A runtime implements either or both. Its options are the keyword parameters of its `__init__`.
"""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import onnx_ir as ir

from graphlab.errors import FailureCause, GraphlabError, RunError, get_failure_cause
from graphlab.model.arrays import to_host
from graphlab.model.control_flow import ControlFlow
from graphlab.model.extensions import ExtensionPoint
from graphlab.model.timers import ClockTimer, OpTimer

if TYPE_CHECKING:
    from graphlab.model.model import Model

Kernel = Callable[..., Sequence[Any]]
"""Maps the data of `get_input_values(node)` to the data of `get_output_values(node)`.

A kernel is pure, even for a random op: it mutates no argument and returns the same data on each
call, so any tensor can be evicted and recomputed.
"""

_SEED_BITS = 24
"""ONNX stores a seed as float32, whose significand has 24 bits."""
_MAX_THREAD_COUNT = 1024
"""A larger value is a mistake, and starting that many threads would exhaust the process."""


@dataclass(frozen=True)
class KernelTiming:
    """One kernel that the runtime ran, the ops that it covers, and its duration in each run."""

    name: str
    op_type: str
    ops: list[ir.Node]
    attributed_node: ir.Node
    """The op that gets the time if `ops` is empty, as for a layout conversion."""
    durations_ms: Sequence[float]


@dataclass(frozen=True)
class Timings:
    method: str
    """How the durations were measured, for `Profile.method`."""
    kernels: list[KernelTiming]


class Fusions(NamedTuple):
    """The graph that a runtime's optimizer produces from a model."""

    model: Model
    covered_ops: Mapping[str, list[str]]
    """For the name of each op of that graph, the names of the original ops that it replaces."""


class Runtime(ABC):
    """What both protocols share. One instance serves one model."""

    name: ClassVar[str]
    """The name that `Model.on` takes."""
    format_keys: ClassVar[Sequence[str]] = ()
    """The formats that it runs, if it is an extension and not one of a format's own runtimes."""
    machine_epsilon = 0.0
    """The relative spacing of its numbers, if it computes more coarsely than the tensors' type."""
    has_declared_precision = False
    """If not, a diff may infer a narrow type from the results of a runtime without kernels."""

    def __init__(self, model: ir.Model) -> None:
        self.ir = model

    def find_state(self) -> list[str]:
        """The names of the weights that a call updates, so that the next call may differ."""
        return []

    def run_calls(self, calls: Sequence[Mapping[str, Any]]) -> list[Any] | None:
        """The outputs of the last of `calls`, if the runtime has state that no session holds."""
        return None

    def describe_precision(self) -> str:
        """A sentence for summaries, from a runtime that chooses the type which it computes in."""
        return ""

    def get_optimized_model(self, model: Model) -> Model:
        """The graph that this runtime executes for `model`."""
        return model

    def get_reference_model(self, model: Model) -> Model:
        """`model` as the reference of a comparison, without a loss that no option asks for."""
        return model

    def profile_model(
        self, model: Model, feeds: Mapping[str, Any], warmup: int, runs: int
    ) -> Timings | None:
        """Timings from the runtime's own profiler, or None if it has none."""
        return None


RUNTIMES = ExtensionPoint[type[Runtime]]("runtimes", "runtime")


class Recording(ABC):
    """Observes one op-by-op run, and replays it faster on other inputs of the same shapes."""

    @abstractmethod
    def record_op(
        self,
        node: ir.Node,
        kernel: Kernel,
        values: Mapping[ir.Value, Any],
        values_to_free: Sequence[ir.Value],
    ) -> bool:
        """Record an op that has just run. Returns False if the run cannot be replayed."""

    @abstractmethod
    def replay_run(self, feeds: Mapping[str, Any]) -> dict[ir.Value, Any]:
        """The computed outputs, which are valid until the next call."""


class OpRuntime(Runtime):
    """Executes one op at a time, which stepping and fault localization need."""

    saturation_message: ClassVar[str] = ""
    """The cause and the remedy of a fault in an op that has `get_saturating_inputs`."""

    @abstractmethod
    def create_kernel(self, node: ir.Node) -> Kernel:
        """The kernel of `node`. An op that cannot run fails in its kernel, and not here."""

    def find_control_flow(self, node: ir.Node) -> ControlFlow | None:
        """How `node` runs its bodies. None if it has none, or if it can only run as one op.

        `create_kernel` must then accept the ops of those bodies too.
        """
        return None

    def is_random(self, node: ir.Node) -> bool:
        """Whether the kernel of `node` uses a random generator, seeded by `derive_seed`."""
        return False

    def load_weight(self, tensor: ir.TensorProtocol) -> Any:
        """A stored tensor in the type that the kernels take."""
        return tensor.numpy()

    def finalize_weight(self, weight: Any, value: ir.Value) -> Any:
        """Attach what only `value` records about a loaded weight, such as its scale."""
        return weight

    def from_numpy(self, data: Any, value: ir.Value) -> Any:
        return data

    def to_numpy(self, data: Any) -> Any:
        return data

    def to_array(self, data: Any) -> Any:
        """Like `to_numpy`, but a large tensor on an accelerator stays there, as a `DeviceArray`."""
        return self.to_numpy(data)

    def from_array(self, data: Any, value: ir.Value) -> Any:
        """Like `from_numpy`, for `data` that may be a `DeviceArray` of any runtime."""
        return self.from_numpy(to_host(data), value)

    def get_op_epsilon(self, node: ir.Node) -> float:
        """`machine_epsilon` for one op. A runtime may compute only some of its ops coarsely."""
        return self.machine_epsilon

    def describe_error(self, error: Exception) -> str:
        """The runtime's message for an exception that a kernel raised."""
        return str(error).strip()

    def classify_error(self, error: Exception) -> FailureCause:
        """Why a kernel raised `error`."""
        if isinstance(error, GraphlabError):
            return get_failure_cause(error)
        return FailureCause.INPUTS

    def get_mutated_values(self, node: ir.Node) -> list[ir.Value]:
        """The earlier values that an in-place op mutates.

        The kernel takes their data after its inputs, and returns their new data after its outputs.
        """
        return []

    def get_aliased_values(self) -> set[ir.Value]:
        """The views that in-place ops mutate together. None may be evicted or replaced alone."""
        return set()

    def get_saturating_inputs(self, node: ir.Node) -> Sequence[int]:
        """The indices of the inputs whose products may saturate as int8, but not uint8."""
        return ()

    def start_recording(self, feeds: Mapping[str, Any]) -> Recording | None:
        """A recording for the next run on `feeds`, or None if the runtime cannot replay one."""
        return None

    def create_timer(self) -> OpTimer:
        """A timer for the kernel of one op."""
        return ClockTimer(self.synchronize_device)

    def create_timed_kernel(self, node: ir.Node, kernel: Kernel, timer: OpTimer) -> Kernel:
        """A kernel like `kernel`, which is that of `node`, whose computation `timer` measures."""

        def run_timed(*inputs: Any) -> Sequence[Any]:
            with timer:
                return kernel(*inputs)

        return run_timed

    def synchronize_device(self) -> None:
        """Wait for the device to finish, so that a timer can be read."""


class GraphSession(ABC):
    """A full graph that is loaded and ready to run. It closes as a context manager."""

    @abstractmethod
    def run_graph(
        self, feeds: Mapping[str, Any], timeout_seconds: float | None = None
    ) -> list[Any]:
        """The outputs in graph order. `timeout_seconds` ends a loop that does not terminate."""

    def close(self) -> None:  # noqa: B027
        """Release the session's memory and files."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()


class GraphRuntime(Runtime):
    """Executes a full graph in one call, as a deployed model runs."""

    @abstractmethod
    def open_session(self, model: Model) -> GraphSession:
        """Load `model`. The caller closes the session."""

    def trace_fusions(self, model: Model) -> Fusions | None:
        """The graph that `open_session` runs, or None if no optimizer changes `model`."""
        return None


GraphFunction = Callable[[Mapping[str, Any]], list[Any]]
"""Maps the feeds to the outputs in graph order."""


class FunctionSession(GraphSession):
    """The session of a runtime that holds its own resources, and whose graphs have no loops."""

    def __init__(self, model_name: str, function: GraphFunction) -> None:
        self._model_name = model_name
        self._function = function

    def run_graph(
        self, feeds: Mapping[str, Any], timeout_seconds: float | None = None
    ) -> list[Any]:
        try:
            return self._function(feeds)
        except RuntimeError as error:
            message = f"{self._model_name} cannot run the full graph: {error}"
            raise RunError(message, FailureCause.INPUTS) from None


class FullGraphRecording(Recording):
    """Once each op has accepted inputs of these shapes, one call of `function` runs them all."""

    def __init__(self, graph: ir.Graph, function: GraphFunction) -> None:
        self._graph = graph
        self._function = function

    def record_op(
        self,
        node: ir.Node,
        kernel: Kernel,
        values: Mapping[ir.Value, Any],
        values_to_free: Sequence[ir.Value],
    ) -> bool:
        return True

    def replay_run(self, feeds: Mapping[str, Any]) -> dict[ir.Value, Any]:
        return dict(zip(self._graph.outputs, self._function(feeds), strict=True))


def validate_thread_count(threads: object) -> None:
    """Raise GraphlabError unless `threads` is valid as the runtime option of that name."""
    if not isinstance(threads, int) or not 0 <= threads <= _MAX_THREAD_COUNT:
        raise GraphlabError(
            f"threads={threads!r} is not a number of threads. "
            f"Use 1 to {_MAX_THREAD_COUNT}, or 0 for every core."
        )


def derive_seed(op_name: str | None) -> int:
    """The seed of a random op. It differs between equal ops, and survives a rewrite."""
    return zlib.crc32(str(op_name).encode()) % 2**_SEED_BITS
