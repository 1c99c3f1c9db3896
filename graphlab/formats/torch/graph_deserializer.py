"""Convert the nodes and arguments of a serialized PyTorch graph to `onnx_ir`."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import onnx_ir as ir

from graphlab.formats.torch import expressions, schema
from graphlab.formats.torch.calls import (
    DEVICE,
    Argument,
    OpTarget,
    TorchConstant,
    iterate_leaves,
    make_node,
    select_values,
)
from graphlab.formats.torch.subclasses import INNER_TENSOR_OP, SubclassWeight, reject_subclasses
from graphlab.model import scopes
from graphlab.model.graph import UniqueNameGenerator, check_op_count
from graphlab.model.types import ELEMENT_TYPES

type SymbolTable = dict[str, ir.Value | SubclassWeight]
"""The values of one graph, by their names in the file."""

_SCALAR_TYPES = {
    "as_sym_int": ir.DataType.INT64,
    "as_sym_bool": ir.DataType.BOOL,
    "as_sym_float": ir.DataType.DOUBLE,
}
_CONSTANT_PARSERS: dict[str, Callable[[Any], Any]] = {
    "as_int": int,
    "as_float": float,  # also parses "Infinity" and "NaN"
    "as_bool": bool,
    "as_string": str,
    "as_none": lambda _: None,
    "as_complex": lambda parts: complex(float(parts["real"]), float(parts["imag"])),
    "as_device": lambda _: DEVICE,
    "as_scalar_type": lambda code: TorchConstant(schema.DTYPES[code]),
    "as_memory_format": lambda code: TorchConstant(schema.MEMORY_FORMATS[code]),
    "as_layout": lambda code: TorchConstant(schema.LAYOUTS[code]),
}
_NESTED_LIST_ITEM_TAGS = {
    "as_int_lists": "as_ints",
    "as_float_lists": "as_floats",
    "as_nested_tensors": "as_tensors",
}
"""Any other list's tag is the plural of its items' tag."""

_EFFECT_WRAPPER = "torch.ops.higher_order.with_effects"
_REGION_GRAPH_INDICES = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}
"""For each op that wraps a region, the index of the graph among its arguments."""
_MODULE_PATH_IN_STACK = re.compile(r"(?:^|;)[^,;]*,([^,;]*),")
"""An `nn_module_stack` has the form "key,path,class;key,path,class"."""


class GraphDeserializer:
    """Converts the graphs of one program, and keeps op and tensor names unique across them."""

    def __init__(self) -> None:
        self.op_names = UniqueNameGenerator()
        self.tensor_names = UniqueNameGenerator()
        self.size_hints: dict[str, int] = {}
        """The value of each size expression in the example that was exported."""

    def deserialize_nodes(
        self,
        graph: schema.Graph,
        symbols: SymbolTable,
        autocast_dtype: TorchConstant | None = None,
    ) -> Iterator[ir.Node]:
        """Yield the nodes of `graph`, and add their outputs to `symbols`."""
        check_op_count(len(graph.nodes))
        for node in graph.nodes:
            if node.target == _EFFECT_WRAPPER:
                node = _unwrap_effectful_op(node)
            target = _parse_target(node.target)
            if target.namespace == "higher_order" and target.op_type in _REGION_GRAPH_INDICES:
                yield from self._inline_region(node, target.op_type, symbols, autocast_dtype)
                continue
            arguments = [
                (argument.name, self.deserialize_argument(argument.arg, symbols))
                for argument in node.inputs
            ]
            if target == INNER_TENSOR_OP and isinstance(arguments[0][1], SubclassWeight):
                (_, subclass), (_, attribute) = arguments
                symbols[str(_get_value_name(node.outputs[0]))] = subclass.inner_weights[attribute]
                continue
            reject_subclasses([tree for _, tree in arguments], node.target)
            results = [self.define_values(output, graph, symbols) for output in node.outputs]
            yield self._create_node(node, target, arguments, results, autocast_dtype)

    def _create_node(
        self,
        node: schema.Node,
        target: OpTarget,
        arguments: list[Argument],
        results: list[Any],
        autocast_dtype: TorchConstant | None,
    ) -> ir.Node:
        outputs = [
            result if isinstance(result, ir.Value) else ir.Value(name="")
            for result in iterate_leaves(results)
        ]
        name = node.name or next((value.name for value in outputs if value.name), target.op_type)
        positional_count = _count_positional_arguments(node)
        module_paths = _MODULE_PATH_IN_STACK.findall(node.metadata.get("nn_module_stack", ""))
        returns_list = (
            len(results) > 1
            or any(isinstance(result, list) for result in results)
            or node.is_hop_single_tensor_return is False
        )
        return make_node(
            self.op_names.generate_name(name),
            target,
            arguments[:positional_count],
            arguments[positional_count:],
            outputs,
            scope=scopes.from_module_stack(tuple(module_paths)),
            stack_trace=node.metadata.get("stack_trace", ""),
            autocast_dtype=autocast_dtype,
            returns_list=returns_list,
        )

    def _inline_region(
        self,
        node: schema.Node,
        op_type: str,
        symbols: SymbolTable,
        autocast_dtype: TorchConstant | None,
    ) -> Iterator[ir.Node]:
        """A no_grad or autocast region runs exactly once, so its ops join the enclosing graph."""
        if op_type == "wrap_with_autocast":
            autocast_dtype = self._parse_autocast_dtype(node, symbols)
        graph_index = _REGION_GRAPH_INDICES[op_type]
        graph = msgspec.convert(node.inputs[graph_index].arg["as_graph"]["graph"], schema.Graph)

        region_symbols: SymbolTable = {}
        operands = node.inputs[graph_index + 1 :]
        for region_input, operand in zip(graph.inputs, operands, strict=True):
            value = self.deserialize_argument(operand.arg, symbols)
            if name := _get_value_name(region_input):
                region_symbols[name] = value

        yield from self.deserialize_nodes(graph, region_symbols, autocast_dtype)

        for output, region_output in zip(node.outputs, graph.outputs, strict=False):
            if name := _get_value_name(output):
                symbols[name] = self.deserialize_argument(region_output, region_symbols)

    def _parse_autocast_dtype(
        self, node: schema.Node, symbols: SymbolTable
    ) -> TorchConstant | None:
        """The dtype inside an autocast region, or None if the region disables autocast."""
        device_argument, dtype_argument, enabled_argument = node.inputs[:3]
        device_type = device_argument.arg["as_string"]
        dtype = self.deserialize_argument(dtype_argument.arg, symbols)
        if not self.deserialize_argument(enabled_argument.arg, symbols):
            return None
        return dtype or TorchConstant("bfloat16" if device_type == "cpu" else "float16")

    def deserialize_argument(self, argument: schema.OneOf, symbols: SymbolTable) -> Any:
        """`argument` as a value from `symbols`, a constant, a subgraph or a list of these."""
        if name := _get_value_name(argument):
            return symbols[name]
        tag, payload = unpack_union(argument)
        if tag in _CONSTANT_PARSERS:
            return _CONSTANT_PARSERS[tag](payload)
        if tag in _SCALAR_TYPES or tag == "as_optional_tensor":
            return self.deserialize_argument(payload, symbols)
        if tag == "as_graph":
            graph = msgspec.convert(payload["graph"], schema.Graph)
            return self._deserialize_subgraph(str(payload["name"]), graph)
        if isinstance(payload, list):
            item_tag = _NESTED_LIST_ITEM_TAGS.get(tag, tag[:-1])
            return [self.deserialize_argument({item_tag: item}, symbols) for item in payload]
        return TorchConstant(
            f"<{tag}>"
        )  # it can be displayed, and raises an error when the op runs

    def _deserialize_subgraph(self, name: str, graph: schema.Graph) -> ir.Graph:
        symbols: SymbolTable = {}
        inputs = [self.define_values(argument, graph, symbols) for argument in graph.inputs]
        for index, item in enumerate(inputs):
            if not isinstance(item, ir.Value):
                inputs[index] = ir.Value(name=self.tensor_names.generate_name("unused"))
        nodes = list(self.deserialize_nodes(graph, symbols))
        results = [self.deserialize_argument(output, symbols) for output in graph.outputs]
        subgraph = ir.Graph(inputs, select_values(results), nodes=nodes, name=name)
        subgraph.meta["results"] = results
        return subgraph

    def define_values(
        self, argument: schema.OneOf, graph: schema.Graph, symbols: SymbolTable
    ) -> Any:
        """Create the values of a graph input or an op output, and add them to `symbols`."""
        tag, payload = unpack_union(argument)
        if isinstance(payload, list):
            return [self.define_values({tag[:-1]: item}, graph, symbols) for item in payload]
        name = _get_value_name(argument)
        if not name:
            return self.deserialize_argument(argument, symbols)
        value = ir.Value(name=self.tensor_names.generate_name(name))
        symbols[name] = value
        if tag in _SCALAR_TYPES:
            value.type = ir.TensorType(_SCALAR_TYPES[tag])
            value.shape = ir.Shape([])
            value.meta["scalar"] = True
        elif tensor_meta := graph.tensor_values.get(name):
            value.type = ir.TensorType(ELEMENT_TYPES[schema.DTYPES[tensor_meta.dtype]])
            value.shape = ir.Shape([self._deserialize_dim(size) for size in tensor_meta.sizes])
        return value

    def _deserialize_dim(self, size: schema.Size) -> int | str | None:
        if size.as_expr is None:
            return size.as_int
        expression = expressions.from_sympy(size.as_expr.expr_str)
        hint = (size.as_expr.hint or {}).get("as_int")
        if type(hint) is int:
            self.size_hints.setdefault(expression, hint)
        return int(expression) if expression.isdigit() else expression


def unpack_union(union: object) -> tuple[str, Any]:
    """The tag and the payload of a `schema.OneOf`. Raises ValueError for anything else."""
    if not isinstance(union, dict) or len(union) != 1:
        raise ValueError("one of its arguments is not an object with a single key")
    [(tag, payload)] = union.items()
    return tag, payload


def _get_value_name(argument: schema.OneOf) -> str | None:
    """The name of the tensor or the symbolic scalar that `argument` refers to, if any."""
    tag, payload = unpack_union(argument)
    if tag == "as_tensor":
        return str(payload["name"])
    if tag not in _SCALAR_TYPES:
        return None
    if not isinstance(payload, dict):
        raise ValueError(f"the payload of one of its {tag} arguments is not an object")
    return payload.get("as_name")


def _unwrap_effectful_op(node: schema.Node) -> schema.Node:
    """Convert `token, *results = with_effects(token, op, *args)` to `results = op(*args)`."""
    _token, op, *inputs = node.inputs
    return msgspec.structs.replace(
        node,
        target=str(op.arg["as_operator"]),
        inputs=inputs,
        outputs=node.outputs[1:],
        is_hop_single_tensor_return=None,
    )


def _count_positional_arguments(node: schema.Node) -> int:
    for index, argument in enumerate(node.inputs):
        if argument.kind != schema.POSITIONAL_KIND:
            return index
    return len(node.inputs)


def _parse_target(target: str) -> OpTarget:
    """Split a name such as 'torch.ops.aten.add.Tensor', or '_operator.mul' for sizes."""
    if target.startswith("torch.ops."):
        namespace, _, qualified_op = target.removeprefix("torch.ops.").partition(".")
        op_type, _, overload = qualified_op.partition(".")
        return OpTarget(namespace, op_type, overload)
    module_name, _, function_name = target.rpartition(".")
    if module_name == "_operator":
        module_name = "operator"
    return OpTarget(module_name, function_name, "")
