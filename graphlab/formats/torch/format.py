"""PyTorch as a `Format`. Viewing a saved program never imports torch."""

import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphlab.errors import (
    GraphlabError,
    UnsupportedConversionError,
    format_names,
    import_optional_dependency,
)
from graphlab.formats.torch import expressions, input_binding
from graphlab.formats.torch.calls import (
    OPAQUE_NAMESPACE,
    InputReference,
    find_opaque_nodes,
    get_call,
    iterate_leaves,
)
from graphlab.formats.torch.dialect import DIALECT
from graphlab.formats.torch.interface import Interface, get_interface
from graphlab.formats.torch.nesting import flatten_outputs
from graphlab.formats.torch.quantization_params import find_quantization_params
from graphlab.formats.torch.size_rules import add_size_rules
from graphlab.model import Format, Model, Runtime, TensorType, scopes
from graphlab.model.format import FileMatch, LoadRequest, OpDocumentation
from graphlab.model.lowering import Lowering
from graphlab.model.quantization_params import QuantizationTable
from graphlab.system.interrupts import defer_interrupts

_ZIP_MAGIC = b"PK\x03\x04"
_DOCUMENTED_MODULES = ("torch.nn.functional", "torch")
_OPAQUE_OP_DESCRIPTION = (
    "A submodule that PyTorch cannot trace. The op calls its forward. Its inputs are the tensors "
    "among the arguments, and then those that the submodule holds."
)


class PyTorch(Format):
    key = "torch"
    name = "PyTorch"
    suffix = ".pt2"
    other_suffixes = (".py",)
    input_description = "a torch.export.ExportedProgram or a torch.nn.Module"
    legacy_reproducer_files = ("model.pt2",)
    has_positional_output_names = True
    dialect = DIALECT

    def match_file(self, path: Path, header: bytes) -> FileMatch:
        return FileMatch.CONTAINER if header.startswith(_ZIP_MAGIC) else FileMatch.NONE

    def read_file(self, path: Path, request: LoadRequest) -> Model:
        from graphlab.formats.torch.archive import read_file

        return read_file(path, request)

    def match_object(self, source: object) -> bool:
        torch = sys.modules.get("torch")  # a caller that holds one of its objects has imported it
        if torch is None:
            return False
        return isinstance(source, torch.nn.Module | torch.export.ExportedProgram)

    def is_module(self, source: object) -> bool:
        return hasattr(source, "forward")

    def read_object(self, source: Any, request: LoadRequest) -> Model:
        with defer_interrupts():  # after an interrupt, an import from torch cannot be repeated
            from graphlab.formats.torch.in_memory import read_object

        return read_object(source, request)

    def convert_tensor(self, data: object) -> np.ndarray | None:
        if not type(data).__module__.startswith("torch") and not hasattr(data, "requires_grad"):
            return None
        from graphlab.formats.torch.tensors import to_numpy

        return to_numpy(data)

    def infer_types(self, model: Model) -> dict[ir.Value, TensorType]:
        """Export records every shape. The example inputs give the values of its symbols."""
        symbol_values = {}
        if model.example_inputs:
            symbol_values = get_interface(model.ir).compute_symbol_values(model.example_inputs)
        types = {}
        for graph in (model.graph, *model.graph.subgraphs()):
            values = [*graph.inputs, *graph.initializers.values()]
            for node in graph:
                values += node.outputs
            for value in values:
                dtype, shape = TensorType.from_value(value)
                if shape:
                    shape = tuple(expressions.resolve_dim(dim, symbol_values) for dim in shape)
                types[value] = TensorType(dtype, shape)
        return types

    def build_quantization_table(self, model: Model) -> QuantizationTable:
        return find_quantization_params(model.graph, list(model.values.values()))

    def get_scope(self, node: ir.Node) -> str:
        return get_call(node).scope

    def get_source_line(self, node: ir.Node) -> str | None:
        return scopes.find_user_frame(get_call(node).stack_trace, "torch")

    def get_op_documentation(self, model: Model, node: ir.Node) -> OpDocumentation:
        if node.domain == OPAQUE_NAMESPACE:
            return OpDocumentation(_OPAQUE_OP_DESCRIPTION)
        input_names = []
        for name, tree in get_call(node).arguments:
            for leaf in iterate_leaves(tree):
                if isinstance(leaf, InputReference):
                    input_names.append(name)
        return OpDocumentation(_find_docstring(node.op_type.rstrip("_")), input_names)

    def get_output_keys(self, model: Model) -> list[str] | None:
        key_by_value = {}
        for key, leaf in flatten_outputs(get_interface(model.ir).results):
            if isinstance(leaf, ir.Value):
                key_by_value[leaf] = key
        return [key_by_value.get(value, str(value.name)) for value in model.graph.outputs]

    def is_recorded_path(self, model: Model) -> bool:
        """The reader adds a note only to a graph that is one path through a module."""
        return bool(model.notes)

    def get_runtimes(self) -> list[type[Runtime]]:
        import_optional_dependency("torch", extra="torch")
        from graphlab.formats.torch.runtime import TorchRuntime

        return [TorchRuntime]

    def flatten_inputs(self, model: Model, inputs: Any) -> Any:
        return input_binding.flatten_inputs(model.name, get_interface(model.ir).arguments, inputs)

    def check_inputs(self, model: Model, feeds: Mapping[str, Any]) -> None:
        get_interface(model.ir).check_sizes(model.name, feeds)

    def get_default_dims(self, model: Model) -> dict[str, int]:
        return get_interface(model.ir).size_hints

    def finalize_extracted_model(self, extracted: ir.Model, source: Model) -> None:
        graph = extracted.graph
        original = get_interface(source.ir)
        interface = Interface(
            arguments={str(value.name): value for value in graph.inputs},
            results=tuple(graph.outputs),
            size_hints=dict(original.size_hints),
            dim_names=original.dim_names,
            parameter_names=original.parameter_names,
        )
        add_size_rules(interface, graph.inputs, original.bounds)
        graph.meta.update(source.graph.meta, interface=interface)

    def save_model(self, model: Model, path: Path) -> None:
        suffix = path.suffix.lower()
        if suffix not in (self.suffix, *self.other_suffixes):
            raise GraphlabError(
                f"Cannot save {model.name} as {path.name!r}. Use the suffix .pt2 or .py, "
                'or for ONNX call gl.convert(model, "onnx").model.save(path).'
            )
        _require_exportable_model(model)
        import_optional_dependency("torch", extra="torch")
        from graphlab.formats.torch import writer

        if suffix == self.suffix:
            writer.save_archive(model, path)
        else:
            writer.save_python(model, path)

    def load_saved_model(self, model: Model, path: Path) -> Model:
        from graphlab.formats.torch.saved_program import load_saved_program

        return self.read_object(load_saved_program(path), LoadRequest())


def lower_to_onnx(model: Model) -> Lowering:
    """PyTorch's exporter translates each op to ONNX ops, with its optimizer turned off."""
    _require_exportable_model(model)
    import_optional_dependency("torch", extra="torch")
    import_optional_dependency("onnxscript", extra="torch")
    from graphlab.formats.torch.to_onnx import lower_model

    return lower_model(model)


def _find_docstring(function_name: str) -> str:
    """PyTorch's documentation of a function, if the process has already imported torch."""
    for module_name in _DOCUMENTED_MODULES:
        module = sys.modules.get(module_name)
        function = vars(module).get(function_name) if module else None
        if inspect.isroutine(function):
            return inspect.getdoc(function) or ""
    return ""


def _require_exportable_model(model: Model) -> None:
    if opaque_nodes := find_opaque_nodes(model.graph):
        op_names = [str(node.name) for node in opaque_nodes]
        raise UnsupportedConversionError(
            f"{model.name} cannot be saved or converted: its opaque ops {format_names(op_names)} "
            f"call Python code ({opaque_nodes[0].op_type}.forward) that no file can hold. "
            "Replace those submodules with PyTorch's own ops, or with a torch.library.custom_op.",
            op_names,
        )
    if "engine" in model.graph.meta:
        raise GraphlabError(
            f"{model.name} has PyTorch's quantised tensors, which cannot be exported. "
            "Convert the float model to ONNX, and apply gl.passes.quantize to that."
        )


PYTORCH = PyTorch()
