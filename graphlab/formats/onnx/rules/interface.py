"""Passes that change which inputs and outputs a model has, or their types."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from graphlab.errors import GraphlabError, format_name_suggestion
from graphlab.execution.inputs import validate_input
from graphlab.formats.onnx.map_types import clear_map_type, get_vocabulary
from graphlab.formats.onnx.rules.context import OnnxContext
from graphlab.model import Model, TensorType
from graphlab.model.graph import create_weight, has_single_consumer
from graphlab.model.maps import get_map_type
from graphlab.rewriting.driver import copy_model
from graphlab.rewriting.pass_types import (
    FunctionalPass,
    InPlacePass,
    Pass,
    Step,
    get_qualified_op_type,
)


@FunctionalPass
def freeze_initializers(model: Model) -> tuple[Model, list[Step]]:
    """A weight that is also listed as an input is only a default, so nothing may fold it.

    It is taken off the list of inputs, unless the model was loaded with data for it.
    """
    fed_names = model.example_inputs or {}
    names = {value.name for value in model.graph.inputs if value.const_value is not None}
    names -= fed_names.keys()
    if not names:
        return model, []
    result = copy_model(model)
    for value in list(result.graph.inputs):
        if value.name in names and value.const_value is not None:
            _convert_input_to_weight(value, value.const_value, result.graph)
    return result, [Step("freeze_initializers", [], [], {})]


def pin_inputs(values: Mapping[str, ArrayLike] | None = None, /, **more: ArrayLike) -> Pass:
    """Replace inputs by constants, as in `pin_inputs(sample_rate=16000)`.

    The result is verified against the original with the same constants.

    Args:
        values: The same as `more`, for names that are not Python identifiers.
        **more: The data of each input to replace.

    Returns:
        A pass that raises GraphlabError if a name is unknown or its data does not fit the input.
    """
    pinned_values = {**(values or {}), **more}

    def pin_inputs(model: Model) -> tuple[Model, list[Step]]:
        """An input becomes a constant. "simplify" can then remove the branches that it selects."""
        if not pinned_values:
            return model, []
        result = copy_model(model)
        inputs = {str(value.name): value for value in result.graph.inputs}
        for name, data in pinned_values.items():
            if name not in inputs:
                suggestion = format_name_suggestion(name, inputs)
                raise GraphlabError(f"{model.name} has no input {name!r}. {suggestion}")
            tensor = _convert_pinned_data(data, inputs[name], f"{model.name}: input {name!r}")
            _convert_input_to_weight(inputs[name], tensor, result.graph)
        if model.example_inputs is not None:
            feeds = model.example_inputs.items()
            remaining_feeds = {name: data for name, data in feeds if name not in pinned_values}
            result = dataclasses.replace(result, example_inputs=remaining_feeds)
        return result, [Step("pin_inputs", [], [], {})]

    return FunctionalPass(pin_inputs, removes_inputs=True)


def _convert_pinned_data(data: ArrayLike, value: ir.Value, subject: str) -> ir.TensorProtocol:
    if not isinstance(value.type, ir.TensorType):
        raise GraphlabError(f"{subject} is not a tensor, so no weight can replace it.")
    array = validate_input(data, value.type, TensorType.from_input(value), subject)
    tensor = create_weight(value.name, array).const_value
    assert tensor is not None
    return tensor


def _convert_input_to_weight(value: ir.Value, tensor: ir.TensorProtocol, graph: ir.Graph) -> None:
    graph.inputs.remove(value)
    value.const_value = tensor
    value.type = ir.TensorType(tensor.dtype)
    value.shape = ir.Shape(tensor.shape.numpy())
    graph.register_initializer(value)


@InPlacePass
def remove_zip_map(context: OnnxContext) -> Step | None:
    """A ZipMap only labels the columns of its input. The output becomes that float32 matrix."""
    graph = context.model.graph
    removed_names = []
    for node in list(graph):
        if get_qualified_op_type(node) != "ai.onnx.ml.ZipMap":
            continue
        old_output = node.outputs[0]
        if not old_output.is_graph_output() or old_output.consumers():
            continue
        shape = context.get_shape(node.inputs[0])
        is_vector = shape is not None and len(shape) == 1
        identity = ir.node("Identity", node.inputs, name=node.name)
        output = identity.outputs[0]
        output.name = old_output.name
        output.type = ir.TensorType(ir.DataType.FLOAT)
        label_count = max(len(attribute.value) for attribute in node.attributes.values())
        output.shape = ir.Shape([label_count] if is_vector else [None, label_count])
        old_output.replace_all_uses_with(output, replace_graph_outputs=True)
        graph.insert_before(node, identity)
        graph.remove(node, safe=True)
        removed_names.append(str(node.name))
    return Step("remove_zip_map", removed_names, removed_names, {}) if removed_names else None


@functools.partial(FunctionalPass, changes_results=True)
def remove_dict_vectorizer(model: Model) -> tuple[Model, list[Step]]:
    """A DictVectorizer only orders the values of a map. The input becomes that row of values."""
    result = copy_model(model)
    steps = []
    feeds = dict(model.example_inputs or {})
    for value in result.graph.inputs:
        map_type = get_map_type(value)
        if map_type is None or not has_single_consumer(value):
            continue
        (node,) = value.consumers()
        vocabulary = get_vocabulary(node)
        if not vocabulary or node.graph is not result.graph or node.outputs[0].is_graph_output():
            continue
        clear_map_type(value)
        value.type = ir.TensorType(map_type.value_dtype)
        value.shape = ir.Shape([1, len(vocabulary)])
        tensors = {str(node.outputs[0].name): str(value.name)}
        node.outputs[0].replace_all_uses_with(value)
        result.graph.remove(node, safe=True)
        steps.append(Step("remove_dict_vectorizer", [str(node.name)], [], tensors))
        if (row := feeds.get(str(value.name))) is not None:
            entries = [row.get(key, 0) for key in vocabulary]
            feeds[str(value.name)] = np.array([entries], map_type.value_dtype.numpy())
    if not steps:
        return model, []
    return dataclasses.replace(result, example_inputs=feeds or None), steps
