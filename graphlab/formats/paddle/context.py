"""The rewrite context of Paddle graphs, which keeps each op's JSON in step with its attributes."""

import dataclasses
import math
from typing import Any

import onnx_ir as ir

from graphlab.formats.paddle.operation import DOMAIN, Json, get_operation
from graphlab.model.graph import walk_nodes
from graphlab.rewriting.attributes import find_changed_attributes
from graphlab.rewriting.context import Context, require_same_inputs
from graphlab.rewriting.pass_types import MatchFailure, require

_DYNAMIC_SIZE = -1


class PaddleContext(Context):
    op_domain = DOMAIN
    is_editable = True

    def finalize_node(self, node: ir.Node, original: ir.Node | None) -> None:
        """Paddle itself runs an op from its JSON, and PyTorch from its attributes."""
        if original is None:
            raise MatchFailure("a new Paddle op must be a copy, from context.like")
        require_same_inputs(node, original)
        changed_values = find_changed_attributes(node, original)
        require("dtype" not in changed_values, "the element types of a Paddle graph are fixed")
        operation = get_operation(original)
        encoded_attributes = []
        for item in operation.json["A"]:
            if item["N"] in changed_values:
                item = item | {"AT": _encode_like(item["AT"], changed_values[item["N"]])}
            encoded_attributes.append(item)
        json = operation.json | {"A": encoded_attributes}
        node.meta["operation"] = dataclasses.replace(operation, json=json)
        for value, original_value in zip(node.outputs, original.outputs, strict=True):
            value.type = original_value.type
            value.shape = original_value.shape
            value.meta.update(original_value.meta)

    def get_bypass_value(self, node: ir.Node, source: ir.Value) -> ir.Value:
        require(source.dtype == node.outputs[0].dtype, "its input and its output differ in type")
        return super().get_bypass_value(node, source)

    def reset_declared_shapes(self) -> None:
        """Paddle needs each tensor's rank, and checks it when the tensor is fed to an op."""
        super().reset_declared_shapes()
        for node in walk_nodes(self.model.graph):
            for value in node.outputs:
                if value.dtype is not None:
                    value.meta["type"] = _make_sizes_dynamic(value.meta["type"])

    def redeclare_types(self) -> None:
        """No accepted edit changes an element type."""


def _encode_like(encoded: Any, value: Any) -> Any:
    """`value` with the type tags of the attribute `encoded`."""
    if isinstance(encoded, dict):
        require("D" in encoded, "an attribute that is not finite cannot be set")
        return encoded | {"D": _encode_like(encoded["D"], value)}
    if isinstance(encoded, list):
        require(bool(encoded), "the element type of an empty list is not known")
        return [_encode_like(encoded[0], item) for item in value]
    require(type(value) is type(encoded), f"it takes {type(encoded).__name__}, not {value!r}")
    require(not isinstance(value, float) or math.isfinite(value), "the value must be finite")
    return value


def _make_sizes_dynamic(tensor_type: Json) -> Json:
    element_type, sizes, *layout = tensor_type["D"]
    return tensor_type | {"D": [element_type, [_DYNAMIC_SIZE] * len(sizes), *layout]}
