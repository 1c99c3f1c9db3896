"""Write a graph of layers as the text of a .param file and the bytes of a .bin file."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.formats.ncnn import layers, param_file
from graphlab.formats.ncnn.bin_file import encode_buffer
from graphlab.formats.ncnn.buffers import get_input_blobs, get_layer_buffers
from graphlab.formats.ncnn.input_shapes import get_required_shape, get_shape_hint
from graphlab.formats.ncnn.reader import read_file
from graphlab.formats.ncnn.shapes.blob_shape import get_sizes_by_axis_name
from graphlab.formats.ncnn.splits import insert_splits
from graphlab.formats.onnx.external_data import is_external_data
from graphlab.model import Model
from graphlab.model.format import LoadRequest
from graphlab.model.graph import UniqueNameGenerator
from graphlab.system.atomic_files import write_file_set
from graphlab.system.source_files import find_sibling_file

_INVALID_NAME_CHARACTER = re.compile(r"[\s\x00-\x1f\"]")
_MAX_NAME_BYTES = 200
"""ncnn reads 255 bytes of a name. The remainder is for suffixes."""
_COLUMN_WIDTH = 24
"""The width of a layer's type and name, as ncnn's own tools write them."""


def sanitize_name(name: str) -> str:
    """`name` without the characters that end a column, and cut to its last `_MAX_NAME_BYTES`."""
    encoded_name = _INVALID_NAME_CHARACTER.sub("_", name).encode()
    return encoded_name[-_MAX_NAME_BYTES:].decode(errors="ignore") or "_"


def format_layer_line(
    node: ir.Node, name: str, input_names: Sequence[str], output_names: Sequence[str]
) -> str:
    specs = layers.get_parameter_specs(node.op_type)
    values_by_id = {}
    for key, attribute in node.attributes.items():
        parameter_id = specs[key].id if key in specs else int(key)
        values_by_id[parameter_id] = attribute.value
    columns = [
        node.op_type.ljust(_COLUMN_WIDTH),
        name.ljust(_COLUMN_WIDTH),
        str(len(input_names)),
        str(len(output_names)),
        *input_names,
        *output_names,
    ]
    for parameter_id in sorted(values_by_id):
        columns.append(param_file.format_parameter(parameter_id, values_by_id[parameter_id]))
    return " ".join(columns)


def format_graph(graph: ir.Graph) -> str:
    """The text of the .param file, with the Input and Split layers that ncnn requires."""
    graph = graph.clone()
    insert_splits(graph)
    op_names = UniqueNameGenerator(node.name for node in graph)
    lines = []
    for value in graph.inputs:
        name = op_names.generate_name(str(value.name))
        lines.append(format_layer_line(_create_input_layer(value), name, [], [str(value.name)]))
    for node in graph:
        input_names = [str(value.name) for value in get_input_blobs(node)]
        output_names = [str(value.name) for value in node.outputs]
        lines.append(format_layer_line(node, str(node.name), input_names, output_names))
    blob_count = len(graph.inputs) + sum(len(node.outputs) for node in graph)
    return param_file.format_param_file(lines, blob_count)


def _create_input_layer(value: ir.Value) -> ir.Node:
    """A dynamic size is written as 0."""
    attributes = []
    for axis_name, size in get_sizes_by_axis_name(get_shape_hint(value) or ()).items():
        attributes.append(ir.AttrInt64(axis_name, 0 if math.isnan(size) else int(size)))
    if get_required_shape(value):
        attributes.append(ir.AttrInt64("strict_shape", 1))
    return ir.Node(layers.DOMAIN, "Input", [], attributes)


def encode_weights(graph: ir.Graph, fp16: bool = False) -> Iterator[bytes]:
    """Yield the buffers of the .bin file. With `fp16`, tagged float32 buffers become float16."""
    for node in graph:
        weights = node.inputs[len(get_input_blobs(node)) :]
        for buffer, weight in zip(get_layer_buffers(node), weights, strict=True):
            assert weight is not None and weight.const_value is not None
            array = weight.const_value.numpy()
            if fp16 and buffer.is_tagged and array.dtype == np.float32:
                array = _narrow_to_float16(array, node)
            yield encode_buffer(buffer, array)


def _narrow_to_float16(array: np.ndarray, node: ir.Node) -> np.ndarray:
    max_magnitude = np.abs(array[np.isfinite(array)]).max(initial=0)
    if max_magnitude > np.finfo(np.float16).max:
        raise GraphlabError(
            f"The weights of layer {node.name!r} are too large for fp16. Save as fp32."
        )
    return array.astype(np.float16)


def save_model(model: Model, path: Path, fp16: bool) -> None:
    """Write the .param file at `path` and the .bin file beside it, atomically."""
    has_custom_layer = any(not layers.is_built_in(node.op_type) for node in model.graph)
    if model.notes and has_custom_layer:
        raise GraphlabError(
            f"Cannot save {model.name} whole. {model.notes[0]} Copy its files instead."
        )
    with write_file_set(path, _find_own_weights) as temporary_path:
        temporary_path.write_bytes(format_graph(model.graph).encode())
        with temporary_path.with_suffix(".bin").open("wb") as weights_file:
            weights_file.writelines(encode_weights(model.graph, fp16))


def _find_own_weights(path: Path) -> list[Path]:
    """The .bin file beside the .param file at `path`, if it holds exactly that model's buffers."""
    weights_path = find_sibling_file(path, ".bin")
    if weights_path is None or is_external_data(weights_path):
        return []
    try:
        saved_model = read_file(path, LoadRequest())
    except GraphlabError:
        return []
    if saved_model.notes:
        return []
    if not saved_model.graph.initializers and weights_path.stat().st_size:
        return []
    return [weights_path]
