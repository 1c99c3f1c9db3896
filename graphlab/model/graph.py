"""Queries on an `onnx_ir` graph that hold for every dialect."""

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from graphlab.errors import GraphlabError

MAX_OPS = 1_000_000
"""At about a kilobyte of Python objects per op, a larger graph would exhaust the memory."""

# Looking up an enum member is slow, and `get_subgraphs` does it for every attribute of every op.
_GRAPH = ir.AttributeType.GRAPH
_GRAPHS = ir.AttributeType.GRAPHS


def check_op_count(op_count: int) -> None:
    """Raise ValueError above `MAX_OPS`. The reader that calls this adds the file name."""
    if op_count > MAX_OPS:
        raise ValueError(f"it has over {MAX_OPS:,} ops, which is the limit")


def get_subgraphs(node: ir.Node) -> dict[str, ir.Graph]:
    """The graphs inside a control-flow op, by attribute name."""
    subgraphs = {}
    for name, attribute in node.attributes.data.items():
        attribute_type = attribute.type
        if attribute_type is _GRAPH and not attribute.is_ref():
            subgraphs[name] = attribute.value
        elif attribute_type is _GRAPHS and not attribute.is_ref():
            for index, graph in enumerate(attribute.value):
                subgraphs[f"{name}.{index}"] = graph
    return subgraphs


def walk_nodes(graph: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """Every op, each followed by the ops of its subgraphs."""
    for node in graph:
        yield node
        for subgraph in get_subgraphs(node).values():
            yield from walk_nodes(subgraph)


def get_implicit_inputs(node: ir.Node) -> list[ir.Value]:
    """The outer values that an op's subgraphs read."""
    outer_values = []
    for subgraph in get_subgraphs(node).values():
        for inner_node in subgraph:
            inputs = get_input_values(inner_node)
            outer_values += [value for value in inputs if value.graph is not subgraph]
    return list(dict.fromkeys(outer_values))


def get_input_values(node: ir.Node) -> list[ir.Value]:
    """Every value that an op reads: its inputs, and then its implicit inputs."""
    inputs = [value for value in node.inputs if value is not None]
    if node.attributes.data and get_subgraphs(node):
        return inputs + get_implicit_inputs(node)
    return inputs


def get_output_values(node: ir.Node) -> list[ir.Value]:
    """An op's outputs, without the optional ones that the model omits."""
    return [value for value in node.outputs if value.name]


def get_defined_values(graph: ir.Graph) -> list[ir.Value]:
    """The inputs, weights and op outputs of `graph` itself, without those of its subgraphs."""
    values = [*graph.inputs, *graph.initializers.values()]
    for node in graph:
        values += get_output_values(node)
    return list(dict.fromkeys(values))


def get_attributes(node: ir.Node) -> dict[str, Any]:
    """An op's attributes as Python values. Subgraphs and tensors stay `onnx_ir` objects."""
    attributes = {}
    for name, attribute in node.attributes.data.items():
        value = attribute.value
        attributes[name] = list(value) if isinstance(value, tuple) else value
    return attributes


# These two read `_uses`, because `uses()` copies it, and thousands of ops may read one mask.
def is_unused(value: ir.Value) -> bool:
    return not (value._uses or value.is_graph_input() or value.is_graph_output())


def has_single_consumer(value: ir.Value | None) -> bool:
    """Whether one op alone reads `value`, at one or two of its inputs."""
    if value is None or len(value._uses) > 2 or value.is_graph_output():
        return False
    return len({use.node for use in value._uses}) == 1


def is_constant_op(node: ir.Node) -> bool:
    """Whether `node` is the IR's own Constant op, which holds a tensor in an attribute."""
    return node.op_type == "Constant" and not node.domain


def get_stored_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor that the file holds for a weight or a Constant op's output. No data is read."""
    producer = value.producer()
    if producer is None:
        return value.const_value
    if not is_constant_op(producer) or len(producer.attributes) != 1:
        return None
    (attribute,) = producer.attributes.data.values()
    return None if attribute.is_ref() else _convert_attribute_to_tensor(attribute)


def _convert_attribute_to_tensor(attribute: ir.Attr) -> ir.TensorProtocol | None:
    match attribute.type:
        case ir.AttributeType.TENSOR:
            return attribute.value
        case ir.AttributeType.INT | ir.AttributeType.INTS:
            return ir.tensor(attribute.value, ir.DataType.INT64)
        case ir.AttributeType.FLOAT | ir.AttributeType.FLOATS:
            return ir.tensor(attribute.value, ir.DataType.FLOAT)
        case ir.AttributeType.STRING:
            return _create_string_tensor([attribute.value], [])
        case ir.AttributeType.STRINGS:
            return _create_string_tensor(attribute.value, [len(attribute.value)])
    return None


def _create_string_tensor(texts: Iterable[str | bytes], dims: Iterable[int]) -> ir.StringTensor:
    encoded_texts = [text if isinstance(text, bytes) else text.encode() for text in texts]
    return ir.StringTensor(encoded_texts, shape=ir.Shape(dims))


def get_constant_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """A value's stored tensor, unless it is also a graph input: then that is only a default."""
    if value is None or value.is_graph_input():
        return None
    return get_stored_tensor(value)


def create_weight(name: str | None, data: np.ndarray | ir.TensorProtocol) -> ir.Value:
    """A value that holds an array or a stored tensor."""
    tensor: ir.TensorProtocol
    if not isinstance(data, np.ndarray):
        tensor = data
    elif data.dtype.kind == "O":
        tensor = _create_string_tensor(data.ravel().tolist(), data.shape)
    else:
        tensor = ir.Tensor(data)
    tensor_type = ir.TensorType(tensor.dtype)
    shape = cast(ir.Shape, tensor.shape)
    return ir.Value(name=name, type=tensor_type, shape=shape, const_value=tensor)


def create_missing_weight(message: str, dtype: ir.DataType, shape: ir.Shape) -> ir.TensorProtocol:
    """A tensor that can be displayed, and that raises GraphlabError(message) if it is read."""

    def raise_missing_error() -> ir.TensorProtocol:
        raise GraphlabError(message)

    return ir.LazyTensor(raise_missing_error, dtype, shape)


def find_ancestors(
    values: Iterable[ir.Value], is_boundary: Callable[[ir.Value], bool]
) -> set[ir.Node]:
    """The ops that compute `values`, going back as far as the values that satisfy `is_boundary`."""
    ancestors: set[ir.Node] = set()
    pending_values = list(values)
    while pending_values:
        node = pending_values.pop().producer()
        if node is not None and node not in ancestors:
            ancestors.add(node)
            pending_values += [value for value in get_input_values(node) if not is_boundary(value)]
    return ancestors


def depends_on_op(value: ir.Value, node: ir.Node) -> bool:
    """Whether `value` is computed from an output of `node`, so that `node` cannot read it."""
    return node in find_ancestors([value], is_boundary=lambda _: False)


class UniqueNameGenerator:
    """Generates names that differ from each other and from `used_names`."""

    def __init__(self, used_names: Iterable[str | None] = ()) -> None:
        self._used_names = set(used_names)
        self._last_suffixes: dict[str, int] = {}

    def generate_name(self, requested_name: str) -> str:
        """`requested_name`, with a numeric suffix if it is in use."""
        name = requested_name
        while name in self._used_names:
            suffix = self._last_suffixes.get(requested_name, 0) + 1
            self._last_suffixes[requested_name] = suffix
            name = f"{requested_name}_{suffix}"
        self._used_names.add(name)
        return name


@contextlib.contextmanager
def pause_gc() -> Iterator[None]:
    """Building a graph allocates many objects and frees few, so collection doubles its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
