"""Copy doc strings and metadata to a graph that was rebuilt."""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from graphlab.model.graph import get_output_values, get_stored_tensor, walk_nodes

_MODEL_FIELDS = ("producer_name", "producer_version", "domain", "model_version")


def copy_annotations(source: Any, destination: Any) -> None:
    """Add the doc string and the metadata that `destination` lacks. Both are any IR objects."""
    if source.doc_string and not destination.doc_string:
        destination.doc_string = source.doc_string
    for key, text in source.metadata_props.items():
        destination.metadata_props.setdefault(key, text)


def copy_model_annotations(source: ir.Model, destination: ir.Model) -> None:
    """The annotations of the model itself and of its main graph."""
    copy_annotations(source, destination)
    copy_annotations(source.graph, destination.graph)
    for field in _MODEL_FIELDS:
        if not getattr(destination, field):
            setattr(destination, field, getattr(source, field))


def restore_annotations(original: ir.Model, rewritten: ir.Model) -> None:
    """Give `rewritten` the annotations that a pass dropped, matching ops and values by name."""
    copy_model_annotations(original, rewritten)
    for identifier in original.functions.keys() & rewritten.functions.keys():
        copy_annotations(original.functions[identifier], rewritten.functions[identifier])
    _restore_node_annotations(original.graph, rewritten.graph)
    _restore_value_annotations(original.graph, rewritten.graph)


def _restore_node_annotations(original: ir.Graph, rewritten: ir.Graph) -> None:
    annotated_nodes = {
        node.name: node for node in walk_nodes(original) if node.doc_string or node.metadata_props
    }
    for node in walk_nodes(rewritten):
        if node.name in annotated_nodes:
            copy_annotations(annotated_nodes[node.name], node)


def _restore_value_annotations(original: ir.Graph, rewritten: ir.Graph) -> None:
    original_values = {value.name: value for value in _iterate_values(original)}
    # Tensors are shared between copies of a graph, and those of the original must not change.
    shared_tensors = {id(value.const_value) for value in original_values.values()}
    for value in _iterate_values(rewritten):
        if (original_value := original_values.get(value.name)) is None:
            continue
        copy_annotations(original_value, value)
        if value.const_value is None or id(value.const_value) in shared_tensors:
            continue
        if (original_tensor := get_stored_tensor(original_value)) is not None:
            _annotate_tensor(original_tensor, value.const_value)


def _annotate_tensor(source: ir.TensorProtocol, tensor: ir.TensorProtocol) -> None:
    if source.doc_string and isinstance(
        tensor, ir.serde.TensorProtoTensor
    ):  # its doc string is read-only
        tensor.raw.doc_string = tensor.doc_string or source.doc_string
    copy_annotations(source, tensor)


def _iterate_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """The main graph's values come last, so they win where a body has a value of the same name."""
    for scope in (*graph.subgraphs(), graph):
        yield from scope.inputs
        yield from scope.initializers.values()
        for node in scope:
            yield from get_output_values(node)
