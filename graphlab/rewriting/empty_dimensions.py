"""Tell a valid dimension of 0, as in an empty KV cache, from one that makes a model unusable."""

import numpy as np
import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.execution import run
from graphlab.model import Model, TensorType


def find_zero_size_problem(model: Model, dynamic_model: Model) -> str | None:
    """Why `model` is unusable, if its dimensions of 0 are the cause.

    `dynamic_model` is the same model with those dimensions left dynamic.
    """
    fed_inputs = [value for value in model.graph.inputs if value.const_value is None]
    if fed_inputs and all(map(_is_declared_empty, fed_inputs)):
        return "every input would be empty"
    try:
        empty_outputs = _find_empty_outputs(model)
    except GraphlabError as error:
        if _is_runnable(dynamic_model):
            return f"the model could not run ({str(error).rstrip('.')})"
        # It runs at no size, so only the declared shapes are available.
        declared_outputs = filter(_is_declared_empty, model.graph.outputs)
        empty_outputs = [str(value.name) for value in declared_outputs]
    else:
        empty_outputs = _exclude_always_empty(empty_outputs, dynamic_model)
    return f"output {empty_outputs[0]!r} would be empty" if empty_outputs else None


def _is_declared_empty(value: ir.Value) -> bool:
    return 0 in (TensorType.from_value(value).shape or ())


def _is_runnable(model: Model) -> bool:
    try:
        run(model)
    except GraphlabError:
        return False
    return True


def _find_empty_outputs(model: Model) -> list[str]:
    outputs = run(model).items()
    return [name for name, data in outputs if isinstance(data, np.ndarray) and data.size == 0]


def _exclude_always_empty(output_names: list[str], dynamic_model: Model) -> list[str]:
    """An output may be empty at any size, like the boxes of a detector that finds no object."""
    if not output_names:
        return []
    try:
        always_empty_names = _find_empty_outputs(dynamic_model)
    except GraphlabError:
        return output_names
    return [name for name in output_names if name not in always_empty_names]
