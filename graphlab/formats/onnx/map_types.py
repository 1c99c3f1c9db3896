"""Read the map types that `onnx_ir` rejects, such as those of scikit-learn's models."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from graphlab.model.maps import MAP_TYPE_KEY, MapType

SERIALIZED_TYPE_KEY = "serialized type"
"""The key in `Value.meta` of a `TypeProto` that `onnx_ir` cannot represent."""

_ELEMENT_TYPE_NUMBERS = frozenset(dtype.value for dtype in ir.DataType if dtype)


def store_type_proto(value: ir.Value, type_proto: onnx.TypeProto) -> None:
    """Keep `type_proto` for the writer, and describe it to the other layers if it is a map."""
    value.meta[SERIALIZED_TYPE_KEY] = type_proto.SerializeToString()
    is_sequence = type_proto.HasField("sequence_type")
    map_proto = (type_proto.sequence_type.elem_type if is_sequence else type_proto).map_type
    dtypes = (map_proto.key_type, map_proto.value_type.tensor_type.elem_type)
    if not _ELEMENT_TYPE_NUMBERS.issuperset(dtypes):
        return
    known_keys: dict[int | str, None] = {}
    for consumer in value.consumers():
        known_keys.update(dict.fromkeys(get_vocabulary(consumer)))
    key_dtype, value_dtype = map(ir.DataType, dtypes)
    value.meta[MAP_TYPE_KEY] = MapType(key_dtype, value_dtype, is_sequence, tuple(known_keys))


def load_type_proto(value: ir.Value) -> onnx.TypeProto | None:
    """What `store_type_proto` has kept for `value`."""
    if SERIALIZED_TYPE_KEY not in value.meta:
        return None
    return onnx.TypeProto.FromString(value.meta[SERIALIZED_TYPE_KEY])


def clear_map_type(value: ir.Value) -> None:
    value.meta.pop(SERIALIZED_TYPE_KEY, None)
    value.meta.pop(MAP_TYPE_KEY, None)


def restore_interface_types(graph: ir.Graph, proto: onnx.GraphProto) -> None:
    """Complete `proto`, which `onnx_ir` has serialized from `graph` without these types."""
    values = (*graph.inputs, *graph.outputs)
    for value, info in zip(values, (*proto.input, *proto.output), strict=True):
        if (type_proto := load_type_proto(value)) is not None:
            info.type.CopyFrom(type_proto)


def get_vocabulary(node: ir.Node) -> Sequence[int | str]:
    """The keys that a DictVectorizer reads, in the order of its columns. Empty for other ops."""
    if node.op_identifier() != ("ai.onnx.ml", "DictVectorizer", ""):
        return ()
    for attribute in node.attributes.values():
        if attribute.type in (ir.AttributeType.STRINGS, ir.AttributeType.INTS) and attribute.value:
            return tuple(attribute.value)
    return ()
