"""Suppressing PyTorch's output, and telling a missing PyTorch function from the user's errors."""

import logging
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import graphlab as gl
from graphlab.formats.torch import private_api
from graphlab.formats.torch.diagnostics import suppress_diagnostics
from tests.support.builders import expect_graphlab_error
from tests.support.torch_helpers import MATRIX, export_archive, save_state_dict
from tests.support.torch_models import FunctionModule, trace_module

DEADLOCK_TIMEOUT_SECONDS = 120


def test_suppression_applies_only_to_the_thread_that_requests_it(capsys, caplog):
    has_entered = threading.Event()
    may_exit = threading.Event()

    def emit_diagnostics(text):
        print(text, file=sys.stderr)
        logging.getLogger("example").warning(text)
        warnings.warn(text, stacklevel=1)

    def emit_while_suppressed():
        with suppress_diagnostics():
            has_entered.set()
            assert may_exit.wait(DEADLOCK_TIMEOUT_SECONDS)
            emit_diagnostics("hidden")

    original_stderr = sys.stderr
    with (
        warnings.catch_warnings(record=True, action="always") as caught_warnings,
        ThreadPoolExecutor(1) as pool,
    ):
        # This block is entered first and exited first, so the two overlap without nesting.
        with suppress_diagnostics():
            future = pool.submit(emit_while_suppressed)
            assert has_entered.wait(DEADLOCK_TIMEOUT_SECONDS)
        emit_diagnostics("shown")
        may_exit.set()
        future.result()
    assert sys.stderr is original_stderr
    assert capsys.readouterr().err == "shown\n"
    assert caplog.messages == ["shown"]
    assert [str(warning.message) for warning in caught_warnings] == ["shown"]


@pytest.fixture
def torchscript_path(tmp_path):
    trace_module(torch.nn.Linear(4, 2), MATRIX).save(tmp_path / "m.pt")
    return tmp_path / "m.pt"


def test_a_missing_torchscript_loader_is_reported_as_such(torchscript_path, monkeypatch):
    monkeypatch.delattr("torch.jit._serialization.load")
    with expect_graphlab_error("m.pt is TorchScript, a format that PyTorch has dropped"):
        gl.load(torchscript_path, MATRIX, trusted=True)


@pytest.mark.parametrize(
    "function_path",
    [
        "torch.utils._pytree.tree_map",
        "torch.utils._pytree.tree_map_with_path",
        "torch.utils._python_dispatch.is_traceable_wrapper_subclass",
        "torch.inference_mode",
    ],
)
def test_a_missing_function_is_not_reported_as_a_corrupt_archive(
    function_path, torchscript_path, monkeypatch
):
    private_api.import_serializer()
    monkeypatch.delattr(function_path)
    with pytest.raises(AttributeError, match=function_path.rpartition(".")[2]):
        gl.load(torchscript_path, MATRIX, trusted=True)


def test_a_missing_submodule_is_not_reported_as_a_corrupt_archive(torchscript_path, monkeypatch):
    private_api.import_serializer()
    monkeypatch.setitem(sys.modules, "torch._export.serde", None)
    with pytest.raises(ImportError, match="serde"):
        gl.load(torchscript_path, MATRIX, trusted=True)


@pytest.mark.parametrize(
    ("function_name", "suffix"),
    [("from_numpy", ".npz"), ("empty", ".safetensors"), ("load", ".pt")],
)
def test_a_missing_function_is_not_reported_as_a_corrupt_weight_file(
    function_name, suffix, tmp_path, monkeypatch
):
    module = torch.nn.Linear(4, 2)
    weights_path = save_state_dict(module, tmp_path / f"w{suffix}")
    private_api.import_serializer()
    monkeypatch.delattr(torch, function_name)
    with pytest.raises(AttributeError, match=function_name):
        gl.load(module, MATRIX, weights=weights_path, trusted=True)


def test_a_missing_serializer_function_does_not_fall_back_to_recording(monkeypatch):
    monkeypatch.delattr(private_api.import_serializer(), "_dataclass_to_dict")
    with pytest.raises(AttributeError, match="_dataclass_to_dict"):
        gl.load(torch.nn.ReLU(), MATRIX)


def test_a_missing_function_is_not_reported_as_an_unsupported_op(tmp_path, monkeypatch):
    model = gl.load(export_archive(tmp_path, torch.nn.ReLU(), (MATRIX,)))
    monkeypatch.delattr("torch.export.save")
    with pytest.raises(AttributeError, match="save"):
        model.save(tmp_path / "saved.pt2")


@pytest.mark.parametrize(
    "forward", [lambda x: torch.no_such_function(x), lambda x: x.no_such_method()]
)
def test_a_missing_name_in_the_module_is_reported_as_its_failure(forward):
    with expect_graphlab_error("FunctionModule fails on these inputs.*no_such_"):
        gl.load(FunctionModule(forward), MATRIX)
