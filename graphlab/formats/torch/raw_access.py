"""Find the submodules whose code reaches a tensor's memory without an op that can be recorded.

Between ops, each tensor's storage is marked copy-on-write. PyTorch removes that mark when any
code takes a writable pointer to it, whether through `data_ptr()`, DLPack or C++.
"""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from graphlab.formats.torch import private_api, torchscript
from graphlab.formats.torch.module_state import has_equal_elements
from graphlab.formats.torch.opaque_call import is_plain_tensor
from graphlab.formats.torch.private_api import find_tree_tensors
from graphlab.formats.torch.uninitialized_memory import call_with_poisoning

ROOT_NAME = ""
"""The name of the module that the user loads, as in `named_modules`."""

BUILTIN_NAMESPACES = ("aten", "prims", "quantized", "quantized_decomposed", "torchao")
"""Their ops declare every argument that they write to."""
_POINTER_METHOD_NAMES = ("data_ptr", "const_data_ptr")
"""The second keeps the mark, and memory that PyTorch has not allocated cannot have one."""
_VIEW_METHODS = (torch.Tensor.numpy, torch.Tensor.__array__)


@dataclass
class _Frame:
    """One running `forward`."""

    module_name: str
    has_submodules: bool
    has_float_read: bool = False
    """Whether it has read the elements of a float tensor as an array or a list."""
    tensors: dict[int, torch.Tensor] = field(default_factory=dict)
    """By `id`, those that its own code has had access to."""
    numpy_views: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)
    """Each tensor that it has viewed as an array, and a copy from before that."""


class RawAccessDetector:
    """Observes one call of `root`. Call its methods while no dispatch mode is active."""

    def __init__(self, root: torch.nn.Module) -> None:
        self.module_names: set[str] = set()
        """The modules in whose own `forward` a raw access happened."""
        self.is_enabled = not torchscript.is_script_module(root)
        """TorchScript can call nothing but ops."""
        self._frames = [_Frame(ROOT_NAME, _has_submodules(root))]
        self._marked_tensors: dict[int, torch.Tensor] = {}
        """By the id of their storage."""

    @property
    def running_module_names(self) -> list[str]:
        """The outermost first."""
        return [frame.module_name for frame in self._frames]

    @contextlib.contextmanager
    def observe_call(self, arguments: Any) -> Iterator[None]:
        """Enter this around the call of the root, whose hooks count as its own code."""
        try:
            self.watch_tensors(find_tree_tensors(arguments))
            yield
            self._check_frame()
        finally:
            self._unmark_tensors(list(self._marked_tensors.values()))

    @contextlib.contextmanager
    def suspend_detection(self) -> Iterator[None]:
        """Enter this around an opaque op. A pointer to a marked tensor is its caller's access."""
        self.is_enabled = False
        try:
            yield
        finally:
            self.is_enabled = True

    def report_access(self) -> None:
        self.module_names.add(self._frames[-1].module_name)

    def enter_module(self, name: str, module: torch.nn.Module, arguments: Any) -> None:
        tensors = [*find_tree_tensors(arguments), *module.buffers(recurse=False)]
        self._check_tensors(tensors)
        self._frames.append(_Frame(name, _has_submodules(module)))
        self.watch_tensors(tensors)

    def exit_module(self, result: Any) -> None:
        self._check_frame()
        self._frames.pop()
        self.watch_tensors(find_tree_tensors(result))

    def call_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        if not self.is_enabled:
            return op(*args, **kwargs)
        inputs = find_tree_tensors((args, kwargs))
        if op is torch.ops.aten.lift_fresh.default:
            self._check_host_result(args[0])
        self.release_tensors(inputs)
        with self._check_mutations(op, inputs):
            result = call_with_poisoning(op, args, kwargs)
        self.watch_tensors([*inputs, *find_tree_tensors(result)])
        return result

    def record_host_read(self, tensor: torch.Tensor, copy: torch.Tensor, is_view: bool) -> None:
        """The root is not reported for a view alone, since the whole graph would become one op."""
        frame = self._frames[-1]
        frame.has_float_read |= tensor.is_floating_point()
        if not is_view:
            return
        if frame.module_name != ROOT_NAME:
            self.report_access()
        frame.numpy_views.append((tensor, copy))

    def release_tensors(self, tensors: list[torch.Tensor]) -> None:
        """Report an earlier access to `tensors`, and allow any until they are watched again."""
        self._check_tensors(tensors)
        self._unmark_tensors(tensors)

    def watch_tensors(self, tensors: Iterable[torch.Tensor]) -> None:
        if not self.is_enabled:
            return
        for tensor in filter(_is_watchable, tensors):
            self._frames[-1].tensors[id(tensor)] = tensor
            if private_api.mark_copy_on_write(tensor):
                self._marked_tensors[private_api.get_storage_id(tensor)] = tensor

    def _check_frame(self) -> None:
        frame = self._frames[-1]
        self._check_tensors(frame.tensors.values())
        if not all(has_equal_elements(tensor, copy) for tensor, copy in frame.numpy_views):
            self.report_access()

    def _check_tensors(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in filter(is_plain_tensor, tensors):
            storage_id = private_api.get_storage_id(tensor)
            if storage_id in self._marked_tensors and not private_api.is_copy_on_write(tensor):
                del self._marked_tensors[storage_id]
                self.report_access()

    def _unmark_tensors(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in filter(is_plain_tensor, tensors):
            if self._marked_tensors.pop(private_api.get_storage_id(tensor), None) is not None:
                tensor.untyped_storage().data_ptr()

    def _check_host_result(self, tensor: torch.Tensor) -> None:
        """A leaf module that makes a tensor from host data after a read computes it in Python."""
        frame = self._frames[-1]
        is_result = frame.numpy_views or (frame.has_float_read and tensor.is_floating_point())
        if is_result and not frame.has_submodules:
            self.report_access()

    @contextlib.contextmanager
    def _check_mutations(self, op: Any, inputs: list[torch.Tensor]) -> Iterator[None]:
        """An extension's op whose schema was inferred from C++ declares no mutation."""
        schema = private_api.get_op_schema(op)
        if schema is None or schema.is_mutable or op.namespace in BUILTIN_NAMESPACES:
            yield
            return
        tensors = list(filter(is_plain_tensor, inputs))
        copies = [tensor.clone() for tensor in tensors]
        yield
        if not all(map(has_equal_elements, tensors, copies, strict=True)):
            self.report_access()


class HostReadMode(TorchFunctionMode):
    """`numpy()` and `tolist()` dispatch no op, so this calls `equal` to record their data."""

    def __init__(self, detector: RawAccessDetector) -> None:
        super().__init__()
        self._detector = detector

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self._detector.is_enabled:
            return function(*args, **kwargs)
        if getattr(function, "__name__", "") in _POINTER_METHOD_NAMES and _is_watchable(args[0]):
            self._detector.report_access()
        if function not in (*_VIEW_METHODS, torch.Tensor.tolist):
            return function(*args, **kwargs)
        tensor = args[0]
        with private_api.disable_dispatch_modes():
            self._detector.release_tensors([tensor])
            copy = tensor.clone()
            result = function(*args, **kwargs)
            self._detector.record_host_read(tensor, copy, is_view=function in _VIEW_METHODS)
            self._detector.watch_tensors([tensor])
        torch.equal(tensor, copy)
        return result


def _has_submodules(module: torch.nn.Module) -> bool:
    return next(module.children(), None) is not None


def _is_watchable(tensor: torch.Tensor) -> bool:
    """Parameters are left out, since `flatten_parameters` compares their addresses."""
    return is_plain_tensor(tensor) and not isinstance(tensor, torch.nn.Parameter)
