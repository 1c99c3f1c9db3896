"""Save a PyTorch model as Python source, or as the .pt2 archive that exporting it gives."""

import contextlib
import hashlib
import io
import os
import re
import tempfile
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from graphlab.errors import GraphlabError, UnsupportedConversionError, find_root_cause
from graphlab.formats.torch.calls import get_call
from graphlab.formats.torch.codegen import SOURCE_FILE_NAME, PythonSource, generate_source
from graphlab.formats.torch.device_array import load_stored_tensor
from graphlab.formats.torch.diagnostics import raise_if_internal_error, summarize_error
from graphlab.formats.torch.interface import get_interface
from graphlab.formats.torch.recurrent import keep_sequence_lengths_dynamic
from graphlab.formats.torch.tracing import guard_tracing
from graphlab.model import Model, scopes
from graphlab.model.graph import pause_gc
from graphlab.system.atomic_files import report_write_errors, write_file_set
from graphlab.system.interrupts import defer_interrupts

_DIGEST_LENGTH = 8
"""The hexadecimal digits in a weight file's name: enough to tell a model's versions apart."""


def save_python(model: Model, path: Path) -> None:
    """Write the source to `path`, and the weights to a file that is named by their hash.

    So a source file can never load the weights of another version of the model.
    """
    weights_file_name = f"{path.stem}.{_hash_weights(model)}.pt"
    source = generate_source(model, weights_file_name)
    with write_file_set(path, _find_unshared_weight_files) as temporary_path:
        temporary_path.write_bytes(source.text.encode())
        weights_path = temporary_path.with_name(weights_file_name)
        with _open_for_torch(weights_path) as file, defer_interrupts():
            torch.save(_build_state_dict(model), file)


def _hash_weights(model: Model) -> str:
    digest = hashlib.sha256()
    for name, weight in model.graph.initializers.items():
        assert weight.const_value is not None
        digest.update(repr((name, weight.dtype, weight.shape)).encode())
        digest.update(weight.const_value.tobytes())
    return digest.hexdigest()[:_DIGEST_LENGTH]


def _find_unshared_weight_files(source_path: Path) -> list[Path]:
    """The weight files that `source_path` loads and no other source in its directory does."""
    name_pattern = re.compile(rf"{re.escape(source_path.stem)}\.[0-9a-f]{{{_DIGEST_LENGTH}}}\.pt")
    sibling_paths = list(source_path.parent.iterdir())
    other_source_paths = [
        path for path in sibling_paths if path.suffix.lower() == ".py" and path != source_path
    ]
    weight_paths = []
    for path in sibling_paths:
        if not name_pattern.fullmatch(path.name) or not _is_loaded_by(path, source_path):
            continue
        if not any(_is_loaded_by(path, other_path) for other_path in other_source_paths):
            weight_paths.append(path)
    return weight_paths


def _is_loaded_by(weights_path: Path, source_path: Path) -> bool:
    if not source_path.is_file() or not os.access(source_path, os.R_OK):
        return False
    return f"with_name({weights_path.name!r})" in source_path.read_text("utf-8", "replace")


def save_archive(model: Model, path: Path) -> None:
    """Write `model` to `path` with `torch.export.save`."""
    source = generate_source(model)
    with guard_export(model, ".pt2", source):
        program = export_program(model, source)
        for fx_node in program.graph.nodes:
            if origin := source.find_origin(fx_node.meta.get("stack_trace")):
                _copy_source_location(origin, fx_node)
    with (
        write_file_set(path) as temporary_path,
        _open_for_torch(temporary_path) as file,
        guard_export(model, ".pt2", source),
    ):
        torch.export.save(program, file, extra_files=model.graph.meta.get("extra_files"))


def _copy_source_location(origin: ir.Node, fx_node: torch.fx.Node) -> None:
    """Give `fx_node` the scope and stack trace of `origin`, in place of the generated source's."""
    call = get_call(origin)
    fx_node.meta["nn_module_stack"] = {
        f"L__self__{module_path}": (module_path, "torch.nn.modules.module.Module")
        for module_path in scopes.to_module_stack(call.scope)
    }
    if call.stack_trace:
        fx_node.meta["stack_trace"] = call.stack_trace


class _DeferredErrorFile(io.FileIO):
    """Stores a write error, which PyTorch's ZIP writer would obscure or turn into an abort."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        written_count = 0
        try:
            while self.error is None and written_count < len(view):
                written_count += super().write(view[written_count:])
        except OSError as error:
            self.error = error
        return len(view)


@contextlib.contextmanager
def _open_for_torch(path: Path) -> Iterator[_DeferredErrorFile]:
    """Open `path` for writing. A write error is raised only once PyTorch has finished."""
    with _DeferredErrorFile(path, "wb") as file:
        yield file
        if file.error is not None:
            raise file.error


def export_program(model: Model, source: PythonSource) -> torch.export.ExportedProgram:
    """Run `source`, which `generate_source` made from `model`, and export its module."""
    module = types.ModuleType("graphlab_model")
    # No text from the model is code in this source: see forward_codegen.py.
    exec(compile(source.text, SOURCE_FILE_NAME, "exec"), vars(module))
    return module.export_exported_program(module.Model(_build_state_dict(model)))


@contextlib.contextmanager
def guard_export(model: Model, target: str, source: PythonSource | None = None) -> Iterator[None]:
    """Guard a call of PyTorch's exporters, and report a failure to export `model` to `target`."""
    try:
        with guard_tracing(), keep_sequence_lengths_dynamic(), pause_gc():
            yield
    except GraphlabError:
        raise
    except Exception as error:  # PyTorch's exporters raise errors of many classes
        raise_if_internal_error(error)
        cause = find_root_cause(error)
        if isinstance(cause, OSError) and cause.errno is not None:
            # PyTorch creates its cache directory on the first export.
            with report_write_errors(cause.filename or tempfile.tempdir or "a temporary file"):
                raise cause from None
        summary = summarize_error(error)
        op_names = [name for name in model.nodes if repr(name) in summary]
        if source is not None and (origin := _find_failed_op(error, source)):
            op_names = [str(origin.name)]
            summary = f"op {origin.name!r} ({origin.op_type}) fails: {summary}"
        raise UnsupportedConversionError(
            f"{model.name} cannot be exported to {target}: {summary}. "
            "Replace that op, or save the model as .py.",
            op_names=op_names,
        ) from error


def _find_failed_op(error: BaseException | None, source: PythonSource) -> ir.Node | None:
    """PyTorch's exceptions have no field for the op, so their stack frames must identify it."""
    while error is not None:
        for frame, line_number in reversed(list(traceback.walk_tb(error.__traceback__))):
            if frame.f_code.co_filename == SOURCE_FILE_NAME:
                return source.nodes_by_line_number.get(line_number)
            for variable in frame.f_locals.values():
                if type(variable) is torch.fx.Node:
                    return source.find_origin(variable.stack_trace)
        error = error.__cause__
    return None


def _build_state_dict(model: Model) -> dict[str, torch.Tensor]:
    """A copy of each weight of `model`. Tied weights stay one tensor."""
    parameter_names = get_interface(model.ir).parameter_names
    tensors_by_view = {}
    state_dict = {}
    for name, weight in model.graph.initializers.items():
        assert weight.const_value is not None
        source = load_stored_tensor(weight.const_value)
        is_parameter = name in parameter_names
        view_key = (source.data_ptr(), source.dtype, source.shape, source.stride(), is_parameter)
        if view_key not in tensors_by_view:
            tensor = source.to("cpu", copy=True)
            if is_parameter:
                tensor = torch.nn.Parameter(tensor, requires_grad=False)
            tensors_by_view[view_key] = tensor
        state_dict[name] = tensors_by_view[view_key]
    return state_dict
