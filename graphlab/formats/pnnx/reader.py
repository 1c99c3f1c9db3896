"""Open a .pnnx.param file, and the .pnnx.bin archive beside it."""

import contextlib
import math
import re
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.formats.ncnn.param_file import LayerLine, make_corrupt_file_error, parse_layer_lines
from graphlab.formats.onnx.weights import StoredTensor
from graphlab.formats.pnnx.roles import Roles
from graphlab.model import Model
from graphlab.model.format import FORMATS, LoadRequest
from graphlab.model.graph import UniqueNameGenerator, create_missing_weight, create_weight, pause_gc
from graphlab.system.paths import expand_path
from graphlab.system.source_files import Extent, SourceFile, find_sibling_file, get_zip_data_offset

PYTHON_CONSTANTS = {"None": None, "True": True, "False": False}

_DOMAIN = "pnnx"
_TUPLE_OP = "prim::TupleConstruct"
# A parameter's first character says what it describes.
_OPERAND_TYPE_PREFIX = "#"
_WEIGHT_PREFIX = "@"
_KEYWORD_PREFIX = "$"

_TYPE = ir.DataType
_ELEMENT_TYPES = {
    "bool": _TYPE.BOOL,
    "i8": _TYPE.INT8,
    "u8": _TYPE.UINT8,
    "i16": _TYPE.INT16,
    "i32": _TYPE.INT32,
    "i64": _TYPE.INT64,
    "f16": _TYPE.FLOAT16,
    "bf16": _TYPE.BFLOAT16,
    "f32": _TYPE.FLOAT,
    "f64": _TYPE.DOUBLE,
    "c64": _TYPE.COMPLEX64,
    "c128": _TYPE.COMPLEX128,
}
_TENSOR_TYPE = re.compile(r"\((?P<dims>.*)\)(?P<element>\w+)")
_MAX_ELEMENT_COUNT = 2**63 - 1
_MAX_QUOTED_LENGTH = 40


def read_file(path: Path, request: LoadRequest) -> Model:
    with pause_gc():
        graph = _GraphReader(path).read_graph()
    notes: tuple[str, ...] = ()
    if graph.initializers:
        weights_path = request.weights or find_sibling_file(path, ".bin")
        if weights_path is None:
            notes = ("It has no .bin file, so it can be viewed but not run.",)
        else:
            _attach_weights(graph, expand_path(weights_path), path.name)
    return Model(ir.Model(graph, ir_version=10), FORMATS.load("pnnx"), path.name, notes=notes)


class _GraphReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines = list(parse_layer_lines(path))
        self._graph = ir.Graph([], [], nodes=[], name=path.stem, opset_imports={_DOMAIN: 1})
        self._operands: dict[str, ir.Value] = {}
        self._op_names = UniqueNameGenerator()
        operand_names = (name for line in self._lines for name in line.outputs)
        self._weight_names = UniqueNameGenerator(operand_names)
        self._missing_weights_message = (
            f"{path.name} has no weights: {path.with_suffix('.bin').name} is missing. "
            "Put that file beside it."
        )

    def read_graph(self) -> ir.Graph:
        for line in self._lines:
            try:
                self._read_line(line)
            except ValueError as error:
                cause = f"in op {line.name!r} on line {line.line_number}, {error}"
                raise make_corrupt_file_error(self._path, cause) from None
        for node in reversed(self._graph):
            if node.op_type == _TUPLE_OP and not any(value.uses() for value in node.outputs):
                self._graph.remove(node, safe=True)
        return self._graph

    def _read_line(self, line: LayerLine) -> None:
        if len(set(line.outputs) - self._operands.keys()) != len(line.outputs):
            raise ValueError("it makes an operand whose name is taken")
        inputs = list(map(self._get_operand, line.inputs))
        outputs = [self._define_operand(name, line) for name in line.outputs]
        weights = {}
        for role, type_text in _select_params(line, _WEIGHT_PREFIX).items():
            weights[role] = self._define_weight(line, role, type_text)
        if line.op_type == "pnnx.Input":
            self._graph.inputs.extend(outputs)
        elif line.op_type == "pnnx.Output":
            for value in inputs:
                self._graph.outputs.extend(_unpack_tuples(value))
        else:
            inputs += weights.values()
            name = self._op_names.generate_name(line.name)
            attributes = _read_attributes(line)
            node = ir.Node(_DOMAIN, line.op_type, inputs, attributes, outputs=outputs, name=name)
            node.meta["roles"] = Roles(_read_keywords(line), list(weights))
            self._graph.append(node)

    def _get_operand(self, name: str) -> ir.Value:
        if name not in self._operands:
            raise ValueError(f"it reads operand {name!r}, which no earlier op makes")
        return self._operands[name]

    def _define_operand(self, name: str, line: LayerLine) -> ir.Value:
        value_type, shape = _parse_type(line.params.get(_OPERAND_TYPE_PREFIX + name, ""))
        self._operands[name] = ir.Value(name=name, type=value_type, shape=shape)
        return self._operands[name]

    def _define_weight(self, line: LayerLine, role: str, type_text: str) -> ir.Value:
        value_type, shape = _parse_type(type_text)
        if value_type is None or shape is None or not shape.is_static():
            raise ValueError(f"weight {role} has no fixed type")
        entry_name = f"{line.name}.{role}"
        tensor = create_missing_weight(self._missing_weights_message, value_type.dtype, shape)
        weight = create_weight(self._weight_names.generate_name(entry_name), tensor)
        weight.meta["entry"] = entry_name
        self._graph.register_initializer(weight)
        return weight


def _select_params(line: LayerLine, prefix: str) -> dict[str, str]:
    params = line.params.items()
    return {key.removeprefix(prefix): text for key, text in params if key.startswith(prefix)}


def _read_keywords(line: LayerLine) -> list[str | None]:
    """`$key=7` is the keyword of operand 7. Self-attention gives one operand several."""
    unassigned_keywords = _select_params(line, _KEYWORD_PREFIX)
    keywords: list[str | None] = []
    for operand in line.inputs:
        candidates = [key for key, name in unassigned_keywords.items() if name == operand]
        if candidates:
            keywords.append(candidates[0])
            del unassigned_keywords[candidates[0]]
        else:
            keywords.append(None)
    return keywords


def _unpack_tuples(output: ir.Value) -> list[ir.Value]:
    """The tensors in `output`, since several outputs come packed in nested tuples."""
    tensors = []
    pending_values = [output]
    visited_nodes = set()
    while pending_values:
        value = pending_values.pop()
        producer = value.producer()
        if producer is None or producer.op_type != _TUPLE_OP:
            tensors.append(value)
        elif producer not in visited_nodes:
            visited_nodes.add(producer)
            pending_values += filter(None, reversed(producer.inputs))
    return tensors


def _parse_type(text: str) -> tuple[ir.TensorType | None, ir.Shape | None]:
    """Parse text such as `(1,3,?,?)f32`."""
    match = _TENSOR_TYPE.fullmatch(text)
    if match is None or match["element"] not in _ELEMENT_TYPES:
        return None, None
    dim_texts = filter(None, match["dims"].split(","))
    dims = [int(dim) if dim.isdecimal() else None for dim in dim_texts]
    if math.prod(filter(None, dims)) > _MAX_ELEMENT_COUNT:
        raise ValueError(f"the shape {text[:_MAX_QUOTED_LENGTH]} is too large")
    return ir.TensorType(_ELEMENT_TYPES[match["element"]]), ir.Shape(dims)


def _read_attributes(line: LayerLine) -> list[ir.Attr]:
    attributes = []
    for name, text in line.params.items():
        if name.isidentifier():
            value = _parse_literal(text)
            is_float = isinstance(value, float)
            attribute_type = ir.AttributeType.FLOAT if is_float else ir.AttributeType.UNDEFINED
            attributes.append(ir.Attr(name, attribute_type, value))
    return attributes


def _parse_literal(text: str) -> Any:
    if text.startswith("(") and text.endswith(")"):
        return [_parse_scalar(item) for item in text[1:-1].split(",") if item]
    return _parse_scalar(text)


def _parse_scalar(text: str) -> Any:
    for number_type in (int, float):
        with contextlib.suppress(ValueError):
            return number_type(text)
    return PYTHON_CONSTANTS.get(text, text)


def _attach_weights(graph: ir.Graph, path: Path, model_name: str) -> None:
    try:
        source = SourceFile(path)
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            for weight in graph.initializers.values():
                entry = archive.NameToInfo.get(weight.meta["entry"])
                weight.const_value = _locate_tensor(weight, entry, source, file, model_name)
    except OSError as error:
        raise GraphlabError(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from None
    except zipfile.BadZipFile, EOFError, ValueError, NotImplementedError:
        raise GraphlabError(
            f"{path.name} is truncated, or is not pnnx's zip of weights. Convert the model again."
        ) from None


def _locate_tensor(
    weight: ir.Value,
    entry: zipfile.ZipInfo | None,
    source: SourceFile,
    file: BinaryIO,
    model_name: str,
) -> StoredTensor:
    """The tensor of `weight` in the archive, unread. Raises EOFError if the file ends first."""
    placeholder = weight.const_value
    assert placeholder is not None
    if entry is None or entry.file_size != placeholder.nbytes or entry.compress_type:
        raise GraphlabError(
            f"{source.name} belongs to another model than {model_name}: it lacks weight "
            f"{weight.name!r} of shape {list(placeholder.shape.numpy())}, stored uncompressed. "
            "Use the two files that one conversion wrote."
        )
    offset = get_zip_data_offset(file, entry)
    if offset + entry.file_size > source.size:
        raise EOFError
    shape = ir.Shape(placeholder.shape.numpy())
    extent = Extent(source, offset, entry.file_size)
    return StoredTensor(extent, str(weight.name), placeholder.dtype, shape)
