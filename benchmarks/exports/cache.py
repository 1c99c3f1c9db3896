"""Exports each case once, into a directory outside the repository."""

import contextlib
import functools
import hashlib
import importlib.metadata
import inspect
import json
import logging
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from exports import case, converters, exporters, networks
from exports.case import CaseDefinition
from exports.converters import Converter

LIBRARIES = ("torch", "onnx", "onnx-ir", "onnxscript", "onnxruntime", "onnxslim", "pnnx", "numpy")
MANIFEST_NAME = "manifest.json"


@dataclass(frozen=True)
class ExportedFiles:
    model_path: Path
    # None if the reference is the live module.
    reference_path: Path | None


def get_cache_directory() -> Path:
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache_home / "graphlab-benchmarks" / "exports"


@functools.cache
def describe_environment() -> str:
    """Return everything besides a case's own source that determines its files."""
    versions = [f"{name}=={importlib.metadata.version(name)}" for name in LIBRARIES]
    modules = (case, converters, exporters, networks, sys.modules[__name__])
    sources = [inspect.getsource(module) for module in modules]
    return "\n".join(versions + sources)


def compute_cache_key(definition: CaseDefinition) -> str:
    description = describe_environment() + inspect.getsource(definition.factory)
    return f"{definition.name}-{hashlib.sha256(description.encode()).hexdigest()[:16]}"


@contextlib.contextmanager
def suppress_warnings() -> Iterator[None]:
    """Silence the exporters, which would otherwise print between the rows of the table."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)


def apply_converters(path: Path, steps: Sequence[Converter]) -> Path:
    for index, convert in enumerate(steps):
        destination = path.with_name(f"converted_{index}.onnx")
        convert(path, destination)
        path = destination
    return path


def export_case(definition: CaseDefinition, output_directory: Path) -> None:
    """Write the case's files, and a manifest with their paths relative to `output_directory`."""
    export_spec = definition.build_case()
    exported_module = export_spec.module if export_spec.port is None else export_spec.port
    variants = {"model": (exported_module, export_spec.converters)}
    if export_spec.reference_converters is not None:
        variants["reference"] = (export_spec.module, export_spec.reference_converters)
    manifest = {}
    for role, (module, steps) in variants.items():
        directory = output_directory / role
        directory.mkdir()
        with suppress_warnings(), torch.no_grad():
            path = export_spec.exporter.export_module(module, export_spec.example, directory)
            path = apply_converters(path, steps)
        manifest[role] = str(path.relative_to(output_directory))
    (output_directory / MANIFEST_NAME).write_text(json.dumps(manifest))


def get_exported_files(definition: CaseDefinition, cache_directory: Path) -> ExportedFiles:
    """Return the case's files in `cache_directory`, and export them if they are missing."""
    directory = cache_directory / compute_cache_key(definition)
    if not directory.exists():
        cache_directory.mkdir(parents=True, exist_ok=True)
        # The rename keeps an interrupted export out of the cache.
        staging_directory = Path(tempfile.mkdtemp(dir=cache_directory))
        try:
            export_case(definition, staging_directory)
            if not directory.exists():
                staging_directory.rename(directory)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
    manifest = json.loads((directory / MANIFEST_NAME).read_text())
    reference_path = directory / manifest["reference"] if "reference" in manifest else None
    return ExportedFiles(directory / manifest["model"], reference_path)
