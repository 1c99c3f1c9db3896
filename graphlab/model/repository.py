"""Models as they are published: hub names, and directories with a configuration and a tokenizer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from graphlab.model.extensions import ExtensionPoint
from graphlab.model.model import Model
from graphlab.model.preprocessing import Preprocessor

HUB_PREFIX = "hf://"


class ResolvedSource(NamedTuple):
    source: Any
    """A local path, a live module, or any other source unchanged."""
    preprocessor: Preprocessor | None = None
    notes: tuple[str, ...] = ()
    """Sentences that state each choice: of a file, a submodule or a dtype."""
    is_pretrained: bool = False
    """Whether `source` is a module that graphlab has built from a repository's files."""
    parts: tuple[Path, ...] = ()
    """The graph files of a split export, of which `source` is the first."""

    def select_decoder(self) -> ResolvedSource:
        """For a split export, the part that can run both the first decode step and later ones."""
        paths = [path for path in self.parts if "decoder" in path.name and "past" not in path.name]
        if not paths:
            return self
        path = paths[-1]  # a merged decoder comes last
        note = f"{path.name!r} was chosen in {path.parent}, as the part that decodes."
        return self._replace(source=path, notes=(note,), parts=())


class Repository(Protocol):
    """The conventions of a model hub and of its libraries."""

    def resolve_source(self, source: object, trusted: bool) -> ResolvedSource:
        """Download `source` if it is a hub name, and choose or build the model in a directory."""

    def select_submodule(self, resolved: ResolvedSource, graph: Model) -> ResolvedSource:
        """Replace the module of `resolved` with the part of it that `graph` was exported from."""

    def flatten_caches(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """`inputs` with an entry for each tensor of a cache object, named as in `cache_names`."""

    def expand_output_caches(self, outputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """`outputs` with a dict of tensors in place of each cache object."""


_REPOSITORIES = ExtensionPoint[Repository]("repositories", "repository")


def load_repository() -> Repository:
    return _REPOSITORIES.load("hub")


def is_hub_name(source: object) -> bool:
    return isinstance(source, str) and source.startswith(HUB_PREFIX)


def resolve_source(source: object, trusted: bool = False) -> ResolvedSource:
    """The path or the module that `source` stands for, with its tokenizer or processor."""
    if isinstance(source, ResolvedSource):
        return source
    if isinstance(source, Model):
        return ResolvedSource(source, source.preprocessor, source.source_notes)
    return load_repository().resolve_source(source, trusted)
