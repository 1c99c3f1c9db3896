"""Repeated use leaks no resources, and startup imports no heavy library."""

import gc
import os
import subprocess
import sys
import tempfile
import threading
import tracemalloc
import weakref
from pathlib import Path

import psutil
import pytest

import graphlab as gl
from graphlab.errors import import_optional_dependency
from graphlab.execution import prepare_model_and_feeds
from tests.support.builders import expect_graphlab_error, make_dense_model

MAX_MEMORY_GROWTH_BYTES = 1_000_000

PRINT_HEAVY_IMPORTS_OF_CLI = """
import sys
import graphlab.cli

try:
    graphlab.cli.main(["--help"])
finally:
    print({"numpy", "onnx"} & set(sys.modules))
"""


def measure_resources():
    """The traced memory in bytes, and the operating system's resources."""
    gc.collect()
    process = psutil.Process()
    system_resources = {
        "processes": len(process.children()),
        "threads": threading.active_count(),
        "file descriptors": process.num_fds(),
        "temporary files": os.listdir(tempfile.gettempdir()),
    }
    return tracemalloc.get_traced_memory()[0], system_resources


def open_and_close_explorer(model):
    """Return a weak reference to the closed Explorer."""
    explorer = gl.explore(model, reference=model)
    explorer._server.receive_request({"id": 1, "method": "move_stepper", "params": {"position": 2}})
    explorer._server._executor.submit(bool).result()
    assert explorer.position == 2
    assert explorer.diff.ok
    assert explorer.profile.total_ms > 0
    explorer.close()
    explorer._server._executor.shutdown()
    return weakref.ref(explorer)


@pytest.mark.parametrize("target", ["onnx", "ncnn"])
@pytest.mark.extended
def test_explorers_and_steps_leak_no_resources(target, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    _, feeds = prepare_model_and_feeds(make_dense_model())
    model = gl.convert(make_dense_model(), target, inputs=feeds).model
    stepper = gl.step(model, budget=0)

    def run_workload(explorer_count, step_count):
        for _ in range(explorer_count):
            explorer_reference = open_and_close_explorer(model)
        for _ in range(step_count):
            if stepper.done:
                stepper.seek_position(0)
            else:
                stepper.step()
        return explorer_reference

    run_workload(explorer_count=5, step_count=50)  # this fills the caches
    tracemalloc.start()
    try:
        bytes_before, resources_before = measure_resources()
        explorer_reference = run_workload(explorer_count=100, step_count=10_000)
        bytes_after, resources_after = measure_resources()
    finally:
        tracemalloc.stop()
    assert explorer_reference() is None
    assert resources_after == resources_before
    assert bytes_after - bytes_before < MAX_MEMORY_GROWTH_BYTES


def test_cli_help_imports_no_heavy_library():
    command = [sys.executable, "-c", PRINT_HEAVY_IMPORTS_OF_CLI]
    assert subprocess.check_output(command, text=True, cwd=Path.home()).endswith("set()\n")


def test_package_import_loads_no_heavy_library():
    code = "import sys, graphlab; assert not {'numpy', 'onnx'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_missing_optional_dependency_names_its_extra():
    with expect_graphlab_error(r'pip install "jupyter-graphlab\[ncnn\]"'):
        import_optional_dependency("ncnn_that_is_absent", extra="ncnn")
