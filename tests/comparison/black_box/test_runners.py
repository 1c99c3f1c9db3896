"""Functions and commands as runtimes, in real child processes."""

import json
import os
import pickle
import shlex
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest
from faulty_runtime import Bug, FaultyRuntime

import graphlab as gl
from graphlab.cli import main
from graphlab.errors import TimeLimitError, WorkerCrashError
from graphlab.execution.runtime_command import CommandRunner
from graphlab.system.error_logs import read_error_text
from tests.comparison.black_box.support import INPUT, InProcessRunner, build_network, list_ops
from tests.support.builders import expect_graphlab_error, parse_model
from tests.support.paths import REPOSITORY_ROOT

X = np.arange(3, dtype=np.float32)
PLACEHOLDERS = "{model} {inputs} {outputs}"

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.fixture(scope="module")
def model():
    return gl.load(parse_model("(float[3] x) => (float[3] y) { y = Neg(x) }"))


def create_function(action, *, is_picklable):
    """Return a closure, which is sent by value as a notebook's function is."""
    lock = None if is_picklable else threading.Lock()

    def run_model(path, inputs):
        assert os.path.isfile(path) and lock is not False
        if inputs["x"][0] < 0:
            action()
        return {"y": -inputs["x"]}

    return run_model


def create_command(code):
    return CommandRunner(f"{shlex.join([sys.executable, '-c', code])} {PLACEHOLDERS}")


@pytest.mark.parametrize("is_picklable", [True, pytest.param(False, marks=needs_fork)])
def test_a_function_may_crash_and_then_run(model, is_picklable):
    def abort():
        os.write(2, b"assertion failed\n")
        os._exit(3)

    black_box = model.on(create_function(abort, is_picklable=is_picklable))
    with pytest.raises(WorkerCrashError, match=r"run_model crashed \(exit code 3\): assertion"):
        gl.run(black_box, X - 1)
    np.testing.assert_array_equal(gl.run(black_box, X)["y"], -X)


@pytest.mark.parametrize("is_picklable", [True, pytest.param(False, marks=needs_fork)])
def test_a_function_may_raise(model, is_picklable):
    with expect_graphlab_error("run_model raised ZeroDivisionError: division by zero"):
        gl.run(model.on(create_function(lambda: 1 / 0, is_picklable=is_picklable)), X - 1)


@pytest.mark.parametrize("is_picklable", [True, pytest.param(False, marks=needs_fork)])
def test_a_function_may_hang(model, is_picklable):
    function = create_function(lambda: threading.Event().wait(), is_picklable=is_picklable)
    with pytest.raises(TimeLimitError, match=r"run_model did not finish in 0\.5 seconds"):
        gl.run(model.on(function, timeout_seconds=0.5), X - 1)


def test_a_function_leaves_no_process_and_survives_pickling(model):
    children = set(psutil.Process().children())
    black_box = pickle.loads(pickle.dumps(model.on(lambda path, inputs: [-inputs["x"]])))
    np.testing.assert_array_equal(gl.run(black_box, X)["y"], -X)
    assert set(psutil.Process().children()) == children


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "returned None. It must return a dict with an array for each output: 'y'"),
        ({"output0": X}, "none of the outputs 'y'. The keys of its result are 'output0'"),
        ({"y": {}}, "returned a dict for output 'y'"),
    ],
)
def test_a_result_without_outputs_is_an_error_and_no_fault(model, result, message):
    with expect_graphlab_error(message):
        gl.diff(model.on(InProcessRunner(lambda path, inputs: result)), model, X)


def test_invalid_functions_and_options_are_rejected(model):
    with expect_graphlab_error(r"cannot be called as <lambda>\(model_path, inputs\)"):
        model.on(lambda inputs: inputs)
    with expect_graphlab_error("the name of a runtime or a function"):
        model.on(7)
    with expect_graphlab_error("Did you mean 'timeout_seconds'"):
        model.on(max, timeout_second=1)
    with expect_graphlab_error("timeout_seconds=0 is not a timeout"):
        model.on(max, timeout_seconds=0)
    with expect_graphlab_error("Unknown precision 'float6'. Did you mean 'float16'"):
        model.on(max, precision="float6")


def test_a_slow_runtime_extends_the_timeout_of_a_variant(model, monkeypatch):
    timeouts = []

    class SlowRunner(InProcessRunner):
        def run_file(self, model_path, feeds, directory, timeout_seconds):
            timeouts.append(timeout_seconds)
            self.record_duration(1, 50)
            return {"y": -feeds["x"]}

    monkeypatch.delenv("GRAPHLAB_WORKER_TIMEOUT_SECONDS", raising=False)
    assert gl.diff(model.on(SlowRunner(None)), model, X).status == "match"
    assert timeouts[0] == 600
    assert min(timeouts) >= 500


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("python {model} {inputs}", r"lacks \{outputs\}"),
        (f"python {PLACEHOLDERS} > log", "has '>', but runs with no shell"),
        (f"python ' {PLACEHOLDERS}", "cannot be split"),
        (f"no-such-program {PLACEHOLDERS}", "not an executable file"),
    ],
)
def test_an_invalid_command_is_rejected(command, message):
    with expect_graphlab_error(message):
        CommandRunner(command)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("raise SystemExit('no device')", "failed with exit code 1: no device"),
        ("pass", r"wrote no file at \{outputs\}"),
        ("import sys, numpy; numpy.savez(sys.argv[3], y=[{}])", "pickled objects"),
    ],
)
def test_a_failing_command_is_reported(model, code, message):
    with expect_graphlab_error(message):
        gl.run(model.on(create_command(code)), X)


def test_the_error_in_a_log_is_found_above_its_stack_trace(tmp_path):
    frames = [f"  {index}: runtime::error::raise" for index in range(100)]
    lines = ["loading", "RunError: no\x1b kernel", "  for Erf", "Stack backtrace:", *frames]
    (tmp_path / "log").write_text("\n".join(lines))
    assert read_error_text(tmp_path / "log") == "RunError: no kernel for Erf"


def test_the_command_line_needs_no_reference(model, tmp_path, capsys):
    model.save(tmp_path / "model.onnx")
    code = "import sys, numpy; numpy.savez(sys.argv[3], y=-numpy.load(sys.argv[2])['x'])"
    command = f"{shlex.join([sys.executable, '-c', code])} {PLACEHOLDERS}"
    arguments = ["diff", str(tmp_path / "model.onnx"), "--no-vary-inputs"]
    assert main([*arguments, "--runtime-command", command]) == 0
    assert capsys.readouterr().out.startswith("match")
    with pytest.raises(SystemExit):
        main(arguments)
    assert "give a reference, or --runtime-command" in capsys.readouterr().err


def test_a_command_gets_its_arguments_unexpanded(model):
    command = f"{shlex.quote(sys.executable)} -c 'import sys; sys.exit(sys.argv[1])' $HOME*"
    with expect_graphlab_error(r"exit code 1: \$HOME\*"):
        gl.run(model.on(CommandRunner(f"{command} {PLACEHOLDERS}")), X)


def test_a_command_that_hangs_is_stopped(model):
    children = set(psutil.Process().children())
    command = create_command("import threading; threading.Event().wait()")
    with pytest.raises(TimeLimitError):
        gl.run(model.on(command, timeout_seconds=0.2), X)
    assert set(psutil.Process().children()) == children


@pytest.mark.extended
def test_the_command_line_finds_and_saves_a_fault(tmp_path, capsys):
    gl.load(build_network(2)).save(tmp_path / "model.onnx")
    spec_path = FaultyRuntime([Bug("scale", ["active1_op"])]).save_spec(tmp_path / "bugs.json")
    script_path = REPOSITORY_ROOT / "benchmarks/faulty_runtime.py"
    command = shlex.join(map(str, [sys.executable, script_path, spec_path]))
    arguments = ["diff", str(tmp_path / "model.onnx"), "--json"]
    arguments += ["--runtime-command", f"{command} {PLACEHOLDERS}"]
    assert main([*arguments, "--save-faults", str(tmp_path / "faults")]) == 1
    summary = json.loads(capsys.readouterr().out)
    assert [fault["ops"] for fault in summary["faults"]] == [["active1_op"]]
    assert list(gl.load(tmp_path / "faults/1/model.onnx").nodes) == ["active1_op"]


@pytest.mark.extended
@pytest.mark.parametrize("effect", ["crash", "hang"])
def test_a_crash_and_a_hang_are_localized(effect):
    model = gl.load(build_network(2))
    runtime = FaultyRuntime([Bug(effect, ["product1_op", "biased1_op"])])
    diff = gl.diff(model.on(runtime, timeout_seconds=15), model, INPUT)
    assert list_ops(diff) == [["product1_op", "biased1_op"]]


@pytest.mark.extended
def test_a_function_of_an_interactive_session_may_import_from_the_working_directory(tmp_path):
    (tmp_path / "vendor.py").write_text("def negate(x):\n    return -x\n")
    code = """
import graphlab as gl, numpy as np, vendor
from onnx.parser import parse_model
text = '<ir_version: 10, opset_import: ["": 18]> m (float[3] x) => (float[3] y) { y = Neg(x) }'
model = gl.load(parse_model(text))
def run_model(path, inputs):
    return {"y": vendor.negate(inputs["x"])}
print(gl.diff(model.on(run_model), model).status)
"""
    completed = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert completed.stdout == "match\n"
