"""The extension through which a comparison calls the live modules of a framework.

A format whose `is_module` accepts a source registers a `ModuleAdapter` in the group
"module_adapters", under its own key. "Arguments" are inputs in the module's own form: they may be
nested, and may hold Python values beside the tensors.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from graphlab.execution.input_specs import InputSignature
from graphlab.execution.inputs import Feeds
from graphlab.execution.loading import bind_example_inputs, check_inputs_or_dims
from graphlab.model import Format, LoadRequest, Model
from graphlab.model.extensions import ExtensionPoint
from graphlab.model.op_hooks import OpHook
from graphlab.model.reading import find_module_format
from graphlab.model.sources import Dims, LiveModule


@dataclass
class CallResult:
    outputs: dict[str, np.ndarray]
    python_scalar_names: set[str]
    """The outputs that are not tensors. Exporters may omit them."""
    updated_state_names: list[str]
    """The buffers and attributes that the calls updated."""


class ModuleCaller(Protocol):
    """Calls one module, each time from the state that the module has now."""

    def call_module(
        self, calls: Sequence[Any], hook: OpHook | None = None, is_eager: bool = False
    ) -> CallResult:
        """Call the module with each set of arguments in `calls`, and then restore its state.

        Args:
            calls: The arguments of each call. A call sees the state that earlier ones left.
            hook: Transforms the inputs and outputs of each op.
            is_eager: Whether to bypass the framework's compiler.

        Returns:
            The result of the last call.

        Raises:
            GraphlabError: The module fails on the arguments.
        """


class ModuleAdapter(Protocol):
    """What a comparison needs from the framework of a live module."""

    def create_caller(self, module: Any, is_reference: bool) -> ModuleCaller:
        """Return a caller of `module`. A reference ignores process settings that lose precision."""

    def disable_autocast(self, module: Any, arguments: Any) -> AbstractContextManager[Any]:
        """Return a context in which a call of `module` is outside the caller's autocast region."""

    def get_name(self, module: Any) -> str:
        """Return the name of `module` in titles and messages."""

    def is_compiled(self, module: Any) -> bool:
        """Return whether a call runs compiled code for `module` or for one of its submodules."""

    def is_training(self, module: Any) -> bool:
        """Return whether `module` or one of its submodules is in training mode."""

    def copy_module(self, module: Any) -> Any:
        """Return an independent, uncompiled copy of `module`."""

    def set_eval_mode(self, module: Any) -> None:
        """Switch `module` and its submodules to evaluation mode."""

    def find_float_dtype(self, module: Any) -> np.dtype[Any] | None:
        """Return the dtype of the float parameters of `module`, or None if it has none."""

    def describe_inputs(self, module: Any) -> InputSignature:
        """Return the parameters of the module's `forward`."""

    def create_tensor(self, array: np.ndarray) -> Any:
        """Return a copy of `array` as a tensor of the framework."""

    def build_arguments(self, module: Any, feeds: Feeds) -> Any:
        """Return another model's `feeds` as arguments of `module`, by name or else in order."""

    def find_tensors(self, module: Any, arguments: Any) -> list[np.ndarray]:
        """Return the tensors in `arguments`, in the order of the inputs of the traced graph."""

    def replace_tensors(self, module: Any, arguments: Any, arrays: Sequence[np.ndarray]) -> Any:
        """Return `arguments` with `arrays` in place of its tensors."""

    def vary_python_scalars(self, module: Any, arguments: Any) -> Iterator[tuple[str, Any]]:
        """Yield a description and a copy of `arguments` for each number or flag, changed alone."""


MODULE_ADAPTERS = ExtensionPoint[ModuleAdapter]("module_adapters", "module adapter")


def get_module_format(module: LiveModule) -> Format:
    module_format = find_module_format(module)
    assert module_format is not None
    return module_format


def load_module_adapter(module: LiveModule) -> ModuleAdapter:
    return MODULE_ADAPTERS.load(get_module_format(module).key)


def trace_module(
    module: LiveModule,
    arguments: Any,
    dims: Dims | None = None,
    *,
    prefers_recording: bool = False,
    is_reference: bool = False,
) -> Model:
    """Return the graph of `module` for `arguments`, which become its example inputs."""
    check_inputs_or_dims(arguments, dims)
    request = LoadRequest(arguments, prefers_recording=prefers_recording)
    read_module = functools.partial(get_module_format(module).read_object, module, request)
    if is_reference:
        with load_module_adapter(module).disable_autocast(module, arguments):
            model = read_module()
        model = model.runtime.get_reference_model(model)
    else:
        model = read_module()
    return bind_example_inputs(model, arguments, dims)
