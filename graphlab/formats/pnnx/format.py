"""pnnx as a `Format`."""

import re
from pathlib import Path

import onnx_ir as ir

from graphlab.errors import import_optional_dependency
from graphlab.formats.pnnx.dialect import DIALECT
from graphlab.model import Format, Model, Runtime, scopes
from graphlab.model.format import FileMatch, LoadRequest, OpDocumentation
from graphlab.model.reading import strip_text_header

_HEADER = re.compile(rb"7767517\s+\d+\s+\d+\s+pnnx\.")
"""ncnn's magic number, the counts of ops and operands, and a first op of pnnx's own."""


class Pnnx(Format):
    key = "pnnx"
    name = "pnnx"
    suffix = ".pnnx.param"
    dialect = DIALECT

    def match_file(self, path: Path, header: bytes) -> FileMatch:
        return FileMatch.SIGNATURE if _HEADER.match(strip_text_header(header)) else FileMatch.NONE

    def read_file(self, path: Path, request: LoadRequest) -> Model:
        from graphlab.formats.pnnx.reader import read_file

        return read_file(path, request)

    def get_scope(self, node: ir.Node) -> str:
        if not node.op_type.startswith("nn."):
            return ""  # only an op that was a module is named by its path
        return scopes.from_dotted_name(str(node.name)).rpartition("/")[0]

    def get_op_documentation(self, model: Model, node: ir.Node) -> OpDocumentation:
        roles = node.meta["roles"]
        operand_names = [keyword or "input" for keyword in roles.operands]
        return OpDocumentation("", operand_names + roles.weights)

    def get_runtimes(self) -> list[type[Runtime]]:
        import_optional_dependency("torch", extra="torch")
        from graphlab.formats.pnnx.runtime import PnnxOnTorchRuntime

        return [PnnxOnTorchRuntime]


PNNX = Pnnx()
