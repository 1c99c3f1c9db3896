"""Restate a model, with equal results, in an opset and an IR version that ONNX Runtime reads."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx_ir.passes.common import InlinePass

from graphlab.errors import GraphlabError, find_root_cause
from graphlab.formats.onnx import op_versions, runtime_versions
from graphlab.formats.onnx.deserializer import walk_node_protos
from graphlab.formats.onnx.op_versions import InputType
from graphlab.formats.onnx.single_op import find_called_functions
from graphlab.formats.onnx.weights import is_large_tensor
from graphlab.model.graph import UniqueNameGenerator, walk_nodes

_EXPANSION_DOMAIN = "graphlab.expansion"
_INDEXED_OPS = ("GatherND", "ScatterND")
"""These accept int32 indices from opset 29 on, and only int64 before."""


def downgrade_for_runtime(model: ir.Model) -> ir.Model:
    """`model` itself if ONNX Runtime reads it, or else an equivalent copy that shares its weights.

    A node that depends on a newer op version is replaced by the op's function body from the
    standard. If there is none, GraphlabError names the node. All tensors keep their names.
    """
    standard_op_types = (node.op_type for node in _walk_model(model) if not node.domain)
    target_opsets = _choose_opsets(_get_declared_opsets(model), standard_op_types)
    try:
        return restate_in_opsets(model, target_opsets)
    except GraphlabError as error:
        raise GraphlabError(
            f"ONNX Runtime {ort.__version__} needs an older opset. {error}"
        ) from None


def downgrade_proto_for_runtime(
    proto: onnx.ModelProto, node_name: str | None = None
) -> onnx.ModelProto:
    """`downgrade_for_runtime` for a small `proto`, which may be modified.

    Error messages call its first node `node_name`.
    """
    imports = list(proto.opset_import)
    for function in proto.functions:
        imports += function.opset_import
    opsets = _merge_opsets((entry.domain, entry.version) for entry in imports)
    ops = list(walk_node_protos([proto.graph, *proto.functions]))
    target_opsets = _choose_opsets(opsets, (op.op_type for op in ops if not op.domain))
    if any(_has_changed(op.domain, op.op_type, opsets, target_opsets) for op in ops):
        model = ir.serde.deserialize_model(proto)
        model.graph[0].name = node_name or model.graph[0].name
        return ir.serde.serialize_model(downgrade_for_runtime(model))
    for entry in imports:
        entry.version = target_opsets.get(entry.domain, entry.version)
    return proto


def restate_in_opsets(model: ir.Model, target_opsets: Mapping[str, int]) -> ir.Model:
    """`model` in the older `target_opsets`, and in an IR version that ONNX Runtime reads.

    The target opset of the default domain must be 23 or later.
    """
    ir_version = model.ir_version
    if ir_version > runtime_versions.BASELINE_IR_VERSION:  # later versions only add element types
        ir_version = min(ir_version, runtime_versions.get_max_ir_version())
    if not target_opsets and ir_version == model.ir_version:
        return model
    try:
        result = model.clone()
        result.ir_version = ir_version
        _restate_nodes(result, target_opsets)
    except (RuntimeError, ValueError, KeyError) as error:
        raise GraphlabError(
            f"The model is invalid, so its opset cannot be lowered: {find_root_cause(error)}"
        ) from None
    for imports in _get_opset_imports(result):
        for domain in imports.keys() & target_opsets.keys():
            imports[domain] = min(imports[domain], target_opsets[domain])
    return result


def _choose_opsets(opsets: Mapping[str, int], standard_op_types: Iterable[str]) -> dict[str, int]:
    """The target opset of each domain whose entry in `opsets` is too new for ONNX Runtime."""
    target_opsets = {}
    for domain, opset in opsets.items():
        is_baseline = opset <= runtime_versions.BASELINE_OPSETS.get(domain, 1)
        if is_baseline or not op_versions.get_installed_opset(domain):
            continue
        target_opset = min(opset, runtime_versions.get_max_opset(domain))
        if not domain:
            for op_type in set(standard_op_types):
                op_opset = runtime_versions.get_max_opset_for_op(op_type, opset)
                target_opset = min(target_opset, op_opset)
        if target_opset < opset:
            target_opsets[domain] = target_opset
    return target_opsets


def _get_declared_opsets(model: ir.Model) -> dict[str, int]:
    entries: list[tuple[str, int]] = []
    for imports in _get_opset_imports(model):
        entries += imports.items()
    return _merge_opsets(entries)


def _get_opset_imports(model: ir.Model) -> list[dict[str, int]]:
    return [model.opset_imports, *(function.opset_imports for function in model.functions.values())]


def _merge_opsets(imports: Iterable[tuple[str, int]]) -> dict[str, int]:
    """The newest opset of each domain."""
    return dict(sorted(imports))


def _walk_model(model: ir.Model) -> Iterable[ir.Node]:
    return walk_nodes(itertools.chain(model.graph, *model.functions.values()))


def _has_changed(
    domain: str, op_type: str, opsets: Mapping[str, int], target_opsets: Mapping[str, int]
) -> bool:
    if domain not in target_opsets or domain not in opsets:
        return False
    return op_versions.has_changed(domain, op_type, opsets[domain], target_opsets[domain])


def _find_changed_nodes(
    owner: ir.Graph | ir.Function, target_opsets: Mapping[str, int]
) -> list[ir.Node]:
    opsets = owner.opset_imports
    return [
        node
        for node in walk_nodes(owner)
        if _has_changed(node.domain, node.op_type, opsets, target_opsets)
    ]


def _restate_nodes(model: ir.Model, target_opsets: Mapping[str, int]) -> None:
    if any(_find_changed_nodes(function, target_opsets) for function in model.functions.values()):
        # Types and attributes are known only at a call site.
        _inline_local_functions(model, target_opsets)
    restated_nodes: set[ir.Node] = set()
    while True:  # a function body from the standard may itself contain changed ops
        changed_nodes = _find_changed_nodes(model.graph, target_opsets)
        pending_nodes = [node for node in changed_nodes if node not in restated_nodes]
        if not pending_nodes:
            return
        restated_nodes.update(pending_nodes)
        types = _infer_input_types(model)
        names = UniqueNameGenerator(_iterate_names(model.graph))
        for node in pending_nodes:
            input_types = [types.get(value, InputType()) for value in node.inputs]
            _restate_node(model, node, input_types, target_opsets[node.domain], names)
        if any(node.domain == _EXPANSION_DOMAIN for node in pending_nodes):
            InlinePass(lambda function: function.domain == _EXPANSION_DOMAIN)(model)


def _iterate_names(graph: ir.Graph) -> Iterator[str | None]:
    for node in walk_nodes(graph):
        yield node.name
        for value in (*node.inputs, *node.outputs):
            if value is not None:
                yield value.name


def _restate_node(
    model: ir.Model,
    node: ir.Node,
    input_types: list[InputType],
    target_opset: int,
    names: UniqueNameGenerator,
) -> None:
    """Make `node` valid in `target_opset`, or turn it into a call of its function body."""
    opset = model.opset_imports[node.domain]
    has_indices = node.op_type in _INDEXED_OPS and len(input_types) > 1
    if has_indices and input_types[1].dtype != ir.DataType.INT64:
        _cast_indices_to_int64(node, names)
        input_types[1] = InputType(ir.DataType.INT64)
    reason = op_versions.find_incompatibility(node, opset, target_opset, input_types)
    if reason is None:
        _remove_new_parameters(node, opset, target_opset)
        return
    function = _build_function(node, input_types, opset)
    if function is None:
        raise GraphlabError(
            f"Op {node.name!r} ({node.op_type}) cannot go from opset {opset} to {target_opset}: "
            f"{reason}. Export the model at opset {target_opset} or lower."
        )
    function.opset_imports.update(model.opset_imports)  # the inliner requires equal imports
    function.domain = node.domain = _EXPANSION_DOMAIN
    function.name = node.op_type = names.generate_name(node.op_type)
    model.functions[function.identifier()] = function


def _cast_indices_to_int64(node: ir.Node, names: UniqueNameGenerator) -> None:
    name = names.generate_name(f"{node.name}_indices")
    indices = ir.Value(name=name)
    target_type = ir.AttrInt64("to", ir.DataType.INT64)
    node.prepend(ir.Node("", "Cast", [node.inputs[1]], [target_type], outputs=[indices], name=name))
    node.replace_input_with(1, indices)


def _remove_new_parameters(node: ir.Node, opset: int, target_opset: int) -> None:
    """In a compatible `node`, new attributes have their defaults and new operands are absent."""
    schema = op_versions.find_schema(node.domain, node.op_type, opset)
    target_schema = op_versions.find_schema(node.domain, node.op_type, target_opset)
    assert schema is not None and target_schema is not None
    for name in schema.attributes.keys() - target_schema.attributes.keys():
        node.attributes.pop(name, None)
    node.resize_inputs(min(len(node.inputs), target_schema.max_input))
    node.resize_outputs(min(len(node.outputs), target_schema.max_output))


def _build_function(
    node: ir.Node, input_types: Sequence[InputType], opset: int
) -> ir.Function | None:
    """The standard's definition of `node` by other ops, if it has one for `input_types`."""
    schema = op_versions.find_schema(node.domain, node.op_type, opset)
    if schema is None or opset > (op_versions.get_installed_opset(node.domain) or 0):
        return None
    proto = onnx.FunctionProto()
    if schema.has_function:  # type: ignore[attr-defined]
        proto.CopyFrom(schema.function_body)
    elif schema.has_context_dependent_function:  # type: ignore[attr-defined]
        type_protos = _build_type_protos(schema, input_types)
        types = [type_proto.SerializeToString() for type_proto in type_protos]
        # The builder rejects an invalid node with errors of any class.
        with contextlib.suppress(Exception):
            serialized_node = ir.serde.serialize_node(node).SerializeToString()
            proto.ParseFromString(schema.get_context_dependent_function(serialized_node, types))  # type: ignore[attr-defined]
    if not proto.node:
        return None
    function = ir.serde.deserialize_function(proto)
    for name, attribute in schema.attributes.items():
        if attribute.default_value.name:
            function.attributes[name] = ir.serde.deserialize_attribute(attribute.default_value)
    return function


def _build_type_protos(
    schema: onnx.defs.OpSchema, input_types: Sequence[InputType]
) -> list[onnx.TypeProto]:
    """An input of unknown dtype takes that of another input with the same type parameter."""
    parameters = list(zip(schema.inputs, input_types, strict=False))
    dtypes_by_type_parameter = {}
    for parameter, input_type in parameters:
        if input_type.dtype is not None:
            dtypes_by_type_parameter[parameter.type_str] = input_type.dtype
    type_protos = []
    for parameter, input_type in parameters:
        dtype = dtypes_by_type_parameter.get(parameter.type_str, ir.DataType.UNDEFINED)
        shape = None if input_type.rank is None else [None] * input_type.rank
        type_protos.append(onnx.helper.make_tensor_type_proto(dtype, shape))
    return type_protos


def _inline_local_functions(model: ir.Model, target_opsets: Mapping[str, int]) -> None:
    """Inline the functions that have the graph's opsets. No other may contain a changed op."""

    def has_graph_opsets(function: ir.Function) -> bool:
        imports = function.opset_imports.items()
        return all(model.opset_imports.get(domain, opset) == opset for domain, opset in imports)

    InlinePass(has_graph_opsets)(model)
    uncalled_identifiers = set(model.functions)
    for node in model.graph:
        for function in find_called_functions(model, node):
            uncalled_identifiers.discard(function.identifier())
    for identifier in uncalled_identifiers:
        del model.functions[identifier]
    for function in model.functions.values():
        if changed_nodes := _find_changed_nodes(function, target_opsets):
            node = changed_nodes[0]
            raise GraphlabError(
                f"Op {node.name!r} ({node.op_type}) in function {function.name!r} has a newer "
                "version than the graph's opset defines. Export the model again with one opset."
            )


def _infer_input_types(model: ir.Model) -> dict[ir.Value | None, InputType]:
    """The dtype and the rank of each op input, from ONNX's inference of the full graph."""
    inferred_model = _clone_without_large_weights(model)
    # An invalid model keeps its declared types. ONNX rejects it with errors of any class.
    with contextlib.suppress(Exception):
        proto = onnx.shape_inference.infer_shapes(ir.serde.serialize_model(inferred_model))
        inferred_model = ir.serde.deserialize_model(proto)
    types: dict[ir.Value | None, InputType] = {}
    node_pairs = zip(walk_nodes(model.graph), walk_nodes(inferred_model.graph), strict=True)
    for node, inferred_node in node_pairs:
        for value, inferred_value in zip(node.inputs, inferred_node.inputs, strict=False):
            if inferred_value is not None and isinstance(inferred_value.type, ir.TensorType):
                rank = None if inferred_value.shape is None else len(inferred_value.shape)
                types[value] = InputType(inferred_value.dtype, rank)
    return types


def _clone_without_large_weights(model: ir.Model) -> ir.Model:
    """A copy of `model` in which the large weights are inputs."""
    stripped_model = model.clone()
    graph = stripped_model.graph
    for name, weight in list(graph.initializers.items()):
        tensor = weight.const_value
        if tensor is None or not is_large_tensor(tensor):
            continue
        del graph.initializers[name]
        weight.const_value = None
        weight.type = ir.TensorType(tensor.dtype)
        weight.shape = ir.Shape(tensor.shape.numpy())
        if not weight.is_graph_input():
            graph.inputs.append(weight)
    return stripped_model
