"""Read a .param file, and the .bin file beside it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.formats.ncnn import layers, param_file
from graphlab.formats.ncnn.bin_file import locate_buffer
from graphlab.formats.ncnn.buffers import get_layer_buffers
from graphlab.formats.ncnn.input_shapes import declare_input
from graphlab.formats.ncnn.param_file import LayerLine, ParameterValue
from graphlab.formats.ncnn.shapes.blob_shape import UNKNOWN_SIZE, BlobShape
from graphlab.model import Model
from graphlab.model.format import FORMATS, LoadRequest
from graphlab.model.graph import UniqueNameGenerator, create_missing_weight, create_weight, pause_gc
from graphlab.system.paths import expand_path
from graphlab.system.source_files import SourceFile, find_sibling_file

_SHAPE_HINTS_ID = 30
"""ncnnoptimize stores the shapes of a layer's outputs in this parameter."""
_SHAPE_HINT_LENGTH = 4
"""A shape hint is the rank, followed by w, h and c."""
_GIT_LFS_PREFIX = b"version https://git"
_SCALAR_ATTRIBUTE_TYPES: dict[type, ir.AttributeType] = {
    int: ir.AttributeType.INT,
    float: ir.AttributeType.FLOAT,
    str: ir.AttributeType.STRING,
}
_ARRAY_ATTRIBUTE_TYPES: dict[type, ir.AttributeType] = {
    int: ir.AttributeType.INTS,
    float: ir.AttributeType.FLOATS,
}


def read_file(path: Path, request: LoadRequest) -> Model:
    """Open the .param file at `path`. Raises GraphlabError if it or its .bin file is corrupt."""
    with pause_gc():
        graph = _GraphBuilder(path).build_graph()
    notes: tuple[str, ...] = ()
    if graph.initializers:
        weights_path = request.weights or find_sibling_file(path, ".bin")
        if weights_path is None:
            notes = ("It has no .bin file, so it can be viewed but not run.",)
        else:
            try:
                notes = _attach_weights(graph, expand_path(weights_path), path.name)
            except OSError as error:
                raise GraphlabError(
                    f"Cannot read {weights_path}: {error.strerror}. "
                    "Check the path and its permissions."
                ) from None
    return Model(ir.Model(graph, ir_version=10), FORMATS.load("ncnn"), path.name, notes=notes)


class _GraphBuilder:
    """Builds the graph of a .param file. Its weights are placeholders that raise when read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines = list(param_file.parse_layer_lines(path))
        self._graph = ir.Graph([], [], nodes=[], name=path.stem, opset_imports={layers.DOMAIN: 1})
        self._blobs: dict[str, ir.Value] = {}
        self._input_declarations: dict[ir.Value, tuple[BlobShape | None, bool]] = {}
        """For each graph input, its shape hint and whether that is strict."""
        self._op_names = UniqueNameGenerator()
        self._weight_names = UniqueNameGenerator(
            name for line in self._lines for name in line.outputs
        )
        self._missing_weights_message = (
            f"{path.name} has no weights: {path.with_suffix('.bin').name} is missing. "
            "Put that file beside it, or pass weights= to gl.load."
        )

    def build_graph(self) -> ir.Graph:
        for line in self._lines:
            self._add_layer(line)
        self._graph.outputs.extend(self._find_outputs())
        for value, (hint, is_strict) in self._input_declarations.items():
            declare_input(value, hint, is_strict)
        return self._graph

    def _add_layer(self, line: LayerLine) -> None:
        try:
            self._check_blob_names(line)
            values_by_id = dict(param_file.parse_parameter(*item) for item in line.params.items())
            shape_hint = _parse_shape_hint(values_by_id.pop(_SHAPE_HINTS_ID, []))
            attributes = _create_attributes(line.op_type, values_by_id)
            unconnected_node = ir.Node(layers.DOMAIN, line.op_type, [], attributes)
            if line.op_type == "Input":
                self._add_inputs(line, unconnected_node, shape_hint)
                return
            buffers = get_layer_buffers(unconnected_node)
        except ValueError as error:
            raise self._make_layer_error(line, str(error)) from None
        except TypeError, LookupError, ArithmeticError:  # a parameter can have any type and value
            raise self._make_layer_error(line, "its parameters contradict each other") from None

        name = self._op_names.generate_name(line.name)
        inputs = [self._blobs[blob_name] for blob_name in line.inputs]
        for buffer in buffers:
            inputs.append(self._add_weight(f"{name}.{buffer.role}", buffer.shape))
        outputs = self._create_blobs(line.outputs)
        self._graph.append(
            ir.Node(layers.DOMAIN, line.op_type, inputs, attributes, outputs=outputs, name=name)
        )

    def _check_blob_names(self, line: LayerLine) -> None:
        for name in line.inputs:
            if name not in self._blobs:
                raise ValueError(f"it reads blob {name!r}, which no earlier layer produces")
        new_names = {name for name in line.outputs if name not in self._blobs}
        if len(new_names) != len(line.outputs):
            raise ValueError("it produces a blob whose name is already in use")

    def _add_inputs(self, line: LayerLine, node: ir.Node, shape_hint: BlobShape | None) -> None:
        is_strict = layers.LayerParams(node).strict_shape == 1
        shape = _parse_input_shape(node, is_strict) or shape_hint
        for value in self._create_blobs(line.outputs):
            self._graph.inputs.append(value)
            self._input_declarations[value] = (shape, is_strict)

    def _add_weight(self, requested_name: str, shape: tuple[int, ...]) -> ir.Value:
        placeholder = create_missing_weight(
            self._missing_weights_message, ir.DataType.FLOAT, ir.Shape(shape)
        )
        weight = create_weight(self._weight_names.generate_name(requested_name), placeholder)
        self._graph.register_initializer(weight)
        return weight

    def _create_blobs(self, names: Sequence[str]) -> list[ir.Value]:
        for name in names:
            self._blobs[name] = ir.Value(name=name)
        return [self._blobs[name] for name in names]

    def _find_outputs(self) -> list[ir.Value]:
        """The file declares no outputs: they are the computed blobs that have no consumer."""
        outputs = [value for value in self._blobs.values() if value.producer() and not value.uses()]
        # pnnx names its outputs out0, out1, ..., but does not always produce them in that order.
        if all(str(value.name).removeprefix("out").isdigit() for value in outputs):
            outputs.sort(key=lambda value: (len(str(value.name)), value.name))
        return outputs

    def _make_layer_error(self, line: LayerLine, cause: str) -> GraphlabError:
        location = f"in layer {line.name!r} on line {line.line_number}"
        return param_file.make_corrupt_file_error(self._path, f"{location}, {cause}")


def _create_attributes(
    layer_type: str, values_by_id: Mapping[int, ParameterValue]
) -> list[ir.Attr]:
    """A parameter that has no known name is named by its ID."""
    names_by_id = layers.get_parameter_names(layer_type)
    attributes = []
    for parameter_id, value in values_by_id.items():
        if not 0 <= parameter_id < layers.PARAMETER_ID_COUNT:
            raise ValueError(f"there is no parameter {parameter_id}")
        name = names_by_id.get(parameter_id, str(parameter_id))
        attributes.append(ir.Attr(name, _get_attribute_type(value), value))
    return attributes


def _get_attribute_type(value: ParameterValue) -> ir.AttributeType:
    if not isinstance(value, list):
        return _SCALAR_ATTRIBUTE_TYPES[type(value)]
    item_types = {type(item) for item in value}
    if len(item_types) == 1:
        return _ARRAY_ATTRIBUTE_TYPES[item_types.pop()]
    # ncnn reinterprets each item's bits, so a mix of integers and floats must not be converted.
    return ir.AttributeType.UNDEFINED


def _parse_input_shape(node: ir.Node, is_strict: bool) -> BlobShape | None:
    """The shape that an Input layer declares, in which a size of 0 is dynamic."""
    sizes = [node.attributes[axis].value for axis in "cdhw" if axis in node.attributes]
    sizes = [size for size in sizes if size != layers.UNSET]
    if not is_strict and not any(size >= 1 for size in sizes):
        return None
    return tuple(int(size) if size >= 1 else UNKNOWN_SIZE for size in sizes)


def _parse_shape_hint(hint: Any) -> BlobShape | None:
    if len(hint) != _SHAPE_HINT_LENGTH:
        return None
    rank, *sizes = hint
    if rank not in range(1, _SHAPE_HINT_LENGTH):
        return None
    return tuple(int(size) for size in reversed(sizes[: int(rank)]))


def _attach_weights(graph: ir.Graph, path: Path, model_name: str) -> tuple[str, ...]:
    """Bind each weight to its bytes in the .bin file at `path`, and return notes for the user."""
    tensors, mismatch_message = _locate_weights(graph, path, model_name)
    if mismatch_message is None:
        for weight, tensor in tensors.items():
            _set_weight_tensor(weight, tensor)
        return ()

    custom_layer = next((node for node in graph if not layers.is_built_in(node.op_type)), None)
    if custom_layer is None:
        raise GraphlabError(f"{mismatch_message}. Use the two files that one conversion wrote.")

    # The custom layer's buffers have unknown sizes, so all later offsets are wrong.
    note = (
        f"Custom layer {custom_layer.name!r} ({custom_layer.op_type}) seems to have weights, "
        "so later ones are not found."
    )
    is_offset_valid = True
    for node in graph:
        if node is custom_layer:
            is_offset_valid = False
        for weight in _get_weights(node):
            if is_offset_valid and weight in tensors:
                _set_weight_tensor(weight, tensors[weight])
            else:
                message = f"{note} Step only as far as that layer."
                shape = ir.Shape(weight.shape or ())
                _set_weight_tensor(weight, create_missing_weight(message, ir.DataType.FLOAT, shape))
    return (note,)


def _locate_weights(
    graph: ir.Graph, path: Path, model_name: str
) -> tuple[dict[ir.Value, ir.TensorProtocol], str | None]:
    """The tensor of each weight that the file holds, and a message if its size is wrong.

    The size is the only evidence that the .param and .bin files belong together.
    """
    source = SourceFile(path)
    tensors: dict[ir.Value, ir.TensorProtocol] = {}
    with path.open("rb") as file:
        if file.read(len(_GIT_LFS_PREFIX)) == _GIT_LFS_PREFIX:
            raise GraphlabError(
                f"{path.name} is a Git LFS pointer. Fetch the weights with `git lfs pull`."
            )
        file.seek(0)
        for node in graph:
            for buffer, weight in zip(get_layer_buffers(node), _get_weights(node), strict=True):
                try:
                    tensors[weight] = locate_buffer(buffer, str(weight.name), source, file)
                except EOFError:
                    return tensors, (
                        f"{path.name} is truncated, or belongs to another model than {model_name}: "
                        f"its {source.size:,} bytes end within layer {node.name!r}"
                    )
        excess_bytes = source.size - file.tell()
    if excess_bytes:
        return tensors, (
            f"{path.name} belongs to another model than {model_name}: "
            f"it has {excess_bytes:,} bytes too many"
        )
    return tensors, None


def _get_weights(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None and value.is_initializer()]


def _set_weight_tensor(weight: ir.Value, tensor: ir.TensorProtocol) -> None:
    weight.const_value = tensor
    weight.type = ir.TensorType(tensor.dtype)
