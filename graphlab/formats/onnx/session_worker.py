"""The part of `full_graph.py` that runs in the worker process."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxruntime as ort

from graphlab.formats.onnx import ort_values, sessions

_sessions: dict[int, ort.InferenceSession] = {}


def open_session(
    key: int,
    path: Path,
    settings: sessions.SessionSettings,
    optimized_path: Path | None,
    profile_prefix: Path | None,
) -> None:
    options = settings.build_options()
    # Threads that spin after a run would compete with the parent process for the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if optimized_path:
        options.optimized_model_filepath = str(optimized_path)
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "optimized.data"
        )
    if profile_prefix:
        options.enable_profiling = True
        options.profile_file_prefix = str(profile_prefix)
    _sessions[key] = settings.create_session(path, options)


def run_session(key: int, feeds: Mapping[str, Any], timeout_seconds: float | None) -> Any:
    """The outputs, or the class TimeoutError, or None if a restart has lost the session."""
    if key not in _sessions:
        return None
    options = sessions.create_run_options()
    if timeout_seconds is None:
        return ort_values.run_session(_sessions[key], feeds, options)
    timer = threading.Timer(timeout_seconds, setattr, (options, "terminate", True))
    timer.start()
    try:
        return ort_values.run_session(_sessions[key], feeds, options)
    except Exception:  # ONNX Runtime's errors share no base class
        if options.terminate:
            return TimeoutError
        raise
    finally:
        timer.cancel()


def end_profiling(key: int) -> str:
    return _sessions[key].end_profiling()


def close_session(key: int) -> None:
    _sessions.pop(key, None)
