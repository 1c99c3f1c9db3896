"""Observe each submodule's `forward` while a module is recorded, and run some as opaque ops."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from graphlab.formats.torch import private_api, torchscript
from graphlab.formats.torch.opaque_call import Invocation
from graphlab.formats.torch.raw_access import RawAccessDetector

type OpaqueRecorder = Callable[[str, Invocation], Any]
"""Takes a module's name and a call of it. It records that as one op, and returns its result."""


class ForwardInterceptor:
    """Sets an attribute `forward` on each submodule of `root`, which must be a copy."""

    def __init__(
        self,
        root: torch.nn.Module,
        detector: RawAccessDetector,
        opaque_names: Collection[str],
        record_opaque_call: OpaqueRecorder,
    ) -> None:
        self._modules = {
            name: module
            for name, module in root.named_modules()
            if not torchscript.is_script_module(module)
        }
        self._detector = detector
        self._opaque_names = opaque_names
        self._record_opaque_call = record_opaque_call
        self._own_forwards: dict[str, Any] = {}
        """The attributes that the wrappers replace. Most modules have only their class's method."""
        self._failure: tuple[Exception, str] | None = None

    @contextlib.contextmanager
    def intercept_calls(self) -> Iterator[None]:
        self._install_wrappers()
        try:
            yield
        finally:
            self._remove_wrappers()

    def find_failing_modules(self, error: Exception) -> set[str]:
        """The innermost module that raised `error`, and the others of its class.

        They would fail too, and finding each would cost another recording.
        """
        if self._failure is None or self._failure[0] is not error:
            return set()
        failing_name = self._failure[1]
        if failing_name in self._opaque_names:
            return set()
        failing_class = type(self._modules[failing_name])
        if failing_class.__module__.startswith("torch.nn."):  # its instances have little in common
            return {failing_name}
        return {name for name, module in self._modules.items() if type(module) is failing_class}

    def _install_wrappers(self) -> None:
        for name, module in self._modules.items():
            if "forward" in vars(module):
                self._own_forwards[name] = module.forward
            wrapper = functools.partial(self._call_module, name, module.forward)
            # Libraries inspect the signature of `forward`.
            vars(module)["forward"] = functools.update_wrapper(wrapper, module.forward, updated=())

    def _remove_wrappers(self) -> None:
        for name, module in self._modules.items():
            del vars(module)["forward"]
            if name in self._own_forwards:
                vars(module)["forward"] = self._own_forwards.pop(name)

    def _call_module(
        self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        try:
            if name in self._opaque_names:
                return self._call_opaque_module(name, args, kwargs)
            return self._call_traced_module(name, forward, args, kwargs)
        except Exception as error:  # the module's own code can raise anything
            if self._failure is None or self._failure[0] is not error:
                self._failure = (error, name)
            raise

    def _call_traced_module(
        self, name: str, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        with private_api.disable_dispatch_modes():
            self._detector.enter_module(name, self._modules[name], (args, kwargs))
        result = None
        try:
            result = forward(*args, **kwargs)
        finally:
            with private_api.disable_dispatch_modes():
                self._detector.exit_module(result)
        return result

    def _call_opaque_module(self, name: str, args: Any, kwargs: Any) -> Any:
        self._remove_wrappers()  # the op keeps a copy of the module
        try:
            with private_api.disable_dispatch_modes():
                return self._record_opaque_call(name, Invocation(args, kwargs, self._modules[name]))
        finally:
            self._install_wrappers()
