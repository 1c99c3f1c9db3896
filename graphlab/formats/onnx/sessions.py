"""Create ONNX Runtime sessions, thousands of which may exist in one process."""

import contextlib
import functools
import os
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnxruntime as ort

from graphlab.errors import FailureCause

OPTIMIZATION_LEVELS = {
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
CPU_PROVIDER = "CPUExecutionProvider"
MAX_CACHED_SESSIONS = 256
"""Enough for the distinct ops of a few models. Each session may hold a thread pool."""

_FATAL_LOG_SEVERITY = 4
_INTERRUPT_POLL_SECONDS = 0.1
"""On Windows, an interrupt cannot end a wait that has no timeout."""

# ONNX Runtime's exception classes do not distinguish these two failures from invalid inputs.
_MISSING_KERNEL_TEXT = "Could not find an implementation"
_UNKNOWN_OP_TEXT = "not a registered function"
_ERROR_CODE_PREFIX = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ")
_CPP_LOCATION = re.compile(r"\S+\.(cc|h|cpp):\d+ (.*?\)( const)?( \[with .*?\])? (?=\S)|\S+ )")


def create_run_options() -> ort.RunOptions:
    """Options that suppress the log, which would repeat the message of each exception."""
    options = ort.RunOptions()
    options.log_severity_level = _FATAL_LOG_SEVERITY
    return options


DEFAULT_RUN_OPTIONS = create_run_options()

_cached_sessions: OrderedDict[Hashable, ort.InferenceSession] = OrderedDict()
_cache_lock = threading.Lock()
_inherited_sessions: list[ort.InferenceSession] = []


def _retire_inherited_sessions() -> None:
    """A forked child lacks the threads of these sessions, so it may neither use nor free them."""
    _inherited_sessions.extend(_cached_sessions.values())
    _cached_sessions.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_retire_inherited_sessions)


@dataclass(frozen=True)
class SessionSettings:
    """The options of `model.on("onnxruntime", ...)`."""

    optimization: str = "none"
    threads: int = 0
    """Zero selects ONNX Runtime's default: one thread for each core."""
    provider: str = CPU_PROVIDER

    def build_options(self) -> ort.SessionOptions:
        options = ort.SessionOptions()
        options.graph_optimization_level = OPTIMIZATION_LEVELS[self.optimization]
        options.intra_op_num_threads = self.threads
        options.log_severity_level = _FATAL_LOG_SEVERITY
        return options

    def create_session(
        self, model: bytes | Path, options: ort.SessionOptions
    ) -> ort.InferenceSession:
        """Load `model`. Raises RuntimeError if ONNX Runtime falls back to another provider."""
        provider: str | tuple[str, dict[str, str]] = self.provider
        if provider == "CUDAExecutionProvider":
            provider = (self.provider, {"use_tf32": "0"})  # TF32 is less precise than float32
        session = ort.InferenceSession(
            model, options, [provider], enable_fallback=0, read_config_from_model=0
        )
        if self.provider not in session.get_providers():
            raise RuntimeError(f"{self.provider} did not start; check its drivers and libraries")
        return session


def create_probe_session(proto: onnx.ModelProto) -> ort.InferenceSession:
    """A session without a thread pool, to test whether `proto` loads or to read its types."""
    settings = SessionSettings(threads=1)
    return settings.create_session(proto.SerializeToString(), settings.build_options())


def get_single_op_session(
    key: Hashable | None, build_model: Callable[[], onnx.ModelProto], settings: SessionSettings
) -> ort.InferenceSession:
    """A session for one op. Ops with an equal `key` share it across models, unless that is None."""
    with _cache_lock:
        session = _cached_sessions.pop((key, settings), None)
    if session is None:
        session = _create_single_op_session(build_model(), settings)
    if key is not None:
        with _cache_lock:
            _cached_sessions[key, settings] = session
            if len(_cached_sessions) > MAX_CACHED_SESSIONS:
                _cached_sessions.popitem(last=False)
    return session


def _create_single_op_session(
    proto: onnx.ModelProto, settings: SessionSettings
) -> ort.InferenceSession:
    options = settings.build_options()
    options.enable_mem_pattern = False
    # Idle thread pools that spin would compete with the active pool for the cores.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # With an arena of its own, each session would retain its peak memory.
    _register_shared_arena()
    options.add_session_config_entry("session.use_env_allocators", "1")
    return settings.create_session(proto.SerializeToString(), options)


@functools.cache
def _register_shared_arena() -> None:
    memory_info = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    with contextlib.suppress(RuntimeError):  # the user's own program has registered one
        ort.create_and_register_allocator(memory_info, ort.OrtArenaCfg({}))


def run_interruptibly[T](run: Callable[[ort.RunOptions], T]) -> T:
    """Call `run` in a second thread, so that KeyboardInterrupt can end an infinite Loop."""
    options = create_run_options()
    with ThreadPoolExecutor(1) as pool:
        try:
            future = pool.submit(run, options)
            while not future.done():
                wait([future], timeout=_INTERRUPT_POLL_SECONDS)
            return future.result()
        finally:
            options.terminate = True


def summarize_error(error: Exception) -> str:
    """ONNX Runtime's message without its error codes and C++ locations."""
    message = str(error).rpartition("Status Message: ")[2]
    message = _ERROR_CODE_PREFIX.sub("", message)
    message = _CPP_LOCATION.sub("", message, count=1)
    message = message.replace(" node with name ''", "")
    return " ".join(message.split())


def classify_error(error: Exception, default: FailureCause) -> FailureCause:
    """The cause that ONNX Runtime's message states, or else `default`."""
    message = str(error)
    if _MISSING_KERNEL_TEXT in message:
        return FailureCause.MISSING_KERNEL
    if _UNKNOWN_OP_TEXT in message:
        return FailureCause.OTHER
    return default
