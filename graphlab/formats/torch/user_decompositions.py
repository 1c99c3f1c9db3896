"""`gl.torch_decomposition`."""

import re
from collections.abc import Callable
from typing import Any

from graphlab.errors import GraphlabError

USER_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}
"""By "namespace.op.overload", or by "namespace.op" for all overloads."""

_QUALIFIED_OP_NAME = re.compile(r"\w+::\w+(\.\w+)?")


def torch_decomposition[F: Callable[..., Any]](op: str | Callable[..., Any]) -> Callable[[F], F]:
    """Register a PyTorch function that replaces `op` in conversions to ONNX, ncnn and C.

    The decorated function takes every argument of the op, and returns what the op returns. It must
    be traceable by `torch.export`. Running and verifying still use the op itself. A later
    registration for the same op replaces an earlier one.

    Args:
        op: A `torch.library.custom_op`, an op or an overload from `torch.ops`, or a name such as
            "mylib::swish" or "aten::add.Tensor".

    Returns:
        A decorator, which returns its function unchanged.

    Raises:
        GraphlabError: `op` is none of these.
    """
    op_name = _get_op_name(op)

    def register_function(function: F) -> F:
        USER_DECOMPOSITIONS[op_name] = function
        return function

    return register_function


def _get_op_name(op: object) -> str:
    if isinstance(op, str):
        if _QUALIFIED_OP_NAME.fullmatch(op):
            return op.replace("::", ".")
    else:
        from graphlab.formats.torch import private_api

        overload = private_api.get_custom_op_overload(op)
        if private_api.is_op_overload(overload) or private_api.is_op_packet(overload):
            return str(overload)
    raise GraphlabError(
        f"op={op!r} is not a PyTorch op. Pass a torch.library.custom_op, an op from torch.ops, "
        'or a name, as in @gl.torch_decomposition("mylib::swish").'
    )
