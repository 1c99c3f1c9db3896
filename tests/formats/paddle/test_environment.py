"""Running Paddle in a Python environment of its own."""

import os
import sys
import venv
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import graphlab as gl
from graphlab.formats.paddle.environment import PYTHON_VARIABLE
from graphlab.formats.paddle.worker import decode_array, encode_array
from tests.support.builders import assert_outputs_close, expect_graphlab_error, make_random_array
from tests.support.paddle_programs import PADDLE_PYTHON, needs_paddle, save_expressions

pytest.importorskip("torch")


@pytest.fixture
def detector(tmp_path):
    return gl.load(
        gl.samples.paddle_detector(tmp_path / "detector"), make_random_array(1, 3, 16, 24)
    )


@needs_paddle
def test_python_executable_overrides_the_variable_and_may_be_relative(
    detector, monkeypatch, tmp_path
):
    monkeypatch.setenv(PYTHON_VARIABLE, "no-such-python")
    environment_directory = Path(PADDLE_PYTHON).parents[1]
    monkeypatch.chdir(environment_directory)
    reference = detector.on(
        "paddle", python_executable=Path(PADDLE_PYTHON).relative_to(environment_directory)
    )
    monkeypatch.chdir(tmp_path)
    assert_outputs_close(gl.run(reference), gl.run(detector))


def test_a_wrong_path_is_reported_with_the_setting_that_gave_it(detector, monkeypatch, tmp_path):
    monkeypatch.setenv(PYTHON_VARIABLE, "no-such-python")
    with expect_graphlab_error(f"{PYTHON_VARIABLE}='no-such-python' is not an executable file"):
        detector.on("paddle")
    with expect_graphlab_error("python_executable=.* is not an executable file"):
        detector.on("paddle", python_executable=tmp_path)
    with expect_graphlab_error("python_executable=3.13 is not a path"):
        detector.on("paddle", python_executable=3.13)


def test_an_environment_without_paddle_is_reported(detector, monkeypatch, tmp_path):
    monkeypatch.delenv(PYTHON_VARIABLE, raising=False)
    with expect_graphlab_error(f"No module named 'paddle'.*python_executable=.*{PYTHON_VARIABLE}"):
        detector.on("paddle")

    venv.create(tmp_path / "empty", symlinks=os.name != "nt")
    empty_python = tmp_path / "empty" / Path(sys.executable).parent.name / Path(sys.executable).name
    with expect_graphlab_error("Paddle cannot be imported in .*empty.*No module named"):
        detector.on("paddle", python_executable=empty_python)


@pytest.mark.parametrize(
    "array",
    [make_random_array(2, 3).T, np.array(7), np.zeros((0, 3), np.float16), np.array([True, False])],
    ids=["transposed", "scalar", "empty", "bool"],
)
def test_array_encoding_round_trips(array):
    decoded = decode_array(encode_array(array))
    np.testing.assert_array_equal(decoded, array, strict=True)
    assert decoded.flags.writeable


@needs_paddle
def test_bfloat16_tensors_cross_to_paddle_and_back(tmp_path):
    x = make_random_array(1, 4, 2, 2)
    model = gl.load(save_expressions(["x.astype('bfloat16').astype('float32')"], tmp_path))
    (actual,) = gl.run(model.on("paddle"), x).values()
    np.testing.assert_allclose(actual, x, rtol=float(ml_dtypes.finfo(ml_dtypes.bfloat16).eps))
    assert not np.array_equal(actual, x)
