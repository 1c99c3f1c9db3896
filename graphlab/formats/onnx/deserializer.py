"""Convert a `ModelProto` to `onnx_ir`, in one pass.

The deserializer of `onnx_ir` is used for types, tensors and simple attributes. Unlike it, this one
opens invalid graphs, gives every op a unique name, leaves weights on disk, and reads each repeated
type or attribute once.
"""

import contextlib
import math
from collections import ChainMap
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import AttributeProto, numpy_helper

from graphlab.formats.onnx.input_categories import record_input_categories
from graphlab.formats.onnx.map_types import store_type_proto
from graphlab.formats.onnx.weights import WeightResolver
from graphlab.model.graph import UniqueNameGenerator, check_op_count, create_weight
from graphlab.model.model import ValidationError

MAX_SPARSE_ELEMENTS = 2**28
"""A sparse tensor is made dense, so a few bytes of a file could otherwise exhaust the memory."""

_FIRST_IR_VERSION_WITH_DEFAULTS = 4
"""Earlier versions list every weight as a graph input, although none can be fed."""
_MAX_QUOTED_NAME_BYTES = 40
_DESCRIPTIVE_FIELDS = ("producer_name", "producer_version", "domain", "model_version", "doc_string")

Scope = MutableMapping[str, ir.Value]


def get_subgraph_protos(attribute: AttributeProto) -> Iterable[onnx.GraphProto]:
    return [attribute.g] if attribute.HasField("g") else attribute.graphs


def walk_node_protos(
    graphs: Iterable[onnx.GraphProto | onnx.FunctionProto],
) -> Iterator[onnx.NodeProto]:
    """The ops of `graphs` and of all their subgraphs. Raises ValueError if there are too many."""
    pending_graphs = list(graphs)
    op_count = 0
    for graph in pending_graphs:
        op_count += len(graph.node)
        check_op_count(op_count)
        for node in graph.node:
            yield node
            for attribute in node.attribute:
                pending_graphs += get_subgraph_protos(attribute)


class ProtoDeserializer:
    """Deserializes one model, and collects the reasons why it cannot run."""

    def __init__(self, proto: onnx.ModelProto, weights: WeightResolver) -> None:
        self.validation_errors: list[ValidationError] = []
        self._proto = proto
        self._weights = weights
        node_protos = walk_node_protos([proto.graph, *proto.functions])
        self._name_generator = UniqueNameGenerator(node.name for node in node_protos)
        self._assigned_op_names: set[str] = set()
        self._type_cache: dict[bytes, tuple[ir.TypeProtocol | None, ir.Shape | None]] = {}
        self._attribute_cache: dict[bytes, ir.Attr] = {}
        self._pending_outputs: set[ir.Value] = set()
        """The op outputs whose producer has not been created yet."""
        self._needs_sorting = False

    def deserialize_model(self) -> ir.Model:
        proto = self._proto
        graph = self._deserialize_graph(proto.graph, None)
        graph.opset_imports.update(_read_opset_imports(proto))
        if proto.ir_version < _FIRST_IR_VERSION_WITH_DEFAULTS:
            for value in list(graph.inputs):
                if value.is_initializer():
                    graph.inputs.remove(value)
        functions = [self._deserialize_function(function) for function in proto.functions]
        if self._needs_sorting:  # ONNX Runtime accepts any order
            self._sort_graphs([graph, *(function.graph for function in functions)])
        record_input_categories(graph)
        fields: dict[str, Any] = {
            name: getattr(proto, name) or None for name in _DESCRIPTIVE_FIELDS
        }
        return ir.Model(
            graph,
            ir_version=max(proto.ir_version, _FIRST_IR_VERSION_WITH_DEFAULTS),
            functions=functions,
            metadata_props=_read_metadata(proto),
            **fields,
        )

    def _sort_graphs(self, graphs: list[ir.Graph]) -> None:
        try:
            for graph in graphs:
                graph.sort()
        except ValueError:
            self.validation_errors.append(ValidationError("Its ops form a cycle."))

    def _deserialize_function(self, proto: onnx.FunctionProto) -> ir.Function:
        body = onnx.GraphProto(name=proto.name, node=proto.node, value_info=proto.value_info)
        body.input.extend(onnx.ValueInfoProto(name=name) for name in proto.input)
        body.output.extend(onnx.ValueInfoProto(name=name) for name in proto.output)
        graph = self._deserialize_graph(body, None)
        graph.opset_imports.update(_read_opset_imports(proto))
        graph.doc_string = proto.doc_string or None
        graph.metadata_props.update(_read_metadata(proto) or {})
        attributes = [ir.Attr(name, ir.AttributeType.UNDEFINED, None) for name in proto.attribute]
        for attribute_proto in proto.attribute_proto:
            attributes.append(self._deserialize_attribute(attribute_proto, {}))
        return ir.Function(
            proto.domain, proto.name, proto.overload, graph=graph, attributes=attributes
        )

    def _deserialize_graph(self, proto: onnx.GraphProto, outer_scope: Scope | None) -> ir.Graph:
        local_scope = {info.name: ir.Value(name=_require_text(info.name)) for info in proto.input}
        inputs = list(local_scope.values())
        initializers = self._define_initializers(proto, local_scope)
        # All outputs are defined first, because an op may come before its inputs' producers.
        node_protos = list(proto.node)
        outputs_by_node = [self._define_outputs(node, local_scope) for node in node_protos]
        scope = local_scope if outer_scope is None else ChainMap(local_scope, outer_scope)
        nodes = []
        for node_proto, node_outputs in zip(node_protos, outputs_by_node, strict=True):
            nodes.append(self._deserialize_node(node_proto, node_outputs, scope))
        self._apply_value_infos(proto, local_scope)
        _apply_quantization_annotations(proto, local_scope)
        outputs = []
        for info in proto.output:
            value = self._resolve_value(info.name, scope)
            if info.name not in local_scope:
                nodes.append(self._create_return_node(value))
                value = nodes[-1].outputs[0]
            if value.type is None:
                self._declare_type(value, info)
            outputs.append(value)
        return ir.Graph(
            inputs,
            outputs,
            nodes=nodes,
            initializers=initializers,
            name=proto.name,
            doc_string=proto.doc_string or None,
            metadata_props=_read_metadata(proto),
        )

    def _define_initializers(self, proto: onnx.GraphProto, local_scope: Scope) -> list[ir.Value]:
        initializers = []
        for tensor_proto in (*proto.initializer, *map(_densify_tensor, proto.sparse_initializer)):
            name = tensor_proto.name
            tensor = self._weights.resolve_tensor(tensor_proto)
            if name not in local_scope:
                local_scope[name] = create_weight(_require_text(name), tensor)
            local_scope[name].const_value = tensor
            initializers.append(local_scope[name])
        return initializers

    def _define_outputs(self, node: onnx.NodeProto, local_scope: Scope) -> list[ir.Value]:
        outputs = []
        for name in node.output:
            if name in local_scope:
                message = (
                    f"Op {node.name!r} ({node.op_type}) defines tensor {name!r} a second time."
                )
                self.validation_errors.append(ValidationError(message, node.name))
                name = self._name_generator.generate_name(f"{name}_again")
            value = ir.Value(name=_require_text(name))
            if name:
                local_scope[name] = value
                self._pending_outputs.add(value)
            outputs.append(value)
        return outputs

    def _resolve_value(self, name: str, scope: Scope) -> ir.Value:
        value = scope.get(name)
        if value is None:  # an undefined value is an error only when its consumer runs
            value = ir.Value(name=_require_text(name))
            scope[name] = value
        elif value in self._pending_outputs:
            self._needs_sorting = True
        return value

    def _create_return_node(self, outer_value: ir.Value) -> ir.Node:
        """A subgraph may return an outer value directly, but `onnx_ir` needs an op in between."""
        name = self._name_generator.generate_name(f"{outer_value.name}_returned")
        return ir.Node("", "Identity", [outer_value], outputs=[ir.Value(name=name)], name=name)

    def _assign_op_name(self, proto: onnx.NodeProto) -> str:
        """The op's own name, unless that is empty or repeated."""
        name = _require_text(proto.name)
        if not name or name in self._assigned_op_names:
            default_name = f"{proto.op_type}_{len(self._assigned_op_names)}"
            name = self._name_generator.generate_name(name or default_name)
        self._assigned_op_names.add(name)
        return name

    def _deserialize_node(
        self, proto: onnx.NodeProto, outputs: list[ir.Value], scope: Scope
    ) -> ir.Node:
        op_name = self._assign_op_name(proto)
        node = ir.Node(
            _require_text(proto.domain),
            _require_text(proto.op_type),
            [self._resolve_value(name, scope) if name else None for name in proto.input],
            [self._deserialize_attribute(attribute, scope) for attribute in proto.attribute],
            overload=proto.overload,
            outputs=outputs,
            name=op_name,
            doc_string=proto.doc_string or None,
            metadata_props=_read_metadata(proto),
        )
        self._pending_outputs.difference_update(outputs)
        return node

    def _deserialize_attribute(self, proto: AttributeProto, scope: Scope) -> ir.Attr:
        name = _require_text(proto.name)
        doc_string = proto.doc_string or None
        value_type = None if proto.ref_attr_name else proto.type
        if value_type == AttributeProto.TENSOR:
            return ir.AttrTensor(name, self._weights.resolve_tensor(proto.t), doc_string)
        if value_type == AttributeProto.TENSORS:
            tensors = [self._weights.resolve_tensor(tensor) for tensor in proto.tensors]
            return ir.AttrTensors(name, tensors, doc_string)
        if value_type == AttributeProto.SPARSE_TENSOR:
            tensor = self._weights.resolve_tensor(_densify_tensor(proto.sparse_tensor))
            return ir.AttrTensor(name.removeprefix("sparse_"), tensor, doc_string)
        if value_type == AttributeProto.GRAPH:
            return ir.AttrGraph(name, self._deserialize_graph(proto.g, scope), doc_string)
        if value_type == AttributeProto.GRAPHS:
            graphs = [self._deserialize_graph(graph, scope) for graph in proto.graphs]
            return ir.AttrGraphs(name, graphs, doc_string)
        key = proto.SerializeToString()
        if key not in self._attribute_cache:
            self._attribute_cache[key] = ir.serde.deserialize_attribute(proto)
        return self._attribute_cache[key]

    def _apply_value_infos(self, proto: onnx.GraphProto, local_scope: Scope) -> None:
        for info in (*proto.value_info, *proto.output):
            value = local_scope.get(info.name)
            if value is None:
                continue
            if value.const_value is None:
                self._declare_type(value, info)
            else:  # a weight has the type of its data
                _annotate_value(value, info)
        for info in proto.input:
            self._declare_type(local_scope[info.name], info)

    def _declare_type(self, value: ir.Value, info: onnx.ValueInfoProto) -> None:
        serialized_type = info.type.SerializeToString()
        if serialized_type not in self._type_cache:
            with contextlib.suppress(ir.serde.SerdeError):
                value_type = ir.serde.deserialize_type_proto_for_type(info.type)
                shape = ir.serde.deserialize_type_proto_for_shape(info.type)
                self._type_cache[serialized_type] = (value_type, shape)
        if serialized_type not in self._type_cache:
            # onnx_ir has no maps, which scikit-learn's classifiers return.
            store_type_proto(value, info.type)
        elif serialized_type:
            value.type, value.shape = self._type_cache[serialized_type]
        _annotate_value(value, info)


def _annotate_value(value: ir.Value, info: onnx.ValueInfoProto) -> None:
    """A value can have several entries, such as one in value_info and one in output."""
    if info.doc_string:
        value.doc_string = info.doc_string
    if info.metadata_props:
        value.metadata_props.update(_read_metadata(info) or {})


def _apply_quantization_annotations(proto: onnx.GraphProto, local_scope: Scope) -> None:
    for annotation in proto.quantization_annotation:
        value = local_scope.get(annotation.tensor_name)
        if value is not None:
            names = {entry.key: entry.value for entry in annotation.quant_parameter_tensor_names}
            value.meta["quant_parameter_tensor_names"] = names


def _require_text(name: str | bytes) -> str:
    if isinstance(name, bytes):  # protobuf returns bytes if decoding fails
        raise ValueError(f"the name {name[:_MAX_QUOTED_NAME_BYTES]!r} is not UTF-8 text")
    return name


def _read_metadata(proto: Any) -> dict[str, str] | None:
    return {entry.key: entry.value for entry in proto.metadata_props} or None


def _read_opset_imports(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    opsets = {}
    for entry in proto.opset_import:
        domain = "" if entry.domain == "ai.onnx" else _require_text(entry.domain)
        opsets[domain] = entry.version
    return opsets


def _densify_tensor(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name = sparse.values.name
    if math.prod(sparse.dims) > MAX_SPARSE_ELEMENTS:
        raise ValueError(f"sparse tensor {name!r} has more than {MAX_SPARSE_ELEMENTS:,} elements")
    if sparse.values.data_location or sparse.indices.data_location:
        raise ValueError(f"sparse tensor {name!r} keeps its data in another file")
    elements = numpy_helper.to_array(sparse.values)
    indices = numpy_helper.to_array(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), elements.dtype)
    if indices.ndim != 1:  # each row holds the coordinates of one element
        indices = np.ravel_multi_index(tuple(indices.T), dense.shape)
    dense.flat[indices] = elements
    tensor = numpy_helper.from_array(dense, name)
    if sparse.values.doc_string:
        tensor.doc_string = sparse.values.doc_string
    tensor.metadata_props.extend(sparse.values.metadata_props)
    return tensor
