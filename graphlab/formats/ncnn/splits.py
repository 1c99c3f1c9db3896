"""In ncnn a blob has one consumer, which may overwrite it. A Split layer copies a blob."""

import onnx_ir as ir

from graphlab.formats.ncnn.layers import DOMAIN
from graphlab.model.graph import UniqueNameGenerator


def insert_splits(graph: ir.Graph) -> list[ir.Node]:
    """Give each consumer of a blob its own copy, and return the new Split layers.

    A graph output counts as a consumer, and keeps its name.
    """
    blobs = list(graph.inputs)
    for node in graph:
        blobs.extend(node.outputs)
    blob_names = UniqueNameGenerator([*graph.initializers, *(blob.name for blob in blobs)])
    op_names = UniqueNameGenerator(node.name for node in graph)

    splits = []
    for blob in blobs:
        consumer_count = len(blob.uses())
        if blob.is_graph_output():
            consumer_count += 1
        if consumer_count > 1:
            split_name = op_names.generate_name(f"{blob.name}_split")
            copies = _replace_uses_with_copies(graph, blob, blob_names)
            split = ir.Node(DOMAIN, "Split", [blob], outputs=copies, name=split_name)
            _insert_after_producer(graph, blob, split)
            splits.append(split)
    return splits


def _replace_uses_with_copies(
    graph: ir.Graph, blob: ir.Value, blob_names: UniqueNameGenerator
) -> list[ir.Value]:
    name = str(blob.name)
    copies = []
    for copy_index, (consumer, input_index) in enumerate(list(blob.uses())):
        copy = ir.Value(name=blob_names.generate_name(f"{name}_split_{copy_index}"))
        consumer.replace_input_with(input_index, copy)
        copies.append(copy)
    if blob.is_graph_output():
        blob.name = blob_names.generate_name(f"{name}_whole")
        output_copy = ir.Value(name=name)
        graph.outputs[graph.outputs.index(blob)] = output_copy
        copies.append(output_copy)
    return copies


def _insert_after_producer(graph: ir.Graph, blob: ir.Value, split: ir.Node) -> None:
    producer = blob.producer()
    if producer is None:
        graph.insert_before(graph[0], split)
    else:
        split.metadata_props.update(producer.metadata_props)
        graph.insert_after(producer, split)
