"""Inspect a module's `forward`, whose annotations may use names that exist only for typing."""

import annotationlib
import inspect
import types
from collections.abc import Callable
from typing import Any


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """The parameters and their defaults, without annotations."""
    signature = inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    parameters = [
        parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()
    ]
    return inspect.Signature(parameters)


def hide_unresolved_annotations(module: Any) -> None:
    """Make `inspect.signature(module.forward)` succeed, which `torch.export` requires.

    This sets an attribute of `module`, which must be a copy. Its class is unchanged.
    """
    forward = module.forward
    try:
        inspect.signature(forward)
    except Exception:  # an annotation is the user's code, and can raise anything
        module.forward = _wrap_without_annotations(forward)


def _wrap_without_annotations(function: Callable[..., Any]) -> Callable[..., Any]:
    if isinstance(function, types.MethodType):
        return types.MethodType(_wrap_without_annotations(function.__func__), function.__self__)

    def call_function(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call_function.__signature__ = get_signature(function)  # type: ignore[attr-defined]
    return call_function
