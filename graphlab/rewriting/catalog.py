"""Passes by name, from the extension group "passes".

An extension is a pass or a list of passes, which go by the extension's name, or a mapping from
names to those.
"""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence

from graphlab.errors import GraphlabError, format_name_suggestion
from graphlab.model.extensions import ExtensionPoint
from graphlab.rewriting.pass_types import Pass, PassSelection, Rule

type PassGroup = Pass | Sequence[Pass]
type PassExtension = PassGroup | Mapping[str, PassGroup]

PASS_EXTENSIONS = ExtensionPoint[PassExtension]("passes", "pass")

_FIRST_NAMES = ("simplify", "fix_shapes", "float16", "quantize")
"""The most used passes are listed first, whichever extension provides them."""


class _PassCatalog(Mapping[str, list[Pass]]):
    """The passes that each name stands for. An extension is imported on first use."""

    def __getitem__(self, name: str) -> list[Pass]:
        group = _find_in_leading_mappings(name)
        if group is None:
            group = _find_in_all_extensions(name)
        return [group] if isinstance(group, Pass) else list(group)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*_FIRST_NAMES, *_load_all_groups()]))

    def __len__(self) -> int:
        return len(_load_all_groups())

    def __repr__(self) -> str:
        return repr(dict(self))


PASSES: Mapping[str, list[Pass]] = _PassCatalog()


def resolve_passes(passes: PassSelection) -> Iterator[Pass]:
    """Flatten names, passes and nested lists of them. Raises GraphlabError for anything else."""
    if isinstance(passes, Pass):
        yield passes
    elif isinstance(passes, str):
        named_passes = PASSES.get(passes)
        if named_passes is None:
            suggestion = format_name_suggestion(passes, PASSES)
            raise GraphlabError(f"There is no pass {passes!r}. {suggestion}")
        yield from named_passes
    elif isinstance(passes, Iterable):
        for selection in passes:
            yield from resolve_passes(selection)
    else:
        raise GraphlabError(
            f"{passes!r} is not a pass. Give a name, a function marked with @gl.rule, or a list."
        )


def resolve_single_rule(selection: PassSelection) -> Rule:
    """The rule that `selection` stands for. Raises GraphlabError unless it is exactly one."""
    passes = list(resolve_passes(selection))
    if len(passes) != 1 or not isinstance(passes[0], Rule):
        raise GraphlabError(
            f"{selection!r} is not a single rule. Name one, such as 'fold_batch_norm'."
        )
    return passes[0]


def list_rules(passes: PassSelection) -> list[Rule]:
    """The rules among `passes`, in the order in which they are tried."""
    return [graph_pass for graph_pass in resolve_passes(passes) if isinstance(graph_pass, Rule)]


def _find_in_leading_mappings(name: str) -> PassGroup | None:
    """Built-in extensions come first, so this finds a built-in name without scanning packages."""
    for extension in PASS_EXTENSIONS.load_all():
        if not isinstance(extension, Mapping):  # its own name may be `name`, and takes precedence
            break
        if name in extension:
            return extension[name]
    return None


def _find_in_all_extensions(name: str) -> PassGroup:
    """Raises KeyError for an unknown name, and GraphlabError if its extension fails to import."""
    if name in PASS_EXTENSIONS:
        extension = PASS_EXTENSIONS.load(name)
        if not isinstance(extension, Mapping):
            return extension
    return _load_all_groups()[name]


def _load_all_groups() -> dict[str, PassGroup]:
    """The first extension that defines a name wins."""
    groups: dict[str, PassGroup] = {}
    for extension_name in PASS_EXTENSIONS.names:
        try:
            extension = PASS_EXTENSIONS.load(extension_name)
        except GraphlabError as error:
            warnings.warn(str(error), RuntimeWarning, stacklevel=2)
            continue
        named_groups = extension if isinstance(extension, Mapping) else {extension_name: extension}
        for name, group in named_groups.items():
            groups.setdefault(name, group)
    return groups
