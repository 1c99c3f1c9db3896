"""Worker processes: crashes, interrupts and shutdown."""

import contextlib
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import graphlab as gl
from graphlab.errors import TimeLimitError, WorkerCrashError
from graphlab.system.worker_process import WorkerProcess, describe_exit_code
from tests.support.builders import assert_outputs_close, expect_graphlab_error
from tests.support.paddle_programs import PADDLE_PYTHON, needs_paddle
from tests.support.paths import REPOSITORY_ROOT

PACKAGE_DIRECTORY = str(Path(gl.__file__).parent)
WORKER_PATH = REPOSITORY_ROOT / "tests/support/example_worker.py"
START_WORKER = f"""
from graphlab.system.worker_process import WorkerProcess
worker = WorkerProcess({str(WORKER_PATH)!r}, "The library")
"""

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals or fork")


@pytest.fixture
def worker():
    worker = WorkerProcess(WORKER_PATH, "The library")
    yield worker
    worker.close()


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


def test_an_exception_is_a_runtime_error_and_the_process_survives(worker):
    process_id = worker.call_function("get_process_id")
    with pytest.raises(RuntimeError, match="invalid literal"):
        worker.call_function("parse_integer", "seven")
    assert worker.call_function("get_process_id") == process_id


def test_the_standard_streams_do_not_reach_the_pipes(worker):
    assert worker.call_function("use_standard_streams") == ""
    assert worker.call_function("parse_integer", "7") == 7


@needs_posix
def test_a_crash_names_its_signal_and_the_next_call_works(worker):
    with pytest.raises(WorkerCrashError, match=r"The library crashed \(signal SIGABRT\)") as raised:
        worker.call_function("abort_process")
    assert pickle.loads(pickle.dumps(raised.value)).reason == "signal SIGABRT"
    assert worker.call_function("parse_integer", "7") == 7


def test_a_call_that_hangs_is_stopped_and_the_next_call_works(worker, listener, monkeypatch):
    process_id = worker.call_function("get_process_id")
    with monkeypatch.context() as patch:
        patch.setenv("GRAPHLAB_WORKER_TIMEOUT_SECONDS", "0.1")
        with pytest.raises(TimeLimitError, match=r"The library did not finish in 0\.1 seconds"):
            worker.call_function("connect_and_block", listener.getsockname()[1])
    assert not psutil.pid_exists(process_id)
    assert worker.call_function("parse_integer", "7") == 7


def test_a_timeout_also_stops_the_workers_children(worker):
    child = psutil.Process(worker.call_function("start_blocked_child"))
    with pytest.raises(TimeLimitError):
        worker.call_function("block_forever", timeout_seconds=0.1)
    with contextlib.suppress(psutil.NoSuchProcess):
        while child.status() != psutil.STATUS_ZOMBIE:  # an init process may never reap it
            time.sleep(0.01)


def test_an_invalid_timeout_is_rejected(worker, monkeypatch):
    monkeypatch.setenv("GRAPHLAB_WORKER_TIMEOUT_SECONDS", "soon")
    with expect_graphlab_error("GRAPHLAB_WORKER_TIMEOUT_SECONDS='soon' is not a timeout"):
        worker.call_function("get_process_id")


def test_an_exit_gives_its_code(worker):
    with pytest.raises(WorkerCrashError, match="exit code 3"):
        worker.call_function("exit_process", 3)


def test_windows_exceptions_and_unnamed_signals_are_described():
    assert describe_exit_code(3221225477) == "exception 0xC0000005"
    assert describe_exit_code(-200) == "signal 200"


@needs_posix
def test_an_interrupted_call_kills_the_worker(worker, listener):
    def interrupt_during_call():
        connection, _ = listener.accept()
        with connection:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    process_id = worker.call_function("get_process_id")
    interrupter = threading.Thread(target=interrupt_during_call)
    interrupter.start()
    # A shell starts a background job with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            worker.call_function("connect_and_block", listener.getsockname()[1])
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    interrupter.join()
    assert not psutil.pid_exists(process_id)
    assert worker.call_function("parse_integer", "7") == 7


@needs_posix
def test_an_idle_worker_survives_ctrl_c(worker):
    process_id = worker.call_function("get_process_id")
    os.kill(process_id, signal.SIGINT)
    assert worker.call_function("get_process_id") == process_id


@needs_posix
def test_a_busy_worker_exits_when_its_parent_is_killed(listener):
    code = START_WORKER + f"worker.call_function('connect_and_block', {listener.getsockname()[1]})"
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        connection, _ = listener.accept()
        parent.kill()
    with connection:
        assert connection.recv(1) == b""


def test_a_normal_exit_stops_the_worker_without_a_warning():
    code = START_WORKER + "print(worker.call_function('get_process_id'))"
    completed = subprocess.run(
        [sys.executable, "-X", "dev", "-c", code], capture_output=True, text=True, check=True
    )
    assert completed.stderr == ""
    assert not psutil.pid_exists(int(completed.stdout))


@needs_posix
def test_a_forked_process_has_its_own_worker_and_leaves_the_parents_running():
    code = """
import os, sys
print(worker.call_function("get_process_id"), flush=True)
if os.fork() == 0:
    print(worker.call_function("get_process_id"), flush=True)
    sys.exit()
os.wait()
print(worker.call_function("get_process_id"))
"""
    command = [sys.executable, "-X", "dev", "-c", START_WORKER + code]
    completed = subprocess.run(command, capture_output=True, text=True, check=True)
    before_fork, in_fork, after_fork = completed.stdout.split()
    assert before_fork == after_fork != in_fork
    assert completed.stderr == ""


def test_the_default_worker_inherits_the_import_path(worker, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    assert str(tmp_path) in worker.call_function("get_import_path")


@needs_paddle
def test_another_interpreter_has_only_its_own_import_path(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    import_path = WorkerProcess(WORKER_PATH, "The library", PADDLE_PYTHON).call_function(
        "get_import_path"
    )
    assert not set(import_path) & set(sys.path)
    assert str(Path(PACKAGE_DIRECTORY, "system")) not in import_path


@needs_posix
def test_an_executable_that_is_not_python_is_reported(tmp_path):
    with expect_graphlab_error(
        r"cannot start .*false \(exit code 1; no output\).* Python 3.10 or later"
    ):
        WorkerProcess(WORKER_PATH, "The library", shutil.which("false")).call_function(
            "get_process_id"
        )
    with expect_graphlab_error("cannot start .*No such file"):
        WorkerProcess(WORKER_PATH, "The library", str(tmp_path / "python")).call_function(
            "get_process_id"
        )


@needs_posix
def test_a_wrapper_script_may_print_before_python_starts(tmp_path):
    wrapper = tmp_path / "python"
    wrapper.write_text(f'#!/bin/sh\necho activating\nexec "{sys.executable}" "$@"\n')
    wrapper.chmod(0o755)
    worker = WorkerProcess(WORKER_PATH, "The library", str(wrapper))
    assert worker.call_function("parse_integer", "7") == 7


def count_calls(job, interrupt_at=None):
    """Count the calls of `job` into graphlab. Call `interrupt_at` raises KeyboardInterrupt."""
    call_count = 0

    def trace_call(frame, event, argument):
        nonlocal call_count
        if not frame.f_code.co_filename.startswith(PACKAGE_DIRECTORY):
            return
        # Python discards an exception from a generator that the garbage collector is closing.
        if frame.f_generator is not None:
            return
        call_count += 1
        if call_count == interrupt_at:
            raise KeyboardInterrupt

    previous_trace = sys.gettrace()
    sys.settrace(trace_call)
    try:
        job()
    finally:
        sys.settrace(previous_trace)
    return call_count


@pytest.mark.parametrize(("target", "file_name"), [("onnx", "m.onnx"), ("ncnn", "m.param")])
def test_an_interrupt_leaves_objects_usable_and_files_intact(target, file_name, tmp_path):
    original = gl.load(gl.samples.cnn(), gl.samples.image())
    model = gl.convert(original, target).model
    expected_outputs = gl.run(model)
    stepper = gl.step(model, budget=0)
    model.save(tmp_path / file_name)
    expected_files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    jobs = [
        lambda: gl.run(model),
        lambda: gl.diff(model, original),
        lambda: model.save(tmp_path / file_name),
        lambda: stepper.seek_position(0).finish(),
    ]
    for job in jobs:
        job()  # Fills the caches, so that later runs make the same number of calls.
        call_count = count_calls(job)
        for fraction in (0.1, 0.3, 0.5, 0.7):
            with pytest.raises(KeyboardInterrupt):
                count_calls(job, interrupt_at=1 + int(call_count * fraction))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected_files
    assert_outputs_close(gl.run(model), expected_outputs, 0)
    assert_outputs_close(stepper.finish().outputs, expected_outputs, 0)
    assert gl.diff(model, original).ok
