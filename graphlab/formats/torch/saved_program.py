"""Load a file that graphlab has just written with PyTorch itself, as its users will."""

import runpy
from pathlib import Path

import torch

from graphlab.errors import GraphlabError
from graphlab.formats.torch.diagnostics import raise_if_internal_error, summarize_error
from graphlab.formats.torch.tracing import guard_tracing


def load_saved_program(path: Path) -> torch.export.ExportedProgram:
    """This runs the code in `path`, so it must never be given a file from elsewhere."""
    try:
        with guard_tracing():
            if path.suffix.lower() == ".pt2":
                return torch.export.load(path)
            return runpy.run_path(str(path))["export_exported_program"]()
    except Exception as error:  # PyTorch raises errors of many classes
        raise_if_internal_error(error)
        raise GraphlabError(
            f"PyTorch cannot load {path.name} as graphlab wrote it: {summarize_error(error)}."
        ) from None
