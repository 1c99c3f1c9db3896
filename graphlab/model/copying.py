"""Copy a graph: some of its ops as a model, or all of it as bytes for another process."""

import functools
import io
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.model.annotations import copy_model_annotations
from graphlab.model.graph import (
    get_input_values,
    get_output_values,
    get_stored_tensor,
    is_constant_op,
    walk_nodes,
)
from graphlab.model.types import ELEMENT_TYPES, UNKNOWN_DIM, TensorType

_ANNOTATION_FIELDS = ("doc_string", "metadata_props")
_VALUE_FIELDS = ("name", "type", "shape", "const_value")
_NODE_FIELDS = ("domain", "op_type", "inputs", "overload", "outputs", "name")
_GRAPH_FIELDS = ("name", "opset_imports")


def extract_nodes(
    model: ir.Model,
    nodes: Sequence[ir.Node],
    outputs: Sequence[ir.Value] | None,
    types: Mapping[ir.Value, TensorType],
) -> ir.Model:
    """A model of `nodes`. The values that they read from outside become inputs or weights."""
    inputs = _find_external_inputs(nodes)
    if outputs is None:
        outputs = _find_default_outputs(nodes)
    name = model.graph.name or "part"
    view = ir.GraphView(inputs, outputs, nodes=nodes, name=name, opset_imports=model.opset_imports)
    graph = view.clone()
    for original, copy in zip([*inputs, *outputs], [*graph.inputs, *graph.outputs], strict=True):
        _declare_type(copy, types[original])
        tensor = get_stored_tensor(original)
        if tensor is not None and copy.is_graph_input():
            graph.inputs.remove(copy)
            copy.const_value = tensor
            graph.register_initializer(copy)
    functions = [function.clone() for function in model.functions.values()]
    extracted = ir.Model(graph, ir_version=model.ir_version, functions=functions)
    copy_model_annotations(model, extracted)
    return extracted


def _find_external_inputs(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    node_set = set(nodes)
    inputs = []
    for node in nodes:
        inputs += [value for value in get_input_values(node) if value.producer() not in node_set]
    return list(dict.fromkeys(inputs))


def _find_default_outputs(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    """The computed values, except those that only `nodes` consume."""
    inner_nodes = set(walk_nodes(nodes))
    outputs = []
    for node in nodes:
        if is_constant_op(node):
            continue
        for value in get_output_values(node):
            consumers = value.consumers()
            is_internal = bool(consumers) and inner_nodes.issuperset(consumers)
            if value.is_graph_output() or not is_internal:
                outputs.append(value)
    return outputs


def _declare_type(value: ir.Value, tensor_type: TensorType) -> None:
    dtype, shape = tensor_type
    if dtype not in ELEMENT_TYPES:
        return
    value.type = ir.TensorType(ELEMENT_TYPES[dtype])
    if shape is None:
        value.shape = None
    else:
        value.shape = ir.Shape([None if dim == UNKNOWN_DIM else dim for dim in shape])


def serialize_model(model: ir.Model) -> bytes:
    """Pickle `model` with the data of its weights."""
    buffer = io.BytesIO()
    _GraphPickler(buffer, pickle.HIGHEST_PROTOCOL).dump(model)
    return buffer.getvalue()


class _GraphPickler(pickle.Pickler):
    """Omits the links from values back to ops, which would recurse as deep as the graph is long."""

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, ir.Value):
            fields = _get_fields(item, _VALUE_FIELDS)
        elif isinstance(item, ir.Node):
            fields = _get_fields(item, _NODE_FIELDS)
            fields["attributes"] = list(item.attributes.values())
        elif isinstance(item, ir.Graph):
            fields = _get_fields(item, _GRAPH_FIELDS)
            fields["inputs"] = list(item.inputs)
            fields["outputs"] = list(item.outputs)
            fields["nodes"] = list(item)
            fields["initializers"] = list(item.initializers.values())
        elif isinstance(item, ir.LazyTensor | ir.serde.TensorProtoTensor):
            build_tensor = functools.partial(ir.Tensor, **_get_fields(item, ()))
            return build_tensor, (np.asarray(item.numpy()), item.dtype)
        else:
            return NotImplemented
        return _rebuild_object, (type(item), fields, dict(item.meta))


def _get_fields(item: object, names: Sequence[str]) -> dict[str, Any]:
    """The attributes `names` of an IR object, and its annotations."""
    return {name: getattr(item, name) for name in (*names, *_ANNOTATION_FIELDS)}


def _rebuild_object(ir_class: type, fields: dict[str, Any], meta: dict[str, Any]) -> Any:
    item = ir_class(**fields)
    item.meta.update(meta)
    return item
