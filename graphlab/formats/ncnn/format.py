"""ncnn as a `Format`."""

import re
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.formats.ncnn import layers
from graphlab.formats.ncnn.dialect import DIALECT
from graphlab.formats.onnx.format import ONNX
from graphlab.model import Format, Model, Runtime, TensorType, scopes
from graphlab.model.format import FileMatch, LoadRequest, OpDocumentation
from graphlab.model.reading import strip_text_header
from graphlab.model.types import Shape
from graphlab.system.source_files import find_sibling_file

_MAGIC_PREFIXES = (b"7767", b"\xdd\x85\x76\x00")
"""The start of the magic number 7767517 as text, and the number in a binary .param file."""
_CAPTION_PARAMETERS = ("op_type", "operation", "pooling_type", "activation_type")
"""The first of these that a layer has is its caption."""
_NUMBERED_OUTPUT = re.compile(r"out\d+")


class Ncnn(Format):
    key = "ncnn"
    name = "ncnn"
    suffix = ".param"
    # As pnnx names its output. The .bin file then cannot replace a checkpoint of the same stem.
    converted_infix = ".ncnn"
    has_batch_axis = False
    has_static_quantization = True
    legacy_reproducer_files = ("model.param", "model.bin")
    dialect = DIALECT

    def match_file(self, path: Path, header: bytes) -> FileMatch:
        if strip_text_header(header).startswith(_MAGIC_PREFIXES):
            return FileMatch.CONTAINER  # pnnx files have the same magic number
        return super().match_file(path, header)

    def find_graph_file(self, path: Path) -> Path | None:
        if path.suffix.lower() != ".bin":
            return None
        return find_sibling_file(path, self.suffix)

    def read_file(self, path: Path, request: LoadRequest) -> Model:
        from graphlab.formats.ncnn.reader import read_file

        return read_file(path, request)

    def infer_types(self, model: Model) -> dict[ir.Value, TensorType]:
        from graphlab.formats.ncnn.type_inference import infer_types

        return infer_types(model)

    def get_scope(self, node: ir.Node) -> str:
        """Converters keep the source's op names, which are paths or dotted module names."""
        if node.metadata_props or "/" in str(node.name):
            return ONNX.get_scope(node)
        return scopes.from_dotted_name(str(node.name)).rpartition("/")[0]

    def get_source_line(self, node: ir.Node) -> str | None:
        return ONNX.get_source_line(node)

    def get_caption(self, node: ir.Node) -> str:
        enum_labels = layers.get_enum_labels(node)
        for parameter_name in _CAPTION_PARAMETERS:
            if parameter_name in enum_labels:
                return enum_labels[parameter_name]
        return ""

    def get_op_documentation(self, model: Model, node: ir.Node) -> OpDocumentation:
        from graphlab.formats.ncnn.buffers import get_input_blobs, get_layer_buffers

        input_names = ["blob"] * len(get_input_blobs(node))
        input_names += [buffer.role for buffer in get_layer_buffers(node)]
        if not layers.is_built_in(node.op_type):
            return OpDocumentation("A custom layer.", input_names)
        parameters = layers.LayerParams(node)
        sentences = []
        for name, label in layers.get_enum_labels(node).items():
            sentences.append(f"{name} {parameters[name]} is {label}.")
        if defaults := layers.get_unstated_defaults(node):
            assignments = ", ".join(f"{name}={value:g}" for name, value in defaults.items())
            sentences.append(f"By default, {assignments}.")
        return OpDocumentation(" ".join(sentences), input_names)

    def has_quantized_weights(self, model: Model) -> bool:
        weights = model.graph.initializers.values()
        return any(TensorType.from_value(weight).dtype == "int8" for weight in weights)

    def order_outputs(self, names: list[str]) -> list[str] | None:
        """A .param file lists no outputs. pnnx numbers them, and other names imply no order."""
        if not all(map(_NUMBERED_OUTPUT.fullmatch, names)):
            return None
        return sorted(names, key=lambda name: int(name.removeprefix("out")))

    def get_runtimes(self) -> list[type[Runtime]]:
        from graphlab.formats.ncnn.runtime import NcnnRuntime

        return [NcnnRuntime]

    def adapt_inputs(self, model: Model, feeds: dict[str, Any]) -> dict[str, Any]:
        from graphlab.formats.ncnn.feeds import adapt_feeds

        return adapt_feeds(model, feeds)

    def get_default_shapes(self, model: Model) -> dict[str, Shape]:
        from graphlab.formats.ncnn.type_inference import get_hinted_shapes

        return get_hinted_shapes(model.graph)

    def finalize_extracted_model(self, extracted: ir.Model, source: Model) -> None:
        from graphlab.formats.ncnn.input_shapes import clear_shape_hint

        for value in extracted.graph.inputs:
            clear_shape_hint(value)

    def save_model(self, model: Model, path: Path, *, fp16: bool = False) -> None:
        from graphlab.formats.ncnn.writer import save_model

        if path.suffix.lower() != self.suffix:
            raise GraphlabError(
                f"Cannot save {model.name} as {path.name!r}. Use the suffix .param."
            )
        save_model(model, path, fp16)


NCNN = Ncnn()
