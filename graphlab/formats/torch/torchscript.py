"""Every use of TorchScript, which PyTorch has deprecated and is removing incrementally."""

import contextlib
from typing import Any

import torch

from graphlab.errors import GraphlabError
from graphlab.formats.torch import private_api
from graphlab.formats.torch.diagnostics import summarize_error, suppress_diagnostics
from graphlab.system.source_files import SourceFile

_LOAD_ERRORS = (
    EOFError,
    LookupError,
    MemoryError,
    OSError,
    OverflowError,
    RuntimeError,
    TypeError,
    ValueError,
)
"""What PyTorch's loader raises for a corrupt file or an unknown op."""


def load_script_module(source: SourceFile) -> torch.nn.Module:
    """Load a TorchScript file on the CPU. This can run code from the file."""
    load_module = private_api.find_torchscript_loader()
    if load_module is None:
        raise GraphlabError(
            f"{source.name} is TorchScript, a format that PyTorch has dropped: "
            f"version {torch.__version__} cannot load it. Install torch 2.16, "
            "or save the original module with torch.export.save and open that .pt2."
        )
    try:
        with suppress_diagnostics(), source.path.open("rb") as file:
            module = load_module(file, map_location="cpu")
    except _LOAD_ERRORS as error:
        raise GraphlabError(
            f"{source.name} is TorchScript that PyTorch cannot load: {summarize_error(error)}. "
            "Import the library that defines its custom ops, or save it again."
        ) from None
    if not hasattr(module, "forward"):
        raise GraphlabError(
            f"{source.name} is damaged or unsupported: its TorchScript module has no method "
            "'forward'. Export it again."
        )
    return module


def is_script_module(module: object) -> bool:
    script_module_class = _find_jit_attribute("ScriptModule")
    return script_module_class is not None and isinstance(module, script_module_class)


def is_script_method(method: object) -> bool:
    return isinstance(method, getattr(torch, "ScriptMethod", ()))


def disable_optimizations() -> contextlib.AbstractContextManager[Any]:
    """In this context, TorchScript runs the ops of its graph without fusing any."""
    set_optimization = _find_jit_attribute("optimized_execution")
    if set_optimization is None:
        return contextlib.nullcontext()
    return set_optimization(False)


def _find_jit_attribute(name: str) -> Any:
    """`torch.jit.<name>`, or None if this release has removed it."""
    jit_module = getattr(torch, "jit", None)
    return getattr(jit_module, name, None)
