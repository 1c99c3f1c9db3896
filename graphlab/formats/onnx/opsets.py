"""Convert a model to another opset with ONNX's version converter."""

import re

import onnx
import onnx.version_converter
import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.formats.onnx.deserializer import ProtoDeserializer
from graphlab.formats.onnx.runtime_opsets import restate_in_opsets
from graphlab.formats.onnx.runtime_versions import BASELINE_OPSETS
from graphlab.formats.onnx.weights import Tensor, WeightResolver, is_large_tensor
from graphlab.model import Model
from graphlab.model.graph import get_constant_tensor, get_output_values, walk_nodes

MIN_OPSET = 7
"""ONNX Runtime supports no older opset."""

_RESIZE_COORDINATES_OPSET = 11
"""This opset changed the default coordinates at which Resize samples."""
_ASSERTION_PREFIX = re.compile(r"^.*Assertion `.*?` failed: ")


def convert_opset(model: Model, version: int) -> ir.Model:
    """`model` in the opset `version`. Raises GraphlabError if it cannot be converted."""
    max_opset = onnx.defs.onnx_opset_version()
    if not isinstance(version, int) or not MIN_OPSET <= version <= max_opset:
        raise GraphlabError(
            f"There is no opset {version!r}. Choose one from {MIN_OPSET} to {max_opset}."
        )
    if model.ir.functions:
        raise GraphlabError(
            f"{model.name} has functions that cannot be inlined. "
            f"Export it again at opset {version}."
        )
    source = model.ir
    source_opset = source.opset_imports.get("", version)
    intermediate_opset = max(version, BASELINE_OPSETS[""])
    if source_opset > intermediate_opset:
        # ONNX's converter lacks many of the steps down from recent opsets.
        source = restate_in_opsets(source, {"": intermediate_opset})
        if intermediate_opset == version:
            _restore_metadata(source, model)
            return source
    result = _run_version_converter(source, model, version)
    min_ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
    result.ir_version = max(model.ir.ir_version, min_ir_version)
    _restore_metadata(result, model)
    if source_opset < _RESIZE_COORDINATES_OPSET <= version:
        # Upsample, which Resize replaced in opset 10, cannot shrink.
        _set_legacy_resize_modes(result, may_shrink=source_opset == _RESIZE_COORDINATES_OPSET - 1)
    return result


def _run_version_converter(source: ir.Model, original: Model, version: int) -> ir.Model:
    """Convert `source` without passing its large weights through protobuf."""
    stripped_model = source.clone()
    large_tensors = _detach_large_weights(stripped_model.graph)
    try:
        source_proto = ir.serde.serialize_model(stripped_model)
        proto = onnx.version_converter.convert_version(source_proto, version)
    except Exception as error:  # the converter's errors share no base class
        cause = _ASSERTION_PREFIX.sub("", str(error)).strip().rstrip(".")
        source_opset = original.ir.opset_imports.get("", version)
        raise GraphlabError(
            f"{original.name} cannot go from opset {source_opset} to {version}: {cause}. "
            "Export it again at that opset."
        ) from None
    weights = WeightResolver(original.name, require_weights=False)
    result = ProtoDeserializer(proto, weights).deserialize_model()
    _attach_large_weights(result.graph, large_tensors, original)
    return result


def _detach_large_weights(graph: ir.Graph) -> dict[str, Tensor]:
    """Turn the large weights of `graph` into inputs, and return their tensors by name."""
    large_tensors = {}
    for name, weight in list(graph.initializers.items()):
        tensor = weight.const_value
        if tensor is None or not is_large_tensor(tensor):
            continue
        large_tensors[name] = tensor
        del graph.initializers[name]
        weight.const_value = None
        if not weight.is_graph_input():
            graph.inputs.append(weight)
    return large_tensors


def _attach_large_weights(graph: ir.Graph, tensors: dict[str, Tensor], original: Model) -> None:
    for value in list(graph.inputs):
        name = str(value.name)
        if name not in tensors:
            continue
        if not original.values[name].is_graph_input():
            graph.inputs.remove(value)
        value.const_value = tensors[name]
        graph.register_initializer(value)


def _restore_metadata(result: ir.Model, original: Model) -> None:
    """The converter drops the names and metadata of ops that it replaces, and declares shapes."""
    original_producers = {}
    for node in walk_nodes(original.graph):
        for value in get_output_values(node):
            original_producers[value.name] = node
    used_names = {node.name for node in walk_nodes(result.graph)}
    for node in walk_nodes(result.graph):
        output_names = [value.name for value in get_output_values(node)]
        shared_names = [name for name in output_names if name in original_producers]
        if not shared_names:
            continue
        original_node = original_producers[shared_names[0]]
        if original_node.name not in used_names:
            node.name = original_node.name
            used_names.add(original_node.name)
        node.metadata_props.update(original_node.metadata_props)
    for original_output, output in zip(original.graph.outputs, result.graph.outputs, strict=True):
        output.type = original_output.type
        output.shape = original_output.shape
    # The converter drops the types of maps, which are kept in `meta`.
    for value in (*result.graph.inputs, *result.graph.outputs):
        original_value = original.values.get(str(value.name))
        if original_value is not None:
            value.meta.update(original_value.meta)


def _set_legacy_resize_modes(model: ir.Model, may_shrink: bool) -> None:
    """Keep the sampling of opset 10, which the converter does not."""
    for node in list(walk_nodes(model.graph)):
        if node.op_identifier() != ("", "Resize", ""):
            continue
        node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
        node.attributes.add(ir.AttrString("nearest_mode", "floor"))
        if may_shrink and node.attributes.get_string("mode", "nearest") == "nearest":
            _round_up_shrinking_axes(node)


def _round_up_shrinking_axes(resize: ir.Node) -> None:
    """In opset 10, ONNX Runtime rounds a coordinate up if its scale is below 1, and else down."""
    x, region, scales = resize.inputs[:3]
    tensor = get_constant_tensor(scales)
    if tensor is not None and tensor.numpy().min() >= 1:
        return
    round_up = ir.AttrString("nearest_mode", "ceil")
    if tensor is not None and tensor.numpy().max() <= 1:
        resize.attributes.add(round_up)
        return
    # One Resize shrinks some axes, and the original then enlarges the others.
    one = ir.node("Constant", [], {"value": ir.tensor(1.0, ir.DataType.FLOAT)})
    shrinking_scales = ir.node("Min", [scales, one.outputs[0]])
    enlarging_scales = ir.node("Max", [scales, one.outputs[0]])
    shrink = ir.node("Resize", [x, region, shrinking_scales.outputs[0]], dict(resize.attributes))
    shrink.attributes.add(round_up)
    new_nodes = [one, shrinking_scales, enlarging_scales, shrink]
    for node in new_nodes:
        node.name = f"{resize.name}/shrink/{node.op_type}"
        node.outputs[0].name = f"{resize.outputs[0].name}/shrink/{node.op_type}"
    resize.prepend(new_nodes)
    resize.replace_input_with(0, shrink.outputs[0])
    resize.replace_input_with(2, enlarging_scales.outputs[0])
