"""ONNX as a `Format`."""

import functools
import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.formats.onnx.dialect import DIALECT
from graphlab.formats.onnx.quantization_params import build_quantization_table
from graphlab.model import Format, Model, Runtime, TensorType, scopes
from graphlab.model.cache_names import parse_cache_name
from graphlab.model.format import FileMatch, LoadRequest, OpDocumentation
from graphlab.model.quantization_params import QuantizationTable

_IR_VERSION_TAG = b"\x08"
"""The protobuf tag of `ModelProto.ir_version`, which serializers write first."""
_MIN_EXTRACTED_IR_VERSION = 4
"""Before it, each weight must be an input too, and those of a subgraph are not."""
_MAX_OPSET = 1000
"""Above every real opset, and within the 32 bits that `onnx.defs` takes."""
_QUOTED_NAME = re.compile(r"'([^']*)'")


class Onnx(Format):
    key = "onnx"
    name = "ONNX"
    suffix = ".onnx"
    input_description = "an onnx.ModelProto"
    has_complex_tensors = False
    optimizer_name = "ONNX Runtime"
    legacy_reproducer_files = ("model.onnx",)
    dialect = DIALECT

    def match_file(self, path: Path, header: bytes) -> FileMatch:
        if self.is_model_file(path) and header.startswith(_IR_VERSION_TAG):
            return FileMatch.SIGNATURE
        return FileMatch.FALLBACK

    def read_file(self, path: Path, request: LoadRequest) -> Model:
        from graphlab.formats.onnx.reader import read_file

        request.reject_weights(path.name)
        return read_file(path, request)

    def match_object(self, source: object) -> bool:
        return isinstance(source, onnx.ModelProto)

    def read_object(self, source: Any, request: LoadRequest) -> Model:
        from graphlab.formats.onnx.reader import read_proto

        request.reject_weights("A ModelProto")
        request.reject_dynamic_shapes("A ModelProto")
        return read_proto(source, request)

    def infer_types(self, model: Model) -> dict[ir.Value, TensorType]:
        from graphlab.formats.onnx.shape_inference.best_effort import infer_types

        return infer_types(model)

    def build_quantization_table(self, model: Model) -> QuantizationTable:
        return build_quantization_table(model.graph)

    def get_scope(self, node: ir.Node) -> str:
        # PyTorch's exporter lists the enclosing modules, and then the op itself.
        if name_scopes := node.metadata_props.get("pkg.torch.onnx.name_scopes"):
            *modules, _ = _QUOTED_NAME.findall(str(name_scopes)) or [""]
            return scopes.from_module_stack(tuple(modules))
        # Most other exporters name an op by its path. tf2onnx joins merged ops' paths with ";".
        first_path = str(node.name).partition(";")[0]
        parent_path = first_path.rpartition("/")[0]
        return parent_path.strip("/").replace("//", "/")

    def get_source_line(self, node: ir.Node) -> str | None:
        stack_trace = node.metadata_props.get("pkg.torch.onnx.stack_trace", "")
        return scopes.find_user_frame(str(stack_trace), "torch")

    def get_op_documentation(self, model: Model, node: ir.Node) -> OpDocumentation:
        opset = min(model.ir.opset_imports.get(node.domain, 1), _MAX_OPSET)
        return _read_schema_documentation(node.op_type, opset, node.domain)

    def get_runtimes(self) -> list[type[Runtime]]:
        from graphlab.formats.onnx.runtime import OnnxRuntime

        return [OnnxRuntime]

    def get_default_dims(self, model: Model) -> dict[str, int]:
        """A cache's head count and head size may be symbolic, and only in the configuration."""
        dims: dict[str, int] = {}
        if model.preprocessor is None:
            return dims
        for value in model.graph.inputs:
            if not parse_cache_name(str(value.name)):
                continue
            shape = TensorType.from_input(value).shape or ()
            for dim in shape[1::2]:  # of batch, heads, positions and head size
                if isinstance(dim, str) and (size := model.preprocessor.find_dimension_size(dim)):
                    dims[dim] = size
        return dims

    def has_default_optimization(self, model: Model) -> bool:
        return "optimization" not in model.runtime_options

    def normalize_output(self, value: ir.Value, data: Any) -> Any:
        """ONNX Runtime sorts a map by key, but ZipMap's labels have the order of the scores."""
        producer = value.producer()
        if producer is None or producer.op_type != "ZipMap" or not producer.attributes:
            return data
        labels = next(iter(producer.attributes.values())).value
        ordered_rows = []
        for row in data:
            if isinstance(row, Mapping):
                ordered_rows.append({label: row[label] for label in labels})
        return ordered_rows

    def finalize_extracted_model(self, extracted: ir.Model, source: Model) -> None:
        extracted.ir_version = max(extracted.ir_version, _MIN_EXTRACTED_IR_VERSION)

    def save_model(self, model: Model, path: Path) -> None:
        from graphlab.formats.onnx.writer import save_model

        if path.suffix.lower() != self.suffix:
            raise GraphlabError(
                f"Cannot save {model.name} as {path.name!r}. Use the suffix .onnx, or for .param "
                'and .c call gl.convert(model, "ncnn") or gl.convert(model, "c") and save its '
                "model."
            )
        model.require_valid()
        save_model(model.ir, path)


@functools.lru_cache(maxsize=512)
def _read_schema_documentation(op_type: str, opset: int, domain: str) -> OpDocumentation:
    try:
        schema = onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return OpDocumentation()
    input_names = [parameter.name for parameter in schema.inputs]
    output_names = [parameter.name for parameter in schema.outputs]
    return OpDocumentation(inspect.cleandoc(schema.doc or ""), input_names, output_names)


ONNX = Onnx()
