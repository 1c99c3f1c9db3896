"""The description of a case, and the registry of all cases."""

import fnmatch
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from exports.converters import Converter
from exports.exporters import Exporter, Inputs

Outputs = list[np.ndarray]


@dataclass(frozen=True)
class Case:
    """A module, the tools that export it, and the inputs on which the oracle checks the file."""

    module: torch.nn.Module
    exporter: Exporter
    example: Inputs
    # Further inputs for the oracle. gl.diff never sees them.
    probes: Sequence[Inputs] = ()
    # Exported instead of `module`, which remains the reference.
    port: torch.nn.Module | None = None
    # Applied in order to the exported ONNX file.
    converters: Sequence[Converter] = ()
    # If not None, the reference is the ONNX export of `module` after these converters.
    reference_converters: Sequence[Converter] | None = None
    # The file has a narrower type than the reference, so the oracle uses the relative L2 error.
    is_lossy: bool = False
    # For outputs whose rounding error scales with larger intermediate values.
    absolute_tolerance: float = 1e-5
    # Maps equally valid outputs, such as the indices of tied scores, to the same arrays.
    canonicalize_outputs: Callable[[Inputs, Outputs], Outputs] | None = None


@dataclass(frozen=True)
class CaseDefinition:
    """A labelled function that builds a case."""

    factory: Callable[[], Case]
    is_broken: bool

    @property
    def name(self) -> str:
        return self.factory.__name__.removeprefix("build_")

    @property
    def label(self) -> str:
        return "broken" if self.is_broken else "correct"

    def build_case(self) -> Case:
        """Return a new case with seeded weights and inputs, so that it matches a cached file."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(zlib.crc32(self.name.encode()))
            return self.factory()


DEFINITIONS: dict[str, CaseDefinition] = {}


def register_definition(definition: CaseDefinition) -> None:
    if definition.name in DEFINITIONS:
        raise ValueError(f"Case name {definition.name!r} is already registered.")
    DEFINITIONS[definition.name] = definition


def register_broken(factory: Callable[[], Case]) -> Callable[[], Case]:
    register_definition(CaseDefinition(factory, is_broken=True))
    return factory


def register_correct(factory: Callable[[], Case]) -> Callable[[], Case]:
    register_definition(CaseDefinition(factory, is_broken=False))
    return factory


def select_definitions(patterns: Sequence[str] = ()) -> list[CaseDefinition]:
    """Return the cases whose name or label matches a glob in `patterns`, by default all cases."""
    if not patterns:
        return list(DEFINITIONS.values())
    selected = {}
    for pattern in patterns:
        matches = {
            name: definition
            for name, definition in DEFINITIONS.items()
            if fnmatch.fnmatchcase(name, pattern) or pattern == definition.label
        }
        if not matches:
            raise ValueError(
                f"pattern={pattern!r} matches no case. The names are: {', '.join(DEFINITIONS)}."
            )
        selected |= matches
    return list(selected.values())
