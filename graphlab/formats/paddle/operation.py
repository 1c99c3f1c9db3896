"""What a node records about the Paddle op that it was read from.

Paddle passes a list of tensors as one value, which `combine` packs and `split` unpacks. Here a
node has the tensors themselves as inputs and outputs, and its `Operation` says how they group.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

DOMAIN = "pd_op"
READ_ONLY_OPS = ("batch_norm_", "share_data_")
"""They are named as in-place ops, but in inference they leave their inputs as they are."""

type Json = dict[str, Any]
type OperandIndices = int | list[int] | None
"""One of Paddle's operands among a node's values: an index, a list of them, or None if omitted."""

_TYPE = ir.DataType
ELEMENT_TYPES_BY_TAG = {
    "bool": _TYPE.BOOL,
    "i8": _TYPE.INT8,
    "ui8": _TYPE.UINT8,
    "i16": _TYPE.INT16,
    "i32": _TYPE.INT32,
    "i64": _TYPE.INT64,
    "f16": _TYPE.FLOAT16,
    "bf16": _TYPE.BFLOAT16,
    "f32": _TYPE.FLOAT,
    "f64": _TYPE.DOUBLE,
    "c64": _TYPE.COMPLEX64,
    "c128": _TYPE.COMPLEX128,
}


@dataclass(frozen=True)
class Operation:
    arguments: list[OperandIndices]
    """Indices into `node.inputs`."""
    results: list[OperandIndices]
    """Indices into `node.outputs`."""
    scope: str
    json: Json


def get_operation(node: ir.Node) -> Operation:
    return node.meta["operation"]


def select_operand(items: Sequence[Any], indices: OperandIndices) -> Any:
    """The item, the list of items, or the None that `indices` stands for."""
    if indices is None:
        return None
    if isinstance(indices, list):
        return [items[index] for index in indices]
    return items[indices]


def list_indices(indices: OperandIndices) -> list[int]:
    if indices is None:
        return []
    return indices if isinstance(indices, list) else [indices]


def get_mutated_input(node: ir.Node) -> ir.Value | None:
    """The input that an in-place op overwrites, or of which `share_data_` makes an alias."""
    if not node.op_type.endswith("_") or node.op_type == "batch_norm_":
        return None
    index = 1 if node.op_type == "assign_out_" else 0
    return node.inputs[index] if index < len(node.inputs) else None
