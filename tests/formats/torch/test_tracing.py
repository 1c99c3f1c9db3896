"""Tracing from several threads, and interrupting it, leave the process's state unchanged."""

import functools
import logging
import signal
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import graphlab as gl
from tests.support.torch_helpers import MATRIX, assert_matches_module


def get_process_state():
    return (
        torch.compiler.is_exporting(),
        torch.compiler.is_compiling(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._len_torch_function_stack(),
        torch.is_grad_enabled(),
        torch.nn.Module.__call__,
        sys.stderr,
        sys.getprofile(),
        signal.getsignal(signal.SIGINT),
        logging.getLogRecordFactory(),
        list(warnings.filters),
    )


def build_linear_stack(layer_count):
    return torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(layer_count)))


def test_threads_load_and_save_concurrently(tmp_path):
    modules = [build_linear_stack(layer_count) for layer_count in range(5, 11)]

    def load_and_save_module(index):
        model = gl.load(modules[index], MATRIX)
        model.save(tmp_path / f"{index}.pt2")
        return model

    load_and_save_module(0)  # PyTorch's imports add warning filters
    original_state = get_process_state()
    with ThreadPoolExecutor(3) as pool:
        models = list(pool.map(load_and_save_module, range(len(modules))))
    assert get_process_state() == original_state
    for index, model in enumerate(models):
        assert not model.notes
        assert_matches_module(tmp_path / f"{index}.pt2", modules[index])


class InterruptedModule(torch.nn.Module):
    """Receives SIGINT in its own code, which may catch it, or in PyTorch's code before a loop."""

    def __init__(self, location, on_loop_end):
        super().__init__()
        self.location = location
        self.on_loop_end = on_loop_end

    def forward(self, x):
        if self.location == "caught":
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt as error:
                raise RuntimeError("wrapped") from error
        elif self.location == "loop":
            torch.utils._pytree.tree_map(signal.raise_signal, [signal.SIGINT])
            for _ in range(100):
                x = x + 1
            self.on_loop_end()
        else:
            signal.raise_signal(signal.SIGINT)
        return x


@pytest.mark.parametrize("location", ["forward", "caught", "loop"])
def test_an_interrupt_in_a_module_aborts_the_load(location):
    completed_loops = []
    with pytest.raises(KeyboardInterrupt):
        gl.load(InterruptedModule(location, lambda: completed_loops.append(True)), MATRIX)
    assert not completed_loops


def count_calls(function, interrupt_index=None):
    """The number of Python calls in `function`. SIGINT is sent at call `interrupt_index`."""
    call_count = 0

    def trace_call(frame, event, argument):
        nonlocal call_count
        call_count += 1
        if call_count == interrupt_index:
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

    previous_trace_function = sys.gettrace()
    sys.settrace(trace_call)
    try:
        function()
    finally:
        sys.settrace(previous_trace_function)
    return call_count


def test_an_interrupt_anywhere_in_export_leaves_pytorch_usable():
    module = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
    load_module = functools.partial(gl.load, module, MATRIX)
    load_module()
    original_state = get_process_state()
    call_count = count_calls(load_module)
    for fraction in np.linspace(0.05, 0.8, 25):
        with pytest.raises(KeyboardInterrupt):
            count_calls(load_module, int(fraction * call_count))
        assert get_process_state() == original_state
    model = load_module()
    assert not model.notes
    assert_matches_module(model, module)
