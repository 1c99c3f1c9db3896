"""Replace calls of ops by Python functions while a module is traced."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

from graphlab.formats.torch import private_api


class SubstitutionMode(TorchFunctionMode):
    """`substitutes` is keyed by names such as "mylib.op.overload", or "mylib.op" for all overloads.

    The ops that a substitute calls are replaced too, except for the op that it replaces.
    """

    def __init__(self, substitutes: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__()
        self._substitutes = substitutes

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        op: Any = function
        if private_api.is_op_packet(function):
            op = getattr(function, "default", None)
        if private_api.is_op_overload(op):
            for name in (str(op), str(op.overloadpacket)):
                if name in self._substitutes:
                    other_substitutes = dict(self._substitutes)
                    substitute = other_substitutes.pop(name)
                    with SubstitutionMode(other_substitutes):
                        return call_with_all_arguments(substitute, op, args, kwargs)
        return function(*args, **kwargs)


def call_with_all_arguments(
    function: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Call `function` in place of `op`, with defaults filled in, and by position where possible."""
    schema = private_api.get_op_schema(op)
    assert schema is not None
    all_args = list(args)
    all_kwargs = {}
    for parameter in schema.arguments[len(args) :]:
        argument = kwargs.get(parameter.name, parameter.default_value)
        if parameter.kwarg_only:
            all_kwargs[parameter.name] = argument
        else:
            all_args.append(argument)
    return function(*all_args, **all_kwargs)
