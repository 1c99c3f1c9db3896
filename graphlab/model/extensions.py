"""Extension points: how formats, runtimes, lowerings, passes and targets plug in.

An extension is a name and a reference of the form "module:attribute", which is imported on first
use. Other distributions declare theirs as entry points in the group "graphlab.<group>". graphlab's
own packages declare theirs in an `EXTENSIONS` dictionary, so they work from a plain checkout too.
"""

import functools
import importlib
import pkgutil
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

from graphlab.errors import GraphlabError, format_name_suggestion

if TYPE_CHECKING:
    from importlib.metadata import EntryPoints

_FORMATS_PACKAGE = "graphlab.formats"
_OTHER_BUILT_IN_PACKAGES = ("graphlab.deployment", "graphlab.root_causes")


class ExtensionPoint[T]:
    """The extensions of one group by name. No installed package can replace a built-in one."""

    def __init__(self, group: str, noun: str) -> None:
        """`noun` is what error messages call one extension, as in "target"."""
        self._group = group
        self._noun = noun

    @property
    def names(self) -> list[str]:
        """The built-in names, and then the installed ones."""
        return list(self._built_in_references | self._installed_references)

    def __contains__(self, name: str) -> bool:
        return name in self._built_in_references or name in self._installed_references

    def load(self, name: str) -> T:
        """Import the extension `name`. Raises GraphlabError if it is unknown or fails to import."""
        if name in self._built_in_references:
            return _resolve_reference(self._built_in_references[name])  # type: ignore[return-value]
        if name not in self._installed_references:
            raise GraphlabError(
                f"There is no {self._noun} {name!r}. {format_name_suggestion(name, self.names)}"
            )
        reference = self._installed_references[name]
        try:
            return _resolve_reference(reference)  # type: ignore[return-value]
        except Exception as error:  # another package's import can raise anything
            raise GraphlabError(
                f"The {self._noun} {name!r} ({reference}) cannot be imported: "
                f"{type(error).__name__}: {error}. Update or uninstall its package."
            ) from error

    def load_all(self) -> Iterator[T]:
        """Import each extension in turn. One that fails to import is skipped, with a warning.

        Built-in extensions come first, so a caller that stops at one never scans the installed
        distributions, which takes tens of milliseconds.
        """
        for name in self._built_in_references:
            yield self.load(name)
        for name in self._installed_references:
            try:
                extension = self.load(name)
            except GraphlabError as error:
                warnings.warn(str(error), RuntimeWarning, stacklevel=2)
                continue
            yield extension

    @functools.cached_property
    def _built_in_references(self) -> dict[str, str]:
        references: dict[str, str] = {}
        for package_name in _list_built_in_packages():
            extensions = importlib.import_module(package_name).EXTENSIONS
            references.update(extensions.get(self._group, {}))
        return references

    @functools.cached_property
    def _installed_references(self) -> dict[str, str]:
        references = {}
        for entry_point in _scan_entry_points().select(group=f"graphlab.{self._group}"):
            if entry_point.name not in self._built_in_references:
                references[entry_point.name] = entry_point.value
        return references


@functools.cache
def _resolve_reference(reference: str) -> object:
    return pkgutil.resolve_name(reference)


@functools.cache
def _scan_entry_points() -> EntryPoints:
    from importlib.metadata import entry_points

    return entry_points()


@functools.cache
def _list_built_in_packages() -> list[str]:
    search_path = importlib.import_module(_FORMATS_PACKAGE).__path__
    modules = pkgutil.iter_modules(search_path, prefix=f"{_FORMATS_PACKAGE}.")
    format_packages = [module.name for module in modules if module.ispkg]
    return [*format_packages, *_OTHER_BUILT_IN_PACKAGES]
