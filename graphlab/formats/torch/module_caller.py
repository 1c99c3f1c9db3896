"""Call a live module on its own device, reproducibly, and leave it unchanged."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from graphlab.comparison.module_adapter import CallResult
from graphlab.errors import FailureCause, RunError
from graphlab.formats.torch import caches, private_api, torchscript
from graphlab.formats.torch.device import use_seed
from graphlab.formats.torch.device_array import to_array
from graphlab.formats.torch.diagnostics import (
    raise_if_internal_error,
    summarize_error,
    suppress_diagnostics,
)
from graphlab.formats.torch.hook_mode import HookMode
from graphlab.formats.torch.live_modules import build_call_arguments, find_call_device
from graphlab.formats.torch.module_state import StateGuard, has_opaque_op
from graphlab.formats.torch.nesting import flatten_outputs
from graphlab.formats.torch.precision import FULL_PRECISION, use_autocast, use_float32_precision
from graphlab.formats.torch.tracing import TRACING_LOCK
from graphlab.formats.torch.uninitialized_memory import PoisonMode
from graphlab.model.op_hooks import OpHook

_SEED = 0
"""Every call gets the same random values, so that a noise run differs only by its hook."""


class TorchModuleCaller:
    """A `ModuleCaller` for a `torch.nn.Module`."""

    def __init__(self, module: torch.nn.Module, is_reference: bool) -> None:
        """A reference runs without the TF32 and the autocast that the caller has turned on."""
        self._is_reference = is_reference
        self._module = module
        self._eager_module = private_api.get_eager_module(module)
        self._state_guard = StateGuard(self._eager_module)

    def call_module(
        self, calls: Sequence[Any], hook: OpHook | None = None, is_eager: bool = False
    ) -> CallResult:
        """Return the result of the last of `calls`. `is_eager` bypasses `torch.compile`."""
        device = find_call_device(self._module, calls)
        with (
            TRACING_LOCK,
            suppress_diagnostics(),
            _use_reproducible_settings(device),
            _use_full_precision(device) if self._is_reference else contextlib.nullcontext(),
            self._state_guard.preserve_state() as updated_state_names,
        ):
            try:
                for arguments in calls:
                    result = self._call_forward(arguments, hook, is_eager)
                leaves = dict(_find_output_leaves(caches.expand_output_caches(result)))
                outputs = {name: _copy_to_array(leaf) for name, leaf in leaves.items()}
            except Exception as error:  # the module's own code may raise anything
                raise_if_internal_error(error)
                raise RunError(self._describe_failure(error), FailureCause.INPUTS) from error
        scalar_names = {name for name, leaf in leaves.items() if isinstance(leaf, int | float)}
        return CallResult(outputs, scalar_names, updated_state_names)

    def _call_forward(self, arguments: Any, hook: OpHook | None, is_eager: bool) -> Any:
        args, kwargs = build_call_arguments(self._eager_module, arguments)
        with contextlib.ExitStack() as stack:
            if is_eager and has_compiled_code(self._module):
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            # A dispatch mode would turn the compiler off.
            if has_opaque_op(self._eager_module):
                if is_eager or not has_compiled_code(self._module):
                    stack.enter_context(PoisonMode())
            if hook is not None:
                stack.enter_context(torchscript.disable_optimizations())
                tree = caches.map_caches(caches.find_cache_tensors, (args, kwargs))
                stack.enter_context(HookMode(hook, private_api.get_tree_leaves(tree)))
            return self._module(*args, **kwargs)

    def _describe_failure(self, error: Exception) -> str:
        remedy = "Check their names, shapes and types"
        if is_in_training_mode(self._module):
            remedy += ", or call .eval(): the module is in training mode"
        name = get_module_name(self._module)
        return f"{name} fails on these inputs: {summarize_error(error)}. {remedy}."


def get_module_name(module: torch.nn.Module) -> str:
    eager_module = private_api.get_eager_module(module)
    name = getattr(eager_module, "original_name", type(eager_module).__name__)
    return name if eager_module is module else f"{name} (compiled)"


def has_compiled_code(module: torch.nn.Module) -> bool:
    """Return whether `torch.compile` or `.compile()` was applied to `module` or a submodule."""
    return any(map(private_api.is_compiled_module, module.modules()))


def is_in_training_mode(module: torch.nn.Module) -> bool:
    submodules = private_api.get_eager_module(module).modules()
    return any(getattr(submodule, "training", False) for submodule in submodules)


@contextlib.contextmanager
def _use_reproducible_settings(device: torch.device) -> Iterator[None]:
    was_fast_path_enabled = torch.backends.mha.get_fastpath_enabled()
    with torch.no_grad(), use_seed(device, _SEED):
        # Under no_grad, attention's fast path writes zeros at padded positions, as no export does.
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(was_fast_path_enabled)


@contextlib.contextmanager
def _use_full_precision(device: torch.device) -> Iterator[None]:
    with use_float32_precision(device, FULL_PRECISION), use_autocast(device, None):
        yield


def _find_output_leaves(result: Any) -> Iterator[tuple[str, Any]]:
    """Yield the key and the value of each tensor, array and number in what `forward` returned."""
    for name, leaf in flatten_outputs(result):
        if isinstance(leaf, torch.Tensor | np.ndarray | int | float):
            yield name, leaf
        elif not private_api.is_tree_leaf(leaf):  # a registered class, such as a KV cache
            yield from _find_output_leaves({name: private_api.get_tree_leaves(leaf)})


def _copy_to_array(leaf: Any) -> np.ndarray:
    if not isinstance(leaf, torch.Tensor):
        return np.array(leaf)
    tensor = leaf.dequantize() if leaf.is_quantized else leaf.to_dense()
    return to_array(tensor.detach().clone())
