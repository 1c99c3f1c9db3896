"""Programs saved by Paddle, and its eager results for them, computed in `paddle_worker`."""

from pathlib import Path

import pytest

from graphlab.formats.paddle.environment import PYTHON_VARIABLE, find_python_executable
from graphlab.formats.paddle.worker import decode_array
from graphlab.system.worker_process import WorkerProcess

PADDLE_PYTHON = find_python_executable()
needs_paddle = pytest.mark.skipif(PADDLE_PYTHON is None, reason=f"{PYTHON_VARIABLE} is not set")

DYNAMIC_SHAPE = [None, 4, None, None]

_WORKER = WorkerProcess(Path(__file__).with_name("paddle_worker.py"), "Paddle", PADDLE_PYTHON)


def save_expressions(expressions, directory):
    """Save a program of x [batch, 4, height, width] that returns each expression."""
    _WORKER.call_function(
        "save_expressions", expressions, str(directory / "inference"), DYNAMIC_SHAPE
    )
    return directory


def save_and_execute(expressions, directory, input_shape, inputs):
    """Save a program that returns each expression. Return Paddle's results for each input."""
    path_prefix = str(directory / "inference")
    values = [x.tolist() for x in inputs]
    results = _WORKER.call_function(
        "save_expressions", expressions, path_prefix, input_shape, values
    )
    return [list(map(decode_array, arrays)) for arrays in results]


def evaluate_eagerly(expressions, x):
    """Return (expression, array) for each result."""
    results = _WORKER.call_function("evaluate_eagerly", expressions, x.tolist())
    return [(expression, decode_array(encoded)) for expression, encoded in results]


def save_network(name, directory, input_shape):
    _WORKER.call_function("save_network", name, str(directory / "inference"), input_shape)
    return directory


def run_network(name, x):
    """Return the eager result, under the name that the saved program gives its output."""
    return {"fetch_name_0": decode_array(_WORKER.call_function("run_network", name, x.tolist()))}


def save_npz_weights(name, path):
    _WORKER.call_function("save_npz_weights", name, str(path))
