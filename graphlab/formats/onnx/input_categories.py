"""Read the categories of an input from the encoders that it reaches.

An encoder rejects or ignores other values, so inputs that are generated without them test nothing.
"""

from collections.abc import Sequence

import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.model.categories import CATEGORIES_KEY
from graphlab.model.graph import get_constant_tensor

_CATEGORY_ATTRIBUTES = {
    "OneHotEncoder": ("cats_strings", "cats_int64s"),
    "LabelEncoder": ("keys_strings", "keys_int64s"),
    "TfIdfVectorizer": ("pool_strings", "pool_int64s"),
}
_COLUMN_SELECTORS = ("Gather", "ArrayFeatureExtractor")
_VALUE_PRESERVING_OPS = frozenset(
    "Identity Reshape Flatten Squeeze Unsqueeze Concat StringNormalizer Tokenizer".split()
)


def record_input_categories(graph: ir.Graph) -> None:
    for value in graph.inputs:
        if value.dtype in (ir.DataType.STRING, ir.DataType.INT64):
            if categories := _find_categories(value):
                value.meta[CATEGORIES_KEY] = categories


def _find_categories(graph_input: ir.Value) -> dict[int | None, Sequence[int | str]]:
    categories: dict[int | None, Sequence[int | str]] = {}
    pending_values: list[tuple[ir.Value, int | None]] = [(graph_input, None)]
    visited_nodes = set()
    while pending_values:
        value, column = pending_values.pop()
        for node, index in value.uses():
            if node in visited_nodes or not node.outputs:
                continue
            visited_nodes.add(node)
            if node.op_type in _VALUE_PRESERVING_OPS:
                pending_values.append((node.outputs[0], column))
            elif node.op_type in _COLUMN_SELECTORS and index == 0:
                pending_values.append((node.outputs[0], _read_column(node)))
            elif listed_values := _read_categories(node, graph_input.dtype):
                categories[column] = listed_values
    return categories


def _read_categories(node: ir.Node, dtype: ir.DataType | None) -> Sequence[int | str]:
    is_string = dtype == ir.DataType.STRING
    expected_type = ir.AttributeType.STRINGS if is_string else ir.AttributeType.INTS
    for name in _CATEGORY_ATTRIBUTES.get(node.op_type, ()):
        attribute = node.attributes.get(name)
        if attribute is not None and attribute.type is expected_type and attribute.value:
            return tuple(attribute.value)
    return ()


def _read_column(selector: ir.Node) -> int | None:
    """The index that `selector` takes, if it takes a single constant one."""
    tensor = get_constant_tensor(selector.inputs[-1])
    if tensor is None or tensor.size != 1 or tensor.dtype != ir.DataType.INT64:
        return None
    try:
        return int(tensor.numpy().item())
    except GraphlabError, ValueError:  # the data is missing or damaged, which a run reports
        return None
