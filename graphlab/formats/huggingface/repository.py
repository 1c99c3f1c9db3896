"""The `Repository` for Hugging Face. It imports no heavy library until a source needs one."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphlab.errors import format_names, import_optional_dependency
from graphlab.formats.huggingface import layouts
from graphlab.formats.torch import caches
from graphlab.model import Model
from graphlab.model.format import FORMATS
from graphlab.model.preprocessing import Preprocessor
from graphlab.model.reading import find_module_format
from graphlab.model.repository import ResolvedSource, is_hub_name
from graphlab.system.interrupts import defer_interrupts
from graphlab.system.paths import expand_path

_LIBRARY_NAMES = ("transformers", "timm")
"""A caller that holds one of their modules has imported them."""


class HuggingFaceRepository:
    def resolve_source(self, source: Any, trusted: bool) -> ResolvedSource:
        if is_hub_name(source):
            from graphlab.formats.huggingface.hub import download_source

            path, is_module = download_source(source, trusted)
            if is_module:
                return _load_module(path, source, trusted)
            return _resolve_path(path, source, trusted, may_be_module=False)
        if isinstance(source, str | os.PathLike):
            path = expand_path(source)
            return _resolve_path(path, os.fspath(source), trusted, may_be_module=True)
        if _may_be_library_module(source):
            from graphlab.formats.huggingface.modules import resolve_live_module

            return resolve_live_module(source)
        return ResolvedSource(source)

    def select_submodule(self, resolved: ResolvedSource, graph: Model) -> ResolvedSource:
        if not _may_be_library_module(resolved.source):
            return resolved
        from graphlab.formats.huggingface.submodules import select_submodule

        return select_submodule(resolved, graph)

    def flatten_caches(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        return caches.flatten_cache_arguments(inputs)

    def expand_output_caches(self, outputs: Mapping[str, Any]) -> Mapping[str, Any]:
        return caches.expand_output_caches(outputs)


def _may_be_library_module(source: object) -> bool:
    has_library = any(name in sys.modules for name in _LIBRARY_NAMES)
    module_format = find_module_format(source) if has_library else None
    return module_format is not None and module_format.key == "torch"


def _resolve_path(path: Path, name: str, trusted: bool, *, may_be_module: bool) -> ResolvedSource:
    """`name` is what the user wrote, for messages."""
    if not os.path.isdir(path):
        return ResolvedSource(path, _find_preprocessor(path.parent, trusted))
    file_names = layouts.list_file_names(path)
    if may_be_module and layouts.has_module(file_names) and not _has_graph_file(path):
        return _load_module(path, name, trusted)
    graph_names = layouts.find_graph_files(path, file_names)
    if not graph_names:
        return ResolvedSource(path, _find_preprocessor(path, trusted))
    chosen_name, *part_names = graph_names
    other_names = [name for name in file_names if name.endswith(".onnx") and name != chosen_name]
    notes = []
    if other_names:
        notes.append(
            f"{chosen_name!r} was chosen in {name}, which also holds {format_names(other_names)}. "
            "Pass the path of a file to open another."
        )
    parts = tuple(path / graph_name for graph_name in graph_names) if part_names else ()
    graph_path = path / chosen_name
    preprocessor = _find_preprocessor(graph_path.parent, trusted)
    return ResolvedSource(graph_path, preprocessor, tuple(notes), parts=parts)


def _has_graph_file(directory: Path) -> bool:
    for model_format in FORMATS.load_all():
        if any(map(model_format.is_model_file, filter(Path.is_file, directory.iterdir()))):
            return True
    return False


def _find_preprocessor(graph_directory: Path, trusted: bool) -> Preprocessor | None:
    try:
        config_directory = layouts.find_config_directory(graph_directory)
    except OSError, ValueError:  # reading the model reports an invalid path
        return None
    if config_directory is None:
        return None
    from graphlab.formats.huggingface.preprocessor import ShippedPreprocessor

    return ShippedPreprocessor(
        str(config_directory), trusted, graph_directory=graph_directory.absolute()
    )


def _load_module(directory: Path, name: str, trusted: bool) -> ResolvedSource:
    with defer_interrupts():  # after an interrupt, an import from torch cannot be repeated
        import_optional_dependency("torch", extra="hub")
        from graphlab.formats.huggingface.modules import load_module

    return load_module(directory, name, trusted)


REPOSITORY = HuggingFaceRepository()
