"""What the Op tab shows."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.model import Model, TensorType, costs
from graphlab.model.graph import (
    get_attributes,
    get_input_values,
    get_stored_tensor,
)
from graphlab.model.types import ELEMENT_NAMES
from graphlab.ui.labels import format_small_constant

_MAX_TEXT_LENGTH = 2000
_MAX_LISTED_ELEMENTS = 256
_MAX_READ_ELEMENTS = 1_000_000
"""A larger tensor is not read just to show its first elements."""
_MAX_SETTING_LENGTH = 16


def get_op_details(model: Model, node: ir.Node, show_values: bool = True) -> dict[str, Any]:
    """The `OpDetails` of widgets/src/protocol.ts. Without `show_values`, no weight's data."""
    documentation = model.format.get_op_documentation(model, node)

    def describe_operands(
        values: Sequence[ir.Value | None], roles: Sequence[str]
    ) -> list[dict[str, Any]]:
        return [
            _describe_operand(model, node, value, role, show_values)
            for value, role in _pair_with_roles(values, roles)
        ]

    explicit_input_count = sum(value is not None for value in node.inputs)
    implicit_inputs = get_input_values(node)[explicit_input_count:]
    inputs = describe_operands(node.inputs, documentation.inputs)
    inputs += describe_operands(implicit_inputs, ["captured"])
    return {
        "name": node.name,
        "op": _format_op_type(node),
        "scope": model.format.get_scope(node),
        "source": model.format.get_source_line(node),
        "attributes": _describe_attributes(node, show_values),
        "inputs": inputs,
        "outputs": describe_operands(node.outputs, documentation.outputs),
        "parameters": model.parameter_counts.get(node, 0),
        "flops": costs.count_flops(model, node),
        "doc": documentation.text,
    }


def _format_op_type(node: ir.Node) -> str:
    text = f"{node.domain}::{node.op_type}" if node.domain else node.op_type
    return f"{text}.{node.overload}" if node.overload else text


def _pair_with_roles(
    values: Sequence[ir.Value | None], roles: Sequence[str]
) -> Iterator[tuple[ir.Value, str]]:
    """Skips omitted operands. The last role may be variadic, so it repeats."""
    last_role = roles[-1] if roles else ""
    for index, value in enumerate(values):
        if value is not None and value.name:
            yield value, roles[index] if index < len(roles) else last_role


def _describe_operand(
    model: Model, node: ir.Node, value: ir.Value, role: str, show_values: bool
) -> dict[str, Any]:
    type_text = str(model.types[value])
    qparams = model.quantization_table.describe_qparams(value) if show_values else ""
    producer = value.producer()
    is_output = producer is node
    consumers = value.consumers() if is_output else []
    return {
        "role": role,
        "name": value.name,
        "type": f"{type_text}, {qparams}" if qparams else type_text,
        "is_weight": get_stored_tensor(value) is not None,
        "values": format_small_constant(model, value) if show_values else None,
        "producer": None if producer is None or is_output else producer.name,
        "consumers": [consumer.name for consumer in consumers],
    }


def _describe_attributes(node: ir.Node, show_values: bool) -> list[tuple[str, str]]:
    is_constant = any(get_stored_tensor(value) is not None for value in node.outputs)
    if is_constant and not show_values:  # its attribute is a weight
        return []
    attributes = get_attributes(node).items()
    return [(name, _format_attribute(value, show_values)) for name, value in attributes]


def _format_attribute(value: object, show_values: bool) -> str:
    if isinstance(value, ir.Graph):
        return f"graph of {len(value)} ops"
    if isinstance(value, ir.TensorProtocol):
        return _format_tensor(value, show_values)
    if isinstance(value, list):
        if not show_values and _is_weight_list(value):
            return f"list of {len(value):,}"
        return _format_elements(value, len(value), show_values)
    text = f"{value:.7g}" if isinstance(value, float | np.floating) else str(value)
    if len(text) > _MAX_TEXT_LENGTH:
        return f"{text[:_MAX_TEXT_LENGTH]}… ({len(text):,} characters)"
    return text


def _is_weight_list(elements: list[Any]) -> bool:
    """Classical models, such as trees and linear ones, hold their parameters in attributes."""
    return len(elements) > _MAX_SETTING_LENGTH or any(type(item) is float for item in elements)


def _format_tensor(tensor: ir.TensorProtocol, show_values: bool) -> str:
    type_text = str(TensorType(ELEMENT_NAMES.get(tensor.dtype), tuple(tensor.shape.numpy())))
    if not show_values or tensor.size > _MAX_READ_ELEMENTS:
        return type_text
    try:
        elements = tensor.numpy().reshape(-1)
    except Exception:  # each format's loader has its own errors, which a run reports
        return type_text
    return f"{type_text} {_format_elements(elements, elements.size, show_values)}"


def _format_elements(elements: Any, count: int, show_values: bool) -> str:
    texts = [_format_attribute(item, show_values) for item in elements[:_MAX_LISTED_ELEMENTS]]
    if count > _MAX_LISTED_ELEMENTS:
        texts.append(f"… ({count:,} in all)")
    return f"[{', '.join(texts)}]"
