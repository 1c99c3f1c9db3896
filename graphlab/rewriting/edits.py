"""Edits by hand. Each function here returns passes for `gl.rewrite` or `History.apply`.

The edits work on any dialect, through the hooks of its `Context`.
"""

import dataclasses
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from graphlab.errors import GraphlabError
from graphlab.model import Model, TensorType
from graphlab.model.graph import get_stored_tensor
from graphlab.model.types import is_float
from graphlab.rewriting.context import Context, get_optional_input
from graphlab.rewriting.driver import RewriteDriver
from graphlab.rewriting.pass_types import (
    ANY_FORMAT,
    FunctionalPass,
    InPlacePass,
    MatchFailure,
    Pass,
    Rule,
    RuleFunction,
    RuleResult,
    Step,
)


def set_attribute(op: str, name: str, value: object) -> list[Pass]:
    """Set or remove one attribute of an op. The declared types are updated.

    Args:
        op: The name of the op.
        name: The name of the attribute.
        value: Its new value, or None to remove it.

    Returns:
        Passes that raise GraphlabError if the op does not take this attribute or value.
    """

    def set_attribute(node: ir.Node, context: Context) -> RuleResult:
        """An attribute is set by hand."""
        attributes = {name: context.convert_attribute(node, name, value)}
        return context.like(node, **attributes)

    return _create_op_edit(set_attribute, op)


def bypass(op: str, input: int = 0) -> list[Pass]:
    """Remove an op, and pass one of its inputs to the consumers of its output.

    Args:
        op: The name of the op.
        input: The index of the input.

    Returns:
        Passes that raise GraphlabError if the op has no such input.
    """

    def bypass(node: ir.Node, context: Context) -> RuleResult:
        """An op is left out by hand: its consumers get its input."""
        source = get_optional_input(node, input) if input >= 0 else None
        if source is None:
            raise MatchFailure(f"it has no input {input}")
        return context.get_bypass_value(node, source)

    return _create_op_edit(bypass, op)


def _create_op_edit(function: RuleFunction, op_name: str) -> list[Pass]:
    return [
        Rule(function, target_op_name=op_name, changes_results=True, format=ANY_FORMAT),
        InPlacePass(_update_types, changes_results=True, format=ANY_FORMAT),
    ]


def _update_types(context: Context) -> None:
    """The declared types follow an edit."""
    context.redeclare_types()


def replace_weight(name: str, data: ArrayLike) -> Pass:
    """Replace the data of a weight, for every op that reads it.

    Args:
        name: The name of the weight.
        data: An array or tensor of the weight's shape. It is cast to the weight's element type.

    Returns:
        A pass that raises GraphlabError if the shape differs, or if the cast would lose values.
    """
    array = _copy_to_array(data)

    def replace_weight(context: Context) -> Step:
        """A weight is replaced by hand."""
        model = dataclasses.replace(context.model)  # drops the cached table of tensor names
        weight = model.get_value(name)
        old_tensor = get_stored_tensor(weight)
        if old_tensor is None:
            raise GraphlabError(
                f"{model.name}: {name!r} is not a weight. Choose one from model.tensors."
            )
        new_array = _cast_like(array, old_tensor)
        if new_array is None:
            weight_type = TensorType(old_tensor.dtype.numpy().name, tuple(old_tensor.shape.numpy()))
            raise GraphlabError(
                f"{model.name}: weight {name!r} is {weight_type}, which cannot hold these values "
                f"of {TensorType.from_data(array)}. Give an array of its shape and type."
            )
        _store_array(weight, new_array, old_tensor)
        if context.may_affect_shapes(weight, new_array):
            context.reset_declared_shapes()
            context.redeclare_types()
        consumer_names = [str(node.name) for node in weight.consumers()]
        return Step("replace_weight", consumer_names, consumer_names, {})

    return InPlacePass(replace_weight, changes_results=True, format=ANY_FORMAT)


def _copy_to_array(data: Any) -> np.ndarray:
    """A framework's tensor may track gradients, or be on another device."""
    return np.array(data.detach().cpu() if hasattr(data, "detach") else data)


def _cast_like(array: np.ndarray, tensor: ir.TensorProtocol) -> np.ndarray | None:
    """`array` in the type of `tensor`. None if the shapes differ, or a value does not fit."""
    dtype = tensor.dtype.numpy()
    cast_array = array
    if array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            cast_array = array.astype(dtype)
    if array.shape != tensor.shape.numpy() or cast_array.dtype != dtype:
        return None
    if is_float(dtype):
        is_preserved = np.isfinite(cast_array) == np.isfinite(array)
    else:
        is_preserved = cast_array == array
    return cast_array if np.all(is_preserved) else None


def _store_array(weight: ir.Value, array: np.ndarray, old_tensor: ir.TensorProtocol) -> None:
    tensor = ir.Tensor(
        array, doc_string=old_tensor.doc_string, metadata_props=dict(old_tensor.metadata_props)
    )
    constant_op = weight.producer()
    if constant_op is None:
        weight.const_value = tensor
    else:
        constant_op.attributes.clear()
        constant_op.attributes.add(ir.AttrTensor("value", tensor))


def add_output(tensor: str) -> Pass:
    """Append a tensor to the model's outputs.

    Args:
        tensor: The name of a tensor, or of an op, which stands for its first output.

    Returns:
        A pass that raises GraphlabError if there is no such tensor, or its type is unknown.
    """

    def add_output(model: Model) -> tuple[Model, list[Step]]:
        """A tensor becomes an output, so that any runtime returns it."""
        driver = RewriteDriver(model)
        driver.context.require_editable()
        original_value = model.get_value(tensor)
        if original_value.is_graph_output():
            return model, []
        value = driver.context.model.get_value(tensor)
        driver.ir.graph.outputs.append(value)
        driver.context.declare_output(value, model.types[original_value])
        return model.replace_graph(driver.ir), [Step("add_output", [], [], {})]

    return FunctionalPass(add_output, format=ANY_FORMAT)
