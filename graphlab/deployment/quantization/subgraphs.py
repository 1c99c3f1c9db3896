"""Apply a quantizer that handles only a main graph to each graph of a model.

Each body of a branch or a loop becomes a model of its own, whose inputs are the outer tensors that
it reads. In the enclosing graph, a placeholder op with explicit inputs stands for the body's op.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping

import onnx

from graphlab.model.graph import UniqueNameGenerator

type GraphQuantizer = Callable[[onnx.ModelProto], onnx.ModelProto]
type Weights = Mapping[str, onnx.TensorProto]

_PLACEHOLDER_DOMAIN = "graphlab.placeholder"


class SubgraphQuantizer:
    """Applies `quantize_graph` to every graph. `dtypes` has each tensor's element type by name.

    Tensors and ops must have names that are unique in the whole model.
    """

    def __init__(
        self, quantize_graph: GraphQuantizer, dtypes: Mapping[str, int], op_names: Iterable[str]
    ) -> None:
        self._quantize_graph = quantize_graph
        self._dtypes = dtypes
        self._tensor_names = UniqueNameGenerator(dtypes)
        self._op_names = UniqueNameGenerator(op_names)

    def quantize_model(self, proto: onnx.ModelProto) -> onnx.ModelProto:
        """`proto` is consumed. In the result, each graph has its own copy of a shared weight."""
        return self._quantize_scope(proto, outer_weight_names=set())

    def _quantize_scope(
        self, proto: onnx.ModelProto, outer_weight_names: set[str]
    ) -> onnx.ModelProto:
        graph = proto.graph
        own_names = set(_iterate_defined_names(graph)) - outer_weight_names
        own_op_names = {node.name for node in graph.node}
        input_names = {value.name for value in graph.input}
        weights = {item.name: item for item in graph.initializer if item.name not in input_names}
        control_ops = {}
        for node in graph.node:
            if bodies := _get_bodies(node):
                body_models = [self._build_body_model(body, weights, proto) for body in bodies]
                control_ops[node.name] = (_replace_with_placeholder(node, weights), body_models)
        del graph.value_info[:]
        for node in graph.node:
            graph.value_info.extend(self._declare_tensors(node.output))
        proto.opset_import.add(domain=_PLACEHOLDER_DOMAIN, version=1)
        result = self._quantize_graph(proto)
        del result.graph.value_info[:]
        self._rename_new_items(result.graph, own_names, own_op_names)
        for node in result.graph.node:
            if node.domain == _PLACEHOLDER_DOMAIN:
                self._restore_control_op(node, *control_ops[node.name], result)
        _merge_opsets(result, [])
        return result

    def _build_body_model(
        self, body: onnx.GraphProto, weights: Weights, parent: onnx.ModelProto
    ) -> onnx.ModelProto:
        model = onnx.ModelProto(ir_version=parent.ir_version, opset_import=parent.opset_import)
        model.graph.CopyFrom(body)
        for value in (*model.graph.input, *model.graph.output):
            if not value.HasField("type") and self._dtypes.get(value.name):
                value.type.tensor_type.elem_type = self._dtypes[value.name]
        for name in _find_outer_names(body):
            if name in weights:
                model.graph.initializer.add().CopyFrom(weights[name])
            else:
                model.graph.input.extend(self._declare_tensors([name]))
        return model

    def _declare_tensors(self, names: Iterable[str]) -> Iterator[onnx.ValueInfoProto]:
        for name in filter(None, names):
            if dtype := self._dtypes.get(name):
                yield onnx.helper.make_tensor_value_info(name, dtype, None)
            else:
                yield onnx.ValueInfoProto(name=name)

    def _restore_control_op(
        self,
        placeholder: onnx.NodeProto,
        control_op: onnx.NodeProto,
        body_models: list[onnx.ModelProto],
        parent: onnx.ModelProto,
    ) -> None:
        """The bodies keep reading the float tensors, which the placeholder has kept alive."""
        for body, body_model in zip(_get_bodies(control_op), body_models, strict=True):
            result = self._quantize_scope(body_model, set(_find_outer_names(body)))
            del result.graph.input[len(body.input) :]
            body.CopyFrom(result.graph)
            _merge_opsets(parent, result.opset_import)
        control_op.input[:] = placeholder.input[: len(control_op.input)]
        control_op.output[:] = placeholder.output
        placeholder.CopyFrom(control_op)

    def _rename_new_items(
        self, graph: onnx.GraphProto, own_names: set[str], own_op_names: set[str]
    ) -> None:
        """Two graphs that read one tensor would give its quantized forms the same names."""
        input_names = {value.name for value in graph.input}
        new_names = {
            name: self._tensor_names.generate_name(name)
            for name in dict.fromkeys(_iterate_defined_names(graph))
            if name and name not in own_names and name not in input_names
        }
        for weight in graph.initializer:
            weight.name = new_names.get(weight.name, weight.name)
        for output in graph.output:
            output.name = new_names.get(output.name, output.name)
        for node in graph.node:
            node.input[:] = [new_names.get(name, name) for name in node.input]
            node.output[:] = [new_names.get(name, name) for name in node.output]
            if node.name not in own_op_names:
                node.name = self._op_names.generate_name(node.name or node.op_type)


def _replace_with_placeholder(node: onnx.NodeProto, weights: Weights) -> onnx.NodeProto:
    """Mutate `node`, and return a copy of what it was."""
    control_op = onnx.NodeProto()
    control_op.CopyFrom(node)
    for body in _get_bodies(control_op):
        node.input.extend(name for name in _find_outer_names(body) if name not in weights)
    del node.attribute[:]
    node.domain = _PLACEHOLDER_DOMAIN
    node.op_type = "Placeholder"
    return control_op


def _get_bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    bodies: list[onnx.GraphProto] = []
    for attribute in node.attribute:
        bodies += [attribute.g] if attribute.HasField("g") else attribute.graphs
    return bodies


def _iterate_defined_names(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (value.name for value in graph.input)
    yield from (weight.name for weight in graph.initializer)
    for node in graph.node:
        yield from node.output


def _find_outer_names(graph: onnx.GraphProto) -> list[str]:
    """The tensors that `graph` or its bodies read from an enclosing graph."""
    names = [value.name for value in graph.output]
    for node in graph.node:
        names += node.input
        for body in _get_bodies(node):
            names += _find_outer_names(body)
    defined_names = set(_iterate_defined_names(graph))
    return [name for name in dict.fromkeys(names) if name and name not in defined_names]


def _merge_opsets(proto: onnx.ModelProto, opsets: Iterable[onnx.OperatorSetIdProto]) -> None:
    """Add the domains of `opsets` to `proto`, and drop the placeholder's."""
    versions = {opset.domain: opset.version for opset in (*opsets, *proto.opset_import)}
    versions.pop(_PLACEHOLDER_DOMAIN, None)
    del proto.opset_import[:]
    for domain, version in versions.items():
        proto.opset_import.add(domain=domain, version=version)
