"""Correct the declared types after an edit. ONNX Runtime rejects a model with a wrong one."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from graphlab.formats.onnx import map_types, sessions
from graphlab.formats.onnx.deserializer import get_subgraph_protos
from graphlab.formats.onnx.runtime_opsets import downgrade_proto_for_runtime
from graphlab.formats.onnx.weights import is_large_tensor
from graphlab.model import Model
from graphlab.model.graph import get_output_values, get_subgraphs, walk_nodes

_DTYPES_BY_TYPE_NAME = {f"tensor({dtype.name.lower()})": dtype for dtype in ir.DataType}
_GENERATED_SYMBOL_PREFIX = "unk__"
"""How ONNX's inference names a dimension that it cannot derive."""


def redeclare_types(model: ir.Model) -> None:
    """Declare the types that ONNX infers from the inputs and weights. Keep all others."""
    try:
        _redeclare_custom_outputs(model)
        proto = onnx.shape_inference.infer_shapes(_serialize_without_types(model), data_prop=True)
    except onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ir.serde.SerdeError:
        return  # a later edit may correct the invalid graph, or else verification reports it
    for value, type_proto in _iterate_inferred_types(model.graph, proto.graph):
        _declare_type(value, type_proto)


def _redeclare_custom_outputs(model: ir.Model) -> None:
    """Take the dtypes of ONNX Runtime's own ops, such as com.microsoft.Gelu, from a session."""
    values = []
    for node in model.graph:
        if not _has_definition(node, model):
            values += get_output_values(node)
    if not values:
        return
    proto = _serialize_without_types(model)
    del proto.graph.value_info[:]
    output_names = [value.name for value in values]
    output_names += [info.name for info in proto.graph.output]
    del proto.graph.output[:]
    proto.graph.output.extend(
        onnx.ValueInfoProto(name=name) for name in dict.fromkeys(output_names)
    )
    try:
        session = sessions.create_probe_session(downgrade_proto_for_runtime(proto))
    except Exception:  # ONNX Runtime lacks one of the ops, and its errors share no base class
        return
    type_names = {output.name: output.type for output in session.get_outputs()}
    for value in values:
        dtype = _DTYPES_BY_TYPE_NAME.get(type_names[value.name])
        if dtype is not None:
            value.type = ir.TensorType(dtype)


def has_inferable_type(value: ir.Value, model: Model) -> bool:
    """False for the output of a custom op, whose type only the graph's declaration gives."""
    producer = value.producer()
    return producer is None or _has_definition(producer, model.ir)


def _has_definition(node: ir.Node, model: ir.Model) -> bool:
    if node.op_identifier() in model.functions:
        return True
    return bool(onnx.defs.has(node.op_type, model.opset_imports.get(node.domain, 0), node.domain))


def _serialize_without_types(model: ir.Model) -> onnx.ModelProto:
    """`model` without the types that inference can derive, and without its large weights."""
    stripped_model = model.clone()
    _clear_inferable_types(stripped_model)
    _convert_weights_to_inputs(stripped_model.graph)
    proto: onnx.ModelProto = ir.serde.serialize_model(stripped_model)
    for value, info in zip(stripped_model.graph.inputs, proto.graph.input, strict=True):
        if (type_proto := map_types.load_type_proto(value)) is not None:
            info.type.CopyFrom(type_proto)
    return proto


def _clear_inferable_types(model: ir.Model) -> None:
    values: list[ir.Value] = []
    for subgraph in model.graph.subgraphs():
        values.extend(subgraph.inputs)
    for node in walk_nodes(model.graph):
        if _has_definition(node, model):
            values += node.outputs
    for value in values:
        value.type = None
        value.shape = None


def _convert_weights_to_inputs(graph: ir.Graph) -> None:
    """Hide the data of large weights, and the defaults of inputs, from the inference."""
    for name, weight in list(graph.initializers.items()):
        tensor = weight.const_value
        if tensor is None:
            continue
        if weight.is_graph_input():
            del graph.initializers[name]
        elif is_large_tensor(tensor):
            del graph.initializers[name]
            weight.type = ir.TensorType(tensor.dtype)
            weight.shape = ir.Shape(tensor.shape.numpy())
            graph.inputs.append(weight)


def _iterate_inferred_types(
    graph: ir.Graph, proto: onnx.GraphProto, is_subgraph: bool = False
) -> Iterator[tuple[ir.Value, onnx.TypeProto]]:
    """Pair the values of `graph` with their types in `proto`, which is `graph` after inference.

    The inputs of the main graph are its interface, and are omitted.
    """
    infos = (*proto.input, *proto.value_info, *proto.output)
    types = {info.name: info.type for info in infos if _is_known_type(info.type)}
    values = list(graph.inputs) if is_subgraph else []
    for node, node_proto in zip(graph, proto.node, strict=True):
        values += get_output_values(node)
        subgraph_protos: list[onnx.GraphProto] = []
        for attribute in node_proto.attribute:
            subgraph_protos += get_subgraph_protos(attribute)
        subgraphs = get_subgraphs(node).values()
        for subgraph, subgraph_proto in zip(subgraphs, subgraph_protos, strict=True):
            yield from _iterate_inferred_types(subgraph, subgraph_proto, is_subgraph=True)
    for value in values:
        if value.name in types:
            yield value, types[str(value.name)]


def _is_known_type(type_proto: onnx.TypeProto) -> bool:
    if type_proto.HasField("tensor_type"):
        return type_proto.tensor_type.elem_type != onnx.TensorProto.UNDEFINED
    return type_proto.WhichOneof("value") is not None


def _declare_type(value: ir.Value, type_proto: onnx.TypeProto) -> None:
    is_interface = value.is_graph_input() or value.is_graph_output()
    if not is_interface and value.type is None:
        return
    try:
        inferred_type = ir.serde.deserialize_type_proto_for_type(type_proto)
        inferred_shape = ir.serde.deserialize_type_proto_for_shape(type_proto)
    except ir.serde.SerdeError:  # onnx_ir has no maps
        value.type = None
        value.shape = None
        map_types.store_type_proto(value, type_proto)
        return
    map_types.clear_map_type(value)
    if type(inferred_type) is not type(value.type):  # a sequence does not keep a tensor's shape
        value.shape = None
    if inferred_type != value.type:  # an equal type keeps its denotation
        value.type = inferred_type
    if is_interface and inferred_shape is not None:
        value.shape = _merge_shapes(value.shape, inferred_shape)


def _merge_shapes(declared_shape: ir.Shape | None, inferred_shape: ir.Shape) -> ir.Shape:
    """Keep the declared dynamic dimensions, and replace static ones by the inferred ones."""
    inferred_dims = [None if _is_unknown_dim(dim) else dim for dim in inferred_shape]
    if declared_shape is None or len(declared_shape) != len(inferred_shape):
        return ir.Shape(inferred_dims)
    merged_shape = declared_shape.copy(frozen=False)
    for axis, inferred_dim in enumerate(inferred_dims):
        if inferred_dim is not None and isinstance(declared_shape[axis], int):
            merged_shape[axis] = inferred_dim
    return merged_shape


def _is_unknown_dim(dim: int | ir.SymbolicDim) -> bool:
    if isinstance(dim, int):
        return False
    return dim.value is None or str(dim.value).startswith(_GENERATED_SYMBOL_PREFIX)
