"""Bind inputs that are nested as the module takes them to the flat inputs of its graph."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.formats.torch import caches
from graphlab.formats.torch.nesting import is_dataclass_like


def flatten_inputs(model_name: str, parameters: Mapping[str, Any], inputs: Any) -> Any:
    """`inputs` as a dict of tensors, or unchanged if it is not nested like `parameters`.

    Args:
        model_name: For error messages.
        parameters: `Interface.arguments` of the model.
        inputs: What the user passed.

    Raises:
        GraphlabError: An argument differs from the constant that export fixed it at.
    """
    if _is_flat_signature(parameters):
        return inputs
    expanded_inputs = caches.map_caches(caches.convert_cache_to_dict, inputs)
    arguments = _bind_parameter_names(list(parameters), expanded_inputs)
    binder = _InputBinder(model_name)
    try:
        for name, expected in parameters.items():
            binder.bind_item(name, expected, arguments, name)
    except LookupError:
        return binder.remove_constants(parameters, inputs)
    return binder.feeds


def _is_flat_signature(parameters: Mapping[str, Any]) -> bool:
    """Whether each parameter is one graph input of the same name."""
    return all(
        isinstance(value, ir.Value) and value.name == name for name, value in parameters.items()
    )


def _bind_parameter_names(names: list[str], inputs: Any) -> Mapping[str, Any]:
    """`inputs` by parameter name. Inputs that do not fit `names` may be the only argument."""
    if isinstance(inputs, Mapping):
        if inputs.keys() <= set(names):
            return inputs
    else:
        positional = inputs if isinstance(inputs, tuple) else (inputs,)
        if len(positional) <= len(names):
            return dict(zip(names, positional, strict=False))
    return {names[0]: inputs} if len(names) == 1 else {}


class _InputBinder:
    """Collects `feeds`. Each method raises LookupError if the nesting is not the expected one."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self.feeds: dict[str, Any] = {}

    def bind_item(self, path: str, expected: Any, container: Any, key: Any) -> None:
        """Bind `container[key]`, whose name in messages is `path`, to the tree `expected`."""
        if isinstance(expected, ir.Value):
            self._bind_tensor(path, expected, container[key])
        elif isinstance(expected, dict | list | tuple):
            if expected or (isinstance(container, Mapping) and container.get(key)):
                self._bind_container(path, expected, container[key])
        else:
            is_omitted = isinstance(container, Mapping) and key not in container
            if not is_omitted:
                self._check_constant(path, expected, container[key])

    def remove_constants(self, parameters: Mapping[str, Any], inputs: Any) -> Any:
        """Flat `inputs` without the arguments, such as `use_cache`, that export has fixed."""
        if not isinstance(inputs, Mapping):
            return inputs
        remaining_inputs = dict(inputs)
        for name, expected in parameters.items():
            is_constant = isinstance(expected, bool | int | float | str)
            if is_constant and name in inputs and not hasattr(inputs[name], "shape"):
                self._check_constant(name, expected, remaining_inputs.pop(name))
        return remaining_inputs

    def _bind_tensor(self, path: str, value: ir.Value, actual: Any) -> None:
        if isinstance(actual, Mapping | tuple):
            raise LookupError(path)
        self.feeds[str(value.name)] = actual

    def _bind_container(self, path: str, expected: Any, actual: Any) -> None:
        is_dict = isinstance(expected, dict)
        if not isinstance(actual, Mapping if is_dict else list | tuple):
            if not is_dataclass_like(actual):
                raise LookupError(path)
            actual = vars(actual)
        if len(actual) != len(expected):
            raise LookupError(path)
        for key, item in expected.items() if is_dict else enumerate(expected):
            self.bind_item(f"{path}[{key!r}]", item, actual, key)

    def _check_constant(self, path: str, expected: Any, actual: Any) -> None:
        if hasattr(actual, "shape"):
            raise LookupError(path)
        if actual != expected:
            raise GraphlabError(
                f"{self._model_name}: {path} was fixed at {expected!r} by export, "
                f"but is {actual!r}. Export it again."
            )
