"""Generated C as a `Format`."""

import dataclasses
from pathlib import Path

import onnx_ir as ir

from graphlab.errors import GraphlabError
from graphlab.formats.c import calls
from graphlab.formats.c.dialect import DIALECT
from graphlab.formats.onnx.format import ONNX
from graphlab.model import Format, Model, Runtime, TensorType
from graphlab.model.format import FileMatch, LoadRequest, OpDocumentation
from graphlab.model.reading import strip_text_header

_SOURCE_PREFIXES = (b"/*", b"#include")


class GeneratedC(Format):
    key = "c"
    name = "C"
    suffix = ".c"
    input_suffix = None
    dialect = DIALECT

    def match_file(self, path: Path, header: bytes) -> FileMatch:
        if strip_text_header(header).lower().startswith(_SOURCE_PREFIXES):
            return FileMatch.CONTAINER
        return FileMatch.NONE

    def read_file(self, path: Path, request: LoadRequest) -> Model:
        raise GraphlabError(
            f"{path.name} is C source, which graphlab writes but does not read. "
            "Open the model that it was made from."
        )

    def infer_types(self, model: Model) -> dict[ir.Value, TensorType]:
        return {
            value: TensorType(calls.get_dtype_name(value), calls.get_shape(value))
            for value in model.values.values()
        }

    def get_scope(self, node: ir.Node) -> str:
        return ONNX.get_scope(node)

    def get_source_line(self, node: ir.Node) -> str | None:
        return ONNX.get_source_line(node)

    def get_caption(self, node: ir.Node) -> str:
        fused_ops = []
        if node.op_type in calls.CONVOLUTIONS and len(node.inputs) == len(calls.CONVOLUTION_INPUTS):
            fused_ops.append("add")
        if activation := node.attributes.get_string("activation", ""):
            fused_ops.append(activation.lower())
        return " ".join(fused_ops)

    def get_op_documentation(self, model: Model, node: ir.Node) -> OpDocumentation:
        """The documentation of a kernel is its source."""
        from graphlab.formats.c.source import read_kernel_file

        source = read_kernel_file(calls.KERNELS[node.op_type].file_stems[-1])
        input_names = calls.CONVOLUTION_INPUTS if node.op_type in calls.CONVOLUTIONS else ()
        return OpDocumentation(source, input_names)

    def get_runtimes(self) -> list[type[Runtime]]:
        from graphlab.formats.c.runtime import CRuntime

        return [CRuntime]

    def save_model(self, model: Model, path: Path, *, side_file: bool | None = None) -> None:
        from graphlab.formats.c.writer import write_source_files

        if path.suffix.lower() != self.suffix:
            raise GraphlabError(f"Cannot save {model.name} as {path.name!r}. Use the suffix .c.")
        write_source_files(model, path, side_file)

    def load_saved_model(self, model: Model, path: Path) -> Model:
        """C is not parsed, so the graph stays, and its runtime compiles the saved file."""
        from graphlab.formats.c.runtime import SavedFileRuntime

        return dataclasses.replace(model, cache={"runtime": SavedFileRuntime(model.ir, path)})


GENERATED_C = GeneratedC()
