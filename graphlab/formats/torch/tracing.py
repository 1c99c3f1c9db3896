"""Run PyTorch's tracers, which are neither thread-safe nor safe to interrupt."""

import contextlib
import threading
from collections.abc import Iterator
from types import FrameType

from graphlab.formats.torch.diagnostics import suppress_diagnostics
from graphlab.system.interrupts import defer_interrupts

TRACING_LOCK = threading.RLock()
"""Hold this to trace or call a module: a tracer sets global flags and patches `Module.__call__`."""

_ENTRY_POINTS = {"forward", "run_node"}
"""Functions that run the model's own code, so PyTorch expects any exception from them."""
_UNSAFE_PACKAGES = {"torch", "contextlib", "importlib", "weakref", "_weakrefset"}
"""Their frames may be changing global state, which an exception would leave inconsistent."""


@contextlib.contextmanager
def guard_tracing() -> Iterator[None]:
    """Hold `TRACING_LOCK`, suppress diagnostics, and defer KeyboardInterrupt to a safe point.

    Raised where PyTorch cannot unwind, it can reach a C++ destructor and abort the process, or
    leave a tracing mode enabled.
    """
    with TRACING_LOCK, defer_interrupts(_is_safe_point), suppress_diagnostics():
        yield


def _is_safe_point(frame: FrameType, is_call: bool) -> bool:
    if not is_call:
        return _is_in_model_code(frame)
    function_name = frame.f_code.co_name
    if function_name == "__torch_function__":  # the model calls an op
        return _is_in_model_code(frame.f_back)
    if function_name == "__torch_dispatch__":
        # The recorder is the only Python code that TorchScript calls.
        return _get_package_name(frame) == "graphlab"
    return function_name in _ENTRY_POINTS


def _is_in_model_code(frame: FrameType | None) -> bool:
    """Whether `frame` is in a module's `forward`, with no frame of `_UNSAFE_PACKAGES` between."""
    while frame is not None and _get_package_name(frame) not in _UNSAFE_PACKAGES:
        if frame.f_code.co_name == "forward":
            return True
        frame = frame.f_back
    return False


def _get_package_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
