"""Paddle as a `Format`."""

from pathlib import Path

import onnx_ir as ir

from graphlab.errors import GraphlabError, import_optional_dependency
from graphlab.formats.paddle.dialect import DIALECT
from graphlab.formats.paddle.operation import get_operation, list_indices
from graphlab.model import Format, Model, Runtime
from graphlab.model.format import HEADER_BYTES, FileMatch, LoadRequest, OpDocumentation
from graphlab.model.lowering import Lowering
from graphlab.model.reading import strip_text_header
from graphlab.system.source_files import find_sibling_file

_PROGRAM_SUFFIX = ".json"
_LEGACY_PROGRAM_SUFFIX = ".pdmodel"
_WEIGHTS_SUFFIX = ".pdiparams"


class Paddle(Format):
    key = "paddle"
    name = "Paddle"
    suffix = ".pt2"  # a Paddle model is saved as its translation to PyTorch
    other_suffixes = (".py",)
    input_suffix = "inference.json"
    dialect = DIALECT

    def match_file(self, path: Path, header: bytes) -> FileMatch:
        if path.suffix.lower() == _LEGACY_PROGRAM_SUFFIX:
            return FileMatch.SIGNATURE
        if strip_text_header(header).startswith((b"{", b"[")):
            return FileMatch.CONTAINER
        return FileMatch.NONE

    def is_model_file(self, path: Path) -> bool:
        suffix = path.suffix.lower()
        if suffix == _PROGRAM_SUFFIX:  # a model's directory holds other JSON files too
            with path.open("rb") as file:
                return b'"base_code"' in file.read(HEADER_BYTES)
        return suffix == _LEGACY_PROGRAM_SUFFIX and not path.with_suffix(_PROGRAM_SUFFIX).exists()

    def find_graph_file(self, path: Path) -> Path | None:
        if path.suffix.lower() != _WEIGHTS_SUFFIX or not path.is_file():
            return None
        program_path = find_sibling_file(path, _PROGRAM_SUFFIX)
        if program_path is None:
            raise _make_export_error(path, "holds only weights")
        return program_path

    def read_file(self, path: Path, request: LoadRequest) -> Model:
        from graphlab.formats.paddle.reader import read_file

        if path.suffix.lower() == _LEGACY_PROGRAM_SUFFIX:
            raise _make_export_error(path, "is in the old format of Paddle 2")
        return read_file(path, request)

    def get_scope(self, node: ir.Node) -> str:
        return get_operation(node).scope

    def get_op_documentation(self, model: Model, node: ir.Node) -> OpDocumentation:
        from graphlab.formats.paddle.registry import get_argument_names

        input_names = []
        operands = get_operation(node).arguments
        for name, indices in zip(get_argument_names(node), operands, strict=False):
            input_names += [name] * len(list_indices(indices))
        return OpDocumentation("", input_names)

    def get_runtimes(self) -> list[type[Runtime]]:
        import_optional_dependency("torch", extra="torch")
        from graphlab.formats.paddle.native import PaddleRuntime
        from graphlab.formats.paddle.runtime import PaddleOnTorchRuntime

        return [PaddleOnTorchRuntime, PaddleRuntime]

    def finalize_extracted_model(self, extracted: ir.Model, source: Model) -> None:
        extracted.graph.meta.update(source.graph.meta)

    def save_model(self, model: Model, path: Path) -> None:
        if path.suffix.lower() not in (self.suffix, *self.other_suffixes):
            raise GraphlabError(
                f"Cannot save {model.name} as {path.name!r}. Use the suffix .py or .pt2 for "
                'PyTorch, or for ONNX call gl.convert(model, "onnx").model.save(path).'
            )
        lower_to_torch(model).model.save(path)

    def load_saved_model(self, model: Model, path: Path) -> Model:
        from graphlab.formats.torch.format import PYTORCH

        return PYTORCH.load_saved_model(model, path)


def lower_to_torch(model: Model) -> Lowering:
    """Each op's PyTorch function is traced, so the converted code is the code that was compared."""
    import_optional_dependency("torch", extra="torch")
    from graphlab.formats.paddle.to_torch import lower_model

    return lower_model(model)


def _make_export_error(path: Path, problem: str) -> GraphlabError:
    return GraphlabError(
        f"{path.name} {problem}. Export the model with Paddle 3, and open its {path.stem}.json."
    )


PADDLE = Paddle()
